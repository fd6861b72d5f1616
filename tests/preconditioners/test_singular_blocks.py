"""A preconditioner that cannot be made says where, and a bad argument is refused."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests import patterns
from tests.iterative.systems import dense_of, in_blocks, make_system, precondition
from tests.oracles import assert_close, assert_same_bits
from tests.problems import B, S
from tests.targets import fetch


def with_zero_rows(*places, batch=4, **options):
    """Each place is a world and a row."""
    system = make_system(False, batch=batch, **options)
    for world, row in places:
        system.values[world, slice(*system.pattern.indptr[row : row + 2])] = 0
    return system


def test_the_error_names_the_first_world_and_its_first_row(target, inverting_kind):
    system = with_zero_rows((1, 19), (1, 7), (3, 2))
    with pytest.raises(bs.SingularMatrixError, match=r"row 7\b.*world 1\b") as caught:
        precondition(target, inverting_kind, system.matrix)
    assert (caught.value.row, caught.value.world) == (7, 1)


def test_a_row_with_no_entries_is_singular(target, inverting_kind):
    with pytest.raises(bs.SingularMatrixError) as caught:
        precondition(target, inverting_kind, sp.csr_array(np.diag([1.0, 2, 0, 3])))
    assert (caught.value.row, caught.value.world) == (2, None)


@pytest.mark.parametrize("quantized", [False, True], ids=["exact", "int8"])
def test_a_block_fails_at_the_variable_that_nothing_determines(target, inverting_kind, quantized):
    system = with_zero_rows((2, 13))
    system.values[2, system.pattern.indices == 13] = 0
    A = in_blocks(system, 3)
    A = bs.quantize(A, device=target.device) if quantized else A
    P = precondition(target, inverting_kind, A, errors="status")
    assert fetch(P.status).tolist() == [0, 0, 14, 0]


def test_a_block_that_is_singular_to_rounding_fails(target, inverting_kind, dtype, rng):
    blocks = (rng.standard_normal((100, 3, 2)) @ rng.standard_normal((100, 2, 3))).astype(dtype)
    A = bs.BSR((blocks[:, None], [0], [0, 1]))
    assert fetch(precondition(target, inverting_kind, A, errors="status").status).all()


def test_an_inverse_that_overflows_fails(target, inverting_kind):
    with pytest.raises(bs.SingularMatrixError, match="row 1"):
        precondition(target, inverting_kind, np.diag(np.float32([1, 1e-42])))


@pytest.mark.parametrize(
    ("A", "blocksize", "shift"),
    [
        ([[0, 1, -3], [1, 2, 0], [1, 0, 2]], 1, [3, 0, 0]),
        ([[1, 1, 0], [1, 1, 2], [0, 1, 3]], 1, [0, 2, 0]),
        ([[0.3, 0.7, 0], [0.9, 2.1, 2], [0, 1, 3]], 1, [0, 2, 0]),
        ([[2, 0, 1, 0], [0, 0, 0, 4], [1, 0, 3, 0], [0, 1, 0, 3]], 2, [0, 4, 0, 0]),
        ([[1, -1, 1, 0], [1, -1, 0, 4], [1, 0, 3, 0], [0, 1, 0, 3]], 2, [2, -5, 0, 0]),
    ],
    ids=["zero", "cancelled", "rounded", "zero in a block", "singular block"],
)
def test_ilu0_boosts_a_singular_pivot(target, dtype, A, blocksize, shift):
    """With every block stored there is no fill to drop, so the factor is exact."""
    A = bs.BSR(np.array([A, 2.0**-40 * np.array(A)], dtype), blocksize=blocksize)
    boosted = A.to_scipy(0).toarray() + np.diag(shift)
    P = dense_of(target, precondition(target, "ilu0", A), 2)
    assert_close(P[0], np.linalg.inv(boosted), np.linalg.cond(boosted))
    assert_same_bits(P[1], P[0] * 2.0**40)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("kind", "row", "column"),
    [("jacobi", 4, 4), ("sgs", 4, 4), ("sgs", 4, 2), ("ilu0", 4, 2), ("ilu0", 2, 4)],
)
def test_a_number_that_is_not_finite_is_named(target, kind, row, column, poison):
    system = make_system(batch=3)
    system.values[1, system.slot(row, column)] = poison
    with pytest.raises(bs.NonFiniteError, match=rf"{row}, {column}.*world 1"):
        precondition(target, kind, system.matrix)
    P = precondition(target, kind, system.matrix, errors="status")
    assert fetch(P.status).tolist() == [0, row + 1, 0]


def test_with_status_a_failed_world_is_nan_until_it_is_refactored(target, inverting_kind):
    sound, broken = with_zero_rows(), with_zero_rows((1, 19), (1, 7), (3, 0))
    P, r = precondition(target, inverting_kind, sound.matrix, errors="status"), sound.rhs(2)
    status, expected = P.status, target.solve(P, r)
    for failed in P.refactor(broken.values), pickle.loads(pickle.dumps(P)):
        z = target.solve(failed, r)
        assert np.isnan(z[1::2]).all()
        assert_same_bits(z[::2], expected[::2])
        assert fetch(failed.status).tolist() == fetch(status).tolist() == [0, 8, 0, 1]
    assert_same_bits(target.solve(P.refactor(sound.values), r), expected)
    assert not fetch(status).any()


def test_after_an_error_solving_raises_until_a_refactor_succeeds(target, inverting_kind):
    P = precondition(target, inverting_kind, S)
    expected = P.solve(B)
    for use in lambda: P.refactor(0 * S), lambda: P.solve(B), lambda: bs.cg(S, B, M=P):
        with pytest.raises(bs.SingularMatrixError):
            use()
    assert_same_bits(P.refactor(S).solve(B), expected)


def test_a_nan_in_r_is_no_failure(target, kind):
    P = precondition(target, kind, S, errors="status")
    assert np.isnan(P.solve([np.nan, 1])[0])
    assert fetch(P.status) == 0


def test_threads_agree_on_the_row_that_failed(set_threads, inverting_kind):
    pattern = patterns.shuffled(patterns.mesh(90, 90))
    system = with_zero_rows((0, 8000), (0, 4321), (0, 5000), batch=1, pattern=pattern)
    set_threads(4)
    assert getattr(bs, inverting_kind)(system.matrix, errors="status").status.tolist() == [4322]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"A": np.ones((2, 3))}, ValueError, "square"),
        ({"A": S + 0j}, TypeError, "complex"),
        ({"uplo": "lower"}, ValueError, "uplo"),
        ({"errors": "ignore"}, ValueError, "errors"),
        ({"device": "abacus"}, ValueError, "device"),
    ],
)
def test_a_bad_argument_is_refused(kind, change, error, message):
    with pytest.raises(error, match=message):
        getattr(bs, kind)(**{"A": S, **change})


@pytest.mark.parametrize("blocksize", [0, -1, [0], [1, 2], [0, 1], [0, 3], [0, 1, 1, 2], [[0, 2]]])
def test_blocks_that_do_not_cover_the_rows_are_refused(blocksize):
    with pytest.raises(ValueError, match="block"):
        bs.jacobi(S, blocksize)


@pytest.mark.parametrize("blocksize", [2.0, "2", True, [0.0, 2.0]])
def test_block_sizes_are_integers(blocksize):
    with pytest.raises(TypeError, match="blocksize"):
        bs.jacobi(S, blocksize)


@pytest.mark.parametrize(
    ("new", "error", "message"),
    [
        (np.ones(3), ValueError, "shape"),
        (np.ones(4, np.float32), TypeError, "float32"),
        (sp.eye_array(3), ValueError, "shape"),
        (bs.CSR(np.array([S, S])), ValueError, "batch"),
    ],
)
def test_a_refused_refactor_changes_nothing(kind, new, error, message):
    P = getattr(bs, kind)(sp.csr_array(S))
    expected = P.solve(B)
    with pytest.raises(error, match=message):
        P.refactor(new)
    assert_same_bits(P.solve(B), expected)


def test_vectors_are_checked_as_a_factors_are(kind):
    P = getattr(bs, kind)(np.array([S, S, S]))
    with pytest.raises(ValueError, match="shape"):
        P.solve(B)
    with pytest.raises(ValueError, match="out"):
        P.solve(np.ones((3, 2)), out=np.ones(6))
    with pytest.raises(ValueError, match="batch"):
        P.matvec(np.ones((3, 2)))
