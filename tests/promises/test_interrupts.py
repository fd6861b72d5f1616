"""Ctrl-C leaves the library and the object usable, and nothing half made passes for finished."""

import contextlib
import gc
import inspect
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blocksolve as bs
from blocksolve._runtime import locks
from blocksolve.direct.arguments import ValueMap
from blocksolve.direct.factor import Factor
from blocksolve.matrix.quantized import Quantized
from blocksolve.preconditioners.base import Preconditioner
from tests import patterns
from tests.environment import THOROUGH, run_python
from tests.iterative.systems import make_system
from tests.oracles import assert_close, assert_same_bits
from tests.problems import B, S, make_problem
from tests.promises.jobs import SMALL, make_job, numbers
from tests.targets import fetch, open_target

WATCHED = os.path.dirname(bs.__file__), contextlib.__file__
MOST_POINTS = 3000 if THOROUGH else 36  # of one call, evenly spread


def interrupt(call, point):
    """Raise Ctrl-C as `call` enters or leaves its nth function, which is where Python raises it.

    Return the exception, which a console would keep with all its frames, and the file of each
    point passed.
    """
    passed = []

    def watch(frame, event, argument):
        code = frame.f_code
        if event == "c_return" and argument.__name__ == "__enter__":
            return  # only Python 3.14 raises there, and on it our locks have no such method
        if event == "return" and code is locks._GuardedLock.__enter__.__code__:
            return  # no signal is handled between this and the block
        counts = event in ("call", "return", "c_return") and code.co_name != "<genexpr>"
        if counts and code.co_filename.startswith(WATCHED):
            if len(passed) == point:
                raise KeyboardInterrupt
            passed.append(code.co_filename)

    try:
        sys.setprofile(watch)
        call()
    except KeyboardInterrupt as error:
        return error, passed
    finally:
        sys.setprofile(None)
    return None, passed


def points_of(call, most=MOST_POINTS):
    count = len(interrupt(call, None)[1])
    return range(0, count, -(-count // most))


def points_in(files, call):
    return [point for point, file in enumerate(interrupt(call, None)[1]) if file in files]


@pytest.mark.parametrize(("target", "threads"), [("cpu", 2), ("executor", 1)], indirect=["target"])
def test_a_step_that_was_interrupted_anywhere_can_be_repeated(target, threads, name, set_threads):
    set_threads(threads)
    job = make_job(name, target)
    inputs = [target.put(array) for array in job.inputs]
    others = [target.put(3 * array[::-1]) for array in job.inputs]
    out = job.step(*inputs)
    expected = fetch(numbers(out))
    most = MOST_POINTS // 12 if target.machine else MOST_POINTS
    for point in points_of(lambda: job.step(*others, out=out), most):
        _kept = interrupt(lambda: job.step(*others, out=out), point)
        assert_same_bits(fetch(numbers(job.step(*inputs, out=out))), expected)


def test_no_interrupt_leaves_a_solver_locked():
    solver = bs.KrylovSolver(S, maxiter=0)
    solver.solve(B)
    for point in points_of(lambda: solver.solve(B), most=10**6):
        _kept = interrupt(lambda: solver.solve(B), point)
        assert solver.solve(B).info == 1


def sgs_of_int8(A):
    return bs.sgs(bs.quantize(A))


MAKERS = {
    "factor": bs.factor,
    "status": lambda A: bs.factor(A, errors="status"),
    "sym": lambda A: bs.factor(A, assume_a="sym"),
    "jacobi": lambda A: bs.jacobi(A, 3),
    "ilu0": bs.ilu0,
    "int8 sgs": sgs_of_int8,
    "quantize": lambda A: bs.quantize(A, blocksize=3),
}
CHANGES = {
    "values": SMALL,
    "fewer entries": patterns.side_by_side(*[patterns.mesh(4, dofs=3)] * 2),
    "more entries": patterns.full(24),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", MAKERS)
def test_after_an_interrupted_update_an_answer_is_the_old_or_the_new_or_refused(kind, change):
    old, new = make_system(batch=2), make_system(batch=2, seed=1, pattern=CHANGES[change])
    b, first, second = old.rhs(), old.matrix, new.matrix
    if kind == "int8 sgs":
        second = bs.quantize(second)

    def start():
        made = MAKERS[kind](first)
        return made, lambda: (made.update if kind == "quantize" else made.refactor)(second)

    made, update = start()
    answers = made @ b, update() @ b
    # Tables are built in many small steps, but these classes' files change what the object holds.
    files = {*map(inspect.getfile, (Factor, ValueMap, Preconditioner, Quantized))}
    for point in {*points_of(start()[1]), *points_in(files, start()[1])}:
        made, update = start()
        _kept = interrupt(update, point)
        try:
            x = made @ b
        except RuntimeError as error:
            assert "interrupted" in str(error)  # noqa: PT017
        else:
            assert any(np.array_equal(x, answer) for answer in answers), point
        assert_close(update() @ b, answers[1])


def test_an_interrupted_first_use_spoils_no_later_one(name, empty_cache):
    """Plans, tables and recordings are shared, so none may be kept half made."""

    def first_use():
        bs.cache_clear()
        return make_job(name, cpu).run(cpu)

    with open_target("cpu") as cpu:
        expected = first_use()
        for point in points_of(first_use, MOST_POINTS // 4):
            _kept = interrupt(first_use, point)
            assert_same_bits(make_job(name, cpu).run(cpu), expected)


@pytest.fixture
def ctrl_c():
    """A function that sends the real signal soon, even if this process was started to ignore it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda seconds: threading.Timer(seconds, signal.raise_signal, [signal.SIGINT]).start()
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("direct", [True, False], ids=["direct", "krylov"])
def test_the_real_signal_during_long_solves(direct, threads, set_threads, ctrl_c):
    set_threads(threads)
    problem = make_problem(patterns.mesh(8, 8, 8, dofs=3))
    A, b = problem.matrix, problem.rhs()
    F, solver = bs.factor(A), bs.KrylovSolver(A, M=bs.sgs(A))

    def solve(scale):
        return F.factor_solve(scale * A.data, b) if direct else solver.solve(scale * b).x

    def solve_until_interrupted(seconds):
        ctrl_c(seconds)
        while True:
            solve(3)

    expected = solve(1)
    with ThreadPoolExecutor(1) as other_thread:
        for seconds in 0.001, 0.003, 0.007, 0.013:
            with pytest.raises(KeyboardInterrupt):
                solve_until_interrupted(seconds)
            assert_same_bits(other_thread.submit(solve, 1).result(), expected)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer's signal")
def test_no_real_signal_leaves_a_lock_held():
    """In a loop that does nothing else, many of them land just as the lock is taken."""
    script = """
        import signal
        from blocksolve._runtime import locks

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for lock in [locks.new_lock(), locks._GuardedLock()] * 500:
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4)
                while True:
                    with lock:
                        assert lock.locked()
            except KeyboardInterrupt:
                assert not lock.locked()
    """
    run_python(script)


@pytest.mark.parametrize("worlds", [1, 2_000_000])
def test_dropping_a_factor_runs_no_python_code_that_would_swallow_ctrl_c(worlds):
    F, entered = bs.factor(np.tile(S, (worlds, 1, 1)), errors="status"), []
    gc.collect()
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code))
    try:
        del F
    finally:
        sys.setprofile(None)
    assert entered == []
