"""An earlier order, carried over to a graph that has gained a few edges.

In an elimination tree, every edge joins a vertex to one of its ancestors. A new edge between two
branches would hang one on the other, and all the rows of the first would fill the second's path.
If one end is *lifted* to where the branches meet, as into a separator, they gain just that row.
"""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.graph.adjacency import Graph
from blocksolve.analysis.graph.etree import subtree_sizes
from blocksolve.analysis.indexing import Indices, arange, group_by, inverse
from blocksolve.analysis.jit import kernel

# The search for common ancestors stops after this many steps for each row and edge, which keeps it
# linear. An order that needs more is past repair.
CLIMB_STEPS = 8


class Kept(NamedTuple):
    """An order of all the caller's rows. With a tree it is a postorder, and is to be repaired."""

    rank: Indices  # by the caller's row
    tree: tuple[Indices, Indices] | None = None  # by rank: the parent or -1, and the subtree's size


def keep_with_tree(rows: Indices, parent_step: Indices) -> Kept:
    """`rows` are the caller's, in a postorder."""
    parent = np.where(parent_step > 0, arange(len(rows)) + parent_step, np.int32(-1))
    return Kept(inverse(rows), (parent, subtree_sizes(parent)))


def kept_order(graph: Graph, caller_row: Indices, kept: Kept) -> Indices:
    """The vertices in the kept order. Each goes where its `caller_row` went."""
    n, rank = len(kept.rank), kept.rank.take(caller_row)
    if kept.tree is None:
        return group_by(rank, n)[1]
    place, steps = 2 * rank + 1, CLIMB_STEPS * (n + len(graph.neighbours))
    _lift(graph, rank, *kept.tree, steps, place)
    return group_by(place, 2 * n + 1)[1]


@kernel
def _lift(
    graph: Graph, rank: Indices, parent: Indices, size: Indices, steps: int, place: Indices
) -> None:
    """Raise the `place` of one end of each edge that joins two branches.

    Column j has the place 2j + 1, and vertices that are lifted go between the columns.
    """
    for v in range(len(rank)):
        for e in range(graph.start[v], graph.start[v + 1]):
            u, top = graph.neighbours[e], rank[v]
            if rank[u] > top - size[top]:  # u comes later, or is a descendant
                continue
            while rank[u] <= top - size[top] and parent[top] >= 0:
                top, steps = parent[top], steps - 1
            if steps < 0:
                return
            meeting = 2 * top if rank[u] > top - size[top] else 2 * top + 2
            if max(place[u], place[v]) < meeting:
                place[u if size[rank[u]] > size[rank[v]] else v] = meeting
