"""The public matrix classes: what they hold, their arithmetic, and how each is made."""

import numbers
import operator
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import scipy.sparse

from blocksolve.analysis.indexing import Gather, Indices
from blocksolve.analysis.pattern import Pattern, Uplo
from blocksolve.analysis.storage.conversion import (
    compress,
    detect_blocksize,
    diagonal_map,
    transposed,
)
from blocksolve.backends import backend_of, choose_backend, to_host
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.backend import Backend
from blocksolve.backends.protocols.iterative import Matvec
from blocksolve.matrix.assembly.operands import Workspace
from blocksolve.matrix.assembly.sums import add
from blocksolve.matrix.input.arrays import check_dtype, check_same_type, copy_to, made_ready
from blocksolve.matrix.input.indices import check_blocksize, check_shape, check_size
from blocksolve.matrix.input.staging import (
    Staging,
    check_vectors,
    check_world_mask,
    keep_the_rest,
    overlap,
)
from blocksolve.matrix.operators import product_rows
from blocksolve.matrix.reading import (
    Checked,
    Stored,
    memo_of,
    read_matrix,
    read_triple,
    read_values,
    with_uplo,
)


class Compressed(Checked):
    """A CSR or a BSR matrix: a fixed pattern, and values that the caller may change in place."""

    __array_ufunc__ = None  # so that a NumPy scalar times a matrix reaches `__rmul__`

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of one world."""
        return self._stored.pattern.shape

    @property
    def batch(self) -> int | None:
        """The number of worlds, or None if the matrix is not batched."""
        return self._stored.batch

    @property
    def dtype(self) -> DType:
        """float32 or float64."""
        return self._stored.values.dtype

    @property
    def device(self) -> str:
        """Where the values live: `"cpu"`, or `"cuda:0"` and so on."""
        return self._backend.name

    @property
    def nnz(self) -> int:
        """The values that one world stores, zeros and duplicates included."""
        return self._stored.pattern.nnz

    @property
    def nbytes(self) -> int:
        """The memory of the values and the index arrays."""
        return self._stored.values.nbytes + self._stored.pattern.nbytes

    @property
    def data(self) -> Array:
        """The values, with a leading batch axis if there is one. They may be edited in place."""
        self._check_source()
        return self._stored.values

    @data.setter
    def data(self, data: Any) -> None:
        if data is not self._stored.values:  # `A.data *= 2` assigns the same array
            replacement = self.with_values(data)
            if (replacement.batch, replacement.device) != (self.batch, self.device):
                raise ValueError("assigning data keeps the batch and the device; use with_values")
            self._stored = replacement._stored

    @property
    def indices(self) -> Indices:
        """The column of each entry or block: a read-only int32 array on the host."""
        return self._stored.pattern.minor

    @property
    def indptr(self) -> Indices:
        """Where each row starts in `indices`: a read-only int32 array on the host."""
        return self._stored.pattern.major

    @property
    def fixed(self) -> np.ndarray | None:
        """The rows that an `Assembler` fixed: read-only bools `(n,)` on the host, or else None.

        A matrix that is made from this one keeps them, and `hessian` leaves them out of `J`.
        """
        fixed = self._stored.fixed
        return None if fixed is None else np.frombuffer(fixed, np.bool_)

    @property
    def T(self) -> Self:
        """The transpose. Its values are a copy."""
        pattern = self._stored.pattern
        if pattern.uplo is not None:
            return self.with_values(copy_to(self._backend, self.data, self.dtype))
        entries = transposed(pattern.read_entries())
        shape = (self.shape[1], self.shape[0])
        target = compress(entries, shape, pattern.format, pattern.block[0])
        return self._like(_converted(read_matrix(self), *target, self.dtype))

    def with_values(self, data: Any) -> Self:
        """A matrix of this pattern and type that shares `data`.

        Parameters
        ----------
        data : array
            Values in the order of `self.data`. The batch and the device may differ.

        Returns
        -------
        CSR or BSR
        """
        stored = read_values(self._stored.pattern, data, "data")
        check_same_type(stored.values, self.dtype, "data")
        source = self._stored.source if overlap(stored.values, self.data) else None
        return self._like(stored._replace(source=source, fixed=self._stored.fixed))

    def to(self, device: str) -> Self:
        """This matrix if it is on `device` already, and otherwise a copy there.

        Parameters
        ----------
        device : {"cpu", "cuda", "cuda:N", "auto"}

        Returns
        -------
        CSR or BSR
        """
        backend = choose_backend(device, self._backend)
        if backend.name == self.device:
            return self
        return self.with_values(copy_to(backend, self.data, self.dtype))

    def to_scipy(self, world: int | None = None) -> Any:
        """A copy of the whole matrix, also under `uplo`, on the host.

        Parameters
        ----------
        world : int, optional
            Which world. A batch needs it.

        Returns
        -------
        scipy.sparse.csr_array or scipy.sparse.bsr_array
        """
        pattern, values = self._stored.pattern, to_host(self._values_of(world))
        if pattern.uplo is not None:
            pattern, gather = compress(pattern.whole_entries(), self.shape, "csr")
            values = _converted(Stored(pattern, values, None), pattern, gather, self.dtype).values
        kind = scipy.sparse.bsr_array if pattern.format == "bsr" else scipy.sparse.csr_array
        return kind((values, pattern.minor, pattern.major), shape=self.shape, copy=True)

    def matvec(self, x: Any, out: Any = None, *, where: Any = None) -> Array:
        """Multiply by one or several vectors. `A @ x` is the same.

        Parameters
        ----------
        x : array
            `(n,)` or `(n, k)`; for a batch, `(batch, n)` or `(batch, n, k)`.
        out : array, optional
            Where to put the result. It may be `x`.
        where : array of bool, optional
            `(batch,)`. The worlds that it leaves out keep their entries of `out`, or are zero.

        Returns
        -------
        array
            The product, in the matrix's type, where `x` lives.
        """
        return self._multiply(x, out, False, where)

    def rmatvec(self, x: Any, out: Any = None) -> Array:
        """Multiply the transpose by one or several vectors.

        Parameters
        ----------
        x, out
            As for `matvec`.

        Returns
        -------
        array
        """
        return self._multiply(x, out, transpose=self._stored.pattern.uplo is None)

    def diagonal(self) -> Array:
        """A copy of the diagonal, where the values live: `(n,)`, or `(batch, n)`."""
        pattern, backend = self._stored.pattern, self._backend
        key = "diagonal", pattern.uplo, backend
        gather = self._memo.get(key, lambda: backend.upload(diagonal_map(pattern)))
        return _gathered(read_matrix(self), gather, (min(self.shape),), self.dtype)

    def __matmul__(self, x: Any) -> Array:
        return self.matvec(x)

    def __add__(self, other: Any) -> Self:
        """The sum, in this matrix's format, on the union of the two patterns. Zeros are kept."""
        if _is_zero(other):
            return 1 * self
        return self._plus(read_matrix(other), memo_of(other))

    __radd__ = __add__

    def __sub__(self, other: Any) -> Self:
        return 1 * self if _is_zero(other) else self._plus(_times(-1.0, other), memo_of(other))

    def __rsub__(self, other: Any) -> Self:
        return -self + other

    def __neg__(self) -> Self:
        return -1 * self

    def __mul__(self, alpha: Any) -> Self:
        return self._scaled(self._backend.scale, _read_scalar(alpha, "*"))

    __rmul__ = __mul__

    def __truediv__(self, alpha: Any) -> Self:
        return self._scaled(self._backend.assembly.divide, _read_scalar(alpha, "/"))

    def __imul__(self, alpha: Any) -> Self:
        alpha = _read_scalar(alpha, "*")
        return self._edit(lambda values: self._backend.scale(alpha, values, values))

    def __itruediv__(self, alpha: Any) -> Self:
        alpha = _read_scalar(alpha, "/")
        return self._edit(lambda values: self._backend.assembly.divide(alpha, values, values))

    def __repr__(self) -> str:
        pattern = self._stored.pattern
        facts = [f"{self.shape[0]}×{self.shape[1]}", f"{self.nnz} values", str(self.dtype)]
        facts += [f"blocks of {pattern.block[0]}"] * (pattern.format == "bsr")
        facts += [f"uplo={pattern.uplo!r}"] * (pattern.uplo is not None)
        facts += [f"{self.batch} worlds"] * (self.batch is not None)
        return f"<{type(self).__name__} {', '.join(facts)}, on {self.device}>"

    def __getstate__(self) -> tuple[Stored, str]:
        return self._stored._replace(values=to_host(self.data)), self.device

    def __setstate__(self, state: tuple[Stored, str]) -> None:
        stored, device = state
        backend = choose_backend(device, backend_of(stored.values))
        values = made_ready(backend, stored.values, stored.dtype)
        source = stored.source if values is stored.values else None
        self._adopt(stored._replace(values=values, source=source), stored.dtype)

    def _adopt(self, stored: Stored, dtype: DType, memo: Memo | None = None) -> Self:
        pattern, values, batch = stored.pattern, stored.values, stored.batch
        backend = backend_of(values)
        if values.dtype != dtype:
            values, stored = copy_to(backend, values, dtype), stored._replace(source=None)
        shape = pattern.values_shape if batch is None else (batch, *pattern.values_shape)
        values = values if values.shape == shape else values.reshape(shape)
        self._hold(stored._replace(values=values), memo or Memo())
        self._backend: Backend = backend
        self._staging = Staging(backend, dtype)
        self._workspace = Workspace()  # for `hessian`; its lock guards the staging too
        return self

    def _like(self, stored: Stored) -> Self:
        memo = self._memo if stored.pattern is self._stored.pattern else None
        return object.__new__(type(self))._adopt(stored, self.dtype, memo)

    def _values_of(self, world: int | None) -> Array:
        if self.batch is None and world is None:
            return self.data
        if self.batch is None:
            raise ValueError("this matrix is not batched, so it takes no world")
        if world is None or not -self.batch <= operator.index(world) < self.batch:
            raise ValueError(f"pass world= to choose one of the {self.batch} worlds, not {world}")
        return self.data[operator.index(world)]

    def _plus(self, other: Stored, memo: Memo) -> Self:
        stored = add(read_matrix(self), self._memo, other, memo)
        return object.__new__(type(self))._adopt(stored, stored.dtype)

    def _scaled(self, kernel: Callable[[float, Array, Array], None], alpha: float) -> Self:
        values = read_matrix(self).values
        scaled = self._backend.empty(values.shape, self.dtype)
        kernel(alpha, made_ready(self._backend, values, self.dtype), scaled)
        return self.with_values(scaled)

    def _edit(self, change: Callable[[Array], None]) -> Self:
        """Change the values in place, through a copy if kernels cannot write them as they are."""
        values = read_matrix(self).values
        if not getattr(values.flags, "writeable", True):
            raise ValueError(
                "this matrix's data is read-only; make a new matrix, as A = 2 * A does"
            )
        with self._workspace.lock:
            ready = self._staging.values(values)
            change(ready)
            if ready is not values:
                self._backend.assembly.overwrite(values, ready)
        return self

    def _multiply(self, x: Any, out: Any, transpose: bool, where: Any = None) -> Array:
        stored = read_matrix(self)
        shape = (self.shape[1], self.shape[0]) if transpose else self.shape
        vectors = check_vectors(x, out, "x", shape, self.batch, self.dtype)
        mask = None if where is None else check_world_mask(where, self.batch, self._backend)
        rows = product_rows(stored.pattern, transpose, self._backend, self._memo)
        with self._workspace.lock:
            values = self._staging.values(stored.values, vectors)
            source, target = self._staging.vectors(vectors, in_place=False)
            keep_the_rest(vectors, target, out, mask)
            gate = self._workspace.gate(mask, vectors.columns, self._backend)
            matvec = Matvec(source, target, stored.worlds, vectors.columns, gate)
            self._backend.iterative.product(rows, values, matvec)
            return self._staging.deliver(vectors, target)


