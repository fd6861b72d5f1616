"""The terms of Jᵀ D J, a *contact* at a time: cones or rows that are alike, or one cone."""

from typing import NamedTuple

from blocksolve._runtime.jit import index, inline
from blocksolve.analysis.symbolic.islands import Bodies
from blocksolve.backends.cpu.contacts.rows import (
    CHUNK,
    MOST_ALIKE,
    QUAD,
    World,
    column_at,
    count_alike,
    is_free,
    read_chunk,
    used_width,
)
from blocksolve.backends.cpu.direct.checks import allowed_gap
from blocksolve.backends.cpu.llvm.spans import Span, numbers, short_loop, vectors
from blocksolve.backends.cpu.llvm.vectors import Vector, fma, zero_like


class Contact(NamedTuple):
    """A worker's memory for the contact at hand."""

    columns: Span  # those that it touches, rising
    place: Span  # by column: where it is among them, if it is. Any other holds anything.
    J: Span  # its rows on those columns, `stride` apart
    DJ: Span
    tile: Span  # 4×4 of the term
    stride: int


@inline
def end_of_contact(own: World, row: int) -> tuple[int, bool]:
    """The row after the contact that starts here, and whether all its rows are alike."""
    alike = 0 if own.is_dense else count_alike(own, row, min(most_rows(own.cone), own.live - row))
    if alike < own.cone:
        return row + own.cone, False
    return row + (alike if own.cone == 1 else alike - alike % own.cone), True


@inline
def most_rows(cone: int) -> int:
    return max(cone, MOST_ALIKE)


@inline
def copy_columns(own: World, row: int, contact: Contact) -> int:
    """Fill `columns` from a *plain* row, whose columns are good, free and rising. Else give -1."""
    given, count = numbers(own.columns, row * own.width), used_width(own, row)
    if count > own.n:
        return -1
    previous, is_plain = index(-1), True
    for at in range(count):
        short_loop()
        is_plain &= previous < given[at]
        contact.columns[at] = previous = given[at]
    is_plain &= previous < own.n
    for at in range(count if is_plain and len(own.fixed) else 0):
        short_loop()
        is_plain &= not own.fixed[given[at]]
    return count if is_plain else -1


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
def is_symmetric(own: World, row: int, stop: int, tolerance: float) -> bool:
    """Whether each d of the cones in these rows is. See `MIRROR_EPSILONS`."""
    k, agrees = own.cone, True
    while k > 1 and row < stop:
        d, row = numbers(own.d, row * k), row + k
        if k == 3 and (d[1] == d[3]) & (d[2] == d[6]) & (d[5] == d[7]):
            continue
        for a in range(1, k):
            for b in range(a):
                short_loop()
                gap = abs(d[a * k + b] - d[b * k + a])
                if gap > tolerance * abs(d[a * k + b]):
                    agrees &= not gap > allowed_gap(abs(d[a * k + a]), abs(d[b * k + b]), tolerance)
    return agrees


@inline
def read_values(
    own: World, row: int, stop: int, count: int, is_plain: bool, contact: Contact
) -> int:
    """Fill J and D J, once the `count` columns are read. Return how many rows have weight."""
    if is_plain and own.cone == 1:
        return _copy_rows(own, row, stop, count, contact)
    if is_plain and own.cone == 3:
        return _copy_triples(own, row, stop, count, contact)
    J, DJ = vectors(contact.J, 0, CHUNK), vectors(contact.DJ, 0, CHUNK)
    apart, length = contact.stride // len(CHUNK), (count + len(CHUNK) - 1) // len(CHUNK)
    kept, k = index(0), own.cone
    for top in range(row, stop, k):
        if not _has_weight(own, top, k):
            continue
        for r in range(k):
            for v in range(length):
                short_loop()
                values = read_chunk(own, top + r, v * len(CHUNK)) if is_plain else zero_like(J[0])
                J[(kept + r) * apart + v] = values
            for at in range(0 if is_plain else used_width(own, top + r)):
                short_loop()
                column, value = column_at(own, top + r, at), own.J[(top + r) * own.width + at]
                if is_free(own, column) and (value != 0 or not own.is_dense):
                    contact.J[(kept + r) * contact.stride + contact.place[column]] += value
        for r in range(k):
            for v in range(length):
                total = zero_like(J[0])
                for other in range(k):
                    short_loop()
                    total = fma(total, J[(kept + other) * apart + v], own.d[(top + r) * k + other])
                DJ[(kept + r) * apart + v] = total
        kept += k
    return kept


@inline
def _has_weight(own: World, row: int, k: int) -> bool:
    for at in range(row * k, (row + k) * k):
        short_loop()
        if own.d[at] != 0:
            return True
    return False


@inline
def _copy_rows(own: World, row: int, stop: int, count: int, contact: Contact) -> int:
    """With no branch on d: a row that has no weight is overwritten by the next."""
    kept = index(0)
    for place in range(0, count, len(CHUNK)):
        kept = index(0)
        for r in range(row, stop):
            short_loop()
            at, values = kept * contact.stride + place, read_chunk(own, r, place)
            vectors(contact.J, at, CHUNK)[0] = values
            vectors(contact.DJ, at, CHUNK)[0] = values * own.d[r]
            kept += own.d[r] != 0
    return kept


@inline
def _copy_triples(own: World, row: int, stop: int, count: int, contact: Contact) -> int:
    kept = index(0)
    for top in range(row, stop, 3):
        if not _has_weight(own, top, index(3)):
            continue
        for place in range(0, count, len(CHUNK)):
            x, y = read_chunk(own, top, place), read_chunk(own, top + 1, place)
            rows = x, y, read_chunk(own, top + 2, place)
            for r in range(3):
                at, d = (kept + r) * contact.stride + place, numbers(own.d, 3 * (top + r))
                vectors(contact.J, at, CHUNK)[0] = rows[r]
                vectors(contact.DJ, at, CHUNK)[0] = fma(fma(x * d[0], y, d[1]), rows[2], d[2])
        kept += 3
    return kept


@inline
def sum_tile(contact: Contact, top: int, left: int, rows: int) -> tuple[Vector, ...]:
    """Four of the term's rows, on four of its columns. What is past its edge holds anything."""
    J, DJ = numbers(contact.J, top), numbers(contact.DJ, left)
    s0 = s1 = s2 = s3 = zero_like(vectors(DJ, 0, QUAD)[0])
    for r in range(rows):
        short_loop()
        row, weighed = numbers(J, r * contact.stride), vectors(DJ, r * contact.stride, QUAD)[0]
        s0, s1 = fma(s0, weighed, row[0]), fma(s1, weighed, row[1])
        s2, s3 = fma(s2, weighed, row[2]), fma(s3, weighed, row[3])
    return s0, s1, s2, s3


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
