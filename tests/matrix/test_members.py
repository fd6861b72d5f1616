"""What a CSR or BSR matrix tells, and the matrices that are made from it."""

import base64
import pickle

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests.environment import run_python
from tests.oracles import assert_close, assert_product, assert_same_bits
from tests.problems import B, S, random_entries
from tests.storage import unsorted_bsr, unsorted_csr
from tests.targets import fetch


@pytest.fixture(params=["CSR", "BSR", "batched CSR", "batched BSR"])
def pair(request, target, dtype, rng):
    """A 6×10 matrix with unsorted indices and duplicates, and the same as a dense array."""
    kind, store = (bs.CSR, unsorted_csr) if "CSR" in request.param else (bs.BSR, unsorted_bsr)
    dense = random_entries((6, 10), rng, dtype)
    given = store(sp.csr_array(dense))
    data = given.data
    if "batched" in request.param:
        data, dense = np.array([data, 2 * data, 4 * data]), np.array([dense, 2 * dense, 4 * dense])
    return kind((target.put(data), given.indices, given.indptr), (6, 10)), dense


def densify(A):
    if A.batch is None:
        return A.to_scipy().toarray()
    return np.array([A.to_scipy(world).toarray() for world in range(A.batch)])


def test_it_describes_one_world_and_counts_all_the_memory(target, pair):
    A, dense = pair
    assert (A.shape, A.batch) == ((6, 10), 3 if dense.ndim == 3 else None)
    assert A.nnz * (A.batch or 1) == A.data.size
    assert A.nbytes == A.data.nbytes + A.indices.nbytes + A.indptr.nbytes
    assert target.holds(A.data)
    assert all(fact in repr(A) for fact in (type(A).__name__, "6×10", str(A.dtype), A.device))


def test_the_transpose(pair):
    A, dense = pair
    assert (type(A.T), A.T.device) == (type(A), A.device)
    assert_same_bits(densify(A.T), dense.swapaxes(-1, -2))
    assert_same_bits(densify(A.T.T), dense)


def test_the_diagonal_sums_duplicates_and_fills_gaps(target, pair):
    A, dense = pair
    assert target.holds(A.diagonal())
    assert_same_bits(fetch(A.diagonal()), dense.diagonal(0, -2, -1))


@pytest.mark.parametrize("alpha", [3, -0.3, np.float64(1.7), np.array(2.5)], ids=repr)
def test_scaling_keeps_the_class_and_the_type(pair, alpha):
    A, dense = pair
    for scaled in alpha * A, A * alpha:
        assert (type(scaled), scaled.dtype, scaled.device) == (type(A), A.dtype, A.device)
        assert_close(densify(scaled), alpha * dense)
    assert_same_bits(densify(A), dense)


@pytest.mark.parametrize("alpha", [1j, B, "2", bs.CSR(S)], ids=repr)
def test_only_a_real_number_scales(alpha):
    with pytest.raises(TypeError):
        alpha * bs.CSR(S)


def test_with_values_shares_the_new_data_and_leaves_the_old(target, pair):
    A, dense = pair
    data = target.put(np.zeros(A.data.shape, A.dtype))
    other = A.with_values(data)
    target.overwrite(data, 2 * fetch(A.data))
    assert_same_bits(densify(other), 2 * dense)
    assert_same_bits(densify(A), dense)


def test_with_values_may_change_the_batch_and_the_device(target):
    A = bs.CSR(S).with_values(target.put([S.ravel(), 2 * S.ravel()]))
    assert (A.batch, A.device) == (2, target.device)
    assert A.with_values(S.ravel()).batch is None


def test_with_values_keeps_uplo():
    A = bs.CSR(sp.tril(S), uplo="L").with_values([8.0, 2, 6])
    assert_same_bits(A @ B, 2 * S @ B)


def test_data_may_be_edited_or_replaced():
    A = bs.CSR(sp.csr_array(S))
    A.data *= 2
    assert_same_bits(A @ B, 2 * S @ B)
    A.data = S.ravel()
    assert_same_bits(A @ B, S @ B)
    with pytest.raises(ValueError, match="with_values"):
        A.data = np.ones((3, 4))


