"""Have the processes of one run compile each function once between them.

Compiling is most of a cold run. So a process waits for a function that another is compiling, and
then loads it. Inlines are kept on disk too, since the kernels that share them may fall to different
processes. A user's process does neither: it has few kernels to compile, and must wait for nobody.
"""

import contextlib
import functools
import os
import zlib

from numba.core.caching import NullCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher

from blocksolve._runtime import jit
from tests.environment import ROOT

_compile_alone = Dispatcher.compile


def share():
    if os.name == "posix" and os.access(ROOT, os.W_OK):
        Dispatcher.compile = _compile


def _compile(dispatcher, signature):
    function = dispatcher.py_func
    known = isinstance(signature, tuple) and signature in dispatcher.overloads
    if known or function.__closure__ or not str(function.__module__).startswith("blocksolve."):
        return _compile_alone(dispatcher, signature)
    # Locks are taken from caller to callee, and Numba's comes first, so no wait is circular.
    with global_compiler_lock, turn(f"{function.__module__}.{function.__qualname__}{signature}"):
        if isinstance(dispatcher._cache, NullCache):
            jit._cached(function, dispatcher)
        return _compile_alone(dispatcher, signature)


@contextlib.contextmanager
def turn(name):
    """Wait until no other process has `name`. It stands for one byte of a file that stays empty."""
    import fcntl

    byte = zlib.crc32(name.encode())
    fcntl.lockf(_lock_file(), fcntl.LOCK_EX, 1, byte)
    try:
        yield
    finally:
        fcntl.lockf(_lock_file(), fcntl.LOCK_UN, 1, byte)


@functools.cache
def _lock_file():
    (ROOT / "build").mkdir(exist_ok=True)
    return os.open(ROOT / "build" / "compiling.lock", os.O_RDWR | os.O_CREAT, 0o666)
