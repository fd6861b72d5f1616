"""A world's rows of J, as the kernels read them.

The rows of one contact have the same columns, and so have all the contacts between two bodies.
Kernels take such *alike* rows together, so that their indices are read and checked once.
"""

from typing import NamedTuple

import numpy as np

from blocksolve._runtime.jit import index, inline
from blocksolve.backends.cpu.llvm.spans import (
    Span,
    numbers,
    prefetch,
    read_stacked,
    short_loop,
    vectors,
)
from blocksolve.backends.cpu.llvm.vectors import Vector, differ
from blocksolve.backends.cpu.runtime.arrays import as_input
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.assembly import Contacts, Source

MOST_ALIKE = 24  # more than the rows between two boxes, and few enough to stay in L1
CHUNK = (0,) * 8  # the lanes in which a row's columns and values are read
QUAD = (0,) * 4  # those in which islands are summed and factored: more would mostly hold padding
_SINGLE = (0,)
# Worlds are too short for the hardware to see a stream, so this many rows are asked for early.
ROWS_AHEAD = 32
_NO_SOURCE, _NO_BYTES = Source(np.empty(0, np.int32), 0), as_input(np.empty(0, np.uint8))


class Flat(NamedTuple):
    """`Contacts` in few Numba types. What is absent is empty, and strides are between worlds."""

    J: Array
    columns: Array
    d: Array
    live: Array
    fixed: Array
    strides: tuple[int, int, int, int]
    is_dense: bool
    rows: int
    width: int
    n: int
    cone: int


class World(NamedTuple):
    J: Span
    columns: Span
    d: Span
    fixed: Span
    live: int  # the live rows, or -1 if that number is bad
    is_dense: bool
    width: int
    n: int
    cone: int


def flatten(contacts: Contacts) -> Flat:
    J, columns, d, live, fixed, rows, width, n, cone = contacts
    indices, weights, counts = columns or _NO_SOURCE, d or J, live or _NO_SOURCE
    return Flat(
        as_input(J.values),
        as_input(indices.values),
        as_input(weights.values),
        as_input(counts.values),
        _NO_BYTES if fixed is None else as_input(fixed),
        (J.stride, indices.stride, weights.stride, counts.stride),
        columns is None,
        rows,
        width,
        n,
        cone,
    )


@inline
def open_world(flat: Flat, world: int) -> World:
    count = numbers(flat.live, world * flat.strides[3])[0] if len(flat.live) else flat.rows
    return World(
        numbers(flat.J, world * flat.strides[0]),
        numbers(flat.columns, world * flat.strides[1]),
        numbers(flat.d, world * flat.strides[2]),
        numbers(flat.fixed, 0),
        count if 0 <= count <= flat.rows and (flat.cone == 1 or count % flat.cone == 0) else -1,
        flat.is_dense,
        flat.width,
        flat.n,
        flat.cone,
    )


@inline
def prefetch_range(source: Span, start: int, stop: int) -> None:
    for at in range(start, stop, len(CHUNK)):  # a cache line of float64
        short_loop()
        prefetch(source, at)


@inline
def prefetch_rows(own: World, row: int) -> None:
    """The values of the live rows from this one on, up to `ROWS_AHEAD`."""
    prefetch_range(own.J, row * own.width, min(row + ROWS_AHEAD, own.live) * own.width)


@inline
def prefetch_next_world(flat: Flat, world: int, end: int, where: Array) -> int:
    """Ask for the first rows of the next world that a mask chooses. Return it, or else `end`."""
    world += 1
    while world < end and len(where) and not where[world]:
        world += 1
    if world < end and not flat.is_dense:
        own = open_world(flat, world)
        for at in range(0, min(ROWS_AHEAD, own.live) * own.width, 2 * len(CHUNK)):
            short_loop()
            prefetch(own.columns, at)
        prefetch_rows(own, index(0))
    return world


@inline
def column_at(own: World, row: int, place: int) -> int:
    return place if own.is_dense else own.columns[row * own.width + place]


@inline
def has_good_indices(own: World) -> bool:
    is_bad = own.live < 0
    for entry in range(0 if own.is_dense else own.live * own.width):
        is_bad |= (own.columns[entry] < -1) | (own.columns[entry] >= own.n)
    return not is_bad


@inline
def is_free(own: World, column: int) -> bool:
    """Whether a column that is in range is neither padding nor fixed."""
    return column >= 0 and not (len(own.fixed) and own.fixed[column])


@inline
def count_alike(own: World, row: int, most: int) -> int:
    """How many rows from this one on have its columns, up to `most`."""
    if own.is_dense:
        return most
    count, width, first = index(1), own.width, numbers(own.columns, row * own.width)
    if width < len(CHUNK):
        for at in range(width, most * width):
            short_loop()
            if first[at] != first[at - width]:
                return at // width
        return most
    last = width - len(CHUNK)
    middle = min(len(CHUNK), last)
    a, b, c = _chunk(first, index(0)), _chunk(first, middle), _chunk(first, last)
    while count < most:
        other = numbers(first, count * width)
        found = differ(a, _chunk(other, index(0))) | differ(b, _chunk(other, middle))
        for place in range(2 * len(CHUNK), last, len(CHUNK)):
            short_loop()
            found |= differ(_chunk(first, place), _chunk(other, place))
        if found | differ(c, _chunk(other, last)):
            break
        count += 1
    return count


@inline
def used_width(own: World, row: int) -> int:
    """A row's width without the padding at its end."""
    if own.is_dense:
        return own.width
    width, columns = own.width, numbers(own.columns, row * own.width)
    while width > len(CHUNK) and columns[width - 1] == -1:
        last = width - len(CHUNK)
        if differ(_chunk(columns, last - 1), _chunk(columns, last)):  # so not all are padding
            break
        width = last
    while width and columns[width - 1] == -1:
        short_loop()
        width -= 1
    return width


@inline
def read_chunk(own: World, row: int, place: int) -> Vector:
    """A row's values from this place on. Lanes past its end hold anything."""
    at = row * own.width + place
    if at + len(CHUNK) <= len(own.J):
        return _chunk(own.J, at)
    return read_stacked(vectors(own.J, 0, _SINGLE), at, 1, len(own.J) - at, CHUNK)


@inline
def _chunk(source: Span, at: int) -> Vector:
    return vectors(source, at, CHUNK)[0]
