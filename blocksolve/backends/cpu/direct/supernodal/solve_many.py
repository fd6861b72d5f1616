"""Substitutions with a supernodal factor for several right-hand sides, one in each lane.

One thread solves one world for a vector of right-hand sides, reading the panels four rows at a
time, which is the order they are stored in.
"""

from typing import NamedTuple

from blocksolve._runtime.jit import inline, task
from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.symbolic.supernodes import Panels
from blocksolve.backends.cpu.direct.supernodal.panels import (
    Panel,
    diagonal_of,
    halves_of,
    open_panel,
    row_of,
)
from blocksolve.backends.cpu.direct.work import Work, is_chosen, judge, skips_world
from blocksolve.backends.cpu.llvm.floats import convert
from blocksolve.backends.cpu.llvm.spans import Span, numbers, prefetch, short_loop, vectors
from blocksolve.backends.cpu.llvm.vectors import (
    Lanes,
    Vector,
    fma,
    fms,
    lane,
    not_zero,
    peak,
    zero_like,
)
from blocksolve.backends.cpu.runtime.arrays import own_row
from blocksolve.backends.cpu.runtime.shares import share_of
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import LOWER_HALF, TRANSPOSED, UPPER_HALF, Evidence

ROWS = 4  # a divisor of every strip's height
ROWS_AHEAD, COLUMNS_AHEAD = 16, 32  # how far the right-hand sides and the strips are prefetched


class SolvingInLanes(NamedTuple):
    panels: Panels
    panel_start: Indices
    apart: int  # see `half_of`
    strip: Lanes
    lanes: Lanes  # the right-hand sides of a round
    storage: Array
    scratch: Array


class _Rows(NamedTuple):
    """A block's share of the right-hand sides of one round."""

    caller: Span  # by column, as is the matrix's diagonal
    diagonal: Span
    first: int
    stop: int
    live: int  # lanes


@task
def solve_panels(worker: int, workers: int, job: SolvingInLanes, work: Work) -> None:
    """Workers share out all worlds' rounds, and own those columns of `work.x`.

    A worker's row of `scratch` is x in the factor's order, a vector for each row.
    """
    panels, lanes = job.panels, job.lanes
    x = vectors(own_row(job.scratch, worker), 0, lanes)
    rounds = (work.columns + len(lanes) - 1) // len(lanes)
    begin, end = share_of(work.worlds * rounds, worker, workers)
    for share in range(begin, end):
        world, column, first = share // rounds, share % rounds * len(lanes), 0
        for root in range(0 if skips_world(work, world) else len(panels.height)):
            if panels.parent[root] < 0:
                if is_chosen(work, world, panels.caller_row[panels.first[root]]):
                    _solve_block(job, first, root + 1, world, column, x, work)
                first = root + 1


@inline
def _solve_block(
    job: SolvingInLanes, first: int, stop: int, world: int, column: int, x: Span, work: Work
) -> None:
    """The block whose panels are `first : stop`, for the right-hand sides from `column` on."""
    panels, panel_start, lanes = job.panels, job.panel_start, job.lanes
    swaps = work.operation == TRANSPOSED
    factor, upper = halves_of(job.storage, panel_start, job.apart, world, swaps)
    rows = _Rows(
        panels.caller_row,
        diagonal_of(factor, panel_start),
        panels.first[first],
        panels.first[stop],
        min(len(lanes), work.columns - column),
    )
    offset = world * work.n * work.columns + column
    given = _read(rows, numbers(work.b, offset), work.columns, x, lanes)
    energy = convert(zero_like(given), 0.0)
    for p in range(first, first if work.operation == UPPER_HALF else stop):
        panel = open_panel(panels, panel_start, factor, p)
        if _is_reached(panel, x):
            _forward(panel, factor, x, job.strip, lanes)
            for j in range(panel.first, panel.first + panel.width if work.rcond else 0):
                short_loop()
                energy = fma(energy, convert(x[j], 0.0), convert(x[j], 0.0))  # of L⁻¹ b
    for j in range(rows.first, rows.stop if work.rule.has_signs else 0):
        x[j] = x[j] * (-1 if factor[j] < 0 else 1)
    for p in range(-1 if work.operation == LOWER_HALF else stop - 1, first - 1, -1):
        _backward(open_panel(panels, panel_start, upper, p), upper, x, job.strip, lanes)
    norm, solved = _write(rows, x, numbers(work.x, offset), work, lanes)
    for k in range(rows.live if work.rcond else 0):
        short_loop()
        sums = Evidence(lane(norm, k), lane(energy, k), 1.0 * lane(solved, k), 1.0 * lane(given, k))
        judge(work, world, rows.caller[rows.first], sums)


