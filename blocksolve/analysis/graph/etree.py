"""The elimination tree, its postorder, and the column counts of the Cholesky factor."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksolve.analysis.graph.adjacency import Graph
from blocksolve.analysis.indexing import Indices, arange, inverse, unset
from blocksolve.analysis.jit import inline, kernel


class Elimination(NamedTuple):
    """What becomes of a graph in one order.

    A vertex's parent comes after it, and the parent's columns have every row that its own have
    below itself. The elimination tree is one such tree, and AMD gives another.
    """

    order: Indices  # the vertices, as they are eliminated
    parent: Indices  # by vertex; -1 at a root
    counts: Indices  # by vertex: the entries of its first column


class Postorder(NamedTuple):
    order: Indices
    position: Indices  # by vertex: its place in `order`
    size: Indices  # by vertex: that of its subtree


def blank_elimination(graph: Graph) -> Elimination:
    n = len(graph.weights)
    return Elimination(np.empty(n, np.int32), np.empty(n, np.int32), np.empty(n, np.int32))


def eliminate(graph: Graph, order: Indices) -> Elimination:
    """The elimination tree and the column counts that `order` gives."""
    n = len(order)
    parent, ancestor, last_leaf = unset(n), unset(n), unset(n)
    _elimination_tree(graph, order, inverse(order), parent, ancestor)
    found = Elimination(order, parent, np.zeros(n, np.int32))
    tree = postorder(found, graph.weights)
    _column_counts(graph, *tree, parent, arange(n), last_leaf, found.counts)
    return found


def postorder(found: Elimination, weights: Indices) -> Postorder:
    """The fullest child comes just before its parent, so that the two can share a supernode."""
    n = len(found.order)
    result = Postorder(np.empty(n, np.int32), np.empty(n, np.int32), np.ones(n, np.int32))
    _place_subtrees(*found, weights, unset(n), np.empty(n, np.int32), *result)
    return result


def subtree_sizes(parent: Indices) -> Indices:
    return subtree_sums(parent, np.ones(len(parent), np.int64)).astype(np.int32)


def subtree_sums(parent: Indices, terms: NDArray[np.int64]) -> NDArray[np.int64]:
    """Replace each term by the sum over its subtree. Parents come after their children."""
    _add_to_parents(parent, terms)
    return terms


def tree_heights(parent: Indices) -> Indices:
    """Each vertex's distance from its deepest leaf. Parents come after their children."""
    height = np.zeros(len(parent), np.int32)
    _raise_parents(parent, height)
    return height


@kernel
def _elimination_tree(
    graph: Graph, order: Indices, rank: Indices, parent: Indices, ancestor: Indices
) -> None:
    """Fill `parent` with the first off-diagonal row of each column of the factor (Liu).

    `ancestor` compresses the paths. It is indexed by places in `order`, and holds such places.
    """
    for row in range(len(order)):
        v = order[row]
        for e in range(graph.start[v], graph.start[v + 1]):
            column = rank[graph.neighbours[e]]
            while 0 <= column < row:
                above, ancestor[column] = ancestor[column], row
                if above < 0:
                    parent[order[column]] = v
                column = above


@kernel
def _place_subtrees(
    order: Indices,
    parent: Indices,
    counts: Indices,
    weights: Indices,
    fullest: Indices,
    free: Indices,
    placed: Indices,
    position: Indices,
    size: Indices,
) -> None:
    """Fill the `Postorder` (`placed`, `position`, `size`), up the tree and then down.

    `free` is the last place under each vertex that is not yet given.
    """
    for k in range(len(order)):
        v = order[k]
        p = parent[v]
        if p >= 0:
            size[p] += size[v]
            u = fullest[p]
            if u < 0 or counts[v] - weights[v] >= counts[u] - weights[u]:
                fullest[p] = v
    free_for_roots = len(order) - 1
    for k in range(len(order) - 1, -1, -1):
        v = order[k]
        p = parent[v]
        if p < 0:
            at, free_for_roots = free_for_roots, free_for_roots - size[v]
        elif fullest[p] == v:
            at = position[p] - 1
        else:
            at, free[p] = free[p], free[p] - size[v]
        position[v], placed[at] = at, v
        free[v] = at - 1 - (size[fullest[v]] if fullest[v] >= 0 else 0)


@kernel
def _column_counts(
    graph: Graph,
    order: Indices,
    position: Indices,
    size: Indices,
    parent: Indices,
    ancestor: Indices,
    last_leaf: Indices,
    counts: Indices,
) -> None:
    """Fill `counts`, which begins as 0, in almost linear time (Gilbert, Ng and Peyton).

    Row i of the factor is a subtree of the elimination tree, and a column's count is the number
    of such subtrees that hold it. Put +1 on each subtree's leaves, and -1 on the common ancestor
    of each two successive leaves and on the parent of its root. A sum up the tree then counts them.
    A vertex counts as its weight. `order` is a postorder, and `last_leaf` holds places in it.
    """
    weights = graph.weights
    for k in range(len(order)):
        v = order[k]
        before_subtree, count = k - size[v], counts[v] + (weights[v] if size[v] == 1 else 0)
        for e in range(graph.start[v], graph.start[v + 1]):
            row = graph.neighbours[e]
            if (position[row] > k) & (last_leaf[row] <= before_subtree):
                count += weights[row]
                if last_leaf[row] >= 0:
                    counts[find_root(ancestor, order[last_leaf[row]])] -= weights[row]
                last_leaf[row] = k
        counts[v] = count
        if parent[v] >= 0:
            counts[parent[v]] += count - weights[v]
            ancestor[v] = parent[v]


@inline
def find_root(ancestor: Indices, v: int) -> int:
    """The root of a set in a union-find forest. The path to it is halved."""
    while ancestor[v] != v:
        ancestor[v] = ancestor[ancestor[v]]
        v = ancestor[v]
    return v


@kernel
def _add_to_parents(parent: Indices, terms: NDArray[np.int64]) -> None:
    """Sum `terms` up the forest, in place."""
    for v in range(len(parent)):
        if parent[v] >= 0:
            terms[parent[v]] += terms[v]


@kernel
def _raise_parents(parent: Indices, height: Indices) -> None:
    """Fill `height`, which begins as 0."""
    for v in range(len(parent)):
        if parent[v] >= 0:
            height[parent[v]] = max(height[parent[v]], height[v] + 1)
