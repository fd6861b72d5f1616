"""Incomplete factors with no fill, and the two triangular sweeps that apply them.

A block row has one owner, which reads only rows that are finished, so any order that respects the
levels gives the bits of the sequential one. A thread with a world to itself takes its rows in their
natural order. Threads that share a world take pieces of each level by ticket, and start a piece
when the count of finished rows shows that all earlier levels are done.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from blocksolve._runtime.jit import inline, kernel
from blocksolve.analysis.indexing import Indices, arange, group_by, offsets, ranges
from blocksolve.analysis.storage.block_rows import BlockRows
from blocksolve.backends.cpu.iterative.jacobi import invert, singular_limit
from blocksolve.backends.cpu.llvm.atomics import atomic_add, atomic_min
from blocksolve.backends.cpu.llvm.spans import Span, numbers
from blocksolve.backends.cpu.llvm.vectors import Lanes, lane, lanes_of
from blocksolve.backends.cpu.quantized.product import Reach, Records, as_records, sum_records
from blocksolve.backends.cpu.runtime import threads
from blocksolve.backends.cpu.runtime.arrays import Scratch, as_input
from blocksolve.backends.cpu.runtime.matvec import Vectors, as_vectors, open_system
from blocksolve.backends.cpu.runtime.scheduler import new_board, parallel, wait_for
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import Failures
from blocksolve.backends.protocols.iterative import Matvec, Packed

NANOSECONDS_TO_SWEEP, NANOSECONDS_TO_FACTOR = 1, 4  # for each value
LONG_ROW, SHORTEST_LEAP = 128, 32  # in blocks. A mesh's rows are shorter, and quicker to walk
# Adjacent rows that each need the one before form a *run*, such as a line of a grid. Levels of
# runs read memory in long stretches, where levels of rows would jump at every row. Runs are cut
# at this length, so that the next line can start before this one ends.
LONGEST_RUN = 64
# A piece of a level has about this many values: some microseconds, beside a wait of a tenth of one.
PIECE_VALUES = 8192


class _Order(NamedTuple):
    """The rows of a sweep, in pieces."""

    rows: Indices
    start: Indices  # by piece
    needs: Indices  # by piece: how many rows must be finished first


class CpuSweeper:
    """See `Sweeper`."""

    def __init__(self, rows: BlockRows, worlds: int) -> None:
        self._rows, self._worlds = rows, worlds
        count, size = len(rows.diagonal), rows.size
        self._values = len(rows.columns) * size**2
        self._natural = _natural_order(count, True), _natural_order(count, False)
        self._shared, self._width = self._natural, worlds
        if self._values * NANOSECONDS_TO_SWEEP > threads.NANOSECONDS_PER_WORKER:
            self._shared = _shared_order(rows, True), _shared_order(rows, False)
            # No more threads can work on a world than its levels have pieces.
            self._width *= min(
                len(order.needs) // len(np.unique(order.needs)) for order in self._shared
            )
        self._counters = np.zeros(worlds + 1, np.int64)  # finished rows by world, then the ticket
        self._board = new_board()
        self._swaps = Scratch(size, np.int32)
        self._scratch = Scratch(size**2, np.float64)

    def factor(self, values: Array, inverse: Array, failures: Failures, eliminate: bool) -> None:
        workers, (order, _) = self._share(NANOSECONDS_TO_FACTOR)
        scratch = self._scratch.rows(workers), self._swaps.rows(workers)
        arrays = values.ravel(), inverse.ravel(), *scratch
        checks = failures.lowest, singular_limit(values.dtype)
        self._run(_factor, workers, order, *arrays, *checks, eliminate)

    def apply(self, blocks: Array | Packed, inverse: Array, matvec: Matvec) -> None:
        workers, orders = self._share(NANOSECONDS_TO_SWEEP * matvec.columns)
        size = self._rows.size
        quantized = isinstance(blocks, Packed)
        source = (None, as_records(blocks, matvec, size)) if quantized else (as_input(blocks), None)
        arrays = *source, as_input(inverse), as_vectors(matvec), self._scratch.rows(workers)
        for order, forward in zip(orders, (True, False), strict=True):
            self._run(_sweep, workers, order, *arrays, lanes_of(size), forward)

    def _share(self, nanoseconds: float) -> tuple[int, tuple[_Order, _Order]]:
        workers = threads.workers_for(nanoseconds * self._values * self._worlds, self._width)
        return workers, self._natural if self._worlds >= workers else self._shared

    def _run(self, kernel: Any, workers: int, order: _Order, *arguments: Any) -> None:
        self._counters.fill(0)
        board = self._board
        kernel(workers, self._rows, order, board, self._counters, *arguments, board=board)


def _natural_order(count: int, forward: bool) -> _Order:
    rows = arange(count) if forward else arange(count)[::-1].copy()
    return _Order(rows, np.array([0, count], np.int32), np.zeros(1, np.int32))


def _shared_order(rows: BlockRows, forward: bool) -> _Order:
    """Pieces that are made of whole runs of one level. There is at least one row."""
    count = len(rows.diagonal)
    turns = _natural_order(count, forward).rows
    run_start, level = np.empty(count + 1, np.int32), np.zeros(count, np.int32)
    run_start = run_start[: _find_runs(rows, turns, run_start, level) + 1]
    run_level = level[turns[run_start[:-1]]]
    level_start, runs = group_by(run_level, int(run_level.max()) + 1)

    lengths = np.diff(run_start)[runs]
    position = offsets(lengths)
    needs = position[level_start[run_level[runs]]]
    piece_rows = max(1, PIECE_VALUES * count // (len(rows.columns) * rows.size**2))
    piece = (position[:-1] - needs) // piece_rows
    opens = np.append(True, (np.diff(piece) != 0) | (np.diff(needs) != 0))
    start = np.append(position[:-1][opens], position[-1])
    return _Order(turns[ranges(run_start[runs], lengths)], start, needs[opens])


@kernel
def _find_runs(rows: BlockRows, turns: Indices, run_start: Indices, level: Indices) -> int:
    """Cut the turns into runs, give each row its run's level, and count the runs."""
    runs, sign = 0, 1 if turns[0] == 0 else -1
    for turn in range(len(turns)):
        i = turns[turn]
        beside = rows.diagonal[i] - sign
        follows = rows.start[i] <= beside < rows.start[i + 1] and rows.columns[beside] == i - sign
        if not follows or turn - run_start[runs - 1] == LONGEST_RUN:
            run_start[runs] = turn
            runs += 1
    run_start[runs] = len(turns)
    for run in range(runs):
        first, depth = turns[run_start[run]], 0
        for turn in range(run_start[run], run_start[run + 1]):
            for e in range(rows.start[turns[turn]], rows.start[turns[turn] + 1]):
                if sign * rows.columns[e] < sign * first:
                    depth = max(depth, level[rows.columns[e]] + 1)
        for turn in range(run_start[run], run_start[run + 1]):
            level[turns[turn]] = depth
    return runs


