"""Pivots for a sparse matrix, from one multifrontal factorization on the host.

A *front* is the dense matrix of a supernode: its own rows, those that its children have *delayed*,
and all that they touch. The first two sorts are *summed*. Such a row is eliminated if it has a
pivot that passes the threshold test, and is otherwise delayed again (Duff and Reid, 1983). If its
diagonal is too small, an LU exchanges two summed columns, and a symmetric matrix takes a 2×2 pivot.
Only these choices are kept.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from blocksolve._runtime.jit import index, inline, routine
from blocksolve._runtime.memory import require_tables
from blocksolve.analysis.indexing import Indices, arange, is_identity, lengths, owners
from blocksolve.analysis.symbolic.analysis import Symbolic
from blocksolve.analysis.symbolic.schedule import pivots_itself
from blocksolve.analysis.symbolic.supernodes import find_supernodes
from blocksolve.backends.cpu.direct.rotations import diagonalize
from blocksolve.direct.kinds.base import Floats
from blocksolve.direct.kinds.transform import Transform

FRONTS_AT_ONCE = 3  # the largest front, its update, and what waits on the stack

Lines = tuple[Indices, Indices, Floats]  # compressed rows or columns


class _Choices(NamedTuple):
    """Column i becomes `shares[i, 0]` times itself, plus `shares[i, 1]` times its partner."""

    order: Indices
    partner: Indices
    shares: Floats


class _Rule(NamedTuple):
    general: bool
    threshold: float
    null: float


def plan_delays(
    symbolic: Symbolic, A: sp.csr_array, general: bool, threshold: float, null: float = 0.0
) -> Transform | None:
    """`A` is equilibrated. Each pivot has this `threshold` of its row's largest entry.

    Over 0.4, a symmetric root might have none. A row with no entry over `null` is a rounded zero.
    The result is None if the diagonal passes in the order that `symbolic` has.
    """
    require_tables(8 * FRONTS_AT_ONCE * int(symbolic.counts.max()) ** 2, "choosing the pivots")
    caller, n = symbolic.rows[symbolic.order], len(symbolic.rows)
    first = find_supernodes(symbolic.parent_step, symbolic.counts)
    last, step = first[1:] - 1, symbolic.parent_step[first[1:] - 1]
    parent = np.where(step > 0, owners(first)[last + step], -1).astype(np.int32)
    skips = pivots_itself(symbolic, general).repeat(lengths(symbolic.block_start))[last]
    ordered = A[caller][:, caller]
    rows, columns = (
        (lines.indptr.astype(np.int32), lines.indices.astype(np.int32), lines.data)
        for lines in (ordered, ordered.tocsc())
    )
    choices = _Choices(arange(n), arange(n), np.tile([1.0, 0.0], (n, 1)))
    _factor_fronts(rows, columns, first, parent, skips, _Rule(general, threshold, null), choices)
    if is_identity(choices.order) and is_identity(choices.partner):
        return None
    places = np.column_stack([caller, caller[choices.partner]]).ravel(), caller.repeat(2)
    right = sp.csr_array((choices.shares.ravel(), places), shape=(n, n))
    right.eliminate_zeros()
    left = sp.eye_array(n, format="csr") if general else right.T.tocsr()
    return Transform(left, right, caller[choices.order])


@routine
def _factor_fronts(
    rows: Lines,
    columns: Lines,
    first: Indices,
    parent: Indices,
    skips: NDArray[np.bool_],
    rule: _Rule,
    choices: _Choices,
) -> None:
    """Fill `choices`. Supernodes are in postorder, so the children of the next are on the stack.

    It has each one's parent, its rows, how many of them it delayed, and what is left of its front.
    Of a symmetric front, only the upper triangle and the summed rows are kept up.
    """
    n, done = len(choices.order), 0
    place, names = np.full(n, -1, np.int32), np.empty(n, np.int32)
    stack = [(-1, names[:0].copy(), 0, np.empty((0, 0)))]
    for s in range(len(parent)):
        if skips[s]:
            done = first[s + 1]
            continue
        size, waiting = index(0), len(stack)
        while stack[waiting - 1][0] == s:
            waiting -= 1
            size = _enter(stack[waiting][1][: stack[waiting][2]], 0, place, names, size)
        for j in range(first[s], first[s + 1]):
            place[j], names[size], size = size, j, size + 1
        summed = size
        for child in range(waiting, len(stack)):
            size = _enter(stack[child][1], 0, place, names, size)
        for start, indices, _ in rows, columns:
            touched = indices[start[first[s]] : start[first[s + 1]]]
            size = _enter(touched, first[s], place, names, size)

        F = np.zeros((size, size))
        for j in range(first[s], first[s + 1]):
            for e in range(rows[0][j], rows[0][j + 1]):
                if rows[1][e] >= j:
                    F[place[j], place[rows[1][e]]] += rows[2][e]
            for e in range(columns[0][j], columns[0][j + 1] if rule.general else 0):
                if columns[1][e] > j:
                    F[place[columns[1][e]], place[j]] += columns[2][e]
        while len(stack) > waiting:
            _, own, _, update = stack.pop()
            for i in range(len(own)):
                for j in range(0 if rule.general else i, len(own)):
                    a, b = place[own[i]], place[own[j]]
                    a, b = (a, b) if rule.general or a <= b else (b, a)
                    F[a, b] += update[i, j]
        for i in range(size):
            place[names[i]] = -1
            for j in range(i if i < summed and not rule.general else 0):
                F[i, j] = F[j, i]

        taken = _take_pivots(F, summed, rule, names, choices)
        for i in range(size if parent[s] < 0 else taken):
            choices.order[done] = names[i]
            done += 1
        if parent[s] >= 0:
            for i in range(summed, size):
                _update_row(F, i, taken, rule.general)
            left = names[taken:size].copy(), summed - taken, F[taken:, taken:].copy()
            stack.append((index(parent[s]), left[0], left[1], left[2]))


@inline
def _enter(rows: Indices, least: int, place: Indices, names: Indices, size: int) -> int:
    """Give those from `least` on a place in the front, if they have none. Return its size."""
    for row in rows:
        if row >= least and place[row] < 0:
            place[row], names[size], size = size, row, size + 1
    return size


@inline
def _take_pivots(F: Floats, summed: int, rule: _Rule, names: Indices, choices: _Choices) -> int:
    """Eliminate as many of the summed rows as have a pivot, and return how many."""
    taken = tried = failures = index(0)
    while failures < summed - taken:
        tried = tried + 1 if failures else max(tried, taken)
        tried = tried if tried < summed else taken
        row, largest, best, other = F[tried], 0.0, 0.0, tried
        for j in range(taken, len(F)):
            if j != tried:
                largest = max(largest, abs(row[j]))
                if j < summed and abs(row[j]) > best:
                    best, other = abs(row[j]), j
        pair = names[tried], names[other]
        if max(largest, abs(row[tried])) <= rule.null:
            row[taken:] = 0
        elif abs(row[tried]) >= rule.threshold * largest:
            pass
        elif rule.general and best >= rule.threshold * largest:
            _exchange(F, tried, other, pair, choices)
        elif rule.general or not _rotate(F, taken, summed, tried, other, rule, pair, choices):
            failures += 1
            continue
        else:
            _eliminate(F, taken, summed, tried, rule.general, names)
            tried, taken = tried if other == taken else other, taken + 1
        _eliminate(F, taken, summed, tried, rule.general, names)
        taken, failures = taken + 1, index(0)
    return taken


@inline
def _exchange(F: Floats, a: int, b: int, pair: tuple[int, int], choices: _Choices) -> None:
    """Exchange columns a and b, which are those of this `pair` of rows."""
    for i in range(len(F)):
        F[i, a], F[i, b] = F[i, b], F[i, a]
    partner, shares = choices.partner, choices.shares
    partner[pair[0]], partner[pair[1]] = partner[pair[1]], partner[pair[0]]
    for name in pair:
        shares[name, 0], shares[name, 1] = 0, 1


@inline
def _rotate(
    F: Floats,
    taken: int,
    summed: int,
    a: int,
    b: int,
    rule: _Rule,
    pair: tuple[int, int],
    choices: _Choices,
) -> bool:
    """Diagonalize the 2×2 pivot of rows a and b, if both its eigenvalues then pass the test."""
    if a == b:
        return False
    c, s, larger, smaller = diagonalize(F[a, a], F[a, b], F[b, b])
    for j in range(taken, len(F)):
        u, v = c * F[a, j] - s * F[b, j], s * F[a, j] + c * F[b, j]
        if j != a and j != b and max(abs(u / larger), abs(v / smaller)) > 1 / rule.threshold:
            return False
    if not smaller:
        return False
    for j in range(taken, len(F)):
        F[a, j], F[b, j] = c * F[a, j] - s * F[b, j], s * F[a, j] + c * F[b, j]
    F[a, a], F[b, b], F[a, b], F[b, a] = larger, smaller, 0, 0
    for i in range(taken, summed):
        F[i, a], F[i, b] = F[a, i], F[b, i]
    for own, other, share in (pair[0], pair[1], -s), (pair[1], pair[0], s):
        choices.partner[own], choices.shares[own, 0], choices.shares[own, 1] = other, c, share
    return True


@inline
def _eliminate(F: Floats, k: int, summed: int, chosen: int, general: bool, names: Indices) -> None:
    """Bring the `chosen` row and column to place k, and update the other summed rows."""
    if chosen != k:
        names[k], names[chosen] = names[chosen], names[k]
        for j in range(k, len(F)):
            F[k, j], F[chosen, j] = F[chosen, j], F[k, j]
        for i in range(len(F) if general else summed):
            F[i, k], F[i, chosen] = F[i, chosen], F[i, k]
    for i in range(k + 1, summed if F[k, k] else 0):
        if F[i, k]:
            _subtract(F[i, k + 1 :], F[i, k] / F[k, k], F[k, k + 1 :])


@inline
def _update_row(F: Floats, i: int, taken: int, general: bool) -> None:
    """Apply all the pivots to a row that is not summed."""
    for k in range(taken):
        entry, first = (F[i, k], k + 1) if general else (F[k, i], i)
        if entry and F[k, k]:
            _subtract(F[i, first:], entry / F[k, k], F[k, first:])


@inline
def _subtract(target: Floats, multiple: float, source: Floats) -> None:
    for j in range(len(target)):
        target[j] -= multiple * source[j]
