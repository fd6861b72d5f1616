"""CSR and BSR matrices from every form of input, and what they share with the caller."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests import patterns
from tests.oracles import assert_product, assert_same_bits
from tests.problems import B, S, random_entries
from tests.storage import FORMS, STORED_ORDERS, Foreign, unsorted_bsr, unsorted_csr
from tests.targets import fetch

INDEX_TYPES = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i4"]


@pytest.mark.parametrize("kind", [bs.CSR, bs.BSR])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_matrix(target, kind, form, dtype, rng):
    dense, x = random_entries((6, 10), rng, dtype), rng.standard_normal(10).astype(dtype)
    A = kind(FORMS[form](sp.csr_array(dense))).to(target.device)
    assert (A.shape, A.batch, A.dtype, A.device) == ((6, 10), None, dtype, target.device)
    assert_same_bits(A.to_scipy().toarray(), dense)
    assert_product(target.multiply(A, x), dense, x)


@pytest.mark.parametrize("form", STORED_ORDERS)
@pytest.mark.parametrize(("uplo", "triangle"), [("L", np.tril), ("U", np.triu)])
def test_under_uplo_one_triangle_stands_for_the_matrix(target, form, uplo, triangle, rng):
    stored, x = random_entries((8, 8), rng), rng.standard_normal(8)
    whole = triangle(stored) + triangle(stored).T - np.diag(np.diag(stored))
    stored[(triangle(np.ones((8, 8))) == 0) & (stored != 0)] = np.nan
    A = bs.CSR(STORED_ORDERS[form](sp.csr_array(stored)), uplo=uplo).to(target.device)
    for matrix in A, A.T, bs.CSR(A), bs.BSR(A, blocksize=2):
        assert_same_bits(matrix.to_scipy().toarray(), whole)
        assert_same_bits(fetch(matrix.diagonal()), np.diag(whole).copy())
        assert_product(target.multiply(matrix, x), whole, x)


@pytest.mark.parametrize("kind", [bs.CSR, bs.BSR])
def test_a_dense_stack_is_a_batch_with_the_full_pattern(target, kind, dtype, rng):
    stack = random_entries((3, 4, 6), rng, dtype)
    A = kind(target.put(stack))
    assert (A.shape, A.batch, A.nnz, A.device) == ((4, 6), 3, 24, target.device)
    assert_same_bits(np.array([A.to_scipy(world).toarray() for world in range(3)]), stack)


def test_the_classes_convert_into_each_other(target, rng):
    stack = random_entries((2, 12, 12), rng)
    A = bs.CSR(target.put(stack))
    for blocksize in 2, 3, 12, 1:
        A = bs.BSR(A, blocksize=blocksize)
        assert A.data.shape == (2, 144 // blocksize**2, blocksize, blocksize)
        assert_same_bits(bs.CSR(A).to_scipy(1).toarray(), stack[1])


@pytest.mark.parametrize("index_type", INDEX_TYPES)
def test_indices_may_be_of_any_integer_type(index_type):
    indices, indptr = np.array([0, 1, 0, 1], index_type), np.array([0, 2, 4], index_type)
    assert_same_bits(bs.CSR((S.ravel(), indices, indptr)) @ B, S @ B)
    assert_same_bits(bs.BSR((S.reshape(4, 1, 1), indices, indptr)) @ B, S @ B)


def test_narrow_indices_do_not_overflow_when_blocks_expand():
    indices, indptr = np.arange(100, dtype=np.int8), np.arange(101, dtype=np.int8)
    A = bs.CSR(bs.BSR((np.tile(np.eye(3), (100, 1, 1)), indices, indptr)))
    assert_same_bits(A.to_scipy().toarray(), np.eye(300))


def test_a_triple_may_live_on_the_device(target):
    A = bs.CSR(tuple(map(target.put, (S.ravel(), [0, 1, 0, 1], [0, 2, 4]))))
    assert A.device == target.device
    assert_same_bits(target.multiply(A, B), S @ B)


def test_a_triple_is_square_unless_it_is_given_a_shape():
    triple = [1.0, 2.0], [0, 1], [0, 1, 2]
    assert bs.CSR(triple).shape == (2, 2)
    assert bs.CSR(triple, (2, 5)).shape == (2, 5)
    assert bs.BSR((np.ones((2, 3, 3)), *triple[1:]), (6, 15)).shape == (6, 15)


@pytest.mark.parametrize("kind", [bs.CSR, bs.BSR])
@pytest.mark.parametrize(
    ("given", "asked", "expected"),
    [
        *((given, None, "f8") for given in ["?", "i1", "u4", "i8", "f8"]),
        ("f4", None, "f4"),
        ("f4", float, "f8"),
        ("f8", "float32", "f4"),
        ("i4", np.float32, "f4"),
    ],
)
def test_the_type_is_a_float(target, kind, given, asked, expected):
    A = kind(target.put(np.eye(2, dtype=given)), dtype=asked)
    assert A.dtype == A.data.dtype == expected
    assert_same_bits(A.to_scipy().toarray(), np.eye(2, dtype=expected))


@pytest.mark.parametrize(("kind", "store"), [(bs.CSR, unsorted_csr), (bs.BSR, unsorted_bsr)])
def test_its_own_format_shares_data_in_the_callers_order(kind, store, dtype, rng):
    given = store(sp.csr_array(random_entries((6, 6), rng, dtype)))
    for A in kind(given), kind((given.data, given.indices, given.indptr)), kind(kind(given)):
        given.data *= 2
        assert_same_bits(A.data, given.data)
        assert (A.indices.tolist(), A.indptr.tolist()) == (
            given.indices.tolist(),
            given.indptr.tolist(),
        )
        assert A.nnz == given.data.size


@pytest.mark.parametrize("wrap", [lambda array: array, Foreign], ids=["own", "dlpack"])
def test_products_see_edits_to_shared_data(target, wrap):
    data = target.put([S.ravel()] * 2)
    A = bs.CSR((wrap(data), [0, 1, 0, 1], [0, 2, 4]))
    target.multiply(A, [B, B])
    target.overwrite(data, [2 * S.ravel(), 3 * S.ravel()])
    assert_same_bits(target.multiply(A, [B, B]), np.outer([2, 3], S @ B))


def test_strided_data_is_shared_too(target):
    memory = target.put(np.zeros((4, 2)))
    A = bs.CSR((memory.T, [0, 1, 0, 1], [0, 2, 4]))
    target.multiply(A, [B, B])
    target.overwrite(memory, np.c_[S.ravel(), 2 * S.ravel()])
    assert_same_bits(target.multiply(A, [B, B]), np.outer([1, 2], S @ B))


@pytest.mark.parametrize("name", ["indices", "indptr"])
def test_the_index_arrays_are_private_and_read_only(name):
    given = sp.csr_array(S)
    A = bs.CSR(given)
    getattr(given, name)[:] = 99
    assert_same_bits(A @ B, S @ B)
    with pytest.raises(ValueError, match="read-only"):
        getattr(A, name)[0] = 1
    with pytest.raises(ValueError, match="WRITEABLE"):
        getattr(A, name).setflags(write=True)
    with pytest.raises(AttributeError):
        setattr(A, name, np.zeros(3, int))


@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
def test_stored_zeros_stay_in_the_pattern(format):
    given = sp.csr_array(S).asformat(format)
    given.data[:] = 0
    A = bs.CSR(given)
    assert A.nnz == A.T.nnz == (0 * A).nnz == A.to_scipy().nnz == bs.BSR(A, blocksize=1).nnz == 4


@pytest.mark.parametrize("dofs", [1, 2, 3, 5, 6])
def test_the_block_size_is_found_when_none_is_given(dofs):
    nodes = patterns.shuffled(patterns.mesh(6, 7))
    blocked = sp.kron(nodes, np.ones((dofs, dofs)), format="csr")
    assert bs.BSR(blocked).blocksize == dofs


@pytest.mark.parametrize("kind", [bs.CSR, bs.BSR])
@pytest.mark.parametrize("shape", [(0, 0), (0, 4), (4, 0), (4, 4)], ids=str)
def test_a_matrix_may_be_empty(target, kind, shape):
    A = kind(sp.csr_array(shape)).to(target.device)
    assert (A.nnz, A.T.shape, A.to_scipy().shape) == (0, shape[::-1], shape)
    assert_same_bits(fetch(A.diagonal()), np.zeros(min(shape)))
    assert_same_bits(target.multiply(2 * A, np.ones(shape[1])), np.zeros(shape[0]))
