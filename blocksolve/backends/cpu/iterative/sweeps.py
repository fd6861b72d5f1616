"""Incomplete factors with no fill, and the two triangular sweeps that apply them.

A block row has one owner, which reads only rows that are finished, so any order that respects the
levels gives the bits of the sequential one. A thread with a world to itself takes its rows in their
natural order. Threads that share a world take pieces of each level by ticket, and start a piece
when the count of finished turns shows that all earlier levels are done.

L and U are stored apart, each in the order of its sweep, so that a sweep streams through just what
it needs. A block lies column after column: its product is then a sum of vectors.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from blocksolve._runtime.jit import inline
from blocksolve.analysis.indexing import Indices, group_by, lengths, offsets
from blocksolve.analysis.jit import kernel
from blocksolve.analysis.storage.block_rows import BlockRows
from blocksolve.backends.cpu.iterative.jacobi import invert, singular_limit
from blocksolve.backends.cpu.iterative.streaming import NUMBERS_AHEAD, prefetch_ahead
from blocksolve.backends.cpu.llvm.atomics import atomic_add, atomic_min
from blocksolve.backends.cpu.llvm.blocks import padded, trimmed
from blocksolve.backends.cpu.llvm.floats import convert, multiply_add, power_of_two
from blocksolve.backends.cpu.llvm.spans import Span, numbers, short_loop, vectors
from blocksolve.backends.cpu.llvm.vectors import Lanes, fma, lane, lanes_of, not_zero, splat
from blocksolve.backends.cpu.quantized.product import Reach, Records, as_records, sum_records
from blocksolve.backends.cpu.runtime import threads
from blocksolve.backends.cpu.runtime.arrays import Scratch, as_input, own_row
from blocksolve.backends.cpu.runtime.matvec import (
    LARGEST_UNROLLED,
    System,
    Vectors,
    as_vectors,
    open_system,
    unrolled,
)
from blocksolve.backends.cpu.runtime.scheduler import new_board, parallel, wait_for
from blocksolve.backends.cpu.runtime.shares import share_of
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.direct import Failures
from blocksolve.backends.protocols.iterative import Matvec, Packed

NANOSECONDS_TO_SWEEP, NANOSECONDS_TO_FACTOR = 1, 4  # for each value
# A row that has this many times another's blocks is searched for that one's columns, not walked.
HUB_RATIO = 16
# A piece of a level has about this many values: some microseconds, beside a wait of a tenth of one.
PIECE_VALUES = 8192
# Threads share a world if it has this many values, and its runs this many each. Otherwise finding
# its levels, and jumping between runs, cost more than a second core gains.
LEAST_SHARED, LEAST_RUN = 2**19, 256


class _Order(NamedTuple):
    """Runs of turns, in pieces. No run is in both sweeps."""

    runs: Indices  # rows of a first turn and a stop
    start: Indices  # by piece, into the runs
    needs: Indices  # by piece: how many turns must be finished first


class _Orders(NamedTuple):
    factoring: _Order  # the turns of the forward sweep alone
    sweeping: _Order
    width: int  # how many threads can work on one world


class _Triangles(NamedTuple):
    """The off-diagonal blocks. Of n rows, row i has its L at turn i, and its U at turn 2n − 1 − i.

    In both, the block that is next to the diagonal comes last, since its y is the last to be known.
    """

    start: Indices  # by turn
    columns: Indices


class _Shape(NamedTuple):
    """What kernels know of a block when they are compiled."""

    size: Lanes  # none for a large one
    vector: Lanes  # a whole column, or for a large block an even part of one


class _Workspace(NamedTuple):
    """A row of each for each worker."""

    row: Array  # float64: a multiplier, and then the blocks of the row that is being factored
    places: Indices  # by column: the block of a row that last had it
    pivot: Array  # a diagonal block, row after row
    swaps: Indices


class CpuSweeper:
    """See `Sweeper`."""

    in_place = False

    def __init__(self, rows: BlockRows, worlds: int) -> None:
        self._rows, self._worlds = rows, worlds
        count, size = len(rows.diagonal), rows.size
        self._values = len(rows.columns) * size**2
        self.slots = self._values - count * size**2
        width = max(k for k in range(1, LARGEST_UNROLLED + 1) if size % k == 0)
        self._shape = _Shape(unrolled(size), lanes_of(width))
        self._natural = _natural_orders(count)
        self._counters = np.zeros(worlds + 1, np.int64)  # finished turns by world, then the ticket
        self._board = new_board()
        self._sums = Scratch(size, np.float64)
        self._workspace: list[Scratch] = []

    def factor(
        self, values: Array, blocks: Array, inverse: Array, failures: Failures, eliminate: bool
    ) -> None:
        workers, orders = self._share(NANOSECONDS_TO_FACTOR)
        self._workspace = self._workspace or _new_workspace(self._rows, values.dtype)
        work = _Workspace(*(scratch.rows(workers) for scratch in self._workspace))
        arrays = self._triangles, as_input(values), blocks.ravel(), inverse.ravel(), work
        checks = failures.lowest, singular_limit(values.dtype), float(np.finfo(values.dtype).max)
        self._run(_factor, workers, orders.factoring, *arrays, *checks, self._shape, eliminate)

    def apply(
        self, blocks: Array | Packed, inverse: Array, matvec: Matvec, transpose: bool = False
    ) -> None:
        source: tuple[Any, ...]
        if isinstance(blocks, Packed):
            source = None, None, as_records(blocks, matvec, self._rows.size)
        else:
            source = self._triangles, as_input(blocks), None
        arrays = *source, as_input(inverse), as_vectors(matvec), self._shape
        nanoseconds = NANOSECONDS_TO_SWEEP * matvec.columns
        if transpose:
            workers = threads.workers_for(nanoseconds * self._values * self._worlds, self._worlds)
            return _sweep_transposed(workers, self._rows, *arrays, self._sums.rows(workers))
        workers, orders = self._share(nanoseconds)
        self._run(_sweep, workers, orders.sweeping, *arrays, self._sums.rows(workers))

    @functools.cached_property
    def _triangles(self) -> _Triangles:
        count, blocks = len(self._rows.diagonal), len(self._rows.columns)
        tables = _Triangles(np.empty(2 * count + 1, np.int32), np.empty(blocks - count, np.int32))
        _split(self._rows, tables)
        return tables

    @functools.cached_property
    def _shared(self) -> _Orders:
        return _shared_orders(self._triangles, self._values)

    def _share(self, nanoseconds: float) -> tuple[int, _Orders]:
        """The workers, and their orders. Levels are found only when they could be of use."""
        worlds, rows = self._worlds, len(self._rows.diagonal)
        workers = threads.workers_for(nanoseconds * self._values * worlds, worlds * rows)
        shares = workers > worlds and self._values > LEAST_SHARED and self._shared.width > 1
        orders = self._shared if shares else self._natural
        return min(workers, worlds * orders.width), orders

    def _run(self, kernel: Any, workers: int, order: _Order, *arguments: Any) -> None:
        self._counters.fill(0)
        board = self._board
        kernel(workers, self._rows, order, board, self._counters, *arguments, board=board)


def _new_workspace(rows: BlockRows, dtype: DType) -> list[Scratch]:
    """Single numbers lie in a row at their columns, and so need no places."""
    count, size = len(rows.diagonal), rows.size
    blocks, places = (count, 0) if size == 1 else (int(lengths(rows.start).max()), count)
    row, pivot = Scratch((blocks + 1) * size**2, np.float64), Scratch(size**2, dtype)
    return [row, Scratch(places, np.int32), pivot, Scratch(size, np.int32)]


@kernel
def _split(rows: BlockRows, triangles: _Triangles) -> None:
    """Fill L from the front, and U from the back."""
    count, front, back = len(rows.diagonal), 0, len(triangles.columns)
    for i in range(count):
        triangles.start[i], triangles.start[2 * count - i] = front, back
        for e in range(rows.start[i], rows.diagonal[i]):
            triangles.columns[front] = rows.columns[e]
            front += 1
        for e in range(rows.diagonal[i] + 1, rows.start[i + 1]):
            back -= 1
            triangles.columns[back] = rows.columns[e]
    triangles.start[count] = front


def _natural_orders(count: int) -> _Orders:
    runs, needs = np.array([[0, count], [count, 2 * count]], np.int32), np.zeros(1, np.int32)
    factoring, sweeping = (_Order(runs, np.array([0, k], np.int32), needs) for k in (1, 2))
    return _Orders(factoring, sweeping, width=1)


def _shared_orders(triangles: _Triangles, values: int) -> _Orders:
    """Pieces that are made of whole runs of one level. There is at least one row."""
    count = len(triangles.start) // 2
    piece_rows = max(1, PIECE_VALUES * count // values)
    run_start, level = np.empty(2 * count + 1, np.int32), np.empty(2 * count, np.int32)
    run_start = run_start[: _find_runs(triangles, piece_rows, run_start, level) + 1]
    run_level = level[run_start[:-1]]
    level_start, by_level = group_by(run_level, int(run_level.max()) + 1)

    runs = np.column_stack([run_start[by_level], run_start[by_level + 1]])
    position = offsets(runs[:, 1] - runs[:, 0])
    needs = position[level_start[run_level[by_level]]]
    piece = (position[:-1] - needs) // piece_rows
    opens = np.append(True, (np.diff(piece) != 0) | (np.diff(needs) != 0))
    start, needs = np.flatnonzero(np.append(opens, True)).astype(np.int32), needs[opens]
    forward = np.searchsorted(needs, count)
    factoring = _Order(runs, start[: forward + 1], needs[:forward])
    width = len(needs) // (len(level_start) - 1) if 2 * values >= LEAST_RUN * len(runs) else 1
    return _Orders(factoring, _Order(runs, start, needs), width)


@kernel
def _find_runs(triangles: _Triangles, longest: int, run_start: Indices, level: Indices) -> int:
    """Cut the turns into runs, give each turn its run's level, and count the runs.

    Turns that each need a recent one among them form a chain, such as a plane of a grid. Levels
    of its runs read memory in long stretches, where levels of rows would jump at every row. A
    chain is cut into several runs, so that the next one can start before it ends.
    """
    count, runs, chain, first = len(level) // 2, 0, 0, 0
    depth = deepest = floor = 0
    for turn in range(2 * count):
        begin, end = triangles.start[turn], triangles.start[turn + 1]
        origin, sign = (0, 1) if turn < count else (2 * count - 1, -1)  # from a column to its turn
        if begin == end or origin + sign * triangles.columns[end - 1] < max(chain, turn - longest):
            chain = turn
        if chain == turn or turn - first == longest:
            for earlier in range(first, turn):
                level[earlier] = depth
            deepest = max(deepest, depth)
            floor = deepest + 1 if turn == count else floor
            run_start[runs], runs, first, depth = turn, runs + 1, turn, floor
        for e in range(begin, end):
            needed = origin + sign * triangles.columns[e]
            if needed >= first:
                break
            depth = max(depth, level[needed] + 1)
    for earlier in range(first, 2 * count):
        level[earlier] = depth
    run_start[runs] = 2 * count
    return runs


@inline
def _take_piece(order: _Order, board: Indices, counters: Indices) -> tuple[int, int, int]:
    """The next piece's world, or -1, and its range of runs, once it can start."""
    worlds = len(counters) - 1
    world, piece = divmod(atomic_add(counters, worlds, 1), len(order.needs))
    if world >= worlds:
        return -1, 0, 0
    wait_for(board, counters, world, order.needs[piece])
    return world, numbers(order.start, piece)[0], numbers(order.start, piece)[1]


