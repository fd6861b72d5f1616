"""How AMD spares itself the long lists of hubs.

AMD reads a variable's list whenever a pivot's clique holds it, so a hub would cost the square of
its degree. Instead it *sleeps* through most of those cliques: it counts in the degrees of the
others as ever, but its own list goes stale, and its degree only grows. Each clique earns it a fixed
credit, and it wakes when that pays for reading its list.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksolve._jit import index
from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.jit import step
from blocksolve.analysis.quotient import Quotient, Vertices

# The entries of its list that a clique earns a hub. The time grows with it; the fill hardly falls.
CREDIT = 4


class Hubs(NamedTuple):
    """By vertex. An element lists its hubs first."""

    is_hub: NDArray[np.bool_]
    credit: Indices


@step
def rouse_hubs(q: Quotient, hubs: Hubs, pivot: int, start: int, stop: int) -> int:
    """Sort a new clique into sleeping hubs, waking ones and the rest. Return where sleepers end."""
    awake = rest = start
    for c in range(start, stop):
        v = q.cliques[c]
        if hubs.is_hub[v]:
            q.cliques[c], q.cliques[rest] = q.cliques[rest], v
            hubs.credit[v] += CREDIT
            if hubs.credit[v] < q.vertices[v].length:
                q.cliques[rest], q.cliques[awake] = q.cliques[awake], v
                awake += 1
            else:
                hubs.credit[v] = 0
                refresh(q.vertices, q.lists, index(v), pivot)
            rest += 1
    if awake > start:
        _discount_sleepers(q, hubs, pivot, awake, stop)
    return awake


@step
def _discount_sleepers(q: Quotient, hubs: Hubs, pivot: int, awake: int, stop: int) -> None:
    """Begin each met element's `outside`. No list leads to its sleepers, so it looks for them."""
    for c in range(awake, stop):
        variable = q.vertices[q.cliques[c]]
        for e in range(variable.start, variable.start + variable.elements):
            element = q.vertices[q.lists[e]]
            if element.visited == pivot:
                continue
            element.visited, element.outside = pivot, element.degree
            for k in range(element.start, element.start + element.length):
                v = q.cliques[k]
                if not hubs.is_hub[v]:
                    break
                if q.vertices[v].visited == pivot and hubs.credit[v] > 0:
                    element.outside -= q.vertices[v].weight


@step
def refresh(vertices: Vertices, lists: Indices, hub: int, pivot: int) -> None:
    """Bring a hub's list up to date, but for the element `pivot`.

    A vertex that has become a pivot is now part of the live element that absorbed it, in the end.
    The way there is marked, so no element is passed twice.
    """
    own = vertices[hub]
    first = variables = stop = index(own.start)
    for e in range(first, first + own.length):
        name = lists[e]
        other = vertices[name]
        while other.elements < 0 and other.length == 0 and other.listed_by != hub:
            other.listed_by, name = hub, other.visited
            other = vertices[name]
        if other.weight > 0:
            lists[stop] = name
            stop += 1
        elif other.elements < 0 and other.listed_by != hub and name != pivot:
            other.listed_by = hub
            lists[stop] = lists[variables]
            lists[variables] = name
            variables, stop = variables + 1, stop + 1
    for e in range(first, variables):
        vertices[lists[e]].listed_by = -1
    own.elements, own.length = variables - first, stop - first
