"""`half_solve`: with A = C Cᵀ, it gives C⁻¹ b and C⁻ᵀ b."""

import numpy as np
import pytest

import blocksolve as bs
from tests.oracles import assert_close, assert_same_bits
from tests.problems import B, S, make_problem
from tests.targets import fetch


@pytest.mark.parametrize("columns", [None, 5])
def test_each_half_is_that_of_the_cholesky_factor(target, family, dtype, columns):
    problem = make_problem(family, dtype, batch=2 if target.machine else 9)
    F, b = target.factor(problem.matrix), problem.rhs(columns)
    perm, C = F.plan.perm, np.empty_like(problem.dense)
    C[:, perm[:, None], perm] = np.linalg.cholesky(problem.dense[:, perm[:, None], perm])
    for transpose, half in (False, C), (True, C.mT):
        expected = np.linalg.solve(half, b.reshape(*b.shape[:2], -1)).reshape(b.shape)
        x = target.put(b)
        assert_close(fetch(F.half_solve(x, transpose=transpose)), expected)
        assert F.half_solve(x, transpose=transpose, out=x) is x
        assert_close(fetch(x), expected)


def test_a_mask_and_a_failed_world(target, family):
    problem = make_problem(family, batch=3)
    problem.values[2] *= -1
    F, b = target.factor(problem.matrix, errors="status"), problem.rhs()
    x = fetch(F.half_solve(target.put(b), transpose=True, where=target.put([True, False, True])))
    assert_same_bits(x[0], F.half_solve(b, transpose=True)[0])
    assert not x[1].any()
    assert np.isnan(x[2]).all()


def test_only_a_definite_factor_has_halves():
    with pytest.raises(ValueError, match=r"positive definite.*'sym'"):
        bs.factor(-S).half_solve(B)
