"""Multigrid as an operator, on every back end: its algebra, its inputs and its failures."""

import copy
import pickle

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp

import blocksolve as bs
from bench.problems import poisson
from bench.solids import box, cantilever, clamped, stiffness
from tests.backends.cuda.checking import capture
from tests.oracles import assert_same_bits
from tests.targets import fetch
from tests.thresholds import lowered

BEAM, POINTS = cantilever(8, 1, 1)
N = BEAM.shape[0]
TURN = np.array([[0.0, -1, 0], [0.6, 0, -0.8], [0.8, 0, 0.6]])


@pytest.fixture(autouse=True)
def _deep():
    """Small matrices get several levels."""
    with lowered(["levels"]):
        yield


def batch_of(A, values):
    return bs.CSR((np.array(values), A.indices, A.indptr))


def rigid_modes(points):
    moves = [np.broadcast_to(axis, points.shape) for axis in np.eye(3)]
    return np.reshape(moves + [np.cross(axis, points) for axis in np.eye(3)], (6, -1)).T


def turned_values():
    """Those of the beam after `TURN`, on its pattern with whole blocks."""
    blocks = BEAM.tobsr((3, 3))
    return blocks, TURN @ blocks.data @ TURN.T


@pytest.mark.parametrize("storage", [None, "int8", "int16"])
@pytest.mark.parametrize("problem", ["scalar", "solid"])
def test_the_cycle_is_symmetric_and_brings_the_spectrum_near_1(problem, storage):
    A, points = (poisson(12, 9), None) if problem == "scalar" else (BEAM, POINTS)
    P = bs.amg(bs.quantize(A, storage) if storage else A, coordinates=points)
    assert len(P.levels) >= 3
    M = P.solve(np.eye(A.shape[0]))
    assert abs(M - M.T).max() <= 1e-14 * abs(M).max()
    spectrum = scipy.linalg.eigvalsh(A @ M @ A, A.toarray())
    assert 0.2 < spectrum.min() <= spectrum.max() < 1.001


@pytest.mark.parametrize("storage", [None, "int8"])
@pytest.mark.parametrize("problem", ["scalar", "solid", "near_null"])
def test_a_gpu_computes_what_the_cpu_does(cuda_target, rng, dtype, problem, storage):
    A, modes = BEAM, {"coordinates": np.stack([POINTS, POINTS + 3])}
    if problem == "scalar":
        A, modes = poisson(7, 6) + sp.diags_array(1e9 * (np.arange(42) < 3)), {}
    elif problem == "near_null":  # with a mode that depends on the others
        modes = {"near_null": rigid_modes(POINTS)[:, [0, 1, 2, 1, 4, 5]]}
    both = batch_of(A, [A.data.astype(dtype), 3 * A.data.astype(dtype)])
    r, results = rng.standard_normal((2, A.shape[0], 2)).astype(dtype), []
    for device in "cpu", cuda_target.device:
        matrix = bs.quantize(both, storage, device=device) if storage else both
        results.append(bs.amg(matrix, device=device, **modes).solve(r))
    # Each rounds its own prolongator to float32.
    assert abs(results[1] - results[0]).max() <= 1e-4 * abs(results[0]).max()


@pytest.mark.parametrize("problem", ["scalar", "solid"])
def test_a_deep_cycle_heeds_nothing_in_out_and_may_write_over_r(target, rng, dtype, problem):
    A, points = (poisson(7, 6), None) if problem == "scalar" else (BEAM, POINTS)
    P = bs.amg(A.astype(dtype), coordinates=points, device=target.device)
    r = target.put(rng.standard_normal((A.shape[0], 2)).astype(dtype))
    expected = fetch(P.solve(r))
    assert len(P.levels) > 2
    assert np.isfinite(expected).all()
    for out in target.put(np.full(r.shape, np.nan, dtype)), r:
        assert_same_bits(fetch(P.solve(r, out=out)), expected)


def test_refactor_and_the_cycle_replay_in_a_graph(cuda_target, rng):
    (blocks, turned), put = turned_values(), cuda_target.put
    A, points = bs.BSR(blocks).to(cuda_target.device), put(POINTS)
    P = bs.amg(A, coordinates=points, errors="status")
    r, z = put(rng.standard_normal(N)), cuda_target.blank(N, np.float64)

    def step():
        P.refactor(A.data, coordinates=points).solve(r, out=z)

    step()
    graph, before = capture(cuda_target.xp, step), fetch(z)
    cuda_target.overwrite(A.data, turned)
    cuda_target.overwrite(points, POINTS @ TURN.T)
    graph.launch()
    replayed = fetch(z)
    step()
    assert_same_bits(fetch(z), replayed)
    assert not np.allclose(replayed, before, atol=0)


