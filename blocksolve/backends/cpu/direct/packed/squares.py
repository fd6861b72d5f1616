"""Dense LU with partial pivoting, one block in each vector lane, or one alone.

A square is stored by columns: U with the reciprocals of its diagonal, and L below it. After what
proofs.py describes, each column has the distance to the row that was exchanged with its own. It is
factored in panels, and an exchange leaves earlier panels as they are.

A column is one run of numbers however many lanes it has, so updates take it in `wide` vectors: an
entry of several blocks, or several entries of one. Both give the same bits.
"""

from typing import NamedTuple

from blocksolve._runtime.jit import index, inline
from blocksolve.backends.cpu.direct.packed.packs import Pack, Shape, Traffic, is_padding, retire
from blocksolve.backends.cpu.direct.packed.proofs import (
    check_pivot,
    finish_solve,
    in_doubt,
    profile_scales,
    record_doubts,
    scale_given,
    scales_of,
)
from blocksolve.backends.cpu.direct.work import Work, report_failure
from blocksolve.backends.cpu.llvm.spans import Span, later, numbers, short_loop, vectors
from blocksolve.backends.cpu.llvm.transposes import lane_starts
from blocksolve.backends.cpu.llvm.vectors import (
    Lanes,
    Vector,
    absolute,
    at_least,
    at_most,
    fms,
    if_over,
    not_zero,
    peak,
    repeat,
    unit_scale,
    zero_like,
)
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import BAD_ENTRY, PROVEN_GROWTH, TRANSPOSED

SHAPE = Shape(halves=1, per_row=3)
# A panel's own work is slow, so it is narrow, unless the square outgrows the L2 cache.
NARROW_PANEL, WIDE_PANEL, CACHED_ROWS = 6, 24, 128
TILE_ROWS, TILE_COLUMNS = 3, 4  # twelve sums and their operands fill AVX2's registers
CACHED_COLUMNS = 48  # a panel's rows of this many columns stay in L1

Three = tuple[Vector, Vector, Vector]


class General(NamedTuple):
    wide: Lanes
    doubts: Array


