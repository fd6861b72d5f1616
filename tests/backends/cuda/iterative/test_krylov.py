"""Sweeps over vectors, scalar programs and gated products, against the CPU's."""

import numpy as np
import pytest

import blocksolve as bs
from blocksolve.analysis.storage.conversion import product_tables
from blocksolve.backends.cuda.iterative.krylov import CHUNK_ROWS
from blocksolve.backends.protocols.iterative import (
    Matvec,
    Op,
    Program,
    RowScaling,
    Space,
    VectorPass,
)
from blocksolve.matrix.input.indices import coo_pattern
from blocksolve.matrix.operators import empty_scaling
from tests.backends.cuda.kernel_pairs import (
    UNTOUCHED,
    block_matrix,
    chain,
    dense_stack,
    on_both,
    put,
    scattered,
    some_gates,
)
from tests.oracles import assert_close, assert_same_bits, tolerance

# Vector 0 becomes a sum of itself and vector 1. Vector 2 is NaN, and has a weight of 0.
# Two of the dots weigh their rows by registers 1 and 2.
SWEEP = VectorPass(
    0,
    0,
    np.array([[1, 0], [3, 2], [2, 1]], np.int32),
    np.array([[0, 0, -1], [0, 1, 1], [1, -1, 1]], np.int32),
)
TOTALS = Program(np.array([[Op.TOTAL, 4, 0, 0, 3]], np.int32), np.empty(0))


