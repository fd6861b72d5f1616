"""`keep=False`: the same `factor_solve`, with no factor in memory, and nothing else."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.linalg import LinAlgWarning

import blocksolve as bs
from tests import patterns
from tests.constraints import MAKERS
from tests.oracles import assert_same_bits, assert_solves
from tests.problems import B, S, X, make_problem
from tests.targets import fetch


def make_pair(target, problem, **options):
    A = problem.matrix.with_values(target.put(problem.values))
    return (bs.factor(A, keep=keep, **options) for keep in (False, True))


@pytest.mark.parametrize("columns", [None, 3])
@pytest.mark.parametrize("batch", [None, 11])
@pytest.mark.parametrize("family", ["packed", "tree", "mixed"])
def test_it_has_the_bits_and_the_codes_of_one_that_is_kept(target, family, batch, columns, rng):
    F, kept = make_pair(target, make_problem(family, batch=batch), errors="status")
    new = make_problem(family, batch=batch, seed=1)
    if batch:
        new.values[3] *= -1
    values, b = target.put(new.values), target.put(new.rhs(columns))
    blocks = target.put(rng.random((*new.values.shape[:-1], len(F.plan.blocks))) < 0.6)
    for options in {"where": blocks}, {}, {"shift": 0.5}:
        x, expected = (fetch(each.factor_solve(values, b, **options)) for each in (F, kept))
        assert_same_bits(x, expected)
        assert_same_bits(fetch(F.failure), fetch(kept.failure))
        F = pickle.loads(pickle.dumps(F))


@pytest.mark.parametrize("family", ["packed", "tree"])
def test_small_blocks_take_no_memory(target, family):
    F, kept = make_pair(target, make_problem(family, batch=200), errors="status")
    assert kept.nbytes - F.nbytes >= 200 * F.plan.nnz * 8


def test_a_tree_that_is_factored_in_place_still_has_its_storage(target):
    problem = make_problem(patterns.chain(4000))
    F, _ = make_pair(target, problem, errors="status", ordering="natural")
    b = problem.rhs()
    problem.assert_solved(fetch(F.factor_solve(target.put(problem.values), target.put(b))), b)


@pytest.mark.parametrize("kind", ["sym", "gen"])
def test_the_other_kinds_take_it_too(kind):
    problem = MAKERS[kind]("tree", batch=9)
    F = bs.analyze(problem.matrix).factor(problem.values, assume_a=kind, keep=False)
    problem.assert_solved(F.factor_solve(problem.values, problem.rhs()), problem.rhs())


def test_it_raises_warns_widens_and_grows_as_any_factor_does():
    chain = np.eye(30) - 2 * np.eye(30, k=-1)
    with pytest.warns(LinAlgWarning, match="singular"):
        bs.factor(chain @ chain.T, assume_a="pos", ordering="natural", keep=False)
    with pytest.raises(bs.NotPositiveDefiniteError):
        bs.factor(S, assume_a="pos", keep=False).factor_solve(-S, B)
    F = bs.factor(sp.eye_array(2, format="csr"), keep=False)
    for A in S, -S, S + np.tri(2):
        assert_solves(A, F.factor_solve(sp.csr_array(A), B), B)
    assert F.assume_a == "gen"


def test_the_next_factor_of_its_plan_is_kept():
    bs.factor(S, keep=False)
    assert bs.factor(S).solve(B) == pytest.approx(X)


@pytest.mark.parametrize(
    "call",
    [
        lambda F: F.solve(B),
        lambda F: F.T @ B,
        lambda F: F.half_solve(B),
        lambda F: F.refactor(S),
        lambda F: F.schur(S),
        lambda F: F.factor_solve(S, B, changed=np.ones(1, bool)),
        lambda F: F.logdet(),
        lambda F: F.rcond(),
        lambda F: F.inertia,
        lambda F: bs.cg(S, B, M=F),
        lambda F: F.native().solve(B, np.empty(2)),
        lambda F: F.native().refactor(S),
    ],
)
def test_it_offers_nothing_else(call):
    F, x = bs.factor(S, keep=False), np.empty(2)
    with pytest.raises(ValueError, match="keep=False"):
        call(F)
    assert F.native().factor_solve(S, B, x) == 0
    assert x == pytest.approx(X)