class CSR(Compressed):
    """A matrix in compressed sparse rows, or a batch of them with one pattern.

    Unsorted indices and duplicates, which add up, are accepted. Stored zeros stay in the pattern.
    The index arrays are copied. CSR input of a float type shares its `data`, in its own order;
    any other input is converted to sorted rows.

    Parameters
    ----------
    matrix : matrix or tuple
        Any matrix, or `(data, indices, indptr)` with `data` of shape `(nnz,)` or `(batch, nnz)`.
    shape : tuple of int, optional
        The shape of one world. A tuple with no shape is a square matrix.
    uplo : {"L", "U"}, optional
        The matrix is symmetric, and only this triangle is read.
    dtype : {float32, float64}, optional
        By default the input's; integers and booleans become float64.

    Examples
    --------
    >>> A = CSR(([4.0, 1.0, 3.0], [0, 0, 1], [0, 1, 3]), uplo="L")
    >>> A @ [1.0, 2.0]
    array([6., 7.])
    """

    def __init__(
        self, matrix: Any, shape: Any = None, *, uplo: Uplo = None, dtype: Any = None
    ) -> None:
        if isinstance(matrix, tuple):
            stored = with_uplo(read_triple(matrix, shape, "csr", 1), uplo)
        else:
            stored = _of_shape(read_matrix(matrix, uplo), shape)
        pattern, dtype = stored.pattern, stored.dtype if dtype is None else check_dtype(dtype)
        if pattern.format != "csr" or not pattern.takes_values:
            target = compress(pattern.read_entries(), pattern.shape, "csr", uplo=pattern.uplo)
            stored = _converted(stored, *target, dtype)
        self._adopt(stored, dtype)


