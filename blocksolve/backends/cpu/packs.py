"""Packs: same-pattern blocks, one in each vector lane.

The members of a group, in every world, are dealt into packs. Spare lanes of the last pack repeat
its last block. Lanes never mix, so a block's bits do not depend on its neighbours.
"""

from typing import NamedTuple

from blocksolve._jit import step
from blocksolve.analysis.groups import Groups
from blocksolve.backends.cpu.simd import Lanes
from blocksolve.backends.cpu.spans import Span, numbers

LANE_CELLS = 6  # the integers that a `Pack` needs for each lane


class Traffic(NamedTuple):
    """The memory that a factorization moves as it goes, so that its arithmetic hides the wait."""

    ahead: Span  # the next pack's values, to prefetch
    home: Span  # where the factor is stored
    streams: bool  # whether it is computed elsewhere, and written there around the caches


class Pack(NamedTuple):
    group: int
    size: int  # rows
    stored: int  # entries of the factor
    length: int  # those, and then the largest entry of the matrix's diagonal
    column_start: int
    factor_start: int
    regular: bool  # see moves.py
    members: int
    rows: Span  # of all members
    # By lane.
    world: Span
    row_start: Span
    slot_start: Span
    first_row: Span  # among those of all worlds
    first_slot: Span  # likewise
    home: Span  # where a lane's block is stored, if it was chosen by a mask
    spare: Span  # an integer for each row, for the factorization to use


@step
def open_pack(groups: Groups, group: int, regular: bool, cells: Span, lanes: Lanes) -> Pack:
    columns, entries = numbers(groups.column_start, group), numbers(groups.factor_start, group)
    size, stored, width = columns[1] - columns[0], entries[1] - entries[0], len(lanes)
    return Pack(
        group,
        size,
        stored,
        stored + 1,
        columns[0],
        entries[0],
        regular and width > 1,
        groups.member_start[group + 1] - groups.member_start[group],
        groups.rows,
        cells,
        numbers(cells, width),
        numbers(cells, 2 * width),
        numbers(cells, 3 * width),
        numbers(cells, 4 * width),
        numbers(cells, 5 * width),
        numbers(cells, LANE_CELLS * width),
    )


@step
def deal(groups: Groups, number: int, worlds: int, pack: Pack, lanes: Lanes) -> None:
    """Fill the lanes with the blocks of a group's pack `number`, world after world."""
    first, members = groups.member_start[pack.group], pack.members
    world, member = divmod(number * len(lanes), members)
    for k in range(len(lanes)):
        seat(groups, first + member, world, pack, k)
        if member + 1 < members:
            member += 1
        elif world + 1 < worlds:
            world, member = world + 1, 0


@step
def seat(groups: Groups, member: int, world: int, pack: Pack, k: int) -> None:
    pack.world[k] = world
    pack.row_start[k] = groups.member_row[member]
    pack.slot_start[k] = groups.member_slot[member]


@step
def locate(groups: Groups, pack: Pack, n: int, slots: int, lanes: Lanes) -> None:
    """Find where the seated blocks begin, in worlds of `n` rows and so many `slots`."""
    for k in range(len(lanes)):
        world = pack.world[k]
        pack.first_row[k] = world * n + groups.rows[pack.row_start[k]]
        pack.first_slot[k] = world * slots + groups.slots[pack.slot_start[k]]


@step
def is_spare(pack: Pack, k: int) -> bool:
    """Whether lane k only repeats the one before it, and so must report nothing."""
    return (
        k > 0 and pack.world[k] == pack.world[k - 1] and pack.row_start[k] == pack.row_start[k - 1]
    )
