"""What a back end provides: memory, and the kernels of each layer above it."""

from collections.abc import Callable
from typing import Protocol

from blocksolve.analysis.indexing import Gather
from blocksolve.analysis.storage.rows import Rows
from blocksolve.analysis.symbolic.groups import Diagonals, Squares, TreePairs, Trees, Triangles
from blocksolve.analysis.symbolic.supernodes import Panels
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array, DType, Tables
from blocksolve.backends.protocols.assembly import Assembly, Contacts
from blocksolve.backends.protocols.contacts import Contacting
from blocksolve.backends.protocols.direct import (
    BlockStatus,
    Failures,
    Part,
    Profile,
    Run,
    Sizes,
    Stages,
    Summary,
)
from blocksolve.backends.protocols.fusing import Fuser
from blocksolve.backends.protocols.iterative import Iterative, Space
from blocksolve.backends.protocols.multigrid import Multigrid
from blocksolve.backends.protocols.refining import Refining


class Backend(Protocol):
    """A device. Equal back ends lay out their factors alike, and a back end pickles."""

    @property
    def name(self) -> str:
        """`"cpu"`, or `"cuda:0"` and so on."""

    @property
    def iterative(self) -> Iterative: ...

    @property
    def multigrid(self) -> Multigrid: ...

    @property
    def assembly(self) -> Assembly: ...

    @property
    def refining(self) -> Refining: ...

    @property
    def contacting(self) -> Contacting: ...

    # Memory.
    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array: ...

    def is_ready(self, array: Array, dtype: DType) -> bool:
        """Whether kernels can read `array` as it is."""

    def copy(self, target: Array, source: Array) -> None:
        """Copy and cast into a contiguous array of one shape. One of the two is on this device."""

    def clear(self, array: Array) -> None:
        """Fill a contiguous array with zeros."""

    def upload(self, tables: Tables) -> Tables:
        """Nested tuples of host arrays, as kernels take them."""

    def overlap(self, a: Array, b: Array) -> bool:
        """Whether two arrays on this device may share memory."""

    def address(self, array: Array) -> int: ...

    def free_bytes(self) -> int: ...

    def is_recording(self) -> bool:
        """Whether work is being captured in a graph, rather than done."""

    def require_host_access(self, action: str, remedy: str) -> None:
        """Raise ValueError if work is being recorded, so that `action` cannot happen now."""

    # Matrices. These take uploaded tables.
    def gather(
        self, gather: Gather, values: Array, out: Array, worlds: int, where: Array | None = None
    ) -> None:
        """`where` is by world."""

    def scale(self, alpha: float, values: Array, out: Array) -> None: ...

    # Factors. These take host tables, and keep what they derive from them in `memo`.
    def diagonal(self, tables: Diagonals, sizes: Sizes, memo: Memo) -> Part:
        """Blocks of one row. Each row of each world has one owner."""

    def dense(self, tables: Triangles, sizes: Sizes, memo: Memo) -> Part:
        """L D Lᵀ of whole lower triangles, with no exchanges. A block has one owner."""

    def tree(self, tables: Trees, sizes: Sizes, memo: Memo) -> Part:
        """The same for thin sparse factors, a column at a time along the tables' lists."""

    def supernodal(self, tables: Panels, sizes: Sizes, memo: Memo, old: Part | None) -> Part:
        """`old` is the part that this will replace. Its memory may be used, from the first step.

        With mirrors in the tables it is an LU, as L S Mᵀ with S = ±1: two halves that are each laid
        out as a symmetric factor, and update one another.
        """

    def squares(self, tables: Squares, sizes: Sizes, memo: Memo, doubts: Array | None) -> Part:
        """LU with partial pivoting in each block of each world.

        It factors R A C, where the powers of two in R bring each row's largest entry to [1, 2), and
        then those in C each column's. Its growth is the largest entry of U. Whoever factors a block
        writes its bool in `doubts`, `(worlds, blocks)`: whether it has a factor that is not proven.
        A pivot under ε^¾ may be a rounded zero, and so spoils the proof. With no `doubts`, no solve
        is judged.
        An infinity is a `BAD_ENTRY`, and fails the block's first row. A NaN may be left to spread.

        A judged solve leaves x = b in a block that is in doubt, and reports nothing for it. Any
        other shows `GROWTH` if the scaled solution's largest entry is over that of the scaled b
        divided by `rcond`.
        """

    def tree_pairs(self, tables: TreePairs, sizes: Sizes, memo: Memo, doubts: Array | None) -> Part:
        """The same with no exchange of rows.

        Its growth bounds what a pivot's column times its row subtracts from an entry of R A C. The
        scales may be any that make the proof hold, since they change no rounding here.
        """

    def symmetric_squares(self, tables: Squares, sizes: Sizes, memo: Memo) -> Part:
        """L D Lᵀ of equilibrated blocks, with rook pivoting in each block of each world.

        The search ends at a diagonal entry that has `DOMINANT_SHARE`, or at an entry that is the
        largest of both its columns. That 2×2 pivot is rotated to a diagonal one, whose larger entry
        is taken. The rule's `absolute` is lowered to the larger of `NULL_EPSILONS` and
        `NULL_EPSILONS_PER_ROW` for the block's rows. A solve is never judged.
        """

    def stop_keeping(self, part: Part) -> None:
        """Free a definite part's `storage`, if it can factor and solve in one call without it.

        No later call only solves, and none goes through an earlier `sequence`.
        """

    def sequence(
        self, stages: Stages, sizes: Sizes, failures: Failures, block_status: BlockStatus | None
    ) -> Run:
        """Bind the stages to the arrays in which they report, so that a step is one call."""

    # Krylov solvers.
    def fuser(self, space: Space) -> Fuser | None:
        """None if their operations are best run one by one."""

    # Schur complements.
    def spread(
        self, rows: Rows, values: Array, shared: bool, sizes: Sizes, out: Array, mixed: Array
    ) -> None:
        """out ← Jᵀ, padded with zeros to `(worlds, n, width)`. `rows` is uploaded.

        Duplicates add up in order. If `shared`, one J's values serve all worlds. `mixed`,
        `(worlds, n)`, gets the sum of the columns, with 1 + frac(k · `MIXING`) as the k-th weight.
        """

    def spread_contacts(self, contacts: Contacts, out: Array, mixed: Array) -> None:
        """The same for each world's own J. Rows that are not live are zero.

        A world whose count or live columns are out of range gets NaN in all of J's rows.
        """

    def gram(self, left: Array, right: Array, symmetric: bool, sizes: Sizes, out: Array) -> None:
        """out `(worlds, m, m)` ← leftᵀ right. If it is `symmetric`, a mirror gets the same bits.

        Both are `(worlds, n, width)`, where width is m rounded up to `GRAM_COLUMNS`. If they are
        one array, most of it is zero, and a product with a zero may be skipped.
        """

    # The condition estimate. Results are float64, by world.
    def profiler(self, parts: list[Part], out: Profile) -> Callable[[], object]:
        """A call that fills `out` from these parts."""

    def summarize(self, profile: Profile, sizes: Sizes, summary: Summary) -> None: ...

    def start_probe(self, diagonal: Array, sizes: Sizes, x: Array) -> None:
        """x ← S v / √n, where S² is the diagonal and v is one fixed, irregular vector."""

    def advance_probe(self, diagonal: Array, sizes: Sizes, x: Array, growth: Array) -> None:
        """growth ← ‖S x‖, then x ← S² x / growth."""
