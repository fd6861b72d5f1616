"""The thread controls, and the pool under forks, exits and errors."""

import os
import queue
import threading

import numpy as np
import pytest

import blocksolve as bs
from blocksolve.backends.cpu import threads
from tests.environment import run_python

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture
def with_variable(monkeypatch):
    """Sets the variable in a process that has not yet looked at it."""
    monkeypatch.setattr(threads, "_count", None)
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


@pytest.mark.parametrize("workers", [1, 2, 9])
def test_each_share_runs_once(set_threads, workers):
    set_threads(3)
    shares = []
    threads.run(lambda worker, total: shares.append((worker, total)), workers)
    assert sorted(shares) == [(worker, workers) for worker in range(workers)]


def test_an_interrupt_waits_for_the_shares_that_have_started(set_threads):
    set_threads(2)
    started, finished = threading.Event(), threading.Event()

    def share(worker, workers):
        if worker == 0:
            started.wait()
            raise KeyboardInterrupt
        started.set()
        finished.wait(0.1)
        finished.set()

    with pytest.raises(KeyboardInterrupt):
        threads.run(share, 2)
    assert finished.is_set()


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


@needs_fork
def test_a_child_forked_in_the_middle_of_a_step_can_step():
    script = """
        import os, signal, threading
        import blocksolve as bs
        from tests.problems import make_problem

        bs.set_num_threads(3)
        problem = make_problem("mixed", batch=40)
        F, b = bs.factor(problem.matrix), problem.rhs()
        x, done = F.factor_solve(problem.values, b), threading.Event()

        def keep_stepping():
            while not done.is_set():
                F.factor_solve(2 * problem.values, b)

        threading.Thread(target=keep_stepping).start()
        for _ in range(5):
            done.wait(0.01)
            if os.fork() == 0:
                signal.alarm(60)
                solutions = F.factor_solve(problem.values, b), bs.solve(problem.matrix, b)
                os._exit(int((solutions != x).any()))
            print(os.wait()[1], end="")
        done.set()
    """
    assert run_python(script) == "00000"


def test_no_work_is_queued_when_no_thread_can_start(set_threads, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    set_threads(2)
    monkeypatch.setattr(threads, "_servers", [])
    monkeypatch.setattr(threads, "_jobs", queue.SimpleQueue())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    shares = []
    threads.run(lambda worker, workers: shares.append(worker), 2)
    assert shares == [0, 1]
    assert threads._jobs.empty()
