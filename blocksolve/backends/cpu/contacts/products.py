"""Products with each world's own Jacobian. A worker owns whole worlds of the result."""

import math

from blocksolve._runtime.jit import index, inline
from blocksolve.backends.cpu.contacts.rows import (
    MOST_ALIKE,
    Flat,
    World,
    column_at,
    count_alike,
    flatten,
    is_free,
    open_world,
    used_width,
)
from blocksolve.backends.cpu.llvm.spans import Span, numbers, short_loop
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
        own = open_world(flat, world)
        for k in range(stride if not len(where) or where[world] else 0):
            given = numbers(x, world * flat.n * stride + k)
            y = numbers(out, world * flat.rows * stride + k)
            is_good = own.count >= 0 and _multiply_rows(own, given, y, stride, zero)
            for row in range(own.count if is_good else 0, flat.rows):
                y[row * stride] = 0 if is_good else math.nan
            if weighs and is_good:
                _weigh(own, given, y, stride, zero)
        world, end = rest_or_next(pieces, world + 1, end)


@inline
def _multiply_rows(own: World, x: Span, y: Span, stride: int, zero: float) -> bool:
    """Return whether the columns are good. Sums for rows that are not alike repeat the last."""
    row = index(0)
    while row < own.count:
        last = row + count_alike(own, row, min(MOST_ALIKE, own.count - row)) - 1
        r1, r2 = min(row + 1, last), min(row + 2, last)
        s0 = s1 = s2 = s3 = zero
        for place in range(used_width(own, row)):
            short_loop()
            column = column_at(own, row, place)
            if not -1 <= column < own.n:
                return False
            if is_free(own, column):
                J, known = numbers(own.J, place), x[column * stride]
                s0, s1 = s0 + J[row * own.width] * known, s1 + J[r1 * own.width] * known
                s2, s3 = s2 + J[r2 * own.width] * known, s3 + J[last * own.width] * known
        y[row * stride], y[r1 * stride], y[r2 * stride], y[last * stride] = s0, s1, s2, s3
        row = last + 1
    return True


@inline
def _weigh(own: World, x: Span, y: Span, stride: int, zero: float) -> None:
    """y ← D y. A cone's rows are summed anew for each, since nothing here can hold a copy."""
    k = own.cone
    for row in range(own.count):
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
    stride = out.shape[2]
    world, end = first_piece(pieces, worker)
    while world < end:
        own = open_world(flat, world)
        for k in range(stride if not len(where) or where[world] else 0):
            given = numbers(f, world * flat.rows * stride + k)
            y = numbers(out, world * flat.n * stride + k)
            for i in range(0 if adds else flat.n):
                y[i * stride] = 0
            is_good = own.count >= 0 and _add_rows(own, given, y, stride)
            for i in range(0 if is_good else flat.n):
                y[i * stride] = math.nan
        world, end = rest_or_next(pieces, world + 1, end)


@inline
def _add_rows(own: World, f: Span, y: Span, stride: int) -> bool:
    """Return whether the columns are good. Terms for rows that are not alike have no force."""
    row = index(0)
    while row < own.count:
        last = row + count_alike(own, row, min(MOST_ALIKE, own.count - row)) - 1
        r1, r2, f0 = min(row + 1, last), min(row + 2, last), f[row * stride]
        zero = type(f0)(0)
        f1, f2 = f[r1 * stride] if r1 > row else zero, f[r2 * stride] if r2 > r1 else zero
        f3 = f[last * stride] if last > r2 else zero
        for place in range(used_width(own, row)):
            short_loop()
            column = column_at(own, row, place)
            if not -1 <= column < own.n:
                return False
            if is_free(own, column):
                J = numbers(own.J, place)
                pair = J[row * own.width] * f0 + J[r1 * own.width] * f1
                y[column * stride] += pair + (J[r2 * own.width] * f2 + J[last * own.width] * f3)
        row = last + 1
    return True
