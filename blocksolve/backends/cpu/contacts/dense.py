"""One dense island: Lᵀ D L from its last row to its first, a *panel* of four rows at a time.

That order takes a tree's leaves first, so most of its zeros stay, and each 4×4 tile of them saves
its updates. A stored row holds L up to its diagonal, and then zeros to the end of that tile.
"""

import math
from typing import NamedTuple

from blocksolve._runtime.jit import index, inline
from blocksolve.backends.cpu.contacts.rows import QUAD, prefetch_range
from blocksolve.backends.cpu.direct.work import (
    Work,
    add_row,
    judge,
    no_evidence,
    passes,
    perturb_pivot,
)
from blocksolve.backends.cpu.llvm.spans import Span, numbers, short_loop, vectors
from blocksolve.backends.cpu.llvm.vectors import fma, fms, fold, keep, lane, not_zero, zero_like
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
def padded(size: int) -> int:
    """The rows of whole panels."""
    return (size + 3) & -4


@inline
def prefetch_factor(island: Island) -> None:
    """Its rows are far apart, and each would otherwise be a wait for memory."""
    for k in range(1, island.size):
        prefetch_range(numbers(island.rows, island.dofs[k] * island.length), index(0), k)


@inline
def factor(island: Island, H: Span, tiles: Span, work: Work) -> None:
    """H is `padded` with zeros, and has the lower triangle. It and `tiles` are workspace."""
    stride = padded(island.size)
    for k in range(island.size):
        short_loop()
        island.diagonal[island.dofs[k]] = H[k * stride + k]
    for top in range(stride - 4, -1, -4):
        # The panel's rows of H become those of D L, and its stored rows those of L.
        H0, H1 = numbers(H, top * stride), numbers(H, (top + 1) * stride)
        H2, H3 = numbers(H, (top + 2) * stride), numbers(H, (top + 3) * stride)
        U0, U1 = vectors(H0, 0, QUAD), vectors(H1, 0, QUAD)
        U2, U3 = vectors(H2, 0, QUAD), vectors(H3, 0, QUAD)
        L0, L1 = _row(island, top, U0), _row(island, top + 1, U1)
        L2, L3 = _row(island, top + 2, U2), _row(island, top + 3, U3)
        corner = top >> 2
        u0, u1, u2, u3 = U0[corner], U1[corner], U2[corner], U3[corner]
        i3 = _invert(island, top + 3, lane(u3, 3), work)
        l30, l31, l32 = lane(u3, 0) * i3, lane(u3, 1) * i3, lane(u3, 2) * i3
        u0, u1, u2 = fms(u0, u3, l30), fms(u1, u3, l31), fms(u2, u3, l32)
        i2 = _invert(island, top + 2, lane(u2, 2), work)
        l20, l21 = lane(u2, 0) * i2, lane(u2, 1) * i2
        u0, u1 = fms(u0, u2, l20), fms(u1, u2, l21)
        i1 = _invert(island, top + 1, lane(u1, 1), work)
        l10 = lane(u1, 0) * i1
        i0 = _invert(island, top, lane(fms(u0, u1, l10), 0), work)
        L0[corner], L1[corner] = zero_like(u0), keep(u1 * i1, 0, 1)
        L2[corner], L3[corner] = keep(u2 * i2, 0, 2), keep(u3 * i3, 0, 3)

        count = index(0)  # of the panel's `tiles` that are not zero
        for v in range(corner - 1, -1, -1):
            u3 = U3[v]
            u2 = fms(U2[v], u3, l32)
            u1 = fms(fms(U1[v], u3, l31), u2, l21)
            u0 = fms(fms(fms(U0[v], u3, l30), u2, l20), u1, l10)
            w0, w1, w2, w3 = u0 * i0, u1 * i1, u2 * i2, u3 * i3
            L0[v], L1[v], L2[v], L3[v] = w0, w1, w2, w3
            if not not_zero(w0) | not_zero(w1) | not_zero(w2) | not_zero(w3):
                continue
            U0[v], U1[v], U2[v], tiles[count], count = u0, u1, u2, 4 * v, count + 1
            for t in range(count):
                short_loop()
                first = tiles[t]
                for j in range(4):
                    i = first + j
                    target = vectors(H, i * stride, QUAD)
                    total = fms(fms(target[v], w3, H3[i]), w2, H2[i])
                    target[v] = fms(fms(total, w1, H1[i]), w0, H0[i])


