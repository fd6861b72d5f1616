"""Promises 1 and 2 on hostile values: an answer is right, or it says that it is not."""

import numpy as np
import pytest

import blocksolve as bs
from tests import patterns
from tests.iterative.systems import norms
from tests.oracles import assert_solves, tolerance
from tests.problems import make_problem
from tests.targets import fetch


def spoiled(pattern, dtype, worlds, rng):
    """In each world but the first, a few pairs of entries are negated, scaled or not finite."""
    problem = make_problem(pattern, dtype, worlds)
    rows, columns = problem.pattern.nonzero()
    far = 1 / np.finfo(dtype).eps
    factors = [-1, 0, 3, -3, 1 / 3, far, 1 / far, -1 / far, np.nan, np.inf]
    for values in problem.values[1:]:
        for slot in rng.integers(len(values), size=rng.integers(1, 4)):
            with np.errstate(invalid="ignore"):
                values[[slot, problem.slot(columns[slot], rows[slot])]] *= rng.choice(factors)
    return problem


@pytest.mark.parametrize("assume_a", ["pos", "sym"])
@pytest.mark.parametrize("family", ["packed", "tree", "supernodal"])
def test_a_direct_solve_is_accurate_or_all_nan(target, family, dtype, assume_a, rng):
    worlds = (60 if family == "supernodal" else 300) // (15 if target.machine else 1)
    problem = spoiled(family, dtype, worlds, rng)
    F, b = target.factor(problem.matrix, assume_a=assume_a, errors="status"), problem.rhs()
    x, failed = target.solve(F, b), fetch(F.status) != 0
    refused = np.isnan(x).all(axis=1)
    assert refused[failed].all()
    assert assume_a == "sym" or np.array_equal(refused, failed)
    assert not refused[0]
    for A, *vectors in zip(problem.dense[~refused], x[~refused], b[~refused], strict=True):
        assert_solves(A, *vectors)


@pytest.mark.parametrize("form", [lambda A: A, bs.quantize], ids=["exact", "int8"])
@pytest.mark.parametrize("method", ["cg", "bicgstab", "gmres", "minres"])
def test_a_krylov_solve_converges_only_with_the_true_residual(target, method, dtype, form, rng):
    pattern, worlds = patterns.mesh(2, 2 if target.machine else 4, dofs=3), 200
    problem = spoiled(pattern, dtype, 3 if target.machine else worlds, rng)
    A, b = problem.matrix.to(target.device), problem.rhs()
    target.overwrite(A.data, make_problem(pattern, dtype, len(b)).values)
    operator, rtol = form(A), 1e-3 if target.machine else 10 * tolerance(dtype)
    solver = bs.KrylovSolver(operator, method, rtol=rtol, maxiter=30 if target.machine else None)
    target.overwrite(A.data, problem.values)  # set-up would refuse what is not finite
    if operator is not A:
        operator.update(A)
    result = solver.solve(b)
    good = result.converged
    assert good[0]
    assert np.array_equal(good, result.info == 0)
    residual, size, rounding = norms(problem.dense[good], result.x[good], b[good])
    assert np.all(residual <= rtol * size + rounding)
