"""The kernels that a back end provides for Krylov solvers, preconditioners and quantized matrices.

Arguments are as in `arrays.py`. A *system* is one right-hand side of one world, and has the number
`world * columns + column`.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple, Protocol

from blocksolve.analysis.storage.block_rows import BlockDiagonal, BlockRows
from blocksolve.analysis.storage.conversion import Product
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import Failures

# A block is singular if, for some i, Σⱼ |inverse[i, j] · block[j, i]| reaches 1 / (this many ε).
# The sum would be 1 with no cancellation, and no scaling of rows or columns changes it.
SINGULAR_EPSILONS = 4

# Quantizing finds each variable's scaling from at most this many evenly spaced block rows, by this
# many rounds of balancing, and keeps it within 2^±UNIT_RANGE of the first variable's.
SAMPLED_ROWS, BALANCING_ROUNDS, UNIT_RANGE = 2048, 64, 40
# A world's scaling is its largest sampled entry. The diagonal blocks are not rounded, so a penalty
# in one must not push the rest out of range. They count 2^-this, which keeps their squares finite.
DIAGONAL_DISCOUNT = 480
# A stored exponent e, from -126 to 127, is a scale of 2^e. A block's own part of it is limited so
# that a variable's always fits beside it.
EXPONENT_RANGE = 126 - UNIT_RANGE
# A block's column is one vector on a CPU, which may read this far past the last record.
LARGEST_QUANTIZED_BLOCK = 16
# The exponent of `Op.NORMALIZER` at most, so that the power and its inverse are normal numbers.
LARGEST_NORMALIZER = 1000
# A penalty row's diagonal is over this many times its other entries, and the smallest row's too.
PENALTY_RATIO = 10_000


class Matvec(NamedTuple):
    """The vectors of an operator: y ← A x, in each system whose gate is not 0.

    With `b`, it is y ← gate · (b − A x) instead, summed and scaled in float64 before it is rounded.
    """

    x: Array
    y: Array
    worlds: int
    columns: int
    gate: Array | None = None  # float64, by system; None is 1 for all
    b: Array | None = None


class RowScaling(NamedTuple):
    """What the row-scaled test of convergence needs to know of each world's matrix, in float64.

    A world's rows are shared among *parts*. A part has two extremes: its largest weight, and its
    largest diagonal that is over `PENALTY_RATIO` times the rest of its row, or 0.
    """

    weights: Array  # (worlds, n): 1 over the row's largest magnitude, or 0 for a zero row
    extremes: Array  # (worlds, 2, parts)


class Space(NamedTuple):
    """A Krylov solver's workspace."""

    vectors: Array  # (count, worlds, n, columns)
    registers: Array  # float64 (count, systems)
    partials: Array  # float64 (most dots, systems, chunks): a dot's sum over each chunk of rows
    scaling: RowScaling


class VectorPass(NamedTuple):
    """One pass over the rows of each system whose register `gate` is not 0.

    First `out ← Σ register · vector` over the terms, in float64 and in order, unless `out` is -1.
    A term whose register is 0 is not read, and `out` may be one of the terms. Then each dot's sums
    over chunks go to `partials`, in float64. A dot whose second vector is -1 is Σ|u|.

    Unless a dot's register w is -1, row i of both its vectors is first multiplied by the larger of
    register w, and register w + 1 times the row's weight.
    """

    out: int
    gate: int
    terms: Array  # int32 rows of (register, vector)
    dots: Array  # int32 rows of (vector, vector, register)


class Op(enum.IntEnum):
    """An instruction is `(op, target, a, b, c)`. Truth is 1 or 0."""

    CONSTANT = 0  # constants[a]
    TOTAL = 1  # target + i ← the sum of dot a + i's partials, for i < c
    ADD = 2
    SUBTRACT = 3
    MULTIPLY = 4
    DIVIDE = 5
    SQRT = 6
    ABS = 7
    LESS = 8
    AT_MOST = 9
    SELECT = 10  # b if a is not 0, else c
    NORMALIZER = 11  # the power of two that takes a into [½, 1), if allowed; 1 for 0, ∞ and NaN
    AXPY = 12  # target + i += (a + i) · b, for i < c; nothing if b is 0
    ROTATE = 13  # for i < c in turn, (u, v) = target + (i, i + 1) ← (C u + S v, C v − S u),
    #              with C = a + i and S = b + i
    EXTREME = 14  # the largest of the world's extremes of kind a


class Program(NamedTuple):
    """Scalar work, which each system does on its own registers."""

    code: Array  # int32 rows of an instruction
    constants: Array  # float64


class Packed(NamedTuple):
    """A quantized matrix on `BlockRows`. Every array has a leading axis of worlds.

    The block in row i and place e, unless it is the diagonal one, is its world's record
    `e - i - (e > diagonal)`: `size` exponents and then `size²` integers, column after column. Its
    entry (r, c) is `integer · 2^exponent[r] · scaling[c] · scaling[size]`.
    """

    records: Array  # int8 or int16, flat, with LARGEST_QUANTIZED_BLOCK of padding at the very end
    diagonal: Array  # the diagonal blocks, each plus the errors of the blocks in its row
    scaling: Array  # float64 powers of two: one for each variable, and one for the world


