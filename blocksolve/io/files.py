"""Opens a file, tells its format from its first bytes, and names it in every error."""

import contextlib
import importlib
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from blocksolve.io.boeing import BOEING_HEADER, read_boeing
from blocksolve.io.entries import COMPLEX, Contents, check_bytes, check_declared
from blocksolve.io.market import BANNER, MISSPELT_BANNER, read_market
from blocksolve.io.matlab import MAT_MAGIC, read_mat
from blocksolve.io.numpy_files import NPY_MAGIC, read_npy, read_npz
from blocksolve.io.petsc_binary import PETSC_MAGIC, read_petsc
from blocksolve.io.tables import Table, read_table
from blocksolve.io.triplets import read_triplets
from blocksolve.io.vectors import find_columns, may_number_rows, plain_columns, right_hand_sides
from blocksolve.matrix.formats import CSR

FilePath = str | os.PathLike[str]

# Enough to find a banner under some blank lines or comments.
HEAD_BYTES = 1 << 14
_FORMATS = "Matrix Market, Harwell-Boeing, triplets, .npz, .npy, .mat or PETSc's format"
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}
_REFUSED = {
    rb"MATLAB 7\.3|\x89HDF": "this is HDF5 (MATLAB's v7.3), which is not read; "
    "save it again with -v7, or take the matrix in Matrix Market",
    rb".{257}ustar": "this is a tar archive; unpack it, and give the .mtx file inside",
    rb"\x80[\x02-\x05]": f"this is a pickle, which is never loaded; use {_FORMATS}",
}


def read_csr(path: FilePath) -> CSR:
    """The matrix of a file. See `blocksolve.load`."""
    with _naming(path):
        matrix = _choose(_read(path, is_matrix=True), "A")
        if isinstance(matrix, np.ndarray):
            matrix = _as_columns(matrix)
            check_declared(matrix.shape, int(np.count_nonzero(matrix)))
            matrix = _as_floats(matrix)
        else:  # before duplicates add up, which could overflow an integer
            matrix.data = _as_floats(matrix.data)
        matrix = scipy.sparse.csr_array(matrix)
        matrix.sum_duplicates()
        return CSR(matrix)


def read_right_hand_sides(
    path: FilePath, n: int, columns: Sequence[str] | None = None, holds_matrix: bool = False
) -> np.ndarray:
    """The finite `b` of a matrix with `n` rows: `(n,)` for a row or a column, or else `(n, k)`.

    `holds_matrix` says that the matrix came from this file too, so that its only array is no `b`.
    """
    with _naming(path):
        contents = _read(path, is_matrix=False)
        if len(contents) == 1 and (holds_matrix or "A" in contents):
            raise ValueError(
                "it holds a matrix and no right-hand side; "
                "give b in another file, or leave it out for all ones"
            )
        b = _choose(contents, "b")
        b = right_hand_sides(b, columns) if isinstance(b, Table) else _dense_columns(b, columns)
        if b.shape in ((n, 1), (1, n)):
            b = b.ravel()
        if len(b) != n or b.shape[1:] == (0,):
            remedy = "; if its first line is a header or a count, put a # before it"
            raise ValueError(
                f"it holds {b.shape[0]:,} × {b.shape[1]:,} values, but the matrix has {n:,} rows"
                + remedy * (len(b) == n + 1)
            )
        if len(bad := np.argwhere(~np.isfinite(b))):
            raise ValueError(f"b{bad[0].tolist()} is {b[tuple(bad[0])]}, and must be finite")
        return b


def read_coordinates(path: FilePath, n: int) -> np.ndarray:
    """A row for each node of a solid whose matrix has `n` rows."""
    with _naming(path):
        points = _read_columns(path, "coordinates")
        axes = n // max(len(points), 1)
        while points.shape[1] > axes > 1 and np.ptp(points[:, -1]) == 0:  # a plane mesh's z
            points = points[:, :-1]
        if points.shape[1] > axes > 1 and may_number_rows(points[:, 0]):
            points = points[:, 1:]
        if points.shape[1] not in (2, 3) or points.size != n:
            raise ValueError(
                f"it holds {len(points):,} × {points.shape[1]:,} values, but coordinates are 2 or "
                f"3 columns with a number for each of the matrix's {n:,} rows. Leave out "
                "the nodes that it leaves out, and sort the rest as its rows are"
            )
        return points


def read_null_space(path: FilePath, n: int) -> np.ndarray:
    """Vectors of `n` rows, as columns."""
    with _naming(path):
        vectors = _read_columns(path, "null_space")
        if len(vectors := vectors.T if vectors.shape == (1, n) else vectors) != n:
            raise ValueError(f"it holds {len(vectors):,} rows, but the matrix has {n:,}")
        return vectors


def _read_columns(path: FilePath, name: str) -> np.ndarray:
    """Of a table, all but those that its header calls row numbers."""
    found = _choose(_read(path, is_matrix=False), name)
    values = plain_columns(found) if isinstance(found, Table) else _dense_columns(found, None)
    if len(bad := np.argwhere(~np.isfinite(values))):
        raise ValueError(f"its row {bad[0, 0] + 1} holds {values[tuple(bad[0])]}")
    return values


def _choose(contents: Contents, name: str) -> Any:
    """The array of that name, or the only one."""
    if name not in contents and len(contents) != 1:
        found = ", ".join(map(repr, contents)) or "no numbers"
        raise ValueError(f"it has no matrix {name}, but holds {found}; save yours as {name}")
    return contents[name] if name in contents else next(iter(contents.values()))


def _dense_columns(b: Any, columns: Sequence[str] | None) -> np.ndarray:
    if scipy.sparse.issparse(b):
        check_bytes(f"an array of shape {b.shape}", 8 * b.shape[0] * b.shape[1])
        b.data = _as_floats(b.data)
        b = b.toarray()
    b = _as_floats(_as_columns(b)).astype(np.float64)
    return b if columns is None else b[:, find_columns(columns, [], b.shape[1])]


def _as_floats(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "c":
        raise TypeError(COMPLEX)
    is_single = values.dtype.kind == "f" and values.dtype.itemsize == 4
    return values.astype(np.float32 if is_single else np.float64, copy=False)


def _as_columns(array: np.ndarray) -> np.ndarray:
    if array.ndim not in (1, 2):
        raise ValueError(f"it holds an array of shape {array.shape}, and not a matrix or a vector")
    return array[:, None] if array.ndim == 1 else array


@contextlib.contextmanager
def _naming(path: FilePath) -> Iterator[None]:
    name = os.fsdecode(path)
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.filename is not None:
            raise
        for kind in ValueError, TypeError, MemoryError:
            if isinstance(error, kind):
                raise kind(f"{name}: {error}") from error
        # Decompressors and archives have many errors of their own.
        raise ValueError(f"{name}: the file is damaged or cut short ({error!r})") from error


def _read(path: FilePath, is_matrix: bool) -> Contents:
    with _open(path) as stream:
        head = _head(stream)
        if not head:
            raise ValueError("the file is empty")
        if head.startswith(NPY_MAGIC):
            return {"": read_npy(stream)}
        if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return {"": read_npz(stream)}
        if PETSC_MAGIC.match(head):
            return read_petsc(stream)
        for magic, cause in _REFUSED.items():
            if re.match(magic, head, re.S):
                raise ValueError(cause)
        if MAT_MAGIC.match(head):
            return read_mat(stream)
        with io.TextIOWrapper(stream, json.detect_encoding(head), "replace") as text:
            return _read_text(text, is_matrix)


def _read_text(text: io.TextIOWrapper, is_matrix: bool) -> Contents:
    head = _head(text)
    if BANNER.search(head):
        return {"": read_market(text)}
    if BOEING_HEADER.search(head):
        return read_boeing(text.read(), with_b=not is_matrix)
    if MISSPELT_BANNER.search(head):
        raise ValueError("its Matrix Market banner must start a line with '%%MatrixMarket matrix'")
    if "\0" in head:
        raise ValueError(f"this is an unknown format; use {_FORMATS}")
    return {"": read_triplets(text.read()) if is_matrix else read_table(text.read())}


@contextlib.contextmanager
def _open(path: FilePath) -> Iterator[Any]:
    """The file's content, decompressed, as a stream that can go back to its start."""
    with open(path, "rb") as file, contextlib.ExitStack() as stack:
        stream: Any = file if file.seekable() else io.BytesIO(file.read())
        for magic, module in _COMPRESSIONS.items():
            if _head(stream).startswith(magic):
                stream = stack.enter_context(importlib.import_module(module).open(stream))
        yield stream


def _head(stream: Any) -> Any:
    head = stream.read(HEAD_BYTES)
    stream.seek(0)
    return head
