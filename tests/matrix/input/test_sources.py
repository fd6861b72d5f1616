"""A matrix that shares its values with SciPy's or CuPy's, which may move them in place.

Every SciPy sorts a matrix to take its `abs`. Newer ones do so for `sum()` too.
"""

import copy
import functools
import pickle
import weakref

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests.cuda_host import stand_in
from tests.oracles import assert_close
from tests.problems import B, S, X


def unsorted():
    return sp.csr_array(([1.0, 4, 3, 1], [1, 0, 1, 0], [0, 2, 4]))


def repeated():
    return sp.csr_array(([1.0, 3, 1, 1, 3], [0, 0, 1, 0, 1], [0, 3, 5]))


def with_zeros():
    return sp.csr_array(([4.0, 0, 0, 3], [0, 1, 0, 1], [0, 2, 4]))


def unsorted_blocks():
    return sp.bsr_array((np.arange(8.0).reshape(2, 2, 2), [1, 0], [0, 2, 2]), (4, 4))


MOVES = {
    "abs": (unsorted, abs),
    "sort": (unsorted, lambda it: it.sort_indices()),
    "sort the transpose": (unsorted, lambda it: it.T.sort_indices()),
    "sort blocks": (unsorted_blocks, lambda it: it.sort_indices()),
    "sum duplicates": (repeated, lambda it: it.sum_duplicates()),
    "set a repeated diagonal": (repeated, lambda it: it.setdiag(5)),
    "set a new diagonal": (lambda: sp.csr_array(np.eye(2)), lambda it: it.setdiag(5, 1)),
    "drop zeros": (with_zeros, lambda it: it.eliminate_zeros()),
}
READS = {
    "data": lambda A: A.data,
    "product": lambda A: A @ B,
    "transposed product": lambda A: A.rmatvec(B),
    "transpose": lambda A: A.T,
    "diagonal": lambda A: A.diagonal(),
    "scaling": lambda A: 2 * A,
    "sum": lambda A: A + S,
    "right sum": lambda A: bs.CSR(S) + A,
    "to_scipy": lambda A: A.to_scipy(),
    "with_values": lambda A: A.with_values(np.ones(4)),
    "pickle": pickle.dumps,
    "conversion": bs.BSR,
    "factor": bs.factor,
    "refactor": lambda A: bs.factor(S).refactor(A),
    "schur": lambda A: bs.factor(S).schur(A),
    "cg": lambda A: bs.cg(A, B),
    "jacobi": bs.jacobi,
    "quantize": bs.quantize,
    "hessian": lambda A: bs.hessian(A, np.ones((1, 2)), [1.0]),
}


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize(("make", "move"), MOVES.values(), ids=MOVES)
def test_moved_values_are_refused_and_the_advice_works(make, move):
    given = make()
    kind, x = getattr(bs, given.format.upper()), np.arange(1.0, 1 + given.shape[0])
    A = kind(given)
    assert_close(A @ x, given.toarray() @ x)
    move(given)
    with pytest.raises(ValueError, match=r"sum_duplicates\(\)"):
        A @ x
    given.sum_duplicates()
    A = kind(given)
    abs(given)
    given.data *= 2
    assert_close(A @ x, given.toarray() @ x)


def test_a_sum_is_refused_if_it_has_sorted_the_matrix():
    given = unsorted()
    A = bs.CSR(given)
    given.sum()
    if given.indices.tolist() == unsorted().indices.tolist():
        assert_close(A @ B, S @ B)
    else:
        with pytest.raises(ValueError, match=r"sum_duplicates\(\)"):
            A @ B


def test_a_compaction_through_another_matrix_on_the_same_arrays_is_seen():
    given = with_zeros()
    A = bs.CSR(given)
    sp.csr_array(given).eliminate_zeros()
    with pytest.raises(ValueError, match="sum_duplicates"):
        A @ B


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_every_reading_checks(read):
    given = unsorted()
    A = bs.CSR(given)
    abs(given)
    with pytest.raises(ValueError, match=r"sum_duplicates\(\)"):
        read(A)


