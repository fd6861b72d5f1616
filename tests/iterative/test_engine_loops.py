"""What an engine's loop does between solves does not spoil them."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from bench.problems import euler, springs, vectors
from tests.iterative.systems import precondition, second_difference, solve


def relative_residual(A, x, b):
    return np.linalg.norm(b - A @ x) / np.linalg.norm(b)


@pytest.mark.parametrize("updated", [False, True])
def test_scipy_may_sort_a_matrix_that_was_quantized(updated):
    line = sp.csr_array(second_difference(30)) + sp.eye_array(30)
    A, b = line @ line, np.ones(30)
    assert not A.has_sorted_indices
    Q = bs.quantize(A).update(A) if updated else bs.quantize(A)
    A.sum_duplicates()
    x, info = bs.gmres(Q, b, rtol=1e-10)
    assert info == 0
    assert relative_residual(A, x, b) <= 1e-10


def test_corrections_do_not_use_up_the_cycles_of_gmres(target):
    A = euler((4, 4, 4))
    Q, b = bs.quantize(A, device=target.device), vectors(A.shape[0])
    options = {"M": precondition(target, "jacobi", Q), "rtol": 1e-10, "maxiter": 1}
    result = solve(target, "gmres", Q, b, restart=60, **options)
    assert result.converged
    assert relative_residual(A, result.x, b) <= 1e-10
    assert solve(target, "gmres", Q, b, restart=9, **options).iterations == 9


def test_lagged_sweeps_stay_a_snapshot_after_the_switch():
    A = springs(25, 25, stiffness=1e4)
    Q, b = bs.quantize(A), vectors(A.shape[0])
    P = bs.sgs(Q)
    Q.update(4 * A)
    ours, plain = (bs.cg(Q, b, M=M, rtol=1e-8, maxiter=3000) for M in (P, P.solve))
    assert ours.converged
    assert ours.exact_iterations > 0
    np.testing.assert_array_equal(ours.x, plain.x)


def test_a_pressure_equation_that_is_not_quite_consistent_keeps_a_good_iterate_in_cg():
    line = sp.lil_array(second_difference(20))
    line[0, 0] = line[-1, -1] = 1
    A, b = sp.kronsum(line, line, format="csr"), np.random.default_rng(0).standard_normal(400)
    b += 1e-7 - b.mean()
    result = bs.cg(A, b, rtol=1e-8)
    assert result.reason == bs.Reason.STAGNATED
    assert relative_residual(A, result.x, b) < 1e-5
