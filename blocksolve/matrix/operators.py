"""A stored matrix on a back end, as iterative solvers and preconditioners read it."""

import numpy as np

from blocksolve._runtime.memory import require_tables
from blocksolve.analysis.indexing import arange, sort_entries
from blocksolve.analysis.pattern import Pattern
from blocksolve.analysis.storage.block_rows import BlockRows, find_mirrors, read_block_rows
from blocksolve.analysis.storage.conversion import Product, detect_blocksize, product_tables
from blocksolve.analysis.storage.lower import find_diagonals
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.backend import Backend
from blocksolve.backends.protocols.fusing import Rowwise
from blocksolve.backends.protocols.iterative import Matvec, RowScaling
from blocksolve.matrix.input.arrays import FLOAT64
from blocksolve.matrix.input.staging import Staging
from blocksolve.matrix.reading import Stored

# A part of a `RowScaling` has a row for each lane of a warp, until there are enough to fill a GPU.
ROWS_PER_PART, MOST_PARTS = 32, 8192


def own_blocksize(pattern: Pattern) -> int:
    return pattern.block[0] if pattern.block[0] == pattern.block[1] else 1


def found_blocksize(pattern: Pattern) -> int:
    if own_blocksize(pattern) > 1:
        return own_blocksize(pattern)
    return detect_blocksize(pattern.whole_entries(), pattern.shape)


def check_square(pattern: Pattern) -> None:
    if pattern.shape[0] != pattern.shape[1]:
        raise ValueError(f"the matrix must be square, not of shape {pattern.shape}")


def dense_as_csr(pattern: Pattern) -> Pattern:
    """A whole dense matrix has its values in the order of a CSR one, whose tables need no sort."""
    if pattern.format != "dense" or pattern.uplo is not None:
        return pattern
    height, width = pattern.shape
    require_tables(4 * pattern.nnz, "an index table")
    start = arange(height + 1) * np.int32(width)
    return Pattern("csr", pattern.shape, start.tobytes(), arange(width).tobytes() * height)


def product_rows(pattern: Pattern, transpose: bool, backend: Backend, memo: Memo) -> Product:
    key = Product, transpose, pattern.uplo, backend
    return memo.get(key, lambda: backend.upload(product_tables(pattern, transpose)))


def empty_scaling(backend: Backend, worlds: int, n: int) -> RowScaling:
    parts = min(-(-n // ROWS_PER_PART), MOST_PARTS)
    return RowScaling(*(backend.empty(s, FLOAT64) for s in ((worlds, n), (worlds, 2, parts))))


class Exact:
    """The product with a matrix in the caller's own storage, and the weights of its rows."""

    def __init__(self, pattern: Pattern, backend: Backend, dtype: DType, memo: Memo) -> None:
        self._backend, self._staging = backend, Staging(backend, dtype)
        self._rows = self._sorted_rows = product_rows(pattern, False, backend, memo)
        if self._rows.slots is None:  # they are in the caller's order, which may be any
            self._sorted_rows = memo.get(("sorted", backend), lambda: self._sort(pattern))
        self._loaded: Stored | None = None
        self.values: Array = None

    def load(self, stored: Stored) -> None:
        """Share these values, or copy them if kernels cannot read them where they are."""
        # Values with no stored order were converted, so they are a copy that nobody edits.
        if stored is not self._loaded or stored.pattern.takes_values:
            self._loaded = None
            self.values, self._loaded = self._staging.values(stored.values), stored

    def apply(self, matvec: Matvec) -> None:
        self._backend.iterative.product(self._rows, self.values, matvec)

    def rowwise(self) -> Rowwise:
        return Rowwise(self.apply, self._rows, self.values)

    def scale_rows(self, scaling: RowScaling) -> None:
        self._backend.iterative.scale_rows(self._sorted_rows, self.values, scaling)

    def _sort(self, pattern: Pattern) -> Product:
        """Rows in which any duplicates are adjacent."""
        if find_diagonals(pattern, crossings=arange(0)) is not None:
            return self._rows
        rows, columns = pattern.coordinates()
        start, slots = sort_entries(rows, columns, pattern.shape)
        return self._backend.upload(Product(start, columns[slots], slots, 1, pattern.shape[1]))


class Blocked:
    """A pattern as `BlockRows`, and the way from its values to theirs."""

    def __init__(self, pattern: Pattern, size: int, backend: Backend, memo: Memo) -> None:
        self._backend, self._memo, self._key = backend, memo, (size, pattern.uplo)
        host = memo.get((BlockRows, self._key), lambda: read_block_rows(pattern, size))
        self.host_rows = host[0]
        self.rows, self._gather = memo.get(
            (BlockRows, self._key, backend), lambda: backend.upload(host)
        )
        self.slots = len(self.host_rows.columns) * size**2
        self._buffer: Array = None

    @property
    def mirror(self) -> Array:
        backend = self._backend
        return self._memo.get(
            ("mirror", self._key, backend), lambda: backend.upload(find_mirrors(self.host_rows))
        )

    def scale_rows(self, blocks: Array, scaling: RowScaling) -> None:
        start, columns, diagonal, size = self.rows
        rows = Product(start, columns, None, size, len(diagonal) * size)
        self._backend.iterative.scale_rows(rows, blocks, scaling)

    def fill(self, values: Array, out: Array) -> None:
        """Copy values that are ready for the back end into `out`, `(worlds, slots)`."""
        if self._gather is None:
            self._backend.copy(out, values.reshape(out.shape))
        else:
            self._backend.gather(self._gather, values, out, out.shape[0])

    def view(self, values: Array, worlds: int) -> Array:
        """The same with no copy where that can be, and otherwise in a buffer that is kept."""
        if self._gather is None:
            return values
        if self._buffer is None:
            self._buffer = self._backend.empty((worlds, self.slots), np.dtype(values.dtype))
        self.fill(values, self._buffer)
        return self._buffer
