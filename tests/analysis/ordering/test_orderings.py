"""Orders of elimination, and the counts that follow from them."""

import sys

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from blocksolve.analysis.graph.adjacency import Graph
from blocksolve.analysis.graph.etree import eliminate
from blocksolve.analysis.ordering import amd as hubs
from blocksolve.analysis.ordering.amd import amd
from tests import patterns
from tests.constraints import kkt
from tests.environment import ORDERINGS, require_ordering
from tests.oracles import column_counts
from tests.problems import make_problem


def stored_entries(pattern):
    """The lower triangle's: a factor with no more has no fill."""
    return (pattern.nnz + pattern.shape[0]) // 2


def assert_counts(plan, pattern):
    assert sorted(plan.perm) == list(range(pattern.shape[0]))
    counts = column_counts(pattern, plan.perm)
    assert (plan.nnz, plan.flops) == (counts.sum(), (counts**2).sum())


@pytest.fixture
def without_pymetis(monkeypatch, empty_cache):
    monkeypatch.setitem(sys.modules, "pymetis", None)


@pytest.mark.parametrize("ordering", [*ORDERINGS, "given"])
def test_counts_are_those_of_dense_elimination(ordering, rng):
    require_ordering(ordering)
    for _ in range(60):
        block = patterns.scattered(rng.integers(1, 60), rng.choice([1, 2, 4, 12]), rng)
        pattern = patterns.side_by_side(block, patterns.mesh(3, 4, dofs=rng.integers(1, 4)), block)
        pattern = patterns.shuffled(pattern) if rng.random() < 0.5 else pattern
        order = rng.permutation(pattern.shape[0]) if ordering == "given" else ordering
        assert_counts(bs.analyze(pattern, ordering=order, method="sparse"), pattern)


AWKWARD = {
    "single row": lambda: patterns.diagonal(1),
    "no edges": lambda: patterns.diagonal(7),
    "clique": lambda: patterns.full(40),
    "pairs": lambda: patterns.side_by_side(*[patterns.full(2)] * 30),
    "star": lambda: patterns.arrow(400),
    "many hubs": lambda: patterns.shuffled(patterns.cliques(200, 2, 30)),
    "all rows dense": lambda: patterns.scattered(200, 300, np.random.default_rng(0)),
    "expander": lambda: patterns.scattered(500, 5, np.random.default_rng(0)),
}


@pytest.mark.parametrize("ordering", ORDERINGS)
@pytest.mark.parametrize("graph", AWKWARD)
def test_awkward_graphs_are_ordered(ordering, graph):
    require_ordering(ordering)
    pattern = AWKWARD[graph]()
    assert_counts(bs.analyze(pattern, ordering=ordering, method="sparse"), pattern)


@pytest.mark.parametrize("method", ["auto", "dense", "sparse"])
def test_a_given_order_is_kept_even_across_blocks(method, rng):
    pattern = patterns.shuffled(patterns.side_by_side(patterns.mesh(5, 5), patterns.full(4)))
    order = rng.permutation(29)
    assert bs.analyze(pattern, ordering="natural", method=method).perm.tolist() == list(range(29))
    for given in order, order.tolist(), order.astype(np.uint8):
        assert bs.analyze(pattern, ordering=given, method=method).perm.tolist() == order.tolist()


def test_a_given_order_is_copied():
    order = np.arange(9, dtype=np.int32)
    plan = bs.analyze(patterns.chain(9), ordering=order)
    order[:] = 0
    assert plan.perm.tolist() == list(range(9))


@pytest.mark.parametrize(
    ("ordering", "error", "message"),
    [
        ([0, 1], ValueError, "each of the 3 rows"),
        ([0, 1, 1], ValueError, "repeats row 1"),
        ([0, 1, 3], ValueError, r"ordering\[2\] is 3"),
        ([0, 1, -1], ValueError, r"ordering\[2\] is -1"),
        ([[0, 1, 2]], ValueError, "one-dimensional"),
        ([0.0, 1.0, 2.0], TypeError, "integers"),
        (None, TypeError, "ordering"),
    ],
)
def test_what_is_not_a_permutation_is_refused(ordering, error, message):
    with pytest.raises(error, match=message):
        bs.analyze(patterns.chain(3), ordering=ordering)


def test_a_humanoid_has_243_entries():
    pattern = patterns.kinematic_tree(patterns.HUMANOID)
    assert bs.analyze(pattern).nnz == stored_entries(pattern) == 243
    assert bs.analyze(pattern, method="dense").nnz == 378


@pytest.mark.parametrize("numbering", ["from the root", "from the leaves", "at random"])
def test_kinematic_trees_have_no_fill_however_they_are_numbered(numbering, rng):
    for _ in range(40):
        sizes = rng.integers(1, 120, rng.integers(1, 4))
        trees = [patterns.kinematic_tree(patterns.random_parents(size, rng)) for size in sizes]
        order = {
            "from the root": np.arange(sizes.sum()),
            "from the leaves": np.arange(sizes.sum())[::-1],
            "at random": rng.permutation(sizes.sum()),
        }[numbering]
        pattern = patterns.renumbered(patterns.side_by_side(*trees), order)
        assert bs.analyze(pattern, method="sparse").nnz == stored_entries(pattern)


def test_a_tree_has_no_fill_beside_a_mesh_that_does():
    tree, mesh = patterns.kinematic_tree(patterns.HUMANOID), patterns.mesh(8, 8)
    together = bs.analyze(patterns.side_by_side(mesh, patterns.shuffled(tree)))
    assert together.nnz == bs.analyze(mesh).nnz + 243


@pytest.mark.parametrize("ordering", ["auto", "rcm", "amd"])
@pytest.mark.parametrize("make", [patterns.chain, patterns.arrow])
def test_a_shuffled_chain_or_star_has_no_fill(ordering, make):
    assert bs.analyze(patterns.shuffled(make(500)), ordering=ordering).nnz == 999


def graph_of(pattern, weights):
    edges = sp.csr_array(sp.triu(pattern, 1) + sp.tril(pattern, -1))
    return Graph(*(np.array(table, np.int32) for table in (edges.indptr, edges.indices, weights)))


def with_spokes(pattern, count, degree, rng):
    """`count` rows become hubs, each joined to `degree` rows at random."""
    n = pattern.shape[0]
    ends = rng.choice(n, count, replace=False).repeat(degree), rng.integers(n, size=count * degree)
    return patterns.pattern_of(pattern + patterns.from_edges(n, *ends))


