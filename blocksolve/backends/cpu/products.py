"""Products with CSR and BSR matrices, and maps between values arrays.

Each row of a result has one owner, which sums it in the order of the tables.
"""

from blocksolve._jit import kernel, step
from blocksolve.analysis.conversion import Product
from blocksolve.analysis.indexing import Gather, Indices
from blocksolve.backends.cpu import threads
from blocksolve.backends.cpu.arrays import as_input
from blocksolve.backends.cpu.simd import Lanes, fma, horizontal_sum, lanes_of, zero_like
from blocksolve.backends.cpu.spans import Span, numbers, vectors
from blocksolve.backends.cpu.threads import share_of
from blocksolve.backends.protocol import Array

NANOSECONDS_PER_ENTRY = 0.7
# Up to this size a block's row is one vector. Larger blocks share a kernel that takes any size.
WIDEST_VECTOR_BLOCK = 16


def gather(table: Gather, values: Array, out: Array, worlds: int) -> None:
    if out.size:
        workers = threads.workers_for(2 * NANOSECONDS_PER_ENTRY * out.size, out.size)
        threads.run(_gather, workers, table, as_input(values), out.ravel(), values.size // worlds)


def product(rows: Product, values: Array, x: Array, y: Array, worlds: int, columns: int) -> None:
    if not y.size:
        return
    entries = worlds * len(rows.columns) * rows.blocksize**2
    workers = threads.workers_for(NANOSECONDS_PER_ENTRY * (entries * columns + y.size), y.size)
    arrays = as_input(rows.start), as_input(rows.columns), as_input(values), as_input(x), y.ravel()
    if rows.blocksize == 1:
        threads.run(_csr_product, workers, *arrays, worlds, columns, rows.slots)
    elif columns == 1 and rows.blocksize <= WIDEST_VECTOR_BLOCK:
        threads.run(_bsr_product, workers, *arrays, worlds, lanes_of(rows.blocksize))
    else:
        threads.run(_bsr_columns_product, workers, *arrays, worlds, columns, rows.blocksize)


@kernel
def _gather(
    worker: int, workers: int, table: Gather, values: Array, out: Array, slots: int
) -> None:
    start, slot, count = numbers(table.start, 0), numbers(table.slots, 0), len(table.start) - 1
    position, end = share_of(len(out), worker, workers)
    while position < end:
        world, first, stop = _rows_from(position, end, count)
        source, target = numbers(values, world * slots), numbers(out, world * count)
        for i in range(first, stop):
            total = 0.0
            for e in range(start[i], start[i + 1]):
                total += source[slot[e]]
            target[i] = total
        position += stop - first


@step
def _rows_from(position: int, end: int, rows: int) -> tuple[int, int, int]:
    """The world at `position` in all worlds' rows, and its range of rows before `end`."""
    world, first = divmod(position, rows)
    return world, first, min(rows, first + end - position)


@kernel
def _csr_product(
    worker: int,
    workers: int,
    start: Indices,
    indices: Indices,
    values: Array,
    x: Array,
    y: Array,
    worlds: int,
    columns: int,
    slots: Indices | None,
) -> None:
    rows, pointer, index = len(start) - 1, numbers(start, 0), numbers(indices, 0)
    position, end = share_of(worlds * rows, worker, workers)
    while position < end:
        world, first, stop = _rows_from(position, end, rows)
        A, source, target = _of_world(values, x, y, world, worlds)
        for i in range(first, stop):
            for c in range(columns):
                total = values.dtype.type(0)
                for e in range(pointer[i], pointer[i + 1]):
                    entry = A[e] if slots is None else A[numbers(slots, 0)[e]]
                    total += entry * source[index[e] * columns + c]
                target[i * columns + c] = total
        position += stop - first


@kernel
def _bsr_product(
    worker: int,
    workers: int,
    start: Indices,
    indices: Indices,
    values: Array,
    x: Array,
    y: Array,
    worlds: int,
    lanes: Lanes,
) -> None:
    rows, pointer, index = len(start) - 1, numbers(start, 0), numbers(indices, 0)
    size, (position, end) = len(lanes), share_of(worlds * rows, worker, workers)
    while position < end:
        world, first, stop = _rows_from(position, end, rows)
        A, source, target = _of_world(values, x, y, world, worlds)
        for i in range(first, stop):
            for r in range(size):
                total = zero_like(vectors(target, 0, lanes)[0])
                for e in range(pointer[i], pointer[i + 1]):
                    row = vectors(A, (e * size + r) * size, lanes)[0]
                    total = fma(total, row, vectors(source, index[e] * size, lanes)[0])
                target[i * size + r] = horizontal_sum(total)
        position += stop - first


@kernel
def _bsr_columns_product(
    worker: int,
    workers: int,
    start: Indices,
    indices: Indices,
    values: Array,
    x: Array,
    y: Array,
    worlds: int,
    columns: int,
    size: int,
) -> None:
    rows, pointer, index = (len(start) - 1) * size, numbers(start, 0), numbers(indices, 0)
    position, end = share_of(worlds * rows, worker, workers)
    while position < end:
        world, first, stop = _rows_from(position, end, rows)
        A, source, target = _of_world(values, x, y, world, worlds)
        for row in range(first, stop):
            i, r = divmod(row, size)
            for c in range(columns):
                total = values.dtype.type(0)
                for e in range(pointer[i], pointer[i + 1]):
                    for k in range(size):
                        entry = A[(e * size + r) * size + k]
                        total += entry * source[(index[e] * size + k) * columns + c]
                target[row * columns + c] = total
        position += stop - first


@step
def _of_world(
    values: Array, x: Array, y: Array, world: int, worlds: int
) -> tuple[Span, Span, Span]:
    return (
        numbers(values, len(values) // worlds * world),
        numbers(x, len(x) // worlds * world),
        numbers(y, len(y) // worlds * world),
    )
