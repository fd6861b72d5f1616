"""The product with a quantized matrix. A block's column is one vector; a block row has one owner.

A vector is the next power of two above the block size, so it reads on into the next column. Those
lanes are never used.
"""

from typing import NamedTuple

from blocksolve._jit import kernel, step
from blocksolve.analysis.block_rows import BlockRows
from blocksolve.backends.cpu import threads
from blocksolve.backends.cpu.flow import (
    Vectors,
    as_vectors,
    open_system,
    rows_from,
    store,
    zero_for,
)
from blocksolve.backends.cpu.simd import (
    Lanes,
    Vector,
    convert,
    fma,
    lane,
    lanes_of,
    powers_of_two,
    splat,
)
from blocksolve.backends.cpu.spans import Span, numbers, vectors
from blocksolve.backends.cpu.threads import share_of
from blocksolve.backends.iterative_protocol import Flow, Packed
from blocksolve.backends.protocol import Array

NANOSECONDS_PER_INTEGER = 0.2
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


def quantized_product(rows: BlockRows, packed: Packed, flow: Flow) -> None:
    if flow.y.size:
        numbers_read = (packed.records.size + 4 * packed.diagonal.size) * flow.columns
        workers = threads.workers_for(NANOSECONDS_PER_INTEGER * numbers_read, flow.y.size)
        threads.run(_product, workers, rows, as_records(packed, flow, rows.size), as_vectors(flow))


@step
def sum_records(
    Q: Records, rows: BlockRows, world: int, reach: Reach, x: Span, stride: int
) -> Vector:
    """The blocks times x, short of the world's unit."""
    size, lanes, zero = len(Q.size), Q.lanes, Q.zero
    first = world * (len(rows.columns) - len(rows.diagonal)) - reach.skipped
    column, unit = numbers(rows.columns, 0), numbers(Q.units, world * (size + 1))
    total = splat(zero, lanes)
    for e in range(reach.begin, reach.end):
        record = numbers(Q.integers, (first + e) * size * (size + 1))
        node = numbers(x, column[e] * size * stride)
        part = convert(vectors(record, size, lanes)[0], zero) * (node[0] * type(zero)(unit[0]))
        for c in range(1, size):
            integers = convert(vectors(record, (c + 1) * size, lanes)[0], zero)
            part = fma(part, integers, node[c * stride] * type(zero)(unit[c]))
        total = fma(total, part, powers_of_two(vectors(record, 0, lanes)[0], zero))
    return total


@kernel
def _product(worker: int, workers: int, rows: BlockRows, Q: Records, v: Vectors) -> None:
    size, count = len(Q.size), len(rows.diagonal)
    start, diagonal = numbers(rows.start, 0), numbers(rows.diagonal, 0)
    position, end = share_of(v.worlds * count, worker, workers)
    while position < end:
        world, first, stop = rows_from(position, min(end, position + CHUNK_ROWS), count)
        for column in range(v.columns):
            system = open_system(v, world, column)
            x, stride = system.x, system.stride
            for i in range(first, stop if system.gate else first):
                left = sum_records(Q, rows, world, Reach(start[i], diagonal[i], i), x, stride)
                right = Reach(diagonal[i] + 1, start[i + 1], i + 1)
                beside = (left + sum_records(Q, rows, world, right, x, stride)) * Q.units[
                    world, size
                ]
                block = numbers(Q.diagonal, (world * count + i) * size * size)
                for r in range(size):
                    total = lane(beside, r)
                    for c in range(size):
                        total += type(Q.zero)(block[r * size + c]) * x[(i * size + c) * stride]
                    store(system, i * size + r, total)
        position += stop - first
