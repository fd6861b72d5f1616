"""Matrices whose off-diagonal blocks are small integers on power-of-two scales.

`Quantized` is the public object. Solvers and preconditioners use its `Quantizer`, which follows the
exact matrix, and holds the arrays of the present pattern in a `Packing`.
"""

import secrets
from typing import Any, NamedTuple, Self

import numpy as np

from blocksolve._runtime.locks import new_lock
from blocksolve._version import Stamp
from blocksolve.analysis.indexing import arange
from blocksolve.analysis.pattern import Pattern, Uplo
from blocksolve.analysis.storage.block_rows import BlockRows
from blocksolve.backends import backend_of, choose_backend, to_host, transfer
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.backend import Backend
from blocksolve.backends.protocols.iterative import (
    LARGEST_QUANTIZED_BLOCK,
    Matvec,
    Packed,
    RowScaling,
)
from blocksolve.matrix.input.arrays import FLOAT64, INT32, count_worlds
from blocksolve.matrix.input.faults import find_non_finite
from blocksolve.matrix.input.indices import check_blocksize, check_choice
from blocksolve.matrix.input.sources import Source, if_unsorted
from blocksolve.matrix.input.staging import Staging, check_vectors
from blocksolve.matrix.operators import Blocked, Exact, check_square, empty_scaling, found_blocksize
from blocksolve.matrix.reading import Live, Stored, memo_of, read_matrix, read_update

# Converting integers takes a CPU as long as reading exact blocks of fewer bytes than this, or
# exact values that fit in a core's own cache. A GPU has the arithmetic for blocks of half the size.
LEAST_BLOCK_BYTES, LEAST_BYTES = 64, 2**21
# Blocks of under three times that size also lose in the shared cache, so many times larger.
SHARED_CACHE = 8
# A smaller world ends its solve by exhausting the Krylov space, which corrections would prevent.
FEWEST_ROWS = 256
# Rounding keeps a translation's energy, but no other slow mode's. So only the mass of a time step
# keeps those of a symmetric matrix above the error. A world is *stiff* if in over STIFF_SHARE of
# its rows the mass is under this share of the diagonal, by the bytes of an integer.
LEAST_MASS, STIFF_SHARE = {1: 1 / 512, 2: 1 / 1024}, 0.25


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
    quantizer = Quantizer(Packing(form, stored.pattern, memo_of(A)), stored.pattern.uplo)
    quantizer.take(A, stored)
    suspects = np.flatnonzero(~np.isfinite(quantizer.packing.sums_of_squares()).all(axis=1))
    if len(suspects) and (error := find_non_finite(stored, form.dtype, int(suspects[0]))):
        raise error
    return Quantized(quantizer)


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

    def __init__(self, quantizer: "Quantizer") -> None:
        self.batch, self.dtype, backend, _, self.blocksize, _ = quantizer.form
        self.shape, self.device, self._quantizer = quantizer.shape, backend.name, quantizer

    @property
    def nbytes(self) -> int:
        """What a product reads of the matrix."""
        packed, rows = self._packing.packed, self._packing.blocked.host_rows
        return sum(array.nbytes for array in (*packed, rows.start, rows.columns, rows.diagonal))

    @property
    def error(self) -> Any:
        """`‖Q − A‖_F / ‖A‖_F`: a float, or an array on the host with one for each world."""
        with self._quantizer.lock, np.errstate(all="ignore"):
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
        with self._quantizer.lock:
            source, target = self._quantizer.staging.vectors(vectors, in_place=False)
            packing = self._packing.whole()
            packing.multiply(
                packing.packed, Matvec(source, target, packing.form.worlds, vectors.columns)
            )
            return self._quantizer.staging.deliver(vectors, target)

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
        with self._quantizer.lock:
            self._quantizer.take(A, self._quantizer.read(A))
        return self

    def __matmul__(self, x: Any) -> Array:
        return self.matvec(x)

    def __repr__(self) -> str:
        worlds = "" if self.batch is None else f", {self.batch} worlds"
        blocks = f"{self._packing.form.integer} blocks of {self.blocksize}, {self.dtype}{worlds}"
        return f"<Quantized {self.shape[0]}×{self.shape[1]}, {blocks}, on {self.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        with self._quantizer.lock:
            return _restore, (Stamp(), self._quantizer.follow().save(), self._quantizer.uplo)

    @property
    def _packing(self) -> "Packing":
        return self._quantizer.packing


def quantizer_of(Q: Quantized) -> "Quantizer":
    return Q._quantizer


def _restore(stamp: object, saved: tuple[Any, ...], uplo: Uplo) -> Quantized:
    return Quantized(Quantizer(Packing.restore(*saved), uplo))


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


