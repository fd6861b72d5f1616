"""`F.failure`: every call tells whether each world's answer is good, block by block."""

import pickle
import warnings

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg
from scipy.linalg import LinAlgWarning

import blocksolve as bs
from blocksolve import Failure
from tests import patterns
from tests.constraints import MAKERS
from tests.oracles import assert_same_bits
from tests.problems import B, S, X, family_pattern, make_problem
from tests.targets import fetch
from tests.thresholds import lowered

COUPLED = ["packed", "tree", "supernodal", "large_dense"]
CONTRADICTORY = np.array([[1.0, 1, 1], [1, 0, 0], [1, 0, 0]]), np.array([0.0, 1, 2])


def codes(F):
    return fetch(F.failure).tolist()


def free_chain(weights=(100.1, 0.3, 0.1)):
    """A singular matrix whose pivots all pass."""
    stretch = np.diff(np.eye(len(weights) + 1), axis=0)
    return stretch.T @ np.diag(weights) @ stretch


def nearly_free(name, growths, dtype):
    """A world for each growth, in units of the threshold, and a `b` that shows it.

    Each is a graph's Laplacian plus a share of its diagonal, in units that span six decades.
    """
    problem = make_problem(name, dtype, len(growths))
    entries, pattern = problem.pattern.tocoo(), family_pattern(name)
    degree = np.diff(pattern.indptr) - 1.0
    shares = 32 * np.finfo(dtype).eps / np.array(growths)[:, None]
    units = 2.0 ** np.random.default_rng(0).integers(-10, 10, problem.n)
    values = np.where(entries.row == entries.col, degree[entries.row] * (1 + shares), -1)
    values = (values * units[entries.row] * units[entries.col]).astype(dtype)
    b = np.tile(degree * units, (len(growths), 1)).astype(dtype)
    return problem.with_values(values), b


def test_a_body_that_loses_its_support_is_noticed(target):
    L, ones = free_chain(), target.put(np.ones(4))
    F = target.factor(L + np.eye(4))
    with pytest.warns(LinAlgWarning, match="block of row 0.*nothing holds") as caught:
        F.factor_solve(L, ones)
    assert [warning.filename for warning in caught] == [__file__]
    assert codes(F) == Failure.ILL_CONDITIONED

    F = target.factor(L + np.eye(4), errors="status")
    F.factor_solve(L, ones)
    assert (codes(F), fetch(F.status)) == (Failure.ILL_CONDITIONED, 0)
    np.testing.assert_allclose(fetch(F.factor_solve(L + np.eye(4), ones)), 1)
    assert codes(F) == Failure.NONE


@pytest.mark.parametrize("columns", [None, 3])
@pytest.mark.parametrize("name", COUPLED)
def test_growth_is_judged_in_any_units(target, name, columns, dtype):
    problem, b = nearly_free(name, [1e-3, 2, 0.3, 2, 1e-3], dtype)
    if columns:
        b = np.stack([0 * b, b, 0 * b], axis=-1)
    F, expected = target.factor(problem.matrix, errors="status"), [0, 2, 0, 2, 0]
    assert codes(F) == [0] * 5
    F.solve(target.put(b))
    assert codes(F) == expected
    F.refactor(problem.values)
    assert codes(F) == [0] * 5
    x = target.put(b)
    F.factor_solve(problem.values, x, out=x)
    assert codes(F) == expected
    F.solve(target.put(0 * b))
    assert codes(F) == [0] * 5


@pytest.mark.parametrize("ordering", ["amd", "natural"])
def test_any_load_that_moves_a_free_mesh_is_noticed(target, ordering, dtype, rng):
    stretch = np.diff(np.eye(20), axis=0)
    grid = sp.kronsum(stretch.T @ stretch, stretch.T @ stretch, format="csr")
    values = np.outer([0.3, 0.7, 1.1, 1.3, 1.7, 1.9], grid.data).astype(dtype)
    A = bs.CSR((values, grid.indices, grid.indptr))
    F = target.factor(A, errors="status", ordering=ordering)
    passed = fetch(F.status) == 0
    assert passed.any()
    for load in np.eye(400)[0], rng.standard_normal(400), np.eye(400)[:, 200:203]:
        target.solve(F, [load] * 6)
        assert (fetch(F.failure)[passed] == Failure.ILL_CONDITIONED).all()


