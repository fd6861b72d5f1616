"""Approximate minimum degree ordering (Amestoy, Davis and Duff, 1996).

The graph is eliminated in its quotient form. An eliminated vertex becomes an *element*, which
stands for the clique of its neighbours. The others are *variables*: each lists its elements and
then the variables that no element joins it to. Variables that can no longer be told apart merge,
and a variable's *weight* is the number of rows it stands for.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksolve._jit import index
from blocksolve.analysis.graph import Graph, row_lengths
from blocksolve.analysis.indexing import Indices, arange, lengths
from blocksolve.analysis.jit import kernel, step

# A row with over max(16, 10 √n) entries would make the time quadratic. Such rows go last.
DENSE_ROW_FACTOR, DENSE_ROW_MINIMUM = 10, 16

# All that is known of a vertex lies together, so that a visit costs one miss of the cache.
_FIELDS = (
    "start",  # where a variable's list starts in `lists`, or an element's in `cliques`
    "length",  # of that list; 0 for an element that was absorbed
    "elements",  # how many elements open a variable's list
    "weight",  # 0 once a variable is merged or eliminated
    "degree",  # a bound on a variable's external degree; the weight of an element's clique
    "outside",  # the weight of an element's variables outside the pivot's clique
    "visited",  # the last pivot whose clique held this variable, or met this element
    "next",  # these two link the variables of one degree,
    "previous",  # and while a variable is out of those lists, they chain and name its hash bucket
    "listed_by",  # the last variable to mark its list for a comparison
    "next_member",  # a ring of the vertices that are eliminated together
)
_VERTEX = np.dtype([(name, np.int32) for name in _FIELDS], align=True)
Vertices = NDArray[Any]


class _Quotient(NamedTuple):
    vertices: Vertices
    lists: Indices
    cliques: Indices
    of_degree: Indices  # the first variable of each degree
    buckets: Indices  # the first variable of each hash; their number is a power of two
    pivots: Indices  # by step


def dense_degree(rows: int) -> float:
    return max(DENSE_ROW_MINIMUM, DENSE_ROW_FACTOR * rows**0.5)


def amd(graph: Graph) -> Indices:
    """An elimination order for `graph`."""
    n, rows = len(graph.weights), int(graph.weights.sum())
    degree = row_lengths(graph) - graph.weights
    dense = degree > dense_degree(rows)
    if dense.any():
        graph = graph._replace(weights=graph.weights * ~dense)
        degree = row_lengths(graph) - graph.weights

    vertices = np.full(n * len(_FIELDS), -1, np.int32).view(_VERTEX)
    vertices["start"], vertices["length"] = graph.start[:-1], lengths(graph.start)
    vertices["elements"], vertices["next_member"] = 0, arange(n)
    vertices["weight"], vertices["degree"] = graph.weights, degree
    quotient = _Quotient(
        vertices=vertices,
        lists=graph.neighbours.copy(),
        # The live cliques never hold more than the graph did, so this leaves room for any new one.
        cliques=np.empty(len(graph.neighbours) + 2 * n, np.int32),
        of_degree=np.full(rows + 1, -1, np.int32),
        buckets=np.full(1 << n.bit_length(), -1, np.int32),
        pivots=np.empty(n, np.int32),
    )
    order = np.empty(n, np.int32)
    placed = _eliminate(quotient, int(graph.weights.sum()), order)
    order[placed:] = dense.nonzero()[0]
    return order


@kernel
def _eliminate(q: _Quotient, remaining: int, order: Indices) -> int:
    """Fill `order` with the vertices that have a weight, and return their number."""
    for v in range(len(order)):
        if q.vertices[v].weight > 0:
            _enlist(q.vertices, q.of_degree, v)
    steps = placed = used = lowest = index(0)
    while remaining > 0:
        while q.of_degree[lowest] < 0:
            lowest += 1
        pivot = q.of_degree[lowest]
        if used + len(order) > len(q.cliques):
            used = _compact(q, steps)
        q.pivots[steps] = pivot
        steps += 1
        remaining -= q.vertices[pivot].weight

        stop = _form_clique(q, pivot, used)
        _measure_outside(q, pivot, used, stop)
        remaining -= _update_variables(q, pivot, used, stop)
        _merge_twins(q, used, stop)
        lowest = min(lowest, _settle_degrees(q, pivot, used, stop, remaining))
        used += q.vertices[pivot].length
        placed = _emit(q.vertices, pivot, order, placed)
    return placed


@step
def _form_clique(q: _Quotient, pivot: int, start: int) -> int:
    """Turn the pivot into an element, which absorbs its own. Return where its clique stops."""
    vertices, own = q.vertices, q.vertices[pivot]
    _delist(vertices, q.of_degree, pivot)
    stop, own.weight, weight = start, 0, 0
    for k in range(own.length):
        source, begin, end = q.lists, own.start + k, own.start + k + 1
        if k < own.elements:
            element = vertices[q.lists[begin]]
            source, begin, end = q.cliques, index(element.start), element.start + element.length
            element.length = 0
        for e in range(begin, end):
            v = source[e]
            if vertices[v].weight > 0 and vertices[v].visited != pivot:
                vertices[v].visited, q.cliques[stop] = pivot, v
                stop, weight = stop + 1, weight + vertices[v].weight
                _delist(vertices, q.of_degree, v)
    own.start, own.length, own.degree = start, stop - start, weight
    return stop


@step
def _measure_outside(q: _Quotient, pivot: int, start: int, stop: int) -> None:
    for c in range(start, stop):
        variable = q.vertices[q.cliques[c]]
        weight = variable.weight
        for e in range(variable.start, variable.start + variable.elements):
            element = q.vertices[q.lists[e]]
            outside, whole = element.outside, element.degree
            element.outside = (outside if element.visited == pivot else whole) - weight
            element.visited = pivot


@step
def _update_variables(q: _Quotient, pivot: int, start: int, stop: int) -> int:
    """Prune the clique's lists. Variables with nothing outside it go now: return their weight."""
    gone, own = 0, q.vertices[pivot]
    for c in range(start, stop):
        v = q.cliques[c]
        variable = q.vertices[v]
        outside, digest = _prune(q.vertices, q.lists, variable, pivot)
        if outside == 0:
            gone += variable.weight
            _join(own, variable)
        else:
            variable.degree = min(variable.degree, outside)
            bucket = digest & (len(q.buckets) - 1)
            variable.previous, variable.next, q.buckets[bucket] = bucket, q.buckets[bucket], v
    own.degree -= gone
    return gone


