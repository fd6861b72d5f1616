"""PETSc's binary files: matrices and vectors, one after another, in big-endian numbers.

A vector is its class, its length and its values. A matrix is its class, its rows, its columns and
its count of entries, and then the length of each row, the columns and the values; if the count is
-1, just the values, row by row. Nothing says how wide the numbers are. The class shows the width
of an index, and the values must be doubles for the objects to end where the file does.
"""

import re
from typing import IO, Any

import numpy as np
import scipy.sparse

from blocksolve.io.entries import Contents, check_declared, expand_pointers

_VECTOR, _MATRIX, _DENSE = 1211214, 1211216, -1
PETSC_MAGIC = re.compile(rb"(\0{4})?\0\x12\x7b[\x4e\x50]")
_MISFIT = (
    "this PETSc file is cut short, or holds more than matrices and vectors of real doubles; "
    "if its PETSc was built for complex or single-precision numbers, write it from a default build"
)


def read_petsc(stream: IO[bytes]) -> Contents:
    """The matrix is `A`, and the first vector beside it `b`, as PETSc's own examples have it."""
    content = stream.read()
    reader = _Reader(content, ">i4" if any(content[:4]) else ">i8")
    objects: dict[int, list[Any]] = {_MATRIX: [], _VECTOR: []}
    while reader.left:
        (kind,) = reader.indices(1).tolist()
        if kind not in objects:
            raise ValueError(_MISFIT)
        objects[kind].append(_read_matrix(reader) if kind == _MATRIX else _read_vector(reader))
    matrices, vectors = objects.values()
    if len(matrices or vectors) > 1:
        several = f"{len(matrices)} matrices" if matrices else f"{len(vectors)} vectors"
        raise ValueError(f"it holds {several}; write the one that you mean to a file of its own")
    if vectors:
        return {"A": matrices[0], "b": vectors[0]} if matrices else {"b": vectors[0]}
    rows, columns = matrices[0].shape  # only a square one is sure to be no set of right-hand sides
    return {"A" if rows == columns else "": matrices[0]}


class _Reader:
    def __init__(self, content: bytes, index_type: str) -> None:
        self.left, self._content, self._index_type = len(content), content, index_type

    def indices(self, count: int) -> np.ndarray:
        return self._take(count, np.dtype(self._index_type)).astype(np.int64)

    def values(self, count: int) -> np.ndarray:
        return self._take(count, np.dtype(">f8")).astype(np.float64)

    def _take(self, count: int, dtype: np.dtype[Any]) -> np.ndarray:
        if not 0 <= count * dtype.itemsize <= self.left:
            raise ValueError(_MISFIT)
        array = np.frombuffer(self._content, dtype, count, len(self._content) - self.left)
        self.left -= array.nbytes
        return array


def _read_vector(reader: _Reader) -> np.ndarray:
    return reader.values(int(reader.indices(1)[0]))


def _read_matrix(reader: _Reader) -> Any:
    height, width, entries = reader.indices(3).tolist()
    if entries == _DENSE:
        return reader.values(height * width).reshape(height, width)
    check_declared((height, width), entries)
    pointers = np.concatenate([[0], np.cumsum(reader.indices(height))])
    columns, values = reader.indices(entries), reader.values(entries)
    rows = expand_pointers(pointers, columns, width)
    return scipy.sparse.coo_array((values, (rows, columns)), (height, width))
