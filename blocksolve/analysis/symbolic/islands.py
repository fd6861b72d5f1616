"""What a kernel must know of M to find the islands of M + Jᵀ D J, and to add to its pattern."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksolve.analysis.indexing import Indices, owners, sort_entries
from blocksolve.analysis.jit import kernel
from blocksolve.analysis.storage.lower import Lower
from blocksolve.analysis.storage.rows import Rows


class Bodies(NamedTuple):
    """M's blocks and its lower triangle, in the caller's numbering.

    A row is *nested* if each of its columns has a row that is the same up to there, as in a
    kinematic tree. A place in it is then also the place in all those rows.
    """

    lower: Rows  # sorted, so each row ends with its diagonal
    is_nested: NDArray[np.uint8]
    block_of_row: Indices
    first_row: Indices  # by block, and rising


def find_bodies(lower: Lower, caller_row: Indices, block_of_row: Indices) -> Bodies:
    """`lower` has any numbering."""
    n, a, b = len(caller_row), caller_row[owners(lower.start)], caller_row[lower.columns]
    columns = np.minimum(a, b)
    start, order = sort_entries(np.maximum(a, b), columns, (n, n))
    rows, is_nested = Rows(start, columns[order], lower.slots[order]), np.empty(n, np.uint8)
    _find_nested(rows, is_nested)
    first_row = np.unique(block_of_row, return_index=True)[1].astype(np.int32)
    return Bodies(rows, is_nested, block_of_row, first_row)


@kernel
def _find_nested(rows: Rows, is_nested: NDArray[np.uint8]) -> None:
    """A row is if its parent, the column before its diagonal, is, and has the rest of it."""
    start, columns = rows.start, rows.columns
    for i in range(len(is_nested)):
        count = start[i + 1] - start[i] - 1
        parent = columns[start[i] + count - 1] if count else i
        nested = not count or (
            is_nested[parent] != 0 and start[parent + 1] - start[parent] == count
        )
        for k in range(count if nested else 0):
            nested &= columns[start[i] + k] == columns[start[parent] + k]
        is_nested[i] = nested
