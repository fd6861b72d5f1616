"""Contacts on a GPU: in graphs, in any order of threads, and at sizes past a warp."""

import functools

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from blocksolve.backends.cuda import open_backend
from blocksolve.backends.cuda.contacts import islands, products
from blocksolve.backends.protocols.assembly import Contacts, Source
from tests import patterns
from tests.backends.cuda.checking import capture, orders_of
from tests.contacts import BODIES, make_scene
from tests.oracles import assert_close, assert_same_bits, assert_solves
from tests.targets import fetch


def assert_solved(dense, x, b):
    for A, solved, given in zip(dense, x, b, strict=True):
        assert_solves(A, solved, given)


@pytest.mark.parametrize("cone", [1, 3])
def test_a_replay_sees_contacts_that_were_rewritten_in_place(cuda_target, cone):
    old, put = make_scene(4, cone=cone), cuda_target.put
    H, b, mask = old.on(cuda_target, max_island=24), old.rhs(), put(np.ones(4, bool))
    F, given, shift = bs.factor(H, errors="status"), put(b), put(np.full(old.n, 0.5))
    x, product, forces, speeds, found = put(b), put(b), put(b), H.J @ given, H.islands()

    def step():
        F.factor_solve(H, given, out=x, where=mask, shift=shift)
        H.matvec(x, product, where=mask)
        H.J.rmatvec(H.J.matvec(given, speeds), forces)
        H.islands(found)

    step()
    graph = capture(cuda_target.xp, step)
    new = make_scene(4, cone=cone, seed=1)
    new.count[:] = np.minimum(new.count, 12)
    assert not np.array_equal(old.islands, new.islands)

    broken = new.take(np.arange(4))
    broken.count[:2], broken.values[1, 0], broken.d[1, 0] = (-1, 12), 1, 1
    broken.columns[1, :12] = -1
    broken.columns[1, 0] = np.linspace(0, new.n - 1, 11)
    broken.write_into(cuda_target, H)
    graph.launch()
    assert fetch(F.failure).tolist() == [bs.Failure.BAD_INDEX, bs.Failure.CAPACITY, 0, 0]
    assert np.isnan(fetch(x)).all(axis=1).tolist() == [True, True, False, False]

    new.write_into(cuda_target, H)
    graph.launch()
    assert not fetch(F.failure).any()
    assert_solved(new.dense + 0.5 * np.eye(new.n), solved := fetch(x), b)
    assert_close(fetch(product), (new.dense @ solved[..., None])[..., 0])
    assert_close(fetch(forces), (new.J.mT @ new.J @ b[..., None])[..., 0])
    assert_same_bits(fetch(found), new.islands)

    cuda_target.overwrite(mask, np.arange(4) == 2)
    cuda_target.overwrite(given, 2 * b)
    graph.launch()
    assert_same_bits(fetch(x), solved * [[1], [1], [2], [1]])


@pytest.mark.parametrize("make", [bs.CSR, functools.partial(bs.BSR, blocksize=2)])
def test_a_replay_reads_the_mask_of_a_product(cuda_target, make):
    scene, one = make_scene(3), make(make_scene(1).mass.worlds[0])
    A = one.with_values(cuda_target.put([one.data] * 3))
    x, mask = cuda_target.put(scene.rhs(2)), cuda_target.put(np.zeros(3, bool))
    out = A.matvec(x, where=mask)
    graph = capture(cuda_target.xp, lambda: A.matvec(x, out, where=mask))
    cuda_target.overwrite(mask, np.arange(3) == 1)
    graph.launch()
    assert_close(fetch(out), one.to_scipy().toarray() @ scene.rhs(2) * [[[0]], [[1]], [[0]]])


def test_a_new_factor_can_be_captured_with_no_warm_up(cuda_target):
    scene = make_scene(2)
    H, b = scene.on(cuda_target), scene.rhs(2)
    F, x = bs.factor(H, errors="status"), cuda_target.put(b)
    capture(cuda_target.xp, lambda: F.factor_solve(H, x, out=x)).launch()
    assert_solved(scene.dense, fetch(x), b)


