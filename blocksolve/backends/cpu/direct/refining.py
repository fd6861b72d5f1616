"""Equilibration and iterative refinement. See `Refining` for what each kernel computes.

A row of one world has one owner. The norms are maxima, which no order can change. The kernels that
do not read the matrix run on the calling thread.
"""

import math

import numpy as np

from blocksolve._runtime.jit import inline
from blocksolve.analysis.storage.rows import Rows
from blocksolve.backends.cpu.direct.work import (
    Work,
    as_work,
    block_of,
    is_chosen,
    larger,
    report,
    skips_world,
)
from blocksolve.backends.cpu.llvm.atomics import atomic_max
from blocksolve.backends.cpu.llvm.spans import Span, numbers, short_loop
from blocksolve.backends.cpu.llvm.vectors import fms, lane, splat
from blocksolve.backends.cpu.runtime.arrays import as_mask
from blocksolve.backends.cpu.runtime.scheduler import parallel
from blocksolve.backends.cpu.runtime.shares import rows_from, share_of
from blocksolve.backends.cpu.runtime.threads import workers_for
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import (
    BAD_ENTRY,
    GIVEN_NAN,
    GROWTH,
    INACCURACY,
    OVERFLOW,
    Call,
    Sizes,
)
from blocksolve.backends.protocols.refining import (
    ACCURATE_EPSILONS,
    CONVERGED_EPSILONS,
    ENDED,
    NORMS,
    ROW_EPSILONS,
    SETTLED,
    STALLED,
    WEAK_DIAGONAL,
    Balanced,
    Combination,
    Systems,
)

NANOSECONDS_PER_ENTRY = 1.5


class CpuRefining:
    def rescale(self, rows: Rows, old: Array | None, new: Array, sizes: Sizes, call: Call) -> None:
        limits = np.finfo(sizes.dtype)
        scales = new if old is None else old, new, old is None
        bounds = float(limits.tiny), float(limits.max)
        _rescale(_workers(rows, sizes), rows, *scales, *bounds, as_work(call, sizes))

    def balance(self, matrix: Balanced, scaled: Array, sizes: Sizes, call: Call) -> None:
        _balance(_workers(matrix.rows, sizes), matrix, scaled, as_work(call, sizes))

    def equilibrate(
        self,
        rows: Rows,
        old: Array | None,
        new: Array,
        kept: Array | None,
        sizes: Sizes,
        call: Call,
    ) -> None:
        limits = np.finfo(sizes.dtype)
        arrays = new[:0] if old is None else old, new, new[:0] if kept is None else kept
        bounds = float(limits.tiny), float(limits.max)
        _equilibrate(_workers(rows, sizes), rows, *arrays, *bounds, as_work(call, sizes))

    def combine(
        self, combination: Combination, source: Array, out: Array, where: Array | None
    ) -> None:
        worlds, rows, columns = out.shape
        terms = worlds * len(combination.places) * columns
        workers = workers_for(NANOSECONDS_PER_ENTRY * terms, worlds * rows)
        _combine(workers, combination, source, out, as_mask(where))

    def choose(self, doubts: Array, out: Array, sizes: Sizes, call: Call) -> None:
        _choose(1, as_mask(doubts), as_mask(call.where), out.view(np.uint8))

    def residual(
        self, matrix: Balanced, systems: Systems, first: bool, sizes: Sizes, call: Call
    ) -> None:
        workers, bits = _workers(matrix.rows, sizes, call.columns), systems.norms.view(np.int64)
        _residual(workers, matrix, systems, bits, first, as_work(call, sizes))

    def judge(
        self, systems: Systems, status: Array, first: bool, final: bool, sizes: Sizes, call: Call
    ) -> None:
        _judge(1, systems, status, first, final, float(np.finfo(sizes.dtype).eps), call.rcond)

    def correct(self, matrix: Balanced, systems: Systems, sizes: Sizes, call: Call) -> None:
        _correct(1, matrix, systems, as_work(call, sizes))

    def report(self, systems: Systems, status: Array, sizes: Sizes, call: Call) -> None:
        _report(1, systems, status, as_work(call, sizes))

    def deliver(self, systems: Systems, sizes: Sizes, call: Call) -> None:
        _deliver(1, systems, as_work(call, sizes))


def _workers(rows: Rows, sizes: Sizes, columns: int = 1) -> int:
    entries = columns * sizes.worlds * len(rows.slots)
    return workers_for(NANOSECONDS_PER_ENTRY * entries, sizes.worlds * sizes.n)