@inline
def _finish_piece(order: _Order, counters: Indices, world: int, first: int, stop: int) -> None:
    turns = 0
    for run in range(first, stop):
        short_loop()
        turns += own_row(order.runs, run)[1] - own_row(order.runs, run)[0]
    atomic_add(counters, world, turns)


class _Factor(NamedTuple):
    """One world's incomplete factor, and the row that a worker is adding to it."""

    rows: BlockRows
    triangles: _Triangles
    blocks: Span
    inverse: Span
    row: Span
    multiplier: Span
    places: Span
    pivot: Span
    swaps: Span
    shape: _Shape


@parallel
def _factor(
    worker: int,
    workers: int,
    rows: BlockRows,
    order: _Order,
    board: Indices,
    counters: Indices,
    triangles: _Triangles,
    values: Array,
    blocks: Array,
    inverses: Array,
    work: _Workspace,
    lowest: Indices,
    limit: float,
    largest: float,
    shape: _Shape,
    eliminate: bool,
) -> None:
    """`values` is by world and block of `rows`, `blocks` by world and block of `triangles`, and
    `inverses` by world and block row. A worker owns the rows of the last two in its pieces.
    """
    size = len(shape.size) or rows.size
    area, multiplier = size * size, own_row(work.row, worker)
    row, places = numbers(multiplier, area), own_row(work.places, worker)
    pivot, swaps = own_row(work.pivot, worker), own_row(work.swaps, worker)
    while True:
        world, first, stop = _take_piece(order, board, counters)
        if world < 0:
            return
        A = numbers(values, world * len(rows.columns) * area)
        own = numbers(blocks, world * len(triangles.columns) * area)
        inverse = numbers(inverses, world * len(rows.diagonal) * area)
        F = _Factor(rows, triangles, own, inverse, row, multiplier, places, pivot, swaps, shape)
        for run in range(first, stop):
            for i in range(own_row(order.runs, run)[0], own_row(order.runs, run)[1]):
                _load_row(F, i, A)
                if eliminate:
                    for e in range(numbers(rows.start, i)[0], numbers(rows.diagonal, i)[0]):
                        _eliminate(F, i, e)
                failed = _invert_pivot(F, i, A, limit, eliminate)
                if not _store_row(F, i) and failed < 0:
                    failed = _find_non_finite(F, i, largest)
                if failed >= 0:
                    atomic_min(lowest, world, i * size + failed)
        _finish_piece(order, counters, world, first, stop)


