"""The determinant, the condition estimate, and the warning that rests on it."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.linalg import LinAlgWarning

import blocksolve as bs
from tests import patterns
from tests.oracles import assert_logdet, assert_not_silent, scaled_rcond, tolerance
from tests.problems import S, family_pattern, laplacian, make_problem, truss


def hidden_singularity(dtype):
    """L Lᵀ for a bidiagonal L of 1 and -2. Each pivot is exactly 1, yet the inverse is vast."""
    n = 20 if dtype == np.float32 else 40
    L = np.eye(n) - 2 * np.eye(n, k=-1)
    return (L @ L.T).astype(dtype)


@pytest.mark.parametrize("batch", [None, 3])
def test_logdet_is_lapacks(target, family, dtype, batch):
    problem = make_problem(family, dtype, batch)
    assert_logdet(target.factor(problem.matrix).logdet(), problem.dense, dtype)


def test_logdet_reaches_beyond_the_range_of_the_type(target):
    F = target.factor(sp.diags_array(np.full(1000, 1e30, np.float32)))
    assert F.logdet() == pytest.approx(1000 * np.log(1e30), rel=tolerance(np.float32))


def test_the_figures_follow_a_refactor_in_every_lane(target):
    old, new = (make_problem("tree", batch=19, seed=seed) for seed in (1, 2))
    F, fresh = target.factor(old.matrix).refactor(new.values), target.factor(new.matrix)
    assert_logdet(F.logdet(), new.dense, F.dtype)
    np.testing.assert_array_equal(F.rcond(), fresh.rcond())


@pytest.mark.parametrize("shift", [1, 1e-3, 1e-9])
def test_rcond_is_a_slightly_hopeful_estimate(target, family, rng, shift):
    L = laplacian(family_pattern(family), rng, decades=1)
    A = L + shift * sp.eye_array(L.shape[0])
    ratio = target.factor(A).rcond() / scaled_rcond(A.toarray())
    assert 0.999 < ratio < 10


def test_rcond_ignores_the_units_of_each_row(target, family, dtype, rng):
    problem = make_problem(family, dtype)
    units = sp.diags_array(2.0 ** rng.integers(-20, 20, problem.n), dtype=dtype)
    scaled = target.factor(units @ problem.scipy @ units)
    assert scaled.rcond() == pytest.approx(
        target.factor(problem.scipy).rcond(), rel=tolerance(dtype)
    )


def test_a_failed_world_has_no_figures(target):
    F = target.factor([S, -S, S], errors="status")
    assert np.isnan(F.logdet()).tolist() == np.isnan(F.rcond()).tolist() == [False, True, False]


@pytest.mark.parametrize("method", ["dense", "sparse"])
def test_healthy_pivots_do_not_hide_a_singular_matrix(target, dtype, method):
    with pytest.warns(LinAlgWarning, match=f"singular to {dtype} precision") as caught:
        F = target.factor(hidden_singularity(dtype), ordering="natural", method=method)
    assert len(caught) == 1
    assert F.rcond() < np.finfo(dtype).eps


def test_an_inverse_that_overflows_is_singular(target):
    L = sp.eye_array(1500) - 2 * sp.eye_array(1500, k=-1)
    with pytest.warns(LinAlgWarning):
        assert target.factor(L @ L.T, ordering="natural").rcond() == 0


def test_the_warning_names_the_world_and_the_callers_line():
    A = hidden_singularity(np.float64)
    stack = np.array([np.eye(len(A)), A, A])
    for make in bs.factor, bs.analyze(A).factor, lambda A: bs.solve(A, A[:, 0]):
        with pytest.warns(LinAlgWarning, match="2 of 3 worlds, first in world 1") as caught:
            make(stack)
        assert caught[0].filename == __file__


def test_steps_and_status_factors_never_warn(target, recwarn):
    A = hidden_singularity(np.float64)
    F = target.factor(np.eye(len(A)))
    F.refactor(A).factor_solve(A, A[0])
    target.factor(A, errors="status")
    assert not recwarn


def test_an_ill_conditioned_matrix_within_the_precision_does_not_warn(target, dtype, rng):
    L = laplacian(patterns.mesh(5, 5), rng, decades=0)
    A = L + 1000 * np.finfo(dtype).eps * sp.eye_array(25)
    assert 10 < target.factor(A.astype(dtype)).rcond() / np.finfo(dtype).eps < 1000


GRAPHS = {
    "triangle": lambda: patterns.full(3),
    "clique": lambda: patterns.full(30),
    "large clique": lambda: patterns.full(150),
    "chain": lambda: patterns.chain(200),
    "star": lambda: patterns.arrow(500),
    "large star": lambda: patterns.arrow(20_000),
    "tree": lambda: family_pattern("tree"),
    "sheet": lambda: patterns.mesh(20, 20),
    "solid": lambda: patterns.mesh(8, 8, 8),
}


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("decades", [0, 1, 6])
def test_no_laplacian_passes_in_silence(fast_target, dtype, rng, graph, decades):
    pattern = GRAPHS[graph]()
    for _ in range(20):
        A = rng.uniform(1, 2) * laplacian(pattern, rng, decades)
        assert_not_silent(fast_target.factor, A.astype(dtype))


@pytest.mark.parametrize("graph", GRAPHS)
def test_no_laplacian_that_is_held_is_taken_for_singular(fast_target, dtype, rng, graph):
    L = laplacian(GRAPHS[graph](), rng, decades=1)
    A = L + sp.diags_array(0.01 * L.diagonal())
    assert fast_target.factor(A.astype(dtype)).rcond() > 0.004


@pytest.mark.parametrize("sides", [(2, 2, 2), (10, 2, 2), (30, 2, 3), (5, 5, 5)], ids=str)
@pytest.mark.parametrize("pinned", [[], [0], [0, 1], [0, 7]], ids=str)
def test_no_loose_body_passes_in_silence(fast_target, dtype, rng, sides, pinned):
    for ordering in ["auto", "natural", "rcm", "amd"] * 4:
        A = truss(sides, rng, pinned).astype(dtype)
        assert_not_silent(fast_target.factor, A, ordering=ordering)


def test_one_loose_body_is_noticed_among_many_held_ones(fast_target, dtype, rng):
    held = sp.block_diag([truss((2, 2, 2), rng, pinned=range(4))] * 2000)
    assert fast_target.factor(held.astype(dtype)).rcond() > 1e-3
    for _ in range(20):
        A = sp.block_diag([held, truss((4, 2, 2), rng, pinned=[0, 1])])
        assert_not_silent(fast_target.factor, A.astype(dtype))


def test_a_weak_block_does_not_hide_a_singular_one(fast_target, dtype, rng):
    L = laplacian(patterns.chain(30), rng, decades=0)
    weak = L + sp.diags_array(10 * np.finfo(dtype).eps * L.diagonal())
    for _ in range(20):
        loose = rng.uniform(1, 2) * laplacian(patterns.arrow(2000), rng, decades=0)
        assert_not_silent(fast_target.factor, sp.block_diag([weak, loose]).astype(dtype))
