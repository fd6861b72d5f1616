"""Guesses, tolerances, limits, callbacks and histories, and what a result holds."""

import numpy as np
import pytest
import scipy.sparse.linalg as spla

import blocksolve as bs
from tests.iterative.systems import (
    RTOL,
    assert_converged,
    assert_honest,
    assert_same_result,
    make_system,
    norms,
    solve,
    system_for,
)
from tests.oracles import assert_close, assert_same_bits
from tests.targets import fetch


def short_cycles(method, length=2):
    return {"restart": length} if method == "gmres" else {}


def test_a_result_unpacks_as_scipys_does(target, method):
    system = system_for(method)
    x, info = result = solve(target, method, system.matrix, system.rhs())
    assert x is result.x is result[0]
    assert info == result.info == result[1] == 0
    assert result.converged is True
    assert result.reason is bs.Reason.CONVERGED
    assert 0 < result.iterations == result.exact_iterations
    assert 0 < result.residual <= RTOL
    assert result.history is None
    assert "CONVERGED" in repr(result)


def test_the_reasons_are_distinct_integers():
    names = "CONVERGED", "MAXITER", "STAGNATED", "BREAKDOWN", "NONFINITE"
    assert len({int(getattr(bs.Reason, name)) for name in names}) == len(bs.Reason) == 5


def test_a_better_guess_takes_fewer_iterations(target, method):
    system = system_for(method)
    b = np.repeat(system.rhs(1), 3, axis=1)
    x0 = np.linalg.solve(system.dense, b) * [0, 0.999, 1]
    result = solve(target, method, system.matrix, b, x0)
    assert result.iterations[0] > result.iterations[1] > result.iterations[2] == 0
    assert_converged(result, system.dense, b)


def test_the_tolerance_is_relative_to_b_however_bad_the_guess(target, method):
    system = system_for(method, batch=2)
    b = system.rhs()
    result = solve(target, method, system.matrix, b, 1e6 * system.rhs(seed=2))
    assert_converged(result, system.dense, b)


def test_b_and_the_guess_are_cast_to_the_matrixs_type(target, method):
    system = system_for(method, np.float32)
    result = getattr(bs, method)(system.matrix, [1] * 24, np.ones(24), device=target.device)
    assert result.x.dtype == np.float32
    assert_converged(result, system.dense, np.ones(24))


def test_atol_is_absolute(target, method):
    system = system_for(method)
    b = system.rhs(1) * [1e-6, 1, 1e6]
    result = solve(target, method, system.matrix, b, rtol=0, atol=1e-3)
    assert 0 == result.iterations[0] < result.iterations[1] < result.iterations[2]
    assert_converged(result, system.dense, b, 0, 1e-3)


def test_the_looser_tolerance_decides(target, method):
    system = system_for(method)
    A, b = system.matrix, system.rhs()
    loose = solve(target, method, A, b, rtol=1e-2)
    assert_same_result(solve(target, method, A, b, rtol=1e-2, atol=1e-9), loose)
    assert_same_result(solve(target, method, A, b, rtol=1e-9, atol=1e-2 * np.linalg.norm(b)), loose)


@pytest.mark.parametrize("maxiter", [1, 2, 3])
def test_maxiter_leaves_the_iterate_that_scipy_reaches(target, method, maxiter):
    system, options = system_for(method), {"maxiter": maxiter, **short_cycles(method)}
    b = system.rhs()
    result = solve(target, method, system.matrix, b, **options)
    assert_close(result.x, getattr(spla, method)(system.scipy, b, **options)[0])
    assert result.info == result.iterations == maxiter * options.get("restart", 1)
    assert result.reason is bs.Reason.MAXITER
    assert_honest(result, system.dense, b)


def test_converging_on_the_last_allowed_iteration_counts(target, method):
    system, options = system_for(method), short_cycles(method, 1)
    free = solve(target, method, system.matrix, system.rhs(), rtol=1e-2, **options)
    options["maxiter"] = free.iterations
    assert_same_result(
        solve(target, method, system.matrix, system.rhs(), rtol=1e-2, **options), free
    )


def test_the_default_maxiter_allows_more_iterations_than_rows(symmetric_method):
    A, b = np.diag(np.logspace(0, -4, 20)), np.ones(20)
    result = getattr(bs, symmetric_method)(A, b, rtol=1e-8)
    assert result.iterations > 20
    assert_converged(result, A, b, 1e-8)