@pytest.mark.parametrize("deferred", [0, 0.1, 1])
def test_amd_gives_the_counts_of_its_order_and_a_tree_above_its_own(deferred, rng):
    """Any vertex may be called a hub: that changes the order, but nothing may be lost."""
    for _ in range(100):
        n = rng.integers(5, 120)
        pattern = with_spokes(patterns.scattered(n, rng.choice([1, 3, 8]), rng), 3, n // 2, rng)
        graph = graph_of(pattern, rng.integers(1, 4, n))
        found = amd(
            graph, (rng.random(n) < deferred) | (np.diff(graph.start) > n / 4) if deferred else None
        )
        assert sorted(found.order) == list(range(n))
        exact = eliminate(graph, found.order)
        assert found.counts.tolist() == exact.counts.tolist()
        for v, parent in enumerate(exact.parent):
            above = found.parent[v]
            while above not in (parent, -1):
                above = found.parent[above]
            assert above == parent


@pytest.mark.parametrize("leaves_touch", [False, True])
def test_hubs_with_leaves_need_not_fill(leaves_touch, rng, monkeypatch):
    """Each of 40 hubs has 600 leaves, and the hubs form a chain."""
    chain, leaves = rng.permutation(40), np.arange(40, 24_040)
    first, second = [leaves, chain[1:]], [chain.repeat(600), chain[:-1]]
    if leaves_touch:
        first, second = [*first, leaves[1::3]], [*second, leaves[::3]]
    pattern = patterns.from_edges(24_040, np.concatenate(first), np.concatenate(second))
    monkeypatch.setattr(hubs, "HUB_WORK", 100)
    assert hubs.find_hubs(graph_of(pattern, np.ones(24_040))).nonzero()[0].tolist() == [*range(40)]
    assert bs.analyze(pattern, ordering="amd").nnz == stored_entries(pattern)


@pytest.mark.parametrize(("shape", "share"), [((2500,), 1.05), ((50, 50), 0.95)])
def test_hubs_cost_no_more_fill_than_if_amd_read_them_always(shape, share, rng, monkeypatch):
    """A chain needs them deferred, and a sheet does better with them set aside."""
    pattern = with_spokes(patterns.mesh(*shape), 20, 400, rng)
    monkeypatch.setattr(hubs, "HUB_WORK", 50)
    assert hubs.find_hubs(graph_of(pattern, np.ones(2500))).sum() == 20
    flops = bs.analyze(pattern, ordering="amd").flops
    monkeypatch.setattr(hubs, "HUB_WORK", np.inf)
    bs.cache_clear()
    assert flops < share * bs.analyze(pattern, ordering="amd").flops
    bs.cache_clear()


def test_auto_dissects_a_sheet_with_hubs(rng, monkeypatch):
    require_ordering("metis")
    monkeypatch.setattr(hubs, "HUB_WORK", 50)
    pattern = with_spokes(patterns.mesh(120, 120), 20, 800, rng)
    assert bs.analyze(pattern).flops < bs.analyze(pattern, ordering="amd").flops


@pytest.mark.parametrize("method", ["sparse", "dense"])
def test_auto_puts_a_ropes_constraints_after_their_dofs(method, rng):
    J = sp.kron(sp.eye_array(30) - sp.eye_array(30, k=-1), np.ones((1, 3)))
    order = rng.permutation(120)
    K = kkt(sp.kron(patterns.band(30, 2), np.ones((3, 3))), J)[order][:, order]
    plan = bs.analyze(K, method=method)
    rank, (constraint, dof) = np.argsort(order[plan.perm]), J.nonzero()
    assert (rank[90 + constraint] > rank[dof]).all()


def test_constraints_stay_early_if_they_would_fill_the_factor():
    """Each of 200 constraints ties one dof to the same other one."""
    K = kkt(sp.eye_array(201), sp.hstack([sp.eye_array(200), np.ones((200, 1))]))
    assert bs.analyze(K).nnz == 401 + 400


def test_rcm_recovers_a_band():
    pattern = patterns.shuffled(patterns.band(300, 4))
    perm = bs.analyze(pattern, ordering="rcm").perm
    rows, columns = patterns.renumbered(pattern, perm).nonzero()
    assert abs(rows - columns).max() <= 2 * 4


@pytest.mark.parametrize("ordering", ["auto", "amd", "metis"])
def test_a_sheet_costs_far_less_than_its_band(ordering):
    require_ordering(ordering)
    pattern = patterns.mesh(100, 100)
    band = bs.analyze(pattern, ordering="natural")
    assert bs.analyze(patterns.shuffled(pattern), ordering=ordering).flops < band.flops / 2


def test_auto_dissects_a_solid():
    require_ordering("metis")
    pattern = patterns.mesh(16, 16, 16, dofs=3)
    auto, amd, metis = (bs.analyze(pattern, ordering=name) for name in ("auto", "amd", "metis"))
    assert auto.flops == metis.flops < amd.flops


def test_without_pymetis_auto_settles_for_amd(without_pymetis):
    problem = make_problem(patterns.mesh(16, 16, 16, dofs=3))
    F, b = bs.factor(problem.matrix), problem.rhs()
    assert F.plan.flops == bs.analyze(problem.pattern, ordering="amd").flops
    problem.assert_solved(F.solve(b), b)


def test_without_pymetis_metis_says_what_to_install(without_pymetis):
    with pytest.raises(ImportError, match=r"pymetis.*amd"):
        bs.analyze(patterns.chain(9), ordering="metis")


@pytest.mark.parametrize("ordering", ORDERINGS)
def test_an_order_does_not_depend_on_earlier_analyses(ordering, empty_cache):
    require_ordering(ordering)
    pattern = patterns.mesh(30, 30)
    first = bs.analyze(pattern, ordering=ordering).perm
    bs.analyze(patterns.mesh(25, 35), ordering=ordering)
    bs.cache_clear()
    assert bs.analyze(pattern, ordering=ordering).perm.tolist() == first.tolist()
