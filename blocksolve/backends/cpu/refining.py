"""Equilibration and iterative refinement. See `Refining` for what each kernel computes.

A row of one world has one owner. The norms are maxima, which no order can change.
"""

import math

import numpy as np

from blocksolve._jit import kernel, step
from blocksolve.analysis.rows import Rows
from blocksolve.backends.cpu import threads
from blocksolve.backends.cpu.atomics import atomic_max
from blocksolve.backends.cpu.flow import rows_from
from blocksolve.backends.cpu.spans import Span, numbers
from blocksolve.backends.cpu.threads import share_of
from blocksolve.backends.cpu.work import Work, as_work, is_chosen, skips_world
from blocksolve.backends.protocol import Array, Sizes, Step
from blocksolve.backends.refining_protocol import (
    ACCURATE_EPSILONS,
    CONVERGED_EPSILONS,
    STALLED,
    Balanced,
    Systems,
    Verdict,
)

NANOSECONDS_PER_ENTRY = 1.5
RUNNING, ACCURATE, INACCURATE, VOID = map(int, Verdict)


class CpuRefining:
    def rescale(self, rows: Rows, old: Array | None, new: Array, sizes: Sizes, step: Step) -> None:
        limits = np.finfo(sizes.dtype)
        scales = new if old is None else old, new, old is None
        bounds = float(limits.tiny), float(limits.max)
        threads.run(_rescale, _workers(rows, sizes), rows, *scales, *bounds, as_work(step, sizes))

    def balance(self, matrix: Balanced, sizes: Sizes, step: Step) -> None:
        threads.run(_balance, _workers(matrix.rows, sizes), matrix, as_work(step, sizes))

    def residual(
        self, matrix: Balanced, systems: Systems, first: bool, sizes: Sizes, step: Step
    ) -> None:
        workers, bits = _workers(matrix.rows, sizes, step.columns), systems.norms.view(np.int64)
        threads.run(_residual, workers, matrix, systems, bits, first, as_work(step, sizes))

    def judge(
        self, systems: Systems, status: Array, first: bool, final: bool, sizes: Sizes, step: Step
    ) -> None:
        _judge(systems, status, first, final, float(np.finfo(sizes.dtype).eps))

    def correct(self, matrix: Balanced, systems: Systems, sizes: Sizes, step: Step) -> None:
        _correct(matrix.scales, systems, as_work(step, sizes))

    def deliver(self, systems: Systems, sizes: Sizes, step: Step) -> None:
        _deliver(systems, as_work(step, sizes))


def _workers(rows: Rows, sizes: Sizes, passes: int = 1) -> int:
    entries = passes * sizes.worlds * len(rows.slots)
    return threads.workers_for(NANOSECONDS_PER_ENTRY * entries, sizes.worlds * sizes.n)


@kernel
def _rescale(
    worker: int,
    workers: int,
    rows: Rows,
    old: Array,
    new: Array,
    starts: bool,
    least: float,
    most: float,
    work: Work,
) -> None:
    start, slot = numbers(rows.start, 0), numbers(rows.slots, 0)
    position, end = share_of(work.worlds * work.n, worker, workers)
    while position < end:
        world, first, stop = rows_from(position, end, work.n)
        values, known = numbers(work.values, world * work.slots), numbers(old, world * work.n)
        for i in range(first, stop):
            if is_chosen(work, world, i):
                diagonal = 1.0 * abs(values[slot[start[i + 1] - 1]])
                if starts and not diagonal > 0:
                    new[world, i] = 0
                else:
                    scale = diagonal**-0.5 if starts else _next_scale(rows, i, values, known)
                    new[world, i] = min(max(scale, least), most)
        position += stop - first


@step
def _next_scale(rows: Rows, i: int, values: Span, old: Span) -> float:
    start, column, slot = numbers(rows.start, i), numbers(rows.columns, 0), numbers(rows.slots, 0)
    weighed = largest = 0.0
    for e in range(start[0], start[1]):
        size = 1.0 * abs(values[slot[e]])
        largest = size if size > largest else largest
        weighed = size * old[column[e]] if size * old[column[e]] > weighed else weighed
    if weighed == 0:
        return 1 / math.sqrt(largest) if largest > 0 else 1.0
    return math.sqrt(1.0 * old[i]) / math.sqrt(weighed) if old[i] > 0 else 1 / weighed