def test_the_callback_gets_each_iterate(target, method):
    system, options, seen = system_for(method), short_cycles(method), []
    A, b = system.matrix, system.rhs()
    solve(target, method, A, b, maxiter=3, callback=seen.append, **options)
    assert len(seen) == 3
    for count, x in enumerate(seen, 1):
        assert target.holds(x)
        assert_same_bits(fetch(x), solve(target, method, A, b, maxiter=count, **options).x)


def test_the_callback_runs_until_the_last_system_stops(target, method):
    system, seen = system_for(method, batch=2), []
    b, options = system.rhs(2), short_cycles(method, 1)
    result = solve(target, method, system.matrix, b, rtol=1e-2, callback=seen.append, **options)
    assert len(seen) == result.iterations.max()
    assert_same_bits(fetch(seen[-1]), result.x)


def test_watching_changes_nothing_even_if_the_callback_writes(target, method):
    def scribble(x):
        target.overwrite(x, np.zeros(x.shape))

    system, options = system_for(method, batch=2), short_cycles(method, 5)
    arguments = target, method, system.matrix, system.rhs()
    watched = solve(*arguments, callback=scribble, history=True, **options)
    assert_same_result(watched, solve(*arguments, **options))


def test_the_history_follows_the_residual(target, method):
    system, iterates = system_for(method), [np.zeros(24)]
    b, options = system.rhs(), {"callback": lambda x: iterates.append(fetch(x)), "history": True}
    result = solve(target, method, system.matrix, b, **options, **short_cycles(method, 1))
    assert result.history.shape == (result.iterations + 1,)
    assert result.history[-1] == result.residual
    true = [norms(system.dense, x, b)[0] for x in iterates] / np.linalg.norm(b)
    assert_close(result.history, true)


def test_the_history_of_a_system_ends_with_it(target, method):
    A, b = np.diag([1.0, 2, 3]), np.triu(np.ones((3, 4)), 1)
    result = solve(target, method, A, b, history=True)
    assert np.array_equal(np.isnan(result.history), np.arange(4) > result.iterations[:, None])
    assert result.history[:, 0].tolist() == [0, 1, 1, 1]
    assert_same_bits(result.history.diagonal(), result.residual)


@pytest.mark.parametrize("method", ["gmres", "minres"])
def test_each_iterate_has_the_least_residual_in_its_krylov_space(target, method):
    system = system_for(method)
    A, b = system.dense, system.rhs()
    result = solve(target, method, A, b, maxiter=1 if method == "gmres" else 5, history=True)
    images = np.column_stack([np.linalg.matrix_power(A, k) @ b for k in range(1, 6)])
    shares = np.linalg.qr(images, "complete").Q.T @ b / np.linalg.norm(b)
    least = [np.linalg.norm(shares[k:]) for k in range(6)]
    assert_close(result.history[:6], least, np.linalg.cond(A))


def test_a_cycle_has_twenty_iterations_by_default(fast_target):
    result = solve(fast_target, "gmres", np.diag(np.arange(1.0, 51) ** 2), np.ones(50), maxiter=2)
    assert result.iterations == 40


@pytest.mark.parametrize("restart", [1, 3, 24, 10**9])
def test_any_restart_converges_on_an_easy_system(target, restart):
    system = make_system(symmetric=False)
    result = solve(target, "gmres", system.matrix, system.rhs(), restart=restart)
    assert_converged(result, system.dense, system.rhs())


def test_a_cyclic_shift_needs_a_whole_cycle(target):
    A, b = np.roll(np.eye(6), 1, axis=0), np.eye(6)[0]
    whole, short = (solve(target, "gmres", A, b, restart=length) for length in (6, 5))
    assert (whole.info, whole.iterations) == (0, 6)
    assert short.reason is bs.Reason.STAGNATED
    assert short.residual == 1


def test_a_long_cycle_of_gmres_takes_tables_in_proportion_to_its_length(target):
    def table_bytes(restart):
        solver = bs.KrylovSolver(np.eye(60), "gmres", restart=restart, device=target.device)
        assert solver.solve(np.ones(60)).converged
        (driver,) = solver._drivers.values()
        longest, trace = {}, list(driver.iterations[0])
        for operation in trace:
            trace += getattr(operation, "body", ())
            for table in getattr(operation, "terms", None), getattr(operation, "dots", None):
                if table is not None and table.size:
                    address = solver._A.backend.address(table)
                    longest[address] = max(longest.get(address, 0), table.nbytes)
        return sum(longest.values())

    assert table_bytes(60) < 2.1 * table_bytes(30)
