"""The part of a factor that holds supernodal blocks: its tiles, and their order across threads."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from blocksolve._jit import task
from blocksolve.analysis.indexing import Indices, offsets, owners, ranges
from blocksolve.analysis.subtrees import subtree_sizes, subtree_sums, tree_heights
from blocksolve.analysis.supernodes import PANEL_COLUMNS, Panels
from blocksolve.backends.cpu.arrays import CACHE_LINE, Scratch, aligned_zeros
from blocksolve.backends.cpu.sequence import Demand, Task, task_workers
from blocksolve.backends.cpu.simd import lanes_of
from blocksolve.backends.cpu.supernodal_factor import Factoring, Tiles, factor_tiles
from blocksolve.backends.cpu.supernodal_profile import Profiling, profile_panels
from blocksolve.backends.cpu.supernodal_single import Solving, Subtrees, solve_subtrees
from blocksolve.backends.cpu.supernodal_solve import SolvingInLanes, solve_panels
from blocksolve.backends.cpu.work import Work
from blocksolve.backends.protocol import Array, Memo, Part, Sizes

# A tile's workspace and the rows that it is multiplied by then fit in half of a 512 KB L2 cache.
TILE_ROWS = 192
# Subtrees are cut to this fraction of a worker's share, so that the workers finish together.
SUBTREES_PER_WORKER = 16
# With this many worlds for each worker, whole worlds balance as well and nobody waits.
WORLDS_PER_WORKER = 4
# A single solve sums in an order that its pieces fix, so their number cannot follow the threads'.
# A piece is worth a ticket from about 10 µs.
SOLVE_PIECES, NUMBERS_PER_PIECE = 64, 16_384
# From this many right-hand sides on, a vector of them costs less than solving one at a time.
FEWEST_IN_LANES = 3
# A factor that has outgrown its memory once takes this much more than it needs.
HEADROOM = 1.25
# For estimates of time. An update costs as much as this many multiply-adds before it does any.
MULTIPLY_ADDS_PER_NANOSECOND, UPDATE_OVERHEAD, NANOSECONDS_TO_SOLVE = 12, 1500, 1.5


class SupernodalPart:
    def __init__(
        self, panels: Panels, sizes: Sizes, memo: Memo, width: int, old: Part | None
    ) -> None:
        self._panels, self._sizes, self._memo = panels, sizes, memo
        self._strip = lanes_of(max(2 * width, CACHE_LINE // sizes.dtype.itemsize))
        height = len(self._strip)
        self._tiles = memo.get((Tiles, height), lambda: _cut_tiles(panels, height))
        self._cost = memo.get("multiply-adds", lambda: int(_multiply_adds(panels).sum()))
        stored = sizes.worlds * int(self._tiles.panel_start[-1])
        self._room: Array = _find_room(stored, sizes, old)
        self.storage = self._room[:stored]

        columns, widest = len(panels.caller_row), int(np.diff(panels.first).max())
        self._sums = Scratch((self._tiles.rows + height) * widest + 2 * height, sizes.dtype)
        self._cells = Scratch(columns + 2 * height + 2, np.int32)
        self._solutions = Scratch(columns * height, sizes.dtype)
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
        layout = self._panels, self._tiles.panel_start, self._strip
        room = np.empty(self._sizes.n + PANEL_COLUMNS * len(self._strip), self._sizes.dtype)
        job = Profiling(*layout, self._sizes.pivoting.indefinite, self.storage, room)
        yield Task(profile_panels, job)

    def _factor(self) -> Iterator[Task]:
        panels, tiles, worlds = self._panels, self._tiles, self._sizes.worlds
        nanoseconds = worlds * self._cost / MULTIPLY_ADDS_PER_NANOSECOND
        workers = task_workers(nanoseconds, worlds * len(tiles.panel))
        sharing = workers if worlds < WORLDS_PER_WORKER * workers else 1
        order = self._memo.get(("ranges", sharing), lambda: _order_tiles(panels, tiles, sharing))
        progress = self._new_counters(worlds * len(panels.height) if sharing > 1 else 0)
        signed = lanes_of(self._sizes.pivoting.indefinite)
        memory = self.storage, self._sums.rows(workers), self._cells.rows(workers)
        yield Task(_clear, _Counters(progress))
        job = Factoring(panels, tiles, order, progress, signed, self._strip, *memory)
        yield Task(factor_tiles, job, workers)

    def _solve_in_lanes(self, columns: int) -> Task:
        passes = -(-columns // len(self._strip))
        nanoseconds = NANOSECONDS_TO_SOLVE * self.storage.size * passes
        workers = task_workers(nanoseconds, self._sizes.worlds * passes)
        layout = self._panels, self._tiles.panel_start, self._strip
        job = SolvingInLanes(*layout, self.storage, self._solutions.rows(workers))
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
            self._single = Scratch(room[0] + cut.exported, dtype), Scratch(room[1], dtype)
        x, own = self._single[0].rows(systems if shares else workers), self._single[1].rows(workers)
        progress = self._new_counters(systems * len(panels.height) if shares else 0)
        yield Task(_clear, _Counters(progress))
        job = Solving(panels, start, cut, progress, self._strip, self.storage, x, own)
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
    for i in range(len(counters.cells)):
        counters.cells[i] = 0


def _find_room(count: int, sizes: Sizes, old: Part | None) -> Array:
    """Touching fresh memory can take longer than factoring in it, so a factor stays put."""
    if not isinstance(old, SupernodalPart):
        return aligned_zeros(count, sizes.dtype)
    if count <= len(old._room) <= HEADROOM**3 * count:
        return old._room
    return aligned_zeros(int(HEADROOM * count), sizes.dtype)


def _cut_tiles(panels: Panels, strip: int) -> Tiles:
    strips = -(-panels.height.astype(np.int64) // strip)
    reciprocals = -(-len(panels.caller_row) // strip) * strip
    panel_start = reciprocals + offsets(strips * strip * np.diff(panels.first), np.int64)
    start = offsets(-(-panels.height // TILE_ROWS))
    return Tiles(panel_start, start, owners(start), TILE_ROWS)


def _multiply_adds(panels: Panels) -> Indices:
    """An estimate of the work of each panel, with the updates that it receives."""
    start, source, first, stop = panels.updates
    width = np.diff(panels.first).astype(np.int64)
    updates = (stop - first) * width[source] * (panels.height[source] - first) + UPDATE_OVERHEAD
    return np.diff(offsets(updates, np.int64)[start]) + width**2 * panels.height // 2


def _order_tiles(panels: Panels, tiles: Tiles, workers: int) -> Indices:
    """Ranges of tiles: whole subtrees, the largest first, and then single tiles, level by level."""
    if workers == 1:
        return np.array([[0, len(tiles.panel)]], np.int32)
    first, root, whole = _split_tree(panels, _multiply_adds(panels), SUBTREES_PER_WORKER * workers)
    subtrees = tiles.start[first[:whole]], tiles.start[root[:whole] + 1]
    singles = ranges(tiles.start[root[whole:]], np.diff(tiles.start)[root[whole:]])
    return np.vstack([np.column_stack(subtrees), np.column_stack([singles, singles + 1])])


def _cut_subtrees(panels: Panels, panel_start: Indices, strip: int) -> Subtrees:
    stored = np.diff(panel_start)
    pieces = min(SOLVE_PIECES, int(stored.sum()) // NUMBERS_PER_PIECE)
    first, root, whole = _split_tree(panels, stored, max(pieces, 1))
    export = np.full(len(stored), -1, np.int64)
    room = offsets(panels.height[root] + strip, np.int64)
    export[root] = room[:-1]
    return Subtrees(first, root, whole, export, int(room[-1]))


def _split_tree(panels: Panels, own: Indices, pieces: int) -> tuple[Indices, Indices, int]:
    """Ranges of panels, as their first and last, and how many are whole subtrees.

    Those come first, from the costliest on; then the panels above them, singly, level by level.
    """
    parent, limit = panels.parent, own.sum() / pieces
    cost = subtree_sums(parent, own)
    small = cost <= limit
    roots = np.flatnonzero(small & ((parent < 0) | ~small[parent]))
    roots = roots[np.argsort(-cost[roots], kind="stable")]
    top = np.flatnonzero(~small)
    top = top[np.argsort(tree_heights(parent)[top], kind="stable")]
    first = np.append(roots + 1 - subtree_sizes(parent)[roots], top)
    return first, np.append(roots, top), len(roots)
