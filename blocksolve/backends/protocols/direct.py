"""The kernels of a factor: what a call asks of them, and how they report failures.

A part allocates only when it first meets a number of columns.
"""

from typing import NamedTuple, Protocol

from blocksolve.analysis.indexing import MAX_INDEX
from blocksolve.analysis.symbolic.schedule import Mirrors
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.errors import Failure

# A[i, j] and A[j, i] may differ by this many ε · max(√|A[i, i] A[j, j]|, the smaller of the two).
# The diagonal counts because an assembled entry can cancel to nothing, but not its rounding error.
# It never allows over √ε of the smaller diagonal, or a penalty would hide a true difference.
MIRROR_EPSILONS = 64
NO_FAILURE = MAX_INDEX
ALTERED = NO_FAILURE - 1  # in `Failures.lowest`: no row failed, but see `BlockStatus`
GRAM_COLUMNS = 8  # whole vectors on a CPU, and whole sectors on a GPU
MIXING = 0.6180339887498949  # see `Backend.spread`; irrational, so that no rows cancel
# A solve is ill-conditioned if it shows a reciprocal condition under this many ε. Rounding lifts a
# singular matrix's to a few ε, and a float32 mesh that falls under 32 has errors from 0.2% up.
RCOND_EPSILONS = 32

# An LU's block is *proven* stable if its growth is at most this, or for a dense block, twice its
# rows. Its backward error is then that of partial pivoting. See `Backend.squares`.
PROVEN_GROWTH = 16
# A symmetric pivot serves if it is this share of its column's largest entry (Bunch and Kaufman).
DOMINANT_SHARE = 0.64
# One of at most this many ε is a rounded zero, and in a square of n rows, one of so many for each.
NULL_EPSILONS, NULL_EPSILONS_PER_ROW = 32, 4

# The operations of a solve, by the caller's row: x ← A⁻¹ b; x ← A⁻ᵀ b, which only an LU is asked
# for; and for a definite A = C Cᵀ with C = L √D, x ← C⁻¹ b and x ← C⁻ᵀ b.
FULL, TRANSPOSED, LOWER_HALF, UPPER_HALF = range(4)

# A block's *findings* are a set of these bits. The highest gives its code, as `CODES` lists them.
FLOORED = 1 << 0
GROWTH = 1 << 1  # x is too large for b; see `Call` and `Refining.judge`
INACCURACY = 1 << 2
GIVEN_NAN = 1 << 3  # b holds one
OVERFLOW = 1 << 4  # x is not finite, for any other reason
LOST_PIVOT = 1 << 5  # it is not finite, as any that follows a bad one may be
SINGULAR_PIVOT = 1 << 6  # an LU's is zero, or one that could be replaced is not finite
BAD_PIVOT = 1 << 7
ASYMMETRY = 1 << 8
BAD_ENTRY = 1 << 9  # the matrix holds a NaN or an infinity, which explains all above
BAD_INDEX, TOO_LARGE = 1 << 10, 1 << 11  # see `Islander.factor`
CODES = tuple(
    map(
        int,
        (
            Failure.FLOORED,
            Failure.ILL_CONDITIONED,
            Failure.INACCURATE,
            *[Failure.NONFINITE] * 3,
            Failure.SINGULAR,
            Failure.NOT_POSITIVE_DEFINITE,
            Failure.NOT_SYMMETRIC,
            Failure.NONFINITE,
            Failure.BAD_INDEX,
            Failure.CAPACITY,
        ),
    )
)
SOLVE_FINDINGS = GROWTH | INACCURACY | GIVEN_NAN | OVERFLOW
NEWS_SHIFT = 16  # see `BlockStatus`


class Pivoting(NamedTuple):
    """What becomes of a pivot d in row r. One that is not finite always fails.

    It passes as it is if it exceeds `relative` · |A[r, r]| + `absolute`, and by default fails
    otherwise. If the rule `floors`, d becomes `relative` · A[r, r] instead, unless that is under
    `absolute`; and if d ≤ 0 the rest of its column is multiplied by 0. If it `has_signs`, |d| is
    compared, and becomes `substitute` with d's sign bit, or fails if there is no substitute.
    """

    relative: float = 0.0
    absolute: float = 0.0
    floors: bool = False
    has_signs: bool = False
    substitute: float = 0.0


class Sizes(NamedTuple):
    """What is fixed for the life of a factor."""

    worlds: int
    n: int
    slots: int  # of one world's values, after any merge
    dtype: DType
    blocks: int = 1
    pivoting: Pivoting = Pivoting()


