"""What factors and preconditioners have in common: each stands for the inverse of a matrix."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from blocksolve._runtime.locks import new_lock
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.iterative import Matvec
from blocksolve.direct.options import Options
from blocksolve.matrix.input.staging import Staging, Vectors, check_vectors

INTERRUPTED = RuntimeError("the last factorization was interrupted; call refactor again")


class Inverse(LinearOperator):
    """`F @ b` and `F(b)` mean `F.solve(b)`. Calls from several threads take turns."""

    _in_place = True  # whether `_run` can write over what it reads

    def __init__(self, shape: tuple[int, int], options: Options) -> None:
        self.__dict__.update(_operator_fields(options.dtype, shape))
        self._options = options
        self._staging = Staging(options.backend, options.dtype)
        self._error: Exception | None = None  # why there is nothing to solve with
        self._lock: Any = new_lock()

    @property
    def status(self) -> Array:
        """An int32 for each world, 0-d if unbatched: 0 for success, or `r + 1` if row `r` failed.

        It lives on this object's device, and `refactor` writes it in place for as long as the
        pattern stays the same.
        """
        return self._counts(self._status())

    def solve(self, b: Any, *, out: Any = None, transpose: bool = False) -> Array:
        """Solve `A x = b`, or for a preconditioner, the system that stands in for it.

        Parameters
        ----------
        b : array
            `(n,)` or `(n, k)`; for a batch, `(batch, n)` or `(batch, n, k)`.
        out : array, optional
            Where to put `x`: C-contiguous, of its exact shape and type. It may be `b`.
        transpose : bool
            Solve with the transposed matrix.

        Returns
        -------
        array
            `x`, in the matrix's type, where `b` lives. A world that failed is all NaN.
        """
        vectors = self._check_vectors(b, out)
        with self._lock:
            self._require_factor()
            source, target = self._staging.vectors(vectors, self._in_place)
            run = self._run_transposed if transpose else self._run
            run(Matvec(source, target, self._options.worlds, vectors.columns))
            return self._staging.deliver(vectors, target)

    # SciPy's own versions of these would copy device arrays to the host, and know of no batch.
    def matvec(self, x: Any) -> Array:
        """`solve`, under SciPy's name. With a batch it is a `ValueError`.

        Parameters
        ----------
        x : array
            `(n,)` or `(n, k)`.

        Returns
        -------
        array
        """
        self._require_one_operator()
        return self.solve(x)

    matmat = _matvec = _matmat = matvec

    def dot(self, x: Any) -> Any:
        """`solve` for an array, and SciPy's product for a number or another operator.

        Parameters
        ----------
        x : array, number or LinearOperator

        Returns
        -------
        array or LinearOperator
        """
        return super().dot(x) if isinstance(x, LinearOperator) or np.isscalar(x) else self.solve(x)

    def __repr__(self) -> str:
        backend, dtype, batch = self._options[:3]
        size = f"{self.shape[0]}×{self.shape[1]}"
        worlds = "" if batch is None else f", {batch} worlds"
        return f"<{type(self).__name__} {size}, {dtype}{worlds}, on {backend.name}>"

    def _status(self) -> Array:
        raise NotImplementedError

    def _counts(self, by_world: Array) -> Array:
        view = by_world.reshape(() if self._options.batch is None else (-1,))
        if isinstance(view, np.ndarray):
            view.setflags(write=False)
        return view

    def _run(self, matvec: Matvec) -> None:
        """Solve, on arrays that are ready for the back end. Gates may be ignored."""
        raise NotImplementedError

    def _run_transposed(self, matvec: Matvec) -> None:
        raise NotImplementedError

    def _apply(self, matvec: Matvec, transpose: bool = False) -> None:
        with self._lock:
            self._require_factor()
            (self._run_transposed if transpose else self._run)(matvec)

    def _require_one_operator(self) -> None:
        if self._options.batch is not None:
            raise ValueError("a batched matrix is not one linear operator; use solve")

    def _check_vectors(self, b: Any, out: Any) -> Vectors:
        return check_vectors(b, out, "b", self.shape, self._options.batch, self._options.dtype)

    def _require_factor(self) -> None:
        if self._error is not None:
            raise copy.copy(self._error)  # the kept one must not gather tracebacks


class Transposed(Inverse):
    """`F.T`: the inverse of the transposed matrix. It is a view, so it follows `F.refactor`."""

    def __init__(self, inverse: Any) -> None:
        super().__init__(inverse.shape, inverse._options)
        self._inverse = inverse

    def solve(self, b: Any, *, out: Any = None, transpose: bool = False, **options: Any) -> Array:
        return self._inverse.solve(b, out=out, transpose=not transpose, **options)

    def matvec(self, x: Any) -> Array:
        return self._inverse.rmatvec(x)

    def rmatvec(self, x: Any) -> Array:
        return self._inverse.matvec(x)

    matmat = _matvec = _matmat = matvec
    rmatmat = _rmatvec = _rmatmat = rmatvec

    def __reduce__(self) -> tuple[Any, ...]:
        return Transposed, (self._inverse,)

    def _status(self) -> Array:
        return self._inverse._status()

    def _apply(self, matvec: Matvec, transpose: bool = False) -> None:
        self._inverse._apply(matvec, not transpose)

    def _transpose(self) -> Inverse:
        return self._inverse

    _adjoint = _transpose


def as_operator(inverse: Inverse) -> tuple[Callable[[Matvec], None], Options]:
    """The way in for Krylov solvers: a solve with no checks, and the arrays that it takes."""
    return inverse._apply, inverse._options


@functools.lru_cache(maxsize=16)
def _operator_fields(dtype: DType, shape: tuple[int, int]) -> dict[str, Any]:
    """What SciPy's constructor sets. Its checks take longer than a small solve does."""
    blank = Inverse.__new__(Inverse)
    LinearOperator.__init__(blank, dtype, shape)
    return blank.__dict__
