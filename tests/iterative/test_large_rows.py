"""A few large rows cannot fake convergence, and do not stop a solve short of the answer."""

import functools

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator, spsolve

import blocksolve as bs
from tests.backends.cuda.checking import capture
from tests.iterative.systems import (
    assert_honest,
    assert_same_result,
    precondition,
    second_difference,
    solve,
)
from tests.storage import STORED_ORDERS
from tests.targets import fetch

RTOLS = {"float32": 1e-5, "float64": 1e-8}
# The second test leaves a residual of rtol ‖D b‖ / D, which is twice rtol in a chain that is held
# at 0 and 1. The inverse of its nine inner rows has a norm of 10.2.
ERROR_PER_RTOL = 21


def held_chain(penalty=1e30, dtype=np.float64, n=11):
    """A chain whose ends are held at 0 and 1, so that `x[i]` is `i / (n − 1)`."""
    A, b = second_difference(n), np.zeros(n)
    A[0, 0] = A[-1, -1] = b[-1] = penalty
    return sp.csr_array(A.astype(dtype)), b.astype(dtype)


def assert_straight(result, rtol, slope=1):
    assert np.all(result.converged)
    line = slope * np.linspace(0, 1, len(result.x))
    assert abs(result.x - line).max() <= ERROR_PER_RTOL * rtol * slope


@functools.cache
def held_grid(side):
    """A loaded grid, its boundary, the values there, and the answer."""
    line = sp.csr_array(second_difference(side))
    A, (u, v) = sp.kronsum(line, line, "csr"), np.mgrid[: 1 : side * 1j, : 1 : side * 1j]
    held = ((u * v == 0) | (u == 1) | (v == 1)).ravel()
    x = held * (0.7 * u + 0.2 * np.sin(3 * v)).ravel()
    load = np.full(side**2, 10 / side**2)
    inner = A[~held][:, ~held], (load - A @ x)[~held]
    x[~held] = spsolve(*inner)
    return A, load, held, inner, x


def test_a_chain_that_is_held_by_penalties(target, method, dtype):
    A, b = held_chain(dtype=dtype)
    M, rtol = precondition(target, "jacobi", A), RTOLS[dtype.name]
    result = solve(target, method, A, dtype.type(0.7) * b, M=M, rtol=rtol)
    assert_straight(result, rtol, 0.7)
    assert result.iterations <= 15


@pytest.mark.parametrize("guess", [None, "random"])
@pytest.mark.parametrize("kind", ["jacobi", "sgs", "ilu0", "factor", "int8"])
@pytest.mark.parametrize(
    ("precision", "penalty"),
    [("float64", 1e12), ("float64", 1e30), ("float64", 1e100), ("float32", 1e30)],
)
def test_a_grid_is_as_right_as_with_its_boundary_eliminated(
    fast_target, method, precision, penalty, kind, guess, rng
):
    def error(A, b, rows):
        A = bs.CSR(A.astype(precision)).to(fast_target.device)
        A = bs.quantize(A) if kind == "int8" else A
        M = getattr(bs, "sgs" if kind == "int8" else kind)(A)
        result = solve(fast_target, method, A, b, guess and x0[rows], M=M, rtol=rtol)
        assert result.converged
        return abs(result.x - x[rows]).max()

    A, load, held, inner, x = held_grid(24)
    x0, rtol = rng.uniform(size=len(x)), 10 * RTOLS[precision]
    ours = error(A + sp.diags_array(penalty * held), np.where(held, penalty * x, load), ...)
    # D makes the tolerance four times as wide. Where each solve stops under it is chance.
    assert ours <= 10 * max(error(*inner, ~held), 4 * rtol)


@pytest.mark.parametrize("size", [1e6, 1e30])
@pytest.mark.parametrize("general", ["bicgstab", "gmres"])
def test_rows_in_other_units_hide_nothing(general, size, rng):
    _, _, held, (A, _), x = held_grid(30)
    units, x = np.where(rng.random(A.shape[0]) < 0.03, size, 1), 1 + x[~held]
    large = sp.csr_array(sp.diags_array(units) @ A)
    result = getattr(bs, general)(large, large @ x, M=bs.jacobi(large), rtol=1e-8)
    assert result.converged
    assert np.linalg.norm(A @ (x - result.x)) <= 100 * 1e-8 * np.linalg.norm(A @ x)


