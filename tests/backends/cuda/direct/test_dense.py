"""The packed Cholesky kernels, on both sides of each boundary of a tile, a team and a pack."""

import pytest

import blocksolve as bs
from blocksolve.backends.cuda.direct.packed.dense import CLASSES, DENSE_THREADS
from tests import patterns
from tests.backends.cuda.checking import check_factor, check_failure, check_position, step_launches
from tests.problems import make_problem

CAPACITIES = [side * tiles for side, tiles in CLASSES]
SIZES = sorted({2, 31, 63, 64, 65, 81, 95, *CAPACITIES, *(rows + 1 for rows in CAPACITIES[:-1])})


@pytest.mark.parametrize("n", SIZES)
def test_every_size_agrees_with_lapack(cuda_target, dtype, n):
    check_factor(cuda_target, make_problem(patterns.full(n), dtype, batch=2))


@pytest.mark.parametrize("extra", [-1, 0, 1])
@pytest.mark.parametrize(("n", "teams"), [(5, DENSE_THREADS), (13, DENSE_THREADS // 16)])
def test_the_last_pack_may_be_short(cuda_target, n, teams, extra):
    check_factor(cuda_target, make_problem(patterns.full(n), batch=teams + extra))


@pytest.mark.parametrize("n", [4, 20, 40])
@pytest.mark.parametrize(("batch", "columns"), [(None, 19), (9, 3)])
def test_columns_are_shared_out_over_warps_and_the_grid(cuda_target, n, batch, columns):
    check_factor(cuda_target, make_problem(patterns.full(n), batch=batch), columns)


@pytest.mark.parametrize("n", [6, 20, 40])
def test_entries_that_the_matrix_lacks_start_as_zeros(cuda_target, n):
    problem = make_problem(patterns.arrow(n), batch=3)
    check_factor(cuda_target, problem, method="dense")


def test_interleaved_groups_of_many_patterns(cuda_target, dtype):
    blocks = [make(n) for make in (patterns.full, patterns.chain) for n in (2, 3, 5, 9, 12, 34)]
    pattern = patterns.shuffled(patterns.side_by_side(*blocks, *blocks[:5]))
    check_factor(cuda_target, make_problem(pattern, dtype, batch=3), method="dense")


@pytest.mark.parametrize(("n", "row"), [(3, 0), (6, 5), (20, 17), (50, 33), (50, 49)])
def test_a_failure_names_its_row_and_stays_in_its_world(cuda_target, n, row):
    check_failure(cuda_target, make_problem(patterns.full(n), batch=3), 2, row)


@pytest.mark.parametrize(("n", "batch"), [(5, 67), (20, 7), (40, 4)])
def test_bits_do_not_depend_on_the_place_in_the_batch(cuda_target, n, batch):
    check_position(cuda_target, make_problem(patterns.full(n), "float32", batch))


def test_any_number_of_groups_takes_one_launch_for_each_class(machine):
    problem = make_problem(patterns.side_by_side(*map(patterns.full, range(2, 33))))
    F = bs.factor(problem.matrix, device="cuda", errors="status")
    classes = sum(rows <= 32 for rows in CAPACITIES)
    kernels = [launch.kernel for launch in step_launches(machine, F, problem)]
    assert kernels == ["run_dense"] * classes + ["settle"]
