"""From a level's Â and modes to its prolongator, and to the next level's matrix and modes.

What has an entry for each mode is one vector. In sums it is padded to a power of two.
"""

import math
from typing import NamedTuple

import numpy as np

from blocksolve._runtime.jit import inline
from blocksolve.analysis.indexing import lengths
from blocksolve.backends.cpu.llvm.blocks import padded, padded_lanes, trimmed
from blocksolve.backends.cpu.llvm.floats import convert
from blocksolve.backends.cpu.llvm.spans import Span, later, numbers, short_loop, vectors
from blocksolve.backends.cpu.llvm.vectors import (
    Lanes,
    Vector,
    fma,
    fms,
    keep,
    lane,
    splat,
)
from blocksolve.backends.cpu.multigrid.scaling import Level, as_level, blocks_of, workers_on
from blocksolve.backends.cpu.runtime.arrays import Scratch, own_row
from blocksolve.backends.cpu.runtime.scheduler import parallel
from blocksolve.backends.cpu.runtime.shares import rows_from, share_of
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.multigrid import (
    DAMPING,
    DEPENDENT_SHARE,
    HELD_ROW,
    Aggregates,
    Exact,
    Transfer,
)


class _Room(NamedTuple):
    """A row of each for each worker. They are zero between calls."""

    places: Array  # by aggregate: 1 + its place in the row at hand
    marks: Array  # by node: the same
    reached: Array  # the nodes that are marked
    sums: Array  # a block for each of them, or for each in a row of P
    totals: Array  # a block for each in a coarse row


class Coarsener:
    """See `Multigrid.coarsener`."""

    def __init__(
        self, A: Exact, aggregates: Aggregates, transfer: Transfer, weights: Array, coarse: Exact
    ) -> None:
        self._A, self._level, self._coarse = A, as_level(A), as_level(coarse)
        self._aggregates, self._transfer, self._weights = aggregates, transfer, weights
        self._lanes, longest = padded_lanes(coarse.size), int(lengths(coarse.start).max())
        blocks = max(transfer.widest, longest) * A.size, longest * coarse.size
        self._scratch = (
            *(Scratch(length, np.int32) for length in (coarse.nodes, A.nodes, transfer.widest + 1)),
            *(Scratch(rows * len(self._lanes), np.float64) for rows in blocks),
        )

    def __call__(self) -> None:
        workers, A, coarse = workers_on(self._A), self._level, self._coarse
        room = _Room(*(scratch.rows(workers) for scratch in self._scratch))
        _orthogonalize(workers, A, self._aggregates, coarse.size)
        shared = self._transfer, self._weights, room, self._lanes
        _smooth(workers, A, self._aggregates, coarse.size, *shared)
        _galerkin(workers, A, coarse, *shared)


@parallel
def _orthogonalize(worker: int, workers: int, A: Level, groups: Aggregates, modes: Lanes) -> None:
    """A worker owns a range of all worlds' aggregates, and their members' rows of `relaxed`."""
    size, count, aggregates = len(A.size), len(modes), len(groups.start) - 1
    start, members = numbers(groups.start, 0), numbers(groups.members, 0)
    for job in range(*share_of(A.worlds * aggregates, worker, workers)):
        world, aggregate = divmod(job, aggregates)
        origin, blocks = world * A.nodes * size * count, blocks_of(A, A.values, world)
        given, relaxed = (
            vectors(groups.modes, origin, modes),
            vectors(groups.relaxed, origin, modes),
        )
        R = vectors(groups.triangles, job * count * count, modes)
        for c in range(count):
            R[c] = splat(0.0, modes)
        for member in range(start[aggregate], start[aggregate + 1]):
            i = members[member]
            for r in range(size):
                relaxed[i * size + r] = row = _relaxed_row(A, blocks, given, i, r, modes)
                _rotate_in(R, row, modes)
        for c in range(count):
            square = 0.0
            for r in range(c + 1):
                square += lane(R[r], c) ** 2
            if lane(R[c], c) <= DEPENDENT_SHARE * math.sqrt(square):
                rest, R[c] = keep(R[c], c + 1, count), splat(0.0, modes)
                _rotate_in(R, rest, modes)
        inverse = vectors(groups.inverses, job * count * count, modes)
        for r in range(count - 1, -1, -1):
            row = keep(splat(1.0, modes), r, r + 1)
            for m in range(r + 1, count):
                row = fms(row, inverse[m], lane(R[r], m))
            inverse[r] = row / lane(R[r], r) if lane(R[r], r) != 0 else splat(0.0, modes)


