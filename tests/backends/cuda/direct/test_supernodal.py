"""Supernodal blocks on the GPU: answers, failures, and the figures that a factor gives."""

import gc
import pickle
import weakref

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp

import blocksolve as bs
from blocksolve.analysis.symbolic.supernodes import PANEL_COLUMNS
from blocksolve.backends.cuda.direct.supernodal import part
from tests.cuda_host import ORDERS, stand_in

RATIO_LIMIT = 30  # LAPACK's bound on its scale-free test ratios
TYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])
# Around a group of columns, a warp, the widest panel of a subtree, a tile, and the widest of all.
WIDTHS = (1, 5, 6, 7, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65, 95, 96, 97)


def definite(pattern, seed=0, dtype=np.float64):
    """Random values on a symmetric pattern, with a diagonal that only just dominates."""
    lower = sp.tril(sp.csr_array(pattern), -1).astype(np.float64)
    lower.data = np.random.default_rng(seed).uniform(-1, 1, lower.nnz)
    both = lower + lower.T
    return sp.csr_array(both + sp.diags_array(1.01 * abs(both).sum(axis=1))).astype(dtype)


def mesh(*shape, dofs=3):
    """The pattern of a grid whose nodes touch all their neighbours, diagonal ones too."""
    pattern = np.ones((dofs, dofs))
    for size in shape:
        line = sp.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(size, size))
        pattern = sp.kron(line, pattern, format="csr")
    return pattern


def leaves_on_a_root(leaves, root):
    """Cliques of (columns, rows below). Each touches a last clique's first row, and others."""
    rng, first = np.random.default_rng(1), 0
    n = sum(width for width, _ in leaves) + root
    pattern = sp.lil_array((n, n))
    for width, below in leaves:
        touched = np.r_[0, 1 + rng.choice(root - 1, below - 1, replace=False)]
        rows = np.r_[first : first + width, n - root + touched]
        pattern[np.ix_(rows, rows[:width])] = 1
        first += width
    pattern[first:, first:] = 1
    return pattern


def batch_of(matrices):
    first = matrices[0]
    return bs.CSR((np.stack([A.data for A in matrices]), first.indices, first.indptr))


def right_hand_sides(shape, dtype=np.float64):
    return np.random.default_rng(2).standard_normal(shape).astype(dtype)


def assert_solves(A, x, b):
    """Each column's backward error is a few ε, measured in float64."""
    assert (x.shape, x.dtype) == (b.shape, A.dtype)
    exact = sp.csr_array(A).astype(np.float64)
    residual = abs(exact @ x.astype(np.float64) - b).sum(axis=0)
    scale = abs(exact).sum(axis=0).max() * abs(x.astype(np.float64)).sum(axis=0)
    assert np.all(residual < RATIO_LIMIT * np.finfo(A.dtype).eps * scale)


def factor(A, device, **options):
    return bs.factor(A, device=device.name, **{"errors": "status", **options})


@pytest.mark.parametrize(
    ("width", "dtype"), [(width, ("float64", "float32")[i % 2]) for i, width in enumerate(WIDTHS)]
)
def test_panels_of_every_shape_around_a_boundary(device, width, dtype):
    below = {1, 17, 63, 64, 65, -width % 64 or 64, -width % 64 + 1}
    leaves = [(width, rows) for rows in sorted(below)]
    leaves.append((30, 70))  # too sparse to join the root, so narrow leaves behind it cannot either
    A = definite(leaves_on_a_root(leaves, root=140), dtype=dtype)
    b = right_hand_sides(A.shape[0], dtype)
    assert_solves(A, factor(A, device, ordering="natural").solve(b), b)


@TYPES
@pytest.mark.parametrize("n", [97, 128, 129, 192, 193, 290])
def test_large_dense_blocks_agree_with_lapack(device, n, dtype):
    A, b = definite(np.ones((n, n)), dtype=dtype).toarray(), right_hand_sides(n, dtype)
    x = factor(A, device).solve(b)
    exact = A.astype(np.float64)
    expected = scipy.linalg.solve(exact, b.astype(np.float64), assume_a="pos")
    bound = RATIO_LIMIT * np.finfo(dtype).eps * np.linalg.cond(exact)
    assert np.linalg.norm(x - expected) < bound * np.linalg.norm(expected)


@TYPES
@pytest.mark.parametrize("shape", [(18, 18), (5, 5, 6)])
def test_meshes(device, shape, dtype):
    A = definite(mesh(*shape), dtype=dtype)
    b = right_hand_sides(A.shape[0], dtype)
    assert_solves(A, bs.solve(A, b, device=device.name), b)


def test_a_tile_takes_more_updates_than_are_looked_up_at_once(device):
    A = definite(leaves_on_a_root([(2, 30)] * 70, root=130))
    b = right_hand_sides(A.shape[0])
    assert_solves(A, factor(A, device, ordering="natural").solve(b), b)


