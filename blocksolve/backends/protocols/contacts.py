"""The kernels of H = M + Jᵀ D J, where each world has its own J and H is never formed.

A live row *touches* its columns that are neither padding nor fixed, or if J is dense, those where
it is not zero. The rows of a cone count as one. A row's columns may come in any order, and may
repeat. An *island* is a set of M's blocks that such rows join. It *fits* if it is one block, and
each pair of columns that a row touches is in M's pattern. Any other is *dense*.

A world's indices are *bad* if its count is not a whole number of cones from 0 to all the rows, or a
live column is under -1 or not under n. They are never followed.
"""

from typing import NamedTuple, Protocol

from blocksolve.analysis.symbolic.islands import Bodies
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.assembly import Contacts
from blocksolve.backends.protocols.direct import Call, Sizes

ROW_MULTIPLE = 8  # of `IslandFactor.rows`: whole vectors on a CPU, and whole sectors on a GPU


class IslandFactor(NamedTuple):
    """Each world's islands, as they were last factored. Arrays are `(worlds, n)` unless it says.

    A dense island is Lᵀ D L, eliminated from its last dof to its first. Each dof owns a row of
    `rows`, so no island moves when another changes. Its layout is the back end's own.
    """

    first: Array  # int32: the first dof of its island, or -1 if that must be factored anew
    following: Array  # int32: the next dof of its island, or -1
    is_dense: Array  # bool
    diagonal: Array  # of H
    pivots: Array  # D, in a dense island
    rows: Array  # (worlds, n, length): a multiple of `ROW_MULTIPLE` that is at least `capacity`
    capacity: int  # the most dofs in a dense island
    sums: Array  # (worlds, slots): H in M's slots, for the islands that fit. Mirrors are left out.
    # Two masks `(worlds, blocks)` that each call writes whole, for the stages that follow it.
    chosen: Array  # the blocks of the islands that it chooses
    fitting: Array  # those of them that are left to M's own kernels


class Islander(Protocol):
    """The kernels for one pattern of M, with their workspaces. A world has one owner.

    A mask by block chooses an island if it chooses any of its blocks.
    """

    @property
    def nbytes(self) -> int: ...

    def find(self, contacts: Contacts, out: Array) -> None:
        """out `(worlds, n)` ← each dof's island's first dof; or -1 if the indices are bad."""

    def factor(self, contacts: Contacts, factor: IslandFactor, call: Call) -> None:
        """Find the islands, and sum and factor the chosen ones. `call.values` are M's.

        A mask by block also chooses each island whose members differ from those in `factor`. Terms
        are added in the order of the rows, and one whose d is 0 is left out. Pivots are tested and
        reported as a definite part's are. So is a cone whose d differs from its mirror, as an
        `ASYMMETRY` of its island's first dof, and a dense island over `capacity`, as `TOO_LARGE`,
        whose dofs get a `first` of -1.

        Bad indices are a `BAD_INDEX` of row 0. Then all blocks are chosen and none is fitting, and
        every dof's `first` is -1.
        """

    def solve(self, factor: IslandFactor, call: Call) -> None:
        """Solve in the chosen dense islands, for each operation that a definite part offers.

        An island is judged as a block is, and reports as that of its first dof. With H = C Cᵀ, C is
        Lᵀ √D. A block whose `first` is -1 stands alone, and is neither dense nor fitting.
        """


class Contacting(Protocol):
    """Products take `(worlds, rows or n, columns)` arrays that share no memory.

    They may be float64 whatever J is, and sums have the type of `out`. `where` is by world, and
    what it leaves out is not written. A world whose indices are bad is filled with NaN.
    """

    def multiply(
        self, contacts: Contacts, x: Array, out: Array, weighs: bool, where: Array | None
    ) -> None:
        """out ← J x, or if it `weighs`, D J x. Rows that are not live get 0."""

    def multiply_transposed(
        self, contacts: Contacts, f: Array, out: Array, adds: bool, where: Array | None
    ) -> None:
        """out ← Jᵀ f, or if it `adds`, out + Jᵀ f. Rows of f that are not live are not read."""

    def islander(self, bodies: Bodies, sizes: Sizes) -> Islander:
        """`bodies` are uploaded."""
