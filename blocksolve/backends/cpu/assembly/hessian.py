"""M + Jᵀ D J: into the blocks of a sparse result, and into a dense matrix for each world."""

from typing import NamedTuple

import numpy as np

from blocksolve._runtime.jit import inline, kernel
from blocksolve.analysis.assembly.union import Terms
from blocksolve.analysis.indexing import Gather, Indices
from blocksolve.backends.cpu.assembly.sums import flat, prefetch_target
from blocksolve.backends.cpu.llvm.floats import convert
from blocksolve.backends.cpu.llvm.spans import Span, numbers, short_loop, vectors
from blocksolve.backends.cpu.llvm.vectors import Lanes, fma, lanes_of, splat
from blocksolve.backends.cpu.runtime.scheduler import parallel
from blocksolve.backends.cpu.runtime.shares import rows_from, share_of
from blocksolve.backends.cpu.runtime.threads import workers_for
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.assembly import Contacts, Source

NANOSECONDS_PER_PRODUCT, NANOSECONDS_PER_DENSE_PRODUCT = 0.7, 0.1
# The row of a block is one vector up to this size. Four such rows of a dense product fit in the
# registers of any CPU.
WIDEST_VECTOR = 8


class _Rows(NamedTuple):
    """One world's J and d."""

    J: Span
    d: Span
    live: int
    width: int
    cone: int


def add_products(
    terms: Terms, targets: Indices, size: int, J: Source, d: Source, out: Array
) -> None:
    if products := len(out) * len(terms.left) * size**2:
        workers = workers_for(NANOSECONDS_PER_PRODUCT * products, products)
        lanes = lanes_of(size if size <= WIDEST_VECTOR else 1)
        _add_products(workers, terms, targets, size, lanes, flat(J), flat(d), out)


def add_cone_products(
    terms: Terms, targets: Indices, size: int, cone: int, J: Source, d: Source, out: Array
) -> None:
    if products := len(out) * len(terms.left) * (size * cone) ** 2:
        workers = workers_for(NANOSECONDS_PER_PRODUCT * products, products)
        _add_cone_products(workers, terms, targets, size, cone, flat(J), flat(d), out)


def dense_hessian(cells: Gather | None, M: Source, contacts: Contacts, out: Array) -> None:
    J, columns, d, count, fixed, rows, width, n, cone = contacts
    assert d is not None
    columns = None if columns is None else flat(columns)
    count = flat(Source(np.array(rows), 0) if count is None else count)
    contacts = Contacts(flat(J), columns, flat(d), count, fixed, rows, width, n, cone)
    _check_indices(count, columns, contacts, len(out))
    if not out.size:
        return
    each = NANOSECONDS_PER_DENSE_PRODUCT if columns is None else NANOSECONDS_PER_PRODUCT
    workers = workers_for(out.size + each * len(out) * rows * cone * width**2, len(out))
    lanes = lanes_of(WIDEST_VECTOR if n >= WIDEST_VECTOR else 1)
    _dense_hessian(workers, cells, flat(M), contacts, flat(d), count, columns, fixed, lanes, out)


def _check_indices(count: Source, columns: Source | None, contacts: Contacts, worlds: int) -> None:
    rows, width, n, cone = contacts.rows, contacts.width, contacts.n, contacts.cone
    world, entry = _find_bad_index(count, columns, rows, width, n, cone, worlds)
    if world < 0:
        return
    if columns is None or entry < 0:
        whole = f", and a multiple of the {cone} rows of a cone" * (cone > 1)
        raise ValueError(
            f"count is {count.values[world * count.stride]} in world {world}, "
            f"but must be from 0 to the {rows} rows of J{whole}"
        )
    raise ValueError(
        f"columns has {columns.values[world * columns.stride + entry]} in row {entry // width} of "
        f"world {world}, but a column must be at least 0 and below {n}, or -1 for padding"
    )


