"""The products of a multigrid cycle. A block's column is one vector, and a block row has one owner.

A vector is the next power of two above the block's height. Its further lanes are never used.
"""

from typing import NamedTuple

import numpy as np

from blocksolve._runtime.jit import inline
from blocksolve.analysis.indexing import Indices
from blocksolve.backends.cpu.llvm.blocks import padded_lanes
from blocksolve.backends.cpu.llvm.floats import convert
from blocksolve.backends.cpu.llvm.spans import Span, numbers, prefetch, short_loop, vectors
from blocksolve.backends.cpu.llvm.vectors import Lanes, Vector, fma, lane, lanes_of, splat
from blocksolve.backends.cpu.runtime.arrays import as_input
from blocksolve.backends.cpu.runtime.matvec import Vectors, as_vectors, open_system
from blocksolve.backends.cpu.runtime.scheduler import parallel
from blocksolve.backends.cpu.runtime.shares import (
    Pieces,
    cut,
    first_piece,
    rest_or_next,
    rows_from,
    share_of,
)
from blocksolve.backends.cpu.runtime.threads import workers_for
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.iterative import Matvec
from blocksolve.backends.protocols.multigrid import Blocks, Sum

NANOSECONDS_PER_ENTRY = 0.5
# Several columns go through this many block rows at a time, while those are in cache.
CHUNK_ROWS = 256
# The hardware alone keeps too few lines in flight to reach the bandwidth of one core.
NUMBERS_AHEAD, LINE_NUMBERS = 512, 16
_ABSENT = as_input(np.empty(0))


class _Shape(NamedTuple):
    height: Lanes
    width: Lanes
    lanes: Lanes


def optional(array: Array | None) -> Array:
    """A float64 input that is empty if it is absent, so that both have one kernel."""
    return _ABSENT if array is None else as_input(array)


def combine(M: Blocks, weights: Array | None, terms: Sum, matvec: Matvec) -> None:
    rows = matvec.y.size // (matvec.columns * M.height)
    entries = M.values.size * matvec.columns + matvec.y.size
    workers = workers_for(NANOSECONDS_PER_ENTRY * entries, rows)
    terms = terms._replace(first=optional(terms.first), second=optional(terms.second))
    matrix = as_input(M.start), as_input(M.columns), M.values, optional(weights)
    shape = _Shape(lanes_of(M.height), lanes_of(M.width), padded_lanes(M.height))
    _combine(workers, cut(rows, workers), *matrix, terms, as_vectors(matvec), shape)


def transform(inverse: Array, weights: Array | None, matvec: Matvec) -> None:
    workers = workers_for(3 * NANOSECONDS_PER_ENTRY * inverse.size * matvec.columns, matvec.y.size)
    size = lanes_of(inverse.shape[-1])
    _transform(workers, inverse.ravel(), optional(weights), as_vectors(matvec), size)


@parallel
def _combine(
    worker: int,
    workers: int,
    pieces: Pieces,
    start: Indices,
    indices: Indices,
    values: Array,
    weights: Array,
    terms: Sum,
    v: Vectors,
    shape: _Shape,
) -> None:
    """A worker owns the block rows of y in its pieces."""
    rows, pointer, index = len(start) - 1, numbers(start, 0), numbers(indices, 0)
    height, width = len(shape.height), len(shape.width)
    position, end = first_piece(pieces, worker)
    while position < end:
        world, first, stop = rows_from(position, min(end, position + CHUNK_ROWS), rows)
        blocks = numbers(values, world * len(indices) * height * width)
        scale = terms.scale * weights[world] if len(weights) else terms.scale
        for column in range(v.columns):
            system, origin = open_system(v, world, column), world * rows * height * v.columns
            one, two = numbers(terms.first, origin + column), numbers(terms.second, origin + column)
            for i in range(first, stop if system.gate else first):
                row = pointer[i], pointer[i + 1]
                total = _sum_row(blocks, index, row, system.x, system.stride, shape) * scale
                for r in range(height):
                    at, entry = (i * height + r) * system.stride, lane(total, r)
                    if len(terms.first):
                        entry += terms.first_scale * one[at]
                    if len(terms.second):
                        entry += terms.second_scale * two[at]
                    system.y[at] = entry
        position, end = rest_or_next(pieces, position + stop - first, end)


@inline
def _sum_row(
    blocks: Span, index: Span, row: tuple[int, int], x: Span, stride: int, shape: _Shape
) -> Vector:
    height, width, total = len(shape.height), len(shape.width), splat(0.0, shape.lanes)
    for e in range(row[0], row[1]):
        short_loop()
        block, node = numbers(blocks, e * height * width), numbers(x, index[e] * width * stride)
        if width == 1:
            total = fma(total, convert(vectors(block, 0, shape.lanes)[0], 0.0), node[0])
            continue
        for line in range(0, height * width, LINE_NUMBERS):
            prefetch(block, NUMBERS_AHEAD + line)
        part = convert(vectors(block, 0, shape.lanes)[0], 0.0) * node[0]
        for c in range(1, width):
            entries = convert(vectors(block, c * height, shape.lanes)[0], 0.0)
            part = fma(part, entries, node[c * stride])
        total = total + part
    return total


@parallel
def _transform(
    worker: int, workers: int, inverse: Array, weights: Array, v: Vectors, lanes: Lanes
) -> None:
    """A worker owns a range of all worlds' nodes, and their rows of y."""
    size = len(lanes)
    nodes = len(inverse) // (v.worlds * size * size)
    down, across = (1, size) if len(weights) else (size, 1)
    position, end = share_of(v.worlds * nodes, worker, workers)
    while position < end:
        world, first, stop = rows_from(position, end, nodes)
        weight = weights[world] if len(weights) else 1.0
        for column in range(v.columns):
            system = open_system(v, world, column)
            for i in range(first, stop if system.gate else first):
                block = numbers(inverse, (world * nodes + i) * size * size)
                for r in range(size):
                    total = 0.0
                    for c in range(size):
                        entry = system.x[(i * size + c) * system.stride]
                        total += block[r * down + c * across] * entry
                    system.y[(i * size + r) * system.stride] = weight * total
        position += stop - first
