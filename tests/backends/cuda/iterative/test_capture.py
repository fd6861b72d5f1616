"""Krylov solves in the caller's graphs, and what an eager one asks of the host."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from blocksolve.iterative.driver import FIELDS, ITERATIONS_PER_WAIT
from tests.backends.cuda.checking import capture, orders_of
from tests.backends.cuda.iterative.test_preconditioners import layers
from tests.backends.cuda.kernel_pairs import block_matrix, chain, dense_stack, scattered
from tests.backends.cuda.test_instances import INSTANCES
from tests.oracles import assert_same_bits
from tests.targets import fetch

RTOL = 1e-5
LIMITS = {
    "cg": {"maxiter": 14},
    "minres": {"maxiter": 14},
    "bicgstab": {"maxiter": 10},
    "gmres": {"maxiter": 5, "restart": 4},
}


@pytest.mark.parametrize("method", LIMITS)
@pytest.mark.parametrize(("quantized", "make"), [(False, bs.jacobi), (True, bs.sgs)])
def test_a_replay_gives_the_eager_bits_for_new_values(cuda_target, rng, method, quantized, make):
    graph = scattered(rng, 11, 2)
    old, new = (block_matrix(rng, graph, 3, "float32", 3, symmetric=True) for _ in range(2))
    A = old.to(cuda_target.device)
    operator = bs.quantize(A) if quantized else A
    M = make(operator, errors="status")
    solver = bs.KrylovSolver(operator, method, M=M, rtol=RTOL, **LIMITS[method])
    b, x = (cuda_target.put(np.zeros((3, 33), np.float32)) for _ in range(2))
    results = []

    def step():
        M.refactor(operator.update(A.data) if quantized else A.data)
        results.append(solver.solve(b, out=x))

    step()  # With b = 0 this takes no iteration, and must still prepare for all of them.
    recorded = capture(cuda_target.xp, step)
    rhs = rng.standard_normal((3, 33)).astype(np.float32) * np.float32([[1], [0], [1e9]])
    cuda_target.overwrite(A.data, new.data)
    cuda_target.overwrite(b, rhs)
    recorded.launch()
    replayed = fetch(x)
    report = {name: getattr(results[-1], name).get() for name in FIELDS}

    assert report["converged"].all()
    assert 0 == report["iterations"][1] < report["iterations"][0] < LIMITS[method]["maxiter"] * 4
    residual = rhs - np.einsum("wij,wj->wi", dense_stack(new), replayed)
    assert np.all(np.linalg.norm(residual, axis=1) <= RTOL * np.linalg.norm(rhs, axis=1))
    for _ in orders_of(cuda_target):
        step()
        assert_same_bits(fetch(x), replayed)
        for name, field in report.items():
            assert_same_bits(getattr(results[-1], name), field)
    if cuda_target.machine:
        used = {launch.instance for launch in cuda_target.machine.launches}
        assert used <= {name for _, name in INSTANCES}


def test_recorded_iterations_do_nothing_once_converged(cuda_target, rng):
    A = bs.CSR(block_matrix(rng, chain(20), 1, "float64", 1, symmetric=True).to_scipy(0))
    b, x = cuda_target.put(rng.standard_normal(20)), cuda_target.blank(20, np.float64)
    solver = bs.KrylovSolver(A.to(cuda_target.device), maxiter=40, rtol=1e-3)
    eager, results = solver.solve(b), []
    capture(cuda_target.xp, lambda: results.append(solver.solve(b, out=x))).launch()
    assert results[0].iterations.get() == eager.iterations < 10
    assert results[0].info.shape == ()
    assert_same_bits(fetch(x), fetch(eager.x))


@pytest.mark.parametrize("make", [bs.identity, bs.jacobi, bs.sgs, bs.ilu0])
def test_updates_products_and_preconditioners_are_captured(cuda_target, rng, make):
    old, new = (block_matrix(rng, layers(5, 600), 1, "float64", worlds=1) for _ in range(2))
    A, rhs = old.to(cuda_target.device), rng.standard_normal((1, old.shape[0]))
    Q, P = bs.quantize(A, blocksize=1), make(A, errors="status")
    b, x = cuda_target.put(rhs), cuda_target.blank(rhs.shape, rhs.dtype)

    def step():
        P.refactor(A.data).solve(Q.update(A.data).matvec(b, out=x), out=x)

    step()
    recorded, before = capture(cuda_target.xp, step), fetch(x)
    cuda_target.overwrite(A.data, new.data)
    recorded.launch()
    replayed = fetch(x)
    step()
    assert_same_bits(fetch(x), replayed)
    assert not np.array_equal(replayed, before)


def test_an_eager_solve_seldom_waits_and_allocates_nothing(machine, rng):
    import cupy

    A = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(60, 60))
    solver = bs.KrylovSolver(A, M=bs.jacobi(A, device="cuda"), device="cuda", rtol=1e-10)
    b, x = cupy.asarray(rng.standard_normal(60)), cupy.empty(60)
    solver.solve(b, out=x)
    machine.downloads = machine.uploads = machine.allocations = 0
    result = solver.solve(b, out=x)
    assert result.converged
    assert result.iterations >= 60
    assert machine.downloads <= result.iterations // ITERATIONS_PER_WAIT + 2 + len(FIELDS)
    assert machine.uploads == machine.allocations == 0


def test_what_needs_the_host_is_refused_during_capture(cuda_target, rng):
    A, other = (
        block_matrix(rng, graph, 1, "float64", 1, symmetric=True).to(cuda_target.device)
        for graph in (chain(9), sp.eye_array(9, k=2))
    )
    b, x = cuda_target.put(np.ones((1, 9))), cuda_target.blank((1, 9), np.float64)
    steering = {"callback": lambda x: None}, {"history": True}, {"M": lambda r: r}
    steered = [bs.KrylovSolver(A), *(bs.KrylovSolver(A, maxiter=9, **each) for each in steering)]
    cold, Q = bs.KrylovSolver(A, maxiter=9), bs.quantize(A)
    raising, quiet = bs.jacobi(A), bs.ilu0(A, errors="status")
    quiet.solve(b, out=x)

    def step():
        for solver in steered:
            with pytest.raises(ValueError, match="give it a maxiter"):
                solver.solve(b, out=x)
        with pytest.raises(ValueError, match="solve once before"):
            cold.solve(b, out=x)
        with pytest.raises(ValueError, match="errors='status'"):
            raising.refactor(A.data)
        for change in Q.update, quiet.refactor:
            with pytest.raises(ValueError, match="change the pattern"):
                change(other)
        quiet.solve(b, out=x)

    capture(cuda_target.xp, step).launch()
