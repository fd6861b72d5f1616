"""`pivot_floor`: a factor that survives pivots lost to rounding, and counts them."""

import numpy as np
import pytest

import blocksolve as bs
from tests.oracles import assert_close, assert_logdet, assert_same_bits, assert_solves
from tests.problems import S, make_problem
from tests.targets import fetch


def altered(dense, perm, floor):
    """The matrix that a floored factor stands for, the count of floored pivots, and D."""
    rest = dense[np.ix_(perm, perm)]
    least, L, D, count = floor * np.diag(rest), np.eye(len(perm)), np.empty(len(perm)), 0
    for k in range(len(perm)):
        D[k], count = max(rest[k, k], least[k]), count + (rest[k, k] < least[k])
        L[k + 1 :, k] = rest[k + 1 :, k] / D[k] if rest[k, k] > 0 else 0
        rest = rest - D[k] * np.outer(L[:, k], L[:, k])
    back = np.argsort(perm)
    return (L * D @ L.T)[np.ix_(back, back)], count, D


def weakened(family, dtype, rng):
    """World 0 is sound. World 1 has small pivots, and world 2 has negative ones too."""
    problem = make_problem(family, dtype, batch=3)
    for row in rng.permutation(problem.n)[: max(4, problem.n // 5)]:
        problem.values[1:, problem.slot(row, row)] *= [0.2, 1e-3]
    return problem


def test_the_factor_is_that_of_the_altered_matrix(target, family, dtype, rng):
    problem = weakened(family, dtype, rng)
    F, b = target.factor(problem.matrix, pivot_floor=0.9, errors="status"), problem.rhs()
    matrices, counts, D = zip(*(altered(A, F.plan.perm, 0.9) for A in problem.dense), strict=True)
    assert fetch(F.floored).tolist() == list(counts)
    assert family == "diagonal" or counts[2] > 0
    x = target.solve(F, b)
    for world in zip(matrices, x, b, strict=True):
        assert_solves(*world)
    assert_logdet(F.logdet(), np.array([*map(np.diag, D)]), dtype)
    assert_close(F.schur(b[:, None])[:, 0, 0], (b * x).sum(axis=1), amplification=10)


def test_a_floor_that_is_not_reached_changes_no_bit(fast_target, family, dtype):
    problem = make_problem(family, dtype, batch=2)
    plain, F = (fast_target.factor(problem.matrix, pivot_floor=t) for t in (None, 1e-6))
    assert_same_bits(*(fast_target.solve(G, problem.rhs()) for G in (F, plain)))
    assert fetch(F.floored).tolist() == fetch(plain.floored).tolist() == [0, 0]


def test_a_world_lost_to_rounding_survives(target):
    stiffness = np.zeros((100, 3, 1, 1))
    stiffness[:, 1, 0, 0] = np.logspace(8, 10, 100)
    stacks = (np.eye(2) + stiffness * np.ones((2, 2))).astype(np.float32)
    F = target.factor(stacks[0], errors="status", pivot_floor=1e-6)
    for stack in stacks:
        x = F.factor_solve(stack, np.ones((3, 2)))
        assert np.isfinite(x).all()
        assert (fetch(F.status).tolist(), fetch(F.floored).tolist()) == ([0, 0, 0], [0, 1, 0])


@pytest.mark.parametrize(("n", "method"), [(30, "dense"), (30, "sparse"), (120, "auto")])
def test_stiff_contacts_overflow_nothing_in_float32(fast_target, rng, n, method):
    """I + c JᵀJ, with fewer contacts than dofs: most pivots are rounding errors alone."""
    J = rng.standard_normal((60, n // 3, n))
    H = np.eye(n) + np.logspace(5, 12, 60)[:, None, None] * (J.swapaxes(1, 2) @ J)
    F = fast_target.factor(H.astype(np.float32), errors="status", pivot_floor=1e-6, method=method)
    assert not fetch(F.status).any()
    assert fetch(F.floored)[30:].all()
    assert np.isfinite(fast_target.solve(F, rng.standard_normal((60, n)))).all()


@pytest.mark.parametrize("value", [0, -1, np.nan, np.inf])
def test_a_bad_diagonal_still_fails(fast_target, family, value):
    problem = make_problem(family, batch=2)
    problem.values[1, problem.slot(5, 5)] = value
    F = fast_target.factor(problem.matrix, pivot_floor=1e-3, errors="status")
    assert fetch(F.status).tolist() == [0, 6]
    with pytest.raises(bs.NotPositiveDefiniteError if value <= 0 else bs.NonFiniteError):
        fast_target.factor(problem.matrix, pivot_floor=1e-3)


@pytest.mark.parametrize("method", ["dense", "sparse"])
def test_zeroing_a_column_hides_no_nan(target, method):
    A = np.array([[1, 0, 0], [2, 1, 0], [0, np.nan, 1]])
    with pytest.raises(bs.NonFiniteError):
        target.factor(A, uplo="L", ordering="natural", method=method, pivot_floor=1e-3)


def test_floored_is_rewritten_in_place_and_follows_masks(target):
    A = bs.CSR((np.ones((2, 8)), [0, 1, 0, 1, 2, 3, 2, 3], [0, 2, 4, 6, 8]))
    F = target.factor(A, pivot_floor=1e-3)
    floored, sound = F.floored, target.put([S.ravel().tolist() * 2] * 2)
    assert (target.holds(floored), floored.dtype) == (True, np.int32)
    assert fetch(floored).tolist() == [2, 2]
    F.refactor(sound, where=target.put([[False, True], [False, False]]))
    assert fetch(floored).tolist() == [1, 2]
    F.refactor(sound)
    assert fetch(floored).tolist() == [0, 0]


def test_threads_change_neither_the_count_nor_a_bit(family, set_threads, rng):
    problem, results = weakened(family, np.float32, rng), []
    for threads in 1, 3:
        set_threads(threads)
        F = bs.factor(problem.matrix, pivot_floor=0.9, errors="status")
        results.append(np.c_[F.solve(problem.rhs()), F.floored])
    assert_same_bits(*results)


@pytest.mark.parametrize("floor", [0, -1e-6, 2, np.nan, True, "1e-6"])
def test_a_bad_floor_is_refused(floor):
    with pytest.raises(
        TypeError if type(floor) in (bool, str) else ValueError, match="pivot_floor"
    ):
        bs.factor(S, pivot_floor=floor)


@pytest.mark.parametrize(("n", "method"), [(3, "dense"), (3, "sparse"), (101, "dense")])
def test_a_pivot_of_exactly_zero_has_its_column_zeroed_too(target, dtype, n, method):
    A, b = np.eye(n, dtype=dtype), np.ones(n, dtype)
    A[:3, :3] = [[1, 1, 0], [1, 1, 0.25], [0, 0.25, 1]]
    F = target.factor(A, pivot_floor=0.5, ordering="natural", method=method)
    stands_for, count, _ = altered(A.astype(np.float64), F.plan.perm, 0.5)
    assert fetch(F.floored) == count == 1
    assert_solves(stands_for, target.solve(F, b), b)


def test_the_advice_for_a_nonsymmetric_matrix_drops_the_floor():
    with pytest.raises(bs.NotSymmetricError, match="'gen', leave out pivot_floor"):
        bs.factor([[4, 1], [2, 3]], pivot_floor=1e-6)