@parallel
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
    """`old` and `new` are `(worlds, n)`. Workers share out all worlds' rows of `new`."""
    start, slot = numbers(rows.start, 0), numbers(rows.slots, 0)
    position, end = share_of(work.worlds * work.n, worker, workers)
    while position < end:
        world, first, stop = rows_from(position, end, work.n)
        values, known = numbers(work.values, world * work.slots), numbers(old, world * work.n)
        for i in range(first, stop):
            if is_chosen(work, world, i):
                diagonal = 1.0 * abs(values[slot[start[i + 1] - 1]])
                if starts and (not diagonal > 0 or _is_weak(rows, i, values, diagonal)):
                    new[world, i] = 0
                else:
                    scale = (
                        1 / math.sqrt(diagonal) if starts else _next_scale(rows, i, values, known)
                    )
                    new[world, i] = min(max(scale, least), most)
        position += stop - first


@inline
def _is_weak(rows: Rows, i: int, values: Span, diagonal: float) -> bool:
    start, column, slot = numbers(rows.start, 0), numbers(rows.columns, 0), numbers(rows.slots, 0)
    is_weak = False
    for e in range(start[i], start[i + 1] - 1):
        short_loop()
        size = 1.0 * abs(values[slot[e]])
        if size > WEAK_DIAGONAL * diagonal:
            other = 1.0 * abs(values[slot[start[column[e] + 1] - 1]])
            is_weak |= 0 < WEAK_DIAGONAL * math.sqrt(other) * math.sqrt(diagonal) < size
    return is_weak


@inline
def _next_scale(rows: Rows, i: int, values: Span, old: Span) -> float:
    start, column, slot = numbers(rows.start, i), numbers(rows.columns, 0), numbers(rows.slots, 0)
    weighed = largest = 0.0
    for e in range(start[0], start[1]):
        short_loop()
        size = 1.0 * abs(values[slot[e]])
        largest = size if size > largest else largest
        weighed = size * old[column[e]] if size * old[column[e]] > weighed else weighed
    if weighed == 0:
        return 1 / math.sqrt(largest) if largest > 0 else 1.0
    if abs(weighed * old[i] - 1) < SETTLED:
        return 1.0 * old[i]
    return math.sqrt(1.0 * old[i]) / math.sqrt(weighed) if old[i] > 0 else 1 / weighed


@parallel
def _balance(worker: int, workers: int, matrix: Balanced, out: Array, work: Work) -> None:
    """The owner of row i writes its slots with j ≤ i, in `kept` and in `out`."""
    start, column = numbers(matrix.rows.start, 0), numbers(matrix.rows.columns, 0)
    slot = numbers(matrix.rows.slots, 0)
    position, end = share_of(work.worlds * work.n, worker, workers)
    while position < end:
        world, first, stop = rows_from(position, end, work.n)
        at, S = world * work.slots, numbers(matrix.left, world * work.n)
        A, kept = numbers(work.values, at), numbers(matrix.kept, at)
        scaled = numbers(out, at)
        for i in range(first, stop):
            if not is_chosen(work, world, i):
                continue
            diagonal, pull = slot[start[i + 1] - 1], 0.0
            for e in range(start[i], start[i + 1]):
                short_loop()
                j = column[e]
                entry = 1.0 * S[i] * A[slot[e]] * S[j]
                if j <= i:
                    kept[slot[e]], scaled[slot[e]] = A[slot[e]], entry
                if not abs(A[slot[e]]) < math.inf:
                    report(work, world, block_of(work, i), BAD_ENTRY)
                if A[diagonal] == 0:
                    pull += entry * entry * (1.0 * S[j] * A[slot[start[j + 1] - 1]] * S[j])
            if A[diagonal] == 0:
                scaled[diagonal] = math.copysign(0.0, -pull)
        position += stop - first


@parallel
def _equilibrate(
    worker: int,
    workers: int,
    rows: Rows,
    old: Array,
    new: Array,
    kept: Array,
    least: float,
    most: float,
    work: Work,
) -> None:
    """Workers share out all worlds' rows of `new`, and of `kept`. `old` and `kept` may be empty."""
    start, column, slot = numbers(rows.start, 0), numbers(rows.columns, 0), numbers(rows.slots, 0)
    position, end = share_of(work.worlds * work.n, worker, workers)
    while position < end:
        world, first, stop = rows_from(position, end, work.n)
        position += stop - first
        A, copy = numbers(work.values, world * work.slots), numbers(kept, world * work.slots)
        known = numbers(old, world * work.n)
        for i in range(first, 0 if skips_world(work, world) else stop):
            if not is_chosen(work, world, i):
                continue
            largest, is_finite = 0.0, True
            for e in range(start[i], start[i + 1]):
                short_loop()
                entry = A[slot[e]]
                size = 1.0 * abs(entry) * known[column[e]] if len(old) else 1.0 * abs(entry)
                largest = size if size > largest else largest
                if len(kept):
                    copy[slot[e]] = entry
                    is_finite &= abs(entry) < math.inf
            new[world, i] = min(max(1 / largest, least), most) if largest else 1.0
            if not is_finite:
                report(work, world, block_of(work, i), BAD_ENTRY)


