"""The kernels that take groups of small blocks through a call, pack by pack.

A pack's factor is an array of vectors. One thread gathers, factors, solves and scatters it while it
is in cache.
"""

from collections.abc import Callable
from typing import NamedTuple

from blocksolve._runtime.jit import index, inline, task
from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.symbolic.groups import Groups
from blocksolve.backends.cpu.direct.packed import factor, rook, solve, squares, tree_pairs
from blocksolve.backends.cpu.direct.packed.columns import Columns
from blocksolve.backends.cpu.direct.packed.moves import Moves
from blocksolve.backends.cpu.direct.packed.packs import (
    Pack,
    Shape,
    Traffic,
    assign_lane,
    compare_mirrors,
    deal,
    gather_rows,
    gather_values,
    locate,
    open_pack,
    prefetch_rows,
    scatter_lanes,
    scatter_rows,
)
from blocksolve.backends.cpu.direct.work import Work, is_chosen, skips_world
from blocksolve.backends.cpu.llvm.spans import Span, numbers, vectors
from blocksolve.backends.cpu.llvm.transposes import lane_starts, read_lanes, write_lanes
from blocksolve.backends.cpu.llvm.vectors import Lanes
from blocksolve.backends.cpu.runtime.arrays import own_row
from blocksolve.backends.cpu.runtime.frames import by_class
from blocksolve.backends.cpu.runtime.scheduler import take_ticket
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import Profile

# The columns of a table of chunks. A chunk is a range of one group's packs, stored from OFFSET on.
GROUP, REGULAR, FIRST, STOP, OFFSET = range(5)

# Each method has its own class of tables, and three steps for a pack.
Method = Columns | tree_pairs.ColumnPairs | squares.General | rook.Symmetric
_METHODS: dict[type, tuple[Callable[..., None], ...]] = {
    Columns: (factor.factor, solve.solve, solve.profile),
    tree_pairs.ColumnPairs: (tree_pairs.factor, tree_pairs.solve, tree_pairs.profile),
    squares.General: (squares.factor, squares.solve, squares.profile),
    rook.Symmetric: (rook.factor, rook.solve, rook.profile),
}
_factor, _solve, _profile = (
    by_class({tables: steps[k] for tables, steps in _METHODS.items()}) for k in range(3)
)


class Packs(NamedTuple):
    """The job of these tasks."""

    tables: Method
    groups: Groups
    shape: Shape
    values: Moves
    mirrors: Moves  # used if `Work` has suspects
    rows: Moves
    chunks: Indices
    lanes: Lanes
    storage: Array
    streams: bool  # see `Traffic`
    scratch: Array  # a row for each worker
    cells: Indices  # likewise


@task
def run_packs(worker: int, workers: int, job: Packs, work: Work) -> None:
    """Workers take chunks by ticket. The owner of a pack writes its factor, and its rows of x.

    A chunk's packs follow one another in `storage`, each `Pack.length` vectors long. If that
    is empty, factors are not kept.
    """
    groups, lanes, is_apart = job.groups, job.lanes, job.streams or not len(job.storage)
    own, cells = vectors(own_row(job.scratch, worker), 0, lanes), own_row(job.cells, worker)
    for turn in range(len(job.chunks)):
        taken = take_ticket(work.board) if workers > 1 else turn
        if taken >= len(job.chunks):
            return
        chunk = own_row(job.chunks, taken)
        pack = open_pack(groups, job.shape, chunk[GROUP], chunk[REGULAR] != 0, cells, lanes)
        home = vectors(job.storage, chunk[OFFSET], lanes)
        x = vectors(own, pack.length * len(lanes) * is_apart, lanes)
        for number in range(chunk[FIRST], chunk[STOP]):
            deal(groups, number, work.worlds, pack, lanes)
            _process(job, pack, own if is_apart else home, x, home, job.streams, work)
            home = vectors(home, pack.length * len(lanes), lanes)


