"""The Krylov methods as functions. Each is one solve of a `KrylovSolver`."""

from collections.abc import Callable
from typing import Any

from blocksolve.analysis.pattern import Uplo
from blocksolve.backends.protocols.arrays import Array
from blocksolve.iterative.operators import Borrowed
from blocksolve.iterative.result import Result
from blocksolve.iterative.solver import KrylovSolver


def cg(
    A: Any,
    b: Any,
    x0: Any = None,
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
) -> Result:
    """Solve a symmetric positive definite system by conjugate gradients.

    Converged means that `‖b − A x‖₂ ≤ max(rtol·‖b‖₂, atol)`, recomputed with the exact matrix. To
    pass by `rtol`, a system must also have `‖D (b − A x)‖₂ ≤ c·rtol·‖D b‖₂`, where `D` divides each
    row by its largest entry and `c` is 100, or 1 if there is a penalty row. So a few large rows
    cannot hide the others. Each world and each right-hand side stops by itself.

    Parameters
    ----------
    A : matrix, ContactMatrix or LinearOperator
        A stored, a quantized or a contact matrix, single or batched, or an unbatched operator. A
        `ContactMatrix` has its diagonal for `D`.
    b : array
        `(n,)` or `(n, k)`; for a batch, `(batch, n)` or `(batch, n, k)`.
    x0 : array or "Mb", optional
        A first guess, shaped as `b`, or `"Mb"` for `M @ b`. Zero by default.
    rtol, atol : float
        The relative and the absolute tolerance.
    maxiter : int, optional
        By default 10 n, as in SciPy.
    M : preconditioner, factor, matrix, LinearOperator or function, optional
        An approximation of the inverse of `A`. A function takes and returns an array like `b`.
    null_space : "constant" or array, optional
        Vectors `([batch,] n, k)` that a singular `A` takes to zero. They need not be orthonormal,
        or independent. `x` has no part in their span. If `Aᵀ` takes them to zero too, `b` loses its
        part in it, and the residual is that of the projected `b`. Otherwise `b` must be consistent.
    callback : function, optional
        Called with a copy of `x` after each iteration.
    history : bool
        Whether to keep each iteration's residual.
    uplo : {"L", "U"}, optional
        The matrix is symmetric, and only this triangle is read.
    device : str, optional
        Where to compute. By default, where the matrix's values live.

    Returns
    -------
    Result
        It unpacks as `x, info`, where `info` is 0 only if the system converged.

    Raises
    ------
    NotSymmetricError
        If a stored matrix is not symmetric to rounding.
    ValueError
        If a vector `v` of `null_space` has `‖A v‖∞ > √ε·‖abs(A) abs(v)‖∞`.

    Examples
    --------
    >>> x, info = cg([[4.0, 2.0], [2.0, 5.0]], [8.0, 12.0])
    >>> x.round(6), info
    (array([1., 2.]), 0)
    """
    return _solve_once("cg", **locals())


def bicgstab(
    A: Any,
    b: Any,
    x0: Any = None,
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
) -> Result:
    """Solve a square system by BiCGSTAB, which takes two products an iteration.

    Parameters
    ----------
    A, b, x0, rtol, atol, maxiter, M, null_space, callback, history, uplo, device
        As for `cg`.

    Returns
    -------
    Result
    """
    return _solve_once("bicgstab", **locals())


def minres(
    A: Any,
    b: Any,
    x0: Any = None,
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
) -> Result:
    """Solve a symmetric system, which may be indefinite, by MINRES.

    Parameters
    ----------
    A, b, x0, rtol, atol, maxiter, M, null_space, callback, history, uplo, device
        As for `cg`. `M` must be positive definite, and `maxiter` is 5 n by default.

    Returns
    -------
    Result
    """
    return _solve_once("minres", **locals())


def gmres(
    A: Any,
    b: Any,
    x0: Any = None,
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
) -> Result:
    """Solve a square system by restarted GMRES. `M` acts on the right, and may vary.

    Parameters
    ----------
    A, b, x0, rtol, atol, maxiter, M, null_space, callback, history, uplo, device
        As for `cg`. `maxiter` counts restart cycles, and `callback` runs after each.
    restart : int, optional
        The iterations of a cycle, 20 by default. Each keeps a vector, or two with `M`.

    Returns
    -------
    Result
    """
    return _solve_once("gmres", **locals())


def _solve_once(method: str, A: Any, b: Any, x0: Any, **options: Any) -> Result:
    return KrylovSolver(Borrowed(A, b), method, **options).solve(b, x0)
