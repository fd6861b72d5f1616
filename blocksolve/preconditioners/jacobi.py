"""The preconditioners that couple no two blocks: the identity, and the inverse block diagonal."""

from typing import Self

from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.pattern import Pattern
from blocksolve.analysis.storage.block_rows import read_block_diagonal
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.iterative import Matvec
from blocksolve.direct.options import Options
from blocksolve.matrix.input.arrays import INT32
from blocksolve.matrix.quantized import Quantizer
from blocksolve.preconditioners.base import Preconditioner


class Identity(Preconditioner):
    """No preconditioning. Made by `identity`."""

    def _multiply(self, matvec: Matvec) -> None:
        backend = self._options.backend
        if backend.address(matvec.x) != backend.address(matvec.y):
            backend.copy(matvec.y, matvec.x)

    def _transpose(self) -> Self:
        return self

    _adjoint, _rmatvec = _transpose, Preconditioner.matvec


class Jacobi(Preconditioner):
    """The inverses of the diagonal blocks. Made by `jacobi`."""

    _in_place = False
    _remedy = "try a larger blocksize, or ilu0"

    def __init__(self, shape: tuple[int, int], options: Options, first: Indices) -> None:
        super().__init__(shape, options)
        self._first = first

    def _settings(self) -> tuple[Indices]:
        return (self._first,)

    def _take_quantized(self, quantizer: Quantizer) -> None:
        first, size = self._first, quantizer.form.size
        if not quantizer.form.keeps_exact and (first[:-1] // size != (first[1:] - 1) // size).any():
            raise ValueError(f"with keep_exact=False, blocks must lie within those of {size} rows")
        super()._take_quantized(quantizer)

    def _lay_out(self, layout: Pattern, memo: Memo) -> None:
        backend, (worlds, n, _, dtype) = self._options.backend, self._sizes[:4]
        tables, gather = read_block_diagonal(layout, self._first)
        self._tables, self._gather = backend.upload((tables, gather))
        shape = (worlds, int(tables.start[-1]))
        self._blocks = None if gather is None else backend.empty(shape, dtype)
        self._inverse = backend.empty(shape, dtype)
        self._pivots = backend.empty((worlds, n), INT32)

    def _contents(self) -> list[Array]:
        return [self._inverse]

    def _fill(self, values: Array) -> None:
        backend = self._options.backend
        if self._gather is not None:
            backend.gather(self._gather, values, self._blocks, self._sizes.worlds)
            values = self._blocks
        arrays = values, self._inverse, self._pivots
        backend.iterative.invert_blocks(self._tables, *arrays, self._failures)

    def _multiply(self, matvec: Matvec) -> None:
        self._options.backend.iterative.multiply_blocks(self._tables, self._inverse, matvec)
