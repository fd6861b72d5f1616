"""The order in which threads take the rows of a triangular sweep."""

from typing import NamedTuple

import numpy as np

from blocksolve._jit import kernel
from blocksolve.analysis.block_rows import BlockRows
from blocksolve.analysis.indexing import Indices, arange, group_by, offsets, ranges

# Adjacent rows that each need the one before form a *run*, such as a line of a grid. Levels of
# runs read memory in long stretches, where levels of rows would jump at every row. Runs are cut
# at this length, so that the next line can start before this one ends.
LONGEST_RUN = 64
# A piece of a level has about this many values: some microseconds, beside a wait of a tenth of one.
PIECE_VALUES = 8192


class Order(NamedTuple):
    """The rows of a sweep, in pieces."""

    rows: Indices
    start: Indices  # by piece
    needs: Indices  # by piece: how many rows must be finished first


def natural_order(count: int, forward: bool) -> Order:
    rows = arange(count) if forward else arange(count)[::-1].copy()
    return Order(rows, np.array([0, count], np.int32), np.zeros(1, np.int32))


def shared_order(rows: BlockRows, forward: bool) -> Order:
    """Pieces that are made of whole runs of one level. There is at least one row."""
    count = len(rows.diagonal)
    turns = natural_order(count, forward).rows
    run_start, level = np.empty(count + 1, np.int32), np.zeros(count, np.int32)
    run_start = run_start[: _find_runs(rows, turns, run_start, level) + 1]
    run_level = level[turns[run_start[:-1]]]
    level_start, runs = group_by(run_level, int(run_level.max()) + 1)

    lengths = np.diff(run_start)[runs]
    position = offsets(lengths)
    needs = position[level_start[run_level[runs]]]
    piece_rows = max(1, PIECE_VALUES * count // (len(rows.columns) * rows.size**2))
    piece = (position[:-1] - needs) // piece_rows
    opens = np.append(True, (np.diff(piece) != 0) | (np.diff(needs) != 0))
    start = np.append(position[:-1][opens], position[-1])
    return Order(turns[ranges(run_start[runs], lengths)], start, needs[opens])


@kernel
def _find_runs(rows: BlockRows, turns: Indices, run_start: Indices, level: Indices) -> int:
    """Cut the turns into runs, give each row its run's level, and count the runs."""
    runs, sign = 0, 1 if turns[0] == 0 else -1
    for turn in range(len(turns)):
        i = turns[turn]
        beside = rows.diagonal[i] - sign
        follows = rows.start[i] <= beside < rows.start[i + 1] and rows.columns[beside] == i - sign
        if not follows or turn - run_start[runs - 1] == LONGEST_RUN:
            run_start[runs] = turn
            runs += 1
    run_start[runs] = len(turns)
    for run in range(runs):
        first, depth = turns[run_start[run]], 0
        for turn in range(run_start[run], run_start[run + 1]):
            for e in range(rows.start[turns[turn]], rows.start[turns[turn] + 1]):
                if sign * rows.columns[e] < sign * first:
                    depth = max(depth, level[rows.columns[e]] + 1)
        for turn in range(run_start[run], run_start[run + 1]):
            level[turns[turn]] = depth
    return runs
