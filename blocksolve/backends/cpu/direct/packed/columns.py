"""The columns of a packed factor, and how each passes on its updates.

A column is *nested* if its rows are all its ancestors, as every column of a kinematic tree is. What
it takes from an ancestor then lines up with that one's entries, so it *pushes* its updates with no
index. The updates of other columns are *pulled* by their targets. Three columns in a row with the
same rows below them are a *triple*, and share their loops.

A dense block is a tree of one branch, all nested. Up to 81 rows the tree's kernels are as fast as a
register-blocked kernel of its own, and on small blocks faster.
"""

from typing import NamedTuple

import numpy as np

from blocksolve._runtime.jit import inline, kernel
from blocksolve.analysis.indexing import Indices, arange, inverse, lengths, offsets, owners, ranges
from blocksolve.analysis.symbolic.groups import Groups, Trees, Triangles
from blocksolve.backends.cpu.llvm.spans import Span, numbers

# The bits of a role. The lowest two are the column's place in a triple, from 1, or else 0.
PLACE, PUSHES, PULLS = 3, 4, 8
FIRST, LAST = 1, 3


class Columns(NamedTuple):
    """`Trees`, and each column's role."""

    groups: Groups
    diagonal: Indices
    counts: Indices
    updates: Indices
    entry_row: Indices
    update_column: Indices
    update_entry: Indices
    roles: Indices  # uint8


def as_columns(tables: Triangles | Trees) -> Columns:
    trees = _as_trees(tables) if isinstance(tables, Triangles) else tables
    groups, roles = trees.groups, np.zeros(len(trees.counts), np.uint8)
    starts = groups.column_start, groups.factor_start
    _assign(*starts, trees.diagonal, trees.counts, trees.entry_row, roles)
    return Columns(*trees, roles)


def _as_trees(triangles: Triangles) -> Trees:
    """The same factors by columns. No update is listed, since all are pushed."""
    groups = triangles.groups
    group = owners(groups.column_start)
    column = arange(len(group)) - groups.column_start[group]
    counts, first = lengths(groups.column_start)[group] - column, groups.factor_start[group]
    row = ranges(column, counts)
    by_columns = inverse(row * (row + 1) // 2 + (first + column).repeat(counts))
    origin = groups.factor_start[owners(groups.entry_start)]
    return Trees(
        groups=groups._replace(place=by_columns[origin + groups.place] - origin),
        diagonal=offsets(counts)[:-1] - first,
        counts=counts,
        updates=np.zeros_like(counts),
        entry_row=row,
        update_column=arange(0),
        update_entry=arange(0),
    )


@kernel
def _assign(
    column_start: Indices,
    factor_start: Indices,
    diagonal: Indices,
    counts: Indices,
    entry_row: Indices,
    roles: Indices,
) -> None:
    """Fill `roles`, which is by column and starts at 0. The rest are the tables of `Trees`."""
    for g in range(len(column_start) - 1):
        first, size = column_start[g], column_start[g + 1] - column_start[g]
        top, count, role = numbers(diagonal, first), numbers(counts, first), numbers(roles, first)
        row = numbers(entry_row, factor_start[g])
        for j in range(size - 1, -1, -1):
            parent = row[top[j] + 1] if count[j] > 1 else j
            if parent == j or (role[parent] & PUSHES and count[j] == count[parent] + 1):
                role[j] |= PUSHES
            else:
                for e in range(top[j] + 1, top[j] + count[j]):
                    role[row[e]] |= PULLS
        for j in range(size - 2):
            if not role[j] & PLACE and _opens_triple(j, numbers(row, top[j]), count):
                for place in range(LAST):
                    role[j + place] |= FIRST + place


@inline
def _opens_triple(j: int, rows: Span, count: Span) -> bool:
    return count[j] == count[j + 2] + 2 and rows[2] == j + 2
