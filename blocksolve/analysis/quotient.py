"""The quotient graph, in which minimum degree eliminates a graph in no more room than it had.

An eliminated vertex becomes an *element*, which stands for the clique of its neighbours. The others
are *variables*: each lists its elements and then the variables that no element joins it to.
Variables that can no longer be told apart merge, and a variable's *weight* is the number of rows
it stands for.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksolve._jit import index
from blocksolve.analysis.graph import Graph
from blocksolve.analysis.indexing import Indices, unset
from blocksolve.analysis.jit import kernel, step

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


class Quotient(NamedTuple):
    vertices: Vertices
    lists: Indices
    cliques: Indices
    of_degree: Indices  # the first variable of each degree
    buckets: Indices  # the first variable of each hash; their number is a power of two
    pivots: Indices  # by step


def quotient_graph(graph: Graph, twin: Indices) -> Quotient:
    """The graph before any elimination, with each vertex merged into its `twin`."""
    n, edges = len(twin), len(graph.neighbours)
    quotient = Quotient(
        vertices=np.zeros(n * len(_FIELDS), np.int32).view(_VERTEX),
        lists=np.empty(edges, np.int32),
        # The live cliques never hold more than the graph did, so this leaves room for any new one.
        cliques=np.empty(edges + 2 * n, np.int32),
        of_degree=unset(graph.weights.sum() + 1),
        buckets=unset(1 << n.bit_length()),
        pivots=np.empty(n, np.int32),
    )
    _load(graph, twin, quotient.vertices, quotient.lists, quotient.of_degree)
    return quotient


@kernel
def _load(
    graph: Graph, twin: Indices, vertices: Vertices, lists: Indices, of_degree: Indices
) -> None:
    for v in range(len(twin)):
        variable = vertices[v]
        variable.visited, variable.listed_by, variable.next_member = -1, -1, v
        vertices[twin[v]].weight += graph.weights[v]
        if twin[v] != v:
            join(vertices[twin[v]], variable)
    stop = 0
    for v in range(len(twin)):
        if twin[v] == v:
            start, degree = stop, 0
            for e in range(graph.start[v], graph.start[v + 1]):
                u = lists[stop] = graph.neighbours[e]
                stop, degree = stop + (twin[u] == u), degree + vertices[u].weight
            vertices[v].start, vertices[v].length, vertices[v].degree = start, stop - start, degree
            enlist(vertices, of_degree, index(v))


@step
def compact(q: Quotient, steps: int) -> int:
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
def join(keeper: Any, other: Any) -> None:
    """Have `other` eliminated along with `keeper`."""
    other.weight = 0
    keeper.next_member, other.next_member = other.next_member, keeper.next_member


@step
def enlist(vertices: Vertices, of_degree: Indices, v: int) -> None:
    variable = vertices[v]
    head = of_degree[variable.degree]
    variable.next, variable.previous, of_degree[variable.degree] = head, -1, v
    if head >= 0:
        vertices[head].previous = v


@step
def delist(vertices: Vertices, of_degree: Indices, v: int) -> None:
    before, after = vertices[v].previous, vertices[v].next
    if after >= 0:
        vertices[after].previous = before
    if before >= 0:
        vertices[before].next = after
    else:
        of_degree[vertices[v].degree] = after
