"""Bad values: the exact row and world are reported, and no other world suffers."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests import patterns
from tests.oracles import assert_close, assert_same_bits
from tests.problems import SMALL_FAMILIES, B, S, X, make_problem
from tests.targets import fetch


def with_negative_pivots(problem, perm, rows):
    """Lower one diagonal entry in each world until its pivot, and no earlier one, is negative."""
    values, rank = problem.values.copy(), np.argsort(perm)
    for world, (dense, row) in enumerate(zip(problem.dense, rows, strict=True)):
        if row is not None:
            pivots = np.diag(np.linalg.cholesky(dense[np.ix_(perm, perm)])) ** 2
            values[world, problem.slot(row, row)] -= 1.01 * pivots[rank[row]]
    return problem.with_values(values)


def status_of(rows):
    return np.array([0 if row is None else row + 1 for row in rows], np.int32)


def test_status_names_the_row_and_spares_the_other_worlds(target, family, dtype):
    good = make_problem(family, dtype, 5)
    F, b = target.factor(good.matrix, errors="status"), target.put(good.rhs(2))
    expected = fetch(F.factor_solve(good.values, b))
    perm = F.plan.perm
    rows = [perm[0], None, perm[good.n // 2], perm[-1], None]

    x = fetch(F.factor_solve(with_negative_pivots(good, perm, rows).values, b))
    assert_same_bits(fetch(F.status), status_of(rows))
    assert np.isnan(x[[0, 2, 3]]).all()
    assert_same_bits(x[[1, 4]], expected[[1, 4]])

    assert np.isnan(fetch(F.solve(b))[[0, 2, 3]]).all()
    assert_same_bits(fetch(F.status), status_of(rows))

    assert_same_bits(fetch(F.factor_solve(good.values, b)), expected)
    assert not fetch(F.status).any()


@pytest.mark.parametrize("threads", [1, 3])
def test_any_row_can_be_the_one_that_fails(fast_target, family, dtype, set_threads, threads):
    set_threads(threads)
    n = make_problem(family).n
    rows = range(0, n, 1 + n // 150)
    good = make_problem(family, dtype, len(rows))
    bad = with_negative_pivots(good, bs.analyze(good.pattern).perm, rows)
    F = fast_target.factor(bad.matrix, errors="status")
    assert_same_bits(fetch(F.status), status_of(rows))


@pytest.mark.parametrize("value", [-1, 0, np.nan, np.inf])
def test_a_bad_row_is_not_blamed_on_one_that_shares_its_supernode(target, value):
    """Merged supernodes store zeros between unrelated rows, and zero times NaN is NaN."""
    coupled = patterns.cliques(6, 1, 70).toarray()
    for leaf, missing in enumerate([2, 0, 4, 1, 5, 3]):  # so that a postorder reorders the leaves
        coupled[leaf, 76 - missing :] = coupled[76 - missing :, leaf] = 0
    rows = range(7)
    problem = make_problem(patterns.pattern_of(coupled), batch=len(rows))
    for row in rows:
        problem.values[row, problem.slot(row, row)] = value
    F = target.factor(problem.matrix, ordering="natural", method="sparse", errors="status")
    assert_same_bits(fetch(F.status), status_of(rows))


@pytest.mark.parametrize("name", SMALL_FAMILIES)
def test_a_failure_stays_in_its_lane(target, name, dtype):
    good = make_problem(name, dtype, 35)
    rows = [world % good.n if world % 3 == 1 else None for world in range(35)]
    bad, b = with_negative_pivots(good, bs.analyze(good.pattern).perm, rows), good.rhs()
    F = target.factor(bad.matrix, errors="status")
    expected = target.solve(target.factor(good.matrix), b)
    expected[1::3] = np.nan
    assert_same_bits(fetch(F.status), status_of(rows))
    np.testing.assert_array_equal(target.solve(F, b), expected)


def test_of_many_bad_rows_the_first_eliminated_is_reported(target, family, rng):
    problem = make_problem(family)
    order = rng.permutation(problem.n)
    F = target.factor(-1 * problem.matrix, ordering=order, errors="status")
    assert_same_bits(fetch(F.status), np.array(order[0] + 1, np.int32))


def test_the_error_is_for_the_first_failed_world(target, family):
    good = make_problem(family, batch=3)
    bad = with_negative_pivots(good, bs.analyze(good.pattern).perm, [None, 7, 2])
    with pytest.raises(bs.NotPositiveDefiniteError, match=r"world 1.*row 7") as caught:
        target.factor(bad.matrix)
    assert (caught.value.row, caught.value.world) == (7, 1)


@pytest.mark.parametrize("method", ["dense", "sparse"])
@pytest.mark.parametrize(("epsilons", "status"), [(0, 2), (3, 2), (6, 0)])
def test_a_pivot_must_exceed_four_epsilons_of_its_diagonal(target, dtype, method, epsilons, status):
    A = np.array([[1, 1], [1, 1 + epsilons * np.finfo(dtype).eps]], dtype)
    F = target.factor(A, method=method, ordering="natural", errors="status")
    assert fetch(F.status) == status


def test_a_subnormal_diagonal_is_solved_or_flagged(target, family, dtype):
    problem = make_problem(family, dtype)
    scale = np.finfo(dtype).smallest_normal / 1024
    F = target.factor(problem.with_values(problem.values * scale).matrix, errors="status")
    assert fetch(F.status) != 0 or np.isfinite(target.solve(F, problem.rhs() * scale)).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("uplo", [None, "L"])
def test_a_value_that_is_not_finite_fails_its_world_alone(target, family, value, uplo):
    problem = make_problem(family, np.float32, 3)
    lower = sp.tril(problem.pattern, format="coo")
    row, column = lower.row[-2], lower.col[-2]
    problem.values[1, problem.slot(row, column)] = value
    problem.values[2, problem.slot(0, 0)] = value

    F = target.factor(problem.matrix, uplo=uplo, errors="status")
    x = target.solve(F, problem.rhs())
    assert (fetch(F.status) != 0).tolist() == [False, True, True]
    assert np.isfinite(x[0]).all()
    assert np.isnan(x[1:]).all()
    with pytest.raises(bs.NonFiniteError, match=rf"A\[{row}, {column}\] is {value} in world 1"):
        target.factor(problem.matrix, uplo=uplo)


@pytest.mark.parametrize("name", ["packed", "tree", "supernodal", "mixed"])
def test_one_asymmetric_pair_is_found(target, name, dtype):
    problem = make_problem(name, dtype, 3)
    F = target.factor(problem.matrix)
    upper = sp.triu(problem.pattern, 1, format="coo")
    i, j = upper.row[upper.nnz // 2], upper.col[upper.nnz // 2]
    problem.values[2, problem.slot(i, j)] += np.sqrt(np.finfo(dtype).eps) * 10
    with pytest.raises(bs.NotSymmetricError, match=rf"A\[{j}, {i}\].*A\[{i}, {j}\].*world 2.*ilu0"):
        F.refactor(problem.values)
    status = fetch(target.factor(problem.matrix, errors="status").status)
    assert status.tolist() in ([0, 0, i + 1], [0, 0, j + 1])


@pytest.mark.parametrize(("triangle", "uplo"), [(np.tril, "L"), (np.triu, "U")])
@pytest.mark.parametrize("form", [np.asarray, sp.csr_array, sp.csc_array])
def test_the_message_for_one_triangle_says_which(target, triangle, uplo, form):
    with pytest.raises(bs.NotSymmetricError, match=f"uplo='{uplo}'"):
        target.factor(form(triangle(S)))


def test_a_stored_zero_needs_no_mirror(target):
    A = sp.csr_array(([2.0, 0, 4], [0, 1, 1], [0, 2, 3]))
    assert_close(target.solve(target.factor(A), B), [0.5, 0.5])
    A.data[1] = 1
    with pytest.raises(bs.NotSymmetricError):
        target.factor(A)


def test_a_product_that_is_symmetric_only_to_rounding_is_accepted(target, dtype, rng):
    J, d = rng.standard_normal((200, 20)).astype(dtype), rng.random(200).astype(dtype)
    A = (J.T * d) @ J
    assert (A != A.T).any()
    assert fetch(target.factor(A).status) == 0


def test_a_nan_in_b_spoils_only_its_own_system(target, family):
    problem = make_problem(family, batch=2)
    F, b = target.factor(problem.matrix), problem.rhs(4)
    expected = target.solve(F, b)
    b[1, 3, 2] = np.nan
    x = target.solve(F, b)
    assert np.isnan(x[1, 3, 2])
    x[1, :, 2] = expected[1, :, 2]
    assert_same_bits(x, expected)
    assert not fetch(F.status).any()


def test_status_is_an_int32_array_on_the_device_that_each_step_rewrites(target):
    F = target.factor(S, errors="status")
    status = F.status
    assert target.holds(status)
    assert_same_bits(fetch(status), np.array(0, np.int32))
    F.refactor(-S)
    assert fetch(status) == 1


def test_a_failed_factor_refuses_every_question(target):
    F = target.factor(S)
    with pytest.raises(bs.NonFiniteError):
        F.factor_solve(S * np.nan, B)
    for question in F.logdet, F.rcond, lambda: F @ B:
        with pytest.raises(bs.NonFiniteError):
            question()
    assert_close(F.factor_solve(S, B), X)


def test_a_failure_in_a_new_pattern_can_be_repaired_with_values(target):
    F, problem = (
        target.factor(sp.eye_array(5, format="csr"), assume_a="pos"),
        make_problem(patterns.chain(5)),
    )
    with pytest.raises(bs.NotPositiveDefiniteError):
        F.refactor(-problem.scipy)
    problem.assert_solved(F.factor_solve(problem.values, problem.rhs()), problem.rhs())


def test_an_error_keeps_its_place_through_a_pickle():
    with pytest.raises(bs.NotPositiveDefiniteError) as caught:
        bs.factor([S, np.ones((2, 2))])
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.row, copy.world) == (str(caught.value), 1, 1)


@pytest.mark.parametrize(
    ("error", "base"),
    [
        (bs.NotPositiveDefiniteError, np.linalg.LinAlgError),
        (bs.SingularMatrixError, np.linalg.LinAlgError),
        (bs.NotSymmetricError, ValueError),
        (bs.NonFiniteError, ValueError),
        (bs.DeviceError, RuntimeError),
    ],
)
def test_errors_can_be_caught_by_their_standard_bases(error, base):
    assert issubclass(error, base)