@pytest.mark.parametrize("assume_a", MAKERS)
def test_a_body_that_comes_to_rest_is_no_failure(target, family, assume_a, dtype):
    sizes = np.finfo(dtype).tiny * np.logspace(-8, 4, 7)
    problem = MAKERS[assume_a](family, dtype, 3)
    problem.values[:] *= np.array([[1e-6], [1], [1e6]], dtype)
    F = target.factor(problem.matrix, errors="status", assume_a=assume_a)
    for b in problem.rhs(7) * sizes, problem.rhs() * sizes[1]:
        assert np.isfinite(target.solve(F, b)).all()
        assert codes(F) == [0, 0, 0]


@pytest.mark.parametrize("threads", [1, 3])
def test_the_pieces_of_a_mesh_are_judged_together(threads):
    with lowered():
        bs.set_num_threads(threads)
        problem, _ = nearly_free("supernodal", [0.3, 4], np.float64)
        F = bs.factor(problem.matrix, errors="status")
        for load in np.eye(problem.n)[::7]:
            F.solve([load, load])
            assert codes(F) == [0, Failure.ILL_CONDITIONED]


@pytest.mark.parametrize("assume_a", MAKERS)
def test_what_is_not_finite_spoils_only_its_world_and_column(target, family, assume_a, dtype):
    problem = MAKERS[assume_a](family, dtype, 5)
    problem.values[3] *= 2.0**-40
    F = target.factor(problem.matrix, errors="status", assume_a=assume_a)
    for columns in 1, 3:
        b = problem.rhs(columns)
        good = target.solve(F, b)
        assert codes(F) == [0] * 5
        b[1, -1, -1], b[2, 0, -1], b[3, 2, -1] = np.nan, np.inf, np.finfo(dtype).max / 4
        x = target.solve(F, b)
        assert codes(F) == [0, *[Failure.NONFINITE] * 3, 0]
        assert np.isfinite(x).all(axis=(1, 2)).tolist() == [True, False, False, False, True]
        assert_same_bits(x[[0, 4]], good[[0, 4]])
        assert_same_bits(x[..., :-1], good[..., :-1])
        assert not fetch(F.status).any()


@pytest.mark.parametrize("uplo", [None, "L"])
@pytest.mark.parametrize("assume_a", MAKERS)
@pytest.mark.parametrize("name", COUPLED)
def test_a_failed_factorization_names_its_cause(target, name, assume_a, uplo):
    problem = make_problem(name, batch=7)
    row, column = problem.n - 1, problem.pattern.indices[problem.pattern.indptr[-2]]
    below, above = problem.slot(row, column), problem.slot(column, row)
    values, diagonal = problem.values, problem.slot(row, row)
    values[1, below], values[2, [below, above]], values[3, diagonal] = np.nan, np.inf, np.inf
    values[4, diagonal] *= -1
    values[5, above] += 1
    expected = [0, *[Failure.NONFINITE] * 3, 0, 0, 0]
    expected[4] = Failure.NOT_POSITIVE_DEFINITE if assume_a == "pos" else 0
    expected[5] = Failure.NOT_SYMMETRIC if uplo is None and assume_a != "gen" else 0

    F = target.factor(problem.matrix, errors="status", assume_a=assume_a, uplo=uplo)
    assert codes(F) == expected
    x = target.solve(F, problem.rhs())
    assert codes(F) == expected  # a solve never clears them
    assert np.isnan(x).all(axis=1).tolist() == [code != 0 for code in expected]
    assert codes(pickle.loads(pickle.dumps(F))) == expected


def test_a_floor_is_a_code_but_a_perturbed_pivot_is_not(target):
    F = target.factor(np.array([S, [[1, 0.9], [0.9, 1]]]), pivot_floor=0.5)
    target.solve(F, np.ones((2, 2)))
    assert codes(F) == [0, Failure.FLOORED]

    G = target.factor(np.ones((2, 2)), assume_a="sym")
    np.testing.assert_allclose(target.solve(G, [3, 3]).sum(), 3)
    assert (fetch(G.floored) > 0, codes(G)) == (True, 0)


