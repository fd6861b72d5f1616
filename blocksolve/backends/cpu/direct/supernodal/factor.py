"""Left-looking supernodal Cholesky, as L S Lᵀ with S = ±1 if the matrix is indefinite.

The unit of work is a *tile*: a range of one panel's rows. Its one owner gathers the matrix's
entries into a workspace, subtracts the updates of earlier panels in the order of the tables, and
writes the finished rows to the factor. So the bits do not depend on who runs which tile.

Threads take ranges of tiles by ticket, in an order in which every tile follows those it reads, and
wait for a panel only when they reach its update. Whatever they wait for is thus already running.
"""

import math
from typing import NamedTuple

from blocksolve._runtime.jit import inline, task
from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.symbolic.supernodes import Panels
from blocksolve.backends.cpu.direct.supernodal.panels import (
    TILE_COLUMNS,
    Blocking,
    Flag,
    Panel,
    Product,
    count_strips,
    diagonal_of,
    multiply,
    open_panel,
    row_of,
    strip_of,
)
from blocksolve.backends.cpu.direct.work import (
    Work,
    is_chosen,
    passes,
    perturb_pivot,
    skips_world,
)
from blocksolve.backends.cpu.llvm.atomics import atomic_add
from blocksolve.backends.cpu.llvm.spans import Span, numbers, prefetch, short_loop, vectors
from blocksolve.backends.cpu.llvm.vectors import Lanes, fms, keep, zero_like
from blocksolve.backends.cpu.runtime.arrays import own_row
from blocksolve.backends.cpu.runtime.scheduler import take_ticket, wait_for
from blocksolve.backends.protocols.arrays import Array

ENTRIES_AHEAD = 64  # how far the matrix's values are prefetched


class Tiles(NamedTuple):
    """A world's storage is the reciprocals of L's diagonal, the `diagonal_of` A, and its panels.

    A reciprocal is negative if its pivot is, or in a definite factor, if a floor zeroed its column.
    """

    panel_start: Indices  # int64: where each panel is stored; the last entry is a world's length
    start: Indices  # panel p has the tiles start[p] : start[p + 1]
    panel: Indices  # by tile
    rows: int  # in a full tile: whole strips, and no fewer than a panel has columns
    room: int  # the numbers of the largest `_Sums`


class Factoring(NamedTuple):
    panels: Panels
    tiles: Tiles
    ranges: Indices  # of tiles, a row each
    progress: Indices  # how many of each panel's tiles are finished, in each world
    blocking: Blocking
    storage: Array
    scratch: Array
    cells: Indices


class _Sums(NamedTuple):
    """A tile's entries of the matrix, less the updates so far, by columns in a worker's memory.

    An update's rows are a subset of the tile's, so each strip of it is subtracted in *runs* of
    lanes that are adjacent in both.
    """

    values: Span  # with a vector's margin at each end
    stride: int
    top: int  # its rows are the panel's top : bottom
    bottom: int
    place: Span  # for each of those rows of the matrix, its place in a column
    products: Span  # what `multiply` writes
    runs: Span  # what `_find_runs` writes, for each strip of a stack


def room_for_sums(values: int, columns: int, blocking: Blocking) -> tuple[int, int]:
    """The numbers and the integers that `_open_sums` lays out."""
    lanes, stack = len(blocking.lanes), len(blocking.stack)
    return values + (TILE_COLUMNS * stack + 2) * lanes, columns + 2 * (lanes + 1) * stack


