"""Packed LDLᵀ factors, one in each vector lane.

The triangle is stored row after row, with the reciprocal of each pivot on its diagonal. It is
factored in place, a panel of four columns at a time.
"""

from blocksolve._jit import step
from blocksolve.analysis.groups import Triangles
from blocksolve.backends.cpu.family import make_family
from blocksolve.backends.cpu.packs import NUMBERS_PER_LINE, Pack, Traffic, send_home
from blocksolve.backends.cpu.pivots import doubtful_lanes, mend_pivots
from blocksolve.backends.cpu.simd import Lanes, Vector, fma, fms, sqrt, zero_like
from blocksolve.backends.cpu.spans import Span, numbers, prefetch, short_loop, vectors
from blocksolve.backends.cpu.work import Work

# Two rows of four sums fill both multiply-add pipes, and leave registers for their operands.
PANEL = 4

Sums = tuple[Vector, Vector, Vector, Vector]


@step
def _row(i: int) -> int:
    return i * (i + 1) >> 1


@step
def factor(
    tables: Triangles, pack: Pack, L: Span, room: Span, traffic: Traffic, work: Work, lanes: Lanes
) -> None:
    """`room` holds the matrix's diagonal, which turns into D, and the panel's rows of L D."""
    n = pack.size
    D, LD = room, vectors(room, n * len(lanes), lanes)
    for i in range(n):
        short_loop()
        D[i] = L[_row(i) + i]
    ahead, share = traffic.ahead, 2 * PANEL * (2 if len(work.mirrors) else 1)
    for first in range(0, n, PANEL):
        for c in range(PANEL):
            row = _row(min(first + c, n - 1))
            for k in range(first):
                short_loop()
                LD[PANEL * k + c] = L[row + k] * D[k]
        ahead = _update_panel(L, LD, n, first, ahead, share, lanes)
        stop = min(first + PANEL, n)
        for j in range(first, stop):
            _finish_column(pack, L, D, LD, first, j, work, lanes)
        send_home(L, _row(first), _row(stop), traffic)


@step
def _update_panel(
    L: Span, LD: Span, n: int, first: int, ahead: Span, share: int, lanes: Lanes
) -> Span:
    """Subtract the products of all earlier columns. Rows past the end repeat the last one.

    Each tile prefetches its `share` of the next pack's values. Return where that has got to.
    """
    for i in range(first, n, 2):
        for e in range(0, share, 1 if len(lanes) >= NUMBERS_PER_LINE else 2):
            short_loop()
            prefetch(ahead, e)
        ahead = vectors(ahead, share * len(lanes), lanes)
        if not first:
            continue
        upper, lower = _row(i), _row(min(i + 1, n - 1))
        s0 = s1 = s2 = s3 = t0 = t1 = t2 = t3 = zero_like(L[0])
        for k in range(first):
            short_loop()
            a, b, at = L[upper + k], L[lower + k], PANEL * k
            s0, t0 = fma(s0, a, LD[at]), fma(t0, b, LD[at])
            s1, t1 = fma(s1, a, LD[at + 1]), fma(t1, b, LD[at + 1])
            s2, t2 = fma(s2, a, LD[at + 2]), fma(t2, b, LD[at + 2])
            s3, t3 = fma(s3, a, LD[at + 3]), fma(t3, b, LD[at + 3])
        _subtract(L, upper + first, i - first, (s0, s1, s2, s3))
        if i < n - 1:
            _subtract(L, lower + first, i + 1 - first, (t0, t1, t2, t3))
    return ahead


@step
def _subtract(L: Span, start: int, diagonal: int, sums: Sums) -> None:
    for c in range(PANEL):
        if c <= diagonal:
            L[start + c] = L[start + c] - sums[c]


@step
def _finish_column(
    pack: Pack, L: Span, D: Span, LD: Span, first: int, j: int, work: Work, lanes: Lanes
) -> None:
    """Subtract the panel's own earlier columns, and divide by the pivot."""
    top = _row(j)
    pivot = L[top + j]
    for k in range(first, j):
        short_loop()
        LD[k] = L[top + k] * D[k]
        pivot = fms(pivot, L[top + k], LD[k])
    multiplier = inverse = 1 / pivot
    doubtful = doubtful_lanes(pivot, D[j], work)
    if doubtful:
        L[top + j] = pivot
        mended, kept = numbers(L, (top + j) * len(lanes)), numbers(D, j * len(lanes))
        mend_pivots(pack, j, doubtful, mended, kept, work, lanes)
        pivot = L[top + j]
        inverse = 1 / pivot
        multiplier = inverse * D[j]
    D[j], L[top + j], row = pivot, inverse, top
    for i in range(j + 1, pack.size):
        short_loop()
        row += i
        entry = L[row + j]
        for k in range(PANEL - 1):
            if first + k < j:
                entry = fms(entry, L[row + first + k], LD[first + k])
        L[row + j] = entry * multiplier


@step
def solve(tables: Triangles, pack: Pack, L: Span, x: Span, half: bool) -> None:
    for i in range(pack.size):
        short_loop()
        row, total = _row(i), x[i]
        for k in range(i):
            short_loop()
            total = fms(total, L[row + k], x[k])
        x[i] = total
    for i in range(pack.size):
        short_loop()
        x[i] = x[i] * (sqrt(L[_row(i) + i]) if half else L[_row(i) + i])
    for i in range(0 if half else pack.size - 1, 0, -1):
        row, known = _row(i), x[i]
        for k in range(i):
            short_loop()
            x[k] = fms(x[k], L[row + k], known)


@step
def profile(
    tables: Triangles, pack: Pack, L: Span, diagonal: Span, pivots: Span, weights: Span
) -> None:
    for i in range(pack.size):
        short_loop()
        row = _row(i)
        total = pivots[i] = 1 / L[row + i]
        for k in range(i):
            short_loop()
            total = fma(total, L[row + k] * pivots[k], L[row + k])
        diagonal[i], weights[i] = total, pivots[i] / total
        for k in range(i):
            short_loop()
            weights[k] = fma(weights[k], L[row + k] * pivots[k] / total, L[row + k])


# Larger blocks live on the update tile, which needs all the registers there are.
DENSE = make_family(factor, solve, profile, doubled_rows=3 * PANEL, room=PANEL)
