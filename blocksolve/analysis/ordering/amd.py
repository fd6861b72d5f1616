"""Approximate minimum degree ordering (Amestoy, Davis and Duff, 1996).

It works on the quotient graph, which needs no more room than the graph had. An eliminated vertex
becomes an *element*, which stands for the clique of its neighbours. The others are *variables*:
each lists its elements and then the variables that no element joins it to. Indistinguishable
variables merge into a *supervariable*, whose *weight* is its number of rows. Only the degrees are
approximate. A pivot's clique is exactly its column of the factor, so the counts and a tree come
with the order.

*Hubs*, vertices with far more neighbours than most, would make the time quadratic, since AMD reads
a variable's list whenever a clique holds it. The very largest, the *dense rows*, are set aside and
go last. For lesser ones that suits a mesh, whose degrees they would only blur. But it fills a
chain, which must be cut up so that each piece meets few of them. So AMD also runs with their
updates *deferred*, and the cheaper order is kept. A deferred hub counts in the degrees of the
others as ever, but its own list goes stale and its degree only grows, until it has been in enough
cliques to amortize one reading of its list.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksolve._runtime.jit import index
from blocksolve.analysis.graph.adjacency import Graph, row_lengths, subgraph
from blocksolve.analysis.graph.costs import factor_cost
from blocksolve.analysis.graph.etree import Elimination, blank_elimination, eliminate
from blocksolve.analysis.indexing import Indices, arange, hash_table, lengths, scramble, unset
from blocksolve.analysis.jit import inline, kernel

# A dense row has over max(16, 10 √n) entries outside its own node.
DENSE_ROW_FACTOR, DENSE_ROW_MINIMUM = 10, 16
# A hub has this many times the mean number of neighbours.
HUB_FACTOR = 10
# Hubs are left to AMD while their squared degrees sum to at most this many for each edge. At that
# point they take a few times as long as all the rest.
HUB_WORK = 200
# A hub's list is read at this many entries for each clique that holds it, on average. The time
# grows with that; the fill hardly falls.
READS_PER_CLIQUE = 4

# All that is known of a vertex lies together, so that a visit costs one miss of the cache.
_FIELDS = (
    "start",  # where a variable's list starts in `lists`, or an element's in `cliques`
    "length",  # of that list; 0 for an element that was absorbed
    "elements",  # how many elements open a variable's list; -1 for an element
    "weight",  # 0 once a variable is merged or eliminated
    "degree",  # a bound on a variable's external degree; the weight of an element's clique
    "outside",  # the weight of an element's variables outside the pivot's clique
    "visited",  # the last pivot whose clique held this variable, or met or absorbed this element
    "next",  # these two link the variables of one degree,
    "previous",  # and while a variable is out of those lists, they chain and name its hash bucket
    "listed_by",  # the last variable to mark its list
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
    pivots: Indices  # as they are chosen


class _Hubs(NamedTuple):
    """By vertex. An element lists its hubs first."""

    is_hub: NDArray[np.bool_]
    deferred: Indices  # the cliques that have held it since its list was last read


def minimum_degree(graph: Graph) -> Elimination:
    """AMD, with the dense rows last."""
    is_dense = row_lengths(graph) - graph.weights > _dense_degree(graph)
    if not is_dense.any():
        return _order_with_hubs(graph)
    rest, dense = _split(is_dense)
    order = rest[_order_with_hubs(subgraph(graph, rest)).order]
    return eliminate(graph, np.concatenate([order, dense]))


def amd(graph: Graph, is_hub: NDArray[np.bool_] | None = None) -> Elimination:
    """AMD on the whole graph, deferring the updates of any hubs."""
    quotient, found = _quotient_graph(graph, find_supervariables(graph)), blank_elimination(graph)
    hubs = None if is_hub is None else _Hubs(is_hub, np.zeros(len(is_hub), np.int32))
    count = _eliminate(quotient, hubs)
    _read_out(quotient.vertices, quotient.pivots[:count], graph.weights, *found)
    return found


def find_hubs(graph: Graph) -> NDArray[np.bool_] | None:
    """Which vertices are hubs, or None unless those that are not dense would slow AMD."""
    degree, edges = lengths(graph.start), len(graph.neighbours)
    if degree.max(initial=0) <= HUB_WORK:
        return None
    is_hub = degree > HUB_FACTOR * edges / len(degree)
    slow = degree[is_hub & (degree <= _dense_degree(graph))]
    return is_hub if np.square(slow, dtype=np.float64).sum() > HUB_WORK * edges else None


def find_supervariables(graph: Graph) -> Indices:
    """For each vertex, the *principal* one: the first whose row has the same pattern."""
    n = len(graph.weights)
    principal, table = np.empty(n, np.int32), hash_table(n)
    _look_up_rows(graph, table, np.empty(n, np.int64), unset(n), principal)
    return principal


def _order_with_hubs(graph: Graph) -> Elimination:
    """The cheaper of two orders: with the hubs deferred, and with them set aside."""
    is_hub = find_hubs(graph)
    deferring = amd(graph, is_hub)
    if is_hub is None:
        return deferring
    rest, hubs = _split(is_hub)[0], deferring.order[is_hub[deferring.order]]
    aside = eliminate(graph, np.concatenate([rest[amd(subgraph(graph, rest)).order], hubs]))
    whole = np.array([0, len(is_hub)], np.int32)
    return min(deferring, aside, key=lambda found: factor_cost(graph, whole, found).flops[0])


def _dense_degree(graph: Graph) -> float:
    return max(DENSE_ROW_MINIMUM, DENSE_ROW_FACTOR * int(graph.weights.sum()) ** 0.5)


def _split(is_last: NDArray[np.bool_]) -> tuple[Indices, Indices]:
    vertices = arange(len(is_last))
    return vertices[~is_last], vertices[is_last]


def _quotient_graph(graph: Graph, principal: Indices) -> _Quotient:
    """The graph before any elimination, with each vertex merged into its `principal`."""
    n, edges = len(principal), len(graph.neighbours)
    quotient = _Quotient(
        vertices=np.zeros(n * len(_FIELDS), np.int32).view(_VERTEX),
        lists=np.empty(edges, np.int32),
        # The live cliques never hold more than the graph did, so this leaves room for any new one.
        cliques=np.empty(edges + 2 * n, np.int32),
        of_degree=unset(graph.weights.sum() + 1),
        buckets=unset(1 << n.bit_length()),
        pivots=np.empty(n, np.int32),
    )
    _load(graph, principal, quotient.vertices, quotient.lists, quotient.of_degree)
    return quotient


@kernel
def _load(
    graph: Graph, principal: Indices, vertices: Vertices, lists: Indices, of_degree: Indices
) -> None:
    """Fill the quotient graph's records, lists and degree lists. Only principals get lists."""
    for v in range(len(principal)):
        variable = vertices[v]
        variable.visited, variable.listed_by, variable.next_member = -1, -1, v
        vertices[principal[v]].weight += graph.weights[v]
        if principal[v] != v:
            _join(vertices[principal[v]], variable)
    stop = 0
    for v in range(len(principal)):
        if principal[v] == v:
            start, degree = stop, 0
            for e in range(graph.start[v], graph.start[v + 1]):
                u = lists[stop] = graph.neighbours[e]
                stop, degree = stop + (principal[u] == u), degree + vertices[u].weight
            vertices[v].start, vertices[v].length, vertices[v].degree = start, stop - start, degree
            _link(vertices, of_degree, index(v))


