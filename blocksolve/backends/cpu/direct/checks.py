"""The check of symmetry, and the end of a call: each world's codes, and NaN where it failed."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from blocksolve._runtime.jit import inline, task
from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.symbolic.schedule import Mirrors
from blocksolve.backends.cpu.direct.sequence import Demand
from blocksolve.backends.cpu.direct.work import Work, is_chosen, report_failure, skips_world
from blocksolve.backends.cpu.llvm.spans import Span, numbers
from blocksolve.backends.cpu.runtime.scheduler import RESULT, Task, task_workers
from blocksolve.backends.cpu.runtime.shares import rows_from, share_of
from blocksolve.backends.protocols.direct import (
    ASYMMETRY,
    BAD_ENTRY,
    CODES,
    MIRROR_EPSILONS,
    NEWS_SHIFT,
    NO_FAILURE,
    SOLVE_FINDINGS,
    Sizes,
)
from blocksolve.errors import Failure

NANOSECONDS_PER_PAIR = 1.0
HARMLESS = int(Failure.FLOORED)  # the highest code that never raises or warns


class MirrorCheck(NamedTuple):
    """If packs have compared the values already, it visits only the worlds that they suspect."""

    mirrors: Mirrors
    sizes: Sizes

    def tasks(self, demand: Demand) -> Iterator[Task]:
        worlds, n = self.sizes.worlds, self.sizes.n
        nanoseconds = NANOSECONDS_PER_PAIR * worlds * len(self.mirrors.lower.slots)
        if demand.factors:
            workers = task_workers(nanoseconds, worlds * n)
            yield Task(_check_mirrors, self.mirrors, workers)


class Settlement(NamedTuple):
    """The last stage of a call. Its result is whether no world has a code above `HARMLESS`."""

    perm: Indices
    status: Indices
    records: Indices
    floored: Indices
    failure: Indices

    def tasks(self, demand: Demand) -> Iterator[Task]:
        yield Task(_settle, self)


@task
def _check_mirrors(worker: int, workers: int, mirrors: Mirrors, work: Work) -> None:
    """Workers share out all worlds' rows, or with suspects whole worlds. They only report."""
    lower, start = mirrors.lower, mirrors.lower.start
    slot, mirror = lower.slots, lower.mirrors
    position, end = share_of(work.worlds * work.n, worker, workers)
    if len(work.suspects):
        position, end = position // work.n * work.n, end // work.n * work.n
    while position < end:
        world, first, stop = rows_from(position, end, work.n)
        position += stop - first
        if len(work.suspects):
            if not work.suspects[world]:
                continue
            work.suspects[world] = 0
        values = numbers(work.values, world * work.slots)
        # Most matrices are exactly symmetric, and pass in one loop with no branch.
        exact = True
        for e in range(start[first], 0 if skips_world(work, world) else start[stop]):
            exact &= values[slot[e]] == values[mirror[e]]
        if not exact:
            _check_rows(mirrors, first, stop, values, work, world)


@inline
def allowed_gap(own: float, far: float, tolerance: float) -> float:
    """Between two mirrors, by the sizes of their rows' diagonals. See `MIRROR_EPSILONS`."""
    rounding = tolerance * math.sqrt(own) * math.sqrt(far)
    return min(rounding, math.sqrt(tolerance / MIRROR_EPSILONS) * min(own, far))


@inline
def _check_rows(
    mirrors: Mirrors, first: int, stop: int, values: Span, work: Work, world: int
) -> None:
    start, column = mirrors.lower.start, mirrors.lower.columns
    slot, mirror = mirrors.lower.slots, mirrors.lower.mirrors
    tolerance = work.rule.asymmetry
    for i in range(first, stop):
        own = abs(values[slot[start[i + 1] - 1]])
        for e in range(start[i], start[i + 1] - 1):
            j, gap = column[e], abs(values[slot[e]] - values[mirror[e]])
            if gap <= tolerance * min(abs(values[slot[e]]), abs(values[mirror[e]])):
                continue
            limit = allowed_gap(own, abs(values[slot[start[j + 1] - 1]]), tolerance)
            if not gap <= limit:
                a, b = mirrors.rows[i], mirrors.rows[j]
                cause = ASYMMETRY if gap + limit < math.inf else BAD_ENTRY
                report_failure(work, world, a if work.rank[a] > work.rank[b] else b, cause)


@task
def _settle(worker: int, workers: int, job: Settlement, work: Work) -> None:
    """One worker turns the reports into `status` and the `BlockStatus`, and spoils failed x."""
    status, floored, failure = job.status, job.floored, job.failure
    work.board[RESULT] = 1
    for world in range(work.worlds):
        if (work.factors or work.rcond) and not skips_world(work, world):
            lowest, work.lowest[world] = work.lowest[world], NO_FAILURE
            if len(failure) and (lowest != NO_FAILURE or failure[world] or floored[world]):
                lowest = _tally(job, work, world)
            if lowest == NO_FAILURE:
                status[world] = 0
            else:
                status[world] = (job.perm[lowest] if len(job.perm) else lowest) + 1
        if status[world] or (len(failure) and failure[world] > HARMLESS):
            work.board[RESULT] = 0
        for row in range(work.n if status[world] else 0):
            x = numbers(work.x, (world * work.n + row) * work.columns)
            for k in range(work.columns if is_chosen(work, world, row) else 0):
                x[k] = math.nan


@inline
def _tally(job: Settlement, work: Work, world: int) -> int:
    """Record the chosen blocks' news, and sum up the world. Return its lowest failed rank."""
    first, by_block = world * work.blocks, len(work.where) > work.worlds
    news, records = numbers(work.news, 2 * first), numbers(job.records, 2 * first)
    findings, kept = numbers(work.findings, first), 0 if work.factors else ~SOLVE_FINDINGS
    worst = floored = code = 0
    for block in range(work.blocks):
        found = findings[block] & ((1 << NEWS_SHIFT) - 1)
        if not by_block or work.where[first + block]:
            found = found & kept | findings[block] >> NEWS_SHIFT
            if work.factors:
                records[2 * block], records[2 * block + 1] = news[2 * block], news[2 * block + 1]
        findings[block] = found
        news[2 * block] = news[2 * block + 1] = 0
        worst, floored = max(worst, records[2 * block]), floored + records[2 * block + 1]
        code = max(code, _code(found))
    job.floored[world], job.failure[world] = floored, code
    return work.n - worst if worst else NO_FAILURE


@inline
def _code(findings: int) -> int:
    bit = 0
    while findings >> bit:
        bit += 1
    return CODES[bit - 1] if bit else 0