@step
def _prune(vertices: Vertices, lists: Indices, variable: Any, pivot: int) -> tuple[int, int]:
    """Replace what the pivot covers in a list. Return the rest's weight at most, and its hash."""
    first = index(variable.start)
    middle, end = first + variable.elements, first + variable.length
    stop, outside, digest = first, 0, 0
    for e in range(first, middle):
        name = lists[e]
        element = vertices[name]
        element.length *= element.outside != 0  # or else it lies wholly in the pivot's clique
        stays = element.length > 0
        outside, digest = outside + stays * element.outside, digest + stays * name
        lists[stop] = name
        stop += stays
    variables = stop
    for e in range(middle, end):
        name = lists[e]
        weight = vertices[name].weight * (vertices[name].visited != pivot)
        outside, digest = outside + weight, digest + (weight > 0) * name
        lists[stop] = name
        stop += weight > 0
    # The pivot, or an element it absorbed, has left the list, so there is room for one entry.
    lists[stop] = lists[variables]
    lists[variables] = lists[first]
    lists[first] = pivot
    variable.elements, variable.length = variables - first + 1, stop - first + 1
    return outside, digest


@step
def _merge_twins(q: _Quotient, start: int, stop: int) -> None:
    """Merge the clique's variables that have equal lists. Only those in one bucket can."""
    for c in range(start, stop):
        variable = q.vertices[q.cliques[c]]
        if variable.weight > 0:
            v, q.buckets[variable.previous] = q.buckets[variable.previous], -1
            while v >= 0 and q.vertices[v].next >= 0:
                if q.vertices[v].weight > 0:
                    _absorb_equals(q.vertices, q.lists, v)
                v = q.vertices[v].next


@step
def _absorb_equals(vertices: Vertices, lists: Indices, v: int) -> None:
    keeper = vertices[v]
    start, length, u = keeper.start, keeper.length, keeper.next
    for e in range(start, start + length):
        vertices[lists[e]].listed_by = v
    while u >= 0:
        other, matched = vertices[u], 0
        if other.weight > 0 and other.length == length:
            while matched < length and vertices[lists[other.start + matched]].listed_by == v:
                matched += 1
            if matched == length:
                keeper.weight += other.weight
                _join(keeper, other)
        u = other.next
    for e in range(start, start + length):
        vertices[lists[e]].listed_by = -1


@step
def _settle_degrees(q: _Quotient, pivot: int, start: int, stop: int, remaining: int) -> int:
    """Add the clique to its variables' degrees and list them again. Return the lowest."""
    own, kept, lowest = q.vertices[pivot], start, remaining
    for c in range(start, stop):
        v = q.cliques[c]
        variable = q.vertices[v]
        if variable.weight > 0:
            variable.degree = min(variable.degree + own.degree, remaining) - variable.weight
            lowest = min(lowest, variable.degree)
            _enlist(q.vertices, q.of_degree, index(v))
            q.cliques[kept] = v
            kept += 1
    own.length = kept - start
    return lowest


@step
def _compact(q: _Quotient, steps: int) -> int:
    """Close the gaps that absorbed elements left. Return the room in use."""
    used = 0
    for k in range(steps):
        element = q.vertices[q.pivots[k]]
        for e in range(element.length):
            q.cliques[used + e] = q.cliques[element.start + e]
        element.start = used
        used += element.length
    return used


@step
def _join(keeper: Any, other: Any) -> None:
    other.weight = 0
    keeper.next_member, other.next_member = other.next_member, keeper.next_member


@step
def _emit(vertices: Vertices, pivot: int, order: Indices, placed: int) -> int:
    v = pivot
    while True:
        order[placed], v = v, vertices[v].next_member
        placed += 1
        if v == pivot:
            return placed


@step
def _enlist(vertices: Vertices, of_degree: Indices, v: int) -> None:
    variable = vertices[v]
    head = of_degree[variable.degree]
    variable.next, variable.previous, of_degree[variable.degree] = head, -1, v
    if head >= 0:
        vertices[head].previous = v


@step
def _delist(vertices: Vertices, of_degree: Indices, v: int) -> None:
    before, after = vertices[v].previous, vertices[v].next
    if after >= 0:
        vertices[after].previous = before
    if before >= 0:
        vertices[before].next = after
    else:
        of_degree[vertices[v].degree] = after
