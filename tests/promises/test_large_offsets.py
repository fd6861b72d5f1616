"""Offsets past 2³¹ work or are refused, and never wrap.

Pages that are never written cost nothing. The tests that must write 9 to 11 GB are thorough ones.
"""

import math
import mmap
import sys

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from blocksolve._runtime import memory
from tests import patterns
from tests.environment import THOROUGH
from tests.oracles import assert_close, assert_same_bits
from tests.problems import B, S, X, make_problem

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs memory that is only mapped")
thorough = pytest.mark.skipif(not THOROUGH, reason="takes 11 GB; set BLOCKSOLVE_THOROUGH=1")

MAP_NORESERVE = 0x4000


def unwritten(*shape):
    """float32 zeros."""
    pages = mmap.mmap(-1, 4 * math.prod(shape), mmap.MAP_PRIVATE | MAP_NORESERVE)
    pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.float32).reshape(shape)


def worlds_past(numbers_each):
    return 2**31 // numbers_each + 3


def spread_out(problem, slots):
    """The lower triangle, with so many slots in the other that it needs 2³¹ in all. And without."""
    rows, columns = problem.pattern.nonzero()
    read = rows >= columns
    indices, indptr = columns[read], np.r_[0, np.cumsum(np.bincount(rows[read]))]
    values = np.resize(problem.values[:, read], (worlds_past(slots), len(indices)))
    wide, unread = unwritten(len(values), slots), slots - len(indices)
    wide[:, unread:] = values
    padded = wide, np.r_[np.ones(unread, int), indices], np.r_[0, indptr[1:] + unread]
    if len(indices) == problem.n:  # all off the diagonal would be unread, which is a mistake
        padded[1][:unread] = 0
    return bs.CSR(padded, uplo="L"), bs.CSR((values, indices, indptr), uplo="L")


READERS = {
    "factor": lambda A, b: bs.factor(A, errors="status").solve(b),
    "matvec": lambda A, b: A @ b,
    "cg": lambda A, b: bs.cg(A, b, maxiter=2, M=bs.jacobi(A)).x,
    "ilu0": lambda A, b: bs.ilu0(A) @ b,
    "quantize": lambda A, b: bs.quantize(A, blocksize=3) @ b,
    "sum": lambda A, b: (A + A) @ b,
    "hessian": lambda A, b: bs.hessian(A, sp.eye_array(1, A.shape[0]), [1.0]) @ b,
}


@pytest.mark.parametrize(
    ("family", "reader"),
    [
        *((family, "factor") for family in ("diagonal", "packed", "supernodal")),
        *(("tree", reader) for reader in READERS),
    ],
)
def test_the_last_worlds_read_their_own_values(family, reader):
    problem = make_problem(family, np.float32, batch=7)
    wide, narrow = spread_out(problem, 2**20)
    b = np.ones((wide.batch, problem.n), np.float32)
    assert_same_bits(READERS[reader](wide, b), READERS[reader](narrow, b))


@pytest.mark.parametrize("family", ["diagonal", "packed", "tree", "supernodal"])
def test_and_their_own_right_hand_sides(family):
    problem, worlds = make_problem(family, np.float32), 2**13
    columns = worlds_past((worlds - 1) * problem.n)
    A = problem.matrix.with_values(np.tile(problem.values, (worlds, 1)))
    b = unwritten(worlds, problem.n, columns)
    b[-1] = problem.rhs(columns)
    bs.factor(A, errors="status").solve(b, out=b, where=np.arange(worlds) == worlds - 1)
    problem.assert_solved(b[-1], problem.rhs(columns))


