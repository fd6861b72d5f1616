"""From a level's matrix to the Â and the weight that its smoother needs."""

import math
from typing import NamedTuple

import numpy as np

from blocksolve._runtime.jit import inline, kernel
from blocksolve.analysis.indexing import Indices, scramble
from blocksolve.analysis.storage.conversion import Product
from blocksolve.backends.cpu.llvm.atomics import atomic_min
from blocksolve.backends.cpu.llvm.floats import convert
from blocksolve.backends.cpu.llvm.spans import Span, numbers, read_strided, vectors
from blocksolve.backends.cpu.llvm.vectors import Lanes, Vector, fma, lane, lanes_of, not_zero, splat
from blocksolve.backends.cpu.multigrid.cycle import optional
from blocksolve.backends.cpu.runtime.arrays import as_input
from blocksolve.backends.cpu.runtime.scheduler import parallel
from blocksolve.backends.cpu.runtime.shares import rows_from, share_of
from blocksolve.backends.cpu.runtime.threads import workers_for
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.multigrid import (
    BISECTIONS,
    EIGENVALUE_MARGIN,
    LANCZOS_STEPS,
    LEAST_PIVOT,
    Exact,
    Modes,
)

NANOSECONDS_PER_ENTRY = 2
_NO_FLOAT32, _NO_FLOAT64 = np.empty(0, np.float32), np.empty(0)


class Level(NamedTuple):
    """An `Exact`, with the size that its kernels are specialised on."""

    start: Indices
    columns: Indices
    mirror: Indices
    values: Array
    size: Lanes
    nodes: int
    worlds: int


def as_level(A: Exact) -> Level:
    tables = as_input(A.start), as_input(A.columns), A.mirror
    return Level(*tables, A.values.ravel(), lanes_of(A.size), A.nodes, A.worlds)


def workers_on(A: Exact) -> int:
    return workers_for(NANOSECONDS_PER_ENTRY * A.values.size, A.worlds * A.nodes)


@inline
def blocks_of(A: Level, values: Array, world: int) -> Span:
    """A world's part of an array like A's values."""
    return numbers(values, world * len(A.columns) * len(A.size) * len(A.size))


def load(rows: Product, values: Array, A: Exact) -> None:
    tables = as_input(rows.start), as_input(rows.columns), rows.slots
    _load(workers_on(A), *tables, as_input(values), as_level(A))


def factor_diagonal(
    A: Exact,
    shift: float,
    inverse: Array,
    modes: Modes,
    scaled: Array | None,
    lowest: Array,
    blame: int,
) -> None:
    modes = modes._replace(given=optional(modes.given))
    results = inverse.ravel(), _NO_FLOAT64 if scaled is None else scaled.ravel()
    level = as_level(A)._replace(values=as_input(A.values))
    _factor_diagonal(workers_on(A), level, shift, modes, *results, lowest, blame)


def scale(
    A: Exact,
    source: Array,
    inverse: Array,
    diagonal: float,
    lowest: Array,
    blame: int,
    rounded: Array | None,
) -> None:
    arrays = as_input(source), inverse.ravel(), _NO_FLOAT32 if rounded is None else rounded
    _scale(workers_on(A), as_level(A), *arrays, diagonal, lowest, blame)


def quantize(rounded: Array, integers: Array) -> None:
    largest = np.float32(np.iinfo(integers.dtype).max)
    _quantize(workers_for(rounded.size / 2, rounded.size), rounded, largest, integers)


def lanczos(step: int, v: Array, image: Array, last: Array, sums: Array) -> None:
    workers = workers_for(2 * v.size, len(sums) * sums.shape[-1])
    if step >= 0:
        _measure(workers, step, v.ravel(), image.ravel(), sums)
    if step < LANCZOS_STEPS - 1:
        _advance(workers, step, v.ravel(), image.ravel(), last.ravel(), sums)


