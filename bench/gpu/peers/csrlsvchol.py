"""cuSOLVER's sparse Cholesky solve. It keeps nothing, so each call includes its analysis.

CuPy's `lschol` would order by RCM, so the routine is called directly, with METIS.
"""

from functools import partial

import cupy
import numpy as np

from bench.gpu import workloads
from bench.gpu.timing import poison, time_calls
from bench.gpu.workloads import Jobs, Problem, Result, Sizes

METIS = 3


def jobs(sizes: Sizes) -> Jobs:
    return (partial(solve, problem) for problem in workloads.meshes(sizes))


def solve(problem: Problem) -> Result:
    A, n = problem.A, len(problem.b)
    inputs = [cupy.asarray(array) for array in (A.data, A.indptr, A.indices, problem.b)]
    values, indptr, indices, b = (array.data.ptr for array in inputs)
    answer, failed_row = cupy.empty(n, np.float64), np.zeros(1, np.int32)
    x, singularity = answer.data.ptr, failed_row.ctypes.data
    handle = cupy.cuda.device.get_cusolver_sp_handle()
    general = cupy.cuda.cusparse.createMatDescr()

    def step() -> None:
        cupy.cuda.cusolver.dcsrlsvchol(
            handle, n, A.nnz, general, values, indptr, indices, b, 0.0, METIS, x, singularity
        )

    timing = time_calls([step], partial(poison, [answer]))
    error = problem.check(answer.get())
    return {"work": problem.name, "solver": "csrlsvchol", "error": error, **timing}
