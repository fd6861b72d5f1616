"""Notices when a SciPy or CuPy matrix has changed since we read it.

SciPy sorts and compacts a matrix in place, at calls as innocent as `sum()`. Our copy of its indices
then no longer says where its values belong. A `Source` guards values that were taken from the
matrix, in constant time. A `Fingerprint` says whether the matrix itself must be read again.
"""

import weakref
from typing import Any

import numpy as np

from blocksolve.analysis.pattern import Pattern
from blocksolve.backends import backend_of, to_host
from blocksolve.backends.cpu import CPU
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.backend import Backend
from blocksolve.matrix.input.arrays import INT32, as_array, copy_to
from blocksolve.matrix.input.staging import overlap


class Source:
    """The SciPy or CuPy matrix whose order some values are in, and the pattern that it had."""

    def may_move(self) -> bool:
        """Whether its library could yet put as many values in another order."""
        return True

    def owns(self, values: Array) -> bool:
        """Whether these values are in the matrix's present `data`."""
        raise NotImplementedError

    def check_values(self) -> None:
        """Raise if the array that was the matrix's `data` no longer belongs to the pattern."""

    def check_order(self, values: Array) -> None:
        """Raise if these values are the matrix's own, and have left the pattern's order."""
        if self._has_moved(values):
            raise ValueError(
                "a bare array of values follows the order of the matrix that was last passed, but "
                "SciPy or CuPy has since reordered that one's data. Pass the matrix itself, or "
                "finish its pattern and call sum_duplicates() on it before its first use"
            )

    def check_copies(self) -> None:
        """Raise if copies of the matrix's `data` may now be in either of two orders."""
        if self._was_sorted():
            raise ValueError(
                "SciPy or CuPy has sorted this matrix's entries since it was analysed, so values "
                "may be in either order. Call sum_duplicates() on it, and analyse it again"
            )

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # a copy shares nothing

    def _was_sorted(self) -> bool:
        return False

    def _has_moved(self, values: Array) -> bool:
        raise NotImplementedError


class CompressedSource(Source):
    """A CSR, CSC or BSR matrix, whose arrays are sorted and compacted in place.

    A check never reads a GPU. A compaction changes the number of entries, and a sort changes every
    pair of indices that was out of order, so one such pair tells.
    """

    def __init__(self, matrix: Any, pattern: Pattern) -> None:
        self._matrix, self._pattern, self._entries = matrix, pattern, len(matrix.indices)
        # Other matrices may share these arrays, and sort them: its transpose does.
        self._indices, self._indptr = matrix.indices, matrix.indptr
        self._on_host = isinstance(self._indices, np.ndarray)
        self._was_marked_sorted = self._is_marked_sorted()

    def may_move(self) -> bool:
        return self._pattern.descent is not None

    def owns(self, values: Array) -> bool:
        return overlap(values, self._matrix.data)

    def check_values(self) -> None:
        entries = self._entries
        resized = len(self._matrix.indices) != entries
        if resized or (self._on_host and self._indptr[-1] < entries) or self._was_sorted():
            raise ValueError(
                "this matrix shares its data with a SciPy or CuPy matrix whose entries have since "
                "been sorted, removed or added in place. Call sum_duplicates() on that one, finish "
                "changing its pattern, and then make this one from it again"
            )

    def _has_moved(self, values: Array) -> bool:
        return self._was_sorted() and self.owns(values)

    def _was_sorted(self) -> bool:
        if (k := self._pattern.descent) is None:
            return False
        if self._on_host:
            return bool(self._indices[k] <= self._indices[k + 1])
        return self._is_marked_sorted() and not self._was_marked_sorted

    def _is_marked_sorted(self) -> bool:
        """The public property would search the indices, which on a GPU means a wait."""
        return getattr(self._matrix, "_has_sorted_indices", False)


class CoordinateSource(Source):
    """A COO matrix, which gets new arrays when it is sorted. So does a sorted one, at `setdiag`.

    Its old `data` stays as it was, so nothing of it need be kept alive. New indices are compared
    with the pattern once, since they may be the same.
    """

    def __init__(self, matrix: Any, pattern: Pattern) -> None:
        self._matrix, self._pattern = weakref.ref(matrix), pattern
        self._indices = weakref.ref(matrix.row), weakref.ref(matrix.col)

    def owns(self, values: Array) -> bool:
        return (matrix := self._matrix()) is not None and overlap(values, matrix.data)

    def _has_moved(self, values: Array) -> bool:
        return self._has_new_indices() and self.owns(values) and self._was_sorted()

    def _has_new_indices(self) -> bool:
        matrix, (rows, columns) = self._matrix(), self._indices
        return matrix is not None and (rows() is not matrix.row or columns() is not matrix.col)

    def _was_sorted(self) -> bool:
        if (matrix := self._matrix()) is None or not self._has_new_indices():
            return False
        rows, columns = matrix.row, matrix.col
        pairs = (rows, self._pattern.major), (columns, self._pattern.minor)
        if not all(np.array_equal(to_host(new), old) for new, old in pairs):
            return True
        self._indices = weakref.ref(rows), weakref.ref(columns)
        return False


def if_unsorted(source: Source | None) -> Source | None:
    """What to keep for `check_order`. Sorted rows stay sorted, so their matrix is let go."""
    return source if source is not None and source.may_move() else None


class Fingerprint:
    """The arrays of a SciPy or CuPy matrix that a reading copied, as they then were.

    Comparing them takes one pass where they live. A reading takes many, on the host.
    """

    def __init__(self, matrix: Any, pattern: Pattern, backend: Backend) -> None:
        self._backend, self._shape = backend, matrix.shape
        if pattern.takes_values:
            self._copies = backend.upload((pattern.major, pattern.minor))
        else:
            arrays = _copied_arrays(matrix)
            self._copies = tuple(copy_to(backend, array, array.dtype) for array in arrays)
        self._found = backend.empty((1,), INT32)

    def matches(self, matrix: Any) -> bool:
        backend, arrays = self._backend, _copied_arrays(matrix)
        pairs = list(zip(arrays, self._copies, strict=True))
        if not pairs or matrix.shape != self._shape:
            return False
        if not all(self._is_comparable(array, copy) for array, copy in pairs):
            return False
        if backend.is_recording():  # nothing can be read back
            return True
        backend.clear(self._found)
        for array, copy in pairs:
            backend.iterative.find_difference(array, copy, self._found)
        return not to_host(self._found)[0]

    def _is_comparable(self, array: Array, copy: Array) -> bool:
        backend = self._backend
        dtype = array.dtype.newbyteorder("=") if backend is CPU else copy.dtype
        return array.shape == copy.shape and backend.is_ready(array, dtype)


def _copied_arrays(matrix: Any) -> list[Array]:
    """None are listed for a format that has to be converted at each call."""
    names: tuple[str, ...] = ()
    if matrix.format in ("csr", "csc", "bsr"):
        names = "indptr", "indices"
    elif matrix.format == "coo":
        names = "row", "col"
    elif matrix.format == "dia" and backend_of(matrix.data) is CPU:
        names = "offsets", "data"
    return [as_array(getattr(matrix, name), name) for name in names]
