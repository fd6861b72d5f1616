"""One GPU's `Assembly` kernels. See sums.cu, hessian.cu and diagonal.cu."""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.assembly.tiles import BlockGather
from blocksolve.analysis.assembly.union import Terms
from blocksolve.analysis.indexing import Gather
from blocksolve.analysis.storage.block_rows import BlockDiagonal
from blocksolve.backends.cuda.assembly.projection import Projection
from blocksolve.backends.cuda.contacts.rows import flatten
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import WARP, cover, in_both_types, instance
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.assembly import Contacts, Source

TILE, TILE_THREADS = 32, 128  # as in hessian.cu, which gives the reasons
# Every warp of a world's diagonal reads all its live columns. A robot takes one, and a mesh few.
DIAGONAL_SPAN = 256

FILE, HESSIAN_FILE = "assembly/sums.cu", "assembly/hessian.cu"
DIAGONAL_FILE = "assembly/diagonal.cu"
INSTANCES: dict[str, tuple[str, ...]] = {
    FILE: (
        *in_both_types("gather_blocks"),
        *in_both_types("spread_blocks"),
        *in_both_types("add_blocks"),
        *in_both_types("fill_slots"),
        *in_both_types("divide_values"),
    ),
    HESSIAN_FILE: (
        *in_both_types("add_products"),
        *in_both_types("add_cone_products"),
        *in_both_types("dense_hessian"),
    ),
    DIAGONAL_FILE: in_both_types("add_diagonal_blocks"),
}


class _Target(NamedTuple):
    values: Array
    worlds: int
    slots: int


class _Integers(NamedTuple):
    """A source of either width. Neither is there if the source is absent."""

    int32: Array | None
    int64: Array | None
    stride: int


class _Rows(NamedTuple):
    J: Source
    columns: _Integers
    d: Source
    live: _Integers
    fixed: Array | None
    rows: int
    width: int
    n: int
    cone: int


class _DiagonalBlocks(NamedTuple):
    first: Array
    start: Array
    block_of_row: Array
    stored: int


class CudaAssembly:
    """Each kernel but the last two has a thread for each value that it writes."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def gather_blocks(
        self, table: BlockGather, source: Source, out: Array, targets: Array | None = None
    ) -> None:
        count = (table.start.size - 1) * table.height * table.width
        self._launch(FILE, "gather_blocks", count, out, table, source, targets)

    def projection(self, m: int, dtype: DType) -> Projection:
        return Projection(self._device, m, dtype)

    def spread_blocks(self, origins: Array, area: int, source: Source, out: Array) -> None:
        self._launch(FILE, "spread_blocks", out.shape[1], out, origins, area, source)

    def add_blocks(self, targets: Array, area: int, source: Source, out: Array) -> None:
        self._launch(FILE, "add_blocks", targets.size * area, out, targets, area, source)

    def fill_slots(self, slots: Array, value: float, out: Array) -> None:
        self._launch(FILE, "fill_slots", slots.size, out, slots, value)

    def divide(self, divisor: float, values: Array, out: Array) -> None:
        kernel = self._device.kernel(FILE, instance("divide_values", out.dtype))
        kernel(*cover(out.size), divisor, values, out, out.size)

    def overwrite(self, target: Array, source: Array) -> None:
        self._device.overwrite(target, source)

    def add_products(
        self, terms: Terms, targets: Array, size: int, J: Source, d: Source, out: Array
    ) -> None:
        count = targets.size * size**2
        self._launch(HESSIAN_FILE, "add_products", count, out, terms, targets, size, J, d)

    def add_cone_products(
        self, terms: Terms, targets: Array, size: int, cone: int, J: Source, d: Source, out: Array
    ) -> None:
        inputs = terms, targets, size, cone, J, d
        self._launch(HESSIAN_FILE, "add_cone_products", targets.size * size**2, out, *inputs)

    def add_diagonal_blocks(
        self,
        tables: BlockDiagonal,
        block_of_row: Array,
        contacts: Contacts,
        work: Array,
        out: Array,
    ) -> None:
        if out.size:
            (worlds, stored), spans = out.shape, -(-contacts.n // DIAGONAL_SPAN)
            blocks = _DiagonalBlocks(tables.first, tables.start, block_of_row, stored)
            kernel = self._device.kernel(DIAGONAL_FILE, instance("add_diagonal_blocks", out.dtype))
            kernel(worlds * spans, WARP, blocks, flatten(contacts), DIAGONAL_SPAN, spans, out)

    def dense_hessian(
        self, cells: Gather | None, M: Source, contacts: Contacts, out: Array
    ) -> None:
        J, columns, d, count, fixed, *sizes = contacts
        assert d is not None
        rows = _Rows(J, _integers(columns), d, _integers(count), fixed, *sizes)
        side = -(-contacts.n // TILE)
        tiles = side * (side + 1) // 2
        arguments = *(cells or (None, None)), M, rows, columns is not None, tiles, out
        kernel = self._device.kernel(HESSIAN_FILE, instance("dense_hessian", out.dtype))
        kernel(out.shape[0] * tiles, TILE_THREADS, *arguments)

    def _launch(self, file: str, name: str, count: int, out: Array, *inputs: object) -> None:
        if count and out.size:
            kernel = self._device.kernel(file, instance(name, out.dtype))
            kernel(*cover(out.shape[0] * count), *inputs, count, _Target(out, *out.shape))


def _integers(source: Source | None) -> _Integers:
    if source is None:
        return _Integers(None, None, 0)
    if source.values.dtype == np.int32:
        return _Integers(source.values, None, source.stride)
    return _Integers(None, source.values, source.stride)
