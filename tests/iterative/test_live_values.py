"""A solver answers for the values that its matrix has at the time of the call."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator

import blocksolve as bs
from bench.problems import springs, vectors
from tests.backends.cuda.checking import capture
from tests.iterative.systems import assert_converged, make_system, second_difference
from tests.oracles import assert_same_bits
from tests.problems import B, S
from tests.storage import STORED_ORDERS
from tests.targets import fetch

X = np.array([1, 7]) / 11
MAKERS = {
    "solver": bs.KrylovSolver,
    "int8": lambda A, device=None, **options: bs.KrylovSolver(
        bs.quantize(A, device=device), **options
    ),
}
EXACT_AND_INT8 = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def assert_solves(solver, x):
    result = solver.solve(B)
    assert result.converged
    np.testing.assert_allclose(result.x, x, rtol=1e-3)


def unsorted():
    return sp.csr_array(([1.0, 4, 3, 1], [1, 0, 1, 0], [0, 2, 4]))


@EXACT_AND_INT8
@pytest.mark.parametrize("form", STORED_ORDERS)
def test_values_are_followed_in_place_and_when_replaced(target, make, form):
    system = make_system()
    A, b = STORED_ORDERS[form](system.scipy), system.rhs()
    solver = make(A, device=target.device, rtol=1e-2)
    if form == "dense":
        A *= 2
    else:
        A.data = 4 * A.data
        solver.solve(0 * b)
        A.data /= 2
    assert_converged(solver.solve(b), 2 * system.dense, b, 1e-2)


@EXACT_AND_INT8
@pytest.mark.parametrize("format", ["dia", "lil", "dok", "integers", "list", "ours"])
def test_so_are_those_that_have_to_be_converted(target, make, format):
    others = {"integers": S.astype(int), "list": S.tolist(), "ours": bs.CSR(S.copy())}
    A = others[format] if format in others else sp.csr_array(S).asformat(format)
    solver = make(A, device=target.device)
    assert_solves(solver, X)
    if format == "dia":
        A.setdiag([5, 3])
    elif format == "ours":
        A.data = np.array([5.0, 1, 1, 3])
    elif format == "list":
        A[0][0] = 5
    else:
        A[0, 0] = 5
    assert_solves(solver, np.array([1, 9]) / 14)


def test_so_is_a_matrix_of_bools():
    A = sp.dia_array(np.eye(2, dtype=bool))
    assert_solves(bs.KrylovSolver(A), B)


@EXACT_AND_INT8
def test_so_is_a_pattern_that_scipy_changes(target, make):
    A = unsorted()
    solver = make(A, device=target.device)
    A.sort_indices()
    assert_solves(solver, X)
    A.data[1:3] = 0
    A.eliminate_zeros()
    assert_solves(solver, [1 / 4, 2 / 3])
    A.resize(3, 3)
    with pytest.raises(ValueError, match="new size"):
        solver.solve(B)


@EXACT_AND_INT8
def test_a_cupy_matrix_is_followed_in_a_graph_too(cuda_target, make):
    import cupyx.scipy.sparse

    A = cupyx.scipy.sparse.csr_matrix(sp.csr_matrix(S))
    solver = make(A, maxiter=8)
    cuda_target.overwrite(A.indices, unsorted().indices)
    cuda_target.overwrite(A.data, unsorted().data)
    assert_solves(solver, X)
    b, x = cuda_target.put(B), cuda_target.put(B)
    graph = capture(cuda_target.xp, lambda: solver.solve(b, out=x))
    cuda_target.overwrite(A.data, 2 * unsorted().data)
    graph.launch()
    np.testing.assert_allclose(fetch(x), X / 2, rtol=1e-3)


def test_a_graph_cannot_follow_a_matrix_on_the_host(cuda_target):
    def refused():
        with pytest.raises(ValueError, match=r"bs.CSR\(A\).to\('cuda'\)"):
            solver.solve(b, out=x)
        advised.solve(b, out=x)

    A, b, x = sp.dia_array(S), cuda_target.put(B), cuda_target.put(B)
    solver, advised = (
        bs.KrylovSolver(each, device="cuda", maxiter=2) for each in (A, bs.CSR(A).to("cuda"))
    )
    for each in solver, advised:
        each.solve(b)
    capture(cuda_target.xp, refused).launch()
    np.testing.assert_allclose(fetch(x), X)


@EXACT_AND_INT8
@pytest.mark.parametrize("passed", ["ours", "values"])
def test_values_that_scipy_has_moved_are_refused(make, passed):
    source = unsorted()
    solver = make(bs.CSR(source)) if passed == "ours" else make(source).update(source.data)
    source.sort_indices()
    with pytest.raises(ValueError, match="sum_duplicates"):
        solver.solve(B)
    assert_solves(solver.update(bs.CSR(source)), X)


@pytest.mark.parametrize("keep_exact", [True, False])
def test_bare_values_are_refused_once_their_order_is_in_doubt(keep_exact):
    A = unsorted()
    renewals = (
        bs.quantize(A, keep_exact=keep_exact).update,
        bs.sgs(A).refactor,
        bs.KrylovSolver(A).update,
    )
    A.sort_indices()
    for renew in renewals:
        with pytest.raises(ValueError, match="sum_duplicates"):
            renew(A.data)
        renew(A)
        renew(A.data)


def test_a_pickle_and_a_preconditioner_of_a_quantized_matrix_read_it_as_it_is():
    A = unsorted()
    first, second = bs.quantize(A), bs.quantize(A)
    A.sort_indices()
    assert_solves(bs.KrylovSolver(pickle.loads(pickle.dumps(first))), X)
    np.testing.assert_allclose(bs.ilu0(second) @ B, X)


@pytest.mark.parametrize("factor", [2, 1e3, 1e-3])
@pytest.mark.parametrize("format", ["csr", "bsr"])
def test_sweeps_of_a_stale_quantized_matrix_still_lead_to_the_answer(method, format, factor):
    A = springs(8, 8, stiffness=10)
    A, b = A.tobsr((3, 3)) if format == "bsr" else A, vectors(A.shape[0])
    Q = bs.quantize(A)
    solver = bs.KrylovSolver(Q, method, M=bs.sgs(Q), rtol=1e-8)
    fresh = solver.solve(b)
    A.data *= factor
    stale = solver.solve(b)
    assert_converged(stale, A.toarray(), b, 1e-8)
    assert stale.iterations <= 2 * fresh.iterations + 50


@pytest.mark.parametrize("form", [sp.csr_array, np.array, bs.CSR])
def test_a_matrix_as_m_is_followed_too(target, form):
    M = form(np.ones((2, 2)))
    solver = bs.KrylovSolver(S, M=M, maxiter=1, device=target.device)
    (M if form is np.array else M.data).flat = np.linalg.inv(S).ravel()
    assert_solves(solver, X)


@EXACT_AND_INT8
def test_an_update_follows_other_values_and_leaves_the_old_ones(target, make):
    A = bs.CSR(S.copy()).to(target.device)
    solver, values = make(A), target.put(2 * S.ravel())
    assert solver.update(values) is solver
    assert_solves(solver, X / 2)
    target.overwrite(values, 4 * S.ravel())
    assert_solves(solver, X / 4)
    assert_same_bits(fetch(A.data), S.ravel())
    quantized = bs.quantize(3 * A)
    for other, x in (sp.eye_array(2), B), (quantized, X / 3), (aslinearoperator(S), X), (S, X):
        assert_solves(solver.update(other), x)


def test_an_update_keeps_the_triangle_that_is_read():
    solver = bs.KrylovSolver(sp.csr_array(np.tril(S)), uplo="L")
    assert_solves(solver.update(sp.coo_array(np.tril(2 * S))), X / 2)
    assert_solves(solver.update(np.array([4.0, 1, 3])), X)


@EXACT_AND_INT8
@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (np.ones(3), ValueError),
        (np.ones((2, 4)), ValueError),
        (np.ones(4, np.float32), TypeError),
        (sp.csr_array(second_difference(3)), ValueError),
        (aslinearoperator(np.eye(3)), ValueError),
        (aslinearoperator(np.eye(2, dtype=np.float32)), TypeError),
        (np.array([4.0, 1, 2, 3]), bs.NotSymmetricError),
    ],
)
def test_a_bad_update_loses_nothing(make, bad, error):
    solver = make(sp.csr_array(S))
    with pytest.raises(error):
        solver.update(bad)
    assert_solves(solver, X)


def test_an_update_with_values_can_be_captured(cuda_target):
    def step():
        solver.update(values).solve(b, out=x)

    solver = bs.KrylovSolver(sp.csc_array(S), device=cuda_target.device, maxiter=2)
    values, b, x = (cuda_target.put(array) for array in (S.ravel(), B, B))
    step()
    graph = capture(cuda_target.xp, step)
    cuda_target.overwrite(values, 2 * S.ravel())
    graph.launch()
    np.testing.assert_allclose(fetch(x), X / 2)
