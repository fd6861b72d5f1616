"""What all preconditioners share: their values, their status and their errors."""

from typing import Any, Self, TypeVar

import numpy as np

from blocksolve._version import Stamp
from blocksolve.analysis.indexing import arange
from blocksolve.analysis.pattern import Pattern
from blocksolve.backends import to_host, transfer
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import NO_FAILURE, Failures, Sizes, Stages
from blocksolve.backends.protocols.iterative import Matvec
from blocksolve.direct.inverse import INTERRUPTED, Inverse, Transposed
from blocksolve.direct.options import Options, check_options
from blocksolve.errors import SingularMatrixError
from blocksolve.matrix.contact_operators import find_contact_fault
from blocksolve.matrix.contacts import ContactMatrix, mass_of, setting_of
from blocksolve.matrix.input.arrays import INT32, advice_for
from blocksolve.matrix.input.faults import find_non_finite, name_world
from blocksolve.matrix.input.sources import Source, if_unsorted
from blocksolve.matrix.quantized import Quantized, Quantizer, quantizer_of
from blocksolve.matrix.reading import Stored, check_update, is_matrix, memo_of, read_update

Kind = TypeVar("Kind", bound="Preconditioner")


class Preconditioner(Inverse):
    """A snapshot of a matrix that is cheap to solve with. It behaves as a factor does.

    A subclass lays out its arrays for a pattern, fills them from values, and multiplies.
    """

    _remedy = ""  # for a singular block
    _origin = "a quantized matrix"  # of one that takes no bare values
    _row_of: Array | None = None  # the caller's row by the kernels' row, if a layout reorders them

    def __init__(self, shape: tuple[int, int], options: Options) -> None:
        super().__init__(shape, options)
        backend, self._sizes = options.backend, Sizes(options.worlds, shape[0], 0, options.dtype)
        worlds = self._sizes.worlds
        self._failures = Failures(*backend.upload((np.full(worlds, NO_FAILURE, INT32), arange(0))))
        self._codes = backend.upload(np.zeros(worlds, INT32))
        self._layout: Any = None  # what the arrays were laid out for
        self._pattern: Pattern | None = None  # what a bare array of values would follow
        self._source: Source | None = None  # and the matrix whose order that is

    def solve(self, r: Any, *, out: Any = None, transpose: bool = False) -> Array:
        """Apply the approximate inverse. `P @ r` and `P(r)` are the same.

        Parameters
        ----------
        r : array
            `(n,)` or `(n, k)`; for a batch, `(batch, n)` or `(batch, n, k)`.
        out : array, optional
            Where to put the result: C-contiguous, of its exact shape and type. It may be `r`.
        transpose : bool
            Apply its transpose, as `P.T @ r` does.

        Returns
        -------
        array
            In the matrix's type, where `r` lives. A world that failed is all NaN.
        """
        return super().solve(r, out=out, transpose=transpose)

    def rmatvec(self, x: Any) -> Array:
        """`solve` with the transpose, under SciPy's name. With a batch it is a `ValueError`.

        Parameters
        ----------
        x : array
            `(n,)` or `(n, k)`.

        Returns
        -------
        array
        """
        self._require_one_operator()
        return self.solve(x, transpose=True)

    rmatmat = _rmatvec = _rmatmat = rmatvec

    def refactor(self, A: Any) -> Self:
        """Take new values in place of the old.

        Parameters
        ----------
        A : matrix or array
            A stored or a quantized matrix, or values in the stored order of the matrix that was
            last passed. The pattern may change; the batch, the size and the type may not. That of
            `jacobi` or `identity` also takes a `ContactMatrix`.

        Returns
        -------
        Preconditioner
            This one.
        """
        with self._lock:
            self._update(A)
        return self

    def _update(self, A: Any) -> None:
        dtype, batch, uplo = self._options.dtype, self._options.batch, self._options.uplo
        if isinstance(A, Quantized):
            quantizer = quantizer_of(A)
            with quantizer.lock:
                check_update(quantizer.packing.whole().diagonal, self.shape, batch, dtype)
                self._origin = "a quantized matrix"
                self._take_quantized(quantizer)
        elif isinstance(A, ContactMatrix):
            if (own := setting_of(A).batch) != batch:
                raise ValueError(f"the matrix had the batch {batch}, but this one has {own}")
            check_update(mass_of(A)._replace(batch=batch), self.shape, batch, dtype)
            self._origin = "a ContactMatrix"
            self._take_contacts(A)
        elif self._pattern is not None or is_matrix(A):
            pattern = self._pattern or Pattern("dense", self.shape)
            self._take(read_update(A, pattern, uplo, batch, dtype, self._source), memo_of(A))
        else:
            raise TypeError(f"this was made from {self._origin}; update that, and pass it")

    def __getstate__(self) -> tuple[Any, ...]:
        with self._lock:
            return self._state()

    def _state(self) -> tuple[Any, ...]:
        if self._error is INTERRUPTED:  # there may be no arrays to copy
            self._require_factor()
        contents = [np.array(to_host(array)) for array in (self._codes, *self._contents())]
        facts = self._layout, self._pattern, self._origin, self._error
        return Stamp(), self.shape, self._options, self._settings(), facts, contents

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, shape, options, settings, facts, contents = state
        type(self).__init__(self, shape, options, *settings)
        self._layout, self._pattern, self._origin, self._error = facts
        self._set_up(self._layout, Memo())
        for array, saved in zip((self._codes, *self._contents()), contents, strict=True):
            transfer(array, saved)

    def _settings(self) -> tuple[Any, ...]:
        """The subclass's own arguments."""
        return ()

    def _lay_out(self, layout: Any, memo: Memo) -> None:
        """Make the arrays for a pattern."""

    def _contents(self) -> list[Array]:
        """The arrays that a copy needs."""
        return []

    def _fill(self, values: Array) -> None:
        """Compute from values that are ready for the back end, and report to `self._failures`."""

    def _multiply(self, matvec: Matvec) -> None:
        raise NotImplementedError

    def _multiply_transposed(self, matvec: Matvec) -> None:
        raise NotImplementedError

    def _take_quantized(self, quantizer: Quantizer) -> None:
        """By default, take the exact matrix if it was kept, and otherwise its diagonal blocks."""
        packing = quantizer.follow()
        self._take(packing.stored or packing.diagonal, Memo())
        if packing.stored is None:
            self._pattern = None

    def _take_contacts(self, H: ContactMatrix) -> None:
        name = type(self).__name__.lower()
        raise TypeError(f"{name} needs a stored matrix, not a ContactMatrix{advice_for(H)}")

    def _take(
        self,
        stored: Stored,
        memo: Memo,
        layout: Any = None,
        fill: Any = None,
        H: ContactMatrix | None = None,
    ) -> None:
        """With `H`, `stored` is its M, and no bare values can follow."""
        backend, dtype, batch, raises = self._options[:4]
        self._options.require_host_to_raise()
        layout = layout or stored.pattern
        if layout != self._layout:
            backend.require_host_access("change the pattern", "refactor before the capture")
            self._layout, self._error = None, INTERRUPTED
            self._set_up(layout, memo)
        if self._error is INTERRUPTED:
            transfer(self._failures.lowest, np.full(self._sizes.worlds, NO_FAILURE, INT32))
        pattern = stored.pattern if H is None else None
        self._layout, self._pattern, self._error = layout, pattern, INTERRUPTED
        self._source = if_unsorted(stored.source)
        if self._sizes.worlds and self._sizes.n:
            values = self._staging.values(stored.values)
            (fill or self._fill)(values)
            self._settle(values, None, None, 0)
        if raises and np.count_nonzero(status := to_host(self._codes)):
            first = int(np.flatnonzero(status)[0])
            row, world = int(status[first]) - 1, None if batch is None else first
            fault = find_contact_fault(H, first) if H else find_non_finite(stored, dtype, first)
            self._error = fault or self._explain(row, world, name_world(batch, first))
            self._require_factor()
        self._error = None

    def _set_up(self, layout: Any, memo: Memo) -> None:
        self._lay_out(layout, memo)
        stages = Stages(None, [], self._row_of, self._codes)
        self._settle = self._options.backend.sequence(stages, self._sizes, self._failures, None)

    def _explain(self, row: int, world: int | None, where: str) -> Exception:
        """The error for a row that failed though the values are finite."""
        message = f"the diagonal block of row {row} is singular{where}; {self._remedy}"
        return SingularMatrixError(message, row, world)

    def _transpose(self) -> Inverse:
        return Transposed(self)

    _adjoint = _transpose

    def _status(self) -> Array:
        return self._codes

    def _run(self, matvec: Matvec) -> None:
        if matvec.y.size:
            self._multiply(matvec)
            self._spoil_failed_worlds(matvec)

    def _run_transposed(self, matvec: Matvec) -> None:
        if matvec.y.size:
            self._multiply_transposed(matvec)
            self._spoil_failed_worlds(matvec)

    def _spoil_failed_worlds(self, matvec: Matvec) -> None:
        if not self._options.raises:
            self._settle(None, matvec.x, matvec.y, matvec.columns)


def set_up(
    kind: type[Kind], A: Any, stored: Stored, device: Any, errors: Any, *settings: Any
) -> Kind:
    """A new preconditioner. `stored` is `A`, read; or its M, or if quantized its diagonal."""
    if isinstance(A, ContactMatrix):
        home, _, batch = setting_of(A)
        options = check_options(stored, device, errors, home)._replace(batch=batch, uplo=None)
        return kind(A.shape, options, *settings).refactor(A)
    options = check_options(stored, device, errors)
    if isinstance(A, Quantized):
        return kind(A.shape, options._replace(uplo=quantizer_of(A).uplo), *settings).refactor(A)
    made = kind(stored.pattern.shape, options, *settings)
    made._take(stored, memo_of(A))
    return made
