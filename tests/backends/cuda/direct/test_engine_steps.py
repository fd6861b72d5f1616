"""Masks, pivot floors, indefinite systems and Schur complements: in graphs, and by the launch."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests import patterns
from tests.backends.cuda.checking import capture, orders_of, step_launches
from tests.oracles import assert_close, assert_same_bits
from tests.problems import family_pattern, make_problem
from tests.targets import fetch

WORLDS = 3


@pytest.fixture(scope="module")
def every_family():
    """Two blocks for each family of kernels, so that a mask can part them."""
    blocks = [family_pattern(name) for name in ("packed", "tree")] * 2
    blocks += [patterns.diagonal(2), patterns.full(3), patterns.full(3), patterns.full(40)]
    blocks += [family_pattern("supernodal"), family_pattern("large_dense")]
    return patterns.shuffled(patterns.side_by_side(*blocks))


def rows_of(mask, plan):
    """A bool for each row of each world."""
    return mask[:, plan.block_of_row] if mask.ndim == 2 else mask[:, None]


def with_signs(problem, signs):
    """A dominant diagonal of any signs needs no exchange of rows, and gives the inertia."""
    values = problem.values.copy()
    values[..., [problem.slot(row, row) for row in range(problem.n)]] *= signs
    return problem.with_values(values)


@pytest.mark.parametrize("by_block", [False, True])
def test_a_graph_follows_its_masks_as_they_change(cuda_target, every_family, by_block, rng):
    problem, put = make_problem(every_family, "float32", WORLDS), cuda_target.put
    F, b = cuda_target.factor(problem.matrix, errors="status"), problem.rhs()
    exact = cuda_target.solve(F, b)
    first = rng.random((WORLDS, len(F.plan.blocks))) < 0.5 if by_block else np.arange(WORLDS) == 1
    values, force, x, changed, where = map(put, (problem.values, b, b, first, first))
    graph = capture(
        cuda_target.xp, lambda: F.refactor(values, where=changed).solve(force, out=x, where=where)
    )

    scale = np.ones_like(b)
    for mask, solved, factor in (first, first | True, 4), (~first, first, 16), (first, ~first, 64):
        rows = np.broadcast_to(rows_of(mask, F.plan), b.shape)
        scale[rows] = factor
        poisoned = np.where(rows[:, problem.pattern.indices], factor * problem.values, np.nan)
        for array, contents in (values, poisoned), (changed, mask), (where, solved), (x, b):
            cuda_target.overwrite(array, contents)
        graph.launch()
        assert_same_bits(fetch(x), np.where(rows_of(solved, F.plan), exact / scale, b))
        assert not fetch(F.status).any()


def test_a_meshs_own_graphs_follow_each_new_mask(cuda_target):
    problem = make_problem("supernodal", batch=2)
    F, b = cuda_target.factor(problem.matrix, errors="status"), problem.rhs()
    exact, scale = cuda_target.solve(F, b), np.ones((2, 1))
    for mask, factor in ([True, False], 4), ([False, True], 16), (None, 64):
        where = mask and cuda_target.put(mask)
        scale[mask or ...] = factor
        x = F.refactor(factor * problem.values, where=where).solve(cuda_target.put(b), where=where)
        assert_same_bits(fetch(x), np.where(np.c_[mask or [True] * 2], exact / scale, 0))


def test_floors_are_counted_as_on_the_cpu_in_any_order_of_threads(cuda_target, every_family):
    problem = make_problem(every_family, batch=2)
    hurt = with_signs(problem, np.where(np.arange(problem.n) % 9, 1, [[1], [1e-5]]))
    options, b = {"pivot_floor": 0.01, "errors": "status"}, problem.rhs()
    F, reference = cuda_target.factor(hurt.matrix, **options), bs.factor(hurt.matrix, **options)
    assert reference.floored[0] == 0 < reference.floored[1]
    for _ in orders_of(cuda_target):
        x = fetch(F.factor_solve(hurt.values, cuda_target.put(b)))
        assert fetch(F.floored).tolist() == reference.floored.tolist()
        assert_close(x, reference.solve(b), amplification=1e6)


def test_an_indefinite_step_is_captured(cuda_target, every_family, rng):
    signs = rng.choice([-1, 1], every_family.shape[0])
    old, new = (with_signs(make_problem(every_family, batch=2, seed=s), signs) for s in (0, 1))
    F, b = cuda_target.factor(old.matrix, assume_a="sym", errors="status", refine=2), new.rhs()
    values, x = cuda_target.put(old.values), cuda_target.put(b)
    F.solve(x, out=x)
    graph = capture(cuda_target.xp, lambda: F.factor_solve(values, x, out=x))
    cuda_target.overwrite(values, new.values)
    cuda_target.overwrite(x, b)
    graph.launch()
    new.assert_solved(fetch(x), b)
    assert F.inertia[1].tolist() == [np.sum(signs < 0)] * 2
    assert_close(F.logdet(), np.linalg.slogdet(new.dense).logabsdet)


def test_a_replay_marks_only_the_world_whose_constraints_contradict(cuda_target, dtype):
    redundant = np.array([[2, 0, 1, 1], [0, 3, 1, 1], [1, 1, 0, 0], [1, 1, 0, 0]], dtype)
    F = cuda_target.factor(np.stack([redundant] * 11), assume_a="sym", errors="status")
    b = redundant @ np.ones((11, 4, 3), dtype)
    x = cuda_target.put(b)
    F.solve(x, out=x)
    graph = capture(cuda_target.xp, lambda: F.solve(x, out=x))
    for world in 2, 10:
        cuda_target.overwrite(x, b + (np.arange(b.size).reshape(b.shape) == 12 * world + 10))
        graph.launch()
        assert np.isnan(fetch(x)).all(axis=1).any(axis=1).nonzero()[0].tolist() == [world]
        assert_close(np.delete(redundant @ fetch(x), world, 0), b[1:])


@pytest.mark.parametrize("assume_a", ["pos", "sym"])
def test_schur_is_captured(cuda_target, every_family, assume_a, rng):
    problem = make_problem(every_family if assume_a == "pos" else "tree")
    F = cuda_target.factor(problem.matrix, assume_a=assume_a, errors="status")
    columns = np.r_[rng.integers(0, problem.n, 40), 1, 1, np.arange(problem.n)]  # with duplicates
    structure, shape = (columns, np.r_[0:42:6, len(columns), len(columns)]), (8, problem.n)
    J = bs.CSR((np.zeros(len(columns)), *structure), shape).to("cuda")
    out = F.schur(J)
    graph = capture(cuda_target.xp, lambda: F.schur(J, out=out))
    data = rng.standard_normal(len(columns))
    cuda_target.overwrite(J.data, data)
    graph.launch()
    dense = sp.csr_array((data, *structure), shape).toarray()
    assert_close(fetch(out), dense @ np.linalg.solve(problem.dense, dense.T))
    assert_same_bits(fetch(out), fetch(out).T)


def test_part_of_the_pattern_leaves_an_earlier_graph_valid(cuda_target):
    problem = make_problem("supernodal")
    F, b = cuda_target.factor(problem.matrix, errors="status"), problem.rhs()
    values, x = cuda_target.put(problem.values), cuda_target.put(b)
    plan, graph = F.plan, capture(cuda_target.xp, lambda: F.factor_solve(values, x, out=x))
    diagonal = problem.scipy.diagonal()
    assert_close(cuda_target.solve(F.refactor(sp.diags_array(diagonal)), b), b / diagonal)
    assert F.plan is plan
    graph.launch()
    problem.assert_solved(fetch(x), b)


def test_a_mesh_takes_more_columns_in_a_capture_than_it_has_room_for(cuda_target):
    problem = make_problem("supernodal")
    F, b = cuda_target.factor(problem.matrix, errors="status"), problem.rhs(3)
    cuda_target.solve(F, b[:, :2])
    values, x = cuda_target.put(problem.values), cuda_target.put(b)
    graph = capture(cuda_target.xp, lambda: F.factor_solve(values, x, out=x))
    expected = cuda_target.solve(F, b)
    graph.launch()
    assert_same_bits(fetch(x), expected)
    problem.assert_solved(expected, b)


@pytest.mark.parametrize("pivot_floor", [None, 1e-6])
def test_the_launches_of_a_humanoids_steps(machine, pivot_floor):
    import cupy

    problem = make_problem("tree", "float32", WORLDS)
    F = bs.factor(problem.matrix, device="cuda", errors="status", pivot_floor=pivot_floor)
    step = ["run_staged_trees", "settle"]
    assert [launch.kernel for launch in step_launches(machine, F, problem)] == step
    values, x, mask = map(cupy.asarray, (problem.values, problem.rhs(), np.arange(WORLDS) > 0))
    J = bs.CSR(np.eye(2, problem.n, dtype=np.float32)).to("cuda")
    out, traffic = F.schur(J), (machine.allocations, machine.uploads, machine.downloads)
    for call, kernels in (
        (lambda: F.refactor(values, where=mask), ["check_mirrors", *step]),
        (lambda: F.solve(x, out=x, where=mask), step),
        (lambda: F.schur(J, out=out), ["spread", "mix", *step, *step, "gram"]),
    ):
        machine.launches.clear()
        call()
        assert [launch.kernel for launch in machine.launches] == kernels
    assert (machine.allocations, machine.uploads, machine.downloads) == traffic


def test_one_mesh_takes_masks_by_world_and_by_block_in_turn(cuda_target):
    pattern = patterns.side_by_side(*[family_pattern("large_dense")] * 2)
    problem = make_problem(pattern, "float32", batch=2)
    F, b = cuda_target.factor(problem.matrix, errors="status"), problem.rhs()
    exact = F.solve(b)
    for mask in np.array([True, False]), np.array([[False, True], [True, False]]):
        x = F.solve(b, where=cuda_target.put(mask))
        assert_same_bits(x, np.where(rows_of(mask, F.plan), exact, 0))


@pytest.mark.parametrize("columns", [1, 3])
def test_refinement_judges_a_world_by_its_own_rows_alone(cuda_target, columns):
    problem = with_signs(make_problem(patterns.full(5), batch=3), [1, -1, 1, -1, 1])
    F, b = cuda_target.factor(problem.matrix, assume_a="sym", errors="status"), problem.rhs(columns)
    exact = F.solve(b)
    b[1] = np.nan  # in the same warp as its neighbours
    x = F.solve(b)
    assert np.isnan(x[1]).all()
    assert_same_bits(x[::2], exact[::2])
