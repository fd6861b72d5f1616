"""The part of a factor that holds supernodal blocks: its tiles, and their order across threads."""

import numpy as np

from blocksolve.analysis.etree import subtree_sizes, subtree_sums, tree_heights
from blocksolve.analysis.indexing import Indices, offsets, owners, ranges
from blocksolve.analysis.supernodes import Panels
from blocksolve.backends.cpu import threads
from blocksolve.backends.cpu.arrays import CACHE_LINE, Scratch, aligned_zeros
from blocksolve.backends.cpu.simd import lanes_of
from blocksolve.backends.cpu.supernodal_factor import Tiles, factor_tiles
from blocksolve.backends.cpu.supernodal_solve import profile_panels, solve_panels
from blocksolve.backends.cpu.work import Work, as_work
from blocksolve.backends.protocol import Memo, Profile, Sizes, Step

# A tile's workspace and the rows that it is multiplied by then fit in half of a 512 KB L2 cache.
TILE_ROWS = 192
# Subtrees are cut to this fraction of a worker's share, so that the workers finish together.
SUBTREES_PER_WORKER = 16
# With this many worlds for each worker, whole worlds balance as well and nobody waits.
WORLDS_PER_WORKER = 4
# From this many right-hand sides on, a vector of them costs less than solving one at a time.
FEWEST_IN_LANES = 3
# For estimates of time. An update costs as much as this many multiply-adds before it does any.
MULTIPLY_ADDS_PER_NANOSECOND, UPDATE_OVERHEAD, NANOSECONDS_TO_SOLVE = 12, 1500, 1.5


class SupernodalPart:
    def __init__(self, panels: Panels, sizes: Sizes, memo: Memo, width: int) -> None:
        self._panels, self._sizes, self._memo = panels, sizes, memo
        self._strip = lanes_of(max(2 * width, CACHE_LINE // sizes.dtype.itemsize))
        height = len(self._strip)
        self._tiles = memo.get((Tiles, height), lambda: _cut_tiles(panels, height))
        self._cost = memo.get("multiply-adds", lambda: int(_multiply_adds(panels).sum()))
        self.storage = aligned_zeros(sizes.worlds * int(self._tiles.panel_start[-1]), sizes.dtype)

        columns, widest = len(panels.caller_row), int(np.diff(panels.first).max())
        self._sums = Scratch((self._tiles.rows + height) * widest + 2 * height, sizes.dtype)
        self._cells = Scratch(columns + 2 * height + 2, np.int32)
        self._solutions = {count: Scratch(columns * count, sizes.dtype) for count in (1, height)}
        self._progress = np.zeros(0, np.int32)
        self._ticket = np.zeros(1, np.int64)

    @property
    def nbytes(self) -> int:
        held = self.storage, self._progress, self._sums, self._cells, *self._solutions.values()
        return sum(item.nbytes for item in held)

    def run(self, step: Step) -> None:
        work = as_work(step, self._sizes)
        if work.factors:
            self._factor(work)
        if work.columns:
            self._solve(work)

    def profile(self, out: Profile) -> None:
        layout = self._panels, self._tiles.panel_start, self._strip
        profile_panels(*layout, self._sizes.pivoting.indefinite, self.storage, out)

    def _factor(self, work: Work) -> None:
        panels, tiles = self._panels, self._tiles
        nanoseconds = work.worlds * self._cost / MULTIPLY_ADDS_PER_NANOSECOND
        workers = threads.workers_for(nanoseconds, work.worlds * len(tiles.panel))
        sharing = workers if work.worlds < WORLDS_PER_WORKER * workers else 1
        tasks = self._memo.get(("tasks", sharing), lambda: _order_tasks(panels, tiles, sharing))
        if sharing > 1 and not self._progress.size:
            self._progress = np.empty(work.worlds * len(panels.height), np.int32)
        self._progress.fill(0)
        self._ticket[0] = 0
        order = tasks, self._progress, self._ticket, lanes_of(work.rule.indefinite)
        memory = self.storage, self._sums.rows(workers), self._cells.rows(workers)
        threads.run(factor_tiles, workers, panels, tiles, *order, self._strip, *memory, work)

    def _solve(self, work: Work) -> None:
        lanes = self._strip if work.columns >= FEWEST_IN_LANES else lanes_of(1)
        passes = -(-work.columns // len(lanes))
        nanoseconds = NANOSECONDS_TO_SOLVE * self.storage.size * passes
        workers = threads.workers_for(nanoseconds, work.worlds * passes)
        layout = self._panels, self._tiles.panel_start, self._strip
        scratch = self._solutions[len(lanes)].rows(workers)
        threads.run(solve_panels, workers, *layout, lanes, self.storage, scratch, work)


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


def _order_tasks(panels: Panels, tiles: Tiles, workers: int) -> Indices:
    """Ranges of tiles: whole subtrees, the largest first, and then single tiles, level by level."""
    if workers == 1:
        return np.array([[0, len(tiles.panel)]], np.int32)
    parent, own = panels.parent, _multiply_adds(panels)
    limit = own.sum() / (SUBTREES_PER_WORKER * workers)
    cost = subtree_sums(parent, own)
    small = cost <= limit
    roots = np.flatnonzero(small & ((parent < 0) | ~small[parent]))
    roots = roots[np.argsort(-cost[roots], kind="stable")]
    subtrees = tiles.start[roots + 1 - subtree_sizes(parent)[roots]], tiles.start[roots + 1]

    top = np.flatnonzero(~small)
    top = top[np.argsort(tree_heights(parent)[top], kind="stable")]
    singles = ranges(tiles.start[top], np.diff(tiles.start)[top])
    return np.vstack([np.column_stack(subtrees), np.column_stack([singles, singles + 1])])
