"""Products with CSR and BSR matrices, and maps between values arrays.

Each row of a result has one owner, which sums it in the order of the tables.
"""

from typing import NamedTuple

from blocksolve._runtime.jit import inline
from blocksolve.analysis.indexing import Gather, Indices
from blocksolve.analysis.storage.conversion import Product
from blocksolve.backends.cpu.iterative.streaming import prefetch_ahead
from blocksolve.backends.cpu.llvm.blocks import padded, trimmed
from blocksolve.backends.cpu.llvm.floats import convert
from blocksolve.backends.cpu.llvm.spans import Span, numbers, prefetch, short_loop, vectors
from blocksolve.backends.cpu.llvm.vectors import Lanes, Vector, fma, lane, lanes_of, repeat, splat
from blocksolve.backends.cpu.runtime.arrays import as_input, as_mask
from blocksolve.backends.cpu.runtime.matvec import (
    System,
    Vectors,
    as_vectors,
    open_system,
    store,
    zero_for,
)
from blocksolve.backends.cpu.runtime.scheduler import parallel
from blocksolve.backends.cpu.runtime.shares import (
    Pieces,
    cut,
    first_piece,
    rest_or_next,
    rows_from,
    share_of,
)
from blocksolve.backends.cpu.runtime.threads import workers_for
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.iterative import Matvec

NANOSECONDS_PER_ENTRY = 0.7
# Up to this size a whole block is one vector. Larger blocks share a kernel that takes any size.
WIDEST_VECTOR_BLOCK = 8
# Several columns go through this many rows at a time, so that the matrix is read from memory once.
CHUNK_ROWS = 128
# In a mesh the next rows read the next nodes of x, at more places than the hardware can follow.
NODES_AHEAD = 4


class _World(NamedTuple):
    """A world's blocks and its x, by block column."""

    blocks: Span
    columns: Span
    nodes: Span
    entries: Lanes


def gather(
    table: Gather, values: Array, out: Array, worlds: int, where: Array | None = None
) -> None:
    if out.size:
        workers = workers_for(2 * NANOSECONDS_PER_ENTRY * out.size, out.size)
        source = as_input(values), values.size // worlds, as_mask(where)
        _gather(workers, table, *source, out.ravel())