@inline
def _block(F: _Factor, i: int, column: int) -> Span:
    """A block of row i, in the workspace."""
    size = len(F.shape.size) or F.rows.size
    if len(F.shape.size) == 1:
        return numbers(F.row, column)
    return numbers(F.row, (F.places[column] - numbers(F.rows.start, i)[0]) * size * size)


@inline
def _load_row(F: _Factor, i: int, A: Span) -> None:
    size, start = len(F.shape.size) or F.rows.size, numbers(F.rows.start, i)
    for e in range(start[0], start[1]):
        short_loop()
        column, source = numbers(F.rows.columns, e)[0], numbers(A, e * size * size)
        if len(F.shape.size) != 1:
            F.places[column] = e
        prefetch_ahead(source, size * size)
        block = _block(F, i, column)
        for r in range(size):
            for c in range(size):
                block[c * size + r] = source[r * size + c]


@inline
def _eliminate(F: _Factor, i: int, e: int) -> None:
    """Subtract A[i, k] D[k]⁻¹ times row k's upper blocks from those that row i has."""
    size, start = len(F.shape.size) or F.rows.size, numbers(F.rows.start, i)
    area, k, column = size * size, numbers(F.rows.columns, e)[0], numbers(F.triangles.columns, 0)
    upper = numbers(F.triangles.start, 2 * len(F.rows.diagonal) - 1 - k)
    first, stop = upper[0], upper[1]
    searches = stop - first > HUB_RATIO * (start[1] - start[0])
    if len(F.shape.size) == 1 and not searches:  # what lands outside the pattern is never read
        multiplier = -F.row[k] * F.inverse[k]
        for f in range(first, stop if multiplier else first):
            F.row[column[f]] = multiply_add(F.row[column[f]], multiplier, 1.0 * F.blocks[f])
        return
    for m in range(area):
        F.multiplier[m] = 0.0
    _add_product(F.multiplier, -1.0, _block(F, i, k), numbers(F.inverse, k * area), size, 1, F)
    for count in range(start[1] - e - 1 if searches else stop - first):
        f = first + count
        if searches:
            f = _search(column, first, stop, numbers(F.rows.columns, e + 1)[count])
        if f >= 0 and (searches or e < F.places[column[f]] < start[1]):
            other = numbers(F.blocks, f * area)
            _add_product(_block(F, i, column[f]), 1.0, F.multiplier, other, 1, size, F)


