"""The terms of Jᵀ D J, a *contact* at a time: a cone, or else a few rows that are alike."""

import math
from typing import NamedTuple

from blocksolve._runtime.jit import index, inline
from blocksolve.analysis.symbolic.islands import Bodies
from blocksolve.backends.cpu.contacts.rows import (
    MOST_ALIKE,
    World,
    column_at,
    count_alike,
    is_free,
    used_width,
)
from blocksolve.backends.cpu.llvm.spans import Span, numbers, short_loop, vectors
from blocksolve.backends.cpu.llvm.vectors import Lanes, fma, zero_like


class Contact(NamedTuple):
    """A worker's memory for the contact at hand."""

    columns: Span  # those that it touches, rising
    place: Span  # by column: where it is among them, if it is. Any other holds anything.
    J: Span  # its rows on those columns, `stride` apart
    DJ: Span
    sums: Span  # one row of the term
    stride: int


@inline
def end_of_contact(own: World, row: int) -> tuple[int, bool]:
    """The row after the contact that starts here, and whether all its rows are alike."""
    if own.cone > 1:
        return row + own.cone, not own.is_dense and count_alike(own, row, own.cone) == own.cone
    if own.is_dense:
        return row + 1, False
    return row + count_alike(own, row, min(MOST_ALIKE, own.count - row)), True


@inline
def read_columns(own: World, row: int, stop: int, contact: Contact) -> int:
    """Fill `columns` and `place` from these rows. Return how many, or -1 if one is bad."""
    columns, place, count, rises = contact.columns, contact.place, index(0), True
    for r in range(row, stop):
        for at in range(used_width(own, r)):
            short_loop()
            column = column_at(own, r, at)
            if not -1 <= column < own.n:
                return -1
            if not is_free(own, column) or (own.is_dense and own.J[r * own.width + at] == 0):
                continue
            if count and (not rises or column <= columns[count - 1]):
                if 0 <= place[column] < count and columns[place[column]] == column:
                    continue
                rises = False
            columns[count], place[column], count = column, count, count + 1
    if not rises:
        _sort(columns, count, place)
    return count


@inline
def _sort(columns: Span, count: int, place: Span) -> None:
    for k in range(1, count):
        column, at = columns[k], k
        while at and columns[at - 1] > column:
            short_loop()
            columns[at], at = columns[at - 1], at - 1
        columns[at] = column
    for k in range(count):
        short_loop()
        place[columns[k]] = k


@inline
def has_weight(own: World, row: int, stop: int) -> bool:
    found = False
    for k in range(row * own.cone, stop * own.cone):
        short_loop()
        found |= own.d[k] != 0
    return found


@inline
def is_symmetric(own: World, row: int, tolerance: float) -> bool:
    """Whether the d of the cone that starts here is. See `MIRROR_EPSILONS`."""
    d, k, agrees = numbers(own.d, row * own.cone), own.cone, True
    for a in range(1, k):
        for b in range(a):
            short_loop()
            gap = abs(d[a * k + b] - d[b * k + a])
            if gap:
                mean = math.sqrt(abs(d[a * k + a])) * math.sqrt(abs(d[b * k + b]))
                agrees &= not gap > tolerance * max(mean, abs(d[a * k + b]))
    return agrees


@inline
def read_values(own: World, row: int, stop: int, count: int, contact: Contact, lanes: Lanes) -> int:
    """Fill J and D J, once the `count` columns are read. Return how many rows they have."""
    J, DJ, stride = vectors(contact.J, 0, lanes), vectors(contact.DJ, 0, lanes), contact.stride
    apart, length, kept, k = stride // len(lanes), (count - 1) // len(lanes) + 1, index(0), own.cone
    width = used_width(own, row) if k == 1 else own.width
    for r in range(row, stop):
        if k == 1 and own.d[r] == 0:
            continue
        for v in range(length):
            short_loop()
            J[kept * apart + v] = zero_like(J[0])
        for at in range(width):
            short_loop()
            column, value = column_at(own, r, at), own.J[r * own.width + at]
            if is_free(own, column) and (value != 0 or not own.is_dense):
                contact.J[kept * stride + contact.place[column]] += value
        contact.sums[kept], kept = own.d[r], kept + 1
    for r in range(kept):
        for v in range(length):
            short_loop()
            total = J[r * apart + v] * contact.sums[r] if k == 1 else zero_like(J[0])
            for other in range(k if k > 1 else 0):
                short_loop()
                total = fma(total, J[other * apart + v], own.d[(row + r) * k + other])
            DJ[r * apart + v] = total
    return kept


@inline
def sum_row(contact: Contact, a: int, rows: int, lanes: Lanes) -> None:
    """Fill `sums` with row a of the term, up to its diagonal."""
    sums, apart = vectors(contact.sums, 0, lanes), contact.stride // len(lanes)
    DJ = vectors(contact.DJ, 0, lanes)
    for v in range(a // len(lanes) + 1):
        short_loop()
        total = DJ[v] * contact.J[a]
        for r in range(1, rows):
            short_loop()
            total = fma(total, DJ[r * apart + v], contact.J[r * contact.stride + a])
        sums[v] = total


@inline
def find_in_row(bodies: Bodies, row: int, columns: Span, count: int, found: Span) -> bool:
    """Whether a row of M has these rising columns. If so, `found` gets their places in it."""
    own, at = numbers(bodies.lower.columns, numbers(bodies.lower.start, row)[0]), index(0)
    for k in range(count):  # none is past the diagonal, which ends the row
        while own[at] < columns[k]:
            short_loop()
            at += 1
        if own[at] != columns[k]:
            return False
        found[k] = at
    return True


@inline
def fits(bodies: Bodies, columns: Span, count: int, found: Span) -> bool:
    """Whether M's pattern has every pair of these columns."""
    for a in range(count - 1, 0, -1):
        if not find_in_row(bodies, columns[a], columns, a + 1, found):
            return False
        if bodies.is_nested[columns[a]]:
            break
    return True
