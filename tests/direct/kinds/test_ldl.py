"""`assume_a="sym"`: solved to a small backward error, or refused."""

import numpy as np
import pytest
import scipy.sparse as sp
import skfem as elements
from skfem.helpers import ddot, div, dot, grad

import blocksolve as bs
from tests import patterns
from tests.constraints import inertia_of, jointed_chain, kkt, make_indefinite
from tests.direct.test_corpus import CORPUS, names_in
from tests.environment import ORDERINGS, require_ordering
from tests.oracles import (
    assert_close,
    assert_logdet,
    assert_same_bits,
    assert_solves,
    backward_error,
)
from tests.problems import make_problem
from tests.targets import fetch

pytestmark = pytest.mark.filterwarnings("error")


def repeated_constraint(rng, dtype=np.float64):
    """A KKT matrix whose last row repeats the one before, and a `b` that agrees with it."""
    M, J = jointed_chain(3, rng)
    K = kkt(M, sp.vstack([J, J[[-1]]])).astype(dtype)
    b = rng.standard_normal(K.shape[0]).astype(dtype)
    b[-1] = b[-2]
    return K, b


def test_every_family_gives_the_solution_inertia_and_determinant(target, family, dtype):
    problem = make_indefinite(family, dtype, batch=2)
    F, b = target.factor(problem.matrix, assume_a="sym"), problem.rhs(3)
    problem.assert_solved(target.solve(F, b), b)
    np.testing.assert_array_equal(F.inertia, inertia_of(problem.dense))
    assert_logdet(F.logdet(), problem.dense, dtype)
    assert fetch(F.floored).tolist() == [0, 0]


@pytest.mark.parametrize("method", ["dense", "sparse"])
@pytest.mark.parametrize(
    ("A", "b", "x", "inertia"),
    [
        ([[2, 0, 1], [0, 2, 1], [1, 1, 0]], [3, 3, 2], [1, 1, 1], (2, 1)),
        ([[1, 1, 0], [1, 1, 1], [0, 1, 1]], [2, 3, 2], [1, 1, 1], (2, 1)),
        ([[0, 1], [1, 0]], [1, 0], [0, 1], (1, 1)),
    ],
    ids=["a constraint", "a pivot that cancels", "no diagonal"],
)
def test_small_systems_that_need_pivoting_elsewhere(target, dtype, method, A, b, x, inertia):
    A = sp.csr_array(np.array(A, dtype))
    F = target.factor(A, assume_a="sym", ordering="natural", method=method)
    assert_close(target.solve(F, b), x)
    assert F.inertia == inertia
    assert [type(count) for count in F.inertia] == [int, int]


@pytest.mark.parametrize("ordering", ORDERINGS)
def test_a_jointed_chain_is_solved_under_every_ordering(target, dtype, rng, ordering):
    require_ordering(ordering)
    K = kkt(*jointed_chain(8, rng, mass_ratio=10)).astype(dtype)
    b = rng.standard_normal(K.shape[0]).astype(dtype)
    F = target.factor(K, assume_a="sym", ordering=ordering)
    assert_solves(K, target.solve(F, b), b)
    assert F.inertia == (48, 24)


@pytest.mark.parametrize("first", ["dofs", "constraints"])
def test_a_mesh_with_tied_dofs_is_solved_by_supernodes(target, rng, first):
    M = make_problem("supernodal").scipy
    tied = rng.permutation(180)[:24].reshape(2, 12)
    K = kkt(M, np.eye(180)[tied[0]] - np.eye(180)[tied[1]])
    order, b = bs.analyze(M).perm, rng.standard_normal((192, 2))
    order = np.r_[order, 180:192] if first == "dofs" else np.r_[180:192, order]
    F = target.factor(K, assume_a="sym", ordering=order)
    assert_solves(K, target.solve(F, b), b)
    assert (F.inertia, int(fetch(F.floored))) == ((180, 12), 0)


def test_a_taut_rope_needs_no_perturbation_if_constraints_follow_their_dofs(target):
    """Under its own weight and a heavy end, each link carries all that hangs below it."""
    mass = np.r_[np.ones(99), 1000]
    K = kkt(sp.diags_array(mass), sp.eye_array(100) - sp.eye_array(100, k=-1)).astype(np.float32)
    F = target.factor(K, assume_a="sym", ordering=np.c_[:100, 100:200].ravel())
    assert fetch(F.floored) == 0
    tension = target.solve(F, np.r_[mass, 0 * mass])[100:]
    assert_close(tension, np.cumsum(mass[::-1])[::-1], amplification=100)  # for the mass ratio


