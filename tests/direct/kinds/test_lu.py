"""`assume_a="gen"`: any regular matrix is solved, and a singular one never in silence."""

import math
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg
from scipy.linalg import LinAlgWarning

import blocksolve as bs
from tests import patterns
from tests.constraints import make_general
from tests.direct.test_corpus import CORPUS, names_in
from tests.oracles import (
    assert_close,
    assert_logdet,
    assert_not_silent,
    assert_same_bits,
    assert_solves,
    backward_error,
)
from tests.problems import Problem
from tests.targets import fetch

pytestmark = pytest.mark.filterwarnings("error")
CHAIN = patterns.chain(30)


def assert_solves_both_ways(target, F, dense, b):
    for transpose in False, True:
        x = fetch(F.solve(target.put(b), transpose=transpose))
        for A, solved, given in zip(
            *((dense, x, b) if dense.ndim == 3 else ([dense], [x], [b])), strict=True
        ):
            assert_solves(A.T if transpose else A, solved, given)


def with_rows_shuffled(problem, seed=0):
    """Its large entries are off the diagonal, and its pattern is not symmetric."""
    return problem.scipy[np.random.default_rng(seed).permutation(problem.n)]


def with_first_pivots(problem, pivots):
    """World k has the k-th of these as the first pivot in the plan's order."""
    row = bs.analyze(problem.matrix).perm[0]
    problem.values[: len(pivots), problem.slot(row, row)] = pivots
    return problem


@pytest.mark.parametrize("columns", [None, 5])
def test_every_family_gives_both_solutions_and_the_determinant(target, family, dtype, columns):
    problem = make_general(family, dtype, batch=2 if target.machine else 9)
    F = target.factor(problem.matrix, assume_a="gen")
    assert_solves_both_ways(target, F, problem.dense, problem.rhs(columns))
    assert_logdet(F.logdet(), problem.dense, dtype)
    assert not fetch(F.failure).any()
    with pytest.raises(ValueError, match="no inertia"):
        _ = F.inertia


@pytest.mark.parametrize("n", [2, 3, 7, 13, 34, 133])
def test_dense_blocks_pivot_in_each_world(target, dtype, n, rng):
    A = rng.standard_normal((2 if target.machine else 9, n, n)).astype(dtype)
    A[0] = np.eye(n)
    A[1:, np.arange(n), np.arange(n)] = 0
    F, b = target.factor(A, assume_a="gen", errors="status"), rng.standard_normal(A.shape[:2])
    assert_solves_both_ways(target, F, A, b.astype(dtype))
    np.testing.assert_allclose(F.logdet(), np.linalg.slogdet(A).logabsdet, 0, n * 2e-4)


@pytest.mark.parametrize("errors", ["raise", "status"])
def test_a_matching_finds_the_rows_that_were_shuffled(target, family, errors):
    A = with_rows_shuffled(problem := make_general(family))
    F = target.factor(A, assume_a="gen", errors=errors)
    assert_solves_both_ways(target, F, A.toarray(), problem.rhs(2))
    assert_logdet(F.logdet(), A.toarray(), np.float64)
    assert_same_bits(pickle.loads(pickle.dumps(F)).solve(problem.rhs()), F.solve(problem.rhs()))


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr"])
def test_each_format_is_read_the_right_way_round(fast_target, family, format, rng):
    problem = make_general(family)
    order = rng.permutation(problem.n) if format == "coo" else "auto"
    F = fast_target.factor(problem.scipy.asformat(format), assume_a="gen", ordering=order)
    assert_solves(problem.scipy, fast_target.solve(F, problem.rhs()), problem.rhs())


def test_a_matching_may_split_a_block(target):
    A = sp.csr_array(np.roll(np.diag(np.arange(1.0, 21)), 1, axis=1))
    assert_close(target.solve(target.factor(A, assume_a="gen"), A @ np.ones(20)), np.ones(20))


