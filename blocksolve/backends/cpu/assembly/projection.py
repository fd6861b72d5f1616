"""The nearest positive semidefinite matrix to each element's, with an element in each lane.

A Cholesky factorization lets semidefinite elements through. The others wait until they fill a pack,
and are then reduced to tridiagonal form, diagonalised by QL, and rebuilt from their positive
eigenvalues (Golub and Van Loan, section 8.3). A lane that has nothing to do in some step is turned
by exactly the identity, so an element's bits do not depend on which others share its pack.
"""

from typing import NamedTuple

import numpy as np

from blocksolve._runtime.jit import inline
from blocksolve.backends.cpu.llvm.spans import (
    Span,
    later,
    numbers,
    short_loop,
    vectors,
)
from blocksolve.backends.cpu.llvm.transposes import (
    RUN,
    lane_starts,
    read_lanes,
    read_run,
    write_lanes,
    write_run,
)
from blocksolve.backends.cpu.llvm.vectors import (
    Lanes,
    Vector,
    absolute,
    at_least,
    fma,
    fms,
    if_over,
    lanes_of,
    not_positive,
    not_zero,
    peak,
    sqrt,
    unit_scale,
    zero_like,
)
from blocksolve.backends.cpu.runtime.arrays import Scratch, as_input, own_row
from blocksolve.backends.cpu.runtime.scheduler import parallel
from blocksolve.backends.cpu.runtime.shares import Pieces, cut, first_piece, rest_or_next
from blocksolve.backends.cpu.runtime.threads import workers_for
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.assembly import SEMIDEFINITE_EPSILONS, SWEEPS_PER_ROW

# Several registers, since each rotation waits for the square root and the division of the last.
LANES = 16
LARGE_ROWS = (
    96  # past this, a few elements go one at a time, since empty lanes would take megabytes
)
NANOSECONDS_PER_CUBED_ROW = 0.5


class _Pack(NamedTuple):
    """A worker's vectors. Both squares are stored row after row."""

    m: int
    A: Span  # the elements, and then their projections
    Z: Span  # their factors; or their reflectors, and then an eigenvector in each row
    d: Span  # the diagonal of the tridiagonal form
    e: Span  # e[i] couples the rows i − 1 and i
    tau: Span  # the reflector of row i is I − tau[i] u uᵀ
    q: Span


