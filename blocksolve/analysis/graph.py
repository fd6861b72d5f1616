"""The graph of a symmetric pattern: a vertex for each node, an edge for each coupling."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from blocksolve._jit import index, kernel, step
from blocksolve.analysis.indexing import Indices, inverse, is_identity, lengths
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
    edges = len(lower.columns) - (len(lower.start) - 1)
    graph = Graph(np.zeros_like(lower.start), np.empty(2 * edges, np.int32), lengths(nodes.first))
    _list_edges(lower, graph.start, graph.neighbours)
    return graph


def subgraph(graph: Graph, vertices: Indices) -> Graph:
    """The graph that `vertices` induce, numbered in their order."""
    if len(vertices) == len(graph.weights) and is_identity(vertices):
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


def find_twins(graph: Graph) -> Indices:
    """For each vertex, the first one whose row has the same pattern, however far away."""
    n = len(graph.weights)
    twin = np.empty(n, np.int32)
    _compare_neighbours(graph, np.empty(n, np.int64), np.full(n, -1, np.int32), twin)
    return twin


@kernel
def _compare_neighbours(graph: Graph, digest: Indices, seen_by: Indices, twin: Indices) -> None:
    n = len(twin)
    for v in range(n):
        twin[v], digest[v] = v, _scramble(v)
        for e in range(graph.start[v], graph.start[v + 1]):
            digest[v] += _scramble(index(graph.neighbours[e]))
    for v in range(n):
        if twin[v] != v:
            continue
        seen_by[v] = v
        for e in range(graph.start[v], graph.start[v + 1]):
            seen_by[graph.neighbours[e]] = v
        for e in range(graph.start[v], graph.start[v + 1]):
            u = graph.neighbours[e]
            if u > v and digest[u] == digest[v] and _has_same_row(graph, u, v, seen_by):
                twin[u] = v


@step
def _scramble(v: int) -> int:
    mixed = (v + 1) * 0x2545F4914F6CDD1D
    return mixed ^ (mixed >> 29)


@step
def _has_same_row(graph: Graph, u: int, v: int, seen_by: Indices) -> bool:
    for e in range(graph.start[u], graph.start[u + 1]):
        if seen_by[graph.neighbours[e]] != v:
            return False
    return graph.start[u + 1] - graph.start[u] == graph.start[v + 1] - graph.start[v]


@kernel
def _list_edges(lower: Lower, cursor: Indices, neighbours: Indices) -> None:
    """Count each list, scan the counts to find its end, and fill it from there."""
    n = len(lower.start) - 1
    for row in range(n):
        for e in range(lower.start[row], lower.start[row + 1] - 1):
            cursor[row] += 1
            cursor[lower.columns[e]] += 1
    for row in range(n):
        cursor[row + 1] += cursor[row]
    for row in range(n - 1, -1, -1):
        for e in range(lower.start[row + 1] - 2, lower.start[row] - 1, -1):
            column = lower.columns[e]
            cursor[row] -= 1
            cursor[column] -= 1
            neighbours[cursor[row]], neighbours[cursor[column]] = column, row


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
