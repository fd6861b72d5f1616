"""The lower triangle of a symmetric matrix, in the one form that the rest of the analysis reads.

Any storage can be sorted into it. Most is *canonical*, and takes a shorter way: compressed rows or
columns which are sorted, have no duplicates and hold their diagonal.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksolve.analysis.indexing import (
    Gather,
    Indices,
    arange,
    group_by,
    inverse,
    lengths,
    offsets,
    sort_entries,
    unset,
)
from blocksolve.analysis.jit import inline, kernel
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
        return triangle, None
    if pattern.format == "bsr" and size == pattern.block[1]:
        shape = pattern.shape[0] // size, pattern.shape[1] // size
        blocks, merge = read_lower(replace(pattern, format="csr", shape=shape, block=(1, 1)))
        if merge is None:
            return _expand_blocks(blocks, size, pattern.uplo == "U"), None
    return read_any(pattern)


def read_canonical(pattern: Pattern) -> Lower | None:
    """The triangle of a compressed scalar pattern, or None if it is not canonical or symmetric.

    A *line* is a stored row or column. Its *head*, up to the diagonal, is a row of the triangle,
    and its *tail*, from the diagonal on, is a column.
    """
    line_start, indices, n = pattern.major, pattern.minor, pattern.shape[0]
    by_rows = pattern.format == "csr"
    reads_heads = pattern.uplo != ("U" if by_rows else "L")
    reads_tails = pattern.uplo != ("L" if by_rows else "U")
    crossings = np.zeros(0 if reads_heads else n, np.int32)
    if (diagonal := find_diagonals(pattern, crossings)) is None:
        return None
    start = offsets(diagonal - line_start[:-1] + 1 if reads_heads else crossings)
    count = int(start[-1])
    if pattern.uplo is None and 2 * count - n != len(indices):
        return None
    columns = np.empty(count, np.int32)
    heads, tails = np.empty(count * reads_heads, np.int32), np.empty(count * reads_tails, np.int32)
    if not _read_lines(line_start, indices, diagonal, start, start.copy(), columns, heads, tails):
        return None
    heads_first = reads_heads and (by_rows or not reads_tails)
    slots, mirrors = (heads, tails) if heads_first else (tails, heads)
    return Lower(start, columns, slots, mirrors)


def find_diagonals(pattern: Pattern, crossings: Indices) -> Indices | None:
    """Where each line's diagonal is, or None if the lines are not canonical.

    Unless it is empty, `crossings` counts the tails in each row.
    """
    if not pattern.rises:
        return None
    line_start = pattern.major
    diagonal = np.empty(len(line_start) - 1, np.int32)
    return diagonal if _scan_lines(line_start, pattern.minor, diagonal, crossings) else None


@kernel
def _scan_lines(start: Indices, indices: Indices, diagonal: Indices, crossings: Indices) -> bool:
    """Fill the tables of `find_diagonals` for rising lines. Return whether each has its diagonal.

    Neighbouring lines are mostly alike, so each search starts as far along as the last one ended.
    """
    along = 0
    for i in range(len(diagonal)):
        first, last = start[i], start[i + 1] - 1
        at = min(first + along, last)
        while at > first and indices[at] > i:
            at -= 1
        while at < last and indices[at] < i:
            at += 1
        if at < first or indices[at] != i:
            return False
        diagonal[i], along = at, at - first
        for e in range(at, start[i + 1] if len(crossings) else 0):
            crossings[indices[e]] += 1
    return True


@kernel
def _read_lines(
    line_start: Indices,
    indices: Indices,
    diagonal: Indices,
    start: Indices,
    cursor: Indices,
    columns: Indices,
    heads: Indices,
    tails: Indices,
) -> bool:
    """Copy the heads and transpose the tails. If both are read, return whether they agree."""
    for i in range(len(diagonal) if len(heads) else 0):
        shift = start[i] - line_start[i]
        for e in range(line_start[i], diagonal[i] + 1):
            columns[e + shift], heads[e + shift] = indices[e], e
    for i in range(len(diagonal) if len(tails) else 0):
        for e in range(diagonal[i], line_start[i + 1]):
            at = cursor[indices[e]]
            if len(heads) and columns[at] != i:  # the diagonal stops a row that has too few
                return False
            columns[at], tails[at], cursor[indices[e]] = i, e, at + 1
    return True


def _expand_blocks(blocks: Lower, size: int, transposed: bool) -> Lower:
    """The scalar triangle of one whose entries are square blocks, each stored by rows.

    If `transposed`, the slots are those of the blocks above the diagonal.
    """
    block_start, block_columns, block_slots, block_mirrors = blocks
    start = offsets(((lengths(block_start)[:, None] - 1) * size + arange(size) + 1).ravel())

    def expand(corners: Indices, scale: int, down: int, along: int) -> Indices:
        entries = np.empty(start[-1], np.int32)
        _expand(block_start, corners, size, scale, down, along, entries)
        return entries

    strides = (1, size) if transposed else (size, 1)
    mirrors = expand(block_mirrors, size**2, 1, size) if len(block_mirrors) else block_mirrors
    columns, slots = expand(block_columns, size, 0, 1), expand(block_slots, size**2, *strides)
    return Lower(start, columns, slots, mirrors)


@kernel
def _expand(
    start: Indices, corners: Indices, size: int, scale: int, down: int, along: int, out: Indices
) -> None:
    """Fill `out` by rows: entry (r, c) of a block is `scale * corner + down * r + along * c`."""
    at = 0
    for i in range(len(start) - 1):
        first, width = at, (start[i + 1] - start[i] - 1) * size
        for k in range(start[i], start[i + 1] - 1):
            for c in range(size):
                out[at] = scale * corners[k] + along * c
                at += 1
        for r in range(size):
            for k in range(width if r else 0):
                out[at + k] = out[first + k] + down * r
            at += width if r else 0
            for c in range(r + 1):
                out[at] = scale * corners[start[i + 1] - 1] + down * r + along * c
                at += 1


def read_any(pattern: Pattern) -> tuple[Lower, Gather | None]:
    """As `read_lower`, for every storage, by sorting its slots."""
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
def _move_entries(lower: Lower, order: Indices, position: Indices, result: Lower) -> None:
    """Fill `result` by a counting sort. Rows fill from their ends, so diagonals go in first."""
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


@kernel
def _copy_rows(lower: Lower, order: Indices, position: Indices, result: Lower) -> None:
    """Fill `result` with the rows in `order`, whose columns become their `position`."""
    at = result.start[0] = 0
    for i in range(len(order)):
        for e in range(lower.start[order[i]], lower.start[order[i] + 1]):
            _put(lower, e, position[lower.columns[e]], result, at)
            at += 1
        result.start[i + 1] = at


@inline
def _put(lower: Lower, e: int, column: int, result: Lower, at: int) -> None:
    result.columns[at], result.slots[at] = column, lower.slots[e]
    if len(lower.mirrors):
        result.mirrors[at] = lower.mirrors[e]
