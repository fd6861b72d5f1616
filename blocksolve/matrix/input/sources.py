"""Notices when SciPy or CuPy has moved the values of a matrix that we read earlier.

SciPy sorts and compacts a matrix in place, at calls as innocent as `sum()`. Our copy of its indices
then no longer says where its values belong.
"""

from typing import Any

import numpy as np

from blocksolve.analysis.pattern import Pattern
from blocksolve.backends.protocols.arrays import Array
from blocksolve.matrix.input.staging import overlap


class Source:
    """A CSR, CSC or BSR matrix of either library, and the pattern that it had.

    A check takes constant time and never reads a GPU. A compaction changes the number of entries,
    and a sort changes every pair of indices that was out of order, so one such pair tells.
    """

    def __init__(self, matrix: Any, pattern: Pattern) -> None:
        self._matrix, self._pattern, self._entries = matrix, pattern, len(matrix.indices)
        # Other matrices may share these arrays, and sort them: its transpose does.
        self._indices, self._indptr = matrix.indices, matrix.indptr
        self._on_host = isinstance(self._indices, np.ndarray)
        self._was_marked_sorted = self._is_marked_sorted()

    def check_values(self) -> None:
        """Raise unless the matrix's `data` still belongs to the pattern."""
        entries = self._entries
        resized = len(self._matrix.indices) != entries
        if resized or (self._on_host and self._indptr[-1] < entries) or self._was_sorted():
            raise ValueError(
                "this matrix shares its data with a SciPy or CuPy matrix whose entries have since "
                "been sorted, removed or added in place. Call sum_duplicates() on that one, finish "
                "changing its pattern, and then make this one from it again"
            )

    def check_order(self, values: Array) -> None:
        """Raise if these values are the matrix's own, and have left the pattern's order."""
        if self._was_sorted() and overlap(values, self._matrix.data):
            raise ValueError(
                "a bare array of values follows the order of the matrix that was last passed, but "
                "SciPy or CuPy has since sorted that one's data in place. Pass the matrix itself, "
                "or call sum_duplicates() on it before its first use"
            )

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # a copy shares nothing

    @property
    def descent(self) -> int | None:
        return self._pattern.descent

    def _was_sorted(self) -> bool:
        if (k := self.descent) is None:
            return False
        if self._on_host:
            return bool(self._indices[k] <= self._indices[k + 1])
        return self._is_marked_sorted() and not self._was_marked_sorted

    def _is_marked_sorted(self) -> bool:
        """The public property would search the indices, which on a GPU means a wait."""
        return getattr(self._matrix, "_has_sorted_indices", False)


def if_unsorted(source: Source | None) -> Source | None:
    """What to keep for `check_order`: a source holds its matrix, and a sorted one stays sorted."""
    return None if source is None or source.descent is None else source
