"""After its first call, a step neither compiles nor allocates arrays, and a GPU can record it."""

import contextlib
import tracemalloc

import numpy as np
import pytest
from numba.core import event

import blocksolve as bs
from tests.oracles import assert_same_bits
from tests.problems import SMALL_FAMILIES, make_problem
from tests.storage import unsorted_csr
from tests.targets import fetch

# A step makes a few tuples and views. The vectors of the problems below are several times this.
BOOKKEEPING_BYTES = 24_000


@contextlib.contextmanager
def no_set_up(allowed=BOOKKEEPING_BYTES):
    with event.install_recorder("numba:compiler_lock") as compilations:
        tracemalloc.start()
        try:
            yield
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < allowed
    assert not compilations.buffer


def step(F, A, b, out):
    F.refactor(A.data).solve(b, out=out)
    A.matvec(out, out=out)
    F.factor_solve(A.data, out, out=out)


def many_worlds(family):
    problem = make_problem(family, batch=2000 if family in SMALL_FAMILIES else 100)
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