@inline
def _take_piece(order: _Order, board: Indices, counters: Indices) -> tuple[int, int, int]:
    """The next piece's world, or -1, and its range of `order.rows`, once it can start."""
    worlds = len(counters) - 1
    world, piece = divmod(atomic_add(counters, worlds, 1), len(order.needs))
    if world >= worlds:
        return -1, 0, 0
    wait_for(board, counters, world, order.needs[piece])
    return world, numbers(order.start, piece)[0], numbers(order.start, piece)[1]


@parallel
def _factor(
    worker: int,
    workers: int,
    rows: BlockRows,
    order: _Order,
    board: Indices,
    counters: Indices,
    values: Array,
    inverses: Array,
    scratch: Array,
    swaps: Indices,
    lowest: Indices,
    limit: float,
    eliminate: bool,
) -> None:
    """`values` is by world and block, and `inverses` by world and block row.

    A worker owns the rows of both in its pieces, and a row of `scratch` and of `swaps`.
    """
    area, start, diagonal = rows.size**2, numbers(rows.start, 0), numbers(rows.diagonal, 0)
    multiple = numbers(scratch, worker * scratch.shape[1])
    while True:
        world, first, stop = _take_piece(order, board, counters)
        if world < 0:
            return
        A = numbers(values, world * len(rows.columns) * area)
        inverse = numbers(inverses, world * len(rows.diagonal) * area)
        for turn in range(first, stop):
            i = numbers(order.rows, turn)[0]
            for e in range(start[i], diagonal[i] if eliminate else start[i]):
                _eliminate(rows, i, e, A, inverse, multiple)
            own_swaps = numbers(swaps, worker * swaps.shape[1])
            block, inverted = numbers(A, diagonal[i] * area), numbers(inverse, i * area)
            failed = invert(block, inverted, rows.size, own_swaps, limit)
            for k in range(start[i] * area, start[i + 1] * area):
                if failed < 0 and not abs(A[k]) < math.inf:
                    failed = k % area // rows.size
            if failed >= 0:
                atomic_min(lowest, world, i * rows.size + failed)
        atomic_add(counters, world, stop - first)


