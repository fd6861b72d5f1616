"""Quantizing. See kernels/units.cu and kernels/quantize.cu."""

from blocksolve.analysis.block_rows import BlockRows
from blocksolve.backends.cuda.block_rows import C_INTEGERS, as_rows
from blocksolve.backends.cuda.device import Device
from blocksolve.backends.cuda.work import cover, in_both_types, instance, team_bits, whole_warps
from blocksolve.backends.iterative_protocol import Packed
from blocksolve.backends.protocol import Array

# One thread block samples a world, so it is as large as can be, unless that would leave a thread
# fewer than this many rows.
UNITS_THREADS, SAMPLES_PER_THREAD = 1024, 8

UNITS_FILE, FILE = "units.cu", "quantize.cu"
INSTANCES: dict[str, tuple[str, ...]] = {
    UNITS_FILE: in_both_types("find_units"),
    FILE: tuple(
        name for integer in C_INTEGERS.values() for name in in_both_types("round_blocks", integer)
    ),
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
    threads = min(whole_warps(groups * rows.size**2), UNITS_THREADS)
    find_units = device.kernel(UNITS_FILE, instance("find_units", values.dtype))
    find_units(worlds, threads, tables, values, asymmetric, packed.units)

    integer = C_INTEGERS[packed.records.dtype]
    round_blocks = device.kernel(FILE, instance("round_blocks", values.dtype, integer))
    arrays = mirror, values, asymmetric, packed, exact, squares
    round_blocks(*cover(worlds * tables.height << bits), tables, *arrays, worlds, bits)