@inline
def factor(
    tables: General, pack: Pack, L: Span, room: Span, traffic: Traffic, work: Work, lanes: Lanes
) -> None:
    n, wide, exchanges = pack.size, tables.wide, _exchanges_of(pack, L)
    failed, growth = _equilibrate(pack, L, work, lanes), zero_like(L[0])
    least = growth + 1
    for first in range(0, n, _panel_width(n)):
        stop = min(first + _panel_width(n), n)
        for k in range(first, stop):
            pivot, count = later(L, k * n + k), n - k - 1
            exchanges[k] = _find_pivot(pivot, count)
            row = later(L, first * n + k)
            _exchange(row, later(exchanges, k), n - first, n, pack.entry_of, lanes)
            failed |= check_pivot(pack, k, pivot[0], work, lanes)
            largest = absolute(pivot[0])
            least = at_most(largest, least)
            for i in range(k):
                short_loop()
                largest = at_least(absolute(L[k * n + i]), largest)
            growth = at_least(largest, growth)
            pivot[0] = inverse = 1 / pivot[0]
            for i in range(1, count + 1):
                short_loop()
                pivot[i] = pivot[i] * inverse
            for j in range(1, stop - k):
                subtract(later(pivot, j * n + 1), later(pivot, 1), count, pivot[j * n], lanes, wide)
        for e in range(first * n, stop * n):
            short_loop()
            retire(L, e, traffic)
        _finish_rows(L, n, first, stop)
        whole = n - (n - stop) % (len(wide) // len(lanes))
        _update(L, n, stop, whole, first, stop, lanes, wide)
        if len(wide) > len(lanes):
            _update(L, n, whole, n, first, stop, lanes, lanes)
    doubted = in_doubt(growth, max(PROVEN_GROWTH, 2 * n), least, work) & ~failed
    record_doubts(pack, L, doubted, tables.doubts, traffic, work, lanes)


@inline
def _exchanges_of(pack: Pack, L: Span) -> Span:
    return later(L, pack.length - pack.size)


@inline
def _panel_width(n: int) -> int:
    return NARROW_PANEL if n <= CACHED_ROWS else WIDE_PANEL


@inline
def _equilibrate(pack: Pack, L: Span, work: Work, lanes: Lanes) -> int:
    """Return the lanes that failed."""
    n, (R, C) = pack.size, scales_of(pack, L)
    for i in range(n):
        short_loop()
        R[i] = absolute(L[i])
    for j in range(1, n, 2):
        column, following = later(L, j * n), later(L, min(j + 1, n - 1) * n)
        for i in range(n):
            short_loop()
            R[i] = at_least(absolute(following[i]), at_least(absolute(column[i]), R[i]))
    failed = _scale_rows(pack, R, work, lanes)
    for j in range(n):
        column, largest = later(L, j * n), zero_like(L[0])
        for i in range(n):
            short_loop()
            largest = at_least(absolute(column[i] * R[i]), largest)
        C[j] = scale = unit_scale(largest)
        for i in range(n):
            short_loop()
            column[i] = column[i] * R[i] * scale
    return failed


@inline
def _scale_rows(pack: Pack, R: Span, work: Work, lanes: Lanes) -> int:
    """Turn each row's largest entry into its scale. Fail and return the lanes with an infinity.

    A NaN is passed over here, since it spreads to a pivot.
    """
    largest = zero_like(R[0])
    for i in range(pack.size):
        short_loop()
        largest, R[i] = peak(largest, R[i]), unit_scale(R[i])
    failed = not_zero(largest - largest)
    for k in range(len(lanes) if failed else 0):
        short_loop()
        if failed >> k & 1 and not is_padding(pack, k):
            report_failure(work, pack.world[k], pack.rows[pack.row_start[k]], BAD_ENTRY)
    return failed


@inline
def _find_pivot(column: Span, count: int) -> Vector:
    """Which of the entries `0 : count + 1` is the first of the largest."""
    largest = absolute(column[0])
    found = place = zero_like(largest)
    for i in range(1, count + 1):
        short_loop()
        size, place = absolute(column[i]), place + 1
        found, largest = if_over(size, largest, place, found), at_least(size, largest)
    return found


@inline
def _exchange(row: Span, distance: Span, columns: int, n: int, offsets: Span, lanes: Lanes) -> None:
    """In each lane, exchange so many entries of a row with those `distance[0]` further down."""
    if not_zero(distance[0]):
        for k in range(len(lanes)):
            offsets[k] = int(numbers(distance, 0)[k]) * len(lanes)
        downs = lane_starts(offsets, 1, lanes)
        for j in range(columns):
            short_loop()
            own = numbers(row, j * n * len(lanes))
            for k in range(len(lanes)):
                own[k], own[k + downs[k]] = own[k + downs[k]], own[k]


@inline
def subtract(
    target: Span, source: Span, count: int, multiple: Vector, lanes: Lanes, wide: Lanes
) -> None:
    """Subtract a multiple of so many entries of one column from another's."""
    step, repeated = len(wide) // len(lanes), repeat(multiple, wide)
    targets, sources = vectors(target, 0, wide), vectors(source, 0, wide)
    for i in range(count // step):
        short_loop()
        targets[i] = fms(targets[i], sources[i], repeated)
    for i in range(count - count % step, count):
        short_loop()
        target[i] = fms(target[i], source[i], multiple)


@inline
def less_dot(total: Vector, column: Span, x: Span, first: int, stop: int) -> Vector:
    for i in range(first, stop):
        short_loop()
        total = fms(total, column[i], x[i])
    return total


@inline
def _finish_rows(L: Span, n: int, first: int, stop: int) -> None:
    """Make the panel's rows of U, to its right."""
    for left in range(stop, n, CACHED_COLUMNS):
        for k in range(first, stop - 1):
            for i in range(k + 1, stop):
                multiple = L[k * n + i]
                for at in range(left * n, min(left + CACHED_COLUMNS, n) * n, n):
                    short_loop()
                    L[at + i] = fms(L[at + i], multiple, L[at + k])


@inline
def _update(
    L: Span, n: int, top: int, bottom: int, first: int, stop: int, lanes: Lanes, wide: Lanes
) -> None:
    """Subtract the panel's update from these rows, which are whole `wide` vectors.

    A tile that reaches past an edge repeats its last row or column.
    """
    step = len(wide) // len(lanes)
    for j in range(stop, n, TILE_COLUMNS):
        c0, c1 = later(L, j * n), later(L, min(j + 1, n - 1) * n)
        c2, c3 = later(L, min(j + 2, n - 1) * n), later(L, min(j + 3, n - 1) * n)
        for i in range(top, bottom, TILE_ROWS * step):
            rows = i, min(i + step, bottom - step), min(i + 2 * step, bottom - step)
            s0, s1 = _read(c0, rows, wide), _read(c1, rows, wide)
            s2, s3 = _read(c2, rows, wide), _read(c3, rows, wide)
            for k in range(first, stop):
                short_loop()
                a = _read(later(L, k * n), rows, wide)
                s0, s1 = _less(s0, a, repeat(c0[k], wide)), _less(s1, a, repeat(c1[k], wide))
                s2, s3 = _less(s2, a, repeat(c2[k], wide)), _less(s3, a, repeat(c3[k], wide))
            for column, sums in (c0, s0), (c1, s1), (c2, s2), (c3, s3):
                for r in range(TILE_ROWS):
                    vectors(later(column, rows[r]), 0, wide)[0] = sums[r]


@inline
def _read(column: Span, rows: tuple[int, int, int], wide: Lanes) -> Three:
    return (
        vectors(later(column, rows[0]), 0, wide)[0],
        vectors(later(column, rows[1]), 0, wide)[0],
        vectors(later(column, rows[2]), 0, wide)[0],
    )


@inline
def _less(sums: Three, a: Three, b: Vector) -> Three:
    return fms(sums[0], a[0], b), fms(sums[1], a[1], b), fms(sums[2], a[2], b)


@inline
def solve(
    tables: General, pack: Pack, L: Span, x: Span, column: int, work: Work, lanes: Lanes
) -> None:
    """In place on x, which holds this column of b."""
    given = scale_given(pack, L, x, True, work)
    if work.operation == TRANSPOSED:
        _substitute_transposed(L, pack.size, _exchanges_of(pack, L), x, lanes)
    else:
        _substitute(L, pack.size, _exchanges_of(pack, L), x, lanes, tables.wide)
    finish_solve(pack, L, x, True, given, column, work, lanes)


@inline
def _substitute(L: Span, n: int, exchanges: Span, x: Span, lanes: Lanes, wide: Lanes) -> None:
    for first in range(0, n, _panel_width(n)):
        stop = min(first + _panel_width(n), n)
        for k in range(first, stop):
            exchange_one(later(x, k), later(exchanges, k), lanes)
        for k in range(first, stop):
            subtract(later(x, k + 1), later(L, k * n + k + 1), n - k - 1, x[k], lanes, wide)
    for k in range(n - 1, -1, -1):
        x[k] = solved = x[k] * L[k * n + k]
        subtract(x, later(L, k * n), k, solved, lanes, wide)


@inline
def _substitute_transposed(L: Span, n: int, exchanges: Span, x: Span, lanes: Lanes) -> None:
    for k in range(n):
        x[k] = less_dot(x[k], later(L, k * n), x, index(0), k) * L[k * n + k]
    for first in range(n - 1 - (n - 1) % _panel_width(n), -1, -_panel_width(n)):
        stop = min(first + _panel_width(n), n)
        for k in range(stop - 1, first - 1, -1):
            x[k] = less_dot(x[k], later(L, k * n), x, k + 1, n)
        for k in range(stop - 1, first - 1, -1):
            exchange_one(later(x, k), later(exchanges, k), lanes)


@inline
def exchange_one(entry: Span, distance: Span, lanes: Lanes) -> None:
    """In each lane, exchange an entry with the one `distance[0]` further down."""
    for k in range(len(lanes)):
        own, down = numbers(entry, k), int(numbers(distance, 0)[k]) * len(lanes)
        own[0], own[down] = own[down], own[0]


@inline
def profile(
    tables: General, pack: Pack, L: Span, diagonal: Span, pivots: Span, weights: Span
) -> None:
    profile_scales(pack, L, diagonal, weights)
    for j in range(pack.size):
        short_loop()
        pivots[j] = diagonal[j] / L[j * pack.size + j] * weights[j]
