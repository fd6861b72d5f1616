"""The scheduler: how threads share a kernel, with no Python between its start and its end.

A kernel's work has a *share* for each worker. The calling thread *leads*: it posts the kernel on a
*board*, a few cells of memory, and asks the pool for helpers. It never waits for one to wake, since
shares are taken by ticket, and it runs those that nobody took. It returns when all are finished, so
a late helper gets no ticket, and touches only the board. Helpers adopt its floating-point mode.

A `parallel` kernel is called from Python, with ordinary arguments. A `TaskList` is laid out once,
and runs several tasks in one native call.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.compiler_machinery import register_pass
from numba.core.typed_passes import NativeLowering

from blocksolve._runtime.jit import Compiler, index, inline, kernel
from blocksolve._runtime.lowering import CountedLoops
from blocksolve.analysis.indexing import Indices
from blocksolve.backends.cpu.host import MODE_CELLS
from blocksolve.backends.cpu.llvm.atomics import (
    adopt_float_mode,
    atomic_add,
    atomic_load,
    atomic_swap,
    store_float_mode,
    yield_core,
)
from blocksolve.backends.cpu.llvm.spans import Span, SpanType, numbers, span_at
from blocksolve.backends.cpu.runtime import threads
from blocksolve.backends.cpu.runtime.frames import (
    Frame,
    address_of,
    call_task,
    task_address,
    task_type,
)

# The cells of a board that kernels use: the next number for a worker to take, which each task
# starts at 0, what the run returns, and whether a worker has failed a bounds check.
TICKET, RESULT, FAULT = range(3)
# The scheduler's own, a cache line later. Two count runs, and two the shares of the task at hand.
STARTED, ENDED, UNTAKEN, FINISHED = range(8, 12)
# That task, as it stands in a row of a `TaskList`.
ADDRESS, JOB, WORK, WORKERS = range(12, 16)
TASK_CELLS = 4
MODE = 16  # the leader's floating-point mode starts here
BOARD_CELLS = MODE + MODE_CELLS
MOST_JOB_CELLS = 1024  # that the arguments of a `parallel` kernel take: some 100 arrays

# Some microseconds of spinning: most waits end sooner than a call to the system would.
SPINS_BEFORE_YIELD = 4000
# A helper gives up on a run that has not started by then: an interrupt may have cancelled it.
SPINS_TO_START = 50_000
LIST_DISCOUNT = 3  # a helper wakes once for a whole list, so it pays on this many times less work

_CELL = ir.IntType(64)


def new_board() -> Indices:
    """A board serves one run at a time."""
    return np.zeros(BOARD_CELLS, np.int64)


def parallel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a kernel `(worker, workers, ...)`. A call `(workers, ...)` runs every share.

    If its workers `wait_for` each other, pass the board that they watch as `board` too.
    """
    compiled = kernel(function, _SharingCompiler)

    def run(workers: int, *arguments: Any, board: Indices | None = None) -> None:
        if (recording := threads.RECORDING.get()) is not None:
            return recording.add_kernel(*_as_task(compiled, arguments), arguments)
        if workers == 1:
            return compiled(0, 1, *arguments)
        board = new_board() if board is None else board
        _invite(workers - 1, board)
        compiled(-address_of(board), workers, *arguments)
        _require_no_fault(board)

    return run


def _as_task(compiled: Callable[..., None], arguments: tuple[Any, ...]) -> tuple[int, Indices]:
    """The address of a task that makes this call, and its job. See `_SharingLower`."""
    cells = np.zeros(2 + MOST_JOB_CELLS, np.int64)
    compiled(-address_of(cells), 0, *arguments)
    return cells.item(0), cells[2 : 2 + cells[1]].copy()


class Task(NamedTuple):
    kernel: Callable[..., None]  # a `task`: see frames.py
    job: tuple[object, ...]  # a named one
    workers: int = 1


def task_workers(nanoseconds: float, pieces: int) -> int:
    return threads.workers_for(LIST_DISCOUNT * nanoseconds, pieces)


class TaskList:
    """Tasks on one frame of work. Each is finished before the next starts."""

    def __init__(self, tasks: list[Task], work: Frame, board: Indices) -> None:
        self._board, self._frames = board, [work]
        self._helpers = max([task.workers for task in tasks], default=1) - 1
        cells: list[int] = []
        for task in tasks:
            self._frames.append(job := Frame(task.job))
            cells += task_address(task.kernel, job, work), job.address, work.address, task.workers
        self._rows = np.array(cells, np.int64)

    def run(self) -> bool:
        """Whether a task has set the board's `RESULT`."""
        if self._helpers:
            _invite(self._helpers, self._board)
        if _run_list(self._rows, self._board):
            return True
        _require_no_fault(self._board)
        return False


@inline
def take_ticket(board: Span) -> int:
    return atomic_add(board, TICKET, 1)


@inline
def wait_for(board: Span, counters: Span, cell: int, target: int) -> None:
    """Wait for another worker's counter to reach `target`, unless a worker has failed."""
    spins = 0
    while atomic_load(counters, cell) < target and not atomic_load(board, FAULT):
        spins = _pause(spins)


@inline
def _pause(spins: int) -> int:
    """Count a turn of a wait. In a long one, the thread that is waited for may need this core."""
    if spins >= SPINS_BEFORE_YIELD:
        yield_core()
    return spins + 1


