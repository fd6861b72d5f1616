"""Where the matrix's entries go in the panels of a supernodal factor."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksolve._jit import index
from blocksolve.analysis.indexing import Indices, offsets, unset
from blocksolve.analysis.jit import kernel, step
from blocksolve.analysis.lower import Lower
from blocksolve.analysis.nodes import Nodes


class _Tables(NamedTuple):
    """The tables while they fill. Until the end, a slot is an entry's place in the triangle."""

    cursor: Indices  # by panel: its next entry
    row_began: Indices  # by panel: where the latest row's entries begin, or -1 between nodes
    reached: Indices  # the panels that the present node has entries in
    slot: Indices
    row: Indices
    column: NDArray[np.uint8]


def build_entries(
    stored_at: Indices,
    slots: Indices,
    nodes: Nodes,
    position: Indices,
    first: Indices,
    panel_of: Indices,
    skipped: Indices,
) -> tuple[Indices, Indices, Indices, NDArray[np.uint8]]:
    """The four tables of entries in `Panels`.

    Column j is the triangle's row whose `slots` start at `stored_at[j]`, and `nodes` is numbered by
    columns. Each of its entries has a `position` among the rows of its supernode, of which a panel
    has `skipped` the first.
    """
    by_column = np.empty(len(stored_at), np.int32)
    _count_entries(nodes.lower, nodes.first, by_column)
    start = offsets(by_column)[first]
    entries = (np.empty(start[-1], dtype) for dtype in (np.int32, np.int32, np.uint8))
    tables = _Tables(start.copy(), unset(len(start)), np.empty_like(start), *entries)
    layout = position, first, panel_of, skipped
    _deal_entries(nodes.lower, nodes.first, stored_at, slots, *layout, tables)
    return start, tables.slot, tables.row, tables.column


@kernel
def _count_entries(blocks: Lower, node_first: Indices, total: Indices) -> None:
    for v in range(len(node_first) - 1):
        total[node_first[v]] = 0
        for e in range(blocks.start[v], blocks.start[v + 1]):
            total[node_first[blocks.columns[e]]] += node_first[v + 1] - node_first[v]
    for v in range(len(node_first) - 1):
        for j in range(node_first[v] + 1, node_first[v + 1]):
            total[j] = total[j - 1] - 1


@kernel
def _deal_entries(
    blocks: Lower,
    node_first: Indices,
    stored_at: Indices,
    slots: Indices,
    position: Indices,
    first: Indices,
    panel_of: Indices,
    skipped: Indices,
    tables: _Tables,
) -> None:
    """Deal out each node's first row. Its other rows repeat that, and add their diagonals.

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
    for e in range(len(tables.slot)):
        tables.slot[e] = slots[tables.slot[e]]


@step
def _append(tables: _Tables, count: int, p: int, place: int, row: int, column: int) -> int:
    """Add an entry to panel p, and return how many panels the node has now reached."""
    at = tables.cursor[p]
    tables.slot[at], tables.row[at], tables.column[at] = place, row, column
    tables.cursor[p] = at + 1
    began = tables.row_began[p]
    tables.row_began[p], tables.reached[count] = at if began < 0 else began, p
    return count + (began < 0)


@step
def _repeat_row(tables: _Tables, p: int, above: int, own: int) -> None:
    """An entry of the row `above` moves to the `own` row. One in a later row moves along that."""
    begin, end = tables.row_began[p], tables.cursor[p]
    for e in range(begin, end):
        at, place = e + end - begin, tables.slot[e]
        tables.slot[at] = place + (own - above if place < own else 1)
        tables.row[at], tables.column[at] = tables.row[e] + 1, tables.column[e]
    tables.row_began[p], tables.cursor[p] = end, 2 * end - begin
