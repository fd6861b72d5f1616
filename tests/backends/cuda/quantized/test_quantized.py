"""Quantizing on the device, and the quantized product, against the CPU's."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from blocksolve.backends.protocols.iterative import SAMPLED_ROWS, Matvec
from tests.backends.cuda.kernel_pairs import (
    UNTOUCHED,
    block_matrix,
    chain,
    on_both,
    put,
    scattered,
    some_gates,
)
from tests.oracles import assert_close, assert_same_bits, tolerance


def check_quantizing(target, A, storage):
    """Return which worlds are not symmetric."""

    def run(backend):
        Q = bs.quantize(A, storage, blocksize=A.data.shape[-1], device=backend.name)
        return Q._packing._contents()

    ours, cpu = on_both(target, run)
    for array, expected in zip(ours[:-1], cpu[:-1], strict=True):
        assert_same_bits(array, expected)
    np.testing.assert_allclose(ours[-1], cpu[-1], rtol=tolerance(np.float64))
    return ours[-2].tolist()


@pytest.mark.parametrize(("size", "count"), [(1, 129), (3, 33), (5, 17), (16, 5)])
def test_the_integers_and_units_are_those_of_the_cpu(cuda_target, dtype, rng, size, count):
    # Each size meets both storages, and so does each type.
    storage = "int8" if (size < 5) == (dtype == np.float32) else "int16"
    A = block_matrix(rng, scattered(rng, count, 2), size, dtype, worlds=2, symmetric=True)
    scaling = 10 ** rng.uniform(-3, 3, size)
    A.data[0] *= np.outer(scaling, scaling)
    A.data[1] *= scaling * rng.uniform(1, 2, A.data[1].shape)
    assert check_quantizing(cuda_target, A, storage) == [0, 1]


def test_a_long_matrix_is_sampled_and_one_odd_entry_is_found(cuda_target, rng):
    A = block_matrix(rng, chain(SAMPLED_ROWS + 9), 2, "float64", worlds=2, symmetric=True)
    A.data[1, -2, 1, 0] += 1e-9
    assert check_quantizing(cuda_target, A, "int8") == [0, 1]


def test_a_block_with_no_mirror_may_be_rounding_noise(cuda_target, rng):
    data = np.array([[np.eye(2), np.full((2, 2), corner), np.eye(2)] for corner in (1e-17, 0.5)])
    assert check_quantizing(cuda_target, bs.BSR((data, [0, 1, 1], [0, 2, 3])), "int8") == [0, 1]


def check_product(target, A, storage, x, gate=None, b=None):
    def run(backend):
        Q = bs.quantize(A, storage, blocksize=A.data.shape[-1], device="cpu")
        y = put(backend, np.full_like(x, UNTOUCHED))
        matvec = backend.upload(Matvec(x, None, x.shape[0], x.shape[2], gate, b))._replace(y=y)
        rows, packed = backend.upload((Q._packing.blocked.rows, Q._packing.packed))
        backend.iterative.multiplier(rows, rough=False)(packed, matvec)
        return [y]

    (ours,), (cpu,) = on_both(target, run)
    np.testing.assert_array_equal(ours == UNTOUCHED, cpu == UNTOUCHED)
    assert_close(ours[cpu != UNTOUCHED], cpu[cpu != UNTOUCHED])
    return ours


@pytest.mark.parametrize(
    ("storage", "size", "count"),
    [
        ("int8", 1, 129),
        ("int8", 3, 43),
        ("int8", 4, 32),
        ("int8", 5, 24),
        ("int8", 16, 9),
        ("int16", 5, 26),
    ],
)
def test_tiles_run_on_from_world_to_world(cuda_target, dtype, rng, storage, size, count):
    A = block_matrix(rng, scattered(rng, count, 2), size, dtype, worlds=3)
    x, b = rng.standard_normal((2, 3, count * size, 2)).astype(dtype)
    check_product(cuda_target, A, storage, x[..., :1].copy())
    check_product(cuda_target, A, storage, x, some_gates(6))
    check_product(cuda_target, A, storage, x, some_gates(6), b)


def test_a_row_is_summed_alike_wherever_windows_cut_it(cuda_target, rng):
    hub = sp.coo_array((np.ones(110), (np.full(110, 7), np.arange(110))), (110, 110))
    A, x = block_matrix(rng, hub, 5, "float32", worlds=3), rng.random((3, 550, 1), np.float32)
    moved = check_product(
        cuda_target, A.with_values(np.roll(A.data, 1, 0)), "int8", np.roll(x, 1, 0)
    )
    assert_same_bits(moved, np.roll(check_product(cuda_target, A, "int8", x), 1, 0))


@pytest.mark.parametrize("graph", [sp.eye_array(9), chain(480)], ids=["no records", "turns"])
def test_a_gated_grid_takes_turns_over_tiles(cuda_target, rng, graph):
    A = block_matrix(rng, graph, 5, "float32", worlds=1)
    gates = np.resize([2.0, *[0.0] * 7], 17)
    check_product(cuda_target, A, "int8", rng.random((1, A.shape[0], 17), np.float32), gates)
