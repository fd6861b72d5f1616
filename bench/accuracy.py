"""The checks on timed answers, computed in float64 with NumPy and SciPy alone."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp

from bench.robots import Inertia

# In units of the answer's ε. A stable solver stays near 1, and a wrong answer is far above.
TOLERANCE = 100
# The true relative residual that Krylov solves are asked for.
KRYLOV_TOLERANCE = 1e-8
# Half a step of an int8, on the scale of a whole row, whose rounding errors mostly cancel.
INT8_TOLERANCE = 0.5 / 127

Check = Callable[[np.ndarray], float]


class WrongAnswerError(AssertionError):
    """A timed call gave a wrong answer, so its time means nothing."""


def solution_check(A: Any, b: np.ndarray) -> Check:
    """A function that returns the backward error of `x`, and raises if that is not small.

    The error is `‖b − A x‖∞ / (‖A‖∞ ‖x‖∞)`, for the worst world or right-hand side. `A` is a whole
    sparse matrix, a dense stack or an `Inertia`.
    """
    if isinstance(A, np.ndarray):
        stack = A.astype(np.float64, copy=False)
        return _check(lambda x: (stack @ x[..., None])[..., 0], abs(stack).sum(2).max(1), b, 1)
    if isinstance(A, Inertia):
        whole = _block_diagonal(A)
        norms = abs(whole).sum(axis=1).reshape(b.shape).max(axis=1)
        return _check(lambda x: (whole @ x.ravel()).reshape(b.shape), norms, b, 1)
    return _check(lambda x: A @ x, abs(A).sum(axis=1).max(), b, 0)


def product_check(A: Any, x: np.ndarray) -> Check:
    """The same for `y = A x`, whose error is `‖y − A x‖∞ / (‖A‖∞ ‖x‖∞)`."""
    return _product_check(A, x, abs(A).sum(axis=1).max(), _rounding(x.dtype))


def int8_product_check(A: Any, x: np.ndarray) -> Check:
    """The same for the product with `A` quantized. Each row is judged by its own norm."""
    norms = abs(A).sum(axis=1).reshape(-1, *[1] * (x.ndim - 1))
    return _product_check(A, x, norms, INT8_TOLERANCE)


def agreement_check(exact: np.ndarray) -> Check:
    """The same for an array that is already known, relative to its largest entry."""
    scale, limit = abs(exact).max(), _rounding(exact.dtype)
    return lambda y: _require_small(abs(y - exact).max() / scale, limit)


def residual_check(A: Any, b: np.ndarray, rtol: float = KRYLOV_TOLERANCE) -> Check:
    """The same for an iterative solve, whose error is `‖b − A x‖₂ / ‖b‖₂` in the worst column."""

    def check(x: np.ndarray) -> float:
        with np.errstate(all="ignore"):
            residuals = np.linalg.norm(b - A @ np.asarray(x, np.float64), axis=0)
        return _require_small((residuals / np.linalg.norm(b, axis=0)).max(), rtol)

    return check


def acceleration_check(M: Inertia, exact: np.ndarray, tolerance: float) -> Check:
    """The same for a contact solve, whose error is `½ ‖a − exact‖²` in M's norm, over M's trace.

    That is the least by which its cost can be too high, in the units of MuJoCo's tolerance.
    """
    whole = _block_diagonal(M)
    traces = whole.diagonal().reshape(exact.shape).sum(axis=1)

    def check(a: np.ndarray) -> float:
        gap = a - exact
        energies = (gap * (whole @ gap.ravel()).reshape(gap.shape)).sum(axis=1) / 2
        return _require_small((energies / traces).max(), tolerance)

    return check


def _product_check(A: Any, x: np.ndarray, norm: Any, limit: float) -> Check:
    exact, scale = A.astype(np.float64, copy=False) @ x, norm * abs(x).max()
    return lambda y: _require_small((abs(y.reshape(x.shape) - exact) / scale).max(), limit)


def _check(
    multiply: Callable[[np.ndarray], np.ndarray], norm: Any, b: np.ndarray, axis: int
) -> Check:
    def check(x: np.ndarray) -> float:
        x = np.asarray(x, np.float64).reshape(b.shape)
        with np.errstate(all="ignore"):
            errors = abs(b - multiply(x)).max(axis) / (norm * abs(x).max(axis))
        return _require_small(errors.max(), _rounding(b.dtype))

    return check


def _rounding(dtype: np.dtype) -> float:
    return TOLERANCE * float(np.finfo(dtype).eps)


def _require_small(error: float, limit: float) -> float:
    if not error <= limit:
        raise WrongAnswerError(f"the error is {error:.1e}, and the limit {limit:.1e}")
    return float(error)


def _block_diagonal(M: Inertia) -> sp.csr_array:
    first = M.n * np.arange(len(M.values))[:, None]
    places = (first + M.rows).ravel(), (first + M.indices).ravel()
    lower = sp.csr_array((M.values.ravel().astype(np.float64), places))
    return lower + sp.tril(lower, -1).T
