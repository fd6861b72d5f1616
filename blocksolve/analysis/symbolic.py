"""The symbolic factorization: what is known of a factor in memory proportional to the matrix."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksolve.analysis.blocks import choose_kernels, find_blocks, find_leaders, is_dense
from blocksolve.analysis.etree import count_factor, postorder_positions, subtree_sizes
from blocksolve.analysis.graph import Graph, adjacency, subgraph
from blocksolve.analysis.indexing import (
    Gather,
    Indices,
    arange,
    group_by,
    inverse,
    offsets,
    owners,
    ranges,
    segment_sums,
)
from blocksolve.analysis.lower import Lower, read_lower, renumber
from blocksolve.analysis.ordering import by_block, find_order
from blocksolve.analysis.pattern import Pattern


class Symbolic(NamedTuple):
    """Blocks, their orders and their column counts.

    Rows have three numberings: the caller's; the *grouped* one, in which each block's rows are
    adjacent; and that of the factor's *columns*, which is a postorder within each block.
    """

    lower: Lower  # in the grouped numbering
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


class _Columns(NamedTuple):
    """The result for the leading blocks alone."""

    perm: Indices
    order: Indices
    parent_step: Indices
    counts: Indices
    dense: NDArray[np.bool_]


def analyze_pattern(pattern: Pattern, ordering: str | Indices, method: str) -> Symbolic:
    return analyze_lower(*read_lower(pattern), ordering, method)


def analyze_lower(
    lower: Lower,
    merge: Gather | None,
    ordering: str | Indices,
    method: str,
    kept: Indices | None = None,
) -> Symbolic:
    """Split a triangle into blocks, and analyse one block of each distinct pattern.

    `kept` is an order of all rows, which stands in for the search that `ordering` names.
    """
    blocks, block_of_row = find_blocks(lower)
    natural = arange(len(block_of_row))
    given, name = (natural, ordering) if isinstance(ordering, str) else (ordering, "natural")
    block_start, grouped = group_by(block_of_row[given], blocks)
    rows = given[grouped]
    if not np.array_equal(rows, natural):
        lower = renumber(lower, rows)

    size = np.diff(block_start)
    leader = find_leaders(lower, block_start)
    leaders = arange(blocks)[leader == arange(blocks)]
    leading, leader_start = ranges(block_start[leaders], size[leaders]), offsets(size[leaders])
    graph = subgraph(adjacency(lower), leading)
    if kept is None:
        needs_no_order = name == "auto" and method == "dense"
        perm = find_order(graph, leader_start, "natural" if needs_no_order else name)
    else:
        perm = inverse(rows[leading], len(rows))[kept]
        perm = by_block(perm[perm >= 0], leader_start)
    columns = _analyze_leaders(graph, leader_start, perm, name == "auto", method)

    # Every block takes a copy of its leader's result.
    group = inverse(leaders, blocks)[leader]
    source = ranges(leader_start[group], size)
    shift = natural - source
    counts, dense = columns.counts[source], columns.dense[group]
    nnz, flops = segment_sums(counts, block_start), _flops(counts, block_start)
    return Symbolic(
        lower=lower,
        merge=merge,
        perm=given if name == "natural" else rows[columns.perm[source] + shift],
        block_of_row=block_of_row,
        rows=rows,
        block_start=block_start,
        leader=leader,
        dense=dense,
        kernel=choose_kernels(size, dense, nnz, flops),
        order=columns.order[source] + shift,
        parent_step=columns.parent_step[source],
        counts=counts,
    )


def _analyze_leaders(
    graph: Graph, block_start: Indices, perm: Indices, automatic: bool, method: str
) -> _Columns:
    parent, counts = count_factor(graph, perm)
    dense = is_dense(np.diff(block_start), _flops(counts, block_start), method)

    # A dense block's tree is a chain, and no order is better than the caller's.
    block, natural = owners(block_start), arange(len(perm))
    in_dense, below = dense[block], block_start[1:][block] - natural - 1
    counts = np.where(in_dense, below + 1, counts)
    parent = np.where(in_dense & (below > 0), natural + 1, parent)
    if automatic:
        perm = np.where(in_dense, natural, perm)

    # With the fullest child next to its parent, the two can share a supernode.
    position = postorder_positions(parent, subtree_sizes(parent), counts)
    postorder = inverse(position)
    parent_step = np.where(parent >= 0, position[parent] - position, np.int32(0))
    return _Columns(perm, perm[postorder], parent_step[postorder], counts[postorder], dense)


def _flops(counts: Indices, block_start: Indices) -> NDArray[np.float64]:
    return segment_sums(counts.astype(np.float64) ** 2, block_start)