@kernel
def _eliminate(q: _Quotient, hubs: _Hubs | None) -> int:
    """Eliminate every variable of `q`, in place, and return the number of pivots.

    If `hubs` is None, the code for them is not even compiled.
    """
    count = used = lowest = index(0)
    remaining = len(q.of_degree) - 1
    while remaining > 0:
        while q.of_degree[lowest] < 0:
            lowest += 1
        pivot = index(q.of_degree[lowest])
        if used + len(q.pivots) > len(q.cliques):
            used = _collect_garbage(q, count)
        q.pivots[count] = pivot
        count += 1
        remaining -= q.vertices[pivot].weight

        if hubs is not None:
            _refresh(q.vertices, q.lists, pivot, pivot)
        active, stop = used, _form_clique(q, pivot, used)
        if hubs is not None:
            active = _defer_hubs(q, hubs, pivot, used, stop)
        _measure_outside(q, pivot, active, stop)
        remaining -= _update_variables(q, pivot, active, stop)
        _merge_indistinguishable(q, active, stop)
        lowest = min(lowest, _finalize_degrees(q, pivot, used, stop, remaining))
        used += q.vertices[pivot].length
    return count


@inline
def _form_clique(q: _Quotient, pivot: int, start: int) -> int:
    """Turn the pivot into an element, which absorbs its own. Return where its clique stops."""
    vertices, own = q.vertices, q.vertices[pivot]
    _unlink(vertices, q.of_degree, pivot)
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
                _unlink(vertices, q.of_degree, v)
    own.start, own.length, own.degree = start, stop - start, weight
    own.elements = own.visited = -1
    return stop


