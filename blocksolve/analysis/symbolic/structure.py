"""The rows of a factor's columns, and which columns update which.

Both work on *runs* of adjacent columns that share their rows: supernodes, or single columns.
"""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.indexing import Indices, arange, lengths, offsets, owners, unset
from blocksolve.analysis.jit import kernel
from blocksolve.analysis.storage.lower import Lower


class Structure(NamedTuple):
    """Run `s` has the rows `rows[start[s] : start[s + 1]]`: its own columns, then those below."""

    start: Indices
    rows: Indices
    parent: Indices  # by run; a root is its own
    entry_position: Indices  # for each entry of the matrix, its row's place among its run's rows


class Updates(NamedTuple):
    """The updates of run `t` are `start[t] : start[t + 1]`, in the order they are applied."""

    start: Indices
    source: Indices  # the earlier run
    first: Indices  # the source's rows `first : stop` are columns of `t`
    stop: Indices


def find_structure(
    lower: Lower, node_first: Indices, first: Indices, parent_step: Indices, counts: Indices
) -> Structure:
    """The sorted rows of the runs of columns `first[s] : first[s + 1]`.

    `lower` is a triangle of nodes, and `v` has the columns `node_first[v] : node_first[v + 1]`.
    No node lies in two runs, and an entry's position is that of its node's first row.
    """
    last, run_of = first[1:] - 1, owners(first)
    start = offsets(lengths(first) + counts[last] - 1)
    rows, position = np.empty(start[-1], np.int32), np.empty(len(lower.columns), np.int32)
    structure = Structure(start, rows, run_of[last + parent_step[last]], position)
    home, reached_by = run_of[node_first[:-1]], unset(len(last))
    _walk_rows(lower, node_first, home, reached_by, start.copy(), structure)
    return structure


def find_updates(first: Indices, row_start: Indices, height: Indices, rows: Indices) -> Updates:
    """The updates between runs, of which `s` has `height[s]` rows from `rows[row_start[s]]`."""
    run_of, cursor = owners(first), np.zeros(len(height), np.int32)
    _list_updates(first, row_start, height, rows, run_of, cursor, Updates(*[arange(0)] * 4))
    start = offsets(cursor)
    updates = Updates(start, *(np.empty(start[-1], np.int32) for _ in range(3)))
    _list_updates(first, row_start, height, rows, run_of, start[:-1].copy(), updates)
    return updates


@kernel
def _walk_rows(
    lower: Lower,
    node_first: Indices,
    run_of: Indices,
    reached_by: Indices,
    cursor: Indices,
    structure: Structure,
) -> None:
    """Fill the structure's `rows` and `entry_position`, row after row, so that they are sorted.

    Row i of the factor is its row subtree: the tree's paths from row i's entries up to i.
    """
    for node in range(len(run_of)):
        top, height = node_first[node], node_first[node + 1] - node_first[node]
        for e in range(lower.start[node + 1] - 1, lower.start[node] - 1, -1):
            home = run = run_of[lower.columns[e]]
            while reached_by[run] != node:
                for r in range(height):
                    structure.rows[cursor[run] + r] = top + r
                reached_by[run] = node
                cursor[run] += height
                if run != run_of[node]:
                    run = structure.parent[run]
            structure.entry_position[e] = cursor[home] - height - structure.start[home]


@kernel
def _list_updates(
    first: Indices,
    row_start: Indices,
    height: Indices,
    rows: Indices,
    run_of: Indices,
    cursor: Indices,
    updates: Updates,
) -> None:
    """Emit each update at its target's cursor. With empty tables, only count them."""
    for source in range(len(height)):
        stop = first[source + 1] - first[source]
        while stop < height[source]:
            begin, target = stop, run_of[rows[row_start[source] + stop]]
            while stop < height[source] and rows[row_start[source] + stop] < first[target + 1]:
                stop += 1
            if len(updates.start):
                u = cursor[target]
                updates.source[u], updates.first[u], updates.stop[u] = source, begin, stop
            cursor[target] += 1
