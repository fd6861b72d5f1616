"""The symbolic factorization: what is known of a factor in memory proportional to the matrix."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksolve.analysis.blocks import choose_kernels, find_blocks, find_leaders, is_dense
from blocksolve.analysis.etree import Elimination, eliminate, postorder_positions, subtree_sizes
from blocksolve.analysis.graph import Graph, adjacency, subgraph
from blocksolve.analysis.indexing import (
    Gather,
    Indices,
    arange,
    group_by,
    inverse,
    is_identity,
    lengths,
    offsets,
    owners,
    ranges,
)
from blocksolve.analysis.lower import Lower, read_lower, renumber
from blocksolve.analysis.mending import Kept, kept_order
from blocksolve.analysis.nodes import Nodes, find_nodes
from blocksolve.analysis.ordering import by_block, factor_cost, find_order
from blocksolve.analysis.pattern import Pattern


class Symbolic(NamedTuple):
    """Blocks, their orders and their column counts.

    Rows have three numberings: the caller's; the *grouped* one, in which each block's rows are
    adjacent; and that of the factor's *columns*, which is a postorder within each block.
    """

    lower: Lower  # in the grouped numbering
    nodes: Nodes  # of that triangle
    node_order: Indices  # the nodes, as their columns follow each other
    merge: Gather | None  # see `read_lower`
    perm: Indices  # the elimination order; the columns' order gives the same pivots
    block_of_row: Indices
    rows: Indices  # by grouped row: the caller's
    # By block.
    block_start: Indices
    leader: Indices  # the first block with the same pattern, whose order this one shares
    dense: NDArray[np.bool_]
    kernel: NDArray[np.int8]
    # By column.
    order: Indices  # the grouped row
    parent_step: Indices  # the distance to the parent in the elimination tree; 0 at a root
    counts: Indices  # the entries, diagonal included


class _Grouped(NamedTuple):
    """The triangle with the rows of each block adjacent. The fields are those of `Symbolic`."""

    lower: Lower
    nodes: Nodes
    block_of_row: Indices
    rows: Indices
    block_start: Indices


class _Forest(NamedTuple):
    """The elimination of some blocks. Each table has a cell for each node."""

    perm: Indices
    order: Indices  # a postorder, which the next two follow
    parent_step: Indices
    counts: Indices  # of the node's first column


def analyze_pattern(pattern: Pattern, ordering: str | Indices, method: str) -> Symbolic:
    return analyze_lower(*read_lower(pattern), ordering, method)


def analyze_lower(
    lower: Lower,
    merge: Gather | None,
    ordering: str | Indices,
    method: str,
    kept: Kept | None = None,
) -> Symbolic:
    """Split a triangle into blocks, and analyse one block of each distinct pattern.

    `kept` is an earlier order, which stands in for the search that `ordering` names.
    """
    given, name = (None, ordering) if isinstance(ordering, str) else (ordering, "natural")
    lower, nodes, block_of_row, rows, block_start = _group_blocks(lower, given)
    size, node_start = lengths(block_start), nodes.first.searchsorted(block_start)
    blocks, node_count = arange(len(size)), lengths(node_start)
    leader = find_leaders(lower, block_start)
    leaders = blocks[leader == blocks]
    leader_start = offsets(node_count[leaders])
    leading = ranges(node_start[leaders], node_count[leaders])
    graph = subgraph(adjacency(nodes), leading)
    if kept is None:
        needs_no_order = name == "auto" and method == "dense"
        found = find_order(graph, leader_start, "natural" if needs_no_order else name)
    else:
        order = kept_order(graph, rows[nodes.first[leading]], kept)
        found = eliminate(graph, by_block(order, leader_start))

    nnz, flops = factor_cost(graph, leader_start, found)
    dense = is_dense(size[leaders], flops, method)
    kernel = choose_kernels(size[leaders], dense, nnz, flops)
    if dense.any():
        found = _fill_in(graph, leader_start, found, dense, keeps_order=name != "auto")
    forest = _postorder(graph, found)
    if len(leaders) < len(blocks):
        group = inverse(leaders, len(blocks))[leader]
        forest = _copy_forest(forest, ranges(leader_start[group], node_count))
        dense, kernel = dense[group], kernel[group]

    perm = given
    if perm is None:
        perm = arange(len(rows)) if name == "natural" else rows[nodes.rows(forest.perm)]
    classes, by_column = (block_start, leader, dense, kernel), _columns(nodes, forest)
    return Symbolic(
        lower, nodes, forest.order, merge, perm, block_of_row, rows, *classes, *by_column
    )


def _group_blocks(lower: Lower, given: Indices | None) -> _Grouped:
    """Within a block, the rows are in the `given` order, or else in the caller's."""
    nodes = find_nodes(lower)
    blocks, block_of_node = find_blocks(nodes.lower)
    block_of_row = block_of_node.repeat(lengths(nodes.first))
    block_start, rows = group_by(block_of_row if given is None else block_of_row[given], blocks)
    if given is not None:
        rows = given[rows]
    if not is_identity(rows):
        lower = renumber(lower, rows)
        nodes = find_nodes(lower)
    return _Grouped(lower, nodes, block_of_row, rows, block_start)


def _fill_in(
    graph: Graph,
    block_start: Indices,
    found: Elimination,
    dense: NDArray[np.bool_],
    keeps_order: bool,
) -> Elimination:
    """A dense block's tree is a chain, and no order is better than the caller's."""
    block, natural = owners(block_start), arange(len(found.order))
    in_dense, stop = dense[block], block_start[1:][block]
    order = found.order if keeps_order else np.where(in_dense, natural, found.order)
    first = offsets(graph.weights[order])
    parent = np.where(in_dense & (natural + 1 < stop), natural + 1, found.parent)
    return Elimination(order, parent, np.where(in_dense, first[stop] - first[:-1], found.counts))


def _postorder(graph: Graph, found: Elimination) -> _Forest:
    """With the fullest child next to its parent, the two can share a supernode."""
    perm, parent, counts = found
    position = postorder_positions(parent, subtree_sizes(parent), counts - graph.weights[perm])
    postorder = inverse(position)
    parent_step = np.where(parent >= 0, position[parent] - position, np.int32(0))
    return _Forest(perm, perm[postorder], parent_step[postorder], counts[postorder])


def _copy_forest(forest: _Forest, source: Indices) -> _Forest:
    """Give every block its leader's result. `source` is each node's place among the leaders'."""
    shift = arange(len(source)) - source
    perm, order, parent_step, counts = (table[source] for table in forest)
    return _Forest(perm + shift, order + shift, parent_step, counts)


def _columns(nodes: Nodes, forest: _Forest) -> tuple[Indices, Indices, Indices]:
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
