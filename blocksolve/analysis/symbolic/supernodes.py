"""Relaxed supernodes, their panels, and the tables of a left-looking factorization over them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksolve._runtime.jit import index
from blocksolve.analysis.graph.adjacency import Nodes
from blocksolve.analysis.graph.costs import Kernel
from blocksolve.analysis.indexing import Indices, arange, lengths, offsets, owners, unset
from blocksolve.analysis.jit import inline, kernel
from blocksolve.analysis.storage.lower import Lower, renumber
from blocksolve.analysis.symbolic.analysis import Symbolic
from blocksolve.analysis.symbolic.structure import Updates, find_structure, find_updates

# Wider supernodes are cut into panels, so that the two panels of an update fit in an L2 cache
# and little of the unused upper triangle is stored.
PANEL_COLUMNS = 96
# Panels are cut at multiples of this, which whole register tiles and 3-dof nodes both divide.
PANEL_MULTIPLE = 6
# A child joins its parent if the result is at most this wide and has under this share of zeros.
RELAXATION = ((4, 1.0), (8, 0.5), (16, 0.2), (48, 0.1), (2**31, 0.05))


class Panels(NamedTuple):
    """The supernodal blocks as one forest of panels, in postorder.

    A panel is a dense trapezoid: adjacent columns with the same rows. Its own columns are its
    first rows. Columns and rows are numbered over these blocks alone. An LU factor has a panel of
    L and one of Uᵀ in each place.
    """

    caller_row: Indices  # by column
    first: Indices  # panel p has the columns first[p] : first[p + 1]
    parent: Indices  # the next panel of its supernode, the first of its parent's, or -1
    row_start: Indices  # its rows are rows[row_start[p] : row_start[p] + height[p]]
    height: Indices
    rows: Indices
    updates: Updates
    entry_start: Indices  # its entries of the matrix are entry_start[p] : entry_start[p + 1]
    entry_slot: Indices
    entry_mirror: Indices  # the slots for Uᵀ; empty if the factor is symmetric
    entry_row: Indices  # within the panel, and rising
    entry_column: NDArray[np.uint8]  # within the panel


def build_panels(symbolic: Symbolic, general: bool = False) -> Panels:
    node_order, order, parent_step, counts = _supernodal_columns(symbolic)
    nodes = symbolic.nodes
    nodes = Nodes(offsets(lengths(nodes.first).take(node_order)), renumber(nodes.lower, node_order))
    stored_at = symbolic.lower.start.take(order)
    slots, mirrors = symbolic.slots_by_side() if general else (symbolic.lower.slots, arange(0))
    symbolic.triangle.drop()  # these tables are built last, and can take its room
    supernode_first = find_supernodes(parent_step, counts)
    structure = find_structure(nodes.lower, nodes.first, supernode_first, parent_step, counts)

    # A panel's rows are a tail of its supernode's.
    panel_start, supernode, skipped = _cut_panels(lengths(supernode_first))
    first = np.concatenate([supernode_first[supernode] + skipped, supernode_first[-1:]])
    row_start = structure.start[supernode] + skipped
    height = structure.start[supernode + 1] - row_start
    panel_of, width = owners(first), lengths(first)
    parent = arange(len(height)) + 1
    parent[panel_start[1:] - 1] = panel_start[structure.parent]

    entry_start, entry_slot, *within = _build_entries(
        stored_at, nodes, structure.entry_position, first, panel_of, skipped
    )
    entry_mirror = mirrors.take(entry_slot) if general else mirrors
    _look_up(slots, entry_slot)
    return Panels(
        symbolic.rows.take(order),
        first,
        np.where(height > width, parent, np.int32(-1)),
        row_start,
        height,
        structure.rows,
        find_updates(first, row_start, height, structure.rows),
        entry_start,
        entry_slot,
        entry_mirror,
        *within,
    )


def _supernodal_columns(symbolic: Symbolic) -> tuple[Indices, Indices, Indices, Indices]:
    """The node order, order, parent steps and counts of these blocks alone."""
    by_column = symbolic.order, symbolic.parent_step, symbolic.counts
    is_chosen = symbolic.uses(Kernel.SUPERNODAL)
    if is_chosen.all():
        return symbolic.node_order, *by_column
    chosen = is_chosen.repeat(lengths(symbolic.block_start))
    order, parent_step, counts = (table[chosen] for table in by_column)
    return symbolic.node_order[chosen[symbolic.nodes.first[:-1]]], order, parent_step, counts


def find_supernodes(parent_step: Indices, counts: Indices) -> Indices:
    """The first column of each supernode, and then the number of columns."""
    first, entries = np.empty(len(counts) + 1, np.int32), np.empty(len(counts), np.int64)
    return first[: _merge_columns(parent_step, counts, first, entries) + 1]


@kernel
def _merge_columns(parent_step: Indices, counts: Indices, first: Indices, entries: Indices) -> int:
    """Fill `first` with the relaxed supernodes, and return their number.

    `entries` is workspace: each one's nonzeros, without those that amalgamation pads it with.
    """
    n, found, stop = len(counts), 0, 0
    while stop < n:
        # Take the columns that share their rows exactly, then what children are worth their zeros.
        begin, nnz = stop, index(counts[stop])
        stop += 1
        while parent_step[stop - 1] == 1 and counts[stop] == counts[stop - 1] - 1:
            nnz += counts[stop]
            stop += 1
        while found > 0 and 0 < parent_step[begin - 1] <= stop - begin:
            merged = nnz + entries[found - 1]
            if not _worth_merging(stop - first[found - 1], counts[stop - 1] - 1, merged):
                break
            found -= 1
            begin, nnz = first[found], merged
        first[found], entries[found] = begin, nnz
        found += 1
    first[found] = n
    return found


@inline
def _worth_merging(width: int, below: int, nnz: int) -> bool:
    zeros = 1 - nnz / (width * (width + 1) / 2 + width * below)
    worth = False
    for widest, share in RELAXATION:
        worth |= width <= widest and zeros < share
    return worth


def _cut_panels(width: Indices) -> tuple[Indices, Indices, Indices]:
    """Cut supernodes evenly: their first panels, each panel's supernode, and its column in that."""
    even = -(-width // -(-width // PANEL_COLUMNS))
    stride = np.minimum(-(-even // PANEL_MULTIPLE) * PANEL_MULTIPLE, PANEL_COLUMNS)
    start = offsets(-(-width // stride))
    supernode = owners(start)
    return start, supernode, (arange(start[-1]) - start[supernode]) * stride[supernode]


class _Entries(NamedTuple):
    """The tables of entries while they fill. A slot is still a place in the triangle."""

    cursor: Indices  # by panel: its next entry
    row_began: Indices  # by panel: where the latest row's entries begin, or -1 between nodes
    reached: Indices  # the panels that the present node has entries in
    slot: Indices
    row: Indices
    column: NDArray[np.uint8]


def _build_entries(
    stored_at: Indices,
    nodes: Nodes,
    position: Indices,
    first: Indices,
    panel_of: Indices,
    skipped: Indices,
) -> tuple[Indices, Indices, Indices, NDArray[np.uint8]]:
    """The entries of `Panels`: their start, place in the triangle, row and column.

    Column j is the triangle's row that starts at `stored_at[j]`, and `nodes` is numbered by
    columns. Each of its entries has a `position` among the rows of its supernode, of which a panel
    has `skipped` the first.
    """
    by_column = np.empty(len(stored_at), np.int32)
    _count_entries(nodes.lower, nodes.first, by_column)
    start = offsets(by_column)[first]
    entries = (np.empty(start[-1], dtype) for dtype in (np.int32, np.int32, np.uint8))
    tables = _Entries(start.copy(), unset(len(start)), np.empty_like(start), *entries)
    layout = position, first, panel_of, skipped
    _scatter_entries(nodes.lower, nodes.first, stored_at, *layout, tables)
    return start, tables.slot, tables.row, tables.column


@kernel
def _count_entries(blocks: Lower, node_first: Indices, total: Indices) -> None:
    """Fill `total` with the matrix's entries in each column."""
    for v in range(len(node_first) - 1):
        total[node_first[v]] = 0
        for e in range(blocks.start[v], blocks.start[v + 1]):
            total[node_first[blocks.columns[e]]] += node_first[v + 1] - node_first[v]
    for v in range(len(node_first) - 1):
        for j in range(node_first[v] + 1, node_first[v + 1]):
            total[j] = total[j - 1] - 1


@kernel
def _scatter_entries(
    blocks: Lower,
    node_first: Indices,
    stored_at: Indices,
    position: Indices,
    first: Indices,
    panel_of: Indices,
    skipped: Indices,
    tables: _Entries,
) -> None:
    """Fill `tables` from each node's first row. Its other rows repeat that, and add a diagonal.

    Row i starts at `stored_at[i]` in the triangle. Entry (i, j) is in whichever row starts later.
    """
    for v in range(len(node_first) - 1):
        top, own, count = node_first[v], stored_at[node_first[v]], index(0)
        diagonal = blocks.start[v + 1] - 1
        for e in range(blocks.start[v], diagonal):
            left, along = node_first[blocks.columns[e]], blocks.slots[e]
            for j in range(left, node_first[blocks.columns[e] + 1]):
                p, other = panel_of[j], stored_at[j]
                place = along + (own + j - left if own > other else other)
                count = _append(tables, count, p, place, position[e] - skipped[p], j - first[p])
        for i in range(top, node_first[v + 1]):
            for k in range(count if i > top else 0):
                _repeat_row(tables, tables.reached[k], stored_at[i - 1], stored_at[i])
            p, place = panel_of[i], stored_at[i] + blocks.slots[diagonal] + i - top
            count = _append(tables, count, p, place, i - first[p], i - first[p])
        for k in range(count):
            tables.row_began[tables.reached[k]] = -1


@kernel
def _look_up(slots: Indices, places: Indices) -> None:
    """Replace each place by its slot. NumPy would need twice the room for its own indices."""
    for e in range(len(places)):
        places[e] = slots[places[e]]


@inline
def _append(tables: _Entries, count: int, p: int, place: int, row: int, column: int) -> int:
    """Add an entry to panel p, and return how many panels the node has now reached."""
    at = tables.cursor[p]
    tables.slot[at], tables.row[at], tables.column[at] = place, row, column
    tables.cursor[p] = at + 1
    began = tables.row_began[p]
    tables.row_began[p], tables.reached[count] = at if began < 0 else began, p
    return count + (began < 0)


@inline
def _repeat_row(tables: _Entries, p: int, above: int, own: int) -> None:
    """An entry of the row `above` moves to the `own` row. One in a later row moves along that."""
    begin, end = tables.row_began[p], tables.cursor[p]
    for e in range(begin, end):
        at, place = e + end - begin, tables.slot[e]
        tables.slot[at] = place + (own - above if place < own else 1)
        tables.row[at], tables.column[at] = tables.row[e] + 1, tables.column[e]
    tables.row_began[p], tables.cursor[p] = end, 2 * end - begin
