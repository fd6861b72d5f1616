"""The order of a supernodal factor's work on a GPU, as tables for panels.cuh.

Panels are done in *stages*. Stage 0 is the small subtrees, each whole in one thread block, and the
later stages are the levels of the tree that remains. A stage begins by applying the updates of the
stage before it to all their targets, however far up those are. Near the root a level has a single
panel, and this is what gives it hundreds of tiles to work on.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksolve.analysis.graph.etree import subtree_sizes, subtree_sums, tree_heights
from blocksolve.analysis.indexing import Indices, arange, group_by, offsets, owners, ranges
from blocksolve.analysis.symbolic.supernodes import Panels

# A thread block is SIDE × SIDE threads. With tiles of 64 × 96, each has 24 sums for 10 operands
# and stays within the 128 registers at which two blocks share a multiprocessor.
SIDE, TILE_ROWS = 16, 64
# The forward substitution cuts updates so that a full one keeps all of a block's threads busy.
SLICE_COLUMNS = 6
# A subtree is small while one block should do it in about the time that its levels' launches would
# take. Its cost is its entries, and each panel's chain of dependent loads counts as this many more.
SUBTREE_COST, PANEL_COST = 16384, 512
# Wider panels stay out of the subtrees, whose kernel then needs no registers for them.
SUBTREE_COLUMNS = 48
CHUNK_UNKNOWNS = 256  # a few turns of a warp, which leaves few chunks for a block's warp to add


class Layout(NamedTuple):
    """Where the panels and their tiles are. The fields without a comment are those of `Panels`."""

    panel_start: Indices  # int64: each panel's offset in a world's storage
    first: Indices
    row_start: Indices
    height: Indices
    stage: Indices  # by panel
    rows: Indices
    caller_row: Indices
    tile_panel: Indices
    tile_top: Indices  # the tile's first row, within its panel
    world_length: int  # of both halves, in an LU
    unknowns: int


class TileEntries(NamedTuple):
    """The matrix's entries in tile `t` are `start[t] : start[t + 1]`."""

    start: Indices
    slot: Indices
    place: NDArray[np.uint16]  # the row within the tile, plus TILE_ROWS times the column


class Jobs(NamedTuple):
    """A task is one thread block's jobs. A job applies its items, in order, to its owner."""

    task_start: Indices
    owner: Indices  # by job: a tile or a panel
    item_start: Indices
    items: Indices  # a row for each


class Stage(NamedTuple):
    """The tasks of one launch."""

    number: int
    first: int
    tasks: int


class Phase(NamedTuple):
    jobs: Jobs
    stages: list[Stage]


class Chunks(NamedTuple):
    """Runs of unknowns, whose `Evidence` is summed apart and then block by block."""

    start: Indices  # by chunk: its first unknown
    block_start: Indices  # by block: its first chunk
    total: int
    blocks: int


class Tables(NamedTuple):
    layout: Layout
    entries: tuple[TileEntries, ...]  # by half
    chunks: Chunks
    updates: Phase  # by tile; an item is (source, first, stop, begin, end)
    finish_tiles: Indices  # by task; `tile_top` here counts from the first row under the square
    finish_stages: list[Stage]
    forward: Phase  # by target; an item is (source, first, stop, the source's first column)
    backward: Phase  # by source; an item is (first, stop), and a job has at most one
    relays: tuple[Indices, Indices]  # of those two: `Relay.tasks` in solve.cu, past stage 0


class _Forest(NamedTuple):
    """The panels in their stages."""

    panels: Panels
    width: Indices
    stage: Indices
    opens_subtree: NDArray[np.bool_]
    tile_start: Indices
    target: Indices  # by update
    due: Indices  # by update: the stage that applies it, going up the tree


