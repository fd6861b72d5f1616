"""Packs: blocks of one pattern, one in each vector lane, and how numbers get in and out of them.

The members of a group, in every world, are dealt into packs. The padding lanes of the last pack
repeat its last block. Lanes never mix, so a block's bits do not depend on its neighbours.
"""

from typing import NamedTuple

from blocksolve._runtime.jit import index, inline
from blocksolve.analysis.symbolic.groups import Groups
from blocksolve.backends.cpu.direct.packed.moves import Moves
from blocksolve.backends.cpu.direct.work import Work
from blocksolve.backends.cpu.llvm.spans import (
    Span,
    numbers,
    prefetch,
    prefetch_far,
    short_loop,
    vectors,
    write_around,
)
from blocksolve.backends.cpu.llvm.transposes import (
    RUN,
    lane_starts,
    read_lanes,
    read_run,
    write_lanes,
    write_run,
)
from blocksolve.backends.cpu.llvm.vectors import Lanes, Vector, absolute, exceeds, zero_like

LANE_CELLS = 6  # the integers that a `Pack` needs for each lane
NUMBERS_PER_LINE = 8  # of the cache, at the least
NEARLY_ALL = 0.9  # a group with this share of a world's values is read as one stream


class Traffic(NamedTuple):
    """The memory that a factorization moves as it goes, so that its arithmetic hides the wait."""

    ahead: Span  # the next pack's values, to prefetch
    home: Span  # where the factor is stored
    streams: bool  # whether it is computed elsewhere, and written there around the caches
    lanes: Lanes  # with only one, there are too few blocks for memory to count


class Shape(NamedTuple):
    """What a kind of factor stores for a block."""

    halves: int  # how many times the entries that `Groups` counts
    per_row: int  # the numbers that follow them for each row, after one for the whole block


class Pack(NamedTuple):
    group: int
    size: int  # rows
    stored: int  # entries of the factor
    places: int  # how many of them a matrix can fill: an LU's diagonal is in both its halves
    length: int  # the entries, and what follows them: see `Shape`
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
    entry_of: Span  # by row: its entry in the column that is pulling; or workspace by lane


