"""cuDSS through nvmath: numeric factorization and solve on a ready plan."""

from functools import partial

import cupy
import cupyx.scipy.sparse
from nvmath.sparse import advanced

from bench.gpu import workloads
from bench.gpu.timing import time_calls
from bench.gpu.workloads import Jobs, Problem, Result, Sizes


def jobs(sizes: Sizes) -> Jobs:
    return (partial(refactor_and_solve, problem) for problem in workloads.meshes(sizes))


def refactor_and_solve(problem: Problem) -> Result:
    lower, b = cupyx.scipy.sparse.csr_matrix(workloads.lower(problem.A)), cupy.asarray(problem.b)
    options = {
        "sparse_system_type": advanced.DirectSolverMatrixType.SPD,
        "sparse_system_view": advanced.DirectSolverMatrixViewType.LOWER,
    }
    answers = []
    with advanced.DirectSolver(lower, b, options=options) as solver:

        def step() -> None:
            solver.factorize()
            answers.append(solver.solve())

        solver.plan()
        timing = time_calls([step])
        error = max(problem.check(x.get()) for x in answers)
    return {"work": problem.name, "solver": "cudss", "error": error, **timing}
