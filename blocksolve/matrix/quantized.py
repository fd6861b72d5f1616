"""Matrices whose off-diagonal blocks are small integers on power-of-two scales."""

from typing import Any, Self

import numpy as np

from blocksolve._locks import new_lock
from blocksolve._version import Stamp
from blocksolve.analysis.pattern import Pattern, Uplo
from blocksolve.backends import backend_of, choose_backend
from blocksolve.backends.iterative_protocol import LARGEST_QUANTIZED_BLOCK, Flow
from blocksolve.backends.protocol import Array, DType
from blocksolve.matrix.faults import find_non_finite
from blocksolve.matrix.indices import check_blocksize, check_choice
from blocksolve.matrix.operators import check_square, found_blocksize
from blocksolve.matrix.packing import Form, Packing
from blocksolve.matrix.reading import Stored, memo_of, read_matrix, read_update
from blocksolve.matrix.staging import Staging, check_vectors


def quantize(
    A: Any,
    storage: str = "int8",
    *,
    blocksize: int | None = None,
    keep_exact: bool = True,
    uplo: Uplo = None,
    device: str | None = None,
) -> "Quantized":
    """Make a small copy of a matrix, on which Krylov solvers iterate and still answer exactly.

    Parameters
    ----------
    A : matrix
        Square, single or batched. It gains most when it is made of blocks of 3 rows or more.
    storage : {"int8", "int16"}
        The type of the off-diagonal blocks. The diagonal ones keep their full precision.
    blocksize : int, optional
        At most 16. By default the matrix's own, or else the one that its pattern shows.
    keep_exact : bool
        Follow `A`'s values, for solvers to correct and judge with. If false they are let go, and
        solvers solve the quantized system itself.
    uplo : {"L", "U"}, optional
        The matrix is symmetric, and only this triangle is read.
    device : str, optional
        Where to compute. By default, where the values live.

    Returns
    -------
    Quantized

    Raises
    ------
    NonFiniteError
        If `A` holds a NaN or an infinity.
    """
    integer = np.dtype(check_choice("storage", storage, ("int8", "int16")))
    stored = read_matrix(A, uplo)
    check_square(stored.pattern)
    size = _choose_blocksize(stored.pattern, blocksize)
    backend = choose_backend(device, backend_of(stored.values))
    form = Form(stored.batch, stored.dtype, backend, integer, size, bool(keep_exact))
    Q = Quantized(Packing(form, stored.pattern, memo_of(A)), stored.pattern.uplo)
    Q._packing.fill(A, stored, Q._staging)
    suspects = np.flatnonzero(~np.isfinite(Q._packing.sums_of_squares()).all(axis=1))
    if len(suspects) and (error := find_non_finite(stored, Q.dtype, int(suspects[0]))):
        raise error
    return Q


def _choose_blocksize(pattern: Pattern, blocksize: Any) -> int:
    if blocksize is None:
        found = found_blocksize(pattern)
        return max(size for size in range(1, LARGEST_QUANTIZED_BLOCK + 1) if found % size == 0)
    size = check_blocksize(blocksize)
    if size > LARGEST_QUANTIZED_BLOCK or pattern.shape[0] % size:
        raise ValueError(
            f"blocksize must be at most {LARGEST_QUANTIZED_BLOCK} and divide the matrix's "
            f"{pattern.shape[0]} rows, but is {size}"
        )
    return size


