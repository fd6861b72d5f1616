"""The graph of a symmetric pattern: a vertex for each node, an edge for each coupling."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from blocksolve.analysis.indexing import Indices, inverse, lengths
from blocksolve.analysis.jit import kernel
from blocksolve.analysis.lower import Lower
from blocksolve.analysis.nodes import Nodes


class Graph(NamedTuple):
    """Adjacency lists, with each edge in both directions and no loops."""

    start: Indices
    neighbours: Indices
    weights: Indices  # the rows that each vertex stands for


def adjacency(nodes: Nodes) -> Graph:
    """The graph of a triangle's nodes."""
    lower = nodes.lower
    n = len(lower.start) - 1
    neighbours = np.empty(2 * (len(lower.columns) - n), np.int32)
    graph = Graph(np.zeros(n + 1, np.int32), neighbours, lengths(nodes.first))
    _list_edges(lower, graph.start, graph.neighbours)
    return graph


def subgraph(graph: Graph, vertices: Indices) -> Graph:
    """The graph that these rising `vertices` induce."""
    if len(vertices) == len(graph.weights):
        return graph
    position = inverse(vertices, len(graph.start) - 1)
    start = np.zeros(len(vertices) + 1, np.int32)
    neighbours = np.empty(lengths(graph.start)[vertices].sum(), np.int32)
    _copy_edges(graph, vertices, position, start, neighbours)
    return Graph(start, neighbours[: start[-1]], graph.weights[vertices])


def as_scipy(graph: Graph) -> scipy.sparse.csr_array:
    n, edges = len(graph.weights), np.ones(len(graph.neighbours), np.bool_)
    return scipy.sparse.csr_array((edges, graph.neighbours, graph.start), shape=(n, n))


def row_lengths(graph: Graph) -> Indices:
    """The entries in a row of each vertex, in both triangles and with the diagonal."""
    total = graph.weights.copy()
    _add_neighbours(graph, total)
    return total


@kernel
def _add_neighbours(graph: Graph, total: Indices) -> None:
    for v in range(len(total)):
        weight = 0
        for e in range(graph.start[v], graph.start[v + 1]):
            weight += graph.weights[graph.neighbours[e]]
        total[v] += weight


@kernel
def _list_edges(lower: Lower, start: Indices, neighbours: Indices) -> None:
    """A counting sort. `start[v + 1]` is the cursor of list v, and so ends up at its end."""
    n, total = len(start) - 1, 0
    for e in range(lower.start[n]):
        start[lower.columns[e] + 1] += 1
    for row in range(n):
        above, below = start[row + 1] - 1, lower.start[row + 1] - lower.start[row] - 1
        start[row + 1], total = total + below, total + below + above
    for row in range(n):
        shift = start[row + 1] - (lower.start[row + 1] - 1)
        for e in range(lower.start[row], lower.start[row + 1] - 1):
            column = lower.columns[e]
            at = start[column + 1]
            neighbours[e + shift], neighbours[at], start[column + 1] = column, row, at + 1


@kernel
def _copy_edges(
    graph: Graph, vertices: Indices, position: Indices, start: Indices, neighbours: Indices
) -> None:
    count = 0
    for i in range(len(vertices)):
        for e in range(graph.start[vertices[i]], graph.start[vertices[i] + 1]):
            neighbours[count] = position[graph.neighbours[e]]
            count += neighbours[count] >= 0
        start[i + 1] = count
