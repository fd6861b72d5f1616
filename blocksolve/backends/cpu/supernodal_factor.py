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
from blocksolve.backends.cpu.simd import Lanes, fms
from blocksolve.backends.cpu.spans import Span, numbers, short_loop, vectors
from blocksolve.backends.cpu.strips import (
    TILE_COLUMNS,
    Blocking,
    Flag,
    Panel,
    Product,
    count_strips,
    multiply,
    open_panel,
    row_of,
    scales_of,
    strip_of,
)
from blocksolve.backends.cpu.supernodal_update import (
    Sums,
    gather_entries,
    open_sums,
    subtract_update,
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
    """A world's storage is the reciprocals of L's diagonal, the `scales_of` A, and its panels.

    A reciprocal is negative if its pivot is, or in a definite factor, if a floor zeroed its column.
    """

    panel_start: Indices  # int64: where each panel is stored; the last entry is a world's length
    start: Indices  # panel p has the tiles start[p] : start[p + 1]
    panel: Indices  # by tile
    rows: int  # in a full tile: whole strips, and no fewer than a panel has columns
    room: int  # the numbers of the largest `Sums`


class Factoring(NamedTuple):
    panels: Panels
    tiles: Tiles
    ranges: Indices  # of tiles, a row each
    progress: Indices  # how many of each panel's tiles are finished, in each world
    blocking: Blocking
    storage: Array
    scratch: Array
    cells: Indices


@task
def factor_tiles(worker: int, workers: int, job: Factoring, work: Work) -> None:
    panels, tiles, ranges, progress = job.panels, job.tiles, job.ranges, job.progress
    blocking, storage, count = job.blocking, job.storage, len(panels.height)
    scratch, cells = own_row(job.scratch, worker), own_row(job.cells, worker)
    while True:
        world, taken = divmod(take_ticket(work), len(ranges))
        if world >= work.worlds:
            return
        factor, done = numbers(storage, world * tiles.panel_start[count]), world * count
        scales = scales_of(factor, tiles.panel_start)
        for tile in range(ranges[taken, 0], 0 if skips_world(work, world) else ranges[taken, 1]):
            p = tiles.panel[tile]
            panel = open_panel(panels, tiles.panel_start, factor, p)
            caller_row = numbers(panels.caller_row, panel.first)
            if not is_chosen(work, world, caller_row[0]):
                continue
            top = (tile - tiles.start[p]) * tiles.rows
            bottom = min(top + tiles.rows, panel.height)
            sums = open_sums(panel, top, bottom, scratch, cells, blocking)
            gather_entries(panels, p, sums, numbers(work.values, world * work.slots))
            if top == 0:  # each diagonal entry waits where its reciprocal will go
                for j in range(panel.width):
                    panel.inverse[j] = sums.values[j * sums.stride + j]
                    scales[panel.first + j] = math.sqrt(abs(panel.inverse[j]))

            for u in range(panels.updates.start[p], panels.updates.start[p + 1]):
                s = panels.updates.source[u]
                if len(ranges) > 1:
                    wait_for(work, progress, done + s, tiles.start[s + 1] - tiles.start[s])
                source = open_panel(panels, tiles.panel_start, factor, s)
                first, stop = panels.updates.first[u], panels.updates.stop[u]
                subtract_update(panel, sums, source, first, stop, blocking)

            if top > 0 and len(ranges) > 1:
                wait_for(work, progress, done + p, 1)  # only the diagonal's tile can finish first
            _finish(panel, sums, caller_row, work, world, blocking)
            if len(ranges) > 1:
                atomic_add(progress, done + p, 1)


@step
def _finish(
    panel: Panel, sums: Sums, caller_row: Span, work: Work, world: int, blocking: Blocking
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
