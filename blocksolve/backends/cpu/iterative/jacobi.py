"""Inverses of diagonal blocks, and products with them. A block has one owner."""

import math

import numpy as np

from blocksolve._runtime.jit import inline
from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.storage.block_rows import BlockDiagonal
from blocksolve.backends.cpu.iterative.streaming import LINE_NUMBERS, prefetch_ahead
from blocksolve.backends.cpu.llvm.atomics import atomic_min
from blocksolve.backends.cpu.llvm.floats import exponent_of, multiply_add, power_of_two
from blocksolve.backends.cpu.llvm.spans import Span, numbers, prefetch
from blocksolve.backends.cpu.llvm.vectors import Lanes
from blocksolve.backends.cpu.runtime.arrays import as_input
from blocksolve.backends.cpu.runtime.matvec import Vectors, as_vectors, open_system, unrolled
from blocksolve.backends.cpu.runtime.scheduler import parallel
from blocksolve.backends.cpu.runtime.shares import rows_from, share_of
from blocksolve.backends.cpu.runtime.threads import workers_for
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.direct import Failures
from blocksolve.backends.protocols.iterative import SINGULAR_EPSILONS, Matvec

NANOSECONDS_TO_INVERT, NANOSECONDS_TO_MULTIPLY = 10, 0.7  # for each entry
BLOCKS_AHEAD = 8  # blocks that lie far apart in their matrix are prefetched this early


def singular_limit(dtype: DType) -> float:
    return 1 / (SINGULAR_EPSILONS * float(np.finfo(dtype).eps))


def invert_blocks(
    tables: BlockDiagonal, blocks: Array, inverse: Array, pivots: Array, failures: Failures
) -> None:
    workers = workers_for(NANOSECONDS_TO_INVERT * inverse.size, pivots.size)
    arrays = as_input(blocks), inverse.ravel(), pivots, failures.lowest
    lanes = unrolled(_common_size(tables))
    _invert_blocks(workers, tables, *arrays, singular_limit(blocks.dtype), lanes)


def multiply_blocks(
    tables: BlockDiagonal, blocks: Array, matvec: Matvec, transpose: bool = False
) -> None:
    workers = workers_for(NANOSECONDS_TO_MULTIPLY * blocks.size * matvec.columns, matvec.y.size)
    arrays = as_input(blocks), as_vectors(matvec)
    _multiply_blocks(workers, tables, *arrays, unrolled(_common_size(tables)), transpose or None)


def _common_size(tables: BlockDiagonal) -> int:
    """0 if the sizes differ, for then their squares add up to more than those of equal ones."""
    count, n, entries = len(tables.first) - 1, tables.first.item(-1), tables.start.item(-1)
    return n // count if n * n == count * entries else 0


