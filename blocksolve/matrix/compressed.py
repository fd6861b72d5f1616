"""The arithmetic of CSR and BSR matrices."""

import numbers
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from blocksolve.analysis.conversion import compress, diagonal_map, transposed
from blocksolve.backends import backend_of
from blocksolve.backends.iterative_protocol import Flow
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocol import Array
from blocksolve.matrix.arrays import copy_to, made_ready
from blocksolve.matrix.operators import product_rows
from blocksolve.matrix.reading import Stored, memo_of, read_matrix
from blocksolve.matrix.staging import check_vectors
from blocksolve.matrix.storage import Storage, converted, gathered
from blocksolve.matrix.sums import add


class Compressed(Storage):
    """A CSR or a BSR matrix."""

    __array_ufunc__ = None  # so that a NumPy scalar times a matrix reaches `__rmul__`

    @property
    def T(self) -> Self:
        """The transpose. Its values are a copy."""
        pattern = self._stored.pattern
        if pattern.uplo is not None:
            return self.with_values(copy_to(self._backend, self.data, self.dtype))
        entries = transposed(pattern.read_entries())
        shape = (self.shape[1], self.shape[0])
        target = compress(entries, shape, pattern.format, pattern.block[0])
        return self._like(converted(read_matrix(self), *target, self.dtype))

    def matvec(self, x: Any, out: Any = None) -> Array:
        """Multiply by one or several vectors. `A @ x` is the same.

        Parameters
        ----------
        x : array
            `(n,)` or `(n, k)`; for a batch, `(batch, n)` or `(batch, n, k)`.
        out : array, optional
            Where to put the result. It may be `x`.

        Returns
        -------
        array
            The product, in the matrix's type, where `x` lives.
        """
        return self._multiply(x, out, transpose=False)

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
        return gathered(read_matrix(self), gather, (min(self.shape),), self.dtype)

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
        with self._lock:
            ready = self._staging.values(values)
            change(ready)
            if ready is not values:
                self._backend.assembly.overwrite(values, ready)
        return self

    def _multiply(self, x: Any, out: Any, transpose: bool) -> Array:
        stored = read_matrix(self)
        shape = (self.shape[1], self.shape[0]) if transpose else self.shape
        vectors = check_vectors(x, out, "x", shape, self.batch, self.dtype)
        rows = product_rows(stored.pattern, transpose, self._backend, self._memo)
        with self._lock:
            values = self._staging.values(stored.values, vectors)
            source, target = self._staging.vectors(vectors, in_place=False)
            flow = Flow(source, target, stored.worlds, vectors.columns)
            self._backend.iterative.product(rows, values, flow)
            return self._staging.deliver(vectors, target)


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