class Failures(NamedTuple):
    """Where kernels report: each world keeps the lowest rank of a failed row, or NO_FAILURE.

    A bad pivot spoils only rows that are eliminated later, so the lowest rank is a true failure,
    whichever thread gets there first.
    """

    lowest: Array  # int32, by world
    rank: Array  # int32, by row: its place in the elimination order. Empty if kernels report rows


class BlockStatus(NamedTuple):
    """The same by block, so that a block that a mask leaves out keeps what was found in it.

    A block of a world has two int32: n less the lowest rank that failed (0 if none did), and the
    number of pivots that were altered. Kernels report to `news`, by atomic maximum and sum, and
    also to `Failures.lowest`, so that `settle` need not read the blocks of a world with no news.
    One more int32 holds its findings, and from bit `NEWS_SHIFT` on, those of the step at hand.
    """

    block_of_row: Array
    news: Array  # (worlds, blocks, 2); zero between steps
    records: Array  # likewise, from each block's last factorization
    findings: Array  # (worlds, blocks)
    floored: Array  # by world: the sum of its records' altered pivots
    failure: Array  # by world: the highest code of its blocks


class Call(NamedTuple):
    """One call's work: factor if there are `values`, then solve if there is a `b`.

    `where` has a bool for each world, or for each block of each world. What it leaves out is not
    written, in the factor or in `x`, and nothing that its values hold is reported.

    A full solve with an `rcond` is *judged*, for each block and column. Its `Evidence` gives the
    Rayleigh quotient xᵀA x / xᵀ diag(A) x, which must not be under `rcond`. That bounds the least
    eigenvalue of the scaled matrix, and is near it whenever the weakest mode dominates x.
    """

    values: Array | None
    failures: Failures
    b: Array | None
    x: Array | None  # may be `b`
    columns: int
    block_status: BlockStatus | None = None  # a preconditioner has none
    where: Array | None = None
    operation: int = FULL
    rcond: float = 0.0


class Evidence(NamedTuple):
    """What a solve shows of some of a block's rows, in float64. NaN is the largest of all numbers.

    A kernel adds it up in an order that does not depend on the threads.
    """

    norm: float  # Σ A[i, i] x[i]²
    energy: float  # Σ x[i] b[i]
    solved: float  # the largest |x[i]|
    given: float  # the largest |b[i]|


class Profile(NamedTuple):
    """What a factor L D Lᵀ tells of its matrix. Arrays are `(worlds, n)`, by the caller's row.

    Of an indefinite factor, only `pivots` means anything. They multiply to the determinant, up to
    its sign for an LU. Its squares and trees also give 1 / R as `diagonal` and 1 / C as `weights`.
    """

    diagonal: Array  # of the matrix
    pivots: Array  # D
    weights: Array  # D[k] Σᵢ L[i, k]² / diagonal[i]: at most the scaled matrix's norm


class Summary(NamedTuple):
    """A profile's totals, as a float64 for each world."""

    logdet: Array  # Σ log |D[k]|
    norm: Array  # the largest weight, and at least 1
    negatives: Array  # how many pivots are negative


class Part(Protocol):
    """The factor of all blocks that use one family of kernels. It touches only their rows."""

    storage: Array  # the factor's values, flat: all that a copy of this part needs

    @property
    def nbytes(self) -> int:
        """Its storage and workspaces."""


class Stages(NamedTuple):
    """What a step goes through. Tables are uploaded.

    The later row of each pair of `mirrors` that differ by more than rounding is reported. The parts
    factor and solve. If there is a `status`, the step is then settled:

    - If it factored, its failures move to `status`, leaving NO_FAILURE behind. With a
      `BlockStatus`, the chosen blocks' news replace their records and findings first, and `status`,
      `floored` and `failure` are what those amount to.
    - If it was only judged, the news replace the chosen blocks' `SOLVE_FINDINGS`.
    - If it solved, the chosen rows of each world with a non-zero status are filled with NaN.
    """

    mirrors: Mirrors | None
    parts: list[Part]
    perm: Array | None  # the row of each rank; None if kernels report rows
    status: Array | None


class Run(Protocol):
    """Takes a step through its stages. The arguments are `Call`'s.

    It returns whether it knows, with no read from a device, that no code is above `FLOORED`.
    """

    def __call__(
        self,
        values: Array | None,
        b: Array | None,
        x: Array | None,
        columns: int,
        where: Array | None = None,
        operation: int = FULL,
        rcond: float = 0.0,
    ) -> bool: ...
