"""The kernels of "gen" and "sym" on both sides of their limits, and halves of a definite solve."""

import numpy as np
import pytest
import scipy.linalg

import blocksolve as bs
from blocksolve.backends.cuda.direct.packed import squares, tree
from blocksolve.backends.cuda.runtime.device import open_device
from tests import patterns
from tests.backends.cuda.checking import capture, orders_of
from tests.oracles import assert_close, assert_same_bits, tolerance
from tests.problems import family_pattern, make_problem
from tests.targets import fetch

HUMANOID = patterns.kinematic_tree(patterns.HUMANOID)
SIZES = [2, *(rows + more for rows in squares.CLASS_ROWS for more in (0, 1))]
Failure = bs.Failure


@pytest.fixture(params=["staged", "large"])
def memory(request, cuda_target, monkeypatch, empty_cache):
    """With no shared memory to spare, every square and tree is worked on in place."""
    if request.param == "large":
        device, plan = open_device(0), squares._plan_launches

        def plan_with_none(*arguments):
            with monkeypatch.context() as patch:
                patch.setattr(device, "max_shared_bytes", 0)
                return plan(*arguments)

        monkeypatch.setattr(squares, "_plan_launches", plan_with_none)
        monkeypatch.setattr(tree, "STAGED_BYTES", 0)
    return request.param


def general(pattern, dtype=np.float64, batch=None, seed=0):
    """Neither symmetric nor definite, but it needs no exchange of rows."""
    problem, rng = make_problem(pattern, dtype, batch, seed), np.random.default_rng(seed)
    rows = np.repeat(np.arange(problem.n), np.diff(problem.pattern.indptr))
    shape, is_diagonal = problem.values.shape, rows == problem.pattern.indices
    factors = rng.choice([-1, 1], shape) * np.where(is_diagonal, 1, rng.uniform(0.2, 1, shape))
    return problem.with_values((problem.values * factors).astype(dtype))


def random_squares(n, dtype, batch, symmetric):
    """Half of the diagonal is zero, so they need exchanges, and if symmetric, 2×2 pivots."""
    A = np.random.default_rng(n).standard_normal((batch, n, n))
    A = A + A.transpose(0, 2, 1) if symmetric else A
    A[:, range(n), range(n)] = np.resize([0, 1, 0, -1], n)
    return make_problem(patterns.full(n)).with_values(A.reshape(batch, -1).astype(dtype))


def transposed(problem):
    rows = np.repeat(np.arange(problem.n), np.diff(problem.pattern.indptr))
    return problem.with_values(problem.values[..., np.lexsort((rows, problem.pattern.indices))])


def check_kernels(target, problem, assume_a, columns=None, **options):
    """With no refinement to hide a fault, all ways to take a step give one answer."""
    F = target.factor(problem.matrix, assume_a=assume_a, errors="status", refine=0, **options)
    b, values = problem.rhs(columns), target.put(problem.values)
    expected = target.solve(F, b)
    problem.assert_solved(expected, b)
    for _ in orders_of(target):
        x = target.put(b)
        assert_same_bits(fetch(F.factor_solve(values, x, out=x)), expected)
    transposed(problem).assert_solved(fetch(F.solve(target.put(b), transpose=True)), b)
    assert not fetch(F.failure).any()
    gap = abs(F.logdet() - np.linalg.slogdet(problem.dense).logabsdet)
    assert np.all(gap <= tolerance(b.dtype) * np.maximum(np.linalg.cond(problem.dense), problem.n))
    return F


def launched(target):
    return {launch.kernel for launch in target.machine.launches}


