"""Rare input that is refused: foreign objects, spoiled containers, and indices past 32 bits."""

import sys
from unittest.mock import Mock

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator

import blocksolve as bs
from blocksolve._runtime import memory
from blocksolve.analysis.indexing import offsets
from blocksolve.matrix.input.petsc import read_rows
from tests.problems import B, S

LIMIT = "the limit is 2,147,483,647"


@pytest.mark.parametrize(
    ("A", "message"),
    [
        (aslinearoperator(S), "needs a stored matrix, not a MatrixLinearOperator"),
        ([sp.csr_array(S)] * 2, r"a batch is one pattern: pass bs\.CSR"),
    ],
)
def test_an_operator_or_a_list_of_matrices_cannot_be_factored(A, message):
    with pytest.raises(TypeError, match=message):
        bs.factor(A)


def test_an_array_that_will_not_be_exported_is_named_with_its_reason():
    class Tracked:
        def __dlpack_device__(self):
            return B.__dlpack_device__()

        def __dlpack__(self, **options):
            raise BufferError("it requires a gradient")

    with pytest.raises(TypeError, match="x cannot be shared through DLPack: it requires a grad"):
        bs.CSR(S).matvec(Tracked())


@pytest.mark.parametrize(
    ("diagonals", "message"),
    [
        ([0, 1], r"2 offsets, but the data has shape \(3, 2\)"),
        ([0, 1, 1], r"offsets must be distinct .* not int64 \[0, 1, 1\]"),
        ([0, 1, 2**40], "offsets must be .* within"),
    ],
)
def test_a_dia_matrix_with_spoiled_offsets(diagonals, message):
    A = sp.dia_array(S)
    A.offsets = np.int64(diagonals)
    with pytest.raises(ValueError, match=message):
        bs.CSR(A)


def test_a_lil_matrix_with_fewer_values_than_columns():
    A = sp.lil_array(S)
    A.data[1].pop()
    with pytest.raises(ValueError, match=r"LIL matrix's rows and data .* equal lengths"):
        bs.CSR(A)


def test_padded_contacts_need_rows_and_a_width():
    with pytest.raises(ValueError, match=r"J's values .* \(batch, rows, width\), not \(2,\)"):
        bs.hessian(S, (np.ones(2), np.arange(2)), np.ones(1))


def test_a_sum_is_not_written_to_unaligned_memory():
    out = np.frombuffer(bytearray(33), np.float64, offset=1).reshape(1, 2, 2)
    with pytest.raises(ValueError, match="out must be aligned"):
        bs.hessian(S, np.ones((1, 1, 2)), np.ones(1), out=out)


def test_blocks_that_would_store_too_many_values():
    size, identity = 40_000, sp.eye_array(80_000, format="csr")
    with pytest.raises(ValueError, match="blocks of 40000 would store 3,200,000,000 values"):
        bs.BSR(identity, blocksize=size)
    empty = bs.BSR((np.empty((0, size, size)), np.int32([]), [0, 0, 0]), identity.shape)
    with pytest.raises(ValueError, match=f"would store 3,200,000,000 values; {LIMIT}"):
        empty + identity


def test_a_product_of_too_many_terms_though_memory_would_hold_them(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda: sys.maxsize)
    M, J = sp.eye_array(50_001, format="csr"), sp.csr_array(np.ones((1, 50_001)))
    with pytest.raises(ValueError, match=f"2,500,100,001 terms; {LIMIT}. Try a dense J"):
        bs.hessian(M, J, np.ones(1))


def test_an_index_table_may_reach_the_limit_but_not_pass_it():
    assert offsets(np.int32([2**30, 2**30 - 1]))[-1] == 2**31 - 1
    with pytest.raises(ValueError, match=f"needs 2,147,483,648 entries; {LIMIT}"):
        offsets(np.int32([2**30, 2**30]))


@pytest.mark.parametrize(
    ("shape", "dtype", "error", "message"),
    [
        ((2, 3), float, ValueError, r"square matrix, not one of shape \(2, 3\)"),
        ((2, 2), complex, TypeError, "built for complex128; use a build with real scalars"),
    ],
)
def test_petsc_matrices_that_are_not_square_or_not_real(shape, dtype, error, message):
    """The matrix is a stand-in, since one build of PETSc has one type of scalar."""
    A, mat = sp.csr_array(np.ones(shape, dtype)), Mock()
    mat.getComm().getSize.return_value = mat.getBlockSize.return_value = 1
    mat.getType.return_value, mat.getSize.return_value = "seqaij", shape
    mat.getValuesCSR.return_value = A.indptr, A.indices, A.data
    with pytest.raises(error, match=message):
        read_rows(mat)
