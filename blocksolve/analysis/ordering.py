"""Fill-reducing orderings. Each keeps the rows of a block together, and the blocks in place."""

import importlib.util
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import reverse_cuthill_mckee

from blocksolve._jit import routine
from blocksolve.analysis.amd import amd
from blocksolve.analysis.etree import count_factor
from blocksolve.analysis.graph import Graph, as_scipy, find_twins, subgraph
from blocksolve.analysis.indexing import Indices, arange, group_by, inverse, owners, segment_sums

ORDERINGS = ("auto", "natural", "rcm", "amd", "metis")

# Nested dissection takes several times as long as AMD, so "auto" tries it only on a block whose
# factor is this costly for its size and this much fuller than the matrix (CHOLMOD's rule).
DISSECT_FLOPS_PER_ENTRY, DISSECT_FILL = 500, 5


def find_order(graph: Graph, block_start: Indices, ordering: str) -> Indices:
    """The elimination order that `ordering` names. The vertices of each block are adjacent."""
    natural = arange(len(graph.start) - 1)
    if ordering == "natural":
        return natural
    if ordering == "auto":
        return _best_order(graph, block_start)
    method = {"rcm": _rcm, "amd": _minimum_degree, "metis": _dissection}[ordering]
    return _reorder(graph, block_start, natural, np.diff(block_start) > 1, method)


def has_metis() -> bool:
    return importlib.util.find_spec("pymetis") is not None


def _best_order(graph: Graph, block_start: Indices) -> Indices:
    """For each block, the first of these that is good enough: by degree, AMD, METIS.

    In a kinematic tree a dof is coupled to its ancestors and its descendants, so an ancestor has
    all the neighbours of its descendant. Rising degree thus goes from the leaves to the root, with
    no fill, however the dofs are numbered.
    """
    block, degree = owners(block_start), np.diff(graph.start)
    order = by_block(group_by(degree, len(degree))[1], block_start)
    fills = _makes_fill(graph, order, inverse(order), block, len(block_start) - 1)
    if not fills.any():
        return order
    order = _reorder(graph, block_start, order, fills, _minimum_degree)
    # No column is longer than its block, so a small block cannot meet the rule.
    if np.diff(block_start)[fills].max() < DISSECT_FLOPS_PER_ENTRY or not has_metis():
        return order

    nnz, flops = _cost(graph, block_start, order)
    stored = segment_sums(degree / 2 + 1, block_start)
    costly = fills & (flops >= DISSECT_FLOPS_PER_ENTRY * nnz) & (nnz >= DISSECT_FILL * stored)
    if not costly.any():
        return order
    dissected = _reorder(graph, block_start, order, costly, _dissection)
    better = _cost(graph, block_start, dissected)[1] < flops
    return np.where(better[block], dissected, order)


def _cost(
    graph: Graph, block_start: Indices, order: Indices
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    counts = count_factor(graph, order)[1].astype(np.float64)
    return segment_sums(counts, block_start), segment_sums(counts**2, block_start)


def _reorder(
    graph: Graph,
    block_start: Indices,
    order: Indices,
    chosen: NDArray[np.bool_],
    method: Callable[[Graph], Indices],
) -> Indices:
    """`order`, with the chosen blocks ordered by one call of `method`."""
    vertices = arange(len(order))[np.repeat(chosen, np.diff(block_start))]
    order = order.copy()
    if len(vertices):
        order[vertices] = by_block(vertices[method(subgraph(graph, vertices))], block_start)
    return order


def by_block(order: Indices, block_start: Indices) -> Indices:
    return order[group_by(owners(block_start)[order], len(block_start) - 1)[1]]


def _rcm(graph: Graph) -> Indices:
    return reverse_cuthill_mckee(as_scipy(*graph), symmetric_mode=True)


def _minimum_degree(graph: Graph) -> Indices:
    return _order_twins_together(graph, amd)


def _dissection(graph: Graph) -> Indices:
    return _order_twins_together(graph, _metis)


def _order_twins_together(graph: Graph, method: Callable[[Graph, Indices], Indices]) -> Indices:
    """Order the smaller graph in which rows with one pattern are a single, weighted vertex."""
    twin = find_twins(graph)
    n = len(twin)
    kept = arange(n)[twin == arange(n)]
    weights = np.bincount(twin)[kept].astype(np.int32)
    order = kept[method(subgraph(graph, kept), weights)]
    return group_by(inverse(order, n)[twin], len(kept))[1]


def _metis(graph: Graph, weights: Indices) -> Indices:
    import pymetis

    if not len(graph.neighbours):
        return arange(len(weights))
    index = pymetis.zero_copy_dtype()
    adjacency = pymetis.CSRAdjacency(graph.start.astype(index), graph.neighbours.astype(index))
    order, _ = pymetis.nested_dissection(adjacency, vweights=weights.astype(index))
    return np.asarray(order, np.int32)


@routine
def _makes_fill(
    graph: Graph, order: Indices, position: Indices, block: Indices, blocks: int
) -> NDArray[np.bool_]:
    """Which blocks fill in under `order` (the test of Tarjan and Yannakakis).

    There is no fill if a vertex's later neighbours are all adjacent to the first of them.
    """
    fills = np.zeros(blocks, np.bool_)
    follower, seen_by = np.full(len(order), -1, np.int32), np.full(len(order), -1, np.int32)
    for v in order:
        if fills[block[v]]:
            continue
        seen_by[v] = v
        for e in range(graph.start[v], graph.start[v + 1]):
            u = graph.neighbours[e]
            seen_by[u] = v
            if position[u] < position[v] and follower[u] < 0:
                follower[u] = v
        for e in range(graph.start[v], graph.start[v + 1]):
            u = graph.neighbours[e]
            if position[u] < position[v] and seen_by[follower[u]] != v:
                fills[block[v]] = True
    return fills