@parallel
def _load(
    worker: int,
    workers: int,
    start: Indices,
    indices: Indices,
    slots: Indices | None,
    values: Array,
    A: Level,
) -> None:
    """A worker owns a range of all worlds' nodes. A cursor follows each row, if that is sorted."""
    size, pointer, index = len(A.size), numbers(start, 0), numbers(indices, 0)
    first_block, node_of = numbers(A.start, 0), numbers(A.columns, 0)
    for job in range(*share_of(A.worlds * A.nodes, worker, workers)):
        world, i = divmod(job, A.nodes)
        source, out = (
            numbers(values, len(values) // A.worlds * world),
            blocks_of(A, A.values, world),
        )
        for at in range(first_block[i] * size * size, first_block[i + 1] * size * size):
            out[at] = 0
        for r in range(size):
            cursor = first_block[i]
            for e in range(pointer[i * size + r], pointer[i * size + r + 1]):
                j = np.intp(np.uint32(index[e]) // np.uint32(size))
                if j < node_of[cursor]:
                    cursor = first_block[i]
                while node_of[cursor] < j:
                    cursor += 1
                entry = source[e] if slots is None else source[numbers(slots, 0)[e]]
                out[(cursor * size + r - j) * size + index[e]] += entry


@parallel
def _factor_diagonal(
    worker: int,
    workers: int,
    A: Level,
    shift: float,
    modes: Modes,
    inverse: Array,
    scaled: Array,
    lowest: Indices,
    blame: int,
) -> None:
    """A worker owns a range of all worlds' nodes. Each L is found where its inverse then goes."""
    size, start, columns = len(A.size), numbers(A.start, 0), numbers(A.columns, 0)
    position, end = share_of(A.worlds * A.nodes, worker, workers)
    while position < end:
        world, first, stop = rows_from(position, end, A.nodes)
        blocks, given = blocks_of(A, A.values, world), numbers(modes.given, world * modes.stride)
        for i in range(first, stop):
            e, node = start[i], world * A.nodes + i
            while columns[e] < i:
                e += 1
            L = numbers(inverse, node * size * size)
            failed = _cholesky(numbers(blocks, e * size * size), shift, L, A.size)
            if failed < size:
                atomic_min(lowest, world, max(i * size + failed, blame))
            for c in range(modes.width if len(scaled) else 0):
                for r in range(size):
                    total = 0.0
                    for m in range(r, size):
                        total += L[m * size + r] * _mode(modes, given, A.size, i, m, c)
                    numbers(scaled, node * size * modes.width)[r * modes.width + c] = total
            _invert_lower(L, A.size)
        position += stop - first


@inline
def _cholesky(block: Span, shift: float, L: Span, lanes: Lanes) -> int:
    """Factor the symmetric part of a block. Return the first row that fails, or else the size."""
    size = failed = len(lanes)
    for r in range(size):
        for c in range(r + 1):
            entry = 0.5 * block[r * size + c] + 0.5 * block[c * size + r]
            rest = entry + shift * (1 + entry) if c == r else entry
            for m in range(c):
                rest -= L[r * size + m] * L[c * size + m]
            if c == r and not LEAST_PIVOT * abs(entry) < rest < math.inf:
                failed, rest = min(failed, r), math.nan
            L[c * size + r] = 0
            L[r * size + c] = math.sqrt(rest) if c == r else rest / L[c * size + c]
    return failed


@inline
def _invert_lower(L: Span, lanes: Lanes) -> None:
    size = len(lanes)
    for r in range(size):
        reciprocal = 1 / L[r * size + r]
        for c in range(r):
            total = 0.0
            for m in range(c, r):
                total -= L[r * size + m] * L[m * size + c]
            L[r * size + c] = total * reciprocal
        L[r * size + r] = reciprocal


@inline
def _mode(modes: Modes, given: Span, lanes: Lanes, node: int, r: int, c: int) -> float:
    """Mode c in a node's row r. Rotation k turns axis k towards the next."""
    size = len(lanes)
    if len(modes.given) and not modes.rigid:
        return given[(node * size + r) * modes.width + c]
    if c < size:
        return 1.0 if r == c else 0.0
    axis, towards = c - size, (c + 1) % size
    if r == axis:
        return -given[node * size + towards]
    return given[node * size + axis] if r == towards else 0.0


@parallel
def _scale(
    worker: int,
    workers: int,
    A: Level,
    source: Array,
    inverse: Array,
    rounded: Array,
    diagonal: float,
    lowest: Indices,
    blame: int,
) -> None:
    """A worker owns a range of all worlds' nodes. A block's row is one vector.

    A row of the result needs no later row of the block, so going backwards it can work in place.
    """
    size, area = len(A.size), len(A.size) * len(A.size)
    start, columns, mirror = numbers(A.start, 0), numbers(A.columns, 0), numbers(A.mirror, 0)
    position, end = share_of(A.worlds * A.nodes, worker, workers)
    while position < end:
        world, first, stop = rows_from(position, end, A.nodes)
        old, inverses = blocks_of(A, source, world), numbers(inverse, world * A.nodes * area)
        new, short = blocks_of(A, A.values, world), blocks_of(A, rounded, world)
        for i in range(first, stop):
            e, check = start[i], splat(0.0, A.size)
            while columns[e] < i:
                own, other = e * area, mirror[e] * area
                left, right = numbers(inverses, i * area), numbers(inverses, columns[e] * area)
                for r in range(size - 1, -1, -1):
                    row = _scaled_row(
                        numbers(old, own), numbers(old, other), left, right, r, A.size
                    )
                    check = check + (row - row)
                    vectors(new, own, A.size)[r] = row
                    for c in range(size):
                        new[other + c * size + r] = lane(row, c)
                    if len(rounded):
                        vectors(short, other, A.size)[r] = convert(row, np.float32(0))
                        for c in range(size):
                            short[own + c * size + r] = lane(row, c)
                e += 1
            for at in range(area):
                new[e * area + at] = 0.0 if at % (size + 1) else diagonal
                if len(rounded):
                    short[e * area + at] = new[e * area + at]
            if not_zero(check):
                atomic_min(lowest, world, max(i * size, blame))
        position += stop - first


@inline
def _scaled_row(block: Span, mirror: Span, left: Span, right: Span, r: int, size: Lanes) -> Vector:
    """Row r of left · ½ (block + mirrorᵀ) · rightᵀ, where left is lower triangular."""
    n, part, row = len(size), splat(0.0, size), splat(0.0, size)
    for m in range(r + 1):
        mean = fma(vectors(block, 0, size)[m] * 0.5, read_strided(mirror, m, n, size), 0.5)
        part = fma(part, mean, left[r * n + m])
    for c in range(n):
        row = fma(row, read_strided(right, c, n, size), lane(part, c))
    return row


@parallel
def _quantize(worker: int, workers: int, rounded: Array, largest: float, integers: Array) -> None:
    """A worker owns a range of the integers. NaN becomes the lowest."""
    source, out = numbers(rounded, 0), numbers(integers, 0)
    for at in range(*share_of(len(rounded), worker, workers)):
        scaled = source[at] * largest
        scaled = scaled if scaled > -largest else -largest
        out[at] = np.int32(np.rint(scaled if scaled < largest else largest))


@parallel
def _measure(worker: int, workers: int, step: int, v: Array, image: Array, sums: Array) -> None:
    """A worker owns a range of all worlds' chunks, and their sums."""
    worlds, chunks = len(sums), sums.shape[-1]
    n = len(v) // worlds
    for job in range(*share_of(worlds * chunks, worker, workers)):
        world, chunk = divmod(job, chunks)
        x, y, square, product = numbers(v, world * n), numbers(image, world * n), 0.0, 0.0
        for i in range(*share_of(n, chunk, chunks)):
            square, product = square + x[i] * x[i], product + x[i] * y[i]
        sums[world, step, 0, chunk], sums[world, step, 1, chunk] = square, product


@parallel
def _advance(
    worker: int, workers: int, step: int, v: Array, image: Array, last: Array, sums: Array
) -> None:
    """A worker owns a range of all worlds' rows of `last`, which step 0 does not read."""
    n = len(v) // len(sums)
    position, end = share_of(len(v), worker, workers)
    while position < end:
        world, first, stop = rows_from(position, end, n)
        x, y, out = numbers(v, world * n), numbers(image, world * n), numbers(last, world * n)
        if step < 0:
            for i in range(first, stop):
                out[i] = (scramble(scramble(i)) & 0xFFFF) - 32767.5
        else:
            alpha, beta = _coefficients(sums, world, step, sums.shape[-1])
            for i in range(first, stop):
                out[i] = y[i] - alpha * x[i] - (beta * out[i] if step else 0.0)
        position += stop - first


@inline
def _coefficients(sums: Array, world: int, step: int, chunks: int) -> tuple[float, float]:
    """The tridiagonal matrix's diagonal entry, and the square of the one before it."""
    square = product = before = 0.0
    for chunk in range(chunks):
        square += sums[world, step, 0, chunk]
        product += sums[world, step, 1, chunk]
        before += sums[world, max(step - 1, 0), 0, chunk]
    return (product / square, square / before) if square > 0 and before > 0 else (0.0, 0.0)


@kernel
def weigh(sums: Array, weights: Array) -> None:
    """Bisect, by the pivots of the shifted tridiagonal matrix. That replaces the first chunk."""
    for world in range(len(weights)):
        low = high = 1.0  # the mean eigenvalue
        for step in range(LANCZOS_STEPS - 1, -1, -1):
            alpha, beta = _coefficients(sums, world, step, sums.shape[-1])
            sums[world, step, 0, 0], sums[world, step, 1, 0] = alpha, beta
            high += abs(alpha)
        for _ in range(BISECTIONS):
            middle, pivot = (low + high) / 2, math.inf
            for step in range(LANCZOS_STEPS):
                if pivot > 0:
                    pivot = middle - sums[world, step, 0, 0] - sums[world, step, 1, 0] / pivot
            low, high = (low, middle) if pivot > 0 else (middle, high)
        weights[world] = 1 / (EIGENVALUE_MARGIN * high)


@kernel
def report(status: Indices, lowest: Indices, blame: int) -> None:
    """`status` and `lowest` are by world."""
    for world in range(len(status)):
        if status[world]:
            lowest[world] = min(lowest[world], max(status[world] - 1, blame))
