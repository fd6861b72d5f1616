"""The weight of each row of a matrix, for the row-scaled test of convergence."""

import sys

import numpy as np

from blocksolve._runtime.jit import inline
from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.storage.conversion import Product
from blocksolve.backends.cpu.iterative.products import NANOSECONDS_PER_ENTRY
from blocksolve.backends.cpu.iterative.streaming import prefetch_ahead
from blocksolve.backends.cpu.llvm.spans import Span, numbers
from blocksolve.backends.cpu.llvm.vectors import Lanes
from blocksolve.backends.cpu.runtime.arrays import as_input
from blocksolve.backends.cpu.runtime.matvec import unrolled
from blocksolve.backends.cpu.runtime.scheduler import parallel
from blocksolve.backends.cpu.runtime.shares import share_of
from blocksolve.backends.cpu.runtime.threads import workers_for
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.iterative import PENALTY_RATIO, RowScaling

TINY = sys.float_info.min


def scale_rows(rows: Product, values: Array, scaling: RowScaling) -> None:
    if scaling.weights.size:
        entries = len(scaling.weights) * len(rows.columns) * rows.blocksize**2
        workers = workers_for(NANOSECONDS_PER_ENTRY * entries, scaling.extremes.size // 2)
        matrix = as_input(rows.start), as_input(rows.columns), rows.slots, as_input(values)
        size = rows.blocksize, unrolled(rows.blocksize)
        _scale_rows(workers, *matrix, *size, *scaling)


@parallel
def _scale_rows(
    worker: int,
    workers: int,
    start: Indices,
    indices: Indices,
    slots: Indices | None,
    values: Array,
    blocksize: int,
    lanes: Lanes,
    weights: Array,
    extremes: Array,
) -> None:
    """See `RowScaling`. A worker owns whole parts, each an even share of a world's block rows."""
    size, (worlds, _, parts) = len(lanes) or blocksize, extremes.shape
    pointer, index = numbers(start, 0), numbers(indices, 0)
    begin, end = share_of(worlds * parts, worker, workers)
    for job in range(begin, end):
        world, part = divmod(job, parts)
        A = numbers(values, len(values) // worlds * world)
        weight, heaviest, peak = numbers(weights, world * weights.shape[1]), 0.0, 0.0
        first, stop = share_of(len(start) - 1, part, parts)
        for i in range(first, stop):
            for r in range(size):
                if slots is None:
                    own, others = _read_blocks(A, pointer, index, i, r, size)
                else:
                    own, others = _read_slots(A, pointer, index, i, numbers(slots, 0))
                largest = _larger(own, others)
                inverse = 1 / _larger(largest, TINY) if largest > 0 else 0.0
                weight[i * size + r], heaviest = inverse, _larger(inverse, heaviest)
                if own > PENALTY_RATIO * others:
                    peak = _larger(own, peak)
        extremes[world, 0, part], extremes[world, 1, part] = heaviest, peak


@inline
def _larger(a: float, b: float) -> float:
    """`b` if `a` is NaN."""
    return a if a > b else b


@inline
def _read_blocks(
    A: Span, pointer: Span, index: Span, i: int, r: int, size: int
) -> tuple[float, float]:
    """The magnitudes of the diagonal, and of the largest other entry, in row r of block row i."""
    own, others, turn = 0.0, 0.0, r * (pointer[i + 1] - pointer[i])
    for e in range(pointer[i], pointer[i + 1]):
        row, largest = numbers(A, (e * size + r) * size), 0.0
        if size > 2:  # its turns in a block row ask, between them, for as much of the next
            prefetch_ahead(numbers(A, (pointer[i] * size + turn) * size), size)
            turn += 1
        if index[e] != i:
            for c in range(size):
                largest = _larger(abs(np.float64(row[c])), largest)
        else:
            own = abs(np.float64(row[r]))
            for c in range(size):
                largest = _larger(abs(np.float64(row[c])) if c != r else 0.0, largest)
        others = _larger(largest, others)
    return own, others


@inline
def _read_slots(A: Span, pointer: Span, index: Span, i: int, slot: Span) -> tuple[float, float]:
    """The same for a scalar row whose duplicates, which are adjacent, must first be added."""
    own, others, entry, stop = 0.0, 0.0, 0.0, pointer[i + 1]
    for e in range(pointer[i], stop):
        entry += A[slot[e]]
        if e + 1 == stop or index[e + 1] != index[e]:
            if index[e] == i:
                own = abs(entry)
            else:
                others = _larger(abs(entry), others)
            entry = 0.0
    return own, others
