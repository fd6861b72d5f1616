"""The product with a quantized matrix. See product.cu."""

import functools
import math
from typing import NamedTuple

from blocksolve.analysis.storage.block_rows import BlockRows
from blocksolve.backends.cuda.runtime.block_rows import C_INTEGERS, INT8, as_rows
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import (
    ANY_SIZE,
    GATED_WAVES,
    WARP,
    in_both_types,
    instance,
)
from blocksolve.backends.protocols.iterative import Matvec, Multiplier, Packed

# int8 blocks of solids, and of flow in two and three dimensions, have their loop unrolled.
UNROLLED_SIZES = (3, 4, 5)
# Two thread blocks of this many warps fill a multiprocessor's registers.
PRODUCT_WARPS, BLOCKS_AT_ONCE = 14, 2
# With this many tiles for each warp, a thread block spans several lines of a mesh of 100³ nodes,
# and reads x about 4 times in all. One that spanned less than a line would read it 7 times.
MOST_TURNS = 3
# A slot is at least this much larger than the average row, so that most rows fit in one window ...
SLOT_SLACK = 1.125
# ... unless a warp's slots would pass this, which leaves half of Hopper's 256 KB to cache x.
TILE_BYTES = 4096
LOAD_BYTES, LOADS_ACROSS_BANKS = 8, 16

FILE = "quantized/product.cu"
INSTANCES: dict[str, tuple[str, ...]] = {
    FILE: tuple(
        name
        for integer, spelling in C_INTEGERS.items()
        for size in ((*UNROLLED_SIZES, ANY_SIZE) if integer == INT8 else (ANY_SIZE,))
        for name in in_both_types("quantized_product", spelling, size)
    )
}


class _Slots(NamedTuple):
    load_bits: int
    pitch: int
    capacity: int


def multiplier(device: Device, rows: BlockRows, rough: bool) -> Multiplier:
    """Memory bounds this product on a GPU, so it gains nothing from being rough."""
    return functools.partial(_multiply, device, rows)


def _multiply(device: Device, rows: BlockRows, packed: Packed, matvec: Matvec) -> None:
    if not matvec.y.size:
        return
    tables, size, integer = as_rows(rows), rows.size, packed.records.dtype
    per_tile, record_bytes = WARP // size, size * (size + 1) * integer.itemsize
    slots = _size_slots(per_tile, record_bytes, tables.blocks / tables.height - 1)
    jobs = -(-matvec.worlds * tables.height // per_tile) * matvec.columns
    grid, warps, turns = _deal(
        jobs, device.multiprocessors * BLOCKS_AT_ONCE, matvec.gate is not None
    )

    unrolled = size if integer == INT8 and size in UNROLLED_SIZES else ANY_SIZE
    name = instance("quantized_product", matvec.y.dtype, C_INTEGERS[integer], unrolled)
    shared_bytes = warps * per_tile * slots.pitch * LOAD_BYTES
    arguments = tables, packed, matvec, slots, turns
    device.kernel(FILE, name)(grid, warps * WARP, *arguments, shared_bytes=shared_bytes)


def _size_slots(per_tile: int, record_bytes: int, mean_records: float) -> _Slots:
    """A slot goes round the banks a whole number of times, and a gap spreads the rows over them."""
    lead = LOAD_BYTES - math.gcd(record_bytes, LOAD_BYTES)  # at most, before a window's first byte
    usual = min(SLOT_SLACK * mean_records * record_bytes + lead, TILE_BYTES / per_tile / 2)
    loads = max(math.ceil(max(usual, record_bytes + lead) / LOAD_BYTES), LOADS_ACROSS_BANKS)
    bits, gap = (loads - 1).bit_length(), max(LOADS_ACROSS_BANKS // per_tile, 1)
    return _Slots(bits, (1 << bits) + gap, ((LOAD_BYTES << bits) - lead) // record_bytes)


def _deal(jobs: int, resident_blocks: int, gated: bool) -> tuple[int, int, int]:
    """The grid, each block's warps, and their turns. Blocks grow only once the GPU is full."""
    share = -(-jobs // resident_blocks)
    warps, turns = min(share, PRODUCT_WARPS), min(-(-share // PRODUCT_WARPS), MOST_TURNS)
    grid = -(-jobs // (warps * turns))
    return min(grid, resident_blocks * GATED_WAVES) if gated else grid, warps, turns
