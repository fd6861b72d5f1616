"""Fill-reducing orderings. Each keeps the rows of a block together, and the blocks in place."""

import importlib.util
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from blocksolve._jit import kernel
from blocksolve.analysis.etree import Elimination, eliminate
from blocksolve.analysis.graph import Graph, as_scipy, find_twins, row_lengths, subgraph
from blocksolve.analysis.hubs import find_hubs, minimum_degree
from blocksolve.analysis.indexing import (
    Indices,
    arange,
    group_by,
    inverse,
    lengths,
    owners,
    segment_sums,
)

ORDERINGS = ("auto", "natural", "rcm", "amd", "metis")

# Nested dissection takes several times as long as AMD, so "auto" tries it only on a block whose
# factor is this costly for its size and this much fuller than the matrix (CHOLMOD's rule).
DISSECT_FLOPS_PER_ENTRY, DISSECT_FILL = 500, 5
# For an order that is known to serve many factorizations, it pays much sooner.
THOROUGH_FLOPS_PER_ENTRY = 100


def find_order(graph: Graph, block_start: Indices, ordering: str, thorough: bool) -> Elimination:
    """Eliminate in the order that `ordering` names. The vertices of each block are adjacent."""
    if ordering == "auto":
        least = THOROUGH_FLOPS_PER_ENTRY if thorough else DISSECT_FLOPS_PER_ENTRY
        return _best_order(graph, block_start, least)
    order = arange(len(graph.weights))
    if ordering != "natural":
        method = {"rcm": _rcm, "amd": _minimum_degree, "metis": _dissection}[ordering]
        order = _reorder(graph, block_start, order, lengths(block_start) > 1, method)
    return eliminate(graph, order)


def factor_cost(
    graph: Graph, block_start: Indices, elimination: Elimination
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each block's entries and flops. A vertex's columns each have one entry less than the last."""
    width = graph.weights[elimination.order].astype(np.float64)
    mean = elimination.counts - (width - 1) / 2
    flops = width * (mean * mean + (width * width - 1) / 12)
    return segment_sums(width * mean, block_start), segment_sums(flops, block_start).round()


def has_metis() -> bool:
    return importlib.util.find_spec("pymetis") is not None


def _best_order(graph: Graph, block_start: Indices, dissect_from: int) -> Elimination:
    """For each block, the first of these that is good enough: by degree, AMD, METIS.

    In a kinematic tree a dof is coupled to its ancestors and its descendants, so an ancestor has
    all the neighbours of its descendant. Rising degree thus goes from the leaves to the root, with
    no fill, however the dofs are numbered.
    """
    block, degree = owners(block_start), row_lengths(graph)
    order = by_block(group_by(degree, int(degree.max(initial=0)) + 1)[1], block_start)
    fills, marks = np.zeros(len(block_start) - 1, np.bool_), np.full((2, len(order)), -1, np.int32)
    _find_fill(graph, order, inverse(order), block, marks[0], marks[1], fills)
    if not fills.any():
        return eliminate(graph, order)
    best = eliminate(graph, _reorder(graph, block_start, order, fills, _minimum_degree))
    is_hub = find_hubs(graph)
    if best.counts.max() < dissect_from and not is_hub.any():  # no block can meet the rule
        return best

    nnz, flops = factor_cost(graph, block_start, best)
    stored = segment_sums(graph.weights * (degree + 1.0) / 2, block_start)
    costly = (flops >= dissect_from * nnz) & (nnz >= DISSECT_FILL * stored)
    costly[block[is_hub]] = True  # AMD has ordered the rest with no regard to them
    costly &= fills
    if not costly.any() or not has_metis():
        return best
    dissected = eliminate(graph, _reorder(graph, block_start, best.order, costly, _dissection))
    better = (factor_cost(graph, block_start, dissected)[1] < flops)[block]
    return Elimination(*np.where(better, dissected, best))


def _reorder(
    graph: Graph,
    block_start: Indices,
    order: Indices,
    chosen: NDArray[np.bool_],
    method: Callable[[Graph], Indices],
) -> Indices:
    """`order`, with the chosen blocks ordered by one call of `method`."""
    if len(order) and chosen.all():
        return by_block(method(graph), block_start)
    vertices = arange(len(order))[chosen.repeat(lengths(block_start))]
    order = order.copy()
    if len(vertices):
        order[vertices] = by_block(vertices[method(subgraph(graph, vertices))], block_start)
    return order


def by_block(order: Indices, block_start: Indices) -> Indices:
    if len(block_start) <= 2:
        return order
    return order[group_by(owners(block_start)[order], len(block_start) - 1)[1]]


def _rcm(graph: Graph) -> Indices:
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    return reverse_cuthill_mckee(as_scipy(graph), symmetric_mode=True).astype(np.int32)


def _minimum_degree(graph: Graph) -> Indices:
    return _order_twins_together(graph, minimum_degree)


def _dissection(graph: Graph) -> Indices:
    return _order_twins_together(graph, _metis)


def _order_twins_together(graph: Graph, method: Callable[[Graph], Indices]) -> Indices:
    """Order the smaller graph in which all rows with one pattern are a single vertex."""
    twin = find_twins(graph)
    n = len(twin)
    kept = arange(n)[twin == arange(n)]
    if len(kept) == n:
        return method(graph)
    weights = np.bincount(twin, graph.weights)[kept].astype(np.int32)
    order = kept[method(subgraph(graph, kept)._replace(weights=weights))]
    return group_by(inverse(order, n)[twin], len(kept))[1]


def _metis(graph: Graph) -> Indices:
    import pymetis

    if not len(graph.neighbours):
        return arange(len(graph.weights))
    index = pymetis.zero_copy_dtype()
    adjacency = pymetis.CSRAdjacency(graph.start.astype(index), graph.neighbours.astype(index))
    order, _ = pymetis.nested_dissection(adjacency, vweights=graph.weights.astype(index))
    return np.asarray(order, np.int32)


@kernel
def _find_fill(
    graph: Graph,
    order: Indices,
    position: Indices,
    block: Indices,
    follower: Indices,
    seen_by: Indices,
    fills: NDArray[np.bool_],
) -> None:
    """Which blocks fill in under `order` (the test of Tarjan and Yannakakis).

    There is no fill if a vertex's later neighbours are all adjacent to the first of them.
    """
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
