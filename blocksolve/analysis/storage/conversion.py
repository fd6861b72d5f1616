"""Maps from one storage of a matrix to another, and the tables of its products."""

from typing import NamedTuple

import numpy as np

from blocksolve._runtime.memory import require_tables
from blocksolve.analysis.indexing import (
    MAX_INDEX,
    Gather,
    Indices,
    arange,
    group_by,
    merge_entries,
    offsets,
    sort_entries,
)
from blocksolve.analysis.pattern import Format, Pattern, Uplo

# A block size is detected among these, if its blocks are at least this full.
BLOCK_SIZES, BLOCK_FILL = (8, 7, 6, 5, 4, 3, 2), 0.8
BYTES_TO_COMPRESS = 48  # for each entry, at the peak

Entries = tuple[Indices, Indices, Indices]  # rows, columns and slots


class Product(NamedTuple):
    """The rows of a matrix, as compressed rows of square blocks."""

    start: Indices
    columns: Indices
    slots: Indices | None  # where each value is stored; None if they are in this order
    blocksize: int
    width: int  # the matrix's scalar columns


def compress(
    entries: Entries,
    shape: tuple[int, int],
    format: Format,
    blocksize: int = 1,
    uplo: Uplo = None,
    diagonal: bool = False,
) -> tuple[Pattern, Gather]:
    """A sorted CSR or BSR pattern with no duplicates, and the map that fills its values.

    With `diagonal`, every diagonal block is in the pattern, stored or not.
    """
    rows, columns, slots = entries
    require_tables(BYTES_TO_COMPRESS * len(rows), "converting the pattern")
    grid = (shape[0] // blocksize, shape[1] // blocksize)
    extra = arange(grid[0] if diagonal else 0)
    block_row, block_column = (np.append(index // blocksize, extra) for index in (rows, columns))
    block_row, indices, block = merge_entries(block_row, block_column, grid)
    count = len(indices) * blocksize**2
    if count > MAX_INDEX:
        raise ValueError(f"blocks of {blocksize} would store {count:,} values; try a smaller size")
    cells = (block[: len(rows)] * blocksize + rows % blocksize) * blocksize + columns % blocksize
    cell_start, by_cell = group_by(cells, count)
    pointers = offsets(np.bincount(block_row, minlength=grid[0]))
    pattern = Pattern(format, shape, pointers.tobytes(), indices.tobytes(), (blocksize,) * 2, uplo)
    return pattern, Gather(cell_start, slots[by_cell])


def transposed(entries: Entries) -> Entries:
    rows, columns, slots = entries
    return columns, rows, slots


def diagonal_map(pattern: Pattern) -> Gather:
    rows, columns, slots = pattern.read_entries()
    on_diagonal = rows == columns
    start, order = group_by(rows[on_diagonal], min(pattern.shape))
    return Gather(start, slots[on_diagonal][order])


def detect_blocksize(entries: Entries, shape: tuple[int, int]) -> int:
    """The largest size at which the matrix is made of nearly full blocks."""
    rows, columns, _ = entries

    def count_blocks(size: int) -> int:
        return len(merge_entries(rows // size, columns // size, shape)[0])

    distinct = count_blocks(1)
    for size in BLOCK_SIZES:
        divides = distinct and shape[0] % size == 0 and shape[1] % size == 0
        if divides and distinct >= BLOCK_FILL * size**2 * count_blocks(size):
            return size
    return 1


def product_tables(pattern: Pattern, transpose: bool) -> Product:
    """The tables for the product with a matrix, or with its transpose."""
    in_order = pattern.format in ("csr", "bsr") and pattern.block[0] == pattern.block[1]
    if in_order and pattern.uplo is None and not transpose:
        return Product(pattern.major, pattern.minor, None, pattern.block[0], pattern.shape[1])
    entries, (height, width) = pattern.whole_entries(), pattern.shape
    if transpose:
        entries, height, width = transposed(entries), width, height
    rows, columns, slots = entries
    start, order = sort_entries(rows, columns, (height, width))
    return Product(start, columns[order], slots[order], 1, width)
