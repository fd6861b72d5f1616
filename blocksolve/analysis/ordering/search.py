"""The choice of an ordering. Each keeps the rows of a block together, and the blocks in place."""

import importlib.util
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from blocksolve.analysis.graph.adjacency import Graph, as_scipy, row_lengths, subgraph
from blocksolve.analysis.graph.costs import factor_cost
from blocksolve.analysis.graph.etree import Elimination, eliminate
from blocksolve.analysis.indexing import (
    Indices,
    arange,
    group_by,
    inverse,
    lengths,
    owners,
    segment_sums,
    unset,
)
from blocksolve.analysis.jit import kernel
from blocksolve.analysis.ordering.amd import find_hubs, find_supervariables, minimum_degree

ORDERINGS = ("auto", "natural", "rcm", "amd", "metis")

# Nested dissection takes several times as long as AMD, so "auto" tries it only on a block whose
# factor is this costly for its size and this much fuller than the matrix (CHOLMOD's rule).
DISSECT_FLOPS_PER_ENTRY, DISSECT_FILL = 500, 5
# For an order that is known to serve many factorizations, it pays much sooner.
THOROUGH_FLOPS_PER_ENTRY = 100

Method = Callable[[Graph], Elimination]


def find_order(graph: Graph, block_start: Indices, ordering: str, thorough: bool) -> Elimination:
    """Eliminate in the order that `ordering` names. The vertices of each block are adjacent."""
    if ordering == "auto":
        least = THOROUGH_FLOPS_PER_ENTRY if thorough else DISSECT_FLOPS_PER_ENTRY
        return _best_order(graph, block_start, least)
    if ordering == "natural":
        return eliminate(graph, arange(len(graph.weights)))
    method = {"rcm": _rcm, "amd": minimum_degree, "metis": _metis}[ordering]
    return _order_all(graph, block_start, method)


def has_metis() -> bool:
    return importlib.util.find_spec("pymetis") is not None


def by_block(order: Indices, block_start: Indices) -> Indices:
    """`order`, sorted stably by block."""
    if len(block_start) <= 2:
        return order
    return order[group_by(owners(block_start)[order], len(block_start) - 1)[1]]


def choose_by_block(
    block_start: Indices, takes_first: NDArray[np.bool_], first: Elimination, second: Elimination
) -> Elimination:
    return Elimination(*np.where(takes_first.repeat(lengths(block_start)), first, second))


def _best_order(graph: Graph, block_start: Indices, dissect_from: int) -> Elimination:
    """For each block, the first of these that is good enough: by degree, AMD, METIS.

    In a kinematic tree a dof is coupled to its ancestors and its descendants, so an ancestor has
    all the neighbours of its descendant. Rising degree thus goes from the leaves to the root, with
    no fill, however the dofs are numbered.
    """
    degree = row_lengths(graph)
    by_degree = by_block(group_by(degree, int(degree.max()) + 1)[1], block_start)
    best, fills = _eliminate_without_fill(graph, block_start, by_degree)
    if not fills.any():
        return best
    best = _reorder(graph, block_start, best, fills, minimum_degree)
    is_hub = find_hubs(graph)
    if best.counts.max() < dissect_from and is_hub is None:  # no block can meet the rule
        return best

    _, nnz, flops = factor_cost(graph, block_start, best)
    stored = segment_sums(graph.weights * (degree + 1.0) / 2, block_start)
    costly = (flops >= dissect_from * nnz) & (nnz >= DISSECT_FILL * stored)
    if is_hub is not None:  # dissection may find which of them separate what
        costly |= fills & np.logical_or.reduceat(is_hub, block_start[:-1])
    if not costly.any() or not has_metis():
        return best
    dissected = _reorder(graph, block_start, best, costly, _metis)
    better = factor_cost(graph, block_start, dissected).flops < flops
    return choose_by_block(block_start, better, dissected, best)


def _order_all(graph: Graph, block_start: Indices, method: Method) -> Elimination:
    order, parent, counts = method(graph)
    return Elimination(by_block(order, block_start), parent, counts)


def _reorder(
    graph: Graph,
    block_start: Indices,
    found: Elimination,
    chosen: NDArray[np.bool_],
    method: Method,
) -> Elimination:
    """`found`, with the chosen blocks ordered by one call of `method`."""
    size = lengths(block_start)
    if (chosen | (size == 1)).all():
        return _order_all(graph, block_start, method)
    vertices = arange(len(found.order))[chosen.repeat(size)]
    new = method(subgraph(graph, vertices))
    order, parent, counts = (table.copy() for table in found)
    order[vertices] = by_block(vertices[new.order], block_start)
    parent[vertices] = np.where(new.parent < 0, new.parent, vertices[new.parent])
    counts[vertices] = new.counts
    return Elimination(order, parent, counts)


def _rcm(graph: Graph) -> Elimination:
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    order = reverse_cuthill_mckee(as_scipy(graph), symmetric_mode=True)
    return eliminate(graph, order.astype(np.int32))


def _metis(graph: Graph) -> Elimination:
    """Dissect the smaller graph in which each supervariable is a single vertex."""
    from blocksolve.analysis.ordering.metis import dissect

    principal = find_supervariables(graph)
    n = len(principal)
    kept = arange(n)[principal == arange(n)]
    weights = np.bincount(principal, graph.weights)[kept].astype(np.int32)
    order = kept[dissect(subgraph(graph, kept)._replace(weights=weights))]
    return eliminate(graph, group_by(inverse(order, n)[principal], len(kept))[1])


def _eliminate_without_fill(
    graph: Graph, block_start: Indices, order: Indices
) -> tuple[Elimination, NDArray[np.bool_]]:
    """The elimination in `order`, and the blocks for which it is void, since they would fill."""
    n, fills = len(order), np.zeros(len(block_start) - 1, np.bool_)
    found = Elimination(order, unset(n), np.zeros(n, np.int32))
    _find_fill(graph, block_start, *found, unset(n), fills)
    return found, fills


@kernel
def _find_fill(
    graph: Graph,
    block_start: Indices,
    order: Indices,
    parent: Indices,
    counts: Indices,
    seen_by: Indices,
    fills: NDArray[np.bool_],
) -> None:
    """Set `fills` for each block that would, and `parent` and `counts` for the others.

    This is Tarjan and Yannakakis's test for a perfect elimination order: each vertex's later
    neighbours are all adjacent to the first of them. That one is then its parent, and they are its
    column. A vertex has a count once it is eliminated.
    """
    for block in range(len(fills)):
        for k in range(block_start[block], block_start[block + 1]):
            v = order[k]
            seen_by[v], counts[v] = v, graph.weights[v]
            for e in range(graph.start[v], graph.start[v + 1]):
                u = graph.neighbours[e]
                seen_by[u] = v
                if not counts[u]:
                    counts[v] += graph.weights[u]
                elif parent[u] < 0:
                    parent[u] = v
            for e in range(graph.start[v], graph.start[v + 1]):
                u = graph.neighbours[e]
                if counts[u] and seen_by[parent[u]] != v:
                    fills[block] = True
            if fills[block]:
                break
