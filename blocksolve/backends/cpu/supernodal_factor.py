"""Left-looking supernodal Cholesky, as L S Lᵀ with S = ±1 if the matrix is indefinite.

The unit of work is a *tile*: a range of one panel's rows. Its one owner gathers the matrix's
entries into a workspace, subtracts the updates of earlier panels in the order of the tables, and
writes the finished rows to the factor. So the bits do not depend on who runs which tile.

Threads take ranges of tiles by ticket, in an order in which every tile follows those it reads, and
wait for a panel only when they reach its update. Whatever they wait for is thus already running.
"""

import math
from typing import NamedTuple

from blocksolve._jit import step, task
from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.supernodes import Panels
from blocksolve.backends.cpu.arrays import own_row
from blocksolve.backends.cpu.atomics import atomic_add
from blocksolve.backends.cpu.simd import Lanes, fms, keep, zero_like
from blocksolve.backends.cpu.spans import Span, numbers, vectors
from blocksolve.backends.cpu.strips import (
    TILE_COLUMNS,
    Flag,
    Panel,
    multiply,
    open_panel,
    row_of,
    strip_of,
)
from blocksolve.backends.cpu.work import (
    Work,
    is_chosen,
    mend_pivot,
    passes,
    skips_world,
    take_ticket,
    wait_for,
)
from blocksolve.backends.protocol import Array


class Tiles(NamedTuple):
    """A world's storage is the reciprocals of its diagonal, and then its panels.

    A reciprocal is negative if its pivot is, or in a definite factor, if a floor zeroed its column.
    """

    panel_start: Indices  # int64: where each panel is stored; the last entry is a world's length
    start: Indices  # panel p has the tiles start[p] : start[p + 1]
    panel: Indices  # by tile
    rows: int  # in a full tile: whole strips, and no fewer than a panel has columns
    room: int  # the numbers of the largest `_Sums`


class _Sums(NamedTuple):
    """A tile while it gathers its updates, by columns. There is a vector's margin at each end."""

    values: Span
    stride: int
    top: int  # its rows are the panel's top : bottom
    bottom: int
    place: Span  # for each of those rows of the matrix, its place in a column


class Factoring(NamedTuple):
    panels: Panels
    tiles: Tiles
    ranges: Indices  # of tiles, a row each
    progress: Indices  # how many of each panel's tiles are finished, in each world
    signed: Flag
    lanes: Lanes
    storage: Array
    scratch: Array
    cells: Indices


@task
def factor_tiles(worker: int, workers: int, job: Factoring, work: Work) -> None:
    panels, tiles, ranges, progress = job.panels, job.tiles, job.ranges, job.progress
    signed, lanes, storage = job.signed, job.lanes, job.storage
    workspace, runs = numbers(own_row(job.scratch, worker), len(lanes)), own_row(job.cells, worker)
    place, count = numbers(runs, 2 * len(lanes) + 2), len(panels.height)
    while True:
        world, taken = divmod(take_ticket(work), len(ranges))
        if world >= work.worlds:
            return
        factor, done = numbers(storage, world * tiles.panel_start[count]), world * count
        for tile in range(ranges[taken, 0], 0 if skips_world(work, world) else ranges[taken, 1]):
            p = tiles.panel[tile]
            panel = open_panel(panels, tiles.panel_start, factor, p)
            caller_row = numbers(panels.caller_row, panel.first)
            if not is_chosen(work, world, caller_row[0]):
                continue
            top = (tile - tiles.start[p]) * tiles.rows
            sums = _open_sums(
                panel, top, min(top + tiles.rows, panel.height), workspace, place, lanes
            )
            _gather_entries(panels, p, sums, numbers(work.values, world * work.slots))
            if top == 0:  # each diagonal entry waits where its reciprocal will go
                for j in range(panel.width):
                    panel.inverse[j] = workspace[j * sums.stride + j]

            for u in range(panels.updates.start[p], panels.updates.start[p + 1]):
                s = panels.updates.source[u]
                if len(ranges) > 1:
                    wait_for(work, progress, done + s, tiles.start[s + 1] - tiles.start[s])
                source = open_panel(panels, tiles.panel_start, factor, s)
                first, stop = (
                    panels.updates.first[u],
                    panels.updates.stop[u],
                )
                _subtract_update(panel, sums, source, first, stop, runs, signed, lanes)

            if top > 0 and len(ranges) > 1:
                wait_for(work, progress, done + p, 1)  # only the diagonal's tile can finish first
            _finish(panel, sums, caller_row, work, world, signed, lanes)
            if len(ranges) > 1:
                atomic_add(progress, done + p, 1)


@step
def _open_sums(
    panel: Panel, top: int, bottom: int, values: Span, place: Span, lanes: Lanes
) -> _Sums:
    # An odd number of strips keeps the columns from competing for the same sets of the cache.
    strips = (bottom - top + len(lanes) - 1) // len(lanes) | 1
    cleared = vectors(values, 0, lanes)
    for i in range(strips * panel.width):
        cleared[i] = zero_like(cleared[0])
    for i in range(top, bottom):
        place[panel.rows[i]] = i - top
    return _Sums(values, strips * len(lanes), top, bottom, place)