@parallel
def _invert_blocks(
    worker: int,
    workers: int,
    tables: BlockDiagonal,
    blocks: Array,
    inverse: Array,
    pivots: Indices,
    lowest: Indices,
    limit: float,
    lanes: Lanes,
) -> None:
    """A worker owns a range of all worlds' blocks, and their rows of `pivots`.

    Block `k` goes from `tables.source[k]` to `tables.start[k]`, both row after row.
    """
    first, start, count = numbers(tables.first, 0), numbers(tables.start, 0), len(tables.first) - 1
    source, (begin, end) = numbers(tables.source, 0), share_of(len(lowest) * count, worker, workers)
    for job in range(begin, end):
        world, k = divmod(job, count)
        A = numbers(blocks, len(blocks) // len(lowest) * world)
        size = len(lanes) or first[k + 1] - first[k]
        for line in range(0, len(lanes) ** 2 + LINE_NUMBERS - 1, LINE_NUMBERS):
            prefetch(A, source[min(k + BLOCKS_AHEAD, count - 1)] + line)
        inverted = numbers(inverse, world * start[count] + start[k])
        swaps = numbers(pivots, world * first[count] + first[k])
        failed = invert(numbers(A, source[k]), inverted, size, swaps, limit)
        if failed >= 0:
            atomic_min(lowest, world, first[k] + failed)


@inline
def invert(block: Span, inverse: Span, size: int, swaps: Span, limit: float) -> int:
    """Gauss-Jordan elimination with scaled partial pivoting. Return the row that failed, or -1."""
    for j in range(size):
        largest = 0.0
        for i in range(size):
            inverse[i * size + j] = block[i * size + j]
            largest = max(largest, abs(block[i * size + j]))
        # Until its turn, a column's swap holds the exponent that scales it to about 1.
        swaps[j] = max(-exponent_of(largest), -1022)
    for k in range(size):
        swaps[k] = _choose_pivot(inverse, size, k, swaps)
        top, other = numbers(inverse, k * size), numbers(inverse, swaps[k] * size)
        pivot = other[k]
        if not 0 < abs(pivot) < math.inf:
            return k
        other[k] = 1
        for j in range(size):
            entry = other[j]
            other[j] = top[j]
            top[j] = entry / pivot
        for i in range(size):
            if i != k:
                row = numbers(inverse, i * size)
                multiple, row[k] = row[k], 0
                for j in range(size):
                    row[j] = row[j] - multiple * top[j]
    for k in range(size - 1, -1, -1):
        for i in range(size):
            row = numbers(inverse, i * size)
            row[k], row[swaps[k]] = row[swaps[k]], row[k]
    for i in range(size - 1, -1, -1):
        cancellation = 0.0
        for j in range(size):
            cancellation += abs(inverse[i * size + j] * block[j * size + i])
        if not cancellation < limit:
            return i
    return -1


@inline
def _choose_pivot(matrix: Span, size: int, k: int, shifts: Span) -> int:
    """The row whose entry in column k is largest beside the rest of it that is not eliminated."""
    chosen, best = k, 0.0
    for i in range(k, size):
        largest = 0.0
        for j in range(k, size):
            largest = max(largest, abs(matrix[i * size + j]) * power_of_two(shifts[j]))
        entry = abs(matrix[i * size + k]) * power_of_two(shifts[k])
        if entry > best * largest:
            chosen, best = i, entry / largest
    return chosen


@parallel
def _multiply_blocks(
    worker: int,
    workers: int,
    tables: BlockDiagonal,
    blocks: Array,
    v: Vectors,
    lanes: Lanes,
    transpose: bool | None,
) -> None:
    """A worker owns a range of all worlds' blocks, and their rows of y.

    With `lanes`, all blocks have that size, and their places follow without the tables.
    `transpose` is true or None, so that each is compiled by itself.
    """
    first, start, count = numbers(tables.first, 0), numbers(tables.start, 0), len(tables.first) - 1
    position, end = share_of(v.worlds * count, worker, workers)
    while position < end:
        world, begin, stop = rows_from(position, end, count)
        for column in range(v.columns):
            system, own = open_system(v, world, column), numbers(blocks, world * start[count])
            for k in range(begin, stop if system.gate else begin):
                size = len(lanes) or first[k + 1] - first[k]
                row, entry = (k * size, k * size * size) if len(lanes) else (first[k], start[k])
                block, at = numbers(own, entry), row * system.stride
                x, y = numbers(system.x, at), numbers(system.y, at)
                if len(lanes) > 3:
                    prefetch_ahead(block, size * size)
                _multiply(block, size, x, y, system.stride, transpose is not None)
        position += stop - begin


@inline
def _multiply(block: Span, size: int, x: Span, y: Span, stride: int, transpose: bool) -> None:
    down, across = (1, size) if transpose else (size, 1)
    for r in range(size):
        total = block[r * down] * x[0]
        for c in range(1, size):
            total = multiply_add(total, block[r * down + c * across], x[c * stride])
        y[r * stride] = total
