"""Pivots for a sparse symmetric matrix, from one multifrontal factorization on the host.

A *front* is the dense matrix of a supernode: its own rows, those that its children have *delayed*,
and all that they touch. Of the first two sorts, a row or a pair is eliminated if it passes the
threshold test, and the others are delayed again (Duff and Reid, 1983). Only the order and the pairs
are kept.
"""

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from blocksolve._runtime.jit import inline, routine
from blocksolve._runtime.memory import require_tables
from blocksolve.analysis.indexing import Indices, arange, is_identity, lengths, owners
from blocksolve.analysis.symbolic.analysis import Symbolic
from blocksolve.analysis.symbolic.schedule import pivots_itself
from blocksolve.analysis.symbolic.supernodes import find_supernodes
from blocksolve.backends.cpu.direct.rotations import diagonalize
from blocksolve.direct.kinds.base import Floats
from blocksolve.direct.kinds.transform import Transform

FRONTS_AT_ONCE = 3  # the largest front, its update, and what waits on the stack


def plan_pairs(
    symbolic: Symbolic, A: sp.csr_array, threshold: float, null: float
) -> Transform | None:
    """`A` is equilibrated. Each pivot has this `threshold` of its column's largest entry.

    Over 0.4, a root might have none. A column with no entry over `null` is a rounded zero. The
    result is None if the plan's own pivots pass.
    """
    require_tables(8 * FRONTS_AT_ONCE * int(symbolic.counts.max()) ** 2, "choosing the pivots")
    caller, n = symbolic.rows[symbolic.order], len(symbolic.rows)
    first = find_supernodes(symbolic.parent_step, symbolic.counts)
    last, step = first[1:] - 1, symbolic.parent_step[first[1:] - 1]
    children = np.bincount(owners(first)[(last + step)[step > 0]], minlength=len(last))
    skips = pivots_itself(symbolic, False).repeat(lengths(symbolic.block_start))[last]
    ordered = A[caller][:, caller]
    entries = ordered.indptr.astype(np.int32), ordered.indices.astype(np.int32), ordered.data
    order, partner, turns = arange(n), arange(n), np.zeros((n, 2))
    turns[:, 0] = 1
    _factor_fronts(*entries, first, children, skips, threshold, null, order, partner, turns)
    if is_identity(order) and is_identity(partner):
        return None
    places = caller.repeat(2), np.column_stack([caller, caller[partner]]).ravel()
    left = sp.csr_array((turns.ravel(), places), shape=(n, n))
    left.eliminate_zeros()
    return Transform(left, left.T.tocsr(), caller[order])


@routine
def _factor_fronts(
    start: Indices,
    columns: Indices,
    values: Floats,
    first: Indices,
    children: Indices,
    skips: NDArray[np.bool_],
    threshold: float,
    null: float,
    order: Indices,
    partner: Indices,
    turns: Floats,
) -> None:
    """Fill `order`. Row i becomes `turns[i, 0]` times itself plus `turns[i, 1]` times its partner.

    The stack has each waiting child's rows, how many of them it delayed, and their upper triangle.
    """
    place, names, done = np.full(len(order), -1, np.int32), np.empty(len(order), np.int32), 0
    stack = [(names[:0].copy(), 0, np.empty((0, 0)))][:0]
    for s in range(len(children)):
        if skips[s]:
            done = first[s + 1]
            continue
        size, waiting = 0, len(stack) - children[s]
        for child in range(waiting, len(stack)):
            for i in range(stack[child][1]):
                size = _enter(stack[child][0][i], place, names, size)
        for j in range(first[s], first[s + 1]):
            size = _enter(j, place, names, size)
        summed = size
        for child in range(waiting, len(stack)):
            for row in stack[child][0]:
                size = _enter(row, place, names, size)
        for e in range(start[first[s]], start[first[s + 1]]):
            if columns[e] >= first[s + 1]:
                size = _enter(columns[e], place, names, size)

        F = np.zeros((size, size))
        for j in range(first[s], first[s + 1]):
            for e in range(start[j], start[j + 1]):
                if columns[e] >= j:
                    F[place[j], place[columns[e]]] += values[e]
        while len(stack) > waiting:
            rows, _, update = stack.pop()
            for i in range(len(rows)):
                for j in range(i, len(rows)):
                    a, b = place[rows[i]], place[rows[j]]
                    F[min(a, b), max(a, b)] += update[i, j]
        for i in range(size):
            place[names[i]] = -1
            for j in range(i if i < summed else 0):
                F[i, j] = F[j, i]

        taken = _take_pivots(F, summed, threshold, null, names, partner, turns)
        for i in range(taken if size > summed else size):
            order[done] = names[i]
            done += 1
        if size > summed:
            for i in range(summed, size):
                for k in range(taken):
                    if F[k, i]:
                        _subtract(F[i, i:], F[k, i] / F[k, k], F[k, i:])
            stack.append((names[taken:size].copy(), summed - taken, F[taken:, taken:].copy()))


