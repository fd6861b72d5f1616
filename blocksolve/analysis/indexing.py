"""The index operations that the rest of the analysis is made of."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksolve._runtime.memory import require_tables
from blocksolve.analysis.jit import inline, kernel

Indices = NDArray[Any]  # int32, unless a table says otherwise
MAX_INDEX = 2**31 - 1
_SEQUENCES = tuple, list


class Gather(NamedTuple):
    """A map between values arrays: output `e` is the sum of `slots[start[e] : start[e + 1]]`."""

    start: Indices
    slots: Indices


def arange(count: int) -> Indices:
    return np.arange(count, dtype=np.int32)


def unset(count: int) -> Indices:
    """A table of -1, in half the time that `np.full` takes for a short one."""
    table = np.empty(count, np.int32)
    table.fill(-1)
    return table


def lengths(start: Indices) -> Indices:
    """The length of each segment. On a short array, `np.diff` takes five times as long."""
    return start[1:] - start[:-1]


def offsets(sizes: Indices, dtype: type = np.int32) -> Indices:
    """The exclusive scan of `sizes`, followed by their total."""
    scan = np.zeros(len(sizes) + 1, np.int64)
    scan[1:] = sizes
    np.add.accumulate(scan, out=scan)
    if dtype is np.int32 and scan[-1] > MAX_INDEX:
        raise ValueError(f"an index table needs {scan[-1]:,} entries; the limit is {MAX_INDEX:,}")
    return scan.astype(dtype, copy=False)


def owners(start: Indices) -> Indices:
    """For each position, the segment `start[s] : start[s + 1]` that holds it."""
    return arange(len(start) - 1).repeat(lengths(start))


def ranges(first: Indices, sizes: Indices) -> Indices:
    """The ranges `first[s] : first[s] + sizes[s]`, one after another."""
    start = offsets(sizes)
    positions = (first - start[:-1]).astype(np.int32, copy=False).repeat(sizes)
    positions += arange(start[-1])
    return positions


def inverse(order: Indices, size: int | None = None) -> Indices:
    """The position of each index in `order`, or -1 if it has none."""
    position = unset(len(order) if size is None else size)
    position[order] = arange(len(order))
    return position


def is_identity(order: Indices) -> bool:
    """Whether a permutation leaves everything in place."""
    return bool((order[1:] > order[:-1]).all())


def segment_sums(terms: NDArray[Any], start: Indices) -> NDArray[np.float64]:
    """The sum of `terms` over each segment. No segment is empty."""
    return np.add.reduceat(terms, start[:-1], dtype=np.float64)


def group_by(keys: Indices, count: int) -> tuple[Indices, Indices]:
    """A stable sort of keys below `count`: where each key starts, and the sorted positions."""
    return _sorted(keys, count, arange(0))


def sort_entries(
    rows: Indices, columns: Indices, shape: tuple[int, int]
) -> tuple[Indices, Indices]:
    """A stable sort by row and then column: where each row starts, and the sorted positions."""
    return _sorted(rows, shape[0], group_by(columns, shape[1])[1])


def merge_entries(
    rows: Indices, columns: Indices, shape: tuple[int, int]
) -> tuple[Indices, Indices, Indices]:
    """The sorted, distinct entries' rows and columns, and which of them each given one is."""
    order = sort_entries(rows, columns, shape)[1]
    rows, columns = rows[order], columns[order]
    is_first = np.ones(len(order), np.bool_)
    is_first[1:] = (rows[1:] != rows[:-1]) | (columns[1:] != columns[:-1])
    merged = np.empty(len(order), np.int32)
    merged[order] = np.cumsum(is_first, dtype=np.int32) - 1
    return rows[is_first], columns[is_first], merged


def hash_table(items: int) -> Indices:
    """Empty cells for open addressing. They are a power of two, and never over half are used."""
    return unset(1 << (2 * items).bit_length())


@inline
def scramble(number: int) -> int:
    """A term of a hash. Sums of these depend on all bits of the numbers, but not on their order."""
    mixed = (number + 1) * 0x2545F4914F6CDD1D
    return mixed ^ (mixed >> 29)


def table_bytes(tables: object) -> int:
    """The memory held by nested tuples of arrays. An array that recurs counts once."""
    return sum(bytes_by_id(tables).values())


def bytes_by_id(tables: object) -> dict[int, int]:
    """The size of each array in nested tuples, by its `id`."""
    sizes, pending = {}, [tables]
    while pending:
        item = pending.pop()
        if isinstance(item, _SEQUENCES):
            pending.extend(item)
        else:
            sizes[id(item)] = getattr(item, "nbytes", 0)
    return sizes


def _sorted(keys: Indices, count: int, items: Indices) -> tuple[Indices, Indices]:
    require_tables(4 * (count + len(keys)), "an index table", "a smaller matrix or smaller blocks")
    start, ordered = np.zeros(count + 1, np.int32), np.empty(len(keys), np.int32)
    if keys.dtype != np.int32 or not keys.flags.carray:  # Numba would compile once more
        keys = keys.astype(np.int32)
    _counting_sort(keys, items, start, ordered)
    return start, ordered


@kernel
def _counting_sort(keys: Indices, items: Indices, start: Indices, ordered: Indices) -> None:
    """Sort the positions `items`, or all if that is empty, into `ordered`. `start` begins as 0."""
    for key in keys:
        start[key] += 1
    for key in range(len(start) - 1):
        start[key + 1] += start[key]
    for position in range(len(keys) - 1, -1, -1):
        item = items[position] if len(items) else position
        start[keys[item]] -= 1
        ordered[start[keys[item]]] = item