def test_and_their_own_contacts():
    J, d = unwritten(worlds_past(2**20), 2**19, 2), np.ones(2**19, np.float32)
    J[-1, 0] = 1, 2
    H = bs.hessian(np.float32(S), J, d, count=np.arange(len(J)) // (len(J) - 1))
    assert_close(H[[0, -1]], [S, S + np.outer([1, 2], [1, 2])])


REFUSED = {
    "rows": lambda: bs.analyze(sp.coo_array((2**30, 2**30))),
    "entries": lambda: bs.analyze(np.broadcast_to(1.0, (2**15, 2**15))),
    "blocks": lambda: bs.BSR(sp.eye_array(2**16, format="csr"), blocksize=2**16),
    "a sum": lambda: (
        bs.BSR((unwritten(1, 2**14, 2**14), [0], [0] + [1] * 16)) + sp.eye_array(2**18)
    ),
    "jacobi's blocks": lambda: bs.jacobi(sp.eye_array(2**16), 2**16),
    "elements": lambda: bs.Assembler(1, np.broadcast_to(0, (2**20, 32))),
    "nodes": lambda: bs.Assembler(2**27, [[0]], blocksize=3),
    "terms": lambda: bs.hessian(sp.eye_array(2**16), sp.csr_array(np.ones((1, 2**16))), [1.0]),
    "a dense hessian": lambda: bs.hessian(sp.eye_array(2**15), np.ones((1, 1, 2**15)), [1.0]),
    "a restart": lambda: bs.gmres(sp.eye_array(2**16), np.ones(2**16), restart=2**16),
}


@pytest.mark.parametrize("what", REFUSED)
def test_what_32_bit_tables_cannot_index_is_refused_whatever_the_memory(what, monkeypatch):
    monkeypatch.setattr(memory, "UNCHECKED_BYTES", math.inf)
    with pytest.raises(ValueError, match=r"the limit is|at most|would store"):
        REFUSED[what]()


def ladder(rungs, width):
    return sp.csr_array(sp.kronsum(patterns.chain(width), patterns.chain(rungs)))


@thorough
@pytest.mark.parametrize(
    ("pattern", "method", "stored"),
    [(patterns.arrow(60), "dense", 1830), (ladder(12, 12), "sparse", 1739)],
    ids=["packed", "tree"],
)
def test_a_batch_of_small_factors(pattern, method, stored):
    problem = make_problem(patterns.pattern_of(pattern), np.float32, batch=7)
    rows, columns = problem.pattern.nonzero()
    lower = sp.tril(problem.pattern, format="csr")
    values = np.resize(problem.values[:, rows >= columns], (worlds_past(stored * 7) * 7, lower.nnz))
    A = bs.CSR((values, lower.indices, lower.indptr), uplo="L")
    F = bs.factor(A, ordering="natural", method=method, errors="status")
    assert F.plan.nnz == stored
    del A, values
    x = np.ones((len(F.status), problem.n), np.float32)
    F.solve(x, out=x)
    problem.assert_solved(x[:7], np.ones_like(x[:7]))
    assert (x.reshape(-1, 7, problem.n) == x[:7]).all()


@thorough
def test_one_large_factor():
    one, copies = make_problem(patterns.arrow(600), np.float32), worlds_past(600 * 601 // 2)
    A = sp.kron(sp.eye_array(copies, dtype=np.float32), one.scipy, "csr")
    F = bs.factor(A, ordering="natural", errors="status")
    assert F.plan.nnz > 2**31
    x = F.solve(np.ones(F.shape[0])).reshape(copies, -1)
    one.assert_solved(x[-1], np.ones(one.n))
    assert (x == x[-1]).all()


@thorough
def test_many_right_hand_sides_of_one_world():
    blocks = patterns.diagonal(20_000), patterns.full(3), patterns.chain(70), patterns.full(101)
    problem = make_problem(patterns.side_by_side(*blocks), np.float32)
    b = unwritten(problem.n, worlds_past(19_999))
    b[:, -3:] = problem.rhs(3)
    bs.factor(problem.matrix).solve(b, out=b)
    problem.assert_solved(b[:, -3:], problem.rhs(3))


@thorough
def test_a_krylov_workspace():
    n = 2**23  # the last of cg's six vectors ends past 2³¹
    A = bs.CSR((np.full(n, 2, np.float32), np.arange(n), np.arange(n + 1)))
    b = np.broadcast_to(np.arange(1, 45, dtype=np.float32), (n, 44))
    x, info = bs.cg(A, b, maxiter=1)
    assert not info.any()
    assert (x[::1000] == b[::1000] / 2).all()


@thorough
@pytest.mark.parametrize(
    "make", [bs.quantize, lambda A: bs.ilu0(A, errors="status")], ids=["quantize", "ilu0"]
)
def test_the_last_worlds_keep_their_own_blocks(make):
    one = bs.BSR(make_problem(patterns.mesh(6, 6, 6, dofs=3), np.float32).scipy, blocksize=3)
    A = one.with_values(unwritten(worlds_past(one.nnz), *one.data.shape))
    A.data[-1] = one.data
    b = np.ones((A.batch, A.shape[0]), np.float32)
    assert_same_bits((make(A) @ b)[-1], make(one) @ b[-1])


@thorough
def test_a_large_assembly():
    assembler = bs.Assembler(3000, np.arange(3000).reshape(-1, 10), blocksize=3)
    K = unwritten(worlds_past(300 * 900), 300, 30, 30)
    K[-1] = np.arange(900).reshape(30, 30)
    assert_same_bits(assembler.assemble(K).data[-1], assembler.assemble(K[-1]).data)


@thorough
@pytest.mark.parametrize("form", [sp.csr_array, np.asarray], ids=["sparse", "dense"])
def test_a_large_hessian(form):
    M, J = np.eye(300, dtype=np.float32), np.ones((1, 300), np.float32)
    d = np.arange(worlds_past(M.size), dtype=np.float32)[:, None]
    H = bs.hessian(M, form(J), d)
    assert_same_bits((H if form is np.asarray else H.data)[-1].reshape(M.shape), M + d[-1])


@thorough
def test_a_large_schur_complement():
    F = bs.factor(np.tile(np.float32(S), (worlds_past(300**2), 1, 1)))
    assert_close(F.schur(np.tile(B, (300, 1)))[-1], np.full((300, 300), B @ X))