def test_several_blocks_with_their_rows_interleaved(device):
    blocks = [definite(mesh(4, 4, 4)), sp.eye_array(3), definite(np.ones((100, 100)))]
    A = sp.csr_array(sp.block_diag([*blocks, definite(mesh(4, 4, 5))]))
    shuffle = np.random.default_rng(3).permutation(A.shape[0])
    A, b = A[shuffle][:, shuffle], right_hand_sides((A.shape[0], 2))
    assert_solves(A, factor(A, device).solve(b), b)


@pytest.mark.parametrize("columns", [1, 2, 15])
def test_batches_with_several_right_hand_sides_in_place(device, cupy, columns):
    matrices = [definite(mesh(5, 5, 6), seed, np.float32) for seed in range(2)]
    F = factor(batch_of(matrices[::-1]), device)
    b = right_hand_sides((2, F.shape[0], columns), np.float32)
    x = cupy.asarray(b)
    assert F.factor_solve(cupy.asarray(batch_of(matrices).data), x, out=x) is x
    for A, solution, given in zip(matrices, x.get(), b, strict=True):
        assert_solves(A, solution, given)


def test_replays_follow_new_values_and_new_arrays(device, cupy):
    F, kept = factor(definite(mesh(4, 4, 5)), device), []
    for seed, columns in enumerate([1, 3, 1, 2, 7, 3], start=1):
        A, b = definite(mesh(4, 4, 5), seed), seed * right_hand_sides((F.shape[0], columns))
        kept.append((cupy.asarray(A.data), cupy.asarray(b)))
        assert_solves(A, F.factor_solve(*kept[-1]).get(), b)


