"""Locks that Ctrl-C cannot leave held, and that a forked child can take.

Each guards one object. What unrelated objects share has none, because a finalizer or a signal
handler can call us between any two lines, and could then deadlock on it. Such state changes only by
single operations on a list, a set or a dict.
"""

import operator
import os
import sys
import threading
import weakref
from typing import Any

from numba.core.compiler_lock import global_compiler_lock


class _GuardedLock:
    """Python 3.14 handles signals after a native `__enter__`, before `with` guards its block.

    It does not after one in Python, nor after a loop takes an item. It does as a Python function
    starts, so `__exit__` stays native.
    """

    __slots__ = ("__weakref__", "_acquisitions", "_exit", "locked", "release")

    def __init__(self) -> None:
        lock = threading.Lock()
        self._acquisitions, self._exit = iter(lock.acquire, None), lock.__exit__
        self.locked, self.release = lock.locked, lock.release

    def __enter__(self) -> None:
        for _ in self._acquisitions:
            return

    __exit__ = property(operator.attrgetter("_exit"))


# Not a `WeakSet`: its callback is Python code, and a Ctrl-C that lands in one is lost.
_LOCKS: "set[weakref.ref[threading.Lock]]" = set()


def new_lock() -> "threading.Lock":
    """A lock that is released after a fork, where the thread that held it no longer exists."""
    lock: Any = _GuardedLock() if sys.version_info[:2] == (3, 14) else threading.Lock()
    release_after_fork(lock)
    return lock


def release_after_fork(lock: Any) -> None:
    _LOCKS.add(weakref.ref(lock, _LOCKS.discard))


def _release_all() -> None:
    for reference in _LOCKS.copy():
        if (lock := reference()) and lock.locked():
            lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_all)
    # Numba cannot resume another thread's compilation, so a fork waits until it is over.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )
