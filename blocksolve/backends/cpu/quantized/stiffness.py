"""Whether a world is too stiff to iterate on in integers."""

from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.storage.block_rows import BlockRows
from blocksolve.backends.cpu.llvm.spans import numbers
from blocksolve.backends.cpu.runtime.arrays import as_input
from blocksolve.backends.cpu.runtime.scheduler import parallel
from blocksolve.backends.cpu.runtime.shares import share_of
from blocksolve.backends.cpu.runtime.threads import workers_for
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.iterative import SAMPLED_ROWS

NANOSECONDS_PER_VALUE = 0.5


def find_stiff(
    rows: BlockRows, values: Array, asymmetric: Array, mass: float, share: float, stiff: Array
) -> None:
    workers = workers_for(NANOSECONDS_PER_VALUE * values.size, len(stiff))
    _find_stiff(workers, rows, as_input(values), asymmetric, mass, share, stiff)


@parallel
def _find_stiff(
    worker: int,
    workers: int,
    rows: BlockRows,
    values: Array,
    asymmetric: Indices,
    mass: float,
    share: float,
    stiff: Array,
) -> None:
    """A worker owns whole worlds of `stiff`."""
    size, area, count = rows.size, rows.size**2, len(rows.diagonal)
    begin, end = share_of(len(stiff), worker, workers)
    for world in range(begin, end):
        light = sampled = 0
        for i in range(0, 0 if asymmetric[world] else count, (count - 1) // SAMPLED_ROWS + 1):
            for r in range(size):
                A, total = numbers(values, world * len(rows.columns) * area + r * (size + 1)), 0.0
                for e in range(rows.start[i], rows.start[i + 1]):
                    total += A[e * area]
                light += abs(total) < mass * abs(A[rows.diagonal[i] * area])
            sampled += size
        stiff[world] = light > share * sampled
