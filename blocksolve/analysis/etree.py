"""The elimination tree, its postorder, and the column counts of the Cholesky factor."""

import numpy as np
from numpy.typing import NDArray

from blocksolve._jit import routine, step
from blocksolve.analysis.graph import Graph, subgraph
from blocksolve.analysis.indexing import Indices, inverse


def count_factor(graph: Graph, order: Indices) -> tuple[Indices, Indices]:
    """The parent and the entry count of each column, if `graph` is eliminated in `order`."""
    graph = subgraph(graph, order)
    parent = elimination_tree(graph)
    size = subtree_sizes(parent)
    position = postorder_positions(parent, size, size)
    return parent, column_counts(graph, parent, size, position, inverse(position))


@routine
def elimination_tree(graph: Graph) -> Indices:
    """The first off-diagonal row of each column of the factor, or -1 (Liu's algorithm)."""
    n = len(graph.start) - 1
    parent, ancestor = np.full(n, -1, np.int32), np.full(n, -1, np.int32)
    for row in range(n):
        for e in range(graph.start[row], graph.start[row + 1]):
            column = graph.neighbours[e]
            while 0 <= column < row:
                above, ancestor[column] = ancestor[column], row
                if above < 0:
                    parent[column] = row
                column = above
    return parent


def subtree_sizes(parent: Indices) -> Indices:
    return subtree_sums(parent, np.ones(len(parent), np.int64)).astype(np.int32)


@routine
def subtree_sums(parent: Indices, terms: NDArray[np.int64]) -> NDArray[np.int64]:
    """Replace each term by the sum over its subtree."""
    for v in range(len(parent)):
        if parent[v] >= 0:
            terms[parent[v]] += terms[v]
    return terms


@routine
def tree_heights(parent: Indices) -> Indices:
    """Each vertex's distance from its deepest leaf."""
    height = np.full(len(parent), 0, np.int32)
    for v in range(len(parent)):
        if parent[v] >= 0:
            height[parent[v]] = max(height[parent[v]], height[v] + 1)
    return height


@routine
def postorder_positions(parent: Indices, size: Indices, weight: Indices) -> Indices:
    """Each vertex's place in a postorder that puts the heaviest child just before its parent."""
    n = len(parent)
    heaviest = np.full(n, -1, np.int32)
    for v in range(n):
        p = parent[v]
        if p >= 0 and (heaviest[p] < 0 or weight[v] >= weight[heaviest[p]]):
            heaviest[p] = v
    position = np.empty(n, np.int32)
    free = np.empty(n + 1, np.int32)  # the last free place under each vertex; [-1] is the forest's
    free[-1] = n - 1
    for v in range(n - 1, -1, -1):
        p = parent[v]
        if p >= 0 and heaviest[p] == v:
            position[v] = position[p] - 1
        else:
            position[v] = free[p]
            free[p] -= size[v]
        free[v] = position[v] - 1 - (size[heaviest[v]] if heaviest[v] >= 0 else 0)
    return position


@routine
def column_counts(
    graph: Graph, parent: Indices, size: Indices, position: Indices, postorder: Indices
) -> Indices:
    """The entries of each column, in time almost linear in the graph (Gilbert, Ng and Peyton).

    Row i of the factor is a subtree of the elimination tree, and a column's count is the number
    of such subtrees that hold it. Put +1 on each subtree's leaves, and -1 on the common ancestor
    of each two successive leaves and on the parent of its root. A sum up the tree then counts them.
    """
    n = len(parent)
    count, ancestor = np.empty(n, np.int32), np.empty(n, np.int32)
    last_leaf = np.full(n, -1, np.int32)
    for v in range(n):
        count[v], ancestor[v] = size[v] == 1, v
    for column in postorder:
        for e in range(graph.start[column], graph.start[column + 1]):
            row = graph.neighbours[e]
            leaf = last_leaf[row]
            if row > column and (leaf < 0 or position[leaf] <= position[column] - size[column]):
                count[column] += 1
                if leaf >= 0:
                    count[_find_root(ancestor, leaf)] -= 1
                last_leaf[row] = column
        if parent[column] >= 0:
            count[parent[column]] -= 1
            ancestor[column] = parent[column]
    for v in range(n):
        if parent[v] >= 0:
            count[parent[v]] += count[v]
    return count


@step
def _find_root(ancestor: Indices, v: int) -> int:
    while ancestor[v] != v:
        ancestor[v] = ancestor[ancestor[v]]
        v = ancestor[v]
    return v