class Quantized:
    """A quantized matrix, or a batch of them. Made by `quantize`.

    Attributes
    ----------
    shape, batch, dtype, device
        As for `CSR`.
    blocksize : int
        The rows of a block.
    """

    shape: tuple[int, int]
    batch: int | None
    dtype: DType
    device: str
    blocksize: int

    def __init__(self, packing: Packing, uplo: Uplo) -> None:
        self.batch, self.dtype, backend, _, self.blocksize, _ = packing.form
        self.shape, self.device = packing.pattern.shape, backend.name
        self._packing = packing
        self._uplo = uplo  # for later matrices that have none of their own
        self._staging, self._lock = Staging(backend, self.dtype), new_lock()

    @property
    def nbytes(self) -> int:
        """What a product reads of the matrix."""
        packed, rows = self._packing.packed, self._packing.blocked.host_rows
        return sum(array.nbytes for array in (*packed, rows.start, rows.columns, rows.diagonal))

    @property
    def error(self) -> Any:
        """`‖Q − A‖_F / ‖A‖_F`: a float, or an array on the host with one for each world."""
        with self._lock, np.errstate(all="ignore"):
            errors, entries = self._packing.whole().sums_of_squares().T
            ratio = np.sqrt(errors / np.where(entries == 0, 1, entries))
            ratio[~np.isfinite(entries)] = np.nan
        return float(ratio[0]) if self.batch is None else ratio

    def matvec(self, x: Any, out: Any = None) -> Array:
        """The quantized product. `Q @ x` is the same.

        With int8 and `keep_exact`, the off-diagonal blocks may be summed in float32.

        Parameters
        ----------
        x, out
            As for `CSR.matvec`.

        Returns
        -------
        array
        """
        vectors = check_vectors(x, out, "x", self.shape, self.batch, self.dtype)
        with self._lock:
            source, target = self._staging.vectors(vectors, in_place=False)
            packing = self._packing.whole()
            packing.multiply(
                packing.packed, Flow(source, target, packing.form.worlds, vectors.columns)
            )
            return self._staging.deliver(vectors, target)

    def update(self, A: Any) -> Self:
        """Quantize new values in place. Call it after editing the matrix.

        Until then, a solve with `keep_exact` still answers for the edited matrix, but more slowly.

        Nothing is read back, so a NaN raises no error here: it shows in `error` and in products.

        Parameters
        ----------
        A : matrix or array
            A bare array is values, in the stored order of the matrix that was last passed. The
            pattern may change; the batch, the size and the type may not.

        Returns
        -------
        Quantized
            This matrix.
        """
        with self._lock:
            self._take(A, self._read(A))
        return self

    def __matmul__(self, x: Any) -> Array:
        return self.matvec(x)

    def __repr__(self) -> str:
        worlds = "" if self.batch is None else f", {self.batch} worlds"
        blocks = f"{self._packing.form.integer} blocks of {self.blocksize}, {self.dtype}{worlds}"
        return f"<Quantized {self.shape[0]}×{self.shape[1]}, {blocks}, on {self.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock:
            return _restore, (Stamp(), self._follow().save(), self._uplo)

    def _read(self, A: Any) -> Stored:
        packing = self._packing
        return read_update(A, packing.pattern, self._uplo, self.batch, self.dtype, packing.source)

    def _take(self, A: Any, stored: Stored) -> None:
        packing = self._packing
        if stored.pattern != packing.pattern:
            remedy = "update before the capture"
            packing.form.backend.require_host_access("change the pattern", remedy)
            packing = Packing(packing.form, stored.pattern, memo_of(A))
        packing.fill(A, stored, self._staging)
        self._packing = packing  # last, so that a failure leaves the old pattern whole

    def _like(self, A: Any) -> "Quantized":
        """Another matrix, which is what `update` would make of this one."""
        with self._lock:
            stored, packing = self._read(A), self._packing
        memo = packing.memo if stored.pattern == packing.pattern else memo_of(A)
        other = Quantized(Packing(packing.form, stored.pattern, memo), self._uplo)
        other._take(A, stored)
        return other

    def _follow(self) -> Packing:
        """Load the exact values as they now are, under the caller's lock.

        A new pattern is quantized anew. A graph keeps the last copy of values that it cannot see.
        """
        packing = self._packing.whole()
        backend, live = packing.form.backend, packing.live
        if live is None or (backend.is_recording() and not live.is_on(backend)):
            return packing
        stored = live.read()
        if stored.pattern != packing.pattern:
            self._take(live.given, stored)
        elif packing.exact is not None:
            packing.exact.load(stored)
        return self._packing

    def _apply_in_turn(self, flow: Flow, exactly: bool) -> None:
        """The way in for Krylov solvers."""
        with self._lock:
            packing = self._packing.whole()
            if exactly and packing.exact is not None:
                packing.exact.apply(flow)
            else:
                packing.multiply(packing.packed, flow)


def _restore(stamp: object, saved: tuple[Any, ...], uplo: Uplo) -> Quantized:
    return Quantized(Packing.restore(*saved), uplo)
