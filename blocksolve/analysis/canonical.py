"""Short ways to the lower triangle, for the storage that most matrices come in.

That is compressed rows or columns which are sorted, have no duplicates and hold their diagonal.
"""

import numpy as np

from blocksolve.analysis.indexing import Indices, arange, lengths, offsets
from blocksolve.analysis.jit import kernel
from blocksolve.analysis.pattern import Pattern

Fields = tuple[Indices, Indices, Indices, Indices]  # of a `Lower`


def read_canonical(pattern: Pattern) -> Fields | None:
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
    return (start, columns, heads, tails) if heads_first else (start, columns, tails, heads)


def find_diagonals(pattern: Pattern, crossings: Indices) -> Indices | None:
    """Where each line's diagonal is, or None if the lines are not canonical.

    Unless it is empty, `crossings` counts the tails in each row.
    """
    line_start = pattern.major
    diagonal = np.empty(len(line_start) - 1, np.int32)
    return diagonal if _scan_lines(line_start, pattern.minor, diagonal, crossings) else None


def expand_blocks(blocks: Fields, size: int, transposed: bool) -> Fields:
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
    return start, expand(block_columns, size, 0, 1), expand(block_slots, size**2, *strides), mirrors


@kernel
def _scan_lines(start: Indices, indices: Indices, diagonal: Indices, crossings: Indices) -> bool:
    for i in range(len(diagonal)):
        at, previous, rises = start[i], -1, True
        for e in range(start[i], start[i + 1]):
            rises &= indices[e] > previous
            at += indices[e] < i
            previous = indices[e]
        if not rises or at == start[i + 1] or indices[at] != i:
            return False
        diagonal[i] = at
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


@kernel
def _expand(
    start: Indices, corners: Indices, size: int, scale: int, down: int, along: int, out: Indices
) -> None:
    """Entry (r, c) of a block is `scale * corner + down * r + along * c`."""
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
