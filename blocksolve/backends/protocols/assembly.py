"""The kernels that a back end provides for assembling matrices and for adding them.

Arguments are as in `arrays.py`. `out` is always `(worlds, slots)`, and shares no memory with an
input. Each of its values has one owner.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from blocksolve.analysis.assembly.tiles import BlockGather
from blocksolve.analysis.assembly.union import Terms
from blocksolve.analysis.indexing import Gather
from blocksolve.analysis.storage.block_rows import BlockDiagonal
from blocksolve.backends.protocols.arrays import Array, DType

# An element of m rows counts as semidefinite if it has a Cholesky factor once its diagonal gains
# this many times √m ε of its largest entry. Rounding moves a null space's eigenvalues by less.
SEMIDEFINITE_EPSILONS = 4
SWEEPS_PER_ROW = 30  # LAPACK's limit for the QL iteration, which takes about 2


class Source(NamedTuple):
    """An input, read as flat. World `w` starts at `w * stride`, so 0 gives all the same values."""

    values: Array
    stride: int


class Contacts(NamedTuple):
    """Each world's own J and d. Rows from `live` on are never read."""

    J: Source  # `rows` by `width`
    columns: Source | None  # int32 or int64, like J, with -1 for padding; None if J is dense
    d: Source | None  # `rows` by `cone`: each cone's block. None where only J is multiplied.
    live: Source | None  # int32 or int64; None if all rows are live
    fixed: Array | None  # a uint8 for each column, which is left out unless that is 0
    rows: int
    width: int
    n: int
    cone: int = 1  # the rows that one block of d couples


class Assembly(Protocol):
    def gather_blocks(
        self, table: BlockGather, source: Source, out: Array, targets: Array | None = None
    ) -> None:
        """Store the table's sum `k` as block `k`, or else add it to block `targets[k]`."""

    def projection(self, m: int, dtype: DType) -> Callable[[Array, Array], None]:
        """A function `(elements, out)` with its own workspace, for one or more `m × m` matrices.

        Each becomes the nearest symmetric positive semidefinite one, whose bits depend on no other.
        One that is semidefinite is only made symmetric, and one that is not finite becomes all NaN.
        """

    def spread_blocks(self, origins: Array, area: int, source: Source, out: Array) -> None:
        """Block `k` of `area` values becomes the source's block `origins[k]`, or zeros for -1."""

    def add_blocks(self, targets: Array, area: int, source: Source, out: Array) -> None:
        """Add the source's block `k` to block `targets[k]`. No target is named twice."""

    def fill_slots(self, slots: Array, value: float, out: Array) -> None: ...

    def divide(self, divisor: float, values: Array, out: Array) -> None:
        """As `Backend.scale`, on contiguous arrays of any one shape, which may be the same."""

    def overwrite(self, target: Array, source: Array) -> None:
        """Copy within this device, into an array of any strides."""

    def add_products(
        self, terms: Terms, targets: Array, size: int, J: Source, d: Source, out: Array
    ) -> None:
        """Add block `k` of Jᵀ D J to block `targets[k]`, given the pieces of J.

        A term is d · (left · right), in float64, which is the same for an entry and its mirror.
        """

    def add_cone_products(
        self, terms: Terms, targets: Array, size: int, cone: int, J: Source, d: Source, out: Array
    ) -> None:
        """The same for pieces of `cone` rows, each cone with the symmetric part of its block of d.

        An entry and its mirror take their factors in one order, and so get the same bits.
        """

    def add_diagonal_blocks(
        self,
        tables: BlockDiagonal,
        block_of_row: Array,
        contacts: Contacts,
        work: Array,
        out: Array,
    ) -> None:
        """Add those of Jᵀ D J, in the order of J's rows. `work` is `(worlds, n)`, of out's type.

        A world whose count or live columns are out of range is filled with NaN.
        """

    def dense_hessian(
        self, cells: Gather | None, M: Source, contacts: Contacts, out: Array
    ) -> None:
        """out ← M + Jᵀ D J. `cells` makes M dense, unless it is already.

        The product's lower triangle serves both, and a block of d counts by its symmetric part. A
        live column that is out of range is never followed, nor is a count that is, or that cuts a
        cone: the host's kernel raises ValueError, and a GPU's gives that world NaN.
        """
