"""`shift=` and `where=` on the step."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests import patterns
from tests.constraints import MAKERS
from tests.oracles import assert_close, assert_same_bits, assert_solves
from tests.problems import B, S
from tests.targets import fetch


@pytest.mark.parametrize("shape", [(), (1,), (2,)], ids=["number", "by row", "by world"])
@pytest.mark.parametrize("assume_a", MAKERS)
def test_a_shift_is_added_to_the_diagonal_for_one_call(target, family, assume_a, shape, rng):
    problem = MAKERS[assume_a](family, batch=2)
    shift = rng.uniform(0, 0.02, {(): (), (1,): problem.n, (2,): (2, problem.n)}[shape])
    F, b, values = (
        target.factor(problem.matrix, assume_a=assume_a),
        problem.rhs(),
        problem.values.copy(),
    )
    x = F.factor_solve(problem.values, b, shift=target.put(shift) if shape else shift)
    for world, added in enumerate(np.broadcast_to(shift, b.shape)):
        assert_solves(problem.dense[world] + np.diag(added), x[world], b[world])
    assert_same_bits(problem.values, values)
    assert_same_bits(F.refactor(problem.values, shift=shift).solve(b), x)
    problem.assert_solved(F.refactor(problem.values).solve(b), b)


def test_a_shift_may_widen_the_kind_or_be_the_fault(target):
    F = target.factor(S)
    assert_close(F.factor_solve(S, B, shift=-3.5), np.linalg.solve(S - 3.5 * np.eye(2), B))
    assert F.assume_a == "sym"
    with pytest.raises(bs.NonFiniteError, match=r"A\[1, 1\]"):
        F.refactor(S, shift=[0, np.nan])
    with pytest.raises(ValueError, match=r"shift must.*\(2,\)"):
        F.refactor(S, shift=np.ones(3))


def test_a_shift_fills_a_diagonal_that_is_not_stored(fast_target):
    A, b = sp.csr_array(np.roll(np.eye(20), 1, axis=1)), np.arange(20.0)
    F = fast_target.factor(A, assume_a="gen", errors="status")
    assert_solves(A + 3 * sp.eye_array(20), F.factor_solve(A, b, shift=3), b)


@pytest.mark.parametrize("changed", [None, "worlds", "blocks"])
@pytest.mark.parametrize("where", ["worlds", "blocks"])
@pytest.mark.parametrize("assume_a", MAKERS)
def test_where_leaves_out_both_halves_of_a_step(target, assume_a, where, changed, rng):
    pattern = patterns.side_by_side(patterns.full(3), patterns.chain(9), patterns.diagonal(1))
    old, new = (MAKERS[assume_a](pattern, batch=6, seed=seed) for seed in (0, 1))
    F, b = target.factor(old.matrix, assume_a=assume_a), old.rhs()
    masks = [
        name and rng.random((6, 3) if name == "blocks" else 6) < 0.6 for name in (where, changed)
    ]
    solved, factored = (
        True
        if mask is None
        else np.broadcast_to(mask.reshape(6, -1), (6, 3))[:, F.plan.block_of_row]
        for mask in masks
    )
    on_device = [mask if mask is None else target.put(mask) for mask in masks]
    out = target.blank(b.shape, b.dtype)
    F.factor_solve(new.values, target.put(b), out=out, where=on_device[0], changed=on_device[1])
    model = np.where((solved & factored)[..., None], new.dense, old.dense)
    expected = np.linalg.solve(model, b[..., None])[..., 0]
    assert np.all(fetch(out)[~solved] == -7e7)
    assert_close(fetch(out)[solved], expected[solved], 10)
    assert_close(F.solve(b), expected, 10)
