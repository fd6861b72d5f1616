"""Whether an array of indices still equals a copy of it. See differences.cu."""

from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import cover
from blocksolve.backends.protocols.arrays import Array

FILE = "iterative/differences.cu"
INSTANCES: dict[str, tuple[str, ...]] = {FILE: ("find_difference",)}


def find_difference(device: Device, array: Array, copy: Array, found: Array) -> None:
    if array.size:
        device.kernel(FILE, "find_difference")(*cover(array.size), array, copy, array.size, found)
