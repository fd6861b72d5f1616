"""Each world's own Jᵀ as right-hand sides, for a Schur complement."""

import math

from blocksolve.backends.cpu.contacts.rows import (
    Flat,
    column_at,
    flatten,
    has_good_indices,
    is_free,
    open_world,
)
from blocksolve.backends.cpu.direct.schur import NANOSECONDS_TO_CLEAR
from blocksolve.backends.cpu.llvm.spans import numbers
from blocksolve.backends.cpu.runtime.scheduler import parallel
from blocksolve.backends.cpu.runtime.shares import share_of
from blocksolve.backends.cpu.runtime.threads import workers_for
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.assembly import Contacts
from blocksolve.backends.protocols.direct import MIXING


def spread_contacts(contacts: Contacts, out: Array, mixed: Array) -> None:
    workers = workers_for(NANOSECONDS_TO_CLEAR * out.size, len(out))
    _spread_contacts(workers, flatten(contacts), out, mixed)


@parallel
def _spread_contacts(worker: int, workers: int, flat: Flat, out: Array, mixed: Array) -> None:
    """`out` is `(worlds, n, width)`, with the rows of J as columns. A worker owns whole worlds."""
    worlds, n, width = out.shape
    begin, end = share_of(worlds, worker, workers)
    for world in range(begin, end):
        own, target = open_world(flat, world), numbers(out, world * n * width)
        is_good = has_good_indices(own)
        for i in range(n * width):
            target[i] = 0 if is_good else math.nan
        for i in range(n):
            mixed[world, i] = 0 if is_good else math.nan
        for row in range(own.live if is_good else 0):
            weight = 1 + (row * MIXING - int(row * MIXING))
            for place in range(own.width):
                column = column_at(own, row, place)
                if is_free(own, column):
                    target[column * width + row] += own.J[row * own.width + place]
                    mixed[world, column] += weight * own.J[row * own.width + place]