def product(rows: Product, values: Array, matvec: Matvec) -> None:
    if not matvec.y.size:
        return
    entries = matvec.worlds * len(rows.columns) * rows.blocksize**2 * matvec.columns
    workers = workers_for(NANOSECONDS_PER_ENTRY * (entries + matvec.y.size), matvec.y.size)
    matrix = as_input(rows.start), as_input(rows.columns), as_input(values)
    shared = *matrix, as_vectors(matvec), zero_for(matvec)
    if rows.blocksize == 1:
        _csr_product(workers, *shared, rows.slots)
    elif matvec.columns == 1 and rows.blocksize <= WIDEST_VECTOR_BLOCK:
        lanes = lanes_of(rows.blocksize), lanes_of(rows.blocksize**2)
        pieces = cut(matvec.y.size // rows.blocksize, workers)
        _bsr_product(workers, *shared, pieces, *lanes)
    else:
        _bsr_columns_product(workers, *shared, rows.blocksize)


@parallel
def _gather(
    worker: int, workers: int, table: Gather, values: Array, slots: int, where: Array, out: Array
) -> None:
    """`values` is `(worlds, slots)`. Workers share out `out`, and sum duplicates in float64."""
    start, slot, count = numbers(table.start, 0), numbers(table.slots, 0), len(table.start) - 1
    position, end = share_of(len(out), worker, workers)
    while position < end:
        world, first, stop = rows_from(position, end, count)
        source, target = numbers(values, world * slots), numbers(out, world * count)
        if not len(where) or where[world]:
            for i in range(first, stop):
                total = 0.0
                for e in range(start[i], start[i + 1]):
                    total += source[slot[e]]
                target[i] = total
        position += stop - first


@parallel
def _csr_product(
    worker: int,
    workers: int,
    start: Indices,
    indices: Indices,
    values: Array,
    v: Vectors,
    zero: float,
    slots: Indices | None,
) -> None:
    """Workers share out all worlds' rows of y.

    Entry `e` is a world's `values[e]`, or with `slots` its `values[slots[e]]`.
    """
    rows, pointer, index = len(start) - 1, numbers(start, 0), numbers(indices, 0)
    position, end = share_of(v.worlds * rows, worker, workers)
    chunk = CHUNK_ROWS if v.columns > 1 else rows
    while position < end:
        world, first, stop = rows_from(position, min(end, position + chunk), rows)
        A = numbers(values, len(values) // v.worlds * world)
        for column in range(v.columns):
            system = open_system(v, world, column)
            if slots is None and system.stride == 1 and system.gate:
                for i in range(first, stop):
                    store(system, i, _sum_row(zero, A, index, pointer[i], pointer[i + 1], system.x))
                continue
            for i in range(first, stop if system.gate else first):
                total = zero
                for e in range(pointer[i], pointer[i + 1]):
                    entry = A[e] if slots is None else A[numbers(slots, 0)[e]]
                    total += type(zero)(entry) * system.x[index[e] * system.stride]
                store(system, i, total)
        position += stop - first


@inline
def _sum_row(total: float, A: Span, index: Span, first: int, stop: int, x: Span) -> float:
    """The plain loop's sum, by fours. LLVM's own unrolling costs a short row more than it gains."""
    prefetch_ahead(numbers(A, first), 1)
    while first + 4 <= stop:
        short_loop()
        prefetch_ahead(numbers(A, first + 4), 1)
        prefetch_ahead(numbers(index, first), 1)
        for k in range(4):
            total += type(total)(A[first + k]) * x[index[first + k]]
        first += 4
    for e in range(first, stop):
        short_loop()
        total += type(total)(A[e]) * x[index[e]]
    return total


@parallel
def _bsr_product(
    worker: int,
    workers: int,
    start: Indices,
    indices: Indices,
    values: Array,
    v: Vectors,
    zero: float,
    pieces: Pieces,
    lanes: Lanes,
    entries: Lanes,
) -> None:
    """One column. A worker owns the block rows of y in its pieces, and a block is one vector.

    It sums a row from each half of a piece at a time, since a core reads memory faster from two
    places than from one. More gain nothing.
    """
    rows, pointer = len(start) - 1, numbers(start, 0)
    position, end = first_piece(pieces, worker)
    while position < end:
        world, first, stop = rows_from(position, end, rows)
        system, half = open_system(v, world, 0), (stop - first + 1) // 2
        blocks = vectors(values, len(values) // v.worlds * world, entries)
        A = _World(blocks, numbers(indices, 0), vectors(system.x, 0, lanes), entries)
        for i in range(first, first + half if system.gate else first):
            upper, lower = _row(pointer, i, stop), _row(pointer, i + half, stop)
            above = below = padded(splat(zero, entries))
            for k in range(max(upper[1], lower[1])):
                above, below = _add_block(above, A, upper, k), _add_block(below, A, lower, k)
            _store_rows(system, i, above, lanes)
            if i + half < stop:
                _store_rows(system, i + half, below, lanes)
        position, end = rest_or_next(pieces, position + stop - first, end)


@inline
def _row(pointer: Span, i: int, stop: int) -> tuple[int, int]:
    """A row's first block and the number of its blocks, which is 0 from `stop` on."""
    first = pointer[min(i, stop)]
    return first, pointer[min(i + 1, stop)] - first


@inline
def _add_block(total: Vector, A: _World, row: tuple[int, int], k: int) -> Vector:
    """Add the products of each entry of the row's block `k`, if it has that many."""
    if k >= row[1]:
        return total
    e, like = row[0] + k, lane(total, 0)
    prefetch_ahead(numbers(A.blocks, e * len(A.entries)), len(A.entries))
    prefetch(A.nodes, A.columns[e] + NODES_AHEAD)
    x = repeat(convert(A.nodes[A.columns[e]], like), A.entries)
    return padded(fma(trimmed(total, A.entries), convert(A.blocks[e], like), x))


@inline
def _store_rows(system: System, i: int, total: Vector, lanes: Lanes) -> None:
    size = len(lanes)
    for r in range(size):
        row = lane(total, r * size)
        for c in range(1, size):
            row += lane(total, r * size + c)
        store(system, i * size + r, row)


@parallel
def _bsr_columns_product(
    worker: int,
    workers: int,
    start: Indices,
    indices: Indices,
    values: Array,
    v: Vectors,
    zero: float,
    size: int,
) -> None:
    """Blocks of any size, row after row. Workers share out the scalar rows."""
    rows, pointer, index = (len(start) - 1) * size, numbers(start, 0), numbers(indices, 0)
    position, end = share_of(v.worlds * rows, worker, workers)
    while position < end:
        world, first, stop = rows_from(position, min(end, position + CHUNK_ROWS), rows)
        A = numbers(values, len(values) // v.worlds * world)
        for column in range(v.columns):
            system = open_system(v, world, column)
            for row in range(first, stop if system.gate else first):
                (i, r), total = divmod(row, size), zero
                for e in range(pointer[i], pointer[i + 1]):
                    for k in range(size):
                        entry = type(zero)(A[(e * size + r) * size + k])
                        total += entry * system.x[(index[e] * size + k) * system.stride]
                store(system, row, total)
        position += stop - first