def sweep_and_total(backend, vectors, registers):
    chunks = -(-vectors.shape[2] // backend.iterative.chunk_rows)
    partials = np.zeros((3, registers.shape[1], chunks))
    scaling = RowScaling(
        2 * vectors[1, :, :, 0].astype(float) ** 2, np.zeros((len(vectors[0]), 2, 1))
    )
    arrays = (put(backend, array) for array in (vectors, registers, partials))
    space = Space(*arrays, backend.upload(scaling))
    backend.iterative.run_pass(backend.upload(SWEEP), space)
    backend.iterative.compute(backend.upload(TOTALS), space)
    return space[:2]


def sweep_input(rng, dtype, worlds, n, columns):
    vectors = rng.uniform(0.5, 1, (3, worlds, n, columns)).astype(dtype)
    registers = rng.uniform(0.5, 1, (7, worlds * columns))
    vectors[2], registers[0], registers[3] = np.nan, some_gates(worlds * columns), 0
    return vectors, registers


@pytest.mark.parametrize(
    "shape",
    [
        *((3, n, 1) for n in (1, 31, 33, 256, 257, CHUNK_ROWS, CHUNK_ROWS + 1)),
        (35, 27, 1),
        (1, 33 * CHUNK_ROWS + 5, 1),
        (2, 5, 3),
        (2, CHUNK_ROWS + 3, 3),
        (2, 40, 33),
    ],
    ids=str,
)
def test_a_sweep_combines_and_sums_the_open_systems(cuda_target, dtype, rng, shape):
    vectors, registers = sweep_input(rng, dtype, *shape)
    ours, cpu = on_both(cuda_target, lambda on: sweep_and_total(on, vectors, registers))
    np.testing.assert_allclose(ours[0], cpu[0], rtol=tolerance(dtype))
    np.testing.assert_allclose(ours[1], cpu[1], rtol=tolerance(dtype))


@pytest.mark.parametrize("n", [27, CHUNK_ROWS + 9])
def test_a_sum_does_not_depend_on_the_place_in_the_batch(cuda_target, rng, n):
    vectors, registers = sweep_input(rng, "float64", 10, n, 1)
    moved = [np.roll(array, 3, axis=1) for array in (vectors, registers)]
    here, _ = on_both(cuda_target, lambda on: sweep_and_total(on, vectors, registers))
    there, _ = on_both(cuda_target, lambda on: sweep_and_total(on, *moved))
    for array, expected in zip(there, here, strict=True):
        assert_same_bits(array, np.roll(expected, 3, axis=1))


@pytest.mark.parametrize("chunks", [1, 3, 40])
def test_every_instruction_gives_the_bits_of_the_cpu(cuda_target, rng, chunks):
    edges = [0, -0.5, 1, 3, 5e-324, 1e-305, 1.7e308, np.inf, np.nan]
    a, b = np.array(np.meshgrid(edges, edges)).reshape(2, -1)
    # Small integers make sums exact, in any order and with fused multiply-adds or without.
    registers = rng.integers(-3, 4, (40, len(a))).astype(float)
    partials = rng.integers(-9, 9, (3, len(a), chunks)).astype(float)
    registers[:2] = a, b
    scaling = RowScaling(None, rng.uniform(size=(len(a) // 3, 2, 45)))
    scalar = [(op, 20 + op, 0, 1, 2) for op in Op if Op.ADD <= op <= Op.NORMALIZER]
    ranged = [(Op.TOTAL, 3, 1, 0, 2), (Op.AXPY, 5, 3, 9, 2), (Op.ROTATE, 4, 10, 14, 3)]
    code = np.array(
        [(Op.CONSTANT, 2, 1, 0, 0), *scalar, *ranged, (Op.EXTREME, 39, 1, 0, 0)], np.int32
    )

    def run(backend):
        space = Space(
            None, put(backend, registers), put(backend, partials), backend.upload(scaling)
        )
        backend.iterative.compute(backend.upload(Program(code, np.array([1.0, 7.0]))), space)
        return [space.registers]

    np.testing.assert_array_equal(*on_both(cuda_target, run))


def gated_product(target, A, x, gate, b):
    def run(backend):
        y = put(backend, np.full_like(x, UNTOUCHED))
        rows = backend.upload(product_tables(A._stored.pattern, False))
        matvec = backend.upload(Matvec(x, None, x.shape[0], x.shape[2], gate, b))._replace(y=y)
        backend.iterative.product(rows, put(backend, A.data), matvec)
        return [y]

    (ours,), (cpu,) = on_both(target, run)
    return ours, cpu


@pytest.mark.parametrize(("size", "columns"), [(1, 1), (1, 2), (3, 1), (7, 2)])
def test_a_product_skips_shut_systems_and_sums_residuals_in_float64(
    cuda_target, dtype, rng, size, columns
):
    A = block_matrix(rng, scattered(rng, 43, 4), size, dtype, worlds=3)
    x, gate = rng.standard_normal((3, 43 * size, columns)).astype(dtype), some_gates(3 * columns)
    dense, scale = dense_stack(A), gate.reshape(3, 1, columns)
    shut = np.broadcast_to(scale == 0, x.shape)

    ours, cpu = gated_product(cuda_target, A, x, gate, None)
    assert np.all(ours[shut] == UNTOUCHED)
    assert_close(ours[~shut], cpu[~shut])

    b = (dense @ x).astype(dtype)  # so the residual is one rounding error
    ours, _ = gated_product(cuda_target, A, x, gate, b)
    exact = scale * (b - dense @ x)
    allowed = tolerance(dtype) * abs(exact) + tolerance(np.float64) * scale * (abs(dense) @ abs(x))
    assert np.all(np.where(shut, ours == UNTOUCHED, abs(ours - exact) <= allowed))


@pytest.mark.parametrize("size", [1, 3])
def test_a_gated_grid_takes_turns_over_a_long_vector(cuda_target, rng, size):
    A = block_matrix(rng, chain(33_000 // size), size, "float64", worlds=1)
    x = rng.standard_normal((1, 33_000, 1))
    assert_close(*gated_product(cuda_target, A, x, np.ones(1), None))
    assert np.all(gated_product(cuda_target, A, x, np.zeros(1), None)[0] == UNTOUCHED)


def test_a_subnormal_right_hand_side_is_not_taken_for_zero(cuda_target, rng):
    A = block_matrix(rng, chain(9), 1, "float32", worlds=1)
    b = np.full((1, 9), 1e-39, np.float32)
    result = bs.gmres(A, b, rtol=1e-3, device=cuda_target.device)
    residual = b[0] - dense_stack(A)[0] @ result.x[0]
    assert result.converged.all()
    assert np.linalg.norm(residual) <= 1e-3 * np.linalg.norm(b.astype(np.float64))


@pytest.mark.parametrize(("size", "count"), [(1, 1), (1, 75), (3, 25), (9, 5), (0, 40)])
def test_rows_are_weighed_by_their_largest_entries(cuda_target, dtype, rng, size, count):
    A = block_matrix(rng, scattered(rng, count, 9), max(size, 1), dtype, worlds=3)
    dense = dense_stack(A)
    dense[1, 0, 0], dense[2, -1] = 2.0**40, 0
    if size:
        blocks = dense.reshape(3, count, size, count, size).swapaxes(2, 3)
        values = blocks[:, np.repeat(np.arange(count), np.diff(A.indptr)), A.indices]
        pattern = A._stored.pattern
    else:  # each entry as two that partly cancel
        rows, columns = np.tile(dense[0].nonzero(), 2)
        values = dense[:, rows, columns] * np.repeat([2, -1], len(rows) // 2)
        pattern = coo_pattern(rows, columns, A.shape)

    def run(backend):
        scaling, tables = empty_scaling(backend, 3, A.shape[0]), product_tables(pattern, False)
        backend.iterative.scale_rows(
            backend.upload(tables), put(backend, values.astype(dtype)), scaling
        )
        return scaling

    largest = abs(dense).max(axis=2)
    expected = np.divide(1, largest, out=np.zeros_like(largest), where=largest > 0)
    for weights, extremes in on_both(cuda_target, run):
        assert_same_bits(weights, expected)
        assert_same_bits(extremes[:, 0].max(axis=1), expected.max(axis=1))
        assert extremes[1, 1].max() == 2.0**40 > extremes[0, 1].max()