@pytest.mark.parametrize("ordering", ["auto", "natural"])
def test_a_repeated_constraint_is_solved_only_if_the_two_agree(target, dtype, rng, ordering):
    K, b = repeated_constraint(rng, dtype)
    F = target.factor(K, assume_a="sym", ordering=ordering)
    x = target.solve(F, b)
    assert_solves(K, x, b)
    once = np.linalg.solve(K.toarray()[:-1, :-1].astype(float), b[:-1])
    assert_close(x[:18], once[:18], amplification=100)

    b[-1] += 1
    out = target.put(b)
    for call in (lambda: F.solve(out, out=out), lambda: F.factor_solve(K, out, out=out)):
        with pytest.raises(bs.SingularMatrixError, match="contradict") as caught:
            call()
        assert caught.value.world is None
        assert_same_bits(fetch(out), b)
    b[-1] = b[-2]
    assert_same_bits(target.solve(F, b), x)


@pytest.mark.parametrize("column", [0, 1])
def test_a_contradiction_spoils_its_own_column_and_not_the_status(target, column, rng):
    K, b = repeated_constraint(rng)
    A, b = bs.CSR((np.tile(K.data, (3, 1)), K.indices, K.indptr)), np.tile(b[:, None], (3, 1, 2))
    F = target.factor(A, assume_a="sym", errors="status")
    before = target.solve(F, b)
    b[1, -1, column] += 1
    x = target.solve(F, b)
    assert np.isnan(x[1, :, column]).all()
    assert_same_bits(x[1, :, 1 - column], before[1, :, 1 - column])
    assert fetch(F.failure).tolist() == [0, bs.Failure.INACCURATE, 0]
    assert_same_bits(x[::2], before[::2])
    assert not fetch(F.status).any()

    F = target.factor(A, assume_a="sym")
    with pytest.raises(bs.SingularMatrixError, match="world 1") as caught:
        target.solve(F, b)
    assert caught.value.world == 1
    others = fetch(F.solve(target.put(b), where=target.put([True, False, True])))
    assert_same_bits(others[::2], before[::2])


def test_a_constraint_on_every_dof_is_not_refused_for_its_sums_rounding(target):
    """Equal terms all round the same way, so a plain sum's error grows with their number."""
    n = 3000 if target.machine else 100_000
    K = kkt(sp.eye_array(n), np.ones((1, n)))
    x = target.solve(target.factor(K, assume_a="sym"), np.r_[np.full(n, 0.2), 0.1 * n])
    assert_close(x, np.full(n + 1, 0.1))


def test_a_zero_matrix_solves_only_a_zero_right_hand_side(target):
    F = target.factor(sp.csr_array((3, 3)), assume_a="sym")
    assert target.solve(F, np.zeros(3)).tolist() == [0, 0, 0]
    assert fetch(F.floored) == 3
    with pytest.raises(bs.SingularMatrixError):
        target.solve(F, np.ones(3))


def test_refine_bounds_the_steps_but_never_lets_an_error_pass(target):
    """The second world has a zero where the first has its pivot."""
    A, b = bs.CSR(np.array([[[2.0, 1], [1, 1]], [[0, 1], [1, 1]]])), np.array([[3.0, 2], [1, 3]])
    options = {"assume_a": "sym", "ordering": "natural", "method": "sparse"}
    with pytest.raises(bs.SingularMatrixError, match=r"world 1.*refine=0"):
        target.solve(target.factor(A, refine=0, **options), b)
    F = target.factor(A, refine=2, **options)
    assert_close(target.solve(F, b), [[1, 1], [2, 1]])
    np.testing.assert_array_equal(F.inertia, [[2, 1], [0, 1]])
    assert_close(F.logdet() + 1, [1, 1])


@pytest.mark.parametrize("method", ["dense", "sparse"])
def test_a_matrix_that_needs_two_pairs(target, dtype, method):
    A = sp.csr_array(np.array([[0, 0, -3, 0], [0, 0, -3, 1], [-3, -3, 0, 0], [0, 1, 0, 0]], dtype))
    F = target.factor(A, assume_a="sym", method=method)
    assert_close(target.solve(F, np.ones(4)), [-4 / 3, 1, -1 / 3, 0])
    assert (F.inertia, int(fetch(F.floored))) == ((2, 2), 0)


@pytest.mark.parametrize("n", [2, 5, 14, 35])
def test_dense_blocks_pivot_in_each_world(target, dtype, n, rng):
    A = rng.standard_normal((3 if target.machine else 19, n, n)).astype(dtype)
    A += A.mT
    A[1:, np.arange(n), np.arange(n)] = 0
    F, b = target.factor(A, assume_a="sym", errors="status"), A[:, 0]
    for world, x in enumerate(target.solve(F, b)):
        assert_solves(A[world], x, b[world])
    assert not fetch(F.floored).any()
    np.testing.assert_array_equal(F.inertia, inertia_of(A))


