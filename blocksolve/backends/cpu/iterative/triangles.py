"""The layout of an incomplete factor, and the order in which threads go through its rows.

A block row has one owner, which reads only rows that are finished, so any order that respects the
levels gives the bits of the sequential one. A thread with a world to itself takes its rows in their
natural order. Threads that share a world take pieces of each level by ticket, and start a piece
when the count of finished turns shows that all earlier levels are done.

L and U are stored apart, each in the order of its sweep, so that a sweep streams through just what
it needs. A block lies column after column: its product is then a sum of vectors.
"""

from typing import NamedTuple

import numpy as np

from blocksolve._runtime.jit import inline
from blocksolve.analysis.indexing import Indices, group_by, offsets
from blocksolve.analysis.jit import kernel
from blocksolve.analysis.storage.block_rows import BlockRows
from blocksolve.backends.cpu.llvm.atomics import atomic_add
from blocksolve.backends.cpu.llvm.spans import numbers, short_loop
from blocksolve.backends.cpu.llvm.vectors import Lanes
from blocksolve.backends.cpu.runtime.arrays import own_row
from blocksolve.backends.cpu.runtime.scheduler import wait_for

# A piece of a level has about this many values: some microseconds, beside a wait of a tenth of one.
PIECE_VALUES = 8192
# Threads share a world only if its runs have this many values each. Otherwise jumping between them
# costs more than a second core gains.
LEAST_RUN = 256


class Order(NamedTuple):
    """Runs of turns, in pieces. No run is in both sweeps."""

    runs: Indices  # rows of a first turn and a stop
    start: Indices  # by piece, into the runs
    needs: Indices  # by piece: how many turns must be finished first


class Orders(NamedTuple):
    factoring: Order  # the turns of the forward sweep alone
    sweeping: Order
    width: int  # how many threads can work on one world


class Triangles(NamedTuple):
    """The off-diagonal blocks. Of n rows, row i has its L at turn i, and its U at turn 2n − 1 − i.

    In both, the block that is next to the diagonal comes last, since its y is the last to be known.
    """

    start: Indices  # by turn
    columns: Indices


class Shape(NamedTuple):
    """What kernels know of a block when they are compiled."""

    size: Lanes  # none for a large one
    vector: Lanes  # a whole column, or for a large block an even part of one


@kernel
def split(rows: BlockRows, triangles: Triangles) -> None:
    """Fill L from the front, and U from the back."""
    count, front, back = len(rows.diagonal), 0, len(triangles.columns)
    for i in range(count):
        triangles.start[i], triangles.start[2 * count - i] = front, back
        for e in range(rows.start[i], rows.diagonal[i]):
            triangles.columns[front] = rows.columns[e]
            front += 1
        for e in range(rows.diagonal[i] + 1, rows.start[i + 1]):
            back -= 1
            triangles.columns[back] = rows.columns[e]
    triangles.start[count] = front


def natural_orders(count: int) -> Orders:
    runs, needs = np.array([[0, count], [count, 2 * count]], np.int32), np.zeros(1, np.int32)
    factoring, sweeping = (Order(runs, np.array([0, k], np.int32), needs) for k in (1, 2))
    return Orders(factoring, sweeping, width=1)


def shared_orders(triangles: Triangles, values: int) -> Orders:
    """Pieces that are made of whole runs of one level. There is at least one row."""
    count = len(triangles.start) // 2
    piece_rows = max(1, PIECE_VALUES * count // values)
    run_start, level = np.empty(2 * count + 1, np.int32), np.empty(2 * count, np.int32)
    run_start = run_start[: _find_runs(triangles, piece_rows, run_start, level) + 1]
    run_level = level[run_start[:-1]]
    level_start, by_level = group_by(run_level, int(run_level.max()) + 1)

    runs = np.column_stack([run_start[by_level], run_start[by_level + 1]])
    position = offsets(runs[:, 1] - runs[:, 0])
    needs = position[level_start[run_level[by_level]]]
    piece = (position[:-1] - needs) // piece_rows
    opens = np.append(True, (np.diff(piece) != 0) | (np.diff(needs) != 0))
    start, needs = np.flatnonzero(np.append(opens, True)).astype(np.int32), needs[opens]
    forward = np.searchsorted(needs, count)
    factoring = Order(runs, start[: forward + 1], needs[:forward])
    width = len(needs) // (len(level_start) - 1) if 2 * values >= LEAST_RUN * len(runs) else 1
    return Orders(factoring, Order(runs, start, needs), width)


@kernel
def _find_runs(triangles: Triangles, longest: int, run_start: Indices, level: Indices) -> int:
    """Cut the turns into runs, give each turn its run's level, and count the runs.

    Turns that each need a recent one among them form a chain, such as a plane of a grid. Levels
    of its runs read memory in long stretches, where levels of rows would jump at every row. A
    chain is cut into several runs, so that the next one can start before it ends.
    """
    count, runs, chain, first = len(level) // 2, 0, 0, 0
    depth = deepest = floor = 0
    for turn in range(2 * count):
        begin, end = triangles.start[turn], triangles.start[turn + 1]
        origin, sign = (0, 1) if turn < count else (2 * count - 1, -1)  # from a column to its turn
        if begin == end or origin + sign * triangles.columns[end - 1] < max(chain, turn - longest):
            chain = turn
        if chain == turn or turn - first == longest:
            for earlier in range(first, turn):
                level[earlier] = depth
            deepest = max(deepest, depth)
            floor = deepest + 1 if turn == count else floor
            run_start[runs], runs, first, depth = turn, runs + 1, turn, floor
        for e in range(begin, end):
            needed = origin + sign * triangles.columns[e]
            if needed >= first:
                break
            depth = max(depth, level[needed] + 1)
    for earlier in range(first, 2 * count):
        level[earlier] = depth
    run_start[runs] = 2 * count
    return runs


@inline
def take_piece(order: Order, board: Indices, counters: Indices) -> tuple[int, int, int]:
    """The next piece's world, or -1, and its range of runs, once it can start."""
    worlds = len(counters) - 1
    world, piece = divmod(atomic_add(counters, worlds, 1), len(order.needs))
    if world >= worlds:
        return -1, 0, 0
    wait_for(board, counters, world, order.needs[piece])
    return world, numbers(order.start, piece)[0], numbers(order.start, piece)[1]


@inline
def finish_piece(order: Order, counters: Indices, world: int, first: int, stop: int) -> None:
    turns = 0
    for run in range(first, stop):
        short_loop()
        turns += own_row(order.runs, run)[1] - own_row(order.runs, run)[0]
    atomic_add(counters, world, turns)