@inline
def _relaxed_row(A: Level, blocks: Span, given: Span, i: int, r: int, modes: Lanes) -> Vector:
    size, start, columns = len(A.size), numbers(A.start, i), numbers(A.columns, 0)
    total = 0.0
    for e in range(start[0], start[1]):
        if columns[e] != i:
            for c in range(size):
                total += abs(blocks[(e * size + r) * size + c])
        if total >= HELD_ROW:
            return given[i * size + r]
    row = splat(0.0, modes)
    for e in range(start[0], start[1]):
        for c in range(size if columns[e] != i else 0):
            row = fms(row, given[columns[e] * size + c], blocks[(e * size + r) * size + c])
    return row


@inline
def _rotate_in(R: Span, row: Vector, modes: Lanes) -> None:
    """Make R that of a matrix with one more row."""
    for c in range(len(modes)):
        pivot, entry = lane(R[c], c), lane(row, c)
        length = math.sqrt(pivot * pivot + entry * entry)
        if length != 0 and entry != 0:
            cosine, sine, top = pivot / length, entry / length, R[c]
            R[c] = fma(top * cosine, row, sine)
            row = keep(fms(row * cosine, top, sine), c + 1, len(modes))


@parallel
def _smooth(
    worker: int,
    workers: int,
    A: Level,
    groups: Aggregates,
    modes: Lanes,
    transfer: Transfer,
    weights: Array,
    room: _Room,
    lanes: Lanes,
) -> None:
    """A worker owns a range of all worlds' nodes, their blocks of P, and their transposes."""
    P, size, count = transfer.prolongator, len(A.size), len(modes)
    start, columns, of_node = numbers(A.start, 0), numbers(A.columns, 0), numbers(groups.of_node, 0)
    pointer, index, place = numbers(P.start, 0), numbers(P.columns, 0), numbers(transfer.place, 0)
    places = numbers(own_row(room.places, worker), 1)  # so that a node with no aggregate finds 0
    sums, area = vectors(own_row(room.sums, worker), 0, lanes), size * count
    position, end = share_of(A.worlds * A.nodes, worker, workers)
    while position < end:
        world, first, stop = rows_from(position, end, A.nodes)
        blocks, damping = blocks_of(A, A.values, world), DAMPING * weights[world]
        B = vectors(groups.relaxed, world * A.nodes * area, modes)
        inverses = vectors(groups.inverses, world * (len(groups.start) - 1) * count * count, modes)
        by_column = numbers(P.values, world * len(P.columns) * area)
        by_row = vectors(transfer.restrictor.values, world * len(P.columns) * area, modes)
        for i in range(first, stop):
            if of_node[i] < 0:
                continue
            begin, length = pointer[i], pointer[i + 1] - pointer[i]
            for k in range(length):
                short_loop()
                places[index[begin + k]] = k + 1
            own = places[of_node[i]]
            for r in range(size):
                sums[(own - 1) * size + r] = padded(B[i * size + r])
            for e in range(start[i], start[i + 1]):
                j = columns[e]
                found = places[of_node[j]]
                block = later(sums, ((found if found else own) - 1) * size)
                for r in range(size):
                    part = padded(B[j * size]) * blocks[(e * size + r) * size]
                    for c in range(1, size):
                        part = fma(part, padded(B[j * size + c]), blocks[(e * size + r) * size + c])
                    block[r] = fms(block[r], part, damping)
            for k in range(length):
                short_loop()
                e, inverse = begin + k, later(inverses, index[begin + k] * count)
                places[index[e]] = 0
                for r in range(size):
                    row, smoothed = splat(0.0, lanes), numbers(sums, (k * size + r) * len(lanes))
                    for c in range(count):
                        row = fma(row, padded(inverse[c]), smoothed[c])
                    sums[k * size + r], short = splat(0.0, lanes), convert(row, np.float32(0))
                    by_row[place[e] * size + r] = trimmed(short, modes)
                    for c in range(count):
                        by_column[e * area + c * size + r] = lane(short, c)
        position += stop - first