@parallel
def _add_products(
    worker: int,
    workers: int,
    terms: Terms,
    targets: Indices,
    size: int,
    lanes: Lanes,
    J: Source,
    d: Source,
    out: Array,
) -> None:
    """A worker owns a range of the product's blocks, and their targets in each world of `out`.

    See `Terms` for the pieces of J.
    """
    start, row = numbers(terms.start, 0), numbers(terms.rows, 0)
    left, right, zero = numbers(terms.left, 0), numbers(terms.right, 0), out.dtype.type(0)
    if len(lanes) > 1:
        size = len(lanes)  # now a constant, so that the loops over a block unroll
    position, end = share_of(len(out) * len(targets), worker, workers)
    while position < end:
        world, first, stop = rows_from(position, end, len(targets))
        pieces, weights = numbers(J.values, world * J.stride), numbers(d.values, world * d.stride)
        for k in range(first, stop):
            prefetch_target(targets, k, size * size, numbers(out, world * out.shape[1]))
            block = numbers(out, world * out.shape[1] + numbers(targets, 0)[k] * size * size)
            for r in range(size):
                for c in range(0, size, len(lanes)):
                    target = vectors(block, r * size + c, lanes)
                    total = convert(target[0], 0.0)
                    for e in range(start[k], start[k + 1]):
                        piece = convert(vectors(pieces, right[e] * size + c, lanes)[0], 0.0)
                        total = fma(
                            total, weights[row[left[e]]], piece * pieces[left[e] * size + r]
                        )
                    target[0] = convert(total, zero)
        position += stop - first


@parallel
def _add_cone_products(
    worker: int,
    workers: int,
    terms: Terms,
    targets: Indices,
    size: int,
    cone: int,
    J: Source,
    d: Source,
    out: Array,
) -> None:
    """The same for pieces of `cone` rows. A term takes the later of its two columns first."""
    start, cone_of = numbers(terms.start, 0), numbers(terms.rows, 0)
    left, right, area = numbers(terms.left, 0), numbers(terms.right, 0), cone * size
    position, end = share_of(len(out) * len(targets), worker, workers)
    while position < end:
        world, first, stop = rows_from(position, end, len(targets))
        pieces, weights = numbers(J.values, world * J.stride), numbers(d.values, world * d.stride)
        for k in range(first, stop):
            block = numbers(out, world * out.shape[1] + numbers(targets, 0)[k] * size * size)
            for r in range(size):
                for c in range(size):
                    total = np.float64(block[r * size + c])
                    for e in range(start[k], start[k + 1]):
                        a, b = left[e] * area + r, right[e] * area + c
                        u, v = numbers(pieces, max(a, b)), numbers(pieces, min(a, b))
                        own = numbers(weights, cone_of[left[e]] * cone * cone)
                        total += _cone_term(u, own, v, cone, size)
                    block[r * size + c] = total
        position += stop - first


@inline
def _cone_term(u: Span, d: Span, v: Span, cone: int, stride: int) -> float:
    """uᵀ (d + dᵀ) v / 2, in float64."""
    total = 0.0
    for p in range(cone):
        for q in range(cone):
            short_loop()
            total += _coupling(d, cone, p, q) * (np.float64(u[p * stride]) * v[q * stride])
    return total


@inline
def _coupling(d: Span, cone: int, p: int, q: int) -> float:
    """An entry of the symmetric part of a cone's block, in float64."""
    return 0.5 * d[p * cone + q] + 0.5 * d[q * cone + p]


@kernel
def _find_bad_index(
    count: Source, columns: Source | None, rows: int, width: int, n: int, cone: int, worlds: int
) -> tuple[int, int]:
    """The first world with an index out of range, and its entry of `columns`; or -1 for either."""
    for world in range(worlds):
        live = count.values[world * count.stride]
        if not 0 <= live <= rows or live % cone:
            return world, -1
        if columns is not None:
            column = numbers(columns.values, world * columns.stride)
            for e in range(live * width):
                if not -1 <= column[e] < n:
                    return world, e
    return -1, -1


@parallel
def _dense_hessian(
    worker: int,
    workers: int,
    cells: Gather | None,
    M: Source,
    contacts: Contacts,
    d: Source,
    count: Source,
    columns: Source | None,
    fixed: Array | None,
    lanes: Lanes,
    out: Array,
) -> None:
    """`out` is `(worlds, n, n)`, and a worker owns whole worlds.

    It leaves Jᵀ D J in the lower triangle, and then adds M to both.
    """
    J, n = contacts.J, contacts.n
    first, stop = share_of(len(out), worker, workers)
    for world in range(first, stop):
        H, live = numbers(out, world * n * n), numbers(count.values, 0)[world * count.stride]
        weights = numbers(d.values, world * d.stride)
        values = numbers(J.values, world * J.stride)
        rows = _Rows(values, weights, live, contacts.width, contacts.cone)
        if columns is None:
            _multiply_dense(rows, n, splat(out.dtype.type(0), lanes), lanes, H)
        else:
            _multiply_padded(rows, numbers(columns.values, world * columns.stride), n, H)
        if fixed is not None:
            _clear_fixed(numbers(fixed, 0), n, H)
        mass = numbers(M.values, world * M.stride)
        for i in range(n):
            for j in range(i + 1):
                product = H[i * n + j]
                H[i * n + j] = _entry(cells, mass, i * n + j) + product
                H[j * n + i] = _entry(cells, mass, j * n + i) + product


