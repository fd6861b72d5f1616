"""What is done with a tree's factor, one in each vector lane: substitutions, and its profile."""

from blocksolve._jit import step
from blocksolve.backends.cpu.packs import Pack
from blocksolve.backends.cpu.simd import fma, fms, sqrt, zero_like
from blocksolve.backends.cpu.spans import Span, short_loop
from blocksolve.backends.cpu.tree import columns_of
from blocksolve.backends.cpu.tree_roles import FIRST, LAST, PLACE, Columns


@step
def solve(tables: Columns, pack: Pack, L: Span, x: Span, half: bool) -> None:
    _forward(tables, pack, L, x)
    if half:
        diagonal = columns_of(tables, pack)[0]
        for j in range(pack.size):
            x[j] = x[j] * sqrt(L[diagonal[j]])
    else:
        _backward(tables, pack, L, x)


@step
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


@step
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


@step
def profile(
    tables: Columns, pack: Pack, L: Span, diagonal: Span, pivots: Span, weights: Span
) -> None:
    top, count, row = columns_of(tables, pack)
    for j in range(pack.size):
        diagonal[j] = pivots[j] = 1 / L[top[j]]
    for j in range(pack.size):
        for e in range(top[j] + 1, top[j] + count[j]):
            diagonal[row[e]] = fma(diagonal[row[e]], L[e] * L[top[j]], L[e])
    for j in range(pack.size):
        total = zero_like(L[0])
        for e in range(top[j] + 1, top[j] + count[j]):
            total = fma(total, L[e] * L[top[j]], L[e] / diagonal[row[e]])
        weights[j] = total + pivots[j] / diagonal[j]