def test_a_graph_outlives_a_call_with_more_rows(cuda_target):
    few, many = make_scene(2), make_scene(2, cone=5, contacts=30)
    H, b = few.on(cuda_target), few.rhs()
    F, x = bs.factor(H, errors="status"), cuda_target.put(b)
    graph = capture(cuda_target.xp, lambda: F.factor_solve(H, x, out=x))
    assert_solved(many.dense, F.factor_solve(many.on(cuda_target), b), b)
    graph.launch()
    assert_solved(few.dense, fetch(x), b)


@pytest.mark.parametrize("cone", [1, 2])
def test_a_large_island_has_the_same_bits_in_any_order_and_memory(cuda_target, monkeypatch, cone):
    """It has three tiles of a substitution, and more contacts than a warp has lanes."""
    scene = make_scene(2, cone=cone, seed=4, bodies=BODIES * 6, contacts=80 if cone > 1 else 60)
    assert max(np.bincount(firsts).max() for firsts in scene.islands) > islands.SHARED_ROWS
    H, b = scene.on(cuda_target), scene.rhs()
    F = bs.factor(H, errors="status")
    assert_solved(scene.dense, expected := F.solve(b), b)
    assert_solved(scene.dense, F.half_solve(F.half_solve(b), transpose=True), b)
    product = H @ b
    for rows, _ in zip((0, scene.n, 8), orders_of(cuda_target), strict=True):
        monkeypatch.setattr(islands, "SHARED_ROWS", rows)
        assert_same_bits(F.factor_solve(H, b), expected)
        assert_same_bits(H @ b, product)


def test_many_threads_join_many_blocks(cuda_target, rng):
    """Paths in a random order, with more columns than one span of Jᵀ f."""
    n = products.SPAN_COLUMNS + 44
    paths = rng.permutation(n).astype(np.int32).reshape(3, -1)
    pairs = rng.permutation(np.stack([paths[:, 1:], paths[:, :-1]], -1).reshape(-1, 2))
    values, d, x = rng.standard_normal(pairs.shape), rng.random(len(pairs)), rng.random(n)
    J = bs.Jacobian(cuda_target.put(values), cuda_target.put(pairs), n=n)
    H, expected = bs.ContactMatrix(sp.eye_array(n), J, d), np.empty(n, np.int32)
    expected[paths] = paths.min(axis=1, keepdims=True)
    for _ in orders_of(cuda_target):
        assert_same_bits(fetch(H.islands()), expected)
    assert_close(H @ x, H.to_scipy() @ x)


@pytest.mark.parametrize(("row", "fits"), [([5, 3, 4], False), ([4, 5, 5], True), ([5, 1], False)])
def test_a_contact_fits_only_if_each_pair_does(cuda_target, row, fits):
    """The last row has both 3 and 4, which are not neighbours. Nothing dense has room."""
    M = 8 * np.eye(6) + sp.coo_array(patterns.chain(6)).toarray().astype(bool)
    M[[3, 4], [4, 3]], M[[3, 5], [5, 3]] = 0, 1
    J = bs.Jacobian(cuda_target.put(np.ones((1, len(row)))), cuda_target.put([row]), n=6)
    F = bs.factor(bs.ContactMatrix(sp.csr_array(M), J, [1.0], max_island=1), errors="status")
    assert fetch(F.failure) == (0 if fits else bs.Failure.CAPACITY)


def test_a_float32_jacobian_multiplies_in_float64(cuda_target):
    scene, put = make_scene(3, np.float32), cuda_target.put
    (worlds, rows, width), kernels = scene.values.shape, open_backend(0).contacting
    J, columns, count, d = (Source(put(array), array.size // worlds) for array in scene[1:])
    contacts, x = Contacts(J, columns, d, count, None, rows, width, scene.n), scene.rhs(2)
    forces, y = cuda_target.blank((worlds, rows, 2), np.float64), put(x.astype(np.float64))
    kernels.multiply(contacts, y, forces, True, None)
    kernels.multiply_transposed(contacts, forces, y, True, None)
    assert_close(fetch(y), x + scene.J.mT @ (np.nan_to_num(scene.d)[..., None] * (scene.J @ x)))
