"""The symbolic factorization: what is known of a factor in memory proportional to the matrix."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksolve._memory import require_tables
from blocksolve.analysis.blocks import choose_kernels, find_blocks, find_leaders, is_dense
from blocksolve.analysis.constraints import after_their_dofs, delay_constraints, lacks_diagonal
from blocksolve.analysis.etree import Elimination, eliminate
from blocksolve.analysis.forest import by_column, copy_forest, postorder_forest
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

BYTES_PER_ROW, BYTES_PER_SLOT = 80, 8  # the least that an analysis takes at its peak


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

    @property
    def flops(self) -> int:
        return int(np.square(self.counts, dtype=np.float64).sum())


class _Grouped(NamedTuple):
    """The triangle with the rows of each block adjacent. The fields are those of `Symbolic`."""

    lower: Lower
    nodes: Nodes
    block_of_row: Indices
    rows: Indices
    block_start: Indices


def analyze_pattern(pattern: Pattern, ordering: str | Indices, method: str) -> Symbolic:
    require_tables(BYTES_PER_ROW * pattern.shape[0] + BYTES_PER_SLOT * pattern.nnz, "the analysis")
    return analyze_lower(*read_lower(pattern), ordering, method)


def analyze_lower(
    lower: Lower,
    merge: Gather | None,
    ordering: str | Indices,
    method: str,
    kept: Kept | None = None,
    thorough: bool = False,
) -> Symbolic:
    """Split a triangle into blocks, and analyse one block of each distinct pattern.

    `kept` is an earlier order, which stands in for the search that `ordering` names. A `thorough`
    search may take longer.
    """
    given, name = (None, ordering) if isinstance(ordering, str) else (ordering, "natural")
    lower, nodes, block_of_row, rows, block_start = _group_blocks(lower, given)
    node_start = nodes.first.searchsorted(block_start)
    leader, node_count = find_leaders(lower, block_start), lengths(node_start)
    leaders = (leader == arange(len(leader))).nonzero()[0]
    start = offsets(node_count[leaders])
    leading = ranges(node_start[leaders], node_count[leaders])
    graph, first_row = subgraph(adjacency(nodes), leading), nodes.first[leading]
    if kept is None:
        needs_no_order = name == "auto" and method == "dense"
        found = find_order(graph, start, "natural" if needs_no_order else name, thorough)
    else:
        found = eliminate(graph, by_block(kept_order(graph, rows[first_row], kept), start))

    is_constraint = None
    if name == "auto" and merge is not None:
        is_constraint = lacks_diagonal(lower, merge, first_row)
    found, dense, kernel = _classify(graph, start, found, name == "auto", is_constraint, method)
    forest = postorder_forest(graph, found)
    if len(leaders) < len(leader):
        group = inverse(leaders, len(leader))[leader]
        forest = copy_forest(forest, ranges(start[group], node_count))
        dense, kernel = dense[group], kernel[group]

    perm = rows[nodes.rows(forest.perm)]
    if name == "natural":
        perm = arange(len(rows)) if given is None else given
    order, parent_step, counts = by_column(nodes, forest)
    return Symbolic(
        lower=lower,
        nodes=nodes,
        node_order=forest.order,
        merge=merge,
        perm=perm,
        block_of_row=block_of_row,
        rows=rows,
        block_start=block_start,
        leader=leader,
        dense=dense,
        kernel=kernel,
        order=order,
        parent_step=parent_step,
        counts=counts,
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


def _classify(
    graph: Graph,
    block_start: Indices,
    found: Elimination,
    automatic: bool,
    is_constraint: NDArray[np.bool_] | None,
    method: str,
) -> tuple[Elimination, NDArray[np.bool_], NDArray[np.int8]]:
    """The final elimination, and for each block, whether it is dense and which kernel it takes."""
    # If the choice is ours, no order is better for a dense block than the caller's.
    dense_order = arange(len(found.order)) if automatic else found.order
    if is_constraint is not None and is_constraint.any():
        found = delay_constraints(graph, block_start, found, is_constraint)
        dense_order = after_their_dofs(graph, dense_order, is_constraint)
    size = lengths(offsets(graph.weights)[block_start])
    nnz, flops = factor_cost(graph, block_start, found)
    dense = is_dense(size, flops, method)
    if dense.any():
        found = _fill_in(graph, block_start, found, dense, dense_order)
    return found, dense, choose_kernels(size, dense, nnz, flops)


def _fill_in(
    graph: Graph,
    block_start: Indices,
    found: Elimination,
    dense: NDArray[np.bool_],
    dense_order: Indices,
) -> Elimination:
    """A dense block's tree is a chain, and its columns are full."""
    block, natural = owners(block_start), arange(len(found.order))
    in_dense, stop = dense[block], block_start[1:][block]
    order = np.where(in_dense, dense_order, found.order)
    first = offsets(graph.weights[order])
    parent = np.where(in_dense & (natural + 1 < stop), natural + 1, found.parent)
    return Elimination(order, parent, np.where(in_dense, first[stop] - first[:-1], found.counts))
