"""From a caller's arguments to what a factorization takes: values, vectors and masks."""

from typing import Any, Generic, TypeVar

import numpy as np

from blocksolve.analysis.indexing import Gather, arange
from blocksolve.analysis.pattern import Pattern
from blocksolve.backends import backend_of, to_host
from blocksolve.backends.cuda.runtime.interop import (
    is_cupy_array,
    may_overlap,
    warp_captures_on_host,
)
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.assembly import Source
from blocksolve.backends.protocols.backend import Backend
from blocksolve.direct.options import Options
from blocksolve.direct.plan import PlanData
from blocksolve.matrix.input.arrays import BOOL, as_array
from blocksolve.matrix.input.staging import Staging
from blocksolve.matrix.reading import Stored

Tables = TypeVar("Tables")
Shift = Source | float | None  # what is added to the diagonal


class RecentTables(Generic[Tables]):
    """The uploaded tables of the last few patterns. Those that a graph recorded stay for life."""

    def __init__(self, backend: Backend, room: int = 1) -> None:
        self._backend, self._room = backend, room
        self._recent: list[tuple[Pattern, Tables]] = []  # the current one comes first
        self._recorded: dict[int, Tables] = {}

    def select(self, pattern: Pattern) -> bool:
        """Make its tables the current ones if they are held, and say whether they were."""
        for place, (held, _) in enumerate(self._recent):
            if held is pattern or held == pattern:
                self._recent.insert(0, self._recent.pop(place))
                return True
        return False

    def add(self, pattern: Pattern, tables: Tables) -> None:
        self._recent = [(pattern, self._backend.upload(tables)), *self._recent][: self._room]

    def use(self) -> Tables:
        tables = self._recent[0][1]
        if self._backend.is_recording():
            self._recorded[id(tables)] = tables
        return tables


class ValueMap:
    """Takes values of the plan's own pattern, or of part of it, to the plan's slots."""

    def __init__(self, plan: PlanData, options: Options) -> None:
        backend, merge = options.backend, plan.symbolic.merge
        self._plan, self._options = plan, options
        self._own = plan.memo.get((Gather, backend), lambda: backend.upload(merge))
        self._part: RecentTables[Gather] = RecentTables(backend)
        self._merged: Array | None = None
        self._shift: tuple[Array, Array] | None = None  # the rows' numbers, and a scalar spread out
        self.pattern = plan.pattern  # what a bare array of values follows

    @property
    def nbytes(self) -> int:
        return 0 if self._merged is None else self._merged.nbytes

    def resume(self, pattern: Pattern) -> bool:
        """Follow `pattern` if its map is at hand, and say whether it was."""
        if pattern is self.pattern:
            return True
        if self._part.select(pattern):
            self.pattern = pattern
        elif pattern == self._plan.pattern:
            self.pattern = self._plan.pattern
        else:
            return False
        return True

    def follow(self, pattern: Pattern, gather: Gather) -> None:
        self._part.add(pattern, gather)
        self.pattern = pattern

    def apply(self, values: Array, where: Array | None, shift: Shift = None) -> Array:
        gather = self._own if self.pattern is self._plan.pattern else self._part.use()
        if gather is None and shift is None:
            return values
        backend, worlds = self._options.backend, self._options.worlds
        if self._merged is None:
            self._merged = backend.empty((worlds, self._plan.slots), self._options.dtype)
        by_world = where if where is not None and where.size == worlds else None
        if gather is None:
            backend.copy(self._merged, values.reshape(self._merged.shape))
        else:
            backend.gather(gather, values, self._merged, worlds, by_world)
        if shift is not None and self._merged.size:
            slots = self._plan.memo.get(("diagonal", backend), self._upload_diagonal)
            backend.assembly.add_blocks(slots, 1, self._as_source(shift), self._merged)
        return self._merged

    def _upload_diagonal(self) -> Array:
        return self._options.backend.upload(self._plan.diagonal_slots())

    def _as_source(self, shift: Source | float) -> Source:
        if isinstance(shift, Source):
            return shift
        backend, n = self._options.backend, self.pattern.shape[0]
        if self._shift is None:
            self._shift = backend.upload(arange(n)), backend.empty((1, n), self._options.dtype)
        backend.assembly.fill_slots(self._shift[0], shift, self._shift[1])
        return Source(self._shift[1], 0)


def ready_arrays(n: int, options: Options) -> "ReadyArrays":
    return (ReadyArrays if options.backend.name == "cpu" else ReadyDeviceArrays)(n, options)


