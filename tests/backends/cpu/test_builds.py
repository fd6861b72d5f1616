"""The kernels as other machines would build them, and with every index checked."""

import itertools
import pickle

import numpy as np
import pytest

import blocksolve as bs
from blocksolve import backends
from blocksolve.backends.cpu import CpuBackend
from tests import patterns
from tests.environment import THOROUGH, run_python
from tests.oracles import assert_close, assert_logdet, assert_same_bits, assert_solves
from tests.problems import make_problem
from tests.thresholds import lowered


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


@pytest.mark.parametrize("small_panels", [False, True])
@pytest.mark.parametrize("assume_a", ["pos", "sym", "gen"])
def test_stacked_strips(monkeypatch, set_threads, rng, assume_a, small_panels):
    """As AVX-512 builds them, on panels of several tiles. Refinement would hide a fault."""
    monkeypatch.setattr(backends, "CPU", CpuBackend(64))
    problem = make_problem(
        patterns.side_by_side(patterns.full(401), patterns.mesh(3, 4, 5, dofs=3))
    )
    signs = rng.choice([1, 1 if assume_a == "pos" else -1], problem.n)
    problem.values[[problem.slot(row, row) for row in range(problem.n)]] *= 4 * signs
    problem.values[:: 2 if assume_a == "gen" else None] /= 2
    b, results = problem.rhs(19), []
    with lowered(["panels", "pieces"] if small_panels else []):
        for threads in 1, 3:
            set_threads(threads)
            F = bs.factor(problem.matrix, assume_a=assume_a, refine=0)
            results.append(np.vstack([F.solve(b), F.schur(b.T)]))
    assert_same_bits(*results)
    x, complement = np.split(results[0], [problem.n])
    assert_solves(problem.dense, x, b)
    assert_close(complement, b.T @ x, amplification=10)
    assert assume_a == "gen" or F.inertia == (np.sum(signs > 0), np.sum(signs < 0))


def test_a_layout_does_not_depend_on_what_the_plan_served_before(monkeypatch, empty_cache):
    """A pickle from another machine brings its width, and a copy lays its factor out afresh."""
    uses = list(itertools.product([64, 32, 16], ["f8", "f4"], [3, 35]))
    for order in uses, uses[::-1]:
        bs.cache_clear()
        for vector_bytes, dtype, batch in order:
            monkeypatch.setattr(backends, "CPU", CpuBackend(vector_bytes))
            problem = make_problem("tree", dtype, batch)
            F, b = bs.factor(problem.matrix, errors="status"), problem.rhs()
            problem.assert_solved(pickle.loads(pickle.dumps(F)).solve(b), b)


@pytest.mark.skipif(not THOROUGH, reason="it compiles every kernel that it runs a second time")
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
        bs.backends.CPU = bs.backends.cpu.CpuBackend(64)
        stacked = make_problem("supernodal")
        bs.factor(stacked.matrix, errors="status")
        print(numba.config.BOUNDSCHECK)
    """
    assert run_python(script, NUMBA_BOUNDSCHECK="1") == "1"
