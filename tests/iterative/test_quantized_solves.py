"""Iterating in int8 costs few iterations and no accuracy."""

import functools
import pickle

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from bench.problems import euler, poisson, springs, vectors
from tests.iterative.systems import (
    SYMMETRIC_METHODS,
    assert_converged,
    assert_honest,
    assert_same_result,
    dense_of,
    make_system,
    norms,
    precondition,
    solve,
    system_for,
)
from tests.problems import B

RTOL = 1e-10
# Density, three momenta and energy, in units such as the SI's.
SI_UNITS = [1.2, 400, 400, 400, 1.4e5]


@functools.cache
def workload(symmetric):
    return springs(14, 14, 14, stiffness=10).tobsr((3, 3)) if symmetric else euler((12, 12, 12))


def cloth(stiffness):
    return springs(30, 30, stiffness=stiffness).tobsr((3, 3)).sorted_indices()


def exact_and_quantized(target, method, kind, A, b, storage="int8"):
    """The results of both solves, each of which must reach `RTOL`."""
    results = []
    for operator in A, bs.quantize(A, storage, device=target.device):
        M = precondition(target, kind, operator)
        results.append(solve(target, method, operator, b, M=M, rtol=RTOL))
        assert_converged(results[-1], A, b, RTOL)
    return results


@pytest.mark.parametrize("kind", ["identity", "jacobi", "sgs"])
def test_a_flow_and_a_soft_solid_stay_in_int8(monkeypatch, fast_target, method, kind):
    if method not in SYMMETRIC_METHODS:
        monkeypatch.undo()  # the flow is large enough
    A = workload(method in SYMMETRIC_METHODS)
    exact, quantized = exact_and_quantized(fast_target, method, kind, A, vectors(A.shape[0]))
    assert quantized.exact_iterations == 0
    assert quantized.iterations <= 1.3 * exact.iterations + 10 * (method == "minres")


@pytest.mark.parametrize("kind", ["jacobi", "sgs"])
@pytest.mark.parametrize("method", ["bicgstab", "gmres"])
def test_so_does_a_flow_in_si_units(fast_target, method, kind):
    A = workload(symmetric=False).copy()
    A.data *= np.divide.outer(SI_UNITS, SI_UNITS)
    b = vectors(A.shape[0]) * np.resize(SI_UNITS, A.shape[0])
    exact, quantized = exact_and_quantized(fast_target, method, kind, A, b)
    assert quantized.exact_iterations == 0
    assert quantized.iterations <= 1.3 * exact.iterations


@pytest.mark.parametrize("kind", ["jacobi", "sgs"])
@pytest.mark.parametrize(("stiffness", "storage"), [(30, "int8"), (100, "int16")])
def test_a_soft_cloth_stays_in_integers(fast_target, kind, stiffness, storage):
    A, b = cloth(stiffness), vectors(2700)
    exact, quantized = exact_and_quantized(fast_target, "cg", kind, A, b, storage)
    assert quantized.exact_iterations == 0
    assert quantized.iterations <= 1.3 * exact.iterations


@pytest.mark.parametrize("storage", ["int8", "int16"])
@pytest.mark.parametrize("kind", ["jacobi", "sgs"])
def test_a_stiff_cloth_is_solved_as_without_integers(fast_target, symmetric_method, kind, storage):
    A, b = cloth(1e4), vectors(2700)
    assert_same_result(*exact_and_quantized(fast_target, symmetric_method, kind, A, b, storage))


@pytest.mark.parametrize("storage", ["int8", "int16"])
def test_stiffness_that_units_hide_is_found_on_the_way(fast_target, storage, rng):
    A, units = cloth(1e4), sp.diags_array(2.0 ** rng.integers(-1, 2, 2700))
    A, b = (units @ A @ units).tobsr((3, 3)), vectors(2700)
    exact, quantized = exact_and_quantized(fast_target, "cg", "jacobi", A, b, storage)
    assert 0 < quantized.exact_iterations < quantized.iterations <= 1.3 * exact.iterations + 10


def test_each_update_judges_each_world(target, dtype):
    soft, stiff = (springs(3, 2, stiffness=k).tobsr((3, 3)).astype(dtype) for k in (0.3, 300))
    A = bs.BSR((np.array([soft.data, stiff.data]), soft.indices, soft.indptr))
    Q, b = bs.quantize(A, device=target.device), vectors(2, 18, 2, dtype=dtype)
    for is_stiff in [False, True], [True, False]:
        result = solve(target, "cg", Q, b, maxiter=2)
        assert (result.exact_iterations == 2 * np.c_[is_stiff, is_stiff]).all()
        Q.update(A.data[::-1].copy())


@pytest.mark.parametrize("kind", ["jacobi", "sgs"])
@pytest.mark.parametrize("sort", ["small", "thin", "scalar", "float32"])
def test_integers_that_are_no_faster_go_unused(monkeypatch, sort, kind):
    monkeypatch.undo()
    A = {
        "small": lambda: cloth(1),
        "thin": lambda: workload(symmetric=True),
        "scalar": lambda: poisson(300, 300) + sp.eye_array(90_000),
        "float32": lambda: springs(18, 18, 18, stiffness=1).tobsr((3, 3)).astype(np.float32),
    }[sort]()
    b = vectors(A.shape[0], dtype=A.dtype)
    assert_same_result(*(bs.cg(B, b, M=getattr(bs, kind)(B)) for B in (A, bs.quantize(A))))


