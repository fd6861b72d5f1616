"""What is right, by means that share nothing with the library."""

import warnings

import numpy as np
from scipy.linalg import LinAlgWarning

# LAPACK's own tests accept an error of this many ε, once it is freed of scale.
EPSILONS = 30


def tolerance(dtype):
    return EPSILONS * float(np.finfo(dtype).eps)


def backward_error(A, x, b, worlds=1):
    """‖b − A x‖∞ / (‖A‖∞ ‖x‖∞) of the worst column, in float64.

    Several worlds lie along the diagonal of `A`, and each is judged by its own norms.
    """
    A, x = A.astype(np.float64), x.astype(np.float64)
    residual, matrix, solution = (
        abs(rows).reshape(worlds, len(rows) // worlds, -1).max(axis=1)
        for rows in (b - A @ x, abs(A) @ np.ones(len(x)), x)
    )
    return np.max(residual / (matrix * solution))


def assert_solves(A, x, b, worlds=1):
    assert x.shape == b.shape
    if x.size:
        assert backward_error(A, x, b, worlds) < tolerance(x.dtype)


def assert_close(actual, expected, amplification=1):
    """Equal to rounding, relative to the largest entry."""
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    allowed = amplification * tolerance(actual.dtype) * abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=allowed, equal_nan=False)


def assert_product(y, dense, x):
    """`y` is `dense @ x` to rounding in each entry. `dense` may be a stack."""
    if x.ndim < dense.ndim:
        x, y = x[..., None], y[..., None]
    dense, x = dense.astype(np.float64), x.astype(np.float64)
    exact = dense @ x
    assert y.shape == exact.shape
    assert np.all(abs(y - exact) <= tolerance(y.dtype) * (abs(dense) @ abs(x)))


def assert_logdet(logdet, dense, dtype):
    """Each of the n pivots is rounded in `dtype`, and the sum of their logarithms in float64."""
    expected = np.linalg.slogdet(dense).logabsdet
    assert np.shape(logdet) == expected.shape
    allowed = dense.shape[-1] * tolerance(dtype) + abs(expected) * tolerance(np.float64)
    assert np.all(abs(logdet - expected) <= allowed)


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert actual.tobytes() == expected.tobytes()


def assert_not_silent(factor, A, **options):
    """Factoring a singular matrix ends in an error or a warning."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", LinAlgWarning)
        try:
            F = factor(A, **options)
        except (np.linalg.LinAlgError, LinAlgWarning):
            return
    raise AssertionError(f"{F} is singular, but passed in silence with rcond {F.rcond():.2e}")


def column_counts(pattern, perm):
    """The entries in each column of the Cholesky factor, by eliminating on a table of booleans."""
    filled = pattern.toarray()[np.ix_(perm, perm)] != 0
    counts = np.empty(len(perm), np.int64)
    for k in range(len(perm)):
        below = k + 1 + np.flatnonzero(filled[k + 1 :, k])
        filled[np.ix_(below, below)] = True
        counts[k] = 1 + len(below)
    return counts


def components(pattern):
    """The rows of each connected component, by transitive closure, in order of their first rows."""
    reach = (pattern.toarray() != 0).astype(np.float32)
    for _ in range(len(reach).bit_length()):
        reach = np.sign(reach @ reach)
    return [np.flatnonzero(reach[first]).tolist() for first in np.unique(reach.argmax(axis=1))]


def scaled_rcond(dense):
    """The reciprocal 2-norm condition number, once the diagonal is scaled to ones."""
    scale = np.sqrt(np.diag(dense))
    eigenvalues = np.linalg.eigvalsh(dense / np.outer(scale, scale))
    return eigenvalues[0] / eigenvalues[-1]
