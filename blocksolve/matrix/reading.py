"""Reads every form of matrix into a checked pattern and its values, which stay where they are.

`read_matrix` is the first reading. `read_update` takes the next values of an object that exists,
and `Live` reads one matrix again at each call.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from blocksolve.analysis.pattern import Format, Pattern, Uplo
from blocksolve.backends import backend_of, check_capture
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.backend import Backend
from blocksolve.matrix.input.arrays import (
    advice_for,
    as_array,
    check_same_type,
    count_worlds,
    float_type,
    is_sparse,
)
from blocksolve.matrix.input.indices import (
    as_indices,
    check_shape,
    check_size,
    check_uplo,
    compressed_pattern,
    convert_to_csr,
    coo_pattern,
)
from blocksolve.matrix.input.sources import CompressedSource, CoordinateSource, Fingerprint, Source
from blocksolve.matrix.input.triangles import check_entries, check_values


class Stored(NamedTuple):
    """A matrix as its caller stores it."""

    pattern: Pattern
    values: Array  # of any real type and any strides
    batch: int | None
    source: Source | None = None  # the SciPy or CuPy matrix whose order the values are in
    fixed: bytes | None = None  # a bool for each row, if it comes from an assembler

    @property
    def dtype(self) -> DType:
        """The type that it computes in."""
        return float_type(self.values.dtype, "the matrix")

    @property
    def worlds(self) -> int:
        return count_worlds(self.batch)


class Checked:
    """The base of our own matrices, which need no checking again."""

    def _hold(self, stored: Stored, memo: Memo) -> None:
        self._stored, self._memo = stored, memo  # the matrices of one pattern share a memo

    def _check_source(self) -> None:
        """Raise if the matrix whose `data` this one shares has been reordered or compacted."""
        if self._stored.source is not None:
            self._stored.source.check_values()


def is_matrix(thing: Any) -> bool:
    """Whether this carries a pattern. Where values are taken too, a bare array is values."""
    return isinstance(thing, Checked) or is_sparse(thing)


def memo_of(matrix: Any) -> Memo:
    """Where to keep the tables of this matrix's pattern. Our own matrices keep them for life."""
    return matrix._memo if isinstance(matrix, Checked) else Memo()


def read_matrix(matrix: Any, uplo: Any = None) -> Stored:
    if isinstance(matrix, Checked):
        matrix._check_source()
        stored = matrix._stored
        check_capture(stored.values)
    elif is_sparse(matrix):
        stored = _read_sparse(matrix)
    else:
        stored = _read_dense(matrix)
    return stored if uplo is None else with_uplo(stored, uplo)


def with_uplo(stored: Stored, uplo: Any) -> Stored:
    """A new matrix under the caller's `uplo=`, which both its pattern and its values must suit."""
    marked = _marked(stored, check_uplo(uplo))
    if marked is not stored:
        check_values(stored.pattern, uplo, stored.values)
    return marked


def _marked(stored: Stored, uplo: Uplo) -> Stored:
    pattern = stored.pattern
    if uplo is None or uplo == pattern.uplo:
        return stored
    if pattern.uplo is not None:
        raise ValueError(f"uplo={uplo!r} was given for a matrix made with uplo={pattern.uplo!r}")
    if pattern.shape[0] != pattern.shape[1]:
        raise ValueError(f"uplo needs a square matrix, not one of shape {pattern.shape}")
    check_entries(pattern, uplo)
    return stored._replace(pattern=dataclasses.replace(pattern, uplo=uplo))


def read_values(pattern: Pattern, thing: Any, name: str = "values") -> Stored:
    """Values for `pattern`, shaped as its format stores them or flat, with or without a batch."""
    if not pattern.takes_values:
        raise TypeError(
            "this pattern came from a format with no stored order of values; "
            "pass the matrix itself, or start from a CSR, CSC, BSR, COO or dense matrix"
        )
    if type(thing) is not np.ndarray and is_matrix(thing):
        raise TypeError(f"{name} must be an array of values in the stored order, not a matrix")
    values = as_array(thing, name)
    native, shape = pattern.values_shape, values.shape
    for one_world in native, (pattern.nnz,):
        if shape == one_world:
            return Stored(pattern, values, None)
        if shape[1:] == one_world:
            return Stored(pattern, values, shape[0])
    batched = f"(batch, {', '.join(map(str, native))})"
    raise ValueError(f"{name} must have shape {native} or {batched} for this pattern, not {shape}")


def read_like(A: Any, pattern: Pattern, uplo: Uplo, source: Source | None = None) -> Stored:
    """Values of `pattern`, or a matrix of its size, which is read with `uplo` if it has none.

    `source` is that of the last reading, whose order bare values follow.
    """
    stored = _read_next(A, pattern, uplo, source)
    check_values(stored.pattern, stored.pattern.uplo, stored.values)
    return stored


def read_update(
    A: Any,
    pattern: Pattern,
    uplo: Uplo,
    batch: int | None,
    dtype: DType,
    source: Source | None = None,
) -> Stored:
    """The same, for an object whose batch and type are fixed. It is a step, so no value is read."""
    stored = _read_next(A, pattern, uplo, source)
    check_update(stored, pattern.shape, batch, dtype)
    return stored


