"""The plans of a large factor whose contacts change."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from blocksolve.direct.factor import Plan
from blocksolve.direct.plan import DRIFT, grow_plan
from blocksolve.matrix.reading import read_matrix
from tests import patterns
from tests.constraints import MAKERS
from tests.problems import family_pattern, make_problem
from tests.thresholds import lowered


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
    touching = patterns.mesh(10, 10, 10, dofs=3)
    plan, orders = bs.analyze(touching), set()
    for _ in range(15):
        touching = with_contacts(touching, rng.integers(1000, size=(10, 2)))
        plan = grow(plan, touching)
        assert plan.flops <= DRIFT * plan._data.drift.fresh_flops
        orders.add(plan._data.drift.fresh_flops)
    assert 1 < len(orders) < 12
    assert plan.flops <= DRIFT * bs.analyze(touching).flops


def test_an_order_that_wears_slowly_is_replaced_before_it_has_drifted(rng):
    solid = patterns.mesh(10, 10, 10, dofs=3)
    plan = first = bs.analyze(solid, ordering="amd")
    touching = with_contacts(solid, rng.integers(1000, size=(10, 2)))
    worn = [plan := grow(plan, touching) for _ in range(60)]
    assert first.flops < worn[0].flops < DRIFT * first.flops
    assert worn[1]._data.drift.excess == 2 * (worn[0].flops - first.flops)
    assert plan._data.drift.excess == 0
    assert plan.flops <= worn[0].flops


def test_contacts_that_have_gone_leave_no_trace(rng):
    solid = patterns.mesh(10, 10, 10, dofs=3)
    plan = first = bs.analyze(solid, ordering="amd")
    for _ in range(4):
        touching = with_contacts(solid, rng.integers(1000, size=(5, 2)))
        plan = grow(pickle.loads(pickle.dumps(plan)), touching)
    assert plan.perm.tolist() == grow(first, touching).perm.tolist()


def test_a_new_order_is_found_for_the_entries_that_last(rng):
    solid = patterns.mesh(10, 10, 10, dofs=3)
    crowded, *later = (with_contacts(solid, rng.integers(1000, size=(k, 2))) for k in (200, 5, 5))
    plan, clean = bs.analyze(crowded, ordering="amd"), bs.analyze(solid, ordering="amd")
    for touching in later:
        plan = grow(plan, touching)
        assert plan.perm.tolist() == grow(clean, touching).perm.tolist()


def test_a_full_factor_that_keeps_changing_is_dissected(rng):
    pytest.importorskip("pymetis")
    solid = patterns.mesh(10, 10, 10, dofs=3)
    plan = first = bs.analyze(solid)
    for node in range(12):
        plan = grow(plan, with_contacts(solid, [(node, node + 3)]))
    assert plan.flops < first.flops
    assert plan._data.drift.excess < plan.flops / 10  # no further search is near


def test_a_pattern_with_nothing_in_common_gets_its_own_order(rng):
    solid, order = patterns.mesh(10, 10, 10, dofs=3), rng.permutation(3000)
    shuffled = patterns.pattern_of(solid[order][:, order])
    assert grow(bs.analyze(solid), shuffled).flops == bs.analyze(shuffled).flops


@pytest.mark.parametrize("assume_a", MAKERS)
def test_repairs_and_searches_give_right_answers(target, assume_a, rng):
    mesh, make = family_pattern("supernodal"), MAKERS[assume_a]
    with lowered(["repairs"]):
        F = target.factor(make(mesh).matrix, assume_a=assume_a)
        for count in 1, 30, 2:
            pairs = rng.integers(mesh.shape[0], size=(count, 2))
            problem = make(with_contacts(mesh, pairs, dofs=1))
            F.refactor(problem.matrix)
            problem.assert_solved(target.solve(F, problem.rhs()), problem.rhs())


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
