"""Whether an array of indices still equals a copy of it. See kernels/differences.cu."""

from blocksolve.backends.cuda.device import Device
from blocksolve.backends.cuda.work import cover
from blocksolve.backends.protocol import Array

FILE = "differences.cu"
INSTANCES: dict[str, tuple[str, ...]] = {FILE: ("find_difference",)}


def find_difference(device: Device, array: Array, copy: Array, found: Array) -> None:
    if array.size:
        device.kernel(FILE, "find_difference")(*cover(array.size), array, copy, array.size, found)
