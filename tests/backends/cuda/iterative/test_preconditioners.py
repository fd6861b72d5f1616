"""Block inverses and triangular sweeps, against LAPACK and the CPU."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from blocksolve.backends.cuda.iterative.sweeps import DIRECT_LAUNCHES
from blocksolve.backends.protocols.iterative import Matvec
from tests.backends.cuda.kernel_pairs import (
    UNTOUCHED,
    block_matrix,
    chain,
    dense_stack,
    on_both,
    put,
    scattered,
    some_gates,
)
from tests.cuda_host import real_gpu_present
from tests.oracles import assert_close, assert_same_bits
from tests.targets import fetch


def layers(count, width):
    """`count` layers of `width` nodes, with a short chain that makes some levels narrow."""
    wide = sp.eye_array(count * width, k=width)
    links = np.arange(width - 1, width + 4)
    return wide + sp.coo_array((np.ones(5), (links, links + 1)), wide.shape)


def apply_on_both(target, make, x, gate=None):
    """Make a preconditioner by `make(device)`, and apply it as a solver does."""

    def run(backend):
        y = put(backend, np.full_like(x, UNTOUCHED))
        matvec = backend.upload(Matvec(x, None, x.shape[0], x.shape[2], gate))
        make(backend.name)._apply(matvec._replace(y=y))
        return [y]

    (ours,), (cpu,) = on_both(target, run)
    np.testing.assert_array_equal(ours == UNTOUCHED, cpu == UNTOUCHED)
    assert_close(ours[cpu != UNTOUCHED], cpu[cpu != UNTOUCHED])
    return ours


@pytest.mark.parametrize(
    "sizes", [[1] * 129, [5] * 27, [1, 2, 1, 9, 1, 1, 1], [32, 3, 33]], ids=len
)
def test_blocks_of_any_sizes_are_inverted_with_pivoting(cuda_target, dtype, rng, sizes):
    # Each block's large entries are off its diagonal.
    blocks = [np.roll(np.eye(k) * (k + 1), 1, 0) + rng.uniform(-1, 1, (k, k)) / 2 for k in sizes]
    one = sp.block_diag(blocks, format="csr")
    A = bs.CSR((np.outer([1, -3], one.data).astype(dtype), one.indices, one.indptr))
    x, offsets = rng.standard_normal((2, sum(sizes), 2)).astype(dtype), np.cumsum([0, *sizes])

    def make(device):
        return bs.jacobi(A, offsets, device=device)

    assert_close(apply_on_both(cuda_target, make, x), np.linalg.solve(dense_stack(A), x))
    apply_on_both(cuda_target, make, x, some_gates(4))


@pytest.mark.parametrize("make", [bs.jacobi, bs.sgs, bs.ilu0])
def test_failures_are_reported_at_the_rows_that_the_cpu_names(cuda_target, dtype, rng, make):
    A = block_matrix(rng, chain(40), 3, dtype, worlds=4)
    A.data[1, 0, :, 1], A.data[2, 3 * 33, 2, 2], A.data[3, 3 * 20 + 1, 1, 0] = 0, np.nan, np.inf
    ours, cpu = on_both(cuda_target, lambda on: [make(A, device=on.name, errors="status").status])
    np.testing.assert_array_equal(ours, cpu)
    assert ours[0][0] == 0
    assert ours[0][2]
    assert ours[0][1] or make is bs.ilu0  # which boosts that pivot


@pytest.mark.parametrize("make", [bs.sgs, bs.ilu0])
@pytest.mark.parametrize(("size", "count"), [(1, 70), (3, 33), (5, 12), (33, 3)])
def test_sweeps_over_narrow_levels(cuda_target, dtype, rng, make, size, count):
    A = block_matrix(rng, scattered(rng, count, 2), size, dtype)
    x = rng.standard_normal((2, count * size, 2)).astype(dtype)
    apply_on_both(cuda_target, lambda device: make(A, device=device), x, some_gates(4))


@pytest.mark.parametrize("gated", [False, True])
def test_sweeps_over_wide_levels(cuda_target, rng, gated):
    A = block_matrix(rng, layers(5, 140), 3, "float64")
    x, gate = rng.standard_normal((2, A.shape[0], 1)), some_gates(2) if gated else None
    apply_on_both(cuda_target, lambda device: bs.ilu0(A, device=device), x, gate)
    apply_on_both(cuda_target, lambda device: bs.ilu0(A, device=device).T, x, gate)


@pytest.mark.parametrize("storage", ["int8", "int16"])
def test_sweeps_over_quantized_blocks(cuda_target, dtype, rng, storage):
    A = block_matrix(rng, scattered(rng, 30, 2), 5, dtype)
    x = rng.standard_normal((2, 150, 2)).astype(dtype)
    apply_on_both(cuda_target, lambda on: bs.sgs(bs.quantize(A, storage, device=on)), x)


def test_a_tridiagonal_matrix_takes_one_launch_a_sweep(machine, rng):
    A, b = block_matrix(rng, chain(500), 1, "float64", worlds=1), rng.standard_normal((1, 500))
    x = bs.ilu0(A, device="cuda").solve(b)
    assert_close(x[0], np.linalg.solve(dense_stack(A)[0], b[0]))
    kernels = [launch.kernel for launch in machine.launches]
    assert (kernels.count("factor_levels"), kernels.count("sweep_levels")) == (1, 2)


def test_many_launches_are_replayed_for_any_vectors(machine, rng):
    import cupy

    A = block_matrix(rng, layers(DIRECT_LAUNCHES + 1, 600), 1, "float64", worlds=1)
    P, b = bs.ilu0(A, device="cuda"), rng.standard_normal((1, A.shape[0]))
    expected, x = P.solve(b), cupy.asarray(b)
    assert_same_bits(fetch(P.refactor(2 * A.data).solve(x, out=x)), expected / 2)
    assert machine.graph_launches == 2
    # A solver leaves a system shut once it has converged, and the next caller must find it open.
    P._apply(Matvec(x, x, 1, 1, cupy.zeros(1)))
    assert_same_bits(P.solve(b), expected / 2)


@pytest.mark.gpu
@pytest.mark.parametrize("make", [bs.identity, bs.jacobi, bs.sgs, bs.ilu0, bs.factor])
def test_cupys_own_solver_takes_a_preconditioner(rng, make):
    if not real_gpu_present():
        pytest.skip("needs a GPU")
    import cupy
    import cupyx.scipy.sparse.linalg

    A = block_matrix(rng, scattered(rng, 200, 2), 1, "float64", 1, symmetric=True)
    A, b = sp.csr_matrix(A.to_scipy(0)), rng.standard_normal(200)
    on_gpu, M = cupyx.scipy.sparse.csr_matrix(A), make(A, device="cuda")
    x, info = cupyx.scipy.sparse.linalg.cg(on_gpu, cupy.asarray(b), M=M)
    assert info == 0
    assert np.linalg.norm(b - A @ x.get()) <= 1e-5 * np.linalg.norm(b)
