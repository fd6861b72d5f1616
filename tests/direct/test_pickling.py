"""Plans and factors travel between processes."""

import copy
import pickle

import numpy as np
import pytest

import blocksolve as bs
from blocksolve import _version
from tests.environment import run_python
from tests.oracles import assert_close, assert_same_bits
from tests.problems import B, S, X, make_problem
from tests.storage import split_and_shuffled
from tests.targets import fetch


def round_trip(thing):
    return pickle.loads(pickle.dumps(thing))


@pytest.mark.parametrize("batch", [None, 3])
def test_a_copy_solves_with_the_same_bits(target, family, dtype, batch):
    problem = make_problem(family, dtype, batch)
    F, b = target.factor(problem.matrix, errors="status"), problem.rhs(2)
    twin = round_trip(F)
    assert repr(twin) == repr(F)
    assert_same_bits(target.solve(twin, b), target.solve(F, b))
    np.testing.assert_array_equal(twin.logdet(), F.logdet())


@pytest.mark.parametrize("duplicate", [round_trip, copy.copy, copy.deepcopy])
def test_a_copy_has_a_life_of_its_own(target, duplicate):
    problem = make_problem("tree")
    A, b = split_and_shuffled(problem.scipy), problem.rhs()
    F = target.factor(A)
    twin = duplicate(F).refactor(2 * A.data)
    problem.assert_solved(target.solve(twin, 2 * b), b)
    problem.assert_solved(target.solve(F, b), b)


def test_a_copy_remembers_which_worlds_failed(target):
    twin = round_trip(target.factor([S, -S], errors="status"))
    assert fetch(twin.status).tolist() == [0, 1]
    assert np.isnan(target.solve(twin, [B, B])).tolist() == [[False, False], [True, True]]


def test_a_copy_of_a_failed_factor_raises_until_it_is_repaired(target):
    F = target.factor(S, assume_a="pos")
    with pytest.raises(bs.NotPositiveDefiniteError):
        F.refactor(-S)
    twin = round_trip(F)
    with pytest.raises(bs.NotPositiveDefiniteError):
        twin.solve(B)
    assert_close(twin.factor_solve(S, B), X)


def test_a_plan_that_has_served_any_device_can_be_copied(target, rng):
    problem = make_problem("tree")
    plan = bs.analyze(problem.pattern, ordering=rng.permutation(problem.n))
    plan.factor(problem.values, device=target.device)
    twin, b = round_trip(plan), problem.rhs()
    assert str(twin) == str(plan)
    assert_same_bits(twin.perm, plan.perm)
    problem.assert_solved(twin.factor(problem.values).solve(b), b)


@pytest.mark.parametrize(
    "make", [bs.analyze, bs.factor, bs.jacobi, bs.quantize, lambda _: bs.Assembler(2, [[0, 1]])]
)
def test_private_tables_of_another_version_are_refused(monkeypatch, make):
    with monkeypatch.context() as patch:
        patch.setattr(_version, "__version__", "0.0.7")
        pickled, matrix = pickle.dumps(make(S)), pickle.dumps(bs.CSR(S))
    with pytest.raises(pickle.UnpicklingError, match=rf"0\.0\.7.*{bs.__version__}.*again"):
        pickle.loads(pickled)
    assert_close(pickle.loads(matrix) @ X, B)


def test_a_fresh_process_carries_on(fast_target, tmp_path):
    problem = make_problem("mixed", batch=9)
    A, b = problem.matrix.to(fast_target.device), problem.rhs()
    F, path = bs.factor(A), tmp_path / "objects"
    path.write_bytes(pickle.dumps((A, F.plan, F, b)))
    script = """
        import pathlib, pickle, sys

        path = pathlib.Path(sys.argv[1])
        A, plan, F, b = pickle.loads(path.read_bytes())
        solutions = F.solve(b), plan.factor(A).solve(b), F.refactor(A).solve(b)
        path.write_bytes(pickle.dumps(solutions))
    """
    run_python(script, path)
    assert_same_bits(np.array(pickle.loads(path.read_bytes())), np.array([F.solve(b)] * 3))
