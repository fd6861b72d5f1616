"""`F.schur(J)` against the dense formula."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests.backends.cuda.checking import capture
from tests.constraints import MAKERS
from tests.contacts import make_scene
from tests.oracles import assert_close, assert_same_bits
from tests.problems import make_problem, random_entries
from tests.storage import FORMS
from tests.targets import fetch


def assert_schur(S, dense, J):
    J = J.astype(np.float64)
    assert_close(S, J @ np.linalg.solve(dense, J.swapaxes(-1, -2)), amplification=10)
    assert_same_bits(S, np.ascontiguousarray(S.swapaxes(-1, -2)))


@pytest.mark.parametrize(("assume_a", "dtype"), [("pos", np.float64), ("sym", np.float32)])
def test_each_world_may_have_its_own_sparse_jacobian(target, family, dtype, assume_a, rng):
    problem, m = MAKERS[assume_a](family, dtype, batch=2), 3 if target.machine else 19
    entries = rng.random((m, problem.n)) < 3 / problem.n
    stack, pattern = rng.standard_normal((2, *entries.shape)) * entries, sp.csr_array(entries)
    J = bs.CSR((stack[:, entries].astype(dtype), pattern.indices, pattern.indptr), entries.shape)
    F, out = target.factor(problem.matrix, assume_a=assume_a), target.blank((2, m, m), dtype)
    assert F.schur(J.to(target.device), out=out) is out
    assert_schur(fetch(out), problem.dense, stack)


@pytest.mark.parametrize("form", FORMS)
def test_a_jacobian_in_any_form_serves_every_world(target, form, rng):
    problem, J = make_problem("packed", batch=3), random_entries((6, 10), rng)
    S = target.factor(problem.matrix).schur(FORMS[form](sp.csr_array(J)))
    assert_schur(S, problem.dense, J)


@pytest.mark.parametrize("is_dense", [False, True])
def test_a_jacobian_brings_its_count_and_its_fixed_columns(target, is_dense, rng):
    scene = make_scene(3, seed=1, contacts=3)
    fixed, H = rng.random(scene.n) < 0.2, scene.on(target)
    dense = np.where(scene.is_live[..., None] & ~fixed, scene.J, np.nan)
    rows = map(target.put, (dense,) if is_dense else scene[1:3])
    J = bs.Jacobian(*rows, n=scene.n, count=scene.count, fixed=fixed)
    assert_schur(fetch(bs.factor(H.M).schur(J)), scene.mass.dense, scene.J * ~fixed)
    assert_schur(fetch(bs.factor(H).schur(J)), scene.dense, scene.J * ~fixed)


@pytest.mark.parametrize(("count", "column"), [(1, 3), (1, -2), (3, 0), (-1, 0)])
@pytest.mark.parametrize("assume_a", ["pos", "sym"])
def test_an_index_out_of_range_is_never_followed(target, count, column, assume_a):
    M = target.put([np.diag([4.0, 16, 1])] * 2)
    columns, live = np.int32([[[1], [9]], [[column], [0]]]), np.int32([1, count])
    J = bs.Jacobian(np.ones((2, 1)), columns, n=3, count=live)
    F = bs.factor(M, assume_a=assume_a, errors="status")
    S = F.schur(J)
    assert_close(S[0], np.diag([1 / 16, 0]))
    assert np.isnan(S[1]).all()
    assert fetch(F.failure).tolist() == [0, bs.Failure.NONFINITE]
    with pytest.raises(ValueError, match=f"{column or count} in .*world 1"):
        bs.factor(M, assume_a=assume_a).schur(J)


def test_replays_see_a_jacobian_change(cuda_target):
    old, new = (make_scene(2, cone=3, seed=seed, contacts=2) for seed in (1, 2))
    H = old.on(cuda_target)
    F = bs.factor(H.M, errors="status")
    S, whole = F.schur(H.J), bs.hessian(H.M, H.J, H.d)
    graph = capture(
        cuda_target.xp, lambda: (F.schur(H.J, out=S), bs.hessian(H.M, H.J, H.d, out=whole))
    )
    new.write_into(cuda_target, H)
    graph.launch()
    assert_schur(fetch(S), old.mass.dense, new.J)
    assert_close(fetch(whole), new.dense)


def test_one_factor_takes_one_jacobian_after_another(target, rng):
    problem = make_problem("tree", np.float32)
    F = target.factor(problem.matrix)
    for m in 17, 1, 8, 8, 0, 9, 2, 3, 17:
        J = random_entries((m, problem.n), rng, density=0.1)
        S = F.schur(sp.csr_array(J))
        assert S.dtype == np.float32
        assert_schur(S, problem.dense, J)
    assert_same_bits(F.schur(sp.csr_array((2, problem.n))), np.zeros((2, 2), np.float32))


def test_a_jacobian_may_be_a_triangle_and_a_dense_one_may_be_out(target, rng):
    problem = make_problem("packed")
    F, J = target.factor(problem.matrix), make_problem("packed", seed=1).dense
    assert_schur(F.schur(bs.CSR(np.tril(J), uplo="L")), problem.dense, J)
    out = target.put(J)
    assert_schur(fetch(F.schur(out, out=out)), problem.dense, J)


@pytest.mark.parametrize("assume_a", MAKERS)
def test_a_failed_world_is_nan_though_its_jacobian_is_empty(fast_target, family, assume_a):
    problem = MAKERS[assume_a](family, batch=3)
    problem.values[1, 0] = np.nan
    F = fast_target.factor(problem.matrix, assume_a=assume_a, errors="status")
    S = F.schur(sp.csr_array((9, problem.n)))
    assert np.isnan(S[1]).all()
    assert not S[::2].any()


@pytest.mark.parametrize("assume_a", MAKERS)
def test_a_nan_in_the_jacobian_shows(target, assume_a):
    J = np.eye(3, 11)
    J[1, 1] = np.nan
    S = target.factor(make_problem("diagonal").matrix, assume_a=assume_a).schur(J)
    assert np.isnan(np.diag(S)).tolist() == [False, True, False]


def test_a_row_that_a_singular_matrix_cannot_reach_is_refused(target):
    F, out = target.factor(np.ones((2, 2)), assume_a="sym"), target.blank((1, 1), np.float64)
    with pytest.raises(bs.SingularMatrixError):
        F.schur(target.put([[1.0, 0.0]]), out=out)
    assert fetch(out) == -7e7
    assert_close(F.schur(np.ones((1, 2))), [[1.0]])


@pytest.mark.parametrize("batch", [None, 5])
def test_threads_change_no_bit(family, dtype, batch, set_threads, rng):
    problem, results = make_problem(family, dtype, batch), []
    J = sp.csr_array(random_entries((37, problem.n), rng, density=0.05))
    for threads in 1, 3:
        set_threads(threads)
        results.append(bs.factor(problem.matrix).schur(J))
    assert_same_bits(*results)
    assert_schur(results[0], problem.dense, J.toarray())


@pytest.mark.parametrize(
    ("J", "out", "error", "message"),
    [
        (np.ones((3, 2)), None, ValueError, r"J must have shape \(m, 3\)"),
        (np.ones(3), None, ValueError, r"J must have shape \(m, 3\)"),
        (np.ones((4, 1, 3)), None, ValueError, "batch of 4"),
        (np.ones((1, 3), complex), None, TypeError, "complex"),
        (np.ones((1, 3)), np.empty((1, 1)), ValueError, "out"),
        (np.ones((1, 3)), np.empty((2, 1, 1), np.float32), TypeError, "out"),
    ],
)
def test_bad_arguments_are_named(J, out, error, message):
    with pytest.raises(error, match=message):
        bs.factor(np.array([np.eye(3)] * 2)).schur(J, out=out)
