"""The graph of a symmetric pattern: a vertex for each node, an edge for each coupling.

A *node* is a run of adjacent rows with one pattern, such as the three dofs of a point in a mesh.
Its rows stay together in the order and in a supernode. So the analysis works on this compressed
graph, which has a ninth of the edges of such a mesh, and returns to rows at its end.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from blocksolve.analysis.indexing import Indices, arange, inverse, lengths
from blocksolve.analysis.jit import kernel
from blocksolve.analysis.storage.lower import Lower


class Nodes(NamedTuple):
    """An entry of `lower` is a full block. Its slot says how far along each row it begins."""

    first: Indices  # node v has the rows first[v] : first[v + 1]
    lower: Lower


class Graph(NamedTuple):
    """Adjacency lists, with each edge in both directions and no loops."""

    start: Indices
    neighbours: Indices
    weights: Indices  # the rows that each vertex stands for


def find_nodes(lower: Lower) -> Nodes:
    """The longest runs, if the triangle's rows are sorted. If not, some may be cut."""
    begins = np.zeros(len(lower.start), np.bool_)
    room = _mark_beginnings(lower.start, lower.columns, begins)
    first = begins.nonzero()[0].astype(np.int32)
    start, node_of = np.empty_like(first), np.empty(len(begins), np.int32)
    columns, slots = np.empty(room, np.int32), np.empty(room, np.int32)
    _list_blocks(lower.start, lower.columns, first, node_of, start, columns, slots)
    if len(first) == len(begins):  # they are equal, and need not be kept twice
        start, columns = lower.start, lower.columns
    else:
        columns.resize(start[-1], refcheck=False)
        slots.resize(start[-1], refcheck=False)
    return Nodes(first, Lower(start, columns, slots, arange(0)))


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
def _mark_beginnings(start: Indices, columns: Indices, begins: NDArray[np.bool_]) -> int:
    """Set `begins` at each node's first row, and return the entries of those rows.

    Row i continues a node if it repeats row i - 1, and column i always follows column i - 1.
    """
    begins[0] = begins[len(start) - 1] = True
    above = total = 0
    for row in range(len(start) - 1):
        first, count = start[row], start[row + 1] - start[row]
        differs = 0 if count == first - above + 1 else 1
        for k in range(0 if differs else count - 1):
            differs |= columns[first + k] ^ columns[above + k]
        above = first
        if differs:
            column = columns[first]
            begins[row] = begins[column] = True
            for e in range(first + 1, first + count):
                after, column = column + 1, columns[e]
                gap = column != after  # if there is none, row 0 is marked again
                begins[gap * after] = begins[gap * column] = True
    for row in range(len(start) - 1):
        total += begins[row] * (start[row + 1] - start[row])
    return total


@kernel
def _list_blocks(
    row_start: Indices,
    row_columns: Indices,
    first: Indices,
    node_of: Indices,
    start: Indices,
    columns: Indices,
    slots: Indices,
) -> None:
    """Fill `Nodes.lower` from each node's first row, of whose blocks it reads the first entries."""
    count = start[0] = 0
    for v in range(len(first) - 1):
        for row in range(first[v], first[v + 1]):
            node_of[row] = v
        begin, previous = row_start[first[v]], -1
        for e in range(begin, row_start[first[v] + 1]):
            node = node_of[row_columns[e]]
            columns[count], slots[count] = node, e - begin
            count += node != previous
            previous = node
        start[v + 1] = count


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
    """Fill the lists of `vertices`, less the neighbours whose `position` is -1."""
    count = 0
    for i in range(len(vertices)):
        for e in range(graph.start[vertices[i]], graph.start[vertices[i] + 1]):
            neighbours[count] = position[graph.neighbours[e]]
            count += neighbours[count] >= 0
        start[i + 1] = count


@kernel
def _add_neighbours(graph: Graph, total: Indices) -> None:
    """Add to each vertex's `total` the weights of its neighbours."""
    for v in range(len(total)):
        weight = 0
        for e in range(graph.start[v], graph.start[v + 1]):
            weight += graph.weights[graph.neighbours[e]]
        total[v] += weight
