"""Sums and heights in a forest whose parents come after their children. A root's parent is -1."""

import numpy as np
from numpy.typing import NDArray

from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.jit import kernel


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
