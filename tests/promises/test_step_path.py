"""Promise 5: after its first call, a step neither compiles, allocates arrays nor reads back."""

import numpy as np
import pytest

import blocksolve as bs
from tests.oracles import assert_same_bits
from tests.problems import SMALL_FAMILIES, make_problem
from tests.promises.jobs import KRYLOV_JOBS, make_job, numbers
from tests.promises.watching import BOOKKEEPING_BYTES, no_set_up
from tests.storage import unsorted_csr
from tests.targets import fetch, open_target


def test_no_second_step_of_any_kind_has_set_up(name, set_threads):
    set_threads(1 if name in KRYLOV_JOBS else 2)  # a starved pool would queue their many calls
    with open_target("cpu") as cpu:
        job = make_job(name, cpu, worlds=1000)
    out = job.step(*job.inputs)
    assert numbers(out).nbytes > 1.5 * BOOKKEEPING_BYTES
    job.inputs[0][5] = np.nan
    with no_set_up():
        assert job.step(*job.inputs, out=out) is out


@pytest.mark.parametrize("target", ["executor"], indirect=True)
def test_nor_does_it_allocate_on_a_gpu_or_cross_to_the_host(target, name):
    job, log = make_job(name, target), target.machine
    inputs = [target.put(array) for array in job.inputs]
    out = job.step(*inputs, out=job.step(*inputs))
    allocations, uploads, downloads = log.allocations, log.uploads, log.downloads
    job.step(*inputs, out=out)
    assert (log.allocations, log.uploads) == (allocations, uploads)
    assert log.downloads == downloads or name in KRYLOV_JOBS  # they ask whether they are done


def step(F, A, b, out):
    F.refactor(A.data).solve(b, out=out)
    A.matvec(out, out=out)
    F.factor_solve(A.data, out, out=out)


def many_worlds(family):
    problem = make_problem(family, batch=3400 if family in SMALL_FAMILIES else 170)
    assert problem.rhs().nbytes > 3 * BOOKKEEPING_BYTES
    return problem


@pytest.mark.parametrize("columns", [None, 4])
@pytest.mark.parametrize("errors", ["raise", "status"])
def test_a_second_step_has_no_set_up(family, columns, errors):
    problem = many_worlds(family)
    A, b = problem.matrix, problem.rhs(columns)
    arguments = bs.factor(A, errors=errors), A, b, np.empty_like(b)
    step(*arguments)
    with no_set_up():
        step(*arguments)


@pytest.mark.parametrize("errors", ["raise", "status"])
def test_nor_has_an_indefinite_one(errors):
    problem = make_problem("diagonal", batch=40_000)
    A, b = problem.matrix, problem.rhs()
    arguments = bs.factor(A, errors=errors, assume_a="sym"), A, b, np.empty_like(b)
    step(*arguments)
    with no_set_up():
        step(*arguments)


def test_nor_has_one_that_must_merge_cast_and_gather():
    problem = make_problem("tree")
    stored = unsorted_csr(problem.scipy)
    values = np.asfortranarray([stored.data] * 1000)
    A, b = bs.CSR((values, stored.indices, stored.indptr)), np.ones((1000, problem.n), np.float32)
    arguments = bs.factor(A), A, b, np.empty(b.shape)
    step(*arguments)
    with no_set_up():
        step(*arguments)


def test_nor_has_one_with_read_only_input_and_a_failed_world(family):
    problem = many_worlds(family)
    A, b = problem.matrix, problem.rhs()
    F, out = bs.factor(A, errors="status"), np.empty_like(b)
    step(F, A, b, out)
    A.data[5] = np.nan
    A.data.flags.writeable = b.flags.writeable = False
    with no_set_up():
        step(F, A, b, out)
    assert np.flatnonzero(F.status).tolist() == [5]


@pytest.mark.parametrize("columns", [None, 4])
def test_a_captured_step_reads_the_values_of_the_moment(cuda_target, family, columns):
    old, new = (make_problem(family, batch=2, seed=seed) for seed in (1, 2))
    b = new.rhs(columns)
    with cuda_target.xp.cuda.Stream(non_blocking=True) as stream:
        A, out = old.matrix.to(cuda_target.device), cuda_target.blank(b.shape, b.dtype)
        arguments = bs.factor(A, errors="status"), A, cuda_target.put(b), out
        step(*arguments)
        stream.begin_capture()
        step(*arguments)
        graph = stream.end_capture()

        cuda_target.overwrite(A.data, new.values)
        graph.launch(stream)
        replayed = fetch(out)
        step(*arguments)
        assert_same_bits(replayed, fetch(out))
