"""Our masked step on humanoids, a batch of constraint systems, and a solid's Schur complement."""

from functools import partial

import cupy
import numpy as np

import blocksolve as bs
from bench import problems
from bench.accuracy import residual_check, solution_check
from bench.gpu import workloads
from bench.gpu.ours import time_solves
from bench.gpu.timing import poison, scales, time_graph
from bench.gpu.workloads import Jobs, Problem, Result, Sizes

CHOSEN_SHARE = 0.1
DOFS, CONSTRAINTS = 27, 12
SOLID_SIDE, CONTACTS = 15, 100  # about 10,000 rows


def jobs(sizes: Sizes) -> Jobs:
    for choice in "all", "contiguous", "random":
        yield partial(refactor, sizes, choice)
    yield partial(constraints, sizes)
    yield partial(schur, *((2, 3) if sizes.tiny else (SOLID_SIDE, CONTACTS)))


def refactor(sizes: Sizes, choice: str) -> Result:
    problem, count = workloads.humanoids(sizes), max(int(CHOSEN_SHARE * sizes.worlds), 1)
    values, mask = problem.A.values, (np.arange(sizes.worlds) < count) | (choice == "all")
    if choice == "random":
        np.random.default_rng(0).shuffle(mask)
    F = bs.factor(bs.CSR(tuple(problem.A), uplo="L"), device="cuda", errors="status")
    where, factors = cupy.asarray(mask), scales(values[mask].nbytes)
    steps = [partial(F.refactor, cupy.asarray(factor * values), where=where) for factor in factors]
    timing = time_graph(steps, lambda: None)
    x = F.solve(cupy.asarray(problem.b)).get()
    return timing | {
        "work": f"refactor-{choice}",
        "solver": "blocksolve",
        "error": problem.check(np.where(mask[:, None], factors[-1] * x, x)),
        "dtype": values.dtype.name,
        "bytes": int(mask.sum() * (values.shape[1] + F.plan.nnz) * values.itemsize),
        "flops": float(mask.sum() * F.plan.flops),
    }


def constraints(sizes: Sizes) -> Result:
    K = problems.dense_batch(sizes.worlds, DOFS + CONSTRAINTS, np.float32)
    K[:, DOFS:, DOFS:] = 0
    b = problems.vectors(*K.shape[:2], dtype=np.float32)
    F = bs.factor(K, uplo="L", assume_a="sym", device="cuda", errors="status")
    return time_solves(Problem("kkt", K, b, solution_check(K, b)), F, K, F.factor_solve)


def schur(side: int, contacts: int) -> Result:
    """One factor serves every replay, so it may stay in the L2 cache."""
    A, J = problems.springs(side, side, side), problems.contacts(side, contacts)
    F, rows = bs.factor(A, device="cuda", errors="status"), bs.CSR(J).to("cuda")
    out = F.schur(rows)
    timing = time_graph([partial(F.schur, rows, out=out)], partial(poison, [out]))
    expected, x = J @ bs.solve(A, J.T.toarray()), problems.vectors(contacts)
    return timing | {
        "work": "schur",
        "solver": "blocksolve",
        "error": residual_check(out.get(), expected @ x)(x),
        "dtype": out.dtype.name,
        # What the rows reach of the factor is not counted, so this floor is far too low.
        "bytes": int(J.data.nbytes + out.nbytes),
        "flops": float(contacts**2),
    }
