"""Sparse LDLᵀ for trees and thin factors, one in each vector lane.

A column holds the reciprocal of its pivot, and then its entries of L D: nothing is ever scaled.
Each column gathers the updates of earlier ones, in the order of the tables.
"""

from blocksolve._jit import step
from blocksolve.analysis.groups import Trees
from blocksolve.analysis.indexing import MAX_INDEX
from blocksolve.backends.cpu.family import make_family
from blocksolve.backends.cpu.packs import Pack, Traffic, send_home
from blocksolve.backends.cpu.pivots import doubtful_lanes, mend_pivots
from blocksolve.backends.cpu.simd import Lanes, fma, fms, sqrt, zero_like
from blocksolve.backends.cpu.spans import Span, numbers, prefetch, short_loop
from blocksolve.backends.cpu.work import Work


@step
def _columns(tables: Trees, pack: Pack) -> tuple[Span, Span, Span]:
    """Each column's first entry and its number of entries, and each entry's row."""
    return (
        numbers(tables.diagonal, pack.column_start),
        numbers(tables.counts, pack.column_start),
        numbers(tables.entry_row, pack.factor_start),
    )


@step
def factor(
    tables: Trees, pack: Pack, L: Span, room: Span, traffic: Traffic, work: Work, lanes: Lanes
) -> None:
    diagonal, count, row = _columns(tables, pack)
    updates, u = numbers(tables.updates, pack.column_start), pack.factor_start - pack.column_start
    for j in range(pack.size):
        top, length = diagonal[j], count[j]
        room[0] = L[top]
        for e in range(top, top + length):
            short_loop()
            prefetch(traffic.ahead, e)
        source, entry = numbers(tables.update_column, u), numbers(tables.update_entry, u)
        done = _subtract_nested(L, top, length, diagonal, count, source, entry, updates[j])
        if done < updates[j]:
            for e in range(top, top + length):
                pack.spare[row[e]] = e
        for k in range(done, updates[j]):
            first, other = entry[k], diagonal[source[k]]
            multiple = L[first] * L[other]
            for e in range(first, other + count[source[k]]):
                short_loop()
                target = pack.spare[row[e]]
                L[target] = fms(L[target], multiple, L[e])
        doubtful = doubtful_lanes(L[top], room[0], work)
        if doubtful:
            pivot = numbers(L, top * len(lanes))
            mend_pivots(pack, j, doubtful, pivot, numbers(room, 0), work, lanes)
            for e in range(top + 1, top + length):
                short_loop()
                L[e] = L[e] * room[0]
        L[top] = 1 / L[top]
        send_home(L, top, top + length, traffic)
        u += updates[j]


@step
def _subtract_nested(
    L: Span,
    top: int,
    length: int,
    diagonal: Span,
    count: Span,
    source: Span,
    entry: Span,
    updates: int,
) -> int:
    """Apply updates for as long as they have all of the column's rows, and return how many.

    In a kinematic tree every update does. They need no index, and go three to one pass.
    """
    done = 0
    while done + 2 < updates:
        a, b, c = entry[done], entry[done + 1], entry[done + 2]
        ka, kb, kc = source[done], source[done + 1], source[done + 2]
        da, db, dc = diagonal[ka], diagonal[kb], diagonal[kc]
        if da + db + dc + count[ka] + count[kb] + count[kc] - a - b - c != 3 * length:
            return done
        ma, mb, mc = L[a] * L[da], L[b] * L[db], L[c] * L[dc]
        for i in range(length):
            short_loop()
            L[top + i] = fms(fms(fms(L[top + i], ma, L[a + i]), mb, L[b + i]), mc, L[c + i])
        done += 3
    while done < updates and diagonal[source[done]] + count[source[done]] - entry[done] == length:
        a = entry[done]
        multiple = L[a] * L[diagonal[source[done]]]
        for i in range(length):
            short_loop()
            L[top + i] = fms(L[top + i], multiple, L[a + i])
        done += 1
    return done


@step
def solve(tables: Trees, pack: Pack, L: Span, x: Span, half: bool) -> None:
    diagonal, count, row = _columns(tables, pack)
    for j in range(pack.size):
        scaled = x[j] * L[diagonal[j]]
        for e in range(diagonal[j] + 1, diagonal[j] + count[j]):
            short_loop()
            x[row[e]] = fms(x[row[e]], L[e], scaled)
    if half:
        for j in range(pack.size):
            x[j] = x[j] * sqrt(L[diagonal[j]])
        return
    for j in range(pack.size - 1, -1, -1):
        total = x[j]
        # From the root down, so that the entry solved last is needed last.
        for e in range(diagonal[j] + count[j] - 1, diagonal[j], -1):
            short_loop()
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


TREE = make_family(factor, solve, profile, doubled_rows=MAX_INDEX, room=0)