@kernel
def _balance(worker: int, workers: int, matrix: Balanced, work: Work) -> None:
    start, column = numbers(matrix.rows.start, 0), numbers(matrix.rows.columns, 0)
    slot = numbers(matrix.rows.slots, 0)
    position, end = share_of(work.worlds * work.n, worker, workers)
    while position < end:
        world, first, stop = rows_from(position, end, work.n)
        at, S = world * work.slots, numbers(matrix.scales, world * work.n)
        A, kept = numbers(work.values, at), numbers(matrix.kept, at)
        scaled = numbers(matrix.scaled, at)
        for i in range(first, stop):
            if not is_chosen(work, world, i):
                continue
            diagonal, pull = slot[start[i + 1] - 1], 0.0
            for e in range(start[i], start[i + 1]):
                j = column[e]
                entry = 1.0 * S[i] * A[slot[e]] * S[j]
                if j <= i:
                    kept[slot[e]], scaled[slot[e]] = A[slot[e]], entry
                if A[diagonal] == 0:
                    pull += entry * entry * (1.0 * S[j] * A[slot[start[j + 1] - 1]] * S[j])
            if A[diagonal] == 0:
                scaled[diagonal] = math.copysign(0.0, -pull)
        position += stop - first


@kernel
def _residual(
    worker: int, workers: int, A: Balanced, systems: Systems, bits: Array, first: bool, work: Work
) -> None:
    """`bits` is the norms as integers, which rise as they do."""
    start, column = numbers(A.rows.start, 0), numbers(A.rows.columns, 0)
    slot, stride = numbers(A.rows.slots, 0), work.columns
    position, end = share_of(work.worlds * work.n, worker, workers)
    while position < end:
        world, top, bottom = rows_from(position, end, work.n)
        position += bottom - top
        values, S = numbers(A.kept, world * work.slots), numbers(A.scales, world * work.n)
        for k in range(0 if skips_world(work, world) else stride):
            at, running = world * work.n * stride + k, systems.verdict[world, k] == RUNNING
            b, x, r = numbers(work.b, at), numbers(systems.x, at), numbers(systems.r, at)
            norms: tuple[float, ...] = 0.0, 0.0, 0.0, 0.0
            for i in range(top, bottom):
                if not is_chosen(work, world, i):
                    continue
                left = 1.0 * b[i * stride] if running else 0.0
                size, lost = abs(left), 0.0
                for e in range(start[i], start[i + 1] if running and not first else 0):
                    term = 1.0 * values[slot[e]] * x[column[e] * stride]
                    left, error = _two_sum(left, -term)
                    size, lost = size + abs(term), lost + error
                left += lost
                r[i * stride] = S[i] * left
                norms = _raised(norms, abs(left), size, 1.0 * S[i])
            for which in range(4):
                cell = 4 * (world * stride + k) + which
                atomic_max(bits, cell, np.float64(norms[which]).view(np.int64))


@step
def _two_sum(a: float, b: float) -> tuple[float, float]:
    """The rounded sum, and exactly what the rounding lost (Knuth)."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


@step
def _raised(norms: tuple[float, ...], left: float, size: float, scale: float) -> tuple[float, ...]:
    if not size < math.inf:
        return math.inf, math.inf, math.inf, math.inf
    plain, scaled = (max(norms[0], left), max(norms[1], size)), (scale * left, scale * size)
    return plain[0], plain[1], max(norms[2], scaled[0]), max(norms[3], scaled[1])


@kernel
def _judge(systems: Systems, status: Array, first: bool, final: bool, epsilon: float) -> None:
    worlds, columns = systems.verdict.shape
    for world in range(worlds):
        systems.running[world] = False
        for k in range(columns):
            norms = numbers(systems.norms, 4 * (world * columns + k))
            if first and (status[world] != 0 or norms[1] == math.inf):
                systems.verdict[world, k] = VOID
            elif systems.verdict[world, k] == RUNNING:
                stalled = not (first or norms[2] < STALLED * systems.last[world, k])
                if final or stalled or _within(norms, CONVERGED_EPSILONS * epsilon):
                    accurate = _within(norms, ACCURATE_EPSILONS * epsilon)
                    systems.verdict[world, k] = ACCURATE if accurate else INACCURATE
                else:
                    systems.running[world] = True
            systems.last[world, k] = norms[2]
            norms[0] = norms[1] = norms[2] = norms[3] = 0.0


@step
def _within(norms: Span, error: float) -> bool:
    return norms[0] <= error * norms[1] < math.inf and norms[2] <= error * norms[3] < math.inf


@kernel
def _correct(scales: Array, systems: Systems, work: Work) -> None:
    for world in range(work.worlds):
        for i in range(work.n if systems.running[world] else 0):
            for k in range(work.columns if is_chosen(work, world, i) else 0):
                if systems.verdict[world, k] == RUNNING:
                    systems.x[world, i, k] += 1.0 * scales[world, i] * systems.r[world, i, k]


@kernel
def _deliver(systems: Systems, work: Work) -> None:
    for world in range(work.worlds):
        spoiled, x = False, numbers(work.x, world * work.n * work.columns)
        for k in range(work.columns):
            spoiled |= systems.verdict[world, k] == INACCURATE
        for i in range(work.n):
            for k in range(work.columns if is_chosen(work, world, i) else 0):
                void = spoiled or systems.verdict[world, k] == VOID
                x[i * work.columns + k] = math.nan if void else systems.x[world, i, k]
