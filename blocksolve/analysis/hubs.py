"""Minimum degree for a graph with hubs: vertices that have far more neighbours than most.

AMD reads a vertex's list whenever a neighbour is eliminated, so a hub costs the square of its
degree. It sets the very largest aside by itself, but many lesser ones can take far longer than the
factorization. They would come late in any case, so they are ordered after the rest.
"""

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from blocksolve.analysis.amd import amd, dense_degree
from blocksolve.analysis.graph import Graph, as_scipy, subgraph
from blocksolve.analysis.indexing import Indices, arange, lengths

# A hub has this many times the mean number of neighbours.
HUB_FACTOR = 10
# Hubs are left to AMD while their squared degrees sum to at most this many for each edge. At that
# point they take a few times as long as all the rest.
HUB_WORK = 200
# The graph of the hubs may have this many edges for each of the whole graph's.
JOINED_EDGES = 8


def find_hubs(graph: Graph) -> NDArray[np.bool_]:
    """Which vertices are hubs. There are none unless they would slow AMD."""
    degree, edges = lengths(graph.start), len(graph.neighbours)
    if degree.max() > HUB_WORK:
        is_hub = degree > HUB_FACTOR * edges / len(degree)
        slow = degree[is_hub & (degree <= dense_degree(int(graph.weights.sum())))]
        if np.square(slow, dtype=np.float64).sum() > HUB_WORK * edges:
            return is_hub
    return np.zeros(len(degree), np.bool_)


def minimum_degree(graph: Graph) -> Indices:
    is_hub = find_hubs(graph)
    if not is_hub.any():
        return amd(graph)
    rest, hubs = arange(len(is_hub))[~is_hub], arange(len(is_hub))[is_hub]
    joined, crowded = _join_hubs(graph, rest, hubs)
    order = amd(joined)
    order = order[np.argsort(crowded[order], kind="stable")]
    return np.concatenate([rest[amd(subgraph(graph, rest))], hubs[order]])


def _join_hubs(graph: Graph, rest: Indices, hubs: Indices) -> tuple[Graph, NDArray[np.bool_]]:
    """The graph that is left when the rest is eliminated, and the hubs whose edges it omits.

    Each component of the rest leaves a clique of the hubs that it touches. The largest cliques may
    be too large to list.
    """
    from scipy.sparse.csgraph import connected_components

    matrix = as_scipy(graph)
    count, component = connected_components(matrix[rest][:, rest], directed=False)
    members = np.ones(len(rest), np.bool_), (component, arange(len(rest)))
    cliques = scipy.sparse.csr_array(members, (count, len(rest))) @ matrix[rest][:, hubs]
    by_size = np.argsort(lengths(cliques.indptr), kind="stable")
    edges = np.square(lengths(cliques.indptr)[by_size], dtype=np.float64).cumsum()
    fits = edges <= JOINED_EDGES * len(graph.neighbours)
    listed, crowded = cliques[by_size[fits]], np.zeros(len(hubs), np.bool_)
    crowded[cliques[by_size[~fits]].indices] = True
    above = scipy.sparse.triu(listed.T @ listed + matrix[hubs][:, hubs], 1)
    joined = (above + above.T).tocsr()
    start, neighbours = joined.indptr.astype(np.int32), joined.indices.astype(np.int32)
    return Graph(start, neighbours, graph.weights[hubs]), crowded
