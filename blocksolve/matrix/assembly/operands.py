"""The inputs of a sum: where it is computed, for how many worlds, and how they reach a kernel."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from blocksolve._runtime.locks import new_lock
from blocksolve.analysis.indexing import Gather, arange
from blocksolve.backends import backend_of
from blocksolve.backends.cpu import CPU
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.assembly import Source
from blocksolve.backends.protocols.backend import Backend
from blocksolve.matrix.input.arrays import FLOAT64, INT32, INT64, as_array, check_out, count_worlds
from blocksolve.matrix.input.staging import Staging
from blocksolve.matrix.reading import Checked, Stored, read_matrix

Kept = TypeVar("Kept")


class Operand(NamedTuple):
    """An input array. One with no batch axis serves every world."""

    name: str
    array: Array
    batch: int | None


class Setting(NamedTuple):
    """Where a result is computed, in which type, and for which batch."""

    backend: Backend
    dtype: DType
    batch: int | None

    @property
    def worlds(self) -> int:
        return count_worlds(self.batch)

    def shape(self, one_world: tuple[int, ...]) -> tuple[int, ...]:
        return one_world if self.batch is None else (self.batch, *one_world)

    def empty(self, one_world: tuple[int, ...]) -> Array:
        return self.backend.empty(self.shape(one_world), self.dtype)

    def by_world(self, array: Array) -> Array:
        """A result as kernels take it: `(worlds, slots)`."""
        return array.reshape(self.worlds, array.size // max(self.worlds, 1))


def read_operand(thing: Any, shape: tuple[int, ...], name: str) -> Operand:
    array = as_array(thing, name)
    if array.shape == shape:
        return Operand(name, array, None)
    if array.shape[1:] == shape:
        return Operand(name, array, array.shape[0])
    batched = f"({', '.join(['batch', *map(str, shape)])}{'' if shape else ','})"
    raise ValueError(f"{name} must have shape {shape} or {batched}, not {array.shape}")


def read_integers(thing: Any, shape: tuple[int, ...], name: str) -> Operand:
    operand = read_operand(thing, shape, name)
    if operand.array.size and operand.array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {operand.array.dtype}")
    return operand


def values_of(stored: Stored, name: str) -> Operand:
    return Operand(name, stored.values, stored.batch)


def find_setting(operands: list[Operand], dtype: DType) -> Setting:
    """The result is batched if any operand is, and on a GPU if any operand is."""
    batched = [operand for operand in operands if operand.batch is not None]
    for operand in batched:
        if operand.batch != batched[0].batch:
            raise ValueError(
                f"{batched[0].name} has a batch of {batched[0].batch}, but {operand.name} has one "
                f"of {operand.batch}; what all worlds share takes no batch axis"
            )
    homes = (backend_of(operand.array) for operand in operands)
    backend = next((home for home in homes if home is not CPU), CPU)
    return Setting(backend, dtype, batched[0].batch if batched else None)


def check_out_array(
    out: Any, one_world: tuple[int, ...], setting: Setting, operands: Iterable[Operand]
) -> Array:
    backend = setting.backend
    array = check_out(out, setting.shape(one_world), setting.dtype, backend)
    if not backend.is_ready(array, setting.dtype):
        raise ValueError("out must be aligned")
    for operand in operands:
        if backend_of(operand.array) is backend and backend.overlap(operand.array, array):
            raise ValueError(f"out shares memory with {operand.name}; pass another one")
    return array


def read_out_matrix(out: Any, maker: str) -> Stored:
    if not isinstance(out, Checked):
        raise TypeError(f"out must be a matrix that {maker} returned, not {type(out).__name__}")
    return read_matrix(out)


class Workspace:
    """Buffers and tables that a repeated call uses again. None is let go: a graph may use it."""

    def __init__(self) -> None:
        self.lock = new_lock()  # which a call holds while it uses them
        self._kept: dict[object, Any] = {}

    def keep(self, key: object, build: Callable[[], Kept]) -> Kept:
        if key not in self._kept:
            self._kept[key] = build()
        return self._kept[key]

    def stage(self, operand: Operand, backend: Backend, dtype: DType) -> Source:
        """The operand itself if kernels can read it as it is, and otherwise a copy."""
        name, array, batch = operand
        if not backend.is_ready(array, dtype):
            array = self.keep((name, backend, dtype), lambda: Staging(backend, dtype)).values(array)
        return Source(array, array.size // batch if batch else 0)

    def gate(self, mask: Array | None, columns: int, backend: Backend) -> Array | None:
        """A mask by world, as the gate of a `Matvec`."""
        if mask is None:
            return None

        def make() -> tuple[Gather, Array, Array]:
            to_all = backend.upload(Gather(arange(columns + 1), np.zeros(columns, np.int32)))
            arrays = (backend.empty((mask.size, k), FLOAT64) for k in (1, columns))
            return to_all, next(arrays), next(arrays)

        to_all, by_world, by_system = self.keep(("gate", columns), make)
        backend.copy(by_world, mask.reshape(-1, 1))
        if columns > 1:
            backend.gather(to_all, by_world, by_system, mask.size)
        return (by_world if columns == 1 else by_system).reshape(-1)

    def stage_integers(self, operand: Operand | None, backend: Backend) -> Source | None:
        """As int32 only if they are. Narrowing could wrap an index that is out of range into it."""
        if operand is None:
            return None
        return self.stage(operand, backend, INT32 if operand.array.dtype == INT32 else INT64)
