"""Approximate minimum degree ordering (Amestoy, Davis and Duff, 1996).

Only the variables' degrees are approximate. A pivot's clique is exactly its column of the factor,
so the counts and a tree come with the order.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from blocksolve._jit import index
from blocksolve.analysis.etree import Elimination, blank_elimination
from blocksolve.analysis.graph import Graph
from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.jit import kernel, step
from blocksolve.analysis.quotient import (
    Quotient,
    Vertices,
    compact,
    delist,
    enlist,
    join,
    quotient_graph,
)
from blocksolve.analysis.sleep import Hubs, refresh, rouse_hubs
from blocksolve.analysis.twins import find_twins


def amd(graph: Graph, is_hub: NDArray[np.bool_] | None = None) -> Elimination:
    quotient, found = quotient_graph(graph, find_twins(graph)), blank_elimination(graph)
    hubs = None if is_hub is None else Hubs(is_hub, np.zeros(len(is_hub), np.int32))
    steps = _eliminate(quotient, hubs)
    _read_out(quotient.vertices, quotient.pivots[:steps], graph.weights, *found)
    return found


@kernel
def _eliminate(q: Quotient, hubs: Hubs | None) -> int:
    """Return the number of pivots. With no hubs, their steps are not even compiled."""
    steps = used = lowest = index(0)
    remaining = len(q.of_degree) - 1
    while remaining > 0:
        while q.of_degree[lowest] < 0:
            lowest += 1
        pivot = index(q.of_degree[lowest])
        if used + len(q.pivots) > len(q.cliques):
            used = compact(q, steps)
        q.pivots[steps] = pivot
        steps += 1
        remaining -= q.vertices[pivot].weight

        if hubs is not None:
            refresh(q.vertices, q.lists, pivot, pivot)
        awake, stop = used, _form_clique(q, pivot, used)
        if hubs is not None:
            awake = rouse_hubs(q, hubs, pivot, used, stop)
        _measure_outside(q, pivot, awake, stop)
        remaining -= _update_variables(q, pivot, awake, stop)
        _merge_twins(q, awake, stop)
        lowest = min(lowest, _settle_degrees(q, pivot, used, stop, remaining))
        used += q.vertices[pivot].length
    return steps


@step
def _form_clique(q: Quotient, pivot: int, start: int) -> int:
    """Turn the pivot into an element, which absorbs its own. Return where its clique stops."""
    vertices, own = q.vertices, q.vertices[pivot]
    delist(vertices, q.of_degree, pivot)
    stop, own.weight, weight = start, 0, 0
    for k in range(own.length):
        source, begin, end = q.lists, own.start + k, own.start + k + 1
        if k < own.elements:
            element = vertices[q.lists[begin]]
            source, begin, end = q.cliques, index(element.start), element.start + element.length
            element.length, element.visited = 0, pivot
        for e in range(begin, end):
            v = source[e]
            if vertices[v].weight > 0 and vertices[v].visited != pivot:
                vertices[v].visited, q.cliques[stop] = pivot, v
                stop, weight = stop + 1, weight + vertices[v].weight
                delist(vertices, q.of_degree, v)
    own.start, own.length, own.degree = start, stop - start, weight
    own.elements = own.visited = -1
    return stop


@step
def _measure_outside(q: Quotient, pivot: int, start: int, stop: int) -> None:
    for c in range(start, stop):
        variable = q.vertices[q.cliques[c]]
        weight = variable.weight
        for e in range(variable.start, variable.start + variable.elements):
            element = q.vertices[q.lists[e]]
            outside, whole = element.outside, element.degree
            element.outside = (outside if element.visited == pivot else whole) - weight
            element.visited = pivot


@step
def _update_variables(q: Quotient, pivot: int, start: int, stop: int) -> int:
    """Prune the clique's lists. Variables with nothing outside it go now: return their weight."""
    gone, own = 0, q.vertices[pivot]
    for c in range(start, stop):
        v = q.cliques[c]
        variable = q.vertices[v]
        outside, digest = _prune(q.vertices, q.lists, variable, pivot)
        if outside == 0:
            gone += variable.weight
            join(own, variable)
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
def _merge_twins(q: Quotient, start: int, stop: int) -> None:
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
                join(keeper, other)
        u = other.next
    for e in range(start, start + length):
        vertices[lists[e]].listed_by = -1


@step
def _settle_degrees(q: Quotient, pivot: int, start: int, stop: int, remaining: int) -> int:
    """Add the clique to its variables' degrees and list them again. Return the lowest."""
    own, kept, lowest = q.vertices[pivot], start, remaining
    for c in range(start, stop):
        v = q.cliques[c]
        variable = q.vertices[v]
        if variable.weight > 0:
            variable.degree = min(variable.degree + own.degree, remaining) - variable.weight
            lowest = min(lowest, variable.degree)
            enlist(q.vertices, q.of_degree, index(v))
            q.cliques[kept] = v
            kept += 1
    own.length = kept - start
    return lowest


@kernel
def _read_out(
    vertices: Vertices,
    pivots: Indices,
    weights: Indices,
    order: Indices,
    parent: Indices,
    counts: Indices,
) -> None:
    """From the last column back. A pivot's ring is a chain below the pivot that absorbed it."""
    at = len(order)
    for k in range(len(pivots) - 1, -1, -1):
        v = pivot = pivots[k]
        above, count = vertices[pivot].visited, index(vertices[pivot].degree)
        while above != pivot:
            v = vertices[v].next_member
            at, count = at - 1, count + weights[v]
            order[at], parent[v], counts[v], above = v, above, count, v
