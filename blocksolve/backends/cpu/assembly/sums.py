"""Sums of blocks. Workers share out all worlds' blocks evenly, and each block has one owner."""

import numpy as np

from blocksolve._runtime.jit import inline
from blocksolve.analysis.assembly.tiles import BlockGather
from blocksolve.analysis.indexing import Indices, arange
from blocksolve.backends.cpu.llvm.spans import Span, numbers, prefetch, read_block, vectors
from blocksolve.backends.cpu.llvm.vectors import Lanes, Vector, lanes_of, splat
from blocksolve.backends.cpu.runtime.arrays import as_input
from blocksolve.backends.cpu.runtime.scheduler import parallel
from blocksolve.backends.cpu.runtime.shares import rows_from, share_of
from blocksolve.backends.cpu.runtime.threads import workers_for
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.assembly import Source

NANOSECONDS_PER_VALUE = 0.5
# Up to 6 × 6, a whole block is one vector. A larger one is summed a value at a time.
LARGEST_VECTOR = 36
BLOCKS_AHEAD = 24  # how far blocks are prefetched: about the latency of memory
NO_TARGETS = arange(0)


def gather_blocks(
    table: BlockGather, source: Source, out: Array, targets: Indices | None = None
) -> None:
    area, blocks = table.height * table.width, len(table.start) - 1
    if out.size and blocks:
        values = len(out) * (len(table.corners) + blocks) * area
        targets = NO_TARGETS if targets is None else targets
        lanes = map(lanes_of, (table.width, area) if area <= LARGEST_VECTOR else (1, 1))
        _gather_blocks(_workers(values), table, *lanes, flat(source), out, targets)


def spread_blocks(origins: Indices, area: int, source: Source, out: Array) -> None:
    if out.size:
        _spread_blocks(_workers(out.size), origins, area, flat(source), out)


def add_blocks(targets: Indices, area: int, source: Source, out: Array) -> None:
    if values := len(out) * len(targets) * area:
        _add_blocks(_workers(values), targets, area, flat(source), out)


def fill_slots(slots: Indices, value: float, out: Array) -> None:
    if values := len(out) * len(slots):
        _fill_slots(_workers(values), slots, value, out)


def divide(divisor: float, values: Array, out: Array) -> None:
    np.divide(values, divisor, out=out)


def flat(source: Source) -> Source:
    return Source(as_input(source.values), source.stride)


@inline
def prefetch_target(targets: Indices, k: int, area: int, values: Span) -> None:
    """Both ends of the block that is due some time after `targets[k]`."""
    first = numbers(targets, 0)[min(k + BLOCKS_AHEAD, len(targets) - 1)] * area
    prefetch(values, first)
    prefetch(values, first + area - 1)


def _workers(values: int) -> int:
    return workers_for(NANOSECONDS_PER_VALUE * values, values)


@parallel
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
    """`out` is `(worlds, blocks · area)`. The owner of a sum stores it, or adds it to its target.

    A vector of `cells` is made of rows of the length of `row`. A block has `parts` of them.
    """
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


@parallel
def _spread_blocks(
    worker: int, workers: int, origins: Indices, area: int, source: Source, out: Array
) -> None:
    """A worker owns a range of the blocks of `out`. Few are new, so it copies long runs."""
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


@parallel
def _add_blocks(
    worker: int, workers: int, targets: Indices, area: int, source: Source, out: Array
) -> None:
    """A worker owns a range of the source's blocks, and their distinct targets in `out`."""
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


@parallel
def _fill_slots(worker: int, workers: int, slots: Indices, value: float, out: Array) -> None:
    """`out` is `(worlds, values)`. A worker owns a range of all worlds' `slots`."""
    position, end = share_of(len(out) * len(slots), worker, workers)
    while position < end:
        world, first, stop = rows_from(position, end, len(slots))
        for k in range(first, stop):
            out[world, slots[k]] = value
        position += stop - first
