"""Malformed matrices and operands are refused with a message that says what is wrong, and where."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests.problems import B, S

DATA, INDICES, INDPTR = S.ravel(), [0, 1, 0, 1], [0, 2, 4]


@pytest.mark.parametrize(("kind", "data"), [(bs.CSR, DATA), (bs.BSR, np.ones((4, 3, 3)))])
@pytest.mark.parametrize(
    ("indices", "indptr", "error", "message"),
    [
        ([0, 1, 0, 2], INDPTR, ValueError, r"indices\[3\] is 2.*below 2"),
        ([0, -1, 0, 1], INDPTR, ValueError, r"indices\[1\] is -1"),
        ([0, 2**32 + 1, 0, 1], INDPTR, ValueError, r"indices\[1\] is 4294967297"),
        (np.uint64([0, 2**64 - 1, 0, 1]), INDPTR, ValueError, r"indices\[1\]"),
        ([[0, 1], [0, 1]], INDPTR, ValueError, "indices must be one-dimensional"),
        ([0, 1, 0], INDPTR, ValueError, "indptr must run from 0 to .* 3"),
        ([0.0, 1, 0, 1], INDPTR, TypeError, "indices must hold integers"),
        ([False, True, False, True], INDPTR, TypeError, "indices must hold integers"),
        (None, INDPTR, TypeError, "indices"),
        (INDICES, [0, 5, 4], ValueError, "indptr must not decrease"),
        (INDICES, np.uint8([0, 5, 4]), ValueError, "indptr must not decrease"),
        (INDICES, [0, 2**32 + 2, 4], ValueError, "indptr must not decrease"),
        (INDICES, [1, 2, 4], ValueError, "indptr must run from 0"),
        (INDICES, [-1, 2, 4], ValueError, "indptr must run from 0"),
        (INDICES, [0, 2, 3], ValueError, "indptr must run from 0 to .* 4"),
        (INDICES, [], ValueError, "indptr"),
        (INDICES, 4, ValueError, "indptr must be one-dimensional"),
        (INDICES, [0.0, 2, 4], TypeError, "indptr must hold integers"),
    ],
)
def test_bad_index_arrays(kind, data, indices, indptr, error, message):
    with pytest.raises(error, match=message):
        kind((data, indices, indptr))


@pytest.mark.parametrize(
    ("kind", "data", "error", "message"),
    [
        (bs.CSR, np.ones(3), ValueError, r"\(4,\) or \(batch, 4\).*not \(3,\)"),
        (bs.CSR, np.ones((4, 3)), ValueError, r"not \(4, 3\)"),
        (bs.CSR, np.ones((1, 1, 4)), ValueError, r"not \(1, 1, 4\)"),
        (bs.CSR, 1.0, ValueError, r"not \(\)"),
        (bs.CSR, DATA + 0j, TypeError, "real numbers, not complex128"),
        (bs.CSR, DATA.astype(np.float16), TypeError, "float16"),
        (bs.CSR, DATA.astype(object), TypeError, "real numbers"),
        (bs.CSR, list("4113"), TypeError, "real numbers"),
        (bs.BSR, np.ones(4), ValueError, r"\(blocks, b, b\)"),
        (bs.BSR, np.ones((4, 2, 3)), ValueError, r"\(blocks, b, b\)"),
        (bs.BSR, np.ones((4, 0, 0)), ValueError, r"\(blocks, b, b\)"),
        (bs.BSR, np.ones((3, 2, 2)), ValueError, r"\(4, 2, 2\)"),
    ],
)
def test_bad_data(kind, data, error, message):
    with pytest.raises(error, match=message):
        kind((data, INDICES, INDPTR))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shape": (3, 3)}, ValueError, r"\(3, 3\)"),
        ({"shape": (2, 1)}, ValueError, "below 1|shape"),
        ({"shape": (2, -2)}, ValueError, "shape"),
        ({"shape": (2, 2, 2)}, ValueError, "shape"),
        ({"shape": (2, 2**40)}, ValueError, "limit"),
        ({"shape": (2.0, 2.0)}, TypeError, "shape"),
        ({"shape": 2}, TypeError, "shape"),
        ({"uplo": "l"}, ValueError, "uplo"),
        ({"uplo": True}, ValueError, "uplo"),
        ({"dtype": int}, TypeError, "float32 or float64"),
        ({"dtype": complex}, TypeError, "float32 or float64"),
    ],
    ids=str,
)
@pytest.mark.parametrize("matrix", [S, (DATA, INDICES, INDPTR)], ids=["dense", "triple"])
def test_bad_options(matrix, options, error, message):
    with pytest.raises(error, match=message):
        bs.CSR(matrix, **options)


def test_uplo_needs_a_square_matrix():
    with pytest.raises(ValueError, match="square"):
        bs.CSR(np.ones((2, 3)), uplo="L")


@pytest.mark.parametrize(
    ("blocksize", "error"),
    [(0, ValueError), (-2, ValueError), (3, ValueError), ((2, 2), TypeError), (2.0, TypeError)],
)
def test_bad_block_sizes(blocksize, error):
    with pytest.raises(error, match="blocksize"):
        bs.BSR(np.eye(4), blocksize=blocksize)


def test_a_block_size_must_agree_with_the_data_and_the_shape():
    triple = np.ones((4, 2, 2)), INDICES, INDPTR
    with pytest.raises(ValueError, match=r"\(4, 3, 3\)"):
        bs.BSR(triple, blocksize=3)
    with pytest.raises(ValueError, match=r"\(4, 5\)"):
        bs.BSR(triple, (4, 5))


def test_a_tuple_must_be_a_triple():
    with pytest.raises(TypeError, match=r"\(data, indices, indptr\)"):
        bs.CSR((DATA, (INDICES, INDICES)))


@pytest.mark.parametrize("read", [bs.CSR, bs.BSR, bs.analyze])
@pytest.mark.parametrize(
    ("format", "name", "spoiled"),
    [
        ("csr", "data", np.ones(3)),
        ("csr", "data", np.ones((2, 4))),
        ("csr", "indptr", np.array([0, 4])),
        ("csc", "indices", np.array([0, 1, 0, 2])),
        ("bsr", "data", np.ones((1, 3, 3))),
        ("bsr", "data", np.ones(4)),
        ("coo", "row", np.array([0, 0, 1, 2])),
        ("coo", "col", np.array([0, -1, 0, 1])),
        ("coo", "col", np.array([0, 1, 0])),
        ("coo", "data", np.ones(5)),
    ],
)
def test_a_scipy_matrix_is_not_trusted(read, format, name, spoiled):
    A = sp.csr_array(S).asformat(format)
    setattr(A, name, spoiled)
    with pytest.raises(ValueError, match=r"must|shape|indices"):
        read(A)


def test_a_spoiled_list_of_lists_is_not_trusted():
    A = sp.lil_array(S)
    A.rows[1][1] = 7
    with pytest.raises(ValueError, match="7"):
        bs.CSR(A)


def test_a_dense_matrix_beyond_32_bit_offsets_is_refused_before_it_is_read():
    with pytest.raises(ValueError, match="limit"):
        bs.CSR(np.broadcast_to(1.0, (100_000, 100_000)))


@pytest.mark.parametrize(
    ("data", "error"), [(np.ones(3), ValueError), (np.ones(4, np.float32), TypeError)]
)
def test_new_values_must_fit(data, error):
    with pytest.raises(error, match="data must"):
        bs.CSR(S).with_values(data)


@pytest.mark.parametrize(
    ("matrix", "x", "error"),
    [
        (np.ones((2, 3)), B, ValueError),
        (S, 1.0, ValueError),
        (S, np.ones((2, 2, 2)), ValueError),
        ([S] * 3, B, ValueError),
        ([S] * 3, np.ones((1, 2)), ValueError),
        (S, B + 0j, TypeError),
        (S, sp.csr_array(S), TypeError),
        (S, bs.CSR(S), TypeError),
    ],
)
def test_bad_operands(matrix, x, error):
    with pytest.raises(error, match="x must"):
        bs.CSR(matrix) @ x


def test_bad_outs(target):
    A, x = bs.CSR(target.put(np.ones((2, 3)))), target.put(np.ones(3))
    with pytest.raises(ValueError, match=r"out must have shape \(2,\)"):
        A.matvec(x, out=x)
    with pytest.raises(TypeError, match="out must be float64"):
        A.matvec(x, out=target.blank(2, np.float32))
    with pytest.raises(ValueError, match="shares memory"):
        A.matvec(x, out=A.data[:2])
