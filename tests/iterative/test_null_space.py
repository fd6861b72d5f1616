"""Singular systems, judged by the pseudo-inverse."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator

import blocksolve as bs
from tests.backends.cuda.checking import capture
from tests.iterative.systems import assert_converged, assert_same_result, precondition, solve
from tests.oracles import assert_same_bits
from tests.targets import fetch

RTOL = 1e-10


def laplacian(n=12, seed=0):
    """Of a ring with chords, and uneven weights."""
    weights = np.random.default_rng(seed).uniform(0.5, 2, (n, n))
    links = weights * (np.roll(np.eye(n), 1, 0) + np.roll(np.eye(n), 5, 0))
    links = (links + links.T) * (1 - np.eye(n))
    return np.diag(links.sum(axis=1)) - links


def truss(seed=0, offset=0.0):
    """The stiffness of bars between all of 8 points, and its six rigid motions."""
    points = np.random.default_rng(seed).standard_normal((8, 3))
    bars = np.zeros((28, 8, 3))
    for bar, i, j in zip(bars, *np.triu_indices(8, 1), strict=True):
        bar[i], bar[j] = points[i] - points[j], points[j] - points[i]
    turns = [np.cross(axis, points + offset).ravel() for axis in np.eye(3)]
    bars = bars.reshape(28, 24)
    return bars.T @ bars, np.column_stack([np.tile(np.eye(3), (8, 1)), *turns])


def assert_least_squares(result, A, b, rtol=RTOL):
    inverse = np.linalg.pinv(A.astype(np.float64), rtol=1e3 * np.finfo(A.dtype).eps)
    expected = inverse @ b
    assert np.all(result.converged), result
    assert abs(result.x - expected).max() <= 100 * rtol * abs(expected).max()


@pytest.mark.parametrize("kind", [None, "jacobi", "sgs", "ilu0"])
def test_a_pressure_equation_takes_any_b(fast_target, method, kind, dtype, rng):
    A, rtol = laplacian().astype(dtype), 1e3 * np.finfo(dtype).eps
    b, x0 = 5 + rng.standard_normal((2, 12, 2)).astype(dtype)
    M = kind and precondition(fast_target, kind, sp.csr_array(A))
    options = {"M": M, "null_space": "constant", "rtol": rtol}
    result = solve(fast_target, method, sp.csr_array(A), b, x0, **options)
    assert_least_squares(result, A, b, rtol)
    assert abs(result.x.mean(axis=0)).max() <= 10 * np.finfo(dtype).eps * abs(result.x).max()


def test_each_world_has_its_own_modes_and_they_may_be_dependent(target, method, rng):
    A, modes = map(np.array, zip(truss(0), truss(1, offset=1e3), strict=True))
    extra = modes @ rng.standard_normal((6, 1))
    modes = np.concatenate([1e-200 * modes[..., :3], 0 * extra, modes[..., 3:], extra], axis=-1)
    b, options = rng.standard_normal((2, 24, 1)), {"rtol": 1e-8, "maxiter": 100}
    result = solve(target, method, A, b, null_space=target.put(modes), **options)
    assert_least_squares(result, A, b, 1e-8)
    alone = solve(target, method, A[1], b[1], null_space=modes[1], **options)
    assert_same_result(result, alone, 1)


def test_the_error_between_two_copies_of_a_vector_is_no_mode(method, rng):
    A, b = laplacian(), rng.standard_normal(12)
    modes = np.column_stack([np.ones(12), 1 + 1e-10 * rng.standard_normal(12)])
    assert_least_squares(getattr(bs, method)(A, b, null_space=modes, rtol=RTOL), A, b)


@pytest.mark.parametrize("sort", ["triangle", "int8", "operator", "contacts"])
def test_every_sort_of_matrix(fast_target, method, sort, rng):
    (A, modes), b, options = truss(), rng.standard_normal(24), {"rtol": RTOL}
    if sort == "triangle":
        given, options["uplo"] = sp.tril(A), "L"
    elif sort == "int8":
        given = bs.quantize(A, blocksize=3, device=fast_target.device)
    elif sort == "operator":
        given = LinearOperator(A.shape, A.copy().dot)
    else:
        given = bs.ContactMatrix(
            bs.CSR(A), bs.Jacobian(A[:1].copy(), [range(24)], n=24), np.ones(1)
        )
        A = A + np.outer(A[0], A[0])
    assert_least_squares(solve(fast_target, method, given, b, null_space=modes, **options), A, b)
    with pytest.raises(ValueError, match="vector 6 of null_space"):
        solve(fast_target, method, given, b, null_space=np.column_stack([modes, b]), **options)


def test_a_preconditioner_may_magnify_the_null_space(method, rng):
    A, b = laplacian(), rng.standard_normal(12)
    M = bs.factor(A + 1e-11 * np.eye(12))
    result = getattr(bs, method)(A, b, "Mb", M=M, null_space="constant", rtol=1e-13)
    assert_least_squares(result, A, b)
    assert result.iterations <= 3


@pytest.mark.parametrize("method", ["bicgstab", "gmres"])
@pytest.mark.parametrize("foreign", [False, True])
def test_b_must_be_consistent_unless_the_transpose_agrees(method, foreign, rng):
    def run(A, b):
        given = LinearOperator(A.shape, A.dot) if foreign else A
        return getattr(bs, method)(given, b, M=bs.jacobi(A), null_space="constant", rtol=RTOL)

    b, wind = 1 + rng.standard_normal(12), np.eye(12) - np.roll(np.eye(12), 1, 0)
    assert_least_squares(run(laplacian() + wind, b), laplacian() + wind, b)
    A = rng.uniform(1, 3, (12, 1)) * laplacian()
    assert_converged(result := run(A, A @ b), A, A @ b, RTOL)
    assert np.allclose(result.x, b - b.mean())
    assert not run(A, b).converged


@pytest.mark.parametrize("n", [1, 2, 3, 7])
def test_tiny_systems_and_a_b_that_is_all_null(method, n, dtype):
    A, rtol = (n * np.eye(n) - 1).astype(dtype), 100 * np.finfo(dtype).eps
    b = np.column_stack([np.full(n, 0.3), np.random.default_rng(n).standard_normal((n, 20))])
    result = getattr(bs, method)(A, b, null_space=np.ones(n), rtol=rtol)
    assert result.converged.all()
    assert not result.x[:, 0].any()
    assert np.allclose(n * result.x, b - b.mean(axis=0), rtol=0, atol=10 * rtol)


def test_an_update_tests_the_modes_and_may_renew_them(fast_target, rng):
    (old, old_modes), (new, new_modes), b = truss(0), truss(1), rng.standard_normal(24)
    solver = bs.KrylovSolver(old, null_space=old_modes, rtol=RTOL, device=fast_target.device)
    with pytest.raises(ValueError, match="vector 3"):
        solver.update(new)
    assert_least_squares(solver.solve(b), old, b)
    assert_least_squares(solver.update(new, null_space=new_modes).solve(b), new, b)
    regular = new + np.eye(24)
    assert_least_squares(solver.update(regular, null_space=np.empty((24, 0))).solve(b), regular, b)


def test_a_nan_stops_only_its_own_world(method):
    A = np.array([laplacian(), laplacian()])
    A[0, 0, 0] = np.nan
    result = getattr(bs, method)(A, np.tile(np.arange(12.0), (2, 1)), null_space="constant")
    assert result.reason.tolist() == [bs.Reason.NONFINITE, bs.Reason.CONVERGED]


@pytest.mark.parametrize(
    ("null_space", "message"),
    [
        ("constants", "'constant'"),
        (np.ones((1, 12)), r"\(12, k\) or \(2, 12, k\)"),
        (np.full(12, np.nan), "NaN"),
        ("constant", "in world 1"),
    ],
)
def test_a_bad_null_space_is_refused(null_space, message):
    A = np.array([laplacian(), laplacian() + 1e-6 * np.eye(12)])
    with pytest.raises(ValueError, match=message):
        bs.KrylovSolver(A, null_space=null_space)


def test_a_replay_projects_the_new_b(cuda_target, rng):
    A, rhs = bs.CSR(laplacian()).to(cuda_target.device), rng.standard_normal(12)
    solver = bs.KrylovSolver(A, M=bs.jacobi(A), null_space="constant", rtol=RTOL, maxiter=13)
    b, x = (cuda_target.put(np.zeros(12)) for _ in range(2))
    solver.solve(b, out=x)
    graph = capture(cuda_target.xp, lambda: solver.solve(b, out=x))
    cuda_target.overwrite(b, rhs)
    graph.launch()
    assert_same_bits(fetch(x), (eager := solver.solve(rhs)).x)
    assert_least_squares(eager, laplacian(), rhs)
