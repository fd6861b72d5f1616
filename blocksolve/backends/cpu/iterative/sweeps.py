"""The two triangular sweeps that apply an incomplete factor. `triangles.py` has its layout."""

import functools
from typing import Any

import numpy as np

from blocksolve._runtime.jit import inline
from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.storage.block_rows import BlockRows
from blocksolve.backends.cpu.iterative.ilu import Workspace, factor_rows, new_workspace
from blocksolve.backends.cpu.iterative.jacobi import singular_limit
from blocksolve.backends.cpu.iterative.streaming import NUMBERS_AHEAD, prefetch_ahead
from blocksolve.backends.cpu.iterative.triangles import (
    Order,
    Orders,
    Shape,
    Triangles,
    finish_piece,
    natural_orders,
    shared_orders,
    split,
    take_piece,
)
from blocksolve.backends.cpu.llvm.blocks import padded, trimmed
from blocksolve.backends.cpu.llvm.floats import convert, multiply_add, power_of_two
from blocksolve.backends.cpu.llvm.spans import Span, numbers, short_loop, vectors
from blocksolve.backends.cpu.llvm.vectors import Lanes, fma, lane, lanes_of, splat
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
from blocksolve.backends.cpu.runtime.scheduler import new_board, parallel
from blocksolve.backends.cpu.runtime.shares import share_of
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import Failures
from blocksolve.backends.protocols.iterative import Matvec, Packed

NANOSECONDS_TO_SWEEP, NANOSECONDS_TO_FACTOR = 1, 4  # for each value
# Threads share a world of over this many values. In a smaller one, finding the levels costs more
# than a second core gains.
LEAST_SHARED = 2**19


class CpuSweeper:
    """See `Sweeper`."""

    in_place = False

    def __init__(self, rows: BlockRows, worlds: int) -> None:
        self._rows, self._worlds = rows, worlds
        count, size = len(rows.diagonal), rows.size
        self._values = len(rows.columns) * size**2
        self.slots = self._values - count * size**2
        width = max(k for k in range(1, LARGEST_UNROLLED + 1) if size % k == 0)
        self._shape = Shape(unrolled(size), lanes_of(width))
        self._natural = natural_orders(count)
        self._counters = np.zeros(worlds + 1, np.int64)  # finished turns by world, then the ticket
        self._board = new_board()
        self._sums = Scratch(size, np.float64)
        self._workspace: list[Scratch] = []

    def factor(
        self, values: Array, blocks: Array, inverse: Array, failures: Failures, eliminate: bool
    ) -> None:
        workers, orders = self._share(NANOSECONDS_TO_FACTOR)
        self._workspace = self._workspace or new_workspace(self._rows, values.dtype)
        work = Workspace(*(scratch.rows(workers) for scratch in self._workspace))
        arrays = self._triangles, as_input(values), blocks.ravel(), inverse.ravel(), work
        checks = failures.lowest, singular_limit(values.dtype), float(np.finfo(values.dtype).max)
        self._run(factor_rows, workers, orders.factoring, *arrays, *checks, self._shape, eliminate)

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
    def _triangles(self) -> Triangles:
        count, blocks = len(self._rows.diagonal), len(self._rows.columns)
        tables = Triangles(np.empty(2 * count + 1, np.int32), np.empty(blocks - count, np.int32))
        split(self._rows, tables)
        return tables

    @functools.cached_property
    def _shared(self) -> Orders:
        return shared_orders(self._triangles, self._values)

    def _share(self, nanoseconds: float) -> tuple[int, Orders]:
        """The workers, and their orders. Levels are found only when they could be of use."""
        worlds, rows = self._worlds, len(self._rows.diagonal)
        workers = threads.workers_for(nanoseconds * self._values * worlds, worlds * rows)
        shares = workers > worlds and self._values > LEAST_SHARED and self._shared.width > 1
        orders = self._shared if shares else self._natural
        return min(workers, worlds * orders.width), orders

    def _run(self, kernel: Any, workers: int, order: Order, *arguments: Any) -> None:
        self._counters.fill(0)
        board = self._board
        kernel(workers, self._rows, order, board, self._counters, *arguments, board=board)


@parallel
def _sweep(
    worker: int,
    workers: int,
    rows: BlockRows,
    order: Order,
    board: Indices,
    counters: Indices,
    triangles: Any,  # `Triangles`, if there are blocks
    blocks: Array | None,
    records: Records | None,
    inverses: Array,
    v: Vectors,
    shape: Shape,
    scratch: Array,
) -> None:
    """Forward, yᵢ = D⁻¹ (xᵢ − Σ L y); backward, yᵢ −= D⁻¹ Σ U y.

    L and U are in `blocks` or in `records`. A worker owns the rows of y in its pieces.
    """
    size, count, sums = len(shape.size) or rows.size, len(rows.diagonal), own_row(scratch, worker)
    while True:
        world, first, stop = take_piece(order, board, counters)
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
        finish_piece(order, counters, world, first, stop)


@inline
def _sweep_numbers(
    system: System, triangles: Triangles, begin: int, end: int, entries: Span, inverse: Span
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
    triangles: Triangles,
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
    triangles: Any,  # `Triangles`, if there are blocks
    blocks: Array | None,
    records: Records | None,
    inverses: Array,
    v: Vectors,
    shape: Shape,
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
    system: System, triangles: Triangles, turn: int, blocks: Span, z: Span, size: int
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
