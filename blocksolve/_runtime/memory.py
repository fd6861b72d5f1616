"""How much memory is free, and the refusal of work that would not fit.

A system grants memory on paper, and kills the process when too much of it is written. So large
allocations are checked first, and the largest are written at once, so that the system counts them.
"""

import contextlib
import math
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from blocksolve._runtime.cgroups import memory_rooms, read_counters

MEMINFO, STATUS = Path("/proc/meminfo"), Path("/proc/self/status")
# Asking the system for its free memory takes longer than making a small factor.
UNCHECKED_BYTES = 32 * 2**20
# An array of more than this share of the free memory is written at once, so that the next check
# sees it. Any other gets its pages as they are used, by all the threads that use them.
WRITTEN_SHARE = 1 / 32


def require_memory(
    free_bytes: Callable[[], int],
    needed: int,
    what: str = "the factor",
    remedy: str = "ordering='auto', float32 or a smaller batch",
) -> None:
    """Raise MemoryError unless a device has room. Its `free_bytes` is not called for little."""
    if needed > UNCHECKED_BYTES and needed > (free := free_bytes()):
        raise MemoryError(
            f"{what} needs at least {needed / 1e9:,.2f} GB, but {free / 1e9:,.2f} GB are free; "
            f"try {remedy}"
        )


def require_tables(needed: int, what: str, remedy: str = "a smaller matrix") -> None:
    """The same for index work, which is always on the host."""
    require_memory(free_bytes, needed, what, remedy)


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any], make: Any = np.empty) -> np.ndarray:
    """`np.empty` or `np.zeros`, if there is room."""
    needed = math.prod(shape) * dtype.itemsize
    if needed <= UNCHECKED_BYTES:
        return make(shape, dtype)
    free = free_bytes()
    require_memory(lambda: free, needed, "this call", "float32, or fewer worlds or columns at once")
    array = make(shape, dtype)
    if needed > WRITTEN_SHARE * free:
        array.reshape(-1)[:: mmap.PAGESIZE // dtype.itemsize] = 0
    return array


def free_bytes() -> int:
    """The memory that the host can still give to this process, without swapping."""
    rooms = [sys.maxsize, *memory_rooms(), *_address_rooms()]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        rooms.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, KeyError):
        rooms.append(read_counters(MEMINFO)["MemAvailable:"] * 1024)
    return max(0, min(rooms))


def _address_rooms() -> Iterator[int]:
    """What `ulimit -v` and `ulimit -d` leave. They count memory from its allocation on."""
    if sys.platform == "linux":
        import resource

        for kind, counter in (resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:"):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                with contextlib.suppress(OSError, KeyError):
                    yield limit - read_counters(STATUS)[counter] * 1024
