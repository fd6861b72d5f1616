"""The executor's counts of sectors and bank conflicts, and the main kernels' budgets of them."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from bench.gpu import counts
from blocksolve.analysis.symbolic.groups import build_dense
from blocksolve.backends.cuda import open_backend
from blocksolve.backends.cuda.direct.packed.dense import find_spacing
from blocksolve.backends.protocols.iterative import Matvec
from tests import patterns
from tests.backends.cuda.kernel_pairs import block_matrix, scattered
from tests.cuda_host import Traffic
from tests.problems import make_problem

MOST_BYTES, MOST_WAYS = 1.3, 2
# The steps that touch each entry of a factor once, on its way into or out of the inner loops.
MOVES = {
    "gather_values",
    "keep_diagonal",
    "load_tiles",
    "store_tiles",
    "finish_column",
    "fetch_blocks",
}


@pytest.fixture
def count(machine, host_device, samples):
    def launch(instance, *arguments):
        machine.traffic = Traffic()
        host_device.kernel(samples / "traffic.cu", instance)(*arguments)
        host_device.synchronize()
        return machine.traffic

    return launch


@pytest.mark.parametrize(
    ("grid", "block", "first", "stride", "lanes", "rounds", "expected"),
    [
        (1, 32, 0, 1, 32, 1, (1, 4, 4)),  # coalesced
        (1, 32, 1, 1, 32, 1, (1, 5, 5)),  # misaligned
        (1, 32, 0, 0, 32, 1, (1, 1, 1)),  # broadcast
        (1, 32, 0, 8, 32, 1, (1, 32, 32)),
        (1, 32, 0, 1, 9, 1, (1, 2, 2)),  # idle lanes ask for nothing
        (1, 32, 0, 3, 32, 3, (3, 36, 12)),  # a block keeps what it has read,
        (1, 64, 0, 0, 64, 1, (2, 2, 1)),  # for all its warps,
        (3, 32, 0, 1, 32, 1, (3, 12, 12)),  # but not for other blocks
    ],
)
def test_sectors(count, host_device, machine, grid, block, first, stride, lanes, rounds, expected):
    arrays = (
        host_device.upload(np.zeros(256, np.float32)),
        host_device.upload(np.zeros(96, np.float32)),
    )
    for machine.order in "forward", "shuffled":
        traffic = count("read_strided", grid, block, *arrays, first, stride, lanes, rounds)
        (site,) = traffic.of("input")
        assert (site.requests, site.sectors, site.moved) == expected
        assert traffic.of("output").moved_bytes == grid * -(-lanes // 8) * 32
    assert site.line.endswith(":9")
    assert site.functions == ["read_strided"]


def test_a_barrier_parts_requests_and_every_store_is_moved(count, host_device):
    (site,) = count("write_in_halves", 1, 32, host_device.upload(np.zeros(32, np.float32)))
    assert (site.writes, site.requests, site.sectors, site.moved) == (True, 2, 8, 8)


@pytest.mark.parametrize(
    ("name", "phases", "ways_by_stride"),
    [
        ("unsigned char", 1, {1: 1, 4: 1, 8: 2}),
        ("float", 1, {0: 1, 1: 1, 2: 2, 3: 1, 8: 8, 32: 32, 33: 1}),
        ("double", 2, {1: 1, 2: 2, 16: 16, 17: 1}),
        ("float4", 4, {1: 1, 2: 2, 3: 1, 8: 8}),
    ],
)
def test_bank_conflicts(count, host_device, name, phases, ways_by_stride):
    for stride, ways in ways_by_stride.items():
        traffic = count(
            f"read_shared<{name}>", 1, 32, host_device.upload(np.zeros(32, np.float32)), stride
        )
        (site,) = (site for site in traffic.of(None) if not site.writes)
        assert (site.requests, site.passes, site.worst) == (phases, phases * ways, ways)


@pytest.mark.parametrize("name", counts.WORLDS)
def test_a_batched_factor_keeps_its_budget(name, dtype):
    traffic, _ = count = counts.factor_solve(name, dtype.type)
    assert 1 <= count.moved <= MOST_BYTES
    crowded = [site for site in traffic if site.worst > MOST_WAYS]
    assert [site.line for site in crowded if not MOVES & {*site.functions}] == []
    assert 1 <= traffic.mean_conflict <= 1.15


@pytest.mark.parametrize("size", [3, 5])
def test_a_block_product_keeps_its_budget(size, dtype):
    count = counts.product(size, False, dtype.type)
    assert 1 <= count.moved <= MOST_BYTES
    assert not count.traffic.of(None)


@pytest.mark.parametrize("size", [3, 5])
def test_an_int8_product_keeps_its_budget(size, dtype):
    count = counts.product(size, True, dtype.type)
    assert 1 <= count.moved <= MOST_BYTES
    assert count.asked < 3 or (size, dtype) != (5, np.float32)
    assert 1 <= count.traffic.worst_conflict <= MOST_WAYS
    assert 1 <= count.traffic.mean_conflict <= 1.15


@pytest.mark.parametrize("size", [3, 4, 5])
def test_no_lengths_of_rows_crowd_a_bank_in_an_int8_product(machine, rng, size):
    cliques = sp.block_diag([np.ones((length + 1, length + 1)) for length in (8, 16, 32)])
    graph = sp.block_diag([cliques, scattered(rng, 40, 4)])
    Q = bs.quantize(block_matrix(rng, graph, size, "float32", 1), device="cpu")
    backend, x = open_backend(0), np.ones((1, Q.shape[0], 1), np.float32)
    rows, packed, matvec = backend.upload(
        (Q._packing.blocked.rows, Q._packing.packed, Matvec(x, x, 1, 1))
    )
    machine.traffic = Traffic()
    backend.iterative.multiplier(rows, rough=False)(packed, matvec)
    backend.device.synchronize()
    assert 1 <= machine.traffic.worst_conflict <= MOST_WAYS


def test_which_triangles_need_no_tables(cuda_target):
    full = make_problem(patterns.side_by_side(patterns.full(9), patterns.full(4)))
    shuffled = make_problem(patterns.shuffled(full.pattern))
    for problem, A, uplo, pitches in (
        (full, full.scipy, None, {4, 9}),
        (full, sp.tril(full.scipy, format="csr"), "L", {0}),
        (full, sp.triu(full.scipy, format="csc"), "U", {0}),
        (full, sp.triu(full.scipy, format="csr"), "U", set()),
        (shuffled, shuffled.scipy, None, set()),
    ):
        F, b = bs.factor(A, uplo=uplo, device=cuda_target.device), problem.rhs()
        first, pitch = find_spacing(build_dense(F.plan._data.symbolic).groups)
        assert set(pitch[first >= 0]) == pitches
        problem.assert_solved(F.solve(b), b)
