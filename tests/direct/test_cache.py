"""The shape cache matches patterns exactly, stays within its bounds, and holds no values."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from blocksolve.direct import cache
from tests import patterns
from tests.environment import ORDERINGS, require_ordering
from tests.problems import make_problem

pytestmark = pytest.mark.usefixtures("empty_cache")


def counts():
    info = bs.cache_info()
    return info.hits, info.misses, info.currsize


def test_a_second_factor_of_a_pattern_is_a_hit(target):
    first = target.factor(make_problem("tree").scipy)
    assert counts() == (0, 1, 1)
    second = target.factor(make_problem("tree", np.float32, batch=3, seed=5).matrix)
    assert counts() == (1, 1, 1)
    assert second.plan is first.plan


def test_the_type_of_the_indices_does_not_matter():
    A = patterns.chain(9)
    wide = bs.CSR((A.data, A.indices.astype(np.uint64), A.indptr.astype(np.int8)))
    assert bs.analyze(wide) is bs.analyze(A)


def test_patterns_that_differ_in_one_index_do_not_match():
    variants = [patterns.from_edges(3000, [1500], [column]) for column in range(1490, 1500)]
    for column, pattern in enumerate(variants, 1490):
        assert bs.analyze(pattern).blocks[column].rows.tolist() == [column, 1500]
    assert counts() == (0, 10, 10)


def test_the_same_arrays_mean_another_pattern_in_another_format():
    lower = sp.tril(patterns.chain(4), format="csr")
    assert len(bs.analyze(lower, uplo="L").blocks) == 1
    assert bs.analyze(lower.T) is not bs.analyze(lower)
    for size in 2, 3:
        blocked = bs.BSR((np.ones((7, size, size)), lower.indices, lower.indptr))
        assert len(bs.analyze(blocked, uplo="L").perm) == 4 * size


def test_each_option_has_its_own_plan():
    A = patterns.mesh(4, 4)
    options = [
        {},
        {"uplo": "L"},
        {"method": "sparse"},
        {"ordering": "rcm"},
        {"ordering": np.arange(16)[::-1]},
        {"ordering": np.roll(np.arange(16), 1)},
    ]
    plans = [bs.analyze(A, **chosen) for chosen in options]
    assert all(bs.analyze(A, **chosen) is plan for chosen, plan in zip(options, plans, strict=True))
    assert counts() == (6, 6, 6)


def test_clearing_resets_the_counts_and_spares_what_is_in_use():
    problem = make_problem("tree")
    F, b = bs.factor(problem.matrix), problem.rhs()
    assert bs.cache_info().nbytes > problem.pattern.indices.nbytes
    bs.cache_clear()
    assert (*counts(), bs.cache_info().nbytes) == (0, 0, 0, 0)
    problem.assert_solved(F.factor_solve(problem.matrix, b), b)
    assert counts() == (0, 0, 0)


def test_it_keeps_neither_values_nor_factors_alive(family):
    problem = make_problem(family)
    F = bs.factor(problem.matrix)
    watched = weakref.ref(problem.values), weakref.ref(F)
    del problem, F
    gc.collect()
    assert [reference() for reference in watched] == [None, None]
    assert counts() == (0, 1, 1)


def test_the_least_recently_used_plan_goes_first(monkeypatch):
    monkeypatch.setattr(cache, "MAX_PLANS", 2)
    first, second = (bs.analyze(patterns.chain(n)) for n in (5, 6))
    bs.analyze(patterns.chain(5))
    bs.analyze(patterns.chain(7))
    assert bs.analyze(patterns.chain(5)) is first
    assert bs.analyze(patterns.chain(6)) is not second
    assert bs.cache_info().currsize == 2


@pytest.mark.parametrize("dofs", [1, 6], ids=["trees", "supernodes"])
def test_the_bound_in_bytes_covers_the_tables_that_factors_add(target, monkeypatch, dofs):
    problems = [make_problem(patterns.mesh(4, 10 - step, dofs=dofs)) for step in range(5)]
    bs.analyze(problems[0].matrix)
    analysed = bs.cache_info().nbytes
    target.factor(problems[0].matrix)
    factored = bs.cache_info().nbytes
    assert factored > analysed
    monkeypatch.setattr(cache, "MAX_BYTES", 2 * factored)
    for problem in problems:
        target.factor(problem.matrix)
        assert 0 < bs.cache_info().nbytes <= 2 * factored


def test_a_plan_too_large_to_keep_pushes_no_other_out(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 20_000)
    small = bs.analyze(patterns.chain(5))
    assert bs.analyze(patterns.chain(5000)).nnz == 9999
    assert bs.analyze(patterns.chain(5)) is small
    assert bs.cache_info().currsize == 1


@pytest.mark.parametrize("ordering", ORDERINGS)
def test_threads_that_race_for_plans_all_get_the_same_answers(monkeypatch, ordering):
    require_ordering(ordering)
    monkeypatch.setattr(cache, "MAX_PLANS", 3)
    problems = [make_problem(patterns.mesh(15, 12 + step, dofs=2)) for step in range(5)]

    def solve(job):
        problem = problems[job // 3 % 5]
        return bs.solve(problem.matrix, problem.rhs(), ordering=ordering).tobytes()

    with ThreadPoolExecutor(8) as pool:
        solutions = list(pool.map(solve, range(60)))
    hits, misses, size = counts()
    assert (hits + misses, size) == (60, 3)
    assert solutions == list(map(solve, range(60)))


def test_clearing_while_keys_are_compared_leaves_no_plan_beyond_eviction(monkeypatch):
    """Another thread can clear then, since patterns compare in Python."""
    monkeypatch.setattr(cache, "MAX_PLANS", 20)
    plan, interruptions = bs.analyze([[1.0]]), []

    class Colliding:
        def __hash__(self):
            return 7

        def __eq__(self, other):
            if interruptions:
                interruptions.pop()()
            return self is other

    def analyze():
        interruptions.append(bs.cache_clear)
        return plan, plan._data

    cache.lookup((Colliding(),), lambda: (plan, plan._data))
    cache.lookup((Colliding(),), analyze)
    for key in range(100):
        cache.lookup((key,), lambda: (plan, plan._data))
    assert not interruptions
    assert bs.cache_info().currsize == 20


@pytest.mark.parametrize("assume_a", ["pos", "sym", "gen"])
def test_a_small_plan_is_counted_again_once_it_is_factored(assume_a):
    A = make_problem(patterns.mesh(4, 10, dofs=6)).matrix
    bs.analyze(A)
    (entry,) = cache._entries.values()
    analysed = entry.nbytes
    bs.factor(A, assume_a=assume_a)
    assert analysed < entry.nbytes <= bs.cache_info().nbytes
