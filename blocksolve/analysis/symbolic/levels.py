"""Trees by levels, for a device on which many threads factor one block.

A column's level is its height above the leaves, so it depends only on lower levels. Each group has
a *traversal*: one run of 32-bit words, which can be copied to fast memory at once. It holds these
records, in this order, and is padded to 16 bytes. Columns, entries and tasks count within a group.

- By update: its source column; that column's first entry; its entry in the updated column's own
  row; and how many of the updated column's rows it lacks.
- By column: its first entry, its entries, its first update and its updates.
- By level: its first task, its first task for an entry, its end, and the most updates of a column.
- By task: a column, and an entry's offset in it. A level has a task for each of its columns' rows
  of the solution, and then one for each entry. The offset is negated if an update lacks rows.
- By entry: its row.
"""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.graph.etree import tree_heights
from blocksolve.analysis.indexing import Indices, arange, group_by, offsets, owners, ranges
from blocksolve.analysis.symbolic.groups import Trees

ALIGNMENT_WORDS = 4


class Traversals(NamedTuple):
    words: Indices
    # By group.
    start: Indices  # its first word; the table ends with a total
    height: Indices  # its levels


def build_traversals(trees: Trees) -> Traversals:
    groups = trees.groups
    size, stored = np.diff(groups.column_start), np.diff(groups.factor_start)
    group = owners(groups.column_start)
    base = groups.column_start[group]

    has_parent = trees.counts > 1  # the first row below its diagonal
    below = groups.factor_start[group] + trees.diagonal + has_parent
    level = tree_heights(np.where(has_parent, base + trees.entry_row[below], np.int32(-1)))
    height = level[groups.column_start[1:] - 1] + 1
    level_start = offsets(height)

    updates, columns, lacks_rows = _list_updates(trees, group)
    levels, tasks = _list_tasks(trees, level_start[group] + level, level_start, base, lacks_rows)
    records = (
        (updates, stored - size),
        (columns, size),
        (levels, height),
        (tasks, stored + size),
        (trees.entry_row[:, None], stored),
    )
    return Traversals(*_join_by_group(records), height)


def _list_updates(trees: Trees, group: Indices) -> tuple[Indices, Indices, Indices]:
    """The records of the updates and the columns, and each column whose update lacks rows."""
    groups, update_start = trees.groups, offsets(trees.updates)
    target, first = owners(update_start), trees.update_entry
    source = groups.column_start[group[target]] + trees.update_column
    pivot = trees.diagonal[source]
    absent = trees.counts[target] - (pivot + trees.counts[source] - first)
    first_update = update_start[:-1] - (groups.factor_start - groups.column_start)[group]
    return (
        np.column_stack([trees.update_column, pivot, first, absent]),
        np.column_stack([trees.diagonal, trees.counts, first_update, trees.updates]),
        target[absent > 0],
    )


def _list_tasks(
    trees: Trees, level: Indices, level_start: Indices, base: Indices, lacks_rows: Indices
) -> tuple[Indices, Indices]:
    """The records of the levels and the tasks. Here `level` counts through all groups."""
    first_column, order = group_by(level, level_start[-1])
    count, level, column = trees.counts[order], level[order], order - base[order]
    entry_start = offsets(count)
    first_entry = entry_start[first_column]
    start, middle = first_column + first_entry, first_column[1:] + first_entry[:-1]

    sign = np.ones(len(order), np.int32)
    sign[lacks_rows] = -1
    tasks = np.zeros((start[-1], 2), np.int32)
    tasks[arange(len(order)) + first_entry[level], 0] = column
    of_entries = ranges(entry_start[:-1] + first_column[level + 1], count)
    tasks[of_entries, 0] = np.repeat(column, count)
    tasks[of_entries, 1] = ranges(np.zeros_like(count), count) * np.repeat(sign[order], count)

    first = np.repeat(start[level_start[:-1]], np.diff(level_start))
    most = np.maximum.reduceat(trees.updates[order], first_column[:-1])
    return np.column_stack([start[:-1] - first, middle - first, start[1:] - first, most]), tasks


def _join_by_group(records: tuple[tuple[Indices, Indices], ...]) -> tuple[Indices, Indices]:
    """Put each group's rows of all tables together. Each table comes with its rows by group."""
    lengths = [rows.astype(np.int64) * table.shape[1] for table, rows in records]
    start = offsets(-(-np.sum(lengths, axis=0) // ALIGNMENT_WORDS) * ALIGNMENT_WORDS)
    words, cursor = np.zeros(start[-1], np.int32), start[:-1]
    for (table, _), length in zip(records, lengths, strict=True):
        words[ranges(cursor, length)] = table.ravel()
        cursor = cursor + length
    return words, start
