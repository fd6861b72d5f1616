"""Wrong shapes, types and options are refused with advice, and leave a factor as it was."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests import patterns
from tests.oracles import assert_close, assert_same_bits
from tests.problems import B, S, X, make_problem
from tests.targets import fetch


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"uplo": "lower"}, ValueError, "'L', 'U' or None"),
        ({"ordering": "colamd"}, ValueError, "ordering must be.*'amd'"),
        ({"method": "fast"}, ValueError, "method must be.*'dense'"),
        ({"method": None}, ValueError, "method must be"),
        ({"assume_a": "her"}, ValueError, "assume_a must be 'auto'"),
        ({"errors": "ignore"}, ValueError, "'raise' or 'status'"),
        ({"device": "tpu"}, ValueError, "unknown device 'tpu'"),
        ({"device": 0}, TypeError, "device must be a string"),
        ({"tolerance": 1}, TypeError, "tolerance"),
    ],
    ids=str,
)
def test_a_bad_option_is_told_its_choices(options, error, message):
    with pytest.raises(error, match=message):
        bs.factor(S, **options)
    with pytest.raises(error, match=message):
        bs.solve(S, B, **options)


@pytest.mark.parametrize(
    ("A", "error", "message"),
    [
        (np.ones((2, 3)), ValueError, r"square.*\(2, 3\)"),
        (sp.csr_array((3, 2)), ValueError, r"square.*\(3, 2\)"),
        (np.ones(4), ValueError, r"\(n, n\) or \(batch, n, n\)"),
        (np.ones((1, 1, 2, 2)), ValueError, r"\(n, n\) or \(batch, n, n\)"),
        (sp.coo_array(np.ones(3)), ValueError, "shape"),
        ([[1.0, 0], [1]], ValueError, "rectangular"),
        (S + 0j, TypeError, "real numbers"),
        (sp.csr_array(S + 0j), TypeError, "real numbers"),
        (S.astype(np.float16), TypeError, "float32 or float64"),
        (np.ma.masked_equal(S, 1), TypeError, "masked"),
        ((np.ones(1), np.zeros(1, int), np.arange(2)), TypeError, "bs.CSR"),
        ("matrix.mtx", TypeError, "real numbers"),
        (None, TypeError, "NoneType"),
    ],
)
def test_what_is_not_a_real_square_matrix_is_refused(A, error, message):
    with pytest.raises(error, match=message):
        bs.factor(A)


@pytest.mark.parametrize(
    ("batch", "shape"),
    [
        *((None, shape) for shape in [(), (3,), (1, 2), (3, 2), (2, 1, 1)]),
        *((3, shape) for shape in [(2,), (1, 2), (2, 3), (6,), (3, 3), (3, 2, 1, 1)]),
    ],
    ids=str,
)
def test_the_matrix_alone_decides_the_shape_of_b(target, batch, shape):
    problem = make_problem(patterns.full(2), batch=batch)
    F, b = target.factor(problem.matrix), target.put(np.ones(shape))
    for solve in F.solve, lambda b: F.factor_solve(problem.values, b):
        with pytest.raises(ValueError, match=r"b must have shape .*k\), not"):
            solve(b)


@pytest.mark.parametrize("b", [B + 0j, ["1", "2"], None, sp.csr_array(S)], ids=repr)
def test_b_must_be_dense_and_real(b):
    with pytest.raises(TypeError, match="b must"):
        bs.factor(S).solve(b)


@pytest.mark.parametrize(
    ("make_out", "error", "message"),
    [
        (lambda put: put(np.zeros((2, 2), np.float32)), TypeError, "out must be float64"),
        (lambda put: put(np.zeros(4)), ValueError, r"shape \(2, 2\), not \(4,\)"),
        (lambda put: put(np.zeros((2, 2))).T, ValueError, "C-contiguous"),
        (lambda put: put(np.zeros((2, 4)))[:, ::2], ValueError, "C-contiguous"),
        (lambda put: [[0.0, 0.0], [0.0, 0.0]], TypeError, "out must be an array"),
    ],
    ids=["type", "shape", "fortran", "strided", "list"],
)
def test_an_unfit_out_is_refused_before_anything_is_factored(target, make_out, error, message):
    F, b, out = target.factor(S), target.put(np.eye(2)), make_out(target.put)
    with pytest.raises(error, match=message):
        F.solve(b, out=out)
    with pytest.raises(error, match=message):
        F.factor_solve(2 * S, b, out=out)
    assert_close(target.solve(F, B), X)


def test_a_read_only_out_is_refused():
    with pytest.raises(ValueError, match="read-only"):
        bs.factor(S).solve(B, out=np.frombuffer(bytes(16)))


@pytest.mark.parametrize(
    ("new", "error", "message"),
    [
        (np.ones(3), ValueError, r"shape \(4,\)"),
        (S, ValueError, r"shape \(4,\)"),
        (np.ones((3, 4)), ValueError, "no batch.*a batch of 3"),
        (bs.CSR([S, S]), ValueError, "no batch.*a batch of 2"),
        (sp.eye_array(3), ValueError, r"shape \(2, 2\), not \(3, 3\)"),
        (np.ones(4, np.float32), TypeError, "float64, not float32"),
        (sp.csr_array(S, dtype=np.float32), TypeError, "float64, not float32"),
        (np.ones(4, complex), TypeError, "real numbers"),
    ],
    ids=["short", "dense", "batch", "batched matrix", "size", "type", "matrix type", "complex"],
)
def test_the_batch_the_size_and_the_type_never_change(target, new, error, message):
    F = target.factor(sp.csr_array(S))
    before = target.solve(F, B)
    with pytest.raises(error, match=message):
        F.refactor(new)
    with pytest.raises(error, match=message):
        F.factor_solve(new, B)
    assert_same_bits(target.solve(F, B), before)
    assert fetch(F.status) == 0


def test_a_conflicting_uplo_is_refused():
    with pytest.raises(ValueError, match=r"uplo='U'.*uplo='L'"):
        bs.factor(bs.CSR(S, uplo="L"), uplo="U")


def test_a_batch_too_large_for_memory_is_refused_with_its_size(target):
    plan = bs.analyze(patterns.full(100))
    values = np.broadcast_to(1.0, (10**9, 10_000))
    with pytest.raises(MemoryError, match=r"40,400\.00 GB"):
        plan.factor(values, device=target.device)