def _can_pay(form: Form, rows: BlockRows) -> bool:
    """Whether iterating on the integers can be faster than on the exact values, which are kept."""
    count, block = len(rows.diagonal), form.size**2 * form.dtype.itemsize
    worth = block * (1 if form.backend.name == "cpu" else 2)
    least = LEAST_BYTES * (SHARED_CACHE if worth < 3 * LEAST_BLOCK_BYTES else 1)
    large = form.worlds * (len(rows.columns) - count) * block >= least
    thick = worth >= LEAST_BLOCK_BYTES
    return form.keeps_exact and thick and large and count * form.size >= FEWEST_ROWS


class Packing:
    """The integers of one pattern, and what quantizing finds on the way."""

    def __init__(self, form: Form, pattern: Pattern, memo: Memo) -> None:
        batch, dtype, backend, integer, size, keeps_exact = self.form = form
        self.pattern, self.memo, self.blocked = pattern, memo, Blocked(pattern, size, backend, memo)
        worlds, count = form.worlds, pattern.shape[0] // size
        self.packed = empty_packed(backend, self.blocked.host_rows, worlds, integer, dtype)
        # float32's rounding is nothing beside int8's, unless this is itself the matrix to solve.
        rough = keeps_exact and integer == np.int8
        self.multiply = backend.iterative.multiplier(self.blocked.rows, rough)
        self.version = 0  # stands for the present values, in pickles too; 0 while they change

        self.can_pay = _can_pay(form, self.blocked.host_rows)
        self.stiff = backend.upload(np.zeros(worlds))  # 1 or 0, found only if it can pay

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
            if self.can_pay:
                limits = LEAST_MASS[self.form.integer.itemsize], STIFF_SHARE
                kernels.find_stiff(self.blocked.rows, blocks, self.asymmetric, *limits, self.stiff)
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
        findings = self.stiff, self.asymmetric, self.squares
        return *self.packed, self.diagonal.values, *findings, *(self.scaling or ())

    def _share(self, given: Any, stored: Stored) -> None:
        assert self.exact is not None
        self.live = Live(given, stored)
        self.exact.load(stored)


class Quantizer:
    """Quantizes a matrix anew when it is told to, or when the pattern changes.

    The caller holds `lock`, except for `apply`, `scale_rows` and `like`.
    """

    def __init__(self, packing: Packing, uplo: Uplo) -> None:
        self.packing, self.form, self.shape = packing, packing.form, packing.pattern.shape
        self.uplo = uplo  # for later matrices that have none of their own
        self.staging, self.lock = Staging(self.form.backend, self.form.dtype), new_lock()

    def read(self, A: Any) -> Stored:
        packing, form = self.packing, self.form
        return read_update(A, packing.pattern, self.uplo, form.batch, form.dtype, packing.source)

    def take(self, A: Any, stored: Stored) -> None:
        """Quantize `stored`, which was just read from `A`."""
        packing = self.packing
        if stored.pattern != packing.pattern:
            self.form.backend.require_host_access("change the pattern", "update before the capture")
            packing = Packing(self.form, stored.pattern, memo_of(A))
        packing.fill(A, stored, self.staging)
        self.packing = packing  # last, so that a failure leaves the old pattern whole

    def follow(self) -> Packing:
        """Load the exact values as they now are.

        A new pattern is quantized anew. A graph keeps the last copy of values that it cannot see.
        """
        packing = self.packing.whole()
        backend, live = self.form.backend, packing.live
        if live is None or (backend.is_recording() and not live.is_on(backend)):
            return packing
        stored = live.read()
        if stored.pattern != packing.pattern:
            self.take(live.given, stored)
        elif packing.exact is not None:
            packing.exact.load(stored)
        return self.packing

    def like(self, A: Any) -> Quantized:
        """Another matrix, which is what `update` would make of this one."""
        with self.lock:
            stored, packing = self.read(A), self.packing
        memo = packing.memo if stored.pattern == packing.pattern else memo_of(A)
        other = Quantizer(Packing(self.form, stored.pattern, memo), self.uplo)
        other.take(A, stored)
        return Quantized(other)

    def apply(self, matvec: Matvec, exactly: bool) -> None:
        """The product with the integers, or `exactly` with the exact values if they are kept."""
        with self.lock:
            packing = self.packing.whole()
            if exactly and packing.exact is not None:
                packing.exact.apply(matvec)
            else:
                packing.multiply(packing.packed, matvec)

    def scale_rows(self, scaling: RowScaling) -> None:
        with self.lock:
            packing = self.packing.whole()
            if packing.exact is not None:
                return packing.exact.scale_rows(scaling)
            for own, theirs in zip(scaling, packing.scaling or (), strict=True):
                transfer(own, theirs)
