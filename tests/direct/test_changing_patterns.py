"""`refactor` with a matrix whose entries come and go."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests import patterns
from tests.constraints import MAKERS
from tests.oracles import assert_solves
from tests.problems import SMALL_FAMILIES, family_pattern, make_problem
from tests.storage import STORED_ORDERS
from tests.targets import fetch


def thinned(pattern, rng):
    entries = sp.tril(pattern, format="coo")
    kept = rng.random(entries.nnz) < 0.7
    return patterns.from_edges(pattern.shape[0], entries.row[kept], entries.col[kept])


def touching(pattern, *pairs):
    return patterns.pattern_of(pattern + patterns.from_edges(pattern.shape[0], *pairs))


def assert_holds(target, F, problem):
    problem.assert_solved(target.solve(F, problem.rhs()), problem.rhs())


@pytest.mark.parametrize("assume_a", MAKERS)
@pytest.mark.parametrize("family", [*SMALL_FAMILIES, "supernodal"])
def test_a_part_reuses_the_plan_and_new_entries_replace_it(target, family, assume_a, rng):
    whole, make = family_pattern(family), MAKERS[assume_a]
    F = target.factor(make(whole).matrix, assume_a=assume_a)
    plan, part, n = F.plan, thinned(whole, rng), whole.shape[0]
    F.refactor(make(part).matrix).refactor(make(part, seed=1).values)
    assert F.plan is plan
    assert_holds(target, F, make(part, seed=1))

    grown = touching(part, *rng.integers(n, size=(2, 6)))
    F.refactor(make(grown).matrix).refactor(make(grown, seed=1).values)
    assert (F.plan is plan) == (whole.nnz == n * n)
    assert_holds(target, F, make(grown, seed=1))


@pytest.mark.parametrize("uplo", [None, "L", "U"])
def test_each_matrix_may_come_in_another_stored_order(target, uplo, rng):
    whole = patterns.mesh(3, 4)
    F = target.factor(make_problem(whole).scipy, uplo=uplo)
    for step, store in enumerate([*STORED_ORDERS.values()][:-1]):
        part = thinned(whole, rng)
        problem = make_problem(touching(part, [step], [11]) if step % 2 else part)
        A = store({None: sp.csr_array, "L": sp.tril, "U": sp.triu}[uplo](problem.scipy).tocsr())
        assert_holds(target, F.refactor(A), problem)
        assert_holds(target, F.refactor(2 * A.data), problem.with_values(2 * problem.values))


def test_symmetry_is_still_checked_after_a_matrix_that_was_one_triangle(target):
    F = target.factor(make_problem(patterns.chain(5)).scipy)
    for pattern in patterns.chain(5), patterns.full(5):
        problem = make_problem(pattern)
        triangle = sp.tril(problem.scipy, format="csr")
        assert_holds(target, F.refactor(bs.CSR(triangle, uplo="L")), problem)
        with pytest.raises(bs.NotSymmetricError, match="uplo"):
            F.refactor(triangle)


def test_a_diagonal_entry_that_goes_is_zero(target):
    F = target.factor(sp.csr_array(np.diag([1.0, 2.0, 3.0])), assume_a="pos")
    with pytest.raises(bs.NotPositiveDefiniteError, match="row 1"):
        F.refactor(sp.csr_array(np.diag([1.0, 0.0, 3.0])))


def test_with_a_mask_new_entries_are_refused_and_the_factor_stands(target):
    problem = make_problem(patterns.chain(8), batch=2)
    F, new = target.factor(problem.matrix), make_problem(patterns.band(8, 2), batch=2)
    plan, where = F.plan, target.put([True, True])
    with pytest.raises(ValueError, match="mask"):
        F.refactor(new.matrix, where=where)
    assert F.plan is plan
    assert_holds(target, F, problem)
    assert_holds(target, F.refactor(problem.values), problem)


def test_a_new_plan_forgets_old_failures_and_is_private(target, empty_cache):
    F = target.factor(sp.csr_array(np.diag([1.0, -1.0, 1.0])), errors="status")
    old, problem = F.plan, make_problem(patterns.chain(3))
    assert_holds(target, F.refactor(problem.scipy), problem)
    assert fetch(F.status) == 0
    assert (len(old.blocks), len(F.plan.blocks), bs.cache_info().currsize) == (3, 1, 1)
    assert_holds(target, F.plan.factor(problem.values, device=target.device), problem)


@pytest.mark.parametrize("assume_a", MAKERS)
def test_a_failed_factor_leaves_no_nan_behind_for_the_next_plan(fast_target, assume_a, rng):
    mesh, make = family_pattern("supernodal"), MAKERS[assume_a]
    F = fast_target.factor(make(mesh, batch=2).matrix, assume_a=assume_a, errors="status")
    for _ in range(6):
        problem = make(touching(mesh, *rng.integers(180, size=(2, 2))), batch=2)
        assert_holds(fast_target, F.refactor(problem.matrix), problem)
        assert fetch(F.refactor(np.nan * problem.values).status).all()


def test_a_given_order_is_kept_whatever_it_costs(rng):
    order = rng.permutation(30)
    F = bs.factor(make_problem(patterns.chain(30)).scipy, ordering=order)
    F.refactor(make_problem(patterns.scattered(30, 6, rng)).scipy)
    assert F.plan.perm.tolist() == order.tolist()


def test_a_few_contacts_keep_the_order_and_one_that_returns_keeps_the_plan():
    cloth = patterns.mesh(14, 14)
    first, second = (make_problem(touching(cloth, [node], [node + 2])) for node in (20, 90))
    F = bs.factor(make_problem(cloth).scipy)
    order = F.plan.perm
    plan = F.refactor(first.scipy).refactor(second.scipy).plan
    assert plan.perm.tolist() == order.tolist()
    assert F.refactor(first.scipy).plan is plan


@pytest.mark.parametrize(
    "counts", [[6] * 40, [*range(2, 120, 8), *range(120, 2, -8), *[2] * 10]], ids=["steady", "peak"]
)
def test_the_factor_stays_near_a_fresh_ones_cost_as_contacts_come_and_go(counts, rng):
    cloth = patterns.mesh(18, 18)
    F, b = bs.factor(make_problem(cloth).scipy), rng.standard_normal(324)
    for count in counts:
        A = make_problem(touching(cloth, *rng.integers(324, size=(2, count)))).scipy
        assert_solves(A, F.factor_solve(A, b), b)
        fresh = bs.factor(A)
        assert F.plan.flops < 2 * fresh.plan.flops
        assert F.nbytes < 3 * fresh.nbytes


def test_bodies_that_have_parted_become_separate_blocks_again():
    bodies = patterns.side_by_side(*[patterns.full(6)] * 40)
    F = bs.factor(make_problem(bodies).scipy)
    for body in range(39):
        F.refactor(make_problem(touching(bodies, [6 * body], [6 * body + 6])).scipy)
    assert len(F.plan.blocks) > 20
