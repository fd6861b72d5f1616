"""`A + B`, against the dense sum."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests.oracles import assert_close, assert_same_bits
from tests.storage import FORMS, unsorted_bsr, unsorted_csr


def sparse(rng, shape=(12, 12)):
    return sp.csr_array(rng.standard_normal(shape) * (rng.random(shape) < 0.15))


def assert_is(matrix, dense, world=None):
    """The values are right, and the rows are sorted and have no duplicates."""
    assert_close(matrix.to_scipy(world).toarray(), dense)
    for row in np.split(matrix.indices, matrix.indptr[1:-1]):
        assert (np.diff(row) > 0).all()


@pytest.mark.parametrize("form", FORMS)
def test_any_matrix_can_be_added_on_either_side(rng, form):
    A, B = sparse(rng, (12, 18)), sparse(rng, (12, 18))
    for ours in bs.CSR(unsorted_csr(A)), bs.BSR(unsorted_bsr(A)), bs.BSR(A, blocksize=3):
        for total in ours + FORMS[form](B), FORMS[form](B) + ours:
            assert type(total) is type(ours)
            assert total.data.shape[1:] == ours.data.shape[1:]
            assert_is(total, (A + B).toarray())


def test_the_pattern_is_the_union_and_keeps_its_zeros(target):
    A = bs.CSR(([1.0, 0.0], [0, 2], [0, 2, 2, 2])).to(target.device)
    total = A + bs.CSR(([-1.0, 0.0, 5.0], [0, 1, 1], [0, 2, 2, 3]))
    assert (total.indices.tolist(), total.indptr.tolist()) == ([0, 1, 2, 1], [0, 3, 3, 4])
    assert total.to("cpu").data.tolist() == [0, 0, 0, 5]


def test_a_long_row_in_no_order_is_sorted(rng):
    columns = rng.permutation(500)
    A = bs.CSR((columns, columns, [0, 500]), shape=(1, 500))
    assert_is(A + A, 2.0 * np.arange(500)[None])


@pytest.mark.parametrize("second", ["L", "U", None])
@pytest.mark.parametrize("first", ["L", "U", None])
def test_the_sum_has_a_triangle_only_if_both_do(rng, first, second):
    A, B = bs.CSR(sparse(rng), uplo=first), bs.CSR(sparse(rng), uplo=second)
    expected = (A.to_scipy() + B.to_scipy()).toarray()
    assert_is(A + B, expected)
    assert_is(bs.BSR(A, blocksize=2) + B, expected)
    assert ("uplo" in repr(A + B)) == bool(first and second)


def test_batches_types_and_devices_mix(target, rng):
    A, B = bs.BSR(sparse(rng), blocksize=3), bs.CSR(sparse(rng), dtype=np.float32)
    worlds = B.with_values(target.put([B.data, 2 * B.data]))
    a, b = A.to_scipy().toarray(), B.to_scipy().toarray()
    for total in A + worlds, worlds + A:
        assert (total.batch, total.dtype, total.device) == (2, np.float64, target.device)
        assert_is(total, a + 2 * b, world=1)
    assert (worlds + worlds).dtype == np.float32
    assert_is(sum([worlds, worlds, B]), 5 * b, world=1)


def test_empty_operands(target):
    for shape in (0, 0), (3, 3):
        empty = bs.CSR(sp.csr_array(shape)).to(target.device)
        assert_is(empty + empty, np.zeros(shape))
        assert_is(empty + sp.eye_array(shape[0], format="csr"), np.eye(shape[0]))
    assert (empty.with_values(target.blank((0, 0), float)) + np.eye(3)).data.shape == (0, 9)


def test_no_bit_depends_on_the_threads(rng, set_threads):
    A, B = bs.BSR(sparse(rng), blocksize=3), unsorted_csr(sparse(rng))
    A = A.with_values(rng.random((5, *A.data.shape)))
    set_threads(1)
    expected = (A + B).data
    set_threads(3)
    assert_same_bits((A + B).data, expected)


def test_what_cannot_be_added_is_refused():
    A = bs.CSR(np.ones((2, 3, 3)))
    with pytest.raises(ValueError, match=r"shapes \(3, 3\) and \(2, 2\)"):
        A + np.eye(2)
    with pytest.raises(ValueError, match=r"batch of 2.*one of 4"):
        A + np.ones((4, 3, 3))
    with pytest.raises(TypeError, match="not a number"):
        A + 1
    with pytest.raises(TypeError, match="real"):
        A + 1j * sp.eye_array(3)