def build_tables(panels: Panels) -> Tables:
    forest = _assign_stages(panels)
    layout = _lay_out(forest)
    below = (panels.height - forest.width)[layout.tile_panel]
    needed = np.flatnonzero(layout.tile_top < np.maximum(below, 1)).astype(np.int32)
    start, order = group_by(forest.stage[layout.tile_panel[needed]], int(forest.stage.max()) + 1)
    forward, backward = _plan_forward(forest), _plan_backward(forest)
    return Tables(
        layout=layout,
        entries=_place_entries(forest),
        chunks=_cut_chunks(panels),
        updates=_plan_updates(forest, layout),
        finish_tiles=needed[order],
        finish_stages=_stages(start),
        forward=forward,
        backward=backward,
        relays=(_list_tasks(forward.stages[1:]), _list_tasks(backward.stages[:0:-1])),
    )


def _list_tasks(stages: list[Stage]) -> Indices:
    number, first, counts = np.array(stages, np.int32).reshape(-1, 3).T
    before = offsets(counts)[:-1]
    return np.column_stack([ranges(first, counts), number.repeat(counts), before.repeat(counts)])


def _cut_chunks(panels: Panels) -> Chunks:
    stop = panels.first[np.flatnonzero(panels.parent < 0) + 1]
    first = np.append(np.int32(0), stop[:-1])
    counts = -(-(stop - first) // CHUNK_UNKNOWNS)
    start = first.repeat(counts) + CHUNK_UNKNOWNS * ranges(0 * counts, counts)
    return Chunks(np.append(start, stop[-1]), offsets(counts), len(start), len(stop))


def _assign_stages(panels: Panels) -> _Forest:
    parent, width = panels.parent, np.diff(panels.first)
    cost = width.astype(np.int64) * panels.height + PANEL_COST
    cost[width > SUBTREE_COLUMNS] += SUBTREE_COST
    small = subtree_sums(parent, cost) <= SUBTREE_COST
    stage = np.where(small, np.int32(0), tree_heights(np.where(small, np.int32(-1), parent)) + 1)
    roots = np.flatnonzero(small & ((parent < 0) | ~small[parent]))
    opens_subtree = np.zeros(len(parent), np.bool_)
    opens_subtree[roots + 1 - subtree_sizes(parent)[roots]] = True
    target = owners(panels.updates.start)
    due = np.where(small[target], np.int32(0), stage[panels.updates.source] + 1)
    tile_start = offsets(-(-panels.height // TILE_ROWS))
    return _Forest(panels, width, stage, opens_subtree, tile_start, target, due)


def _lay_out(forest: _Forest) -> Layout:
    panels, unknowns = forest.panels, len(forest.panels.caller_row)
    panel_start = 2 * unknowns + offsets(forest.width.astype(np.int64) * panels.height, np.int64)
    tile_panel = owners(forest.tile_start)
    return Layout(
        panel_start=panel_start,
        first=panels.first,
        row_start=panels.row_start,
        height=panels.height,
        stage=forest.stage,
        rows=panels.rows,
        caller_row=panels.caller_row,
        tile_panel=tile_panel,
        tile_top=(arange(len(tile_panel)) - forest.tile_start[tile_panel]) * TILE_ROWS,
        world_length=int(panel_start[-1]) * len(_slots_by_half(panels)),
        unknowns=unknowns,
    )


def _slots_by_half(panels: Panels) -> list[Indices]:
    return [slots for slots in (panels.entry_slot, panels.entry_mirror) if len(slots)]


def _place_entries(forest: _Forest) -> tuple[TileEntries, ...]:
    panels = forest.panels
    tile = np.repeat(forest.tile_start[:-1], np.diff(panels.entry_start))
    tile += panels.entry_row // TILE_ROWS
    place = panels.entry_column.astype(np.uint16) * TILE_ROWS
    place += (panels.entry_row % TILE_ROWS).astype(np.uint16)
    start = np.searchsorted(tile, arange(forest.tile_start[-1] + 1)).astype(np.int32)
    return tuple(TileEntries(start, slots, place) for slots in _slots_by_half(panels))


def _plan_updates(forest: _Forest, layout: Layout) -> Phase:
    """Cut each update into pieces: the source's rows `begin : end` that fall in one tile."""
    panels, (_, source, first, stop) = forest.panels, forest.panels.updates
    tiles = np.diff(forest.tile_start)[forest.target]
    tile, start = ranges(forest.tile_start[forest.target], tiles), offsets(tiles)
    update = owners(start)
    first_row = panels.rows[panels.row_start[layout.tile_panel] + layout.tile_top]
    begin = _count_rows_before(panels, source[update], first_row[tile])
    end = np.roll(begin, -1)
    end[start[1:] - 1] = panels.height[source]

    kept = begin < end
    update = update[kept]
    pieces = np.column_stack([source[update], first[update], stop[update], begin[kept], end[kept]])
    opens_task = forest.opens_subtree[layout.tile_panel] & (layout.tile_top == 0)
    stage = forest.stage[layout.tile_panel]
    return _group_jobs(stage, opens_task, forest.due[update], tile[kept], pieces)


def _count_rows_before(panels: Panels, panel: Indices, row: Indices) -> Indices:
    """How many rows of each `panel` come before its `row`: one search over all panels' rows."""
    start, span = offsets(panels.height), np.int64(len(panels.caller_row))
    keys = owners(start) * span + panels.rows[ranges(panels.row_start, panels.height)]
    return np.searchsorted(keys, panel * span + row).astype(np.int32) - start[panel]


def _plan_forward(forest: _Forest) -> Phase:
    _, source, first, stop = forest.panels.updates
    start = offsets(-(-forest.width[source] // SLICE_COLUMNS))
    update = owners(start)
    column = (arange(start[-1]) - start[update]) * SLICE_COLUMNS
    slices = np.column_stack([source[update], first[update], stop[update], column])
    due, target = forest.due[update], forest.target[update]
    return _group_jobs(forest.stage, forest.opens_subtree, due, target, slices)


def _plan_backward(forest: _Forest) -> Phase:
    """A panel in a subtree takes all its rows at once. The others take each target's in turn."""
    _, source, first, stop = forest.panels.updates
    small, high = np.flatnonzero(forest.stage == 0), forest.stage[source] > 0
    due = np.concatenate([forest.stage[small], forest.stage[forest.target[high]] - 1])
    whole = np.column_stack([forest.width[small], forest.panels.height[small]])
    rows = np.vstack([whole, np.column_stack([first[high], stop[high]])])
    owner = np.concatenate([small, source[high]])
    return _group_jobs(forest.stage, forest.opens_subtree, due, owner, rows)


def _group_jobs(
    stage: Indices, opens_task: NDArray[np.bool_], due: Indices, owner: Indices, items: Indices
) -> Phase:
    """Make a job of the items that have one owner and are due in one stage, keeping their order.

    `stage` and `opens_task` are by owner. Each owner has a job in its own stage, even with no
    items. Past stage 0, every job is a task by itself.
    """
    count = np.int64(len(stage))
    keys = due * count + owner
    order = np.argsort(keys, kind="stable")
    jobs = np.union1d(keys, stage * count + np.arange(count))
    item_start = np.append(np.searchsorted(keys[order], jobs), len(keys))
    job_stage, job_owner = np.divmod(jobs, count)
    tasks = np.flatnonzero((job_stage > 0) | opens_task[job_owner])
    tables = np.append(tasks, len(jobs)), job_owner, item_start, items[order]
    start = np.searchsorted(job_stage[tasks], np.arange(stage.max() + 2))
    return Phase(Jobs(*(table.astype(np.int32, copy=False) for table in tables)), _stages(start))


def _stages(start: Indices) -> list[Stage]:
    return list(map(Stage, range(len(start) - 1), start.tolist(), np.diff(start).tolist()))
