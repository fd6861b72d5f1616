"""NumPy's `.npy` and `.npz`. Headers are checked, and nothing is unpickled."""

import math
import zipfile
from typing import IO, Any

import numpy as np
import scipy.sparse

from blocksolve.io.entries import COMPLEX, check_bytes, check_declared
from blocksolve.matrix.input.indices import compressed_pattern
from blocksolve.matrix.reading import read_matrix

NPY_MAGIC = b"\x93NUMPY"
_INDEX_ARRAYS = "indices", "indptr", "row", "col", "coords", "offsets", "shape"


def read_npy(stream: IO[bytes]) -> np.ndarray:
    shape, dtype = _read_npy_header(stream)
    if dtype.kind not in "biuf":
        raise ValueError(f"it holds values of type {dtype}, and not numbers")
    stream.seek(0)
    try:
        return np.lib.format.read_array(stream, allow_pickle=False)
    except ValueError as error:
        raise ValueError(f"the file is cut short of the {shape} array that it declares") from error


def read_npz(stream: IO[bytes]) -> Any:
    """What `scipy.sparse.save_npz` wrote, or the only array that `numpy.savez` did."""
    with zipfile.ZipFile(stream) as archive:
        members = archive.namelist()
        if len(members) == 1 and members[0].endswith(".npy"):
            with archive.open(members[0]) as member:
                return read_npy(member)
        if "format.npy" not in members:
            raise ValueError(
                f"this archive holds {', '.join(members[:5]) or 'nothing'}, and no sparse matrix; "
                "write one with scipy.sparse.save_npz"
            )
        check_bytes("an archive", sum(member.file_size for member in archive.infolist()))
        for name in members:
            with archive.open(name) as member:
                dtype = _read_npy_header(member)[1]
            if name.removesuffix(".npy") in _INDEX_ARRAYS and dtype.kind not in "iu":
                raise ValueError(f"its {name} must hold integers, not {dtype}")
    stream.seek(0)
    matrix = scipy.sparse.load_npz(stream)
    check_declared(matrix.shape, matrix.data.size)
    # SciPy's conversions trust the indices, so check them first.
    if matrix.ndim == 1:
        if matrix.format == "csr":
            compressed_pattern("csr", matrix.indices, matrix.indptr, (1, matrix.shape[0]), (1, 1))
        return matrix.toarray()
    read_matrix(matrix)
    return matrix


def _read_npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    npy = np.lib.format
    try:
        is_first = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    except ValueError as error:
        raise ValueError("the array's header is damaged or cut short") from error
    if dtype.hasobject:
        raise ValueError(
            "it holds pickled Python objects, which are never loaded; "
            "save a sparse matrix with scipy.sparse.save_npz"
        )
    if dtype.kind == "c":
        raise TypeError(COMPLEX)
    check_bytes(f"an array of shape {shape}", math.prod(shape) * dtype.itemsize)
    return shape, dtype