def _read_next(A: Any, pattern: Pattern, uplo: Uplo, source: Source | None) -> Stored:
    if type(A) is np.ndarray or not is_matrix(A):
        stored = read_values(pattern, A)
        if source is None:
            return stored
        source.check_order(stored.values)
        return stored._replace(source=source)
    stored = read_matrix(A)
    _check_same_shape(stored, pattern.shape)
    return _marked(stored, stored.pattern.uplo or uplo)


def check_update(stored: Stored, shape: tuple[int, int], batch: int | None, dtype: DType) -> None:
    _check_same_shape(stored, shape)
    check_same_type(stored.values, dtype, "the new values")
    if stored.batch != batch:
        had, got = ("no batch" if n is None else f"a batch of {n}" for n in (batch, stored.batch))
        raise ValueError(
            f"the matrix had {had}, but values of shape {stored.values.shape} have {got}. "
            "A bare array is always values; wrap a dense matrix in bs.CSR to change the pattern"
        )


def _check_same_shape(stored: Stored, shape: tuple[int, int]) -> None:
    if stored.pattern.shape != shape:
        raise ValueError(
            f"the matrix must have shape {shape}, not {stored.pattern.shape}; "
            "start anew for a new size"
        )


def read_triple(
    triple: tuple[Any, ...], shape: Any, format: Format, blocksize: int | None
) -> Stored:
    """`(data, indices, indptr)`. With no shape, the matrix is square."""
    if len(triple) != 3:
        raise TypeError(f"expected (data, indices, indptr), not a tuple of {len(triple)} items")
    data, indptr = as_array(triple[0], "data"), as_indices(triple[2], "indptr")
    if blocksize is None:
        if data.ndim not in (3, 4) or not 0 < data.shape[-1] == data.shape[-2]:
            raise ValueError(
                f"data must have shape (blocks, b, b) or (batch, blocks, b, b), not {data.shape}"
            )
        blocksize = data.shape[-1]
    rows = max(len(indptr) - 1, 0) * blocksize
    shape = check_shape((rows, rows) if shape is None else shape)
    pattern = compressed_pattern(format, triple[1], indptr, shape, (blocksize, blocksize))
    return read_values(pattern, data, "data")


def _read_sparse(matrix: Any) -> Stored:
    format, shape = matrix.format, check_shape(matrix.shape)
    if format not in ("csr", "csc", "bsr", "coo"):
        stored = _read_sparse(convert_to_csr(matrix))
        return Stored(dataclasses.replace(stored.pattern, takes_values=False), stored.values, None)
    data = as_array(matrix.data, "the matrix")
    if format == "coo":
        pattern = coo_pattern(matrix.row, matrix.col, shape)
    else:
        block = data.shape[1:] if format == "bsr" else (1, 1)
        if len(block) != 2 or 0 in block:
            raise ValueError(f"a BSR matrix's data cannot have shape {data.shape}")
        pattern = compressed_pattern(format, matrix.indices, matrix.indptr, shape, block)
    if data.shape != pattern.values_shape:
        raise ValueError(
            f"the matrix's data has shape {data.shape}, but its indices need {pattern.values_shape}"
        )
    source = CoordinateSource if format == "coo" else CompressedSource
    return Stored(pattern, data, None, source(matrix, pattern))


def _read_dense(matrix: Any) -> Stored:
    if isinstance(matrix, tuple) and len(matrix) == 3 and hasattr(matrix[1], "dtype"):
        raise TypeError(
            "(data, indices, indptr) is not a matrix by itself; wrap it in bs.CSR, with its shape"
        )
    if hasattr(matrix, "matvec"):
        raise TypeError(
            f"this needs a stored matrix, not a {type(matrix).__name__}{advice_for(matrix)}"
        )
    if isinstance(matrix, list) and matrix and is_matrix(matrix[0]):
        raise TypeError(
            "a batch is one pattern: pass bs.CSR((values, indices, indptr)), not a list"
        )
    values = as_array(matrix, "the matrix")
    if values.ndim not in (2, 3):
        raise ValueError(
            f"a dense matrix must have shape (n, n) or (batch, n, n), not {values.shape}"
        )
    pattern = Pattern("dense", check_shape(values.shape[-2:]))
    check_size(max(pattern.shape), pattern.nnz)
    return Stored(pattern, values, values.shape[0] if values.ndim == 3 else None)


class Live:
    """A matrix of any class, or a bare array of values, and its last reading.

    Its values may be edited or replaced, and the pattern of a SciPy or CuPy matrix may change. Its
    size, batch and type may not.
    """

    def __init__(self, given: Any, stored: Stored) -> None:
        """`stored` was just read from `given`."""
        self.given = given
        self._reading = stored, _fingerprint(given, stored) if is_sparse(given) else None
        source = stored.source
        shared = source is not None and source.owns(stored.values)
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
            fingerprint = _fingerprint(given, stored)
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


def _fingerprint(matrix: Any, stored: Stored) -> Fingerprint:
    return Fingerprint(matrix, stored.pattern, backend_of(stored.values))
