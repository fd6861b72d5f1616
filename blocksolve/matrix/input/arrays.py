"""Checks on the dense arrays that callers pass: values, right-hand sides and `out=`."""

from typing import Any

import numpy as np
import scipy.sparse

from blocksolve.backends import backend_of, check_capture, import_array, transfer
from blocksolve.backends.cuda.runtime.interop import (
    is_cupy_array,
    is_cupy_sparse,
    is_jax_array,
    is_lazy,
    is_warp_matrix,
    why_not_plain,
)
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.backend import Backend

FLOAT32, FLOAT64, INT32 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int32)
BOOL, INT64 = np.dtype(np.bool_), np.dtype(np.int64)


def is_sparse(thing: Any) -> bool:
    """Whether this is one of SciPy's or CuPy's sparse matrices."""
    return scipy.sparse.issparse(thing) or is_cupy_sparse(thing)


def as_array(thing: Any, name: str) -> Array:
    """`thing` as a NumPy or CuPy array of real numbers, without a copy where that can be."""
    array = thing if type(thing) is np.ndarray else _convert(thing, name)
    if array.dtype.kind not in "fiub":
        found = type(thing).__name__ if array.dtype.kind == "O" else array.dtype
        raise TypeError(f"{name} must hold real numbers, not {found}{advice_for(thing)}")
    check_capture(array)
    return array


def advice_for(thing: Any) -> str:
    """The end of the message that refuses it, if its class says where it belongs."""
    advice = getattr(type(thing), "_advice", None)
    return f". {advice}" if advice else ""


def _convert(thing: Any, name: str) -> Array:
    if is_cupy_array(thing):
        return thing
    if np.ma.is_masked(thing):
        raise TypeError(f"{name} has masked entries; fill them first")
    if is_sparse(thing):
        raise TypeError(f"{name} must be a dense array, not a sparse one; try .toarray()")
    if is_warp_matrix(thing):
        raise TypeError(f"{name} is Warp's BsrMatrix; {_share_warp_matrix(thing)}")
    if reason := why_not_plain(thing):
        raise TypeError(f"{name} {reason}")
    try:
        array = None if isinstance(thing, np.ndarray) else import_array(thing)
    except BufferError as error:
        raise TypeError(f"{name} cannot be shared through DLPack: {error}") from error
    if array is not None:
        return array
    try:
        return np.asarray(thing)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None


def _share_warp_matrix(A: Any) -> str:
    padded = getattr(A, "row_counts", None) is not None
    compress = "warp.sparse.bsr_compress(A, False, topology='compact'); " if padded else ""
    return (
        f"share its values, for as long as its pattern stands, with `{compress}k = A.nnz_sync(); "
        "A = bs.BSR((A.scalar_values[:k], A.columns[:k], A.offsets[: A.nrow + 1]), A.shape)`"
    )


def float_type(dtype: DType, name: str) -> DType:
    """The type that a matrix of `dtype` computes in."""
    if dtype.kind not in "fiub":
        raise TypeError(f"{name} must be real, not {dtype}")
    if dtype.kind != "f" or dtype.itemsize == 8:
        return FLOAT64
    if dtype.itemsize == 4:
        return FLOAT32
    raise TypeError(f"{name} is {dtype}; convert it to float32 or float64")


def check_dtype(dtype: Any) -> DType:
    """The caller's `dtype=`."""
    chosen = np.dtype(dtype)
    if chosen not in (FLOAT32, FLOAT64):
        raise TypeError(f"dtype must be float32 or float64, not {chosen}")
    return chosen


def check_same_type(array: Array, dtype: DType, name: str) -> None:
    """New values may be integers, but never floats of another precision."""
    if array.dtype.kind == "f" and array.dtype.itemsize != dtype.itemsize:
        raise TypeError(
            f"{name} must be {dtype}, not {array.dtype}; use .astype('{dtype}'), "
            "or for a CSR or BSR, its constructor's dtype="
        )


def count_worlds(batch: int | None) -> int:
    """Kernels take a matrix with no batch as one world."""
    return 1 if batch is None else batch


def count_columns(vectors: Array, batch: int | None, rows: int, name: str) -> int:
    """The number of vectors that each world is given."""
    leading = (rows,) if batch is None else (batch, rows)
    shape = vectors.shape
    if shape == leading:
        return 1
    if shape[:-1] == leading:
        return shape[-1]
    several = f"({', '.join(map(str, leading))}, k)"
    whose = "this matrix" if batch is None else f"a batch of {batch}"
    raise ValueError(
        f"for {whose}, {name} must have shape {leading} or {several}, not {shape}"
        + _flatten_nodes(name, vectors, leading)
    )


def _flatten_nodes(name: str, array: Array, wanted: tuple[int, ...]) -> str:
    """Advice for an array with a short vector for each node, such as Warp's of `vec3`."""
    shape = array.shape
    if len(shape) < 2 or (*shape[:-2], shape[-2] * shape[-1]) != wanted or shape[-2] == 1:
        return ""
    return (
        f". If each of its rows holds one node's {shape[-1]} unknowns, pass "
        f"`{name}.reshape({wanted})`, or for Warp's vectors "
        f"`{name}.view(wp.{array.dtype}).reshape({wanted})`"
    )


def check_out(out: Any, shape: tuple[int, ...], dtype: DType, home: Backend) -> Array:
    """The memory of `out=`, which must be fit to take the result as it is."""
    if type(out) is not np.ndarray and not hasattr(out, "__dlpack_device__"):
        raise TypeError(f"out must be an array, not {type(out).__name__}")
    if type(out) is not np.ndarray and is_lazy(out):
        raise ValueError("out has PyTorch's negative bit or zero bit set; pass a tensor of its own")
    array = as_array(out, "out")
    if array.dtype != dtype:
        raise TypeError(f"out must be {dtype}, not {array.dtype}")
    if array.shape != shape:
        raise ValueError(
            f"out must have shape {shape}, not {array.shape}" + _flatten_nodes("out", array, shape)
        )
    if backend_of(array).name != home.name:
        raise ValueError(f"out is on {backend_of(array).name}, but the input is on {home.name}")
    flags = array.flags
    if not flags.c_contiguous:
        raise ValueError("out must be C-contiguous")
    if not getattr(flags, "writeable", True) or (array is not out and is_jax_array(out)):
        raise ValueError("out is read-only")
    return array


def copy_to(backend: Backend, array: Array, dtype: DType) -> Array:
    """A new contiguous array."""
    copy = backend.empty(array.shape, dtype)
    transfer(copy, array)
    return copy


def made_ready(backend: Backend, array: Array, dtype: DType) -> Array:
    """`array` if kernels can read it as it is, and otherwise a copy that they can."""
    return array if backend.is_ready(array, dtype) else copy_to(backend, array, dtype)
