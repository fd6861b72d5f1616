"""The product with a quantized matrix. A block's column is one vector; a block row has one owner.

A vector is the next power of two above the block size, so it reads on into the next column. Those
lanes are never used.

The product is bound by its conversions, so x is first *staged*: scaled, and converted to the type
of the sums, once and not for each block. Where the product may be rough, that type is float32, and
a row is summed again in float64 only if its sum has left float32's range.
"""

from typing import NamedTuple

import numpy as np

from blocksolve._runtime.jit import inline, kernel
from blocksolve._runtime.memory import allocate
from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.storage.block_rows import BlockRows
from blocksolve.backends.cpu.llvm.blocks import padded, padded_lanes, trimmed
from blocksolve.backends.cpu.llvm.floats import convert, multiply_add, powers_of_two
from blocksolve.backends.cpu.llvm.spans import Span, numbers, prefetch, read_strided, vectors
from blocksolve.backends.cpu.llvm.vectors import (
    Lanes,
    Vector,
    absolute,
    exceeds,
    fma,
    lane,
    lanes_of,
    not_zero,
    splat,
)
from blocksolve.backends.cpu.runtime.matvec import (
    System,
    Vectors,
    as_vectors,
    open_system,
    store,
    zero_for,
)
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
from blocksolve.backends.protocols.iterative import Matvec, Packed

NANOSECONDS_PER_INTEGER, NANOSECONDS_TO_STAGE = 0.1, 0.5
LEAST_ROUGH_SUM = 2.0**-90  # so far above underflow that no term of a larger sum was lost to it
CHUNK_ROWS = 64  # block rows that several columns go through at a time, while they are in cache
# A row has so many instructions that a core cannot look past it, and would wait for memory at each.
# So it asks this far ahead for the records, for their entries of x, and for its own dense parts.
INTEGERS_AHEAD, ENTRIES_AHEAD, ROWS_AHEAD = 2048, 48, 12
LINE_INTEGERS, LINE_NUMBERS = 32, 8  # the least that a cache line holds


class Records(NamedTuple):
    """A `Packed` matrix, with what its kernels are specialised on."""

    integers: Array
    diagonal: Array
    scaling: Array
    size: Lanes
    lanes: Lanes
    zero: float  # of the type that sums are kept in


class Reach(NamedTuple):
    """Some of a row's blocks, all on one side of the diagonal."""

    begin: int
    end: int
    skipped: int  # the diagonal blocks before them, which have no record


def as_records(packed: Packed, matvec: Matvec, size: int) -> Records:
    return Records(*packed, lanes_of(size), padded_lanes(size), zero_for(matvec))


class CpuMultiplier:
    """See `Multiplier`."""

    def __init__(self, rows: BlockRows, rough: bool) -> None:
        self._rows, self._rough, self._room = rows, rough, np.empty(0, np.uint8)
        self._nodes = np.empty(len(rows.columns) - len(rows.diagonal), np.int32)
        _find_nodes(rows, self._nodes)

    def __call__(self, packed: Packed, matvec: Matvec) -> None:
        if not matvec.y.size:
            return
        Q, v = as_records(packed, matvec, self._rows.size), as_vectors(matvec)
        staged = self._workspace(matvec)
        workers = workers_for(NANOSECONDS_TO_STAGE * staged.size, staged.size)
        _stage(workers, Q, v, staged)
        numbers_read = (packed.records.size + 4 * packed.diagonal.size) * matvec.columns
        workers = workers_for(NANOSECONDS_PER_INTEGER * numbers_read, matvec.y.size)
        second_try = Q.zero if staged.itemsize < matvec.y.itemsize else None
        pieces = cut(matvec.worlds * len(self._rows.diagonal), workers)
        _product(workers, pieces, self._rows, self._nodes, Q, v, staged, second_try)

    def _workspace(self, matvec: Matvec) -> Array:
        """A row for each system. There is room for float64, which a residual needs."""
        if len(self._room) < 8 * matvec.x.size:
            self._room = allocate((8 * matvec.x.size,), self._room.dtype)
        narrow = matvec.b is None and (self._rough or matvec.y.itemsize == 4)
        room = self._room.view(np.float32 if narrow else np.float64)
        return room[: matvec.x.size].reshape(matvec.worlds * matvec.columns, -1)


@kernel
def _find_nodes(rows: BlockRows, nodes: Indices) -> None:
    """For each record, the first entry of x that it multiplies."""
    start, column, node = numbers(rows.start, 0), numbers(rows.columns, 0), numbers(nodes, 0)
    for i, diagonal in enumerate(rows.diagonal):
        for e in range(start[i], start[i + 1] - 1):
            node[e - i] = column[e + (e >= diagonal)] * rows.size


@parallel
def _stage(worker: int, workers: int, Q: Records, v: Vectors, staged: Array) -> None:
    """`staged` is `(systems, n)`, whatever the columns. Workers share out all worlds' nodes."""
    size = len(Q.size)
    count = staged.shape[1] // size
    position, end = share_of(v.worlds * count, worker, workers)
    while position < end:
        world, first, stop = rows_from(position, min(end, position + CHUNK_ROWS), count)
        scaling = _scaling(Q, world)
        for column in range(v.columns):
            system = open_system(v, world, column)
            nodes = vectors(staged, (world * v.columns + column) * count * size, Q.size)
            for i in range(first, stop if system.gate else first):
                node = padded(_node(Q, system.x, system.stride, i)) * scaling
                nodes[i] = trimmed(convert(node, staged.dtype.type(0)), Q.size)
        position += stop - first


