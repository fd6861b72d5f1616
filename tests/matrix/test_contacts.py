"""`Jacobian` and `ContactMatrix`: their products and islands, on views of the caller's arrays."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests.contacts import make_scene
from tests.oracles import assert_close, assert_same_bits
from tests.targets import fetch

WORLDS = 7


def times(stack, x):
    return (stack @ x.reshape(*x.shape[:2], -1)).reshape(len(x), -1, *x.shape[2:])


@pytest.mark.parametrize("columns", [None, 3])
@pytest.mark.parametrize("cone", [1, 2, 3])
def test_the_products_and_the_islands(target, dtype, cone, columns):
    scene = make_scene(WORLDS, dtype, cone)
    H, x = scene.on(target), scene.rhs(columns)
    speeds = fetch(H.J @ target.put(x))
    assert_close(speeds, times(scene.J, x))
    forces = np.where(
        scene.is_live.reshape(*scene.is_live.shape, *[1] * (x.ndim - 2)), speeds, np.nan
    )
    assert_close(fetch(H.J.rmatvec(target.put(forces))), times(scene.J.mT, speeds))
    assert_close(fetch(H @ target.put(x)), times(scene.dense, x))
    assert_same_bits(fetch(H.islands()), scene.islands)
    assert_close(H.to_scipy(-1).toarray(), scene.dense[-1])


def test_edits_in_place_are_seen_whatever_the_arrays_type(target):
    old, new = (make_scene(WORLDS, seed=seed) for seed in (0, 1))
    old = old._replace(columns=old.columns.astype(np.int64), count=old.count.astype(np.uint8))
    H, x = old.on(target), old.rhs()
    out = H @ target.put(x)
    new._replace(columns=new.columns.astype(np.int64), count=new.count.astype(np.uint8)).write_into(
        target, H
    )
    assert H.matvec(target.put(x), out=out) is out
    assert_close(fetch(out), times(new.dense, x))


def test_a_dense_jacobian_touches_its_nonzeros(target):
    scene = make_scene(WORLDS)
    J = bs.Jacobian(
        target.put(np.where(scene.is_live[..., None], scene.J, np.nan)), count=scene.count
    )
    H = bs.ContactMatrix(scene.mass.matrix, J, scene.d)
    assert_close(H @ scene.rhs(), times(scene.dense, scene.rhs()))
    assert_same_bits(fetch(H.islands()), scene.islands)


def test_an_array_with_no_batch_serves_every_world(target):
    scene = make_scene(WORLDS)
    M = bs.CSR(scene.mass.worlds[0]).to(target.device)
    H = bs.ContactMatrix(M, scene.on(target).J, scene.d)
    expected = scene.dense - scene.mass.dense + scene.mass.dense[0]
    assert_close(H @ scene.rhs(), times(expected, scene.rhs()))


@pytest.mark.parametrize("columns", [None, 2])
def test_a_mask_leaves_worlds_as_they_are(target, columns):
    scene, mask = make_scene(WORLDS), np.arange(WORLDS) % 3 == 0
    H, x = scene.on(target), target.put(scene.rhs(columns))
    for product, given in (H.M.matvec, x), (H.matvec, x), (H.J.matvec, x), (H.J.rmatvec, H.J @ x):
        whole = fetch(product(given))
        out = target.blank(whole.shape, whole.dtype)
        for result, rest in (
            (product(given, out, where=target.put(mask)), -7e7),
            (product(given, where=target.put(mask)), 0),
        ):
            assert_same_bits(fetch(result)[mask], whole[mask])
            assert np.all(fetch(result)[~mask] == rest)


@pytest.mark.parametrize("fault", ["column", "negative column", "count", "negative count", "cone"])
def test_a_bad_index_is_never_followed_and_spoils_only_its_world(target, fault):
    scene = make_scene(WORLDS, cone=3)
    world = int(scene.count.argmax())
    expected, others = fetch(scene.on(target) @ scene.rhs()), np.arange(WORLDS) != world
    if "column" in fault:
        scene.columns[world, 1, 4] = scene.n if fault == "column" else -2
    else:
        scene.count[world] = {"count": 21, "negative count": -3, "cone": 2}[fault]
    H = scene.on(target)
    found = H @ scene.rhs()
    assert np.isnan(found[world]).all()
    assert_same_bits(found[others], expected[others])
    assert np.all(fetch(H.islands())[world] == -1)
    assert fault == "cone" or np.isnan(H.J @ scene.rhs())[world].all()
    with pytest.raises(ValueError, match=f"(count is|columns has).*world {world}"):
        H.to_scipy(world)


def test_fixed_columns_are_left_out_and_must_be(target):
    M = bs.Assembler(4, [[0, 1], [1, 2], [2, 3]], fixed=[0]).assemble(
        np.tile([[2.0, -1], [-1, 2]], (3, 1, 1))
    )
    rows = target.put([[1.0, -1.0]]), target.put([[0, 3]])
    with pytest.raises(ValueError, match=r"fixed=M\.fixed"):
        bs.ContactMatrix(M, bs.Jacobian(*rows, n=4), [5.0])
    J = bs.Jacobian(*rows, n=4, fixed=M.fixed)
    assert (J @ np.ones(4)).tolist() == [-1]
    assert J.rmatvec([1.0]).tolist() == [0, 0, 0, -1]
    assert bs.solve(bs.ContactMatrix(M, J, [5.0]), [0, 0, 0, 1.0])[0] == 0


@pytest.mark.parametrize("shape", [(2, 0, 3), (2, 4, 0), (0, 4, 3)])
def test_no_rows_no_columns_or_no_worlds(target, shape):
    J = bs.Jacobian(target.put(np.ones(shape)), target.put(np.zeros(shape, np.int32)), n=5)
    H, x = bs.ContactMatrix(2 * sp.eye_array(5), J, np.ones(shape[:2])), np.ones((shape[0], 5))
    assert not (J @ x).any()
    assert not J.rmatvec(np.ones(shape[:2])).any()
    assert_same_bits(H @ x, 2 * x)
    assert_close(bs.factor(H).solve(x), x / 2)


def test_they_pickle():
    scene = make_scene(WORLDS, cone=3)
    J = bs.Jacobian(scene.values, scene.columns, n=scene.n, count=scene.count)
    H = bs.ContactMatrix(scene.mass.matrix, J, scene.d, max_island=9)
    copy = pickle.loads(pickle.dumps(H))
    assert_same_bits(copy @ scene.rhs(), H @ scene.rhs())
    assert (copy.max_island, repr(copy)) == (9, "<ContactMatrix 34×34, float64, 7 worlds, on cpu>")


ONE = np.ones((2, 4, 3))
COLUMNS = np.zeros((2, 4, 3), int)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: bs.Jacobian(np.ones(3)), ValueError, "values must have shape"),
        (lambda: bs.Jacobian(ONE, COLUMNS), ValueError, "pass their number as n"),
        (lambda: bs.Jacobian(ONE, n=4), ValueError, "with no columns"),
        (lambda: bs.Jacobian(ONE, ONE, n=3), TypeError, "columns must hold integers"),
        (lambda: bs.Jacobian(ONE, count=[1, 2, 3]), ValueError, "batch"),
        (lambda: bs.Jacobian(ONE, fixed=[0, 0, 1]), ValueError, "a bool for each"),
        (lambda: bs.ContactMatrix(np.eye(3), ONE, np.ones(4)), TypeError, "bs.Jacobian"),
        (
            lambda: bs.ContactMatrix(np.eye(4), bs.Jacobian(ONE), np.ones(4)),
            ValueError,
            "4 columns",
        ),
        (
            lambda: bs.ContactMatrix(np.eye(3), bs.Jacobian(ONE), np.ones((2, 1, 3, 3))),
            ValueError,
            "cones",
        ),
        (lambda: bs.Jacobian(ONE).matvec(np.ones((2, 3)), where=[1, 0]), TypeError, "bool"),
        (lambda: bs.Jacobian(ONE[0]).matvec(np.ones(3), where=[True]), ValueError, "no batch"),
    ],
)
def test_bad_input_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
