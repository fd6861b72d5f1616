"""What the launchers share: names of instances, sizes of grids, and one call's work."""

import functools
from typing import Any, NamedTuple

import numpy as np

from blocksolve.backends.cuda.arguments import MAX_COUNT, Struct
from blocksolve.backends.cuda.device import Device
from blocksolve.backends.iterative_protocol import Flow
from blocksolve.backends.protocol import (
    PIVOT_EPSILONS,
    Array,
    DType,
    Ledger,
    Pivoting,
    Sizes,
    Step,
    Tables,
)

WARP = 32
# For kernels with a thread for each output: small enough to spread 10,000 outputs over a large GPU.
THREADS = 128
RESIDENT_BLOCKS = 16  # of that size, on one multiprocessor
# A gated grid is at most this many times what runs at once: enough to even out the work, and few
# enough blocks to start and leave in microseconds when the gates are shut.
GATED_WAVES = 4
C_TYPES: dict[DType, str] = {np.dtype(np.float32): "float", np.dtype(np.float64): "double"}
NO_LEDGER = Ledger(*[None] * len(Ledger._fields))


class Rule(NamedTuple):
    """A `Pivoting` in one type, as the struct in work.cuh."""

    relative: float
    absolute: float
    largest: float
    floors: bool
    indefinite: bool


class Work(NamedTuple):
    """A `Step` and its `Sizes`, as the struct in work.cuh."""

    values: Array | None
    b: Array | None
    x: Array | None
    where: Array | None
    lowest: Array
    rank: Array
    block_of_row: Array | None
    news: Array | None
    findings: Array | None
    by_block: bool
    half: bool
    rcond: float
    columns: int
    worlds: int
    n: int
    slots: int
    blocks: int
    rule: Struct


def as_work(step: Step, sizes: Sizes, takes_roots: bool = False) -> Work:
    """`takes_roots` is for kernels that keep the reciprocal of a pivot's root, not of the pivot."""
    values, (lowest, rank), b, x, columns, ledger, where, half, rcond = step
    block_of_row, news, _, findings, _, _ = ledger or NO_LEDGER
    by_block = where is not None and where.size > sizes.worlds
    arrays = values, b, x, where, lowest, rank, block_of_row, news, findings
    counts = columns, sizes.worlds, sizes.n, sizes.slots, sizes.blocks
    rule = _rule(sizes.dtype, sizes.pivoting, takes_roots)
    return Work(*arrays, by_block, half, rcond, *counts, rule)


@functools.lru_cache(maxsize=64)
def _rule(dtype: DType, pivoting: Pivoting, takes_roots: bool) -> Struct:
    limits = np.finfo(dtype)
    # CuPy compiles with -ftz=true, which flushes a subnormal float32 reciprocal to 0.
    largest = float(limits.max if takes_roots or dtype == np.float64 else 1 / limits.tiny)
    if pivoting.indefinite:
        return Struct(Rule(0.0, float(np.sqrt(limits.eps)), largest, False, True))
    relative = pivoting.floor or float(PIVOT_EPSILONS * limits.eps)
    return Struct(Rule(relative, float(limits.tiny), largest, pivoting.floor > 0, False))


def instance(name: str, dtype: DType, *constants: int | str) -> str:
    """A name expression, such as `bsr_product<float, 3>`."""
    return f"{name}<{', '.join([C_TYPES[dtype], *map(str, constants)])}>"


def in_both_types(name: str, *constants: int | str) -> tuple[str, ...]:
    return tuple(instance(name, dtype, *constants) for dtype in C_TYPES)


def cover(count: int) -> tuple[int, int]:
    """The grid and the block that have a thread for each of `count` outputs."""
    return -(-count // THREADS), THREADS


def cover_flow(device: Device, flow: Flow, count: int) -> tuple[int, int]:
    """`cover`, for a kernel whose threads take turns if there are fewer of them than `count`."""
    grid, block = cover(count)
    limit = device.multiprocessors * RESIDENT_BLOCKS * GATED_WAVES
    return grid if flow.gate is None else min(grid, limit), block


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
