"""The preconditioners that are two triangular sweeps: (D + U)⁻¹ D (D + L)⁻¹."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from blocksolve.analysis.pattern import Pattern
from blocksolve.analysis.storage.block_rows import BlockRows, uniform_diagonal
from blocksolve.backends import transfer
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.direct import NO_FAILURE
from blocksolve.backends.protocols.iterative import Matvec, Packed
from blocksolve.direct.options import Options
from blocksolve.matrix.input.arrays import INT32
from blocksolve.matrix.input.staging import Buffers
from blocksolve.matrix.operators import Blocked, own_blocksize
from blocksolve.matrix.quantized import Quantizer, empty_packed
from blocksolve.preconditioners.base import Preconditioner


class _QuantizedLayout(NamedTuple):
    pattern: Pattern
    size: int
    integer: DType


class _Sweeping(Preconditioner):
    _eliminates: bool

    def _lay_out(self, layout: Any, memo: Memo) -> None:
        backend, (worlds, _, _, dtype) = self._options.backend, self._sizes[:4]
        self._blocked = Blocked(layout, own_blocksize(layout), backend, memo)
        self._blocks = backend.empty((worlds, self._blocked.slots), dtype)
        self._plan_sweeps(self._blocked.host_rows)

    def _plan_sweeps(self, rows: BlockRows) -> None:
        backend, (worlds, n, _, dtype) = self._options.backend, self._sizes[:4]
        self._inverse = backend.empty((worlds, n * rows.size), dtype)
        self._sweeper = backend.iterative.sweeper(rows, worlds)

    def _contents(self) -> list[Array]:
        return [self._inverse, self._blocks]

    def _fill(self, values: Array) -> None:
        self._blocked.fill(values, self._blocks)
        self._sweeper.factor(self._blocks, self._inverse, self._failures, self._eliminates)

    def _multiply(self, matvec: Matvec) -> None:
        self._sweeper.apply(self._blocks, self._inverse, matvec)


class Ilu0(_Sweeping):
    """The incomplete block LU factor with no fill. Made by `ilu0`."""

    _eliminates = True
    _remedy = "it became so in the elimination, unless it was so in A. Try larger blocks"

    def _take_quantized(self, quantizer: Quantizer) -> None:
        if not quantizer.form.keeps_exact:
            raise ValueError("ilu0 needs the exact values; pass the matrix that was quantized")
        super()._take_quantized(quantizer)


class Sgs(_Sweeping):
    """Symmetric block Gauss-Seidel. Made by `sgs`.

    Of a quantized matrix it keeps the integers, and inverts the exact diagonal blocks. It is thus
    positive definite if the exact matrix is, even where the quantized one is not. A solver that
    gives up on the quantized matrix sweeps over that matrix's exact blocks too.
    """

    _eliminates = False
    _remedy = "try larger blocks, or ilu0"

    def __init__(
        self, shape: tuple[int, int], options: Options, version: int | None = None
    ) -> None:
        super().__init__(shape, options)
        self._version = version  # of the quantized values that it holds

    def _settings(self) -> tuple[int | None]:
        return (self._version,)

    def _lay_out(self, layout: Any, memo: Memo) -> None:
        if not isinstance(layout, _QuantizedLayout):
            return super()._lay_out(layout, memo)
        backend, (worlds, n, _, dtype) = self._options.backend, self._sizes[:4]
        rows = Blocked(layout.pattern, layout.size, backend, memo).host_rows
        self._blocks = empty_packed(backend, rows, worlds, layout.integer, dtype)
        self._diagonal = backend.upload(uniform_diagonal(n, layout.size))
        self._pivots = backend.empty((worlds, n), INT32)
        self._plan_sweeps(rows)

    def _contents(self) -> list[Array]:
        quantized = isinstance(self._blocks, Packed)
        return [self._inverse, *self._blocks] if quantized else super()._contents()

    def _take_quantized(self, quantizer: Quantizer) -> None:
        def fill(diagonal: Array) -> None:
            self._fill(diagonal)
            for own, theirs in zip(self._blocks, packing.packed, strict=True):
                transfer(own, theirs)
            self._version = packing.version

        packing = quantizer.packing
        try:
            layout = _QuantizedLayout(packing.pattern, packing.form.size, packing.form.integer)
            self._take(packing.diagonal, packing.memo, layout, fill)
        finally:
            self._pattern = None

    def _fill(self, values: Array) -> None:
        self._version = None
        if not isinstance(self._blocks, Packed):
            return super()._fill(values)
        arrays = values, self._inverse, self._pivots
        self._options.backend.iterative.invert_blocks(self._diagonal, *arrays, self._failures)

    def _exact_sweeps(self) -> "ExactSweeps | None":
        return ExactSweeps(self, self._options) if isinstance(self._blocks, Packed) else None

    def _apply_exactly(self, exact: "ExactSweeps", quantizer: Quantizer, matvec: Matvec) -> None:
        """Sweep over the exact blocks, if they are of the matrix that this was made from."""
        with self._lock, quantizer.lock:
            self._require_factor()
            packing, inverse = quantizer.packing, exact.inverse
            alike = packing.version == self._version and inverse.shape == self._inverse.shape
            if not alike or not matvec.y.size:
                return self._run(matvec)
            if exact.blocks is None:
                exact.blocks = packing.exact_blocks()
                self._sweeper.factor(exact.blocks, inverse, exact.failures, eliminate=False)
            self._sweeper.apply(exact.blocks, inverse, matvec)
            self._spoil_failed_worlds(matvec)


class ExactSweeps:
    """What replaces a quantized `Sgs` in a system that has left the quantized matrix.

    Sweeps over blocks that were too coarse to iterate on would hold it back for good. The exact
    values may have been edited since, so each solve that needs them inverts their diagonal anew.
    """

    def __init__(self, M: Sgs, options: Options) -> None:
        self._M, self._buffers = M, Buffers(options.backend)
        unread = options.backend.upload(np.full(options.worlds, NO_FAILURE, INT32))
        self.failures = M._failures._replace(lowest=unread)  # they show in the residual
        self.blocks: Array = None  # the exact ones, once this solve has inverted their diagonal
        self.inverse: Array = None

    def renewed(self, quantizer: Quantizer) -> Callable[[Matvec], None]:
        """The operator for one solve."""
        M = self._M
        self.blocks, self.inverse = None, self._buffers.get("inverse", M._inverse.shape, M.dtype)
        return functools.partial(M._apply_exactly, self, quantizer)


def exact_sweeps(M: Any) -> ExactSweeps | None:
    """None, unless `M` sweeps over quantized blocks."""
    return M._exact_sweeps() if isinstance(M, Sgs) else None
