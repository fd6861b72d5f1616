"""Quantizing: find the variables' units, and then round each block row, which has one owner.

Each row of a block gets the power of two at which its largest entry just fits. In a symmetric
world a block and its mirror are both made from the lower one, on one scale, so that they round
alike. What rounding takes from a row's blocks is added to its diagonal block.
"""

from typing import NamedTuple

import numpy as np

from blocksolve._jit import index, kernel, step
from blocksolve.analysis.block_rows import BlockRows
from blocksolve.analysis.indexing import Indices
from blocksolve.backends.cpu import threads
from blocksolve.backends.cpu.arrays import as_input
from blocksolve.backends.cpu.floats import exponent_of, power_of_two
from blocksolve.backends.cpu.simd import Lanes, lanes_of
from blocksolve.backends.cpu.spans import Span, numbers
from blocksolve.backends.cpu.threads import share_of
from blocksolve.backends.cpu.units import WORLD_RANGE, find_units
from blocksolve.backends.iterative_protocol import (
    EXPONENT_RANGE,
    Packed,
)
from blocksolve.backends.protocol import Array

NANOSECONDS_PER_VALUE = 2


class _Block(NamedTuple):
    """Entry (r, c) is `values[r * down + c * across]`."""

    values: Span
    down: int
    across: int


def quantize(
    rows: BlockRows,
    mirror: Indices,
    values: Array,
    asymmetric: Array,
    packed: Packed,
    exact: Array,
    squares: Array,
    sums: Array,
) -> None:
    values, worlds, limit = as_input(values), len(asymmetric), WORLD_RANGE[values.itemsize]
    workers = threads.workers_for(NANOSECONDS_PER_VALUE * values.size, worlds * len(rows.diagonal))
    threads.run(
        find_units, min(workers, worlds), rows, values, asymmetric, packed.units, sums, limit
    )
    largest, size = float(np.iinfo(packed.records.dtype).max), lanes_of(rows.size)
    threads.run(
        _round,
        workers,
        rows,
        mirror,
        values,
        asymmetric,
        packed,
        exact.ravel(),
        squares,
        largest,
        size,
    )


@kernel
def _round(
    worker: int,
    workers: int,
    rows: BlockRows,
    mirror: Indices,
    values: Array,
    asymmetric: Indices,
    packed: Packed,
    exact: Array,
    squares: Array,
    largest: float,
    lanes: Lanes,
) -> None:
    size, count, area = len(lanes), len(rows.diagonal), len(lanes) ** 2
    start, diagonal = numbers(rows.start, 0), numbers(rows.diagonal, 0)
    begin, end = share_of(len(asymmetric) * count, worker, workers)
    for job in range(begin, end):
        world, i = divmod(job, count)
        A, unit = (
            numbers(values, world * len(mirror) * area),
            numbers(packed.units, world * (size + 1)),
        )
        lost, symmetric = numbers(packed.diagonal, job * area), asymmetric[world] == 0
        record = numbers(
            packed.records, (world * (len(mirror) - count) + start[i] - i) * (area + size)
        )
        for k in range(area):
            lost[k], exact[job * area + k] = 0, A[diagonal[i] * area + k]
        errors = entries = 0.0
        for e in range(start[i], start[i + 1]):
            own = numbers(A, e * area)
            for k in range(area):
                entries += (own[k] * _inverse(unit[size])) ** 2
            if e != diagonal[i]:
                other, block = numbers(mirror, e)[0], _Block(own, index(size), index(1))
                if symmetric and 0 <= other < e:
                    block = _Block(numbers(A, other * area), block.across, block.down)
                _choose_scales(block, unit, symmetric, largest, record, lanes)
                # With no mirror, a symmetric world's block is rounding noise, and becomes zero.
                bound = 0.0 if symmetric and other < 0 else largest
                errors += _round_block(block, own, unit, bound, record, lost, lanes)
                record = numbers(record, area + size)
        errors += _compensate(numbers(A, diagonal[i] * area), lost, symmetric, unit[size], lanes)
        squares[world, i, 0], squares[world, i, 1] = errors, entries


@step
def _choose_scales(
    block: _Block, unit: Span, symmetric: bool, largest: float, record: Span, lanes: Lanes
) -> None:
    """The least exponents at which nothing rounds to more than `largest`."""
    size, shared = len(lanes), -EXPONENT_RANGE
    for r in range(size):
        peak = 0.0
        for c in range(size):
            peak = max(
                peak, abs(block.values[r * block.down + c * block.across]) * _inverse(unit[c])
            )
        needed = exponent_of(peak * _inverse(unit[size]) * (2 / (largest + 0.5)))
        record[r] = max(-126, min(needed, 127))
        shared = max(shared, needed - exponent_of(unit[r]))
    for r in range(size if symmetric else 0):
        record[r] = min(shared, EXPONENT_RANGE) + exponent_of(unit[r])


@step
def _round_block(
    block: _Block, own: Span, unit: Span, bound: float, record: Span, lost: Span, lanes: Lanes
) -> float:
    """Write the integers, and add what they miss to `lost`. Return the sum of its squares."""
    size, squares = len(lanes), 0.0
    for r in range(size):
        row_scale, row_squares = power_of_two(record[r]) * unit[size], 0.0
        for c in range(size):
            scale = row_scale * unit[c]
            nearest = np.rint(block.values[r * block.down + c * block.across] * _inverse(scale))
            integer = min(nearest, bound) if nearest > -bound else -bound  # NaN too gets a number
            record[(c + 1) * size + r] = np.int32(integer)
            error = own[r * size + c] - integer * scale
            lost[r * size + c] = lost[r * size + c] + error
            row_squares += (error * _inverse(unit[size])) ** 2
        squares += row_squares
    return squares


@step
def _compensate(exact: Span, lost: Span, symmetric: bool, unit: float, lanes: Lanes) -> float:
    """Turn `lost` into the diagonal block. Return the sum of the squares of what was added."""
    size, squares = len(lanes), 0.0
    for r in range(size if symmetric else 0):
        for c in range(r):
            lost[r * size + c] = lost[c * size + r] = (lost[r * size + c] + lost[c * size + r]) / 2
    for k in range(size * size):
        squares += (lost[k] * _inverse(unit)) ** 2
        lost[k] = lost[k] + exact[k]
    return squares


@step
def _inverse(power: float) -> float:
    return power_of_two(-exponent_of(power))
