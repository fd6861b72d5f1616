"""The part of a factor that holds supernodal blocks: its memory, and how it is cut into tasks."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from blocksolve._runtime.jit import kernel, task
from blocksolve.analysis.indexing import Indices, lengths, offsets, owners, ranges
from blocksolve.analysis.symbolic.supernodes import PANEL_COLUMNS, Panels
from blocksolve.backends.cpu.direct.sequence import Demand
from blocksolve.backends.cpu.direct.supernodal.factor import (
    Factoring,
    Tiles,
    factor_tiles,
    room_for_sums,
)
from blocksolve.backends.cpu.direct.supernodal.panels import STACKED_STRIPS, Blocking
from blocksolve.backends.cpu.direct.supernodal.profile import Profiling, profile_panels
from blocksolve.backends.cpu.direct.supernodal.solve_many import SolvingInLanes, solve_panels
from blocksolve.backends.cpu.direct.supernodal.solve_one import Solving, Subtrees, solve_subtrees
from blocksolve.backends.cpu.direct.work import Work
from blocksolve.backends.cpu.llvm.vectors import lanes_of
from blocksolve.backends.cpu.runtime.arrays import CACHE_LINE, Scratch, aligned_zeros
from blocksolve.backends.cpu.runtime.scheduler import Task, task_workers
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import Evidence, Part, Sizes

# A tile's workspace and the rows that it is multiplied by then fit in half of a 512 KB L2 cache.
# Most processors that stack strips have twice that cache or more, so their tiles are twice as tall.
TILE_ROWS = 192
# Subtrees are cut to this fraction of a worker's share, so that the workers finish together.
SUBTREES_PER_WORKER = 16
# A single solve sums in an order that its pieces fix, so their number cannot follow the threads'.
# Each costs a ticket and an export, and the last one is waited for. The sum of the two is least
# when their number grows as the square root of the factor, counted in these units.
SOLVE_PIECES, NUMBERS_PER_UNIT = 64, 8192
UPDATE_OVERHEAD = 1500  # an update costs as much as this many multiply-adds before it does any
# With this many worlds for each worker, whole worlds balance as well and nobody waits.
WORLDS_PER_WORKER = 4
# From this many right-hand sides on, a vector of them costs less than solving one at a time.
FEWEST_IN_LANES = 3
# A factor that has outgrown its memory once takes this much more than it needs.
HEADROOM = 1.25
MULTIPLY_ADDS_PER_NANOSECOND, NANOSECONDS_TO_SOLVE = 12, 1.5  # the second, for each stored number


class SupernodalPart:
    def __init__(
        self, panels: Panels, sizes: Sizes, memo: Memo, width: int, old: Part | None
    ) -> None:
        self._panels, self._sizes, self._memo = panels, sizes, memo
        height = CACHE_LINE // sizes.dtype.itemsize
        stack = STACKED_STRIPS if width == height else 1
        self._strip, self._sides = lanes_of(height), lanes_of(max(2 * width, height))
        general = len(panels.entry_mirror) > 0
        shape = height, stack, stack * height, sizes.pivoting.has_signs, general
        self._blocking = Blocking(*map(lanes_of, shape))
        self._tiles = memo.get(
            (Tiles, height, stack), lambda: _cut_tiles(panels, height, stack > 1)
        )
        cost = memo.get("multiply-adds", lambda: int(_multiply_adds(panels).sum()))
        self._cost = cost * (1 + general)
        half = int(self._tiles.panel_start[-1])
        self._layout = panels, self._tiles.panel_start, half * general
        stored = sizes.worlds * half * (1 + general)
        self._room: Array = _find_room(stored, sizes, old)
        self.storage = self._room[:stored]

        columns = len(panels.caller_row)
        numbers, cells = room_for_sums(self._tiles.room, columns, self._blocking)
        self._sums, self._cells = Scratch(numbers, sizes.dtype), Scratch(cells, np.int32)
        self._solutions = Scratch(columns * len(self._sides), sizes.dtype)
        self._single = Scratch(0, sizes.dtype), Scratch(0, sizes.dtype)
        self._counters: list[Indices] = []

    @property
    def nbytes(self) -> int:
        held = self._room, self._sums, self._cells, self._solutions, *self._single
        return sum(item.nbytes for item in (*held, *self._counters))

    def adopt_mirrors(self, mirrors: Indices) -> bool:
        return False

    def tasks(self, demand: Demand) -> Iterator[Task]:
        if demand.factors:
            yield from self._factor()
        if demand.columns >= FEWEST_IN_LANES:
            yield self._solve_in_lanes(demand.columns)
        elif demand.columns:
            yield from self._solve_singly(demand.columns)

    def profile(self) -> Iterator[Task]:
        layout = *self._layout, self._strip
        room = np.empty(self._sizes.n + PANEL_COLUMNS * len(self._strip), self._sizes.dtype)
        job = Profiling(*layout, self._sizes.pivoting.has_signs, self.storage, room)
        yield Task(profile_panels, job)

    def _factor(self) -> Iterator[Task]:
        panels, tiles, worlds = self._panels, self._tiles, self._sizes.worlds
        nanoseconds = worlds * self._cost / MULTIPLY_ADDS_PER_NANOSECOND
        workers = task_workers(nanoseconds, worlds * len(tiles.panel))
        sharing = workers if worlds < WORLDS_PER_WORKER * workers else 1
        key = "ranges", tiles.rows, sharing
        order = self._memo.get(key, lambda: _order_tiles(panels, tiles, sharing))
        progress = self._new_counters(worlds * len(panels.height) if sharing > 1 else 0)
        memory = self.storage, self._sums.rows(workers), self._cells.rows(workers)
        yield Task(_clear, _Counters(progress))
        job = Factoring(panels, tiles, order, progress, self._blocking, *memory)
        yield Task(factor_tiles, job, workers)

    def _solve_in_lanes(self, columns: int) -> Task:
        rounds = -(-columns // len(self._sides))
        nanoseconds = NANOSECONDS_TO_SOLVE * self.storage.size * rounds
        workers = task_workers(nanoseconds, self._sizes.worlds * rounds)
        layout = *self._layout, self._strip
        job = SolvingInLanes(*layout, self._sides, self.storage, self._solutions.rows(workers))
        return Task(solve_panels, job, workers)

    def _solve_singly(self, columns: int) -> Iterator[Task]:
        panels, start, height = self._panels, self._tiles.panel_start, len(self._strip)
        cut = self._memo.get((Subtrees, height), lambda: _cut_subtrees(panels, start, height))
        systems, count = self._sizes.worlds * columns, len(cut.first)
        nanoseconds = NANOSECONDS_TO_SOLVE * self.storage.size * columns / 2
        workers = task_workers(nanoseconds, systems * count)
        shares = workers > 1 and systems < WORLDS_PER_WORKER * workers
        if not self._single[0].nbytes:
            n, dtype = len(panels.caller_row), self._sizes.dtype
            room = n + height, n + (PANEL_COLUMNS + 2) * height
            self._single = (
                Scratch(room[0] + cut.exported, dtype),
                Scratch(room[1], dtype),
            )
        x, own = self._single[0].rows(systems if shares else workers), self._single[1].rows(workers)
        progress = self._new_counters(systems * len(panels.height) if shares else 0)
        yield Task(_clear, _Counters(progress))
        evidence = np.empty((len(x), count * len(Evidence._fields)))
        job = Solving(*self._layout, cut, progress, self._strip, self.storage, x, own, evidence)
        yield Task(solve_subtrees, job, workers)

    def _new_counters(self, count: int) -> Indices:
        """Integers for one task at a time, which it clears first."""
        if not self._counters or len(self._counters[0]) < count:
            self._counters = [np.empty(count, np.int32)]
        return self._counters[0][:count]


class _Counters(NamedTuple):
    cells: Indices


@task
def _clear(worker: int, workers: int, counters: _Counters, work: Work) -> None:
    """One worker zeroes the counters of the next task."""
    for i in range(len(counters.cells)):
        counters.cells[i] = 0


def _find_room(count: int, sizes: Sizes, old: Part | None) -> Array:
    """Touching fresh memory can take longer than factoring in it, so a factor stays put."""
    if not isinstance(old, SupernodalPart):
        return aligned_zeros(count, sizes.dtype)
    if count <= len(old._room) <= HEADROOM**3 * count:
        return old._room
    return aligned_zeros(int(HEADROOM * count), sizes.dtype)


def _cut_tiles(panels: Panels, strip: int, stacks: bool) -> Tiles:
    rows = 2 * TILE_ROWS if stacks else TILE_ROWS
    strips, width = (panels.height + (strip - 1)) // strip, lengths(panels.first)
    reciprocals = -(-len(panels.caller_row) // strip) * strip
    panel_start = 2 * reciprocals + strip * offsets(strips.astype(np.int64) * width, np.int64)
    start = offsets((panels.height + (rows - 1)) // rows)
    room = strip * int(((np.minimum(strips, rows // strip) | 1) * width).max())
    return Tiles(panel_start, start, owners(start), rows, room)


def _multiply_adds(panels: Panels) -> Indices:
    """An estimate of the work of each panel, with the updates that it receives."""
    work = np.empty(len(panels.height), np.int64)
    _estimate(panels.first, panels.height, *panels.updates, work)
    return work


def _order_tiles(panels: Panels, tiles: Tiles, workers: int) -> Indices:
    """Ranges of tiles: whole subtrees, the largest first, and then single tiles, level by level."""
    if workers == 1:
        return np.array([[0, len(tiles.panel)]], np.int32)
    first, root, whole = _split_tree(panels, _multiply_adds(panels), SUBTREES_PER_WORKER * workers)
    singles = ranges(tiles.start[root[whole:]], lengths(tiles.start)[root[whole:]])
    order = np.empty((whole + len(singles), 2), np.int32)
    order[:whole, 0], order[:whole, 1] = tiles.start[first[:whole]], tiles.start[root[:whole] + 1]
    order[whole:, 0], order[whole:, 1] = singles, singles + 1
    return order


def _cut_subtrees(panels: Panels, panel_start: Indices, strip: int) -> Subtrees:
    stored = lengths(panel_start)
    pieces = min(SOLVE_PIECES, math.isqrt(int(stored.sum()) // NUMBERS_PER_UNIT))
    first, root, whole = _split_tree(panels, stored, max(pieces, 1))
    export = np.full(len(stored), -1, np.int64)
    room = offsets(panels.height[root] + strip, np.int64)
    export[root] = room[:-1]
    return Subtrees(first, root, whole, export, int(room[-1]), root.argsort())


def _split_tree(panels: Panels, cost: Indices, pieces: int) -> tuple[Indices, Indices, int]:
    """Ranges of panels, as their first and last, and how many are whole subtrees.

    Those come first, from the costliest on; then the panels above them, singly, level by level.
    `cost` is overwritten.
    """
    first, turn = np.arange(len(cost)), np.zeros(len(cost), np.int64)
    whole = _rank_pieces(panels.parent, cost, pieces, first, turn)
    root = turn.nonzero()[0]
    root = root[turn[root].argsort(kind="stable")]
    return first[root], root, whole


@kernel
def _rank_pieces(parent: Indices, cost: Indices, pieces: int, first: Indices, turn: Indices) -> int:
    """Sum `cost` over subtrees, fill `first` and `turn` by panel, and count the whole subtrees.

    A whole subtree's turn is minus its cost, and a panel above's its level. Others have 0.
    """
    total = whole = 0
    for p in range(len(parent)):
        total += cost[p]
    for p in range(len(parent)):
        above = parent[p]
        if above >= 0:
            cost[above] += cost[p]
            first[above], turn[above] = min(first[above], first[p]), max(turn[above], turn[p] + 1)
    for p in range(len(parent)):
        if cost[p] > total // pieces:
            first[p], turn[p] = p, turn[p] + 1
        elif parent[p] < 0 or cost[parent[p]] > total // pieces:
            turn[p], whole = -cost[p], whole + 1
        else:
            turn[p] = 0
    return whole


@kernel
def _estimate(
    column: Indices,
    height: Indices,
    start: Indices,
    source: Indices,
    first: Indices,
    stop: Indices,
    work: Indices,
) -> None:
    """Fill `work`, by panel. `start` to `stop` are the tables of the panels' updates."""
    for p in range(len(height)):
        width = column[p + 1] - column[p]
        work[p] = 1 + width * width * height[p] // 2
        for u in range(start[p], start[p + 1]):
            depth, rows = column[source[u] + 1] - column[source[u]], height[source[u]] - first[u]
            work[p] += (stop[u] - first[u]) * depth * rows + UPDATE_OVERHEAD