def _invite(helpers: int, board: Indices) -> None:
    """Ask for help with the board's next run."""
    if not getattr(_help, "overloads", None):
        _help(board, 0)  # or a pool thread would compile it, and might be at it as Python exits
    threads.lend(_help, helpers, board, board.item(STARTED) + 1)


def _require_no_fault(board: Indices) -> None:
    if board.item(FAULT):
        raise IndexError("a kernel went out of bounds")


@kernel
def _run_list(rows: Indices, board: Indices) -> bool:
    """`rows` has `TASK_CELLS` for each task. Return the result, or false after a fault."""
    _lead(numbers(rows, 0), numbers(board, 0))
    return board[RESULT] != 0 and not board[FAULT]


@inline
def _lead(rows: Span, board: Span) -> None:
    board[UNTAKEN] = board[FAULT] = board[RESULT] = 0
    atomic_add(board, STARTED, 1)
    for row in range(0, len(rows), TASK_CELLS):
        for cell in range(TASK_CELLS):
            board[ADDRESS + cell] = rows[row + cell]
        board[FINISHED] = board[TICKET] = 0
        if board[WORKERS] == 1:
            _run_share(board, index(0))
            continue
        store_float_mode(board, MODE)
        atomic_swap(board, UNTAKEN, board[WORKERS])
        _take_shares(board, True)
        spins = 0
        while atomic_load(board, FINISHED) < board[WORKERS]:  # even after a fault
            spins = _pause(spins)
    atomic_swap(board, ENDED, board[STARTED])


@kernel
def _help(board: Indices, run: int) -> None:
    """A pool thread's part: it takes shares until the board's run of this number has ended."""
    idle = 0
    while atomic_load(board, ENDED) < run:
        idle += 1
        if atomic_load(board, STARTED) < run:
            if idle > SPINS_TO_START:
                return
        elif atomic_load(board, UNTAKEN) > 0:
            _take_shares(numbers(board, 0), False)
            idle = 0
        elif idle > SPINS_BEFORE_YIELD:
            yield_core()
    for _ in range(SPINS_BEFORE_YIELD):  # so that the leader is the first to ask for the GIL
        atomic_load(board, ENDED)


@inline
def _take_shares(board: Span, leads: bool) -> None:
    while True:
        left = atomic_add(board, UNTAKEN, -1)
        if left <= 0:
            return
        if not leads:  # for each share, since a late helper may take one of the next run
            adopt_float_mode(board, MODE)
        _run_share(board, board[WORKERS] - left)  # the task cannot change before it is finished
        atomic_add(board, FINISHED, 1)


@inline
def _run_share(board: Span, worker: int) -> None:
    if call_task(board[ADDRESS], worker, board[WORKERS], board[JOB], board[WORK]):
        board[FAULT] = 1


class _SharingLower(CountedLoops):
    """Starts a `parallel` kernel with a test of `worker`, so that its body is compiled only once.

    A negative one is minus the address of a board. The kernel then leads a list of one task, whose
    job is a copy of its other arguments on the stack, and whose shares call it again. With no
    `workers`, it only writes there the task's address, the job's number of cells, and the job.
    """

    def pre_lower(self) -> None:
        super().pre_lower()
        context, builder = self.context, self.builder
        worker, workers, *others = context.call_conv.get_arguments(self.function)
        with cgutils.if_unlikely(builder, builder.icmp_signed("<", worker, _CELL(0))):
            packed = cgutils.pack_struct(builder, others)
            task = _define_task(context, self.function, packed.type.as_pointer())
            address = builder.ptrtoint(task, _CELL)
            board = builder.inttoptr(builder.neg(worker), _CELL.as_pointer())
            with builder.if_then(builder.icmp_signed("==", workers, _CELL(0))):
                cells = -(-context.get_abi_sizeof(packed.type) // 8)
                assert cells <= MOST_JOB_CELLS
                call = cgutils.pack_struct(builder, [address, _CELL(cells), packed])
                builder.store(call, builder.bitcast(board, call.type.as_pointer()))
                context.call_conv.return_native_none(builder)
            job = cgutils.alloca_once_value(builder, packed)
            row = address, builder.ptrtoint(job, _CELL), _CELL(0), workers
            rows = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, row))
            spans = [
                span_at(builder, builder.bitcast(rows, board.type), _CELL(TASK_CELLS)),
                span_at(builder, board, _CELL(BOARD_CELLS)),
            ]
            lead, kinds = types.Dispatcher(_lead), (SpanType(types.int64),) * 2
            signature = context.typing_context.resolve_function_type(lead, kinds, {})
            context.get_function(lead, signature)(builder, spans)
            context.call_conv.return_native_none(builder)


def _define_task(context: Any, function: Any, job_type: Any) -> Any:
    """The task that calls a kernel's LLVM function with the arguments in its job."""
    task = ir.Function(function.module, task_type(context), f"{function.name}.task")
    task.linkage = "internal"
    builder = ir.IRBuilder(task.append_basic_block())
    *first, job, _ = task.args
    others = cgutils.unpack_tuple(builder, builder.load(builder.bitcast(job, job_type)))
    builder.ret(builder.call(function, [*first, *others], attrs=("noinline",)))
    return task


@register_pass(mutates_CFG=True, analysis_only=False)
class _SharingPass(NativeLowering):
    _name = "blocksolve_sharing"
    lowering_class = _SharingLower


class _SharingCompiler(Compiler):
    lowering = _SharingPass
