"""A square matrix as rows of square blocks: the form that preconditioners and quantizing read."""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.indexing import Gather, Indices, arange, group_by, offsets, owners, unset
from blocksolve.analysis.jit import kernel
from blocksolve.analysis.pattern import Pattern, block_coordinates
from blocksolve.analysis.storage.conversion import compress
from blocksolve.analysis.storage.lower import find_diagonals


class BlockRows(NamedTuple):
    """The whole matrix, with sorted, distinct columns and every diagonal block."""

    start: Indices
    columns: Indices
    diagonal: Indices  # by block row: where its diagonal block is
    size: int  # the rows of a block, whose values lie row after row


class Levels(NamedTuple):
    """Block rows by level. Those of one level, `start[l] : start[l + 1]`, are independent."""

    start: Indices
    rows: Indices


class BlockDiagonal(NamedTuple):
    """Square blocks of any sizes along the diagonal, each stored row after row."""

    first: Indices  # block k has the rows first[k] : first[k + 1]
    start: Indices  # and the values start[k] : start[k + 1]
    source: Indices  # which are inverted from those at source[k] of a world's values


def read_block_rows(pattern: Pattern, size: int) -> tuple[BlockRows, Gather | None]:
    """The rows, and the map that fills their values, unless the pattern is in this form already."""
    if rows := _in_block_rows(pattern, size):
        return rows, None
    whole, gather = compress(pattern.whole_entries(), pattern.shape, "bsr", size, diagonal=True)
    rows = _in_block_rows(whole, size)
    assert rows is not None
    return rows, gather


def find_mirrors(rows: BlockRows) -> Indices:
    """For each block, the one in the transposed place, or -1."""
    mirror = unset(len(rows.columns))
    _match_mirrors(rows, rows.diagonal.copy(), mirror)
    return mirror


def transpose_rows(rows: BlockRows) -> tuple[BlockRows, Indices]:
    """The rows of the transposed matrix, and for each of their blocks, which of `rows` it is."""
    start, source = group_by(rows.columns, len(rows.diagonal))
    columns = owners(rows.start)[source]
    diagonal = np.flatnonzero(columns == rows.columns[source]).astype(np.int32)
    return BlockRows(start, columns, diagonal, rows.size), source


def find_levels(rows: BlockRows, forward: bool) -> Levels:
    """The levels of a sweep over the blocks left of the diagonal, or else right of it."""
    level = np.zeros(len(rows.diagonal), np.int32)
    _set_levels(rows, forward, level)
    return Levels(*group_by(level, int(level.max(initial=-1)) + 1))


def read_block_diagonal(pattern: Pattern, first: Indices) -> tuple[BlockDiagonal, Gather | None]:
    """The blocks that start at the rows `first`, and the map that fills their values.

    There is no map if they are the matrix's own blocks, which can be read where they are.
    """
    own = pattern.block[0]
    if np.all(np.diff(first) == own) and (stored := _in_block_rows(pattern, own)):
        tables = uniform_diagonal(pattern.shape[0], own)
        return tables._replace(source=stored.diagonal * np.int32(own**2)), None
    size, block_of = np.diff(first), owners(first)
    start = offsets(size.astype(np.int64) ** 2)
    rows, columns, slots = _entries_near_diagonal(pattern, block_of)
    block = block_of[rows]
    inside = block == block_of[columns]
    rows, columns, slots, block = rows[inside], columns[inside], slots[inside], block[inside]
    cells = start[block] + (rows - first[block]) * size[block] + columns - first[block]
    cell_start, order = group_by(cells, int(start[-1]))
    return BlockDiagonal(first, start, start), Gather(cell_start, slots[order])


def uniform_diagonal(n: int, size: int) -> BlockDiagonal:
    first = arange(n // size + 1) * np.int32(size)
    start = first * np.int32(size)
    return BlockDiagonal(first, start, start)


def _entries_near_diagonal(pattern: Pattern, block_of: Indices) -> tuple[Indices, Indices, Indices]:
    """The whole matrix's entries, less those BSR blocks that are sure to lie outside."""
    if pattern.format != "bsr" or pattern.uplo is not None:
        return pattern.whole_entries()
    (height, width), i, j = pattern.block, owners(pattern.major), pattern.minor
    near = (block_of[::height][i] <= block_of[width - 1 :: width][j]) & (
        block_of[::width][j] <= block_of[height - 1 :: height][i]
    )
    slots = arange(len(j))[near, None] * np.int32(height * width) + arange(height * width)
    return *block_coordinates(i[near], j[near], pattern.block), slots.ravel()


def _in_block_rows(pattern: Pattern, size: int) -> BlockRows | None:
    """The pattern's rows, if it is stored in their form."""
    if pattern.format not in ("csr", "bsr") or pattern.block != (size, size) or pattern.uplo:
        return None
    diagonal = find_diagonals(pattern, crossings=arange(0))
    return None if diagonal is None else BlockRows(pattern.major, pattern.minor, diagonal, size)


@kernel
def _match_mirrors(rows: BlockRows, cursor: Indices, mirror: Indices) -> None:
    """Fill `mirror`. Rising rows ask each earlier row for rising columns, so a cursor serves."""
    for i in range(len(cursor)):
        for e in range(rows.start[i], rows.diagonal[i] + 1):
            j = rows.columns[e]
            while cursor[j] < rows.start[j + 1] and rows.columns[cursor[j]] < i:
                cursor[j] += 1
            if cursor[j] < rows.start[j + 1] and rows.columns[cursor[j]] == i:
                mirror[e], mirror[cursor[j]] = cursor[j], e


@kernel
def _set_levels(rows: BlockRows, forward: bool, level: Indices) -> None:
    """Put each row's `level` one above the highest that it depends on. All begin as 0."""
    for turn in range(len(level)):
        i = turn if forward else len(level) - 1 - turn
        for e in range(rows.start[i], rows.start[i + 1]):
            if rows.columns[e] < i if forward else rows.columns[e] > i:
                level[i] = max(level[i], level[rows.columns[e]] + 1)
