"""The checks that a Krylov solver makes of its matrix: is it symmetric, and has it changed?

`direct/checks.py` applies the same tolerance to a plan's slots. The check here needs no plan, and
one index for each block where that one needs two for each entry.
"""

import math

import numpy as np

from blocksolve._runtime.jit import inline, kernel
from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.storage.block_rows import BlockRows
from blocksolve.backends.cpu.direct.checks import allowed_gap
from blocksolve.backends.cpu.llvm.spans import Span, numbers
from blocksolve.backends.cpu.llvm.vectors import Lanes
from blocksolve.backends.cpu.runtime.arrays import as_input
from blocksolve.backends.cpu.runtime.matvec import unrolled
from blocksolve.backends.cpu.runtime.scheduler import parallel
from blocksolve.backends.cpu.runtime.shares import rows_from, share_of
from blocksolve.backends.cpu.runtime.threads import workers_for
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import MIRROR_EPSILONS

NANOSECONDS_PER_VALUE = 1.0


def find_asymmetry(rows: BlockRows, mirror: Indices, values: Array, found: Array) -> None:
    found.fill(0)
    workers = workers_for(NANOSECONDS_PER_VALUE * values.size, len(found) * len(rows.diagonal))
    tolerance = MIRROR_EPSILONS * float(np.finfo(values.dtype).eps)
    lanes = unrolled(rows.size)
    _find_asymmetry(workers, rows, mirror, as_input(values), found, tolerance, lanes)


@parallel
def _find_asymmetry(
    worker: int,
    workers: int,
    rows: BlockRows,
    mirror: Indices,
    values: Array,
    found: Indices,
    tolerance: float,
    lanes: Lanes,
) -> None:
    """Workers share out all worlds' block rows. Any may mark a world, and all write the same 1."""
    size = len(lanes) or rows.size
    count, area = len(rows.diagonal), size * size
    start, diagonal = numbers(rows.start, 0), numbers(rows.diagonal, 0)
    position, end = share_of(len(found) * count, worker, workers)
    while position < end:
        world, first, stop = rows_from(position, end, count)
        A, position = numbers(values, world * len(mirror) * area), position + stop - first
        for i in range(first, stop):
            for e in range(start[i], start[i + 1] if found[world] == 0 else 0):
                block, other = numbers(A, e * area), numbers(mirror, e)[0]
                if other > e or (
                    other >= 0 and _are_transposes(block, numbers(A, other * area), size)
                ):
                    continue
                for r in range(size):
                    for c in range(size):
                        mirrored = A[other * area + c * size + r] if other >= 0 else 0.0
                        entry = block[r * size + c]
                        gap = abs(entry - mirrored)
                        if tolerance * min(abs(entry), abs(mirrored)) < gap < math.inf:
                            own = A[diagonal[i] * area + r * (size + 1)]
                            far = A[diagonal[rows.columns[e]] * area + c * (size + 1)]
                            if gap > allowed_gap(abs(own), abs(far), tolerance):
                                found[world] = 1


@inline
def _are_transposes(block: Span, mirror: Span, size: int) -> bool:
    """Whether one is exactly the other's transpose, which takes no branch to see."""
    equal = True
    for r in range(size):
        for c in range(size):
            equal &= block[r * size + c] == mirror[c * size + r]
    return equal


def find_difference(array: Array, copy: Array, found: Array) -> None:
    _find_difference(as_input(array), as_input(copy), found)


@kernel
def _find_difference(array: Array, copy: Array, found: Indices) -> None:
    """Two flat arrays, on the calling thread."""
    differs = False
    for i in range(len(array)):
        differs |= array[i] != copy[i]
    found[0] |= differs
