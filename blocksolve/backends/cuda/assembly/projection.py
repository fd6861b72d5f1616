"""Launches projection.cu, with a team for each element."""

from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import THREADS, in_both_types, instance, team_bits
from blocksolve.backends.protocols.arrays import Array, DType

# Teams that work in global memory are limited to this many on each multiprocessor.
SCRATCH_TEAMS = 4

FILE = "assembly/projection.cu"
INSTANCES: dict[str, tuple[str, ...]] = {FILE: in_both_types("project_elements")}


class Projection:
    """See `Assembly.projection`."""

    def __init__(self, device: Device, m: int, dtype: DType) -> None:
        self._device, self._m, self._bits = device, m, team_bits(m)
        self._kernel = device.kernel(FILE, instance("project_elements", dtype))
        self._length = m * ((m | 1) + 4)  # of a team's workspace
        self._bytes = self._length * dtype.itemsize
        self._scratch: dict[int, Array] = {}  # by teams. None is let go: a graph may use it.

    def __call__(self, elements: Array, out: Array) -> None:
        count, scratch = out.size // self._m**2, None
        if teams := min(THREADS >> self._bits, self._kernel.max_shared_bytes // self._bytes):
            grid, shared = -(-count // teams), teams * self._bytes
        else:
            most = SCRATCH_TEAMS * self._device.multiprocessors
            teams, grid, shared = 1, min(1 << (count - 1).bit_length(), most), 0
            if grid not in self._scratch:
                self._scratch[grid] = self._device.empty(grid * self._length, out.dtype)
            scratch = self._scratch[grid]
        arguments = elements, count, self._m, self._bits, scratch, out
        self._kernel(grid, teams << self._bits, *arguments, shared_bytes=shared)
