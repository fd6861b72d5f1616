"""LU of trees and thin factors with no exchange of rows, one in each vector lane.

It is L D⁻¹ Mᵀ, where both halves are stored as factor.py stores its one, and take their multiples
from each other. proofs.py has what follows them.

With no exchanges, scaling would not change the rounding, so the matrix is factored as it is. To
equilibrate it would take as long again, so R and C are those that make its diagonal 1. A block that
they do not suit shows a large growth, and is in doubt.
"""

from typing import NamedTuple

from blocksolve._runtime.jit import inline
from blocksolve.backends.cpu.direct.packed.columns import PULLS, Columns
from blocksolve.backends.cpu.direct.packed.factor import columns_of, pull, push
from blocksolve.backends.cpu.direct.packed.packs import Pack, Shape, Traffic
from blocksolve.backends.cpu.direct.packed.proofs import (
    check_pivot,
    finish_solve,
    in_doubt,
    profile_scales,
    record_doubts,
    scale_given,
    scales_of,
)
from blocksolve.backends.cpu.direct.packed.solve import backward, forward
from blocksolve.backends.cpu.direct.work import Work
from blocksolve.backends.cpu.llvm.spans import Span, later, numbers, short_loop
from blocksolve.backends.cpu.llvm.vectors import (
    Lanes,
    Vector,
    absolute,
    at_least,
    at_most,
    sqrt,
    zero_like,
)
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import PROVEN_GROWTH, TRANSPOSED

SHAPE = Shape(halves=2, per_row=2)


class ColumnPairs(NamedTuple):
    columns: Columns
    doubts: Array


@inline
def factor(
    tables: ColumnPairs, pack: Pack, L: Span, room: Span, traffic: Traffic, work: Work, lanes: Lanes
) -> None:
    """`room` gets the pivots' negated reciprocals."""
    columns, apart = tables.columns, pack.stored // 2
    diagonal, count, row = columns_of(columns, pack)
    roles = numbers(columns.roles, pack.column_start)
    updates = numbers(columns.updates, pack.column_start)
    R, C = scales_of(pack, L)
    for j in range(pack.size):
        short_loop()
        R[j] = C[j] = 1 / sqrt(absolute(L[diagonal[j]]))
    u, growth, failed = pack.factor_start - pack.column_start, zero_like(L[0]), 0
    least = growth + 1
    for j in range(pack.size):
        top, stop, role = diagonal[j], diagonal[j] + count[j], roles[j]
        for half in range(2 if role & PULLS else 0):
            short_loop()
            own, twin = later(L, half * apart), later(L, apart - half * apart)
            pull(columns, pack, own, twin, j, u, u + updates[j])
        u += updates[j]
        failed |= check_pivot(pack, j, L[top], work, lanes)
        least = at_most(absolute(L[top]) * R[j] * R[j], least)
        L[top] = L[apart + top] = inverse = 1 / L[top]
        room[j], largest = 0 - inverse, _largest(L, later(L, apart), top + 1, stop, row, R)
        growth = at_least(largest * absolute(inverse) * largest, growth)
        for half in range(2):
            short_loop()
            own, twin = later(L, half * apart), later(L, apart - half * apart)
            ahead, home = later(traffic.ahead, half * apart), later(traffic.home, half * apart)
            moved = Traffic(ahead, home, traffic.streams, lanes)
            push(role, own, twin, top, stop, diagonal, row, later(room, j), moved)
    doubted = in_doubt(growth, PROVEN_GROWTH, least, work) & ~failed
    record_doubts(pack, L, doubted, tables.doubts, traffic, work, lanes)


@inline
def _largest(L: Span, M: Span, first: int, stop: int, row: Span, S: Span) -> Vector:
    """Of a column's entries in both halves, each times the scale of its row."""
    largest = zero_like(L[0])
    for e in range(first, stop):
        short_loop()
        largest = at_least(at_least(absolute(L[e]), absolute(M[e])) * S[row[e]], largest)
    return largest


@inline
def solve(
    tables: ColumnPairs, pack: Pack, L: Span, x: Span, column: int, work: Work, lanes: Lanes
) -> None:
    """In place on x, which holds this column of b."""
    first = pack.stored // 2 * (work.operation == TRANSPOSED)
    given = scale_given(pack, L, x, False, work)
    forward(tables.columns, pack, later(L, first), x)
    backward(tables.columns, pack, later(L, pack.stored // 2 - first), x)
    finish_solve(pack, L, x, False, given, column, work, lanes)


@inline
def profile(
    tables: ColumnPairs, pack: Pack, L: Span, diagonal: Span, pivots: Span, weights: Span
) -> None:
    top = columns_of(tables.columns, pack)[0]
    for j in range(pack.size):
        short_loop()
        pivots[j] = 1 / L[top[j]]
    profile_scales(pack, L, diagonal, weights)
