"""The scheduler with helpers that are absent, late or on time, and with workers that fail."""

import queue
import threading
from typing import NamedTuple

import numpy as np
import pytest

import blocksolve as bs
from blocksolve._runtime.jit import task
from blocksolve.backends.cpu.direct.diagonal import DiagonalPart
from blocksolve.backends.cpu.iterative import sweeps, triangles
from blocksolve.backends.cpu.llvm.atomics import atomic_add
from blocksolve.backends.cpu.runtime import threads
from blocksolve.backends.cpu.runtime.scheduler import (
    Task,
    new_board,
    parallel,
    take_ticket,
    wait_for,
)
from tests import patterns
from tests.oracles import assert_same_bits
from tests.problems import make_problem
from tests.thresholds import LOWERED


class Amount(NamedTuple):
    number: float
    doubled: bool


@parallel
def add(worker, workers, amount, absent, out):
    if absent is None:
        out[worker] += workers * amount.number * (1 + amount.doubled)


@parallel
def meet(worker, workers, board, arrived, failing):
    atomic_add(arrived, 0, 1)
    wait_for(board, arrived, 0, workers)
    if worker == failing:
        raise IndexError


class Waiting(NamedTuple):
    progress: np.ndarray


@task
def fail_or_wait(worker, workers, job, work):
    if take_ticket(work.board) == 0:
        raise IndexError
    wait_for(work.board, job.progress, 0, 1)


@parallel
def drop_the_first_piece(worker, workers, board, order, counters):
    world, first, stop = triangles.take_piece(order, board, counters)
    while world >= 0:
        if first == 0:
            raise IndexError
        atomic_add(counters, world, stop - first)
        world, first, stop = triangles.take_piece(order, board, counters)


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


@pytest.fixture
def patient_helpers(monkeypatch):
    """Helpers that never give up on a run, so that a kernel may wait for all its shares."""
    over = threading.Event()

    def serve(kernel, arguments):
        while not over.wait(0.001):
            kernel(*arguments)

    def lend(kernel, helpers, *arguments):
        for _ in range(helpers):
            threading.Thread(target=serve, args=(kernel, arguments)).start()

    monkeypatch.setattr(threads, "lend", lend)
    yield
    over.set()


@pytest.mark.parametrize("workers", [1, 2, 9])
def test_each_share_runs_once_with_the_callers_arguments(set_threads, workers):
    set_threads(3)
    out = np.zeros(10)
    for _ in range(100):
        add(workers, Amount(1.5, True), None, out)
    assert out.tolist() == [300 * workers] * workers + [0] * (10 - workers)


def test_a_late_helper_touches_nothing_of_a_finished_call(monkeypatch):
    jobs, out = [], np.zeros(3)
    monkeypatch.setattr(threads, "lend", lambda *job: jobs.append(job))
    add(3, Amount(1.0, False), None, out)
    ((kernel, helpers, *arguments),) = jobs
    kernel(*arguments)
    assert (helpers, out.tolist()) == (2, [3, 3, 3])


@pytest.mark.parametrize("failing", [0, 2])
def test_shares_run_side_by_side_and_the_fault_of_any_reaches_the_caller(patient_helpers, failing):
    def run(failing):
        return in_a_thread(lambda: meet(3, board, np.zeros(1, np.int64), failing, board=board))

    board = new_board()
    assert isinstance(run(failing), IndexError)
    assert run(-1) is None


def test_a_worker_that_fails_releases_those_that_wait_for_it(monkeypatch, empty_cache):
    F, waiting = bs.factor(np.eye(1)), Task(fail_or_wait, Waiting(np.zeros(1, np.int32)), 2)
    monkeypatch.setattr(DiagonalPart, "tasks", lambda part, demand: [waiting])
    assert isinstance(in_a_thread(lambda: F.solve(np.ones((1, 7)))), IndexError)


def test_so_does_one_in_a_triangular_sweep(set_threads, monkeypatch):
    def sweep(workers, rows, order, watched, counters, *arguments, board):
        assert workers == 2
        assert order.needs.any(), "some piece must wait for the first"
        drop_the_first_piece(workers, watched, order, counters, board=board)

    set_threads(2)
    for module, constant, value in LOWERED["sweeps"]:
        monkeypatch.setattr(module, constant, value)
    problem = make_problem(patterns.mesh(8, 8, 8))
    P = bs.sgs(problem.matrix)
    expected = P @ problem.rhs()
    with monkeypatch.context() as patch:
        patch.setattr(sweeps, "_sweep", sweep)
        assert isinstance(in_a_thread(lambda: P @ problem.rhs()), IndexError)
    assert_same_bits(P @ problem.rhs(), expected)
