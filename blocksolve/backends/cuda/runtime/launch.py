"""What the launchers share: names of instances, sizes of grids, and uploaded tables."""

from typing import Any

import numpy as np

from blocksolve.backends.cuda.runtime.arguments import MAX_COUNT
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.protocols.arrays import DType, Tables
from blocksolve.backends.protocols.iterative import Matvec

WARP = 32
# For kernels with a thread for each output: small enough to spread 10,000 outputs over a large GPU.
THREADS = 128
RESIDENT_BLOCKS = 16  # of that size, on one multiprocessor
# A gated grid is at most this many times what runs at once: enough to even out the work, and few
# enough blocks to start and leave in microseconds when the gates are shut.
GATED_WAVES = 4
ANY_SIZE = 0  # the block size of an instance whose loops are not unrolled
C_TYPES: dict[DType, str] = {np.dtype(np.float32): "float", np.dtype(np.float64): "double"}


def instance(name: str, dtype: DType, *constants: int | str) -> str:
    """A name expression, such as `bsr_product<float, 3>`."""
    return f"{name}<{', '.join([C_TYPES[dtype], *map(str, constants)])}>"


def in_both_types(name: str, *constants: int | str) -> tuple[str, ...]:
    return tuple(instance(name, dtype, *constants) for dtype in C_TYPES)


def cover(count: int) -> tuple[int, int]:
    """The grid and the block that have a thread for each of `count` outputs."""
    return -(-count // THREADS), THREADS


def cover_matvec(device: Device, matvec: Matvec, count: int) -> tuple[int, int]:
    """`cover`, for a kernel whose threads take turns if there are fewer of them than `count`."""
    grid, block = cover(count)
    limit = device.multiprocessors * RESIDENT_BLOCKS * GATED_WAVES
    return grid if matvec.gate is None else min(grid, limit), block


def team_bits(count: int) -> int:
    """log₂ of the smallest team that has a lane for each of `count` things, or else of a warp."""
    return (min(max(count, 1), WARP) - 1).bit_length()


def whole_warps(threads: int) -> int:
    return max(-(-threads // WARP), 1) * WARP


def upload(device: Device, tables: Tables) -> Tables:
    """Nested tuples, with each host array replaced by its copy on `device`."""
    uploaded: Any = tables
    if isinstance(tables, np.ndarray):
        if tables.dtype == np.int32 and max(tables.shape, default=0) > MAX_COUNT:
            raise ValueError(
                f"an index table needs {max(tables.shape):,} entries; a GPU takes {MAX_COUNT:,}"
            )
        uploaded = device.upload(tables)
    elif isinstance(tables, tuple):
        items = [upload(device, item) for item in tables]
        uploaded = getattr(tables, "_make", tuple)(items)
    return uploaded