@inline
def _enter(row: int, place: Indices, names: Indices, size: int) -> int:
    """Give a row its place in the front, if it has none. Return the front's size."""
    if place[row] >= 0:
        return size
    place[row], names[size] = size, row
    return size + 1


@inline
def _take_pivots(
    F: Floats,
    summed: int,
    threshold: float,
    null: float,
    names: Indices,
    partner: Indices,
    turns: Floats,
) -> int:
    """Eliminate what may be of the first `summed` rows, which are kept whole. Return how many."""
    taken = tried = failures = 0
    while failures < summed - taken:
        tried = tried + 1 if failures else max(tried, taken)
        tried = tried if tried < summed else taken
        row, largest, best, other = F[tried], 0.0, 0.0, tried
        for j in range(taken, len(F)):
            if j != tried:
                largest = max(largest, abs(row[j]))
                if j < summed and abs(row[j]) > best:
                    best, other = abs(row[j]), j
        if max(largest, abs(row[tried])) <= null:
            row[:] = 0
        elif abs(row[tried]) < threshold * largest:
            if other == tried or not _rotate(
                F, taken, summed, tried, other, threshold, names, turns
            ):
                failures += 1
                continue
            partner[names[tried]], partner[names[other]] = names[other], names[tried]
            _eliminate(F, taken, summed, tried, names)
            tried, taken = tried if other == taken else other, taken + 1
        _eliminate(F, taken, summed, tried, names)
        taken, failures = taken + 1, 0
    return taken


@inline
def _rotate(
    F: Floats,
    taken: int,
    summed: int,
    a: int,
    b: int,
    threshold: float,
    names: Indices,
    turns: Floats,
) -> bool:
    """Diagonalize the 2×2 pivot of rows a and b, if both its eigenvalues then pass the test."""
    c, s, larger, smaller = diagonalize(F[a, a], F[a, b], F[b, b])
    for j in range(taken, len(F)):
        u, v = c * F[a, j] - s * F[b, j], s * F[a, j] + c * F[b, j]
        if j != a and j != b and max(abs(u / larger), abs(v / smaller)) > 1 / threshold:
            return False
    if not smaller:
        return False
    for j in range(taken, len(F)):
        F[a, j], F[b, j] = c * F[a, j] - s * F[b, j], s * F[a, j] + c * F[b, j]
    F[a, a], F[b, b], F[a, b], F[b, a] = larger, smaller, 0, 0
    for i in range(taken, summed):
        F[i, a], F[i, b] = F[a, i], F[b, i]
    turns[names[a], 0], turns[names[a], 1] = c, -s
    turns[names[b], 0], turns[names[b], 1] = c, s
    return True


@inline
def _eliminate(F: Floats, k: int, summed: int, chosen: int, names: Indices) -> None:
    """Bring the `chosen` row and column to place k, and update the other summed rows."""
    names[k], names[chosen] = names[chosen], names[k]
    for j in range(k, len(F) if chosen != k else 0):
        F[k, j], F[chosen, j] = F[chosen, j], F[k, j]
    for i in range(k, summed):
        F[i, k], F[i, chosen] = F[i, chosen], F[i, k]
    for i in range(k + 1, summed):
        if F[k, i]:
            _subtract(F[i, k + 1 :], F[k, i] / F[k, k], F[k, k + 1 :])


@inline
def _subtract(target: Floats, multiple: float, source: Floats) -> None:
    for j in range(len(target)):
        target[j] -= multiple * source[j]
