"""Inputs on which other solvers go wrong. Each stands for a kind of fault."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from blocksolve.backends import choose_backend
from tests import patterns
from tests.oracles import assert_close, assert_not_silent, assert_same_bits
from tests.problems import B, S, X, laplacian, make_problem, truss
from tests.targets import fetch


def test_one_triangle_without_uplo_is_told_to_pass_it(target):
    with pytest.raises(bs.NotSymmetricError, match="uplo"):
        target.factor(sp.csr_array(np.tril(S)))


def test_a_nonsymmetric_matrix_is_pointed_to_lu(target):
    with pytest.raises(bs.NotSymmetricError, match=r"A\[1, 0\].*A\[0, 1\].*'gen'"):
        target.factor(sp.csr_array([[4.0, 1], [2, 3]]), assume_a="pos")


def test_asymmetry_of_two_ulp_is_rounding(target, dtype):
    A = S.astype(dtype)
    A[0, 1] += 2 * np.spacing(A[0, 1])
    assert_close(target.solve(target.factor(sp.csr_array(A)), B), X)


def test_unsorted_duplicates_add_up_and_stay_as_they_are(target):
    arrays = [1.0, 1, 3, 3], [1, 0, 0, 1], [0, 3, 4]
    A = sp.csc_array(arrays)
    assert_close(target.solve(target.factor(A, uplo="L"), [5.0, 4.0]), [1, 1])
    assert (A.data.tolist(), A.indices.tolist(), A.indptr.tolist()) == arrays


@pytest.mark.parametrize("format", ["csr", "csc", "bsr"])
@pytest.mark.parametrize(("name", "value"), [("indices", 7), ("indices", -1), ("indptr", 5)])
def test_structure_spoiled_after_construction_is_refused(target, format, name, value):
    A = sp.bsr_array(S, blocksize=(1, 1)).asformat(format)
    getattr(A, name)[1] = value
    with pytest.raises(ValueError, match=name):
        target.factor(A)
    assert target.machine is None or not target.machine.launches


def test_a_factor_keeps_the_values_that_it_was_given(target):
    A = sp.csr_array(S)
    F = target.factor(A)
    A.data *= 2
    G = target.factor(A)
    assert_close(target.solve(F, B), X)
    assert_close(target.solve(G, B), X / 2)


def test_indices_edited_in_place_make_a_new_matrix(target):
    A = sp.csr_array(([2.0, 1, 1, 2, 1, 2, 2], [0, 1, 0, 1, 2, 2, 3], [0, 2, 4, 6, 7]))
    b = np.arange(1.0, 5.0)
    target.factor(A, uplo="L")
    A.indices[4] = 0
    edited = [[2, 1, 1, 0], [1, 2, 0, 0], [1, 0, 2, 0], [0, 0, 0, 2]]
    assert_close(target.solve(target.factor(A, uplo="L"), b), np.linalg.solve(edited, b))


def test_another_pattern_with_as_many_entries_is_noticed(target):
    F = target.factor(sp.csr_array([[2.0, 1, 0], [1, 2, 0], [0, 0, 2]]))
    F.refactor(sp.csr_array([[2.0, 0, 0], [0, 2, 1], [0, 1, 2]]))
    assert_close(target.solve(F, [2.0, 3, 3]), [1, 1, 1])


def test_after_a_failed_refactor_there_is_nothing_to_solve_with(target):
    F = target.factor(S, assume_a="pos")
    with pytest.raises(bs.NotPositiveDefiniteError):
        F.refactor(np.ones((2, 2)))
    for _ in range(2):
        with pytest.raises(bs.NotPositiveDefiniteError):
            F.solve(B)
    assert_close(target.solve(F.refactor(S), B), X)


@pytest.mark.parametrize("coupling", [1.0, 0.0], ids=["no diagonal", "no entries"])
@pytest.mark.parametrize("method", ["dense", "sparse"])
def test_a_missing_diagonal_names_its_row(target, coupling, method):
    A = sp.csr_array([[2, coupling, 0], [coupling, 0, 0], [0, 0, 2]])
    with pytest.raises(bs.NotPositiveDefiniteError, match="row 1") as caught:
        target.factor(A, method=method, assume_a="pos")
    assert caught.value.row == 1


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("slots", [[0], [1], [2], [3], [1, 2]], ids=str)
def test_a_value_that_is_not_finite_is_reported(target, value, slots):
    A = sp.csr_array(S)
    A.data[slots] = value
    with pytest.raises(bs.NonFiniteError):
        target.factor(A)


@pytest.mark.parametrize(
    "make",
    [
        lambda rng: laplacian(patterns.mesh(6, 6), rng),
        lambda rng: truss((3, 3, 3), rng),
        lambda rng: truss((8, 2, 2), rng, pinned=[0, 1]),
    ],
    ids=["laplacian", "free body", "hinged beam"],
)
def test_a_singular_matrix_never_passes_in_silence(target, dtype, rng, make):
    for _ in range(4):
        assert_not_silent(target.factor, make(rng).astype(dtype))


def test_a_world_lost_to_rounding_is_the_only_one_flagged(target):
    stack, b = np.array([S, S, S], np.float32), np.array([B, B, B], np.float32)
    F = target.factor(stack, errors="status")
    for c in np.logspace(8, 10, 100):
        stack[1] = np.eye(2) + c
        x = fetch(F.factor_solve(target.put(stack), target.put(b)))
        assert fetch(F.status).tolist() == [0, 2, 0]
        assert np.isnan(x[1]).all()
        assert_close(x[::2], [X, X])


def test_the_matrix_decides_the_type_of_the_solution(target):
    x = target.solve(target.factor(2 * np.eye(2, dtype=np.float32)), [1.0, 0.0])
    assert x.dtype == np.float32
    assert_close(x, [0.5, 0])


DISGUISES = {
    "strided": lambda b: b.repeat(2, axis=0)[::2],
    "reversed": lambda b: b[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "read-only": lambda b: np.frombuffer(b.tobytes()).reshape(b.shape),
    "unaligned": lambda b: np.frombuffer(b"-" + b.tobytes(), offset=1).reshape(b.shape),
    "big-endian": lambda b: b.astype(">f8"),
    "integer": lambda b: b.astype(np.int16),
    "list": np.ndarray.tolist,
    "matrix": lambda b: b.view(np.matrix),
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_any_layout_of_b_gives_the_same_solution(target, disguise):
    F, b = target.factor(S), np.array([[1.0, 2, 3], [4, 5, 6]])
    x = F.solve(DISGUISES[disguise](b))
    assert type(x) is np.ndarray
    assert_same_bits(x, F.solve(b))


def test_a_square_b_gives_each_world_a_row(target):
    assert_close(target.solve(target.factor([S, 2 * S]), [B, 6 * B]), [X, 3 * X])


@pytest.mark.parametrize("n", [0, 1, 2])
@pytest.mark.parametrize("batch", [(), (0,), (2,)], ids=str)
@pytest.mark.parametrize("columns", [(), (0,), (2,)], ids=str)
def test_empty_and_scalar_systems_keep_their_shapes(target, n, batch, columns):
    A, b = 4 * np.ones((*batch, 1, 1)) * np.eye(n), np.ones((*batch, n, *columns))
    for matrix, values in (A, A), (bs.CSR(A), bs.CSR(A).data):
        F = target.factor(matrix)
        assert_close(target.solve(F, b), b / 4)
        assert_close(fetch(F.factor_solve(target.put(values), target.put(b))), b / 4)
        assert F.status.shape == np.shape(F.logdet()) == np.shape(F.rcond()) == batch


def test_an_arrow_is_ordered_hub_last(fast_target):
    problem = make_problem(patterns.arrow(200_000))
    F, b = fast_target.factor(problem.matrix), problem.rhs()
    assert F.plan.nnz == 2 * problem.n - 1
    problem.assert_solved(fast_target.solve(F, b), b)


def test_an_arrow_in_natural_order_is_counted_but_refused(target):
    A = make_problem(patterns.arrow(200_000)).matrix
    plan = bs.analyze(A, ordering="natural")
    assert plan.nnz == 20_000_100_000
    if choose_backend(target.device, None).free_bytes() > 8 * plan.nnz:
        pytest.skip("this machine has room for the factor")
    with pytest.raises(MemoryError, match=r"160\.00 GB"):
        plan.factor(A, device=target.device)


def test_a_chain_of_a_million_rows(fast_target):
    problem = make_problem(patterns.chain(1_000_000))
    F, b = fast_target.factor(problem.matrix), problem.rhs()
    assert F.plan.nnz == 2 * problem.n - 1
    problem.assert_solved(fast_target.solve(F, b), b)


def test_a_million_blocks_of_two_rows(fast_target):
    A = sp.kron(sp.eye_array(1_000_000), S, format="csr")
    F = fast_target.factor(A)
    assert len(F.plan.blocks) == 1_000_000
    assert_close(fast_target.solve(F, np.tile(B, 1_000_000)), np.tile(X, 1_000_000))


@pytest.mark.parametrize("factors", [1, 3, 8])
def test_solves_from_eight_threads(fast_target, set_threads, factors):
    set_threads(3)
    problems = [make_problem("mixed", batch=4, seed=seed) for seed in range(factors)]
    made = [fast_target.factor(problem.matrix) for problem in problems]

    def solve(job):
        problem, F = problems[job % factors], made[job % factors]
        b = problem.rhs(1 + job % 4, seed=job)
        problem.assert_solved(F.solve(np.asfortranarray(b)), b)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(solve, range(96)))
