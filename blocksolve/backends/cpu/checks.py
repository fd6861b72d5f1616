"""The check of symmetry, and the end of a step: each world's status, and NaN where it failed."""

import math

import numpy as np

from blocksolve._jit import kernel, step
from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.schedule import Mirrors
from blocksolve.backends.cpu import threads
from blocksolve.backends.cpu.arrays import Work, as_work, report_failure
from blocksolve.backends.cpu.flow import rows_from
from blocksolve.backends.cpu.spans import Span, numbers
from blocksolve.backends.cpu.threads import share_of
from blocksolve.backends.protocol import (
    MIRROR_EPSILONS,
    NO_FAILURE,
    PIVOT_EPSILONS,
    Array,
    Sizes,
    Step,
)

NANOSECONDS_PER_PAIR = 1.0


def check_mirrors(mirrors: Mirrors, sizes: Sizes, step: Step) -> None:
    pairs = sizes.worlds * len(mirrors.lower.slots)
    workers = threads.workers_for(NANOSECONDS_PER_PAIR * pairs, sizes.worlds * sizes.n)
    threads.run(_check_mirrors, workers, mirrors, as_work(step, sizes))


def settle(perm: Indices, status: Array, sizes: Sizes, step: Step) -> None:
    x = np.empty(0, sizes.dtype) if step.x is None else step.x.ravel()
    _settle(perm, status, step.failures.lowest, step.values is not None, x, sizes.n * step.columns)


@kernel
def _check_mirrors(worker: int, workers: int, mirrors: Mirrors, work: Work) -> None:
    lower, start = mirrors.lower, numbers(mirrors.lower.start, 0)
    slot, mirror = numbers(lower.slots, 0), numbers(lower.mirrors, 0)
    position, end = share_of(work.worlds * work.n, worker, workers)
    while position < end:
        world, first, stop = rows_from(position, end, work.n)
        values = numbers(work.values, world * work.slots)
        # Most matrices are exactly symmetric, and pass in one loop with no branch.
        exact = True
        for e in range(start[first], start[stop]):
            exact &= values[slot[e]] == values[mirror[e]]
        if not exact:
            _check_rows(mirrors, first, stop, values, work, world)
        position += stop - first


@step
def _check_rows(
    mirrors: Mirrors, first: int, stop: int, values: Span, work: Work, world: int
) -> None:
    start, column = numbers(mirrors.lower.start, 0), numbers(mirrors.lower.columns, 0)
    slot, mirror = numbers(mirrors.lower.slots, 0), numbers(mirrors.lower.mirrors, 0)
    tolerance = work.epsilons * (MIRROR_EPSILONS / PIVOT_EPSILONS)
    for i in range(first, stop):
        allowed = tolerance * math.sqrt(abs(values[slot[start[i + 1] - 1]]))
        for e in range(start[i], start[i + 1] - 1):
            j, gap = column[e], abs(values[slot[e]] - values[mirror[e]])
            if gap != 0 and not gap <= allowed * math.sqrt(abs(values[slot[start[j + 1] - 1]])):
                a, b = mirrors.rows[i], mirrors.rows[j]
                report_failure(work, world, a if work.rank[a] > work.rank[b] else b)


@kernel
def _settle(
    perm: Indices, status: Indices, lowest: Indices, factored: bool, x: Array, length: int
) -> None:
    for world in range(len(status)):
        if factored:
            status[world] = 0 if lowest[world] == NO_FAILURE else perm[lowest[world]] + 1
            lowest[world] = NO_FAILURE
        if status[world]:
            for i in range(world * length, (world + 1) * length):
                x[i] = math.nan