@inline
def _add_product(
    target: Span, sign: float, left: Span, right: Span, down: int, across: int, F: _Factor
) -> None:
    """Of blocks that lie column after column, but for `right`, which has these strides."""
    size, lanes = len(F.shape.size) or F.rows.size, F.shape.vector
    for c in range(size):
        for r in range(0, size, len(lanes)):
            total = vectors(target, c * size + r, lanes)[0]
            for m in range(size):
                column = vectors(left, m * size + r, lanes)[0]
                total = fma(total, column, sign * right[m * down + c * across])
            vectors(target, c * size + r, lanes)[0] = total


@inline
def _search(column: Span, first: int, stop: int, wanted: int) -> int:
    """Where a column is among falling ones, or -1. Without this a hub would take time n²."""
    while stop - first > 1:
        middle = (first + stop) // 2
        first, stop = (middle, stop) if column[middle] >= wanted else (first, middle)
    return first if column[first] == wanted else -1


@inline
def _invert_pivot(F: _Factor, i: int, A: Span, limit: float, boosts: bool) -> int:
    """Return the scalar row that failed, or -1."""
    size = len(F.shape.size) or F.rows.size
    D, before = _block(F, i, i), numbers(A, numbers(F.rows.diagonal, i)[0] * size * size)
    for r in range(size):
        for c in range(size):
            cancelled = abs(D[c * size + r]) * limit < abs(before[r * size + c])
            F.pivot[r * size + c] = 0.0 if cancelled else D[c * size + r]
    inverse, attempt, failed = numbers(F.inverse, i * size * size), 0, -1
    while True:
        if len(F.shape.size) == 1:
            inverse[0] = 1 / F.pivot[0]
            row = -1 if 0 < abs(inverse[0]) < math.inf else 0
        else:
            row = invert(F.pivot, inverse, size, F.swaps, limit)
        if row < 0:
            return -1
        failed = failed if attempt else row
        if attempt == 2 or not boosts:
            return failed
        _boost(F, i, attempt == 1)
        attempt += 1


