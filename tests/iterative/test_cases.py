"""Inputs on which other iterative solvers go wrong."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests import patterns
from tests.direct.test_cases import DISGUISES
from tests.iterative.systems import (
    assert_converged,
    assert_honest,
    assert_same_result,
    dense_of,
    make_system,
    second_difference,
    solve,
)
from tests.oracles import assert_close, assert_same_bits, assert_solves
from tests.problems import B, S, X, make_problem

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


# What follows are the faults of `tests/direct/test_cases.py`, at every other way into the library.
USES = {
    "cg": lambda A, b, **options: bs.cg(A, b, rtol=1e-14, **options).x,
    "gmres": lambda A, b, **options: bs.KrylovSolver(A, "gmres", **options).solve(b).x,
    "jacobi": lambda A, b, **options: bs.jacobi(A, 4, **options) @ b,
    "ilu0": lambda A, b, **options: bs.ilu0(A, **options) @ b,
    "int8": lambda A, b, **options: bs.cg(bs.quantize(A, **options), b, rtol=1e-14).x,
}
each_use = pytest.mark.parametrize("use", USES.values(), ids=USES)


@each_use
def test_unsorted_duplicates_add_up_and_stay_as_they_are(target, use):
    arrays = [1.0, 1, 3, 3], [1, 0, 0, 1], [0, 3, 4]
    A = sp.csc_array(arrays)
    assert_close(use(A, [5.0, 4], uplo="L", device=target.device), [1, 1])
    assert (A.data.tolist(), A.indices.tolist(), A.indptr.tolist()) == arrays


@each_use
@pytest.mark.parametrize(("name", "value"), [("indices", 7), ("indices", -1), ("indptr", 5)])
def test_structure_spoiled_after_construction_is_refused(target, use, name, value):
    A = sp.csr_array(S)
    getattr(A, name)[1] = value
    with pytest.raises(ValueError, match=name):
        use(A, B, device=target.device)
    assert target.machine is None or not target.machine.launches


@pytest.mark.parametrize("make", [bs.jacobi, bs.sgs, bs.ilu0, bs.quantize])
def test_indices_edited_in_place_make_a_new_matrix(target, make):
    A = sp.csr_array([[2.0, 1, 0], [0, 2, 0], [0, 0, 2]])
    made = make(A, device=target.device)
    A.indices[1] = 2
    updated = made.update(A) if make is bs.quantize else made.refactor(A)
    edited = sp.csr_array([[2.0, 0, 1], [0, 2, 0], [0, 0, 2]])
    assert_same_bits(
        dense_of(target, updated), dense_of(target, make(edited, device=target.device))
    )


@each_use
def test_any_layout_of_b_gives_the_same_solution(fast_target, use):
    b = np.array([[1.0, 2, 3], [4, 5, 6]])
    for disguise in DISGUISES.values():
        x = use(S, disguise(b), device=fast_target.device)
        assert type(x) is np.ndarray
        assert_same_bits(x, use(S, b, device=fast_target.device))


@each_use
def test_a_square_b_gives_each_world_a_row(target, use):
    x = use(np.array([S, 2 * S]), np.array([B, 6 * B]), device=target.device)
    assert_close(x, [X, 3 * X])


LONG = {
    "hub first": patterns.arrow,
    "hub last": lambda n: patterns.from_edges(n, np.full(n, n - 1), np.arange(n)),
    "chain": patterns.chain,
}


@pytest.mark.parametrize("shape", LONG)
def test_a_long_row_or_a_long_chain_takes_linear_time(shape):
    """Quadratic work would take 10¹⁰ steps."""
    problem = make_problem(LONG[shape](100_000))
    A, b = problem.matrix, problem.rhs()
    Q = bs.quantize(A)
    for operator, M in (A, bs.ilu0(A)), (Q, bs.sgs(Q)):
        x, info = bs.gmres(operator, b, M=M, restart=5, rtol=1e-3)
        assert info == 0
        assert np.linalg.norm(problem.scipy @ x - b) <= 1e-3 * np.linalg.norm(b)


@pytest.mark.parametrize("shape", ["hub first", "hub last"])
def test_ilu0_finds_a_few_columns_in_a_long_row(target, shape):
    problem = make_problem(patterns.pattern_of(LONG[shape](400) + patterns.chain(400)))
    LU, stored = problem.dense, problem.pattern.toarray() != 0
    for k in range(problem.n):
        rest = slice(k + 1, None)
        LU[rest, k] /= LU[k, k]
        LU[rest, rest] -= np.outer(LU[rest, k], LU[k, rest]) * stored[rest, rest]
    x = target.multiply(bs.ilu0(problem.matrix, device=target.device), problem.rhs())
    assert_solves((np.tril(LU, -1) + np.eye(problem.n)) @ np.triu(LU), x, problem.rhs())
