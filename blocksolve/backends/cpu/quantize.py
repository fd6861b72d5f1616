"""Quantizing: find the variables' units, and then round each block row, which has one owner.

Each row of a block gets the power of two at which its largest entry just fits. In a symmetric
world a block and its mirror are both made from the lower one, on one scale, so that they round
alike. What rounding takes from a row's blocks is added to its diagonal block.

A whole block is one float64 vector.
"""

from typing import NamedTuple

import numpy as np

from blocksolve._jit import kernel, step
from blocksolve.analysis.block_rows import BlockRows
from blocksolve.analysis.indexing import Indices
from blocksolve.backends.cpu import threads
from blocksolve.backends.cpu.arrays import as_input
from blocksolve.backends.cpu.block_lanes import (
    by_column,
    by_row,
    padded,
    row_peaks,
    transposed,
    trimmed,
)
from blocksolve.backends.cpu.floats import (
    convert,
    exponent_of,
    inverse_powers,
    leading_powers,
    to_integers,
)
from blocksolve.backends.cpu.flow import rows_from
from blocksolve.backends.cpu.pieces import Pieces, cut, first_piece, rest_or_next
from blocksolve.backends.cpu.simd import (
    Lanes,
    Vector,
    absolute,
    at_least,
    at_most,
    fma,
    fold,
    lane,
    lanes_of,
    rint,
    splat,
)
from blocksolve.backends.cpu.spans import Span, numbers, vectors
from blocksolve.backends.cpu.units import WORLD_RANGE, find_units
from blocksolve.backends.iterative_protocol import EXPONENT_RANGE, Packed
from blocksolve.backends.protocol import Array

NANOSECONDS_PER_VALUE = 1.5
# What a stored exponent can say, and the part of that which is a symmetric block's own.
LEAST_SCALE, GREATEST_SCALE, SHARED_RANGE = 2.0**-126, 2.0**127, 2.0**EXPONENT_RANGE


class _Rule(NamedTuple):
    """How one world is rounded."""

    units: Vector  # by variable
    world_unit: float
    per_unit: float  # its inverse
    symmetric: bool
    largest: float  # of the integers
    size: Lanes
    entries: Lanes
    zero: float  # of the matrix's type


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
    largest = float(np.iinfo(packed.records.dtype).max)
    results, lanes = (packed, exact.ravel(), squares), (lanes_of(rows.size), lanes_of(rows.size**2))
    matrix, pieces = (rows, mirror, values, asymmetric), cut(worlds * len(rows.diagonal), workers)
    threads.run(_round, workers, pieces, *matrix, *results, largest, *lanes)


@kernel
def _round(
    worker: int,
    workers: int,
    pieces: Pieces,
    rows: BlockRows,
    mirror: Indices,
    values: Array,
    asymmetric: Indices,
    packed: Packed,
    exact: Array,
    squares: Array,
    largest: float,
    size: Lanes,
    entries: Lanes,
) -> None:
    """The owner of a block row writes its records, its diagonal blocks and its squares."""
    count, length = len(rows.diagonal), len(entries) + len(size)
    position, end = first_piece(pieces, worker)
    while position < end:
        world, first, stop = rows_from(position, end, count)
        A = vectors(values, world * len(mirror) * len(entries), entries)
        units = vectors(packed.units, world * (len(size) + 1), size)[0]
        unit = packed.units[world, -1]
        symmetric, zero = asymmetric[world] == 0, values.dtype.type(0)
        rule = _Rule(padded(units), unit, 1 / unit, symmetric, largest, size, entries, zero)
        for i in range(first, stop):
            start, diagonal = numbers(rows.start, i), numbers(rows.diagonal, i)[0]
            place = world * (len(mirror) - count) + start[0] - i
            record = numbers(packed.records, place * length)
            lost = errors = totals = padded(splat(np.float64(0), entries))
            for e in range(start[0], start[1]):
                totals = _add_squares(totals, _wide(A[e]), rule)
                if e != diagonal:
                    error = _round_block(A, e, numbers(mirror, e)[0], rule, record)
                    lost = _wide(_narrow(lost + error, rule))
                    errors, record = _add_squares(errors, error, rule), numbers(record, length)
            if symmetric:
                lost = _wide(_narrow((lost + transposed(lost, size)) / 2, rule))
            job = world * count + i
            vectors(packed.diagonal, 0, entries)[job] = _narrow(lost + _wide(A[diagonal]), rule)
            vectors(exact, 0, entries)[job] = A[diagonal]
            squares[world, i, 0] = fold(_add_squares(errors, lost, rule))
            squares[world, i, 1] = fold(totals)
        position, end = rest_or_next(pieces, position + stop - first, end)


@step
def _wide(block: Vector) -> Vector:
    return padded(convert(block, 0.0))


@step
def _narrow(block: Vector, rule: _Rule) -> Vector:
    return convert(trimmed(block, rule.entries), rule.zero)


@step
def _add_squares(totals: Vector, block: Vector, rule: _Rule) -> Vector:
    """Add the square of each entry, in the world's unit."""
    relative = block * rule.per_unit
    return padded(trimmed(fma(totals, relative, relative), rule.entries))


@step
def _round_block(A: Span, e: int, mirror: int, rule: _Rule, record: Span) -> Vector:
    """Write the record of block `e`. Return what it misses of the block."""
    own = block = _wide(A[e])
    if rule.symmetric and 0 <= mirror < e:
        block = transposed(_wide(A[mirror]), rule.size)
    # With no mirror, a symmetric world's block is rounding noise, and becomes zero.
    bound = 0.0 if rule.symmetric and mirror < 0 else rule.largest
    units = by_column(rule.units, rule.size)
    relative = block * rule.per_unit * inverse_powers(units)
    scales = _choose_scales(row_peaks(absolute(relative), rule.size), rule)
    for r in range(len(rule.size)):
        record[r] = exponent_of(lane(scales, r))
    scales = by_row(scales, rule.size)
    nearest = rint(relative * inverse_powers(scales))
    integers = at_most(at_least(nearest, -bound), bound)  # NaN too gets a number
    columns = transposed(to_integers(integers, record), rule.size)
    vectors(record, len(rule.size), rule.entries)[0] = trimmed(columns, rule.entries)
    return own - integers * (scales * units * rule.world_unit)


@step
def _choose_scales(peaks: Vector, rule: _Rule) -> Vector:
    """The least scale of each row at which its peak rounds to no more than `largest`."""
    needed = leading_powers(peaks * (2 / (rule.largest + 0.5)))
    if not rule.symmetric:
        return at_most(at_least(needed, LEAST_SCALE), GREATEST_SCALE)
    relative, shared = needed * inverse_powers(rule.units), 1 / SHARED_RANGE
    for r in range(len(rule.size)):
        shared = max(shared, lane(relative, r))
    return min(shared, SHARED_RANGE) * rule.units