def test_worlds_with_small_pivots_are_refined_and_those_with_none_fail(target):
    problem = with_first_pivots(make_general(CHAIN, batch=5), [3, 1e-9, 0])
    F, b = target.factor(problem.matrix, assume_a="gen", errors="status"), problem.rhs()
    x = target.put(b)
    x, good = fetch(F.factor_solve(target.put(problem.values), x, out=x)), [0, 1, 3, 4]
    assert fetch(F.failure).tolist() == [0, 0, bs.Failure.SINGULAR, 0, 0]
    assert np.isnan(x[2]).all()
    problem.with_values(problem.values[good]).assert_solved(x[good], b[good])
    assert_logdet(F.logdet()[good], problem.dense[good], np.float64)

    F.refactor(problem.values[[2] * 5], replan=True)
    problem.with_values(problem.values[[2] * 5]).assert_solved(target.solve(F, b), b)


def test_the_determinant_is_right_where_the_pivots_are_unstable(fast_target):
    problem = make_general(patterns.side_by_side(patterns.band(40, 2), patterns.full(3)), batch=2)
    problem = with_first_pivots(problem, [3, 1e-15])
    F = fast_target.factor(problem.matrix, assume_a="gen", errors="status")
    assert_logdet(F.logdet(), problem.dense, np.float64)


def test_the_reference_is_the_first_finite_world(target):
    problem = with_first_pivots(make_general(CHAIN, batch=3), [np.nan, 0, 0])
    F, b = target.factor(problem.matrix, assume_a="gen", errors="status"), problem.rhs()
    x = target.solve(F, b)
    assert fetch(F.failure).tolist() == [bs.Failure.NONFINITE, 0, 0]
    problem.with_values(problem.values[1:]).assert_solved(x[1:], b[1:])


@pytest.mark.parametrize("pivot", [0, 1e-17])
def test_one_matrix_plans_again_when_its_pivots_vanish(target, pivot):
    problem = make_general(patterns.band(40, 2))
    F, b = target.factor(problem.matrix, assume_a="gen"), problem.rhs()
    row = F.plan.perm[0]
    problem.values[problem.slot(row, row)] = pivot
    problem.assert_solved(fetch(F.factor_solve(problem.values, target.put(b))), b)


def test_a_singular_matrix_that_shows_only_when_it_is_planned_again_is_refused(fast_target):
    problem = make_general(patterns.band(40, 2))
    for seed in range(20):
        F, A = fast_target.factor(problem.matrix, assume_a="gen"), problem.dense
        A[20], A[21] = 0, 0
        A[20:22, 19:23] = np.outer([1, 3], np.random.default_rng(seed).integers(1, 9, 4))
        with pytest.raises((bs.SingularMatrixError, LinAlgWarning)):
            F.factor_solve(A[problem.pattern.nonzero()], np.ones(40))


def test_the_advice_to_plan_again_leads_to_the_answer(fast_target):
    problem = make_general(CHAIN, batch=2)
    F, b = fast_target.factor(problem.matrix, assume_a="gen"), problem.rhs()
    problem = with_first_pivots(problem, [0, 0])
    with pytest.raises(bs.SingularMatrixError, match="replan=True") as caught:
        F.refactor(problem.values)
    assert (caught.value.world, caught.value.row) == (0, F.plan.perm[0])
    problem.assert_solved(fast_target.solve(F.refactor(problem.values, replan=True), b), b)
    with pytest.raises(ValueError, match="leave out the mask"):
        F.refactor(problem.values, replan=True, where=fast_target.put([True, False]))


@pytest.mark.parametrize("errors", ["raise", "status"])
def test_a_pattern_may_gain_a_mirror_or_an_entry(fast_target, errors):
    A = with_rows_shuffled(make_general(CHAIN))
    for changed in A + 10 * A.T, A + sp.eye_array(30, k=17):
        F, b = fast_target.factor(A, assume_a="gen", errors=errors), np.ones(30)
        assert_solves(changed, fast_target.solve(F.refactor(changed), b), b)