@inline
def _read(rows: _Rows, b: Span, stride: int, x: Span, lanes: Lanes) -> Vector:
    """Return ‖b‖∞. Lanes that are not live repeat the last right-hand side."""
    row, norm = rows.caller, zero_like(x[0])
    for j in range(rows.first, rows.stop):
        prefetch(b, row[min(j + ROWS_AHEAD, len(row) - 1)] * stride)
        if rows.live == len(lanes):
            x[j] = vectors(b, row[j] * stride, lanes)[0]
        else:
            for k in range(len(lanes)):
                numbers(x, j * len(lanes))[k] = b[row[j] * stride + min(k, rows.live - 1)]
        norm = peak(norm, x[j])
    return norm


@inline
def _write(rows: _Rows, x: Span, out: Span, work: Work, lanes: Lanes) -> tuple[Vector, Vector]:
    """Return `norm` and `solved` of the lanes' `Evidence`."""
    row, solved = rows.caller, zero_like(x[0])
    norm = convert(solved, 0.0)
    for j in range(rows.first, rows.stop):
        prefetch(out, row[min(j + ROWS_AHEAD, len(row) - 1)] * work.columns)
        if work.rcond:
            wide = convert(x[j], 0.0)
            norm, solved = fma(norm, wide * rows.diagonal[j], wide), peak(solved, x[j])
        if rows.live == len(lanes):
            vectors(out, row[j] * work.columns, lanes)[0] = x[j]
        else:
            for k in range(rows.live):
                out[row[j] * work.columns + k] = numbers(x, j * len(lanes))[k]
    return norm, solved


@inline
def _is_reached(panel: Panel, x: Span) -> bool:
    """Whether any of its own rows is not zero. With a sparse right-hand side, few panels are."""
    j = panel.first
    while j < panel.first + panel.width - 1 and not not_zero(x[j]):
        j += 1
    return not_zero(x[j]) != 0


@inline
def _forward(panel: Panel, inverse: Span, x: Span, strip: Lanes, lanes: Lanes) -> None:
    own, stride = vectors(x, panel.first * len(lanes), lanes), len(strip)
    for top in range(0, panel.height, ROWS):
        L, known = row_of(panel, top, strip), min(top, panel.width)
        s0 = s1 = s2 = s3 = zero_like(x[0])
        for k in range(known):
            prefetch(L, (k + COLUMNS_AHEAD) * stride)
            s0, s1 = fms(s0, own[k], L[k * stride]), fms(s1, own[k], L[k * stride + 1])
            s2, s3 = fms(s2, own[k], L[k * stride + 2]), fms(s3, own[k], L[k * stride + 3])
        sums = s0, s1, s2, s3
        for i in range(ROWS):
            if top + i < panel.height:
                row = panel.rows[top + i]
                total = x[row] + sums[i]
                for k in range(known, min(top + i, panel.width)):
                    total = fms(total, own[k], L[k * stride + i])
                x[row] = total * abs(inverse[row]) if top + i < panel.width else total


@inline
def _backward(panel: Panel, inverse: Span, x: Span, strip: Lanes, lanes: Lanes) -> None:
    own, stride, zero = vectors(x, panel.first * len(lanes), lanes), len(strip), zero_like(x[0])
    for top in range((panel.height - 1) & -ROWS, -1, -ROWS):
        L, earlier = row_of(panel, top, strip), min(top, panel.width)
        if top < panel.width:
            for i in range(min(ROWS, panel.height - top) - 1, -1, -1):
                row = panel.rows[top + i]
                if top + i < panel.width:
                    x[row] = x[row] * abs(inverse[row])
                for k in range(top, min(top + i, panel.width)):
                    own[k] = fms(own[k], x[row], L[k * stride + i])
        x0 = x[panel.rows[top]]
        x1 = x[panel.rows[top + 1]] if top + 1 < panel.height else zero
        x2 = x[panel.rows[top + 2]] if top + 2 < panel.height else zero
        x3 = x[panel.rows[top + 3]] if top + 3 < panel.height else zero
        for k in range(earlier):
            prefetch(L, (k - panel.width - COLUMNS_AHEAD) * stride)  # against the hardware's guess
            total = fms(fms(own[k], x0, L[k * stride]), x1, L[k * stride + 1])
            own[k] = fms(fms(total, x2, L[k * stride + 2]), x3, L[k * stride + 3])
