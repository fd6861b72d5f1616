"""Inputs on which other iterative solvers go wrong."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests.iterative.systems import (
    assert_converged,
    assert_honest,
    assert_same_result,
    dense_of,
    make_system,
    second_difference,
    solve,
)
from tests.oracles import assert_close, assert_same_bits
from tests.problems import B, S, X

EXCHANGE = np.array([[0.0, 1], [1, 0]])


def test_gmres_solves_an_exchange_of_two_variables(target):
    x, info = solve(target, "gmres", EXCHANGE, [1.0, 0])
    assert (x.tolist(), info) == ([0, 1], 0)


def test_cg_breaks_down_on_it_with_a_finite_x(target):
    x, info = solve(target, "cg", EXCHANGE, [1.0, 0])
    assert np.isfinite(x).all()
    assert info < 0


@pytest.mark.parametrize("rtol", [1e-5, 0])
def test_an_exact_guess_is_returned_at_once(target, method, rtol):
    result = solve(target, method, S, [5.0, 4], [1.0, 1], rtol=rtol)
    assert (result.x.tolist(), result.info, result.iterations) == ([1, 1], 0, 0)


@pytest.mark.parametrize("x0", [None, np.ones(2)])
def test_a_zero_b_gives_fresh_zeros(method, x0):
    b = np.zeros(2)
    result = getattr(bs, method)(S, b, x0)
    assert (result.x.tolist(), result.info, result.residual) == ([0, 0], 0, 0)
    assert not np.shares_memory(result.x, b)


@pytest.mark.parametrize("x0", [None, np.ones((2, 2))])
def test_so_does_a_zero_b_in_one_world(target, method, x0):
    x, info = solve(target, method, np.array([S, S]), [[0, 0], B], x0)
    assert (x[0].tolist(), info.tolist()) == ([0, 0], [0, 0])
    assert_close(x[1], X)


def test_an_exact_solution_ends_a_solve_with_no_tolerance(target, method, dtype):
    result = solve(target, method, 2 * np.eye(2, dtype=dtype), [2.0, 2], rtol=0)
    assert (result.x.tolist(), result.info, result.residual) == ([1, 1], 0, 0)


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_float32_takes_a_b_whose_square_is_out_of_range(target, method, unit):
    x, info = solve(target, method, S.astype(np.float32), unit * B)
    assert info == 0
    assert_close(x, unit * X)


def test_minres_is_judged_by_the_true_residual(fast_target):
    A, b = np.diag(np.logspace(0, -6, 100)), np.ones(100)
    assert_honest(solve(fast_target, "minres", sp.csr_array(A), b), A, b)


def test_float32_cg_stagnates_where_its_recurrence_would_claim_success(fast_target):
    A, b = second_difference(100, np.float32), np.float32(np.sin(np.pi * np.arange(1, 101) / 101))
    result = solve(fast_target, "cg", sp.csr_array(A), b, rtol=1e-6)
    assert result.reason is bs.Reason.STAGNATED
    assert result.iterations < 1000 / 2
    assert_honest(result, A, b, 1e-6)


def test_minres_does_not_take_a_least_squares_answer_for_a_solution(target):
    assert solve(target, "minres", np.array([[1.0, -1], [-1, 1]]), [1.0, 0]).info != 0


def test_no_iterations_are_not_a_success(target, method):
    result = solve(target, method, S, B, maxiter=0)
    assert (result.x.tolist(), result.info, result.iterations) == ([0, 0], 1, 0)
    assert result.reason is bs.Reason.MAXITER


def test_cg_solves_two_rows_in_two_iterations(target):
    assert_converged(solve(target, "cg", S, B, maxiter=2), S, B)


def test_a_callback_does_not_change_what_maxiter_counts(target):
    arguments = target, "gmres", sp.diags_array(np.arange(1.0, 51)), np.ones(50)
    watched = solve(*arguments, restart=2, maxiter=3, callback=lambda x: None)
    assert_same_result(watched, solve(*arguments, restart=2, maxiter=3))
    assert watched.iterations == 6


@pytest.mark.parametrize(("block", "rows"), [(np.zeros((2, 2)), [2]), (np.ones((2, 2)), [2, 3])])
def test_jacobi_names_the_row_of_a_singular_block(target, block, rows):
    with pytest.raises(bs.SingularMatrixError) as caught:
        bs.jacobi(sp.block_diag([S, block, S]), 2, device=target.device)
    assert caught.value.row in rows


def test_jacobi_pivots_within_a_block(target):
    assert_same_bits(dense_of(target, bs.jacobi(EXCHANGE, 2, device=target.device)), EXCHANGE)


@pytest.mark.parametrize("unit", [2.0**-60, 2.0**60])
def test_quantizing_has_the_same_error_at_any_scale(target, dtype, unit):
    A = make_system(dtype=dtype).scipy
    plain, scaled = (bs.quantize(M, device=target.device) for M in (A, A * dtype.type(unit)))
    assert 0 < plain.error == scaled.error
    assert_same_bits(dense_of(target, scaled), dense_of(target, plain) * unit)


def test_a_block_of_zeros_is_quantized_to_zeros(target):
    A = make_system(symmetric=False).scipy.tobsr((3, 3))
    A.data[1] = 0
    entries = dense_of(target, bs.quantize(A, device=target.device))
    assert np.isfinite(entries).all()
    assert not entries[:3, 3:6].any()
