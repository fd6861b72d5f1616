"""Sparse LDLᵀ for trees and thin factors, one in each vector lane.

A column holds the reciprocal of its pivot, and then its entries of L D: nothing is ever scaled.
Columns are finished in order, and pass on their updates as columns.py describes. The largest entry
of the matrix's diagonal follows the factor.
"""

from blocksolve._runtime.jit import inline
from blocksolve.backends.cpu.direct.packed.columns import FIRST, LAST, PLACE, PULLS, PUSHES, Columns
from blocksolve.backends.cpu.direct.packed.packs import Pack, Traffic, is_padding, retire
from blocksolve.backends.cpu.direct.work import Work, doubtful_lanes, perturb_pivot
from blocksolve.backends.cpu.llvm.spans import (
    Span,
    later,
    numbers,
    short_loop,
    vectors,
)
from blocksolve.backends.cpu.llvm.vectors import Lanes, at_least, fma, fms, zero_like


@inline
def columns_of(tables: Columns, pack: Pack) -> tuple[Span, Span, Span]:
    """Each column's first entry and its number of entries, and each entry's row."""
    return (
        numbers(tables.diagonal, pack.column_start),
        numbers(tables.counts, pack.column_start),
        numbers(tables.entry_row, pack.factor_start),
    )


@inline
def factor(
    tables: Columns, pack: Pack, L: Span, room: Span, traffic: Traffic, work: Work, lanes: Lanes
) -> None:
    """`room` holds the matrix's diagonal, which turns into the pivots' negated reciprocals."""
    diagonal, count, row = columns_of(tables, pack)
    roles = numbers(tables.roles, pack.column_start)
    updates = numbers(tables.updates, pack.column_start)
    largest = zero_like(L[0])
    for j in range(pack.size):
        short_loop()
        room[j] = L[diagonal[j]]
    u = pack.factor_start - pack.column_start
    for j in range(pack.size):
        top, stop, role = diagonal[j], diagonal[j] + count[j], roles[j]
        if role & PULLS:
            pull(tables, pack, L, L, j, u, u + updates[j])
        u, largest = u + updates[j], at_least(room[j], largest)
        _invert(pack, L, j, top, stop, room, work, lanes)
        negated = vectors(room, j * len(lanes), lanes)
        push(role, L, L, top, stop, diagonal, row, negated, traffic)
    L[pack.stored] = largest
    retire(L, pack.stored, traffic)


@inline
def push(
    role: int,
    L: Span,
    M: Span,
    top: int,
    stop: int,
    diagonal: Span,
    row: Span,
    negated: Span,
    traffic: Traffic,
) -> None:
    """Retire the finished column `top : stop`, and push its updates if its role has any.

    The multiples come from M: for an LU the other half, and otherwise L itself. `negated[0]` is the
    column's own negated reciprocal.
    """
    retire(L, top, traffic)
    if not role & PUSHES:
        for e in range(top + 1, stop):
            short_loop()
            retire(L, e, traffic)
    elif role & PLACE == LAST:
        _push_triple(L, M, top, stop - top, diagonal, row, negated, traffic)
    elif role & PLACE:
        _push_within(L, M, top, stop - top, role & PLACE == FIRST, negated, traffic)
    else:
        _push_alone(L, M, top, stop, diagonal, row, negated, traffic)


@inline
def pull(tables: Columns, pack: Pack, L: Span, M: Span, j: int, first: int, stop: int) -> None:
    """Apply those of column j's updates `first : stop` that have not been pushed."""
    diagonal, count, row = columns_of(tables, pack)
    for e in range(diagonal[j], diagonal[j] + count[j]):
        short_loop()
        pack.entry_of[row[e]] = e
    for u in range(first, stop):
        source, entry = tables.update_column[u], tables.update_entry[u]
        if not tables.roles[pack.column_start + source] & PUSHES:
            multiple = M[entry] * L[diagonal[source]]
            for e in range(entry, diagonal[source] + count[source]):
                short_loop()
                target = pack.entry_of[row[e]]
                L[target] = fms(L[target], multiple, L[e])