def test_refactor_keeps_the_aggregates_and_follows_a_body_that_turns(rng):
    (blocks, turned), r = turned_values(), rng.standard_normal((N // 3, 3))
    P = bs.amg(blocks, coordinates=POINTS)
    levels, z = P.levels, P.solve(r.ravel())
    P.refactor(turned, coordinates=POINTS @ TURN.T)
    assert P.levels == levels
    back = P.solve((r @ TURN.T).ravel()).reshape(-1, 3) @ TURN
    assert abs(back.ravel() - z).max() < 0.02 * abs(z).max()  # Lanczos starts elsewhere
    assert_same_bits(P.refactor(blocks, coordinates=POINTS).solve(r.ravel()), z)


def test_a_new_pattern_or_new_kind_of_modes_gets_new_levels(rng):
    P, r = bs.amg(poisson(N)), rng.standard_normal(N)
    assert_same_bits(P.refactor(BEAM).solve(r), bs.amg(BEAM).solve(r))
    P.refactor(BEAM.data, coordinates=POINTS)
    assert_same_bits(P.solve(r), bs.amg(BEAM, coordinates=POINTS).solve(r))


def _scrambled(A):
    A = A.tocoo()
    order = np.random.default_rng(0).permutation(2 * A.nnz) % A.nnz
    return sp.coo_array((A.data[order] / 2, (A.row[order], A.col[order])))


@pytest.mark.parametrize(
    ("form", "uplo"),
    [
        (lambda A: A.tobsr((3, 3)), None),
        (lambda A: A.tobsr((6, 6)).tocsr().tocsc(), None),
        (_scrambled, None),
        (lambda A: sp.tril(A, format="csr"), "L"),
        (lambda A: sp.triu(A).tobsr((3, 3)), "U"),
        (lambda A: (2 * sp.tril(A, -1) + sp.diags_array(A.diagonal())).tocsr(), None),
        (lambda A: A.toarray(), None),
    ],
)
def test_every_form_of_a_matrix_gives_one_cycle(target, rng, form, uplo):
    r = rng.standard_normal(N)
    expected = bs.amg(BEAM, coordinates=POINTS).solve(r)
    P = bs.amg(form(BEAM), coordinates=POINTS, uplo=uplo, device=target.device)
    assert abs(P.solve(r) - expected).max() <= 1e-4 * abs(expected).max()


def test_near_null_may_be_any_basis_of_the_modes(rng):
    r, mixed = rng.standard_normal(N), rigid_modes(POINTS) @ rng.standard_normal((6, 6))
    expected = bs.amg(BEAM, coordinates=POINTS).solve(r)
    assert abs(bs.amg(BEAM, near_null=mixed).solve(r) - expected).max() < 0.02 * abs(expected).max()


@pytest.mark.parametrize("errors", ["raise", "status"])
def test_copies_and_transposes_give_the_same_bits(target, rng, errors):
    P, r = bs.amg(BEAM, coordinates=POINTS, device=target.device, errors=errors), rng.random(N)
    z, copies = P.solve(r), [pickle.loads(pickle.dumps(P)), copy.copy(P)]
    assert_same_bits(P.T @ r, z)
    assert_same_bits(P.solve(r, transpose=True), z)
    quarter = P.refactor(4 * BEAM.data).solve(r)
    for other in copies:
        assert str(other) == str(P)
        assert_same_bits(other.solve(r), z)
        assert_same_bits(other.refactor(4 * BEAM.data).solve(r), quarter)


def test_it_prints_its_levels():
    P = bs.amg(poisson(50))
    assert P.levels[0] == (50, 148)
    assert (P.levels[1].rows, P.levels[1].entries) == (17, 49)
    assert str(P).splitlines()[3].split() == ["1", "17", "49"]


@pytest.mark.parametrize("n", [0, 1, 5])
def test_a_matrix_too_small_to_coarsen_is_factored(target, rng, n):
    A, b = np.eye(n) + 1, rng.standard_normal(n)
    P = bs.amg(A, device=target.device)
    assert len(P.levels) == min(n, 1)
    assert np.allclose(A @ P.solve(b), b, rtol=0, atol=1e-13)


def test_a_diagonal_matrix_is_inverted(target):
    d = np.arange(1.0, 20)
    P = bs.amg(sp.diags_array(d).tocsr(), device=target.device)
    assert np.allclose(P.solve(d), 1, rtol=1e-15)


def test_a_failed_world_spoils_no_other_and_is_not_the_reference(target, rng):
    bad, indefinite = BEAM.data.copy(), BEAM.copy()
    bad[BEAM.indptr[30]] = np.nan
    indefinite.setdiag(0.9 * BEAM.diagonal())
    A, r = batch_of(BEAM, [bad, BEAM.data, indefinite.data, 0 * BEAM.data]), rng.random((4, N))
    P = bs.amg(A, coordinates=POINTS, errors="status", device=target.device)
    assert fetch(P.status).tolist() == [31, 0, N, 1]
    z = P.solve(r)
    assert np.isnan(z[[0, 2, 3]]).all()
    P.refactor(np.stack([BEAM.data] * 4))
    assert not fetch(P.status).any()
    assert_same_bits(P.solve(r)[1], z[1])
    assert P.levels == bs.amg(BEAM, coordinates=POINTS).levels


def test_bad_values_raise_and_the_next_refactor_recovers(rng):
    P, r, A = bs.amg(BEAM, coordinates=POINTS), rng.random(N), BEAM.copy()
    z, A[6, 6] = P.solve(r), -1
    with pytest.raises(bs.NotPositiveDefiniteError, match="diagonal block of row 6"):
        P.refactor(A)
    with pytest.raises(bs.NotPositiveDefiniteError):
        P.solve(r)
    A[7, 7] = np.inf
    with pytest.raises(bs.NonFiniteError):
        P.refactor(A)
    assert_same_bits(P.refactor(BEAM).solve(r), z)


@pytest.mark.parametrize(
    ("modes", "message"),
    [
        ({"coordinates": POINTS[1:]}, f"each of the matrix's {N} rows"),
        ({"coordinates": POINTS.T}, r"shape \(nodes, 2\) or \(nodes, 3\)"),
        ({"coordinates": POINTS.ravel()}, "must have shape"),
        ({"coordinates": POINTS[None]}, "must have shape"),
        ({"coordinates": np.where(POINTS == 2, np.nan, POINTS)}, "NaN or an infinity, in row 4"),
        ({"coordinates": 0 * POINTS}, "at one point"),
        ({"coordinates": POINTS, "near_null": np.ones(N)}, "not both"),
        ({"near_null": np.ones((2, N))}, rf"shape \({N}, k\)"),
        ({"near_null": np.ones((N, 17))}, "from 1 to 16"),
        ({"near_null": np.zeros(N)}, "all zeros"),
    ],
)
def test_bad_modes_are_refused_and_cost_nothing(rng, modes, message):
    with pytest.raises(ValueError, match=message):
        bs.amg(BEAM, **modes)
    P, r = bs.amg(BEAM, coordinates=POINTS), rng.random(N)
    z = P.solve(r)
    with pytest.raises(ValueError, match=message):
        P.refactor(2 * BEAM, **modes)
    with pytest.raises(ValueError, match="values must have shape"):
        P.refactor(BEAM.data[1:], coordinates=POINTS[::-1])
    assert_same_bits(P.solve(r), z)
    assert_same_bits(P.refactor(BEAM).solve(r), z)


def test_it_needs_exact_values():
    with pytest.raises(ValueError, match="keep_exact=True"):
        bs.amg(bs.quantize(BEAM, keep_exact=False))
    with pytest.raises(TypeError, match="amg needs a stored matrix"):
        bs.amg(bs.ContactMatrix(np.eye(3), bs.Jacobian(np.ones((1, 3))), np.ones(1)))


def test_a_free_body_is_solved_on_every_back_end(target, rng, dtype):
    points, cells = box(5, 1, 1)
    A, rtol = stiffness(points, cells).astype(dtype), np.sqrt(np.finfo(dtype).eps)
    P = bs.amg(A, coordinates=points, device=target.device)
    b = rng.standard_normal(A.shape[0]).astype(dtype)
    options = {"null_space": rigid_modes(points), "device": target.device, "maxiter": 15}
    assert bs.cg(A, b, M=P, rtol=rtol, **options).converged


def iterations(A, **modes):
    result = bs.cg(A, np.sin(np.arange(A.shape[0])), M=bs.amg(A, **modes), rtol=1e-6, maxiter=99)
    assert result.converged
    return result.iterations


@pytest.mark.parametrize("side", [20, 64])
def test_stretched_bilinear_cells_with_free_sides(side):
    ends = np.r_[0.5, np.ones(side - 2), 0.5]
    K, M = (
        sp.diags_array([beside, own * ends, beside], offsets=[-1, 0, 1], shape=(side, side))
        for beside, own in ((-1.0, 2), (1 / 6, 2 / 3))
    )
    A = sp.csr_array(sp.kron(K, M) + 1e4 * sp.kron(M, K))[side:][:, side:]
    assert iterations(A) <= 30


def test_a_solid_of_long_cells():
    points, cells = box(8, 8, 8)
    points *= [1, 1, 10]
    A, free = clamped(stiffness(points, cells), points, points[:, 0] == 0)
    assert iterations(A, coordinates=free) <= 20


def test_a_node_that_is_tied_to_all_does_not_fill_the_coarse_levels():
    ties = sp.csr_array(np.full((3600, 1), -1e-3))
    A = sp.block_array([[poisson(60, 60) + 1e-3 * sp.eye_array(3600), ties], [ties.T, [[4.6]]]])
    assert sum(level.entries for level in bs.amg(A.tocsr()).levels) < 1.5 * A.nnz
    assert iterations(A.tocsr()) <= 15
