"""The diagonal blocks of a matrix, which are the connected components of its graph.

Of the blocks that share a pattern, the first is the *representative*, and it alone is analysed.
"""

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


class Grouped(NamedTuple):
    """The triangle with the rows of each block adjacent. The fields are those of `Symbolic`."""

    lower: Lower
    nodes: Nodes
    block_of_row: Indices
    rows: Indices
    block_start: Indices


class Copies(NamedTuple):
    """For each block and each node, its counterpart's place among the representatives'."""

    blocks: Indices
    nodes: Indices


class Representatives(NamedTuple):
    """One block of each distinct pattern."""

    of_block: Indices
    graph: Graph  # of their nodes
    start: Indices  # each one's first vertex, and then the total
    first_row: Indices  # by vertex
    copies: Copies | None  # None if no two blocks are alike


def group_blocks(lower: Lower, given: Indices | None) -> Grouped:
    """Within a block, the rows are in the `given` order, or else in the caller's."""
    nodes, n = find_nodes(lower), len(lower.start) - 1
    block_of_node = arange(len(nodes.first) - 1)
    blocks = _label_components(nodes.lower.start, nodes.lower.columns, block_of_node)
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


def find_representatives(lower: Lower, nodes: Nodes, block_start: Indices) -> Representatives:
    """Each block's rows are adjacent."""
    graph, node_start = adjacency(nodes), nodes.first.searchsorted(block_start).astype(np.int32)
    blocks = len(block_start) - 1
    of_block = arange(blocks)
    if blocks == 1 or not _look_up_blocks(lower, block_start, hash_table(blocks), of_block):
        return Representatives(of_block, graph, node_start, nodes.first[:-1], None)
    chosen = (of_block == arange(blocks)).nonzero()[0]
    count, group = lengths(node_start), inverse(chosen, blocks)[of_block]
    start, vertices = offsets(count[chosen]), ranges(node_start[chosen], count[chosen])
    copies = Copies(group, ranges(start[group], count))
    first_row = nodes.first[vertices]
    return Representatives(of_block, subgraph(graph, vertices), start, first_row, copies)


def copy_elimination(found: Elimination, source: Indices) -> Elimination:
    """Give every block its representative's result. `source` is `Copies.nodes`."""
    shift = arange(len(source)) - source
    order, parent, counts = (table.take(source) for table in found)
    return Elimination(order + shift, np.where(parent < 0, parent, parent + shift), counts)


@kernel
def _label_components(start: Indices, columns: Indices, label: Indices) -> int:
    """Number the connected components by their first rows, and return how many there are.

    `label` begins as the identity: a union-find forest, in which a set's root is its first row.
    """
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


@kernel
def _look_up_blocks(lower: Lower, block_start: Indices, table: Indices, of_block: Indices) -> bool:
    """Set each block's representative through a hash table. Return whether any two are alike."""
    repeats = False
    for block in range(len(of_block)):
        first, stop = block_start[block], block_start[block + 1]
        if 2 * (lower.start[stop] - lower.start[first]) > len(lower.columns):
            continue  # there is no room for another like it
        cell = _digest(lower, first, stop) & (len(table) - 1)
        while table[cell] >= 0 and not _same_pattern(lower, block_start, table[cell], block):
            cell = (cell + 1) & (len(table) - 1)
        if table[cell] < 0:
            table[cell] = block
        of_block[block] = table[cell]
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
