"""`assume_a="auto"`: the cheapest kind that is right, and a wider one when new values need it."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.linalg import LinAlgWarning

import blocksolve as bs
from tests import patterns
from tests.constraints import MAKERS, jointed_chain, kkt
from tests.oracles import assert_close, assert_not_silent, assert_solves
from tests.problems import B, S, X, laplacian, make_problem
from tests.targets import fetch

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("A", "kind"),
    [(S, "pos"), (-S, "sym"), (S + np.eye(2, k=1) * 1e-13, "gen"), ([[4, 1], [2, 3]], "gen")],
)
def test_small_matrices(target, A, kind):
    F = target.factor(A)
    assert F.assume_a == kind
    assert_close(target.solve(F, B), np.linalg.solve(A, B))
    assert_close(bs.solve(A, B), bs.analyze(A).factor(A).solve(B))


@pytest.mark.parametrize("expected", MAKERS)
def test_each_family_gets_the_cheapest_kind(fast_target, family, expected):
    problem = MAKERS[expected](family)
    F = fast_target.factor(problem.scipy)
    assert F.assume_a == ("sym" if (family, expected) == ("diagonal", "gen") else expected)
    problem.assert_solved(fast_target.solve(F, problem.rhs()), problem.rhs())


@pytest.mark.parametrize("fused", [False, True])
def test_new_values_widen_the_kind_and_never_narrow_it(target, fused):
    F, kinds = target.factor(make_problem("tree").matrix), []
    for kind in "pos", "sym", "pos", "gen", "sym":
        problem = MAKERS[kind]("tree", seed=1)
        x = target.put(b := problem.rhs())
        if fused:
            F.factor_solve(problem.values, x, out=x)
        else:
            F.refactor(problem.values).solve(x, out=x)
        problem.assert_solved(fetch(x), b)
        kinds.append(F.assume_a)
        F = pickle.loads(pickle.dumps(F))
    assert kinds == ["pos", "sym", "sym", "gen", "gen"]


def test_widening_keeps_following_a_part_of_the_pattern():
    F, part = bs.factor(make_problem(patterns.band(20, 2)).scipy), MAKERS["gen"](patterns.chain(20))
    part.assert_solved(F.refactor(part.scipy).solve(part.rhs()), part.rhs())
    part.assert_solved(F.factor_solve(2 * part.values, 2 * part.rhs()), part.rhs())


@pytest.mark.parametrize("options", [{"errors": "status"}, {"pivot_floor": 1e-8}, {}])
def test_it_means_definite_where_it_may_not_look(options):
    F = bs.factor(S if options else S[None], **options)
    if options.get("errors"):
        assert F.refactor(-S).failure == bs.Failure.NOT_POSITIVE_DEFINITE
    else:
        with pytest.raises(bs.NotPositiveDefiniteError):
            F.refactor(-S if options else -S[None])
    assert F.assume_a == "pos"


@pytest.mark.parametrize("n", [2, 60])
@pytest.mark.parametrize("wrap", [np.asarray, sp.csr_array])
def test_a_lone_triangle_is_ambiguous_and_both_remedies_work(n, wrap):
    A, b = make_problem(patterns.full(n)).dense, np.ones(n)
    with pytest.raises(bs.NotSymmetricError, match=r"uplo='L'.*assume_a='gen'"):
        bs.factor(wrap(np.tril(A)))
    assert_solves(A, bs.solve(wrap(np.tril(A)), b, uplo="L"), b)
    assert_solves(np.tril(A), bs.solve(wrap(np.tril(A)), b, assume_a="gen"), b)


def test_one_triangle_of_an_indefinite_matrix(target):
    F = target.factor(np.tril(-S), uplo="L")
    assert F.assume_a == "sym"
    assert_close(target.solve(F, B), -X)


def test_a_singular_matrix_is_not_silent_when_the_kind_widens(fast_target, dtype, rng):
    for pattern in patterns.chain(4), patterns.full(20), patterns.mesh(12, 12):
        L = laplacian(pattern, rng, decades=2).astype(dtype)
        assert_not_silent(fast_target.factor, L)
        assert_not_silent(fast_target.factor, -L)
        F = fast_target.factor(L + sp.eye_array(L.shape[0], dtype=dtype))
        assert_not_silent(F.refactor, -L)


def test_redundant_constraints_are_solved_with_a_warning(rng):
    M, J = jointed_chain(3, rng)
    K = kkt(M, sp.vstack([J, J[[-1]]]))
    with pytest.warns(LinAlgWarning, match="singular"):
        F = bs.factor(K)
    b = K @ rng.standard_normal(K.shape[0])
    assert_solves(K, F.solve(b), b)


@pytest.mark.parametrize("family", ["dense", "sparse"])
def test_a_penalty_hides_no_asymmetry(target, dtype, family):
    """A convection matrix, whose last value is held by a huge diagonal entry."""
    penalty = np.finfo(dtype).eps ** -2
    A, b = np.array([[2.05, -1.05], [-1, penalty]], dtype), np.array([0, penalty], dtype)
    F = target.factor(A, method=family)
    assert F.assume_a == "gen"
    assert_close(target.solve(F, b), np.array([1.05 / 2.05, 1]))
    for refuse in (
        lambda: target.factor(A, assume_a="pos", method=family),
        lambda: bs.cg(A, b, device=target.device),
    ):
        with pytest.raises(bs.NotSymmetricError):
            refuse()
