"""A factor as SciPy's `LinearOperator` for the inverse."""

import numpy as np
import pytest
import scipy.sparse.linalg as spla

import blocksolve as bs
from tests import patterns
from tests.oracles import assert_close, assert_same_bits
from tests.problems import B, S, X, make_problem
from tests.targets import fetch

SPELLINGS = {
    "F @ b": lambda F, b: F @ b,
    "F(b)": lambda F, b: F(b),
    "dot": lambda F, b: F.dot(b),
    "matvec": lambda F, b: F.matvec(b),
    "rmatvec": lambda F, b: F.rmatvec(b),
    "T": lambda F, b: F.T @ b,
    "H": lambda F, b: F.H @ b,
}


def test_it_is_a_linear_operator(target, dtype):
    F = target.factor(S.astype(dtype))
    assert isinstance(F, spla.LinearOperator)
    assert (F.shape, F.dtype) == ((2, 2), dtype)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("shape", [(2,), (2, 1)], ids=str)
def test_every_spelling_solves_where_b_lives(target, spelling, shape):
    x = SPELLINGS[spelling](target.factor(S), target.put(B.reshape(shape)))
    assert target.holds(x)
    assert_close(fetch(x), X.reshape(shape))


def test_it_composes_with_scipys_operators(target):
    F, inverse = target.factor(S), np.linalg.inv(S)
    assert_close(F.matmat(np.eye(2)), inverse)
    assert_close(B @ F, X)
    assert_close((F @ spla.aslinearoperator(S)) @ B, B)
    assert_close((2 * F + F @ F) @ B, 2 * X + inverse @ X)


def test_a_batch_solves_by_operator_but_has_no_matvec(target):
    problem = make_problem("packed", batch=3)
    F, b = target.factor(problem.matrix), problem.rhs(2)
    assert_same_bits(F @ b, F.solve(b))
    assert_same_bits(F(b), F.solve(b))
    for method in F.matvec, F.rmatvec:
        with pytest.raises(ValueError, match="batched"):
            method(b[..., 0])


@pytest.mark.parametrize("solver", [spla.cg, spla.bicg, spla.bicgstab, spla.gmres])
def test_it_is_a_perfect_preconditioner(target, solver):
    problem = make_problem(patterns.mesh(5, 5))
    b = problem.rhs()
    x, info = solver(problem.scipy, b, M=target.factor(problem.scipy), rtol=1e-12, maxiter=2)
    assert info == 0
    problem.assert_solved(x, b)


def test_it_drives_shift_and_invert():
    problem = make_problem(patterns.mesh(6, 6))
    A = problem.scipy
    found = spla.eigsh(A, 3, sigma=0, OPinv=bs.factor(A), v0=problem.rhs())[0]
    assert_close(found, np.linalg.eigvalsh(problem.dense)[:3], np.linalg.cond(problem.dense))


def test_it_describes_itself(target):
    F = target.factor(np.array([S, S, S], np.float32))
    assert repr(F) == f"<Factor 2×2, float32, 3 worlds, on {target.device}>"


def test_nbytes_covers_the_factors_entries(target, family, dtype):
    F = target.factor(make_problem(family, dtype, 2).matrix)
    assert F.nbytes >= 2 * F.plan.nnz * dtype.itemsize