@pytest.mark.parametrize("links", [100, 1000])
@pytest.mark.parametrize("ordering", ["auto", "amd"])
def test_a_taut_ropes_error_is_in_line_with_its_rcond(fast_target, links, ordering):
    mass = np.r_[np.ones(links - 1), 1000]
    K = kkt(sp.diags_array(mass), sp.eye_array(links) - sp.eye_array(links, k=-1))
    F = fast_target.factor(K.astype(np.float32), assume_a="sym", ordering=ordering)
    tension, exact = fast_target.solve(F, np.r_[mass, 0 * mass])[links:], mass[::-1].cumsum()[::-1]
    assert abs(tension / exact - 1).max() < min(np.finfo(np.float32).eps / F.rcond(), 1e-3)


def test_a_tiny_regularization_does_not_make_a_matrix_look_singular(target, rng):
    K = kkt(*jointed_chain(2, rng)).toarray()
    K = np.array([K - np.diag(np.r_[np.zeros(12), np.full(6, small)]) for small in (0, 1e-30)])
    rcond = target.factor(K, assume_a="sym").rcond()
    assert rcond[1] > rcond[0] / 2 > 1e-3


@pytest.mark.parametrize("problem", ["mixed Poisson", "Stokes"])
def test_finite_element_saddle_points(fast_target, problem, rng):
    mesh, is_mixed = elements.MeshTri().refined(3), problem == "mixed Poisson"
    flux = elements.ElementTriRT0() if is_mixed else elements.ElementVector(elements.ElementTriP2())
    u = elements.Basis(mesh, flux)
    p = u.with_element(elements.ElementTriP0())
    energy = elements.BilinearForm(
        lambda a, b, _: dot(a, b) + (0 if is_mixed else ddot(grad(a), grad(b)))
    )
    K = kkt(energy.assemble(u), elements.BilinearForm(lambda a, q, _: div(a) * q).assemble(u, p))
    F, b = fast_target.factor(K), rng.standard_normal(K.shape[0])
    assert_solves(K, fast_target.solve(F, b), b)
    assert F.inertia == (u.N, p.N)


def test_random_systems_are_never_wrong_in_silence(fast_target, dtype, rng):
    """Entries over eight decades, half of them zero: many are singular, or need pivoting."""
    A = rng.standard_normal((400, 7, 7)) * 10 ** rng.uniform(-4, 4, (400, 7, 7))
    A = np.tril(A * (rng.random(A.shape) < 0.5))
    A, b = (A + A.swapaxes(1, 2)).astype(dtype), rng.standard_normal((400, 7)).astype(dtype)
    x = fast_target.solve(fast_target.factor(A, assume_a="sym", errors="status"), b)
    refused = np.isnan(x).all(axis=1)
    assert 0 < refused.sum() < 200
    for world in np.flatnonzero(~refused):
        assert_solves(A[world], x[world], b[world])


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("uplo", [None, "L"])
def test_a_value_that_is_not_finite_fails_its_world_alone(fast_target, family, value, uplo):
    problem = make_indefinite(family, batch=4)
    row = np.diff(problem.pattern.indptr).argmax()
    near = problem.pattern.indices[problem.pattern.indptr[row]]
    problem.values[1, problem.slot(row, row)] = problem.values[2, problem.slot(row, near)] = value
    problem.values[2, problem.slot(near, row)] = value
    F = fast_target.factor(problem.matrix, assume_a="sym", errors="status", uplo=uplo)
    failed = [False, True, True, False]
    assert (fetch(F.status) != 0).tolist() == failed
    assert np.isnan(fast_target.solve(F, problem.rhs())).T.tolist() == [failed] * problem.n
    assert np.isnan(F.logdet()).tolist() == (sum(F.inertia) == 0).tolist() == failed
    with pytest.raises(bs.NonFiniteError, match="world 1"):
        fast_target.factor(problem.matrix, assume_a="sym", uplo=uplo)


def test_a_nan_in_b_spoils_only_its_column_and_raises_nothing(target):
    problem = make_indefinite("tree")
    b = problem.rhs(3)
    b[4, 1] = np.nan
    x = target.solve(target.factor(problem.matrix, assume_a="sym"), b)
    assert np.isnan(x[:, 1]).all()
    problem.assert_solved(x[:, ::2], b[:, ::2])


def test_symmetry_is_checked_where_the_diagonal_is_zero(target):
    target.factor(np.array([[0, 1], [1 + 2**-51, 0]]), assume_a="sym")
    with pytest.raises(bs.NotSymmetricError):
        target.factor(np.array([[0, 1], [1.001, 0]]), assume_a="sym")


