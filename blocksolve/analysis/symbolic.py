"""The symbolic factorization: what is known of a factor in memory proportional to the matrix."""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksolve._memory import require_tables
from blocksolve.analysis.blocks import group_blocks
from blocksolve.analysis.columns import lay_out_columns
from blocksolve.analysis.constraints import after_their_dofs, delay_constraints, lacks_diagonal
from blocksolve.analysis.costs import Kernel, choose_kernels, factor_cost, is_dense
from blocksolve.analysis.etree import Elimination, blank_elimination, eliminate
from blocksolve.analysis.graph import Graph
from blocksolve.analysis.indexing import (
    Gather,
    Indices,
    arange,
    lengths,
    offsets,
    owners,
)
from blocksolve.analysis.leaders import copy_elimination, find_leaders
from blocksolve.analysis.lower import Lower, read_lower
from blocksolve.analysis.mending import Kept, kept_order
from blocksolve.analysis.nodes import Nodes
from blocksolve.analysis.ordering import by_block, choose_by_block, find_order
from blocksolve.analysis.pattern import Pattern
from blocksolve.analysis.triangle import Reader, Triangle

BYTES_PER_ROW, BYTES_PER_SLOT = 24, 8  # the least that an analysis takes at its peak


class Symbolic(NamedTuple):
    """Blocks, their orders and their column counts.

    Rows have three numberings: the caller's; the *grouped* one, in which each block's rows are
    adjacent; and that of the factor's *columns*, which is a postorder within each block.
    """

    triangle: Triangle  # in the grouped numbering
    merge: Gather | None  # see `read_lower`
    perm: Indices  # the elimination order; the columns' order gives the same pivots
    block_of_row: Indices
    rows: Indices  # by grouped row: the caller's
    # By block.
    block_start: Indices
    leader: Indices  # the first block with the same pattern, whose order this one shares
    dense: NDArray[np.bool_]
    kernel: NDArray[np.int8]
    # See `Columns`.
    node_order: Indices
    order: Indices
    parent_step: Indices
    counts: Indices

    @property
    def lower(self) -> Lower:
        return self.triangle.get()[0]

    @property
    def nodes(self) -> Nodes:
        return self.triangle.get()[1]

    def uses(self, kernel: Kernel) -> NDArray[np.bool_]:
        """Which blocks do. NumPy would take far longer over an enum than over its value."""
        return self.kernel == kernel.value

    @property
    def flops(self) -> int:
        return int(np.square(self.counts, dtype=np.float64).sum())


def analyze_pattern(pattern: Pattern, ordering: str | Indices, method: str) -> Symbolic:
    require_tables(BYTES_PER_ROW * pattern.shape[0] + BYTES_PER_SLOT * pattern.nnz, "the analysis")
    read_again = partial(_read_grouped, pattern, None if isinstance(ordering, str) else ordering)
    return analyze_lower(read_lower(pattern), ordering, method, read_again=read_again)


def analyze_lower(
    reading: tuple[Lower, Gather | None],
    ordering: str | Indices,
    method: str,
    kept: Kept | None = None,
    thorough: bool = False,
    read_again: Reader | None = None,
) -> Symbolic:
    """Split a triangle into blocks, and analyse one block of each distinct pattern.

    `reading` is as `read_lower` returns it. `kept` is an earlier order, which stands in for the
    search that `ordering` names. A `thorough` search may take longer. `read_again` is for the
    `Triangle`.
    """
    lower, merge = reading
    del reading  # so that the grouped triangle takes its place
    given, name = (None, ordering) if isinstance(ordering, str) else (ordering, "natural")
    if len(lower.columns) == len(lower.start) - 1:
        return _uncoupled(lower, merge, given)
    lower, nodes, block_of_row, rows, block_start = group_blocks(lower, given)
    leader, graph, start, first_row, copies = find_leaders(lower, nodes, block_start)
    if kept is None:
        needs_no_order = name == "auto" and method == "dense"
        found = find_order(graph, start, "natural" if needs_no_order else name, thorough)
    else:
        found = eliminate(graph, by_block(kept_order(graph, rows[first_row], kept), start))

    is_constraint = None
    if name == "auto" and merge is not None:
        is_constraint = lacks_diagonal(lower, merge, first_row)
    found, dense, kernel = _classify(graph, start, found, name == "auto", is_constraint, method)
    if copies is not None:
        found = copy_elimination(found, copies.nodes)
        dense, kernel = dense[copies.blocks], kernel[copies.blocks]

    perm, *columns = lay_out_columns(nodes, found)
    if given is not None:
        perm = given
    else:
        perm = arange(len(rows)) if name == "natural" else rows.take(perm)
    blocks = block_of_row, rows, block_start, leader, dense, kernel
    triangle = Triangle(lower, nodes, read_again)
    return Symbolic(triangle, merge, perm, *blocks, *columns)


def _read_grouped(pattern: Pattern, given: Indices | None) -> tuple[Lower, Nodes]:
    grouped = group_blocks(read_lower(pattern)[0], given)
    return grouped.lower, grouped.nodes


def _uncoupled(lower: Lower, merge: Gather | None, given: Indices | None) -> Symbolic:
    """A diagonal matrix. Most of its tables count up, as its triangle's do, and so are shared."""
    start, rows = lower.start, lower.columns
    zeros = np.zeros_like(rows)
    return Symbolic(
        triangle=Triangle(lower, Nodes(start, Lower(start, rows, zeros, arange(0))), None),
        merge=merge,
        perm=rows if given is None else given,
        block_of_row=rows,
        rows=rows,
        block_start=start,
        leader=zeros,
        dense=np.ones(len(rows), np.bool_),
        kernel=np.full(len(rows), Kernel.DIAGONAL.value, np.int8),
        node_order=rows,
        order=rows,
        parent_step=zeros,
        counts=np.ones_like(rows),
    )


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
    cost = factor_cost(graph, block_start, found)
    dense = is_dense(cost, method)
    if (dense & (lengths(block_start) > 1)).any():  # a single node is full already
        found = _fill_in(graph, block_start, found, dense, dense_order)
    return found, dense, choose_kernels(cost, dense)


def _fill_in(
    graph: Graph,
    block_start: Indices,
    found: Elimination,
    dense: NDArray[np.bool_],
    dense_order: Indices,
) -> Elimination:
    """A dense block's tree is a chain, and its columns are full."""
    block, chain = owners(block_start), blank_elimination(graph)
    chain.order[:] = dense_order
    chain.parent[dense_order[:-1]] = dense_order[1:]
    chain.parent[dense_order[block_start[1:] - 1]] = -1
    first = offsets(graph.weights[dense_order])
    chain.counts[dense_order] = first[block_start[1:]][block] - first[:-1]
    return choose_by_block(block_start, dense, chain, found)
