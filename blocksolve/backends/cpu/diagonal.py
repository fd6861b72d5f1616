"""Rows that are coupled to nothing. Their factor is `(worlds, rows)` reciprocals."""

import math

import numpy as np

from blocksolve._jit import kernel, step
from blocksolve.analysis.groups import Diagonals
from blocksolve.backends.cpu import threads
from blocksolve.backends.cpu.flow import rows_from
from blocksolve.backends.cpu.spans import Span, numbers
from blocksolve.backends.cpu.threads import share_of
from blocksolve.backends.cpu.work import Work, as_work, is_chosen, mend_pivot, passes
from blocksolve.backends.protocol import Array, Profile, Sizes, Step

NANOSECONDS_PER_ROW = 1.5
# Rows are gathered, inverted and applied this many at a time, so that they stay in L1.
CHUNK_ROWS = 512


class DiagonalPart:
    def __init__(self, tables: Diagonals, sizes: Sizes) -> None:
        self._tables, self._sizes = tables, sizes
        self.storage = np.empty(sizes.worlds * len(tables.rows), sizes.dtype)

    @property
    def nbytes(self) -> int:
        return self.storage.nbytes

    def run(self, step: Step) -> None:
        sweeps = step.columns + (step.values is not None)
        count = self.storage.size
        workers = threads.workers_for(NANOSECONDS_PER_ROW * count * sweeps, count)
        threads.run(_run, workers, self._tables, self.storage, as_work(step, self._sizes))

    def profile(self, out: Profile) -> None:
        rows = self._tables.rows
        with np.errstate(all="ignore"):
            out.diagonal[:, rows] = out.pivots[:, rows] = 1 / self.storage.reshape(-1, len(rows))
        out.weights[:, rows] = 1


@kernel
def _run(worker: int, workers: int, tables: Diagonals, storage: Array, work: Work) -> None:
    position, end = share_of(len(storage), worker, workers)
    while position < end:
        world, first, stop = rows_from(position, min(end, position + CHUNK_ROWS), len(tables.rows))
        inverse, rows = numbers(storage, position), numbers(tables.rows, first)
        count, chosen = _alike(rows, stop - first, work, world)
        if chosen and work.factors:
            _factor(inverse, rows, numbers(tables.slots, first), count, work, world)
        for column in range(work.columns if chosen else 0):
            offset = world * work.n * work.columns + column
            b, x = numbers(work.b, offset), numbers(work.x, offset)
            for i in range(count):
                multiplier = math.sqrt(inverse[i]) if work.half else inverse[i]
                x[rows[i] * work.columns] = b[rows[i] * work.columns] * multiplier
        position += count


@step
def _alike(rows: Span, count: int, work: Work, world: int) -> tuple[int, bool]:
    """How many of these rows the mask treats as it does the first, and whether it chooses them."""
    chosen = is_chosen(work, world, rows[0])
    for i in range(1, count if len(work.where) > work.worlds else 0):
        if is_chosen(work, world, rows[i]) != chosen:
            return i, chosen
    return count, chosen


@step
def _factor(inverse: Span, rows: Span, slots: Span, count: int, work: Work, world: int) -> None:
    values = numbers(work.values, world * work.slots)
    for i in range(count):
        pivot = inverse[i] = values[slots[i]]
        if not passes(pivot, pivot, work):
            inverse[i] = mend_pivot(work, world, rows[i], pivot, pivot)
    for i in range(count):
        inverse[i] = np.float32(1) / inverse[i]