@inline
def _measure_outside(q: _Quotient, pivot: int, start: int, stop: int) -> None:
    """Find the weight outside the pivot's clique of each element that meets it."""
    for c in range(start, stop):
        variable = q.vertices[q.cliques[c]]
        weight = variable.weight
        for e in range(variable.start, variable.start + variable.elements):
            element = q.vertices[q.lists[e]]
            outside, whole = element.outside, element.degree
            element.outside = (outside if element.visited == pivot else whole) - weight
            element.visited = pivot


@inline
def _update_variables(q: _Quotient, pivot: int, start: int, stop: int) -> int:
    """Prune the clique's lists. Return the weight that mass elimination takes with the pivot."""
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


@inline
def _prune(vertices: Vertices, lists: Indices, variable: Any, pivot: int) -> tuple[int, int]:
    """Replace what the pivot covers in a list. Return the rest's weight at most, and its hash."""
    first = index(variable.start)
    middle, end = first + variable.elements, first + variable.length
    stop, outside, digest = first, 0, 0
    for e in range(first, middle):
        name = lists[e]
        element = vertices[name]
        element.length *= element.outside != 0  # aggressive absorption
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


@inline
def _merge_indistinguishable(q: _Quotient, start: int, stop: int) -> None:
    """Merge the clique's variables that have equal lists. Only those in one bucket can."""
    for c in range(start, stop):
        variable = q.vertices[q.cliques[c]]
        if variable.weight > 0:
            v, q.buckets[variable.previous] = q.buckets[variable.previous], -1
            while v >= 0 and q.vertices[v].next >= 0:
                if q.vertices[v].weight > 0:
                    _absorb_equals(q.vertices, q.lists, v)
                v = q.vertices[v].next


@inline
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


@inline
def _finalize_degrees(q: _Quotient, pivot: int, start: int, stop: int, remaining: int) -> int:
    """Add the clique to its variables' degrees and list them again. Return the lowest."""
    own, kept, lowest = q.vertices[pivot], start, remaining
    for c in range(start, stop):
        v = q.cliques[c]
        variable = q.vertices[v]
        if variable.weight > 0:
            variable.degree = min(variable.degree + own.degree, remaining) - variable.weight
            lowest = min(lowest, variable.degree)
            _link(q.vertices, q.of_degree, index(v))
            q.cliques[kept] = v
            kept += 1
    own.length = kept - start
    return lowest


@inline
def _collect_garbage(q: _Quotient, count: int) -> int:
    """Close the gaps that absorbed elements left. Return the room in use."""
    used = 0
    for k in range(count):
        element = q.vertices[q.pivots[k]]
        for e in range(element.length):
            q.cliques[used + e] = q.cliques[element.start + e]
        element.start = used
        used += element.length
    return used


@inline
def _join(keeper: Any, other: Any) -> None:
    """Have `other` eliminated along with `keeper`."""
    other.weight = 0
    keeper.next_member, other.next_member = other.next_member, keeper.next_member


