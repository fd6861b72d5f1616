"""The kernels around an indefinite factor: equilibration before it, and refinement after.

A *system* is one right-hand side of one world. Rows that a step's `where` leaves out are neither
read nor written, and count in no norm. Sums run in the order of the rows' tables, in float64.
"""

import enum
from typing import NamedTuple, Protocol

from blocksolve.analysis.rows import Rows
from blocksolve.backends.protocol import Array, Sizes, Step

# A system stops at a backward error of this many ε, which the rounding of x alone can cause.
CONVERGED_EPSILONS = 1
# One that stops sooner is accurate if it reached this many. An inconsistent system stalls near √ε.
# As ‖b‖ is at most ‖A‖ ‖x‖, this keeps LAPACK's ratio, ‖b − A x‖ / (ε ‖A‖ ‖x‖), under its 30.
ACCURATE_EPSILONS = 14
# It stops when a step leaves more than this share of the scaled residual.
STALLED = 0.9


class Balanced(NamedTuple):
    """A symmetric matrix A, and the diagonal S that brings the entries of S A S to at most 1."""

    rows: Rows  # uploaded; see `symmetric_rows`
    kept: Array  # (worlds, slots): A
    scaled: Array  # (worlds, slots): S A S
    scales: Array  # (worlds, n): S


class Verdict(enum.IntEnum):
    RUNNING = 0
    ACCURATE = 1
    INACCURATE = 2
    VOID = 3  # its world failed, or its b is not finite


class Systems(NamedTuple):
    """The state of a refined solve. All but `r` are cleared before it starts."""

    x: Array  # (worlds, n, columns)
    r: Array  # likewise: the scaled residual, and then the factor's solution for it
    norms: Array  # (worlds, columns, 4) float64; see `residual`
    last: Array  # (worlds, columns) float64: the scaled residual's norm one step ago
    verdict: Array  # (worlds, columns) int32
    running: Array  # bool by world: whether any of its systems is


class Refining(Protocol):
    """The `step` of these kernels is the caller's own, with the caller's `b` and `x`."""

    def rescale(self, rows: Rows, old: Array | None, new: Array, sizes: Sizes, step: Step) -> None:
        """One pass of equilibration over `step.values`. A scale of 0 is one not yet known.

        With no `old`, new[i] ← 1 / √|A[i, i]|, or 0 if that entry is 0. Otherwise, with
        m = maxⱼ |A[i, j]| old[j], it is √old[i] / √m; or 1 / m if old[i] is 0; or, if m is 0,
        1 / √maxⱼ |A[i, j]|, and 1 for a row of zeros. Maxima ignore NaN, and a result is clamped
        to the normal numbers of the type.
        """

    def balance(self, matrix: Balanced, sizes: Sizes, step: Step) -> None:
        """Fill `kept` and `scaled` from `step.values`. Row i owns its entries with j ≤ i.

        A zero on the diagonal takes the sign of −Σⱼ (S A S)[i, j]² (S A S)[j, j], which is
        the sign that its pivot would have if its neighbours were eliminated first.
        """

    def residual(
        self, matrix: Balanced, systems: Systems, first: bool, sizes: Sizes, step: Step
    ) -> None:
        """r ← S (b − A x) for running systems, and 0 for the others. If `first`, x is 0.

        Raise the norms to the largest of |b − A x|, of |b| + |A| |x|, and of S times each. NaN
        counts as infinity. A row's sum is compensated, so its error does not grow with its length.
        """

    def judge(
        self, systems: Systems, status: Array, first: bool, final: bool, sizes: Sizes, step: Step
    ) -> None:
        """Give each running system its verdict, set `running`, and clear the norms.

        Its backward error is the larger of the norms' two ratios, with 0 / 0 as 0. If `first`, it
        is VOID for a non-zero status or an infinite second norm. It runs on unless it has
        converged, or stalled (never at first), or this is `final`. A world that a mask by world
        leaves out has zero norms, and so is ACCURATE at once.
        """

    def correct(self, matrix: Balanced, systems: Systems, sizes: Sizes, step: Step) -> None:
        """x ← x + S r, for running systems."""

    def deliver(self, systems: Systems, sizes: Sizes, step: Step) -> None:
        """step.x ← x. It is NaN for a VOID system, and for a world with an INACCURATE one."""
