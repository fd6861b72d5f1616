"""Locks that a forked child can take."""

import os
import threading
import weakref

from numba.core.compiler_lock import global_compiler_lock

_LOCKS: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()
_SHARED: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()


def new_lock() -> "threading.Lock":
    """A lock that is released after a fork, where the thread that held it no longer exists."""
    lock = threading.Lock()
    _LOCKS.add(lock)
    return lock


def new_shared_lock() -> "threading.RLock":
    """The same for what unrelated objects share. A thread may take it again.

    A finalizer or a signal handler can call us while its own thread holds such a lock, so what it
    guards must be sound between any two lines.
    """
    lock = threading.RLock()
    _SHARED.add(lock)
    return lock


def _release_all() -> None:
    for lock in _LOCKS:
        if lock.locked():
            lock.release()
    for shared in _SHARED:
        shared._at_fork_reinit()  # type: ignore[attr-defined]  # only its owner can release it


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_all)
    # Numba cannot resume another thread's compilation, so a fork waits until it is over.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )
