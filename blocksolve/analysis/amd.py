"""Approximate minimum degree ordering (Amestoy, Davis and Duff, 1996).

The graph is eliminated in its quotient form. An eliminated vertex becomes an *element*, which
stands for the clique of its neighbours. The others are *variables*: each lists its elements and
then the variables that no element joins it to. Variables that can no longer be told apart merge,
and a variable's *weight* is the number of rows it stands for.
"""

from typing import NamedTuple

import numpy as np

from blocksolve._jit import index, kernel, step
from blocksolve.analysis.graph import Graph
from blocksolve.analysis.indexing import Indices, arange

# A row with over max(16, 10 √n) entries would make the time quadratic. Such rows go last.
DENSE_ROW_FACTOR, DENSE_ROW_MINIMUM = 10, 16

# The rows of the state table. Each has one cell for each vertex, unless it says otherwise.
(
    START,  # where a variable's list starts in `lists`, or an element's in `cliques`
    LENGTH,  # the length of that list; 0 for an element that was absorbed
    ELEMENTS,  # how many elements open a variable's list
    WEIGHT,  # 0 once a variable is merged or eliminated
    DEGREE,  # a bound on a variable's external degree; the weight of an element's clique
    OUTSIDE,  # the weight of an element's variables outside the pivot's clique
    VISITED,  # the last pivot whose clique held this variable, or met this element
    FIRST_OF_DEGREE,  # by degree: the head of a doubly linked list of variables
    NEXT,
    PREVIOUS,  # while a variable is out of those lists, these two chain and name its hash bucket
    BUCKET,  # by hash: the head of that chain
    LISTED_BY,  # the last variable to mark its list for a comparison
    NEXT_MEMBER,  # a ring of the vertices that are eliminated together
    PIVOTS,  # by step
) = range(14)


class _Quotient(NamedTuple):
    state: Indices
    lists: Indices
    cliques: Indices


def amd(graph: Graph, weights: Indices) -> Indices:
    """An elimination order for `graph`, whose vertices stand for `weights` rows each."""
    n, rows = len(weights), int(weights.sum())
    state = np.full((PIVOTS + 1, rows + 1), -1, np.int32)
    state[START, :n], state[LENGTH, :n] = graph.start[:-1], np.diff(graph.start)
    state[ELEMENTS], state[WEIGHT, :n], state[NEXT_MEMBER, :n] = 0, weights, arange(n)
    # The live cliques never hold more than the graph did, so this leaves room for any new one.
    cliques = np.empty(len(graph.neighbours) + 2 * n, np.int32)
    quotient = _Quotient(state, graph.neighbours.copy(), cliques)

    _set_degrees(quotient, n)
    dense = state[DEGREE, :n] > max(DENSE_ROW_MINIMUM, DENSE_ROW_FACTOR * rows**0.5)
    state[WEIGHT, :n][dense] = 0
    _set_degrees(quotient, n)
    order = np.empty(n - np.count_nonzero(dense), np.int32)
    _eliminate(quotient, n, int(state[WEIGHT, :n].sum()), order)
    return np.concatenate([order, arange(n)[dense]])


@kernel
def _set_degrees(q: _Quotient, n: int) -> None:
    s = q.state
    for v in range(n):
        s[DEGREE, v] = 0
        for e in range(s[START, v], s[START, v] + s[LENGTH, v]):
            s[DEGREE, v] += s[WEIGHT, q.lists[e]]


@kernel
def _eliminate(q: _Quotient, n: int, remaining: int, order: Indices) -> None:
    s = q.state
    for v in range(n):
        if s[WEIGHT, v] > 0:
            _enlist(s, v)
    steps = placed = used = lowest = index(0)
    while remaining > 0:
        while s[FIRST_OF_DEGREE, lowest] < 0:
            lowest += 1
        pivot = s[FIRST_OF_DEGREE, lowest]
        if used + n > len(q.cliques):
            used = _compact(q, steps)
        s[PIVOTS, steps] = pivot
        steps += 1
        remaining -= s[WEIGHT, pivot]

        _form_clique(q, pivot, used)
        _measure_outside(q, pivot)
        remaining -= _update_variables(q, pivot)
        _merge_twins(q, pivot)
        lowest = min(lowest, _settle_degrees(q, pivot, remaining))
        used += s[LENGTH, pivot]
        placed = _emit(s, pivot, order, placed)


@step
def _form_clique(q: _Quotient, pivot: int, start: int) -> None:
    """Turn the pivot into an element, which absorbs the elements that it belonged to."""
    s = q.state
    _delist(s, pivot)
    s[WEIGHT, pivot] = s[DEGREE, pivot] = 0
    stop, first = start, s[START, pivot]
    for k in range(s[LENGTH, pivot]):
        source, begin, count = q.lists, first + k, index(1)
        if k < s[ELEMENTS, pivot]:
            element = q.lists[begin]
            source, begin, count = q.cliques, s[START, element], s[LENGTH, element]
            s[LENGTH, element] = 0
        for e in range(begin, begin + count):
            v = source[e]
            if s[WEIGHT, v] > 0 and s[VISITED, v] != pivot:
                s[VISITED, v], q.cliques[stop] = pivot, v
                s[DEGREE, pivot] += s[WEIGHT, v]
                stop += 1
                _delist(s, v)
    s[START, pivot], s[LENGTH, pivot] = start, stop - start


@step
def _measure_outside(q: _Quotient, pivot: int) -> None:
    s = q.state
    for c in range(s[START, pivot], s[START, pivot] + s[LENGTH, pivot]):
        v = q.cliques[c]
        for e in range(s[START, v], s[START, v] + s[ELEMENTS, v]):
            element = q.lists[e]
            if s[VISITED, element] != pivot:
                s[VISITED, element], s[OUTSIDE, element] = pivot, s[DEGREE, element]
            s[OUTSIDE, element] -= s[WEIGHT, v]


@step
def _update_variables(q: _Quotient, pivot: int) -> int:
    """Prune the clique's lists. Variables with nothing outside it go now: return their weight."""
    s = q.state
    gone = 0
    for c in range(s[START, pivot], s[START, pivot] + s[LENGTH, pivot]):
        v = q.cliques[c]
        outside, digest = _prune(q, v, pivot)
        if outside == 0:
            gone += s[WEIGHT, v]
            _join(s, pivot, v)
        else:
            s[DEGREE, v] = min(s[DEGREE, v], outside)
            bucket = digest % s.shape[1]
            s[PREVIOUS, v], s[NEXT, v], s[BUCKET, bucket] = bucket, s[BUCKET, bucket], v
    s[DEGREE, pivot] -= gone
    return gone


@step
def _prune(q: _Quotient, v: int, pivot: int) -> tuple[int, int]:
    """Replace what the pivot covers in a list. Return the rest's weight at most, and its hash."""
    s, lists = q.state, q.lists
    first = index(s[START, v])
    stop, outside, digest = first, 0, 0
    for e in range(first, first + s[ELEMENTS, v]):
        element = lists[e]
        if s[OUTSIDE, element] == 0:
            s[LENGTH, element] = 0  # it lies wholly in the pivot's clique
        elif s[LENGTH, element] > 0:
            outside, digest = outside + s[OUTSIDE, element], digest + element
            lists[stop] = element
            stop += 1
    variables = stop
    for e in range(first + s[ELEMENTS, v], first + s[LENGTH, v]):
        u = lists[e]
        if s[WEIGHT, u] > 0 and s[VISITED, u] != pivot:
            outside, digest = outside + s[WEIGHT, u], digest + u
            lists[stop] = u
            stop += 1
    # The pivot, or an element it absorbed, has left the list, so there is room for one entry.
    lists[stop] = lists[variables]
    lists[variables] = lists[first]
    lists[first] = pivot
    s[ELEMENTS, v], s[LENGTH, v] = variables - first + 1, stop - first + 1
    return outside, digest


