"""Small problems that reach every family of kernels, for compute-sanitizer to watch."""

from functools import partial
from typing import Any
from unittest import mock

import cupy
import numpy as np
import scipy.sparse as sp

import blocksolve as bs
from bench import problems, robots
from bench.accuracy import product_check, solution_check
from bench.gpu import tour_assembly, tour_iterative
from bench.gpu.workloads import Jobs, Sizes
from blocksolve.backends.cuda.direct.packed import part


def jobs(sizes: Sizes) -> Jobs:
    # An overrun into another array of the same pool would look legal to memcheck.
    cupy.cuda.set_allocator(None)
    for dtype in (np.float64,) if sizes.tiny else (np.float32, np.float64):
        yield from jobs_in(dtype, sizes.tiny)


def jobs_in(dtype: type, tiny: bool) -> Jobs:
    for name, A, worlds in _matrices(tiny):
        yield partial(solve, name, sp.csr_array(A, dtype=dtype), worlds)
    for name, A, worlds in _matrices(tiny=True):
        yield partial(take_engine_steps, name, sp.csr_array(A, dtype=dtype), worlds)
    for name, A, worlds in _matrices(tiny):
        yield partial(solve_general, name, sp.csr_array(A, dtype=dtype), worlds)
    yield partial(specialise, dtype)
    yield partial(exchange_rows, dtype)
    yield partial(multiply, dtype)
    yield partial(tour_iterative.follow_edits, dtype)
    yield from tour_iterative.jobs_in(dtype, tiny)
    yield from tour_assembly.jobs_in(dtype)


def solve(name: str, A: sp.csr_array, worlds: int) -> None:
    """Factor with the checks and the condition estimate, solve for columns, and take a step."""
    print(name, A.dtype)
    n, values = A.shape[0], np.tile(A.data, (worlds, 1))
    b = problems.vectors(worlds, n, 3, dtype=A.dtype)
    F = bs.factor(bs.CSR((values, A.indices, A.indptr)), device="cuda")
    x = F.solve(cupy.asarray(b)).get()
    solution_check(A, np.hstack(list(b)))(np.hstack(list(x)))
    b = np.ascontiguousarray(b[..., 0])
    x = F.factor_solve(cupy.asarray(2 * values), cupy.asarray(b)).get()
    solution_check(A, b.T)(2 * x.T)


def take_engine_steps(name: str, A: sp.csr_array, worlds: int) -> None:
    """Under each rule that replaces pivots: a masked step, and a Schur complement."""
    print(name, "with masks", A.dtype)
    n, values = A.shape[0], np.tile(A.data, (worlds, 1))
    b, J = problems.vectors(worlds, n, dtype=A.dtype), sp.eye_array(3, n, dtype=A.dtype)
    expected, x = np.linalg.inv(A.toarray().astype(np.float64))[:3, :3], b[0, :3]
    rules: list[dict[str, Any]] = [{"pivot_floor": 1e-6}, {"assume_a": "sym"}]
    for rule in rules:
        F = bs.factor(bs.CSR((values, A.indices, A.indptr)), device="cuda", **rule)
        product_check(expected, x)(F.schur(J)[-1] @ x)
        changed = np.indices((worlds, len(F.plan.blocks))).sum(axis=0) % 2 == 0
        solution = F.factor_solve(2 * values, b, changed=cupy.asarray(changed))
        solution[changed[:, F.plan.block_of_row]] *= 2
        solution_check(A, b.T)(solution.T)


def solve_general(name: str, A: sp.csr_array, worlds: int) -> None:
    """An LU of the matrix with its rows in other units: a transposed solve, and the determinant."""
    print(name, "as an LU", A.dtype)
    n = A.shape[0]
    A = sp.csr_array(sp.diags_array(np.linspace(1, 2, n, dtype=A.dtype)) @ A)
    batch = bs.CSR((np.tile(A.data, (worlds, 1)), A.indices, A.indptr))
    F = bs.factor(batch, assume_a="gen", device="cuda", errors="status", refine=1)
    b = problems.vectors(worlds, n, dtype=A.dtype)
    solution_check(A.T, b.T)(F.solve(b, transpose=True).T)
    F.logdet()


def specialise(dtype: type) -> None:
    """A robot and a dense block, each with a kernel of its own; and a factor that is not kept."""
    robot = robots.random_inertia([-1, 0, 1, 2, 1, 4, 5, 0, 7, 8, 0, 10, 11, 12], 1).dense()[0]
    A = sp.csr_array(
        sp.block_diag([sp.coo_array(robot), problems.dense_batch(1, 35)[0]]), dtype=dtype
    )
    print("kernels for one pattern", A.dtype)
    values, b = np.tile(A.data, (37, 1)), problems.vectors(37, A.shape[0], dtype=dtype)
    with mock.patch.object(part, "FEWEST_SPECIALISED_BLOCKS", 0):
        for keep, floor in (True, None), (False, 1e-9):
            batch = bs.CSR((values, A.indices, A.indptr))
            F = bs.factor(batch, device="cuda", keep=keep, pivot_floor=floor)
            solution_check(A, b.T)(2 * F.factor_solve(2 * values, b).T)


def exchange_rows(dtype: type) -> None:
    """Zeros on the diagonal: pivots that are planned for a chain, and searched for in a square."""
    chain = sp.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(20, 20))
    A = sp.csr_array(sp.block_diag([chain, 1 - np.eye(40)]), dtype=dtype)
    print("zeros on the diagonal", A.dtype)
    b = problems.vectors(A.shape[0], dtype=dtype)
    for assume_a in "sym", "gen":
        F = bs.factor(A, assume_a=assume_a, device="cuda")
        solution_check(A, b)(F.solve(b))
        F.logdet()


def multiply(dtype: type) -> None:
    A = problems.springs(3, 3, 3).astype(dtype)
    print("products", A.dtype)
    for matrix in (bs.CSR(A), bs.BSR(A.tobsr((3, 3))), bs.BSR(A.tobsr((9, 9)))):
        for shape in [(A.shape[0],), (A.shape[0], 3)]:
            x = problems.vectors(*shape, dtype=dtype)
            doubled = 4 * matrix.to("cuda").T / 2
            product_check(A, x)((doubled @ cupy.asarray(x)).get() / 2)


def _matrices(tiny: bool) -> list[tuple[str, sp.sparray | np.ndarray, int]]:
    """Each with a name and a number of worlds, which fills no whole number of warps."""
    few, many = (1, 2) if tiny else (2, 37)
    humanoid = robots.random_inertia(robots.humanoid_parents(), 1).dense()[0]
    rows = (6,) if tiny else (3, 6, 13, 27, 48, 65, 81)
    dense = [problems.dense_batch(1, n)[0] for n in rows]
    return [
        ("small blocks", sp.block_diag([sp.eye_array(5), sp.coo_array(humanoid), *dense]), many),
        ("chain", problems.poisson(40 if tiny else 6000), few),
        ("large dense", problems.dense_batch(1, 100 if tiny else 150)[0], few),
        *([] if tiny else [("solid", problems.springs(7, 7, 7), few)]),
    ]
