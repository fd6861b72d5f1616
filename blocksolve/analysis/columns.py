"""The columns of the factor: the rows of the nodes, in a postorder of their tree."""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.etree import Elimination, postorder
from blocksolve.analysis.indexing import Indices, lengths
from blocksolve.analysis.jit import kernel
from blocksolve.analysis.nodes import Nodes


class Columns(NamedTuple):
    perm: Indices  # the rows, as they were eliminated
    node_order: Indices  # the nodes, as their columns follow each other
    # By column.
    order: Indices  # the row
    parent_step: Indices  # the distance to the parent; 0 at a root
    counts: Indices  # the entries, diagonal included


def lay_out_columns(nodes: Nodes, found: Elimination) -> Columns:
    """Within a node, the tree is a chain."""
    node_order, column_of, _ = postorder(found, lengths(nodes.first))
    perm, *by_column = (np.empty(nodes.first[-1], np.int32) for _ in range(4))
    columns = Columns(perm, node_order, *by_column)
    _spread(nodes.first, *found, column_of, columns)
    return columns


@kernel
def _spread(
    first: Indices,
    eliminated: Indices,
    parent: Indices,
    counts: Indices,
    column_of: Indices,
    columns: Columns,
) -> None:
    """The columns go from the last node back, so that each parent has its own by then."""
    stop = 0
    for k in range(len(eliminated)):
        for row in range(first[eliminated[k]], first[eliminated[k] + 1]):
            columns.perm[stop] = row
            stop += 1
    for k in range(len(columns.node_order) - 1, -1, -1):
        v = columns.node_order[k]
        column_of[v] = at = stop - (first[v + 1] - first[v])
        for r in range(stop - at):
            columns.order[at + r], columns.counts[at + r] = first[v] + r, counts[v] - r
            columns.parent_step[at + r] = 1
        columns.parent_step[stop - 1] = column_of[parent[v]] + 1 - stop if parent[v] >= 0 else 0
        stop = at
