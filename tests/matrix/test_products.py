"""Products with CSR and BSR matrices, against dense ones."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as spla

import blocksolve as bs
from tests import patterns
from tests.oracles import assert_close, assert_product, assert_same_bits
from tests.problems import B, S, make_problem, random_entries
from tests.targets import fetch

BLOCKSIZES = [None, *range(1, 18)]


def random_matrix(rng, blocks, blocksize=None, dtype=np.float64, batch=None, density=0.5):
    """A BSR (or for no blocksize, a CSR) with an empty second row, and its dense values."""
    size, worlds = blocksize or 1, () if batch is None else (batch,)
    present = rng.random(blocks) < density
    present[1:2] = False
    pattern, shape = sp.csr_array(present), (blocks[0] * size, blocks[1] * size)
    data = rng.standard_normal((*worlds, pattern.nnz, size, size)).astype(dtype)
    dense = np.zeros((*worlds, *blocks, size, size), dtype)
    dense[..., present, :, :] = data
    kind, data = (bs.BSR, data) if blocksize else (bs.CSR, data[..., 0, 0].copy())
    A = kind((data, pattern.indices, pattern.indptr), shape)
    return A, dense.swapaxes(-2, -3).reshape(*worlds, *shape)


def operand(rng, dense, columns=None):
    shape = (*dense.shape[:-2], dense.shape[-1], *(() if columns is None else (columns,)))
    return rng.standard_normal(shape).astype(dense.dtype)


@pytest.mark.parametrize("blocksize", BLOCKSIZES)
@pytest.mark.parametrize("batch", [None, 3])
def test_every_block_size_with_any_number_of_columns(target, rng, dtype, blocksize, batch):
    A, dense = random_matrix(rng, (4, 5), blocksize, dtype, batch)
    A = A.to(target.device)
    for columns in None, 0, 1, 2, 5:
        x = operand(rng, dense, columns)
        y = target.multiply(A, x)
        assert y.dtype == dtype
        assert_product(y, dense, x)


@pytest.mark.parametrize("blocksize", [None, 3])
@pytest.mark.parametrize("blocks", [(1, 1), (1, 300), (300, 1), (33, 129), (129, 31)], ids=str)
def test_long_and_short_rows_and_their_transposes(target, rng, dtype, blocksize, blocks):
    A, dense = random_matrix(rng, blocks, blocksize, dtype)
    A, x, y = A.to(target.device), operand(rng, dense), operand(rng, dense.T)
    assert_product(target.multiply(A, x), dense, x)
    assert_product(target.multiply(A.T, y), dense.T, y)
    assert_product(fetch(A.rmatvec(target.put(y))), dense.T, y)


@pytest.mark.parametrize("blocksize", [None, 2])
@pytest.mark.parametrize("batch", [0, 1, 33])
def test_batches_of_any_size(target, rng, blocksize, batch):
    A, dense = random_matrix(rng, (3, 4), blocksize, batch=batch)
    x = operand(rng, dense)
    assert_product(target.multiply(A.to(target.device), x), dense, x)


@pytest.mark.parametrize("uplo", ["L", "U"])
def test_a_batch_of_triangles_with_several_columns(target, dtype, uplo):
    problem = make_problem("tree", dtype, 3)
    A, x = bs.CSR(problem.matrix, uplo=uplo).to(target.device), problem.rhs(4)
    assert_product(target.multiply(A, x), problem.dense, x)


@pytest.mark.parametrize("blocksize", [None, 3])
@pytest.mark.parametrize("columns", [None, 2])
@pytest.mark.parametrize("in_place", [False, True], ids=["out", "out is x"])
def test_out_receives_the_product(target, rng, blocksize, columns, in_place):
    A, dense = random_matrix(rng, (7, 7), blocksize, batch=2)
    x = operand(rng, dense, columns)
    given = target.put(x)
    out = given if in_place else target.blank(x.shape, x.dtype)
    assert A.to(target.device).matvec(given, out=out) is out
    assert_product(fetch(out), dense, x)


def test_out_may_overlap_a_longer_x(target, rng):
    A, dense = random_matrix(rng, (5, 9))
    x = operand(rng, dense)
    given = target.put(x)
    assert_product(fetch(A.to(target.device).matvec(given, out=given[2:7])), dense, x)


def test_x_is_cast_and_the_product_lives_where_it_does(target):
    A = bs.CSR(S, dtype=np.float32).to(target.device)
    for x in [1, 2], B, B.astype(">f4"), np.repeat(B, 2)[::2]:
        assert_same_bits(A @ x, np.float32([6, 7]))
    assert target.holds(bs.CSR(S) @ target.put(B))


@pytest.mark.parametrize("blocksize", [None, 3, 5])
def test_a_nan_in_x_reaches_only_the_rows_that_read_it(target, rng, blocksize):
    A, dense = random_matrix(rng, (8, 8), blocksize)
    A = A.to(target.device)
    for column in range(0, A.shape[1], blocksize or 1):
        x = np.where(np.arange(A.shape[1]) == column, np.nan, 1)
        assert_same_bits(np.isnan(target.multiply(A, x)), dense[:, column] != 0)


@pytest.mark.parametrize("blocksize", [None, 3, 17])
@pytest.mark.parametrize("batch", [None, 5])
@pytest.mark.parametrize("columns", [None, 3])
def test_the_thread_count_changes_no_bit(rng, set_threads, blocksize, batch, columns):
    A, dense = random_matrix(rng, (23, 19), blocksize, batch=batch)
    x, products = operand(rng, dense, columns), []
    for threads in 1, 2, 7:
        set_threads(threads)
        products.append(np.append(A @ x, A.T.data))
        assert_product(A @ x, dense, x)
        assert_same_bits(products[-1], products[0])


def test_eight_threads_may_share_a_matrix(fast_target, rng):
    A, dense = random_matrix(rng, (200, 200), 3)
    vectors = rng.standard_normal((600, 64)).T  # strided, so each passes through A's buffer
    with ThreadPoolExecutor(8) as pool:
        products = list(pool.map(A.to(fast_target.device).matvec, vectors))
    assert_product(np.transpose(products), dense, vectors.T)


@pytest.mark.parametrize("kind", [bs.CSR, bs.BSR, functools.partial(bs.CSR, uplo="L")])
@pytest.mark.parametrize("solver", [spla.cg, spla.bicg, spla.gmres, spla.minres, spla.qmr])
def test_scipys_solvers_take_it(kind, solver):
    problem = make_problem(patterns.mesh(3, 3, dofs=2))
    b = problem.rhs()
    x, info = solver(kind(problem.scipy), b, rtol=1e-14)
    assert info == 0
    assert_close(x, np.linalg.solve(problem.dense, b), np.linalg.cond(problem.dense))


@pytest.mark.parametrize("kind", [bs.CSR, bs.BSR])
def test_it_becomes_a_linear_operator(target, rng, kind):
    dense = random_entries((6, 4), rng)
    operator = spla.aslinearoperator(kind(dense).to(target.device))
    x, y = operand(rng, dense, 3), operand(rng, dense.T)
    assert (operator.shape, operator.dtype) == (dense.shape, dense.dtype)
    assert_product(operator @ x, dense, x)
    assert_product(operator.T @ y, dense.T, y)