@step
def _merge_twins(q: _Quotient, pivot: int) -> None:
    """Merge the clique's variables that have equal lists. Only those in one bucket can."""
    s = q.state
    for c in range(s[START, pivot], s[START, pivot] + s[LENGTH, pivot]):
        if s[WEIGHT, q.cliques[c]] == 0:
            continue
        bucket = s[PREVIOUS, q.cliques[c]]
        v, s[BUCKET, bucket] = s[BUCKET, bucket], -1
        while v >= 0 and s[NEXT, v] >= 0:
            if s[WEIGHT, v] > 0:
                _absorb_equals(q, v)
            v = s[NEXT, v]


@step
def _absorb_equals(q: _Quotient, v: int) -> None:
    s, length = q.state, q.state[LENGTH, v]
    for e in range(s[START, v], s[START, v] + length):
        s[LISTED_BY, q.lists[e]] = v
    u = s[NEXT, v]
    while u >= 0:
        if s[WEIGHT, u] > 0 and s[LENGTH, u] == length:
            matched = 0
            while matched < length and s[LISTED_BY, q.lists[s[START, u] + matched]] == v:
                matched += 1
            if matched == length:
                s[WEIGHT, v] += s[WEIGHT, u]
                _join(s, v, u)
        u = s[NEXT, u]
    for e in range(s[START, v], s[START, v] + length):
        s[LISTED_BY, q.lists[e]] = -1


@step
def _settle_degrees(q: _Quotient, pivot: int, remaining: int) -> int:
    """Add the clique to its variables' degrees and list them again. Return the lowest."""
    s = q.state
    stop, lowest = index(s[START, pivot]), remaining
    for c in range(stop, stop + s[LENGTH, pivot]):
        v = q.cliques[c]
        if s[WEIGHT, v] > 0:
            s[DEGREE, v] = min(s[DEGREE, v] + s[DEGREE, pivot], remaining) - s[WEIGHT, v]
            lowest = min(lowest, s[DEGREE, v])
            _enlist(s, index(v))
            q.cliques[stop] = v
            stop += 1
    s[LENGTH, pivot] = stop - s[START, pivot]
    return lowest


@step
def _compact(q: _Quotient, steps: int) -> int:
    """Close the gaps that absorbed elements left. Return the room in use."""
    s, used = q.state, 0
    for k in range(steps):
        element = s[PIVOTS, k]
        for e in range(s[LENGTH, element]):
            q.cliques[used + e] = q.cliques[s[START, element] + e]
        s[START, element] = used
        used += s[LENGTH, element]
    return used


@step
def _join(s: Indices, keeper: int, v: int) -> None:
    s[WEIGHT, v] = 0
    s[NEXT_MEMBER, keeper], s[NEXT_MEMBER, v] = s[NEXT_MEMBER, v], s[NEXT_MEMBER, keeper]


@step
def _emit(s: Indices, pivot: int, order: Indices, placed: int) -> int:
    v = pivot
    while True:
        order[placed], v = v, s[NEXT_MEMBER, v]
        placed += 1
        if v == pivot:
            return placed


@step
def _enlist(s: Indices, v: int) -> None:
    head = s[FIRST_OF_DEGREE, s[DEGREE, v]]
    s[NEXT, v], s[PREVIOUS, v], s[FIRST_OF_DEGREE, s[DEGREE, v]] = head, -1, v
    if head >= 0:
        s[PREVIOUS, head] = v


@step
def _delist(s: Indices, v: int) -> None:
    before, after = s[PREVIOUS, v], s[NEXT, v]
    if after >= 0:
        s[PREVIOUS, after] = before
    if before >= 0:
        s[NEXT, before] = after
    else:
        s[FIRST_OF_DEGREE, s[DEGREE, v]] = after
