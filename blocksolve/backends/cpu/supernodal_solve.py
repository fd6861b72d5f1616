"""Substitutions with a supernodal factor for several right-hand sides, one in each lane.

One thread solves one world for a vector of right-hand sides, reading the panels four rows at a
time, which is the order they are stored in.
"""

from typing import NamedTuple

from blocksolve._jit import step, task
from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.supernodes import Panels
from blocksolve.backends.cpu.arrays import own_row
from blocksolve.backends.cpu.simd import Lanes, fms, not_zero, zero_like
from blocksolve.backends.cpu.spans import Span, numbers, prefetch, vectors
from blocksolve.backends.cpu.strips import Panel, open_panel, row_of
from blocksolve.backends.cpu.threads import share_of
from blocksolve.backends.cpu.work import Work, is_chosen, skips_world
from blocksolve.backends.protocol import Array

ROWS = 4  # a divisor of every strip's height
ROWS_AHEAD, COLUMNS_AHEAD = 16, 32  # how far the right-hand sides and the strips are prefetched


class SolvingInLanes(NamedTuple):
    panels: Panels
    panel_start: Indices
    strip: Lanes
    lanes: Lanes  # the right-hand sides of a pass
    storage: Array
    scratch: Array


@task
def solve_panels(worker: int, workers: int, job: SolvingInLanes, work: Work) -> None:
    panels, panel_start, lanes, storage = job.panels, job.panel_start, job.lanes, job.storage
    x, count = vectors(own_row(job.scratch, worker), 0, lanes), len(panels.height)
    passes = (work.columns + len(lanes) - 1) // len(lanes)
    begin, end = share_of(work.worlds * passes, worker, workers)
    for share in range(begin, end):
        world, column = share // passes, share % passes * len(lanes)
        if skips_world(work, world):
            continue
        factor = numbers(storage, world * panel_start[count])
        offset = world * work.n * work.columns + column
        live = min(len(lanes), work.columns - column)
        rows = panels.caller_row
        _read(rows, numbers(work.b, offset), live, work.columns, x, lanes)
        for p in range(count):
            panel = open_panel(panels, panel_start, factor, p)
            if is_chosen(work, world, rows[panel.first]) and _is_reached(panel, x):
                _forward(panel, factor, x, job.strip, lanes)
        for j in range(len(panels.caller_row) if work.rule.indefinite else 0):
            x[j] = x[j] * (-1 if factor[j] < 0 else 1)
        for p in range(-1 if work.half else count - 1, -1, -1):
            panel = open_panel(panels, panel_start, factor, p)
            if is_chosen(work, world, rows[panel.first]):
                _backward(panel, factor, x, job.strip, lanes)
        _write(rows, x, live, numbers(work.x, offset), work, world, lanes)


@step
def _read(rows: Span, b: Span, live: int, stride: int, x: Span, lanes: Lanes) -> None:
    """Lanes from `live` on repeat the last right-hand side."""
    for j in range(len(rows)):
        prefetch(b, rows[min(j + ROWS_AHEAD, len(rows) - 1)] * stride)
        if live == len(lanes):
            x[j] = vectors(b, rows[j] * stride, lanes)[0]
        else:
            for k in range(len(lanes)):
                numbers(x, j * len(lanes))[k] = b[rows[j] * stride + min(k, live - 1)]


@step
def _write(rows: Span, x: Span, live: int, out: Span, work: Work, world: int, lanes: Lanes) -> None:
    for j in range(len(rows)):
        prefetch(out, rows[min(j + ROWS_AHEAD, len(rows) - 1)] * work.columns)
        if not is_chosen(work, world, rows[j]):
            continue
        if live == len(lanes):
            vectors(out, rows[j] * work.columns, lanes)[0] = x[j]
        else:
            for k in range(live):
                out[rows[j] * work.columns + k] = numbers(x, j * len(lanes))[k]


@step
def _is_reached(panel: Panel, x: Span) -> bool:
    """Whether any of its own rows is not zero. With a sparse right-hand side, few panels are."""
    j = panel.first
    while j < panel.first + panel.width - 1 and not not_zero(x[j]):
        j += 1
    return not_zero(x[j]) != 0


@step
def _forward(panel: Panel, inverse: Span, x: Span, strip: Lanes, lanes: Lanes) -> None:
    own, step = vectors(x, panel.first * len(lanes), lanes), len(strip)
    for top in range(0, panel.height, ROWS):
        L, known = row_of(panel, top, strip), min(top, panel.width)
        s0 = s1 = s2 = s3 = zero_like(x[0])
        for k in range(known):
            prefetch(L, (k + COLUMNS_AHEAD) * step)
            s0, s1 = fms(s0, own[k], L[k * step]), fms(s1, own[k], L[k * step + 1])
            s2, s3 = fms(s2, own[k], L[k * step + 2]), fms(s3, own[k], L[k * step + 3])
        sums = s0, s1, s2, s3
        for i in range(ROWS):
            if top + i < panel.height:
                row = panel.rows[top + i]
                total = x[row] + sums[i]
                for k in range(known, min(top + i, panel.width)):
                    total = fms(total, own[k], L[k * step + i])
                x[row] = total * abs(inverse[row]) if top + i < panel.width else total


@step
def _backward(panel: Panel, inverse: Span, x: Span, strip: Lanes, lanes: Lanes) -> None:
    own, step, zero = vectors(x, panel.first * len(lanes), lanes), len(strip), zero_like(x[0])
    for top in range((panel.height - 1) & -ROWS, -1, -ROWS):
        L, earlier = row_of(panel, top, strip), min(top, panel.width)
        if top < panel.width:
            for i in range(min(ROWS, panel.height - top) - 1, -1, -1):
                row = panel.rows[top + i]
                if top + i < panel.width:
                    x[row] = x[row] * abs(inverse[row])
                for k in range(top, min(top + i, panel.width)):
                    own[k] = fms(own[k], x[row], L[k * step + i])
        x0 = x[panel.rows[top]]
        x1 = x[panel.rows[top + 1]] if top + 1 < panel.height else zero
        x2 = x[panel.rows[top + 2]] if top + 2 < panel.height else zero
        x3 = x[panel.rows[top + 3]] if top + 3 < panel.height else zero
        for k in range(earlier):
            prefetch(L, (k - panel.width - COLUMNS_AHEAD) * step)  # against the hardware's guess
            total = fms(fms(own[k], x0, L[k * step]), x1, L[k * step + 1])
            own[k] = fms(fms(total, x2, L[k * step + 2]), x3, L[k * step + 3])
