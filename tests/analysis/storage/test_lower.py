"""Each short way through the analysis gives what the general one does."""

import dataclasses
import pickle

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from blocksolve.analysis.graph.adjacency import find_nodes
from blocksolve.analysis.indexing import owners, table_bytes
from blocksolve.analysis.storage.lower import read_any, read_canonical, read_lower
from blocksolve.analysis.symbolic.schedule import build_schedule
from blocksolve.analysis.symbolic.supernodes import build_panels
from blocksolve.matrix.reading import read_matrix
from tests import patterns
from tests.oracles import column_counts
from tests.problems import make_problem
from tests.thresholds import lowered


def with_dofs(pattern, dofs):
    """Node v of the pattern becomes `dofs[v]` rows."""
    node = np.repeat(np.arange(len(dofs)), dofs)
    return sp.csr_array(pattern.toarray()[np.ix_(node, node)])


def uneven_mesh(rng, nodes=40, degree=6):
    return with_dofs(patterns.scattered(nodes, degree, rng), rng.integers(1, 8, nodes))


def pattern_of(A, uplo):
    """Also where the public calls would take `uplo` for the wrong triangle."""
    return dataclasses.replace(read_matrix(A).pattern, uplo=uplo)


def assert_same_reading(pattern):
    (lower, merge), (expected, expected_merge) = read_lower(pattern), read_any(pattern)
    assert (merge is None) == (expected_merge is None)
    for table, expected_table in zip(lower, expected, strict=True):
        assert (table.dtype, table.tolist()) == (np.int32, expected_table.tolist())


@pytest.mark.parametrize("uplo", [None, "L", "U"])
def test_compressed_storage_is_read_as_any_other(uplo, rng):
    short = 0
    for _ in range(150):
        n, size = rng.integers(1, 9), rng.integers(1, 4)
        dense = patterns.scattered(n, rng.uniform(0, 5), rng).toarray() != 0
        for _ in range(rng.choice([0, 0, 1, 2, 6])):  # spoil the symmetry or the diagonal
            dense[rng.integers(n), rng.integers(n)] ^= True
        blocks = sp.bsr_array(np.kron(dense, np.ones((size, size))), blocksize=(size, size))
        for A in sp.csr_array(dense), sp.csc_array(dense), blocks:
            if A.nnz and rng.random() < 0.2:  # a duplicate, or a row out of order
                A.indices[rng.integers(len(A.indices))] = rng.integers(n)
            assert_same_reading(pattern_of(A, uplo))
        short += read_canonical(pattern_of(sp.csc_array(dense), uplo)) is not None
    assert 50 < short < 150


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_small_pattern_is_checked_again_after_an_edit_in_place(dtype):
    A = sp.csr_array(np.eye(3))
    A.indices, A.indptr = A.indices.astype(dtype), A.indptr.astype(dtype)
    assert len(bs.analyze(A).blocks) == 3
    A.indices[2] = 1
    assert len(bs.analyze(A).blocks) == 2
    A.indices[2] = 3
    with pytest.raises(ValueError, match=r"indices\[2\] is 3"):
        bs.analyze(A)


def test_nodes_are_the_runs_of_equal_rows(rng):
    for _ in range(60):
        dense = uneven_mesh(rng, rng.integers(1, 12), 3).toarray() != 0
        for i, j in rng.integers(len(dense), size=(rng.integers(3), 2)):
            dense[i, j] = dense[j, i] = i == j or not dense[i, j]
        nodes = find_nodes(read_lower(read_matrix(sp.csr_array(dense)).pattern)[0])
        changes = np.flatnonzero((dense[1:] != dense[:-1]).any(axis=1)) + 1
        assert nodes.first.tolist() == [0, *changes, len(dense)]


