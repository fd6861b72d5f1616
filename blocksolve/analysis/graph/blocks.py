"""Blocks that share a pattern. The first is their *leader*, and it alone is analysed."""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.graph.adjacency import Graph, Nodes, adjacency, find_nodes, subgraph
from blocksolve.analysis.graph.etree import Elimination, find_root
from blocksolve.analysis.indexing import (
    Indices,
    arange,
    group_by,
    hash_table,
    inverse,
    is_identity,
    lengths,
    offsets,
    ranges,
    scramble,
)
from blocksolve.analysis.jit import inline, kernel
from blocksolve.analysis.storage.lower import Lower, renumber, take_rows

# The blocks of a matrix, which are the connected components of its graph.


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


class Copies(NamedTuple):
    """For each block and each node, the place of the one that stands for it among the leaders'."""

    blocks: Indices
    nodes: Indices


class Leaders(NamedTuple):
    of_block: Indices
    graph: Graph  # of their nodes
    start: Indices  # each one's first vertex, and then the total
    first_row: Indices  # by vertex
    copies: Copies | None  # None if every block leads


def find_leaders(lower: Lower, nodes: Nodes, block_start: Indices) -> Leaders:
    """Each block's rows are adjacent."""
    graph, node_start = adjacency(nodes), nodes.first.searchsorted(block_start).astype(np.int32)
    leader = arange(len(block_start) - 1)
    if len(leader) == 1 or not _look_up_blocks(lower, block_start, hash_table(len(leader)), leader):
        return Leaders(leader, graph, node_start, nodes.first[:-1], None)
    leaders = (leader == arange(len(leader))).nonzero()[0]
    count, group = lengths(node_start), inverse(leaders, len(leader))[leader]
    start, leading = offsets(count[leaders]), ranges(node_start[leaders], count[leaders])
    copies = Copies(group, ranges(start[group], count))
    return Leaders(leader, subgraph(graph, leading), start, nodes.first[leading], copies)


def copy_elimination(found: Elimination, source: Indices) -> Elimination:
    """Give every block its leader's result. `source` is `Copies.nodes`."""
    shift = arange(len(source)) - source
    order, parent, counts = (table.take(source) for table in found)
    return Elimination(order + shift, np.where(parent < 0, parent, parent + shift), counts)


@kernel
def _look_up_blocks(lower: Lower, block_start: Indices, table: Indices, leader: Indices) -> bool:
    """Return whether any block follows another."""
    repeats = False
    for block in range(len(leader)):
        first, stop = block_start[block], block_start[block + 1]
        if 2 * (lower.start[stop] - lower.start[first]) > len(lower.columns):
            continue  # there is no room for another like it
        cell = _digest(lower, first, stop) & (len(table) - 1)
        while table[cell] >= 0 and not _same_pattern(lower, block_start, table[cell], block):
            cell = (cell + 1) & (len(table) - 1)
        if table[cell] < 0:
            table[cell] = block
        leader[block] = table[cell]
        repeats |= table[cell] != block
    return repeats


@inline
def _digest(lower: Lower, first: int, stop: int) -> int:
    digest = 0
    for e in range(lower.start[first], lower.start[stop]):
        digest += scramble(((e - lower.start[first]) << 32) + lower.columns[e] - first)
    return digest


@inline
def _same_pattern(lower: Lower, block_start: Indices, a: int, b: int) -> bool:
    """Compare the columns alone: a row ends at its diagonal, so they also fix the row lengths."""
    first_a, first_b = lower.start[block_start[a]], lower.start[block_start[b]]
    count = lower.start[block_start[a + 1]] - first_a
    if count != lower.start[block_start[b + 1]] - first_b:
        return False
    shift = block_start[b] - block_start[a]
    e = 0
    while e < count and lower.columns[first_a + e] + shift == lower.columns[first_b + e]:
        e += 1
    return e == count
