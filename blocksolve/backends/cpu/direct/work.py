"""One call's work as the kernels of a factor take it: what it chooses, and what they report."""

import functools
import math
from typing import NamedTuple

import numpy as np

from blocksolve._runtime.jit import inline
from blocksolve.backends.cpu.llvm.atomics import (
    atomic_add,
    atomic_max,
    atomic_min,
    atomic_or,
)
from blocksolve.backends.cpu.llvm.spans import numbers
from blocksolve.backends.cpu.llvm.vectors import Vector, absolute, fma, not_positive
from blocksolve.backends.cpu.runtime.arrays import as_input, as_mask
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.direct import (
    ALTERED,
    BAD_PIVOT,
    FLOORED,
    GIVEN_NAN,
    GROWTH,
    LOST_PIVOT,
    MIRROR_EPSILONS,
    NEWS_SHIFT,
    OVERFLOW,
    SINGULAR_PIVOT,
    BlockStatus,
    Call,
    Evidence,
    Pivoting,
    Sizes,
)

NO_BLOCK_STATUS = BlockStatus(*[np.empty(0, np.int32)] * len(BlockStatus._fields))
_UNSHARED = np.empty(0, np.int64), np.empty(0, np.uint8)
TINY = float(np.finfo(np.float64).tiny)  # of the sums of `Evidence`


class Rule(NamedTuple):
    """A pivot passes as it is if it exceeds `relative` · |A[r, r]| + `absolute`. See `Pivoting`."""

    relative: float
    absolute: float
    tiny: float  # the type's smallest normal number
    epsilon: float
    floors: bool
    has_signs: bool  # then its magnitude is compared
    substitute: float
    asymmetry: float  # see `MIRROR_EPSILONS`


class Work(NamedTuple):
    """A `Call` in one Numba type for each float type, so that one kernel serves every call."""

    values: Array
    b: Array
    x: Array
    where: Array  # empty if everything is chosen
    factors: bool
    operation: int
    rcond: float  # 0 if the solve is not judged
    columns: int  # 0 if nothing is solved
    lowest: Array
    rank: Array
    block_of_row: Array
    news: Array
    findings: Array
    board: Array  # see scheduler.py
    # If packs are to compare each value with its mirror, they set a world's byte on any doubt.
    suspects: Array
    worlds: int
    n: int
    slots: int
    blocks: int
    rule: Rule


def as_work(call: Call, sizes: Sizes) -> Work:
    no_input, no_output, rule = _constants(sizes.dtype, sizes.pivoting)
    values, (lowest, rank), b, x, columns, block_status, where, operation, rcond = call
    block_of_row, news, _, findings, _, _ = block_status or NO_BLOCK_STATUS
    return Work(
        no_input if values is None else as_input(values),
        no_input if b is None else as_input(b),
        no_output if x is None else x.ravel(),
        as_mask(where),
        values is not None,
        operation,
        rcond,
        columns,
        lowest,
        rank,
        block_of_row,
        news,
        findings,
        *_UNSHARED,
        sizes.worlds,
        sizes.n,
        sizes.slots,
        sizes.blocks,
        rule,
    )


@functools.lru_cache(maxsize=64)
def _constants(dtype: DType, pivoting: Pivoting) -> tuple[Array, Array, Rule]:
    limits, empty = np.finfo(dtype), np.empty(0, dtype)
    relative, asymmetry = float(dtype.type(pivoting.relative)), MIRROR_EPSILONS * float(limits.eps)
    rule = Rule(
        relative, pivoting.absolute, float(limits.tiny), float(limits.eps), *pivoting[2:], asymmetry
    )
    return as_input(empty), empty, rule


@inline
def skips_world(work: Work, world: int) -> bool:
    """Whether a mask by world leaves this one out."""
    return len(work.where) == work.worlds and not numbers(work.where, world)[0]