@parallel
def _combine(
    worker: int, workers: int, combination: Combination, source: Array, out: Array, where: Array
) -> None:
    """Workers share out all worlds' rows of `out`."""
    start, place = numbers(combination.start, 0), numbers(combination.places, 0)
    weight, (worlds, rows, columns) = numbers(combination.weights, 0), out.shape
    position, end = share_of(worlds * rows, worker, workers)
    while position < end:
        world, first, stop = rows_from(position, end, rows)
        position += stop - first
        for k in range(columns if not len(where) or where[world] else 0):
            given = numbers(source, world * source.shape[1] * columns + k)
            target = numbers(out, world * rows * columns + k)
            for i in range(first, stop):
                total = 0.0
                for e in range(start[i], start[i + 1]):
                    short_loop()
                    total += weight[e] * given[place[e] * columns]
                target[i * columns] = total


@parallel
def _choose(worker: int, workers: int, doubts: Array, where: Array, out: Array) -> None:
    """One worker fills `out`, which is `(worlds, blocks)`. The other two are flat."""
    worlds, blocks = out.shape
    for world in range(worlds):
        for block in range(blocks):
            at = world * blocks + block
            is_chosen = not len(where) or where[at if len(where) > worlds else world] != 0
            out[world, block] = is_chosen and doubts[at] != 0


@parallel
def _residual(
    worker: int, workers: int, A: Balanced, systems: Systems, bits: Array, first: bool, work: Work
) -> None:
    """Workers share out the rows of r. All raise `bits`: the norms as integers, in one order."""
    start, column = numbers(A.rows.start, 0), numbers(A.rows.columns, 0)
    slot, stride = numbers(A.rows.slots, 0), work.columns
    least, root = work.rule.tiny / work.rule.epsilon, math.sqrt(work.rule.epsilon)
    position, end = share_of(work.worlds * work.n, worker, workers)
    while position < end:
        world, top, bottom = rows_from(position, end, work.n)
        position += bottom - top
        values = numbers(A.kept, world * work.slots)
        R, C = numbers(A.left, world * work.n), numbers(A.right, world * work.n)
        for k in range(0 if skips_world(work, world) else stride):
            at, i = world * work.n * stride + k, top
            b, x, r = numbers(work.b, at), numbers(systems.x, at), numbers(systems.r, at)
            while i < bottom:  # a run of one block's rows at a time
                block, chosen = block_of(work, i), is_chosen(work, world, i)
                running = chosen and not systems.verdict[world, block, k]
                norms: tuple[float, ...] = 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
                while i < bottom and block_of(work, i) == block:
                    if running:
                        left, scale = 1.0 * b[i * stride], R[i] if A.is_scaled else 1.0
                        size, lost = abs(left) + least / scale, 0.0
                        for e in range(start[i], 0 if first else start[i + 1]):
                            short_loop()
                            entry, known = 1.0 * values[slot[e]], 1.0 * x[column[e] * stride]
                            left, error = _less_product(left, entry, known)
                            size, lost = size + abs(entry) * (abs(known) + least), lost + error
                        left += lost
                        solved = step = 0.0
                        if not first:
                            unit = 1 / (1.0 * C[i])
                            solved = abs(x[i * stride]) * unit
                            step = abs(r[i * stride]) * (1.0 if A.is_scaled else unit)
                            counts = abs(left) > root * size and (A.is_scaled or b[i * stride] != 0)
                            if counts and _is_adrift(A, world, i, root):
                                solved = math.inf
                        r[i * stride] = scale * left
                        norms = _raised(norms, abs(left), size, solved, step, 1.0 * R[i])
                    elif chosen:
                        r[i * stride] = 0
                    i += 1
                cell = NORMS * ((world * work.blocks + block) * stride + k)
                for which in range(NORMS if running else 0):
                    atomic_max(bits, cell + which, np.float64(abs(norms[which])).view(np.int64))


@inline
def _less_product(total: float, a: float, b: float) -> tuple[float, float]:
    """total − a b, rounded, and what the two roundings lost (Knuth; Dekker)."""
    product = a * b
    left = total - product
    part = left - total
    of_product = lane(fms(splat(product, (0,)), a, b), 0)
    return left, (total - (left - part)) - (product + part) + of_product