@inline
def _boost(F: _Factor, i: int, every_row: bool) -> None:
    """Make scalar rows of a singular pivot dominant. See `Sweeper.factor`."""
    size, start, column = F.rows.size, numbers(F.rows.start, i), numbers(F.rows.columns, 0)
    for r in range(size):
        inside = outside = 0.0
        for c in range(size):
            inside += abs(F.pivot[r * size + c])
            for e in range(start[0], start[1]):
                short_loop()
                if column[e] != i:
                    outside = max(outside, abs(_block(F, i, column[e])[c * size + r]))
        entry = F.pivot[r * size + r]
        if outside > 0 and (every_row or entry == 0):
            F.pivot[r * size + r] = -(inside + outside) if entry < 0 else inside + outside


@inline
def _store_row(F: _Factor, i: int) -> bool:
    """Copy the off-diagonal blocks out of the workspace. Return whether they are finite."""
    size, lanes = len(F.shape.size) or F.rows.size, F.shape.vector
    like, column = F.pivot[0], numbers(F.triangles.columns, 0)
    faults = 0
    for turn in i, 2 * len(F.rows.diagonal) - 1 - i:
        for e in range(numbers(F.triangles.start, turn)[0], numbers(F.triangles.start, turn)[1]):
            short_loop()
            source = vectors(_block(F, i, column[e]), 0, lanes)
            target = vectors(F.blocks, e * size * size, lanes)
            for k in range(size * size // len(lanes)):
                target[k] = stored = convert(source[k], like)
                faults |= not_zero(padded(stored - stored))
    return not faults


@inline
def _find_non_finite(F: _Factor, i: int, largest: float) -> int:
    """The scalar row of row i's first number that is not finite in the matrix's type, or -1."""
    size, start = F.rows.size, numbers(F.rows.start, i)
    for k in range(start[0] * size * size, start[1] * size * size):
        e, r, c = k // (size * size), k // size % size, k % size
        if not abs(_block(F, i, numbers(F.rows.columns, e)[0])[c * size + r]) <= largest:
            return r
    return -1


@parallel
def _sweep(
    worker: int,
    workers: int,
    rows: BlockRows,
    order: _Order,
    board: Indices,
    counters: Indices,
    triangles: Any,  # `_Triangles`, if there are blocks
    blocks: Array | None,
    records: Records | None,
    inverses: Array,
    v: Vectors,
    shape: _Shape,
    scratch: Array,
) -> None:
    """Forward, yᵢ = D⁻¹ (xᵢ − Σ L y); backward, yᵢ −= D⁻¹ Σ U y.

    L and U are in `blocks` or in `records`. A worker owns the rows of y in its pieces.
    """
    size, count, sums = len(shape.size) or rows.size, len(rows.diagonal), own_row(scratch, worker)
    while True:
        world, first, stop = _take_piece(order, board, counters)
        if world < 0:
            return
        inverse = numbers(inverses, world * count * size * size)
        for column in range(v.columns):
            system = open_system(v, world, column)
            for run in range(first, stop if system.gate else first):
                begin, end = own_row(order.runs, run)[0], own_row(order.runs, run)[1]
                if blocks is not None:
                    own = numbers(blocks, len(blocks) // v.worlds * world)
                    if len(shape.size) == 1 and system.stride == 1:
                        _sweep_numbers(system, triangles, begin, end, own, inverse)
                        continue
                for turn in range(begin, end):
                    i, forward = min(turn, 2 * count - 1 - turn), turn < count
                    if blocks is not None:
                        _sum_blocks(sums, triangles, turn, own, system, size, shape.vector)
                    if records is not None:
                        reach = _reach(rows, i, forward)
                        packed = sum_records(records, rows, world, reach, system.y, system.stride)
                        for r in range(size):
                            sums[r] = lane(packed, r) * records.scaling[world, size]
                    _finish_row(system, i, sums, numbers(inverse, i * size * size), size, forward)
        _finish_piece(order, counters, world, first, stop)


@inline
def _sweep_numbers(
    system: System, triangles: _Triangles, begin: int, end: int, entries: Span, inverse: Span
) -> None:
    """A run of turns, for one column and blocks of one number, where every instruction counts."""
    count, start = len(triangles.start) // 2, numbers(triangles.start, 0)
    column, y = numbers(triangles.columns, 0), system.y
    for i in range(begin, min(end, count)):
        y[i] = inverse[i] * _subtract_row(1.0 * system.x[i], entries, column, numbers(start, i), y)
    for turn in range(max(begin, count), end):
        i = 2 * count - 1 - turn
        total = _subtract_row(0.0, entries, column, numbers(start, turn), y)
        y[i] = multiply_add(1.0 * y[i], 1.0 * inverse[i], total)


@inline
def _subtract_row(total: float, entries: Span, column: Span, start: Span, y: Span) -> float:
    prefetch_ahead(numbers(entries, start[0]), 1)
    for e in range(start[0], start[1]):
        short_loop()
        total = multiply_add(total, -1.0 * entries[e], 1.0 * y[column[e]])
    return total


@inline
def _finish_row(
    system: System, i: int, sums: Span, inverse: Span, size: int, forward: bool
) -> None:
    stride = system.stride
    x, y = numbers(system.x, i * size * stride), numbers(system.y, i * size * stride)
    prefetch_ahead(numbers(inverse, 0 if forward else -2 * NUMBERS_AHEAD), size * size)
    if forward:
        for r in range(size):
            sums[r] = sums[r] - x[r * stride]
    for r in range(size):
        total = _dot(numbers(inverse, r * size), 1, sums, 1, size)
        y[r * stride] = (0.0 if forward else y[r * stride]) - total


@inline
def _reach(rows: BlockRows, i: int, lower: bool) -> Reach:
    start, diagonal = numbers(rows.start, i), numbers(rows.diagonal, i)[0]
    return Reach(start[0], diagonal, i) if lower else Reach(diagonal + 1, start[1], i + 1)


@inline
def _sum_blocks(
    sums: Span,
    triangles: _Triangles,
    turn: int,
    blocks: Span,
    system: System,
    size: int,
    lanes: Lanes,
) -> None:
    """A turn's blocks times y, in float64."""
    start, column = numbers(triangles.start, turn), numbers(triangles.columns, 0)
    for r in range(0, size, len(lanes)):
        total = padded(splat(0.0, lanes))
        for e in range(start[0], start[1]):
            short_loop()
            block = numbers(blocks, e * size * size + r)
            node = numbers(system.y, column[e] * size * system.stride)
            prefetch_ahead(block, size * size)
            part = convert(vectors(block, 0, lanes)[0], 0.0) * node[0]
            for c in range(1, size):
                left = convert(vectors(block, c * size, lanes)[0], 0.0)
                part = fma(part, left, node[c * system.stride])
            total = total + padded(part)
        vectors(sums, r, lanes)[0] = trimmed(total, lanes)


@parallel
def _sweep_transposed(
    worker: int,
    workers: int,
    rows: BlockRows,
    triangles: Any,  # `_Triangles`, if there are blocks
    blocks: Array | None,
    records: Records | None,
    inverses: Array,
    v: Vectors,
    shape: _Shape,
    scratch: Array,
) -> None:
    """Both sweeps of the transpose, in which a row's blocks are a column's. A worker owns worlds.

    With z = D⁻ᵀ yᵢ, each later yⱼ loses U[i, j]ᵀ z. Going back, each earlier one loses L[i, j]ᵀ z,
    and yᵢ becomes z.
    """
    size, count, z = len(shape.size) or rows.size, len(rows.diagonal), own_row(scratch, worker)
    first, stop = share_of(v.worlds, worker, workers)
    for number in range(first * v.columns, stop * v.columns):
        world, column = divmod(number, v.columns)
        system = open_system(v, world, column)
        y, stride = system.y, system.stride
        if not system.gate:
            continue
        for k in range(count * size):
            y[k * stride] = system.x[k * stride]
        for turn in range(2 * count):
            i, back = min(turn, 2 * count - 1 - turn), turn >= count
            inverse = numbers(inverses, (world * count + i) * size * size)
            for c in range(size):
                z[c] = _dot(numbers(inverse, c), size, numbers(y, i * size * stride), stride, size)
            for c in range(size if back else 0):
                y[(i * size + c) * stride] = z[c]
            if blocks is not None:
                own = numbers(blocks, len(blocks) // v.worlds * world)
                _scatter_blocks(system, triangles, 2 * count - 1 - turn, own, z, size)
            if records is not None:
                _scatter_records(system, rows, _reach(rows, i, back), records, world, z)


@inline
def _dot(u: Span, u_stride: int, w: Span, w_stride: int, size: int) -> float:
    total = 1.0 * u[0] * w[0]
    for k in range(1, size):
        total = multiply_add(total, 1.0 * u[k * u_stride], 1.0 * w[k * w_stride])
    return total


@inline
def _scatter_blocks(
    system: System, triangles: _Triangles, turn: int, blocks: Span, z: Span, size: int
) -> None:
    start = numbers(triangles.start, turn)
    for e in range(start[0], start[1]):
        short_loop()
        for c in range(size):
            at = (numbers(triangles.columns, e)[0] * size + c) * system.stride
            system.y[at] = system.y[at] - _dot(
                numbers(blocks, (e * size + c) * size), 1, z, 1, size
            )


@inline
def _scatter_records(
    system: System, rows: BlockRows, reach: Reach, Q: Records, world: int, z: Span
) -> None:
    size, first = len(Q.size), world * (len(rows.columns) - len(rows.diagonal)) - reach.skipped
    for e in range(reach.begin, reach.end):
        record = numbers(Q.integers, (first + e) * size * (size + 1))
        for c in range(size):
            total, at = 0.0, (numbers(rows.columns, e)[0] * size + c) * system.stride
            for r in range(size):
                total += record[(c + 1) * size + r] * power_of_two(record[r]) * z[r]
            system.y[at] = system.y[at] - total * Q.scaling[world, c] * Q.scaling[world, size]
