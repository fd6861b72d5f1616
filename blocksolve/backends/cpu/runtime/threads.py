"""How many threads a call may use, and the pool that lends them to the scheduler.

Numba's own layers are not used: with OpenMP a forked child is killed, and its work queue aborts
when two Python threads enter it. Our kernels release the GIL instead, and run on ordinary threads.
"""

import contextlib
import operator
import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from queue import Empty, SimpleQueue
from typing import Any

from blocksolve.backends.cpu.host import usable_cores

# Waking a thread and waiting for it takes some 50 µs, so each must have several times that to do.
NANOSECONDS_PER_WORKER = 150_000
# Jobs pile up while the pool's threads are busy or get no core. This many may wait for each.
JOBS_PER_SERVER = 16
# What jobs set to hold every library in the process to a number of threads.
COMMON_VARIABLES = "OMP_NUM_THREADS", "NUMBA_NUM_THREADS"

# The `Recording` that takes this thread's kernels in place of running them. It is for one thread.
RECORDING: ContextVar[Any] = ContextVar("recording", default=None)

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


def default_count() -> int:
    """The number of threads that the environment asks for."""
    setting = os.environ.get("BLOCKSOLVE_NUM_THREADS", "").strip()
    if not setting:
        # OpenMP takes a list, for nested regions. A bad value is for its own library to report.
        firsts = (os.environ.get(name, "").split(",")[0].strip() for name in COMMON_VARIABLES)
        limits = (int(first) for first in firsts if first.isdecimal())
        return min([usable_cores(), *filter(None, limits)])
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(f"BLOCKSOLVE_NUM_THREADS must be a positive integer, not {setting!r}")
    return int(setting)


def workers_for(nanoseconds: float, pieces: int) -> int:
    """How many threads are worth using on work of about this length, in this many pieces."""
    if nanoseconds < 2 * NANOSECONDS_PER_WORKER or RECORDING.get() is not None:
        return 1
    return max(1, min(get_num_threads(), pieces, int(nanoseconds // NANOSECONDS_PER_WORKER)))


def lend(kernel: Callable[..., object], helpers: int, *arguments: Any) -> None:
    """Have some threads call a kernel, if and when they are free.

    No caller depends on such a job, so in a full queue it displaces the oldest.
    """
    while len(_servers) < min(helpers, get_num_threads() - 1):
        server = threading.Thread(target=_serve, name="blocksolve", daemon=True)
        try:
            server.start()
        except RuntimeError:  # at exit, or at the system's limit
            break
        _servers.append(server)
    for _ in range(helpers if _servers else 0):
        _jobs.put((kernel, arguments))
        if _jobs.qsize() > JOBS_PER_SERVER * len(_servers):
            with contextlib.suppress(Empty):
                _jobs.get_nowait()


def _serve() -> None:
    while True:
        kernel, arguments = _jobs.get()
        kernel(*arguments)


def _forget_pool() -> None:
    global _jobs
    _jobs = SimpleQueue()
    _servers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pool)
