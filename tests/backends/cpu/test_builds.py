"""The kernels as other machines would build them, and with every index checked."""

import pickle

import numpy as np
import pytest

import blocksolve as bs
from blocksolve import backends
from blocksolve.backends.cpu import CpuBackend
from tests.environment import run_python
from tests.oracles import assert_logdet, assert_same_bits
from tests.problems import make_problem


@pytest.mark.parametrize(("vector_bytes", "dtype"), [(16, "f8"), (64, "f4")])
def test_other_vector_widths(monkeypatch, vector_bytes, dtype):
    """The narrowest and the widest: 2 lanes and 16."""
    problem = make_problem("mixed", dtype, batch=35)
    problem.values[33] *= -1
    healthy = problem.with_values(problem.values[:33])
    with monkeypatch.context() as patch:
        patch.setattr(backends, "CPU", CpuBackend(vector_bytes))
        F = bs.factor(problem.matrix, errors="status")
    assert F._options.backend.vector_bytes == vector_bytes
    assert np.flatnonzero(F.status).tolist() == [33]

    b = problem.rhs(35)
    healthy.assert_solved(F.solve(b)[:33], b[:33])
    assert_same_bits(pickle.loads(pickle.dumps(F)).solve(b), F.solve(b))
    assert_logdet(F.logdet()[:33], healthy.dense, dtype)


def test_no_index_is_out_of_bounds():
    script = """
        import numba
        import blocksolve as bs
        from tests.problems import make_problem
        from tests.storage import split_and_shuffled

        bs.set_num_threads(2)
        problem = make_problem("mixed", batch=3)
        F, b = bs.factor(problem.matrix), problem.rhs(3)
        problem.assert_solved(F.factor_solve(problem.values, b), b)
        one, b = problem.with_values(problem.values[0]), b[0, :, 0]
        one.assert_solved(bs.solve(split_and_shuffled(one.scipy), b), b)
        one.assert_solved(b, bs.BSR(one.scipy, blocksize=3) @ b)
        print(numba.config.BOUNDSCHECK)
    """
    assert run_python(script, NUMBA_BOUNDSCHECK="1") == "1"