def test_a_large_block_cannot_hide_a_contradiction(target):
    K, b = CONTRADICTORY
    A, b = sp.block_diag([K, [[1.0]]]), np.r_[b, 1e16]
    with pytest.raises(bs.SingularMatrixError, match="block of row 0"):
        target.solve(target.factor(A, assume_a="sym"), b)

    F = target.factor(A, assume_a="sym", errors="status")
    x = target.solve(F, np.c_[b, [2, 1, 1, 1e16]])
    assert (codes(F), fetch(F.status)) == (Failure.INACCURATE, 0)
    assert np.isnan(x[:, 0]).all()
    np.testing.assert_allclose(A @ x[:, 1], [2, 1, 1, 1e16])


@pytest.mark.parametrize("name", COUPLED[:3])
def test_a_large_block_cannot_hide_growth(target, name):
    problem, b = nearly_free(name, [1e-3, 2], np.float64)
    F = target.factor(sp.block_diag(problem.worlds), errors="status")
    for columns in 1, 3:
        target.solve(F, np.r_[1e30 * b[0], b[1]][:, None].repeat(columns, axis=1))
        assert codes(F) == Failure.ILL_CONDITIONED


def test_an_indefinite_solve_shows_growth_too(target):
    spread = sp.diags_array([np.ones(60), np.full(59, -2.0)], offsets=[0, -1])
    A = spread @ sp.diags_array((-1.0) ** (np.arange(60) == 0)) @ spread.T  # no pivot is small
    F = target.factor(A, assume_a="sym", ordering="natural", errors="status")
    assert np.isfinite(target.solve(F, np.ones(60))).all()
    assert codes(F) == Failure.ILL_CONDITIONED


@pytest.mark.parametrize("assume_a", MAKERS)
def test_a_call_rewrites_only_the_blocks_that_it_chooses(target, assume_a):
    problem = make_problem("mixed", batch=2)
    F = target.factor(problem.matrix, errors="status", assume_a=assume_a)
    good, failure = problem.rhs(), F.failure
    for block in {block.size: index for index, block in enumerate(F.plan.blocks)}.values():
        bad, only = good.copy(), np.zeros((2, len(F.plan.blocks)), bool)
        bad[1, F.plan.blocks[block].rows[0]], only[1, block] = np.nan, True
        others, only = target.put(~only), target.put(only)
        F.solve(target.put(bad), where=others)
        assert fetch(failure).tolist() == [0, 0]
        F.solve(target.put(bad))
        F.solve(target.put(good), where=others)
        F.refactor(problem.values, where=others)
        assert fetch(failure).tolist() == [0, Failure.NONFINITE]
        F.refactor(problem.values, where=only)
        assert fetch(failure).tolist() == [0, 0]


def test_a_code_that_a_mask_leaves_out_does_not_raise_again(target):
    F = target.factor(np.array([S, S]))
    with pytest.raises(bs.NonFiniteError, match="b holds an infinity"):
        target.solve(F, [B, [np.inf, 0]])
    x = F.solve(target.put([B, B]), where=target.put([True, False]))
    np.testing.assert_allclose(fetch(x), [X, [0, 0]])
    assert codes(F) == [0, Failure.NONFINITE]


def test_what_a_factor_tells_of_itself_leaves_the_codes_alone(target):
    F = target.factor(free_chain(), errors="status")
    F.rcond(), F.logdet()
    assert codes(F) == 0
    target.solve(F, np.ones(4))
    F.rcond()
    assert codes(F) == Failure.ILL_CONDITIONED


@pytest.mark.parametrize("assume_a", MAKERS)
@pytest.mark.parametrize(
    ("A", "b", "message"),
    [
        (1e-30 * np.eye(2), [1e20, 1], "the solution overflows float32"),
        (S, [1e60, 1], r"b holds 1e\+60, which overflows the matrix's type, float32"),
    ],
)
def test_an_overflow_is_named_and_its_advice_works(target, assume_a, A, b, message):
    F = target.factor(A.astype(np.float32), assume_a=assume_a)
    with pytest.raises(bs.NonFiniteError, match=f"{message}.*scale b down, or use a float64"):
        target.solve(F, b)
    assert codes(F) == Failure.NONFINITE
    x = np.linalg.solve(A, b)
    np.testing.assert_allclose(target.solve(F, np.array(b) * 1e-30), x * 1e-30, rtol=1e-5)
    np.testing.assert_allclose(target.solve(target.factor(A, assume_a=assume_a), b), x)
    assert np.isnan(target.solve(F, [np.nan, 1e3])).any()


