"""Offsets past 2³¹ work or are refused, and what does not fit on the card says how much it needs.

Each large job is launched whole, in memory that costs nothing until it is touched. Only the last
thread blocks of each grid run, so only the last world has values, and only its answer is right.
"""

import sys

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from blocksolve.backends.cuda import open_backend
from blocksolve.backends.cuda.runtime.device import open_device
from tests import patterns
from tests.backends.cuda.kernel_pairs import block_matrix, chain
from tests.cuda_host import stand_in
from tests.oracles import assert_close, assert_product, assert_solves
from tests.problems import make_problem

# With 2,048 entries in a world's vectors and in its factor, the last world's offsets need 33 bits.
WORLDS = 2**21 + 1
FAMILIES = {
    "diagonal": lambda: patterns.diagonal(2048),
    "packed": lambda: patterns.full(64),
    "tree": lambda: patterns.chain(1025),
    "supernodal": lambda: patterns.full(128),
}


@pytest.fixture
def huge():
    if sys.platform != "linux":
        pytest.skip("needs memory that is mapped but never touched")
    with stand_in(last_blocks=20, free_bytes=2**50):
        yield open_device(0)


def as_last(device, contents):
    """A batch of zeros that ends with `contents`."""
    array = device.empty((WORLDS, *contents.shape), contents.dtype)
    device.copy(array[-1], contents)
    return array


def batch_ending_with(device, A):
    return type(A)((as_last(device, A.data), A.indices, A.indptr))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_last_world_of_a_vast_batch_is_solved(huge, family):
    problem = make_problem(FAMILIES[family](), np.float32)
    b, A = problem.rhs(-(-2048 // problem.n)), batch_ending_with(huge, problem.matrix)
    F = bs.factor(A, errors="status")
    assert F.plan.nnz * WORLDS > 2**32
    problem.assert_solved(F.solve(as_last(huge, b))[-1].get(), b)


def test_so_is_its_indefinite_system_and_its_schur_complement(huge, rng):
    problem = make_problem(patterns.full(64), np.float32)
    A, b = batch_ending_with(huge, problem.matrix), problem.rhs(32)
    F = bs.factor(A, errors="status", assume_a="sym", refine=2)
    problem.assert_solved(F.solve(as_last(huge, b))[-1].get(), b)
    J = rng.standard_normal((32, 64), np.float32)
    S = bs.factor(A, errors="status").schur(as_last(huge, J))[-1].get()
    assert_close(S, J @ np.linalg.solve(problem.dense, J.T), amplification=10)


@pytest.mark.parametrize("size", [1, 3])
def test_so_are_its_products_and_preconditioners(huge, rng, size):
    one = block_matrix(rng, chain(342 // size), size, "float32", worlds=1, symmetric=True)
    one = bs.BSR(one.to_scipy(0)) if size > 1 else bs.CSR(one.to_scipy(0).tocsr())
    A, dense = batch_ending_with(huge, one), one.to_scipy().toarray()
    x = rng.standard_normal((342, 6), np.float32)
    on_gpu = as_last(huge, x)
    assert_product((A @ on_gpu)[-1].get(), dense, x)
    # With no fill, the incomplete factors are whole.
    assert_solves(sp.csr_array(dense), bs.ilu0(A, errors="status").solve(on_gpu)[-1].get(), x)
    assert_close(bs.jacobi(A, errors="status").solve(on_gpu)[-1].get(), bs.jacobi(one).solve(x))


def test_so_is_its_krylov_solve(huge, monkeypatch, rng):
    monkeypatch.setattr(huge, "multiprocessors", 2**30)  # so that no grid takes turns
    diagonal = np.resize(np.float32([1, 2]), 2048)  # two eigenvalues, so two iterations
    A, b = batch_ending_with(huge, bs.CSR(sp.diags_array(diagonal))), rng.random(2048, np.float32)
    assert_close(bs.cg(A, as_last(huge, b), maxiter=2).x[-1].get(), b / diagonal)


def test_so_is_its_quantized_product(huge, rng):
    one = bs.BSR(block_matrix(rng, chain(30), 5, "float32", worlds=1).to_scipy(0))
    x = rng.standard_normal((150, 1), np.float32)
    Q = bs.quantize(batch_ending_with(huge, one))
    assert Q.nbytes > 2**32
    assert_close((Q @ as_last(huge, x))[-1].get(), bs.quantize(one) @ x, amplification=10)


def test_so_are_its_assembly_and_its_hessian(huge, rng):
    assembler = bs.Assembler(76, np.arange(75)[:, None] + [0, 1], blocksize=3)
    K = rng.standard_normal((75, 6, 6), np.float32)
    assert_close(assembler.assemble(as_last(huge, K)).data[-1].get(), assembler.assemble(K).data)
    M, J, d = (rng.random(shape, np.float32) for shape in [(46, 46), (46, 46), 46])
    H = bs.hessian(*(as_last(huge, array) for array in (M, J, d)))
    assert_close(H[-1].get(), M + J.T * d @ J)


def test_so_are_its_contacts(huge, rng):
    M, values = sp.csr_array(np.eye(64, dtype=np.float32) + 1), rng.random((64, 32), np.float32)
    M = sp.block_diag([M[:32, :32], M[32:, 32:]], "csr")
    columns, d = rng.integers(64, size=(64, 32), dtype=np.int32), rng.random(64, np.float32)
    J = bs.Jacobian(as_last(huge, values), as_last(huge, columns), n=64)
    H = bs.ContactMatrix(batch_ending_with(huge, bs.CSR(M)), J, as_last(huge, d))
    dense, b = H.to_scipy(-1), rng.random((64, 32), np.float32)
    assert_solves(dense, bs.factor(H, errors="status").solve(as_last(huge, b))[-1].get(), b)
    assert_close((H @ as_last(huge, b))[-1].get(), dense @ b)


def test_more_columns_than_a_loop_can_count_are_refused(huge):
    F = bs.factor(np.eye(1, dtype=np.float32), device="cuda")
    with pytest.raises(ValueError, match=r"columns is 2,147,483,647.*fewer"):
        F.solve(huge.empty((1, 2**31 - 1), np.float32))


def test_a_grid_that_no_gpu_can_launch_is_refused(huge):
    A = bs.CSR((huge.empty((2**11, 1), np.float32), [0], [0, 1]))
    with pytest.raises(ValueError, match=r"grid of 2,147,483,648 thread blocks.*fewer"):
        A @ huge.empty((2**11, 1, 2**27), np.float32)


def test_so_is_an_index_table_that_a_loop_cannot_walk(host_device):
    with pytest.raises(ValueError, match="index table needs 2,147,483,647 entries"):
        open_backend(0).upload((np.broadcast_to(np.int32(0), 2**31 - 1),))


@pytest.mark.parametrize("room", ["free_bytes", "pool_limit"])
def test_what_does_not_fit_says_what_it_needs(machine, host_device, room):
    A = bs.CSR((np.ones((10**4, 2048), np.float32), np.arange(2048), np.arange(2049)))
    setattr(machine, room, 5 * 10**7)
    assert host_device.free_bytes() == 5 * 10**7
    with pytest.raises(MemoryError, match=r"the factor needs at least 0\.08 GB, but 0\.05 GB"):
        bs.factor(A, device="cuda")
    with pytest.raises(MemoryError, match=r"at least 0\.08 GB more.*cuda:0"):
        A.to("cuda")


def test_memory_that_another_pool_holds_is_not_taken_for_used(machine, host_device):
    machine.free_bytes, machine.allocator = 2**20, object()
    assert host_device.free_bytes() > 2**30
