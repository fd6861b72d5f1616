"""Real robots, scenes and structures, from the folder that BLOCKSOLVE_CORPUS names."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests.environment import ORDERINGS, THOROUGH, require_ordering
from tests.oracles import backward_error

CORPUS = os.environ.get("BLOCKSOLVE_CORPUS")
pytestmark = pytest.mark.skipif(not CORPUS, reason="BLOCKSOLVE_CORPUS is not set")

MOST_FLOPS = np.inf if THOROUGH else 2e11

# The entries of the factor under CHOLMOD's AMD: simplicial, through scikit-sparse 0.4.16.
CHOLMOD_ENTRIES = {
    "1138_bus": 3_265,
    "494_bus": 1_414,
    "bcsstk01": 489,
    "bcsstk02": 2_211,
    "bcsstk03": 384,
    "bcsstk13": 265_942,
    "bcsstk16": 812_183,
    "bcsstk17": 1_043_601,
    "bcsstk18": 637_035,
    "bcsstk38": 736_620,
    "bcsstm25": 15_439,
    "cvxbqp1": 4_241_463,
    "ex10hs": 53_998,
    "ex15": 227_362,
    "fem_liver2": 79_977,
    "fem_raptor_19409": 1_725_372,
    "hessian_cloth": 130_881,
    "hessian_humanoid": 243,
    "hessian_humanoids_22": 5_346,
    "nos3": 31_314,
    "nos5": 18_437,
    "s1rmq4m1": 846_206,
    "s2rmt3m1": 544_292,
    "s3rmt3m3": 438_361,
    "shallow_water1": 2_357_535,
}
SMALL = [name for name, entries in CHOLMOD_ENTRIES.items() if entries < 60_000]


def names_in(folder):
    return sorted(path.stem for path in Path(CORPUS, folder).glob("*.npz")) if CORPUS else []


def load_inertia(name):
    with np.load(Path(CORPUS, "mujoco", f"{name}.npz")) as file:
        M = bs.CSR((file["data"], file["indices"], file["indptr"]), uplo="L")
        return M, file["rhs"], file["solution"]


@functools.lru_cache(1)
def load_spd(name):
    return sp.load_npz(Path(CORPUS, "spd", f"{name}.npz"))


def error_of(target, name, ordering):
    require_ordering(ordering)
    A = load_spd(name)
    b = A @ np.random.default_rng(0).standard_normal(A.shape[0])
    if bs.analyze(A, ordering=ordering).flops > MOST_FLOPS:
        pytest.skip("this takes minutes; set BLOCKSOLVE_THOROUGH=1")
    try:
        F = target.factor(A, ordering=ordering)
    except MemoryError as error:
        pytest.skip(str(error))
    return backward_error(A, target.solve(F, b), b)


def test_the_corpus_is_complete():
    assert names_in("mujoco")
    assert names_in("spd") == sorted(CHOLMOD_ENTRIES)


@pytest.mark.parametrize("name", names_in("mujoco"))
@pytest.mark.parametrize("method", ["auto", "sparse"])
def test_inertia_solves_match_mujocos(target, name, method):
    M, force, expected = load_inertia(name)
    if target.machine and M.nnz > 10_000:
        M, force, expected = M.with_values(M.data[0]), force[0], expected[0]
    x = target.solve(target.factor(M, method=method), force)
    assert np.all(abs(x - expected).max(axis=-1) < 1e-9 * abs(expected).max(axis=-1))


@pytest.mark.parametrize("name", names_in("mujoco"))
def test_no_robot_is_flagged_in_float32(fast_target, name, rng):
    M, force, _ = load_inertia(name)
    F = fast_target.factor(bs.CSR(M, dtype=np.float32), errors="status")
    for b in force, np.ones_like(force), rng.standard_normal((*force.shape, 16)):
        fast_target.solve(F, b)
        assert not F.failure.any()


@pytest.mark.parametrize("name", names_in("mujoco"))
def test_inertia_has_no_fill(name):
    M = load_inertia(name)[0]
    assert bs.analyze(M, method="sparse").nnz == M.nnz


@pytest.mark.parametrize("ordering", ORDERINGS)
@pytest.mark.parametrize("name", CHOLMOD_ENTRIES)
def test_the_backward_error_is_small_under_every_ordering(fast_target, name, ordering):
    assert error_of(fast_target, name, ordering) < 1e-14


@pytest.mark.parametrize("target", ["executor"], indirect=True)
@pytest.mark.parametrize("ordering", ["auto", "rcm"])
@pytest.mark.parametrize("name", SMALL)
def test_the_backward_error_is_small_on_the_executor(target, name, ordering):
    assert error_of(target, name, ordering) < 1e-14


@pytest.mark.parametrize("name", CHOLMOD_ENTRIES)
def test_amd_fills_at_most_a_tenth_more_than_cholmods(name):
    plan = bs.analyze(load_spd(name), ordering="amd", method="sparse")
    assert plan.nnz <= 1.1 * CHOLMOD_ENTRIES[name]
