"""Products with each world's own Jacobian. A worker owns whole worlds of the result."""

import math

from blocksolve._runtime.jit import index, inline
from blocksolve.backends.cpu.contacts.rows import (
    CHUNK,
    MOST_ALIKE,
    ROWS_AHEAD,
    Flat,
    World,
    column_at,
    count_alike,
    flatten,
    is_free,
    open_world,
    prefetch_next_world,
    read_chunk,
    used_width,
)
from blocksolve.backends.cpu.llvm.floats import convert
from blocksolve.backends.cpu.llvm.spans import Span, numbers, prefetch, short_loop
from blocksolve.backends.cpu.llvm.vectors import fma, fold, if_over, keep, lane, splat
from blocksolve.backends.cpu.runtime.arrays import as_input, as_mask
from blocksolve.backends.cpu.runtime.scheduler import parallel
from blocksolve.backends.cpu.runtime.shares import Pieces, cut, first_piece, rest_or_next
from blocksolve.backends.cpu.runtime.threads import workers_for
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.assembly import Contacts

NANOSECONDS_PER_PLACE = 0.2  # of the buffer, most of which is not live


def multiply(contacts: Contacts, x: Array, out: Array, weighs: bool, where: Array | None) -> None:
    workers, flat = _workers(contacts, out), flatten(contacts)
    _multiply(workers, cut(len(out), workers), flat, as_input(x), out, weighs, as_mask(where))


def multiply_transposed(
    contacts: Contacts, f: Array, out: Array, adds: bool, where: Array | None
) -> None:
    workers, flat = _workers(contacts, out), flatten(contacts)
    pieces = cut(len(out), workers)
    _multiply_transposed(workers, pieces, flat, as_input(f), out, adds, as_mask(where))


def _workers(contacts: Contacts, out: Array) -> int:
    worlds, _, columns = out.shape
    places = worlds * contacts.rows * contacts.width * columns
    return workers_for(NANOSECONDS_PER_PLACE * places, worlds)


@parallel
def _multiply(
    worker: int,
    workers: int,
    pieces: Pieces,
    flat: Flat,
    x: Array,
    out: Array,
    weighs: bool,
    where: Array,
) -> None:
    """`out` is `(worlds, rows, columns)`."""
    stride, zero = out.shape[2], out.dtype.type(0)
    world, end = first_piece(pieces, worker)
    while world < end:
        own, following = open_world(flat, world), prefetch_next_world(flat, world, end, where)
        for k in range(stride if not len(where) or where[world] else 0):
            given = numbers(x, world * flat.n * stride + k)
            y = numbers(out, world * flat.rows * stride + k)
            _fill(y, flat.rows, stride, zero)
            is_good = own.live >= 0 and _multiply_rows(own, given, y, stride, zero)
            for row in range(0 if is_good else flat.rows):
                y[row * stride] = math.nan
            if weighs and is_good:
                _weigh(own, given, y, stride, zero)
        world, end = rest_or_next(pieces, following, end)


@inline
def _fill(y: Span, count: int, stride: int, value: float) -> None:
    if stride == 1:
        for i in range(count):
            y[i] = value
    else:
        for i in range(count):
            short_loop()
            y[i * stride] = value


@inline
def _multiply_rows(own: World, x: Span, y: Span, stride: int, zero: float) -> bool:
    """y += J x. Return whether the columns are good."""
    row = index(0)
    while row < own.live:
        stop = row + count_alike(own, row, min(MOST_ALIKE, own.live - row))
        used = used_width(own, row)
        for place in range(0, used, len(CHUNK)):
            known = is_used = splat(zero, CHUNK)
            for k in range(min(len(CHUNK), used - place)):
                short_loop()
                column = column_at(own, row, place + k)
                if not -1 <= column < own.n:
                    return False
                if is_free(own, column):
                    known = known + keep(splat(type(zero)(x[column * stride]), CHUNK), k, k + 1)
                    is_used = is_used + keep(splat(type(zero)(1), CHUNK), k, k + 1)
            for r in range(row, stop):
                short_loop()
                prefetch(own.J, min(r + ROWS_AHEAD, own.live - 1) * own.width + place)
                values = if_over(is_used, zero, convert(read_chunk(own, r, place), zero), zero)
                y[r * stride] += fold(values * known)
        row = stop
    return True


@inline
def _weigh(own: World, x: Span, y: Span, stride: int, zero: float) -> None:
    """y ← D y. A cone's rows are summed anew for each, since nothing here can hold a copy."""
    k = own.cone
    for row in range(own.live):
        total, top = zero, row - row % k
        for other in range(top, top + k):
            short_loop()
            speed = y[other * stride] if other >= row else _dot(own, other, x, stride, zero)
            total += own.d[row * k + other - top] * speed
        y[row * stride] = total


@inline
def _dot(own: World, row: int, x: Span, stride: int, total: float) -> float:
    for place in range(used_width(own, row)):
        short_loop()
        column = column_at(own, row, place)
        if is_free(own, column):
            total += own.J[row * own.width + place] * x[column * stride]
    return total


@parallel
def _multiply_transposed(
    worker: int,
    workers: int,
    pieces: Pieces,
    flat: Flat,
    f: Array,
    out: Array,
    adds: bool,
    where: Array,
) -> None:
    """`out` is `(worlds, n, columns)`."""
    stride, zero = out.shape[2], out.dtype.type(0)
    world, end = first_piece(pieces, worker)
    while world < end:
        own, following = open_world(flat, world), prefetch_next_world(flat, world, end, where)
        for k in range(stride if not len(where) or where[world] else 0):
            given = numbers(f, world * flat.rows * stride + k)
            y = numbers(out, world * flat.n * stride + k)
            _fill(y, 0 if adds else flat.n, stride, zero)
            is_good = own.live >= 0 and _add_rows(own, given, y, stride, zero)
            for i in range(0 if is_good else flat.n):
                y[i * stride] = math.nan
        world, end = rest_or_next(pieces, following, end)


@inline
def _add_rows(own: World, f: Span, y: Span, stride: int, zero: float) -> bool:
    """y += Jᵀ f. Return whether the columns are good."""
    row = index(0)
    while row < own.live:
        stop = row + count_alike(own, row, min(MOST_ALIKE, own.live - row))
        used = used_width(own, row)
        for place in range(0, used, len(CHUNK)):
            sums = splat(zero, CHUNK)
            for r in range(row, stop):
                short_loop()
                prefetch(own.J, min(r + ROWS_AHEAD, own.live - 1) * own.width + place)
                sums = fma(sums, convert(read_chunk(own, r, place), zero), f[r * stride])
            for k in range(min(len(CHUNK), used - place)):
                short_loop()
                column = column_at(own, row, place + k)
                if not -1 <= column < own.n:
                    return False
                if is_free(own, column):
                    y[column * stride] += lane(sums, k)
        row = stop
    return True