def test_an_error_in_place_does_not_cost_b(target):
    A = np.float32(1e-30) * S.astype(np.float32)
    F, b = target.factor(A), target.put(np.float32([1e20, 1]))
    for call in F.solve, lambda b, out: F.factor_solve(A, b, out=out):
        with pytest.raises(bs.NonFiniteError):
            call(b, out=b)
        assert_same_bits(fetch(b), np.float32([1e20, 1]))


@pytest.mark.parametrize("name", COUPLED)
def test_a_schur_complement_is_judged(target, name):
    problem = make_problem(name, np.float32, 3)
    problem.values[1] *= 1e-30
    F, J = target.factor(problem.matrix, errors="status"), np.ones((3, 2, problem.n), np.float32)
    J[1, 0], J[2, 1, 0] = 1e10, np.nan
    W = fetch(F.schur(target.put(J)))
    assert codes(F) == [0, Failure.NONFINITE, Failure.NONFINITE]
    assert np.isfinite(W).all(axis=(1, 2)).tolist() == [True, False, False]


@pytest.mark.parametrize("row", range(4))
def test_so_is_one_of_a_matrix_that_turned_singular(target, row):
    F = target.factor(free_chain() + np.eye(4)).refactor(free_chain())
    with pytest.warns(LinAlgWarning):
        F.schur(sp.csr_array(np.eye(4)[[row, row]] * [[1], [-1]]))


def test_a_factor_that_serves_as_a_preconditioner_does_not_warn():
    L = free_chain()
    F = bs.factor(L + np.eye(4)).refactor(L)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for cg in bs.cg, scipy.sparse.linalg.cg:
            cg(L + np.eye(4), np.ones(4), M=F, maxiter=1)
    assert codes(F) == Failure.ILL_CONDITIONED


@pytest.mark.parametrize("assume_a", MAKERS)
def test_a_graph_writes_the_codes(cuda_target, assume_a):
    problem = make_problem(patterns.side_by_side(*map(family_pattern, COUPLED[:3])), batch=3)
    with cuda_target.xp.cuda.Stream(non_blocking=True) as stream:
        values, b = cuda_target.put(problem.values), cuda_target.put(problem.rhs())
        F = cuda_target.factor(problem.matrix, errors="status", assume_a=assume_a, refine=2)
        x = F.factor_solve(values, b)
        stream.begin_capture()
        F.factor_solve(values, b, out=x)
        graph = stream.end_capture()
        for row, expected in (-1, [0, Failure.NONFINITE, 0]), (slice(0), [0, 0, 0]):
            load = problem.rhs()
            load[1, row] = np.inf
            cuda_target.overwrite(b, load)
            graph.launch(stream)
            assert codes(F) == expected


def test_the_advice_on_a_negative_pivot_leads_to_the_answer(target):
    A = np.array([[1.0, 2], [2, 1]])
    with pytest.raises(bs.NotPositiveDefiniteError, match="pass assume_a='sym'") as error:
        target.factor(A, assume_a="pos")
    assert "pivot_floor" not in str(error.value)
    np.testing.assert_allclose(target.solve(target.factor(A, assume_a="sym"), [5, 4]), [1, 2])


def test_the_advised_floor_alters_only_the_worlds_that_would_fail(target, rng):
    J, stiffness = rng.standard_normal((24, 3, 8)), np.logspace(2, 9, 24)[:, None, None]
    H = (np.eye(8) + stiffness * J.mT @ J).astype(np.float32)
    floor, b = 4 * np.finfo(np.float32).eps, np.ones((24, 8))
    plain, F = (target.factor(H, errors="status", pivot_floor=t) for t in (None, floor))
    healthy = fetch(plain.status) == 0
    assert 12 < healthy.sum() < 24
    assert ((fetch(F.floored) == 0) == healthy).all()
    assert_same_bits(target.solve(F, b)[healthy], target.solve(plain, b)[healthy])
