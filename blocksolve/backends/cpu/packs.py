"""Packs: same-pattern blocks, one in each vector lane, and how numbers get in and out of them.

The members of a group, in every world, are dealt into packs. Spare lanes of the last pack repeat
its last block. Lanes never mix, so a block's bits do not depend on its neighbours.

A group is *regular* if each member's slots and rows are the first member's plus a constant, as
they are when blocks lie along the diagonal. One index then serves a whole vector.
"""

from typing import NamedTuple

from blocksolve._jit import index, step
from blocksolve.analysis.groups import Groups
from blocksolve.backends.cpu.simd import (
    Lanes,
    absolute,
    exceeds,
    zero_like,
)
from blocksolve.backends.cpu.spans import (
    Span,
    lane_starts,
    numbers,
    prefetch,
    read_lanes,
    short_loop,
    vectors,
    write_around,
    write_lanes,
)
from blocksolve.backends.cpu.work import Work

NUMBERS_PER_LINE = 8  # of the cache, at the least
NEARLY_ALL = 0.9  # a group with this share of a world's values is read as one stream
LANE_CELLS = 5  # the integers that a `Pack` needs for each lane


class Traffic(NamedTuple):
    """The memory that a factorization moves as it goes, so that its arithmetic hides the wait."""

    ahead: Span  # the next pack's values, to prefetch
    home: Span  # where the factor is stored
    streams: bool  # whether it is computed elsewhere, and written there around the caches


class Pack(NamedTuple):
    size: int  # rows
    stored: int  # entries of the factor
    column_start: int
    factor_start: int
    regular: bool
    members: int
    rows: Span  # of all members
    # By lane.
    world: Span
    row_start: Span
    slot_start: Span
    start: Span  # room for where each lane's numbers start
    home: Span  # where a lane's block is stored, if it was chosen by a mask
    spare: Span  # an integer for each row, for the factorization to use


@step
def open_pack(groups: Groups, group: int, regular: bool, cells: Span, lanes: Lanes) -> Pack:
    columns, entries = numbers(groups.column_start, group), numbers(groups.factor_start, group)
    size, stored, width = columns[1] - columns[0], entries[1] - entries[0], len(lanes)
    return Pack(
        size,
        stored,
        columns[0],
        entries[0],
        regular,
        groups.member_start[group + 1] - groups.member_start[group],
        groups.rows,
        cells,
        numbers(cells, width),
        numbers(cells, 2 * width),
        numbers(cells, 3 * width),
        numbers(cells, 4 * width),
        numbers(cells, LANE_CELLS * width),
    )


@step
def deal(groups: Groups, group: int, number: int, worlds: int, pack: Pack, lanes: Lanes) -> None:
    """Fill the lanes with the blocks of a group's pack `number`, world after world."""
    first, members = groups.member_start[group], pack.members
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
def gather_values(
    groups: Groups, group: int, pack: Pack, L: Span, work: Work, lanes: Lanes
) -> Span:
    """Return where the next pack's values most likely are, for the factorization to prefetch."""
    entry_start = numbers(groups.entry_start, group)
    place, entries = numbers(groups.place, entry_start[0]), entry_start[1] - entry_start[0]
    if entries < pack.stored:
        for e in range(pack.stored):
            L[e] = zero_like(L[0])
    slots = groups.slots
    own, e = numbers(slots, pack.slot_start[0]), 0
    while e < entries:
        starts = _locate(pack, slots, pack.slot_start, e, work.slots, index(1), lanes)
        stop = entries if pack.regular else e + 1
        for i in range(e, stop):
            short_loop()
            L[place[i]] = read_lanes(work.values, starts, own[i])
        e = stop
    if len(work.mirrors):
        _compare_mirrors(pack, L, place, entries, work, lanes)
    if pack.members * (2 * entries if len(work.mirrors) else entries) < NEARLY_ALL * work.slots:
        _prefetch_lanes(pack, numbers(work.values, own[0]), entries, work.slots, lanes)
    return vectors(work.values, pack.start[len(lanes) - 1] + own[entries - 1], lanes)


