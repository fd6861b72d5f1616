"""Any pattern, in any storage and under any options, against dense linear algebra."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import blocksolve as bs
from tests.constraints import inertia_of
from tests.direct.test_engine_steps import MODES
from tests.environment import require_ordering
from tests.oracles import (
    assert_close,
    assert_logdet,
    assert_same_bits,
    assert_solves,
    column_counts,
    components,
)
from tests.properties import strategies as any_
from tests.targets import fetch, open_target
from tests.thresholds import lowered


def draw_options(draw, n):
    ordering = draw(any_.orderings(n))
    require_ordering(str(ordering))
    return {"ordering": ordering, "method": draw(any_.methods)}


def check_a_solve(target, draw, largest, batches):
    pattern, mode = draw(any_.symmetric_patterns(largest)), draw(any_.modes)
    batch = draw(st.sampled_from(batches))
    problem = any_.make(mode, pattern, draw(any_.dtypes), batch, draw(any_.seeds))
    A, uplo = draw(any_.stored(problem))
    options = {"uplo": uplo, **draw_options(draw, problem.n), **MODES[mode]}
    b = problem.rhs(draw(any_.columns))
    J = draw(any_.generators).standard_normal((2, problem.n)).round()

    def results(threads):
        bs.set_num_threads(threads)
        F = target.factor(A, **options)
        return F, target.solve(F, b), F.factor_solve(A, b), F.schur(J), np.array(F.logdet())

    with lowered(draw(any_.thresholds)):
        F, *figures = results(draw(any_.thread_counts))
        for shared, alone in zip(figures, [] if target.machine else results(1)[1:], strict=False):
            assert_same_bits(shared, alone)

    x, fused, schur, logdet = figures
    assert_same_bits(fused, x)
    dense = any_.factored(problem, mode, F.plan.perm)
    for world in zip(dense, *(v.reshape(len(dense), problem.n, -1) for v in (x, b)), strict=True):
        assert_solves(*world)
    inverse = np.linalg.inv(dense)
    expected, size = J @ inverse @ J.T, (abs(J) @ abs(inverse) @ abs(J.T)).max()
    if size:
        assert_close(schur.reshape(expected.shape), expected, 10 * size / abs(expected).max())
    assert_logdet(logdet.reshape(-1), dense, x.dtype)
    np.testing.assert_array_equal(np.reshape(F.inertia, (2, -1)), inertia_of(dense))
    assert not fetch(F.status).any()


@any_.examples(1)
@given(data=st.data())
def test_any_system_is_solved_with_the_same_bits_on_any_threads(data):
    with open_target("cpu") as cpu:
        check_a_solve(cpu, data.draw, largest=24, batches=[None, None, 1, 2, 9, 21])


@any_.examples(0.06)
@given(data=st.data())
def test_any_system_is_solved_on_a_gpu(cuda_target, data):
    check_a_solve(cuda_target, data.draw, largest=10, batches=[None, 3])


@any_.examples(1)
@given(data=st.data())
def test_a_plan_has_the_blocks_and_counts_of_dense_elimination(data):
    pattern = data.draw(any_.symmetric_patterns(largest=30))
    ordering = draw_options(data.draw, pattern.shape[0])["ordering"]
    plan = bs.analyze(pattern, ordering=ordering, method="sparse")
    assert sorted(plan.perm) == list(range(pattern.shape[0]))
    assert [sorted(block.rows) for block in plan.blocks] == components(pattern)
    counts = column_counts(pattern, plan.perm)
    assert (plan.nnz, plan.flops) == (counts.sum(), (counts**2).sum())


@any_.examples(0.5)
@given(data=st.data())
def test_any_entry_that_differs_from_its_mirror_fails_its_world_alone(data):
    draw = data.draw
    pattern, mode = draw(any_.symmetric_patterns(largest=12)), draw(any_.modes)
    problem = any_.make(mode, pattern, draw(any_.dtypes), draw(st.integers(1, 35)), 0)
    sound, rng = problem.values.copy(), draw(any_.generators)
    coupled = np.flatnonzero(np.not_equal(*pattern.tocoo().coords))
    spoiled = rng.random(len(sound)) < (0.3 if len(coupled) else 0)
    for world in np.flatnonzero(spoiled):
        problem.values[world, rng.choice(coupled)] += rng.choice([0.01, -0.01, np.nan, np.inf])

    with lowered(draw(any_.thresholds)):
        bs.set_num_threads(draw(any_.thread_counts))
        F = bs.factor(problem.matrix, errors="status", method=draw(any_.methods), **MODES[mode])
        np.testing.assert_array_equal(F.status != 0, spoiled)
        mask = rng.random(len(sound)) < 0.5
        np.testing.assert_array_equal(F.refactor(sound, where=mask).status != 0, spoiled & ~mask)
        np.testing.assert_array_equal(F.refactor(problem.values, where=mask).status != 0, spoiled)
        assert not F.refactor(sound).status.any()