@inline
def _invert(
    pack: Pack, L: Span, j: int, top: int, stop: int, room: Span, work: Work, lanes: Lanes
) -> None:
    doubtful = doubtful_lanes(L[top], room[j], work)
    if doubtful:
        pivot, kept = numbers(L, top * len(lanes)), numbers(room, j * len(lanes))
        _perturb_pivots(pack, j, doubtful, pivot, kept, work, lanes)
        for e in range(top + 1, stop):
            short_loop()
            L[e] = L[e] * room[j]
    room[j] = negated = -1 / L[top]
    L[top] = 0 - negated


@inline
def _perturb_pivots(
    pack: Pack, j: int, doubtful: int, pivot: Span, diagonal: Span, work: Work, lanes: Lanes
) -> None:
    """Replace the doubtful lanes of column j's `pivot`, and `diagonal` by the column's multiplier.

    That is 0 where a floor zeroes the rest of the column, and otherwise 1.
    """
    for k in range(len(lanes)):
        old = pivot[k]
        if is_padding(pack, k):
            pivot[k], diagonal[k] = pivot[k - 1], diagonal[k - 1]
            continue
        if doubtful >> k & 1:
            row = pack.rows[pack.row_start[k] + j]
            pivot[k] = perturb_pivot(work, pack.world[k], row, old, diagonal[k])
        diagonal[k] = work.rule.has_signs or old > 0


@inline
def _push_alone(
    L: Span,
    M: Span,
    top: int,
    stop: int,
    diagonal: Span,
    row: Span,
    negated: Span,
    traffic: Traffic,
) -> None:
    """Update every ancestor."""
    for e in range(top + 1, stop):
        retire(L, e, traffic)
        target, multiple = diagonal[row[e]] - e, M[e] * negated[0]
        for i in range(e, stop):
            short_loop()
            L[target + i] = fma(L[target + i], multiple, L[i])


@inline
def _push_within(
    L: Span, M: Span, top: int, length: int, first: bool, negated: Span, traffic: Traffic
) -> None:
    """Bring the next column of a triple up to date, after its first or its second."""
    target, multiple = top + length - 1, M[top + 1] * negated[0]
    retire(L, top + 1, traffic)
    if first:
        for i in range(1, length):
            short_loop()
            L[target + i] = fma(L[target + i], multiple, L[top + i])
        return
    before = top - length
    earlier = M[before + 1] * negated[-1]
    retire(L, before + 1, traffic)
    for i in range(1, length):
        short_loop()
        L[target + i] = fma(fma(L[target + i], earlier, L[before + i]), multiple, L[top + i])


@inline
def _push_triple(
    L: Span,
    M: Span,
    c: int,
    length: int,
    diagonal: Span,
    row: Span,
    negated: Span,
    traffic: Traffic,
) -> None:
    """Update all that lies below a triple, whose last column starts at `c` and has this length.

    Ancestors go in pairs, S and T, which share the loads of the triple's own entries.
    """
    a, b = c - 2 * length - 1, c - length  # the other two columns, from the same row
    A, B, C = later(L, a), later(L, b), later(L, c)
    for k in range(1, length, 2):
        retire(L, a + k, traffic)
        retire(L, b + k, traffic)
        retire(L, c + k, traffic)
        S = later(L, diagonal[row[c + k]] - k)
        sa, sb, sc = M[a + k] * negated[-2], M[b + k] * negated[-1], M[c + k] * negated[0]
        S[k] = fma(fma(fma(S[k], sa, A[k]), sb, B[k]), sc, C[k])
        if k + 1 == length:
            break
        retire(L, a + k + 1, traffic)
        retire(L, b + k + 1, traffic)
        retire(L, c + k + 1, traffic)
        T = later(L, diagonal[row[c + k + 1]] - k - 1)
        ta, tb = M[a + k + 1] * negated[-2], M[b + k + 1] * negated[-1]
        tc = M[c + k + 1] * negated[0]
        for i in range(k + 1, length):
            short_loop()
            va, vb, vc = A[i], B[i], C[i]
            S[i] = fma(fma(fma(S[i], sa, va), sb, vb), sc, vc)
            T[i] = fma(fma(fma(T[i], ta, va), tb, vb), tc, vc)
