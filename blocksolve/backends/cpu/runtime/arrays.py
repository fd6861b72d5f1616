"""Arrays as the CPU kernels take them."""

import numpy as np

from blocksolve._runtime.jit import inline
from blocksolve._runtime.memory import allocate
from blocksolve.backends.cpu.llvm.spans import Span, numbers
from blocksolve.backends.protocols.arrays import Array, DType

CACHE_LINE = 64
_NO_MASK = np.frombuffer(b"", np.uint8)  # read-only, as every input is


def as_input(array: Array) -> Array:
    """A flat, read-only view. Numba would compile once more for arrays that can be written."""
    view = array.reshape(-1)
    view.setflags(write=False)
    return view


def as_mask(where: Array | None) -> Array:
    """A mask as kernels take it. An empty one chooses everything."""
    return _NO_MASK if where is None else as_input(where.view(np.uint8))


def aligned_zeros(count: int, dtype: DType) -> Array:
    """A flat array that starts a cache line, so that no vector in it straddles two."""
    raw = allocate((count + CACHE_LINE // dtype.itemsize,), dtype, np.zeros)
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


@inline
def own_row(table: Array, row: int) -> Span:
    return numbers(table, row * table.shape[1])
