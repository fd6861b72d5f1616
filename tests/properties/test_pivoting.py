"""Random patterns with zero diagonals and wild units, against LAPACK, as old pivots vanish."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests.environment import THOROUGH
from tests.oracles import assert_close, assert_not_silent, assert_solves
from tests.targets import fetch
from tests.thresholds import lowered

SEEDS = range(400 if THOROUGH else 12)
STEPS, MOST_CONDITION = 4, {"float32": 1e3, "float64": 1e8}


def draw_matrices(rng, symmetric, dtype):
    """A pattern, and regular matrices on it whose large entries lie along different matchings."""
    n = int(rng.choice([3, 6, 11, 24, 50, 110]))
    orders = [rng.permutation(n) for _ in range(STEPS)]
    if symmetric:  # a matching is made of pairs, and of some diagonal entries
        for order in orders:
            pairs = order[: 2 * rng.integers(n // 4, n // 2 + 1)].reshape(-1, 2).copy()
            order[:] = np.arange(n)
            order[pairs] = pairs[:, ::-1]
    stored = rng.random((n, n)) < rng.choice([0, 1, 3]) / n
    for order in orders:
        stored[np.arange(n), order] = True
    stored |= stored.T & symmetric
    matrices = []
    for order in orders:
        A = rng.standard_normal((n, n)) * stored * (rng.random((n, n)) < rng.choice([0, 0.5]))
        A[np.arange(n), order] = rng.uniform(1, 3, n) * rng.choice([-1, 1], n)
        A = np.tril(A) + np.tril(A, -1).T if symmetric else A
        if np.linalg.cond(A) < MOST_CONDITION[dtype.name]:
            matrices.append(A)
    return np.nonzero(stored), matrices


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("assume_a", ["sym", "gen"])
def test_one_factor_follows_matrices_that_share_no_pivots(fast_target, dtype, assume_a, seed):
    rng, symmetric, F = np.random.default_rng(seed), assume_a == "sym", None
    entries, matrices = draw_matrices(rng, symmetric, dtype)
    decades = rng.choice([0, 0.3, 0.6]) * np.finfo(dtype).precision
    with lowered(["supernodes", "panels"] * (seed % 2)):
        for plain in matrices:
            rows = 2.0 ** np.rint(3.3 * rng.uniform(-decades, decades, len(plain)))
            columns = rows if symmetric else rng.permutation(rows)
            dense = (rows[:, None] * plain * columns).astype(dtype)
            A = sp.coo_array((dense[entries], entries), shape=dense.shape)
            F = F.refactor(A.data) if F else fast_target.factor(A, assume_a=assume_a)

            plain = dense / rows[:, None] / columns
            b, condition = rng.standard_normal(len(plain)).astype(dtype), np.linalg.cond(plain)
            for transpose, left, right in (False, rows, columns), (True, columns, rows):
                given = (left * b).astype(dtype)
                x = fetch(F.solve(fast_target.put(given), transpose=transpose))
                assert_solves(dense.T if transpose else dense, x, given)
                expected = np.linalg.solve(plain.T if transpose else plain, b)
                assert_close((x * right).astype(dtype), expected, amplification=10 * condition)
            logdet = np.linalg.slogdet(plain).logabsdet + np.log(rows * columns).sum()
            assert abs(F.logdet() - logdet) < len(plain) * np.finfo(dtype).eps ** 0.5
            if symmetric:
                eigenvalues = np.linalg.eigvalsh(plain)
                assert F.inertia == ((eigenvalues > 0).sum(), (eigenvalues < 0).sum())


@pytest.mark.parametrize("seed", SEEDS)
def test_small_integers_cancel(seed):
    """Exact cancellation sends a matrix on from a matching to threshold pivoting."""

    rng, n = np.random.default_rng(seed), 30
    for _ in range(4):
        A = rng.integers(-2, 3, (n, n)) * (rng.random((n, n)) < 3 / n)
        A[np.arange(n), rng.permutation(n)] = 1
        A[0] = A[1] + A[2]
        A[0, rng.integers(n)] += rng.integers(2)
        if np.linalg.cond(A) < MOST_CONDITION["float64"]:
            assert_solves(A, bs.solve(sp.csr_array(A, dtype=float), np.ones(n)), np.ones(n))
        else:
            assert_not_silent(bs.factor, sp.csr_array(A, dtype=float))