def test_the_check_goes_where_the_memory_goes():
    given = unsorted()
    A = bs.CSR(given)
    sharing = bs.CSR(A), A.with_values(given.data[:]), copy.copy(A)
    copies = [1 * A, A.T, A.with_values(A.data.copy()), bs.CSR(given, dtype="float32")]
    copies += copy.deepcopy(A), pickle.loads(pickle.dumps(A)), bs.BSR(given)
    A.data = A.data.copy()
    abs(given)
    for matrix in sharing:
        with pytest.raises(ValueError, match="sum_duplicates"):
            matrix @ B
    for matrix in A, *copies:
        assert (matrix @ B == S @ B).all()


@pytest.mark.parametrize("call", ["refactor", "factor_solve", "plan"])
def test_bare_values_are_refused_once_scipy_has_sorted_their_matrix(call):
    given, other = unsorted(), unsorted()
    F, plan = bs.factor(given, uplo="L"), bs.analyze(given, uplo="L")
    bystanders = bs.factor(other, uplo="L").refactor, bs.analyze(other, uplo="L").factor
    solve = {
        "refactor": lambda values: F.refactor(values).solve(B),
        "factor_solve": lambda values: F.factor_solve(values, B),
        "plan": lambda values: plan.factor(values).solve(B),
    }[call]
    assert_close(solve(2 * given.data), X / 2)
    abs(given)
    assert_close(solve(other.data), X)
    for values in given.data, given.data[:]:
        with pytest.raises(ValueError, match=r"matrix itself.*sum_duplicates\(\)"):
            solve(values)
    assert_close(solve(given), X)
    assert_close(F.refactor(given).factor_solve(2 * given.data, B), X / 2)
    for factor in bystanders:
        assert_close(factor(other.data).solve(B), X)


def unsorted_coo():
    return sp.coo_array(([3.0, 1, 1, 4], ([1, 1, 0, 0], [1, 0, 1, 0])))


# What takes a matrix, and how it then solves with the next values.
FOLLOWERS = {
    bs.factor: lambda F, values: F.factor_solve(values, B),
    bs.analyze: lambda plan, values: plan.factor(values).solve(B),
    bs.KrylovSolver: lambda solver, values: solver.update(values).solve(B).x,
    bs.ilu0: lambda P, values: P.refactor(values).solve(B),
    bs.quantize: lambda Q, values: bs.cg(Q.update(values), B, rtol=1e-14).x,
}


@pytest.mark.parametrize("follow", FOLLOWERS)
@pytest.mark.parametrize(
    ("make", "move"),
    [(unsorted_coo, abs), (lambda: sp.coo_array(S), lambda it: it.setdiag([4, 3]))],
)
def test_a_coo_matrix_s_own_data_is_refused_once_it_is_reordered(follow, make, move):
    given = make()
    solve, old = functools.partial(FOLLOWERS[follow], follow(given)), given.data
    assert_close(solve(given.data), X)
    move(given)
    assert_close(solve(old), X)
    with pytest.raises(ValueError, match=r"matrix itself.*sum_duplicates\(\)"):
        solve(given.data)
    assert_close(solve(given), X)
    given.sum_duplicates()
    solve = functools.partial(FOLLOWERS[follow], follow(given))
    abs(given)
    assert_close(solve(2 * given.data), X / 2)


def test_a_coo_matrix_may_get_new_arrays_in_the_same_order_and_is_not_kept_alive():
    given = sp.coo_array((S.ravel(), ([0, 0, 1, 1], [0, 1, 0, 1])))
    F, old = bs.factor(given), given.data
    given.sum_duplicates()
    assert given.data is not old
    assert_close(F.factor_solve(given.data, B), X)
    given = weakref.ref(given)
    assert given() is None
    assert_close(F.factor_solve(old, B), X)


def test_calls_that_move_nothing_are_no_error():
    given = sp.csr_array(S)
    A = bs.CSR(given)
    given.sum(), given.sum_duplicates(), given.eliminate_zeros(), given.setdiag(5)
    assert (given @ B == A @ B).all()


@pytest.mark.parametrize("change", ["sort", "compact"])
def test_a_cupy_matrix_is_checked_with_no_read_of_the_device(change):
    with stand_in() as machine:
        import cupyx.scipy.sparse

        given = cupyx.scipy.sparse.csr_matrix(unsorted())
        A, downloads = bs.CSR(given), machine.downloads
        assert A.data is given.data
        if change == "sort":
            given._has_sorted_indices = True  # as CuPy's `sort_indices` leaves it
        else:
            given.indices = given.indices[:3]
        with pytest.raises(ValueError, match="sum_duplicates"):
            A.diagonal()
        assert machine.downloads == downloads
