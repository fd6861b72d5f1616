"""The test of Tarjan and Yannakakis for an order with no fill.

There is none if each vertex's later neighbours are all adjacent to the first of them. That one is
then its parent, and they are its column.
"""

import numpy as np
from numpy.typing import NDArray

from blocksolve.analysis.etree import Elimination
from blocksolve.analysis.graph import Graph
from blocksolve.analysis.indexing import Indices, unset
from blocksolve.analysis.jit import kernel


def eliminate_without_fill(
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
    """A vertex has a count once it is eliminated."""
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
