"""Arrays as the CPU kernels take them."""

import functools
from typing import NamedTuple

import numpy as np

from blocksolve._jit import step
from blocksolve.backends.cpu.atomics import atomic_min
from blocksolve.backends.cpu.host import free_bytes
from blocksolve.backends.protocol import PIVOT_EPSILONS, Array, DType, Sizes, Step, require_memory

CACHE_LINE = 64


class Work(NamedTuple):
    """A `Step` in one Numba type for each float type, so that one kernel serves every call."""

    values: Array
    b: Array
    x: Array
    lowest: Array
    rank: Array
    factors: bool
    columns: int  # 0 if nothing is solved
    worlds: int
    n: int
    slots: int
    epsilons: float  # a pivot must exceed epsilons · |A[r, r]| + tiny
    tiny: float


def as_work(step: Step, sizes: Sizes) -> Work:
    no_input, no_output, epsilons, tiny = _constants(sizes.dtype)
    values, (lowest, rank), b, x, columns = step
    return Work(
        no_input if values is None else as_input(values),
        no_input if b is None else as_input(b),
        no_output if x is None else x.ravel(),
        lowest,
        rank,
        values is not None,
        columns,
        sizes.worlds,
        sizes.n,
        sizes.slots,
        epsilons,
        tiny,
    )


def as_input(array: Array) -> Array:
    """A flat, read-only view. Numba would compile once more for arrays that can be written."""
    view = array.reshape(-1)
    view.setflags(write=False)
    return view


@step
def report_failure(work: Work, world: int, row: int) -> None:
    atomic_min(work.lowest, world, work.rank[row])


def aligned_zeros(count: int, dtype: DType) -> Array:
    """A flat array that starts a cache line, so that no vector in it straddles two."""
    require_memory(free_bytes, count * dtype.itemsize)
    raw = np.zeros(count + CACHE_LINE // dtype.itemsize, dtype)
    skipped = -raw.ctypes.data % CACHE_LINE // dtype.itemsize
    return raw[skipped : skipped + count]


class Scratch:
    """A row of workspace for each worker, each on cache lines of its own."""

    def __init__(self, length: int, dtype: DType | type) -> None:
        self._dtype: DType = np.dtype(dtype)
        line = CACHE_LINE // self._dtype.itemsize
        self._length = (length // line + 2) * line
        self._rows = np.empty((0, self._length), self._dtype)

    @property
    def nbytes(self) -> int:
        return self._rows.nbytes

    def rows(self, workers: int) -> Array:
        if len(self._rows) < workers:
            self._rows = aligned_zeros(workers * self._length, self._dtype).reshape(workers, -1)
        return self._rows


@functools.cache
def _constants(dtype: DType) -> tuple[Array, Array, float, float]:
    limits, empty = np.finfo(dtype), np.empty(0, dtype)
    return as_input(empty), empty, PIVOT_EPSILONS * float(limits.eps), float(limits.tiny)
