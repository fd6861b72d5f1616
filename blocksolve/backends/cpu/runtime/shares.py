"""How workers divide the rows of all worlds: in even shares, or in pieces.

Pieces are handed out on demand, so that a core that is late or slow takes fewer. Which worker takes
a row changes none of its bits.
"""

from typing import NamedTuple

import numpy as np

from blocksolve._runtime.jit import inline
from blocksolve.analysis.indexing import Indices
from blocksolve.backends.cpu.llvm.atomics import atomic_add

# Enough to even out the workers to a few percent, and so few that each is a long stream of memory.
PIECES_PER_WORKER = 16
_UNUSED = np.zeros(1, np.int64)


@inline
def share_of(count: int, worker: int, workers: int) -> tuple[int, int]:
    """One worker's even share of `range(count)`."""
    return count * worker // workers, count * (worker + 1) // workers


@inline
def rows_from(position: int, end: int, rows: int) -> tuple[int, int, int]:
    """The world at `position` in all worlds' rows, and its range of rows before `end`."""
    world, first = divmod(position, rows)
    return world, first, min(rows, first + end - position)


class Pieces(NamedTuple):
    rows: int
    length: int
    taken: Indices  # one number: the rows that are given out. Each worker starts with a piece.


def cut(rows: int, workers: int) -> Pieces:
    if workers == 1:
        return Pieces(rows, rows, _UNUSED)
    length = -(-rows // (workers * PIECES_PER_WORKER))
    return Pieces(rows, length, np.array([workers * length], np.int64))


@inline
def first_piece(pieces: Pieces, worker: int) -> tuple[int, int]:
    return worker * pieces.length, min((worker + 1) * pieces.length, pieces.rows)


@inline
def rest_or_next(pieces: Pieces, position: int, end: int) -> tuple[int, int]:
    """What is left of a piece, or else another. The range is empty when there is none."""
    if position < end or end == pieces.rows:
        return position, end
    position = atomic_add(pieces.taken, 0, pieces.length)
    return position, min(position + pieces.length, pieces.rows)
