"""What the LU packs share: their scaling, the proof that they are stable, and a solve's verdict.

After its factor, a pack holds a vector that is 1 in the lanes that are in doubt, then R, then C.
See `Backend.squares`. A set of lanes is an integer with a bit for each.
"""

import math

from blocksolve._runtime.jit import inline
from blocksolve.backends.cpu.direct.packed.packs import Pack, Traffic, is_padding, retire
from blocksolve.backends.cpu.direct.work import (
    Work,
    block_of,
    doubtful_lanes,
    perturb_pivot,
    report,
)
from blocksolve.backends.cpu.llvm.spans import Span, later, numbers, short_loop
from blocksolve.backends.cpu.llvm.vectors import (
    Lanes,
    Vector,
    exceeds,
    lane,
    not_zero,
    peak,
    zero_like,
)
from blocksolve.backends.protocols.direct import GIVEN_NAN, GROWTH, OVERFLOW, TRANSPOSED


@inline
def scales_of(pack: Pack, L: Span) -> tuple[Span, Span]:
    return later(L, pack.stored + 1), later(L, pack.stored + 1 + pack.size)


@inline
def check_pivot(pack: Pack, j: int, pivot: Vector, work: Work, lanes: Lanes) -> int:
    """Fail and return the lanes in which column j's pivot does not pass."""
    failed = doubtful_lanes(pivot, zero_like(pivot), work)
    for k in range(len(lanes) if failed else 0):
        short_loop()
        if failed >> k & 1 and not is_padding(pack, k):
            row = pack.rows[pack.row_start[k] + j]
            perturb_pivot(work, pack.world[k], row, lane(pivot, k), lane(pivot, k))
    return failed


@inline
def in_doubt(growth: Vector, limit: float, least_pivot: Vector, work: Work) -> int:
    """The lanes that grew too much, or whose least scaled pivot may be a rounded zero."""
    zero, epsilon = zero_like(growth), work.rule.epsilon
    faint = math.sqrt(epsilon * math.sqrt(epsilon))
    return exceeds(growth, zero + limit) | exceeds(zero + faint, least_pivot)


@inline
def record_doubts(
    pack: Pack, L: Span, doubted: int, doubts: Span, traffic: Traffic, work: Work, lanes: Lanes
) -> None:
    """This ends a factorization."""
    for k in range(len(lanes)):
        short_loop()
        numbers(L, pack.stored * len(lanes))[k] = doubted >> k & 1
        if len(doubts):
            block = block_of(work, pack.rows[pack.row_start[k]])
            doubts[pack.world[k] * work.blocks + block] = doubted >> k & 1
    for e in range(pack.stored, pack.length):
        short_loop()
        retire(L, e, traffic)


@inline
def scale_given(pack: Pack, L: Span, x: Span, is_scaled: bool, work: Work) -> Vector:
    """Return the norm of the scaled b, which replaces it if the factor `is_scaled`."""
    R, C = scales_of(pack, L)
    scales, norm = C if work.operation == TRANSPOSED else R, zero_like(x[0])
    for j in range(pack.size):
        short_loop()
        norm = peak(norm, x[j] * scales[j])
        if is_scaled:
            x[j] = x[j] * scales[j]
    return norm


@inline
def finish_solve(
    pack: Pack,
    L: Span,
    x: Span,
    is_scaled: bool,
    given: Vector,
    column: int,
    work: Work,
    lanes: Lanes,
) -> None:
    """Scale the solution back, and judge it by the norm that was `given`."""
    R, C = scales_of(pack, L)
    scales, scaled, solved = (
        R if work.operation == TRANSPOSED else C,
        zero_like(given),
        zero_like(given),
    )
    for j in range(pack.size):
        short_loop()
        if is_scaled:
            scaled, x[j] = peak(scaled, x[j]), x[j] * scales[j]
        else:
            scaled = peak(scaled, x[j] / scales[j])
        solved = peak(solved, x[j])
    grown, lost = exceeds(scaled * work.rcond, given), not_zero(solved - solved)
    doubted = not_zero(L[pack.stored])
    for k in range(len(lanes) if work.rcond and grown | lost | doubted else 0):
        short_loop()
        world, rows = pack.world[k], numbers(pack.rows, pack.row_start[k])
        if doubted >> k & 1:
            b = numbers(work.b, world * work.n * work.columns + column)
            for j in range(pack.size):
                short_loop()
                numbers(x, k)[j * len(lanes)] = b[rows[j] * work.columns]
        elif (grown | lost) >> k & 1:
            cause = GIVEN_NAN if math.isnan(lane(given, k)) else OVERFLOW
            report(work, world, block_of(work, rows[0]), cause if lost >> k & 1 else GROWTH)


@inline
def profile_scales(pack: Pack, L: Span, diagonal: Span, weights: Span) -> None:
    R, C = scales_of(pack, L)
    for j in range(pack.size):
        short_loop()
        diagonal[j], weights[j] = 1 / R[j], 1 / C[j]
