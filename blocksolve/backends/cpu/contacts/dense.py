"""One dense island: Lᵀ D L from its last row to its first, with a vector along each row.

That order takes a tree's leaves first, so most of its zeros stay, and each saves an update. A row
holds L D up to its diagonal, and then zeros to the end of its last vector.
"""

import math
from typing import NamedTuple

from blocksolve._runtime.jit import index, inline
from blocksolve.backends.cpu.contacts.rows import prefetch_range
from blocksolve.backends.cpu.direct.work import (
    Work,
    add_row,
    judge,
    no_evidence,
    passes,
    perturb_pivot,
)
from blocksolve.backends.cpu.llvm.spans import Span, numbers, short_loop, vectors
from blocksolve.backends.cpu.llvm.vectors import Lanes, fma, fms, fold, keep, zero_like
from blocksolve.backends.protocols.direct import LOWER_HALF, UPPER_HALF


class Island(NamedTuple):
    world: int
    size: int
    dofs: Span  # rising
    # By dof.
    diagonal: Span
    pivots: Span
    rows: Span
    length: int  # of each of those rows


@inline
def prefetch_factor(island: Island) -> None:
    """Its rows are far apart, and each would otherwise be a wait for memory."""
    for k in range(1, island.size):
        prefetch_range(numbers(island.rows, island.dofs[k] * island.length), index(0), k)


@inline
def factor(island: Island, H: Span, stride: int, work: Work, lanes: Lanes) -> None:
    """H has the lower triangle, with this `stride` between its rows. It is overwritten."""
    width = len(lanes)
    for k in range(island.size):
        short_loop()
        island.diagonal[island.dofs[k]] = H[k * stride + k]
    for k in range(island.size - 1, -1, -1):
        dof, row, source = island.dofs[k], numbers(H, k * stride), vectors(H, k * stride, lanes)
        pivot, stop = row[k], k
        if not passes(pivot, island.diagonal[dof], work):
            stop = k if pivot > 0 else 0  # one that is not positive zeroes the rest
            row[k] = perturb_pivot(work, island.world, dof, pivot, island.diagonal[dof])
        island.pivots[dof], inverse = row[k], 1 / row[k]
        kept = vectors(island.rows, dof * island.length, lanes)
        for v in range((k + width - 1) // width):
            short_loop()
            kept[v] = keep(source[v], 0, stop - v * width)
        for i in range(stop):
            if row[i] != 0:
                target, multiple = vectors(H, i * stride, lanes), row[i] * inverse
                for v in range(i // width + 1):
                    short_loop()
                    target[v] = fms(target[v], source[v], multiple)


@inline
def solve(island: Island, column: int, x: Span, work: Work, lanes: Lanes) -> None:
    """One column of `work.b` to `work.x`. `x` is workspace, with a vector's margin."""
    at, width, size = island.world * work.n * work.columns + column, len(lanes), island.size
    b, out, dofs, wide = numbers(work.b, at), numbers(work.x, at), island.dofs, vectors(x, 0, lanes)
    wide[size // width] = zero_like(wide[0])
    for k in range(size):
        short_loop()
        x[k] = b[dofs[k] * work.columns]
        if work.operation == UPPER_HALF:
            x[k] *= math.sqrt(island.pivots[dofs[k]])
    for k in range(0 if work.operation == UPPER_HALF else size - 1, 0, -1):
        row, known = vectors(island.rows, dofs[k] * island.length, lanes), x[k]
        multiple = known * (1 / island.pivots[dofs[k]])  # the division does not wait for x
        for v in range((k + width - 1) // width if known else 0):
            short_loop()
            wide[v] = fms(wide[v], row[v], multiple)
    for k in range(size):
        row, sums = vectors(island.rows, dofs[k] * island.length, lanes), zero_like(wide[0])
        if work.operation == LOWER_HALF:
            x[k] /= math.sqrt(island.pivots[dofs[k]])
            continue
        for v in range((k + width - 1) // width):
            short_loop()
            sums = fma(sums, row[v], wide[v])
        x[k] = (x[k] - fold(sums)) * (1 / island.pivots[dofs[k]])
    evidence = no_evidence()
    for k in range(size):
        short_loop()
        evidence = add_row(evidence, island.diagonal[dofs[k]], x[k], b[dofs[k] * work.columns])
        out[dofs[k] * work.columns] = x[k]
    if work.rcond:
        judge(work, island.world, dofs[0], evidence)
