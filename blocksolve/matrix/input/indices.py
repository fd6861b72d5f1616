"""Checks on shapes and index arrays. No kernel ever sees an index that has not passed them."""

import functools
import itertools
import operator
import reprlib
from collections.abc import Iterable
from typing import Any, cast

import numpy as np

from blocksolve.analysis.indexing import MAX_INDEX, Indices
from blocksolve.analysis.pattern import Format, Pattern, Uplo
from blocksolve.backends import to_host
from blocksolve.matrix.input.arrays import as_array

# With its mirrors and its diagonal, a pattern of this size still has 32-bit offsets.
MAX_ENTRIES = MAX_INDEX // 2
# To check a small pattern takes longer than to factor its matrix, so the last few that passed are
# remembered, by all their bytes. Together they take at most 4 MB.
REMEMBERED_PATTERNS, REMEMBERED_BYTES = 64, 2**15


def check_shape(shape: Any) -> tuple[int, int]:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"shape must be a pair of integers, not {shape!r}") from None
    if len(sizes) != 2 or min(sizes) < 0:
        raise ValueError(f"a matrix's shape must be two sizes of 0 or more, not {shape}")
    check_size(max(sizes), 0)
    return sizes[0], sizes[1]


def check_size(rows: int, nnz: int) -> None:
    if rows + nnz > MAX_ENTRIES:
        raise ValueError(
            f"the matrix has {rows + nnz:,} rows and entries; the limit is {MAX_ENTRIES:,}"
        )


def check_uplo(uplo: Any) -> Uplo:
    if uplo is not None and not (isinstance(uplo, str) and uplo in ("L", "U")):
        raise ValueError(f"uplo must be 'L', 'U' or None, not {uplo!r}")
    return cast(Uplo, uplo)


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


def check_count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be one integer, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return operator.index(value)


def check_blocksize(blocksize: Any) -> int:
    return check_count("blocksize", blocksize, 1)


def as_indices(thing: Any, name: str) -> Indices:
    """A flat array of integers on the host, in the caller's type."""
    array = to_host(as_array(thing, name))
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    if array.ndim != 1:
        raise ValueError(f"{name} must be one-dimensional, not of shape {array.shape}")
    return array


def compressed_pattern(
    format: Format, indices: Any, indptr: Any, shape: tuple[int, int], block: tuple[int, int]
) -> Pattern:
    if (
        type(indices) is type(indptr) is np.ndarray
        and indices.ndim == indptr.ndim == 1
        and indices.dtype is indptr.dtype
        and indices.dtype.kind == "i"
        and indices.nbytes + indptr.nbytes <= REMEMBERED_BYTES
    ):
        contents = indices.tobytes(), indptr.tobytes(), indices.dtype
        return _small_pattern(format, *contents, shape, block)
    return _check_compressed(format, indices, indptr, shape, block)


@functools.lru_cache(REMEMBERED_PATTERNS)
def _small_pattern(
    format: Format,
    indices: bytes,
    indptr: bytes,
    dtype: np.dtype[Any],
    shape: tuple[int, int],
    block: tuple[int, int],
) -> Pattern:
    arrays = np.frombuffer(indices, dtype), np.frombuffer(indptr, dtype)
    return _check_compressed(format, *arrays, shape, block)


def _check_compressed(
    format: Format, indices: Any, indptr: Any, shape: tuple[int, int], block: tuple[int, int]
) -> Pattern:
    if shape[0] % block[0] or shape[1] % block[1]:
        raise ValueError(f"blocks of {block[0]}×{block[1]} do not tile a matrix of shape {shape}")
    major, minor = shape[0] // block[0], shape[1] // block[1]
    if format == "csc":
        major, minor = minor, major
    indices, indptr = as_indices(indices, "indices"), as_indices(indptr, "indptr")
    check_size(max(shape), len(indices) * block[0] * block[1])
    if len(indptr) != major + 1:
        raise ValueError(
            f"indptr must have {major + 1} entries for shape {shape}, not {len(indptr)}"
        )
    falls = indptr[1:] < indptr[:-1]
    if falls.any():
        i = int(falls.argmax())
        raise ValueError(
            f"indptr must not decrease, but indptr[{i}:{i + 2}] is {indptr[i : i + 2]}"
        )
    if indptr[0] != 0 or indptr[-1] != len(indices):
        raise ValueError(
            f"indptr must run from 0 to the number of indices, {len(indices)}, "
            f"but it runs from {indptr[0]} to {indptr[-1]}"
        )
    return Pattern(format, shape, _pack(indptr), _pack_below(indices, minor, "indices"), block)


