"""The native side of a handle: the struct of `blocksolve.h`, its functions, and its lock."""

import ctypes
import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from blocksolve._runtime.jit import index, inline, task
from blocksolve._runtime.locks import release_after_fork
from blocksolve.analysis.indexing import Indices
from blocksolve.backends.cpu.llvm.atomics import atomic_load, atomic_swap, yield_core
from blocksolve.backends.cpu.llvm.spans import Span, numbers
from blocksolve.backends.cpu.runtime.frames import Frame, entry_address, numbers_at
from blocksolve.backends.cpu.runtime.recording import replay
from blocksolve.backends.protocols.arrays import Array

# These are as in the header.
VERSION = 1
STALE, BUSY, INVALID = -1, -2, -3
TRANSPOSE, WHERE_BY_BLOCK, SHIFT_SHARED, SHIFT_SCALAR = 1, 2, 4, 8
ALL_FLAGS = 15

# A step is one of three ways of each: factoring (not, plainly, shifted), solving (not, plainly,
# transposed) and masking (not, by world, by block). Its number has them as digits, in this order.
WAYS = 3
# A gate's cells: whether a call is running, a handle has factored, and Python's is unfinished.
_TAKEN, _NEWS, _UNFINISHED = range(3)


class Header(NamedTuple):
    """`blocksolve_handle`, and then the shape of a world's values, padded with ones."""

    version: int
    real_size: int
    worlds: int
    n: int
    nnz: int
    blocks: int
    status: int
    failure: int
    factor_solve: int
    refactor: int
    solve: int
    values_0: int = 1
    values_1: int = 1
    values_2: int = 1


class Steps(NamedTuple):
    """What a handle's address points to."""

    header: Header
    takes_values: bool
    born: int  # the epoch in which it was recorded
    epoch: Indices
    gate: Indices
    failure: Indices
    ranges: Indices  # each step's first and last instruction, or -1 twice if it is not offered
    instructions: Indices  # their placeholders are values, b, x and where
    board: Indices
    shift: Array  # `(worlds · n,)`: where the steps read it


def lay_out(steps: Steps) -> Frame:
    """Fill in the header's functions."""
    blank = Frame(steps)
    functions = {f.__name__: entry_address(f, blank) for f in (factor_solve, refactor, solve)}
    return Frame(steps._replace(header=steps.header._replace(**functions)))


@task
def factor_solve(h: Steps, values: int, b: int, x: int, where: int, shift: int, flags: int) -> int:
    return _call(h, index(1), index(1), (values, b, x, where), shift, flags)


@task
def refactor(h: Steps, values: int, where: int, shift: int, flags: int) -> int:
    return _call(h, index(1), index(0), (values, index(0), index(0), where), shift, flags)


@task
def solve(h: Steps, b: int, x: int, where: int, flags: int) -> int:
    return _call(h, index(0), index(1), (index(0), b, x, where), index(0), flags)


@inline
def _call(
    h: Steps, factors: int, solves: int, arrays: tuple[int, ...], shift: int, flags: int
) -> int:
    """Check the arguments, take the gate, and replay their step on the calling thread."""
    masking = 0 if not arrays[3] else 2 if flags & WHERE_BY_BLOCK else 1
    factoring, solving = factors + (shift != 0), solves * (2 if flags & TRANSPOSE else 1)
    step = numbers(h.ranges, 2 * ((factoring * WAYS + solving) * WAYS + masking))
    if flags & ~ALL_FLAGS or not _are_valid(h, factors, solves, masking, arrays):
        return INVALID
    if atomic_swap(h.gate, _TAKEN, 1):
        return BUSY
    if atomic_load(h.epoch, 0) != h.born or h.gate[_UNFINISHED]:
        result = STALE
    elif step[0] < 0:
        result = INVALID
    else:
        if shift:
            _spread_shift(h.header, shift, flags, h.shift)
        h.gate[_NEWS] |= factors
        is_run = replay(h.instructions, step[0], step[1], arrays, h.board)
        result = _count_nonzero(h.failure) if is_run else INVALID
    atomic_swap(h.gate, _TAKEN, 0)
    return result


@inline
def _are_valid(h: Steps, factors: int, solves: int, masking: int, arrays: tuple[int, ...]) -> bool:
    """Whether all that is needed is there, and x overwrites no input but b itself."""
    (values, b, x, where), header = arrays, h.header
    vector = solves * header.worlds * header.n * header.real_size
    matrix = factors * header.worlds * header.nnz * header.real_size
    mask = header.worlds * (header.blocks if masking == 2 else masking)
    if (matrix and not values) or (values and not h.takes_values) or (vector and not (b and x)):
        return False
    spoils_b = b != x and _overlap(x, vector, b, vector)
    return not (spoils_b or _overlap(x, vector, values, matrix) or _overlap(x, vector, where, mask))


@inline
def _overlap(a: int, a_bytes: int, b: int, b_bytes: int) -> bool:
    return max(a, b) < min(a + a_bytes, b + b_bytes)


@inline
def _spread_shift(header: Header, address: int, flags: int, out: Span) -> None:
    by_row = 0 if flags & SHIFT_SCALAR else 1
    by_world = 0 if flags & SHIFT_SHARED else by_row * header.n
    given = numbers_at(address, len(out), out)
    for world in range(header.worlds):
        for i in range(header.n):
            out[world * header.n + i] = given[world * by_world + i * by_row]


@inline
def _count_nonzero(codes: Span) -> int:
    count = 0
    for k in range(len(codes)):
        count += codes[k] != 0
    return count


class _Cells(NamedTuple):
    cells: Indices


class Gate:
    """A factor's lock, with a cell that its handles take too. Python waits for it, and they do not.

    No line of Python runs between taking the two, nor between leaving them: see `locks.py`.
    """

    def __init__(self, lock: Any) -> None:
        self.cells = np.zeros(3, np.int64)
        self._frame = frame = Frame(_Cells(self.cells))
        take = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(entry_address(_take, frame))
        exit_type = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, *[ctypes.py_object] * 3)
        leave = exit_type(entry_address(_leave, frame))
        leave.errcheck = lock.__exit__  # which ctypes calls next, with three arguments
        takers = lock.__enter__, functools.partial(take, frame.address)
        self._acquisitions = zip(*(iter(taker, ...) for taker in takers), strict=False)
        self._exit = functools.partial(leave, frame.address)
        release_after_fork(self)

    def __enter__(self) -> None:
        for _ in self._acquisitions:
            return

    __exit__ = property(operator.attrgetter("_exit"))

    def locked(self) -> bool:
        return bool(self.cells[_TAKEN])

    def release(self) -> None:
        self.cells[_TAKEN] = 0

    @property
    def has_news(self) -> bool:
        """Whether a handle has factored since the last `note`."""
        return bool(self.cells[_NEWS])

    def note(self, is_finished: bool) -> None:
        """Python's own factorization. Handles are stale while it is not finished."""
        self.cells[_NEWS:] = 0, not is_finished


@task
def _take(gate: _Cells) -> None:
    while atomic_swap(gate.cells, _TAKEN, 1):
        yield_core()


@task
def _leave(gate: _Cells) -> None:
    atomic_swap(gate.cells, _TAKEN, 0)
