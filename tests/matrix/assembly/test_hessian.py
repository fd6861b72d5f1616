"""`hessian` in each of its forms, against the dense formula."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests.contacts import make_scene
from tests.oracles import assert_close, assert_same_bits
from tests.storage import FORMS, unsorted_csr
from tests.targets import fetch


def sparse(rng, shape):
    return sp.csr_array(rng.standard_normal(shape) * (rng.random(shape) < 0.15))


def symmetric(rng, n):
    A = sparse(rng, (n, n))
    return A + A.T


def formula(M, J, d):
    return M + np.einsum("...ri,...r,...rj->...ij", J, d, J)


def assert_symmetric_and_close(H, expected):
    assert_close(H, expected)
    assert_same_bits(H.swapaxes(-1, -2), H)


@pytest.mark.parametrize(("size", "dtype"), [(1, "float64"), (3, "float32"), (9, "float64")])
def test_one_sparse_jacobian(target, rng, size, dtype):
    M, J, d = symmetric(rng, 18), sparse(rng, (10, 18)), rng.standard_normal((2, 10))
    mass = bs.CSR(M, dtype=dtype) if size == 1 else bs.BSR(M, blocksize=size, dtype=dtype)
    H = bs.hessian(mass, unsorted_csr(J), target.put(d))
    assert (type(H), H.batch, H.dtype, H.device) == (type(mass), 2, dtype, target.device)
    assert H.to_scipy(1).has_canonical_format
    assert_symmetric_and_close(H.to_scipy(1).toarray(), formula(M.toarray(), J.toarray(), d[1]))


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_either_matrix(rng, form):
    M, J, d = sparse(rng, (12, 12)), sparse(rng, (6, 12)), rng.random(6)
    expected = formula(M.toarray(), J.toarray(), d)
    H = bs.hessian(FORMS[form](M), J, d)
    assert type(H) is (bs.BSR if form in ("bsr", "unsorted bsr") else bs.CSR)
    assert_close(H.to_scipy().toarray(), expected)
    assert_close(bs.hessian(FORMS[form](M), J.toarray(), d), expected)
    H = bs.hessian(bs.BSR(M, blocksize=3), FORMS[form](J), d)
    assert_close(H if isinstance(H, np.ndarray) else H.to_scipy().toarray(), expected)


@pytest.mark.parametrize("uplo", ["L", "U"])
def test_only_the_triangle_of_a_symmetric_matrix_is_read(target, rng, uplo):
    M, J, d = symmetric(rng, 12).toarray(), sparse(rng, (6, 12)), rng.random(6)
    stored = np.where(np.tri(12, dtype=bool), M, np.nan)
    mass = bs.CSR(stored if uplo == "L" else stored.T, uplo=uplo).to(target.device)
    H, expected = bs.hessian(mass, J, d), formula(M, J.toarray(), d)
    assert H.nnz == 12 * 13 // 2
    assert_close(H.to_scipy().toarray(), expected)
    assert_symmetric_and_close(fetch(bs.hessian(mass, J.toarray()[None], d))[0], expected)


def test_out_takes_new_values_but_no_new_pattern(target, rng):
    M, J, d = symmetric(rng, 12), sparse(rng, (6, 12)), rng.random(6)
    mass = bs.BSR(M, blocksize=3).to(target.device)
    H = bs.hessian(mass, 0 * J, d)
    for out in H, pickle.loads(pickle.dumps(H)):
        with pytest.raises(ValueError, match="other patterns"):
            bs.hessian(sp.eye_array(12), sp.csr_array((6, 12)), target.put(d), out=out)
        assert bs.hessian(2 * mass, J, d, out=out) is out
        assert_close(out.to_scipy().toarray(), formula(2 * M.toarray(), J.toarray(), d))
    with pytest.raises(ValueError, match="shares memory with M"):
        bs.hessian(H, J, d, out=H)


def contacts(rng, n, rows, count, width=4):
    """Padded rows that repeat columns, and their dense form. All that is not live is garbage."""
    values = rng.standard_normal((len(count), rows, width))
    columns, d = rng.integers(-1, n, values.shape), rng.standard_normal((len(count), rows))
    J, dead = np.zeros((len(count), rows, n + 1)), np.arange(rows) >= np.array(count)[:, None]
    np.add.at(J, (*np.indices(values.shape)[:2], columns), values)
    J = J[..., :n]
    product = formula(0, J, d * ~dead)
    values[columns < 0] = values[dead] = J[dead] = d[dead] = np.nan
    columns[dead] = 10**9
    return (values, columns), J, d, product


@pytest.mark.parametrize(("n", "dtype"), [(5, "float64"), (27, "float32"), (41, "float64")])
def test_each_world_has_its_own_rows(target, rng, n, dtype):
    count = np.array([35, 0, 7], np.int32 if n == 27 else np.int64)
    (values, columns), J, d, product = contacts(rng, n, 35, count)
    M = symmetric(rng, n)
    mass = bs.CSR((np.outer([1, 2, 3], M.data), M.indices, M.indptr), dtype=dtype)
    expected = np.multiply.outer([1, 2, 3], M.toarray()) + product
    for given in target.put(J), (target.put(values), target.put(columns.astype(count.dtype))):
        out = target.blank((3, n, n), dtype)
        assert bs.hessian(mass, given, d, count=count, out=out) is out
        assert_symmetric_and_close(fetch(out), expected)


@pytest.mark.parametrize(("count", "column"), [(2, 5), (2, -2), (2, 2**32), (3, 0), (-1, 0)])
def test_an_index_out_of_range_is_never_followed(target, count, column):
    columns = np.array([[[0], [1]], [[0], [column]]])
    J, out = (np.ones((2, 2, 1)), target.put(columns)), target.blank((2, 5, 5), float)
    arguments = {"M": np.eye(5), "J": J, "d": [1, 1], "count": [2, count], "out": out}
    if target.device == "cpu":
        with pytest.raises(ValueError, match=f"{column or count} in .*world 1"):
            bs.hessian(**arguments)
        assert_same_bits(out, target.blank(out.shape, float))
    else:
        H = fetch(bs.hessian(**arguments))
        assert_same_bits(H[0], np.diag([2.0, 2, 1, 1, 1]))
        assert np.isnan(H[1]).all()


@pytest.mark.parametrize(("cone", "dtype"), [(1, "float64"), (3, "float32"), (6, "float64")])
def test_a_jacobian_brings_its_count_and_its_fixed_columns(target, rng, cone, dtype):
    scene = make_scene(3, np.dtype(dtype), cone, seed=1, contacts=20)
    assert scene.count.max() > 32  # more rows than a GPU stages at once
    fixed, M = rng.random(scene.n) < 0.2, scene.mass.dense
    expected = M + (scene.dense - M) * np.outer(~fixed, ~fixed)
    dense = np.where(scene.is_live[..., None] & ~fixed, scene.J, np.nan).astype(dtype)
    for rows in (dense,), scene[1:3]:
        J = bs.Jacobian(*map(target.put, rows), n=scene.n, count=scene.count, fixed=fixed)
        assert_symmetric_and_close(fetch(bs.hessian(scene.mass.matrix, J, scene.d)), expected)


@pytest.mark.parametrize(("size", "cone"), [(1, 2), (3, 3)])
def test_cones_count_by_their_symmetric_parts_in_every_form(target, rng, size, cone):
    springs = np.array([[0, 1], [1, 2], [2, 3]])
    assembler = bs.Assembler(12 // size, springs, blocksize=size, fixed=[1])
    M = assembler.assemble(target.put(np.ones((3, 2 * size, 2 * size))))
    J = rng.standard_normal((6, 12)) * (rng.random((6, 12)) < 0.4)
    d = rng.standard_normal((2, 6 // cone, cone, cone))
    free = (J * ~M.fixed).reshape(-1, cone, 12)
    expected = M.to_scipy().toarray() + (free.mT @ (d + d.mT) @ free).sum(axis=1) / 2
    H = bs.hessian(M, sp.csr_array(J), 0 * d)
    assert bs.hessian(M, sp.csr_array(J), d, out=H) is H
    assert_symmetric_and_close(H.to_scipy(1).toarray(), expected[1])
    for given in J, bs.Jacobian(J, np.tile(np.arange(12), (6, 1)), n=12):
        assert_symmetric_and_close(fetch(bs.hessian(M, given, d)), expected)
    with pytest.raises(ValueError, match="other cones"):
        bs.hessian(M, sp.csr_array(J), np.ones((2, 6)), out=H)


def test_a_count_may_not_cut_a_cone(target):
    J = bs.Jacobian(target.put(np.ones((2, 4, 3))), count=[2, 3])
    if target.device == "cpu":
        with pytest.raises(ValueError, match=r"3 in world 1.* 2 rows of a cone"):
            bs.hessian(np.eye(3), J, np.ones((2, 2, 2)))
    else:
        H = fetch(bs.hessian(np.eye(3), J, np.ones((2, 2, 2))))
        assert_same_bits(H[0], np.eye(3) + 4)
        assert np.isnan(H[1]).all()


def test_no_contacts_and_no_worlds(target):
    M = bs.CSR(np.eye(3)).to(target.device)
    assert_same_bits(bs.hessian(M, sp.csr_array((0, 3)), []).to_scipy().toarray(), np.eye(3))
    assert_same_bits(fetch(bs.hessian(M, np.empty((1, 0, 3)), [])), np.eye(3)[None])
    no_width = np.empty((1, 2, 0)), np.empty((1, 2, 0), int)
    assert_same_bits(fetch(bs.hessian(M, no_width, [1, 1])), np.eye(3)[None])
    assert bs.hessian(M, np.empty((0, 2, 3)), [1, 1]).shape == (0, 3, 3)
    assert bs.hessian(M, sp.csr_array(np.ones((2, 3))), np.empty((0, 2))).data.shape == (0, 9)


def test_no_bit_depends_on_the_threads(rng, set_threads):
    M, count = bs.BSR(symmetric(rng, 27), blocksize=3), [9, 3, 5, 9]
    padded, dense, d, _ = contacts(rng, 27, 9, count)
    J, results = sparse(rng, (9, 27)), []
    for threads in 1, 3:
        set_threads(threads)
        stacks = [bs.hessian(M, given, d, count=count) for given in (padded, dense)]
        results.append([*stacks, bs.hessian(M, J, d[::3]).data])
    for one, several in zip(*results, strict=True):
        assert_same_bits(several, one)


ONES = np.ones((1, 2, 3))
FULL = sp.csr_array(ONES[0])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"M": np.ones((2, 3))}, ValueError, "square"),
        ({"J": FULL.T}, ValueError, "M's 3 columns, not 2"),
        ({"J": np.ones((1, 2, 4))}, ValueError, r"\(batch, rows, 3\)"),
        ({"J": (ONES, ONES)}, TypeError, "columns must hold integers"),
        ({"J": (ONES, np.zeros((1, 2, 2), int))}, ValueError, "columns must have shape"),
        ({"J": (FULL.data, FULL.indices, FULL.indptr)}, TypeError, "bs.CSR"),
        ({"d": [1, 2, 3]}, ValueError, r"d must have shape \(2,\)"),
        ({"count": [1, 2]}, ValueError, "J has a batch of 1, but count"),
        ({"d": np.ones((1, 3, 3))}, ValueError, "cones of k rows"),
        ({"J": bs.Jacobian(ONES), "count": [1]}, ValueError, "its own count"),
        ({"J": bs.Jacobian(np.eye(2))}, ValueError, "M's 3 columns, not 2"),
        ({"count": [1.0]}, TypeError, "count must hold integers"),
        ({"J": FULL, "count": 1}, ValueError, "dense J"),
        ({"J": FULL, "out": np.eye(3)}, TypeError, "a matrix that hessian returned"),
        ({"out": np.eye(3)}, ValueError, r"out must have shape \(1, 3, 3\)"),
    ],
)
def test_bad_input_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        bs.hessian(**{"M": np.eye(3), "J": ONES, "d": [1, 1]} | arguments)


def test_a_product_too_large_is_refused_at_once():
    with pytest.raises(MemoryError, match="GB"):
        bs.hessian(sp.eye_array(10**6), sp.csr_array(np.ones((1, 10**6))), [1])
