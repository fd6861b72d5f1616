"""Products with CSR and BSR matrices, and maps between values arrays. See products.cu."""

from typing import NamedTuple

from blocksolve.analysis.indexing import Gather
from blocksolve.analysis.storage.conversion import Product
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import (
    ANY_SIZE,
    WARP,
    cover,
    cover_matvec,
    in_both_types,
    instance,
)
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.iterative import Matvec

# The block sizes of mechanics and of flow have their loop unrolled. Others share one kernel.
UNROLLED_SIZES = 2, 3, 4, 5, 6
# A CSR row is shared by as many threads as leaves each about this many entries.
ENTRIES_PER_LANE = 2

FILE = "iterative/products.cu"
INSTANCES: dict[str, tuple[str, ...]] = {
    FILE: (
        *in_both_types("csr_product"),
        *(
            name
            for size in (*UNROLLED_SIZES, ANY_SIZE)
            for name in in_both_types("bsr_product", size)
        ),
        *in_both_types("gather"),
        *in_both_types("scale"),
    )
}


class Matrix(NamedTuple):
    start: Array
    indices: Array
    slots: Array | None
    values: Array
    stored: int
    height: int
    width: int
    blocksize: int


def as_matrix(rows: Product, values: Array, worlds: int) -> Matrix:
    start, columns, slots, size, width = rows
    height = (start.size - 1) * size
    return Matrix(start, columns, slots, values, values.size // worlds, height, width, size)


def gather(
    device: Device, table: Gather, values: Array, out: Array, worlds: int, where: Array | None
) -> None:
    if out.size:
        kernel = device.kernel(FILE, instance("gather", out.dtype))
        count, stored = out.size // worlds, values.size // worlds
        kernel(*cover(out.size), *table, count, values, stored, out, worlds, where)


def scale(device: Device, alpha: float, values: Array, out: Array) -> None:
    kernel = device.kernel(FILE, instance("scale", out.dtype))
    kernel(*cover(out.size), alpha, values, out, out.size)


def product(device: Device, rows: Product, values: Array, matvec: Matvec) -> None:
    y, size = matvec.y, rows.blocksize
    if not y.size:
        return
    A = as_matrix(rows, values, matvec.worlds)
    if size == 1:
        # With several columns, adjacent threads already read one value and adjacent entries of x.
        bits = lane_bits(rows.columns.size // A.height) if matvec.columns == 1 else 0
        kernel = device.kernel(FILE, instance("csr_product", y.dtype))
        kernel(*cover_matvec(device, matvec, y.size << bits), A, bits, matvec)
    else:
        unrolled = size if size in UNROLLED_SIZES else ANY_SIZE
        kernel = device.kernel(FILE, instance("bsr_product", y.dtype, unrolled))
        kernel(*cover_matvec(device, matvec, y.size), A, matvec)


def lane_bits(mean_length: int) -> int:
    return min(max(mean_length // ENTRIES_PER_LANE, 1), WARP).bit_length() - 1
