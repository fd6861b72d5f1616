"""Small systems for the Krylov methods, and the judge of their answers."""

from dataclasses import replace

import numpy as np

import blocksolve as bs
from tests import patterns
from tests.oracles import assert_same_bits, tolerance
from tests.problems import make_problem
from tests.targets import fetch

SYMMETRIC_METHODS = ("cg", "minres")
FIELDS = ("info", "converged", "iterations", "exact_iterations", "residual", "reason")
RTOL = 1e-5  # the default


def make_system(symmetric=True, dtype=np.float64, batch=None, seed=0, pattern=None):
    """A well-conditioned `Problem`, by default of 24 rows in blocks of 3."""
    pattern = patterns.mesh(2, 4, dofs=3) if pattern is None else pattern
    problem = make_problem(pattern, batch=batch, seed=seed)
    rows, columns = pattern.nonzero()
    values = problem.values * np.where(rows == columns, 1.25, 1)
    if not symmetric:
        values *= np.where(rows < columns, 0.4, 1)
    scale = np.sqrt(values[..., rows == columns])
    scale *= np.random.default_rng(seed).uniform(0.8, 1.25, scale.shape)
    values /= scale[..., rows] * scale[..., columns]
    return problem.with_values(values.astype(dtype, order="C"))


def system_for(method, dtype=np.float64, batch=None, **options):
    """Symmetric only if the method needs that."""
    return make_system(method in SYMMETRIC_METHODS, dtype, batch, **options)


def in_blocks(system, blocksize):
    """A `bs.BSR` with a copy of the values of every world."""
    worlds = [world.tobsr((blocksize, blocksize)) for world in system.worlds]
    data = worlds[0].data if system.values.ndim == 1 else np.array([A.data for A in worlds])
    return bs.BSR((data, worlds[0].indices, worlds[0].indptr))


def second_difference(n, dtype=np.float64):
    return (2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1)).astype(dtype)


def solve(target, method, A, b, x0=None, **options):
    """A solve on the device, from and to the host."""
    x0 = None if x0 is None else target.put(x0)
    result = getattr(bs, method)(A, target.put(b), x0, device=target.device, **options)
    assert target.holds(result.x)
    return on_host(result)


def precondition(target, kind, A, **options):
    return getattr(bs, kind)(A, device=target.device, **options)


def on_host(result):
    return replace(result, x=fetch(result.x))


def dense_of(target, operator, batch=None):
    """The entries of a quantized matrix or a preconditioner, from its product with the identity."""
    n = operator.shape[0]
    shape = (n, n) if batch is None else (batch, n, n)
    return target.multiply(operator, np.broadcast_to(np.eye(n, dtype=operator.dtype), shape))


def norms(A, x, b):
    """For each system, in extended precision: ‖b − A x‖, ‖b‖, and what float64 may miss of it."""
    single = np.ndim(b) < A.ndim
    x, b = (np.asarray(v, np.longdouble)[..., None] if single else np.longdouble(v) for v in (x, b))
    A = A.astype(np.longdouble)
    vectors = b - A @ x, b, np.finfo(np.float64).eps * (abs(A) @ abs(x) + abs(b))
    found = [np.sqrt((v * v).sum(axis=-2)) for v in vectors]
    return [norm[..., 0] for norm in found] if single else found


def assert_honest(result, A, b, rtol=RTOL, atol=0.0):
    """The fields agree with each other, and with the true residual."""
    residual, size, rounding = norms(A, result.x, b)
    converged = np.asarray(result.converged)
    assert converged.shape == residual.shape
    assert np.all((residual <= np.maximum(rtol * size, atol) + rounding)[converged])
    assert np.array_equal(converged, result.info == 0)
    assert np.array_equal(converged, result.reason == bs.Reason.CONVERGED)
    allowed = tolerance(result.x.dtype) * residual + rounding
    assert np.all(abs(result.residual * size - residual) <= allowed)


def assert_converged(result, A, b, rtol=RTOL, atol=0.0):
    assert np.all(result.converged), result
    assert_honest(result, A, b, rtol, atol)


def assert_rough_product(y, dense, x):
    """`y` is `dense @ x` to float32's rounding, as int8 gives while the exact values are kept."""
    if x.ndim < dense.ndim:
        x, y = x[..., None], y[..., None]
    dense, x = dense.astype(np.float64), x.astype(np.float64)
    assert y.shape == x.shape
    assert np.all(abs(y - dense @ x) <= tolerance(np.float32) * (abs(dense) @ abs(x)))


def assert_same_result(actual, expected, here=..., there=...):
    """The systems `here` of one result have the bits of the systems `there` of another."""
    for name in ("x", *FIELDS):
        ours, theirs = (np.asarray(getattr(result, name)) for result in (actual, expected))
        assert_same_bits(ours[here], theirs[there])
