"""What this machine has: vector registers, cores, and each thread's floating-point mode."""

import ctypes
import os
import sys

import llvmlite.binding

from blocksolve._runtime.cgroups import core_quotas

# A thread's mode, which is its rounding and whether it flushes tiny numbers to zero, is part of
# C's `fenv_t`. That fits in this many int64 on every system.
MODE_CELLS = 8
FloatMode = ctypes.c_int64 * MODE_CELLS
_library = ctypes.PyDLL("ucrtbase" if sys.platform == "win32" else None)
get_float_mode, set_float_mode = _library.fegetenv, _library.fesetenv


def vector_bytes() -> int:
    """The width of a vector register."""
    try:
        features = llvmlite.binding.get_host_cpu_features()
    except RuntimeError:
        return 16
    return 64 if features.get("avx512f") else 32 if features.get("avx") else 16


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min([cores, *core_quotas()])
