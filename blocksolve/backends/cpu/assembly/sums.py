"""The CPU's `Assembly` kernels: sums of blocks. Threads share out all worlds' blocks evenly."""

import numpy as np

from blocksolve._runtime.jit import inline, kernel
from blocksolve.analysis.assembly.tiles import BlockGather
from blocksolve.analysis.indexing import Indices, arange
from blocksolve.backends.cpu.assembly.blocks import BLOCKS_AHEAD, flat, prefetch_target, read_block
from blocksolve.backends.cpu.assembly.hessian import add_products, dense_hessian
from blocksolve.backends.cpu.llvm.spans import Span, numbers, prefetch, vectors
from blocksolve.backends.cpu.llvm.vectors import Lanes, Vector, lanes_of, splat
from blocksolve.backends.cpu.runtime import threads
from blocksolve.backends.cpu.runtime.threads import rows_from, share_of
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.assembly import Source

NANOSECONDS_PER_VALUE = 0.5
# Up to 6 × 6, a whole block is one vector. A larger one is summed a value at a time.
LARGEST_VECTOR = 36
NO_TARGETS = arange(0)


def gather_blocks(
    table: BlockGather, source: Source, out: Array, targets: Indices | None = None
) -> None:
    area, blocks = table.height * table.width, len(table.start) - 1
    if out.size and blocks:
        values = len(out) * (len(table.corners) + blocks) * area
        targets = NO_TARGETS if targets is None else targets
        lanes = map(lanes_of, (table.width, area) if area <= LARGEST_VECTOR else (1, 1))
        threads.run(_gather_blocks, _workers(values), table, *lanes, flat(source), out, targets)


def spread_blocks(origins: Indices, area: int, source: Source, out: Array) -> None:
    if out.size:
        threads.run(_spread_blocks, _workers(out.size), origins, area, flat(source), out)


def add_blocks(targets: Indices, area: int, source: Source, out: Array) -> None:
    if values := len(out) * len(targets) * area:
        threads.run(_add_blocks, _workers(values), targets, area, flat(source), out)


def fill_slots(slots: Indices, value: float, out: Array) -> None:
    if values := len(out) * len(slots):
        threads.run(_fill_slots, _workers(values), slots, value, out)


def divide(divisor: float, values: Array, out: Array) -> None:
    np.divide(values, divisor, out=out)


class CpuAssembly:
    gather_blocks = staticmethod(gather_blocks)
    spread_blocks = staticmethod(spread_blocks)
    add_blocks = staticmethod(add_blocks)
    fill_slots = staticmethod(fill_slots)
    divide = staticmethod(divide)
    overwrite = staticmethod(np.copyto)
    add_products = staticmethod(add_products)
    dense_hessian = staticmethod(dense_hessian)


def _workers(values: int) -> int:
    return threads.workers_for(NANOSECONDS_PER_VALUE * values, values)


@kernel
def _gather_blocks(
    worker: int,
    workers: int,
    table: BlockGather,
    row: Lanes,
    cells: Lanes,
    source: Source,
    out: Array,
    targets: Indices,
) -> None:
    """A vector of `cells` is made of rows of the length of `row`. A block has `parts` of them."""
    blocks, adds = len(table.start) - 1, len(targets) > 0
    parts, zero = table.height * table.width // len(cells), splat(out.dtype.type(0), cells)
    position, end = share_of(len(out) * blocks, worker, workers)
    while position < end:
        world, first, stop = rows_from(position, end, blocks)
        target = vectors(out, world * out.shape[1], cells)
        for part in range(parts):
            offset = part // table.width * table.stride + part % table.width
            values = numbers(source.values, world * source.stride + offset)
            for k in range(first, stop):
                at = (numbers(targets, 0)[k] if adds else k) * parts + part
                target[at] = _sum_blocks(table, k, values, row, cells, target[at] if adds else zero)
        position += stop - first


@inline
def _sum_blocks(
    table: BlockGather, k: int, values: Span, row: Lanes, cells: Lanes, total: Vector
) -> Vector:
    start, corners = numbers(table.start, 0), numbers(table.corners, 0)
    e, stop, down = start[k], start[k + 1], table.stride // len(row)
    while e < stop:
        if len(cells) > len(row):
            ahead = corners[min(e + BLOCKS_AHEAD, len(table.corners) - 1)]
            for r in range(len(cells) // len(row)):
                prefetch(values, ahead + r * table.stride)
        if corners[e] >= 0:
            total = total + read_block(vectors(values, corners[e], row), down, cells)
        else:
            paired = read_block(vectors(values, ~corners[e], row), down, cells)
            e += 1
            total = total + (paired + read_block(vectors(values, corners[e], row), down, cells))
        e += 1
    return total


@kernel
def _spread_blocks(
    worker: int, workers: int, origins: Indices, area: int, source: Source, out: Array
) -> None:
    """Few blocks are new, so the rest are copied in long runs."""
    origin = numbers(origins, 0)
    position, end = share_of(len(out) * len(origins), worker, workers)
    while position < end:
        world, k, stop = rows_from(position, end, len(origins))
        position += stop - k
        while k < stop:
            target, run = numbers(out, world * out.shape[1] + k * area), 1
            if origin[k] < 0:
                for c in range(area):
                    target[c] = 0
            else:
                while k + run < stop and origin[k + run] == origin[k] + run:
                    run += 1
                values = numbers(source.values, world * source.stride + origin[k] * area)
                for c in range(run * area):
                    target[c] = values[c]
            k += run


@kernel
def _add_blocks(
    worker: int, workers: int, targets: Indices, area: int, source: Source, out: Array
) -> None:
    position, end = share_of(len(out) * len(targets), worker, workers)
    while position < end:
        world, first, stop = rows_from(position, end, len(targets))
        for k in range(first, stop):
            if area > 1:
                prefetch_target(targets, k, area, numbers(out, world * out.shape[1]))
            target = numbers(out, world * out.shape[1] + numbers(targets, 0)[k] * area)
            values = numbers(source.values, world * source.stride + k * area)
            for c in range(area):
                target[c] += values[c]
        position += stop - first


@kernel
def _fill_slots(worker: int, workers: int, slots: Indices, value: float, out: Array) -> None:
    position, end = share_of(len(out) * len(slots), worker, workers)
    while position < end:
        world, first, stop = rows_from(position, end, len(slots))
        for k in range(first, stop):
            out[world, slots[k]] = value
        position += stop - first