@inline
def _multiply_dense(rows: _Rows, n: int, zero: Array, lanes: Lanes, H: Span) -> None:
    """Tiles of 4 rows by a vector. One that would pass the edge steps back, and stores again."""
    for i0 in range(0, n, 4):
        i1, i2, i3 = min(i0 + 1, n - 1), min(i0 + 2, n - 1), min(i0 + 3, n - 1)
        for tile in range(0, i3 + 1, len(lanes)):
            j = min(tile, n - len(lanes))
            t0 = t1 = t2 = t3 = zero
            for r in range(rows.live):
                row = numbers(rows.J, r * n)
                if rows.cone == 1:
                    weighted = vectors(row, j, lanes)[0] * rows.d[r]
                else:
                    weighted = _weigh_by_cone(rows, r, j, zero, lanes)
                t0, t1 = fma(t0, weighted, row[i0]), fma(t1, weighted, row[i1])
                t2, t3 = fma(t2, weighted, row[i2]), fma(t3, weighted, row[i3])
            vectors(H, i0 * n + j, lanes)[0], vectors(H, i1 * n + j, lanes)[0] = t0, t1
            vectors(H, i2 * n + j, lanes)[0], vectors(H, i3 * n + j, lanes)[0] = t2, t3


@inline
def _weigh_by_cone(rows: _Rows, r: int, j: int, total: Array, lanes: Lanes) -> Array:
    """Add a vector of row r of D J, from column j on."""
    k, top = rows.cone, r - r % rows.cone
    for q in range(k):
        weight = type(rows.d[0])(_coupling(numbers(rows.d, top * k), k, r - top, q))
        total = fma(total, vectors(rows.J, (top + q) * rows.width + j, lanes)[0], weight)
    return total


@inline
def _multiply_padded(rows: _Rows, columns: Span, n: int, H: Span) -> None:
    for cell in range(n * n):
        H[cell] = 0
    for r in range(rows.live):
        values, column = numbers(rows.J, r * rows.width), numbers(columns, r * rows.width)
        k, p = rows.cone, r % rows.cone
        for a in range(rows.width):
            i, weighted = column[a], rows.d[r * k + p] * values[a]
            if not 0 <= i < n:
                continue
            H[i * n + i] += weighted * values[a]
            _add_pairs(i, weighted, values, column, a, n, H)
            for q in range(p):
                coupled = _coupling(numbers(rows.d, (r - p) * k), k, p, q) * values[a]
                at = (r - p + q) * rows.width
                _add_pairs(i, coupled, numbers(rows.J, at), numbers(columns, at), rows.width, n, H)


@inline
def _add_pairs(
    i: int, weighted: float, values: Span, column: Span, count: int, n: int, H: Span
) -> None:
    """Add the terms of one entry of J, in column i, with `count` earlier ones of its cone."""
    for b in range(count):
        j, term = column[b], weighted * values[b]
        if j == i:  # a repeated column is its own mirror
            H[i * n + i] += term + term
        elif 0 <= j < n:
            H[max(i, j) * n + min(i, j)] += term


@inline
def _clear_fixed(fixed: Span, n: int, H: Span) -> None:
    """A column of J reaches only its own row and column of the product."""
    for i in range(n):
        if fixed[i]:
            for j in range(n):
                H[max(i, j) * n + min(i, j)] = 0


@inline
def _entry(cells: Gather | None, values: Span, cell: int) -> float:
    if cells is None:
        return values[cell]
    start, total = numbers(cells.start, 0), 0.0
    for e in range(start[cell], start[cell + 1]):
        total += values[numbers(cells.slots, 0)[e]]
    return total
