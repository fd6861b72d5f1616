"""Supernodes, and the tables of a left-looking factorization over them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksolve._jit import index, kernel, routine, step
from blocksolve.analysis.blocks import Kernel
from blocksolve.analysis.indexing import Indices, arange, offsets, owners
from blocksolve.analysis.lower import Lower, renumber
from blocksolve.analysis.structure import Updates, find_structure, find_updates
from blocksolve.analysis.symbolic import Symbolic

# Wider supernodes are cut into panels, so that the two panels of an update fit in an L2 cache
# and little of the unused upper triangle is stored.
PANEL_COLUMNS = 96
# Panels are cut at multiples of this, which whole register tiles and 3-dof nodes both divide.
PANEL_MULTIPLE = 6
# A child joins its parent if the result is at most this wide and has under this share of zeros.
RELAXATION = ((4, 1.0), (16, 0.8), (48, 0.1), (2**31, 0.05))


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


def build_panels(symbolic: Symbolic) -> Panels | None:
    chosen = np.repeat(symbolic.kernel == Kernel.SUPERNODAL, np.diff(symbolic.block_start))
    if not chosen.any():
        return None
    order, parent_step = symbolic.order[chosen], symbolic.parent_step[chosen]
    counts = symbolic.counts[chosen]
    lower = renumber(symbolic.lower._replace(mirrors=arange(0)), order)
    supernode_first = find_supernodes(parent_step, counts)
    structure = find_structure(lower, supernode_first, parent_step, counts)

    # A panel's rows are a tail of its supernode's.
    supernode, skipped = _cut_panels(np.diff(supernode_first))
    first = np.append(supernode_first[supernode] + skipped, np.int32(len(order)))
    row_start = structure.start[supernode] + skipped
    height = structure.start[supernode + 1] - row_start
    panel_of, width = owners(first), np.diff(first)
    above = panel_of[structure.rows[row_start + np.minimum(width, height - 1)]]
    following = arange(len(height)) + 1
    parent = np.maximum(panel_of[supernode_first[supernode[above]]], following)

    count = len(lower.columns)
    panels = Panels(
        caller_row=symbolic.rows[order],
        first=first,
        parent=np.where(height > width, parent, np.int32(-1)),
        row_start=row_start,
        height=height,
        rows=structure.rows,
        updates=find_updates(first, row_start, height, structure.rows),
        entry_start=np.zeros(len(height) + 1, np.int32),
        entry_slot=np.empty(count, np.int32),
        entry_row=np.empty(count, np.int32),
        entry_column=np.empty(count, np.uint8),
    )
    _sort_entries(lower, structure.entry_position, panel_of, skipped, panels)
    return panels


@kernel
def _sort_entries(
    lower: Lower, position: Indices, panel_of: Indices, skipped: Indices, panels: Panels
) -> None:
    """Fill the panels' tables of entries, by a stable counting sort."""
    cursor = panels.entry_start
    for column in lower.columns:
        cursor[panel_of[column]] += 1
    for p in range(len(cursor) - 1):
        cursor[p + 1] += cursor[p]
    for e in range(len(lower.columns) - 1, -1, -1):
        p = panel_of[lower.columns[e]]
        cursor[p] -= 1
        panels.entry_slot[cursor[p]] = lower.slots[e]
        panels.entry_row[cursor[p]] = position[e] - skipped[p]
        panels.entry_column[cursor[p]] = lower.columns[e] - panels.first[p]


def _cut_panels(width: Indices) -> tuple[Indices, Indices]:
    """Cut supernodes evenly. Return each panel's supernode, and its first column within that."""
    even = -(-width // -(-width // PANEL_COLUMNS))
    stride = np.minimum(-(-even // PANEL_MULTIPLE) * PANEL_MULTIPLE, PANEL_COLUMNS)
    start = offsets(-(-width // stride))
    supernode = owners(start)
    return supernode, (arange(start[-1]) - start[supernode]) * stride[supernode]


@routine
def find_supernodes(parent_step: Indices, counts: Indices) -> Indices:
    """The first column of each supernode, and then the number of columns."""
    n = len(counts)
    first, entries = np.empty(n + 1, np.int32), np.empty(n, np.int64)
    found = stop = 0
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
    return first[: found + 1]


@step
def _worth_merging(width: int, below: int, nnz: int) -> bool:
    zeros = 1 - nnz / (width * (width + 1) / 2 + width * below)
    worth = False
    for widest, share in RELAXATION:
        worth |= width <= widest and zeros < share
    return worth
