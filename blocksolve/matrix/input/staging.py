"""Brings the arrays of one call to a back end, and the result to the caller."""

import math
from typing import Any, NamedTuple

from blocksolve._runtime.memory import require_memory
from blocksolve.backends import backend_of, transfer
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.backend import Backend
from blocksolve.matrix.input.arrays import BOOL, as_array, check_out, count_columns


class Vectors(NamedTuple):
    """The checked vectors of a call."""

    source: Array
    target: Array
    result: Any  # what the caller gets back: `out` itself, or else `target`
    columns: int


def check_vectors(
    given: Any, out: Any, name: str, shape: tuple[int, int], batch: int | None, dtype: DType
) -> Vectors:
    """Check the operand and `out=` of an operator of `shape`, and find a place for the result."""
    source = as_array(given, name)
    columns = count_columns(source, batch, shape[1], name)
    result_shape = source.shape
    if shape[0] != shape[1]:
        axis = 0 if batch is None else 1
        result_shape = (*result_shape[:axis], shape[0], *result_shape[axis + 1 :])
    if out is None:
        target = backend_of(source).empty(result_shape, dtype)
        return Vectors(source, target, target, columns)
    return Vectors(source, check_out(out, result_shape, dtype, backend_of(source)), out, columns)


class Buffers:
    """Workspaces by role. They are kept, so that repeating a call allocates nothing."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # Outgrown buffers stay, since a captured graph may use them. Doubling bounds their total.
        self._buffers: dict[str, list[Array]] = {}

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for held in self._buffers.values() for buffer in held)

    def get(self, role: str, shape: tuple[int, ...], dtype: DType) -> Array:
        held, size = self._buffers.setdefault(role, []), math.prod(shape)
        if not held or held[-1].size < size:
            room = max(size, 2 * held[-1].size) if held else size
            needed, remedy = room * dtype.itemsize, "fewer worlds or columns in one call"
            require_memory(self._backend.free_bytes, needed, "the workspace", remedy)
            held.append(self._backend.empty((room,), dtype))
        return held[-1][:size].reshape(shape)


class Staging:
    """Copies of arrays that kernels cannot use as they are: strided, of another type, elsewhere."""

    def __init__(self, backend: Backend, dtype: DType) -> None:
        self._backend, self._dtype, self._buffers = backend, dtype, Buffers(backend)

    @property
    def nbytes(self) -> int:
        return self._buffers.nbytes

    def mask(self, array: Array, role: str = "where") -> Array:
        return array if self._backend.is_ready(array, BOOL) else self._copy(role, array, BOOL)

    def values(self, array: Array, vectors: Vectors | None = None) -> Array:
        """A matrix's values, which the call's result must not overwrite."""
        if vectors is not None:
            check_apart(array, vectors.target)
        return array if self._backend.is_ready(array, self._dtype) else self._copy("values", array)

    def vectors(self, vectors: Vectors, in_place: bool) -> tuple[Array, Array]:
        """What the kernels read and write. If `in_place`, the two may be the very same memory."""
        backend, (source, target, _, _) = self._backend, vectors
        if not backend.is_ready(target, self._dtype):
            target = self._buffers.get("target", target.shape, self._dtype)
        if not backend.is_ready(source, self._dtype):
            return self._copy("source", source), target
        if in_place and source is target:
            return source, target
        if backend.overlap(source, target) and not (
            in_place and backend.address(source) == backend.address(target)
        ):
            return self._copy("source", source), target
        return source, target

    def deliver(self, vectors: Vectors, computed: Array) -> Any:
        if computed is not vectors.target:
            transfer(vectors.target, computed)
        return vectors.result

    def _copy(self, role: str, array: Array, dtype: DType | None = None) -> Array:
        buffer = self._buffers.get(role, array.shape, self._dtype if dtype is None else dtype)
        transfer(buffer, array)
        return buffer


def check_apart(values: Array, target: Array) -> None:
    if overlap(values, target):
        raise ValueError("out shares memory with the matrix's values; pass another array")


def overwrites_input(vectors: Vectors) -> bool:
    return overlap(vectors.source, vectors.target)


def overlap(a: Array, b: Array) -> bool:
    backend = backend_of(a)
    return backend is backend_of(b) and backend.overlap(a, b)


def check_world_mask(mask: Any, batch: int | None, backend: Backend) -> Array:
    """The `where=` of a product."""
    array = as_array(mask, "where")
    if array.dtype != BOOL and array.size:
        raise TypeError(f"where must be an array of bool, not of {array.dtype}")
    if batch is None:
        raise ValueError("where chooses worlds, but this matrix has no batch")
    if array.shape != (batch,):
        raise ValueError(f"where must have shape ({batch},), one for each world, not {array.shape}")
    if (home := backend_of(array).name) != backend.name:
        raise ValueError(f"where is on {home}, but the matrix is on {backend.name}")
    return array


def keep_the_rest(vectors: Vectors, target: Array, out: Any, mask: Array | None) -> None:
    """Fill what a mask will leave out of `target`: with the entries of `out`, or else zeros."""
    if mask is not None and out is None:
        backend_of(target).clear(target)
    elif mask is not None and target is not vectors.target:
        transfer(target, vectors.target)