@pytest.mark.parametrize("assume_a", ["gen", "sym"])
@pytest.mark.parametrize("n", SIZES)
def test_squares_of_every_class(cuda_target, assume_a, n):
    dtype, batch = (np.float32, np.float64)[n % 2], max(squares.PACK_THREADS // n + 1, 2)
    problem = random_squares(n, dtype, batch, assume_a == "sym")
    F = check_kernels(cuda_target, problem, assume_a)
    if assume_a == "sym":
        assert F.inertia[1].tolist() == (np.linalg.eigvalsh(problem.dense) < 0).sum(1).tolist()


@pytest.mark.parametrize("assume_a", ["gen", "sym"])
@pytest.mark.parametrize(("n", "batch"), [(11, 5), (35, 1)])
def test_squares_with_several_columns(cuda_target, memory, assume_a, n, batch):
    check_kernels(cuda_target, random_squares(n, np.float64, batch, assume_a == "sym"), assume_a, 3)


def test_a_square_is_staged_if_it_fits(machine, host_device):
    numbers = host_device.max_shared_bytes // 8
    most = max(n for n in range(200) if (n + 1) * (n | 1) + 3 * n + 1 <= numbers)
    for n, staged in (most, "true"), (most + 1, "false"):
        problem = random_squares(n, np.float64, 1, symmetric=False)
        machine.launches.clear()
        F = bs.factor(problem.matrix, assume_a="gen", device="cuda", errors="status", refine=0)
        problem.assert_solved(F.solve(problem.rhs()), problem.rhs())
        assert f"run_lu<double, {staged}>" in {launch.instance for launch in machine.launches}


@pytest.mark.parametrize(
    ("pattern", "dtype", "batch", "columns"),
    [
        (HUMANOID, np.float32, 33, None),
        (patterns.arrow(150), np.float64, None, 3),
        (patterns.mesh(5, 6), np.float64, 3, 2),  # it has fill, and updates that lack rows
    ],
)
def test_tree_pairs(cuda_target, memory, pattern, dtype, batch, columns):
    problem = general(pattern, dtype, batch)
    check_kernels(cuda_target, problem, "gen", columns, method="sparse")
    if cuda_target.machine:
        assert f"run_{memory}_pairs" in launched(cuda_target)


@pytest.mark.parametrize(
    ("sides", "dtype", "batch"), [((3, 4, 5), np.float32, 2), ((4, 5, 5), np.float64, None)]
)
def test_supernodal_lu(cuda_target, sides, dtype, batch):
    check_kernels(cuda_target, general(patterns.mesh(*sides, dofs=3), dtype, batch), "gen")
    if cuda_target.machine:
        assert {"factor_subtrees", "update_tiles", "finish_tiles"} <= launched(cuda_target)


@pytest.mark.parametrize("family", ["diagonal", "packed", "tree", "supernodal"])
def test_an_lu_fails_world_by_world(cuda_target, family):
    problem = general(family, batch=5)
    F, b = cuda_target.factor(problem.matrix, assume_a="gen", errors="status"), problem.rhs()
    expected, values = cuda_target.solve(F, b), problem.values.copy()
    values[1, problem.pattern.indices == 3], values[2, problem.slot(4, 4)] = 0, np.inf
    b[3, 5] = np.nan
    x = fetch(F.factor_solve(cuda_target.put(values), cuda_target.put(b)))
    assert fetch(F.failure).tolist() == [0, Failure.SINGULAR, *[Failure.NONFINITE] * 2, 0]
    assert fetch(F.status)[[0, 1, 3, 4]].tolist() == [0, 4, 0, 0]
    assert np.isnan(x[1:3]).all()
    assert_same_bits(x[::4], expected[::4])


def test_a_captured_lu_refines_only_the_blocks_that_are_in_doubt(cuda_target, memory):
    problem = general(patterns.side_by_side(patterns.full(12), patterns.chain(20)), batch=3)
    F, b = cuda_target.factor(problem.matrix, assume_a="gen", errors="status"), problem.rhs()
    values, x = cuda_target.put(problem.values), cuda_target.put(b)
    proven = fetch(F.solve(x, out=x))
    graph = capture(cuda_target.xp, lambda: F.factor_solve(values, x, out=x))

    grown = problem.with_values(problem.values.copy())
    wilkinson = np.eye(12) - np.tri(12, k=-1)
    wilkinson[:, -1] = 1
    grown.values[1, :144] = wilkinson.ravel()
    leaf = next(row for row in F.plan.perm if row >= 12)
    grown.values[2, grown.slot(leaf, leaf)] = 1e-9
    for current, doubts in (grown, [[0, 0], [1, 0], [0, 1]]), (problem, [[0, 0]] * 3):
        cuda_target.overwrite(values, current.values)
        cuda_target.overwrite(x, b)
        graph.launch()
        current.assert_solved(fetch(x), b)
        assert fetch(F._workspace.factorization._doubts).tolist() == doubts
        assert_same_bits(fetch(x)[0], proven[0])


@pytest.mark.parametrize("assume_a", ["gen", "sym"])
def test_a_step_with_planned_pivots_is_captured_with_a_mask_by_block(cuda_target, assume_a):
    pattern = patterns.side_by_side(patterns.chain(20), patterns.full(5), patterns.mesh(4, 4))
    old = (general if assume_a == "gen" else make_problem)(pattern, batch=2)
    old.values[:, [old.slot(row, row) for row in range(20)]] = 0
    F = cuda_target.factor(old.matrix, assume_a=assume_a, errors="status", refine=2)
    assert F._workspace.factorization._layout.maps is not None
    b, mask = old.rhs(), np.array([[True, False, True], [False, True, False]])
    values, x, changed = map(cuda_target.put, (old.values, b, mask))
    F.solve(x, out=x)
    graph = capture(cuda_target.xp, lambda: F.factor_solve(values, x, out=x, changed=changed))

    is_new = mask[:, F.plan.block_of_row[pattern.indices]]
    cuda_target.overwrite(values, np.where(is_new, 3 * old.values, np.nan))
    cuda_target.overwrite(x, b)
    graph.launch()
    old.with_values(np.where(is_new, 3, 1) * old.values).assert_solved(fetch(x), b)
    assert not fetch(F.failure).any()


def test_an_lu_of_one_triangle(cuda_target, dtype):
    problem = make_problem("tree", dtype)
    F, b = cuda_target.factor(problem.scipy, assume_a="gen", uplo="L"), problem.rhs()
    problem.assert_solved(cuda_target.solve(F, b), b)


def test_the_schur_complement_of_an_lu_is_not_mirrored(cuda_target, rng):
    problem, J = general("tree"), rng.standard_normal((11, 27))
    S = cuda_target.factor(problem.matrix, assume_a="gen").schur(J)
    assert_close(S, J @ np.linalg.solve(problem.dense, J.T))


def test_both_halves_of_a_definite_solve(cuda_target, memory):
    blocks = [family_pattern(name) for name in ("diagonal", "packed", "tree", "supernodal")]
    problem = make_problem(patterns.shuffled(patterns.side_by_side(*blocks, patterns.full(40))))
    F, b = cuda_target.factor(problem.matrix, errors="status"), problem.rhs(2)
    perm, given = F.plan.perm, cuda_target.put(b)
    C = np.linalg.cholesky(problem.dense[np.ix_(perm, perm)])
    for transpose in False, True:
        x = fetch(F.half_solve(given, transpose=transpose))
        assert_close(x[perm], scipy.linalg.solve_triangular(C, b[perm], int(transpose), lower=True))
        assert_same_bits(fetch(given), b)