def test_the_units_of_each_row_do_not_matter(target, dtype, rng):
    K = kkt(*jointed_chain(4, rng)).toarray()
    b, units = rng.standard_normal(36), 10 ** rng.uniform(-8, 8, 36)
    scaled = sp.csr_array((units[:, None] * K * units).astype(dtype))
    x = target.solve(target.factor(scaled, assume_a="sym"), units * b)
    assert_close((x * units).astype(dtype), np.linalg.solve(K, b), amplification=30)


def test_rcond_is_that_of_the_equilibrated_matrix(target):
    A = np.array([[1, 1], [1, 1 - 1e-5]]) * np.outer([1, 1e9], [1, 1e9])
    assert 1e-6 < target.factor(A, assume_a="sym").rcond() < 1e-5


def test_bits_depend_on_neither_threads_nor_neighbours(fast_target, family, dtype, set_threads):
    """The worlds have zero pivots in different rows, so some refine for longer than others."""
    problem = make_indefinite(family, dtype, batch=9)
    for world, row in enumerate(bs.analyze(problem.matrix).perm[:5]):
        problem.values[world, problem.slot(row, row)] = 0

    def solve(worlds, threads):
        set_threads(threads)
        A = problem.with_values(problem.values[worlds]).matrix
        F = fast_target.factor(A, assume_a="sym", errors="status")
        return fast_target.solve(F, problem.rhs(3)[worlds])

    expected, worlds = solve(np.arange(9), 1), [0, 8, 0, 7, 1, 2, 6, 0, 3]
    assert np.isfinite(expected[5:]).all()
    assert_same_bits(solve(worlds, 3), expected[worlds])


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"refine": -1}, ValueError),
        ({"refine": 1.5}, TypeError),
        ({"pivot_floor": 0.1}, ValueError),
    ],
)
def test_bad_options_are_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        bs.factor(patterns.diagonal(2), assume_a="sym", **options)


def test_a_definite_factor_has_an_inertia_too(target):
    F = target.factor(np.array([np.eye(3), -np.eye(3)]), errors="status")
    np.testing.assert_array_equal(F.inertia, [[3, 0], [0, 0]])


@pytest.mark.parametrize(
    ("name", "inertia"),
    [
        ("swopf_0000", (83, 92)),
        ("hydcar20_0000", (99, 99)),
        ("batch_0574", (48, 73)),
        ("hahn1_0004", (478, 237)),
        ("cresc100_0000", (606, 200)),
    ],
)
def test_interior_point_systems_have_their_inertia(fast_target, name, inertia):
    if not CORPUS:
        pytest.skip("needs the corpus")
    assert fast_target.factor(sp.load_npz(f"{CORPUS}/pivoting/ipm_{name}.npz")).inertia == inertia


@pytest.mark.parametrize("name", names_in("indefinite"))
def test_real_kkt_systems_have_a_small_backward_error(fast_target, rng, name):
    A = sp.load_npz(f"{CORPUS}/indefinite/{name}.npz")
    n, F = A.shape[0], fast_target.factor(A, assume_a="sym")
    b = np.c_[A @ rng.standard_normal(n), rng.standard_normal(n)]
    if "_iter" in name:
        b = np.c_[b, np.load(f"{CORPUS}/indefinite/{name}_rhs.npy")]
    assert backward_error(A, fast_target.solve(F, b), b) < 1e-14
    if n < 1000:
        assert F.inertia == inertia_of(A.toarray())


def test_wild_units_on_a_zero_diagonal_do_not_look_singular_in_a_batch(target):
    plain, units = np.array([[0, 1, 2], [1, 0, 3], [2, 3, 0.0]]), np.array([1, 1, 1e16])
    A = plain * np.outer(units, units)
    F = target.factor(np.array([A, 2 * A]), assume_a="sym", errors="status")
    x = target.solve(F, np.tile(units * (plain @ [2, 4, 6]), (2, 1)))
    assert_close(x * units, np.array([[2.0, 4, 6], [1, 2, 3]]), 10)
    assert not fetch(F.floored).any()
    assert F.inertia[1].tolist() == [2, 2]


@pytest.mark.parametrize("method", ["dense", "sparse"])
def test_a_world_in_other_units_than_the_reference_is_right_or_flagged(target, method, rng):
    plain, units = (
        np.array([[0, 1, 2], [1, 0, 3], [2, 3, 0.0]]),
        10 ** rng.uniform(-20, 20, (12, 3)),
    )
    units[:3] = [1, 1, 1], [1, 1, 1e8], [1, 1, 1e16]
    A = plain * (units[:, None] * units[..., None])
    F = target.factor(A, assume_a="sym", errors="status", method=method)
    x, passed = target.solve(F, units * (plain @ [2, 4, 6])), fetch(F.failure) == 0
    assert passed[:2].all()
    assert abs((x * units)[passed] - [2, 4, 6]).max() < 1e-6
