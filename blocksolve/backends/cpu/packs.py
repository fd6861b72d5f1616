"""Run same-pattern blocks across vector lanes.

The members of a group, in every world, are dealt into *packs* of one block a lane. A pack's factor
is an array of vectors, and one thread gathers, factors, solves and scatters it while it is in
cache. Spare lanes of the last pack repeat its last block. Lanes never mix, so a block's bits do not
depend on its neighbours.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from blocksolve._jit import kernel, step
from blocksolve.analysis.groups import Groups
from blocksolve.analysis.indexing import Indices
from blocksolve.backends.cpu.arrays import Work, report_failure
from blocksolve.backends.cpu.atomics import atomic_add
from blocksolve.backends.cpu.simd import Lanes, not_positive, zero_like
from blocksolve.backends.cpu.spans import Span, numbers, vectors
from blocksolve.backends.protocol import Array, Profile

# The cells of a `Pack` for each lane: its world, and where its rows and slots start.
WORLD, ROWS, SLOTS, LANE_CELLS = range(4)


class Family(NamedTuple):
    """The kernels for one layout of factor, and the registers that one of its vectors takes."""

    run: Callable[..., None]
    profile: Callable[..., None]
    registers: int


class Pack(NamedTuple):
    group: int
    size: int  # rows
    stored: int  # entries of the factor
    column_start: int
    factor_start: int
    live: int  # lanes that are not spare
    lane: Span  # LANE_CELLS for each lane
    spare: Span  # an integer for each row, for the family to use


def make_kernels(factor: Any, solve: Any, profile: Any) -> tuple[Any, Any]:
    """The two kernels of a `Family`, around its three steps.

    `factor` works in place, and leaves by how much each pivot exceeded its threshold. A row of
    `chunks` is a group, a range of its packs, and where the first of them is stored.
    """

    @kernel
    def run_packs(
        worker: int,
        workers: int,
        tables: Any,
        chunks: Indices,
        ticket: Indices,
        lanes: Lanes,
        storage: Array,
        scratch: Array,
        cells: Indices,
        work: Work,
    ) -> None:
        groups, x = tables.groups, vectors(scratch, worker * scratch.shape[1], lanes)
        lane = numbers(cells, worker * cells.shape[1])
        while True:
            chunk = atomic_add(ticket, 0, 1)
            if chunk >= len(chunks):
                return
            offset = chunks[chunk, 3]
            for index in range(chunks[chunk, 1], chunks[chunk, 2]):
                pack = _deal(groups, chunks[chunk, 0], index, work.worlds, lane, lanes)
                L = vectors(storage, offset, lanes)
                if work.factors:
                    _gather_values(groups, pack, L, work, lanes)
                    factor(tables, pack, L, x, work)
                    _check_pivots(groups.rows, pack, x, work)
                for column in range(work.columns):
                    _gather_rhs(groups.rows, pack, x, work, column, lanes)
                    solve(tables, pack, L, x)
                    _scatter(
                        groups.rows, pack, x, numbers(work.x, column), work.n, work.columns, lanes
                    )
                offset += pack.stored * len(lanes)

    @kernel
    def profile_packs(
        tables: Any,
        chunks: Indices,
        lanes: Lanes,
        storage: Array,
        scratch: Array,
        cells: Indices,
        out: Profile,
    ) -> None:
        groups, (worlds, n) = tables.groups, out.diagonal.shape
        for chunk in range(len(chunks)):
            offset = chunks[chunk, 3]
            for index in range(chunks[chunk, 1], chunks[chunk, 2]):
                pack = _deal(groups, chunks[chunk, 0], index, worlds, numbers(cells, 0), lanes)
                length = pack.size * len(lanes)
                parts = (
                    vectors(scratch, 0, lanes),
                    vectors(scratch, length, lanes),
                    vectors(scratch, 2 * length, lanes),
                )
                profile(tables, pack, vectors(storage, offset, lanes), parts[0], parts[1], parts[2])
                for k in range(3):
                    _scatter(groups.rows, pack, parts[k], numbers(out[k], 0), n, min(n, 1), lanes)
                offset += pack.stored * len(lanes)

    return run_packs, profile_packs


@step
def _deal(groups: Groups, group: int, index: int, worlds: int, lane: Span, lanes: Lanes) -> Pack:
    """Find the block in each lane of a group's pack `index`. Blocks are dealt world by world."""
    member_start = numbers(groups.member_start, group)
    members = member_start[1] - member_start[0]
    live = min(len(lanes), members * worlds - index * len(lanes))
    world, member = divmod(index * len(lanes), members)
    for k in range(len(lanes)):
        lane[k * LANE_CELLS + WORLD] = world
        lane[k * LANE_CELLS + ROWS] = numbers(groups.member_row, member_start[0])[member]
        lane[k * LANE_CELLS + SLOTS] = numbers(groups.member_slot, member_start[0])[member]
        if k + 1 < live:
            world, member = (world, member + 1) if member + 1 < members else (world + 1, 0)
    columns, entries = numbers(groups.column_start, group), numbers(groups.factor_start, group)
    size, stored = columns[1] - columns[0], entries[1] - entries[0]
    spare = numbers(lane, len(lanes) * LANE_CELLS)
    return Pack(group, size, stored, columns[0], entries[0], live, lane, spare)


@step
def _gather_values(groups: Groups, pack: Pack, L: Span, work: Work, lanes: Lanes) -> None:
    entry_start = numbers(groups.entry_start, pack.group)
    place, entries = numbers(groups.place, entry_start[0]), entry_start[1] - entry_start[0]
    if entries < pack.stored:
        for e in range(pack.stored):
            L[e] = zero_like(L[0])
    for k in range(len(lanes)):
        values = numbers(work.values, pack.lane[k * LANE_CELLS + WORLD] * work.slots)
        slots, target = numbers(groups.slots, pack.lane[k * LANE_CELLS + SLOTS]), numbers(L, k)
        for e in range(entries):
            target[place[e] * len(lanes)] = values[slots[e]]


@step
def _check_pivots(rows: Indices, pack: Pack, margin: Span, work: Work) -> None:
    for j in range(pack.size):
        failed = not_positive(margin[j])
        if failed:
            for k in range(pack.live):
                if failed >> k & 1:
                    row = rows[pack.lane[k * LANE_CELLS + ROWS] + j]
                    report_failure(work, pack.lane[k * LANE_CELLS + WORLD], row)


@step
def _gather_rhs(rows: Indices, pack: Pack, x: Span, work: Work, column: int, lanes: Lanes) -> None:
    for k in range(len(lanes)):
        b = numbers(work.b, pack.lane[k * LANE_CELLS + WORLD] * work.n * work.columns + column)
        row, target = numbers(rows, pack.lane[k * LANE_CELLS + ROWS]), numbers(x, k)
        for j in range(pack.size):
            target[j * len(lanes)] = b[row[j] * work.columns]


@step
def _scatter(
    rows: Indices, pack: Pack, x: Span, out: Span, n: int, stride: int, lanes: Lanes
) -> None:
    for k in range(pack.live):
        target = numbers(out, pack.lane[k * LANE_CELLS + WORLD] * n * stride)
        row, source = numbers(rows, pack.lane[k * LANE_CELLS + ROWS]), numbers(x, k)
        for j in range(pack.size):
            target[row[j] * stride] = source[j * len(lanes)]
