"""Reads a caller's matrix again at each call, so that no edit of it is missed."""

from typing import Any

from blocksolve.backends import backend_of, to_host
from blocksolve.backends.cpu import CPU
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.backend import Backend
from blocksolve.matrix.input.arrays import INT32, as_array, copy_to, is_sparse
from blocksolve.matrix.input.staging import overlap
from blocksolve.matrix.reading import Checked, Stored, is_matrix, read_update


class Live:
    """A matrix of any class, or a bare array of values, and its last reading.

    Its values may be edited or replaced, and the pattern of a SciPy or CuPy matrix may change. Its
    size, batch and type may not.
    """

    def __init__(self, given: Any, stored: Stored) -> None:
        """`stored` was just read from `given`."""
        self.given = given
        self._reading = stored, _Fingerprint(given, stored) if is_sparse(given) else None
        source = stored.source
        shared = source is not None and overlap(stored.values, source._matrix.data)
        self._lender = source if shared else None  # which could move bare values under us

    @property
    def stored(self) -> Stored:
        return self._reading[0]

    def is_on(self, backend: Backend) -> bool:
        """Whether a graph on this back end can see the edits."""
        stored = self.stored
        return stored.pattern.takes_values and backend_of(stored.values).name == backend.name

    def read(self) -> Stored:
        given, (last, fingerprint) = self.given, self._reading
        if isinstance(given, Checked):
            given._check_source()
            stored = given._stored._replace(pattern=last.pattern)
        elif fingerprint is None:
            if self._lender is not None:
                self._lender.check_values()
            stored = last if given is last.values else self._read_anew(given)
        elif not fingerprint.matches(given):
            stored = self._read_anew(given)
            fingerprint = _Fingerprint(given, stored)
        elif last.pattern.takes_values and given.data is not last.values:
            stored = self._read_anew(given.data)
        else:
            stored = last
        self._reading = stored, fingerprint
        return stored

    def _read_anew(self, given: Any) -> Stored:
        last = self.stored
        stored = read_update(given, last.pattern, last.pattern.uplo, last.batch, last.dtype)
        return stored if is_matrix(given) else stored._replace(source=last.source)


class _Fingerprint:
    """The arrays of a SciPy or CuPy matrix that a reading copied, as they then were.

    Comparing them takes one pass where they live. A reading takes many, on the host.
    """

    def __init__(self, matrix: Any, stored: Stored) -> None:
        self._backend, self._shape = backend_of(stored.values), matrix.shape
        backend, pattern, arrays = self._backend, stored.pattern, _copied_arrays(matrix)
        if pattern.takes_values:
            self._copies = backend.upload((pattern.major, pattern.minor))
        else:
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
