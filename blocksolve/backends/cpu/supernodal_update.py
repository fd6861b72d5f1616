"""A tile's sums: the matrix's entries in some rows of a panel, less the updates of earlier panels.

They are kept by columns, in a worker's own memory. An update's rows are a subset of the tile's, so
each strip of it is subtracted in *runs* of lanes that are adjacent in both.
"""

from typing import NamedTuple

from blocksolve._jit import step
from blocksolve.analysis.supernodes import Panels
from blocksolve.backends.cpu.simd import keep, zero_like
from blocksolve.backends.cpu.spans import Span, numbers, prefetch, short_loop, vectors
from blocksolve.backends.cpu.strips import (
    TILE_COLUMNS,
    Blocking,
    Panel,
    Product,
    count_strips,
    multiply,
    strip_of,
)

ENTRIES_AHEAD = 64  # how far the matrix's values are prefetched


class Sums(NamedTuple):
    values: Span  # with a vector's margin at each end
    stride: int
    top: int  # its rows are the panel's top : bottom
    bottom: int
    place: Span  # for each of those rows of the matrix, its place in a column
    products: Span  # what `multiply` writes
    runs: Span  # what `_find_runs` writes, for each strip of a stack


def room_for_sums(values: int, columns: int, blocking: Blocking) -> tuple[int, int]:
    """The numbers and the integers that `open_sums` lays out."""
    lanes, stack = len(blocking.lanes), len(blocking.stack)
    return values + (TILE_COLUMNS * stack + 2) * lanes, columns + 2 * (lanes + 1) * stack


@step
def open_sums(
    panel: Panel, top: int, bottom: int, scratch: Span, cells: Span, blocking: Blocking
) -> Sums:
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
    return Sums(values, strips * len(lanes), top, bottom, place, vectors(scratch, 0, lanes), cells)


@step
def gather_entries(panels: Panels, p: int, sums: Sums, values: Span) -> None:
    row, column = panels.entry_row, panels.entry_column
    slot, start = panels.entry_slot, numbers(panels.entry_start, p)
    e = _first_at_least(row, start[0], start[1], sums.top)
    while e < start[1] and row[e] < sums.bottom:
        prefetch(values, slot[min(e + ENTRIES_AHEAD, len(slot) - 1)])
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
def subtract_update(
    panel: Panel, sums: Sums, source: Panel, first: int, stop: int, blocking: Blocking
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


@step
def _runs_of(sums: Sums, m: int, blocking: Blocking) -> Span:
    return numbers(sums.runs, 2 * m * (len(blocking.lanes) + 1) + 1)


@step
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


@step
def _subtract_strip(
    panel: Panel, sums: Sums, source: Panel, product: Product, m: int, blocking: Blocking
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
