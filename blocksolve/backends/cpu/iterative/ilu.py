"""The incomplete factorization with no fill, row by row. `triangles.py` has its layout."""

import math
from typing import NamedTuple

import numpy as np

from blocksolve._runtime.jit import inline
from blocksolve.analysis.indexing import Indices, lengths
from blocksolve.analysis.storage.block_rows import BlockRows
from blocksolve.backends.cpu.iterative.jacobi import invert
from blocksolve.backends.cpu.iterative.streaming import prefetch_ahead
from blocksolve.backends.cpu.iterative.triangles import (
    Order,
    Shape,
    Triangles,
    finish_piece,
    take_piece,
)
from blocksolve.backends.cpu.llvm.atomics import atomic_min
from blocksolve.backends.cpu.llvm.blocks import padded
from blocksolve.backends.cpu.llvm.floats import convert, multiply_add
from blocksolve.backends.cpu.llvm.spans import Span, numbers, short_loop, vectors
from blocksolve.backends.cpu.llvm.vectors import fma, not_zero
from blocksolve.backends.cpu.runtime.arrays import Scratch, own_row
from blocksolve.backends.cpu.runtime.scheduler import parallel
from blocksolve.backends.protocols.arrays import Array, DType

# A row that has this many times another's blocks is searched for that one's columns, not walked.
HUB_RATIO = 16


class Workspace(NamedTuple):
    """A row of each for each worker."""

    row: Array  # float64: a multiplier, and then the blocks of the row that is being factored
    places: Indices  # by column: the block of a row that last had it
    pivot: Array  # a diagonal block, row after row
    swaps: Indices


def new_workspace(rows: BlockRows, dtype: DType) -> list[Scratch]:
    """Single numbers lie in a row at their columns, and so need no places."""
    count, size = len(rows.diagonal), rows.size
    blocks, places = (count, 0) if size == 1 else (int(lengths(rows.start).max()), count)
    row, pivot = Scratch((blocks + 1) * size**2, np.float64), Scratch(size**2, dtype)
    return [row, Scratch(places, np.int32), pivot, Scratch(size, np.int32)]


class _Factor(NamedTuple):
    """One world's incomplete factor, and the row that a worker is adding to it."""

    rows: BlockRows
    triangles: Triangles
    blocks: Span
    inverse: Span
    row: Span
    multiplier: Span
    places: Span
    pivot: Span
    swaps: Span
    shape: Shape


@parallel
def factor_rows(
    worker: int,
    workers: int,
    rows: BlockRows,
    order: Order,
    board: Indices,
    counters: Indices,
    triangles: Triangles,
    values: Array,
    blocks: Array,
    inverses: Array,
    work: Workspace,
    lowest: Indices,
    limit: float,
    largest: float,
    shape: Shape,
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
        world, first, stop = take_piece(order, board, counters)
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
        finish_piece(order, counters, world, first, stop)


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
