"""Run one kernel instance on host memory, under the runtime in native/."""

import ctypes
import functools
import re
from typing import NamedTuple

from tests.cuda_host import build
from tests.cuda_host.traffic import Site

ORDERS = ("forward", "reverse", "shuffled")


class KernelError(RuntimeError):
    """A kernel or its launch did something that is wrong on a GPU."""


class Region(NamedTuple):
    """Memory that a launch may touch."""

    name: str
    start: int
    size: int
    item_size: int
    writable: bool


class _Buffer(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in Region._fields[1:]]


class _Site(ctypes.Structure):
    _fields_ = [(name, ctypes.c_long) for name in Site._fields[1:]]


class _Launch(ctypes.Structure):
    _fields_ = [
        ("entry", ctypes.c_void_p),
        ("arguments", ctypes.POINTER(ctypes.c_char_p)),
        ("buffers", ctypes.POINTER(_Buffer)),
        ("buffer_count", ctypes.c_size_t),
        ("dynamic_bytes", ctypes.c_size_t),
        ("order", ctypes.c_size_t),
        ("checked", ctypes.c_size_t),
        ("counted", ctypes.c_size_t),
        ("skipped", ctypes.c_size_t),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("fault_offset", ctypes.c_size_t),
        ("fault", ctypes.c_char * 256),
        ("sites", ctypes.POINTER(_Site)),
        ("site_count", ctypes.c_size_t),
    ]


@functools.cache
def _runtime():
    # PyDLL keeps the GIL during calls, which is what lets only one launch run at a time.
    runtime = ctypes.PyDLL(str(build.runtime_library()))
    runtime.host_static_shared_bytes.restype = ctypes.c_size_t
    runtime.host_launch.restype = None
    return runtime


class HostKernel:
    def __init__(self, code, instance, checked):
        runtime = _runtime()
        self._instance = instance
        self._checked = checked
        self._path = build.kernel_library(code, instance, checked)
        library = ctypes.CDLL(str(self._path))
        self._entry = ctypes.cast(library.host_entry, ctypes.c_void_p)
        self.max_threads = library.host_max_threads()
        self.static_shared_bytes = runtime.host_static_shared_bytes(self._entry)

    def run(self, grid, block, arguments, regions, shared_bytes, order, traffic=None, skipped=0):
        """Run the grid. `arguments` are bytes; `order` is one of ORDERS, or a shuffle's seed.

        What is counted is added to `traffic`, if there is one.
        The first `skipped` blocks never run.
        """
        if traffic is not None and not self._checked:
            raise ValueError("only a checked launch can be counted")
        launch = _Launch(
            entry=self._entry,
            arguments=(ctypes.c_char_p * len(arguments))(*arguments),
            buffers=(_Buffer * len(regions))(*(region[1:] for region in regions)),
            buffer_count=len(regions),
            dynamic_bytes=shared_bytes,
            order=ORDERS.index(order) if isinstance(order, str) else len(ORDERS) + order,
            checked=self._checked,
            counted=traffic is not None,
            skipped=skipped,
            grid=grid,
            block=block,
        )
        _runtime().host_launch(ctypes.byref(launch))
        if launch.fault:
            problem = _name_addresses(launch.fault.decode(), regions)
            line = build.source_line(self._path, launch.fault_offset)
            raise KernelError(f"{self._instance} at {line}: {problem}")
        for found in launch.sites[: launch.site_count]:
            offset, argument, writes, *counts = (getattr(found, name) for name in Site._fields[1:])
            name = None if argument < 0 else regions[argument].name
            traffic.append(Site(self._path, offset, name, bool(writes), *counts))


load_kernel = functools.cache(HostKernel)


def _name_addresses(problem, regions):
    """Rewrite an address as an index into the nearest argument."""
    near = 1 << 20

    def rename(match):
        address = 0 if match[0] == "(nil)" else int(match[0], 16)
        if address < near:
            return "a null pointer"

        def distance(region):
            return max(region.start - address, address - region.start - region.size)

        region = min(regions, key=distance, default=None)
        if region is None or distance(region) > near:
            return "an address near no argument (shared memory, or a wild index)"
        index = (address - region.start) // region.item_size
        return f"{region.name}[{index}], which has {region.size // region.item_size} items"

    return re.sub(r"0x[0-9a-f]+|\(nil\)", rename, problem)
