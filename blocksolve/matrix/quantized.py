"""Matrices whose off-diagonal blocks are small integers on power-of-two scales."""

import secrets
from typing import Any, NamedTuple, Self

import numpy as np

from blocksolve._locks import new_lock
from blocksolve.analysis.block_rows import BlockRows
from blocksolve.analysis.indexing import arange
from blocksolve.analysis.pattern import Pattern, Uplo
from blocksolve.backends import backend_of, choose_backend, to_host, transfer
from blocksolve.backends.iterative_protocol import LARGEST_QUANTIZED_BLOCK, Flow, Packed
from blocksolve.backends.protocol import Array, Backend, DType, Memo
from blocksolve.matrix.arrays import FLOAT64, INT32, copy_to, is_sparse
from blocksolve.matrix.faults import find_non_finite
from blocksolve.matrix.indices import check_blocksize, check_choice
from blocksolve.matrix.operators import Blocked, Exact, check_square, found_blocksize, memo_of
from blocksolve.matrix.reading import Stored, read_matrix, read_update
from blocksolve.matrix.staging import Staging, check_vectors


class Form(NamedTuple):
    """What no update changes."""

    batch: int | None
    dtype: DType
    backend: Backend
    integer: DType
    size: int
    keeps_exact: bool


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
        Share `A`'s values, for solvers to correct and judge with. If false they are let go, and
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
    stored = _safe_from_sorting(A, read_matrix(A, uplo))
    check_square(stored.pattern)
    size = _choose_blocksize(stored.pattern, blocksize)
    backend = choose_backend(device, backend_of(stored.values))
    form = Form(stored.batch, stored.dtype, backend, integer, size, bool(keep_exact))
    Q = Quantized(form, stored.pattern, memo_of(A))
    Q._quantize(stored)
    suspects = np.flatnonzero(~np.isfinite(Q._sums_of_squares()).all(axis=1))
    if len(suspects) and (error := find_non_finite(stored, Q.dtype, int(suspects[0]))):
        raise error
    return Q


def _safe_from_sorting(A: Any, stored: Stored) -> Stored:
    """SciPy sorts an unsorted matrix in place even for `A.sum()`, so we cannot share it."""
    if is_sparse(A) and not getattr(A, "has_canonical_format", True):
        return stored._replace(
            values=copy_to(backend_of(stored.values), stored.values, stored.dtype)
        )
    return stored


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


