"""Damaged index arrays either still describe a matrix, or are refused with a clear error."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

import blocksolve as bs
from tests import patterns
from tests.oracles import assert_close, assert_same_bits
from tests.problems import make_problem
from tests.properties import strategies as any_

N = 6
PROBLEM = make_problem(patterns.mesh(3, dofs=2))
# The last few would be valid if they were cut to 32 bits.
INTEGERS = st.integers(-2, 30) | st.sampled_from([2**31 - 1, -(2**31), 2**32, 2**32 + 1, -(2**63)])
TYPES = "int64", "int32", "uint64", "uint8", "int8", ">i4"


@st.composite
def damaged(draw, array):
    entries = np.ravel(array).tolist()
    for _ in range(draw(st.integers(0, 2))):
        at = draw(st.integers(0, len(entries)))
        removed, added = draw(st.sampled_from([(1, 1), (1, 1), (0, 1), (1, 0), (len(entries), 0)]))
        entries[at : at + removed] = [draw(INTEGERS)] * added
    return np.array(entries, np.int64).astype(draw(st.sampled_from(TYPES)))


def within(indices, limit):
    return all(0 <= index < limit for index in indices.tolist())


def meaning(A):
    """The dense matrix that a SciPy matrix's arrays describe, or None."""
    size = 2 if A.format == "bsr" else 1
    if A.format == "coo":
        major, minor = A.coords
    else:
        starts, minor = A.indptr.tolist(), A.indices
        ends = [*starts[:1], *starts[-1:]]
        if len(starts) != N // size + 1 or starts != sorted(starts) or ends != [0, len(minor)]:
            return None
        major = np.arange(N // size).repeat(np.diff(starts))
    if not (len(major) == len(minor) == len(A.data)):
        return None
    if not (within(major, N // size) and within(minor, N // size)):
        return None
    dense = np.zeros((N, N))
    for i, j, block in zip(major.tolist(), minor.tolist(), A.data, strict=True):
        dense[size * i : size * (i + 1), size * j : size * (j + 1)] += block
    return dense.T if A.format == "csc" else dense


@st.composite
def damaged_matrices(draw):
    format = draw(st.sampled_from(["csr", "csc", "bsr", "coo"]))
    A = PROBLEM.scipy.tobsr((2, 2)) if format == "bsr" else PROBLEM.scipy.asformat(format)
    arrays = list(A.coords if format == "coo" else (A.indices, A.indptr))
    which = draw(st.integers(0, 1))
    arrays[which] = draw(damaged(arrays[which]))
    if format == "coo":
        A.coords = tuple(arrays)
    else:
        A.indices, A.indptr = arrays
    return A


@any_.examples(2)
@given(damaged_matrices())
def test_a_matrix_means_what_its_arrays_say_or_is_refused_everywhere(A):
    dense, b = meaning(A), PROBLEM.rhs()
    F = bs.factor(PROBLEM.scipy, uplo="L", errors="status")
    if dense is not None:
        assert_close(bs.CSR(A).to_scipy().toarray(), dense)
        assert_close(F.schur(A), dense @ np.linalg.solve(PROBLEM.dense, dense.T), 100)
        whole = np.tril(dense) + np.tril(dense, -1).T
        x, least = F.factor_solve(A, b), np.linalg.eigvalsh(whole)[0]
        if abs(least) > 1e-9:
            assert (F.status == 0) == (least > 0)
        if least > 1e-9:
            assert_close(x, np.linalg.solve(whole, b), np.linalg.cond(whole))
        return

    before = F.solve(b)
    takers = [bs.CSR, bs.analyze, bs.factor, bs.jacobi, bs.ilu0, bs.quantize, F.refactor, F.schur]
    takers += [lambda A: bs.cg(A, b), lambda A: bs.hessian(PROBLEM.matrix, A, b)]
    for take in takers:
        with pytest.raises(ValueError, match=r"ind(ptr|ices)|row|col"):
            take(A)
    assert_same_bits(F.solve(b), before)


@any_.examples(0.5)
@given(damaged([3, 1, 4, 0, 5, 2]))
def test_an_ordering_is_a_permutation_or_is_refused(order):
    if sorted(order.tolist()) == list(range(N)):
        assert bs.analyze(PROBLEM.pattern, ordering=order).perm.tolist() == order.tolist()
    else:
        with pytest.raises(ValueError, match="ordering"):
            bs.analyze(PROBLEM.pattern, ordering=order)


@any_.examples(0.5)
@given(damaged([0, 1, 1, 2, 4, 3]), damaged([5]))
def test_elements_and_fixed_nodes_are_nodes_or_are_refused(nodes, fixed):
    elements = nodes[: len(nodes) // 2 * 2].reshape(-1, 2)
    if not (within(elements.ravel(), N) and within(fixed, N)):
        with pytest.raises(ValueError, match=r"elements|fixed"):
            bs.Assembler(N, elements, fixed=fixed)
        return
    expected = np.zeros((N, N))
    np.add.at(expected, (elements[:, :, None], elements[:, None]), 1)
    expected[fixed] = expected[:, fixed] = 0
    expected[fixed, fixed] = 1
    A = bs.Assembler(N, elements, fixed=fixed).assemble(np.ones((len(elements), 2, 2)))
    assert_same_bits(A.to_scipy().toarray(), expected)


@any_.examples(0.5)
@given(damaged([-1, 0, 2]))
def test_diagonals_mean_what_their_offsets_say_or_are_refused(offsets):
    A = sp.dia_array((np.arange(1.0, 1 + 3 * N).reshape(3, N), [-1, 0, 2]), shape=(N, N))
    A.offsets = offsets
    distinct = {offset for offset in offsets.tolist() if abs(offset) < 2**30}
    if not (len(offsets) == len(distinct) == 3 and offsets.dtype in (np.int32, np.int64)):
        with pytest.raises(ValueError, match="offsets"):
            bs.CSR(A)
        return
    expected = sum(np.eye(N, k=k) * diagonal for k, diagonal in zip(offsets, A.data, strict=True))
    assert_same_bits(bs.CSR(A).to_scipy().toarray(), expected)


@any_.examples(0.3)
@given(damaged([0, 1, 2, 3]), st.integers(0, 9))
def test_a_list_of_lists_means_what_its_rows_say_or_is_refused(columns, values):
    A, expected = PROBLEM.scipy.tolil(), PROBLEM.dense
    A.rows[0], A.data[0] = columns.tolist(), [1.0] * (values or len(columns))
    if len(A.data[0]) != len(columns) or not within(columns, N):
        with pytest.raises(ValueError, match=r"rows|indices"):
            bs.CSR(A)
        return
    expected[0] = np.bincount(columns.astype(int), minlength=N)
    assert_same_bits(bs.CSR(A).to_scipy().toarray(), expected)


def lil_and_dok(column):
    """One entry each, put there past SciPy's checks."""
    lists, keys = sp.lil_array((N, N)), sp.dok_array((N, N))
    lists.rows[0], lists.data[0] = [column], [1.0]
    keys.setdefault((0, column), 1.0)
    return lists, keys


@pytest.mark.parametrize("column", [2**32, 2**64, -(2**32), np.int64(2**32 + 1)], ids=repr)
def test_a_column_past_32_bits_is_refused_in_the_formats_of_python_objects(column):
    for A in lil_and_dok(column):
        with pytest.raises(ValueError, match="indices outside"):
            bs.CSR(A)


@pytest.mark.parametrize("column", [1.5, np.float32(1.5), "1", None], ids=repr)
def test_a_column_that_is_no_integer_is_refused_in_the_formats_of_python_objects(column):
    for A in lil_and_dok(column):
        with pytest.raises(TypeError, match="indices must be integers"):
            bs.CSR(A)
