"""Pivots for a sparse matrix, from one multifrontal factorization on the host.

A *front* is the dense matrix of a supernode: its own rows, those that its children have *delayed*,
and all that they touch. The first two sorts are *summed*. Such a row is eliminated if it has a
pivot that passes the threshold test, and is otherwise delayed again (Duff and Reid, 1983). Once no
diagonal passes, an LU exchanges two summed columns, and a symmetric matrix takes a 2×2 pivot. Those
come last since they change the pattern, where delays change only the order. The factor is dropped.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from blocksolve._runtime.jit import index, inline, routine
from blocksolve._runtime.memory import require_tables
from blocksolve.analysis.indexing import Indices, arange, inverse, is_identity, lengths, owners
from blocksolve.analysis.storage.rows import Rows
from blocksolve.analysis.symbolic.analysis import Symbolic
from blocksolve.analysis.symbolic.schedule import pivots_itself
from blocksolve.analysis.symbolic.supernodes import find_supernodes
from blocksolve.backends.cpu.direct.rotations import diagonalize
from blocksolve.direct.kinds.base import Floats
from blocksolve.direct.kinds.transform import Transform

FRONTS_AT_ONCE = 4  # the largest front, and those that wait on the stack


class Entries(NamedTuple):
    """A matrix whose entries are about 1 once they are scaled. See `whole_rows`."""

    rows: Rows
    mirrors: Indices  # the slots of the transpose
    values: Floats
    left: Floats  # the scales of the rows
    right: Floats


class _Tree(NamedTuple):
    """Rows are named by their steps in the elimination. Supernodes are in postorder."""

    caller: Indices  # by name
    name: Indices
    first: Indices  # by supernode
    parent: Indices
    skips: NDArray[np.bool_]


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
    symbolic: Symbolic, A: Entries, general: bool, threshold: float, null: float = 0.0
) -> Transform | None:
    """Each pivot has this `threshold` of its row's largest entry.

    Over 0.4, a symmetric root might have none. A row with no entry over `null` is a rounded zero.
    The result is None if the diagonal passes in the order that `symbolic` has.
    """
    require_tables(8 * FRONTS_AT_ONCE * int(symbolic.counts.max()) ** 2, "choosing the pivots")
    caller, n = symbolic.rows[symbolic.order], len(symbolic.rows)
    first = find_supernodes(symbolic.parent_step, symbolic.counts)
    last, step = first[1:] - 1, symbolic.parent_step[first[1:] - 1]
    parent = np.where(step > 0, owners(first)[last + step], -1).astype(np.int32)
    skips = pivots_itself(symbolic, general).repeat(lengths(symbolic.block_start))[last]
    choices = _Choices(arange(n), arange(n), np.tile([1.0, 0.0], (n, 1)))
    A = Entries(*A[:2], *(np.require(numbers, np.float64, ["C", "W"]) for numbers in A[2:]))
    tree = _Tree(caller, inverse(caller), first, parent, skips)
    _factor_fronts(A, tree, _Rule(general, threshold, null), choices)
    if is_identity(choices.order) and is_identity(choices.partner):
        return None
    places = np.column_stack([caller, caller[choices.partner]]).ravel(), caller.repeat(2)
    right = sp.csr_array((choices.shares.ravel(), places), shape=(n, n))
    right.eliminate_zeros()
    left = sp.eye_array(n, format="csr") if general else right.T.tocsr()
    return Transform(left, right, caller[choices.order])


@routine
def _factor_fronts(A: Entries, tree: _Tree, rule: _Rule, choices: _Choices) -> None:
    """Fill `choices`. The children of the next supernode are on top of the stack.

    It has each one's parent, the rows that are left, how many of them it delayed, and its front.
    Of a symmetric front, only the upper triangle and the summed rows are kept up.
    """
    n, done, first = len(choices.order), 0, tree.first
    place, names = np.full(n, -1, np.int32), np.empty(n, np.int32)
    applied = np.empty(n, np.int32)  # by row of the front: how many pivots it has been updated by
    at = np.empty(n, np.uint32)  # unsigned, which spares a test of each index
    stack = [(-1, names[:0].copy(), 0, np.empty((0, 0)))]
    for s in range(len(tree.parent)):
        if tree.skips[s]:
            done = first[s + 1]
            continue
        size, waiting = index(0), len(stack)
        while stack[waiting - 1][0] == s:
            waiting -= 1
            for name in stack[waiting][1][: stack[waiting][2]]:
                size = _enter(name, place, names, size)
        for name in range(first[s], first[s + 1]):
            place[name], names[size], size = size, name, size + 1
        summed = size
        for child in range(waiting, len(stack)):
            for name in stack[child][1]:
                size = _enter(name, place, names, size)
        for row in tree.caller[first[s] : first[s + 1]]:
            for e in range(A.rows.start[row], A.rows.start[row + 1]):
                name = tree.name[A.rows.columns[e]]
                if name > first[s] and (A.values[A.rows.slots[e]] or A.values[A.mirrors[e]]):
                    size = _enter(name, place, names, size)

        F = np.zeros((size, size))
        for row in tree.caller[first[s] : first[s + 1]]:
            _add_entries(F, A, row, tree.name, place, rule.general)
        while len(stack) > waiting:
            _, own, _, front = stack.pop()
            for i in range(len(own)):
                at[i] = place[own[i]]
            _add_update(F, front, at[: len(own)], rule.general)
        for i in range(size):
            place[names[i]], applied[i] = -1, 0
            for j in range(i if i < summed and not rule.general else 0):
                F[i, j] = F[j, i]

        taken = _take_pivots(F, summed, rule, names, applied, choices)
        for i in range(size if tree.parent[s] < 0 else taken):
            choices.order[done] = names[i]
            done += 1
        if tree.parent[s] >= 0:
            for i in range(summed, size):
                _update_row(F, i, taken, applied, rule.general)
            stack.append((index(tree.parent[s]), names[taken:size].copy(), summed - taken, F))


@inline
def _enter(name: int, place: Indices, names: Indices, size: int) -> int:
    """Give a row a place in the front, if it has none. Return the front's size."""
    if place[name] >= 0:
        return size
    place[name], names[size] = size, name
    return size + 1