@inline
def open_pack(
    groups: Groups, shape: Shape, group: int, regular: bool, cells: Span, lanes: Lanes
) -> Pack:
    columns, entries = numbers(groups.column_start, group), numbers(groups.factor_start, group)
    size, stored = columns[1] - columns[0], shape.halves * (entries[1] - entries[0])
    width = len(lanes)
    return Pack(
        group,
        size,
        stored,
        stored - (shape.halves - 1) * size,
        stored + 1 + shape.per_row * size,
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


@inline
def deal(groups: Groups, number: int, worlds: int, pack: Pack, lanes: Lanes) -> None:
    """Fill the lanes with the blocks of a group's pack `number`, world after world."""
    first, members = groups.member_start[pack.group], pack.members
    world, member = divmod(number * len(lanes), members)
    for k in range(len(lanes)):
        assign_lane(groups, first + member, world, pack, k)
        if member + 1 < members:
            member += 1
        elif world + 1 < worlds:
            world, member = world + 1, 0


@inline
def assign_lane(groups: Groups, member: int, world: int, pack: Pack, k: int) -> None:
    pack.world[k] = world
    pack.row_start[k] = groups.member_row[member]
    pack.slot_start[k] = groups.member_slot[member]


@inline
def locate(groups: Groups, pack: Pack, n: int, slots: int, lanes: Lanes) -> None:
    """Find where the dealt blocks begin, in worlds of `n` rows and so many `slots`."""
    for k in range(len(lanes)):
        world = pack.world[k]
        pack.first_row[k] = world * n + groups.rows[pack.row_start[k]]
        pack.first_slot[k] = world * slots + groups.slots[pack.slot_start[k]]


@inline
def is_padding(pack: Pack, k: int) -> bool:
    """Whether lane k only repeats the one before it, and so must report nothing."""
    return (
        k > 0 and pack.world[k] == pack.world[k - 1] and pack.row_start[k] == pack.row_start[k - 1]
    )


@inline
def retire(L: Span, e: int, traffic: Traffic) -> None:
    """Trade a finished entry for one of the next pack's values."""
    if len(traffic.lanes) > 1:
        prefetch_far(traffic.ahead, e)
        if traffic.streams:
            write_around(traffic.home, e, L[e])


@inline
def gather_values(
    groups: Groups, moves: Moves, pack: Pack, L: Span, work: Work, lanes: Lanes
) -> Span:
    """Return where the next pack's values most likely are, for the factorization to prefetch."""
    entry_start = numbers(groups.entry_start, pack.group)
    place, entries = numbers(groups.place, entry_start[0]), entry_start[1] - entry_start[0]
    if entries < pack.places:
        for e in range(pack.stored):
            L[e] = zero_like(L[0])
    if pack.regular:
        _read(moves, pack.group, work.values, pack.first_slot, index(1), L, lanes)
    else:
        for k in range(len(lanes)):
            short_loop()
            values = numbers(work.values, pack.world[k] * work.slots)
            slots, own = numbers(groups.slots, pack.slot_start[k]), numbers(L, k)
            for e in range(entries):
                if len(lanes) > 1:
                    short_loop()
                own[place[e] * len(lanes)] = values[slots[e]]
    read = 2 * entries if len(work.suspects) else entries
    if pack.regular and pack.members * read < NEARLY_ALL * work.slots:
        _prefetch_lanes(pack, work.values, pack.first_slot, entries, work.slots, lanes)
    return vectors(work.values, pack.first_slot[len(lanes) - 1] + read, lanes)


@inline
def compare_mirrors(
    moves: Moves, pack: Pack, L: Span, ahead: Span, work: Work, lanes: Lanes
) -> None:
    """Mark the worlds in which a value is not plainly its mirror's.

    With both triangles, the next pack's values are more than a factorization prefetches.
    """
    rest = vectors(ahead, (pack.stored - moves.start[2 * pack.group]) * len(lanes), lanes)
    at, offset, place = numbers(moves.start, 2 * pack.group), moves.offset, moves.place
    starts, suspect = lane_starts(pack.first_slot, 1, lanes), 0
    for i in range(at[0], at[1], RUN):
        short_loop()
        run = read_run(work.values, starts, offset[i])
        for k in range(RUN):
            prefetch_far(rest, i + k)
            suspect |= _differ(L[place[i + k]], run[k], work)
    for i in range(at[1], at[2]):
        short_loop()
        suspect |= _differ(L[place[i]], read_lanes(work.values, starts, offset[i]), work)
    for k in range(len(lanes) if suspect else 0):
        if suspect >> k & 1:
            work.suspects[pack.world[k]] = 1


@inline
def _differ(value: Vector, mirror: Vector, work: Work) -> int:
    return exceeds(absolute(mirror - value), absolute(value) * (work.rule.asymmetry / 2))


@inline
def gather_rows(
    moves: Moves, pack: Pack, b: Span, n: int, stride: int, x: Span, lanes: Lanes
) -> None:
    """Read the pack's rows of an array `(worlds, n, stride)`."""
    if pack.regular:
        _read(moves, pack.group, b, pack.first_row, stride, x, lanes)
        return
    for k in range(len(lanes)):
        short_loop()
        rows, own = numbers(pack.rows, pack.row_start[k]), numbers(b, pack.world[k] * n * stride)
        for j in range(pack.size):
            short_loop()
            numbers(x, k)[j * len(lanes)] = own[rows[j] * stride]


@inline
def scatter_rows(
    moves: Moves, pack: Pack, x: Span, out: Span, n: int, stride: int, lanes: Lanes
) -> None:
    """Write them. A padding lane, which a mask may leave stale, yields to the one it repeats."""
    if pack.regular:
        _write(moves, pack.group, x, out, pack.first_row, stride, lanes)
    else:
        scatter_lanes(pack, x, out, n, stride, lanes)


@inline
def scatter_lanes(pack: Pack, x: Span, out: Span, n: int, stride: int, lanes: Lanes) -> None:
    """The same for any group, a lane at a time."""
    for k in range(len(lanes) - 1, -1, -1):
        short_loop()
        rows, own = numbers(pack.rows, pack.row_start[k]), numbers(out, pack.world[k] * n * stride)
        for j in range(pack.size):
            short_loop()
            own[rows[j] * stride] = numbers(x, k)[j * len(lanes)]


@inline
def prefetch_rows(pack: Pack, work: Work, lanes: Lanes) -> None:
    """Fetch the next pack's rows of b and x, if each has one column."""
    if not pack.regular or work.columns != 1:
        return
    if pack.members * pack.size < work.n and pack.members <= len(lanes):
        _prefetch_lanes(pack, work.b, pack.first_row, pack.size, work.n, lanes)
        _prefetch_lanes(pack, work.x, pack.first_row, pack.size, work.n, lanes)
        return
    following = pack.first_row[len(lanes) - 1] + pack.size
    b, x = vectors(work.b, following, lanes), vectors(work.x, following, lanes)
    for j in range(pack.size):
        short_loop()
        prefetch(b, j)
        prefetch(x, j)


@inline
def _prefetch_lanes(
    pack: Pack, array: Span, first: Span, count: int, world_length: int, lanes: Lanes
) -> None:
    """Where other groups lie between a pack's lanes, fetch each lane's numbers in a later world."""
    if pack.members <= len(lanes):
        later = numbers(array, (len(lanes) + pack.members - 1) // pack.members * world_length)
        for i in range(0, count + NUMBERS_PER_LINE - 1, NUMBERS_PER_LINE):
            short_loop()
            for k in range(len(lanes)):
                prefetch(later, first[k] + i)


@inline
def _read(
    moves: Moves, group: int, source: Span, first: Span, stride: int, out: Span, lanes: Lanes
) -> None:
    at, offset, place = numbers(moves.start, 2 * group), moves.offset, moves.place
    starts, singles = lane_starts(first, stride, lanes), at[1] if stride == 1 else at[0]
    for i in range(at[0], singles, RUN):
        short_loop()
        run = read_run(source, starts, offset[i])
        for k in range(RUN):
            out[place[i + k]] = run[k]
    for i in range(singles, at[2]):
        short_loop()
        out[place[i]] = read_lanes(source, starts, offset[i] * stride)


@inline
def _write(
    moves: Moves, group: int, x: Span, out: Span, first: Span, stride: int, lanes: Lanes
) -> None:
    at, offset, place = numbers(moves.start, 2 * group), moves.offset, moves.place
    starts, singles = lane_starts(first, stride, lanes), at[1] if stride == 1 else at[0]
    for i in range(at[0], singles, RUN):
        short_loop()
        run = x[place[i]], x[place[i + 1]], x[place[i + 2]], x[place[i + 3]]
        write_run(out, starts, offset[i], run)
    for i in range(singles, at[2]):
        short_loop()
        write_lanes(out, starts, offset[i] * stride, x[place[i]])
