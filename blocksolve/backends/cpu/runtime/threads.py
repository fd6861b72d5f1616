"""The thread pool that runs kernels.

Numba's own layers are not used: with OpenMP a forked child is killed, and its work queue aborts
when two Python threads enter it. Our kernels release the GIL instead, and run on ordinary threads.
"""

import contextlib
import operator
import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from blocksolve._runtime.jit import inline
from blocksolve._runtime.locks import bare_lock
from blocksolve.backends.cpu.host import FloatMode, get_float_mode, set_float_mode, usable_cores

# Waking a thread and waiting for it takes some 50 µs, so each must have several times that to do.
NANOSECONDS_PER_WORKER = 150_000
# Jobs pile up while the pool's threads are busy or get no core. This many may wait for each.
JOBS_PER_SERVER = 16
# What jobs set to hold every library in the process to a number of threads.
COMMON_VARIABLES = "OMP_NUM_THREADS", "NUMBA_NUM_THREADS"

_count: int | None = None
_jobs: SimpleQueue[tuple[Callable[..., object], tuple[Any, ...]]] = SimpleQueue()
_servers: list[threading.Thread] = []


def get_num_threads() -> int:
    """The most threads that one call uses.

    Unless `set_num_threads` was called, this is the environment variable `BLOCKSOLVE_NUM_THREADS`.
    Without it, it is the least of `OMP_NUM_THREADS`, `NUMBA_NUM_THREADS` and the number of cores
    that the process may use.
    """
    global _count
    if _count is None:
        _count = default_count()
    return _count


def set_num_threads(n: int) -> None:
    """Set the most threads that one call uses, for the whole process. No result depends on it.

    Parameters
    ----------
    n : int
        At least 1. The calling thread counts as one.
    """
    global _count
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"the number of threads must be an integer, not {type(n).__name__}")
    if n < 1:
        raise ValueError(f"the number of threads must be at least 1, not {n}")
    _count = operator.index(n)


def workers_for(nanoseconds: float, tasks: int) -> int:
    """How many threads are worth using on work of about this length, in this many pieces."""
    return max(1, min(get_num_threads(), tasks, int(nanoseconds // NANOSECONDS_PER_WORKER)))


def run(kernel: Callable[..., None], workers: int, *arguments: Any) -> None:
    """Call `kernel(worker, workers, *arguments)` for each worker, in parallel if threads are free.

    The calling thread runs every share that the pool has not started, so a busy pool delays nobody.
    All shares are computed in its floating-point mode.
    """
    if workers == 1:
        return kernel(0, 1, *arguments)
    shares = [_Share(kernel, (worker, workers, *arguments)) for worker in range(1, workers)]
    try:
        if _has_servers(workers - 1):
            get_float_mode(mode := FloatMode())
            for share in shares:
                _offer(share.take_in_mode, (mode,))
        kernel(0, workers, *arguments)
        for share in shares:
            share.take()
            if share.error is not None:
                raise share.error
    except BaseException:
        _abandon(shares)
        raise


def lend(kernel: Callable[..., object], helpers: int, *arguments: Any) -> None:
    """Have some threads call a kernel, if and when they are free. Nobody waits for them."""
    if _has_servers(helpers):
        for _ in range(helpers):
            _offer(kernel, arguments)


@inline
def share_of(count: int, worker: int, workers: int) -> tuple[int, int]:
    """One worker's even share of `range(count)`."""
    return count * worker // workers, count * (worker + 1) // workers


class _Share:
    """One worker's call, made by the first thread to take it. Any other waits until it is over.

    Its lock is a bare one: Ctrl-C can leave those that Python code wraps, as in a `Future`, held.
    """

    def __init__(self, kernel: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        self._lock = bare_lock()
        self._calls = [(kernel, arguments)]
        self.error: BaseException | None = None

    def take(self) -> None:
        with self._lock:
            try:
                if self._calls:
                    kernel, arguments = self._calls.pop()
                    kernel(*arguments)
            except BaseException as error:
                self.error = error

    def take_in_mode(self, mode: Any) -> None:
        set_float_mode(mode)
        self.take()

    def cancel(self) -> None:
        with self._lock:
            self._calls.clear()


def _abandon(shares: list[_Share]) -> None:
    """Wait for the shares that have started, even through Ctrl-C: they write to shared arrays."""
    while shares:
        with contextlib.suppress(KeyboardInterrupt):
            shares[-1].cancel()
            shares.pop()


def _has_servers(wanted: int) -> bool:
    """Start threads as they are needed. At exit, or at the system's limit, there may be none."""
    try:
        while len(_servers) < min(wanted, get_num_threads() - 1):
            server = threading.Thread(target=_serve, name="blocksolve", daemon=True)
            server.start()
            _servers.append(server)
    except RuntimeError:
        pass
    return bool(_servers)


def _offer(function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    """Queue a job. No caller depends on one, so in a full queue it displaces the oldest."""
    _jobs.put((function, arguments))
    if _jobs.qsize() > JOBS_PER_SERVER * len(_servers):
        with contextlib.suppress(Empty):
            _jobs.get_nowait()


def _serve() -> None:
    while True:
        function, arguments = _jobs.get()
        function(*arguments)
        del function, arguments  # or an idle thread would keep a caller's arrays alive


def _forget_pool() -> None:
    global _jobs
    _jobs = SimpleQueue()
    _servers.clear()


def default_count() -> int:
    setting = os.environ.get("BLOCKSOLVE_NUM_THREADS", "").strip()
    if not setting:
        # OpenMP takes a list, for nested regions. A bad value is for its own library to report.
        firsts = (os.environ.get(name, "").split(",")[0].strip() for name in COMMON_VARIABLES)
        limits = (int(first) for first in firsts if first.isdecimal())
        return min([usable_cores(), *filter(None, limits)])
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(f"BLOCKSOLVE_NUM_THREADS must be a positive integer, not {setting!r}")
    return int(setting)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pool)


@inline
def rows_from(position: int, end: int, rows: int) -> tuple[int, int, int]:
    """The world at `position` in all worlds' rows, and its range of rows before `end`."""
    world, first = divmod(position, rows)
    return world, first, min(rows, first + end - position)
