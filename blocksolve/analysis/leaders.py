"""Blocks that share a pattern. The first is their *leader*, and it alone is analysed."""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.etree import Elimination
from blocksolve.analysis.graph import Graph, adjacency, subgraph
from blocksolve.analysis.indexing import (
    Indices,
    arange,
    hash_table,
    inverse,
    lengths,
    offsets,
    ranges,
    scramble,
)
from blocksolve.analysis.jit import kernel, step
from blocksolve.analysis.lower import Lower
from blocksolve.analysis.nodes import Nodes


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


@step
def _digest(lower: Lower, first: int, stop: int) -> int:
    digest = 0
    for e in range(lower.start[first], lower.start[stop]):
        digest += scramble(((e - lower.start[first]) << 32) + lower.columns[e] - first)
    return digest


@step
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
