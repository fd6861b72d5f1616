"""The two ends of a Schur complement: Jᵀ as right-hand sides, and the product of the solutions."""

from blocksolve._runtime.jit import inline
from blocksolve.analysis.storage.rows import Rows
from blocksolve.backends.cpu.llvm.spans import Span, numbers, vectors
from blocksolve.backends.cpu.llvm.vectors import (
    Lanes,
    Vector,
    fma,
    lane,
    lanes_of,
    not_zero,
    zero_like,
)
from blocksolve.backends.cpu.runtime.arrays import as_input
from blocksolve.backends.cpu.runtime.scheduler import parallel
from blocksolve.backends.cpu.runtime.shares import share_of
from blocksolve.backends.cpu.runtime.threads import workers_for
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import GRAM_COLUMNS, MIXING, Sizes

NANOSECONDS_TO_CLEAR, NANOSECONDS_TO_MULTIPLY = 0.5, 0.05
TILE_ROWS = 4  # of the result; it divides GRAM_COLUMNS
CHUNK_ROWS = 63  # of the operands: a bit of one integer each, and few enough to stay in cache


def spread(rows: Rows, values: Array, shared: bool, sizes: Sizes, out: Array, mixed: Array) -> None:
    slots = 0 if shared else values.size // sizes.worlds
    workers = workers_for(NANOSECONDS_TO_CLEAR * out.size, sizes.worlds)
    _spread(workers, rows, as_input(values), slots, out, mixed)


def gram(left: Array, right: Array, symmetric: bool, sizes: Sizes, out: Array) -> None:
    width = left.shape[2]
    nanoseconds = NANOSECONDS_TO_MULTIPLY * left.size * width / 2
    workers = workers_for(nanoseconds, sizes.worlds * width // GRAM_COLUMNS)
    _gram(workers, left, right, left is right, symmetric, lanes_of(GRAM_COLUMNS), out)


@parallel
def _spread(
    worker: int, workers: int, rows: Rows, values: Array, slots: int, out: Array, mixed: Array
) -> None:
    """`out` is `(worlds, n, width)`, with the rows of J as columns. A worker owns whole worlds."""
    worlds, n, width = out.shape
    start, column, slot = numbers(rows.start, 0), numbers(rows.columns, 0), numbers(rows.slots, 0)
    begin, end = share_of(worlds, worker, workers)
    for world in range(begin, end):
        J, target = numbers(values, world * slots), numbers(out, world * n * width)
        for i in range(n * width):
            target[i] = 0
        for i in range(n):
            mixed[world, i] = 0
        for row in range(len(rows.start) - 1):
            weight = 1 + (row * MIXING - int(row * MIXING))
            for e in range(start[row], start[row + 1]):
                target[column[e] * width + row] += J[slot[e]]
                mixed[world, column[e]] += weight * J[slot[e]]


@parallel
def _gram(
    worker: int,
    workers: int,
    left: Array,
    right: Array,
    sparse: bool,
    symmetric: bool,
    lanes: Lanes,
    out: Array,
) -> None:
    """A worker owns bands of one vector's columns of the result, and their mirrors."""
    (worlds, n, width), m = left.shape, out.shape[1]
    bands = width // len(lanes)
    begin, end = share_of(worlds, worker, workers) if worlds >= workers else (0, worlds)
    own, stride = (0, 1) if worlds >= workers else (worker, workers)
    for world in range(begin, end):
        S = numbers(out, world * m * m)
        for top in range(0, n, CHUNK_ROWS):
            at, count = (world * n + top) * width, min(CHUNK_ROWS, n - top)
            for band in range(own, bands, stride):
                first, live = band * len(lanes), 0
                columns = vectors(right, at + first, lanes)
                for k in range(count):
                    live |= (not sparse or not_zero(columns[k * bands]) != 0) << k
                for row in range(first * symmetric, m if live or not top else 0, TILE_ROWS):
                    tile = _multiply(numbers(left, at + row), columns, live, width, bands)
                    for r in range(TILE_ROWS):
                        if row + r < m:
                            count_of_row = (row + r + 1 if symmetric else m) - first
                            band_of_row = numbers(S, (row + r) * m + first)
                            _add(band_of_row, count_of_row, tile[r], top == 0, lanes)
        for band in range(own, bands if symmetric else 0, stride):
            for j in range(band * len(lanes), min(m, (band + 1) * len(lanes))):
                for i in range(j, m):
                    S[j * m + i] = S[i * m + j]


@inline
def _multiply(rows: Span, columns: Span, live: int, width: int, bands: int) -> tuple[Vector, ...]:
    s0 = s1 = s2 = s3 = zero_like(columns[0])
    k = 0
    while live:
        if live & 1:
            c, row = columns[k * bands], numbers(rows, k * width)
            s0, s1 = fma(s0, c, row[0]), fma(s1, c, row[1])
            s2, s3 = fma(s2, c, row[2]), fma(s3, c, row[3])
        live, k = live >> 1, k + 1
    return s0, s1, s2, s3


@inline
def _add(row: Span, count: int, sums: Vector, starts: bool, lanes: Lanes) -> None:
    """Add to a row's band, but to no more than `count` of its entries."""
    if len(lanes) <= count:
        band = vectors(row, 0, lanes)
        band[0] = sums if starts else band[0] + sums
    else:
        for k in range(count):
            row[k] = lane(sums, k) if starts else row[k] + lane(sums, k)