@inline
def _row(island: Island, k: int, otherwise: Span) -> Span:
    """A stored row, unless it is padding."""
    if k >= island.size:
        return otherwise
    return vectors(island.rows, island.dofs[k] * island.length, QUAD)


@inline
def _invert(island: Island, k: int, pivot: float, work: Work) -> float:
    """Test and store a pivot. One that is not positive gives 0, which zeroes its row of L."""
    zero, one = type(pivot)(0), type(pivot)(1)
    if k >= island.size:
        return zero
    dof = island.dofs[k]
    island.pivots[dof] = pivot
    if passes(pivot, island.diagonal[dof], work):
        return one / pivot
    island.pivots[dof] = perturb_pivot(work, island.world, dof, pivot, island.diagonal[dof])
    return one / island.pivots[dof] if pivot > 0 else zero


@inline
def solve(island: Island, column: int, x: Span, work: Work) -> None:
    """One column of `work.b` to `work.x`. `x` is workspace, with a panel's margin."""
    at, size, dofs = island.world * work.n * work.columns + column, island.size, island.dofs
    b, out, wide = numbers(work.b, at), numbers(work.x, at), vectors(x, 0, QUAD)
    wide[size >> 2] = zero = zero_like(wide[0])
    for k in range(size):
        short_loop()
        x[k] = b[dofs[k] * work.columns]
    for top in range(-1 if work.operation == UPPER_HALF else padded(size) - 4, -1, -4):
        (L0, L1, L2, L3), corner = _panel(island, top), top >> 2
        known = fms(wide[corner], L3[corner], x[top + 3])
        known = fms(known, L2[corner], lane(known, 2))
        wide[corner] = known = fms(known, L1[corner], lane(known, 1))
        for v in range(corner - 1, -1, -1):
            short_loop()
            total = fms(fms(wide[v], L3[v], lane(known, 3)), L2[v], lane(known, 2))
            wide[v] = fms(fms(total, L1[v], lane(known, 1)), L0[v], lane(known, 0))
    for k in range(size):
        short_loop()
        pivot = island.pivots[dofs[k]]
        x[k] /= math.sqrt(pivot) if work.operation >= LOWER_HALF else pivot
    for top in range(0, 0 if work.operation == LOWER_HALF else size, 4):
        (L0, L1, L2, L3), corner = _panel(island, top), top >> 2
        s0 = s1 = s2 = s3 = zero
        for v in range(corner):
            short_loop()
            s0, s1 = fma(s0, L0[v], wide[v]), fma(s1, L1[v], wide[v])
            s2, s3 = fma(s2, L2[v], wide[v]), fma(s3, L3[v], wide[v])
        l1, l2, l3 = numbers(L1, top), numbers(L2, top), numbers(L3, top)
        x[top] = x0 = x[top] - fold(s0)
        x[top + 1] = x1 = x[top + 1] - fold(s1) - l1[0] * x0
        x[top + 2] = x2 = x[top + 2] - fold(s2) - l2[0] * x0 - l2[1] * x1
        x[top + 3] = x[top + 3] - fold(s3) - l3[0] * x0 - l3[1] * x1 - l3[2] * x2
    evidence = no_evidence()
    for k in range(size):
        short_loop()
        evidence = add_row(evidence, island.diagonal[dofs[k]], x[k], b[dofs[k] * work.columns])
        out[dofs[k] * work.columns] = x[k]
    if work.rcond:
        judge(work, island.world, dofs[0], evidence)


@inline
def _panel(island: Island, top: int) -> tuple[Span, Span, Span, Span]:
    """Its stored rows. Padding repeats the first, which is zero in its own tile."""
    first = vectors(island.rows, island.dofs[top] * island.length, QUAD)
    second, third = _row(island, top + 1, first), _row(island, top + 2, first)
    return first, second, third, _row(island, top + 3, first)