@pytest.mark.parametrize("ordering", ["auto", "natural", "rcm", "nearly natural"])
def test_nodes_of_any_size_give_the_counts_of_their_rows(ordering, rng):
    for _ in range(15):
        block = uneven_mesh(rng, 15, 3)
        pattern = patterns.side_by_side(block, uneven_mesh(rng, 10, 2), block)
        n = pattern.shape[0]
        nearly = np.argsort(np.arange(n) + 9 * (rng.random(n) < 0.1))
        order = nearly if ordering == "nearly natural" else ordering
        plan = bs.analyze(pattern, ordering=order, method="sparse")
        counts = column_counts(pattern, plan.perm)
        assert (plan.nnz, plan.flops) == (counts.sum(), (counts**2).sum())


@pytest.mark.parametrize("method", ["sparse", "dense"])
def test_the_panels_gather_every_entry_once_and_in_order(method, rng):
    for _ in range(8):
        blocks = uneven_mesh(rng, 70, 12), patterns.chain(9), uneven_mesh(rng, 60, 20)
        A = patterns.side_by_side(*blocks).tocsr()
        A.sort_indices()
        panels = build_panels(bs.analyze(A, method=method)._data.symbolic)
        panel = owners(panels.entry_start)
        rows = panels.caller_row[panels.rows[panels.row_start[panel] + panels.entry_row]]
        columns = panels.caller_row[panels.first[panel] + panels.entry_column]
        assert (owners(A.indptr)[panels.entry_slot] == np.maximum(rows, columns)).all()
        assert (A.indices[panels.entry_slot] == np.minimum(rows, columns)).all()
        expected = sp.tril(A[panels.caller_row][:, panels.caller_row]).nnz
        assert len(set(panels.entry_slot)) == len(panel) == expected
        assert (np.diff(panel * A.shape[0] + panels.entry_row) >= 0).all()


@pytest.mark.parametrize("given", [False, True])
def test_a_triangle_that_the_tables_replace_is_read_again_when_needed(given, rng, empty_cache):
    A = patterns.shuffled(patterns.side_by_side(uneven_mesh(rng), patterns.chain(9)))
    ordering = rng.permutation(A.shape[0]) if given else "auto"
    symbolic = bs.analyze(sp.tril(A), uplo="L", ordering=ordering)._data.symbolic
    first, held = symbolic.triangle.get(), bs.cache_info().nbytes
    schedule = build_schedule(symbolic)
    assert bs.cache_info().nbytes == held - table_bytes(first)
    copy = pickle.loads(pickle.dumps(symbolic))
    np.testing.assert_equal(copy.triangle.get(), first)
    np.testing.assert_equal(build_schedule(copy), schedule)


@pytest.mark.parametrize("ordering", ["auto", [2, 0, 1]])
def test_a_diagonal_matrix_has_the_tables_that_its_rows_have_beside_a_block(ordering):
    alone = bs.analyze(patterns.diagonal(3), ordering=ordering)._data.symbolic
    ordering = ordering if ordering == "auto" else [*ordering, 3, 4]
    both = patterns.side_by_side(patterns.diagonal(3), patterns.full(2))
    beside = bs.analyze(both, ordering=ordering)._data.symbolic
    for table, longer in zip(alone[2:], beside[2:], strict=True):
        assert (table.dtype, table.tolist()) == (longer.dtype, longer[: len(table)].tolist())


def test_a_panel_need_not_update_its_parent(target):
    """AMD hangs an element below any pivot whose clique covers it, even one that it lacks."""
    rng = np.random.default_rng(0)
    problem = make_problem(patterns.scattered(300, 5, rng))
    with lowered():
        bs.set_num_threads(2)
        F = target.factor(problem.matrix)
        panels = build_panels(F.plan._data.symbolic)
        updates = set(zip(panels.updates.source, owners(panels.updates.start), strict=True))
        assert any(edge not in updates for edge in enumerate(panels.parent) if edge[1] >= 0)
        for b in problem.rhs(), problem.rhs(4):
            problem.assert_solved(target.solve(F, b), b)
