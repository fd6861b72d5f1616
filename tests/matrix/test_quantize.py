"""What a quantized matrix keeps of the exact one."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from bench.problems import euler, springs
from tests import patterns
from tests.iterative.formulas import split
from tests.iterative.systems import assert_rough_product, dense_of, in_blocks, make_system
from tests.oracles import assert_close, assert_product, assert_same_bits, tolerance
from tests.storage import FORMS

# Each size is compiled apart. These fill a vector exactly, leave lanes idle, and need several.
BLOCK_SIZES = [1, 2, 3, 5, 8, 11, 16]


def quantized_entries(target, A, *arguments, **options):
    Q = bs.quantize(A, *arguments, device=target.device, **options)
    return dense_of(target, Q, Q.batch)


def off_diagonal(A, size):
    return A - split(A, size)[1]


def block_row_sums(A, size):
    return A.reshape(-1, size, len(A) // size, size).sum(axis=2)


def relative_error(entries, A):
    return np.linalg.norm(entries - A, axis=(-2, -1)) / np.linalg.norm(A, axis=(-2, -1))


def assert_quantizes(target, system, size, storage):
    Q, A = bs.quantize(in_blocks(system, size), storage, device=target.device), system.dense
    assert (Q.shape, Q.batch, Q.blocksize) == (A.shape, None, size)
    assert (Q.dtype, Q.device) == (system.values.dtype, target.device)
    entries = dense_of(target, Q)
    assert 0 < abs(off_diagonal(entries - A, size)).max() < 2 * abs(A).max() / np.iinfo(storage).max
    assert not entries[A == 0].any()
    assert_close(block_row_sums(entries, size), block_row_sums(A, size))
    assert Q.error == pytest.approx(relative_error(entries, A), abs=tolerance(Q.dtype))
    check = assert_rough_product if storage == "int8" else assert_product
    check(target.multiply(Q, system.rhs()), entries, system.rhs())


@pytest.mark.parametrize("size", BLOCK_SIZES)
def test_any_block_size_is_rounded_and_keeps_its_row_sums(target, size):
    system = make_system(symmetric=False, pattern=patterns.mesh(3, dofs=size))
    assert_quantizes(target, system, size, "int8")


@pytest.mark.parametrize("storage", ["int8", "int16"])
def test_so_is_any_type_and_storage(target, dtype, storage):
    assert_quantizes(target, make_system(False, dtype), 3, storage)


@pytest.mark.parametrize("storage", ["int8", "int16"])
def test_an_entry_has_no_more_bits_than_its_integer(target, storage):
    entries = quantized_entries(target, make_system(symmetric=False).matrix, storage)
    integers = np.frexp(off_diagonal(entries, 3))[0] * (np.iinfo(storage).max + 1)
    assert np.array_equal(integers, np.rint(integers))
    assert np.any(integers % 2)


def test_each_block_has_its_own_scale(target, rng):
    A = make_system(symmetric=False).scipy.tobsr((3, 3))
    A.data = rng.uniform(0.5, 1, A.data.shape) * 10.0 ** rng.integers(-9, 9, (len(A.data), 1, 1))
    entries = quantized_entries(target, A)
    np.testing.assert_allclose(off_diagonal(entries, 3), off_diagonal(A.toarray(), 3), rtol=4 / 127)


def test_an_entry_just_under_a_power_of_two_does_not_overflow(target):
    couplings = np.outer([1, -1], 1 - np.linspace(0, 0.01, 21)).ravel()
    A = np.array([[[4, c], [0, 4]] for c in couplings])
    entries = quantized_entries(target, A, blocksize=1)
    np.testing.assert_allclose(entries[:, 0, 1], couplings, rtol=1 / 127)


def test_a_matrix_that_fits_is_kept_exactly(target):
    for A in (
        np.eye(6) - 3 * np.eye(6, k=3),
        sp.block_diag([np.full((3, 3), 0.1)] * 2).toarray(),
        np.zeros((6, 6)),
    ):
        Q = bs.quantize(A, blocksize=3, device=target.device)
        assert np.array_equal(dense_of(target, Q), A)
        assert Q.error == 0


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_matrix_gives_the_same_entries(target, form):
    A = make_system(symmetric=False).scipy
    stored = FORMS[form](A)
    assert_close(quantized_entries(target, stored, blocksize=3), quantized_entries(target, A))


@pytest.mark.parametrize(
    ("A", "size"),
    [
        (springs(3, 3), 3),
        (euler((2, 2, 2)).tocsr(), 5),
        (patterns.chain(30), 1),
        (patterns.mesh(4, dofs=3).tobsr((2, 2)), 2),
        (patterns.mesh(3, dofs=22).tobsr((22, 22)), 11),
    ],
    ids=["cloth", "flow", "chain", "its own", "a divisor of its own"],
)
def test_the_block_size_is_found(A, size):
    assert bs.quantize(A).blocksize == size


@pytest.mark.parametrize("units", [[1, 1, 1], [1, 1e3, 1e-2]])
def test_a_symmetric_matrix_stays_symmetric(target, dtype, units):
    system, units = make_system(), np.tile(units, 8)
    A = (system.dense * np.outer(units, units)).astype(dtype)
    whole = quantized_entries(target, A, blocksize=3)
    assert_same_bits(whole, whole.T)
    for uplo, triangle in ("L", sp.tril), ("U", sp.triu):
        assert_same_bits(quantized_entries(target, triangle(A), blocksize=3, uplo=uplo), whole)


def test_it_keeps_the_symmetric_part_of_its_row_sums(target):
    system = make_system()
    lost = block_row_sums(quantized_entries(target, system.matrix) - system.dense, 3)
    assert abs(lost + lost.mT).max() < tolerance(np.float64)


def test_mirrors_that_differ_by_rounding_are_rounded_alike(target):
    A = make_system().dense
    tie = 100.5 / 128  # between two integers, on the scale that it sets
    A[4, 1], A[1, 4] = np.nextafter(tie, 0), np.nextafter(tie, 1)
    A[23, 0] = 1e-17
    entries = quantized_entries(target, sp.csr_array(A), blocksize=3)
    assert_same_bits(entries, entries.T)


def test_so_are_those_of_a_row_with_no_diagonal_entry(target):
    tie = 100.5 / 128
    A = np.array([[2, np.nextafter(tie, 0)], [np.nextafter(tie, 1), 0]])
    entries = quantized_entries(target, A, blocksize=1)
    assert_same_bits(entries, entries.T)


def test_each_world_is_quantized_by_itself(target):
    worlds = [
        make_system(symmetric, seed=seed) for seed, symmetric in enumerate([True, False, True])
    ]
    worlds[2] = worlds[2].with_values(1e30 * worlds[2].values)
    batch = worlds[0].with_values(np.array([world.values for world in worlds]))
    Q = bs.quantize(batch.matrix, device=target.device)
    entries = dense_of(target, Q, 3)
    assert_same_bits(entries, np.array([quantized_entries(target, w.matrix) for w in worlds]))
    assert [np.array_equal(A, A.T) for A in entries] == [True, False, True]
    assert_close(Q.error, relative_error(entries, batch.dense), 100)
    assert_rough_product(target.multiply(Q, batch.rhs()), entries, batch.rhs())


@pytest.mark.parametrize("symmetric", [True, False])
def test_units_that_are_powers_of_two_change_no_bit(target, symmetric):
    A, columns = make_system(symmetric).dense, np.tile(2.0 ** np.array([-9, 0, 17]), 8)
    units = np.outer(columns if symmetric else 1 / columns, columns)
    plain, scaled = (quantized_entries(target, M, blocksize=3) for M in (A, A * units))
    assert_same_bits(scaled / units, plain)


def test_other_units_change_the_error_little(target):
    A, units = euler((2, 2, 2)).toarray(), np.tile([1.2, 400, 400, 400, 1.4e5], 8)
    units = np.divide.outer(units, units)
    plain, scaled = (quantized_entries(target, M, blocksize=5) for M in (A, A * units))
    assert relative_error(scaled / units, A) < 2 * relative_error(plain, A)


@pytest.mark.parametrize("side", [-0.85, 0.98])
def test_a_matrix_near_the_end_of_the_range_is_quantized_alike(target, dtype, side):
    A, unit = make_system(False, dtype).scipy, 2.0 ** int(side * np.finfo(dtype).maxexp)
    plain, scaled = (bs.quantize(M, device=target.device) for M in (A, A * dtype.type(unit)))
    assert scaled.error == pytest.approx(plain.error, rel=tolerance(dtype))
    assert_close(dense_of(target, scaled) / unit, dense_of(target, plain))


@pytest.mark.parametrize("storage", ["int8", "int16"])
def test_nbytes_counts_integers_scales_diagonal_blocks_and_indices(storage):
    A = make_system(pattern=patterns.mesh(12, 12, dofs=3)).scipy.tobsr((3, 3))
    blocks, rows = len(A.indices), 144
    needed = (
        (blocks - rows) * (9 + 3) * np.dtype(storage).itemsize + rows * 9 * 8 + 4 * (blocks + rows)
    )
    assert needed <= bs.quantize(A, storage).nbytes <= 1.05 * needed


def test_a_large_flow_takes_a_quarter_of_the_bytes():
    A = euler((20, 20, 20))
    assert bs.quantize(A).nbytes <= bs.BSR(A).nbytes / 4
