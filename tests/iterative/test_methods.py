"""Every method solves every shape, and each system goes its own way."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from blocksolve.iterative.trace.recorder import Recorder
from tests import patterns
from tests.iterative.systems import (
    FIELDS,
    assert_converged,
    assert_same_result,
    make_system,
    solve,
    system_for,
)
from tests.oracles import assert_close, assert_same_bits
from tests.targets import fetch

SHAPES = [(None, None), (None, 3), (2, None), (3, 2)]


@pytest.mark.parametrize(("batch", "columns"), SHAPES)
def test_every_shape_is_solved(target, method, dtype, batch, columns):
    system = system_for(method, dtype, batch)
    b = system.rhs(columns)
    result = solve(target, method, system.matrix, b)
    assert (result.x.shape, result.x.dtype) == (b.shape, dtype)
    systems = tuple(count for count in (batch, columns) if count)
    assert {np.shape(getattr(result, name)) for name in FIELDS} == {systems}
    assert_converged(result, system.dense, b)


def test_a_tight_tolerance_gives_lapacks_answer(target, method, dtype):
    system, rtol = system_for(method, dtype), 20 * np.finfo(dtype).eps
    b = system.rhs()
    result = solve(target, method, system.matrix, b, rtol=rtol)
    assert_converged(result, system.dense, b, rtol)
    assert_close(result.x, np.linalg.solve(system.dense, b), np.linalg.cond(system.dense))


@pytest.mark.parametrize("method", ["minres", "gmres"])
def test_an_indefinite_system_is_solved(target, method):
    A = make_system().dense
    A[12:, 12:] *= -1
    result = solve(target, method, A, np.ones(24))
    assert_converged(result, A, np.ones(24))


def test_each_column_takes_an_iteration_for_each_eigenvalue_that_it_meets(target, method):
    A, b = np.diag([1.0, 2, 3, 4]), np.triu(np.ones((4, 5)), 1)
    result = solve(target, method, A, b, rtol=1e-12)
    assert result.iterations.tolist() == [0, 1, 2, 3, 4]
    assert_converged(result, A, b, 1e-12)


def test_a_world_that_runs_out_of_iterations_fails_alone(target, method):
    A, b = np.array([np.eye(6), np.diag(np.arange(1.0, 7)), 2 * np.eye(6)]), np.ones((3, 6))
    options = {"restart": 1} if method == "gmres" else {}
    result = solve(target, method, A, b, maxiter=2, **options)
    assert result.info.tolist() == [0, 2, 0]
    assert result.iterations.tolist() == [1, 2, 1]
    assert_close(result.x[::2], [[1] * 6, [0.5] * 6])


@pytest.mark.parametrize("form", [lambda A, device: A, bs.quantize], ids=["exact", "int8"])
def test_a_world_depends_neither_on_its_place_nor_on_the_others(target, method, form):
    def run(system, b):
        A = form(system.matrix, device=target.device)
        return solve(target, method, A, b, M=bs.jacobi(A, device=target.device))

    first, second = (system_for(method, batch=4, seed=seed) for seed in (1, 2))
    b, c = first.rhs(), second.rhs(seed=2)
    second.values[3], c[3] = first.values[0], b[0]
    c[0], c[1, 5] = 0, np.nan
    second.values[2] *= 1e30
    assert_same_result(run(second, c), run(first, b), 3, 0)


def test_a_column_depends_neither_on_its_place_nor_on_the_others(target, method):
    system = system_for(method)
    b = system.rhs(3)
    c = np.column_stack([0 * b[:, 1], np.full(system.n, np.inf), b[:, 0]])
    first, second = (solve(target, method, system.matrix, v) for v in (b, c))
    assert_same_result(second, first, (..., 2), (..., 0))


@pytest.mark.parametrize(("batch", "columns"), [(None, None), (3, 2)])
def test_a_long_system_is_solved_to_the_same_bits_each_time(fast_target, method, batch, columns):
    system = system_for(method, batch=batch, pattern=patterns.mesh(31, 37, dofs=3))
    b = system.rhs(columns)
    first, second = (solve(fast_target, method, system.matrix, b) for _ in range(2))
    assert_same_result(first, second)
    assert np.all(first.converged)
    x, b = (v.reshape(batch or 1, system.n, -1) for v in (first.x, b))
    for world, A in enumerate(system.worlds):
        residual = np.linalg.norm(b[world] - A @ x[world], axis=0)
        assert np.all(residual <= 1e-5 * np.linalg.norm(b[world], axis=0))


@pytest.mark.parametrize(("batch", "columns"), [(None, None), (3, 2)])
def test_the_thread_count_changes_no_bit(set_threads, method, dtype, batch, columns):
    system = system_for(method, dtype, batch, pattern=patterns.mesh(31, 37, dofs=3))
    results = []
    for count in 1, 2, 5:
        set_threads(count)
        M = bs.jacobi(system.matrix, 3)
        results.append(getattr(bs, method)(system.matrix, system.rhs(columns), M=M))
    assert np.all(results[0].converged)
    for result in results[1:]:
        assert_same_result(result, results[0])


@pytest.mark.parametrize("preconditioner", [None, bs.jacobi], ids=["plain", "jacobi"])
@pytest.mark.parametrize(("of_A", "of_b"), [(1, 0), (-1, 0), (0, 2), (0, -2), (-1, -2), (1, 2)])
def test_scaling_A_and_b_only_scales_x(fast_target, method, dtype, preconditioner, of_A, of_b):
    def run(system, b):
        M = preconditioner and preconditioner(system.matrix, device=fast_target.device)
        return solve(fast_target, method, system.matrix, b, M=M)

    system, unit = system_for(method, dtype), 2.0 ** (np.finfo(dtype).maxexp // 3)
    plain = run(system, system.rhs())
    scaled = run(system.with_values(system.values * unit**of_A), system.rhs() * unit**of_b)
    assert (scaled.info, scaled.iterations) == (0, plain.iterations)
    assert_close(scaled.x * unit ** (of_A - of_b), plain.x)


def test_the_inputs_are_unchanged(target, method):
    system = system_for(method, batch=2)
    A = system.matrix.to(target.device)
    b, x0 = target.put(system.rhs()), target.put(system.rhs(seed=2))
    before = [fetch(array) for array in (A.data, b, x0)]
    getattr(bs, method)(A, b, x0, M=bs.jacobi(A))
    for array, copy in zip((A.data, b, x0), before, strict=True):
        assert_same_bits(fetch(array), copy)


def test_x_lives_where_b_does(cuda_target, method):
    system = system_for(method)
    b = system.rhs()
    result = getattr(bs, method)(system.matrix.to(cuda_target.device), b)
    assert type(result.x) is np.ndarray
    assert_converged(result, system.dense, b)
    assert cuda_target.holds(getattr(bs, method)(system.matrix, cuda_target.put(b)).x)


@pytest.mark.parametrize("form", [lambda A, device: A, bs.quantize], ids=["exact", "int8"])
@pytest.mark.parametrize(
    ("A", "shape", "systems"),
    [
        (sp.csr_array((0, 0)), (0,), ()),
        (np.ones((2, 0, 0)), (2, 0, 3), (2, 3)),
        (np.ones((0, 1, 1)), (0, 1), (0,)),
        (np.ones((1, 1)), (1, 0), (0,)),
        (np.ones((1, 1)), (1,), ()),
    ],
    ids=["no rows", "no rows in a batch", "no worlds", "no columns", "one row"],
)
def test_the_smallest_sizes_are_solved(target, method, form, A, shape, systems):
    A = form(A, device=target.device)
    M = bs.jacobi(A, device=target.device)
    result = solve(target, method, A, np.ones(shape), M=M, history=True)
    assert_same_bits(result.x, np.ones(shape))
    assert np.shape(result.info) == result.history.shape[:-1] == systems
    assert not np.any(result.info)


def test_a_method_cannot_branch_on_a_scalar_while_it_is_recorded():
    with pytest.raises(TypeError, match="no value yet; branch with where"):
        bool(Recorder().scalar())