FORMS = {
    **{name: (form, {}) for name, form in STORED_ORDERS.items()},
    "lower": (sp.tril, {"uplo": "L"}),
    "int8": (bs.quantize, {}),
    "int8 alone": (functools.partial(bs.quantize, keep_exact=False), {}),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_matrix_has_its_rows_read(target, name):
    (A, b), (form, options) = held_chain(n=12), FORMS[name]
    matrix = form(bs.CSR(A).to(target.device) if "int8" in name else A)
    M = precondition(target, "jacobi", A)
    assert_straight(solve(target, "cg", matrix, b, M=M, rtol=1e-8, **options), 1e-8)


def verdict(target, A, b, x, **options):
    return solve(target, "gmres", A, np.array(b), np.array(x), maxiter=0, **options).converged


@pytest.mark.parametrize(("large", "slack"), [(9e3, 100), (1.1e4, 1)])
def test_a_penalty_row_takes_away_the_slack(target, large, slack):
    A, b = np.diag([large, 1, 0]), [large, 0, 0]  # so D b is the first unit vector
    assert verdict(target, A, b, [1, 0.99e-5 * slack, 0])
    assert not verdict(target, A, b, [1, 1.01e-5 * slack, 0])


def test_a_large_row_is_no_penalty_unless_its_diagonal_stands_out(target):
    assert verdict(target, [[1e9, 1.1e5], [0, 1]], [1e9, 0], [1, 0.99e-3])
    assert not verdict(target, [[1e9, 0.9e5], [0, 1]], [1e9, 0], [1, 0.99e-3])


def test_duplicates_are_added_before_a_row_is_measured(target):
    A = sp.csr_array(([1e9, 1e12, 1, -1e12], [0, 0, 1, 0], [0, 1, 4]))
    assert not verdict(target, A, [1e9, 0], [1, 1.0])
    assert verdict(target, A, [1e9, 0], [1, 0.0])


def test_atol_and_an_operator_have_the_first_test_alone(target):
    A, b, x = np.diag([1e9, 1]), [1e9, 0], [1, 1.0]
    assert not verdict(target, A, b, x, atol=0.9)
    assert verdict(target, A, b, x, atol=1.1)
    assert verdict(target, aslinearoperator(A), b, x)


def test_a_solve_that_stops_short_says_so_and_reports_the_plain_residual(method):
    A, b = held_chain()
    cycle = {"restart": 2} if method == "gmres" else {}
    result = getattr(bs, method)(A, b, M=bs.jacobi(A), maxiter=2, history=True, **cycle)
    assert result.reason is bs.Reason.MAXITER
    assert result.history[0] == 1
    assert result.history[-1] == result.residual
    assert_honest(result, A.toarray(), b)


def test_each_world_and_column_has_its_own_weights(target, method):
    chains = [held_chain(penalty) for penalty in (2, 1e30, 1e3)]
    A = np.array([A.toarray() for A, _ in chains])
    b = np.array([np.column_stack([b, np.ones(11)]) for _, b in chains])
    together = solve(target, method, A, b, M=precondition(target, "jacobi", A))
    assert together.converged.all()
    for world in range(3):
        alone = solve(
            target, method, A[world], b[world], M=precondition(target, "jacobi", A[world])
        )
        assert_same_result(together, alone, world)


@pytest.mark.parametrize("keep_exact", [None, True, False], ids=["exact", "int8", "int8 alone"])
def test_a_graph_sees_penalties_that_come_after_its_capture(cuda_target, keep_exact):
    def step():
        M.refactor(A.data if keep_exact is None else operator.update(A.data))
        results.append(solver.solve(b, out=x))

    (free, pull), (held, load), results = held_chain(2, n=5), held_chain(n=5), []
    A, b, x = bs.CSR(free).to(cuda_target.device), cuda_target.put(pull), cuda_target.put(pull)
    operator = A if keep_exact is None else bs.quantize(A, keep_exact=keep_exact)
    M = bs.jacobi(operator, errors="status")
    solver = bs.KrylovSolver(operator, M=M, rtol=1e-8, maxiter=8)
    step()
    graph = capture(cuda_target.xp, step)
    cuda_target.overwrite(A.data, held.data)
    cuda_target.overwrite(b, load)
    graph.launch()
    assert fetch(results[-1].converged)
    np.testing.assert_allclose(fetch(x), np.linspace(0, 1, 5), atol=ERROR_PER_RTOL * 1e-8)
