"""`where=` and `changed=`: what a mask leaves out is neither read nor written."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from blocksolve.direct.kinds.cholesky import Cholesky
from tests import patterns
from tests.constraints import MAKERS
from tests.oracles import assert_close, assert_same_bits
from tests.problems import family_pattern, make_problem
from tests.targets import fetch

FOREST = patterns.side_by_side(patterns.chain(9), patterns.full(3), patterns.diagonal(1))


def rows_of(mask, plan):
    """A batch's mask as a bool for each row of each world."""
    return (mask[:, None] if mask.ndim == 1 else mask)[:, plan.block_of_row * (mask.ndim - 1)]


def blend(problem, rows, inside, outside):
    """Values that are `inside` in these rows, and `outside` in the others."""
    return problem.with_values(np.where(rows[:, problem.pattern.indices], inside, outside))


def twice(family):
    """Two blocks of a family, with their rows interleaved."""
    pattern = family_pattern(family)
    both = patterns.pattern_of(sp.kron(pattern, np.eye(2), format="coo"))
    return pattern if family == "mixed" else both


@pytest.mark.parametrize("by", ["world", "block"])
@pytest.mark.parametrize("assume_a", MAKERS)
def test_only_what_is_chosen_is_read_or_written(target, family, assume_a, by, rng):
    batch = 2 if target.machine else 19
    old, new = (MAKERS[assume_a](twice(family), batch=batch, seed=seed) for seed in (1, 2))
    F, b = target.factor(old.matrix, assume_a=assume_a), new.rhs()
    mask = rng.random((batch, len(F.plan.blocks)) if by == "block" else batch) < 0.5
    mask.flat[:2] = True, False
    rows, where = rows_of(mask, F.plan), target.put(mask)

    values = target.put(blend(new, rows, new.values, np.nan).values)
    x = fetch(F.factor_solve(values, target.put(b), changed=where))
    blend(new, rows, new.values, old.values).assert_solved(x, b)

    out = target.put(np.where(rows, b, np.inf))
    assert F.solve(out, out=out, where=where) is out
    assert np.all(fetch(out)[~rows] == np.inf)
    assert_close(fetch(out)[rows], x[rows], amplification=10)


@pytest.mark.parametrize("columns", [None, 5])
def test_a_mask_changes_no_bit_of_what_it_chooses(
    fast_target, family, dtype, columns, set_threads, rng
):
    old, new = (make_problem(twice(family), dtype, batch=21, seed=seed) for seed in (1, 2))
    b, put = new.rhs(columns), fast_target.put
    set_threads(1)
    before, after = (fast_target.solve(fast_target.factor(p.matrix), b) for p in (old, new))
    set_threads(3)
    F = fast_target.factor(old.matrix)
    mask = rng.random((21, len(F.plan.blocks))) < 0.4
    rows = rows_of(mask, F.plan).reshape(21, -1, *[1] * (b.ndim - 2))
    F.refactor(put(new.values), where=put(mask))
    assert_same_bits(fast_target.solve(F, b), np.where(rows, after, before))
    assert_same_bits(fetch(F.solve(put(b), where=put(~mask))), np.where(rows, 0, before))


def test_host_arrays_keep_their_unchosen_entries_and_a_mask_may_be_strided(target):
    problem = make_problem(FOREST)
    F, b = target.factor(problem.matrix), problem.rhs(2)
    x, where = F.solve(b), target.put([False, True, True, True, False, True])[::2]
    rows = (F.plan.block_of_row == 1)[:, None]
    assert_same_bits(F.solve(b, where=where), np.where(rows, x, 0))
    assert_same_bits(F.solve(b, out=np.full(b.shape, 7.0), where=where), np.where(rows, x, 7))


def test_a_block_keeps_its_failure_until_it_is_factored_again(target):
    problem = make_problem(FOREST, batch=2)
    good, bad = target.put(problem.values), problem.values.copy()
    bad[1, [problem.slot(3, 3), problem.slot(10, 10)]] = -1
    F, b = target.factor(problem.with_values(bad).matrix, errors="status"), problem.rhs()

    def status_after(mask):
        return fetch(F.refactor(good, where=target.put(np.array(mask, bool))).status).tolist()

    assert status_after([1, 0]) == [0, 4]
    assert status_after([[1, 1, 1], [0, 0, 1]]) == [0, 4]
    assert status_after([[0, 0, 0], [1, 0, 0]]) == [0, 11]
    assert np.isnan(target.solve(F, b)[1]).all()
    skipped = fetch(F.solve(target.put(b), where=target.put([True, False])))
    assert not skipped[1].any()
    assert status_after([[0, 0, 0], [0, 1, 0]]) == [0, 0]
    problem.assert_solved(target.solve(F, b), b)


def test_an_error_is_about_what_was_chosen_and_lasts_until_that_is_mended(target):
    problem = make_problem(FOREST)
    F, bad, b = target.factor(problem.matrix), problem.values.copy(), target.put(problem.rhs())
    bad[[problem.slot(0, 0), problem.slot(10, 10)]] = np.nan, -1
    middle, others = target.put([False, True, False]), target.put([True, False, True])
    with pytest.raises(bs.NotPositiveDefiniteError, match="row 10"):
        F.factor_solve(target.put(bad), b, out=b, changed=middle)
    with pytest.raises(bs.NotPositiveDefiniteError, match="earlier call"):
        F.refactor(target.put(problem.values), where=others)
    with pytest.raises(bs.NotPositiveDefiniteError):
        F.solve(b, where=others)
    F.factor_solve(target.put(problem.values), b, out=b, changed=middle)
    problem.assert_solved(fetch(b), problem.rhs())


@pytest.mark.parametrize(
    ("batch", "mask", "error", "message"),
    [
        (2, [0, 1], TypeError, "bool"),
        (2, [True] * 3, ValueError, r"\(2,\) for worlds, or \(2, 3\)"),
        (2, [[True] * 2] * 3, ValueError, r"not \(3, 2\)"),
        (None, [True] * 13, ValueError, r"\(3,\)"),
        (None, [[True] * 3], ValueError, r"\(3,\)"),
    ],
)
def test_a_bad_mask_is_refused_and_costs_nothing(target, batch, mask, error, message):
    problem = make_problem(FOREST, batch=batch)
    F, b = target.factor(problem.matrix), target.put(problem.rhs())
    mask, values = target.put(mask), target.put(2 * problem.values)
    with pytest.raises(error, match=f"where.*{message}"):
        F.refactor(values, where=mask)
    with pytest.raises(error, match=f"where.*{message}"):
        F.solve(b, out=b, where=mask)
    with pytest.raises(error, match=f"changed.*{message}"):
        F.factor_solve(values, b, out=b, changed=mask)
    problem.assert_solved(fetch(F.solve(b)), problem.rhs())


def test_an_interrupted_factor_takes_no_mask_even_through_a_pickle(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    problem = make_problem(FOREST)
    F = bs.factor(problem.matrix)
    with monkeypatch.context() as patch:
        patch.setattr(Cholesky, "run", interrupt)
        with pytest.raises(KeyboardInterrupt):
            F.refactor(problem.values)
    for G in F, pickle.loads(pickle.dumps(F)):
        with pytest.raises(RuntimeError, match="no mask"):
            G.refactor(problem.values, where=[True, False, False])
        problem.assert_solved(G.factor_solve(problem.values, problem.rhs()), problem.rhs())


def test_a_mask_must_be_on_the_factors_device(cuda_target):
    F = cuda_target.factor(np.eye(2))
    with pytest.raises(ValueError, match="where is on cpu"):
        F.solve(np.ones(2), where=np.ones(1, bool))