@inline
def _is_adrift(A: Balanced, world: int, i: int, faint: float) -> bool:
    if not _has_weak_diagonal(A, world, i):
        return False
    for e in range(A.rows.start[i], A.rows.start[i + 1] - 1):
        short_loop()
        j, entry = A.rows.columns[e], 1.0 * abs(A.kept[world, A.rows.slots[e]])
        size = A.left[world, i] * entry * A.right[world, j]
        if entry > 0 and size < faint and _has_weak_diagonal(A, world, j):
            return True
    return False


@inline
def _has_weak_diagonal(A: Balanced, world: int, i: int) -> bool:
    diagonal = 1.0 * abs(A.kept[world, A.rows.slots[A.rows.start[i + 1] - 1]])
    return A.left[world, i] * diagonal * A.right[world, i] * WEAK_DIAGONAL < 1


@inline
def _raised(
    norms: tuple[float, ...], left: float, size: float, x: float, step: float, scale: float
) -> tuple[float, ...]:
    return (
        larger(norms[0], left),
        larger(norms[1], size),
        larger(norms[2], scale * left),
        larger(norms[3], scale * size),
        larger(norms[4], x),
        larger(norms[5], left / size if left else 0.0),
        larger(norms[6], step),
    )


@parallel
def _judge(
    worker: int,
    workers: int,
    systems: Systems,
    status: Array,
    first: bool,
    final: bool,
    epsilon: float,
    rcond: float,
) -> None:
    """From each running system's norms to its `verdict`, and its world's `running`."""
    worlds, blocks, columns = systems.verdict.shape
    verdict = numbers(systems.verdict, 0)
    given, last = numbers(systems.given, 0), numbers(systems.last, 0)
    for world in range(worlds):
        systems.running[world] = False
        for system in range(world * blocks * columns, (world + 1) * blocks * columns):
            if verdict[system]:
                continue
            norms = numbers(systems.norms, NORMS * system)
            left = np.cbrt(norms[0]) * np.cbrt(norms[2]) * np.cbrt(norms[5])
            stalled = not (first or left < STALLED * last[system])
            if first:
                given[system] = norms[3]
            is_large = not final and math.sqrt(epsilon) * norms[4] > given[system]
            moves = is_large and rcond * norms[6] > epsilon * norms[4]
            if status[world]:
                verdict[system] = ENDED
            elif not norms[1] + norms[3] < math.inf:
                verdict[system] = ENDED | (GIVEN_NAN if math.isnan(given[system]) else OVERFLOW)
            elif not (final or stalled or (_has_converged(norms, epsilon) and not moves)):
                systems.running[world] = True
            elif not _within(norms, ACCURATE_EPSILONS * epsilon):
                verdict[system] = ENDED | INACCURACY
            else:
                verdict[system] = ENDED | GROWTH * (moves or rcond * norms[4] > given[system])
            last[system] = left
            for which in range(NORMS):
                norms[which] = 0.0


@inline
def _has_converged(norms: Span, epsilon: float) -> bool:
    return _within(norms, CONVERGED_EPSILONS * epsilon) and norms[5] <= ROW_EPSILONS * epsilon


@inline
def _within(norms: Span, error: float) -> bool:
    return norms[0] <= error * norms[1] and norms[2] <= error * norms[3]


@parallel
def _correct(worker: int, workers: int, A: Balanced, systems: Systems, work: Work) -> None:
    """Add to `systems.x`, row by row."""
    for world in range(work.worlds):
        for i in range(work.n if systems.running[world] else 0):
            scale = A.right[world, i] if A.is_scaled else 1.0
            for k in range(work.columns):
                if not systems.verdict[world, block_of(work, i), k]:
                    systems.x[world, i, k] += scale * systems.r[world, i, k]


@parallel
def _report(worker: int, workers: int, systems: Systems, status: Array, work: Work) -> None:
    """From the verdicts to the block status, and to `spoiled`."""
    for world in range(work.worlds):
        for k in range(work.columns):
            systems.spoiled[world, k] = status[world] != 0
            for block in range(work.blocks):
                findings = systems.verdict[world, block, k] & ~ENDED
                if findings:
                    report(work, world, block, findings)
                    systems.spoiled[world, k] |= findings != GROWTH


@parallel
def _deliver(worker: int, workers: int, systems: Systems, work: Work) -> None:
    """From `systems.x` to the chosen rows of `work.x`."""
    for world in range(work.worlds):
        x = numbers(work.x, world * work.n * work.columns)
        for i in range(0 if skips_world(work, world) else work.n):
            for k in range(work.columns if is_chosen(work, world, i) else 0):
                spoiled = systems.spoiled[world, k]
                x[i * work.columns + k] = math.nan if spoiled else systems.x[world, i, k]
