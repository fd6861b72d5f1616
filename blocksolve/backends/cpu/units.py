"""The units of a quantized matrix: a power of two for each variable, and one for each world."""

import math

from blocksolve._jit import kernel, step
from blocksolve.analysis.block_rows import BlockRows
from blocksolve.analysis.indexing import Indices
from blocksolve.backends.cpu.floats import exponent_of, power_of_two
from blocksolve.backends.cpu.spans import Span, numbers
from blocksolve.backends.cpu.threads import share_of
from blocksolve.backends.iterative_protocol import (
    BALANCING_ROUNDS,
    DIAGONAL_DISCOUNT,
    SAMPLED_ROWS,
    UNIT_RANGE,
)
from blocksolve.backends.protocol import Array

WORLD_RANGE = {4: 120, 8: 1000}  # the largest exponent of a world's unit, by the size of its type


@kernel
def find_units(
    worker: int,
    workers: int,
    rows: BlockRows,
    values: Array,
    asymmetric: Indices,
    units: Array,
    sums: Array,
    limit: int,
) -> None:
    """A worker owns whole worlds. In `sums`, a world has its coupling and then two vectors."""
    size, (begin, end) = rows.size, share_of(len(units), worker, workers)
    for world in range(begin, end):
        coupling = numbers(sums, world * (size + 2) * size)
        left, right = numbers(coupling, size * size), numbers(coupling, size * (size + 1))
        largest = _sample(rows, numbers(values, world * len(rows.columns) * rows.size**2), coupling)
        units[world, size] = power_of_two(
            max(-limit, min(exponent_of(largest), limit)) if largest else 0
        )
        for k in range(size * size):
            coupling[k] = coupling[k] / units[world, size]
        _balance(coupling, size, left, right)
        for c in range(size):
            ratio = right[0] / right[c]
            if not asymmetric[world]:
                ratio = math.sqrt(ratio * left[0] / left[c])
            nearest = exponent_of(ratio * math.sqrt(2))
            units[world, c] = power_of_two(max(-UNIT_RANGE, min(nearest, UNIT_RANGE)))


@step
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


@step
def _balance(coupling: Span, size: int, left: Span, right: Span) -> None:
    """Scale rows and columns to sums of 1 (Sinkhorn), which undoes any change of units."""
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
