"""What this machine has: vector registers, cores and memory."""

import contextlib
import math
import os
import sys
from pathlib import Path

import llvmlite.binding

_CGROUP = Path("/sys/fs/cgroup")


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
    with contextlib.suppress(OSError, ValueError):
        quota, period = (_CGROUP / "cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def free_bytes() -> int:
    """The memory that can still be had, as far as the system tells."""
    limits = [sys.maxsize]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, KeyError, ValueError):
        limits.append(_counters(Path("/proc/meminfo"))["MemAvailable:"] * 1024)
    with contextlib.suppress(OSError, KeyError, ValueError):
        limit = int((_CGROUP / "memory.max").read_text())
        limits.append(limit - _counters(_CGROUP / "memory.stat")["anon"])
    return min(limits)


def _counters(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
