"""Tables for blocks that are factored whole: diagonal rows, dense blocks and trees.

Blocks with one pattern form a *group*, and share every table but their rows and slots.
"""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.graph.costs import Kernel
from blocksolve.analysis.indexing import (
    Indices,
    arange,
    group_by,
    inverse,
    lengths,
    offsets,
    owners,
    ranges,
)
from blocksolve.analysis.storage.lower import Lower, renumber
from blocksolve.analysis.symbolic.analysis import Symbolic
from blocksolve.analysis.symbolic.structure import find_structure, find_updates


class Diagonals(NamedTuple):
    """The rows that are coupled to nothing."""

    rows: Indices
    slots: Indices


class Groups(NamedTuple):
    """How to gather the members of each group."""

    # By group. Each `start` table ends with a total.
    column_start: Indices  # its differences are the rows of one member
    factor_start: Indices  # ... the entries of one member's factor
    entry_start: Indices  # ... the entries of one member's matrix; it indexes `place`
    member_start: Indices  # ... the members; it indexes the next two tables
    # By member.
    member_row: Indices  # where its rows start in `rows`
    member_slot: Indices  # where its slots start in `slots`
    rows: Indices  # the caller's row of each column
    slots: Indices
    place: Indices  # where in a member's factor each entry goes


class Triangles(NamedTuple):
    """Dense factors, packed row after row."""

    groups: Groups


class Squares(NamedTuple):
    """Dense factors that pivot in each world: all their entries, column after column.

    A symmetric matrix fills only the lower triangle.
    """

    groups: Groups


class Trees(NamedTuple):
    """Sparse factors by columns, the diagonal first. Columns and entries count within a group."""

    groups: Groups
    # By column, from `groups.column_start`.
    diagonal: Indices  # its first entry
    counts: Indices  # its entries
    updates: Indices  # the earlier columns that update it
    # By entry, from `groups.factor_start`.
    entry_row: Indices
    # By update, column after column, from `factor_start - column_start`.
    update_column: Indices
    update_entry: Indices  # the entry of that earlier column in the updated column's row


class TreePairs(NamedTuple):
    """LU factors whose L and Uᵀ have one tree's pattern.

    The entries of Uᵀ follow those of L, so their `place` is greater by the length of one tree.
    """

    trees: Trees


def build_diagonals(symbolic: Symbolic) -> Diagonals:
    if len(symbolic.kernel) == len(symbolic.rows):
        return Diagonals(symbolic.rows, symbolic.lower.slots)
    rows = symbolic.block_start[:-1][symbolic.uses(Kernel.DIAGONAL)]
    return Diagonals(symbolic.rows[rows], symbolic.lower.slots[symbolic.lower.start[rows]])


def build_dense(symbolic: Symbolic) -> Triangles:
    groups, row, column = _dense_entries(symbolic)
    return Triangles(groups._replace(place=row * (row + 1) // 2 + column))


def build_squares(symbolic: Symbolic, general: bool) -> Squares:
    groups, row, column = _dense_entries(symbolic)
    sizes = lengths(groups.column_start)
    start, size = offsets(sizes.astype(np.int64) ** 2), sizes.repeat(lengths(groups.entry_start))
    groups = groups._replace(factor_start=start, place=column * size + row)
    return Squares(_add_mirrors(groups, symbolic, row * size + column) if general else groups)


def _dense_entries(symbolic: Symbolic) -> tuple[Groups, Indices, Indices]:
    """The groups, and the row and the column of each entry within its block."""
    groups, _, lower = _find_groups(symbolic, Kernel.DENSE)
    base = groups.column_start[:-1].repeat(lengths(groups.entry_start))
    row, column = np.empty_like(base), np.empty_like(base)
    row[lower.slots], column[lower.slots] = owners(lower.start) - base, lower.columns - base
    return groups, row, column


def build_tree_pairs(symbolic: Symbolic) -> TreePairs:
    trees = build_trees(symbolic)
    groups = trees.groups
    above = groups.place + lengths(groups.factor_start).repeat(lengths(groups.entry_start))
    return TreePairs(trees._replace(groups=_add_mirrors(groups, symbolic, above)))


def _add_mirrors(groups: Groups, symbolic: Symbolic, place_above: Indices) -> Groups:
    """Follow each entry off the diagonal with its mirror, which goes to `place_above`."""
    is_kept = np.ones((len(groups.slots), 2), np.bool_)
    is_kept[symbolic.lower.start[1:] - 1, 1] = False
    of_groups = ranges(groups.member_slot[groups.member_start[:-1]], lengths(groups.entry_start))
    copies = is_kept[:, 1] + np.int32(1)
    return groups._replace(
        entry_start=offsets(copies[of_groups])[groups.entry_start],
        member_slot=offsets(copies)[groups.member_slot],
        slots=np.column_stack(symbolic.slots_by_side())[is_kept],
        place=np.column_stack([groups.place, place_above])[is_kept[of_groups]],
    )


def build_trees(symbolic: Symbolic) -> Trees:
    groups, counts, diagonal, rows = _place_columns(symbolic)
    start, source, entry = find_updates(arange(len(counts) + 1), offsets(counts), counts, rows)[:3]

    # Each table turns from counting through all groups to counting within one.
    entry += diagonal[source]
    base = groups.column_start[:-1]
    source -= base.repeat(lengths(start[groups.column_start]))
    rows -= base.repeat(lengths(groups.factor_start))
    return Trees(groups, diagonal, counts, lengths(start), rows, source, entry)


def _place_columns(symbolic: Symbolic) -> tuple[Groups, Indices, Indices, Indices]:
    """The groups of trees, their columns' counts and first entries, and their rows."""
    groups, columns, lower = _find_groups(symbolic, Kernel.TREE)
    each, counts = arange(len(columns) + 1), symbolic.counts[columns]
    structure = find_structure(lower, each, each, symbolic.parent_step[columns], counts)
    diagonal = structure.start[:-1] - groups.factor_start[:-1].repeat(lengths(groups.column_start))
    position = structure.entry_position
    position += diagonal[lower.columns]
    groups.place[lower.slots] = position
    return groups, counts, diagonal, structure.rows


def _find_groups(symbolic: Symbolic, kernel: Kernel) -> tuple[Groups, Indices, Lower]:
    """The groups, with `place` still to fill, and what it is filled from.

    That is the representatives' columns, and their triangle in that numbering, whose slots are
    positions in `place`.
    """
    block_start, blocks = symbolic.block_start, len(symbolic.kernel)
    members = arange(blocks)[symbolic.uses(kernel)]
    representative = symbolic.representative[members]
    chosen = members[representative == members]
    member_start, grouped = group_by(inverse(chosen, blocks)[representative], len(chosen))
    members = members[grouped]

    size, slot_start = lengths(block_start)[chosen], symbolic.lower.start[block_start]
    columns, column_start = ranges(block_start[chosen], size), offsets(size)
    numbered = symbolic.lower._replace(slots=arange(len(symbolic.lower.slots)), mirrors=arange(0))
    lower = renumber(numbered, symbolic.order[columns])
    entry_start, origin = lower.start[column_start], lower.slots
    origin += np.repeat(entry_start[:-1] - slot_start[chosen], lengths(entry_start))
    groups = Groups(
        column_start=column_start,
        factor_start=offsets(symbolic.counts[columns])[column_start],
        entry_start=entry_start,
        member_start=member_start,
        member_row=block_start[members],
        member_slot=slot_start[members],
        rows=symbolic.rows[symbolic.order],
        slots=symbolic.lower.slots,
        place=np.empty(len(origin), np.int32),
    )
    return groups, columns, lower
