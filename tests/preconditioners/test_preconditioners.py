"""Each preconditioner is the operator that its name says."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from blocksolve.backends.cpu.iterative import sweeps, triangles
from tests import patterns
from tests.iterative import formulas
from tests.iterative.formulas import FORMULAS
from tests.iterative.systems import dense_of, in_blocks, make_system, precondition
from tests.oracles import assert_close, assert_same_bits
from tests.problems import random_entries
from tests.storage import FORMS
from tests.targets import fetch

# Eliminating on a grid makes fill, for ilu0 to drop.
GRID = patterns.mesh(3, 3, dofs=3)


@pytest.mark.parametrize("blocksize", [1, 3])
@pytest.mark.parametrize(("batch", "columns"), [(None, None), (None, 2), (3, None), (2, 3)])
def test_every_shape_follows_the_formula(target, kind, dtype, blocksize, batch, columns):
    system = make_system(False, dtype, batch, pattern=GRID)
    P = precondition(target, kind, system.matrix if blocksize == 1 else in_blocks(system, 3))
    r = system.rhs(columns)
    z = target.solve(P, r)
    operators = [FORMULAS[kind](A, blocksize) for A in system.dense.reshape(-1, 27, 27)]
    assert z.dtype == dtype
    assert_close(z, (operators @ r.reshape(batch or 1, 27, -1)).reshape(r.shape))
    z = target.solve(P.T, r)
    assert_close(z, (np.array(operators).mT @ r.reshape(batch or 1, 27, -1)).reshape(r.shape))
    assert_same_bits(fetch(P.status), np.zeros(batch or (), np.int32))


@pytest.mark.parametrize("blocksize", [1, 2, 17])
def test_the_pattern_need_not_be_symmetric(target, inverting_kind, blocksize, rng):
    present = np.kron(rng.random((6, 6)) < 0.4, np.ones((blocksize, blocksize)))
    A = present * rng.uniform(-1, 1, present.shape) + 4 * blocksize * np.eye(len(present))
    P = precondition(target, inverting_kind, sp.bsr_array(A, blocksize=(blocksize, blocksize)))
    r = rng.standard_normal(len(A))
    assert_close(target.solve(P, r), FORMULAS[inverting_kind](A, blocksize) @ r)
    assert_close(target.solve(P.T, r), FORMULAS[inverting_kind](A, blocksize).T @ r)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_matrix_is_read(target, inverting_kind, form):
    # A strip has no fill, so that the zeros which some forms store change nothing.
    system = make_system(symmetric=False, pattern=patterns.mesh(4, 2, dofs=3))
    P = precondition(target, inverting_kind, FORMS[form](system.scipy))
    blocksize = 2 if form in ("bsr", "unsorted bsr") else 1
    expected = FORMULAS[inverting_kind](system.dense, blocksize) @ system.rhs()
    assert_close(target.solve(P, system.rhs()), expected)


@pytest.mark.parametrize("blocksize", [1, 3])
@pytest.mark.parametrize(("uplo", "kept"), [("L", np.tril), ("U", np.triu)])
def test_uplo_reads_one_triangle(target, inverting_kind, uplo, kept, blocksize):
    A = make_system(pattern=GRID).dense
    littered = np.where(kept(np.ones(A.shape)), A, 9 * A)
    stored = sp.bsr_array(littered, blocksize=(blocksize, blocksize))
    P = precondition(target, inverting_kind, stored, uplo=uplo)
    assert_close(dense_of(target, P), FORMULAS[inverting_kind](A, blocksize))


@pytest.mark.parametrize("form", ["csr", "bsr", "unsorted csr", "unsorted bsr"])
@pytest.mark.parametrize(
    "blocksize",
    [1, 3, 5, 24, 100, [0, 1, 8, 10, 24], np.uint8([0, 23, 24])],
    ids=["scalar", "block", "ragged", "whole", "too large", "offsets", "small integers"],
)
def test_jacobi_takes_any_blocks(target, form, blocksize):
    system = make_system(symmetric=False)
    P = bs.jacobi(FORMS[form](system.scipy), blocksize, device=target.device)
    assert_close(dense_of(target, P), formulas.jacobi(system.dense, blocksize))


def test_ilu0_matches_the_matrix_on_its_pattern_and_only_there(target):
    system = make_system(symmetric=False, pattern=GRID)
    product = np.linalg.inv(dense_of(target, precondition(target, "ilu0", system.matrix)))
    stored = system.dense != 0
    assert_close(product[stored], system.dense[stored])
    assert abs(product[~stored]).max() > 1e-3


def test_stored_zeros_give_ilu0_room_for_fill(target):
    A = make_system(symmetric=False, pattern=GRID).dense
    assert_close(dense_of(target, precondition(target, "ilu0", A)), np.linalg.inv(A))


def test_ilu0_fills_a_missing_diagonal(target):
    A = np.array([[2.0, 0, 1], [0, 2, 1], [1, 1, 0]])
    assert_close(dense_of(target, precondition(target, "ilu0", sp.csr_array(A))), np.linalg.inv(A))


def test_ilu0_matches_rows_whose_order_is_poor(fast_target, rng):
    target, order = fast_target, rng.permutation(400)
    old, new = (make_system(False, seed=s, pattern=patterns.mesh(20, 20)).scipy for s in (1, 2))
    old, new = (sp.csr_array(A + sp.diags_array(A.diagonal())) for A in (old, new))
    P, r = precondition(target, "ilu0", old[order]), rng.standard_normal((400, 2))
    P = pickle.loads(pickle.dumps(P.refactor(new[order].data)))
    rows, columns = np.hstack([new.nonzero(), [order, np.arange(400)]])  # with the old diagonal
    roomy = sp.coo_array((np.append(new.data, np.zeros(400)), (rows, columns)))
    unshuffled = precondition(target, "ilu0", roomy)
    assert_close(target.solve(P, r[order]), target.solve(unshuffled, r))
    assert_close(target.solve(P.T, r), target.solve(unshuffled.T, r)[order])
    new.data[slice(*new.indptr[7:9])] = 0
    with pytest.raises(bs.SingularMatrixError) as caught:
        P.refactor(new[order].data)
    assert order[caught.value.row] == 7


def test_ilu0_keeps_the_order_of_a_saddle_point_that_it_suits(target):
    K = make_system(pattern=patterns.chain(24)).dense
    A = sp.block_array([[K, np.eye(24, 6)], [np.eye(6, 24), None]], format="csr")
    single, batch = (bs.CSR((values, A.indices, A.indptr)) for values in (A.data, A.data[None]))
    P, natural = precondition(target, "ilu0", single), precondition(target, "ilu0", batch)
    assert_same_bits(dense_of(target, P), dense_of(target, natural, 1)[0])


def test_a_positive_definite_matrix_gives_a_positive_definite_operator(target, kind):
    P = dense_of(target, precondition(target, kind, in_blocks(make_system(pattern=GRID), 3)))
    assert_close(P, P.T)
    assert np.linalg.eigvalsh(P)[0] > 0


def test_a_regular_block_is_inverted_whatever_its_units(target, inverting_kind, dtype, rng):
    blocks = np.roll(random_entries((20, 3, 3), rng) / 4 + 2 * np.eye(3), 1, axis=1)
    reach = np.finfo(dtype).maxexp // 5
    rows, columns = 2.0 ** rng.integers(-reach, reach, (2, 20, 3, 1))
    A = bs.BSR(((rows * blocks * columns.mT).astype(dtype)[:, None], [0], [0, 1]))
    inverses = dense_of(target, precondition(target, inverting_kind, A), 20)
    assert_close((columns * inverses * rows.mT).astype(dtype), np.linalg.inv(blocks))


def test_a_column_in_large_units_does_not_make_a_tiny_entry_the_pivot(
    target, inverting_kind, dtype
):
    block, units = np.array([[np.finfo(dtype).eps / 8, 1], [1, 1]]), np.array([2.0**70, 1])
    P = precondition(target, inverting_kind, bs.BSR((block * units).astype(dtype), blocksize=2))
    assert_close((units[:, None] * dense_of(target, P)).astype(dtype), np.linalg.inv(block))


def test_out_may_be_r(target, kind):
    system = make_system(symmetric=False, batch=2)
    P, r = precondition(target, kind, in_blocks(system, 3)), target.put(system.rhs(2))
    expected = fetch(P.solve(r))
    assert_same_bits(fetch(r), system.rhs(2))
    for out in target.blank(r.shape, r.dtype), r:
        assert P.solve(r, out=out) is out
        assert_same_bits(fetch(out), expected)


def test_calling_and_multiplying_mean_solving(target, kind):
    system = make_system(symmetric=False)
    P, r = precondition(target, kind, system.matrix), system.rhs()
    for z in P(r), P @ r, P.matvec(r), P.solve(r.tolist()):
        assert_same_bits(z, target.solve(P, r))
        assert not np.shares_memory(z, r)


def test_the_transpose_is_a_view_under_each_of_its_names(target, kind):
    old, new = (make_system(symmetric=False, seed=seed) for seed in (1, 2))
    P, r = precondition(target, kind, old.matrix), old.rhs()
    view, in_place = P.T, r.copy()
    view.solve(r)
    P.refactor(new.values).solve(in_place, out=in_place, transpose=True)
    for z in view @ r, P.H @ r, P.rmatvec(r), in_place:
        assert_close(z, FORMULAS[kind](new.dense, 1).T @ r)
    assert view.T is P
    assert_same_bits(view.solve(r, transpose=True), P.solve(r))


def test_a_world_depends_neither_on_its_place_nor_on_the_others(target, inverting_kind):
    first, second = (make_system(False, batch=3, seed=seed, pattern=GRID) for seed in (1, 2))
    second.values[2], second.values[1] = first.values[0], np.nan
    one, other = (
        target.solve(precondition(target, inverting_kind, A, errors="status"), np.ones((3, 27)))
        for A in (first.matrix, second.matrix)
    )
    assert_same_bits(other[2], one[0])


@pytest.mark.parametrize("batch", [None, 2])
@pytest.mark.parametrize(
    "form",
    [
        lambda system: system.matrix,
        lambda system: in_blocks(system, 3),
        lambda s: bs.quantize(s.matrix),
    ],
    ids=["CSR", "BSR", "int8"],
)
def test_the_thread_count_changes_no_bit(set_threads, monkeypatch, inverting_kind, form, batch):
    monkeypatch.setattr(sweeps, "LEAST_SHARED", 0)
    monkeypatch.setattr(triangles, "LEAST_RUN", 0)
    # Shuffling the nodes makes the levels few and wide, so that threads share each of them.
    nodes = patterns.shuffled(patterns.mesh(60, 60))
    pattern = patterns.pattern_of(sp.kron(nodes, patterns.full(3)))
    system = make_system(False, batch=batch, pattern=pattern)
    A, results = form(system), []
    for count in 1, 2, 5:
        set_threads(count)
        P, r = getattr(bs, inverting_kind)(A), system.rhs(2)
        results.append(np.concatenate([P @ r, P.T @ r, P @ r[..., :1]], axis=-1))
    for result in results[1:]:
        assert_same_bits(result, results[0])


def test_sweeps_over_wide_levels_solve_the_triangular_systems(fast_target):
    system = make_system(symmetric=False, pattern=patterns.shuffled(patterns.mesh(90, 90)))
    A, r = system.scipy, system.rhs()
    z = fast_target.solve(precondition(fast_target, "sgs", A), r)
    assert_close(sp.tril(A) @ (sp.triu(A) @ z / A.diagonal()), r)


@pytest.mark.parametrize("shape", [(0, 0), (2, 0, 0), (0, 3, 3)])
def test_an_empty_matrix_has_an_empty_preconditioner(target, kind, shape):
    P = precondition(target, kind, np.ones(shape)).refactor(np.ones(shape))
    assert target.solve(P, np.ones(shape[:-1])).shape == shape[:-1]
    assert P.status.shape == shape[:-2]


def test_one_matrix_may_be_read_by_either_triangle_in_turn(target, inverting_kind):
    system = make_system(symmetric=False)
    A, whole = in_blocks(system, 3), system.dense
    lower, upper = np.tril(whole) + np.tril(whole, -1).T, np.triu(whole) + np.triu(whole, 1).T
    for uplo, dense in ("L", lower), ("U", upper), (None, whole):
        P = precondition(target, inverting_kind, A, uplo=uplo)
        assert_close(dense_of(target, P), FORMULAS[inverting_kind](dense, 3))
