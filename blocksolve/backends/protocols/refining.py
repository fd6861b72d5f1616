"""The kernels around a factor that is not definite: equilibration before it, and refinement after.

A *system* is one right-hand side of one block of one world, so that no block hides another. Rows
that a call's `where` leaves out are neither read nor written, and count in no norm. Sums run in the
order of the rows' tables, in float64.
"""

from typing import NamedTuple, Protocol

from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.storage.rows import Rows
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import Call, Sizes

# A system stops at a backward error of this many ε, which a step could hardly lower.
CONVERGED_EPSILONS = 4
# But it goes on while any row's own is over this many, since no norm sees a tiny component of x.
ROW_EPSILONS = 100
# One that stops sooner is accurate if it reached this many. An inconsistent system stalls near √ε.
# As ‖b‖ is at most ‖A‖ ‖x‖, this keeps LAPACK's ratio, ‖b − A x‖ / (ε ‖A‖ ‖x‖), under its 30.
ACCURATE_EPSILONS = 14
# It stops when a step leaves more than this share of the residual: the geometric mean of its three
# measures, since any may reach its floor before the others.
STALLED = 0.9
# A diagonal entry is no measure of its row, as a constraint's regularization is not, if another
# entry is this many times larger than it, and than the geometric mean of both diagonals.
WEAK_DIAGONAL = 10
SETTLED = 0.01  # a row whose largest scaled entry is this near to 1 keeps its scale
NORMS = 7  # see `Refining.residual`
# A system's verdict is 0 while it runs, and then this bit with its findings.
ENDED = 1 << 15


class Balanced(NamedTuple):
    """A matrix A, and the diagonals R and C that bring the entries of R A C to about 1.

    Of a symmetric matrix, the two are one array, S.
    """

    rows: Rows  # uploaded; see `whole_rows`
    kept: Array  # (worlds, slots): A
    left: Array  # (worlds, n): R
    right: Array  # (worlds, n): C
    is_scaled: bool  # whether the factor is that of R A C. If not, R and C only weigh the norms.


class Combination(NamedTuple):
    """Output e is the sum of `weights[k] * source[places[k]]`, for k in start[e] : start[e + 1]."""

    start: Indices
    places: Indices
    weights: Array  # float64


class Systems(NamedTuple):
    """The state of a refined solve. `x`, `norms` and `verdict` are cleared before it starts."""

    x: Array  # (worlds, n, columns)
    r: Array  # likewise: the residual, and then the factor's solution for it
    norms: Array  # (worlds, blocks, columns, NORMS) float64
    given: Array  # (worlds, blocks, columns) float64: ‖R b‖∞
    last: Array  # likewise: the residual one step ago; see `STALLED`
    verdict: Array  # (worlds, blocks, columns) int32
    running: Array  # bool by world: whether any of its systems is
    spoiled: Array  # (worlds, columns) bool: whether any of these systems has no solution


class Refining(Protocol):
    """The `call` of these kernels is the caller's own, with the caller's `b` and `x`."""

    def rescale(self, rows: Rows, old: Array | None, new: Array, sizes: Sizes, call: Call) -> None:
        """One pass of symmetric equilibration over `call.values`. A scale of 0 is not yet known.

        With no `old`, new[i] ← 1 / √|A[i, i]|, or 0 if that entry is 0, or is a `WEAK_DIAGONAL`
        beside one that is not 0. Otherwise, with m = maxⱼ |A[i, j]| old[j], it is √old[i] / √m; or
        old[i] if that is `SETTLED`; or 1 / m if old[i] is 0; or, if m is 0, 1 / √maxⱼ |A[i, j]|,
        and 1 for a row of zeros. Maxima ignore NaN, and a result is clamped to the normal numbers.
        """

    def balance(self, matrix: Balanced, scaled: Array, sizes: Sizes, call: Call) -> None:
        """From `call.values`, fill `kept`, and `scaled` with S A S. Row i owns those with j ≤ i.

        A zero on the diagonal takes the sign of −Σⱼ (S A S)[i, j]² (S A S)[j, j], which is
        the sign that its pivot would have if its neighbours were eliminated first. An entry that
        is not finite is reported as a `BAD_ENTRY`.
        """

    def equilibrate(
        self,
        rows: Rows,
        old: Array | None,
        new: Array,
        kept: Array | None,
        sizes: Sizes,
        call: Call,
    ) -> None:
        """new[i] ← 1 / maxⱼ |A[i, j]| old[j], with 1 for no `old`, and 1 for a row of zeros.

        NaN and the range are treated as in `rescale`. If there is a `kept`, row i copies its slots
        of `call.values` there, and reports one that is not finite as a `BAD_ENTRY`. Under
        `uplo` two rows share a slot, and both write the same value.
        """

    def combine(
        self, combination: Combination, source: Array, out: Array, where: Array | None
    ) -> None:
        """Combine the rows of `(worlds, rows, columns)` arrays. `where` is by world."""

    def choose(self, doubts: Array, out: Array, sizes: Sizes, call: Call) -> None:
        """out ← the blocks that are in `doubts` and that the call chooses: `(worlds, blocks)`."""

    def residual(
        self, matrix: Balanced, systems: Systems, first: bool, sizes: Sizes, call: Call
    ) -> None:
        """r ← b − A x for running systems, times R if `is_scaled`, and 0 for the others.

        If `first`, x is 0. Raise the norms to the largest of |b − A x|, of |b| + |A| |x|, of R
        times each, of |x| / C, of the first over the second, and of the last correction over C. NaN
        is the largest of all. A row's products and sum are compensated, so its error does not grow
        with its length. Under the smallest normal number, digits are lost whatever is done, so that
        number over ε is added to |x|, and to |b| as it is in r.

        Without diagonals, many scales equilibrate a matrix. An entry of R A C that is under √ε, and
        joins two diagonals under 1 / `WEAK_DIAGONAL`, may be as large as any in other units. Its
        row is *adrift*, and no norm vouches for it: if its own error is over √ε, |x| / C becomes
        infinite. An LU is spared that where b is 0, since such a row is often nothing but rounding.
        """

    def judge(
        self, systems: Systems, status: Array, first: bool, final: bool, sizes: Sizes, call: Call
    ) -> None:
        """Give each running system its verdict, set `running`, and clear the norms.

        Its backward error is the larger of the norms' two ratios, with 0 / 0 as 0. It ends if its
        world has a status, or its norms are not finite, or it has converged or stalled (never at
        `first`), or this is `final`. One that a mask leaves out has zero norms, and ends at once.
        An accurate one shows `GROWTH` if ‖x / C‖∞ / ‖R b‖∞ is over 1 / `call.rcond`.

        A b that is almost consistent hides a singular matrix from that test. But each correction
        then adds the same null vector again. So if the ratio is over 1 / √ε, a system has not
        converged, and shows `GROWTH`, while its last correction is over ε / `call.rcond` of x. At
        `final` that is not asked, since x may be its only correction.
        """

    def correct(self, matrix: Balanced, systems: Systems, sizes: Sizes, call: Call) -> None:
        """x ← x + r, with r times C if `is_scaled`, for running systems."""

    def report(self, systems: Systems, status: Array, sizes: Sizes, call: Call) -> None:
        """Report each system's findings to the `BlockStatus`, and set `spoiled`."""

    def deliver(self, systems: Systems, sizes: Sizes, call: Call) -> None:
        """call.x ← x, with NaN in each spoiled column."""