@task
def factor_tiles(worker: int, workers: int, job: Factoring, work: Work) -> None:
    """The owner of a tile writes its rows of `storage`, which `Tiles` lays out, world by world.

    A worker has a row of `scratch` and of `cells` for its `_Sums`.
    """
    panels, tiles, ranges, progress = job.panels, job.tiles, job.ranges, job.progress
    blocking, storage, count = job.blocking, job.storage, len(panels.height)
    scratch, cells = own_row(job.scratch, worker), own_row(job.cells, worker)
    while True:
        world, taken = divmod(take_ticket(work.board), len(ranges))
        if world >= work.worlds:
            return
        factor, done = numbers(storage, world * tiles.panel_start[count]), world * count
        diagonal = diagonal_of(factor, tiles.panel_start)
        for tile in range(ranges[taken, 0], 0 if skips_world(work, world) else ranges[taken, 1]):
            p = tiles.panel[tile]
            panel = open_panel(panels, tiles.panel_start, factor, p)
            caller_row = numbers(panels.caller_row, panel.first)
            if not is_chosen(work, world, caller_row[0]):
                continue
            top = (tile - tiles.start[p]) * tiles.rows
            bottom = min(top + tiles.rows, panel.height)
            sums = _open_sums(panel, top, bottom, scratch, cells, blocking)
            _gather_entries(panels, p, sums, numbers(work.values, world * work.slots))
            if top == 0:  # each diagonal entry waits where its reciprocal will go
                for j in range(panel.width):
                    entry = sums.values[j * sums.stride + j]
                    panel.inverse[j] = diagonal[panel.first + j] = entry

            for u in range(panels.updates.start[p], panels.updates.start[p + 1]):
                s = panels.updates.source[u]
                if len(ranges) > 1:
                    wait_for(work.board, progress, done + s, tiles.start[s + 1] - tiles.start[s])
                source = open_panel(panels, tiles.panel_start, factor, s)
                first, stop = panels.updates.first[u], panels.updates.stop[u]
                _subtract_update(panel, sums, source, first, stop, blocking)

            if top > 0 and len(ranges) > 1:
                wait_for(work.board, progress, done + p, 1)  # the diagonal's tile finishes first
            _finish(panel, sums, caller_row, work, world, blocking)
            if len(ranges) > 1:
                atomic_add(progress, done + p, 1)


@inline
def _open_sums(
    panel: Panel, top: int, bottom: int, scratch: Span, cells: Span, blocking: Blocking
) -> _Sums:
    lanes = blocking.lanes
    values = numbers(scratch, TILE_COLUMNS * len(blocking.stacked) + len(lanes))
    place = numbers(cells, 2 * (len(lanes) + 1) * len(blocking.stack))
    # An odd number of strips keeps the columns from competing for the same sets of the cache.
    strips = (bottom - top + len(lanes) - 1) // len(lanes) | 1
    cleared = vectors(values, 0, lanes)
    for i in range(strips * panel.width):
        cleared[i] = zero_like(cleared[0])
    for i in range(top, bottom):
        place[panel.rows[i]] = i - top
    return _Sums(values, strips * len(lanes), top, bottom, place, vectors(scratch, 0, lanes), cells)


@inline
def _gather_entries(panels: Panels, p: int, sums: _Sums, values: Span) -> None:
    row, column = panels.entry_row, panels.entry_column
    slot, start = panels.entry_slot, numbers(panels.entry_start, p)
    e = _first_at_least(row, start[0], start[1], sums.top)
    while e < start[1] and row[e] < sums.bottom:
        prefetch(values, slot[min(e + ENTRIES_AHEAD, len(slot) - 1)])
        sums.values[column[e] * sums.stride + row[e] - sums.top] = values[slot[e]]
        e += 1


@inline
def _first_at_least(rising: Span, low: int, high: int, value: int) -> int:
    if low < high and rising[low] >= value:
        return low
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if rising[middle] < value else (low, middle)
    return low


@inline
def _subtract_update(
    panel: Panel, sums: _Sums, source: Panel, first: int, stop: int, blocking: Blocking
) -> None:
    """Subtract the source's rows that lie in the tile, times its rows `first : stop`."""
    begin, end, lanes = first, source.height, blocking.lanes
    if sums.top > 0:
        begin = _first_at_least(source.rows, stop, end, panel.rows[sums.top])
    if sums.bottom < panel.height:
        end = _first_at_least(source.rows, begin, end, panel.rows[sums.bottom])
    while begin < end:
        top = begin & -len(lanes)
        strips = count_strips(top, end, blocking)
        for m in range(strips):
            short_loop()
            row = top + m * len(lanes)
            live = max(begin - row, 0), min(end - row, len(lanes))
            _find_runs(numbers(source.rows, row), live, sums.place, _runs_of(sums, m, blocking))
        ahead = top + strips * len(lanes)
        begin = min(ahead, end)
        needed = min(stop, begin)  # later columns are above the diagonal
        for column in range(first, needed, TILE_COLUMNS):
            product = Product(top, strips, column, needed, source.width)
            multiply(source, product, strip_of(source, ahead, lanes), sums.products, blocking)
            ahead = min(ahead + len(lanes), end & -len(lanes))
            for m in range(strips):
                short_loop()
                _subtract_strip(panel, sums, source, product, m, blocking)