@pytest.mark.parametrize("make", [bs.ilu0, bs.factor])
def test_a_strong_preconditioner_gets_the_exact_product(make):
    A, b = cloth(1), vectors(2700)
    assert_same_result(*(bs.cg(B, b, M=make(A), rtol=RTOL) for B in (A, bs.quantize(A))))


def test_a_pickle_switches_as_the_original_does(target):
    Q = bs.quantize(springs(3, 2, stiffness=1e6), device=target.device)
    objects = Q, bs.sgs(Q)
    first, second = (
        solve(target, "cg", A, vectors(18), M=M)
        for A, M in (objects, pickle.loads(pickle.dumps(objects)))
    )
    assert first.converged
    assert first.exact_iterations > 0
    assert_same_result(second, first)


@pytest.mark.parametrize("kind", ["identity", "sgs"])
def test_each_world_switches_by_itself(target, method, kind):
    # Rounding takes the coupling of the second world, and so its smallest eigenvalue, far off.
    A = np.array([[[1, c], [c, 1]] for c in (0.3, 0.9999, 0.3)])
    b, Q = np.array([B, B, B]), bs.quantize(A, blocksize=1, device=target.device)
    result = solve(target, method, Q, b, M=precondition(target, kind, Q), rtol=RTOL, maxiter=100)
    assert_converged(result, A, b, RTOL)
    assert (result.exact_iterations > 0).tolist() == [False, True, False]
    assert_same_result(result, result, 0, 2)


@pytest.mark.parametrize(("batch", "columns"), [(None, None), (2, 2)])
def test_every_shape_is_solved_beyond_the_precision_of_int8(target, method, dtype, batch, columns):
    system, rtol = system_for(method, dtype, batch), 100 * np.finfo(dtype).eps
    Q, b = bs.quantize(system.matrix, device=target.device), system.rhs(columns)
    result = solve(target, method, Q, b, M=bs.sgs(Q), rtol=rtol)
    assert_converged(result, system.dense, b, rtol)
    assert not np.any(result.exact_iterations)


def test_int16_is_solved_too(target, method):
    system = system_for(method)
    _, result = exact_and_quantized(target, method, "jacobi", system.scipy, system.rhs(), "int16")
    assert result.exact_iterations == 0


def test_the_report_is_of_the_exact_system_when_a_solve_stops_short(target, method):
    system = system_for(method)
    Q, b = bs.quantize(system.matrix, device=target.device), system.rhs()
    cycle = {"restart": 3} if method == "gmres" else {}
    result = solve(target, method, Q, b, rtol=RTOL, maxiter=1, history=True, **cycle)
    assert result.reason is bs.Reason.MAXITER
    assert result.history[-1] == result.residual
    assert_honest(result, system.dense, b, RTOL)


def test_a_tolerance_beyond_the_precision_still_stagnates(fast_target, method):
    system = system_for(method, np.float32)
    Q = bs.quantize(system.matrix, device=fast_target.device)
    result = solve(fast_target, method, Q, system.rhs(), rtol=0, maxiter=10_000)
    assert result.reason is bs.Reason.STAGNATED
    assert result.iterations < 150


def test_the_judge_is_the_live_matrix_even_without_an_update(fast_target, method):
    old, new = (system_for(method, seed=seed) for seed in (1, 2))
    A = old.matrix.to(fast_target.device)
    Q = bs.quantize(A)
    fast_target.overwrite(A.data, new.values)
    result = solve(fast_target, method, Q, new.rhs(), rtol=RTOL)
    assert_converged(result, new.dense, new.rhs(), RTOL)


def test_without_the_exact_values_the_quantized_system_is_solved(target, method, dtype):
    system, rtol = system_for(method, dtype), 30 * np.finfo(dtype).eps
    Q, b = bs.quantize(system.matrix, keep_exact=False, device=target.device), system.rhs()
    result = solve(target, method, Q, b, M=bs.sgs(Q), rtol=rtol)
    assert_converged(result, dense_of(target, Q), b, rtol)
    assert norms(system.dense, result.x, b)[0] > 1e-4
    assert result.exact_iterations == 0


@pytest.mark.parametrize("keep_exact", [True, False])
def test_symmetry_is_checked(target, symmetric_method, keep_exact):
    Q = bs.quantize(make_system(False).matrix, keep_exact=keep_exact, device=target.device)
    with pytest.raises(bs.NotSymmetricError, match="gmres"):
        solve(target, symmetric_method, Q, np.ones(24))


def test_one_triangle_is_enough(target, symmetric_method):
    system = make_system()
    Q = bs.quantize(sp.tril(system.scipy, format="csr"), uplo="L", device=target.device)
    result = solve(target, symmetric_method, Q, system.rhs(), M=bs.sgs(Q))
    assert_converged(result, system.dense, system.rhs())
    with pytest.raises(ValueError, match="uplo"):
        solve(target, symmetric_method, Q, system.rhs(), uplo="L")


@pytest.mark.parametrize("keep_exact", [True, False])
def test_a_nan_from_an_update_stops_its_own_world(target, method, keep_exact):
    system = system_for(method, batch=2)
    Q = bs.quantize(system.matrix, keep_exact=keep_exact, device=target.device)
    system.values[0, system.slot(4, 2)] = np.nan
    result = solve(target, method, Q.update(system.values), system.rhs())
    assert result.reason.tolist() == [bs.Reason.NONFINITE, bs.Reason.CONVERGED]


def test_a_solver_cannot_move_a_quantized_matrix(cuda_target):
    with pytest.raises(ValueError, match="quantize"):
        solve(cuda_target, "cg", bs.quantize(make_system().matrix), np.ones(24))
