"""The imitated machine: what a test may set and observe, and CuPy's runtime calls about it."""

import threading
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_DEVICES = 2
TOTAL_BYTES = 8 << 30
MAX_SHARED_BYTES = 227 * 1024


class Launch(NamedTuple):
    instance: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int

    @property
    def kernel(self):
        """The name without its template arguments."""
        return self.instance.partition("<")[0]


@dataclass
class Machine:
    """The settings, which may be changed at any time, and a log of what was asked of the GPUs."""

    order: str | int = "forward"
    checked: bool = True
    idle: bool = False  # whether launches do nothing, so that the Python around them can be timed
    idle_launches: int = 0
    traffic: list | None = None  # see traffic.py
    # For sizes past 2³¹: only this many blocks at the end of each grid run, and new memory is
    # zeros that cost nothing until they are touched.
    last_blocks: int | None = None
    devices: int = MAX_DEVICES
    driver_version: int = 13000
    free_bytes: int = TOTAL_BYTES
    pool_limit: int = 0  # as CUPY_GPU_MEMORY_LIMIT sets it; 0 for none
    allocator: object = None  # another library's, or None for CuPy's own pool
    # Launches are logged when issued: directly, or by a graph. Capturing one logs nothing.
    launches: list[Launch] = field(default_factory=list)
    graph_launches: int = 0
    allocations: int = 0
    uploads: int = 0
    downloads: int = 0


installed = []


def machine():
    if not installed:
        raise RuntimeError("the stand-in for CuPy was used after its `with` block ended")
    return installed[-1]


class _Current(threading.local):
    device = 0


_current = _Current()


class CUDARuntimeError(RuntimeError):
    NAMES = {  # noqa: RUF012
        35: "cudaErrorInsufficientDriver",
        100: "cudaErrorNoDevice",
        101: "cudaErrorInvalidDevice",
        400: "cudaErrorInvalidResourceHandle",
        900: "cudaErrorStreamCaptureUnsupported",
        901: "cudaErrorStreamCaptureInvalidated",
        906: "cudaErrorStreamCaptureImplicit",
    }

    def __init__(self, status):
        super().__init__(self.NAMES[status])
        self.status = status


def driverGetVersion():
    return machine().driver_version


def getDeviceCount():
    if machine().driver_version < 13000:
        raise CUDARuntimeError(35)
    if machine().devices == 0:
        raise CUDARuntimeError(100)
    return machine().devices


def getDevice():
    return _current.device


def getDeviceProperties(device):
    return {"name": b"host executor"}


def memGetInfo():
    return machine().free_bytes, max(machine().free_bytes, TOTAL_BYTES)


def is_available():
    return machine().driver_version >= 13000 and machine().devices > 0


class Device:
    def __init__(self, device=None):
        self.id = getDevice() if device is None else device
        self._outer = []

    def __enter__(self):
        if not 0 <= self.id < getDeviceCount():
            raise CUDARuntimeError(101)
        self._outer.append(_current.device)
        _current.device = self.id
        return self

    def __exit__(self, *exception):
        _current.device = self._outer.pop()

    @property
    def attributes(self):
        # Few multiprocessors, so that grid-stride loops wrap around on small input.
        return {"MultiProcessorCount": 4, "MaxSharedMemoryPerBlockOptin": MAX_SHARED_BYTES}


class MemoryPool:
    def malloc(self, size):
        raise NotImplementedError("the stand-in allocates only whole arrays")

    def free_bytes(self):
        return 0

    def used_bytes(self):
        return 0

    def get_limit(self):
        return machine().pool_limit


_pool = MemoryPool()


def get_default_memory_pool():
    return _pool


def get_allocator():
    return machine().allocator or _pool.malloc
