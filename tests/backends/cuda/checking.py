"""Check a family of factor kernels against LAPACK, and against itself in other thread orders."""

import numpy as np
import scipy.linalg

import blocksolve as bs
from tests.cuda_host import ORDERS
from tests.oracles import assert_close, assert_same_bits, tolerance
from tests.targets import fetch

# Problems with more rows than this are judged by their backward error alone.
DENSE_ORACLE_ROWS = 400


def capture(cupy, step):
    stream = cupy.cuda.Stream()
    with bs.stream(stream):
        stream.begin_capture()
        try:
            step()
        finally:
            graph = stream.end_capture()
    return graph


def orders_of(target):
    """Repeat a loop's body in each order of threads. A real GPU chooses its own."""
    for order in ORDERS:
        if target.machine:
            target.machine.order = order
        yield order


def check_factor(target, problem, columns=None, **options):
    """Fused, in place and apart, a step gives one answer, which is LAPACK's. Return the factor."""
    F = target.factor(problem.matrix, errors="status", **options)
    b = problem.rhs(columns)
    expected = target.solve(F, b)
    problem.assert_solved(expected, b)
    values = target.put(problem.values)
    for _ in orders_of(target):
        x = target.put(b)
        assert_same_bits(fetch(F.factor_solve(values, x, out=x)), expected)
    assert_same_bits(target.solve(F, b), expected)
    if problem.n <= DENSE_ORACLE_ROWS:
        _compare_with_lapack(F, problem, expected, b)
    # The estimate starts from the CPU's probe, so the two agree as far as the solves do.
    rcond = np.asarray(bs.factor(problem.matrix, device="cpu", **options).rcond())
    assert np.all(abs(F.rcond() - rcond) <= tolerance(b.dtype))
    return F


def _compare_with_lapack(F, problem, x, b):
    stack = problem.dense.reshape(-1, problem.n, problem.n)
    x, b = (array.reshape(len(stack), problem.n, -1) for array in (x, b))
    for dense, solution, rhs in zip(stack, x, b, strict=True):
        exact = scipy.linalg.cho_solve(scipy.linalg.cho_factor(dense), rhs.astype(np.float64))
        assert_close(solution, exact, amplification=np.linalg.cond(dense))
    gap = abs(F.logdet() - np.linalg.slogdet(stack).logabsdet)
    assert np.all(gap <= problem.n * tolerance(x.dtype))


def check_failure(target, problem, world, row, **options):
    """A negative diagonal flags its own row and world, and leaves the others' bits alone."""
    F, b = target.factor(problem.matrix, errors="status", **options), problem.rhs()
    expected, values = target.solve(F, b), problem.values.copy()
    values[world, problem.slot(row, row)] = -1
    expected[world] = np.nan
    status = np.where(np.arange(len(b)) == world, row + 1, 0)
    for _ in orders_of(target):
        x = fetch(F.factor_solve(target.put(values), target.put(b)))
        np.testing.assert_array_equal(x, expected)
        np.testing.assert_array_equal(fetch(F.status), status)


def check_position(target, problem, **options):
    """A world's bits do not depend on its place in the batch."""
    F, b = target.factor(problem.matrix, errors="status", **options), problem.rhs()
    expected = target.solve(F, b)
    moved = [target.put(np.roll(array, 3, axis=0)) for array in (problem.values, b)]
    assert_same_bits(fetch(F.factor_solve(*moved)), np.roll(expected, 3, axis=0))


def step_launches(machine, F, problem, columns=None):
    """The launches of one fused step on the executor, without the check of symmetry."""
    machine.launches.clear()
    F.factor_solve(problem.values, problem.rhs(columns))
    return [launch for launch in machine.launches if launch.kernel != "check_mirrors"]
