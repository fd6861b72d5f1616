"""Our solvers keep pace with SciPy's, and SciPy's take our objects."""

import numpy as np
import pytest
import scipy.sparse.linalg as spla

import blocksolve as bs
from bench.problems import euler, springs, vectors
from tests.iterative.systems import SYMMETRIC_METHODS, make_system, solve
from tests.oracles import assert_close


def scipys_iterations(method, A, b, rtol, M):
    """To a true residual of `rtol`, which SciPy's minres does not look at."""
    seen = []
    if method == "gmres":
        right = spla.aslinearoperator(A) if M is None else spla.aslinearoperator(A) @ M
        spla.gmres(right, b, rtol=rtol, callback=seen.append, callback_type="pr_norm")
        return len(seen)
    solver = getattr(spla, method)
    solver(A, b, rtol=1e-15, M=M, callback=lambda x: seen.append(np.linalg.norm(b - A @ x)))
    return 1 + np.flatnonzero(np.array(seen) <= rtol * np.linalg.norm(b))[0]


@pytest.mark.parametrize("rtol", [1e-5, 1e-10])
@pytest.mark.parametrize("make", [None, bs.jacobi], ids=["plain", "jacobi"])
def test_the_iterations_are_within_a_tenth_of_scipys(fast_target, method, make, rtol):
    A = springs(6, 6, 6, stiffness=10) if method in SYMMETRIC_METHODS else euler((8, 8, 8))
    b, M = vectors(A.shape[0]), make and make(A)
    result = solve(fast_target, method, A, b, rtol=rtol, M=M)
    assert result.converged
    assert result.iterations == pytest.approx(scipys_iterations(method, A, b, rtol, M), rel=0.1)


@pytest.mark.parametrize("name", ["cg", "bicgstab", "gmres", "minres", "lgmres"])
def test_scipys_solvers_take_our_matrices_and_preconditioners(name, kind):
    system = make_system(symmetric=name in SYMMETRIC_METHODS)
    A, b = system.matrix, system.rhs()
    x, info = getattr(spla, name)(A, b, M=getattr(bs, kind)(A), rtol=1e-15)
    assert info == 0
    assert_close(x, np.linalg.solve(system.dense, b), np.linalg.cond(system.dense))


def test_those_that_need_a_transpose_take_every_preconditioner(kind):
    system = make_system(symmetric=False)
    A, b = system.scipy, system.rhs()
    P, plain = getattr(bs, kind)(A), bs.identity(A)
    for x, info in spla.bicg(A, b, M=P, rtol=1e-14), spla.qmr(A, b, M1=P, M2=plain, rtol=1e-14):
        assert info == 0
        assert_close(x, np.linalg.solve(system.dense, b), np.linalg.cond(system.dense))


def test_scipys_solvers_solve_the_quantized_system(method):
    system = make_system()
    Q, b = bs.quantize(system.matrix, keep_exact=False), system.rhs()
    x, info = getattr(spla, method)(Q, b, M=bs.jacobi(Q), rtol=1e-15)
    assert info == 0
    assert_close(Q @ x, b)
