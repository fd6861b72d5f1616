"""Sparse LDLᵀ for trees and thin factors, one in each vector lane.

A column holds the reciprocal of its pivot, and then its entries of L D: nothing is ever scaled.
Each column gathers the updates of earlier ones, in the order of the tables.
"""

from blocksolve._jit import step
from blocksolve.analysis.groups import Trees
from blocksolve.backends.cpu.arrays import Work
from blocksolve.backends.cpu.packs import Family, Pack, make_kernels
from blocksolve.backends.cpu.simd import absolute, fma, fms, zero_like
from blocksolve.backends.cpu.spans import Span, numbers


@step
def _columns(tables: Trees, pack: Pack) -> tuple[Span, Span, Span]:
    """Each column's first entry and its number of entries, and each entry's row."""
    return (
        numbers(tables.diagonal, pack.column_start),
        numbers(tables.counts, pack.column_start),
        numbers(tables.entry_row, pack.factor_start),
    )


@step
def factor(tables: Trees, pack: Pack, L: Span, margin: Span, work: Work) -> None:
    diagonal, count, row = _columns(tables, pack)
    updates, u = numbers(tables.updates, pack.column_start), pack.factor_start - pack.column_start
    source, entry = numbers(tables.update_column, 0), numbers(tables.update_entry, 0)
    place = pack.spare  # where in the current column each row is
    for j in range(pack.size):
        top, length, placed = diagonal[j], count[j], False
        threshold = fma(work.tiny, absolute(L[top]), work.epsilons)
        for _ in range(updates[j]):
            k, first = source[u], entry[u]
            stop, multiple = diagonal[k] + count[k], L[first] * L[diagonal[k]]
            if stop - first == length:  # the same rows, as is always so in a kinematic tree
                for i in range(length):
                    L[top + i] = fms(L[top + i], multiple, L[first + i])
            else:
                if not placed:
                    for e in range(top, top + length):
                        place[row[e]], placed = e, True
                for e in range(first, stop):
                    target = place[row[e]]
                    L[target] = fms(L[target], multiple, L[e])
            u += 1
        margin[j], L[top] = L[top] - threshold, 1 / L[top]


@step
def solve(tables: Trees, pack: Pack, L: Span, x: Span) -> None:
    diagonal, count, row = _columns(tables, pack)
    for j in range(pack.size):
        scaled = x[j] * L[diagonal[j]]
        for e in range(diagonal[j] + 1, diagonal[j] + count[j]):
            x[row[e]] = fms(x[row[e]], L[e], scaled)
    for j in range(pack.size - 1, -1, -1):
        total = x[j]
        # From the root down, so that the entry solved last is needed last.
        for e in range(diagonal[j] + count[j] - 1, diagonal[j], -1):
            total = fms(total, L[e], x[row[e]])
        x[j] = total * L[diagonal[j]]


@step
def profile(
    tables: Trees, pack: Pack, L: Span, diagonal: Span, pivots: Span, weights: Span
) -> None:
    top, count, row = _columns(tables, pack)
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


# Two registers a vector, which halves the index work of these short loops.
TREE = Family(*make_kernels(factor, solve, profile), registers=2)