@inline
def _link(vertices: Vertices, of_degree: Indices, v: int) -> None:
    """Put a variable in the list of its degree."""
    variable = vertices[v]
    head = of_degree[variable.degree]
    variable.next, variable.previous, of_degree[variable.degree] = head, -1, v
    if head >= 0:
        vertices[head].previous = v


@inline
def _unlink(vertices: Vertices, of_degree: Indices, v: int) -> None:
    before, after = vertices[v].previous, vertices[v].next
    if after >= 0:
        vertices[after].previous = before
    if before >= 0:
        vertices[before].next = after
    else:
        of_degree[vertices[v].degree] = after


@inline
def _defer_hubs(q: _Quotient, hubs: _Hubs, pivot: int, start: int, stop: int) -> int:
    """Sort a new clique into deferred hubs, hubs that are due, and the rest.

    Return where the deferred ones end.
    """
    active = rest = start
    for c in range(start, stop):
        v = q.cliques[c]
        if hubs.is_hub[v]:
            q.cliques[c], q.cliques[rest] = q.cliques[rest], v
            hubs.deferred[v] += 1
            if READS_PER_CLIQUE * hubs.deferred[v] < q.vertices[v].length:
                q.cliques[rest], q.cliques[active] = q.cliques[active], v
                active += 1
            else:
                hubs.deferred[v] = 0
                _refresh(q.vertices, q.lists, index(v), pivot)
            rest += 1
    if active > start:
        _discount_deferred(q, hubs, pivot, active, stop)
    return active


@inline
def _discount_deferred(q: _Quotient, hubs: _Hubs, pivot: int, active: int, stop: int) -> None:
    """Begin each met element's `outside`. No list leads to its deferred hubs, so look for them."""
    for c in range(active, stop):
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
                if q.vertices[v].visited == pivot and hubs.deferred[v] > 0:
                    element.outside -= q.vertices[v].weight


@inline
def _refresh(vertices: Vertices, lists: Indices, hub: int, pivot: int) -> None:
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


@kernel
def _read_out(
    vertices: Vertices,
    pivots: Indices,
    weights: Indices,
    order: Indices,
    parent: Indices,
    counts: Indices,
) -> None:
    """Fill the `Elimination`, from the last column back.

    A pivot's ring is a chain below the pivot that absorbed it.
    """
    at = len(order)
    for k in range(len(pivots) - 1, -1, -1):
        v = pivot = pivots[k]
        above, count = vertices[pivot].visited, index(vertices[pivot].degree)
        while above != pivot:
            v = vertices[v].next_member
            at, count = at - 1, count + weights[v]
            order[at], parent[v], counts[v], above = v, above, count, v


@kernel
def _look_up_rows(
    graph: Graph, table: Indices, digests: NDArray[np.int64], seen_by: Indices, principal: Indices
) -> None:
    """Fill `principal` through a hash table of the rows."""
    for v in range(len(principal)):
        digest = scramble(v)
        for e in range(graph.start[v], graph.start[v + 1]):
            digest += scramble(index(graph.neighbours[e]))
        digests[v], cell = digest, digest & (len(table) - 1)
        while table[cell] >= 0 and not (
            digests[table[cell]] == digest and _have_same_row(graph, table[cell], v, seen_by)
        ):
            cell = (cell + 1) & (len(table) - 1)
        if table[cell] < 0:
            table[cell] = v
        principal[v] = table[cell]


@inline
def _have_same_row(graph: Graph, u: int, v: int, seen_by: Indices) -> bool:
    seen_by[v] = v
    for e in range(graph.start[v], graph.start[v + 1]):
        seen_by[graph.neighbours[e]] = v
    shared = index(seen_by[u] == v)
    for e in range(graph.start[u], graph.start[u + 1]):
        shared += seen_by[graph.neighbours[e]] == v
    return shared - 1 == graph.start[u + 1] - graph.start[u] == graph.start[v + 1] - graph.start[v]
