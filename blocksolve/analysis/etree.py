"""The elimination tree, its postorder, and the column counts of the Cholesky factor."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksolve._jit import kernel, step
from blocksolve.analysis.graph import Graph
from blocksolve.analysis.indexing import Indices, arange, inverse


class Elimination(NamedTuple):
    """What becomes of a graph in one order. Each table is by step."""

    order: Indices  # the vertex
    parent: Indices  # its parent's step, or -1
    counts: Indices  # the entries of its first column


def eliminate(graph: Graph, order: Indices) -> Elimination:
    n, rank = len(order), inverse(order)
    parent, ancestor = np.full((2, n), -1, np.int32)
    _elimination_tree(graph, order, rank, parent, ancestor)
    size = subtree_sizes(parent)
    position = postorder_positions(parent, size, size)
    counts, last_leaf = np.zeros(n, np.int32), np.full(n, -1, np.int32)
    tree = parent, size, position, inverse(position)
    _column_counts(graph, order, rank, graph.weights[order], *tree, arange(n), last_leaf, counts)
    return Elimination(order, parent, counts)


@kernel
def _elimination_tree(
    graph: Graph, order: Indices, rank: Indices, parent: Indices, ancestor: Indices
) -> None:
    """The first off-diagonal row of each column of the factor (Liu's algorithm)."""
    for row in range(len(order)):
        for e in range(graph.start[order[row]], graph.start[order[row] + 1]):
            column = rank[graph.neighbours[e]]
            while 0 <= column < row:
                above, ancestor[column] = ancestor[column], row
                if above < 0:
                    parent[column] = row
                column = above


def subtree_sizes(parent: Indices) -> Indices:
    return subtree_sums(parent, np.ones(len(parent), np.int64)).astype(np.int32)


def subtree_sums(parent: Indices, terms: NDArray[np.int64]) -> NDArray[np.int64]:
    """Replace each term by the sum over its subtree."""
    _add_to_parents(parent, terms)
    return terms


@kernel
def _add_to_parents(parent: Indices, terms: NDArray[np.int64]) -> None:
    for v in range(len(parent)):
        if parent[v] >= 0:
            terms[parent[v]] += terms[v]


def tree_heights(parent: Indices) -> Indices:
    """Each vertex's distance from its deepest leaf."""
    height = np.zeros(len(parent), np.int32)
    _raise_parents(parent, height)
    return height


@kernel
def _raise_parents(parent: Indices, height: Indices) -> None:
    for v in range(len(parent)):
        if parent[v] >= 0:
            height[parent[v]] = max(height[parent[v]], height[v] + 1)


def postorder_positions(parent: Indices, size: Indices, weight: Indices) -> Indices:
    """Each vertex's place in a postorder that puts the heaviest child just before its parent."""
    position, (heaviest, free) = np.empty_like(parent), np.full((2, len(parent)), -1, np.int32)
    _place_subtrees(parent, size, weight, heaviest, free, position)
    return position


@kernel
def _place_subtrees(
    parent: Indices,
    size: Indices,
    weight: Indices,
    heaviest: Indices,
    free: Indices,
    position: Indices,
) -> None:
    """From the roots down. `free` is the last place under each vertex that is not yet given."""
    for v in range(len(parent)):
        p = parent[v]
        if p >= 0 and (heaviest[p] < 0 or weight[v] >= weight[heaviest[p]]):
            heaviest[p] = v
    free_for_roots = len(parent) - 1
    for v in range(len(parent) - 1, -1, -1):
        p = parent[v]
        if p < 0:
            position[v], free_for_roots = free_for_roots, free_for_roots - size[v]
        elif heaviest[p] == v:
            position[v] = position[p] - 1
        else:
            position[v], free[p] = free[p], free[p] - size[v]
        free[v] = position[v] - 1 - (size[heaviest[v]] if heaviest[v] >= 0 else 0)


@kernel
def _column_counts(
    graph: Graph,
    order: Indices,
    rank: Indices,
    weight: Indices,
    parent: Indices,
    size: Indices,
    position: Indices,
    postorder: Indices,
    ancestor: Indices,
    last_leaf: Indices,
    count: Indices,
) -> None:
    """The entries of each column, in time almost linear in the graph (Gilbert, Ng and Peyton).

    Row i of the factor is a subtree of the elimination tree, and a column's count is the number
    of such subtrees that hold it. Put +1 on each subtree's leaves, and -1 on the common ancestor
    of each two successive leaves and on the parent of its root. A sum up the tree then counts them.
    A vertex counts as its weight. `last_leaf` holds positions in the postorder.
    """
    for column in postorder:
        before_subtree = position[column] - size[column]
        count[column] += weight[column] if size[column] == 1 else 0
        for e in range(graph.start[order[column]], graph.start[order[column] + 1]):
            row = rank[graph.neighbours[e]]
            if row > column and last_leaf[row] <= before_subtree:
                count[column] += weight[row]
                if last_leaf[row] >= 0:
                    count[find_root(ancestor, postorder[last_leaf[row]])] -= weight[row]
                last_leaf[row] = position[column]
        if parent[column] >= 0:
            count[parent[column]] += count[column] - weight[column]
            ancestor[column] = parent[column]


@step
def find_root(ancestor: Indices, v: int) -> int:
    """The root of a set in a union-find forest. The path to it is halved."""
    while ancestor[v] != v:
        ancestor[v] = ancestor[ancestor[v]]
        v = ancestor[v]
    return v
