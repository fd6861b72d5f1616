"""The symbolic factorization: what is known of a factor in memory proportional to the matrix."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksolve._runtime.memory import require_tables
from blocksolve.analysis.graph.adjacency import Graph, Nodes
from blocksolve.analysis.graph.blocks import (
    Representatives,
    copy_elimination,
    find_representatives,
    group_blocks,
)
from blocksolve.analysis.graph.costs import Kernel, choose_kernels, factor_cost, is_dense
from blocksolve.analysis.graph.etree import Elimination, blank_elimination, eliminate, postorder
from blocksolve.analysis.indexing import (
    Gather,
    Indices,
    arange,
    inverse,
    lengths,
    offsets,
    owners,
    table_bytes,
)
from blocksolve.analysis.jit import kernel
from blocksolve.analysis.ordering.constraints import (
    after_their_dofs,
    delay_constraints,
    lacks_diagonal,
)
from blocksolve.analysis.ordering.reuse import Kept, kept_order
from blocksolve.analysis.ordering.search import by_block, choose_by_block, find_order
from blocksolve.analysis.pattern import Pattern
from blocksolve.analysis.storage.lower import Lower, read_lower

BYTES_PER_ROW, BYTES_PER_SLOT = 24, 8  # the least that an analysis takes at its peak

Reader = Callable[[], tuple[Lower, Nodes]]


class Triangle:
    """A triangle and its nodes, which take two or three times the room of the pattern.

    Few plans look at them again. So if they can be read anew, they may be dropped until then.
    """

    def __init__(self, lower: Lower, nodes: Nodes, read_again: Reader | None) -> None:
        self._held: tuple[Lower, Nodes] | None = lower, nodes
        self._bytes = table_bytes(self._held)
        self.has_mirrors = len(lower.mirrors) > 0
        self._read_again = None if self.has_mirrors else read_again  # each step checks mirrors

    @property
    def nbytes(self) -> int:
        return 0 if self._held is None else self._bytes

    def get(self) -> tuple[Lower, Nodes]:
        held = self._held  # another thread may drop it
        if held is None:
            assert self._read_again is not None
            held = self._held = self._read_again()
        return held

    def drop(self) -> None:
        if self._read_again is not None:
            self._held = None


class _Columns(NamedTuple):
    """The columns of the factor: the rows of the nodes, in a postorder of their tree."""

    perm: Indices  # the rows, as they were eliminated
    node_order: Indices  # the nodes, as their columns follow each other
    # By column.
    order: Indices  # the row
    parent_step: Indices  # the distance to the parent; 0 at a root
    counts: Indices  # the entries, diagonal included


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
    representative: Indices  # the first block with the same pattern, whose order this one shares
    dense: NDArray[np.bool_]
    kernel: NDArray[np.int8]
    # See `_Columns`.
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

    def slots_by_side(self) -> tuple[Indices, Indices]:
        """For each entry of the triangle, its slot below the factor's diagonal, and its slot above.

        `Lower.slots` are below the diagonal in the caller's numbering, which an order may reverse.
        """
        lower = self.lower
        if not len(lower.mirrors):
            return lower.slots, lower.slots
        below, above = np.empty_like(lower.slots), np.empty_like(lower.slots)
        _orient(lower, self.rows, inverse(self.order), below, above)
        return below, above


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
    distinct = find_representatives(lower, nodes, block_start)
    found = _order(distinct, rows, name, method, kept, thorough)
    found, dense, kernel = _classify(distinct, found, lower, merge, name == "auto", method)
    if (copies := distinct.copies) is not None:
        found = copy_elimination(found, copies.nodes)
        dense, kernel = dense[copies.blocks], kernel[copies.blocks]
    perm, *columns = _lay_out_columns(nodes, found)

    if given is not None:
        perm = given
    else:
        perm = arange(len(rows)) if name == "natural" else rows.take(perm)
    blocks = block_of_row, rows, block_start, distinct.of_block, dense, kernel
    return Symbolic(Triangle(lower, nodes, read_again), merge, perm, *blocks, *columns)


def _order(
    distinct: Representatives,
    caller_row: Indices,
    name: str,
    method: str,
    kept: Kept | None,
    thorough: bool,
) -> Elimination:
    """The order of the representatives, with its elimination tree and column counts."""
    graph, start = distinct.graph, distinct.start
    if kept is not None:
        order = kept_order(graph, caller_row[distinct.first_row], kept)
        return eliminate(graph, by_block(order, start))
    needs_no_order = name == "auto" and method == "dense"
    return find_order(graph, start, "natural" if needs_no_order else name, thorough)


def _classify(
    distinct: Representatives,
    found: Elimination,
    lower: Lower,
    merge: Gather | None,
    automatic: bool,
    method: str,
) -> tuple[Elimination, NDArray[np.bool_], NDArray[np.int8]]:
    """The final elimination, and for each block, whether it is dense and which kernel it takes."""
    graph, block_start = distinct.graph, distinct.start
    # If the choice is ours, no order is better for a dense block than the caller's.
    dense_order = arange(len(found.order)) if automatic else found.order
    if automatic and merge is not None:
        is_constraint = lacks_diagonal(lower, merge, distinct.first_row)
        if is_constraint.any():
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


def _lay_out_columns(nodes: Nodes, found: Elimination) -> _Columns:
    """Within a node, the tree is a chain."""
    node_order, column_of, _ = postorder(found, lengths(nodes.first))
    perm, *by_column = (np.empty(nodes.first[-1], np.int32) for _ in range(4))
    columns = _Columns(perm, node_order, *by_column)
    _spread(nodes.first, *found, column_of, columns)
    return columns


@kernel
def _spread(
    first: Indices,
    eliminated: Indices,
    parent: Indices,
    counts: Indices,
    column_of: Indices,
    columns: _Columns,
) -> None:
    """Fill `columns` from the last node back, so that each parent has its own by then."""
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


@kernel
def _orient(lower: Lower, caller: Indices, column: Indices, below: Indices, above: Indices) -> None:
    """Fill `below` and `above`. `caller` and `column` are two numberings of the triangle's rows."""
    for i in range(len(caller)):
        for e in range(lower.start[i], lower.start[i + 1]):
            j = lower.columns[e]
            stays = (caller[i] > caller[j]) == (column[i] > column[j])
            below[e] = lower.slots[e] if stays else lower.mirrors[e]
            above[e] = lower.mirrors[e] if stays else lower.slots[e]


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
        representative=zeros,
        dense=np.ones(len(rows), np.bool_),
        kernel=np.full(len(rows), Kernel.DIAGONAL.value, np.int8),
        node_order=rows,
        order=rows,
        parent_step=zeros,
        counts=np.ones_like(rows),
    )


def _read_grouped(pattern: Pattern, given: Indices | None) -> tuple[Lower, Nodes]:
    grouped = group_blocks(read_lower(pattern)[0], given)
    return grouped.lower, grouped.nodes
