"""Every family of kernels solves, at every size and count where its code takes another path."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from blocksolve.analysis.graph.costs import Kernel
from tests import patterns
from tests.environment import ORDERINGS, require_ordering
from tests.oracles import assert_close, assert_solves
from tests.problems import LARGE_FAMILIES, SMALL_FAMILIES, family_pattern, make_problem
from tests.targets import fetch

COLUMNS = [None, 0, 1, 2, 3, 15]


def around(*boundaries):
    return sorted({size + step for size in boundaries for step in (-1, 0, 1)})


def check(target, problem, columns=(None, 3), **options):
    """Factor and solve, then do both at once on other values."""
    F = target.factor(problem.matrix, **options)
    for count in columns:
        b = problem.rhs(count)
        problem.assert_solved(target.solve(F, b), b)
    batch = problem.matrix.batch
    other = make_problem(problem.pattern, problem.values.dtype, batch, seed=99)
    b = other.rhs(columns[0])
    other.assert_solved(fetch(F.factor_solve(target.put(other.values), target.put(b))), b)


@pytest.mark.parametrize(
    ("name", "kinds", "kernels"),
    [
        ("diagonal", {"diagonal"}, {Kernel.DIAGONAL}),
        ("packed", {"dense"}, {Kernel.DENSE}),
        ("tree", {"sparse"}, {Kernel.TREE}),
        ("supernodal", {"sparse"}, {Kernel.SUPERNODAL}),
        ("large_dense", {"dense"}, {Kernel.SUPERNODAL}),
        ("mixed", {"diagonal", "dense", "sparse"}, set(Kernel)),
    ],
)
def test_each_family_of_problems_reaches_the_kernels_that_it_stands_for(name, kinds, kernels):
    plan = bs.analyze(family_pattern(name))
    assert {block.kind for block in plan.blocks} == kinds
    assert set(plan._data.symbolic.kernel.tolist()) == kernels


def test_the_solution_is_lapacks(target, family, dtype):
    problem = make_problem(family, dtype)
    b = problem.rhs()
    x = target.solve(target.factor(problem.matrix), b)
    assert_close(x, np.linalg.solve(problem.dense, b), np.linalg.cond(problem.dense))


@pytest.mark.parametrize("batch", [None, 3])
def test_any_number_of_right_hand_sides(target, family, dtype, batch):
    check(target, make_problem(family, dtype, batch), COLUMNS)


@pytest.mark.parametrize("name", SMALL_FAMILIES)
@pytest.mark.parametrize("batch", [1, 2, *around(4, 8, 16, 32)])
def test_batches_around_the_lane_counts(target, name, dtype, batch):
    check(target, make_problem(name, dtype, batch), COLUMNS)


@pytest.mark.parametrize("name", LARGE_FAMILIES)
@pytest.mark.parametrize("batch", [1, 2, *around(4, 8, 16, 32)])
def test_batches_of_large_blocks_around_the_lane_counts(fast_target, name, dtype, batch):
    check(fast_target, make_problem(name, dtype, batch), COLUMNS)


def test_columns_around_the_lane_counts(fast_target, family, dtype):
    check(fast_target, make_problem(family, dtype, 2), around(4, 8, 16, 32, 64))


@pytest.mark.parametrize("name", ["packed", "tree"])
@pytest.mark.parametrize(("copies", "batch"), [(2, None), (9, None), (33, None), (3, 3), (7, 5)])
def test_equal_blocks_within_a_world(target, name, dtype, copies, batch):
    pattern = patterns.side_by_side(*[family_pattern(name)] * copies)
    check(target, make_problem(pattern, dtype, batch))


def test_blocks_that_differ_in_their_last_entry_alone(target):
    """Chains with one more link, each at another place. So many meet in the table of patterns."""
    trees = [patterns.from_edges(13, range(1, 13), [*range(11), at]) for at in range(12)]
    check(target, make_problem(patterns.side_by_side(*trees)), method="sparse")


@pytest.mark.parametrize("moved", ["slot", "row"])
def test_equal_blocks_that_lie_alike_but_for_their_last_number(target, moved, rng):
    """A lone diagonal entry comes just before the last block's last slot, or its last row."""
    blocks = sp.tril(make_problem(patterns.side_by_side(*[patterns.full(3)] * 16)).scipy, 0, "coo")
    values, rows, columns = np.r_[blocks.data, 7], np.r_[blocks.row, 48], np.r_[blocks.col, 48]
    if moved == "slot":
        values, rows, columns = (np.r_[v[:-2], v[-1], v[-2]] for v in (values, rows, columns))
    else:
        rows, columns = (np.r_[:47, 48, 47][index] for index in (rows, columns))
    A, b = sp.coo_array((values, (rows, columns))), rng.standard_normal(49)
    assert_solves(A + sp.triu(A.T, 1), target.solve(target.factor(A, uplo="L"), b), b)


