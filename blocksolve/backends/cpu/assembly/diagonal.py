"""The diagonal blocks of each world's own Jᵀ D J."""

import math

from blocksolve._runtime.jit import inline
from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.storage.block_rows import BlockDiagonal
from blocksolve.backends.cpu.contacts.rows import (
    Flat,
    World,
    column_at,
    flatten,
    has_good_indices,
    is_free,
    open_world,
)
from blocksolve.backends.cpu.llvm.spans import Span, numbers, short_loop
from blocksolve.backends.cpu.runtime.scheduler import parallel
from blocksolve.backends.cpu.runtime.shares import share_of
from blocksolve.backends.cpu.runtime.threads import workers_for
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.assembly import Contacts

NANOSECONDS_PER_PLACE = 1  # of the buffer, most of which is not live


def add_diagonal_blocks(
    tables: BlockDiagonal, block_of_row: Indices, contacts: Contacts, work: Array, out: Array
) -> None:
    if out.size:
        places = len(out) * (contacts.rows * contacts.width * contacts.cone + contacts.n)
        workers = workers_for(NANOSECONDS_PER_PLACE * places, len(out))
        _add_diagonal_blocks(workers, tables, block_of_row, flatten(contacts), work, out)


@parallel
def _add_diagonal_blocks(
    worker: int,
    workers: int,
    tables: BlockDiagonal,
    block_of_row: Indices,
    flat: Flat,
    work: Array,
    out: Array,
) -> None:
    """A worker owns whole worlds. Each row of D J in turn is spread out over zeros in `work`."""
    first, start = numbers(tables.first, 0), numbers(tables.start, 0)
    begin, end = share_of(len(out), worker, workers)
    for world in range(begin, end):
        own, blocks = open_world(flat, world), numbers(out, world * out.shape[1])
        weighted, is_good = numbers(work, world * flat.n), has_good_indices(own)
        for cell in range(0 if is_good else out.shape[1]):
            blocks[cell] = math.nan
        for i in range(flat.n):
            weighted[i] = 0
        for row in range(own.live if is_good else 0):
            _spread(own, row, weighted, True)
            for place in range(own.width):
                i = column_at(own, row, place)
                if is_free(own, i):
                    k, value = numbers(block_of_row, 0)[i], own.J[row * own.width + place]
                    size = first[k + 1] - first[k]
                    line = numbers(blocks, start[k] + (i - first[k]) * size)
                    for j in range(size):
                        short_loop()
                        line[j] += value * weighted[first[k] + j]
            _spread(own, row, weighted, False)


@inline
def _spread(own: World, row: int, weighted: Span, adds: bool) -> None:
    """Add a row of D J, or else put zeros in its places."""
    top = row - row % own.cone
    for other in range(top, top + own.cone):
        weight = own.d[row * own.cone + other - top]
        for place in range(own.width):
            short_loop()
            j = column_at(own, other, place)
            if is_free(own, j):
                weighted[j] = weighted[j] + weight * own.J[other * own.width + place] if adds else 0
