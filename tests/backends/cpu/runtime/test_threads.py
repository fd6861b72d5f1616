"""The thread controls, and the pool when threads are scarce."""

import os
import queue
import threading

import numpy as np
import pytest

import blocksolve as bs
from blocksolve.backends.cpu.runtime import threads
from tests.environment import run_python
from tests.problems import make_problem


@pytest.fixture
def with_variable(monkeypatch):
    """Sets the variable in a process that has not yet looked at it."""
    monkeypatch.setattr(threads, "_count", None)
    for name in threads.COMMON_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return lambda value: monkeypatch.setenv("BLOCKSOLVE_NUM_THREADS", value)


@pytest.mark.parametrize("count", [1, 5, np.int64(3)])
def test_the_count_that_is_set_is_read_back(set_threads, count):
    set_threads(count)
    assert bs.get_num_threads() == count
    assert type(bs.get_num_threads()) is int


@pytest.mark.parametrize(
    ("count", "error"),
    [(0, ValueError), (-1, ValueError), (2.0, TypeError), ("2", TypeError), (True, TypeError)],
)
def test_a_bad_count_changes_nothing(set_threads, count, error):
    set_threads(3)
    with pytest.raises(error, match="number of threads"):
        bs.set_num_threads(count)
    assert bs.get_num_threads() == 3


def test_the_variable_sets_the_default(with_variable):
    with_variable("7")
    assert bs.get_num_threads() == 7


@pytest.mark.parametrize(
    ("ours", "omp", "numba", "count"),
    [
        ("", "1", "", 1),
        ("", "", "1", 1),
        ("", " 4, 2", "", 4),
        ("", "6", "3", 3),
        ("", "64", "", 8),
        ("", "0", "many", 8),
        ("", "-1", "2", 2),
        ("12", "1", "1", 12),
    ],
)
def test_the_common_variables_limit_it(with_variable, monkeypatch, ours, omp, numba, count):
    monkeypatch.setattr(threads, "usable_cores", lambda: 8)
    with_variable(ours)
    monkeypatch.setenv("OMP_NUM_THREADS", omp)
    monkeypatch.setenv("NUMBA_NUM_THREADS", numba)
    assert bs.get_num_threads() == count


@pytest.mark.parametrize("value", ["0", "-2", "many", "1.5"])
def test_a_bad_variable_is_named(with_variable, value):
    with_variable(value)
    with pytest.raises(ValueError, match="BLOCKSOLVE_NUM_THREADS"):
        bs.get_num_threads()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity")
def test_the_default_is_the_cores_that_the_process_may_use():
    script = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import blocksolve as bs
        print(bs.get_num_threads())
    """
    assert run_python(script, BLOCKSOLVE_NUM_THREADS="") == "1"


def test_threads_start_only_for_large_jobs_and_leave_numba_alone():
    script = """
        import atexit, threading
        import numba.np.ufunc.parallel
        import blocksolve as bs
        from tests.problems import make_problem

        def solve(batch, threads):
            bs.set_num_threads(threads)
            problem = make_problem("tree", batch=batch)
            bs.solve(problem.matrix, problem.rhs())
            print(threading.active_count() > 1, end=" ")

        solve(4, 4), solve(4096, 1), solve(4096, 4)
        print(numba.np.ufunc.parallel._is_initialized, end=" ")
        atexit.register(solve, 4096, 4)
    """
    assert run_python(script) == "False False True False True"


def test_no_work_is_queued_when_no_thread_can_start(set_threads, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    set_threads(2)
    monkeypatch.setattr(threads, "_servers", [])
    monkeypatch.setattr(threads, "_jobs", queue.SimpleQueue())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    problem = make_problem("tree", batch=9)
    b = problem.rhs()
    problem.assert_solved(bs.solve(problem.matrix, b), b)
    problem.assert_solved(b, problem.matrix @ b)
    assert threads._jobs.empty()


def test_only_the_latest_jobs_wait_for_a_thread_that_never_wakes(set_threads, monkeypatch):
    set_threads(2)
    monkeypatch.setattr(threads, "_servers", [threading.Thread()])
    monkeypatch.setattr(threads, "_jobs", queue.SimpleQueue())
    for turn in range(100):
        threads.lend(print, 1, turn)
    waiting = [threads._jobs.get() for _ in range(threads._jobs.qsize())]
    assert len(waiting) == threads.JOBS_PER_SERVER
    assert waiting[-1] == (print, (99,))