def test_it_moves_between_devices(target, pair):
    A, dense = pair
    assert A.to(target.device) is A
    on_host = A.to("cpu")
    assert (type(on_host), on_host.device, type(on_host.data)) == (type(A), "cpu", np.ndarray)
    assert_same_bits(densify(on_host.to(target.device)), dense)


@pytest.mark.parametrize("kind", [bs.CSR, bs.BSR])
def test_to_scipy_is_a_copy_that_scipy_may_edit(kind):
    A = kind(S)
    copy = A.to_scipy()
    assert copy.format == kind.__name__.lower()
    copy.data[:] = 0
    copy.eliminate_zeros()
    assert_same_bits(A @ B, S @ B)


@pytest.mark.parametrize(("matrix", "world"), [(S, 0), ([S, S], None), ([S, S], 2), ([S, S], -3)])
def test_to_scipy_takes_a_world_of_a_batch_only(matrix, world):
    with pytest.raises(ValueError, match="world"):
        bs.CSR(matrix).to_scipy(world)


def test_it_pickles_after_use(target, pair, rng):
    A, dense = pair
    x = rng.standard_normal(dense[..., 0, :].shape).astype(A.dtype)
    expected = target.multiply(A, x)
    twin = pickle.loads(pickle.dumps(A))
    assert repr(twin) == repr(A)
    assert not twin.indices.flags.writeable
    assert_same_bits(target.multiply(twin, x), expected)
    assert_product(expected, dense, x)


def test_it_pickles_to_a_fresh_process_with_its_uplo():
    message = pickle.dumps(bs.CSR(sp.triu(S), uplo="U")).hex()
    script = "import pickle, sys; print(pickle.loads(bytes.fromhex(sys.argv[1])) @ [1, 2])"
    assert run_python(script, message) == "[6. 7.]"


def test_matrices_that_0_2_0_pickled_still_load():
    """They are `[[4, 1], [1, 3]]`, as a CSR with uplo="L" and as a BSR."""
    saved = """
        gASVSgIAAAAAAACMGWJsb2Nrc29sdmUubWF0cml4LmZvcm1hdHOUjANDU1KUk5QpgZSMGWJsb2Nrc29sdmUubWF0cml4
        LnJlYWRpbmeUjAZTdG9yZWSUk5SMG2Jsb2Nrc29sdmUuYW5hbHlzaXMucGF0dGVybpSMB1BhdHRlcm6Uk5QpgZR9lCiM
        BmZvcm1hdJSMA2NzcpSMBXNoYXBllEsCSwKGlIwLbWFqb3JfYnl0ZXOUQwwAAAAAAQAAAAMAAACUjAttaW5vcl9ieXRl
        c5RDDAAAAAAAAAAAAQAAAJSMBWJsb2NrlEsBSwGGlIwEdXBsb5SMAUyUjAx0YWtlc192YWx1ZXOUiHVijBZudW1weS5f
        Y29yZS5tdWx0aWFycmF5lIwMX3JlY29uc3RydWN0lJOUjAVudW1weZSMB25kYXJyYXmUk5RLAIWUQwFilIeUUpQoSwFL
        A4WUaByMBWR0eXBllJOUjAJmOJSJiIeUUpQoSwOMATyUTk5OSv////9K/////0sAdJRiiUMYAAAAAAAAEEAAAAAAAADw
        PwAAAAAAAAhAlHSUYk6HlIGUjANjcHWUhpRiaACMA0JTUpSTlCmBlGgGaAkpgZR9lChoDIwDYnNylGgOSwJLAoaUaBBD
        CAAAAAABAAAAlGgSQwQAAAAAlGgUSwJLAoaUaBZOaBiIdWJoG2geSwCFlGggh5RSlChLAUsBSwJLAoeUaCiJQyAAAAAA
        AAAQQAAAAAAAAPA/AAAAAAAA8D8AAAAAAAAIQJR0lGJOh5SBlGgvhpRihpQu
    """
    A, blocks = pickle.loads(base64.b64decode(saved))
    assert (type(A), type(blocks), blocks.blocksize, A.fixed) == (bs.CSR, bs.BSR, 2, None)
    assert (A @ [1, 2]).tolist() == (blocks @ [1, 2]).tolist() == [6, 7]
