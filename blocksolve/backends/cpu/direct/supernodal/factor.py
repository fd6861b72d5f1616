"""Left-looking supernodal Cholesky; or with signs S = ±1, L S Lᵀ and L S Mᵀ (see panels.py).

The unit of work is a *tile*: a range of one panel's rows, in both halves. Its one owner gathers the
matrix's entries into a workspace, subtracts the updates of earlier panels in the order of the
tables, and writes the finished rows to the factor. So the bits do not depend on who runs which.

Threads take ranges of tiles by ticket, in an order in which every tile follows those it reads, and
wait for a panel only when they reach its update. Whatever they wait for is thus already running.
"""

import math
from typing import NamedTuple

from blocksolve._runtime.jit import inline, task
from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.symbolic.supernodes import PANEL_COLUMNS, Panels
from blocksolve.backends.cpu.direct.supernodal.panels import (
    TILE_COLUMNS,
    Blocking,
    Flag,
    Panel,
    Product,
    count_strips,
    diagonal_of,
    half_of,
    multiply,
    open_panel,
    row_of,
    strip_of,
    with_signs,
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
    """A half's storage is the reciprocals of L's diagonal, the `diagonal_of` A, and its panels.

    A reciprocal is negative if its pivot is, or in a definite factor, if a floor zeroed its column.
    """

    panel_start: Indices  # int64: where each panel is stored; the last entry is a half's length
    start: Indices  # panel p has the tiles start[p] : start[p + 1]
    panel: Indices  # by tile
    rows: int  # in a full tile: whole strips, and no fewer than a panel has columns
    room: int  # the numbers of the largest `_Sums`, for one half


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
    half: int  # where M's start, after L's
    top: int  # its rows are the panel's top : bottom
    bottom: int
    place: Span  # for each of those rows of the matrix, its place in a column
    products: Span  # what `multiply` writes
    runs: Span  # what `_find_runs` writes, for each strip of a stack


def room_for_sums(values: int, columns: int, blocking: Blocking) -> tuple[int, int]:
    """The numbers and the integers that `_open_sums` lays out."""
    lanes, stack = len(blocking.lanes), len(blocking.stack)
    values *= 1 + len(blocking.general)
    values += PANEL_COLUMNS * len(blocking.stacked) * len(blocking.signed)
    return values + (TILE_COLUMNS * stack + 2) * lanes, columns + 2 * (lanes + 1) * stack


@task
def factor_tiles(worker: int, workers: int, job: Factoring, work: Work) -> None:
    """The owner of a tile writes its rows of `storage`, which `Tiles` lays out, world by world.

    A worker has a row of `scratch` and of `cells` for its `_Sums`.
    """
    panels, tiles, ranges, progress = job.panels, job.tiles, job.ranges, job.progress
    blocking, storage, count = job.blocking, job.storage, len(panels.height)
    scratch, cells = own_row(job.scratch, worker), own_row(job.cells, worker)
    apart = tiles.panel_start[count] * len(blocking.general)
    while True:
        world, taken = divmod(take_ticket(work.board), len(ranges))
        if world >= work.worlds:
            return
        factor, done = numbers(storage, world * (tiles.panel_start[count] + apart)), world * count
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
            _gather_entries(panels, p, sums, numbers(work.values, world * work.slots), blocking)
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
                _subtract_update(panel, sums, source, first, stop, apart, blocking)

            if top > 0 and len(ranges) > 1:
                wait_for(work.board, progress, done + p, 1)  # the diagonal's tile finishes first
            _finish(panel, sums, caller_row, work, world, apart, blocking)
            for j in range(panel.width if apart and top == 0 else 0):
                panel.inverse[apart + j] = panel.inverse[j]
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
    for i in range(strips * panel.width * (1 + len(blocking.general))):
        cleared[i] = zero_like(cleared[0])
    for i in range(top, bottom):
        place[panel.rows[i]] = i - top
    stride, products = strips * len(lanes), vectors(scratch, 0, lanes)
    return _Sums(values, stride, stride * panel.width, top, bottom, place, products, cells)


@inline
def _room_for_signs(sums: _Sums, blocking: Blocking) -> Span:
    return numbers(sums.values, sums.half * (1 + len(blocking.general)) + len(blocking.lanes))


@inline
def _gather_entries(panels: Panels, p: int, sums: _Sums, values: Span, blocking: Blocking) -> None:
    row, column = panels.entry_row, panels.entry_column
    slot, start = panels.entry_slot, numbers(panels.entry_start, p)
    e = _first_at_least(row, start[0], start[1], sums.top)
    while e < start[1] and row[e] < sums.bottom:
        prefetch(values, slot[min(e + ENTRIES_AHEAD, len(slot) - 1)])
        at = column[e] * sums.stride + row[e] - sums.top
        sums.values[at] = values[slot[e]]
        if len(blocking.general):
            sums.values[sums.half + at] = values[panels.entry_mirror[e]]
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
    panel: Panel, sums: _Sums, source: Panel, first: int, stop: int, apart: int, blocking: Blocking
) -> None:
    """Subtract the source's rows that lie in the tile, times its twin's rows `first : stop`."""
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
        begin = min(top + strips * len(lanes), end)
        needed = min(stop, begin)  # later columns are above the diagonal
        for half in range(1 + len(blocking.general)):
            own, ahead = half_of(source, half, apart), top + strips * len(lanes)
            origin = half * sums.half - panel.first * sums.stride
            whole = Product(top, strips, first, needed, source.width)
            signed = with_signs(own, whole, _room_for_signs(sums, blocking), blocking)
            for column in range(first, needed, TILE_COLUMNS):
                product = Product(top, strips, column, needed, source.width)
                multiply(signed, product, strip_of(own, ahead, lanes), sums.products, blocking)
                ahead = min(ahead + len(lanes), end & -len(lanes))
                for m in range(strips):
                    short_loop()
                    _subtract_strip(origin, sums, source, product, m, blocking)
            if len(blocking.general):
                short_loop()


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
    corner: int, sums: _Sums, source: Panel, product: Product, m: int, blocking: Blocking
) -> None:
    """`corner` is where in the sums this half's column 0 would start."""
    runs, lanes = _runs_of(sums, m, blocking), blocking.lanes
    columns, whole = numbers(source.rows, product.first), runs[2] - runs[0] == len(lanes)
    for run in range(runs[-1]):
        origin = corner + runs[2 * run + 1]
        for c in range(TILE_COLUMNS):
            if c < product.stop - product.first:
                at = vectors(sums.values, origin + columns[c] * sums.stride, lanes)
                part = sums.products[c * len(blocking.stack) + m]
                at[0] = at[0] - (part if whole else keep(part, runs[2 * run], runs[2 * run + 2]))