@pytest.mark.parametrize("scale", [2.0**-80, 2.0**80])
def test_units_do_not_matter(device, scale):
    A = definite(mesh(4, 4, 5), dtype=np.float32) * np.float32(scale)
    b = right_hand_sides(A.shape[0], np.float32)
    assert_solves(A, bs.solve(A, b, device=device.name), b)


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf])
@pytest.mark.parametrize("pattern", [mesh(4, 4, 5), np.ones((100, 100))], ids=["mesh", "dense"])
def test_the_first_a_middle_and_the_last_pivot_fail_in_their_own_worlds(device, pattern, bad):
    matrices = [definite(pattern, seed) for seed in range(4)]
    perm = bs.analyze(matrices[0]).perm
    rows = {0: perm[0], 1: perm[len(perm) // 2], 3: perm[-1]}
    for world, row in rows.items():
        matrices[world][row, row] = bad
    F, b = factor(batch_of(matrices), device), right_hand_sides((4, len(perm)))
    x = F.solve(b)
    assert F.status.get().tolist() == [rows.get(world, -1) + 1 for world in range(4)]
    assert np.isnan(x[list(rows)]).all()
    assert_solves(matrices[2], x[2], b[2])


def test_a_pivot_that_cancels_to_rounding_is_raised_with_its_row_and_world(device):
    good, singular = (definite(np.ones((100, 100)), seed).toarray() for seed in range(2))
    singular[[3, 70]] = singular[:, [3, 70]] = 0
    singular[np.ix_([3, 70], [3, 70])] = [[1, 1], [1, 1 + np.finfo(float).eps]]
    with pytest.raises(bs.NotPositiveDefiniteError) as raised:
        factor(np.stack([good, singular]), device, errors="raise")
    assert (raised.value.row, raised.value.world) == (70, 1)


def test_a_failure_does_not_reach_a_sibling_that_shares_its_panel(device):
    # Both leaves join the root's panel, and the fuller one, row 0, comes after row 1 there.
    A = definite(leaves_on_a_root([(1, 120), (1, 119)], root=120))
    A[1, 1] = -1
    assert factor(A, device, ordering="natural", method="sparse").status.get() == 2


@TYPES
def test_the_determinant_and_the_condition_are_the_cpus(device, dtype):
    weights = sp.diags_array(np.geomspace(1, 100, 240))
    matrices = [sp.csr_array(weights @ definite(mesh(4, 4, 5), seed) @ weights) for seed in (0, 1)]
    A = batch_of([matrix.sorted_indices().astype(dtype) for matrix in matrices])
    F, expected = factor(A, device), bs.factor(A, device="cpu")
    tolerance = RATIO_LIMIT * np.finfo(dtype).eps
    np.testing.assert_allclose(F.logdet(), expected.logdet(), rtol=tolerance)
    np.testing.assert_allclose(F.rcond(), expected.rcond(), rtol=tolerance / expected.rcond().min())


def test_a_pickled_factor_gives_the_same_bits(device):
    F, b = factor(definite(mesh(4, 4, 5)), device), right_hand_sides(240)
    copy = pickle.loads(pickle.dumps(F))
    np.testing.assert_array_equal(copy.solve(b), F.solve(b))
    assert copy.rcond() == F.rcond()


def test_a_worlds_bits_do_not_depend_on_its_place(device):
    first, second = (definite(mesh(4, 4, 5), seed) for seed in range(2))
    b = right_hand_sides((2, 240))
    x = factor(batch_of([first, second, first]), device).solve(b[[0, 1, 0]])
    np.testing.assert_array_equal(x[0], x[2])


def test_every_thread_order_gives_the_same_bits():
    A, results = definite(mesh(5, 5, 6), dtype=np.float32), []
    b = right_hand_sides((A.shape[0], 2), np.float32)
    for order in (*ORDERS, 7):
        with stand_in(order=order):
            F = bs.factor(A, device="cuda", errors="status")
            results.append((F.solve(b).tobytes(), F.logdet(), F.rcond()))
    assert len(set(results)) == 1


def test_launches_follow_the_height_of_the_tree_and_not_its_panels(machine, host_device):
    def count(pattern):
        A = definite(pattern)
        F = factor(A, host_device, ordering="natural")
        machine.launches.clear()
        F.factor_solve(A.data, right_hand_sides(A.shape[0]))
        return len(machine.launches)

    machine.checked = False
    few, many = (count(leaves_on_a_root([(50, 20)] * leaves, root=192)) for leaves in (4, 40))
    assert few == many
    # One more panel in a chain is one more level: two launches to factor, and none to solve.
    low, high = (count(np.ones((n, n))) for n in (2 * PANEL_COLUMNS, 3 * PANEL_COLUMNS))
    assert high - low == 2


def test_a_relay_gives_the_bits_of_a_launch_for_each_stage(machine, host_device, monkeypatch):
    A, B, found = definite(mesh(5, 5, 6)), np.random.default_rng(0).random((450, 2)), []
    for machine.order, most in ("forward", 0), ("forward", 2), ("reverse", 2), ("shuffled", 2):
        monkeypatch.setattr(part, "MOST_RELAYED", most)
        F = factor(A, host_device)
        machine.launches.clear()
        found.append((F.solve(B).tobytes(), len(machine.launches)))
    assert len({x for x, _ in found}) == 1
    assert found[0][1] > found[1][1] == 9


def test_a_step_replays_two_graphs_and_sets_nothing_up(machine, host_device):
    A, b = definite(mesh(4, 4, 5)), host_device.upload(right_hand_sides(240))
    F, values = factor(A, host_device), host_device.upload(A.data)
    F.solve(b, out=b)
    before = machine.allocations, machine.uploads, machine.downloads
    machine.launches.clear()
    machine.graph_launches = 0
    F.factor_solve(values, b, out=b)
    assert (machine.allocations, machine.uploads, machine.downloads) == before
    assert machine.graph_launches == 2
    assert [launch.kernel for launch in machine.launches].count("factor_subtrees") == 1


def test_a_second_factor_of_a_plan_uploads_no_tables(machine, host_device):
    def uploads(A):
        before = machine.uploads
        plan.factor(A, device="cuda", errors="status")
        return machine.uploads - before

    bs.cache_clear()
    A = definite(mesh(4, 4, 5))
    plan = bs.analyze(A)
    first, second = uploads(A), uploads(A.astype(np.float32))
    assert second == 2 < first  # the values and the failures


@pytest.mark.parametrize("columns", [1, 2])
def test_a_captured_step_outlives_a_wider_solve(device, cupy, columns):
    old, new = (definite(mesh(4, 4, 5), seed) for seed in range(2))
    F, b = factor(old, device), right_hand_sides((240, columns))
    values, given, x = cupy.asarray(old.data), cupy.asarray(b), cupy.asarray(b)
    if columns > 1:  # one column needs no first call
        F.solve(given, out=x)
    graph = device.capture(lambda: F.factor_solve(values, given, out=x))
    F.solve(right_hand_sides((240, 5)))
    gc.collect()
    device.copy(values, new.data)
    device.launch_graph(graph)
    assert_solves(new, x.get(), b)


def test_memory_is_counted_and_is_let_go_without_a_collection(host_device):
    F = factor(definite(mesh(4, 4, 5)), host_device)
    F.solve(right_hand_sides(240))
    assert F.nbytes > 8 * (F.plan.nnz + 240)
    storage = weakref.ref(F._workspace.factorization._parts[0].storage)
    del F
    assert storage() is None


def test_storage_that_does_not_fit_is_refused(machine, host_device):
    # The triangles fit, but not the panels, which store whole squares.
    A = np.broadcast_to(definite(np.ones((100, 100))).toarray(), (800, 100, 100))
    machine.free_bytes = 800 * 8 * 6000
    with pytest.raises(MemoryError, match="needs at least"):
        factor(A, host_device)
