"""The Krylov solver: checks its input, follows `A` and `M`, and keeps a driver for each shape."""

import math
import numbers
import threading
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from blocksolve._runtime.locks import new_lock
from blocksolve.analysis.pattern import Uplo
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.workspaces import Workspaces
from blocksolve.iterative.control import Setting
from blocksolve.iterative.driver import METHODS, Driver, Parameters
from blocksolve.iterative.null_space import NullSpace, check_null_space, read_null_space
from blocksolve.iterative.operators import Borrowed, Operator, Preconditioning, read_operator
from blocksolve.iterative.result import Result
from blocksolve.matrix.input.arrays import as_array, count_worlds
from blocksolve.matrix.input.indices import check_choice, check_count
from blocksolve.matrix.input.staging import Vectors, check_vectors
from blocksolve.matrix.operators import empty_scaling

DEFAULT_RESTART = 20


class KrylovSolver:
    """A Krylov method on one matrix, which keeps its workspace from solve to solve.

    Each solve reads the values that `A` then has, whatever its class, and so does an `M` that is a
    matrix. After one solve of the same shape, a solve on the GPU can be captured in a graph, if it
    has an explicit `maxiter`, `out=`, no callback or history, and `A` and `M` on that GPU.

    Parameters
    ----------
    A : matrix, ContactMatrix or LinearOperator
    method : {"cg", "bicgstab", "gmres", "minres"}
    rtol, atol, maxiter, M, null_space, callback, history, uplo, device
        As for `cg`.
    restart : int, optional
        As for `gmres`, which alone takes it.
    """

    def __init__(
        self,
        A: Any,
        method: str = "cg",
        *,
        rtol: float = 1e-5,
        atol: float = 0.0,
        maxiter: int | None = None,
        M: Any = None,
        null_space: Any = None,
        callback: Callable[[Array], object] | None = None,
        history: bool = False,
        uplo: Uplo = None,
        device: str | None = None,
        restart: int | None = None,
    ) -> None:
        self._method = check_choice("method", method, tuple(METHODS))
        tolerances = _check_tolerance("rtol", rtol), _check_tolerance("atol", atol)
        maxiter = None if maxiter is None else check_count("maxiter", maxiter, 0)
        if restart is not None and method != "gmres":
            raise ValueError(f"only gmres takes restart, not {method}")
        self._restart = DEFAULT_RESTART if restart is None else check_count("restart", restart, 1)
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function, not {type(callback).__name__}")
        self._needs_host = maxiter is None or callback is not None or bool(history)

        borrowed = isinstance(A, Borrowed)
        self._null: NullSpace | None = None
        self._take(A := read_operator(A, uplo, device), null_space)
        self._M = Preconditioning(M, A, borrowed)
        if maxiter is None:
            maxiter = (5 if method == "minres" else 10) * A.n  # as in SciPy
        self._parameters = Parameters(method, *tolerances, maxiter, callback, bool(history))
        self._scaling = empty_scaling(A.backend, count_worlds(A.batch), A.n)
        self._drivers: Workspaces[Driver] = Workspaces()
        self._lock, self._user = new_lock(), 0  # the thread that holds the lock

    def solve(self, b: Any, x0: Any = None, *, out: Any = None) -> Result:
        """Solve `A x = b`.

        Parameters
        ----------
        b : array
            `(n,)` or `(n, k)`; for a batch, `(batch, n)` or `(batch, n, k)`.
        x0 : array or "Mb", optional
            A first guess, shaped as `b`, or `"Mb"` for `M @ b`. Zero by default.
        out : array, optional
            Where to put `x`. It may be `b` or `x0`.

        Returns
        -------
        Result
            It owns its arrays. But with `out=`, the next such solve of this shape writes them
            again. Under graph capture they are all on the device.
        """
        A = self._A
        vectors = check_vectors(b, out, "b", (A.n, A.n), A.batch, A.dtype)
        shape = vectors.source.shape
        if isinstance(x0, str):
            check_choice("x0, if it is not an array,", x0, ("Mb",))
        elif x0 is not None and (x0 := as_array(x0, "x0")).shape != shape:
            raise ValueError(f"x0 must have the shape of b, {shape}, not {x0.shape}")
        return self._in_turn(lambda: self._solve(vectors, x0, reused=out is not None))

    def update(self, A: Any, *, null_space: Any = None) -> Self:
        """Follow other values from now on. The old ones are not written, and `M` stays as it is.

        A graph that was captured earlier must be captured again. A solver of a quantized matrix
        quantizes the new values into a new one: `Q.update` does that in place.

        Parameters
        ----------
        A : matrix, ContactMatrix, LinearOperator or array
            A bare array is values, in the stored order of the matrix that was last passed. The
            pattern may change; the batch, the size and the type may not.
        null_space : "constant" or array, optional
            A new one, such as the modes of a body that has turned. By default the old one stays.

        Returns
        -------
        KrylovSolver
            This one.

        Raises
        ------
        NotSymmetricError
            For `cg` and `minres`, unless under graph capture. The solver keeps its old matrix.
        ValueError
            Likewise, if the null space is not the new matrix's.
        """
        self._in_turn(lambda: self._take(self._A.updated(A), null_space))
        return self

    def _in_turn(self, work: Callable[[], Any]) -> Any:
        if self._lock.locked() and self._user == threading.get_ident():
            raise RuntimeError(
                "this solver was called from its own callback or operator, while its workspace "
                "is in use; make a second solver for the inner solve"
            )
        with self._lock:  # bare, since Ctrl-C can leave a lock held that a generator wraps
            try:
                self._user = threading.get_ident()
                return work()
            finally:
                self._user = 0

    def _take(self, A: Operator, null_space: Any) -> None:
        """Check a matrix, if the host can read it, and only then follow it."""
        null, symmetric = self._null, self._method in ("cg", "minres")
        if null_space is not None:
            A.backend.require_host_access("take a null space", "pass it before the capture")
        if not A.backend.is_recording():
            if symmetric:
                A.check_symmetry()
            if null_space is not None:
                null = check_null_space(read_null_space(null_space, A), A, symmetric)
            elif null is not None:
                null = check_null_space(null.given, A, symmetric)
        self._A, self._null = A, null

    def _solve(self, vectors: Vectors, x0: Any, reused: bool) -> Result:
        A, (b, x, _, columns) = self._A, vectors
        backend, ours = A.backend, A.ours and self._M.ours
        steered = self._needs_host or not ours
        if steered:
            remedy = "give it a maxiter, our own A and M, and no callback or history"
            backend.require_host_access("steer this solver", remedy)
        operators = A.products(x)
        operators |= (preconditioners := self._M.operators(A, b, x))
        length = max(1, min(self._restart, A.n)) if self._method == "gmres" else 0
        epsilon = float(np.finfo(A.dtype).eps)
        nullity = 0 if self._null is None else len(self._null.basis)
        held = "exact" if A.products_held == "both" and self._M.strong else A.products_held
        setting = Setting(epsilon, held, len(preconditioners), not A.ours, length, nullity)

        def new_driver() -> Driver:
            backend.require_host_access("make a workspace", "solve once before the capture")
            driver = Driver(self._parameters, setting, A, columns, self._scaling)
            if not ours:
                driver.clear_vectors()
            if not steered and not backend.iterative.reads_freely:
                driver.rehearse(operators)
            return driver

        driver = self._drivers.use((columns, setting), backend.is_recording(), new_driver)
        driver.load(self._null)
        if setting.switches:
            driver.start_exactly(A.stiff)
        A.scale_rows(self._scaling)
        systems = b.shape[1:] if A.batch is None else b.shape[:1] + b.shape[2:]
        return driver.solve(operators, vectors, x0, systems, ours=ours, reused=reused)


def _check_tolerance(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, but is {value}")
    return float(value)
