"""Rows that are coupled to nothing. Their factor is `(worlds, rows)` reciprocals."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from blocksolve._runtime.jit import inline, task
from blocksolve._runtime.memory import allocate
from blocksolve.analysis.indexing import Indices, arange, lengths
from blocksolve.analysis.symbolic.groups import Diagonals
from blocksolve.backends.cpu.direct.sequence import Demand
from blocksolve.backends.cpu.direct.work import (
    Work,
    block_of,
    doubtful_lanes,
    is_chosen,
    passes,
    perturb_pivot,
    report,
    skips_world,
)
from blocksolve.backends.cpu.llvm.spans import Span, numbers, prefetch, vectors
from blocksolve.backends.cpu.llvm.vectors import Lanes, lanes_of, not_zero
from blocksolve.backends.cpu.runtime.scheduler import Task, task_workers
from blocksolve.backends.cpu.runtime.shares import rows_from, share_of
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import (
    GIVEN_NAN,
    LOWER_HALF,
    OVERFLOW,
    Profile,
    Sizes,
)

NANOSECONDS_PER_ROW = 0.5
VECTORS_AHEAD = 16  # how far the four arrays are prefetched: the hardware stops at each page's end


class _Job(NamedTuple):
    tables: Diagonals
    adjacent: Indices  # see `_count_adjacent`
    lanes: Lanes
    storage: Array


class DiagonalPart:
    def __init__(self, tables: Diagonals, sizes: Sizes, memo: Memo, width: int) -> None:
        self._tables, self._lanes = tables, lanes_of(width)
        self._adjacent = memo.get(Diagonals, lambda: _count_adjacent(tables))
        self.storage = allocate((sizes.worlds * len(tables.rows),), sizes.dtype)

    @property
    def nbytes(self) -> int:
        return self.storage.nbytes

    def adopt_mirrors(self, mirrors: Indices) -> bool:
        return True  # it has none

    def tasks(self, demand: Demand) -> Iterator[Task]:
        count, visits = self.storage.size, demand.factors + demand.columns
        workers = task_workers(NANOSECONDS_PER_ROW * count * visits, count)
        yield Task(_run, _Job(self._tables, self._adjacent, self._lanes, self.storage), workers)

    def profile(self) -> Iterator[Task]:
        yield Task(_profile, _Job(self._tables, self._adjacent, self._lanes, self.storage))


def _count_adjacent(tables: Diagonals) -> Indices:
    """For each row, how many from it on follow one another, and have slots that do too."""
    count = len(tables.rows)
    breaks = ((lengths(tables.rows) != 1) | (lengths(tables.slots) != 1)).nonzero()[0] + 1
    start = np.concatenate([[0], breaks, [count]]).astype(np.int32)
    return start[1:].repeat(lengths(start)) - arange(count)


@task
def _run(worker: int, workers: int, job: _Job, work: Work) -> None:
    """Factor and solve. A worker owns a range of all worlds' rows, in `storage` and in x."""
    tables, adjacent, lanes, storage = job.tables, job.adjacent, job.lanes, job.storage
    rows, slots = tables.rows, tables.slots
    is_half = work.operation >= LOWER_HALF
    in_vectors = work.columns <= 1 and not is_half and len(work.where) <= work.worlds
    position, end = share_of(len(storage), worker, workers)
    while position < end:
        world, i, stop = rows_from(position, end, len(tables.rows))
        position += stop - i
        inverse = numbers(storage, world * len(tables.rows))
        while i < stop and not skips_world(work, world):
            if in_vectors:
                count = min(adjacent[i], stop - i) // len(lanes)
                at, slot = world * work.n + rows[i], world * work.slots + slots[i]
                i += _run_vectors(vectors(inverse, i, lanes), count, at, slot, work, lanes)
            if i < stop and is_chosen(work, world, rows[i]):
                _run_row(numbers(inverse, i), world, rows[i], slots[i], work)
            i += 1


@inline
def _run_vectors(inverse: Span, count: int, at: int, slot: int, work: Work, lanes: Lanes) -> int:
    """Take adjacent rows for as long as their pivots pass and x is finite, and return how many."""
    pivots = vectors(work.values, slot, lanes)
    b, x = vectors(work.b, at, lanes), vectors(work.x, at, lanes)
    for v in range(count):
        prefetch(inverse, v + VECTORS_AHEAD)
        if work.factors:
            prefetch(pivots, v + VECTORS_AHEAD)
            if doubtful_lanes(pivots[v], pivots[v], work):
                return v * len(lanes)
            inverse[v] = 1 / pivots[v]
        if work.columns:
            prefetch(b, v + VECTORS_AHEAD)
            prefetch(x, v + VECTORS_AHEAD)
            solved = b[v] * inverse[v]
            if not_zero(solved - solved):
                return v * len(lanes)
            x[v] = solved
    return count * len(lanes)


@inline
def _run_row(inverse: Span, world: int, row: int, slot: int, work: Work) -> None:
    if work.factors:
        pivot = inverse[0] = numbers(work.values, world * work.slots)[slot]
        if not passes(pivot, pivot, work):
            inverse[0] = perturb_pivot(work, world, row, pivot, pivot)
        inverse[0] = np.float32(1) / inverse[0]
    at = (world * work.n + row) * work.columns
    b, x = numbers(work.b, at), numbers(work.x, at)
    multiplier = math.sqrt(inverse[0]) if work.operation >= LOWER_HALF else inverse[0]
    findings = 0  # a lone row has no growth, so only what is not finite counts
    for column in range(work.columns):
        given = b[column]
        x[column] = solved = given * multiplier
        findings |= GIVEN_NAN if given != given else OVERFLOW * (solved - solved != 0)
    if findings and work.rcond:
        report(work, world, block_of(work, row), findings)


@task
def _profile(worker: int, workers: int, job: _Job, out: Profile) -> None:
    """One worker fills this part's rows of the `Profile`."""
    rows, (worlds, n) = job.tables.rows, out.pivots.shape
    for world in range(worlds):
        inverse = numbers(job.storage, world * len(rows))
        diagonal, pivots = numbers(out.diagonal, world * n), numbers(out.pivots, world * n)
        for i in range(len(rows)):
            diagonal[rows[i]] = pivots[rows[i]] = np.float32(1) / inverse[i]
            numbers(out.weights, world * n)[rows[i]] = 1