@inline
def _add_entries(
    F: Floats, A: Entries, row: int, name: Indices, place: Indices, general: bool
) -> None:
    """Those of the caller's row and column that no earlier step has taken."""
    i = place[name[row]]
    for e in range(A.rows.start[row], A.rows.start[row + 1]):
        column = A.rows.columns[e]
        j = place[name[column]]
        if j >= 0 and name[column] >= name[row]:
            F[i, j] = A.left[row] * A.values[A.rows.slots[e]] * A.right[column]
            if general:
                F[j, i] = A.left[column] * A.values[A.mirrors[e]] * A.right[row]


@inline
def _add_update(F: Floats, child: Floats, at: Indices, general: bool) -> None:
    """Add the child's last rows and columns, `at` these places."""
    taken = len(child) - len(at)
    for i in range(len(at)):
        target, source = F[at[i]], child[taken + i, taken:]
        for j in range(len(at) if general else 0):
            target[at[j]] += source[j]
        for j in range(len(at) if general else i, len(at)):
            F[min(at[i], at[j]), max(at[i], at[j])] += source[j]


@inline
def _take_pivots(
    F: Floats, summed: int, rule: _Rule, names: Indices, applied: Indices, choices: _Choices
) -> int:
    """Eliminate as many of the summed rows as have a pivot, and return how many."""
    taken = tried = failures = index(0)
    may_pair = False
    while taken < summed and not (may_pair and failures == summed - taken):
        if failures == summed - taken:
            may_pair, failures = True, index(0)
        tried = tried + 1 if failures else max(tried, taken)
        tried = tried if tried < summed else taken
        _update_row(F, tried, taken, applied, True)
        row, largest, best, other = F[tried], 0.0, 0.0, tried
        for j in range(taken, len(F)):
            if j != tried:
                largest = max(largest, abs(row[j]))
                if j < summed and may_pair and abs(row[j]) > best:
                    best, other = abs(row[j]), j
        pair = names[tried], names[other]
        if max(largest, abs(row[tried])) <= rule.null:
            row[taken:] = 0
        elif abs(row[tried]) >= rule.threshold * largest:
            pass
        elif rule.general and best >= np.sqrt(rule.threshold) * largest:  # if it is worth it
            _exchange(F, tried, other, pair, choices)
        else:
            _update_row(F, other, taken, applied, True)
            if rule.general or not _rotate(F, taken, summed, tried, other, rule, pair, choices):
                failures += 1
                continue
            _eliminate(F, taken, summed, tried, rule.general, names, applied)
            tried, taken = tried if other == taken else other, taken + 1
        _eliminate(F, taken, summed, tried, rule.general, names, applied)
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
    for i in range(summed):
        F[i, a], F[i, b] = c * F[i, a] - s * F[i, b], s * F[i, a] + c * F[i, b]
    F[a, a], F[b, b], F[a, b], F[b, a] = larger, smaller, 0, 0
    for own, other, share in (pair[0], pair[1], -s), (pair[1], pair[0], s):
        choices.partner[own], choices.shares[own, 0], choices.shares[own, 1] = other, c, share
    return True


@inline
def _eliminate(
    F: Floats, k: int, summed: int, chosen: int, general: bool, names: Indices, applied: Indices
) -> None:
    """Bring the `chosen` row and column to place k, and invert their pivot."""
    if chosen != k:
        names[k], names[chosen], applied[chosen] = names[chosen], names[k], applied[k]
        for j in range(len(F)):
            F[k, j], F[chosen, j] = F[chosen, j], F[k, j]
        for i in range(len(F) if general else summed):
            F[i, k], F[i, chosen] = F[i, chosen], F[i, k]
    F[k, k] = 1 / F[k, k] if F[k, k] else 0


@inline
def _update_row(F: Floats, i: int, taken: int, applied: Indices, is_whole: bool) -> None:
    """Apply the pivots that row i lacks, four in a pass. If not `is_whole`, from column i on."""
    row, k = F[i], index(applied[i])
    while k < taken:
        stop = min(k + 4, taken)
        for p in range(k, stop):  # the multiples replace the entries
            row[p] = (row[p] if is_whole else F[p, i]) * F[p, p]
            for j in range(p + 1, stop if is_whole else 0):
                row[j] -= row[p] * F[p, j]
        first = stop if is_whole else i
        target = row[first:]
        if stop == k + 4:
            t, u, v, w = F[k, first:], F[k + 1, first:], F[k + 2, first:], F[k + 3, first:]
            a, b, c, d = row[k], row[k + 1], row[k + 2], row[k + 3]
            for j in range(len(target) if a or b or c or d else 0):
                target[j] -= (a * t[j] + b * u[j]) + (c * v[j] + d * w[j])
        else:
            for p in range(k, stop):
                a, t = row[p], F[p, first:]
                for j in range(len(target)):
                    target[j] -= a * t[j]
        k = stop
    applied[i] = taken
