"""The product with a quantized matrix. See kernels/quantized.cu."""

import functools
import math

from blocksolve.analysis.block_rows import BlockRows
from blocksolve.backends.cuda.block_rows import C_INTEGERS, INT8, as_rows
from blocksolve.backends.cuda.device import Device
from blocksolve.backends.cuda.products import ANY_SIZE
from blocksolve.backends.cuda.work import THREADS, cover_flow, in_both_types, instance
from blocksolve.backends.iterative_protocol import Flow, Multiplier, Packed

# int8 blocks of solids, and of flow in two and three dimensions, have their loop unrolled.
UNROLLED_SIZES = (3, 4, 5)
# A window is this much larger than the average tile, so that nearly every tile fits in one ...
WINDOW_SLACK = 1.25
# ... but no larger than leaves half of a multiprocessor's 228 KB to cache x.
WINDOW_BYTES = 16 * 1024
LOAD_BYTES = 16

FILE = "quantized.cu"
INSTANCES: dict[str, tuple[str, ...]] = {
    FILE: tuple(
        name
        for integer, spelling in C_INTEGERS.items()
        for size in ((*UNROLLED_SIZES, ANY_SIZE) if integer == INT8 else (ANY_SIZE,))
        for name in in_both_types("quantized_product", spelling, size)
    )
}


def multiplier(device: Device, rows: BlockRows, rough: bool) -> Multiplier:
    """Memory bounds this product on a GPU, so it gains nothing from being rough."""
    return functools.partial(quantized_product, device, rows)


def quantized_product(device: Device, rows: BlockRows, packed: Packed, flow: Flow) -> None:
    if not flow.y.size:
        return
    tables, size, integer = as_rows(rows), rows.size, packed.records.dtype
    per_tile, record_bytes = THREADS // size, size * (size + 1) * integer.itemsize
    usual = math.ceil(WINDOW_SLACK * per_tile * (tables.blocks / tables.height - 1))
    capacity = max(1, min(usual, WINDOW_BYTES // record_bytes))
    jobs = -(-flow.worlds * tables.height // per_tile) * flow.columns

    unrolled = size if integer == INT8 and size in UNROLLED_SIZES else ANY_SIZE
    name = instance("quantized_product", flow.y.dtype, C_INTEGERS[integer], unrolled)
    device.kernel(FILE, name)(
        *cover_flow(device, flow, jobs * THREADS),
        tables,
        packed,
        flow,
        capacity,
        shared_bytes=capacity * record_bytes + 2 * LOAD_BYTES,
    )
