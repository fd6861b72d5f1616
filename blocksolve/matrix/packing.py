"""The arrays of a quantized matrix, which last as long as its pattern does."""

import secrets
from typing import Any, NamedTuple, Self

import numpy as np

from blocksolve.analysis.block_rows import BlockRows
from blocksolve.analysis.indexing import arange
from blocksolve.analysis.pattern import Pattern
from blocksolve.backends import to_host, transfer
from blocksolve.backends.iterative_protocol import LARGEST_QUANTIZED_BLOCK, Packed
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocol import Array, Backend, DType
from blocksolve.matrix.arrays import FLOAT64, INT32, count_worlds
from blocksolve.matrix.live import Live
from blocksolve.matrix.operators import Blocked, Exact, empty_scaling
from blocksolve.matrix.reading import Stored
from blocksolve.matrix.sources import Source, if_unsorted
from blocksolve.matrix.staging import Staging


class Form(NamedTuple):
    """What no update changes."""

    batch: int | None
    dtype: DType
    backend: Backend
    integer: DType
    size: int
    keeps_exact: bool

    @property
    def worlds(self) -> int:
        return count_worlds(self.batch)


def empty_packed(
    backend: Backend, rows: BlockRows, worlds: int, integer: DType, dtype: DType
) -> Packed:
    count, size = len(rows.diagonal), rows.size
    length = worlds * (len(rows.columns) - count) * size * (size + 1)
    records = backend.empty((length + LARGEST_QUANTIZED_BLOCK,), integer)
    transfer(records[length:], np.zeros(LARGEST_QUANTIZED_BLOCK, integer))
    diagonal = backend.empty((worlds, count * size * size), dtype)
    return Packed(records, diagonal, backend.empty((worlds, size + 1), FLOAT64))


class Packing:
    """The integers, and what quantizing finds on the way."""

    def __init__(self, form: Form, pattern: Pattern, memo: Memo) -> None:
        batch, dtype, backend, integer, size, keeps_exact = self.form = form
        self.pattern, self.memo, self.blocked = pattern, memo, Blocked(pattern, size, backend, memo)
        worlds, count = form.worlds, pattern.shape[0] // size
        self.packed = empty_packed(backend, self.blocked.host_rows, worlds, integer, dtype)
        # float32's rounding is nothing beside int8's, unless this is itself the matrix to solve.
        rough = keeps_exact and integer == np.int8
        self.multiply = backend.iterative.multiplier(self.blocked.rows, rough)
        self.version = 0  # stands for the present values, in pickles too; 0 while they change

        self.exact = Exact(pattern, backend, dtype, memo) if keeps_exact else None
        self.live: Live | None = None  # the exact matrix, if it is kept
        self.scaling = None if keeps_exact else empty_scaling(backend, worlds, pattern.shape[0])
        self.source: Source | None = None  # whose order a bare array of values follows
        starts, rows = arange(count + 1).tobytes(), arange(count).tobytes()
        blocks = Pattern("bsr", pattern.shape, starts, rows, (size, size))
        shape = blocks.values_shape if batch is None else (batch, *blocks.values_shape)
        self.diagonal = Stored(blocks, backend.empty(shape, dtype), batch)  # exact, to invert

        self.asymmetric = backend.empty((worlds,), INT32)
        self.squares = backend.empty((worlds, count, 2), FLOAT64)
        self._sums = backend.empty((worlds, size + 2, size), FLOAT64)

    @property
    def stored(self) -> Stored | None:
        """The exact matrix as it was last read, if it is kept."""
        return None if self.live is None else self.live.stored

    def fill(self, given: Any, stored: Stored, staging: Staging) -> None:
        """`stored` was just read from `given`."""
        self.version = 0
        self.source = stored.source if self.form.keeps_exact else if_unsorted(stored.source)
        if self.scaling is not None:
            blocks = self.blocked.view(staging.values(stored.values), self.form.worlds)
            self.blocked.scale_rows(blocks, self.scaling)
        else:
            self._share(given, stored)
            blocks = self.exact_blocks()
        if self.diagonal.values.size:
            kernels = self.form.backend.iterative
            matrix = self.blocked.rows, self.blocked.mirror, blocks
            kernels.find_asymmetry(*matrix, self.asymmetric)
            results = self.packed, self.diagonal.values, self.squares
            kernels.quantize(*matrix, self.asymmetric, *results, self._sums)
        self.version = 1 + secrets.randbits(64)

    def exact_blocks(self) -> Array:
        """The exact values that were last loaded, as block rows."""
        assert self.exact is not None
        return self.blocked.view(self.exact.values, self.form.worlds)

    def whole(self) -> Self:
        """Itself, unless Ctrl-C or an error has left it half filled."""
        if not self.version:
            raise RuntimeError("the last update was interrupted; call update again")
        return self

    def sums_of_squares(self) -> np.ndarray:
        """Of each world's errors and of its entries, on the host."""
        return to_host(self.squares).sum(axis=1)

    def save(self) -> tuple[Any, ...]:
        """The arguments of `restore`, on the host."""
        exact = None if self.exact is None else to_host(self.exact.values)
        contents = [np.array(to_host(array)) for array in self._contents()]
        return self.form, self.pattern, self.version, exact, contents

    @classmethod
    def restore(cls, form: Form, pattern: Pattern, version: int, exact: Any, contents: Any) -> Self:
        packing = cls(form, pattern, Memo())
        packing.version = version
        for array, saved in zip(packing._contents(), contents, strict=True):
            transfer(array, saved)
        if exact is not None:
            packing._share(exact, Stored(pattern, exact, form.batch))
        return packing

    def _contents(self) -> tuple[Array, ...]:
        scaling = self.scaling or ()
        return *self.packed, self.diagonal.values, self.asymmetric, self.squares, *scaling

    def _share(self, given: Any, stored: Stored) -> None:
        assert self.exact is not None
        self.live = Live(given, stored)
        self.exact.load(stored)
