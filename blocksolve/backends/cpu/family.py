"""The kernels that take a family of factors, packed triangles or trees, through their packs.

A pack's factor is an array of vectors. One thread gathers, factors, solves and scatters it while it
is in cache.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from blocksolve._jit import index, step, task
from blocksolve.analysis.groups import Groups
from blocksolve.analysis.indexing import Indices
from blocksolve.backends.cpu.arrays import own_row
from blocksolve.backends.cpu.packs import (
    Pack,
    Traffic,
    deal,
    gather_rows,
    gather_values,
    open_pack,
    scatter_rows,
    seat,
)
from blocksolve.backends.cpu.simd import Lanes
from blocksolve.backends.cpu.spans import (
    Span,
    lane_starts,
    numbers,
    read_lanes,
    vectors,
    write_lanes,
)
from blocksolve.backends.cpu.work import Work, is_chosen, skips_world, take_ticket
from blocksolve.backends.protocol import Array, Profile

# The columns of a table of chunks. A chunk is a range of one group's packs, stored from OFFSET on.
GROUP, REGULAR, FIRST, STOP, OFFSET = range(5)


class Packs(NamedTuple):
    """The job of a family's tasks."""

    tables: Any
    chunks: Indices
    lanes: Lanes
    storage: Array
    streams: bool  # see `Traffic`
    scratch: Array  # a row for each worker
    cells: Indices  # likewise


class Family(NamedTuple):
    run: Callable[..., None]
    run_chosen: Callable[..., None]  # under a mask
    profile: Callable[..., None]
    # Up to this size its vectors take two registers each, which halves the index work.
    doubled_rows: int
    room: int  # the vectors of workspace that it needs for each row, besides one


def make_family(factor: Any, solve: Any, profile: Any, doubled_rows: int, room: int) -> Family:
    """Build kernels around three steps. `factor` and `solve` work in place."""
    runs = _make_run(factor, solve), _make_run_chosen(factor, solve)
    return Family(*runs, _make_profile(profile), doubled_rows, room)


def _make_run(factor: Any, solve: Any) -> Callable[..., None]:
    @task
    def run_packs(worker: int, workers: int, job: Packs, work: Work) -> None:
        groups, lanes = job.tables.groups, job.lanes
        own = vectors(own_row(job.scratch, worker), 0, lanes)
        while True:
            taken = take_ticket(work)
            if taken >= len(job.chunks):
                return
            chunk, cells = own_row(job.chunks, taken), own_row(job.cells, worker)
            pack = open_pack(groups, chunk[GROUP], chunk[REGULAR] != 0, cells, lanes)
            home = vectors(job.storage, chunk[OFFSET], lanes)
            x = vectors(own, pack.stored * len(lanes) * job.streams, lanes)
            for number in range(chunk[FIRST], chunk[STOP]):
                deal(groups, chunk[GROUP], number, work.worlds, pack, lanes)
                L = own if job.streams else home
                if work.factors:
                    ahead = gather_values(groups, chunk[GROUP], pack, L, work, lanes)
                    factor(job.tables, pack, L, x, Traffic(ahead, home, job.streams), work, lanes)
                for column in range(work.columns):
                    gather_rows(pack, numbers(work.b, column), work.n, work.columns, x, lanes)
                    solve(job.tables, pack, L, x, work.half)
                    scatter_rows(pack, x, numbers(work.x, column), work.n, work.columns, lanes)
                home = vectors(home, pack.stored * len(lanes), lanes)

    return run_packs