class ReadyArrays:
    """Spots host arrays that need no further check and no staging.

    An engine's step leaves little of Python in the caches. The general checks then take a tenth of
    a millisecond, which is longer than many a small batch does.
    """

    def __init__(self, n: int, options: Options) -> None:
        self._worlds = () if options.batch is None else (options.batch,)
        self._vector, self._raises = (*self._worlds, n), options.raises
        self._backend, self._dtype = options.backend, options.dtype

    def takes_values(self, values: Any, shape: tuple[int, ...]) -> bool:
        return self._takes(values, self._worlds + shape) and not warp_captures_on_host()

    def place_for(self, b: Any, out: Any) -> np.ndarray | None:
        """Where to put the solution for one right-hand side, if the vectors are ready."""
        if not self._takes(b, self._vector) or warp_captures_on_host():
            return None
        if out is None:
            return np.empty(self._vector, self._dtype)
        if b is out:
            return None if self._raises else out  # an error must not cost the caller b
        return out if self._takes(out, self._vector) and are_apart(b, out) else None

    def takes_mask(self, mask: Any) -> bool:
        if type(mask) is not np.ndarray or mask.dtype is not BOOL:
            return mask is None
        return mask.shape == self._worlds != () and mask.flags.c_contiguous

    def _takes(self, array: Any, shape: tuple[int, ...]) -> bool:
        if type(array) is not np.ndarray or array.dtype is not self._dtype:
            return False
        return array.shape == shape and array.flags.carray


class ReadyDeviceArrays(ReadyArrays):
    """The same for CuPy's. A call that is captured is left to the general checks."""

    def takes_values(self, values: Any, shape: tuple[int, ...]) -> bool:
        return self._takes(values, self._worlds + shape) and self._is_eager()

    def place_for(self, b: Any, out: Any) -> Array:
        if not self._takes(b, self._vector) or not self._is_eager():
            return None
        if out is None:
            return self._backend.empty(self._vector, self._dtype)
        if b is out:
            return None if self._raises else out
        return out if self._takes(out, self._vector) and not may_overlap(b, out) else None

    def takes_mask(self, mask: Any) -> bool:
        if not is_cupy_array(mask):
            return mask is None
        return mask.shape == self._worlds != () and self._backend.is_ready(mask, BOOL)

    def _takes(self, array: Any, shape: tuple[int, ...]) -> bool:
        return self._backend.is_ready(array, self._dtype) and array.shape == shape

    def _is_eager(self) -> bool:
        return not (self._backend.is_recording() or warp_captures_on_host())


def are_apart(a: Array, b: Array) -> bool:
    if type(a) is not np.ndarray:
        return not may_overlap(a, b)
    return a is not b and ((a.flags.owndata and b.flags.owndata) or not np.may_share_memory(a, b))


def check_mask(mask: Any, name: str, blocks: int, options: Options) -> Array:
    """A mask chooses worlds, or blocks of each world."""
    array, batch = as_array(mask, name), options.batch
    if array.dtype != BOOL and array.size:
        raise TypeError(f"{name} must be an array of bool, not of {array.dtype}")
    if batch is None and array.shape != (blocks,):
        raise ValueError(
            f"{name} must have shape ({blocks},), one for each of plan.blocks, not {array.shape}"
        )
    if batch is not None and array.shape not in ((batch,), (batch, blocks)):
        raise ValueError(
            f"{name} must have shape ({batch},) for worlds, or ({batch}, {blocks}) for each "
            f"world's plan.blocks, not {array.shape}"
        )
    home = backend_of(array).name
    if home != options.backend.name:
        raise ValueError(f"{name} is on {home}, but the factor is on {options.backend.name}")
    return array


def read_shift(shift: Any, n: int, options: Options, staging: Staging) -> Shift:
    if shift is None:
        return None
    array = as_array(shift, "shift")
    if array.shape == () and isinstance(array, np.ndarray):
        with np.errstate(over="ignore"):
            return float(array.astype(options.dtype))
    if array.shape not in ((n,), (options.batch, n)):
        by_world = "" if options.batch is None else f" or ({options.batch}, {n})"
        raise ValueError(
            f"shift must be a number, or have shape ({n},){by_world}, not {array.shape}"
        )
    return Source(staging.values(array), n * (array.ndim - 1))


def with_shift(stored: Stored, shift: Shift) -> Stored:
    """The matrix that was factored, on the host, so that an error can speak of it."""
    if shift is None:
        return stored
    pattern, n = stored.pattern, stored.pattern.shape[0]
    added = to_host(shift.values).reshape(-1, n) if isinstance(shift, Source) else shift
    parts = to_host(stored.values).reshape(stored.worlds, -1), np.full((stored.worlds, n), added)
    values = np.hstack(parts, dtype=stored.dtype)
    indices = (np.append(index, arange(n)).tobytes() for index in pattern.coordinates())
    whole = Pattern("coo", pattern.shape, next(indices), next(indices), uplo=pattern.uplo)
    return Stored(whole, values if stored.batch is not None else values[0], stored.batch)