@inline
def is_chosen(work: Work, world: int, row: int) -> bool:
    if len(work.where) <= work.worlds:
        return not skips_world(work, world)
    return numbers(work.where, _block(work, world, row))[0] != 0


@inline
def report(work: Work, world: int, block: int, findings: int) -> None:
    atomic_min(work.lowest, world, ALTERED)
    atomic_or(work.findings, world * work.blocks + block, findings << NEWS_SHIFT)


@inline
def report_failure(work: Work, world: int, row: int, findings: int) -> None:
    report(work, world, block_of(work, row), findings)
    rank = numbers(work.rank, row)[0]
    atomic_min(work.lowest, world, rank)
    atomic_max(work.news, 2 * _block(work, world, row), work.n - rank)


@inline
def passes(pivot: float, diagonal: float, work: Work) -> bool:
    size = abs(pivot) if work.rule.has_signs else pivot
    return work.rule.relative * abs(diagonal) + work.rule.absolute < size < math.inf


@inline
def doubtful_lanes(pivot: Vector, diagonal: Vector, work: Work) -> int:
    """A bit for each lane whose pivot does not pass as it is."""
    size = absolute(pivot) + (pivot - pivot) if work.rule.has_signs else pivot
    return not_positive(size - fma(work.rule.absolute, absolute(diagonal), work.rule.relative))


@inline
def perturb_pivot(work: Work, world: int, row: int, pivot: float, diagonal: float) -> float:
    """What to use for a pivot that did not pass as it is; NaN if its row fails."""
    rule, perturbed = work.rule, math.nan
    if rule.has_signs:
        perturbed = math.copysign(rule.substitute, pivot) if rule.substitute else math.nan
    elif rule.floors and rule.relative * diagonal >= rule.absolute:
        perturbed = max(pivot, rule.relative * diagonal)
    if not (abs(pivot) < math.inf and abs(perturbed) < math.inf):
        small = SINGULAR_PIVOT if rule.has_signs else BAD_PIVOT
        lost = SINGULAR_PIVOT if rule.substitute else LOST_PIVOT
        report_failure(work, world, row, small if abs(pivot) < math.inf else lost)
        return math.nan
    if perturbed != pivot:
        report(work, world, block_of(work, row), FLOORED * rule.floors)
        atomic_add(work.news, 2 * _block(work, world, row) + 1, 1)
    return perturbed


@inline
def larger(largest: float, size: float) -> float:
    """Of two magnitudes, where NaN is the largest of all."""
    return size if size > largest or size != size else largest


@inline
def no_evidence() -> Evidence:
    return Evidence(0.0, 0.0, 0.0, 0.0)


@inline
def add_row(sums: Evidence, diagonal: float, x: float, b: float) -> Evidence:
    x, b = 1.0 * x, 1.0 * b
    return add_evidence(sums, Evidence(diagonal * x * x, x * b, abs(x), abs(b)))


@inline
def add_evidence(a: Evidence, b: Evidence) -> Evidence:
    peaks = larger(a.solved, b.solved), larger(a.given, b.given)
    return Evidence(a.norm + b.norm, a.energy + b.energy, peaks[0], peaks[1])


@inline
def judge(work: Work, world: int, row: int, sums: Evidence) -> None:
    """Report what the whole of this row's block shows. Subnormal numbers show nothing."""
    excess = work.rcond * sums.norm - sums.energy
    if not sums.solved < math.inf:
        report(work, world, block_of(work, row), GIVEN_NAN if math.isnan(sums.given) else OVERFLOW)
    elif excess > 0 and excess > work.rule.tiny * (sums.solved + sums.given) + TINY:
        report(work, world, block_of(work, row), GROWTH)


@inline
def block_of(work: Work, row: int) -> int:
    return numbers(work.block_of_row, row)[0]


@inline
def _block(work: Work, world: int, row: int) -> int:
    return world * work.blocks + block_of(work, row)