def _make_run_chosen(factor: Any, solve: Any) -> Callable[..., None]:
    @task
    def run_chosen(worker: int, workers: int, job: Packs, work: Work) -> None:
        """The chosen blocks are dealt anew, into a pack at the start of the workspace."""
        groups, lanes = job.tables.groups, job.lanes
        L = vectors(own_row(job.scratch, worker), 0, lanes)
        while True:
            taken = take_ticket(work)
            if taken >= len(job.chunks):
                return
            chunk, cells = own_row(job.chunks, taken), own_row(job.cells, worker)
            pack = open_pack(groups, chunk[GROUP], chunk[REGULAR] != 0, cells, lanes)
            x, position = vectors(L, pack.stored * len(lanes), lanes), chunk[FIRST] * len(lanes)
            while True:
                position, count = _deal_chosen(groups, chunk, position, pack, work, lanes)
                if not count:
                    break
                homes = lane_starts(pack.home, lanes)
                if work.factors:
                    streams = job.streams and count == len(lanes) == homes[-1] - homes[0] + 1
                    home = vectors(job.storage, homes[0], lanes)
                    ahead = gather_values(groups, chunk[GROUP], pack, L, work, lanes)
                    factor(job.tables, pack, L, x, Traffic(ahead, home, streams), work, lanes)
                    for e in range(0 if streams else pack.stored):
                        write_lanes(job.storage, homes, e * len(lanes), L[e])
                else:
                    for e in range(pack.stored):
                        L[e] = read_lanes(job.storage, homes, e * len(lanes))
                for column in range(work.columns):
                    gather_rows(pack, numbers(work.b, column), work.n, work.columns, x, lanes)
                    solve(job.tables, pack, L, x, work.half)
                    scatter_rows(pack, x, numbers(work.x, column), work.n, work.columns, lanes)

    return run_chosen


@step
def _deal_chosen(
    groups: Groups, chunk: Span, position: int, pack: Pack, work: Work, lanes: Lanes
) -> tuple[int, int]:
    """Fill the lanes from a chunk's block `position` on. Return the next one, and the count."""
    first, members = groups.member_start[chunk[GROUP]], pack.members
    world, member = divmod(position, members)
    stop, count = min(chunk[STOP] * len(lanes), work.worlds * members), 0
    while position < stop and count < len(lanes):
        if skips_world(work, world):
            position, world, member = position + members - member, world + 1, 0
            continue
        if is_chosen(work, world, pack.rows[groups.member_row[first + member]]):
            number, lane = divmod(position, len(lanes))
            seat(groups, first + member, world, pack, count)
            pack.home[count] = (
                chunk[OFFSET] + (number - chunk[FIRST]) * pack.stored * len(lanes) + lane
            )
            count += 1
        position, member = position + 1, member + 1
        if member == members:
            world, member = world + 1, 0
    for k in range(count, len(lanes) if count else 0):
        pack.world[k], pack.home[k] = pack.world[k - 1], pack.home[k - 1]
        pack.row_start[k], pack.slot_start[k] = pack.row_start[k - 1], pack.slot_start[k - 1]
    return position, count


def _make_profile(profile: Any) -> Callable[..., None]:
    @task
    def profile_packs(worker: int, workers: int, job: Packs, out: Profile) -> None:
        groups, lanes, (worlds, n) = job.tables.groups, job.lanes, out.diagonal.shape
        diagonal = vectors(own_row(job.scratch, index(0)), 0, lanes)
        pivots = vectors(own_row(job.scratch, index(1)), 0, lanes)
        weights = vectors(own_row(job.scratch, index(2)), 0, lanes)
        for taken in range(len(job.chunks)):
            chunk, cells = own_row(job.chunks, taken), own_row(job.cells, worker)
            pack = open_pack(groups, chunk[GROUP], chunk[REGULAR] != 0, cells, lanes)
            L = vectors(job.storage, chunk[OFFSET], lanes)
            for number in range(chunk[FIRST], chunk[STOP]):
                deal(groups, chunk[GROUP], number, worlds, pack, lanes)
                profile(job.tables, pack, L, diagonal, pivots, weights)
                for part, target in (
                    (diagonal, out.diagonal),
                    (pivots, out.pivots),
                    (weights, out.weights),
                ):
                    scatter_rows(pack, part, numbers(target, 0), n, index(1), lanes)
                L = vectors(L, pack.stored * len(lanes), lanes)

    return profile_packs
