"""A plan splits a pattern into its connected components, and classes each by itself."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests import patterns
from tests.oracles import components
from tests.problems import family_pattern
from tests.storage import STORED_ORDERS


def kinds(plan):
    return [(block.kind, block.size) for block in plan.blocks]


@pytest.mark.parametrize("seed", range(20))
def test_the_blocks_are_the_components_in_order_of_their_first_rows(seed):
    rng = np.random.default_rng(seed)
    pattern = patterns.scattered(rng.integers(1, 150), rng.uniform(0, 2.5), rng)
    expected = components(pattern)
    for ordering in "auto", "rcm", rng.permutation(pattern.shape[0]):
        plan = bs.analyze(pattern, ordering=ordering)
        assert [block.rows.tolist() for block in plan.blocks] == expected
        for index, block in enumerate(plan.blocks):
            assert block.size == len(block.rows)
            assert (plan.block_of_row[block.rows] == index).all()


def test_all_three_classes_mix_with_their_rows_interleaved():
    plan = bs.analyze(family_pattern("mixed"))
    assert sorted(kinds(plan)) == sorted(
        [("diagonal", 1)] * 11
        + [("dense", size) for size in (3, 3, 3, 3, 3, 10, 10, 101)]
        + [("sparse", size) for size in (27, 27, 180)]
    )
    assert all(np.ptp(block.rows) >= block.size for block in plan.blocks if block.size > 1)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: patterns.chain(3), "dense"),
        (lambda: patterns.full(64), "dense"),
        (lambda: patterns.band(200, 190), "dense"),
        (lambda: patterns.chain(40), "sparse"),
        (lambda: patterns.mesh(20, 20), "sparse"),
    ],
    ids=["tiny", "small and full", "large and nearly full", "small and thin", "mesh"],
)
def test_auto_takes_the_class_that_is_clearly_cheaper(make, kind):
    assert [block.kind for block in bs.analyze(make()).blocks] == [kind]


@pytest.mark.parametrize("method", ["dense", "sparse"])
def test_a_method_is_forced_on_coupled_blocks_only(method):
    pattern = patterns.side_by_side(patterns.full(2), patterns.diagonal(1), patterns.chain(100))
    plan = bs.analyze(pattern, method=method)
    assert kinds(plan) == [(method, 2), ("diagonal", 1), (method, 100)]
    assert plan.nnz == 3 + 1 + (5050 if method == "dense" else 199)


def test_values_are_not_read():
    A = patterns.chain(5)
    A.data[:] = [0] * 12 + [np.nan]
    assert kinds(bs.analyze(A)) == kinds(bs.analyze(np.eye(5))) == [("dense", 5)]


def test_a_row_with_no_entries_is_a_diagonal_block():
    plan = bs.analyze(sp.csr_array((3, 3)))
    assert (kinds(plan), plan.nnz) == ([("diagonal", 1)] * 3, 3)


@pytest.mark.parametrize(("uplo", "count"), [("L", 1), ("U", 3), (None, 1)])
def test_only_the_triangle_that_is_read_couples_rows(uplo, count):
    A = np.tril(patterns.chain(4).toarray())
    A[0, 1] = 1
    assert len(bs.analyze(sp.csr_array(A), uplo=uplo).blocks) == count


@pytest.mark.parametrize("order", [name for name in STORED_ORDERS if name != "dense"])
@pytest.mark.parametrize("uplo", [None, "L", "U"])
def test_the_plan_does_not_depend_on_how_the_pattern_is_stored(order, uplo):
    pattern = patterns.side_by_side(patterns.mesh(6, 5, dofs=2), patterns.full(4))
    plan, expected = bs.analyze(STORED_ORDERS[order](pattern), uplo=uplo), bs.analyze(pattern)
    assert (kinds(plan), plan.nnz) == (kinds(expected), expected.nnz)
    assert plan.perm.tolist() == expected.perm.tolist()


def test_blocks_are_a_sequence():
    blocks = bs.analyze(patterns.side_by_side(*map(patterns.full, (2, 1, 3)))).blocks
    assert len(blocks) == 3
    assert blocks[-1].size == blocks[np.int32(2)].size == 3
    assert [block.size for block in blocks[:2]] == [2, 1]
    assert [block.size for block in reversed(blocks)] == [3, 1, 2]
    assert blocks[2] in blocks
    assert blocks.index(blocks[2]) == 2
    with pytest.raises(IndexError):
        blocks[3]


def test_print_gives_a_line_for_each_class():
    blocks = patterns.diagonal(1000), patterns.full(3), patterns.full(4), family_pattern("tree")
    title, *table = str(bs.analyze(patterns.side_by_side(*blocks))).splitlines()
    assert "1,034 rows" in title
    assert [line.split()[:5] for line in table] == [
        ["kind", "blocks", "rows", "largest", "entries"],
        ["diagonal", "1,000", "1,000", "1", "1,000"],
        ["dense", "2", "7", "4", "16"],
        ["sparse", "1", "27", "27", "243"],
    ]


def test_an_empty_pattern_has_an_empty_plan():
    plan = bs.analyze(np.empty((0, 0)))
    assert (len(plan.blocks), len(plan.perm), plan.nnz, plan.flops) == (0, 0, 0, 0)
    assert "0 rows" in str(plan)


@pytest.mark.parametrize("name", ["perm", "block_of_row", "blocks", "nnz", "flops", "other"])
def test_a_plan_takes_no_assignment(name):
    with pytest.raises(AttributeError):
        setattr(bs.analyze(patterns.chain(9)), name, 0)


@pytest.mark.parametrize("name", ["perm", "block_of_row"])
def test_a_plans_arrays_are_read_only(name):
    array = getattr(bs.analyze(patterns.chain(9)), name)
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 1
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.setflags(write=True)


def test_editing_a_blocks_rows_leaves_the_plan_alone():
    plan = bs.analyze(patterns.chain(9))
    plan.blocks[0].rows[:] = 0
    assert plan.blocks[0].rows.tolist() == list(range(9))
