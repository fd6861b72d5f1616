"""`uplo` that names the wrong triangle."""

import itertools

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from blocksolve.matrix.reading import read_matrix
from tests.oracles import assert_close
from tests.problems import B, S, X, random_entries

SOLVES = {
    "solve": lambda A, uplo: bs.solve(A, B, uplo=uplo),
    "factor": lambda A, uplo: bs.factor(A, uplo=uplo).solve(B),
    "analyze": lambda A, uplo: bs.analyze(A, uplo=uplo).factor(A).solve(B),
    "CSR": lambda A, uplo: bs.solve(bs.CSR(A, uplo=uplo), B),
    "cg": lambda A, uplo: bs.cg(A, B, uplo=uplo, rtol=1e-14)[0],
    "solver": lambda A, uplo: bs.KrylovSolver(A, uplo=uplo, rtol=1e-14).solve(B)[0],
    "jacobi": lambda A, uplo: bs.jacobi(A, blocksize=2, uplo=uplo).solve(B),
    "quantize": lambda A, uplo: bs.cg(bs.quantize(A, uplo=uplo), B, rtol=1e-14)[0],
}
FORMS = {
    "dense": np.array,
    "stored zeros": bs.CSR,
    "one block": lambda a: sp.bsr_array(a, blocksize=(2, 2)),
    **{name: getattr(sp, f"{name}_array") for name in ("csr", "csc", "coo", "dia")},
}


@pytest.mark.parametrize("solve", SOLVES.values(), ids=SOLVES)
def test_every_call_refuses_it_in_every_form_and_the_advice_works(solve):
    for store in FORMS.values():
        for half, wrong, right in (np.triu, "L", "U"), (np.tril, "U", "L"):
            with pytest.raises(ValueError, match=f'pass uplo="{right}"'):
                solve(store(half(S)), wrong)
            assert_close(solve(store(half(S)), right), X, 10)


def test_a_batch_is_judged_as_a_whole_on_any_device(target):
    indices = [0, 1, 0, 1], [0, 2, 4]
    with pytest.raises(ValueError, match='uplo="U"'):
        bs.CSR((target.put([[4.0, 0, 0, 3], [4, 1, 0, 3]]), *indices), uplo="L")
    A = bs.CSR((target.put([[4.0, 9, 0, 3], [4, 9, 1, 3]]), *indices), uplo="L")
    assert_close(A.to_scipy(1).toarray(), S)


def test_the_upper_blocks_of_a_bsr_are_not_a_lower_triangle():
    upper = sp.bsr_array(np.kron(np.triu(S), S), blocksize=(2, 2))
    with pytest.raises(ValueError, match='uplo="U"'):
        bs.factor(upper, uplo="L")
    with pytest.raises(bs.NotSymmetricError, match="uplo='U'"):
        bs.factor(upper)
    assert_close(bs.solve(upper, np.kron(B, B), uplo="U"), np.kron(X, X), 10)


def test_a_nonsymmetric_matrix_with_both_triangles_is_sent_to_gmres_and_not_to_uplo():
    A = sp.csr_array([[4.0, 1], [2, 3]])
    with pytest.raises(bs.NotSymmetricError, match="gmres with an ilu0") as caught:
        bs.cg(A, B)
    assert "uplo" not in str(caught.value)
    assert_close(bs.gmres(A, B, M=bs.ilu0(A))[0], np.array([0.1, 0.6]))


def test_a_later_matrix_is_judged_too():
    F = bs.factor(sp.tril(S), uplo="L")
    with pytest.raises(ValueError, match='uplo="U"'):
        F.refactor(sp.triu(S))
    assert_close(F.refactor(bs.CSR(sp.triu(S), uplo="U")).solve(B), X)
    with pytest.raises(ValueError, match='uplo="U"'):
        bs.analyze(np.ones((2, 2)), uplo="L").factor(np.triu(S))


@pytest.mark.parametrize("ignored", [0, np.nan, np.inf])
def test_a_diagonal_matrix_is_no_mistake(ignored):
    for A in np.array([[4, ignored], [0, 2]]), sp.diags_array([4.0, 2]):
        assert bs.solve(A, B, uplo="L").tolist() == [0.25, 1]


def test_a_step_may_become_diagonal_beside_stale_values():
    F = bs.factor(S, uplo="L")
    assert F.factor_solve([[4.0, 1], [0, 2]], B).tolist() == [0.25, 1]


def test_one_late_entry_is_enough():
    A = np.triu(np.ones((40, 40)))
    A[39, 38] = 1
    for form in A, sp.csr_array(A):
        assert bs.CSR(form, uplo="L").to_scipy().count_nonzero() == 42


@pytest.mark.parametrize("format", ["dense", "csr", "csc", "coo", "bsr"])
def test_the_diagonal_of_each_slot(format, rng):
    a = random_entries((6, 6), rng, density=0.2)
    a[2:4] = 0
    given = a if format == "dense" else sp.bsr_array(a, blocksize=(2, 3)).asformat(format)
    pattern = read_matrix(given).pattern
    rows, columns = pattern.coordinates()
    for first, stop in itertools.combinations(range(pattern.nnz + 1), 2):
        assert pattern.diagonals(first, stop).tolist() == (columns - rows)[first:stop].tolist()


def test_one_entry_in_each_row_need_not_be_a_diagonal():
    bs.CSR(sp.eye_array(3, format="csr"), uplo="L")
    with pytest.raises(ValueError, match='uplo="U"'):
        bs.CSR(sp.csr_array(np.eye(3)[[1, 1, 2]]), uplo="L")
