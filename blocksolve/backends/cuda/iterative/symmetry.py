"""The test of symmetry for rows of blocks. See symmetry.cu."""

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

FILE = "iterative/symmetry.cu"
INSTANCES: dict[str, tuple[str, ...]] = {FILE: in_both_types("find_asymmetry")}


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