@parallel
def _product(
    worker: int,
    workers: int,
    pieces: Pieces,
    rows: BlockRows,
    nodes: Indices,
    Q: Records,
    v: Vectors,
    staged: Array,
    second_try: float | None,
) -> None:
    """A worker owns the block rows of y in its pieces. See `Packed` for the records.

    `second_try` is a float64 zero, if sums in the type of `staged` may leave their range.
    """
    count, start, zero = len(rows.diagonal), numbers(rows.start, 0), staged.dtype.type(0)
    position, end = first_piece(pieces, worker)
    while position < end:
        world, first, stop = rows_from(position, min(end, position + CHUNK_ROWS), count)
        scale = type(Q.zero)(Q.scaling[world, len(Q.size)])
        for column in range(v.columns):
            system = open_system(v, world, column)
            x = numbers(staged, (world * v.columns + column) * staged.shape[1])
            for i in range(first, stop if system.gate else first):
                sums = _sum_staged(Q, nodes, world, start[i] - i, start[i + 1] - i - 1, x, zero)
                if second_try is not None and not _is_in_range(sums, Q.size, Q.lanes):
                    again = _sum_again(Q, rows, world, i, system)
                    _finish_row(Q, world * count + i, i, again, scale, system)
                else:
                    _finish_row(Q, world * count + i, i, sums, scale, system)
        position, end = rest_or_next(pieces, position + stop - first, end)


@inline
def _scaling(Q: Records, world: int) -> Vector:
    return convert(padded(vectors(Q.scaling, world * (len(Q.size) + 1), Q.size)[0]), Q.zero)


@inline
def _node(Q: Records, x: Span, stride: int, i: int) -> Vector:
    return convert(read_strided(x, i * len(Q.size) * stride, stride, Q.size), Q.zero)


@inline
def _add_block(Q: Records, total: Vector, place: int, node: Vector) -> Vector:
    """Add the record at `place` times a node's variables, which are already scaled."""
    size, lanes, like = len(Q.size), Q.lanes, lane(total, 0)
    record = numbers(Q.integers, place * size * (size + 1))
    part = convert(vectors(record, size, lanes)[0], like) * lane(node, 0)
    for c in range(1, size):
        part = fma(part, convert(vectors(record, (c + 1) * size, lanes)[0], like), lane(node, c))
    return fma(total, part, powers_of_two(vectors(record, 0, lanes)[0], like))


@inline
def _sum_staged(
    Q: Records, nodes: Indices, world: int, first: int, stop: int, x: Span, zero: float
) -> Vector:
    """A range of the world's records times x, short of the world's scale."""
    node, total = numbers(nodes, 0), splat(zero, Q.lanes)
    ahead, length = numbers(Q.integers, INTEGERS_AHEAD), len(Q.size) * (len(Q.size) + 1)
    for k in range(first, stop):
        place = world * len(nodes) + k
        for line in range(0, length, LINE_INTEGERS):
            prefetch(ahead, place * length + line)
        prefetch(x, node[k] + ENTRIES_AHEAD)
        total = _add_block(Q, total, place, read_strided(x, node[k], 1, Q.size))
    return total


@inline
def sum_records(
    Q: Records, rows: BlockRows, world: int, reach: Reach, x: Span, stride: int
) -> Vector:
    """Some blocks times an x that is not staged, short of the world's scale."""
    first = world * (len(rows.columns) - len(rows.diagonal)) - reach.skipped
    column, scaling, total = numbers(rows.columns, 0), _scaling(Q, world), splat(Q.zero, Q.lanes)
    for e in range(reach.begin, reach.end):
        total = _add_block(Q, total, first + e, padded(_node(Q, x, stride, column[e])) * scaling)
    return total


@inline
def _is_in_range(sums: Vector, size: Lanes, lanes: Lanes) -> bool:
    """Whether all sums are finite, and one is far from underflow."""
    used, magnitudes = (1 << len(size)) - 1, absolute(sums)
    finite = not_zero(sums - sums) & used == 0
    return finite & (exceeds(magnitudes, splat(np.float32(LEAST_ROUGH_SUM), lanes)) & used != 0)


@inline
def _sum_again(Q: Records, rows: BlockRows, world: int, i: int, system: System) -> Vector:
    start, diagonal = numbers(rows.start, i), numbers(rows.diagonal, i)[0]
    left, right = Reach(start[0], diagonal, i), Reach(diagonal + 1, start[1], i + 1)
    total = sum_records(Q, rows, world, left, system.x, system.stride)
    return total + sum_records(Q, rows, world, right, system.x, system.stride)


@inline
def _finish_row(
    Q: Records, place: int, i: int, beside: Vector, scale: float, system: System
) -> None:
    """Store `scale · beside` plus the product with the diagonal block at `place`.

    Lanes are widened one by one. A single 512-bit instruction would close one of an Intel core's
    three vector ports to the sums around it.
    """
    size = len(Q.size)
    block, own = numbers(Q.diagonal, place * size * size), _node(Q, system.x, system.stride, i)
    for line in range(0, size * size, LINE_NUMBERS):
        prefetch(block, ROWS_AHEAD * size * size + line)
    prefetch(system.x, (i + ROWS_AHEAD) * size * system.stride)
    prefetch(system.y, (i + ROWS_AHEAD) * size * system.stride)
    for r in range(size):
        total = type(scale)(lane(beside, r)) * scale
        for c in range(size):
            total = multiply_add(total, block[r * size + c], lane(own, c))
        store(system, i * size + r, total)
