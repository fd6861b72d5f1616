"""The preconditioners that are two triangular sweeps: (D + U)⁻¹ D (D + L)⁻¹."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from blocksolve.analysis.indexing import arange, inverse, owners
from blocksolve.analysis.pattern import Pattern
from blocksolve.analysis.storage.block_rows import BlockRows, uniform_diagonal
from blocksolve.analysis.storage.conversion import Product
from blocksolve.backends import to_host, transfer
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.direct import NO_FAILURE
from blocksolve.backends.protocols.iterative import Matvec, Packed
from blocksolve.direct.kinds.matching import as_scales, match
from blocksolve.direct.options import Options
from blocksolve.errors import SingularMatrixError
from blocksolve.matrix.input.arrays import INT32
from blocksolve.matrix.input.staging import Buffers
from blocksolve.matrix.operators import Blocked, own_blocksize
from blocksolve.matrix.quantized import Quantizer, empty_packed
from blocksolve.matrix.reading import Stored
from blocksolve.preconditioners.base import Preconditioner

# An order of rows is judged by this many steps of GMRES, its default restart. One that cuts a
# random residual to this share is good enough that no other is looked for.
TRIAL_STEPS, GOOD_REDUCTION = 20, 0.1
# Zeros are looked for among this many diagonal entries. All would take a tenth of the set-up, and
# so few zeros as can be missed are well served by boosting.
SAMPLED_PIVOTS = 8192


class _QuantizedLayout(NamedTuple):
    pattern: Pattern
    size: int
    integer: DType


class _Matched(NamedTuple):
    """The layout of a matrix whose rows are exchanged."""

    pattern: Pattern
    row_of: bytes  # int32, by the row of the factor


class _Exchange(NamedTuple):
    """The way to a `_Matched` factor: of the values, and of vectors as products."""

    natural: Blocked
    forth: Product
    back: Product
    ones: Array


class _Sweeping(Preconditioner):
    _eliminates: bool

    def _lay_out(self, layout: Any, memo: Memo) -> None:
        backend, (worlds, _, _, dtype) = self._options.backend, self._sizes[:4]
        self._blocked = Blocked(layout, own_blocksize(layout), backend, memo)
        self._plan_sweeps(self._blocked.host_rows)
        self._blocks = backend.empty((worlds, self._sweeper.slots), dtype)

    def _plan_sweeps(self, rows: BlockRows) -> None:
        backend, (worlds, n, _, dtype) = self._options.backend, self._sizes[:4]
        self._inverse = backend.empty((worlds, n * rows.size), dtype)
        self._sweeper = backend.iterative.sweeper(rows, worlds)

    def _contents(self) -> list[Array]:
        return [self._inverse, self._blocks]

    def _fill(self, values: Array) -> None:
        if self._sweeper.in_place:
            self._blocked.fill(values, self._blocks)
            values = self._blocks
        else:
            values = self._blocked.view(values, self._sizes.worlds)
        self._sweeper.factor(values, self._blocks, self._inverse, self._failures, self._eliminates)

    def _multiply(self, matvec: Matvec, transpose: bool = False) -> None:
        self._sweeper.apply(self._blocks, self._inverse, matvec, transpose)

    def _multiply_transposed(self, matvec: Matvec) -> None:
        self._multiply(matvec, transpose=True)


class Ilu0(_Sweeping):
    """The incomplete block LU factor with no fill. Made by `ilu0`.

    The kernels boost a pivot that is zero. But a zero on the diagonal often means that the rows are
    in a poor order, so for one scalar matrix a maximum-weight matching is tried as well.
    """

    _eliminates = True
    _remedy = "the matrix may be singular, or in need of scaling. Try factor"

    def _take_quantized(self, quantizer: Quantizer) -> None:
        if not quantizer.form.keeps_exact:
            raise ValueError("ilu0 needs the exact values; pass the matrix that was quantized")
        super()._take_quantized(quantizer)

    def _take(self, stored: Stored, memo: Memo, *_: Any) -> None:
        layout = self._layout
        if stored.pattern == (layout.pattern if isinstance(layout, _Matched) else layout):
            return super()._take(stored, memo, layout)
        with contextlib.suppress(SingularMatrixError):
            super()._take(stored, memo)
        if (A := self._with_zero_diagonal(stored)) is not None:
            self._choose_order(A, stored, memo)
        self._require_factor()

    def _choose_order(self, A: sp.csr_array, stored: Stored, memo: Memo) -> None:
        """Leave the natural order, whose factor this holds, if a matching does better."""
        largest = abs(A).max(axis=1).toarray().ravel()
        if self._try_on(A, largest) <= GOOD_REDUCTION or (matching := match(A)) is None:
            return
        units = as_scales(-matching.left, self.dtype)
        natural = self._try_on(A, units)
        with contextlib.suppress(SingularMatrixError):
            super()._take(stored, memo, _Matched(stored.pattern, matching.row_of.tobytes()))
        if self._try_on(A, units) >= natural:
            super()._take(stored, memo)

    def _with_zero_diagonal(self, stored: Stored) -> sp.csr_array | None:
        """The matrix on the host, if its rows may need another order."""
        start, columns, diagonal, size = self._blocked.host_rows
        if size > 1 or stored.batch is not None or not len(diagonal):
            return None
        values = to_host(self._blocked.view(self._staging.values(stored.values), 1)).ravel()
        if len(diagonal) > SAMPLED_PIVOTS:
            diagonal = np.random.default_rng(0).choice(diagonal, SAMPLED_PIVOTS)
        if values[diagonal].all() or not np.isfinite(values).all():
            return None
        return sp.csr_array((values, columns, start), self.shape, np.float64, copy=True)

    def _try_on(self, A: sp.csr_array, units: np.ndarray) -> float:
        """The share of a residual that `TRIAL_STEPS` of GMRES leave, with rows in these units."""
        if self._error is not None:
            return math.inf
        w = np.random.default_rng(0).standard_normal(len(units))
        w = residual = w / math.sqrt((w * w).sum())
        basis: list[np.ndarray] = []
        with np.errstate(all="ignore"):
            while len(basis) < TRIAL_STEPS and (residual * residual).sum() > GOOD_REDUCTION**2:
                y = self._staging.values((w * units).astype(self.dtype))
                self._run(Matvec(y, y, 1, 1))
                w = A @ to_host(y) / units
                for earlier in basis:
                    w -= (w * earlier).sum() * earlier
                basis.append(w := w / math.sqrt((w * w).sum()))
                residual = residual - (residual * w).sum() * w
        left = math.sqrt((residual * residual).sum())
        return math.inf if math.isnan(left) else left

    def _lay_out(self, layout: Any, memo: Memo) -> None:
        backend, n = self._options.backend, self.shape[0]
        self._exchange: _Exchange | None = None
        self._buffers, self._row_of = Buffers(backend), None
        if isinstance(layout, _Matched):
            row_of = np.frombuffer(layout.row_of, INT32)
            natural = Blocked(layout.pattern, 1, backend, memo)
            start, columns = natural.host_rows[:2]
            place = inverse(row_of)
            moves = (Product(arange(n + 1), order, None, 1, n) for order in (row_of, place))
            forth, back = map(backend.upload, moves)
            self._exchange = _Exchange(natural, forth, back, backend.upload(np.ones(n, self.dtype)))
            layout = Pattern("coo", self.shape, place[owners(start)].tobytes(), columns.tobytes())
            memo = Memo()
            self._row_of = backend.upload(row_of.copy())
        super()._lay_out(layout, memo)

    def _fill(self, values: Array) -> None:
        super()._fill(values if self._exchange is None else self._exchange.natural.view(values, 1))

    def _multiply(self, matvec: Matvec, transpose: bool = False) -> None:
        if self._exchange is None:
            return super()._multiply(matvec, transpose)
        _, forth, back, ones = self._exchange
        between = self._buffers.get("between", matvec.y.shape, self.dtype)
        first, second = matvec._replace(y=between), matvec._replace(x=between)
        if transpose:
            super()._multiply(first, transpose)
            self._options.backend.iterative.product(back, ones, second)
        else:
            self._options.backend.iterative.product(forth, ones, first)
            super()._multiply(second)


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
                blocks = values = packing.exact_blocks()
                if not self._sweeper.in_place:
                    shape = self._sizes.worlds, self._sweeper.slots
                    blocks = exact.buffers.get("blocks", shape, self.dtype)
                self._sweeper.factor(values, blocks, inverse, exact.failures, eliminate=False)
                exact.blocks = blocks
            self._sweeper.apply(exact.blocks, inverse, matvec)
            self._spoil_failed_worlds(matvec)


class ExactSweeps:
    """What replaces a quantized `Sgs` in a system that has left the quantized matrix.

    Sweeps over blocks that were too coarse to iterate on would hold it back for good. The exact
    values may have been edited since, so each solve that needs them inverts their diagonal anew.
    """

    def __init__(self, M: Sgs, options: Options) -> None:
        self._M, self.buffers = M, Buffers(options.backend)
        unread = options.backend.upload(np.full(options.worlds, NO_FAILURE, INT32))
        self.failures = M._failures._replace(lowest=unread)  # they show in the residual
        self.blocks: Array = None  # the exact ones, once this solve has inverted their diagonal
        self.inverse: Array = None

    def renewed(self, quantizer: Quantizer) -> Callable[[Matvec], None]:
        """The operator for one solve."""
        M = self._M
        self.blocks, self.inverse = None, self.buffers.get("inverse", M._inverse.shape, M.dtype)
        return functools.partial(M._apply_exactly, self, quantizer)


def exact_sweeps(M: Any) -> ExactSweeps | None:
    """None, unless `M` sweeps over quantized blocks."""
    return M._exact_sweeps() if isinstance(M, Sgs) else None
