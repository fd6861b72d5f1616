"""The elimination trees of the blocks, from the nodes of their leaders to all the columns."""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.etree import Elimination, postorder_positions, subtree_sizes
from blocksolve.analysis.graph import Graph
from blocksolve.analysis.indexing import Indices, arange, inverse, lengths, offsets
from blocksolve.analysis.nodes import Nodes


class Forest(NamedTuple):
    """The elimination of some blocks. Each table has a cell for each node."""

    perm: Indices
    order: Indices  # a postorder, which the next two follow
    parent_step: Indices
    counts: Indices  # of the node's first column


def postorder_forest(graph: Graph, found: Elimination) -> Forest:
    """With the fullest child next to its parent, the two can share a supernode."""
    perm, parent, counts = found
    position = postorder_positions(parent, subtree_sizes(parent), counts - graph.weights[perm])
    postorder = inverse(position)
    parent_step = np.where(parent >= 0, position[parent] - position, np.int32(0))
    return Forest(perm, perm[postorder], parent_step[postorder], counts[postorder])


def copy_forest(forest: Forest, source: Indices) -> Forest:
    """Give every block its leader's result. `source` is each node's place among the leaders'."""
    shift = arange(len(source)) - source
    perm, order, parent_step, counts = (table[source] for table in forest)
    return Forest(perm + shift, order + shift, parent_step, counts)


def by_column(nodes: Nodes, forest: Forest) -> tuple[Indices, Indices, Indices]:
    """The order, parent steps and counts by column. Within a node, the tree is a chain."""
    if nodes.are_rows:
        return forest.order, forest.parent_step, forest.counts
    width = lengths(nodes.first)[forest.order]
    first = offsets(width)
    within = arange(first[-1]) - first[:-1].repeat(width)
    last, parent_step = first[1:] - 1, np.ones_like(within)
    parent_step[last] = np.maximum(first[arange(len(width)) + forest.parent_step] - last, 0)
    order = nodes.first[forest.order].repeat(width) + within
    return order, parent_step, forest.counts.repeat(width) - within
