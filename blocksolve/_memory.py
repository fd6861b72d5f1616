"""How much memory is free, and the refusal of work that would not fit.

A system grants memory on paper, and kills the process when too much of it is written. So large
allocations are checked first, and count as taken until they are written and the system counts them.
"""

import contextlib
import ctypes
import math
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from blocksolve._cgroups import memory_rooms, read_counters

MEMINFO, STATUS = Path("/proc/meminfo"), Path("/proc/self/status")
# Asking the system for its free memory takes longer than making a small factor.
UNCHECKED_BYTES = 32 * 2**20

# By the id of each reference. They have no callbacks, where a Ctrl-C would be lost.
_unwritten: "dict[int, weakref.ref[np.ndarray]]" = {}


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
    earlier = _unwritten_bytes()  # most likely this call's too, so the message includes them
    remedy = "float32, or fewer worlds or columns at once"
    require_memory(lambda: earlier + free_bytes(), earlier + needed, "this call", remedy)
    array = make(shape, dtype)
    reference = weakref.ref(array)
    _unwritten[id(reference)] = reference
    return array


def free_bytes() -> int:
    """The memory that the host can still give to this process, without swapping."""
    rooms = [sys.maxsize, *memory_rooms()]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        rooms.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, KeyError):
        rooms.append(read_counters(MEMINFO)["MemAvailable:"] * 1024)
    return max(0, min([min(rooms) - _unwritten_bytes(), *_address_rooms()]))


def _address_rooms() -> Iterator[int]:
    """What `ulimit -v` and `ulimit -d` leave. They count memory from its allocation on."""
    if sys.platform == "linux":
        import resource

        for kind, counter in (resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:"):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                with contextlib.suppress(OSError, KeyError):
                    yield limit - read_counters(STATUS)[counter] * 1024


def _unwritten_bytes() -> int:
    total = 0
    for reference in list(_unwritten.values()):  # other threads allocate meanwhile
        array = reference()
        if array is not None and (absent := _absent_bytes(array)) > UNCHECKED_BYTES:
            total += absent
        else:
            _unwritten.pop(id(reference), None)
    return total


def _absent_bytes(array: np.ndarray) -> int:
    """How much of an array has no pages yet. 0 where the system does not tell."""
    if sys.platform != "linux":
        return 0
    first = array.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE
    resident = np.ones(array.nbytes // mmap.PAGESIZE, np.uint8)
    length = ctypes.c_size_t(len(resident) * mmap.PAGESIZE)
    ctypes.CDLL(None).mincore(ctypes.c_void_p(first), length, ctypes.c_void_p(resident.ctypes.data))
    return (len(resident) - int(np.count_nonzero(resident & 1))) * mmap.PAGESIZE
