"""Twins: vertices whose rows have the same pattern, however far apart they are."""

import numpy as np
from numpy.typing import NDArray

from blocksolve._jit import index
from blocksolve.analysis.graph import Graph
from blocksolve.analysis.indexing import Indices, hash_table, scramble, unset
from blocksolve.analysis.jit import kernel, step


def find_twins(graph: Graph) -> Indices:
    """For each vertex, the first one with the same row."""
    n = len(graph.weights)
    twin, table = np.empty(n, np.int32), hash_table(n)
    _look_up_rows(graph, table, np.empty(n, np.int64), unset(n), twin)
    return twin


@kernel
def _look_up_rows(
    graph: Graph, table: Indices, digests: NDArray[np.int64], seen_by: Indices, twin: Indices
) -> None:
    for v in range(len(twin)):
        digest = scramble(v)
        for e in range(graph.start[v], graph.start[v + 1]):
            digest += scramble(index(graph.neighbours[e]))
        digests[v], cell = digest, digest & (len(table) - 1)
        while table[cell] >= 0 and not (
            digests[table[cell]] == digest and _have_same_row(graph, table[cell], v, seen_by)
        ):
            cell = (cell + 1) & (len(table) - 1)
        if table[cell] < 0:
            table[cell] = v
        twin[v] = table[cell]


@step
def _have_same_row(graph: Graph, u: int, v: int, seen_by: Indices) -> bool:
    seen_by[v] = v
    for e in range(graph.start[v], graph.start[v + 1]):
        seen_by[graph.neighbours[e]] = v
    shared = index(seen_by[u] == v)
    for e in range(graph.start[u], graph.start[u + 1]):
        shared += seen_by[graph.neighbours[e]] == v
    return shared - 1 == graph.start[u + 1] - graph.start[u] == graph.start[v + 1] - graph.start[v]
