"""cuSPARSE's CSR product. CuPy does not offer its block product."""

from functools import partial

import cupy
import cupyx.cusparse
import cupyx.scipy.sparse

from bench.gpu import workloads
from bench.gpu.timing import scales, time_calls
from bench.gpu.workloads import Jobs, Problem, Result, Sizes


def jobs(sizes: Sizes) -> Jobs:
    return (partial(multiply, problem) for problem in workloads.products(sizes))


def multiply(problem: Problem) -> Result:
    x = problem.b
    # Not NaN: the product adds zero times what is there.
    answers = [cupy.zeros(x.shape, x.dtype) for _ in scales(problem.A.data.nbytes)]

    def step(A: cupyx.scipy.sparse.csr_matrix, x: cupy.ndarray, y: cupy.ndarray) -> None:
        cupyx.cusparse.spmv(A, x, y=y)

    steps = [
        partial(step, cupyx.scipy.sparse.csr_matrix(problem.A), cupy.asarray(x), y) for y in answers
    ]
    timing = time_calls(steps)
    error = max(problem.check(y.get()) for y in answers)
    return {"work": problem.name, "solver": "cusparse", "error": error, **timing}
