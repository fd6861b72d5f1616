"""How supernodal work is cut into tiles and pieces, and in what order threads take them."""

import numpy as np

from blocksolve._jit import kernel
from blocksolve.analysis.indexing import Indices, lengths, offsets, owners, ranges
from blocksolve.analysis.supernodes import Panels
from blocksolve.backends.cpu.supernodal_factor import Tiles
from blocksolve.backends.cpu.supernodal_single import Subtrees

# A tile's workspace and the rows that it is multiplied by then fit in half of a 512 KB L2 cache.
# Most processors that stack strips have twice that cache or more, so their tiles are twice as tall.
TILE_ROWS = 192
# Subtrees are cut to this fraction of a worker's share, so that the workers finish together.
SUBTREES_PER_WORKER = 16
# A single solve sums in an order that its pieces fix, so their number cannot follow the threads'.
# A piece is worth a ticket from about 10 µs.
SOLVE_PIECES, NUMBERS_PER_PIECE = 64, 16_384
UPDATE_OVERHEAD = 1500  # an update costs as much as this many multiply-adds before it does any


def cut_tiles(panels: Panels, strip: int, stacks: bool) -> Tiles:
    rows = 2 * TILE_ROWS if stacks else TILE_ROWS
    strips, width = (panels.height + (strip - 1)) // strip, lengths(panels.first)
    reciprocals = -(-len(panels.caller_row) // strip) * strip
    panel_start = 2 * reciprocals + strip * offsets(strips.astype(np.int64) * width, np.int64)
    start = offsets((panels.height + (rows - 1)) // rows)
    room = strip * int(((np.minimum(strips, rows // strip) | 1) * width).max())
    return Tiles(panel_start, start, owners(start), rows, room)


def multiply_adds(panels: Panels) -> Indices:
    """An estimate of the work of each panel, with the updates that it receives."""
    work = np.empty(len(panels.height), np.int64)
    _estimate(panels.first, panels.height, *panels.updates, work)
    return work


def order_tiles(panels: Panels, tiles: Tiles, workers: int) -> Indices:
    """Ranges of tiles: whole subtrees, the largest first, and then single tiles, level by level."""
    if workers == 1:
        return np.array([[0, len(tiles.panel)]], np.int32)
    first, root, whole = _split_tree(panels, multiply_adds(panels), SUBTREES_PER_WORKER * workers)
    singles = ranges(tiles.start[root[whole:]], lengths(tiles.start)[root[whole:]])
    order = np.empty((whole + len(singles), 2), np.int32)
    order[:whole, 0], order[:whole, 1] = tiles.start[first[:whole]], tiles.start[root[:whole] + 1]
    order[whole:, 0], order[whole:, 1] = singles, singles + 1
    return order


def cut_subtrees(panels: Panels, panel_start: Indices, strip: int) -> Subtrees:
    stored = lengths(panel_start)
    pieces = min(SOLVE_PIECES, int(panel_start[-1] - panel_start[0]) // NUMBERS_PER_PIECE)
    first, root, whole = _split_tree(panels, stored, max(pieces, 1))
    export = np.full(len(stored), -1, np.int64)
    room = offsets(panels.height[root] + strip, np.int64)
    export[root] = room[:-1]
    return Subtrees(first, root, whole, export, int(room[-1]))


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
    """A whole subtree's turn is minus its cost, and a panel above's its level. Others have 0."""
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
    for p in range(len(height)):
        width = column[p + 1] - column[p]
        work[p] = 1 + width * width * height[p] // 2
        for u in range(start[p], start[p + 1]):
            depth, rows = column[source[u] + 1] - column[source[u]], height[source[u]] - first[u]
            work[p] += (stop[u] - first[u]) * depth * rows + UPDATE_OVERHEAD
