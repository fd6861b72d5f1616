"""Recordings: a step's kernels as a list of instructions, which native code replays on one thread.

It is to the CPU what a graph is to a GPU. The step's own Python runs once, on *placeholders* for
the caller's arrays, and its kernels are listed in place of being run. So a step that may be
recorded computes only in `parallel` kernels, a factor's `Run`, and the back end's `copy` and
`clear`. It reads no result on the host, but it may `skip_unless` a mask chooses something.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from blocksolve._runtime.jit import index, inline
from blocksolve.analysis.indexing import Indices
from blocksolve.backends.cpu.llvm.spans import Span, numbers
from blocksolve.backends.cpu.runtime.arrays import as_input
from blocksolve.backends.cpu.runtime.frames import (
    DATA_OFFSET,
    Frame,
    address_of,
    call_task,
    numbers_at,
    task_address,
)
from blocksolve.backends.cpu.runtime.scheduler import TICKET, Task, new_board, parallel
from blocksolve.backends.cpu.runtime.threads import RECORDING
from blocksolve.backends.protocols.arrays import Array

# An instruction is one of these, and three operands.
CALL = 0  # a task's address, and those of its two frames
BIND = 1  # a cell's address, an argument and an offset: the cell gets the sum of the last two
SKIP = 2  # a mask's address, its size, and the instruction to go to if it is all false
INSTRUCTION_CELLS = 4


class Recording:
    """Steps, one after another. It keeps alive all that their kernels read and write."""

    def __init__(self, placeholders: list[Array]) -> None:
        self.board, self.instructions = new_board(), list[list[int]]()
        self._extents = [(array.ctypes.data, max(array.nbytes, 1)) for array in placeholders]
        self._held: list[Any] = [placeholders]
        self._open: list[list[int]] = []  # the skips that have nowhere to go yet

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Add the kernels that this thread calls meanwhile."""
        try:
            RECORDING.set(self)
            yield
        finally:
            RECORDING.set(None)
        self.rejoin(None)

    def add_kernel(self, address: int, job: Indices, arguments: tuple[Any, ...]) -> None:
        self._bind(job)
        self._held.append(arguments)
        self.instructions.append([CALL, address, address_of(job), 0])

    def add_tasks(self, tasks: list[Task], work: Frame) -> None:
        for task in tasks:
            self._held += work, (job := Frame(task.job))
            address = task_address(task.kernel, job, work)
            self.instructions.append([CALL, address, job.address, work.address])

    def cells_for(self, *arrays: Array) -> list[int]:
        """A frame's cells for flat arrays. Each `id` leads only to the address of the data."""
        self._bind(data := np.array([array.ctypes.data for array in arrays], np.int64))
        self._held.append(arrays)
        first = address_of(data) - DATA_OFFSET
        return [cell for k, array in enumerate(arrays) for cell in (first + 8 * k, array.size)]

    def skip_unless(self, mask: Array) -> None:
        self._held.append(mask)
        self._open.append([SKIP, mask.ctypes.data, mask.size, 0])
        self.instructions.append(self._open[-1])

    def rejoin(self, mask: Array | None) -> None:
        for skip in self._open.copy():
            if mask is None or skip[1] == mask.ctypes.data:
                skip[3] = len(self.instructions)
                self._open.remove(skip)

    def _bind(self, cells: Indices) -> None:
        """Have each cell that points into a placeholder follow its argument."""
        self._held.append(cells)
        for argument, (start, size) in enumerate(self._extents):
            for k in np.flatnonzero((cells >= start) & (cells < start + size)).tolist():
                offset = cells.item(k) - start
                self.instructions.append([BIND, address_of(cells) + 8 * k, argument, offset])


def skip_unless(mask: Array) -> bool:
    """Say whether a step is being recorded.

    If so, a replay that finds the mask all false goes on at `rejoin(mask)`, or else ends.
    """
    if (recording := RECORDING.get()) is not None:
        recording.skip_unless(mask)
    return recording is not None


def rejoin(mask: Array) -> None:
    if (recording := RECORDING.get()) is not None:
        recording.rejoin(mask)


@inline
def replay(
    instructions: Span, first: int, stop: int, arguments: tuple[int, ...], board: Span
) -> bool:
    """`arguments` has an address for each placeholder. Return whether no bounds check failed."""
    while first < stop:
        cells = numbers(instructions, INSTRUCTION_CELLS * first)
        first += 1
        if cells[0] == CALL:
            board[TICKET] = 0
            if call_task(cells[1], index(0), index(1), cells[2], cells[3]):
                return False
        elif cells[0] == BIND:
            numbers_at(cells[1], 1, np.int64)[0] = arguments[cells[2]] + cells[3]
        elif not _has_any(numbers_at(cells[1], cells[2], np.uint8)):
            first = cells[3]
    return True


@inline
def _has_any(mask: Span) -> bool:
    found = 0
    for k in range(len(mask)):
        found |= mask[k]
    return found != 0


def record_copy(target: Array, source: Array) -> None:
    _copy(1, target.reshape(-1), as_input(source) if source.flags.c_contiguous else source)


def record_clear(array: Array) -> None:
    _clear(1, array.reshape(-1).view(np.uint8))


@parallel
def _copy(worker: int, workers: int, target: Array, source: Array) -> None:
    """One worker fills the flat `target`. The source may have any strides and any type."""
    for k, number in enumerate(source.flat):
        numbers(target, 0)[k] = number


@parallel
def _clear(worker: int, workers: int, cells: Array) -> None:
    """One worker zeroes these bytes."""
    for k in range(len(cells)):
        cells[k] = 0
