"""The plans of a large factor whose contacts change."""

import numpy as np
import scipy.sparse as sp

import blocksolve as bs
from blocksolve.direct.factor import Plan
from blocksolve.direct.plan import DRIFT, grow_plan
from blocksolve.matrix.reading import read_matrix
from tests import patterns
from tests.problems import make_problem


def with_contacts(pattern, pairs, dofs=3):
    nodes = pattern.shape[0] // dofs
    contacts = sp.coo_array((np.ones(len(pairs)), tuple(np.transpose(pairs))), (nodes, nodes))
    return patterns.pattern_of(pattern + sp.kron(contacts + contacts.T, np.ones((dofs, dofs))))


def grow(plan, matrix):
    pattern = read_matrix(matrix).pattern
    return Plan(grow_plan(plan._data, pattern, plan._data.compare(pattern)))


def test_a_repaired_order_costs_less_than_the_old_one(rng):
    solid = patterns.mesh(10, 10, 10, dofs=3)
    plan, touching = bs.analyze(solid), with_contacts(solid, rng.integers(1000, size=(10, 2)))
    grown = grow(plan, touching)
    assert grown.flops == bs.analyze(touching, ordering=grown.perm).flops
    assert grown.flops < bs.analyze(touching, ordering=plan.perm).flops
    assert grown._data.drift.fresh_flops == plan.flops  # no new order was needed


def test_an_order_is_replaced_before_it_drifts_far(rng):
    solid = patterns.mesh(10, 10, 10, dofs=3)
    plan, orders = bs.analyze(solid), set()
    for _ in range(25):
        plan = grow(plan, with_contacts(solid, rng.integers(1000, size=(10, 2))))
        assert plan.flops <= DRIFT * plan._data.drift.fresh_flops
        orders.add(plan._data.drift.fresh_flops)
    assert 1 < len(orders) < 12


def test_an_order_that_wears_slowly_is_replaced_before_it_has_drifted(rng):
    solid = patterns.mesh(10, 10, 10, dofs=3)
    plan = first = bs.analyze(solid)
    touching = with_contacts(solid, rng.integers(1000, size=(10, 2)))
    worn = [plan := grow(plan, touching) for _ in range(60)]
    assert first.flops < worn[0].flops < DRIFT * first.flops
    assert worn[1]._data.drift.excess == 2 * (worn[0].flops - first.flops)
    assert plan._data.drift.excess == 0
    assert plan.flops <= worn[0].flops


def test_an_order_does_not_outlive_the_contacts_that_shaped_it(rng):
    sheet, pairs = patterns.mesh(50, 50), rng.integers(2500, size=(400, 2))
    plan = bs.analyze(sheet)
    for step, count in enumerate([400, 200, 50, 5]):
        touching = with_contacts(sheet, [*pairs[:count], (100 * step, 100 * step + 2)], dofs=1)
        plan = grow(plan, touching)
        assert plan.flops <= DRIFT * bs.analyze(touching).flops


def test_large_bodies_meet_and_part(rng):
    bodies = patterns.side_by_side(*[patterns.mesh(9, 9, 9, dofs=3)] * 2, patterns.diagonal(3))
    F = bs.factor(make_problem(bodies).matrix)
    for pairs, blocks in ([(5, 900), (70, 1400)], 4), ([(3, 1458)], 2), ([(0, 700)], 5):
        problem = make_problem(with_contacts(bodies, pairs))
        problem.assert_solved(F.refactor(problem.matrix).solve(problem.rhs()), problem.rhs())
        assert len(F.plan.blocks) == blocks