@step
def _prefetch_lanes(pack: Pack, first: Span, count: int, world_length: int, lanes: Lanes) -> None:
    """Where other groups lie between a pack's lanes, fetch each lane's numbers in a later world."""
    if pack.members <= len(lanes):
        later = numbers(first, (len(lanes) + pack.members - 1) // pack.members * world_length)
        for k in range(len(lanes)):
            for i in range(0, count + NUMBERS_PER_LINE - 1, NUMBERS_PER_LINE):
                short_loop()
                prefetch(later, pack.start[k] + i)


@step
def _compare_mirrors(
    pack: Pack, L: Span, place: Span, entries: int, work: Work, lanes: Lanes
) -> None:
    """Mark the worlds in which a value is not plainly its mirror's. All lanes have one member."""
    mirror, suspect = numbers(work.mirrors, pack.slot_start[0]), 0
    starts = lane_starts(pack.start, lanes)
    for i in range(entries):
        short_loop()
        value = L[place[i]]
        gap = absolute(read_lanes(work.values, starts, mirror[i]) - value)
        suspect |= exceeds(gap, absolute(value) * (work.rule.asymmetry / 2))
    for k in range(len(lanes) if suspect else 0):
        if suspect >> k & 1:
            work.suspects[pack.world[k]] = 1


@step
def gather_rows(pack: Pack, b: Span, n: int, stride: int, x: Span, lanes: Lanes) -> None:
    """Read the pack's rows of an array `(worlds, n, stride)`."""
    own, j = numbers(pack.rows, pack.row_start[0]), 0
    while j < pack.size:
        starts = _locate(pack, pack.rows, pack.row_start, j, n, stride, lanes)
        stop = pack.size if pack.regular else j + 1
        ahead = vectors(b, starts[-1] + own[pack.size - 1] * stride, lanes)
        for i in range(j, stop):
            short_loop()
            x[i] = read_lanes(b, starts, own[i] * stride)
            prefetch(ahead, i)
        j = stop
    if pack.members * pack.size < n:
        _prefetch_lanes(pack, numbers(b, own[0] * stride), pack.size, n * stride, lanes)


@step
def scatter_rows(pack: Pack, x: Span, out: Span, n: int, stride: int, lanes: Lanes) -> None:
    """Write them. A spare lane, which a mask may have left stale, yields to the one it repeats."""
    own, j = numbers(pack.rows, pack.row_start[0]), 0
    while j < pack.size:
        starts = _locate(pack, pack.rows, pack.row_start, j, n, stride, lanes)
        stop = pack.size if pack.regular else j + 1
        ahead = vectors(out, starts[-1] + own[pack.size - 1] * stride, lanes)
        for i in range(j, stop):
            short_loop()
            write_lanes(out, starts, own[i] * stride, x[i])
            prefetch(ahead, i)
        j = stop
    if pack.members * pack.size < n:
        _prefetch_lanes(pack, numbers(out, own[0] * stride), pack.size, n * stride, lanes)


@step
def _locate(
    pack: Pack, table: Span, start: Span, item: int, length: int, stride: int, lanes: Lanes
) -> Lanes:
    """Where each lane has an item of its `table`, less the first lane's index of that item."""
    own = table[start[0] + item]
    for k in range(len(lanes)):
        pack.start[k] = (pack.world[k] * length + table[start[k] + item] - own) * stride
    return lane_starts(pack.start, lanes)


@step
def send_home(L: Span, first: int, stop: int, traffic: Traffic) -> None:
    """Store these finished entries of the factor, if it is computed elsewhere."""
    if traffic.streams:
        for e in range(first, stop):
            short_loop()
            write_around(traffic.home, e, L[e])
