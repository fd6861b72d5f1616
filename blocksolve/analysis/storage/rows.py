"""A whole matrix by rows, over values that stay where they are."""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.indexing import Indices, group_by, owners
from blocksolve.analysis.pattern import Pattern
from blocksolve.analysis.storage.lower import Lower


class Rows(NamedTuple):
    """Compressed rows in the caller's numbering, with the slot of each entry's value."""

    start: Indices
    columns: Indices
    slots: Indices


def stored_rows(pattern: Pattern) -> Rows:
    """The rows of any matrix, with its duplicates."""
    return _by_row(*pattern.whole_entries(), pattern.shape[0])


def symmetric_rows(lower: Lower, caller_row: Indices) -> Rows:
    """The rows that a triangle stands for. Each ends with its diagonal; mirrors share a slot."""
    rows, columns = caller_row[owners(lower.start)], caller_row[lower.columns]
    off = rows != columns
    return _by_row(
        np.concatenate([columns[off], rows]),
        np.concatenate([rows[off], columns]),
        np.concatenate([lower.slots[off], lower.slots]),
        len(caller_row),
    )


def _by_row(rows: Indices, columns: Indices, slots: Indices, height: int) -> Rows:
    start, order = group_by(rows, height)
    return Rows(start, columns[order], slots[order])