class Projection:
    """See `Assembly.projection`."""

    def __init__(self, m: int, dtype: DType) -> None:
        self._m, self._epsilon = m, float(np.finfo(dtype).eps)
        self._packs = {width: Scratch((2 * m + 4) * m * width, dtype) for width in (1, LANES)}
        self._queues = Scratch(3 * LANES, np.int64)

    def __call__(self, elements: Array, out: Array) -> None:
        m, count = self._m, out.size // self._m**2
        width = 1 if m > LARGE_ROWS and count < LANES // 2 else LANES
        packs = -(-count // width)
        workers = workers_for(NANOSECONDS_PER_CUBED_ROW * count * m**3, packs)
        rows = self._packs[width].rows(workers), self._queues.rows(workers)
        arrays = as_input(elements), out.reshape(-1), *rows
        _project(workers, cut(packs, workers), m, self._epsilon, lanes_of(width), *arrays)


@parallel
def _project(
    worker: int,
    workers: int,
    pieces: Pieces,
    m: int,
    epsilon: float,
    lanes: Lanes,
    elements: Array,
    out: Array,
    packs: Array,
    queues: Array,
) -> None:
    """A worker owns the elements of the packs that it takes, and writes indefinite ones twice.

    Its row of `queues` has the element in each lane, and then those that wait to be projected.
    Spare lanes repeat an element.
    """
    area, width, chosen = m * m, len(lanes), own_row(queues, worker)
    A, queue, waiting = vectors(own_row(packs, worker), 0, lanes), later(chosen, width), 0
    d = later(A, 2 * area)
    pack = _Pack(m, A, later(A, area), d, later(d, m), later(d, 2 * m), later(d, 3 * m))
    source, target, count = numbers(elements, 0), numbers(out, 0), len(out) // area
    position, end = first_piece(pieces, worker)
    while position < end or waiting:
        projects = waiting >= width or position >= end
        live = min(width, waiting if projects else count - position * width)
        first = waiting - live if projects else position * width
        for k in range(width):
            short_loop()
            at = first + min(k, live - 1)
            chosen[k] = queue[at] if projects else at
        starts = lane_starts(chosen, area, lanes)
        _gather(source, starts, area, A)
        largest = _symmetrize(pack)
        scale = unit_scale(largest)
        if projects:
            _tridiagonalize(pack, scale, epsilon)
            _multiply_reflectors(pack)
            _rebuild(pack, _diagonalize(pack, epsilon) / scale)
            waiting -= live
        else:
            shift = SEMIDEFINITE_EPSILONS * np.sqrt(m) * epsilon
            failed = _cholesky_failures(pack, scale, shift) & ~_spoil_non_finite(pack, largest)
            for k in range(live):
                short_loop()
                queue[waiting] = chosen[k]
                waiting += failed >> k & 1
            position, end = rest_or_next(pieces, position + 1, end)
        _scatter(A, area, target, starts)


@inline
def _gather(source: Span, starts: Lanes, area: int, A: Span) -> None:
    whole = area - area % RUN
    for c in range(0, whole, RUN):
        short_loop()
        A[c], A[c + 1], A[c + 2], A[c + 3] = read_run(source, starts, c)
    if whole < area:  # a square leaves at most one
        A[whole] = read_lanes(source, starts, whole)


@inline
def _scatter(A: Span, area: int, target: Span, starts: Lanes) -> None:
    whole = area - area % RUN
    for c in range(0, whole, RUN):
        short_loop()
        write_run(target, starts, c, (A[c], A[c + 1], A[c + 2], A[c + 3]))
    if whole < area:
        write_lanes(target, starts, whole, A[whole])


@inline
def _symmetrize(pack: _Pack) -> Vector:
    """A ← (A + Aᵀ) / 2, which keeps equal mirrors and cannot overflow. Return its peak."""
    m, A = pack.m, pack.A
    largest = zero_like(A[0])
    for i in range(m):
        for j in range(i + 1):
            short_loop()
            lower = A[i * m + j]
            mean = lower + (A[j * m + i] * 0.5 - lower * 0.5)
            A[i * m + j] = A[j * m + i] = mean
            largest = peak(largest, mean)
    return largest


@inline
def _spoil_non_finite(pack: _Pack, largest: Vector) -> int:
    """Fill with NaN each element that is not finite, and return a bit for each."""
    poison = largest * 0.0
    spoiled = not_zero(poison)
    for c in range(pack.m * pack.m if spoiled else 0):
        short_loop()
        pack.A[c] = pack.A[c] + poison
    return spoiled


@inline
def _cholesky_failures(pack: _Pack, scale: Vector, shift: float) -> int:
    """A bit for each lane in which scale · A + shift · I is not positive definite."""
    m, A, L, failed = pack.m, pack.A, pack.Z, 0
    for j in range(m):
        pivot = fma(shift, A[j * m + j], scale)
        for k in range(j):
            short_loop()
            pivot = fms(pivot, L[j * m + k], L[j * m + k])
        failed |= not_positive(pivot)
        inverse = 1.0 / sqrt(pivot)
        for i in range(j + 1, m):
            total = A[i * m + j] * scale
            for k in range(j):
                short_loop()
                total = fms(total, L[i * m + k], L[j * m + k])
            L[i * m + j] = total * inverse
    return failed


@inline
def _tridiagonalize(pack: _Pack, scale: Vector, epsilon: float) -> None:
    """Reduce scale · A to `d` and `e`, from its last row up. Row i of Z keeps its reflector's u."""
    m, A, Z, d, e, tau, _ = pack
    zero, negligible = zero_like(scale), (epsilon / 4) ** 2
    for i in range(m):
        for j in range(i + 1):
            short_loop()
            Z[i * m + j] = A[i * m + j] * scale
    for i in range(m - 1, 0, -1):
        u, tail = later(Z, i * m), zero
        for j in range(i - 1):
            short_loop()
            tail = fma(tail, u[j], u[j])
        head = u[i - 1]
        norm = sqrt(fma(tail, head, head))
        image = if_over(head, 0.0, 0.0 - norm, norm)
        d[i], e[i], u[i - 1] = u[i], if_over(tail, negligible, image, head), head - image
        tau[i] = if_over(tail, negligible, 1.0 / (norm * (norm + absolute(head))), 0.0)
        _reflect_both_sides(pack, i)
    d[0], e[0], tau[0] = Z[0], zero, zero


@inline
def _reflect_both_sides(pack: _Pack, i: int) -> None:
    """B ← H B H = B − u qᵀ − q uᵀ, for row i's reflector H and the lower triangle B above it."""
    m, Z, q, u, tau = pack.m, pack.Z, pack.q, later(pack.Z, i * pack.m), pack.tau[i]
    for r in range(i):
        row, own = later(Z, r * m), u[r]
        total = row[r] * own
        for j in range(r):
            short_loop()
            entry = row[j]
            total, q[j] = fma(total, entry, u[j]), fma(q[j], entry, own)
        q[r] = total
    along = zero_like(tau)
    for r in range(i):
        short_loop()
        along = fma(along, q[r], u[r])
    along = along * tau * 0.5
    for r in range(i):
        row, own = later(Z, r * m), u[r]
        q[r] = other = fms(q[r], along, own) * tau
        for j in range(r + 1):
            short_loop()
            row[j] = fms(fms(row[j], own, q[j]), other, u[j])


@inline
def _multiply_reflectors(pack: _Pack) -> None:
    """Z ← H₁ H₂ ⋯, in place: the product grows by a row and a column as each u is used up."""
    m, Z, zero = pack.m, pack.Z, zero_like(pack.d[0])
    for i in range(m):
        u = later(Z, i * m)
        for r in range(i):
            row, along = later(Z, r * m), zero
            for j in range(i):
                short_loop()
                along = fma(along, row[j], u[j])
            along = along * pack.tau[i]
            for j in range(i):
                short_loop()
                row[j] = fms(row[j], along, u[j])
        for j in range(i):
            short_loop()
            u[j] = Z[j * m + i] = zero
        u[i] = zero + 1.0


@inline
def _diagonalize(pack: _Pack, epsilon: float) -> Vector:
    """Leave the eigenvalues in `d`. Return 1, or NaN in a lane that has not converged.

    Each lane takes Wilkinson's shift from its own first coupled rows, so none waits for another.
    """
    m, d, e = pack.m, pack.d, pack.e
    zero = norm = below = coupling = zero_like(d[0])
    for i in range(m - 1, -1, -1):
        short_loop()
        norm, below = at_least(norm, absolute(d[i]) + absolute(e[i]) + below), absolute(e[i])
    negligible, top = norm * epsilon, 0
    for _ in range(SWEEPS_PER_ROW * m):
        first, second, coupling, coupled = zero, zero + 1.0, zero, m
        for i in range(m - 1, top, -1):
            size = absolute(e[i])
            e[i] = if_over(size, negligible, e[i], 0.0)
            first = if_over(size, negligible, d[i - 1], first)
            second = if_over(size, negligible, d[i], second)
            coupling = if_over(size, negligible, e[i], coupling)
            if not_zero(e[i]):
                coupled = i
        if coupled == m:
            break
        top, gap, square = coupled - 1, (second - first) * 0.5, coupling * coupling
        root = sqrt(fma(square, gap, gap))
        _sweep(pack, top, first - square / if_over(gap, 0.0, gap + root, gap - root))
    return if_over(absolute(coupling), 0.0, np.nan, 1.0)


@inline
def _sweep(pack: _Pack, top: int, shift: Vector) -> None:
    """A QL step on the rows from `top` on. Its shift is explicit, and so passes the zeros of `e`.

    A row that is coupled to no other keeps its bits.
    """
    m, d, e = pack.m, pack.d, pack.e
    s = zero_like(shift)
    c, p = s + 1.0, d[m - 1] - shift
    for i in range(m - 1, top, -1):
        coupling, above = e[i], d[i - 1] - shift
        size, g, h = absolute(coupling), c * coupling, c * p
        r = if_over(size, 0.0, sqrt(fma(coupling * coupling, p, p)), p)
        if i < m - 1:
            e[i + 1] = s * r
        moves, inverse = size + absolute(s), 1.0 / r
        c, s = if_over(size, 0.0, p * inverse, 1.0), if_over(size, 0.0, coupling * inverse, 0.0)
        p = fms(c * above, s, g)
        d[i] = if_over(moves, 0.0, fma(h, s, fma(c * g, s, above)) + shift, d[i])
        upper, lower = later(pack.Z, (i - 1) * m), later(pack.Z, i * m)
        for j in range(m):
            short_loop()
            x, y = upper[j], lower[j]
            upper[j], lower[j] = fms(c * x, s, y), fma(c * y, s, x)
    d[top], e[top + 1] = if_over(absolute(s), 0.0, c * p + shift, d[top]), s * p


@inline
def _rebuild(pack: _Pack, scale: Vector) -> None:
    """A ← scale · Zᵀ max(d, 0) Z."""
    m, A, Z, d, _, _, q = pack
    for i in range(m):
        for k in range(m):
            short_loop()
            q[k] = at_least(d[k], 0.0) * Z[k * m + i]
        for j in range(i + 1):
            total = zero_like(scale)
            for k in range(m):
                short_loop()
                total = fma(total, q[k], Z[k * m + j])
            A[i * m + j] = A[j * m + i] = total * scale
