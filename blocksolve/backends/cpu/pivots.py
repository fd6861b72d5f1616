"""The pivots of a pack: a test of all lanes at once, and a slow way for those that need it."""

from blocksolve._jit import step
from blocksolve.backends.cpu.packs import Pack, is_spare
from blocksolve.backends.cpu.simd import Lanes, Vector, absolute, fma, not_positive
from blocksolve.backends.cpu.spans import Span
from blocksolve.backends.cpu.work import Work, mend_pivot


@step
def doubtful_lanes(pivot: Vector, diagonal: Vector, work: Work) -> int:
    """A bit for each lane whose pivot does not pass as it is."""
    size = absolute(pivot) + (pivot - pivot) if work.rule.indefinite else pivot
    return not_positive(size - fma(work.rule.absolute, absolute(diagonal), work.rule.relative))


@step
def mend_pivots(
    pack: Pack, j: int, doubtful: int, pivot: Span, diagonal: Span, work: Work, lanes: Lanes
) -> None:
    """Replace the doubtful lanes of column j's `pivot`, and `diagonal` by the column's multiplier.

    That is 0 where a floor zeroes the rest of the column, and otherwise 1.
    """
    for k in range(len(lanes)):
        old = pivot[k]
        if is_spare(pack, k):
            pivot[k], diagonal[k] = pivot[k - 1], diagonal[k - 1]
            continue
        if doubtful >> k & 1:
            row = pack.rows[pack.row_start[k] + j]
            pivot[k] = mend_pivot(work, pack.world[k], row, old, diagonal[k])
        diagonal[k] = work.rule.indefinite or old > 0
