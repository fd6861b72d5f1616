"""The kernels that are compiled for one pattern or size do all that the general ones do."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from bench import problems, robots
from bench.accuracy import solution_check
from bench.gpu import counts
from blocksolve.backends.cuda.direct.packed import part
from tests.oracles import assert_same_bits
from tests.targets import fetch

WORLDS = 19  # with two trees in each, a pack and a part of one


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch, empty_cache):
    monkeypatch.setattr(part, "FEWEST_SPECIALISED_BLOCKS", 0)


def scene(dtype):
    """Two robots, a ring, whose factor has fill, and a dense block."""
    robot = sp.coo_array(
        robots.random_inertia([-1, 0, 1, 2, 1, 4, 5, 0, 7, 8, 0, 10, 11, 12], 1).dense()[0]
    )
    ring = sp.diags_array([-1.0, -1, 3, -1, -1], offsets=[-39, -1, 0, 1, 39], shape=(40, 40))
    A = sp.block_diag([robot, robot, ring, problems.dense_batch(1, 35)[0]], format="csr")
    scales = 2.0 ** np.arange(WORLDS)[:, None]
    return A, bs.CSR(((scales * A.data).astype(dtype), A.indices, A.indptr)), scales


def test_every_step(cuda_target, dtype):
    one, A, scales = scene(dtype)
    F, B = cuda_target.factor(A), problems.vectors(WORLDS, one.shape[0], 2, dtype=dtype)
    X, b = F.solve(B), np.ascontiguousarray(B[..., 0])
    solution_check(one, np.hstack(list(B)))(np.hstack(list(X * scales[..., None])))
    x = F.factor_solve(A.data, b)
    assert_same_bits(x, X[..., 0])
    assert_same_bits(cuda_target.factor(A, keep=False).factor_solve(A.data, b), x)
    solution_check(one, b.T)((F.half_solve(F.half_solve(b), transpose=True) * scales).T)
    np.testing.assert_allclose(F.logdet(), bs.factor(A, device="cpu").logdet(), rtol=1e-4)
    changed = np.indices((WORLDS, 4)).sum(axis=0) % 3 == 0
    expected = np.where(changed[:, F.plan.block_of_row], x / 4, x)
    assert_same_bits(F.factor_solve(4 * A.data, b, changed=cuda_target.put(changed)), expected)
    if cuda_target.machine is not None:
        launched = {launch.kernel for launch in cuda_target.machine.launches}
        assert {"run_unrolled_trees", "run_dense_warps"} <= launched


@pytest.mark.parametrize("floor", [None, 1e-3])
def test_bad_pivots_are_reported_as_on_the_cpu(cuda_target, floor):
    one, A, _ = scene(np.float64)
    on_diagonal = np.flatnonzero(one.indices == np.repeat(np.arange(103), np.diff(one.indptr)))
    for world, row in (1, 9), (2, 20), (3, 50), (4, 80):
        A.data[world, on_diagonal[row]] *= 1e-6
    A.data[5, on_diagonal[3]] = A.data[6, on_diagonal[90]] = np.nan
    ours, cpu = (
        bs.factor(A, device=device, errors="status", pivot_floor=floor)
        for device in (cuda_target.device, "cpu")
    )
    b = problems.vectors(WORLDS, 103)
    np.testing.assert_allclose(ours.solve(b), cpu.solve(b), rtol=1e-6)
    for name in "status", "failure", "floored":
        assert fetch(getattr(ours, name)).tolist() == getattr(cpu, name).tolist()
    assert cpu.failure[1:7].all()


@pytest.mark.parametrize(
    ("count", "most"), [(counts.humanoid_instructions, 6), (counts.dense_instructions, 3.5)]
)
def test_they_keep_their_budget_of_instructions(count, most):
    ratio, kernel = count()
    assert 1 < ratio <= most
    assert kernel.spill_bytes == 0
