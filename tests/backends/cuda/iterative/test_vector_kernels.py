"""The kernels with a thread for each output, around the boundaries of a warp and a thread block."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from blocksolve.backends.cuda.iterative.products import UNROLLED_SIZES
from tests import patterns
from tests.backends.cuda.checking import check_factor, check_failure, orders_of
from tests.oracles import assert_product, assert_same_bits
from tests.problems import make_problem
from tests.targets import fetch


def check_product(target, A, dense, x):
    A = A.to(target.device)
    first, *others = (target.multiply(A, x) for _ in orders_of(target))
    assert_product(first, dense, x)
    for y in others:
        assert_same_bits(y, first)


@pytest.mark.parametrize("length", [1, 5, 9, 17, 33, 70])
@pytest.mark.parametrize("columns", [(), (3,)])
def test_csr_rows_of_any_length_are_shared_by_lanes(cuda_target, dtype, rng, length, columns):
    dense = rng.standard_normal((2, 33, 75)).astype(dtype) * (rng.random((33, 75)) < length / 75)
    rows, indices = np.nonzero(dense[0])
    A = bs.CSR((dense[:, rows, indices], indices, np.searchsorted(rows, np.arange(34))), (33, 75))
    check_product(cuda_target, A, dense, rng.standard_normal((2, 75, *columns)).astype(dtype))


@pytest.mark.parametrize("n", [127, 128, 129])
def test_a_triangle_is_multiplied_through_its_slots(cuda_target, dtype, n):
    problem = make_problem(patterns.band(n, 1), dtype)
    A = bs.CSR(sp.tril(problem.scipy, format="csr"), uplo="L")
    check_product(cuda_target, A, problem.dense, problem.rhs())


@pytest.mark.parametrize("size", [*UNROLLED_SIZES, 7, 33])
def test_blocks_of_any_size(cuda_target, dtype, rng, size):
    indices, indptr, shape = [0, 2, 3, 1, 3], [0, 3, 3, 5], (3 * size, 4 * size)
    data = rng.standard_normal((3, 5, size, size)).astype(dtype)
    dense = np.array([sp.bsr_array((world, indices, indptr), shape).toarray() for world in data])
    for columns in (), (5,):
        x = rng.standard_normal((3, shape[1], *columns)).astype(dtype)
        check_product(cuda_target, bs.BSR((data, indices, indptr), shape), dense, x)


@pytest.mark.parametrize("count", [127, 128, 129])
def test_gathering_and_scaling(cuda_target, dtype, rng, count):
    data = rng.integers(-9, 9, (2, 2 * count)).astype(dtype)
    indices, indptr = np.arange(count).repeat(2), 2 * np.arange(count + 1)
    A = bs.CSR((cuda_target.put(data), indices, indptr))
    assert_same_bits(fetch(A.diagonal()), data[:, ::2] + data[:, 1::2])
    assert_same_bits(fetch((0.1 * A).data), 0.1 * data)


@pytest.mark.parametrize(("n", "batch"), [(1, 129), (31, 4), (128, None), (257, 2), (4200, None)])
def test_diagonal_rows_and_the_condition_estimate(cuda_target, dtype, n, batch):
    check_factor(cuda_target, make_problem(patterns.diagonal(n), dtype, batch), columns=2)


@pytest.mark.parametrize("world", [0, 31, 32, 128])
def test_any_lane_can_settle_a_failed_world(cuda_target, world):
    check_failure(cuda_target, make_problem(patterns.diagonal(33), batch=129), world, 32)


@pytest.mark.parametrize(("row", "column"), [(1, 0), (20, 21), (39, 38)])
def test_an_entry_that_differs_from_its_mirror_is_found(cuda_target, dtype, row, column):
    problem = make_problem(patterns.chain(40), dtype, batch=3)
    slot = problem.slot(row, column)
    problem.values[0, slot] = np.nextafter(problem.values[0, slot], dtype.type(1))
    problem.values[2, slot] += 0.01
    F = cuda_target.factor(problem.matrix, errors="status", ordering="natural")
    assert fetch(F.status).tolist() == [0, 0, max(row, column) + 1]


@pytest.mark.parametrize(
    ("pattern", "method"),
    [(patterns.diagonal(9), "auto"), (patterns.chain(9), "dense"), (patterns.chain(40), "sparse")],
    ids=["diagonal", "dense", "tree"],
)
def test_a_float32_pivot_whose_reciprocal_would_be_flushed_fails(cuda_target, pattern, method):
    problem = make_problem(pattern, "float32", batch=2)
    problem.values[:, problem.slot(4, 4)] = 2.0**126, 2.0**127
    F = cuda_target.factor(problem.matrix, errors="status", method=method)
    assert fetch(F.status).tolist() == [0, 5]
