"""The tree kernels: packs of each width in shared memory, and large blocks in global memory."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from blocksolve.analysis.symbolic.groups import build_trees
from blocksolve.analysis.symbolic.levels import build_traversals
from blocksolve.backends.cuda.direct.packed import tree
from tests import patterns
from tests.backends.cuda.checking import check_factor, check_failure, check_position, step_launches
from tests.problems import make_problem

HUMANOID = patterns.kinematic_tree(patterns.HUMANOID)
SHAPES = {
    "pair": patterns.chain(2),
    "chain": patterns.chain(40),
    "arrow": patterns.arrow(150),
    "robot": patterns.kinematic_tree(patterns.random_parents(45, np.random.default_rng(1))),
    # These two have fill, and updates that lack some of their targets' rows.
    "mesh": patterns.mesh(7, 8),
    "scattered": patterns.scattered(90, 3, np.random.default_rng(2)),
}


@pytest.fixture(params=["staged", "large"])
def memory(request, monkeypatch, empty_cache):
    """Both kernels on small input: with no shared memory to spare, every block is large."""
    if request.param == "large":
        monkeypatch.setattr(tree, "STAGED_BYTES", 0)
    return request.param


@pytest.mark.parametrize("batch", [None, 2, 3, 8, 9, 17, 31, 32, 33])
def test_packs_of_every_width_agree_with_lapack(cuda_target, dtype, batch):
    check_factor(cuda_target, make_problem(HUMANOID, dtype, batch))


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_agrees_with_lapack(cuda_target, memory, dtype, shape):
    check_factor(cuda_target, make_problem(SHAPES[shape], dtype), method="sparse")
    if cuda_target.machine:
        assert f"run_{memory}_trees" in {launch.kernel for launch in cuda_target.machine.launches}


def test_lanes_that_search_for_their_rows(cuda_target):
    check_factor(cuda_target, make_problem(SHAPES["mesh"], "float32", batch=18), method="sparse")


@pytest.mark.parametrize("batch", [None, 9])
def test_several_columns(cuda_target, memory, batch):
    problem = make_problem(patterns.mesh(3, 4), batch=batch)
    check_factor(cuda_target, problem, columns=11 if batch is None else 2, method="sparse")


def test_interleaved_groups_of_different_widths(cuda_target, memory):
    blocks = [HUMANOID, *[patterns.chain(9)] * 5, patterns.mesh(3, 5), patterns.arrow(8)]
    pattern = patterns.side_by_side(*blocks)
    # Sorting by a row's place in its block interleaves the blocks, and keeps equal ones equal.
    order = np.argsort(np.concatenate([np.arange(b.shape[0]) for b in blocks]), kind="stable")
    problem = make_problem(patterns.renumbered(pattern, order), batch=2)
    check_factor(cuda_target, problem, method="sparse")


@pytest.mark.parametrize("row", [0, 14, 26])
def test_a_failure_names_its_row_and_stays_in_its_world(cuda_target, memory, row):
    check_failure(cuda_target, make_problem(HUMANOID, batch=3), 2, row)


def test_bits_do_not_depend_on_the_place_in_the_batch(cuda_target):
    for batch in 5, 34:
        check_position(cuda_target, make_problem(HUMANOID, "float32", batch))


def test_a_step_for_a_batch_of_humanoids_is_two_launches(machine):
    lower = sp.tril(make_problem(HUMANOID, "float32").scipy, format="csr")
    M = bs.CSR((np.tile(lower.data, (64, 1)), lower.indices, lower.indptr), uplo="L")
    F = bs.factor(M, device="cuda", errors="status")
    machine.launches.clear()
    F.factor_solve(M.data, np.ones((64, 27), np.float32))
    assert [launch.kernel for launch in machine.launches] == ["run_staged_trees", "settle"]
    assert machine.launches[0].grid == (2, 1, 1)
    assert machine.launches[0].shared_bytes < 48 * 1024


def test_small_and_large_blocks_take_one_launch_each(machine):
    blocks = [patterns.arrow(6000), patterns.arrow(5000), HUMANOID, patterns.chain(30)]
    problem = make_problem(patterns.side_by_side(*blocks))
    F = bs.factor(problem.matrix, device="cuda", errors="status")
    kernels = [launch.kernel for launch in step_launches(machine, F, problem)]
    assert kernels == ["run_staged_trees", "run_large_trees", "settle"]
    problem.assert_solved(F.solve(problem.rhs()), problem.rhs())


def test_a_deep_block_that_outgrows_shared_memory(cuda_target):
    problem = make_problem(patterns.band(500, 8))
    F, b = cuda_target.factor(problem.matrix, ordering="natural"), problem.rhs()
    problem.assert_solved(cuda_target.solve(F, b), b)


@pytest.mark.parametrize("width", [1, 14])
def test_a_program_grows_with_the_entries_and_not_with_the_flops(width):
    plan = bs.analyze(patterns.band(2000, width), ordering="natural")
    traversals = build_traversals(build_trees(plan._data.symbolic))
    assert traversals.height.tolist() == [2000]
    # An entry has a task, an update and a row; a column has a task, a record and a level.
    assert traversals.words.size <= 7 * plan.nnz + 10 * 2000
