"""The blocks of a matrix, which are the connected components of its graph."""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.etree import find_root
from blocksolve.analysis.indexing import Indices, arange, group_by, is_identity, lengths
from blocksolve.analysis.jit import kernel
from blocksolve.analysis.lower import Lower, renumber, take_rows
from blocksolve.analysis.nodes import Nodes, find_nodes


class Grouped(NamedTuple):
    """The triangle with the rows of each block adjacent. The fields are those of `Symbolic`."""

    lower: Lower
    nodes: Nodes
    block_of_row: Indices
    rows: Indices
    block_start: Indices


def group_blocks(lower: Lower, given: Indices | None) -> Grouped:
    """Within a block, the rows are in the `given` order, or else in the caller's."""
    nodes, n = find_nodes(lower), len(lower.start) - 1
    blocks, block_of_node = _find_blocks(nodes.lower)
    if blocks == 1 and given is None:
        return Grouped(lower, nodes, np.zeros(n, np.int32), arange(n), np.array([0, n], np.int32))
    block_of_row = block_of_node.repeat(lengths(nodes.first))
    block_start, rows = group_by(block_of_row if given is None else block_of_row[given], blocks)
    if given is not None:
        rows = given[rows]
    if not is_identity(rows):
        del nodes  # to make room
        lower = take_rows(lower, rows) if given is None else renumber(lower, rows)
        nodes = find_nodes(lower)
    return Grouped(lower, nodes, block_of_row, rows, block_start)


def _find_blocks(lower: Lower) -> tuple[int, Indices]:
    """The number of connected components, and each row's, numbered by their first rows."""
    labels = arange(len(lower.start) - 1)
    return _label_components(lower.start, lower.columns, labels), labels


@kernel
def _label_components(start: Indices, columns: Indices, label: Indices) -> int:
    """Union-find, in which a set's root is its first row. Then the roots are numbered."""
    for row in range(len(label)):
        root = row
        for e in range(start[row], start[row + 1] - 1):
            if label[columns[e]] != root:
                other = find_root(label, columns[e])
                label[max(root, other)] = root = min(root, other)
    count = 0
    for row in range(len(label)):
        is_root = label[row] == row
        label[row] = count if is_root else label[label[row]]
        count += is_root
    return count