@inline
def _runs_of(sums: _Sums, m: int, blocking: Blocking) -> Span:
    return numbers(sums.runs, 2 * m * (len(blocking.lanes) + 1) + 1)


@inline
def _find_runs(rows: Span, live: tuple[int, int], place: Span, runs: Span) -> None:
    """Split a range of a strip's lanes into runs, whose number goes to `runs[-1]`.

    `runs` gets each one's first lane and the place that lane 0 would have, and then `stop`.
    """
    first, stop = live
    runs[0], runs[1], count = first, place[rows[first]] - first, 1
    if place[rows[stop - 1]] - (stop - 1) != runs[1]:
        for lane in range(first + 1, stop):
            runs[2 * count], runs[2 * count + 1] = lane, place[rows[lane]] - lane
            count += runs[2 * count + 1] != runs[2 * count - 1]
    runs[-1], runs[2 * count] = count, stop


@inline
def _subtract_strip(
    panel: Panel, sums: _Sums, source: Panel, product: Product, m: int, blocking: Blocking
) -> None:
    runs, lanes = _runs_of(sums, m, blocking), blocking.lanes
    columns, whole = numbers(source.rows, product.first), runs[2] - runs[0] == len(lanes)
    for run in range(runs[-1]):
        origin = runs[2 * run + 1] - panel.first * sums.stride
        for c in range(TILE_COLUMNS):
            if c < product.stop - product.first:
                at = vectors(sums.values, origin + columns[c] * sums.stride, lanes)
                part = sums.products[c * len(blocking.stack) + m]
                at[0] = at[0] - (part if whole else keep(part, runs[2 * run], runs[2 * run + 2]))


@inline
def _finish(
    panel: Panel, sums: _Sums, caller_row: Span, work: Work, world: int, blocking: Blocking
) -> None:
    """Factor the diagonal block if this tile holds it, and divide the tile's rows by it."""
    lanes, signed = blocking.lanes, blocking.signed
    for first in range(0, panel.width, TILE_COLUMNS):
        stop = min(first + TILE_COLUMNS, panel.width)
        begin = max(sums.top, first & -len(lanes))
        for top in range(begin, sums.bottom, len(blocking.stacked)):
            product = Product(top, count_strips(top, sums.bottom, blocking), first, stop, first)
            multiply(panel, product, strip_of(panel, top, lanes), sums.products, blocking)
            for m in range(product.strips):
                short_loop()
                strip = strip_of(panel, top + m * len(lanes), lanes)
                for c in range(TILE_COLUMNS):
                    if first + c < stop:
                        at = vectors(sums.values, (first + c) * sums.stride + top - sums.top, lanes)
                        strip[first + c] = at[m] - sums.products[c * len(blocking.stack) + m]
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


@inline
def _signed(panel: Panel, row: Span, k: int, signed: Flag, lanes: Lanes) -> float:
    entry = row[k * len(lanes)]
    return -entry if len(signed) and panel.inverse[k] < 0 else entry


@inline
def _invert(pivot: float, diagonal: float, work: Work, world: int, row: int) -> float:
    """The reciprocal of a pivot's root, with the sign that `Tiles` describes."""
    if passes(pivot, diagonal, work):
        return math.copysign(1 / math.sqrt(abs(pivot)), pivot)
    perturbed = perturb_pivot(work, world, row, pivot, diagonal)
    if math.isnan(perturbed):  # it would cross stored zeros, and fail rows that do not depend on it
        return 0.0
    inverse = 1 / math.sqrt(abs(perturbed))
    return -inverse if perturbed < 0 or (work.rule.floors and pivot <= 0) else inverse
