"""A solve that cannot succeed says so, and a bad argument is refused."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator

import blocksolve as bs
from tests import patterns
from tests.iterative.systems import (
    assert_converged,
    assert_honest,
    assert_same_result,
    make_system,
    second_difference,
    solve,
    system_for,
)
from tests.problems import B, S, laplacian


def test_a_tolerance_beyond_the_precision_stagnates_promptly(fast_target, method, dtype):
    system = system_for(method, dtype)
    b = system.rhs()
    result = solve(fast_target, method, system.matrix, b, rtol=0, maxiter=10_000)
    assert result.reason is bs.Reason.STAGNATED
    assert result.info == result.iterations < 150
    assert result.residual < 30 * np.finfo(dtype).eps
    assert_honest(result, system.dense, b, 0)


@pytest.mark.parametrize("epsilons", [0.5, 2, 30, 1000])
def test_success_is_never_claimed_falsely_near_the_limit(fast_target, method, dtype, epsilons, rng):
    rotations = np.linalg.qr(rng.standard_normal((12, 16, 16))).Q
    spectra = np.logspace(0, -np.linspace(0, 8, 12), 16).T
    A = (rotations * spectra[:, None]) @ rotations.mT
    A, b = (A + A.mT).astype(dtype), rng.standard_normal((12, 16, 4)).astype(dtype)
    rtol = epsilons * float(np.finfo(dtype).eps)
    assert_honest(solve(fast_target, method, A, b, rtol=rtol), A, b, rtol)


def test_a_singular_system_is_solved_only_if_it_is_consistent(fast_target, method, rng):
    A = laplacian(patterns.mesh(3, 4), rng, decades=1).toarray()
    b = np.column_stack([A @ rng.standard_normal(12), np.eye(12)[0]])
    result = solve(fast_target, method, A, b)
    assert result.converged.tolist() == [True, False]
    assert np.isfinite(result.x).all()
    assert_honest(result, A, b)


@pytest.mark.parametrize("method", ["minres", "bicgstab"])
def test_an_inconsistent_system_stagnates_near_its_least_residual(fast_target, method, dtype, rng):
    """A pressure equation with no reference value, and sources that do not sum to zero."""
    line = second_difference(20, dtype)
    line[0, 0] = line[-1, -1] = 1
    A, b = sp.kronsum(line, line, "csr"), rng.standard_normal((400, 3))
    b += [1, 0.1, 0.001] - b.mean(axis=0)
    result = solve(fast_target, method, A, b, maxiter=4000)
    assert (result.reason == bs.Reason.STAGNATED).all()
    assert (result.iterations < 2000).all()
    least = 20 * b.mean(axis=0) / np.linalg.norm(b, axis=0)
    assert (result.residual < 3 * least).all()


@pytest.mark.parametrize("method", ["cg", "minres", "bicgstab"])
def test_a_residual_that_bad_scaling_makes_grow_is_not_given_up(fast_target, method, rng):
    units = 10 ** rng.uniform(-5, 5, 30)
    A, b = (second_difference(30) + np.eye(30)) * np.outer(units, units), np.ones(30)
    result = solve(fast_target, method, A, b, M=bs.jacobi(A), rtol=1e-4, history=True)
    assert result.history.max() > 1e6
    assert_converged(result, A, b, 1e-4)


def test_a_zero_matrix_breaks_down(target, method):
    result = solve(target, method, sp.csr_array((3, 3)), np.ones(3))
    assert result.info < 0
    assert result.reason is bs.Reason.BREAKDOWN
    assert (result.x.tolist(), result.residual) == ([0, 0, 0], 1)


def test_bicgstab_breaks_down_on_a_rotation_and_gmres_does_not(target):
    A, b = np.array([[0.0, 1], [-1, 0]]), np.array([1.0, 0])
    assert solve(target, "bicgstab", A, b).reason is bs.Reason.BREAKDOWN
    assert_converged(solve(target, "gmres", A, b), A, b)


def test_minres_breaks_down_on_a_negative_preconditioner(target):
    result = solve(target, "minres", S, B, M=-np.eye(2))
    assert result.reason is bs.Reason.BREAKDOWN
    assert np.isfinite(result.x).all()


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("place", ["A", "b", "x0"])
def test_a_number_that_is_not_finite_stops_its_own_world(target, method, place, poison):
    system = system_for(method, batch=2)
    A, b, x0 = system.matrix, system.rhs(), system.rhs(seed=2)
    clean = solve(target, method, A, b, x0)
    {"A": A.data, "b": b, "x0": x0}[place][0, 1] = poison
    result = solve(target, method, A, b, x0)
    assert result.reason[0] == bs.Reason.NONFINITE
    assert result.info[0] < 0 == result.iterations[0]
    assert_same_result(result, clean, 1, 1)


def test_a_nan_in_b_gives_nan_in_x(target, method):
    assert np.isnan(solve(target, method, S, [np.nan, 1]).x).all()


def test_a_nan_in_the_matrix_is_named_as_the_reason_with_no_guess_too(target, method):
    result = solve(target, method, np.array([[4, 1], [1, np.nan]]), B)
    assert result.reason is bs.Reason.NONFINITE


def test_a_world_whose_preconditioner_failed_stops_alone(target, method):
    A, b = np.array([S, [[0, 1], [1, 3]]]), np.array([B, B])
    result = solve(target, method, A, b, M=bs.jacobi(A, device=target.device, errors="status"))
    assert result.info[1] < 0 == result.info[0]


@pytest.mark.parametrize("form", [sp.csr_array, lambda A: bs.BSR(A, blocksize=3), np.asarray])
def test_an_asymmetric_entry_is_named(target, symmetric_method, form):
    A = make_system().dense
    A[4, 2] *= 1.001
    with pytest.raises(bs.NotSymmetricError, match=r"4, 2.*gmres"):
        solve(target, symmetric_method, form(A), np.ones(24))


def test_an_asymmetric_world_is_named(target, symmetric_method):
    with pytest.raises(bs.NotSymmetricError, match="world 2"):
        solve(target, symmetric_method, np.array([S, S, [[4, 1], [2, 3]]]), np.ones((3, 2)))


@pytest.mark.parametrize("triangle", [sp.tril, sp.triu])
def test_one_triangle_alone_points_to_uplo(target, symmetric_method, triangle):
    with pytest.raises(bs.NotSymmetricError, match="uplo"):
        solve(target, symmetric_method, triangle(S, format="csr"), B)


@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
def test_asymmetry_is_measured_in_the_matrixs_own_units(target, symmetric_method, dtype, unit):
    A = (unit * S).astype(dtype)
    A[0, 1] += 2 * np.spacing(A[0, 1])
    assert solve(target, symmetric_method, A, B).converged
    A[0, 1] *= 1.01
    with pytest.raises(bs.NotSymmetricError):
        solve(target, symmetric_method, A, B)


def test_a_saddle_point_matrix_may_be_symmetric_only_to_rounding(target):
    A = np.array([[2, 0, 1], [0, 2, 1], [np.nextafter(1, 2), 1, 0]])
    assert_converged(solve(target, "minres", A, np.ones(3)), A, np.ones(3))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"A": np.ones((2, 3))}, ValueError, "square"),
        ({"A": aslinearoperator(np.ones((2, 3)))}, ValueError, "square"),
        ({"A": np.ones(2)}, ValueError, "shape"),
        ({"A": S + 0j}, TypeError, "complex"),
        ({"A": aslinearoperator(S + 0j)}, TypeError, "complex"),
        ({"A": None}, TypeError, "matrix"),
        ({"A": aslinearoperator(S), "uplo": "L"}, ValueError, "uplo"),
        ({"b": np.ones(3)}, ValueError, "shape"),
        ({"b": np.ones((1, 2, 1))}, ValueError, "shape"),
        ({"b": 1.0}, ValueError, "shape"),
        ({"b": B + 0j}, TypeError, "complex"),
        ({"x0": np.ones((2, 1))}, ValueError, "x0"),
        ({"x0": B + 0j}, TypeError, "x0"),
        ({"rtol": -1e-3}, ValueError, "rtol"),
        ({"rtol": np.nan}, ValueError, "rtol"),
        ({"rtol": "1e-3"}, TypeError, "rtol"),
        ({"atol": -1.0}, ValueError, "atol"),
        ({"atol": None}, TypeError, "atol"),
        ({"maxiter": -1}, ValueError, "maxiter"),
        ({"maxiter": 2.5}, TypeError, "maxiter"),
        ({"callback": 3}, TypeError, "callback"),
        ({"uplo": "lower"}, ValueError, "uplo"),
        ({"device": "abacus"}, ValueError, "device"),
        ({"M": np.eye(3)}, ValueError, "M has 3 rows"),
        ({"M": np.array([S, S])}, ValueError, "batch"),
        ({"M": S + 0j}, TypeError, "complex"),
        ({"M": "jacobi"}, TypeError, r"\bM\b"),
        ({"M": lambda r: r[:1]}, ValueError, "shape"),
        ({"M": lambda r: r + 0j}, TypeError, "complex"),
        ({"M": lambda r: None}, TypeError, "result"),
        ({"A": np.array([S, S]), "b": S, "M": aslinearoperator(S)}, ValueError, "batch"),
    ],
)
def test_a_bad_argument_is_refused(method, change, error, message):
    with pytest.raises(error, match=message):
        getattr(bs, method)(**{"A": S, "b": B, **change})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "qmr"}, ValueError, "gmres"),
        ({"method": "gmres", "restart": 0}, ValueError, "restart"),
        ({"method": "gmres", "restart": 2.0}, TypeError, "restart"),
        ({"method": "cg", "restart": 5}, ValueError, "restart"),
    ],
)
def test_a_bad_method_or_restart_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        bs.KrylovSolver(S, **options)
