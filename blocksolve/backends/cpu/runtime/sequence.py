"""A step as one native call: a list of tasks, each shared among threads and finished in turn.

The calling thread leads. It asks the pool for helpers but never waits for one to wake: shares are
taken by ticket, and it runs those that nobody took. Helpers compute in its floating-point mode.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import numpy as np

from blocksolve._runtime.jit import index, inline, kernel
from blocksolve.analysis.indexing import Indices
from blocksolve.backends.cpu.direct.work import FAULT, SOUND, TICKET, Work
from blocksolve.backends.cpu.host import MODE_CELLS
from blocksolve.backends.cpu.llvm.atomics import (
    SPINS_BEFORE_YIELD,
    adopt_float_mode,
    atomic_add,
    atomic_load,
    atomic_swap,
    store_float_mode,
    wait_until,
    yield_core,
)
from blocksolve.backends.cpu.runtime import threads
from blocksolve.backends.cpu.runtime.frames import Frame, call_task, task_address, writer
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import FULL

# The cells of the board on which threads meet, a cache line after the tasks' own. Two count runs.
STARTED, ENDED, UNTAKEN, FINISHED = range(8, 12)
# The task at hand. A program has a row of these for each task.
ADDRESS, JOB, WORK, WORKERS = range(12, 16)
MODE = 16  # the leader's floating-point mode starts here
BOARD_CELLS = MODE + MODE_CELLS
# A helper gives up on a run that has not started by then: an interrupt may have cancelled it.
SPINS_TO_START = 50_000
HELPER_DISCOUNT = 3  # a thread that nobody waits for pays on this many times less work
MOST_PROGRAMS = 32  # there is one for each number of right-hand sides

# The fields of `Work` that change from call to call come first, and end with this one.
_CALL_FIELDS = Work._fields.index("columns") + 1
_NOTHING = np.empty(0)


class Demand(NamedTuple):
    """All that the choice of tasks depends on, the number of threads aside."""

    factors: bool
    columns: int
    masked: bool


class Task(NamedTuple):
    kernel: Callable[..., None]
    job: tuple[object, ...]  # a named one
    workers: int = 1


def task_workers(nanoseconds: float, pieces: int) -> int:
    return threads.workers_for(HELPER_DISCOUNT * nanoseconds, pieces)


class Stage(Protocol):
    def tasks(self, demand: Demand) -> Iterable[Task]: ...


class _Program(NamedTuple):
    rows: Indices
    helpers: int
    frames: list[Frame]


class Sequence:
    """See `Run`."""

    def __init__(self, stages: list[Stage], work: Work) -> None:
        self._stages, self._board = stages, np.zeros(BOARD_CELLS, np.int64)
        self._work = Frame(work._replace(board=self._board))
        self._set_call = writer(work[:_CALL_FIELDS])
        self._programs: dict[tuple[int, ...], _Program] = {}
        self._runs = 0

    def __call__(
        self,
        values: Array | None,
        b: Array | None,
        x: Array | None,
        columns: int,
        where: Array | None = None,
        operation: int = FULL,
        rcond: float = 0.0,
    ) -> bool:
        factors, masked = values is not None, where is not None
        key = factors, columns, masked, threads.get_num_threads()
        rows, helpers, _ = self._programs.get(key) or self._compile(key)
        values = _NOTHING if values is None else values
        where = _NOTHING if where is None else where
        if b is None or x is None:
            b = x = _NOTHING
        arrays = id(values), values.size, id(b), b.size, id(x), x.size, id(where), where.size
        self._set_call(self._work.bytes, 0, *arrays, factors, operation, rcond, columns)
        self._runs = run = self._runs + 1
        if helpers:
            threads.lend(_take_part, helpers, rows, self._board, run, False)
        return _lead(rows, self._board, run)

    def _compile(self, key: tuple[int, ...]) -> _Program:
        demand = Demand(bool(key[0]), key[1], bool(key[2]))
        tasks = [task for stage in self._stages for task in stage.tasks(demand)]
        if len(self._programs) >= MOST_PROGRAMS:
            self._programs.clear()
        self._programs[key] = program = _lay_out(tasks, self._work)
        return program


def bind(tasks: list[Task], work: tuple[object, ...]) -> Callable[[], object]:
    """A call that runs tasks that are no part of a step, on the calling thread."""
    program, board = _lay_out(tasks, Frame(work)), np.zeros(BOARD_CELLS, np.int64)
    return lambda: _lead(program.rows, board, 1)


def _lay_out(tasks: list[Task], work: Frame) -> _Program:
    rows, frames = np.empty((len(tasks), 4), np.int64), [work]
    for row, task in enumerate(tasks):
        frames.append(job := Frame(task.job))
        rows[row] = (
            task_address(task.kernel, job, work),
            id(job.cells),
            id(work.cells),
            task.workers,
        )
    return _Program(rows, max([task.workers for task in tasks], default=1) - 1, frames)


def _lead(program: Indices, board: Indices, run: int) -> bool:
    outcome = _take_part(program, board, run, True)
    if outcome < 0:
        raise IndexError("a kernel went out of bounds")
    return outcome > 0


@kernel
def _take_part(program: Indices, board: Indices, run: int, leads: bool) -> int:
    """The leader returns the board's `SOUND`, or -1 if a bounds check failed."""
    if not leads:
        _help(board, run)
        return 0
    board[UNTAKEN] = board[FAULT] = board[SOUND] = 0
    atomic_swap(board, STARTED, run)
    for task in range(len(program)):
        for cell in range(program.shape[1]):
            board[ADDRESS + cell] = program[task, cell]
        board[FINISHED] = board[TICKET] = 0
        if board[WORKERS] == 1:
            _run_share(board, index(0))
            continue
        store_float_mode(board, MODE)
        atomic_swap(board, UNTAKEN, board[WORKERS])
        _take_shares(board, True)
        wait_until(board, FINISHED, board[WORKERS])
    atomic_swap(board, ENDED, run)
    return -1 if board[FAULT] else board[SOUND]


@inline
def _help(board: Indices, run: int) -> None:
    idle = 0
    while atomic_load(board, ENDED) < run:
        idle += 1
        if atomic_load(board, STARTED) < run:
            if idle > SPINS_TO_START:
                return
        elif atomic_load(board, UNTAKEN) > 0:
            _take_shares(board, False)
            idle = 0
        elif idle > SPINS_BEFORE_YIELD:
            yield_core()
    for _ in range(SPINS_BEFORE_YIELD):  # so that the leader is the first to ask for the GIL
        atomic_load(board, ENDED)


@inline
def _take_shares(board: Indices, leads: bool) -> None:
    while True:
        left = atomic_add(board, UNTAKEN, -1)
        if left <= 0:
            return
        if not leads:  # for each share, since a late helper may take one of the next run
            adopt_float_mode(board, MODE)
        _run_share(board, board[WORKERS] - left)  # the task cannot change before it is finished
        atomic_add(board, FINISHED, 1)


@inline
def _run_share(board: Indices, worker: int) -> None:
    if call_task(board[ADDRESS], worker, board[WORKERS], board[JOB], board[WORK]):
        board[FAULT] = 1
