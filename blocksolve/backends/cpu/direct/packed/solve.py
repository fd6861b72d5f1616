"""Substitutions with a tree's factor, one in each vector lane, their verdict, and its profile."""

import math

from blocksolve._runtime.jit import inline
from blocksolve.backends.cpu.direct.packed.columns import FIRST, LAST, PLACE, Columns
from blocksolve.backends.cpu.direct.packed.factor import columns_of
from blocksolve.backends.cpu.direct.packed.packs import Pack, is_padding
from blocksolve.backends.cpu.direct.work import Work, judge, larger
from blocksolve.backends.cpu.llvm.spans import Span, numbers, short_loop, vectors
from blocksolve.backends.cpu.llvm.vectors import (
    Lanes,
    Vector,
    exceeds,
    fma,
    fms,
    peak,
    sqrt,
    zero_like,
)
from blocksolve.backends.protocols.direct import LOWER_HALF


@inline
def solve(tables: Columns, pack: Pack, L: Span, x: Span, half: bool) -> None:
    _forward(tables, pack, L, x)
    if half:
        diagonal = columns_of(tables, pack)[0]
        for j in range(pack.size):
            x[j] = x[j] * sqrt(L[diagonal[j]])
    else:
        _backward(tables, pack, L, x)


@inline
def _forward(tables: Columns, pack: Pack, L: Span, x: Span) -> None:
    (diagonal, count, row), j = columns_of(tables, pack), 0
    while j < pack.size:
        a, length = diagonal[j], count[j]
        ya = x[j] * L[a]
        if tables.roles[pack.column_start + j] & PLACE == FIRST:
            b, c = a + length, a + 2 * length - 1
            x[j + 1] = xb = fms(x[j + 1], L[a + 1], ya)
            yb = xb * L[b]
            x[j + 2] = xc = fms(fms(x[j + 2], L[a + 2], ya), L[b + 1], yb)
            yc = xc * L[c]
            for i in range(1, length - 2):
                short_loop()
                r = row[c + i]
                x[r] = fms(fms(fms(x[r], L[a + 2 + i], ya), L[b + 1 + i], yb), L[c + i], yc)
            j += 3
        else:
            for e in range(a + 1, a + length):
                short_loop()
                x[row[e]] = fms(x[row[e]], L[e], ya)
            j += 1


@inline
def _backward(tables: Columns, pack: Pack, L: Span, x: Span) -> None:
    """Sums run from the root down, so that the entry solved last is needed last."""
    (diagonal, count, row), j = columns_of(tables, pack), pack.size - 1
    while j >= 0:
        c, length, xc = diagonal[j], count[j], x[j]
        if tables.roles[pack.column_start + j] & PLACE == LAST:
            a, b, xa, xb = c - 2 * length - 1, c - length, x[j - 2], x[j - 1]
            for i in range(length - 1, 0, -1):
                short_loop()
                known = x[row[c + i]]
                xa, xb = fms(xa, L[a + i], known), fms(xb, L[b + i], known)
                xc = fms(xc, L[c + i], known)
            x[j] = xc = xc * L[c]
            x[j - 1] = xb = fms(xb, L[b], xc) * L[b - 1]
            x[j - 2] = fms(fms(xa, L[a], xc), L[a - 1], xb) * L[a - 2]
            j -= 3
        else:
            for e in range(c + length - 1, c, -1):
                short_loop()
                xc = fms(xc, L[e], x[row[e]])
            x[j] = xc * L[c]
            j -= 1


@inline
def largest_of(x: Span, size: int) -> Vector:
    largest = zero_like(x[0])
    for j in range(size):
        short_loop()
        largest = peak(largest, x[j])
    return largest


@inline
def judge_lanes(
    tables: Columns,
    pack: Pack,
    L: Span,
    x: Span,
    given: Vector,
    column: int,
    work: Work,
    lanes: Lanes,
) -> None:
    """Judge the solution x, before it replaces `work.b`, whose norm is `given`.

    Keeping the whole diagonal would add a tenth to a robot's traffic. Its largest entry bounds the
    growth well enough to pass nearly every lane; for the others, it is multiplied out after x.
    """
    solved = largest_of(x, pack.size)
    if work.operation == LOWER_HALF:
        solved, given = solved * solved, given * given
    doubtful = exceeds(solved * (L[pack.stored] * work.rcond) - given, zero_like(given))
    if not doubtful:
        return
    diagonal = vectors(x, pack.size * len(lanes), lanes)
    _multiply_out_diagonal(tables, pack, L, diagonal)
    for k in range(len(lanes)):
        short_loop()
        world, rows = pack.world[k], numbers(pack.rows, pack.row_start[k])
        if doubtful >> k & 1 and not is_padding(pack, k):
            b, top, bottom = numbers(work.b, world * work.n * work.columns + column), 0.0, 0.0
            for j in range(pack.size):
                short_loop()
                scale = math.sqrt(1.0 * numbers(diagonal, k)[j * len(lanes)])
                top = larger(
                    top,
                    abs(numbers(x, k)[j * len(lanes)])
                    * (1 if work.operation == LOWER_HALF else scale),
                )
                bottom = larger(bottom, abs(b[rows[j] * work.columns]) / scale)
            judge(work, world, rows[0], top, bottom)


@inline
def _multiply_out_diagonal(tables: Columns, pack: Pack, L: Span, diagonal: Span) -> None:
    top, count, row = columns_of(tables, pack)
    for j in range(pack.size):
        short_loop()
        diagonal[j] = 1 / L[top[j]]
    for j in range(pack.size):
        for e in range(top[j] + 1, top[j] + count[j]):
            short_loop()
            diagonal[row[e]] = fma(diagonal[row[e]], L[e] * L[top[j]], L[e])


@inline
def profile(
    tables: Columns, pack: Pack, L: Span, diagonal: Span, pivots: Span, weights: Span
) -> None:
    top, count, row = columns_of(tables, pack)
    _multiply_out_diagonal(tables, pack, L, diagonal)
    for j in range(pack.size):
        pivots[j], total = 1 / L[top[j]], zero_like(L[0])
        for e in range(top[j] + 1, top[j] + count[j]):
            total = fma(total, L[e] * L[top[j]], L[e] / diagonal[row[e]])
        weights[j] = total + pivots[j] / diagonal[j]