class BSR(Compressed):
    """A matrix in compressed rows of square blocks, or a batch of them with one pattern.

    It accepts, copies and shares what `CSR` does, with blocks in place of entries.

    Parameters
    ----------
    matrix : matrix or tuple
        Any matrix, or `(data, indices, indptr)` with `data` of shape `(blocks, b, b)` or
        `(batch, blocks, b, b)`.
    shape : tuple of int, optional
        The shape of one world, in scalar rows and columns.
    blocksize : int, optional
        By default the input's own, or else the largest size up to 8 whose blocks are 80% full.
    dtype : {float32, float64}, optional
        By default the input's; integers and booleans become float64.
    """

    def __init__(
        self, matrix: Any, shape: Any = None, *, blocksize: int | None = None, dtype: Any = None
    ) -> None:
        blocksize = None if blocksize is None else check_blocksize(blocksize)
        if isinstance(matrix, tuple):
            stored = read_triple(matrix, shape, "bsr", blocksize)
        else:
            stored = _of_shape(read_matrix(matrix), shape)
        pattern, dtype = stored.pattern, stored.dtype if dtype is None else check_dtype(dtype)
        if pattern.format != "bsr" or pattern.block != (blocksize or pattern.block[0],) * 2:
            entries, shape = pattern.whole_entries(), pattern.shape
            blocksize = blocksize or detect_blocksize(entries, shape)
            if shape[0] % blocksize or shape[1] % blocksize:
                raise ValueError(f"blocksize {blocksize} does not divide the shape {shape}")
            stored = _converted(stored, *compress(entries, shape, "bsr", blocksize), dtype)
        self._adopt(stored, dtype)

    @property
    def blocksize(self) -> int:
        """The rows, and the columns, of a block."""
        return self._stored.pattern.block[0]