@pytest.mark.parametrize("batch", [None, 1])
def test_entries_that_double_under_partial_pivoting(fast_target, rng, batch):
    """Wilkinson's matrix, on which LAPACK is wrong in silence."""
    n = 50 if batch else 120
    A = np.eye(n) - np.tri(n, k=-1)
    A[:, -1], b = rng.uniform(0.5, 1, n), rng.standard_normal(n)
    F = fast_target.factor(A[None] if batch else A, assume_a="gen")
    assert_solves(A, fast_target.solve(F, b[None] if batch else b).ravel(), b)


def test_the_units_of_rows_and_of_columns_do_not_matter(fast_target, family, rng):
    A = with_rows_shuffled(problem := make_general(family))
    rows, columns = 10 ** rng.uniform(-30, 30, (2, problem.n))
    F = fast_target.factor(sp.diags_array(rows) @ A @ sp.diags_array(columns), assume_a="gen")
    x = fast_target.solve(F, rows * problem.rhs())
    assert_close(x * columns, np.linalg.solve(A.toarray(), problem.rhs()), amplification=100)


def test_a_mask_keeps_what_it_leaves_out(target, rng):
    pattern = patterns.side_by_side(CHAIN, patterns.full(4), patterns.diagonal(1))
    old, new = (make_general(pattern, batch=3, seed=seed) for seed in (0, 1))
    new = with_first_pivots(new, [1e-9] * 3)
    F, b = target.factor(old.matrix, assume_a="gen", errors="status"), old.rhs()
    before, mask = target.solve(F, b), np.eye(3, dtype=bool)
    x = fetch(F.factor_solve(target.put(new.values), target.put(b), changed=target.put(mask)))
    chosen = mask[:, F.plan.block_of_row]
    assert_same_bits(x[~chosen], before[~chosen])
    assert_close(x[chosen], np.linalg.solve(new.dense, b[..., None])[..., 0][chosen], 100)


def test_the_schur_complement_is_not_made_symmetric(target, family, rng):
    problem = make_general(family, batch=2)
    J = rng.standard_normal((11, problem.n))
    S = target.factor(problem.matrix, assume_a="gen").schur(J)
    assert_close(S, J @ np.linalg.inv(problem.dense) @ J.T, amplification=10)


def test_bits_depend_on_neither_threads_nor_neighbours(fast_target, family, dtype, set_threads):
    problem = with_first_pivots(make_general(family, dtype, batch=9), [3, 1e-3, 1e-4, 1e-2])

    def solve(worlds, threads):
        set_threads(threads)
        A = problem.with_values(problem.values[worlds]).matrix
        F = fast_target.factor(A, assume_a="gen", errors="status")
        return fast_target.solve(F, problem.rhs(3)[worlds])

    expected, worlds = solve(np.arange(9), 1), [0, 8, 1, 7, 1, 2, 6, 0, 3]
    assert np.isfinite(expected).all()
    assert_same_bits(solve(worlds, 3), expected[worlds])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_fails_its_world_alone(target, family, value):
    problem = make_general(family, batch=3)
    problem.values[1, problem.pattern.indptr[problem.n // 2]] = value
    F = target.factor(problem.matrix, assume_a="gen", errors="status")
    assert np.isnan(target.solve(F, problem.rhs())).T.tolist() == [[False, True, False]] * problem.n
    assert fetch(F.failure).tolist() == [0, bs.Failure.NONFINITE, 0]
    with pytest.raises(bs.NonFiniteError, match="world 1"):
        target.factor(problem.matrix, assume_a="gen")


def test_a_solve_that_overflows_or_shows_a_singular_matrix_is_flagged(target):
    A = np.array([[[1, 2], [3, 6 + 1e-15]], [[0, 1e-300], [1e-300, 0]], [[0, 1], [1, 0.0]]])
    F = target.factor(A, assume_a="gen", errors="status")
    target.solve(F, [[1, 0], [1e300, 1], [1, 2]])
    assert fetch(F.failure).tolist() == [bs.Failure.ILL_CONDITIONED, bs.Failure.NONFINITE, 0]


@pytest.mark.parametrize("assume_a", ["auto", "gen"])
def test_a_structurally_singular_matrix_is_refused_with_a_row(target, assume_a):
    A = make_general(patterns.band(30, 3)).scipy.toarray()
    A[[4, 5, 6]] = 0
    A[4:7, 4:6] = [[0.3, 0.7], [1.1, 0.2], [0.9, 0.6]]
    with pytest.raises(bs.SingularMatrixError, match="structurally singular") as caught:
        target.factor(sp.csr_array(A), assume_a=assume_a)
    assert caught.value.row in (4, 5, 6)


@pytest.mark.parametrize("pattern", [patterns.full(3), patterns.full(60), patterns.mesh(9, 9)])
def test_a_singular_matrix_never_passes_in_silence(fast_target, pattern, dtype):
    """Each row sums to zero, as in the generator of a Markov chain."""
    for seed in range(10):
        A = abs(Problem(pattern, make_general(pattern, seed=seed).values).scipy)
        A.setdiag(A.diagonal() - A.sum(axis=1))
        assert_not_silent(fast_target.factor, A.astype(dtype), assume_a="gen")


def test_the_transpose_is_an_operator_that_follows_the_factor(rng):
    problem = make_general("tree")
    F, b = bs.factor(problem.matrix), problem.rhs()
    transposed = F.T
    F.refactor(2 * problem.values)
    for x in transposed @ b, F.rmatvec(b), F.H.matvec(b), b @ F, transposed.T.rmatvec(b):
        assert_solves(2 * problem.scipy.T, x, b)
    assert bs.gmres(problem.scipy.T, b, M=transposed).iterations == 1
    assert scipy.sparse.linalg.bicg(problem.scipy, b, M=F, maxiter=2)[1] == 0


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (2, 0, 0)])
def test_nothing_to_factor(shape):
    F = bs.factor(np.ones(shape), assume_a="gen")
    assert F.solve(np.ones(shape[:-1])).shape == shape[:-1]
    assert np.all(F.logdet() == 0)


