"""Memory stays flat over long runs: of steps, of changing patterns, and of short-lived threads."""

import contextlib
import gc
import mmap
import sys
import tracemalloc
from pathlib import Path
from threading import Thread

import numpy as np
import pytest

import blocksolve as bs
from tests import patterns
from tests.environment import THOROUGH
from tests.problems import B, S, make_problem
from tests.promises.jobs import make_job

# What the interpreter's own caches may gain. A leak gains an object at each step.
SPARE_OBJECTS, SPARE_BYTES = 30, 2**20
# Python keeps up to 4,096 of the names that compiled code looks up, and each is a new string.
clear_caches = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache


@pytest.fixture(autouse=True)
def quick_collections():
    """To walk all that Numba has made would take a second each time."""
    gc.freeze()
    yield
    gc.unfreeze()


def objects_and_bytes():
    clear_caches()
    gc.collect()
    statm = Path("/proc/self/statm")
    resident = int(statm.read_text().split()[1]) * mmap.PAGESIZE if statm.exists() else 0
    return np.array([sys.getallocatedblocks(), resident])


def assert_flat(step, steps):
    """A leak grows in every quarter of a run. Anything else that the process does, in few."""
    levels = []
    for _ in range(4):
        for _ in range(steps // 4):
            step()
        levels.append(objects_and_bytes())
    assert np.all(np.diff(levels, axis=0).min(axis=0) < (SPARE_OBJECTS, SPARE_BYTES))


def test_over_100_000_steps_of_a_factor(fast_target):
    problem = make_problem("tree", batch=4)
    F = fast_target.factor(problem.matrix, errors="status")
    values, b, x = map(fast_target.put, (problem.values, problem.rhs(), problem.rhs()))
    assert_flat(lambda: F.factor_solve(values, b, out=x), 100_000)


def test_over_steps_of_every_kind(fast_target, name):
    job = make_job(name, fast_target)
    inputs = [fast_target.put(array) for array in job.inputs]
    assert_flat(lambda: job.step(*inputs), 100_000 if THOROUGH else 6 * SPARE_OBJECTS)


def test_over_steps_that_are_shared_among_threads(set_threads):
    set_threads(2)
    problem = make_problem("tree", batch=64)
    A, b = problem.matrix, problem.rhs()
    F = bs.factor(A)
    assert_flat(lambda: A @ F.factor_solve(A.data, b), 100_000 if THOROUGH else 2000)


def test_over_steps_that_fail():
    def step():
        with contextlib.suppress(bs.NotPositiveDefiniteError):
            F.refactor(-S)
        with contextlib.suppress(bs.NotPositiveDefiniteError):
            F.solve(B)

    F = bs.factor(S)
    assert_flat(step, 6 * SPARE_OBJECTS)


def test_over_2000_patterns_in_short_lived_threads(fast_target, empty_cache, rng):
    def memory_after(count):
        for _ in range(count):
            A = make_problem(patterns.scattered(20, 3, rng)).matrix
            thread = Thread(target=fast_target.factor, args=(A,))
            thread.start()
            thread.join()
        gc.collect()
        on_host = tracemalloc.get_traced_memory()[0]
        if fast_target.device == "cpu":
            return on_host
        return on_host + fast_target.xp.get_default_memory_pool().used_bytes()

    memory_after(1500)
    tracemalloc.start()
    try:
        settled, later = memory_after(200), memory_after(300)
    finally:
        tracemalloc.stop()
    assert bs.cache_info().misses == 2000
    assert later < 1.1 * settled