@inline
def _eliminate(rows: BlockRows, i: int, e: int, A: Span, inverse: Span, multiple: Span) -> None:
    """Subtract A[i, k] D[k]⁻¹ times row k's upper blocks from those that row i has."""
    size, area = rows.size, rows.size**2
    start, column = numbers(rows.start, 0), numbers(rows.columns, 0)
    k = column[e]
    for r in range(size):
        for c in range(size):
            total = 0.0
            for m in range(size):
                total += A[e * area + r * size + m] * inverse[k * area + m * size + c]
            multiple[r * size + c] = total
    own, other = e + 1, numbers(rows.diagonal, k)[0] + 1
    leaps = max(start[i + 1] - own, start[k + 1] - other) > LONG_ROW
    while own < start[i + 1] and other < start[k + 1]:
        if leaps:
            own = _leap(column, own, start[i + 1], column[other])
            other = _leap(column, other, start[k + 1], column[own])
        if column[own] == column[other]:
            for r in range(size):
                for c in range(size):
                    total = 0.0
                    for m in range(size):
                        total += multiple[r * size + m] * A[other * area + m * size + c]
                    A[own * area + r * size + c] = A[own * area + r * size + c] - total
        own, other = own + (column[own] <= column[other]), other + (column[other] <= column[own])


@inline
def _leap(column: Span, at: int, stop: int, wanted: int) -> int:
    """Pass over most of a long row's columns before `wanted`, or a hub would take time n²."""
    stride = SHORTEST_LEAP
    while at + stride < stop and column[at + stride] < wanted:
        at, stride = at + stride, 2 * stride
    return at


@parallel
def _sweep(
    worker: int,
    workers: int,
    rows: BlockRows,
    order: _Order,
    board: Indices,
    counters: Indices,
    values: Array | None,
    records: Records | None,
    inverses: Array,
    v: Vectors,
    scratch: Array,
    lanes: Lanes,
    forward: bool,
) -> None:
    """Forward, yᵢ = D⁻¹ (xᵢ − Σ L y); backward, yᵢ −= D⁻¹ Σ U y.

    L and U are in `values` or in `records`. A worker owns the rows of y in its pieces.
    """
    size, start, diagonal = len(lanes), numbers(rows.start, 0), numbers(rows.diagonal, 0)
    sums = numbers(scratch, worker * scratch.shape[1])
    while True:
        world, first, stop = _take_piece(order, board, counters)
        if world < 0:
            return
        for column in range(v.columns):
            system = open_system(v, world, column)
            y, stride = system.y, system.stride
            for turn in range(first, stop if system.gate else first):
                i = numbers(order.rows, turn)[0]
                begin, end = (start[i], diagonal[i]) if forward else (diagonal[i] + 1, start[i + 1])
                reach = Reach(begin, end, i + (not forward))
                if values is not None:
                    _sum_values(values, rows, world, reach, y, stride, sums, lanes)
                if records is not None:
                    packed = sum_records(records, rows, world, reach, y, stride)
                    for r in range(size):
                        sums[r] = lane(packed, r) * records.scaling[world, size]
                inverse = numbers(inverses, (world * len(rows.diagonal) + i) * size * size)
                for r in range(size if forward else 0):
                    sums[r] = sums[r] - system.x[(i * size + r) * stride]
                for r in range(size):
                    total = 0.0 if forward else y[(i * size + r) * stride]
                    for c in range(size):
                        total -= inverse[r * size + c] * sums[c]
                    y[(i * size + r) * stride] = total
        atomic_add(counters, world, stop - first)


@inline
def _sum_values(
    values: Array,
    rows: BlockRows,
    world: int,
    reach: Reach,
    y: Span,
    stride: int,
    sums: Span,
    lanes: Lanes,
) -> None:
    size, column = len(lanes), numbers(rows.columns, 0)
    A = numbers(values, world * len(rows.columns) * size * size)
    for r in range(size):
        total = 0.0
        for e in range(reach.begin, reach.end):
            part = A[(e * size + r) * size] * y[column[e] * size * stride]
            for c in range(1, size):
                part += A[(e * size + r) * size + c] * y[(column[e] * size + c) * stride]
            total += part
        sums[r] = total