@inline
def _finish(
    panel: Panel, sums: _Sums, rows: Span, work: Work, world: int, apart: int, blocking: Blocking
) -> None:
    """Factor the diagonal block if this tile holds it, and divide the tile's rows by it."""
    lanes, signed, halves = blocking.lanes, blocking.signed, 1 + len(blocking.general)
    for first in range(0, panel.width, TILE_COLUMNS):
        stop = min(first + TILE_COLUMNS, panel.width)
        begin = max(sums.top, first & -len(lanes))
        for half in range(halves):
            own, values = half_of(panel, half, apart), numbers(sums.values, half * sums.half)
            _update_columns(own, sums, values, begin, first, stop, blocking)
        for j in range(first, stop):
            if sums.top == 0:
                of_l = row_of(panel, j, lanes)
                of_m = numbers(of_l, apart)
                pivot = 1.0 * of_l[j * len(lanes)]
                for k in range(first, j):
                    pivot -= _signed(panel, of_m, k, signed, lanes) * of_l[k * len(lanes)]
                panel.inverse[j] = _invert(pivot, panel.inverse[j], work, world, rows[j])
            for half in range(halves):
                _divide_column(half_of(panel, half, apart), begin, sums.bottom, first, j, blocking)


@inline
def _update_columns(
    panel: Panel, sums: _Sums, values: Span, begin: int, first: int, stop: int, blocking: Blocking
) -> None:
    """Store these columns of the sums in the panel, less the updates of its earlier columns."""
    lanes = blocking.lanes
    for top in range(begin, sums.bottom, len(blocking.stacked)):
        product = Product(top, count_strips(top, sums.bottom, blocking), first, stop, first)
        signed = with_signs(panel, product, _room_for_signs(sums, blocking), blocking)
        multiply(signed, product, strip_of(panel, top, lanes), sums.products, blocking)
        for m in range(product.strips):
            short_loop()
            strip = strip_of(panel, top + m * len(lanes), lanes)
            for c in range(TILE_COLUMNS):
                if first + c < stop:
                    at = vectors(values, (first + c) * sums.stride + top - sums.top, lanes)
                    strip[first + c] = at[m] - sums.products[c * len(blocking.stack) + m]


@inline
def _divide_column(
    panel: Panel, begin: int, bottom: int, first: int, j: int, blocking: Blocking
) -> None:
    """Finish column j, which still lacks the updates of the columns from `first` on."""
    lanes, signed = blocking.lanes, blocking.signed
    row = row_of(panel, j, lanes)
    multiplier = panel.inverse[j] if len(signed) else max(panel.inverse[j], 0)
    for top in range(begin, bottom, len(lanes)):
        strip = strip_of(panel, top, lanes)
        entries = strip[j]
        for k in range(TILE_COLUMNS - 1):
            if first + k < j:
                entries = fms(
                    entries, strip[first + k], _signed(panel, row, first + k, signed, lanes)
                )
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
