"""Rounding a matrix to integers. See quantize.cu."""

from blocksolve.analysis.storage.block_rows import BlockRows
from blocksolve.backends.cuda.runtime.block_rows import C_INTEGERS, as_rows
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import (
    cover,
    in_both_types,
    instance,
    team_bits,
    whole_warps,
)
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.iterative import Packed

# One thread block samples a world, so it is as large as can be, unless that would leave a thread
# fewer than this many rows.
SCALING_THREADS, SAMPLES_PER_THREAD = 1024, 8

FILE = "quantized/quantize.cu"
INSTANCES: dict[str, tuple[str, ...]] = {
    FILE: (
        *in_both_types("find_scaling"),
        *(name for kind in C_INTEGERS.values() for name in in_both_types("round_blocks", kind)),
    )
}


def quantize(
    device: Device,
    rows: BlockRows,
    mirror: Array,
    values: Array,
    asymmetric: Array,
    packed: Packed,
    exact: Array,
    squares: Array,
    sums: Array,
) -> None:
    """`sums` goes unused, since a world's sums fit in shared memory."""
    tables, worlds, bits = as_rows(rows), asymmetric.size, team_bits(rows.size)
    groups = -(-tables.height // SAMPLES_PER_THREAD)
    threads = min(whole_warps(groups * rows.size**2), SCALING_THREADS)
    find_scaling = device.kernel(FILE, instance("find_scaling", values.dtype))
    find_scaling(worlds, threads, tables, values, asymmetric, packed.scaling)

    integer = C_INTEGERS[packed.records.dtype]
    round_blocks = device.kernel(FILE, instance("round_blocks", values.dtype, integer))
    arrays = mirror, values, asymmetric, packed, exact, squares
    round_blocks(*cover(worlds * tables.height << bits), tables, *arrays, worlds, bits)