def empty_packed(
    backend: Backend, rows: BlockRows, worlds: int, integer: DType, dtype: DType
) -> Packed:
    count, size = len(rows.diagonal), rows.size
    length = worlds * (len(rows.columns) - count) * size * (size + 1)
    records = backend.empty((length + LARGEST_QUANTIZED_BLOCK,), integer)
    transfer(records[length:], np.zeros(LARGEST_QUANTIZED_BLOCK, integer))
    diagonal = backend.empty((worlds, count * size * size), dtype)
    return Packed(records, diagonal, backend.empty((worlds, size + 1), FLOAT64))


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

    def __init__(self, form: Form, pattern: Pattern, memo: Memo) -> None:
        batch, dtype, backend, _, size, _ = self._form = form
        self.shape, self.batch, self.dtype = pattern.shape, batch, dtype
        self.device, self.blocksize, self._backend = backend.name, size, backend
        self._worlds = worlds = 1 if batch is None else batch
        self._staging, self._lock = Staging(backend, dtype), new_lock()
        self._stored: Stored | None = None  # the exact matrix, if it is kept
        self._exact_blocks: Array = None  # and its values as block rows
        self._version = 0  # stands for the present values, in pickled copies too
        self._uplo = pattern.uplo  # for later matrices that have none of their own

        count = self.shape[0] // size
        starts, rows = arange(count + 1).tobytes(), arange(count).tobytes()
        shape = (count, size, size) if batch is None else (batch, count, size, size)
        block_diagonal = Pattern("bsr", self.shape, starts, rows, (size, size))
        # The exact diagonal blocks, which preconditioners invert.
        self._diagonal = Stored(block_diagonal, backend.empty(shape, dtype), batch)
        self._asymmetric = backend.empty((worlds,), INT32)
        self._squares = backend.empty((worlds, count, 2), FLOAT64)
        self._sums = backend.empty((worlds, size + 2, size), FLOAT64)
        self._lay_out(pattern, memo)

    def _lay_out(self, pattern: Pattern, memo: Memo) -> None:
        _, dtype, backend, integer, size, keeps_exact = self._form
        blocked = Blocked(pattern, size, backend, memo)
        self._packed = empty_packed(backend, blocked.host_rows, self._worlds, integer, dtype)
        self._exact = Exact(pattern, backend, dtype, memo) if keeps_exact else None
        # float32's rounding is nothing beside int8's, unless this is itself the matrix to solve.
        rough = keeps_exact and integer == np.int8
        self._multiply = backend.iterative.multiplier(blocked.rows, rough)
        self._pattern, self._blocked, self._memo = pattern, blocked, memo

    @property
    def nbytes(self) -> int:
        """What a product reads of the matrix."""
        rows = self._blocked.host_rows
        return sum(
            array.nbytes for array in (*self._packed, rows.start, rows.columns, rows.diagonal)
        )

    @property
    def error(self) -> Any:
        """`‖Q − A‖_F / ‖A‖_F`: a float, or an array on the host with one for each world."""
        with self._lock, np.errstate(all="ignore"):
            errors, entries = self._sums_of_squares().T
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
            self._multiply(self._packed, Flow(source, target, self._worlds, vectors.columns))
            return self._staging.deliver(vectors, target)

    def update(self, A: Any) -> Self:
        """Quantize new values in place. Call it after editing the matrix.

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
            stored = read_update(A, self._pattern, self._uplo, self.batch, self.dtype)
            stored = _safe_from_sorting(A, stored)
            if stored.pattern != self._pattern:
                self._backend.require_host_access("change the pattern", "update before the capture")
                self._lay_out(stored.pattern, memo_of(A))
            self._quantize(stored)
        return self

    def __matmul__(self, x: Any) -> Array:
        return self.matvec(x)

    def __repr__(self) -> str:
        worlds = "" if self.batch is None else f", {self.batch} worlds"
        blocks = f"{self._form.integer} blocks of {self.blocksize}, {self.dtype}{worlds}"
        return f"<Quantized {self.shape[0]}×{self.shape[1]}, {blocks}, on {self.device}>"

    def __getstate__(self) -> tuple[Any, ...]:
        with self._lock:
            exact = None if self._exact is None else to_host(self._exact.values)
            contents = [np.array(to_host(array)) for array in self._contents()]
            return self._form, self._pattern, self._uplo, self._version, exact, contents

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        form, pattern, uplo, version, exact, contents = state
        Quantized.__init__(self, form, pattern, Memo())
        self._uplo, self._version = uplo, version
        for array, saved in zip(self._contents(), contents, strict=True):
            transfer(array, saved)
        if self._exact is not None:
            self._stored = Stored(self._pattern, exact, self.batch)
            self._exact.load(self._stored)
            self._exact_blocks = self._blocked.view(self._exact.values, self._worlds)

    def _contents(self) -> tuple[Array, ...]:
        return *self._packed, self._diagonal.values, self._asymmetric, self._squares

    def _quantize(self, stored: Stored) -> None:
        self._version = secrets.randbits(64)
        if self._exact is None:
            values = self._staging.values(stored.values)
        else:
            self._stored = stored
            self._exact.load(stored)
            values = self._exact.values
        if self._diagonal.values.size:
            kernels, blocked = self._backend.iterative, self._blocked
            matrix = blocked.rows, blocked.mirror, blocked.view(values, self._worlds)
            self._exact_blocks = None if self._exact is None else matrix[2]
            kernels.find_asymmetry(*matrix, self._asymmetric)
            results = self._packed, self._diagonal.values, self._squares
            kernels.quantize(*matrix, self._asymmetric, *results, self._sums)

    def _apply_in_turn(self, flow: Flow, exactly: bool) -> None:
        """The way in for Krylov solvers."""
        with self._lock:
            if exactly and self._exact is not None:
                self._exact.apply(flow)
            else:
                self._multiply(self._packed, flow)

    def _sums_of_squares(self) -> np.ndarray:
        return to_host(self._squares).sum(axis=1)