def adopt(stored: Stored, memo: Memo | None = None) -> Compressed:
    """A matrix of a pattern that we built, which needs no checking."""
    kind = BSR if stored.pattern.format == "bsr" else CSR
    return object.__new__(kind)._adopt(stored, stored.dtype, memo)


def workspace_of(matrix: Any) -> Workspace:
    """Where a call keeps its buffers for this matrix. Only our own matrices can keep them."""
    return matrix._workspace if isinstance(matrix, Compressed) else Workspace()


def set_fixed(matrix: Compressed, fixed: bytes | None) -> None:
    if fixed is not matrix._stored.fixed:
        matrix._stored = matrix._stored._replace(fixed=fixed)


def _gathered(stored: Stored, gather: Gather, shape: tuple[int, ...], dtype: DType) -> Array:
    """New values of `shape` for each world, through a map that is on the values' device."""
    backend = backend_of(stored.values)
    out = backend.empty(shape if stored.batch is None else (stored.batch, *shape), dtype)
    backend.gather(gather, made_ready(backend, stored.values, dtype), out, stored.worlds)
    return out


def _converted(stored: Stored, pattern: Pattern, gather: Gather, dtype: DType) -> Stored:
    check_size(max(pattern.shape), pattern.nnz)
    gather = backend_of(stored.values).upload(gather)
    values = _gathered(stored, gather, pattern.values_shape, dtype)
    return Stored(pattern, values, stored.batch, fixed=stored.fixed)


def _read_scalar(alpha: Any, operator: str) -> float:
    if isinstance(alpha, np.ndarray) and alpha.ndim == 0:
        alpha = alpha.item()
    if not isinstance(alpha, numbers.Real):
        hint = "; @ is the product" if operator == "*" else ""
        raise TypeError(f"{operator} takes a real number, not {type(alpha).__name__}{hint}")
    if operator == "/" and alpha == 0:
        raise ZeroDivisionError("a matrix cannot be divided by zero")
    return float(alpha)


def _is_zero(term: Any) -> bool:
    """`sum` starts from 0. No other number can be added."""
    if isinstance(term, numbers.Number) and term != 0:
        raise TypeError("+ takes a matrix, not a number; add a diagonal matrix to shift one")
    return isinstance(term, numbers.Number)


def _times(sign: float, matrix: Any) -> Stored:
    """Any matrix, with a copy of its values that has this sign."""
    stored = read_matrix(matrix)
    backend = backend_of(stored.values)
    values = copy_to(backend, stored.values, stored.dtype)
    backend.scale(sign, values, values)
    return stored._replace(values=values)


def _of_shape(stored: Stored, shape: Any) -> Stored:
    if shape is not None and check_shape(shape) != stored.pattern.shape:
        raise ValueError(f"shape is {shape}, but the matrix has shape {stored.pattern.shape}")
    return stored
