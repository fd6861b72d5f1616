"""Substitutions with a tree's factor, one in each vector lane, their verdict, and its profile."""

from blocksolve._runtime.jit import inline
from blocksolve.backends.cpu.direct.packed.columns import FIRST, LAST, PLACE, Columns
from blocksolve.backends.cpu.direct.packed.factor import columns_of
from blocksolve.backends.cpu.direct.packed.packs import Pack, is_padding
from blocksolve.backends.cpu.direct.work import Work, add_row, judge, no_evidence
from blocksolve.backends.cpu.llvm.spans import Span, numbers, short_loop, vectors
from blocksolve.backends.cpu.llvm.vectors import (
    Lanes,
    Vector,
    exceeds,
    fma,
    fms,
    sqrt,
    zero_like,
)
from blocksolve.backends.protocols.direct import LOWER_HALF, UPPER_HALF


@inline
def solve(
    tables: Columns, pack: Pack, L: Span, x: Span, column: int, work: Work, lanes: Lanes
) -> None:
    """In place on x, which holds this column of b.

    To keep the whole diagonal would add a tenth to a robot's traffic. With its largest entry in
    place of each, the Rayleigh quotient is bounded well enough to pass nearly every lane.
    """
    diagonal, energy = columns_of(tables, pack)[0], zero_like(x[0])
    if work.operation == UPPER_HALF:
        for j in range(pack.size):
            short_loop()
            x[j] = x[j] / sqrt(L[diagonal[j]])
    else:
        energy = forward(tables, pack, L, x)
    if work.operation == LOWER_HALF:
        for j in range(pack.size):
            x[j] = x[j] * sqrt(L[diagonal[j]])
        return
    squares = backward(tables, pack, L, x)
    doubtful = exceeds(squares * (L[pack.stored] * work.rcond) - energy, zero_like(energy))
    if doubtful and work.rcond:
        _judge_lanes(tables, pack, L, x, doubtful, column, work, lanes)


@inline
def forward(tables: Columns, pack: Pack, L: Span, x: Span) -> Vector:
    """Return bᵀ A⁻¹ b."""
    (diagonal, count, row), j, energy = columns_of(tables, pack), 0, zero_like(x[0])
    while j < pack.size:
        a, length = diagonal[j], count[j]
        ya = x[j] * L[a]
        energy = fma(energy, x[j], ya)
        if tables.roles[pack.column_start + j] & PLACE == FIRST:
            b, c = a + length, a + 2 * length - 1
            x[j + 1] = xb = fms(x[j + 1], L[a + 1], ya)
            yb = xb * L[b]
            x[j + 2] = xc = fms(fms(x[j + 2], L[a + 2], ya), L[b + 1], yb)
            yc = xc * L[c]
            energy = fma(fma(energy, xb, yb), xc, yc)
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
    return energy


@inline
def backward(tables: Columns, pack: Pack, L: Span, x: Span) -> Vector:
    """Return xᵀx. Sums run from the root down, so that the entry solved last is needed last."""
    (diagonal, count, row), j, squares = columns_of(tables, pack), pack.size - 1, zero_like(x[0])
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
            x[j - 2] = xa = fms(fms(xa, L[a], xc), L[a - 1], xb) * L[a - 2]
            squares = fma(fma(fma(squares, xc, xc), xb, xb), xa, xa)
            j -= 3
        else:
            for e in range(c + length - 1, c, -1):
                short_loop()
                xc = fms(xc, L[e], x[row[e]])
            x[j] = xc = xc * L[c]
            squares = fma(squares, xc, xc)
            j -= 1
    return squares


@inline
def _judge_lanes(
    tables: Columns,
    pack: Pack,
    L: Span,
    x: Span,
    doubtful: int,
    column: int,
    work: Work,
    lanes: Lanes,
) -> None:
    """Judge these lanes of x, before it replaces `work.b`. The diagonal goes after it."""
    diagonal = vectors(x, pack.size * len(lanes), lanes)
    _multiply_out_diagonal(tables, pack, L, diagonal)
    for k in range(len(lanes)):
        short_loop()
        if doubtful >> k & 1 and not is_padding(pack, k):
            world, rows, sums = pack.world[k], numbers(pack.rows, pack.row_start[k]), no_evidence()
            b = numbers(work.b, world * work.n * work.columns + column)
            for j in range(pack.size):
                short_loop()
                own = numbers(diagonal, k)[j * len(lanes)], numbers(x, k)[j * len(lanes)]
                sums = add_row(sums, own[0], own[1], b[rows[j] * work.columns])
            judge(work, world, rows[0], sums)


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
