"""Promise 4: inputs are never changed, and factors and preconditioners are snapshots."""

import numpy as np
import pytest

import blocksolve as bs
from tests import patterns
from tests.oracles import assert_same_bits
from tests.problems import make_problem
from tests.promises.jobs import make_job, numbers
from tests.storage import STORED_ORDERS
from tests.targets import fetch, open_target


def test_no_step_changes_its_inputs(target, name):
    job = make_job(name, target)
    inputs = [target.put(array) for array in job.inputs]
    job.step(*inputs, out=job.step(*inputs))
    for array, original in zip(inputs, job.inputs, strict=True):
        assert_same_bits(fetch(array), original)


def test_every_step_takes_read_only_inputs(name):
    with open_target("cpu") as cpu:
        job = make_job(name, cpu)
        frozen = [np.frombuffer(array.tobytes()).reshape(array.shape) for array in job.inputs]
        assert_same_bits(fetch(numbers(job.step(*frozen))), job.run(cpu))


READERS = {
    "factor": lambda A, b, device: bs.factor(A, device=device).factor_solve(A, b),
    "schur": lambda A, b, device: bs.factor(A, device=device).schur(A),
    "sym": lambda A, b, device: bs.factor(A, device=device).refactor(-A.data),
    "gen": lambda A, b, device: bs.factor(A, assume_a="gen", device=device).logdet(),
    "cg": lambda A, b, device: bs.cg(A, b, maxiter=1, device=device),
    "ilu0": lambda A, b, device: bs.ilu0(A, device=device).refactor(A),
    "quantize": lambda A, b, device: bs.quantize(A, blocksize=3, device=device).update(A),
    "sum": lambda A, b, device: bs.CSR(A).to(device) + A,
    "hessian": lambda A, b, device: bs.hessian(A, A, b),
}


def test_values_and_right_hand_sides_are_never_changed(target, family):
    problem = make_problem(family, batch=2)
    values, b = target.put(problem.values), target.put(problem.rhs(2))
    F = bs.factor(problem.matrix.with_values(values))
    F.refactor(values).solve(b)
    F.factor_solve(values, b)
    assert_same_bits(fetch(values), problem.values)
    assert_same_bits(fetch(b), problem.rhs(2))


@pytest.mark.parametrize("order", [name for name in STORED_ORDERS if name != "dense"])
def test_a_scipy_matrix_is_never_changed(target, order):
    problem = make_problem(patterns.mesh(3, 4, dofs=2))
    A, twin = (STORED_ORDERS[order](problem.scipy) for _ in range(2))
    for read in READERS.values():
        read(A, problem.rhs(), target.device)
    with pytest.raises(bs.NotPositiveDefiniteError):
        target.factor(A, assume_a="pos").refactor(-A.data)
    for name in ("data", "row", "col") if order == "coo" else ("data", "indices", "indptr"):
        assert_same_bits(getattr(A, name), getattr(twin, name))
        assert getattr(A, name).flags.writeable


def test_a_factor_is_a_snapshot(target, family):
    problem = make_problem(family)
    values, b = target.put(problem.values), problem.rhs()
    F = bs.factor(problem.matrix.with_values(values))
    before = target.solve(F, b), F.logdet(), F.rcond()
    target.overwrite(values, np.full(values.shape, np.nan))
    np.testing.assert_equal((target.solve(F, b), F.logdet(), F.rcond()), before)


@pytest.mark.parametrize("make", [bs.jacobi, bs.sgs, bs.ilu0, bs.quantize])
def test_so_is_a_preconditioner_or_a_quantized_product(target, make):
    problem = make_problem(patterns.mesh(2, 4, dofs=3))
    values, b = target.put(problem.values), problem.rhs()
    made = make(problem.matrix.with_values(values))
    before = target.multiply(made, b)
    target.overwrite(values, np.full(values.shape, np.nan))
    assert_same_bits(target.multiply(made, b), before)


def test_a_result_is_not_overwritten_by_the_next(target, name):
    job = make_job(name, target)
    first = numbers(job.step(*map(target.put, job.inputs)))
    before = fetch(first)
    job.run(target, job.inputs[0], 2 * job.inputs[1])
    job.run(target, 2 * job.inputs[0], job.inputs[1])
    assert_same_bits(fetch(first), before)
