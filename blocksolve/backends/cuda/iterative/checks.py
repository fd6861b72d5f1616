"""Whether a matrix is symmetric, and whether its indices have changed. See checks.cu."""

from blocksolve.analysis.storage.block_rows import BlockRows
from blocksolve.backends.cuda.runtime.block_rows import as_rows
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import (
    RESIDENT_BLOCKS,
    THREADS,
    cover,
    in_both_types,
    instance,
)
from blocksolve.backends.protocols.arrays import Array

FILE = "iterative/checks.cu"
INSTANCES: dict[str, tuple[str, ...]] = {
    FILE: (*in_both_types("find_asymmetry"), "find_difference")
}


def find_asymmetry(
    device: Device, rows: BlockRows, mirror: Array, values: Array, found: Array
) -> None:
    device.fill_bytes(found, 0)
    if values.size:
        # No more blocks than run at once, so that a matrix with no symmetry is hardly read.
        needed, _ = cover(rows.diagonal.size * rows.size**2)
        spread = min(needed, -(-device.multiprocessors * RESIDENT_BLOCKS // found.size))
        kernel = device.kernel(FILE, instance("find_asymmetry", values.dtype))
        kernel(found.size * spread, THREADS, as_rows(rows), mirror, values, found, spread)


def find_difference(device: Device, array: Array, copy: Array, found: Array) -> None:
    if array.size:
        device.kernel(FILE, "find_difference")(*cover(array.size), array, copy, array.size, found)
