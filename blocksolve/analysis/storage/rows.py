"""A whole matrix by rows, over values that stay where they are."""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.indexing import MAX_INDEX, Indices, group_by
from blocksolve.analysis.jit import inline, kernel
from blocksolve.analysis.pattern import Pattern
from blocksolve.analysis.storage.lower import Lower


class Rows(NamedTuple):
    """Compressed rows in the caller's numbering, with the slot of each entry's value."""

    start: Indices
    columns: Indices
    slots: Indices


def stored_rows(pattern: Pattern) -> Rows:
    """The rows of any matrix, with its duplicates."""
    rows, columns, slots = pattern.whole_entries()
    start, order = group_by(rows, pattern.shape[0])
    return Rows(start, columns[order], slots[order])


def whole_rows(lower: Lower, caller_row: Indices, general: bool) -> tuple[Rows, Rows]:
    """The rows that a triangle stands for, and those of the transpose. Each ends with its diagonal.

    Unless the matrix is `general`, an entry and its mirror share a slot, and the two are one.
    """
    start, count = np.zeros(len(caller_row) + 1, np.int32), 2 * len(lower.slots) - len(caller_row)
    if count > MAX_INDEX:
        raise ValueError(f"an index table needs {count:,} entries; the limit is {MAX_INDEX:,}")
    rows = transposed = Rows(start, np.empty(count, np.int32), np.empty(count, np.int32))
    mirrors = lower.slots
    if general and len(lower.mirrors):
        transposed, mirrors = rows._replace(slots=np.empty(count, np.int32)), lower.mirrors
    _unfold(lower._replace(mirrors=mirrors), caller_row, rows, transposed.slots)
    return rows, transposed


@kernel
def _unfold(lower: Lower, caller: Indices, rows: Rows, transposed: Indices) -> None:
    """Fill the tables by a counting sort. Rows fill from their ends, so diagonals go in first."""
    cursor = rows.start
    for i in range(len(caller)):
        cursor[caller[i]] += lower.start[i + 1] - lower.start[i]
        for e in range(lower.start[i], lower.start[i + 1] - 1):
            cursor[caller[lower.columns[e]]] += 1
    for i in range(len(caller)):
        cursor[i + 1] += cursor[i]
    for i in range(len(caller)):
        slot = lower.slots[lower.start[i + 1] - 1]
        _put(rows, transposed, caller[i], caller[i], slot, slot)
    for i in range(len(caller) - 1, -1, -1):
        for e in range(lower.start[i + 1] - 2, lower.start[i] - 1, -1):
            a, b = caller[i], caller[lower.columns[e]]
            _put(rows, transposed, max(a, b), min(a, b), lower.slots[e], lower.mirrors[e])
            _put(rows, transposed, min(a, b), max(a, b), lower.mirrors[e], lower.slots[e])


@inline
def _put(rows: Rows, transposed: Indices, row: int, column: int, slot: int, mirror: int) -> None:
    rows.start[row] = at = rows.start[row] - 1
    rows.columns[at], rows.slots[at], transposed[at] = column, slot, mirror