# The product with a quantized matrix. It owns any workspace, which only more systems replace.
Multiplier = Callable[[Packed, Matvec], None]


class Sweeper(Protocol):
    """The operator (D + U)⁻¹ D (D + L)⁻¹ of one batch, level by level. It owns what that needs."""

    slots: int  # the numbers of one world's `blocks`, whose layout is the back end's own
    in_place: bool  # whether that is the layout of `values`, so that they may be one array

    def factor(
        self, values: Array, blocks: Array, inverse: Array, failures: Failures, eliminate: bool
    ) -> None:
        """Fill `blocks` and `inverse`, and report the rows that are singular or not finite.

        With `eliminate`, they get the incomplete factor with no fill: row i takes
        `A[i, j] -= A[i, k] D[k]⁻¹ A[k, j]` for each k < i in turn. An entry of D that falls to
        `SINGULAR_EPSILONS` of what it was is zero. If D is then singular, its scalar rows with a
        zero diagonal are *boosted*, and if it still is, all of them: the diagonal becomes the sum
        of the row's magnitudes in D, plus the largest outside D. A row with none there is left.
        """

    def apply(
        self, blocks: Array | Packed, inverse: Array, matvec: Matvec, transpose: bool = False
    ) -> None:
        """L and U are the off-diagonal `blocks`, and D⁻¹ is `inverse`. y may be x."""


class Iterative(Protocol):
    @property
    def chunk_rows(self) -> int:
        """The rows of a chunk. It fixes the order of a dot's sums."""

    @property
    def reads_freely(self) -> bool:
        """Whether the host can look at a register at no cost."""

    # Krylov solvers, and every product with a stored matrix.
    def run_pass(self, vector_pass: VectorPass, space: Space) -> None:
        """Each chunk of rows has one owner, and a dot adds up its chunks in order."""

    def compute(self, program: Program, space: Space) -> None:
        """Scalar arithmetic on the registers. Each system has one owner."""

    def product(self, rows: Product, values: Array, matvec: Matvec) -> None:
        """Each row of the result has one owner, and a system whose gate is shut is left out."""

    def copy_systems(self, matvec: Matvec) -> None:
        """The product with the identity. x need not have the type of y and b."""

    def find_open_worlds(self, gate: Array, where: Array) -> None:
        """Set each world's bool to whether any of its systems has a gate that is not 0."""

    def scale_rows(self, rows: Product, values: Array, scaling: RowScaling) -> None:
        """`rows` has sorted columns, and no duplicates unless it has slots. NaN is passed over."""

    def find_difference(self, array: Array, copy: Array, found: Array) -> None:
        """Set one int32 to 1 if two arrays of one shape differ. On a GPU they are int32."""

    def find_asymmetry(self, rows: BlockRows, mirror: Array, values: Array, found: Array) -> None:
        """Set each world's int32 to 1 if two mirrors differ by over `MIRROR_EPSILONS`, else 0.

        Numbers that are not finite are passed over: they show in the products.
        """

    # Preconditioners.
    def invert_blocks(
        self,
        tables: BlockDiagonal,
        blocks: Array,
        inverse: Array,
        pivots: Array,
        failures: Failures,
    ) -> None:
        """Gauss-Jordan with scaled partial pivoting. `pivots` is int32 workspace, `(worlds, n)`."""

    def multiply_blocks(
        self, tables: BlockDiagonal, blocks: Array, matvec: Matvec, transpose: bool = False
    ) -> None: ...

    def sweeper(self, rows: BlockRows, worlds: int) -> Sweeper:
        """This alone takes host tables."""

    # Quantized matrices.
    def quantize(
        self,
        rows: BlockRows,
        mirror: Array,
        values: Array,
        asymmetric: Array,
        packed: Packed,
        exact: Array,
        squares: Array,
        sums: Array,
    ) -> None:
        """Fill `packed`, keeping each world's symmetry, and copy the diagonal blocks to `exact`.

        `squares`, float64 `(worlds, block rows, 2)`, gets the row's sums of (Q − A)² and of A², in
        the world's scaling. `sums` is float64 workspace, `(worlds, size + 2, size)`.
        """

    def multiplier(self, rows: BlockRows, rough: bool) -> Multiplier:
        """If `rough`, and there is no `matvec.b`, off-diagonal blocks may be summed in float32."""

    def find_stiff(
        self,
        rows: BlockRows,
        values: Array,
        asymmetric: Array,
        mass: float,
        share: float,
        stiff: Array,
    ) -> None:
        """Set each world's float64 to 1 if it is symmetric and over `share` of its rows are light.

        Rows are sampled as for quantizing. One is *light* if its entries in its own variable add up
        to under `mass` times its diagonal.
        """
