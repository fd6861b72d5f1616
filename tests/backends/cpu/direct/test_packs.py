"""Runs of every length reach their lanes, and pushed and pulled updates add up."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from blocksolve.backends.cpu.direct.packed.columns import PLACE, PULLS, PUSHES
from tests import patterns
from tests.problems import make_problem

WORLDS = 19  # whole packs and a part of one, in both types


@pytest.mark.parametrize("copies", [1, 3])
def test_blocks_of_every_size_along_the_diagonal(dtype, copies):
    blocks = [patterns.full(size) for size in range(2, 12)] * copies
    problem = make_problem(patterns.side_by_side(*blocks), dtype, WORLDS)
    whole = problem.matrix
    kept = whole.indices <= np.repeat(np.arange(problem.n), np.diff(whole.indptr))
    lower = sp.tril(problem.pattern, format="csr")
    for A in whole, bs.CSR((problem.values[:, kept], lower.indices, lower.indptr), uplo="L"):
        for b in problem.rhs(), problem.rhs(2):
            problem.assert_solved(bs.solve(A, b), b)


def test_each_entry_is_compared_with_its_mirror(dtype):
    """World k has the k-th entry above the diagonal spoiled, and the last world has none."""
    rows, columns = np.triu_indices(11, 1)
    stack = make_problem(patterns.full(11), dtype, len(rows) + 1).dense.copy()
    stack[np.arange(len(rows)), rows, columns] += 1
    status = bs.factor(stack, errors="status").status
    assert status.tolist() == [*(columns + 1), 0]


def test_a_factor_with_columns_of_every_role(dtype):
    """Bands are pulled, until they meet in a full corner."""
    band = sp.kron(patterns.chain(4), patterns.full(4))
    limb = patterns.kinematic_tree([-1, 0, 1, 2, 3])
    pattern = patterns.side_by_side(band, limb[::-1, ::-1], patterns.band(9, 2)).tolil()
    pattern[-1, :] = pattern[:, -1] = 1
    problem = make_problem(patterns.pattern_of(pattern), dtype, WORLDS)
    F = bs.factor(problem.matrix, ordering="natural", method="sparse")
    roles = set(F._workspace.factorization._parts[0]._method.roles.tolist())
    assert {(bool(role & PUSHES), role & PLACE) for role in roles} == {
        (pushes, place) for pushes in (False, True) for place in range(4)
    }
    assert any(role & PULLS and role & PUSHES for role in roles)
    b = problem.rhs()
    problem.assert_solved(F.solve(b), b)
