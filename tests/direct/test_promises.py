"""Same calls, same bits; inputs never change; units do not matter."""

import hashlib

import numpy as np
import pytest

import blocksolve as bs
from tests import patterns
from tests.cuda_host import ORDERS
from tests.environment import run_python
from tests.oracles import assert_close, assert_same_bits
from tests.problems import SMALL_FAMILIES, make_problem
from tests.storage import STORED_ORDERS
from tests.targets import fetch, open_target


def results(target, problem, **options):
    F = target.factor(problem.matrix, **options)
    solutions = [target.solve(F, problem.rhs(columns)) for columns in (None, 2, 40)]
    fused = F.factor_solve(problem.values, problem.rhs())
    return np.concatenate([*solutions, fused, F.logdet(), F.rcond()], axis=None)


def digest(name):
    """All the bits of one problem's results, for comparison between processes."""
    problem = make_problem(patterns.mesh(12, 12, 12, dofs=3), np.float32)
    with open_target(name) as target:
        return hashlib.sha256(results(target, problem)).hexdigest()


@pytest.mark.parametrize("batch", [None, 2, 37])
def test_the_thread_count_changes_no_bit(family, dtype, batch, set_threads):
    problem = make_problem(family, dtype, batch)
    with open_target("cpu") as cpu:
        set_threads(1)
        expected = results(cpu, problem)
        for threads in 2, 3, 8:
            set_threads(threads)
            assert_same_bits(results(cpu, problem), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: patterns.mesh(9, 9, 9, dofs=3),
        lambda: patterns.mesh(90, 90),
        lambda: patterns.full(600),
    ],
    ids=["solid", "sheet", "dense"],
)
def test_threads_that_share_one_block_change_no_bit(make, dtype, set_threads):
    problem = make_problem(make(), dtype)
    F, b = bs.factor(problem.matrix), problem.rhs()
    set_threads(1)
    expected = F.factor_solve(problem.values, b)
    problem.assert_solved(expected, b)
    for threads in [2, 3, 5, 16] * 3:
        set_threads(threads)
        assert_same_bits(F.factor_solve(problem.values, b), expected)


def test_the_order_of_a_gpus_threads_changes_no_bit(family):
    problem, solutions = make_problem(family, np.float32, 2), []
    for order in ORDERS:
        with open_target("executor") as executor:
            executor.machine.order = order
            F = executor.factor(problem.matrix, errors="status")
            solutions.append(executor.solve(F, problem.rhs(2)))
    for x in solutions[1:]:
        assert_same_bits(x, solutions[0])


def test_another_process_gets_the_same_bits(fast_target):
    name = "cpu" if fast_target.device == "cpu" else "gpu"
    script = f"from {__name__} import digest; print(digest({name!r}))"
    assert run_python(script, BLOCKSOLVE_NUM_THREADS="3") == digest(name)


@pytest.mark.parametrize("columns", [None, 4])
def test_a_world_is_unaware_of_its_place_and_its_neighbours(target, family, dtype, columns):
    batch = 3 if target.machine and family not in SMALL_FAMILIES else 35
    problem, others = (make_problem(family, dtype, batch, seed) for seed in (1, 2))
    F, b = target.factor(problem.matrix, errors="status"), problem.rhs(columns)
    expected = F.factor_solve(problem.values, b)
    moved = F.factor_solve(np.roll(problem.values, 1, axis=0), np.roll(b, 1, axis=0))
    assert_same_bits(moved, np.roll(expected, 1, axis=0))
    others.values[1] = problem.values[1]
    assert_same_bits(F.factor_solve(others.values, b)[1], expected[1])


def test_the_cache_changes_no_bit(target, empty_cache):
    problem = make_problem(patterns.mesh(5, 6))
    missed = results(target, problem)
    results(target, make_problem(problem.pattern, np.float32, 9))
    assert_same_bits(results(target, problem), missed)


def test_values_and_right_hand_sides_are_never_changed(target, family):
    problem = make_problem(family, batch=2)
    values, b = target.put(problem.values), target.put(problem.rhs(2))
    F = bs.factor(problem.matrix.with_values(values))
    F.refactor(values).solve(b)
    F.factor_solve(values, b)
    assert_same_bits(fetch(values), problem.values)
    assert_same_bits(fetch(b), problem.rhs(2))


@pytest.mark.parametrize("order", [name for name in STORED_ORDERS if name != "dense"])
def test_a_scipy_matrix_is_never_changed(target, order):
    problem = make_problem(patterns.mesh(3, 4, dofs=2))
    A, twin = (STORED_ORDERS[order](problem.scipy) for _ in range(2))
    target.factor(A).factor_solve(A, problem.rhs())
    with pytest.raises(bs.NotPositiveDefiniteError):
        target.factor(A).refactor(-A.data)
    for name in ("data", "row", "col") if order == "coo" else ("data", "indices", "indptr"):
        assert_same_bits(getattr(A, name), getattr(twin, name))
        assert getattr(A, name).flags.writeable


def test_a_factor_is_a_snapshot(target, family):
    problem = make_problem(family)
    values, b = target.put(problem.values), problem.rhs()
    F = bs.factor(problem.matrix.with_values(values))
    before = target.solve(F, b), F.logdet(), F.rcond()
    target.overwrite(values, np.full(values.shape, np.nan))
    np.testing.assert_equal((target.solve(F, b), F.logdet(), F.rcond()), before)


def test_a_solution_is_not_overwritten_by_the_next(target):
    problem = make_problem("tree")
    F, b = target.factor(problem.matrix), problem.rhs()
    first = F.solve(target.put(b))
    F.solve(target.put(2 * b))
    problem.assert_solved(fetch(first), b)


@pytest.mark.parametrize("direction", [-1, 1])
def test_scaling_the_system_only_scales_the_solution(target, family, dtype, direction):
    problem = make_problem(family, dtype)
    scale = dtype.type(1e25 if dtype == np.float32 else 1e250) ** direction
    F, b = target.factor(problem.matrix), problem.rhs()
    scaled = target.factor(problem.with_values(scale * problem.values).matrix)
    x, condition = target.solve(F, b), np.linalg.cond(problem.dense)
    assert_close(target.solve(scaled, b) * scale, x, condition)
    assert_close(target.solve(scaled, b * scale), x, condition)
    assert_close(target.solve(F, b * scale) / scale, x, condition)
    assert_close(np.array(scaled.rcond(), dtype), F.rcond(), condition)


@pytest.mark.parametrize("scale", [1e-250, 1e250])
def test_scaling_hides_no_fault(target, scale):
    with pytest.raises(bs.NotSymmetricError):
        target.factor(scale * np.array([[4, 1], [1.001, 3]]))
    with pytest.raises(bs.NotPositiveDefiniteError):
        target.factor(scale * np.array([[1, 2], [2, 3.999]]))
