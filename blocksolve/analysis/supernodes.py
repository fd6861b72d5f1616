"""Supernodes, and the tables of a left-looking factorization over them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksolve._jit import index
from blocksolve.analysis.costs import Kernel
from blocksolve.analysis.entries import build_entries
from blocksolve.analysis.indexing import Indices, arange, lengths, offsets, owners
from blocksolve.analysis.jit import kernel, step
from blocksolve.analysis.lower import renumber
from blocksolve.analysis.nodes import Nodes
from blocksolve.analysis.structure import Updates, find_structure, find_updates
from blocksolve.analysis.symbolic import Symbolic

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
    first rows. Columns and rows are numbered over these blocks alone.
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
    entry_row: Indices  # within the panel, and rising
    entry_column: NDArray[np.uint8]  # within the panel


def build_panels(symbolic: Symbolic) -> Panels:
    node_order, order, parent_step, counts = _supernodal_columns(symbolic)
    nodes = symbolic.nodes
    nodes = Nodes(offsets(lengths(nodes.first).take(node_order)), renumber(nodes.lower, node_order))
    stored_at, slots = symbolic.lower.start.take(order), symbolic.lower.slots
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

    tables = build_entries(
        stored_at, slots, nodes, structure.entry_position, first, panel_of, skipped
    )
    return Panels(
        symbolic.rows.take(order),
        first,
        np.where(height > width, parent, np.int32(-1)),
        row_start,
        height,
        structure.rows,
        find_updates(first, row_start, height, structure.rows),
        *tables,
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


def _cut_panels(width: Indices) -> tuple[Indices, Indices, Indices]:
    """Cut supernodes evenly: their first panels, each panel's supernode, and its column in that."""
    even = -(-width // -(-width // PANEL_COLUMNS))
    stride = np.minimum(-(-even // PANEL_MULTIPLE) * PANEL_MULTIPLE, PANEL_COLUMNS)
    start = offsets(-(-width // stride))
    supernode = owners(start)
    return start, supernode, (arange(start[-1]) - start[supernode]) * stride[supernode]


def find_supernodes(parent_step: Indices, counts: Indices) -> Indices:
    """The first column of each supernode, and then the number of columns."""
    first, entries = np.empty(len(counts) + 1, np.int32), np.empty(len(counts), np.int64)
    return first[: _merge_columns(parent_step, counts, first, entries) + 1]


@kernel
def _merge_columns(parent_step: Indices, counts: Indices, first: Indices, entries: Indices) -> int:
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


@step
def _worth_merging(width: int, below: int, nnz: int) -> bool:
    zeros = 1 - nnz / (width * (width + 1) / 2 + width * below)
    worth = False
    for widest, share in RELAXATION:
        worth |= width <= widest and zeros < share
    return worth
