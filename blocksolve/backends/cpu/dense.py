"""Packed Cholesky factors, one in each vector lane.

The triangle is stored row after row, with the reciprocal of each diagonal entry. It is factored
in place, four columns at a time.
"""

from blocksolve._jit import step
from blocksolve.analysis.groups import Triangles
from blocksolve.backends.cpu.arrays import Work
from blocksolve.backends.cpu.family import make_family
from blocksolve.backends.cpu.packs import Pack
from blocksolve.backends.cpu.simd import Vector, absolute, fma, fms, sqrt, zero_like
from blocksolve.backends.cpu.spans import Span, prefetch

# Two rows of four sums fill both multiply-add pipes, and leave registers for their operands.
PANEL = 4

Sums = tuple[Vector, Vector, Vector, Vector]


@step
def _row(i: int) -> int:
    return i * (i + 1) >> 1


@step
def factor(tables: Triangles, pack: Pack, L: Span, margin: Span, work: Work) -> None:
    n = pack.size
    for i in range(n):
        margin[i] = fma(work.tiny, absolute(L[_row(i) + i]), work.epsilons)
    for first in range(0, n, PANEL):
        if first:
            _update_panel(L, n, first)
        for j in range(first, min(first + PANEL, n)):
            for e in range(_row(j), _row(j + 1), 2):
                prefetch(L, pack.stored + e)  # the next pack's, while memory is otherwise idle
            pivot = _finish_column(L, n, first, j)
            margin[j] = pivot - margin[j]


@step
def _update_panel(L: Span, n: int, first: int) -> None:
    """Subtract the products of all earlier columns. Rows past the end repeat the last one."""
    last = n - 1
    c0, c1 = _row(first), _row(min(first + 1, last))
    c2, c3 = _row(min(first + 2, last)), _row(min(first + 3, last))
    for i in range(first, n, 2):
        upper, lower = _row(i), _row(min(i + 1, last))
        s0 = s1 = s2 = s3 = t0 = t1 = t2 = t3 = zero_like(L[0])
        for k in range(first):
            a, b = L[upper + k], L[lower + k]
            s0, t0 = fma(s0, a, L[c0 + k]), fma(t0, b, L[c0 + k])
            s1, t1 = fma(s1, a, L[c1 + k]), fma(t1, b, L[c1 + k])
            s2, t2 = fma(s2, a, L[c2 + k]), fma(t2, b, L[c2 + k])
            s3, t3 = fma(s3, a, L[c3 + k]), fma(t3, b, L[c3 + k])
        _subtract(L, upper + first, i - first, (s0, s1, s2, s3))
        if i < last:
            _subtract(L, lower + first, i + 1 - first, (t0, t1, t2, t3))


@step
def _subtract(L: Span, start: int, diagonal: int, sums: Sums) -> None:
    for c in range(PANEL):
        if c <= diagonal:
            L[start + c] = L[start + c] - sums[c]


@step
def _finish_column(L: Span, n: int, first: int, j: int) -> Vector:
    """Subtract the panel's own earlier columns and scale. Return the pivot."""
    top = _row(j)
    pivot = L[top + j]
    for k in range(first, j):
        pivot = fms(pivot, L[top + k], L[top + k])
    inverse = L[top + j] = 1 / sqrt(pivot)
    row = top
    for i in range(j + 1, n):
        row += i
        entry = L[row + j]
        for k in range(PANEL - 1):
            if first + k < j:
                entry = fms(entry, L[row + first + k], L[top + first + k])
        L[row + j] = entry * inverse
    return pivot


@step
def solve(tables: Triangles, pack: Pack, L: Span, x: Span) -> None:
    for i in range(pack.size):
        row, total = _row(i), x[i]
        for k in range(i):
            total = fms(total, L[row + k], x[k])
        x[i] = total * L[row + i]
    for i in range(pack.size - 1, -1, -1):
        row = _row(i)
        known = x[i] = x[i] * L[row + i]
        for k in range(i):
            x[k] = fms(x[k], L[row + k], known)


@step
def profile(
    tables: Triangles, pack: Pack, L: Span, diagonal: Span, pivots: Span, weights: Span
) -> None:
    for i in range(pack.size):
        row = _row(i)
        total = pivots[i] = 1 / (L[row + i] * L[row + i])
        for k in range(i):
            total = fma(total, L[row + k], L[row + k])
        diagonal[i], weights[i] = total, pivots[i] / total
        for k in range(i):
            weights[k] = fma(weights[k], L[row + k] / total, L[row + k])


# One register a vector: the update tile needs all the registers there are.
DENSE = make_family(factor, solve, profile, registers=1)
