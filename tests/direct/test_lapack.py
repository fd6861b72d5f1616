"""LAPACK's own test of a linear solver (xCHKPO), on each family of kernels and each kind of pivot.

Its types of matrix are the worlds of one batch. Every ratio is free of scale, and must be under 30.
"""

import numpy as np
import pytest

import blocksolve as bs
from blocksolve.analysis.graph.costs import Kernel
from tests import patterns
from tests.constraints import inertia_of
from tests.direct.kinds.test_pivot_floor import altered
from tests.direct.test_failures import status_of, with_negative_pivots
from tests.oracles import EPSILONS, assert_close, assert_solves, scaled_rcond
from tests.problems import Problem, make_problem
from tests.targets import fetch
from tests.thresholds import lowered

COLUMNS = 1, 2, 15
MODES = "pos", "floor", "sym"


def branching(n):
    return patterns.kinematic_tree([(dof - 1) // 2 for dof in range(n)])


def sheet(n):
    return patterns.renumbered(patterns.mesh(5, 5, dofs=2), np.arange(n))


# The pattern of n rows, the method, the thresholds to lower, and the kernels that then take it.
PATHS = {
    "diagonal": (patterns.diagonal, "auto", [], Kernel.DIAGONAL),
    "packed": (patterns.full, "dense", ["chunks", "streams"], Kernel.DENSE),
    "tree": (branching, "sparse", ["chunks", "streams"], Kernel.TREE),
    "supernodal": (sheet, "sparse", ["supernodes", "panels", "pieces"], Kernel.SUPERNODAL),
    "panels": (patterns.full, "dense", ["supernodes", "panels", "pieces"], Kernel.SUPERNODAL),
}


class Path:
    def __init__(self, target, name, mode, dtype):
        self.target, self.mode, self.dtype = target, mode, dtype
        self._make, self._method, _, self._kernel = PATHS[name]
        self.epsilon = float(np.finfo(dtype).eps)
        self.floor = 4 * self.epsilon if mode == "floor" else None

    def patterns(self):
        """LAPACK's sizes; on the executor, which is slow, one that has three panels."""
        for n in (13,) if self.target.machine else (1, 2, 3, 5, 10, 50):
            pattern = self._make(n)
            kernels = bs.analyze(pattern, method=self._method)._data.symbolic.kernel
            assert n < 5 or set(kernels) == {self._kernel}
            yield pattern

    def perm(self, pattern):
        return bs.analyze(pattern, method=self._method).perm

    def factor(self, problem, errors="status"):
        options = {"assume_a": "sym" if self.mode == "sym" else "pos", "pivot_floor": self.floor}
        return self.target.factor(problem.matrix, method=self._method, errors=errors, **options)

    def solutions(self, F, dense, counts):
        """The true x, b and the computed x, for each number of right-hand sides."""
        for columns in counts:
            true = np.random.default_rng(columns).uniform(-1, 1, (*dense.shape[:2], columns))
            b = (dense @ true).astype(self.dtype)
            yield true, b, self.target.solve(F, b)


@pytest.fixture(params=PATHS)
def path(request, target, mode, dtype):
    with lowered(PATHS[request.param][2]):
        bs.set_num_threads(2)
        yield Path(target, request.param, mode, dtype)


def conditioned(pattern, condition, indefinite, rng):
    """A matrix of norm 1. In a full or a diagonal one, the eigenvalues fall geometrically."""
    n = pattern.shape[0]
    if pattern.nnz in (n, n * n):
        spectrum = condition ** -np.linspace(0, 1, n)
        spectrum[1::2] *= -1 if indefinite else 1
        Q = np.linalg.qr(rng.standard_normal((n, n))).Q if pattern.nnz > n else np.eye(n)
        A = Q * spectrum @ Q.T
        return (A + A.T) / 2
    A = make_problem(pattern, seed=rng.integers(2**31)).dense
    spectrum = np.linalg.eigvalsh(A)
    spectrum -= (shift := spectrum[n // 2 if indefinite else 0])
    A -= (shift - abs(spectrum).max() / (condition - 1)) * np.eye(n)
    return A / np.linalg.norm(A, 2)


def as_problem(pattern, dense, dtype):
    return Problem(pattern, dense[:, *pattern.tocoo().coords].astype(dtype, order="C"))


@pytest.mark.parametrize("mode", MODES)
def test_the_ratios_hold_at_any_condition_and_scale(path, rng):
    worst, small = 0.1 / path.epsilon, float(np.finfo(path.dtype).tiny) / path.epsilon / 4
    types = [(2, 1), (2, small), (2, 1 / small), (worst**0.5, 1), (worst, 1)]
    indefinite = path.mode == "sym"
    for pattern in path.patterns():
        worlds = [scale * conditioned(pattern, c, indefinite, rng) for c, scale in types]
        problem = as_problem(pattern, np.array(worlds), path.dtype)
        F, dense = path.factor(problem), problem.dense
        assert not fetch(F.status).any()
        unaltered = fetch(F.floored) == 0
        assert indefinite or unaltered[:3].all()
        for true, b, x in path.solutions(F, dense, COLUMNS):
            for world, A in enumerate(dense):
                if indefinite and not unaltered[world] and np.isnan(x[world]).all(axis=0).any():
                    assert types[world][0] == worst  # refinement cannot undo the perturbation
                    continue
                assert_solves(A, x[world], b[world])
                assert_close(x[world], true[world], np.linalg.cond(A / types[world][1]))

        counts, expected = np.array(F.inertia), np.array(inertia_of(dense))
        np.testing.assert_array_equal(counts[:, unaltered], expected[:, unaltered])
        for A, rcond, (_, scale) in zip(
            [] if indefinite else dense, F.rcond(), types, strict=False
        ):
            assert 1 / EPSILONS < rcond / scaled_rcond(A / scale) < EPSILONS


@pytest.mark.parametrize("mode", MODES)
def test_the_first_a_middle_or_the_last_pivot_is_bad(path):
    """In worlds 1-3 it is negative, in 4-6 its row and column are zero, and in 7-9 it is NaN."""
    for pattern in path.patterns():
        n, perm = pattern.shape[0], path.perm(pattern)
        rows = perm[[0, n // 2, -1]].tolist()
        sound = make_problem(pattern, path.dtype, 10)
        dense = with_negative_pivots(sound, perm, [None, *rows, *[None] * 6]).dense
        for world, row in enumerate(rows):
            dense[4 + world, row] = dense[4 + world, :, row] = 0
            dense[7 + world, row, row] = np.nan
        problem = as_problem(pattern, dense, path.dtype)

        negative = [None] * 3 if path.mode != "pos" else rows
        if path.mode == "floor":  # it needs a positive diagonal
            negative = [row if dense[1 + k, row, row] <= 0 else None for k, row in enumerate(rows)]
        failed = [None, *negative, *([None] * 3 if path.mode == "sym" else rows), *rows]
        F = path.factor(problem)
        status, expected = fetch(F.status), np.array(status_of(failed))
        if path.mode == "sym" and pattern.nnz == n * n:  # an exchange may have moved the NaN
            status, expected = status > 0, expected > 0
        np.testing.assert_array_equal(status, expected)
        for _, b, x in path.solutions(F, np.nan_to_num(dense), [2]):
            for world, A in enumerate(dense):
                if failed[world] is not None:
                    assert np.isnan(x[world]).all()
                elif not b[world].any():
                    assert not x[world].any()
                elif path.mode == "floor":
                    stands_for, count, _ = altered(A, perm, path.floor)
                    assert fetch(F.floored)[world] == count
                    assert_solves(stands_for, x[world], b[world])
                else:
                    assert_solves(A, x[world], b[world])

    if path.mode != "sym":
        with pytest.raises(bs.NotPositiveDefiniteError) as caught:
            path.factor(problem.with_values(problem.values[[0, 0, 5]]), "raise")
        assert (caught.value.world, caught.value.row) == (2, rows[1])
