"""The preconditioners that couple no two blocks: the identity, and the inverse block diagonal."""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.pattern import Pattern
from blocksolve.analysis.storage.block_rows import read_block_diagonal
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.fusing import Rowwise
from blocksolve.backends.protocols.iterative import Matvec
from blocksolve.direct.options import Options
from blocksolve.matrix.assembly.operands import Setting, Workspace
from blocksolve.matrix.contact_operators import DiagonalBlocks
from blocksolve.matrix.contacts import ContactMatrix, parts_on
from blocksolve.matrix.input.arrays import INT32
from blocksolve.matrix.quantized import Quantizer
from blocksolve.matrix.reading import memo_of
from blocksolve.preconditioners.base import Preconditioner


class Identity(Preconditioner):
    """No preconditioning. Made by `identity`."""

    def _take_contacts(self, H: ContactMatrix) -> None:
        """There is nothing to read."""

    def _multiply(self, matvec: Matvec) -> None:
        backend = self._options.backend
        if backend.address(matvec.x) != backend.address(matvec.y):
            backend.copy(matvec.y, matvec.x)

    _multiply_transposed = _multiply


class _WithContacts(NamedTuple):
    """The layout for a `ContactMatrix`."""

    mass: Pattern


class Jacobi(Preconditioner):
    """The inverses of the diagonal blocks. Made by `jacobi`."""

    _in_place = False
    _remedy = "try a larger blocksize, or ilu0"

    def __init__(self, shape: tuple[int, int], options: Options, first: Indices) -> None:
        super().__init__(shape, options)
        self._first, self._contact_buffers = first, Workspace()

    def _settings(self) -> tuple[Indices]:
        return (self._first,)

    def _take_quantized(self, quantizer: Quantizer) -> None:
        first, size = self._first, quantizer.form.size
        if not quantizer.form.keeps_exact and (first[:-1] // size != (first[1:] - 1) // size).any():
            raise ValueError(f"with keep_exact=False, blocks must lie within those of {size} rows")
        super()._take_quantized(quantizer)

    def _take_contacts(self, H: ContactMatrix) -> None:
        mass, contacts = parts_on(H, Setting(*self._options[:3]), self._contact_buffers)

        def fill(values: Array) -> None:
            self._fill(self._diagonal.compute(values, contacts))

        self._take(mass, memo_of(H.M), _WithContacts(mass.pattern), fill, H)

    def _lay_out(self, layout: Pattern | _WithContacts, memo: Memo) -> None:
        backend, (worlds, n, _, dtype) = self._options.backend, self._sizes[:4]
        if isinstance(layout, _WithContacts):
            setting = Setting(*self._options[:3])
            self._diagonal = DiagonalBlocks(layout.mass, self._first, setting, memo)
            self._tables, self._gather = self._diagonal.tables, None
        else:
            self._tables, self._gather = backend.upload(read_block_diagonal(layout, self._first))
        shape = (worlds, int(np.square(np.diff(self._first), dtype=np.int64).sum()))
        self._blocks = None if self._gather is None else backend.empty(shape, dtype)
        self._inverse = backend.empty(shape, dtype)
        self._pivots = backend.empty((worlds, n), INT32)

    def _rowwise(self) -> Rowwise:
        with self._lock:
            self._require_factor()
            failed = None if self._options.raises else self._codes
            return Rowwise(self._apply, self._tables, self._inverse, failed)

    def _contents(self) -> list[Array]:
        return [self._inverse]

    def _fill(self, values: Array) -> None:
        backend = self._options.backend
        if self._gather is not None:
            backend.gather(self._gather, values, self._blocks, self._sizes.worlds)
            values = self._blocks
        arrays = values, self._inverse, self._pivots
        backend.iterative.invert_blocks(self._tables, *arrays, self._failures)

    def _multiply(self, matvec: Matvec, transpose: bool = False) -> None:
        iterative = self._options.backend.iterative
        iterative.multiply_blocks(self._tables, self._inverse, matvec, transpose)

    def _multiply_transposed(self, matvec: Matvec) -> None:
        self._multiply(matvec, transpose=True)


def rowwise_of(M: Jacobi) -> Rowwise:
    return M._rowwise()
