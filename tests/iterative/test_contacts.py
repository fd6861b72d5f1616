"""Krylov solves with a `ContactMatrix`, and its preconditioners, against the dense formula."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from blocksolve.backends import backend_of
from blocksolve.backends.protocols.iterative import Matvec
from blocksolve.iterative.operators import read_operator
from blocksolve.matrix.operators import empty_scaling
from tests import patterns
from tests.backends.cuda.checking import capture
from tests.contacts import BODIES, make_scene
from tests.oracles import assert_close, assert_product, assert_same_bits
from tests.promises.watching import no_set_up
from tests.targets import fetch

RTOL = 1e-9
PAIR = [patterns.full(2), patterns.full(3)]


def small_scene(seed=0, cone=1, dtype=np.float64, worlds=3):
    """Few iterations solve it, which the executor needs."""
    return make_scene(worlds, dtype, cone, seed, PAIR, contacts=3, width=5)


def assert_converged(result, dense, b, rtol=RTOL):
    x = fetch(result.x).astype(np.float64).reshape(*b.shape[:2], -1)
    b = b.reshape(x.shape)
    assert fetch(result.converged).all()
    assert np.all(np.linalg.norm(b - dense @ x, axis=1) <= rtol * np.linalg.norm(b, axis=1))


def test_a_solver_follows_every_array(target, method):
    first = small_scene(cone=3)
    H, b = first.on(target), first.rhs()
    solver = bs.KrylovSolver(H, method, rtol=RTOL)
    for scene in first, small_scene(1, cone=3):
        scene.write_into(target, H)
        assert_converged(solver.solve(target.put(b)), scene.dense, b)
    assert_converged(solver.update(first.on(target)).solve(b), first.dense, b)


@pytest.mark.parametrize("make", [lambda H: bs.factor(H.M), bs.factor, bs.jacobi, bs.identity])
def test_preconditioners_with_several_columns(target, make):
    scene = small_scene(2)
    H, b = scene.on(target), scene.rhs(2)
    result = bs.cg(H, target.put(b), M=make(H), rtol=RTOL)
    assert_converged(result, scene.dense, b)
    assert make is not bs.factor or result.iterations.max() == 1


def test_gates_are_by_system_and_a_residual_is_summed_in_float64(target):
    scene = small_scene(3, dtype=np.float32)
    apply = read_operator(scene.on(target), None, None).products()["exact"]
    for gate in np.array([[4.0, 0], [0, 0], [0.5, 1]]), np.array([[2.0], [0], [1]]):
        x = scene.rhs(gate.shape[1])
        exact, is_open = scene.dense @ x, np.broadcast_to(gate[:, None] != 0, x.shape)
        for b in None, exact.astype(np.float32):
            y, given = target.blank(x.shape, np.float32), None if b is None else target.put(b)
            apply(Matvec(target.put(x), y, *gate.shape, target.put(gate.ravel()), given))
            y = fetch(y)
            assert np.all(y[~is_open] == -7e7)
            if b is None:
                assert_product(np.where(is_open, y, b := exact.astype(y.dtype)), scene.dense, x)
            else:
                assert_close(y * is_open, gate[:, None] * (b - exact))


def test_the_rows_are_scaled_by_the_diagonal(target):
    scene = small_scene(4, cone=3)
    A = read_operator(scene.on(target), None, None)
    scaling = empty_scaling(backend_of(target.put([0.0])), 3, scene.n)
    A.products()
    A.scale_rows(scaling)
    assert_close(fetch(scaling.weights), 1 / scene.dense.diagonal(axis1=1, axis2=2))


def test_a_stiff_contact_does_not_hide_the_other_rows(method):
    chain = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(11, 11))
    H = bs.ContactMatrix(
        chain, bs.Jacobian([[1.0], [1.0]], np.int32([[0], [10]]), n=11), [1e30] * 2
    )
    x, info = getattr(bs, method)(H, 1e30 * np.eye(11)[10], M=bs.jacobi(H), rtol=1e-8)
    assert info == 0
    np.testing.assert_allclose(x, np.linspace(0, 1, 11), atol=1e-6)


@pytest.mark.parametrize(("count", "column"), [(3, 5), (3, -2), (12, 0), (-3, 0), (2, 0)])
def test_a_world_with_bad_indices_fails_alone(target, count, column):
    scene = small_scene(5, cone=3)
    b, good = scene.rhs(), [0, 2]
    H = scene.on(target)
    P = bs.jacobi(H, errors="status")
    expected = bs.cg(H, b, M=P).x
    scene.count[1], scene.columns[1], scene.values[1], scene.d[1] = count, 0, 1, np.eye(3)
    scene.columns[1, 1, 2] = column
    scene.write_into(target, H)
    for _ in "with a stale preconditioner", "and one that failed":
        result = bs.cg(H, b, M=P)
        assert result.reason.tolist() == [0, bs.Reason.NONFINITE, 0]
        assert_same_bits(result.x[good], expected[good])
        assert (fetch(P.refactor(H).status) != 0).tolist() == [False, True, False]
    with pytest.raises(ValueError, match=f"{column or count} in .*world 1"):
        bs.jacobi(H)


def diagonal_blocks(dense, first):
    block = np.searchsorted(first, np.arange(dense.shape[-1]), "right")
    return dense * (block[:, None] == block)


@pytest.mark.parametrize(("cone", "blocksize", "uplo"), [(1, 1, None), (2, 4, "L"), (3, 300, None)])
def test_jacobi_inverts_the_diagonal_blocks(target, cone, blocksize, uplo):
    old, scene = (make_scene(2, cone=cone, seed=seed, contacts=12) for seed in (6, 7))
    H, b = old.on(target, uplo), scene.rhs()
    P = bs.jacobi(H, blocksize)
    scene.write_into(target, H)
    blocks = diagonal_blocks(scene.dense, np.arange(0, scene.n, blocksize))
    for each in P.refactor(H), pickle.loads(pickle.dumps(P)).refactor(H):
        assert_close(target.solve(each, b), np.linalg.solve(blocks, b[..., None])[..., 0], 10)


@pytest.mark.parametrize("is_dense", [False, True])
def test_a_shared_mesh_with_fixed_columns_and_wide_rows(target, is_dense, rng):
    scene = make_scene(2, seed=8, bodies=BODIES * 18, contacts=3, width=35)
    scene.count[:], scene.d[:] = [12, 4], 1
    scene.columns[:] = rng.integers(-1, scene.n, scene.columns.shape)
    scene.values[:] = rng.normal(size=scene.values.shape)
    fixed, b = rng.random(scene.n) < 0.3, scene.rhs()
    M = bs.BSR(sp.csr_array(scene.mass.dense[0]), blocksize=3).to(target.device)
    rows = (np.where(fixed, np.nan, scene.J),) if is_dense else scene[1:3]
    J = bs.Jacobian(*rows, n=scene.n, count=scene.count, fixed=fixed)
    free = scene.J * ~fixed
    blocks = diagonal_blocks(scene.mass.dense[0] + free.mT @ free, np.arange(0, scene.n, 3))
    P = bs.jacobi(M.with_values(target.put([fetch(M.data)] * 2)))
    P.refactor(bs.ContactMatrix(M, J, scene.d[0]))
    assert_close(P.solve(b), np.linalg.solve(blocks, b[..., None])[..., 0], 10)


def test_a_second_step_needs_no_set_up_and_no_bit_depends_on_the_threads(fast_target, set_threads):
    scene = make_scene(200, seed=9)
    H, b = scene.on(fast_target), fast_target.put(scene.rhs())
    P, x, results = bs.jacobi(H, errors="status"), fast_target.blank(b.shape, float), []
    solver = bs.KrylovSolver(H, M=P, rtol=RTOL)
    for threads in 3, 1:
        set_threads(threads)
        P.refactor(H)
        results.append(fetch(solver.solve(b, out=x).x))
    assert_same_bits(*results)
    scene = make_scene(200, seed=10)
    scene.write_into(fast_target, H)
    with no_set_up():
        P.refactor(H)
        result = solver.solve(b, out=x)
    assert_converged(result, scene.dense, fetch(b))


def test_a_replay_sees_new_contacts(cuda_target):
    old, new = (small_scene(seed, dtype=np.float32) for seed in (11, 12))
    H, results = old.on(cuda_target), []
    b, x = (cuda_target.put(np.zeros((3, 5, 2), np.float32)) for _ in range(2))
    P = bs.jacobi(H, errors="status")
    solver = bs.KrylovSolver(H, M=P, maxiter=9)

    def step():
        P.refactor(H)
        results.append(solver.solve(b, out=x))

    step()  # With b = 0 this takes no iteration, and must still prepare for all of them.
    graph = capture(cuda_target.xp, step)
    new.write_into(cuda_target, H)
    cuda_target.overwrite(b, new.rhs(2))
    graph.launch()
    assert_converged(results[-1], new.dense, fetch(b), 1e-5)
    replayed = fetch(x)
    step()
    assert_same_bits(fetch(x), replayed)
    solver.update(bs.ContactMatrix(H.M, H.J, new.d))
    with pytest.raises(ValueError, match="host"):
        capture(cuda_target.xp, step)


@pytest.mark.parametrize(("worlds", "rows", "n"), [(0, 2, 3), (2, 0, 3), (2, 2, 0)])
def test_nothing_to_solve_or_no_contacts(target, worlds, rows, n):
    J = bs.Jacobian(target.put(np.ones((worlds, rows, n))))
    H, b = bs.ContactMatrix(2 * np.eye(n), J, np.ones(rows)), np.ones((worlds, n))
    assert_close(bs.cg(H, b, M=bs.jacobi(H)).x, b / 2)


def plain(M=((2.0, 1.0), (1.0, 2.0)), d=(1.0, 1.0)):
    return bs.ContactMatrix(np.array(M), bs.Jacobian(np.eye(2)), np.array(d))


@pytest.mark.parametrize(
    "call",
    [
        *(bs.quantize, bs.ilu0, bs.sgs, bs.CSR, bs.BSR, bs.analyze),
        lambda A: bs.hessian(A, np.eye(2), [1, 1]),
        lambda A: bs.CSR(np.eye(2)) + A,
        lambda A: bs.factor(np.eye(2)).refactor(A),
        lambda A: bs.analyze(np.eye(2)).factor(A),
        lambda A: bs.sgs(np.eye(2)).refactor(A),
    ],
)
def test_a_call_that_cannot_take_them_says_what_can(call):
    with pytest.raises(TypeError, match=r"ContactMatrix.*bs\.hessian\(H\.M, H\.J, H\.d\)"):
        call(plain())
    with pytest.raises(TypeError, match=r"Jacobian.*bs\.ContactMatrix\(M, J, d\)"):
        call(plain().J)


B = np.ones(2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda H: bs.gmres(H.J, B), TypeError, "cannot take a Jacobian"),
        (lambda H: bs.jacobi(H.J), TypeError, "A Jacobian goes to"),
        (lambda H: bs.cg(H, B, uplo="L"), ValueError, "uplo from M"),
        (lambda H: bs.jacobi(H, uplo="L"), ValueError, "uplo from M"),
        (lambda H: bs.KrylovSolver(H).solve(B, out=H.d), ValueError, "shares memory"),
        (lambda H: bs.KrylovSolver(H).update(np.eye(2)), TypeError, "bare values"),
        (lambda H: bs.jacobi(H).refactor(np.eye(2)), TypeError, "ContactMatrix"),
        (lambda H: bs.jacobi(H).refactor(plain(d=np.ones((3, 2)))), ValueError, "batch"),
        (lambda _: bs.cg(plain(M=[[2, 1], [0, 2]]), B), bs.NotSymmetricError, r"A\[1, 0\]"),
        (lambda _: bs.cg(plain(d=[[[2, 1], [0, 2]]]), B), bs.NotSymmetricError, "block 0 of d"),
        (lambda _: bs.jacobi(plain(d=[1, np.nan])), bs.NonFiniteError, "J or d"),
        (lambda _: bs.jacobi(plain(d=[1, -2])), bs.SingularMatrixError, "row 1"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(plain())


def test_gmres_takes_cones_that_are_not_symmetric():
    H = plain(d=[[[2, 1], [0, 2]]])
    assert_close(bs.gmres(H, B, rtol=1e-14).x, np.linalg.solve([[4, 2], [1, 4]], B))
