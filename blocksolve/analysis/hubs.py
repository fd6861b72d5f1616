"""Minimum degree for a graph with hubs: vertices that have far more neighbours than most.

Hubs would make AMD's time quadratic. The very largest, the *dense* rows, are set aside and go last.
For lesser ones that suits a mesh, whose degrees they would only blur. But it fills a chain, which
must be cut up so that each piece meets few of them. So AMD also runs with them asleep, and the
cheaper order is kept.
"""

import numpy as np
from numpy.typing import NDArray

from blocksolve.analysis.amd import amd
from blocksolve.analysis.costs import factor_cost
from blocksolve.analysis.etree import Elimination, eliminate
from blocksolve.analysis.graph import Graph, row_lengths, subgraph
from blocksolve.analysis.indexing import Indices, arange, lengths

# A dense row has over max(16, 10 √n) entries outside its own node.
DENSE_ROW_FACTOR, DENSE_ROW_MINIMUM = 10, 16
# A hub has this many times the mean number of neighbours.
HUB_FACTOR = 10
# Hubs are left to AMD while their squared degrees sum to at most this many for each edge. At that
# point they take a few times as long as all the rest.
HUB_WORK = 200


def minimum_degree(graph: Graph) -> Elimination:
    is_dense = row_lengths(graph) - graph.weights > _dense_degree(graph)
    if not is_dense.any():
        return _mind_hubs(graph)
    rest, dense = _split(is_dense)
    order = rest[_mind_hubs(subgraph(graph, rest)).order]
    return eliminate(graph, np.concatenate([order, dense]))


def find_hubs(graph: Graph) -> NDArray[np.bool_] | None:
    """Which vertices are hubs, or None unless those that are not dense would slow AMD."""
    degree, edges = lengths(graph.start), len(graph.neighbours)
    if degree.max(initial=0) <= HUB_WORK:
        return None
    is_hub = degree > HUB_FACTOR * edges / len(degree)
    slow = degree[is_hub & (degree <= _dense_degree(graph))]
    return is_hub if np.square(slow, dtype=np.float64).sum() > HUB_WORK * edges else None


def _mind_hubs(graph: Graph) -> Elimination:
    is_hub = find_hubs(graph)
    asleep = amd(graph, is_hub)
    if is_hub is None:
        return asleep
    rest, hubs = _split(is_hub)[0], asleep.order[is_hub[asleep.order]]
    aside = eliminate(graph, np.concatenate([rest[amd(subgraph(graph, rest)).order], hubs]))
    whole = np.array([0, len(is_hub)], np.int32)
    return min(asleep, aside, key=lambda found: factor_cost(graph, whole, found).flops[0])


def _dense_degree(graph: Graph) -> float:
    return max(DENSE_ROW_MINIMUM, DENSE_ROW_FACTOR * int(graph.weights.sum()) ** 0.5)


def _split(is_last: NDArray[np.bool_]) -> tuple[Indices, Indices]:
    vertices = arange(len(is_last))
    return vertices[~is_last], vertices[is_last]
