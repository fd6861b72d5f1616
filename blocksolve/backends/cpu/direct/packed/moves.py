"""The order in which regular groups move numbers between the caller's arrays and their packs.

A group is *regular* if each member's slots and rows are the first member's plus a constant, as
they are when blocks lie along the diagonal. One index then serves a whole vector, and numbers that
are adjacent in memory are transposed in registers, a run at a time.
"""

from typing import NamedTuple

import numpy as np

from blocksolve._runtime.jit import inline, routine
from blocksolve.analysis.indexing import Indices, arange, lengths, offsets, owners, ranges
from blocksolve.analysis.symbolic.groups import Groups
from blocksolve.backends.cpu.llvm.transposes import RUN


class Moves(NamedTuple):
    """Group g's runs are the items start[2g] : start[2g + 1], and its single ones follow.

    Runs may overlap.
    """

    start: Indices
    offset: Indices  # from a member's first slot or row
    place: Indices  # in the pack


NO_MOVES = Moves(*[arange(0)] * 3)


def value_moves(groups: Groups) -> Moves:
    group, slots, first = _representatives(
        groups, groups.entry_start, groups.slots, groups.member_slot
    )
    return _plan(group, slots - first, groups.place, len(groups.entry_start) - 1)


def mirror_moves(groups: Groups, mirrors: Indices) -> Moves:
    """Those of the values' mirrors, for groups of one member."""
    group, slots, first = _representatives(
        groups, groups.entry_start, groups.slots, groups.member_slot
    )
    mirror = _representatives(groups, groups.entry_start, mirrors, groups.member_slot)[1]
    off = mirror != slots
    return _plan(group[off], (mirror - first)[off], groups.place[off], len(groups.entry_start) - 1)


def row_moves(groups: Groups) -> Moves:
    start = groups.column_start
    group, rows, first = _representatives(groups, start, groups.rows, groups.member_row)
    return _plan(group, rows - first, arange(len(rows)) - start[group], len(start) - 1)


def _representatives(
    groups: Groups, start: Indices, table: Indices, member_start: Indices
) -> tuple[Indices, Indices, Indices]:
    """For each item of each group's first member: its group, its index, and the first item's."""
    group, begin = owners(start), member_start[groups.member_start[:-1]]
    return group, table[ranges(begin, lengths(start))], table[begin][group]


def _plan(group: Indices, offset: Indices, place: Indices, count: int) -> Moves:
    order = np.lexsort((offset, group))
    group, offset, place = group[order], offset[order], place[order]
    breaks = np.flatnonzero((lengths(offset) != 1) | (lengths(group) != 0)) + 1
    start = np.concatenate([[0], breaks, [len(group)]])
    size = lengths(start)
    # A stretch's last run steps back over its neighbour, unless that would gain just one item.
    runs = (size + RUN - 2) // RUN * (size >= RUN)
    stretch = owners(offsets(runs))
    first = np.minimum(RUN * ranges(0 * runs, runs), size[stretch] - RUN) + start[stretch]
    in_runs = (first[:, None] + np.arange(RUN)).ravel()
    singles = ranges(start[:-1] + RUN * runs, np.maximum(size - RUN * runs, 0))
    key = np.concatenate([2 * group[in_runs], 2 * group[singles] + 1])
    items = np.concatenate([in_runs, singles])[np.argsort(key, kind="stable")]
    return Moves(offsets(np.bincount(key, minlength=2 * count)), offset[items], place[items])


@routine
def find_regular(groups: Groups) -> Indices:
    """By group: 1 if its members' slots and rows differ by constants."""
    regular = np.empty(len(groups.member_start) - 1, np.int32)
    for g in range(len(regular)):
        first, stop = groups.member_start[g], groups.member_start[g + 1]
        size = groups.column_start[g + 1] - groups.column_start[g]
        entries = groups.entry_start[g + 1] - groups.entry_start[g]
        regular[g] = _are_shifts(groups.rows, groups.member_row, first, stop, size) and _are_shifts(
            groups.slots, groups.member_slot, first, stop, entries
        )
    return regular


@inline
def _are_shifts(table: Indices, start: Indices, first: int, stop: int, length: int) -> bool:
    for member in range(first + 1, stop):
        shift = table[start[member]] - table[start[first]]
        for i in range(length):
            if table[start[member] + i] - table[start[first] + i] != shift:
                return False
    return True
