"""Any pattern as sorted rows of blocks, which is the form in which matrices are added.

A step whose contacts change does this anew, so rows are sorted one by one, in compiled code.
"""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.indexing import MAX_INDEX, Indices, group_by, unset
from blocksolve.analysis.jit import inline, kernel
from blocksolve.analysis.pattern import Pattern, Uplo
from blocksolve.analysis.storage.conversion import transposed


class BlockPattern(NamedTuple):
    """Compressed rows of blocks, sorted and with no duplicates."""

    start: Indices
    columns: Indices


class BlockGather(NamedTuple):
    """Output block `k` is the sum of the input blocks at `corners[start[k] : start[k + 1]]`.

    A corner is the slot of a block's first value. One that is stored as `~slot` is *paired*: its
    block is added to the next one before their sum joins the total.
    """

    start: Indices
    corners: Indices
    height: int
    width: int
    stride: int  # between the rows of an input block


class Tiles(NamedTuple):
    """A pattern in blocks, and the way from its values to theirs."""

    blocks: BlockPattern
    gather: BlockGather | None  # None if the values are these blocks already


def read_tiles(pattern: Pattern, block: tuple[int, int], uplo: Uplo) -> Tiles:
    """The triangle `uplo` of a symmetric pattern, or else the whole matrix, in these blocks."""
    by_rows = pattern.format in ("csr", "bsr") and pattern.uplo == uplo
    if by_rows and pattern.block == block:
        start, columns = pattern.major, pattern.minor
        if _is_canonical(start, columns, side_of(uplo)):
            return Tiles(BlockPattern(start, columns), None)
        if uplo is None:
            blocks, first, order = _tile(start, columns, pattern.shape[1] // block[1], (1, 1))
            return Tiles(blocks, BlockGather(first, order * block[0] * block[1], *block, block[1]))
    if by_rows and pattern.block == (1, 1) and uplo is None:
        blocks, first, slots = _tile(pattern.major, pattern.minor, pattern.shape[1], block)
    else:
        start, columns, slots = _scalar_rows(pattern, uplo)
        blocks, first, order = _tile(start, columns, pattern.shape[1], block)
        slots = slots[order]
    return Tiles(blocks, BlockGather(first, slots, 1, 1, 1))


def side_of(uplo: Uplo) -> int:
    """Entry (i, j) is in the triangle unless `side * (j - i)` is negative."""
    return {"L": -1, None: 0, "U": 1}[uplo]


def frozen(indices: Indices) -> Indices:
    """A read-only view, as a pattern's arrays are. Numba would compile once more for any other."""
    view = indices.view()
    view.setflags(write=False)
    return view


def check_room(values: int) -> None:
    if values > MAX_INDEX:
        raise ValueError(f"the blocks would store {values:,} values; the limit is {MAX_INDEX:,}")


def _scalar_rows(pattern: Pattern, uplo: Uplo) -> tuple[Indices, Indices, Indices]:
    entries = pattern.whole_entries() if uplo is None else pattern.read_entries()
    rows, columns, slots = entries if uplo in (None, pattern.uplo) else transposed(entries)
    start, order = group_by(rows, pattern.shape[0])
    return frozen(start), frozen(columns[order]), slots[order]


def _tile(
    start: Indices, columns: Indices, n_columns: int, block: tuple[int, int]
) -> tuple[BlockPattern, Indices, Indices]:
    """The blocks of compressed rows, and the rows' entries grouped by their cell in the blocks."""
    height, width = block
    blocks = BlockPattern(
        np.zeros((len(start) - 1) // height + 1, np.int32), np.empty_like(columns)
    )
    cells, place = np.empty_like(columns), unset(n_columns // width)
    _tile_rows(start, columns, height, width, place, blocks, cells)
    count = int(blocks.start[-1])
    check_room(count * height * width)
    blocks = BlockPattern(frozen(blocks.start), frozen(blocks.columns[:count]))
    return blocks, *group_by(cells, count * height * width)


@kernel
def _is_canonical(start: Indices, columns: Indices, side: int) -> bool:
    """Whether the rows are sorted, have no duplicates, and keep to their triangle."""
    for i in range(len(start) - 1):
        previous = -1
        for e in range(start[i], start[i + 1]):
            if columns[e] <= previous or side * (columns[e] - i) < 0:
                return False
            previous = columns[e]
    return True


@kernel
def _tile_rows(
    start: Indices,
    columns: Indices,
    height: int,
    width: int,
    place: Indices,
    blocks: BlockPattern,
    cells: Indices,
) -> None:
    """Fill `blocks`, and give each entry its place among their values in `cells`.

    `place` holds each block column's latest block, which is in this row if not below `first`.
    """
    count = 0
    for i in range(len(blocks.start) - 1):
        first = count
        for e in range(start[i * height], start[(i + 1) * height]):
            j = cells[e] = np.uint32(columns[e]) // np.uint32(width)
            if place[j] < first:
                place[j], blocks.columns[count] = count, j
                count += 1
        _shell_sort(blocks.columns, first, count)
        for k in range(first, count):
            place[blocks.columns[k]] = k
        for r in range(height):
            for e in range(start[i * height + r], start[i * height + r + 1]):
                cells[e] = (place[cells[e]] * height + r - cells[e]) * width + columns[e]
        blocks.start[i + 1] = count


@inline
def _shell_sort(keys: Indices, first: int, stop: int) -> None:
    """As quick as insertion on a short or sorted row, and not quadratic on a hub's."""
    gap = 1
    while 9 * gap < stop - first:
        gap = 3 * gap + 1
    while gap:
        for k in range(first + gap, stop):
            key, at = keys[k], k
            while at - gap >= first and keys[at - gap] > key:
                keys[at] = keys[at - gap]
                at -= gap
            keys[at] = key
        gap //= 3
