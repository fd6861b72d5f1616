"""What this machine has: vector registers and cores."""

import os
import sys

import llvmlite.binding

from blocksolve._cgroups import core_quotas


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
