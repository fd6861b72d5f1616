"""The product with a quantized matrix. A block's column is one vector; a block row has one owner.

A vector is the next power of two above the block size, so it reads on into the next column. Those
lanes are never used.

In float64 the product is bound by its conversions, and takes far longer than in float32. So where
it is allowed to be rough, a row's off-diagonal blocks are summed in float32, and again in float64
only if that sum has left float32's range.
"""

import math
from typing import NamedTuple

import numpy as np

from blocksolve._jit import kernel, step
from blocksolve.analysis.block_rows import BlockRows
from blocksolve.backends.cpu import threads
from blocksolve.backends.cpu.floats import convert, powers_of_two
from blocksolve.backends.cpu.flow import (
    Vectors,
    as_vectors,
    open_system,
    rows_from,
    store,
    zero_for,
)
from blocksolve.backends.cpu.simd import Lanes, Vector, fma, horizontal_sum, lane, lanes_of, splat
from blocksolve.backends.cpu.spans import Span, numbers, read_strided, vectors
from blocksolve.backends.cpu.threads import share_of
from blocksolve.backends.iterative_protocol import Flow, Packed
from blocksolve.backends.protocol import Array

NANOSECONDS_PER_INTEGER = 0.2
LEAST_ROUGH_SUM = 2.0**-90  # so far above underflow that no term of a larger sum was lost to it
CHUNK_ROWS = 64  # block rows that several columns go through at a time


class Records(NamedTuple):
    """A `Packed` matrix, with what its kernels are specialised on."""

    integers: Array
    diagonal: Array
    units: Array
    size: Lanes
    lanes: Lanes
    zero: float  # of the type that sums are kept in


class Reach(NamedTuple):
    """Some of a row's blocks, all on one side of the diagonal."""

    begin: int
    end: int
    skipped: int  # the diagonal blocks before them, which have no record


def as_records(packed: Packed, flow: Flow, size: int) -> Records:
    lanes = lanes_of(1 << (size - 1).bit_length())
    return Records(*packed, lanes_of(size), lanes, zero_for(flow))


def quantized_product(rows: BlockRows, packed: Packed, flow: Flow, rough: bool) -> None:
    if not flow.y.size:
        return
    numbers_read = (packed.records.size + 4 * packed.diagonal.size) * flow.columns
    workers = threads.workers_for(NANOSECONDS_PER_INTEGER * numbers_read, flow.y.size)
    Q, one = as_records(packed, flow, rows.size), lanes_of(1) if flow.columns == 1 else None
    first_try = np.float32(0) if rough and flow.b is None and flow.y.itemsize == 8 else None
    threads.run(_product, workers, rows, Q, as_vectors(flow), first_try, one)


@step
def sum_records(
    Q: Records, rows: BlockRows, world: int, reach: Reach, x: Span, stride: int, zero: float
) -> Vector:
    """The blocks times x, short of the world's unit, in the type of `zero`."""
    size, lanes = len(Q.size), Q.lanes
    first = world * (len(rows.columns) - len(rows.diagonal)) - reach.skipped
    column, unit = numbers(rows.columns, 0), numbers(Q.units, world * (size + 1))
    units = convert(vectors(unit, 0, Q.size)[0], Q.zero)
    total = splat(zero, lanes)
    for e in range(reach.begin, reach.end):
        record = numbers(Q.integers, (first + e) * size * (size + 1))
        node = convert(read_strided(x, column[e] * size * stride, stride, Q.size), Q.zero)
        node = convert(node * units, zero)
        part = convert(vectors(record, size, lanes)[0], zero) * lane(node, 0)
        for c in range(1, size):
            part = fma(
                part, convert(vectors(record, (c + 1) * size, lanes)[0], zero), lane(node, c)
            )
        total = fma(total, part, powers_of_two(vectors(record, 0, lanes)[0], zero))
    return total


@step
def _sum_row(
    Q: Records, rows: BlockRows, world: int, i: int, x: Span, stride: int, zero: float
) -> Vector:
    start, diagonal = numbers(rows.start, i), numbers(rows.diagonal, i)[0]
    left = sum_records(Q, rows, world, Reach(start[0], diagonal, i), x, stride, zero)
    right = sum_records(Q, rows, world, Reach(diagonal + 1, start[1], i + 1), x, stride, zero)
    return convert(left + right, Q.zero)


@kernel
def _product(
    worker: int,
    workers: int,
    rows: BlockRows,
    Q: Records,
    v: Vectors,
    rough: float | None,
    one: Lanes | None,
) -> None:
    """With a float32 zero for `rough`, sums are tried in that type first. `one` is the stride."""
    size, count = len(Q.size), len(rows.diagonal)
    position, end = share_of(v.worlds * count, worker, workers)
    while position < end:
        world, first, stop = rows_from(position, min(end, position + CHUNK_ROWS), count)
        for column in range(v.columns):
            system = open_system(v, world, column)
            x, stride = system.x, system.stride if one is None else len(one)
            for i in range(first, stop if system.gate else first):
                beside, magnitude = splat(Q.zero, Q.lanes), 0.0
                if rough is not None:
                    beside = _sum_row(Q, rows, world, i, x, stride, rough)
                    for r in range(size):
                        magnitude += abs(lane(beside, r))
                if not LEAST_ROUGH_SUM < magnitude < math.inf:
                    beside = _sum_row(Q, rows, world, i, x, stride, Q.zero)
                beside = beside * Q.units[world, size]
                own = convert(read_strided(x, i * size * stride, stride, Q.size), Q.zero)
                block = vectors(Q.diagonal, (world * count + i) * size * size, Q.size)
                for r in range(size):
                    row = convert(vectors(block, r * size, Q.size)[0], Q.zero)
                    store(system, i * size + r, lane(beside, r) + horizontal_sum(row * own))
        position += stop - first
