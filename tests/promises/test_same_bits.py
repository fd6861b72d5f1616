"""Promise 3: same calls, same bits. Other processes are in `test_processes.py`."""

import contextlib
import platform
import sys

import numpy as np
import pytest

import blocksolve as bs
from blocksolve.backends.cpu.host import FloatMode, get_float_mode, set_float_mode
from tests import patterns
from tests.cuda_host import ORDERS
from tests.oracles import assert_same_bits
from tests.problems import SMALL_FAMILIES, make_problem
from tests.promises.jobs import LARGE, SMALL, make_job
from tests.targets import open_target


def results(target, problem, **options):
    F = target.factor(problem.matrix, **options)
    solutions = [target.solve(F, problem.rhs(columns)) for columns in (None, 2, 40)]
    fused = F.factor_solve(problem.values, problem.rhs())
    return np.concatenate([*solutions, fused, F.logdet(), F.rcond()], axis=None)


def test_the_thread_count_changes_no_bit_of_any_step(name, set_threads):
    with open_target("cpu") as cpu:
        job = make_job(name, cpu, pattern=SMALL if name == "dense hessian" else LARGE)
        set_threads(1)
        expected = job.run(cpu)
        for threads in 2, 3, 8:
            set_threads(threads)
            assert_same_bits(job.run(cpu), expected)


# Bits of x86's MXCSR, which is the last int32 of glibc's `fenv_t`. The lowest six are only flags.
MODES, MXCSR = {"flush to zero": 0x8040, "round up": 0x4000}, 7


def control_bits():
    get_float_mode(mode := FloatMode())
    return np.frombuffer(mode, np.int32)[MXCSR] >> 6


@contextlib.contextmanager
def float_mode(name):
    get_float_mode(before := FloatMode())
    changed = FloatMode(*before)
    np.frombuffer(changed, np.int32)[MXCSR] |= MODES[name]
    set_float_mode(changed)
    try:
        yield
    finally:
        set_float_mode(before)


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs MXCSR")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["sequence", "pool"])
def test_nor_does_it_in_another_librarys_floating_point_mode(kind, mode, set_threads):
    problem = make_problem("tree", batch=4096)
    A, b = problem.matrix, 1e-308 * problem.rhs()
    call = bs.factor(A, errors="status").solve if kind == "sequence" else A.__matmul__
    set_threads(1)
    usual = call(b)
    with float_mode(mode):
        expected, bits = call(b), control_bits()
    assert expected.tobytes() != usual.tobytes()
    for threads in 2, 3, 5, 2, 3, 5:  # the pool's threads start in one mode, and serve both
        set_threads(threads)
        with float_mode(mode):
            x = call(b)
            assert control_bits() == bits
        assert_same_bits(x, expected)
        assert_same_bits(call(b), usual)


def test_in_no_step_is_a_world_aware_of_its_place_or_its_neighbours(target, name):
    job = make_job(name, target, worlds=3 if target.machine else 19)
    expected = job.run(target)
    moved = [np.roll(array, 1, axis=0) for array in job.inputs]
    for array in moved:
        array[0], array[2] = np.nan, 1e30 * array[2]
    assert_same_bits(job.run(target, *moved)[1], expected[0])
    assert_same_bits(job.run(target), expected)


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
