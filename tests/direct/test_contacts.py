"""`factor` of a `ContactMatrix`: by each world's own islands, found anew at every call."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests import patterns
from tests.contacts import make_scene
from tests.oracles import assert_close, assert_logdet, assert_same_bits, assert_solves, scaled_rcond
from tests.promises.watching import no_set_up
from tests.targets import fetch, open_target

pytestmark = pytest.mark.filterwarnings("error")
WORLDS = 9


def assert_solved(dense, x, b):
    for A, solved, given in zip(dense, x, b, strict=True):
        assert_solves(A, solved, given)


def tying(target, pairs, n, **options):
    """Lone dofs of mass 2, and in each world, springs between some pairs."""
    columns = target.put(np.array(pairs, np.int32))
    J = bs.Jacobian(target.put(np.broadcast_to([1.0, -1.0], columns.shape)), columns, n=n)
    return bs.ContactMatrix(2 * sp.eye_array(n, format="csr"), J, np.ones(J.shape[0]), **options)


@pytest.mark.parametrize("columns", [None, 3])
@pytest.mark.parametrize("uplo", [None, "L"])
@pytest.mark.parametrize("cone", [1, 2, 3])
def test_each_step_has_its_own_islands(target, dtype, cone, uplo, columns):
    scene = make_scene(WORLDS, dtype, cone)
    H, b = scene.on(target, uplo), scene.rhs(columns)
    F = bs.factor(H)
    assert_solved(scene.dense, target.solve(F, b), b)
    new = make_scene(WORLDS, dtype, cone, seed=1)
    new.write_into(target, H)
    assert_solved(scene.dense, target.solve(F, b), b)  # a snapshot
    assert_solved(new.dense, fetch(F.factor_solve(H, target.put(b))), b)
    assert_logdet(F.logdet(), new.dense, dtype)
    assert F.assume_a == "pos"


def test_a_lone_world_sees_each_change_of_its_rows(fast_target):
    """It keeps its islands while the columns stay, and has the bits that it has in a batch."""
    scenes = make_scene(WORLDS)
    scenes.count[[1, 2]], scenes.columns[[1, 2]] = scenes.count[0] + [0, -4], scenes.columns[0]
    scenes.values[[1, 2]], scenes.d[[1, 2]] = 2 * scenes.values[0], scenes.d[0]
    scenes.columns[3, 0, 0], b = scenes.n, scenes.rhs()
    expected = bs.factor(scenes.on(fast_target), errors="status").solve(b)
    H = scenes.take([0]).on(fast_target)
    F = bs.factor(H, errors="status")
    for world in [0, 1, 2, 0, 3, 3, 0, *range(4, WORLDS), 8]:
        scenes.take([world]).write_into(fast_target, H)
        assert_same_bits(F.factor_solve(H, b[[world]]), expected[[world]])


def test_a_dense_jacobian_a_dense_mass_and_no_batch(target):
    scene = make_scene(WORLDS, cone=3).take([3])
    for M in scene.mass.dense[0], scene.mass.worlds[0].tocoo():
        H = bs.ContactMatrix(M, bs.Jacobian(target.put(scene.J[0])), np.nan_to_num(scene.d[0]))
        assert_solves(scene.dense[0], bs.solve(H, scene.rhs()[0]), scene.rhs()[0])


def test_what_fits_a_large_body_needs_no_room(target):
    """A row on one element of a mesh, or on a limb of a tree, adds nothing to the pattern."""
    bodies = [patterns.mesh(3, 4, 5, dofs=3), patterns.kinematic_tree(patterns.HUMANOID)]
    scene = make_scene(2, bodies=bodies, contacts=1, width=4)
    scene.count[:], scene.values[:], scene.d[:] = 4, np.arange(1.0, 5), 1
    scene.columns[0], scene.columns[1] = [0, 1, 3, 5], 180 + np.array([0, 2, 5, 6])
    F = bs.factor(scene.on(target, max_island=1), errors="status")
    assert_solved(scene.dense, target.solve(F, scene.rhs()), scene.rhs())


def test_everything_else_that_a_factor_offers(target, rng):
    scene = make_scene(3, seed=2)
    F, b, J = bs.factor(scene.on(target)), scene.rhs(2), rng.standard_normal((5, scene.n))
    half = F.half_solve(b)
    assert_close(half.mT @ half, b.mT @ np.linalg.solve(scene.dense, b), 10)
    assert_solved(scene.dense, F.half_solve(half, transpose=True), b)
    assert_close(F.schur(J), J @ np.linalg.inv(scene.dense) @ J.T, 10)
    assert np.all(abs(np.log10(F.rcond() / [scaled_rcond(A) for A in scene.dense])) < 1.3)
    assert_same_bits(pickle.loads(pickle.dumps(F)).solve(b), F.solve(b))
    shifted = F.factor_solve(scene.on(target), b, shift=0.5)
    assert_solved(scene.dense + 0.5 * np.eye(scene.n), shifted, b)


def test_a_mask_by_world_leaves_the_others_out_altogether(target):
    old, new = (make_scene(WORLDS, seed=seed) for seed in (0, 1))
    H, b, mask = old.on(target), old.rhs(), np.arange(WORLDS) % 2 == 0
    F, out = bs.factor(H), target.blank(b.shape, b.dtype)
    new.count[~mask] = -5
    new.write_into(target, H)
    x = fetch(F.factor_solve(H, target.put(b), out=out, where=target.put(mask)))
    assert np.all(x[~mask] == -7e7)
    assert_solved(new.take(mask).dense, x[mask], b[mask])
    assert_solved(old.take(~mask).dense, target.solve(F, b)[~mask], b[~mask])


def test_a_mask_by_block_chooses_islands_and_redoes_those_that_changed(target):
    H, b = tying(target, [[0, 1], [2, 3], [4, 5]], 8), np.arange(8.0)
    F, before = bs.factor(H), H.to_scipy().toarray()
    target.overwrite(H.J.columns, np.array([[0, 1], [2, 3], [5, 6]], np.int32))
    H.d[:] = 7
    mask = target.put(np.arange(8) == 1)
    expected = H.to_scipy().toarray()
    expected[2:4] = before[2:4]
    assert_solves(expected, F.factor_solve(H, b, changed=mask), b)
    x = F.solve(b, where=mask)
    assert_close(x, np.r_[np.linalg.solve(expected, b)[:2], np.zeros(6)])


def test_an_island_over_capacity_fails_its_world_or_gets_more_room(target):
    chain, apart = [[k, k + 1] for k in range(10)], [[k // 2, k // 2 + 1] for k in range(10)]
    H, b = tying(target, [apart, chain], 12, max_island=6), np.ones((2, 12)) * np.arange(12)
    dense = [H.to_scipy(world).toarray() for world in range(2)]
    F = bs.factor(H, errors="status")
    x = F.solve(b)
    assert fetch(F.failure).tolist() == [0, bs.Failure.CAPACITY]
    assert_solves(dense[0], x[0], b[0])
    assert np.isnan(x[1]).all()

    G = bs.factor(tying(target, [apart, apart], 12, max_island=6))
    assert_solved(dense, G.refactor(H, where=target.put([False, True])).solve(b), b)


def test_memory_follows_max_island():
    with open_target("cpu") as cpu:
        pairs = [[[k, k + 1] for k in range(0, 3000, 2)]]
        F = bs.factor(tying(cpu, pairs, 3000, max_island=8), errors="status")
    assert not F.failure.any()
    assert F.nbytes < 3000 * 8 * 40


@pytest.mark.parametrize(
    ("fault", "code", "error", "message"),
    [
        ("column", bs.Failure.BAD_INDEX, ValueError, "columns has 34"),
        ("count", bs.Failure.BAD_INDEX, ValueError, "count is 4"),
        ("nan", bs.Failure.NONFINITE, bs.NonFiniteError, "J or d"),
        ("mass", bs.Failure.NONFINITE, bs.NonFiniteError, r"A\[0, 0\]"),
        ("mirror", bs.Failure.NOT_SYMMETRIC, bs.NotSymmetricError, "block of d"),
        ("negative", bs.Failure.NOT_POSITIVE_DEFINITE, bs.NotPositiveDefiniteError, "d must not"),
    ],
)
def test_a_fault_fails_only_its_world_until_it_is_mended(target, fault, code, error, message):
    good, scene = (make_scene(WORLDS, cone=3) for _ in range(2))
    H, b, world = good.on(target), good.rhs(), int(good.count.argmax())
    F = bs.factor(H, errors="status")
    expected, others = target.solve(F, b), np.arange(WORLDS) != world
    array, place, value = {
        "column": (scene.columns, (0, 0), scene.n),
        "count": (scene.count, (), 4),
        "nan": (scene.d, (0, 1, 1), np.nan),
        "mass": (scene.mass.values, (0,), np.inf),
        "mirror": (scene.d, (0, 0, 1), 99),
        "negative": (scene.d, (0,), -1e3 * np.eye(3)),
    }[fault]
    array[world, *place] = value
    scene.write_into(target, H)
    x = fetch(F.factor_solve(H, target.put(b)))
    assert fetch(F.failure).tolist() == np.where(others, 0, code).tolist()
    assert np.isnan(x[world]).all()
    assert_same_bits(x[others], expected[others])
    with pytest.raises(error, match=f"{message}.*world {world}|world {world}.*{message}"):
        bs.factor(H)
    good.write_into(target, H)
    assert_same_bits(fetch(F.factor_solve(H, target.put(b))), expected)
    assert not fetch(F.failure).any()


def test_stiff_contacts_in_float32_are_floored_or_flagged(target):
    J = bs.Jacobian(target.put(np.ones((2, 1, 2), np.float32)))
    H = bs.ContactMatrix(sp.eye_array(2, dtype=np.float32), J, np.array([[1e9], [1e6]], np.float32))
    F = bs.factor(H, errors="status", pivot_floor=4 * np.finfo(np.float32).eps)
    assert fetch(F.failure).tolist() == [bs.Failure.FLOORED, 0]
    assert np.isfinite(F.solve([[1, 0], [1, 0]])).all()
    assert fetch(F.failure)[1] == bs.Failure.ILL_CONDITIONED


def test_bits_depend_on_neither_threads_nor_neighbours(fast_target, dtype, set_threads):
    scene, worlds = make_scene(WORLDS, dtype), [8, 0, 0, 7, 1, 2, 6, 0, 3]
    set_threads(1)
    expected = bs.factor(scene.on(fast_target)).solve(scene.rhs())
    set_threads(3)
    found = bs.factor(scene.take(worlds).on(fast_target)).solve(scene.rhs()[worlds])
    assert_same_bits(found, expected[worlds])


def test_a_step_has_no_set_up():
    scene = make_scene(8).take(np.arange(400) % 8)
    with open_target("cpu") as cpu:
        H, b, mask = scene.on(cpu), scene.rhs(), np.arange(400) % 3 > 0
    F, x, speeds, islands = bs.factor(H, errors="status"), b.copy(), H.J @ b, H.islands()

    def step():
        F.factor_solve(H, b, out=x, where=mask, shift=0.1)
        H.J.rmatvec(H.J.matvec(x, speeds, where=mask), x, where=mask)
        H.matvec(b, x, where=mask)
        H.islands(islands)

    step()
    with no_set_up():
        step()


def test_what_it_does_not_take(target):
    H = tying(target, [[0, 1]], 3)
    for call, error, message in [
        (lambda: bs.factor(H, assume_a="gen"), ValueError, "assume_a='pos'"),
        (lambda: bs.factor(H, uplo="L"), ValueError, "uplo from M"),
        (lambda: bs.factor(H).refactor(np.ones(3)), TypeError, "takes a ContactMatrix"),
        (lambda: bs.factor(H).refactor(tying(target, [[0, 1]], 4)), ValueError, "shape"),
        (lambda: bs.factor(H.M).refactor(H), TypeError, "ContactMatrix"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_stiff_normal_does_not_hide_a_cone_that_is_not_symmetric(target):
    J, d = bs.Jacobian(np.eye(2)), np.array([[[1e30, 0.5], [0.0, 1]]])
    H = bs.ContactMatrix(np.eye(2), J, d)
    assert fetch(target.factor(H, errors="status").failure) == bs.Failure.NOT_SYMMETRIC
    with pytest.raises(bs.NotSymmetricError):
        bs.cg(H, np.ones(2), device=target.device)
