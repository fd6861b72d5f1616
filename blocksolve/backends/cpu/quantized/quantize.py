"""Quantizing: find the scaling, and then round each block row, which has one owner.

The scaling is a power of two for each variable, and one for each world. Each row of a block gets
the power of two at which its largest entry just fits. In a symmetric world a block and its mirror
are both made from the lower one, on one scale, so that they round alike. What rounding takes from a
row's blocks is added to its diagonal block.

A whole block is one float64 vector.
"""

import math
from typing import NamedTuple

import numpy as np

from blocksolve._runtime.jit import inline
from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.storage.block_rows import BlockRows
from blocksolve.backends.cpu.llvm.blocks import (
    by_column,
    by_row,
    padded,
    row_peaks,
    transposed,
    trimmed,
)
from blocksolve.backends.cpu.llvm.floats import (
    convert,
    exponent_of,
    inverse_powers,
    leading_powers,
    power_of_two,
    to_integers,
)
from blocksolve.backends.cpu.llvm.spans import Span, numbers, vectors
from blocksolve.backends.cpu.llvm.vectors import (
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
from blocksolve.backends.cpu.runtime.arrays import as_input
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
from blocksolve.backends.protocols.iterative import (
    BALANCING_ROUNDS,
    DIAGONAL_DISCOUNT,
    EXPONENT_RANGE,
    SAMPLED_ROWS,
    UNIT_RANGE,
    Packed,
)

WORLD_RANGE = {4: 120, 8: 1000}  # the largest exponent of a world's scale, by its item size
NANOSECONDS_PER_VALUE = 1.5
# What a stored exponent can say, and the part of that which is a symmetric block's own.
LEAST_SCALE, GREATEST_SCALE, SHARED_RANGE = 2.0**-126, 2.0**127, 2.0**EXPONENT_RANGE


class _Rule(NamedTuple):
    """How one world is rounded."""

    scaling: Vector  # by variable
    world_scale: float
    inverse_scale: float  # its inverse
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
    workers = workers_for(NANOSECONDS_PER_VALUE * values.size, worlds * len(rows.diagonal))
    _find_scaling(min(workers, worlds), rows, values, asymmetric, packed.scaling, sums, limit)
    largest = float(np.iinfo(packed.records.dtype).max)
    results, lanes = (packed, exact.ravel(), squares), (lanes_of(rows.size), lanes_of(rows.size**2))
    matrix, pieces = (rows, mirror, values, asymmetric), cut(worlds * len(rows.diagonal), workers)
    _round(workers, pieces, *matrix, *results, largest, *lanes)


@parallel
def _find_scaling(
    worker: int,
    workers: int,
    rows: BlockRows,
    values: Array,
    asymmetric: Indices,
    scaling: Array,
    sums: Array,
    limit: int,
) -> None:
    """A worker owns whole worlds of `scaling`. In `sums`, each has its coupling and two vectors."""
    size, (begin, end) = rows.size, share_of(len(scaling), worker, workers)
    for world in range(begin, end):
        coupling = numbers(sums, world * (size + 2) * size)
        left, right = numbers(coupling, size * size), numbers(coupling, size * (size + 1))
        largest = _sample(rows, numbers(values, world * len(rows.columns) * rows.size**2), coupling)
        scaling[world, size] = power_of_two(
            max(-limit, min(exponent_of(largest), limit)) if largest else 0
        )
        for k in range(size * size):
            coupling[k] = coupling[k] / scaling[world, size]
        _balance(coupling, size, left, right)
        for c in range(size):
            ratio = right[0] / right[c]
            if not asymmetric[world]:
                ratio = math.sqrt(ratio * left[0] / left[c])
            nearest = exponent_of(ratio * math.sqrt(2))
            scaling[world, c] = power_of_two(max(-UNIT_RANGE, min(nearest, UNIT_RANGE)))


@inline
def _sample(rows: BlockRows, A: Span, coupling: Span) -> float:
    """Sum the magnitudes of the sampled off-diagonal blocks. Return the world's size."""
    area, count, largest = rows.size**2, len(rows.diagonal), 0.0
    for k in range(area):
        coupling[k] = 0
    for i in range(0, count, (count + SAMPLED_ROWS - 1) // SAMPLED_ROWS):
        for e in range(rows.start[i], rows.start[i + 1]):
            share = power_of_two(-DIAGONAL_DISCOUNT) if e == rows.diagonal[i] else 1.0
            for k in range(area):
                magnitude = abs(A[e * area + k])
                if magnitude < math.inf:
                    largest = max(largest, magnitude * share)
                    coupling[k] = coupling[k] + magnitude * (e != rows.diagonal[i])
    return largest


@inline
def _balance(coupling: Span, size: int, left: Span, right: Span) -> None:
    """Scale rows and columns to sums of 1 (Sinkhorn), which undoes any earlier scaling."""
    for k in range(size):
        left[k] = right[k] = 1
    for _ in range(BALANCING_ROUNDS):
        for r in range(size):
            total = 0.0
            for c in range(size):
                total += coupling[r * size + c] * right[c]
            left[r] = 1 / total if total > 0 else 1.0
        for c in range(size):
            total = 0.0
            for r in range(size):
                total += coupling[r * size + c] * left[r]
            right[c] = 1 / total if total > 0 else 1.0


@parallel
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
    """See `Packed`. The owner of a block row writes its records, diagonal blocks and squares."""
    count, length = len(rows.diagonal), len(entries) + len(size)
    position, end = first_piece(pieces, worker)
    while position < end:
        world, first, stop = rows_from(position, end, count)
        A = vectors(values, world * len(mirror) * len(entries), entries)
        scaling = vectors(packed.scaling, world * (len(size) + 1), size)[0]
        scale = packed.scaling[world, -1]
        symmetric, zero = asymmetric[world] == 0, values.dtype.type(0)
        rule = _Rule(padded(scaling), scale, 1 / scale, symmetric, largest, size, entries, zero)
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


@inline
def _wide(block: Vector) -> Vector:
    return padded(convert(block, 0.0))


@inline
def _narrow(block: Vector, rule: _Rule) -> Vector:
    return convert(trimmed(block, rule.entries), rule.zero)


@inline
def _add_squares(totals: Vector, block: Vector, rule: _Rule) -> Vector:
    """Add the square of each entry, relative to the world's scale."""
    relative = block * rule.inverse_scale
    return padded(trimmed(fma(totals, relative, relative), rule.entries))


@inline
def _round_block(A: Span, e: int, mirror: int, rule: _Rule, record: Span) -> Vector:
    """Write the record of block `e`. Return what it misses of the block."""
    own = block = _wide(A[e])
    if rule.symmetric and 0 <= mirror < e:
        block = transposed(_wide(A[mirror]), rule.size)
    # With no mirror, a symmetric world's block is rounding noise, and becomes zero.
    bound = 0.0 if rule.symmetric and mirror < 0 else rule.largest
    scaling = by_column(rule.scaling, rule.size)
    relative = block * rule.inverse_scale * inverse_powers(scaling)
    scales = _choose_scales(row_peaks(absolute(relative), rule.size), rule)
    for r in range(len(rule.size)):
        record[r] = exponent_of(lane(scales, r))
    scales = by_row(scales, rule.size)
    nearest = rint(relative * inverse_powers(scales))
    integers = at_most(at_least(nearest, -bound), bound)  # NaN too gets a number
    columns = transposed(to_integers(integers, record), rule.size)
    vectors(record, len(rule.size), rule.entries)[0] = trimmed(columns, rule.entries)
    return own - integers * (scales * scaling * rule.world_scale)


@inline
def _choose_scales(peaks: Vector, rule: _Rule) -> Vector:
    """The least scale of each row at which its peak rounds to no more than `largest`."""
    needed = leading_powers(peaks * (2 / (rule.largest + 0.5)))
    if not rule.symmetric:
        return at_most(at_least(needed, LEAST_SCALE), GREATEST_SCALE)
    relative, shared = needed * inverse_powers(rule.scaling), 1 / SHARED_RANGE
    for r in range(len(rule.size)):
        shared = max(shared, lane(relative, r))
    return min(shared, SHARED_RANGE) * rule.scaling
