"""The arithmetic of CSR and BSR matrices."""

import numbers
from typing import Any, Self

import numpy as np

from blocksolve.analysis.conversion import compress, diagonal_map, transposed
from blocksolve.backends.iterative_protocol import Flow
from blocksolve.backends.protocol import Array
from blocksolve.matrix.arrays import copy_to, made_ready
from blocksolve.matrix.operators import product_rows
from blocksolve.matrix.reading import memo_of, read_matrix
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
        if isinstance(other, numbers.Number):
            if other != 0:  # `sum` starts from 0
                raise TypeError(
                    "+ takes a matrix, not a number; add a diagonal matrix to shift one"
                )
            return 1 * self
        stored = add(read_matrix(self), self._memo, read_matrix(other), memo_of(other))
        return object.__new__(type(self))._adopt(stored, stored.dtype)

    __radd__ = __add__

    def __mul__(self, alpha: Any) -> Self:
        if isinstance(alpha, np.ndarray) and alpha.ndim == 0:
            alpha = alpha.item()
        if not isinstance(alpha, numbers.Real):
            raise TypeError(f"* takes a real number, not {type(alpha).__name__}; @ is the product")
        backend = self._backend
        scaled = backend.empty(self.data.shape, self.dtype)
        backend.scale(float(alpha), made_ready(backend, self.data, self.dtype), scaled)
        return self.with_values(scaled)

    __rmul__ = __mul__

    def _multiply(self, x: Any, out: Any, transpose: bool) -> Array:
        self._check_source()
        stored = self._stored
        shape = (self.shape[1], self.shape[0]) if transpose else self.shape
        vectors = check_vectors(x, out, "x", shape, self.batch, self.dtype)
        rows = product_rows(stored.pattern, transpose, self._backend, self._memo)
        with self._lock:
            values = self._staging.values(stored.values, vectors)
            source, target = self._staging.vectors(vectors, in_place=False)
            flow = Flow(source, target, stored.worlds, vectors.columns)
            self._backend.iterative.product(rows, values, flow)
            return self._staging.deliver(vectors, target)
