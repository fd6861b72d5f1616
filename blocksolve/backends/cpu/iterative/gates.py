"""Gates, for operators whose own kernels can only leave out whole worlds."""

from blocksolve.backends.cpu.runtime.arrays import as_input
from blocksolve.backends.cpu.runtime.matvec import Vectors, as_vectors, open_system, store
from blocksolve.backends.cpu.runtime.scheduler import parallel
from blocksolve.backends.cpu.runtime.shares import rows_from, share_of
from blocksolve.backends.cpu.runtime.threads import workers_for
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.iterative import Matvec

NANOSECONDS_TO_COPY = 0.5


def find_open_worlds(gate: Array, where: Array) -> None:
    _find_open_worlds(1, as_input(gate), where)


def copy_systems(matvec: Matvec) -> None:
    if size := matvec.y.size:
        _copy_systems(workers_for(NANOSECONDS_TO_COPY * size, size), as_vectors(matvec))


@parallel
def _find_open_worlds(worker: int, workers: int, gate: Array, where: Array) -> None:
    """A worker owns a range of `where`."""
    first, stop = share_of(len(where), worker, workers)
    for world in range(first, stop):
        columns, is_open = len(gate) // len(where), False
        for column in range(columns):
            is_open |= gate[world * columns + column] != 0
        where[world] = is_open


@parallel
def _copy_systems(worker: int, workers: int, v: Vectors) -> None:
    """Workers share out all worlds' rows of y."""
    rows = len(v.y) // (v.worlds * v.columns)
    position, end = share_of(v.worlds * rows, worker, workers)
    while position < end:
        world, first, stop = rows_from(position, end, rows)
        for column in range(v.columns):
            system = open_system(v, world, column)
            for i in range(first, stop if system.gate else first):
                store(system, i, system.x[i * system.stride])
        position += stop - first
