"""Krylov solves in the caller's graphs, and what an eager one asks of the host."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from blocksolve.backends.cuda.iterative import krylov
from blocksolve.iterative.driver import FIELDS, ITERATIONS_PER_WAIT
from tests.backends.cuda.checking import capture, orders_of
from tests.backends.cuda.iterative.test_preconditioners import layers
from tests.backends.cuda.kernel_pairs import block_matrix, chain, dense_stack, scattered
from tests.backends.cuda.test_instances import INSTANCES
from tests.oracles import assert_close, assert_same_bits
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


@pytest.mark.parametrize(("size", "errors"), [(1, "raise"), (3, "status")])
def test_cg_with_jacobi_takes_four_kernels_and_a_host_call_for_eight(machine, rng, size, errors):
    A = sp.kron(sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(90, 90)), np.eye(3))
    A, b, counts = bs.BSR(A, blocksize=size).to("cuda"), rng.standard_normal(270), []
    for maxiter in 8, 24:
        solver = bs.KrylovSolver(A, M=bs.jacobi(A, errors=errors), maxiter=maxiter)
        solver.solve(b)
        machine.launches.clear()
        machine.graph_launches = machine.downloads = 0
        assert solver.solve(b).iterations == maxiter
        counts.append([len(machine.launches), machine.graph_launches, machine.downloads])
    assert np.diff(counts, axis=0).tolist() == [[4 * 16, 2, 2]]


@pytest.mark.parametrize("method", ["cg", "bicgstab", "minres"])
def test_systems_that_rest_for_a_checkpoint_keep_their_bits(cuda_target, rng, method):
    """No system can reach this tolerance, so each takes checkpoints at turns of its own."""
    A = block_matrix(rng, chain(20), 1, "float32", worlds=4, symmetric=True)
    diagonal = A.indices == np.repeat(np.arange(20), np.diff(A.indptr))
    A.data[:, diagonal, 0, 0] *= [[3], [30], [1], [0.4]]
    A, b = A.to(cuda_target.device), rng.standard_normal((4, 20, 2))
    resting, watched = (
        bs.KrylovSolver(A, method, M=bs.jacobi(A), rtol=1e-9, maxiter=19, history=history).solve(b)
        for history in (False, True)
    )
    assert len(np.unique(resting.iterations)) > 2
    for name in "x", *FIELDS:
        assert_same_bits(getattr(resting, name), getattr(watched, name))


def test_a_solver_keeps_its_graph_only_while_its_arrays_stay(cuda_target, rng):
    A, other = (
        block_matrix(rng, graph, 1, "float64", 1, symmetric=True).to(cuda_target.device)
        for graph in (chain(9), scattered(rng, 9, 2))
    )
    M, b = bs.jacobi(A), np.ones((1, 9))
    solver = bs.KrylovSolver(A, M=M, rtol=1e-12)
    for matrix in A, 2 * A, other:
        M.refactor(matrix)
        x = solver.update(matrix).solve(b).x
        assert_same_bits(x, bs.cg(matrix, b, M=bs.jacobi(matrix), rtol=1e-12).x)


@pytest.mark.parametrize("columns", [1, 33])
def test_the_last_chunk_to_finish_runs_the_program(cuda_target, rng, monkeypatch, columns):
    monkeypatch.setattr(krylov, "MOST_CHUNKS", 2)
    n = 2 * krylov.CHUNK_ROWS + 5
    A = block_matrix(rng, scattered(rng, n, 4 if columns == 1 else 1), 1, "float64", symmetric=True)
    b, on_gpu = rng.standard_normal((2, n, columns)), A.to(cuda_target.device)
    solver = bs.KrylovSolver(on_gpu, M=bs.jacobi(on_gpu), maxiter=2)
    first, *others = (solver.solve(b).x for _ in orders_of(cuda_target))
    assert_close(first, bs.cg(A, b, M=bs.jacobi(A), maxiter=2).x)
    for x in others:
        assert_same_bits(x, first)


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