def test_a_diagonal_that_is_stored_backwards(target, dtype):
    rows, values = np.arange(70)[::-1], 2 ** np.arange(70, dtype=dtype)
    F = target.factor(sp.coo_array((values, (rows, rows))))
    assert (target.solve(F, values[::-1]) == 1).all()


@pytest.mark.parametrize("n", around(32, 512, 1024))
def test_long_diagonals(target, dtype, n):
    check(target, make_problem(patterns.diagonal(n), dtype, 2))


@pytest.mark.parametrize("n", [2, 6, *around(4, 8, 12, 16, 32, 48, 64, 96)])
def test_dense_sizes_around_warps_and_the_packed_limit(target, dtype, n):
    check(target, make_problem(patterns.full(n), dtype, 5 if n < 40 else 2))


@pytest.mark.parametrize("n", [98, *around(128, 192)])
def test_dense_sizes_around_strips_and_panels(target, dtype, n):
    check(target, make_problem(patterns.full(n), dtype))


@pytest.mark.parametrize("n", around(104, 112, 208, 288, 384, 576))
def test_dense_sizes_around_several_tiles(fast_target, dtype, n):
    check(fast_target, make_problem(patterns.full(n), dtype, 2))


@pytest.mark.parametrize(
    ("width", "separator"), [(1, 70), (31, 33), (32, 32), (33, 31), (65, 7), (97, 1)]
)
def test_supernodes_of_awkward_shapes(target, dtype, width, separator):
    problem = make_problem(patterns.cliques(3, width, separator), dtype)
    check(target, problem, ordering="natural", method="sparse")


@pytest.mark.parametrize("width", [5, 6, 7, *around(96, 192)])
@pytest.mark.parametrize("separator", around(96, 192))
def test_supernodes_around_panels_and_tiles(fast_target, dtype, width, separator):
    problem = make_problem(patterns.cliques(3, width, separator), dtype)
    check(fast_target, problem, ordering="natural", method="sparse")


THIN = {
    "pair": lambda: patterns.chain(2),
    "chain": lambda: patterns.chain(300),
    "arrow": lambda: patterns.arrow(300),
    "band": lambda: patterns.band(90, 12),
    "full": lambda: patterns.full(33),
    "cloth": lambda: patterns.mesh(12, 13),
}


@pytest.mark.parametrize("shape", THIN)
@pytest.mark.parametrize("batch", [None, 9])
def test_thin_factors_of_any_shape(target, dtype, shape, batch):
    check(target, make_problem(THIN[shape](), dtype, batch), method="sparse")


@pytest.mark.parametrize("ordering", ORDERINGS)
@pytest.mark.parametrize("method", ["auto", "dense", "sparse"])
def test_every_ordering_and_method(target, ordering, method):
    require_ordering(ordering)
    blocks = family_pattern("tree"), patterns.mesh(5, 4, dofs=2), patterns.diagonal(3)
    problem = make_problem(patterns.shuffled(patterns.side_by_side(*blocks)), batch=2)
    check(target, problem, ordering=ordering, method=method)


def test_an_ordering_of_the_users_own(target, family, rng):
    problem = make_problem(family)
    check(target, problem, ordering=rng.permutation(problem.n))


def random_case(seed, largest):
    rng = np.random.default_rng(seed)
    blocks = [
        patterns.scattered(rng.integers(1, largest), rng.choice([1, 2, 4, 10, 30]), rng)
        for _ in range(rng.integers(1, 4))
    ]
    pattern = patterns.shuffled(patterns.side_by_side(*blocks, blocks[0]), seed)
    problem = make_problem(pattern, rng.choice(["f4", "f8"]), rng.choice([None, 2, 5]), seed)
    ordering = str(rng.choice(["auto", "natural", "rcm", "amd"]))
    return problem, {"ordering": ordering, "method": str(rng.choice(["auto", "sparse"]))}


@pytest.mark.parametrize("seed", range(10))
def test_small_random_patterns(target, seed):
    problem, options = random_case(seed, largest=70)
    check(target, problem, **options)


@pytest.mark.parametrize("seed", range(40))
def test_large_random_patterns(fast_target, seed):
    problem, options = random_case(seed, largest=600)
    check(fast_target, problem, **options)


@pytest.mark.parametrize("sides", [(60, 60), (10, 9, 8), (60, 4, 4)], ids=str)
def test_meshes_with_deep_trees(fast_target, dtype, sides):
    check(fast_target, make_problem(patterns.mesh(*sides, dofs=3), dtype, 2), (None, 2, 15))
