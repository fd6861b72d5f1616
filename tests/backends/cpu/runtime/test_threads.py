"""The thread controls, and the pool under exits and errors."""

import os
import queue
import threading
from typing import NamedTuple

import numpy as np
import pytest

import blocksolve as bs
from blocksolve._runtime.jit import task
from blocksolve.backends.cpu.direct.diagonal import DiagonalPart
from blocksolve.backends.cpu.direct.work import take_ticket, wait_for
from blocksolve.backends.cpu.iterative import sweeps
from blocksolve.backends.cpu.runtime import threads
from blocksolve.backends.cpu.runtime.sequence import Task
from tests import patterns
from tests.environment import run_python
from tests.oracles import assert_same_bits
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


@pytest.mark.parametrize("workers", [1, 2, 9])
def test_each_share_runs_once(set_threads, workers):
    set_threads(3)
    shares = []
    threads.run(lambda worker, total: shares.append((worker, total)), workers)
    assert sorted(shares) == [(worker, workers) for worker in range(workers)]


def test_an_error_on_another_thread_reaches_the_caller(set_threads):
    set_threads(2)
    started = threading.Event()

    def share(worker, workers):
        if worker == 1:
            started.set()
            raise IndexError("share 1")
        started.wait()

    with pytest.raises(IndexError, match="share 1"):
        threads.run(share, 2)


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


def test_only_the_latest_jobs_wait_for_a_thread_that_never_wakes(set_threads, monkeypatch):
    set_threads(2)
    monkeypatch.setattr(threads, "_servers", [threading.Thread()])
    monkeypatch.setattr(threads, "_jobs", queue.SimpleQueue())
    for turn in range(100):
        threads.run(lambda worker, workers: None, 2)
        threads.lend(print, 1, turn)
    waiting = [threads._jobs.get() for _ in range(threads._jobs.qsize())]
    assert len(waiting) == threads.JOBS_PER_SERVER
    assert waiting[-1] == (print, (99,))


class Waiting(NamedTuple):
    progress: np.ndarray


@task
def fail_or_wait(worker, workers, job, work):
    if take_ticket(work) == 0:
        raise IndexError
    wait_for(work, job.progress, 0, 1)


def in_a_thread(call):
    """What a call raises. One that hangs fails its test, and lets the others run."""
    outcome = queue.SimpleQueue()

    def run():
        try:
            outcome.put(call())
        except Exception as error:
            outcome.put(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.get(timeout=60)


def test_a_worker_that_fails_releases_those_that_wait_for_it(monkeypatch, empty_cache):
    F, waiting = bs.factor(np.eye(1)), Task(fail_or_wait, Waiting(np.zeros(1, np.int32)), 2)
    monkeypatch.setattr(DiagonalPart, "tasks", lambda part, demand: [waiting])
    assert isinstance(in_a_thread(lambda: F.solve(np.ones((1, 7)))), IndexError)


def test_so_does_one_in_a_triangular_sweep(set_threads, monkeypatch):
    def sweep(worker, workers, rows, order, counters, *arguments):
        if worker == 0:
            counters[-1] += 1  # it takes the first piece, and never finishes it
            taken.set()
            started.wait()
            raise IndexError
        taken.wait()
        started.set()
        whole_sweep(worker, workers, rows, order, counters, *arguments)

    set_threads(2)
    problem = make_problem(patterns.side_by_side(*[patterns.chain(3)] * 20_000))
    P, taken, started = bs.sgs(problem.matrix), threading.Event(), threading.Event()
    expected, whole_sweep = P @ problem.rhs(), sweeps._sweep
    with monkeypatch.context() as patch:
        patch.setattr(sweeps, "_sweep", sweep)
        assert isinstance(in_a_thread(lambda: P @ problem.rhs()), IndexError)
    assert_same_bits(P @ problem.rhs(), expected)
