"""A world's rows of J, as the kernels read them.

The rows of one contact have the same columns. Kernels take such *alike* rows together, so that
their indices are read and checked once.
"""

from typing import NamedTuple

import numpy as np

from blocksolve._runtime.jit import index, inline
from blocksolve.backends.cpu.llvm.spans import Span, numbers, short_loop, vectors
from blocksolve.backends.cpu.llvm.vectors import differ
from blocksolve.backends.cpu.runtime.arrays import as_input
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.assembly import Contacts, Source

MOST_ALIKE = 4  # the edges of a friction pyramid
COMPARED = (0,) * 8  # the lanes in which columns are compared
_NO_INTEGERS, _NO_BYTES = as_input(np.empty(0, np.int32)), as_input(np.empty(0, np.uint8))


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
    count: int  # the live rows, or -1 if that number is bad
    is_dense: bool
    width: int
    n: int
    cone: int


def flatten(contacts: Contacts) -> Flat:
    J, columns, d, live, fixed, *sizes = contacts
    sources = J, columns or Source(_NO_INTEGERS, 0), d or J, live or Source(_NO_INTEGERS, 0)
    values, indices, weights, counts = (as_input(source.values) for source in sources)
    strides = J.stride, sources[1].stride, sources[2].stride, sources[3].stride
    fixed = _NO_BYTES if fixed is None else as_input(fixed)
    return Flat(values, indices, weights, counts, fixed, strides, columns is None, *sizes)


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
def column_at(own: World, row: int, place: int) -> int:
    return place if own.is_dense else own.columns[row * own.width + place]


@inline
def has_good_indices(own: World) -> bool:
    is_bad = own.count < 0
    for entry in range(0 if own.is_dense else own.count * own.width):
        is_bad |= (own.columns[entry] < -1) | (own.columns[entry] >= own.n)
    return not is_bad


@inline
def is_free(own: World, column: int) -> bool:
    """Whether a column that is in range is neither padding nor fixed."""
    return column >= 0 and not (len(own.fixed) and own.fixed[column])


@inline
def count_alike(own: World, row: int, most: int) -> int:
    """How many rows from this one on have its columns, up to `most`."""
    count, width, lanes = index(1), own.width, len(COMPARED)
    while count < most:
        a, b = numbers(own.columns, row * width), numbers(own.columns, (row + count) * width)
        found = False
        if width < lanes:
            for place in range(0 if own.is_dense else width):
                short_loop()
                found |= a[place] != b[place]
        else:
            for place in range(0, 0 if own.is_dense else width, lanes):
                short_loop()
                at = min(place, width - lanes)
                found |= differ(vectors(a, at, COMPARED)[0], vectors(b, at, COMPARED)[0])
        if found:
            break
        count += 1
    return count


@inline
def used_width(own: World, row: int) -> int:
    """A row's width without the padding at its end."""
    width = own.width
    while width and not own.is_dense and own.columns[row * own.width + width - 1] == -1:
        short_loop()
        width -= 1
    return width