@pytest.mark.parametrize(
    ("folder", "name"), [(folder, n) for folder in ("nonsym", "pivoting") for n in names_in(folder)]
)
def test_real_matrices_need_no_option(fast_target, rng, folder, name):
    A = sp.load_npz(f"{CORPUS}/{folder}/{name}.npz")
    if name == "ipm_acopp30_0001":
        return assert_not_silent(fast_target.factor, A)
    b = np.c_[A @ rng.standard_normal(A.shape[0]), rng.standard_normal(A.shape[0])]
    assert backward_error(A, fast_target.solve(fast_target.factor(A), b), b) < 1e-14


def test_a_singular_first_world_is_not_the_reference(fast_target):
    A = sp.csr_array(np.roll(np.eye(90), 1, axis=1))
    values, b = np.ones((4, 90)), np.tile(np.arange(90.0), (4, 1))
    values[:2, 0] = 0
    F = fast_target.factor(bs.CSR((values, A.indices, A.indptr)), assume_a="gen", errors="status")
    x = fast_target.solve(F, b)
    assert fetch(F.failure).tolist() == [bs.Failure.SINGULAR] * 2 + [0] * 2
    assert_same_bits(x[2:], np.roll(b[2:], 1, axis=1))


@pytest.mark.parametrize("assume_a", ["gen", "sym"])
@pytest.mark.parametrize("method", ["dense", "sparse"])
def test_a_load_almost_in_balance_does_not_hide_a_singular_matrix(target, assume_a, method, rng):
    """Its solution grows by too little to be suspect. Only luck gives that a correct digit.

    The stored matrix's own solution is almost constant: the sum of b over the sum of A.
    """
    weights = np.triu(rng.uniform(1, 2, (6, 9, 9)), 1) * np.tri(9, k=2)
    weights += weights.mT
    A, b = np.eye(9) * weights.sum(axis=2)[:, None] - weights, rng.standard_normal((6, 9))
    F = target.factor(A, assume_a=assume_a, errors="status", method=method)
    x = target.solve(F, b - b.mean(axis=1, keepdims=True) + 1e-5)
    for world in np.flatnonzero(fetch(F.failure) == 0):
        assert x[world] * math.fsum(A[world].flat) == pytest.approx(9e-5, rel=1 / 16)
    assert np.count_nonzero(fetch(F.failure)) >= 4
