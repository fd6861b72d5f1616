"""All that may stand for `A` and for `M`."""

import itertools

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import blocksolve as bs
from tests.iterative.systems import (
    assert_converged,
    assert_same_result,
    make_system,
    solve,
    system_for,
)
from tests.oracles import assert_close
from tests.storage import FORMS
from tests.targets import fetch

OWN_FORMS = {"CSR": bs.CSR, "BSR": lambda A: bs.BSR(A, blocksize=3)}

# Each takes the exact inverse, as a dense array, to something that multiplies by it.
INVERSE_FORMS = {
    "dense": lambda inverse: inverse,
    "scipy": sp.csr_array,
    "CSR": bs.CSR,
    "operator": aslinearoperator,
    "function": lambda inverse: lambda r: inverse @ fetch(r),
}


def only_matvec(A):
    def matvec(x):
        assert x.shape == (len(A),)
        return A @ x

    return LinearOperator(A.shape, matvec, dtype=A.dtype)


@pytest.mark.parametrize("method", ["cg", "bicgstab"])
@pytest.mark.parametrize("form", [*FORMS, *OWN_FORMS])
def test_every_form_of_matrix_is_solved(target, method, form):
    system = system_for(method)
    result = solve(target, method, (FORMS | OWN_FORMS)[form](system.scipy), system.rhs())
    assert_converged(result, system.dense, system.rhs())


def test_a_dense_stack_is_a_batch(target, method):
    system = system_for(method, batch=2)
    result = solve(target, method, target.put(system.dense), system.rhs())
    assert_converged(result, system.dense, system.rhs())


def test_an_integer_matrix_is_solved_in_float64(target, method):
    result = solve(target, method, np.array([[4, 1], [1, 3]]), np.array([5, 4]))
    assert result.x.dtype == np.float64
    assert_close(result.x, [1, 1])


@pytest.mark.parametrize(("uplo", "kept"), [("L", np.tril), ("U", np.triu)])
def test_uplo_reads_one_triangle(target, method, uplo, kept):
    system = make_system()
    A, b = system.dense, system.rhs()
    littered = np.where(kept(np.ones(A.shape)), A, np.nan)
    assert_converged(solve(target, method, littered, b, uplo=uplo), A, b)
    assert_converged(solve(target, method, bs.CSR(sp.csr_array(kept(A)), uplo=uplo), b), A, b)


@pytest.mark.parametrize("columns", [None, 2])
def test_A_may_be_a_linear_operator(target, method, columns):
    system = system_for(method)
    b = system.rhs(columns)
    result = solve(target, method, only_matvec(system.dense), b, system.rhs(columns, seed=2))
    assert_converged(result, system.dense, b)
    assert np.array_equal(result.exact_iterations, result.iterations)


def test_an_operator_sets_the_type(method, dtype):
    result = getattr(bs, method)(aslinearoperator(2 * np.eye(2, dtype=dtype)), np.ones(2))
    assert result.x.dtype == dtype
    assert_close(result.x, [0.5, 0.5])


def test_a_factor_is_an_operator_too(target, method):
    system = make_system()
    result = solve(target, method, target.factor(system.matrix), system.rhs(), rtol=1e-13)
    assert_close(result.x, system.dense @ system.rhs(), 100)


@pytest.mark.parametrize("columns", [None, 2])
@pytest.mark.parametrize("form", INVERSE_FORMS)
def test_the_exact_inverse_as_M_takes_one_iteration(target, method, form, columns):
    system = system_for(method)
    M, b = INVERSE_FORMS[form](np.linalg.inv(system.dense)), system.rhs(columns)
    result = solve(target, method, system.matrix, b, M=M)
    assert np.all(result.iterations == 1)
    assert_converged(result, system.dense, b)


@pytest.mark.parametrize("batch", [None, 2])
def test_so_does_a_factor(target, method, dtype, batch):
    system = make_system(dtype=dtype, batch=batch)
    b = system.rhs(2)
    result = solve(target, method, system.matrix, b, M=target.factor(system.matrix))
    assert np.all(result.iterations == 1)
    assert_converged(result, system.dense, b)


@pytest.mark.parametrize("unit", [1e-60, 1, 1e60])
def test_a_float32_factor_leads_to_a_float64_answer(target, method, unit):
    system = make_system()
    M, b = target.factor(system.scipy.astype(np.float32)), unit * system.rhs()
    result = solve(target, method, system.matrix, b, M=M, rtol=1e-13)
    assert result.iterations <= 4
    assert_converged(result, system.dense, b, 1e-13)


def test_M_may_live_on_another_device(cuda_target, method):
    system = system_for(method)
    result = solve(cuda_target, method, system.matrix, system.rhs(), M=bs.sgs(system.matrix))
    assert_converged(result, system.dense, system.rhs())


@pytest.mark.parametrize("make", [bs.jacobi, bs.sgs, bs.ilu0])
def test_a_preconditioner_undoes_a_bad_choice_of_units(target, method, make):
    system, units = system_for(method, batch=2), np.logspace(0, 2, 24)
    A, b = system.dense * np.outer(units, units), system.rhs(2)
    result = solve(target, method, A, b, M=make(A, device=target.device))
    assert np.all(result.iterations <= 16)
    assert_converged(result, A, b)


def test_the_identity_changes_nothing(target, method):
    system = system_for(method)
    arguments = target, method, system.matrix, system.rhs()
    M = bs.identity(system.matrix, device=target.device)
    assert_same_result(solve(*arguments, M=M), solve(*arguments))


def test_a_function_gets_finite_arrays_like_b_and_may_change_them(target, method):
    def halve_in_place(r):
        assert target.holds(r)
        assert (r.shape, r.dtype) == (b.shape, b.dtype)
        assert np.isfinite(fetch(r)).all()
        target.overwrite(r, fetch(r) / 2)
        return r

    system = system_for(method, np.float32, batch=2)
    b = system.rhs(2)
    b[1, :, 0] = 0
    assert_converged(solve(target, method, system.matrix, b, M=halve_in_place), system.dense, b)


def test_M_may_vary_in_gmres(target):
    system, rng = make_system(symmetric=False), np.random.default_rng(0)
    sizes = itertools.cycle([1, -30, 0.01])

    def wavering(r):
        return next(sizes) * rng.uniform(0.8, 1.2, 24) * np.linalg.solve(system.dense, fetch(r))

    result = solve(target, "gmres", system.matrix, system.rhs(), M=wavering, rtol=1e-10, maxiter=1)
    assert_converged(result, system.dense, system.rhs(), 1e-10)


def test_M_may_be_an_inner_solve(target):
    system = make_system(symmetric=False)
    inner = bs.KrylovSolver(system.matrix, "bicgstab", maxiter=2, device=target.device)
    M, b = lambda r: inner.solve(r).x, system.rhs()
    result = solve(target, "gmres", system.matrix, b, M=M, rtol=1e-10)
    assert result.iterations < 8
    assert_converged(result, system.dense, b, 1e-10)
