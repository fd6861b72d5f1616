"""A small factor takes over the workspace of one that is gone, and nothing shows that it has."""

import gc
import itertools
import pickle
import sys
import weakref

import numpy as np
import pytest

import blocksolve as bs
from tests import patterns
from tests.environment import run_python
from tests.oracles import assert_same_bits
from tests.problems import SMALL_FAMILIES, make_problem

pytestmark = pytest.mark.usefixtures("empty_cache")


def workspace(F):
    return weakref.ref(F._workspace.factorization)


@pytest.mark.parametrize("family", SMALL_FAMILIES)
def test_a_failed_factor_leaves_no_trace_in_the_next(family, rng):
    problem = make_problem(family, batch=3)
    A, b = problem.matrix, rng.standard_normal((3, problem.n))
    options = {"errors": "status", "pivot_floor": 1e-6}
    expected = bs.solve(A, b, **options)
    for spoiled in np.full_like(A.data, np.nan), np.ones_like(A.data):
        left = workspace(bs.factor(A.with_values(spoiled), **options))
        assert_same_bits(bs.solve(A, b, **options), expected)
    F = bs.factor(A, **options)
    assert F._workspace.factorization is left()
    assert F.status.tolist() == F.floored.tolist() == [0, 0, 0]


def test_values_follow_the_new_matrix_and_not_the_last_one_refactored():
    A = make_problem(patterns.chain(9)).scipy
    expected = bs.solve(A, np.ones(9))
    bs.factor(A).refactor(make_problem(patterns.diagonal(9)).scipy)
    assert_same_bits(bs.factor(A).refactor(A.data).solve(np.ones(9)), expected)


def test_factors_that_live_together_share_nothing():
    factors = [bs.factor([[2.0**k]]) for k in range(20)]
    factors.append(pickle.loads(pickle.dumps(factors[0])))
    assert [F.solve([1.0])[0] for F in factors] == [*(2.0**-k for k in range(20)), 1]


def test_a_status_outlives_its_factor():
    status = bs.factor([[-1.0]], errors="status").status
    bs.factor([[1.0]], errors="status")
    assert status == 1


def test_a_finalizer_may_still_use_its_factor():
    answers = []

    class Body:
        def __del__(self):
            bs.factor([[8.0]])
            answers.append(self.F.solve([1.0])[0])

    body = Body()
    body.F, body.cycle = bs.factor([[2.0]]), body
    del body
    gc.collect()
    assert answers == [0.5]


def test_a_finalizer_may_run_between_any_two_lines_of_a_new_factor():
    """A trace function stands for the garbage collector, or for a signal handler."""
    script = """
        import faulthandler, sys
        import numpy as np
        import blocksolve as bs

        held, answers = bs.factor([[2.0]]), set()
        shared = "cache.py", "workspace.py", "memo.py"

        def interrupt(frame, event, argument):
            if frame.f_code.co_filename.endswith(shared):
                answers.add((int(held.status), float(bs.solve([[4.0]], [1.0])[0])))
                return interrupt

        faulthandler.dump_traceback_later(60, exit=True)
        for A in [[8.0]], [[[8.0]], [[8.0]]], [[8.0]]:
            sys.settrace(interrupt)
            F, G = bs.factor(A), bs.factor(A)
            bs.cache_clear()
            sys.settrace(None)
            b = np.ones(np.shape(A)[:-1])
            assert np.all(F.solve(b) == 0.125) and np.all(G.solve(b) == 0.125)
        print(answers)
    """
    assert run_python(script) == "{(0, 0.25)}"


def test_a_finalizer_may_wait_for_a_thread_that_needs_the_same_tables():
    """As it does when it calls a factor which that thread is refactoring."""
    script = """
        import faulthandler, sys
        from concurrent.futures import ThreadPoolExecutor
        import blocksolve as bs

        plan, pool, answers = bs.analyze([[2.0]]), ThreadPoolExecutor(1), []

        def solve():
            worlds = len(answers) + 2  # so that the plan needs a new table
            F = plan.factor([[[4.0]]] * worlds)
            return bs.solve([[4.0]], [1.0])[0] + F.status.sum()

        def interrupt(frame, event, argument):
            if frame.f_code.co_filename.endswith(("cache.py", "workspace.py", "memo.py")):
                answers.append(float(pool.submit(solve).result()))
                return interrupt

        faulthandler.dump_traceback_later(120, exit=True)
        sys.settrace(interrupt)
        factors = plan.factor([[8.0]]), bs.factor([[8.0]]), bs.factor([[8.0]])
        bs.cache_info(), bs.cache_clear()
        sys.settrace(None)
        print(set(answers), {float(F.solve([1.0])[0]) for F in factors})
    """
    assert run_python(script) == "{0.25} {0.125}"


def test_workspaces_are_still_reused_after_ctrl_c_on_any_line():
    def interrupt(frame, event, argument):
        if frame.f_code.co_filename.endswith("workspace.py"):
            if next(lines) == 0:
                raise KeyboardInterrupt
            return interrupt

    bs.factor([[2.0]])
    tracer = sys.gettrace()
    for stop in itertools.count():
        lines = itertools.count(-stop)
        sys.settrace(interrupt)
        try:
            bs.factor([[2.0]])
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        left = workspace(bs.factor([[2.0]]))
        assert bs.factor([[4.0]])._workspace.factorization is left()
    assert stop > 5


def test_workspaces_that_cannot_be_reused_push_out_no_other():
    left = workspace(bs.factor([[2.0]]))
    assert not any(bs.factor(np.eye(2)).status for _ in range(20))
    assert bs.factor([[2.0]])._workspace.factorization is left()


def test_the_second_factor_warns_as_the_first_would():
    A = np.eye(40) - np.triu(np.ones((40, 40)), 1)
    with pytest.warns(match="singular"):
        bs.factor(A.T @ A, ordering="natural")
    with pytest.warns(match="singular"):
        bs.factor(A.T @ A, ordering="natural")


def test_only_small_workspaces_are_kept_and_only_until_the_cache_is_cleared():
    small, large = (workspace(bs.factor(make_problem("tree", batch=n).matrix)) for n in (1, 64))
    assert large() is None
    assert small() is not None
    bs.cache_clear()
    assert small() is None