def coo_pattern(rows: Any, columns: Any, shape: tuple[int, int]) -> Pattern:
    rows, columns = as_indices(rows, "row"), as_indices(columns, "col")
    if len(rows) != len(columns):
        raise ValueError(f"there are {len(rows)} row indices, but {len(columns)} column indices")
    check_size(max(shape), len(rows))
    packed = _pack_below(rows, shape[0], "row"), _pack_below(columns, shape[1], "col")
    return Pattern("coo", shape, *packed)


def convert_to_csr(matrix: Any) -> Any:
    _check_convertible(matrix)
    try:
        return matrix.tocsr()
    except OverflowError as error:
        raise ValueError(
            f"the matrix holds indices outside its shape {matrix.shape}, or values outside "
            f"{matrix.dtype} ({error})"
        ) from None


def _check_convertible(matrix: Any) -> None:
    """SciPy's conversions run past their arrays if these sizes are wrong, and truncate a float."""
    if matrix.format == "dia":
        offsets, shape = as_indices(matrix.offsets, "offsets"), matrix.data.shape
        if len(shape) != 2 or shape[0] != len(offsets):
            raise ValueError(f"there are {len(offsets)} offsets, but the data has shape {shape}")
        listed, usual = offsets.tolist(), offsets.dtype in (np.int32, np.int64)
        if not usual or len(set(listed)) < len(listed) or any(abs(k) > MAX_ENTRIES for k in listed):
            found = f"{offsets.dtype} {reprlib.repr(listed)}"
            raise ValueError(
                f"offsets must be distinct int32 or int64 within ±{MAX_ENTRIES:,}, not {found}"
            )
    elif matrix.format == "lil":
        counts = list(map(len, matrix.rows))
        if len(counts) != matrix.shape[0] or counts != list(map(len, matrix.data)):
            raise ValueError(
                "a LIL matrix's rows and data must each have a list for every row, of equal lengths"
            )
        _check_integers(matrix.rows)
    elif matrix.format == "dok":
        _check_integers(matrix.keys())


def _check_integers(lists: Iterable[Iterable[Any]]) -> None:
    try:
        sum(map(operator.index, itertools.chain.from_iterable(lists)))
    except TypeError as error:
        raise TypeError(f"the matrix's indices must be integers ({error})") from None


def pack_permutation(ordering: Any, n: int) -> bytes:
    order = as_indices(ordering, "ordering")
    if len(order) != n:
        raise ValueError(f"ordering must name each of the {n} rows, but has {len(order)} entries")
    packed = _pack_below(order, n, "ordering")
    counts = np.bincount(np.frombuffer(packed, np.int32), minlength=n)
    if n and counts.max() > 1:
        raise ValueError(f"ordering is not a permutation: it repeats row {counts.argmax()}")
    return packed


def _pack_below(indices: Indices, limit: int, name: str) -> bytes:
    if len(indices) and (indices.min() < 0 or int(indices.max()) >= limit):
        i = int(indices.argmin() if indices.min() < 0 else indices.argmax())
        raise ValueError(f"{name}[{i}] is {indices[i]}, but must be at least 0 and below {limit}")
    return _pack(indices)


def _pack(indices: Indices) -> bytes:
    return indices.astype(np.int32, copy=False).tobytes()
