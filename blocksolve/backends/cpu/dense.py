"""Dense blocks, as trees of one branch.

Every column of a full triangle is nested, so the tree's kernels factor it with no index. Up to 81
rows they are as fast as a register-blocked kernel of its own, and on small blocks faster.
"""

import numpy as np

from blocksolve.analysis.groups import Trees, Triangles
from blocksolve.analysis.indexing import arange, inverse, lengths, offsets, owners, ranges


def as_trees(triangles: Triangles) -> Trees:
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