@step
def _gather_entries(panels: Panels, p: int, sums: _Sums, values: Span) -> None:
    row, column = panels.entry_row, panels.entry_column
    slot, start = panels.entry_slot, numbers(panels.entry_start, p)
    e = _first_at_least(row, start[0], start[1], sums.top)
    while e < start[1] and row[e] < sums.bottom:
        sums.values[column[e] * sums.stride + row[e] - sums.top] = values[slot[e]]
        e += 1


@step
def _first_at_least(rising: Span, low: int, high: int, value: int) -> int:
    if low < high and rising[low] >= value:
        return low
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if rising[middle] < value else (low, middle)
    return low


@step
def _subtract_update(
    panel: Panel,
    sums: _Sums,
    source: Panel,
    first: int,
    stop: int,
    runs: Span,
    signed: Flag,
    lanes: Lanes,
) -> None:
    """Subtract the source's rows that lie in the tile, times its rows `first : stop`."""
    begin, end = first, source.height
    if sums.top > 0:
        begin = _first_at_least(source.rows, stop, end, panel.rows[sums.top])
    if sums.bottom < panel.height:
        end = _first_at_least(source.rows, begin, end, panel.rows[sums.bottom])
    while begin < end:
        top = begin & -len(lanes)
        bottom = min(top + len(lanes), end)
        count = _find_runs(numbers(source.rows, top), begin - top, bottom - top, sums.place, runs)
        whole = count == 1 and bottom - begin == len(lanes)
        needed = min(stop, bottom)  # later columns are above the diagonal
        for column in range(first, needed, TILE_COLUMNS):
            tile = multiply(source, top, column, needed - 1, source.width, signed, lanes)
            for run in range(count):
                origin = runs[2 * run + 1] - panel.first * sums.stride
                for c in range(TILE_COLUMNS):
                    if column + c < needed:
                        at = vectors(
                            sums.values, origin + source.rows[column + c] * sums.stride, lanes
                        )
                        part = tile[c] if whole else keep(tile[c], runs[2 * run], runs[2 * run + 2])
                        at[0] = at[0] - part
        begin = bottom


@step
def _find_runs(rows: Span, first: int, stop: int, place: Span, runs: Span) -> int:
    """Split a strip's lanes into runs that are adjacent in the tile too, and count them.

    `runs` gets each one's first lane and the place that lane 0 would have, and then `stop`.
    """
    runs[0], runs[1], count = first, place[rows[first]] - first, 1
    if place[rows[stop - 1]] - (stop - 1) != runs[1]:
        for lane in range(first + 1, stop):
            runs[2 * count], runs[2 * count + 1] = lane, place[rows[lane]] - lane
            count += runs[2 * count + 1] != runs[2 * count - 1]
    runs[2 * count] = stop
    return count


@step
def _finish(
    panel: Panel, sums: _Sums, caller_row: Span, work: Work, world: int, signed: Flag, lanes: Lanes
) -> None:
    """Factor the diagonal block if this tile holds it, and divide the tile's rows by it."""
    for first in range(0, panel.width, TILE_COLUMNS):
        stop = min(first + TILE_COLUMNS, panel.width)
        begin = max(sums.top, first & -len(lanes))
        for top in range(begin, sums.bottom, len(lanes)):
            tile = multiply(panel, top, first, stop - 1, first, signed, lanes)
            strip = strip_of(panel, top, lanes)
            for c in range(TILE_COLUMNS):
                if first + c < stop:
                    at = vectors(sums.values, (first + c) * sums.stride + top - sums.top, lanes)
                    strip[first + c] = at[0] - tile[c]
        for j in range(first, stop):
            row = row_of(panel, j, lanes)
            if sums.top == 0:
                pivot = 1.0 * row[j * len(lanes)]
                for k in range(first, j):
                    pivot -= _signed(panel, row, k, signed, lanes) * row[k * len(lanes)]
                panel.inverse[j] = _invert(pivot, panel.inverse[j], work, world, caller_row[j])
            multiplier = panel.inverse[j] if len(signed) else max(panel.inverse[j], 0)
            for top in range(begin, sums.bottom, len(lanes)):
                strip = strip_of(panel, top, lanes)
                entries = strip[j]
                for k in range(TILE_COLUMNS - 1):
                    if first + k < j:
                        other = _signed(panel, row, first + k, signed, lanes)
                        entries = fms(entries, strip[first + k], other)
                strip[j] = entries * multiplier


@step
def _signed(panel: Panel, row: Span, k: int, signed: Flag, lanes: Lanes) -> float:
    entry = row[k * len(lanes)]
    return -entry if len(signed) and panel.inverse[k] < 0 else entry


@step
def _invert(pivot: float, diagonal: float, work: Work, world: int, row: int) -> float:
    """The reciprocal of a pivot's root, with the sign that `Tiles` describes."""
    if passes(pivot, diagonal, work):
        return math.copysign(1 / math.sqrt(abs(pivot)), pivot)
    mended = mend_pivot(work, world, row, pivot, diagonal)
    if math.isnan(mended):  # it would cross stored zeros, and fail rows that do not depend on it
        return 0.0
    inverse = 1 / math.sqrt(abs(mended))
    return -inverse if mended < 0 or (work.rule.floors and pivot <= 0) else inverse