@parallel
def _galerkin(
    worker: int,
    workers: int,
    A: Level,
    coarse: Level,
    transfer: Transfer,
    weights: Array,
    room: _Room,
    lanes: Lanes,
) -> None:
    """A worker owns a range of all worlds' coarse nodes. It holds one row of Pᵀ Â at a time."""
    count, start, columns = len(coarse.size), numbers(coarse.start, 0), numbers(coarse.columns, 0)
    places, totals = own_row(room.places, worker), vectors(own_row(room.totals, worker), 0, lanes)
    for job in range(*share_of(A.worlds * coarse.nodes, worker, workers)):
        world, node = divmod(job, coarse.nodes)
        begin, length = start[node], start[node + 1] - start[node]
        for k in range(length):
            places[columns[begin + k]] = k
        reached = _restrict_row(A, transfer, world, node, room, worker, coarse.size, lanes)
        _prolong_row(A, transfer, world, node, reached, room, worker, coarse.size, lanes)
        out = blocks_of(coarse, coarse.values, world)
        for k in range(length):
            e, mirror = begin + k, numbers(coarse.mirror, begin)[k]
            for r in range(count):
                row, totals[k * count + r] = (
                    totals[k * count + r] * weights[world],
                    splat(0.0, lanes),
                )
                if columns[e] <= node:
                    vectors(out, 0, coarse.size)[e * count + r] = trimmed(row, coarse.size)
                for c in range(count if columns[e] < node else 0):
                    out[(mirror * count + c) * count + r] = lane(row, c)
            places[columns[e]] = 0


@inline
def _restrict_row(
    A: Level,
    transfer: Transfer,
    world: int,
    node: int,
    room: _Room,
    worker: int,
    modes: Lanes,
    lanes: Lanes,
) -> int:
    """Put a row of Pᵀ Â in `sums`, column after column. Return the number of its blocks."""
    R, size, count = transfer.restrictor, len(A.size), len(modes)
    start, columns, index = numbers(A.start, 0), numbers(A.columns, 0), numbers(R.columns, 0)
    marks, reached = own_row(room.marks, worker), own_row(room.reached, worker)
    sums, blocks = vectors(own_row(room.sums, worker), 0, lanes), blocks_of(A, A.values, world)
    length, row = 0, numbers(R.start, node)
    for entry in range(row[0], row[1]):
        left, i = numbers(R.values, (world * len(R.columns) + entry) * size * count), index[entry]
        for e in range(start[i], start[i + 1]):
            short_loop()
            j = reached[length] = columns[e]
            mark = marks[j]
            length += mark == 0
            mark = marks[j] = mark + length * (mark == 0)  # a branch would be mispredicted
            for c in range(size):
                total = sums[(mark - 1) * size + c]
                for m in range(size):
                    column = convert(vectors(left, m * count, lanes)[0], 0.0)
                    total = fma(total, column, blocks[(e * size + m) * size + c])
                sums[(mark - 1) * size + c] = total
    return length


@inline
def _prolong_row(
    A: Level,
    transfer: Transfer,
    world: int,
    node: int,
    length: int,
    room: _Room,
    worker: int,
    modes: Lanes,
    lanes: Lanes,
) -> None:
    """Multiply that row by P into `totals`, row after row, and clear it.

    Blocks right of the diagonal are not needed. For single numbers, skipping them costs more.
    """
    P, size, count = transfer.prolongator, len(A.size), len(modes)
    pointer, index, place = numbers(P.start, 0), numbers(P.columns, 0), numbers(transfer.place, 0)
    marks, reached = own_row(room.marks, worker), own_row(room.reached, worker)
    places, totals = own_row(room.places, worker), vectors(own_row(room.totals, worker), 0, lanes)
    values = transfer.restrictor.values if count > 1 else P.values
    blocks = numbers(values, world * len(P.columns) * size * count)
    for k in range(length):
        j, left = reached[k], numbers(own_row(room.sums, worker), k * size * len(lanes))
        for e in range(pointer[j], pointer[j + 1]):
            short_loop()
            if count == 1 or index[e] <= node:
                right = numbers(blocks, (place[e] if count > 1 else e) * size * count)
                block = later(totals, places[index[e]] * count)
                for r in range(count):
                    total = block[r]
                    for m in range(size):
                        row = convert(vectors(right, m * count, lanes)[0], 0.0)
                        total = fma(total, row, left[m * len(lanes) + r])
                    block[r] = total
        marks[j] = 0
        for m in range(size):
            vectors(left, 0, lanes)[m] = splat(0.0, lanes)
