"""The lower triangle of a symmetric matrix, in the one form that the rest of the analysis reads."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksolve.analysis.canonical import expand_blocks, read_canonical
from blocksolve.analysis.indexing import (
    Gather,
    Indices,
    arange,
    group_by,
    inverse,
    lengths,
    sort_entries,
    unset,
)
from blocksolve.analysis.jit import kernel, step
from blocksolve.analysis.pattern import Pattern


class Lower(NamedTuple):
    """Compressed rows with distinct columns. Every row ends with its diagonal."""

    start: Indices
    columns: Indices
    slots: Indices  # where each entry's value is stored
    mirrors: Indices  # where its mirror's is; empty if only one triangle is read


def read_lower(pattern: Pattern) -> tuple[Lower, Gather | None]:
    """The lower triangle, and the map that its values must pass through first, if any.

    Kernels expect each entry, each mirror and each diagonal in exactly one slot. A pattern with
    duplicates or gaps is made so by the map, and the triangle's slots then refer to its output.
    """
    size = pattern.block[0]
    if pattern.format in ("csr", "csc") and (triangle := read_canonical(pattern)) is not None:
        return Lower(*triangle), None
    if pattern.format == "bsr" and size == pattern.block[1]:
        shape = pattern.shape[0] // size, pattern.shape[1] // size
        blocks, merge = read_lower(replace(pattern, format="csr", shape=shape, block=(1, 1)))
        if merge is None:
            return Lower(*expand_blocks(blocks, size, pattern.uplo == "U")), None
    return read_any(pattern)


def read_any(pattern: Pattern) -> tuple[Lower, Gather | None]:
    """The same for every storage, by sorting its slots."""
    n, mirrored = pattern.shape[0], pattern.uplo is None
    rows, columns = pattern.coordinates()
    above = rows < columns
    _fold(rows, columns, n, pattern.uplo != "U", pattern.uplo != "L")
    start, order = sort_entries(rows, columns, (n + 1, n))
    start, read, cells = start[:-1], int(start[n]), rows
    _number_entries(start, order, columns, cells)
    del order

    # Entry e is cell e, and its mirror is cell count + e.
    count, diagonal = int(start[n]), start[1:] - 1
    entry_columns = np.empty(count, np.int32)
    entry_columns[diagonal] = arange(n)
    slot_of_cell = unset(count * (1 + mirrored))
    filled = _fill_cells(cells, columns, above, entry_columns, slot_of_cell)

    merge = None
    if not read == filled == (2 * count - n if mirrored else count):
        slots = arange(len(cells))[cells >= 0]
        cell_start, order = group_by(cells[slots], len(slot_of_cell))
        merge, slot_of_cell = Gather(cell_start, slots[order]), arange(len(slot_of_cell))
    if mirrored:
        slot_of_cell[count + diagonal] = slot_of_cell[diagonal]
    return Lower(start, entry_columns, slot_of_cell[:count], slot_of_cell[count:]), merge


def renumber(lower: Lower, order: Indices) -> Lower:
    """The triangle of `A[order][:, order]`. `order` may leave out whole blocks."""
    count = int(lengths(lower.start)[order].sum())
    sizes = count, count, count if len(lower.mirrors) else 0
    result = Lower(np.zeros(len(order) + 1, np.int32), *(np.empty(n, np.int32) for n in sizes))
    _move_entries(lower, order, inverse(order, len(lower.start) - 1), result)
    return result


def take_rows(lower: Lower, order: Indices) -> Lower:
    """The same with no sort, for an `order` in which each block's rows rise."""
    result = Lower(*map(np.empty_like, lower))
    _copy_rows(lower, order, inverse(order), result)
    return result


@kernel
def _fold(rows: Indices, columns: Indices, n: int, reads_below: bool, reads_above: bool) -> None:
    """Mirror the slots above the diagonal. One that is not read goes to row n."""
    for slot in range(len(rows)):
        row, column = rows[slot], columns[slot]
        read = row == column or (reads_below if row > column else reads_above)
        rows[slot], columns[slot] = max(row, column) if read else n, min(row, column)


@kernel
def _number_entries(start: Indices, order: Indices, columns: Indices, entry: Indices) -> None:
    """Give each sorted slot its entry, or -1. `start` then counts entries, not slots."""
    position = count = 0
    for row in range(len(start) - 1):
        start[row], column = count, -1
        while position < start[row + 1]:
            count += columns[order[position]] != column
            column, entry[order[position]] = columns[order[position]], count - 1
            position += 1
        count += column != row  # a diagonal that is not stored
    start[-1] = count
    for unread in range(position, len(order)):
        entry[order[unread]] = -1


@kernel
def _fill_cells(
    cells: Indices,
    columns: Indices,
    above: NDArray[np.bool_],
    entry_columns: Indices,
    slot_of_cell: Indices,
) -> int:
    """Turn each slot's entry into its cell. Return how many cells have a slot."""
    filled, mirror_shift = 0, len(slot_of_cell) - len(entry_columns)
    for slot in range(len(cells)):
        if cells[slot] >= 0:
            entry_columns[cells[slot]] = columns[slot]
            cells[slot] += mirror_shift * above[slot]
            filled += slot_of_cell[cells[slot]] < 0
            slot_of_cell[cells[slot]] = slot
    return filled


@kernel
def _copy_rows(lower: Lower, order: Indices, position: Indices, result: Lower) -> None:
    at = result.start[0] = 0
    for i in range(len(order)):
        for e in range(lower.start[order[i]], lower.start[order[i] + 1]):
            _put(lower, e, position[lower.columns[e]], result, at)
            at += 1
        result.start[i + 1] = at


@kernel
def _move_entries(lower: Lower, order: Indices, position: Indices, result: Lower) -> None:
    """A counting sort by new row. Rows fill from their ends, so the diagonals go in first."""
    cursor = result.start
    for i in range(len(order)):
        for e in range(lower.start[order[i]], lower.start[order[i] + 1]):
            cursor[max(i, position[lower.columns[e]])] += 1
    for i in range(len(order)):
        cursor[i + 1] += cursor[i]
    for i in range(len(order)):
        cursor[i] = at = cursor[i] - 1
        _put(lower, lower.start[order[i] + 1] - 1, i, result, at)
    for i in range(len(order)):
        for e in range(lower.start[order[i] + 1] - 2, lower.start[order[i]] - 1, -1):
            j = position[lower.columns[e]]
            cursor[max(i, j)] = at = cursor[max(i, j)] - 1
            _put(lower, e, min(i, j), result, at)


@step
def _put(lower: Lower, e: int, column: int, result: Lower, at: int) -> None:
    result.columns[at], result.slots[at] = column, lower.slots[e]
    if len(lower.mirrors):
        result.mirrors[at] = lower.mirrors[e]