@task
def run_chosen(worker: int, workers: int, job: Packs, work: Work) -> None:
    """The same under a mask. A chunk's chosen blocks are dealt anew, into a pack in `scratch`.

    Each lane's factor is read from its own place in `storage`, or written there.
    """
    groups, lanes = job.groups, job.lanes
    L, cells = vectors(own_row(job.scratch, worker), 0, lanes), own_row(job.cells, worker)
    while True:
        taken = take_ticket(work.board)
        if taken >= len(job.chunks):
            return
        chunk = own_row(job.chunks, taken)
        pack = open_pack(groups, job.shape, chunk[GROUP], chunk[REGULAR] != 0, cells, lanes)
        x, position = vectors(L, pack.length * len(lanes), lanes), chunk[FIRST] * len(lanes)
        while True:
            position, count = _deal_chosen(groups, chunk, position, pack, work, lanes)
            if not count:
                break
            homes = lane_starts(pack.home, 1, lanes)
            streams = job.streams and count == len(lanes) == homes[-1] - homes[0] + 1
            for e in range(0 if work.factors else pack.length):
                L[e] = read_lanes(job.storage, homes, e * len(lanes))
            _process(job, pack, L, x, vectors(job.storage, homes[0], lanes), streams, work)
            for e in range(pack.length if work.factors and len(job.storage) and not streams else 0):
                write_lanes(job.storage, homes, e * len(lanes), L[e])


@inline
def _process(
    job: Packs, pack: Pack, L: Span, x: Span, home: Span, streams: bool, work: Work
) -> None:
    """Take a dealt pack through the call. See `Traffic` for `home` and `streams`."""
    groups, lanes, n, columns = job.groups, job.lanes, work.n, work.columns
    locate(groups, pack, n, work.slots, lanes)
    if work.factors:
        ahead = gather_values(groups, job.values, pack, L, work, lanes)
        if len(lanes) > 1 and len(work.suspects):
            compare_mirrors(job.mirrors, pack, L, ahead, work, lanes)
        _factor(job.tables, pack, L, x, Traffic(ahead, home, streams, lanes), work, lanes)
    for column in range(columns):
        gather_rows(job.rows, pack, numbers(work.b, column), n, columns, x, lanes)
        prefetch_rows(pack, work, lanes)
        _solve(job.tables, pack, L, x, column, work, lanes)
        scatter_rows(job.rows, pack, x, numbers(work.x, column), n, columns, lanes)


@inline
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
            assign_lane(groups, first + member, world, pack, count)
            pack.home[count] = (
                chunk[OFFSET] + (number - chunk[FIRST]) * pack.length * len(lanes) + lane
            )
            count += 1
        position, member = position + 1, member + 1
        if member == members:
            world, member = world + 1, 0
    for k in range(count, len(lanes) if count else 0):
        pack.world[k], pack.home[k] = pack.world[k - 1], pack.home[k - 1]
        pack.row_start[k], pack.slot_start[k] = pack.row_start[k - 1], pack.slot_start[k - 1]
    return position, count


@task
def profile_packs(worker: int, workers: int, job: Packs, out: Profile) -> None:
    """One worker fills these groups' rows of the `Profile`, through a row of `scratch` each."""
    groups, lanes, (worlds, n) = job.groups, job.lanes, out.diagonal.shape
    diagonal = vectors(own_row(job.scratch, index(0)), 0, lanes)
    pivots = vectors(own_row(job.scratch, index(1)), 0, lanes)
    weights = vectors(own_row(job.scratch, index(2)), 0, lanes)
    for taken in range(len(job.chunks)):
        chunk, cells = own_row(job.chunks, taken), own_row(job.cells, worker)
        pack = open_pack(groups, job.shape, chunk[GROUP], chunk[REGULAR] != 0, cells, lanes)
        L = vectors(job.storage, chunk[OFFSET], lanes)
        for number in range(chunk[FIRST], chunk[STOP]):
            deal(groups, number, worlds, pack, lanes)
            _profile(job.tables, pack, L, diagonal, pivots, weights)
            for part, target in (
                (diagonal, out.diagonal),
                (pivots, out.pivots),
                (weights, out.weights),
            ):
                scatter_lanes(pack, part, numbers(target, 0), n, index(1), lanes)
            L = vectors(L, pack.length * len(lanes), lanes)
