"""cuSOLVER's batched Cholesky factorization and solve, on dense copies of the batches.

It works in place. CuPy's `posv` would add copies and allocations, so the two routines are called
directly, and their inputs are restored between samples, untimed.
"""

from functools import partial
from typing import Any

import cupy
import numpy as np

from bench.gpu import workloads
from bench.gpu.timing import scales, time_calls
from bench.gpu.workloads import Jobs, Problem, Result, Sizes

LOWER = 0  # CUBLAS_FILL_MODE_LOWER


def jobs(sizes: Sizes) -> Jobs:
    problem = workloads.humanoids(sizes)
    yield partial(factor_and_solve, problem._replace(A=problem.A.dense()))
    yield partial(factor_and_solve, workloads.dense(sizes))


def factor_and_solve(problem: Problem) -> Result:
    (worlds, n), handle = problem.b.shape, cupy.cuda.device.get_cusolver_handle()
    stack, b = cupy.asarray(problem.A), cupy.asarray(problem.b)
    info = cupy.empty(worlds, np.int32)
    copies = [(stack.copy(), b.copy()) for _ in scales(stack.nbytes)]

    def step(matrices: Any, vectors: Any) -> None:
        A, x, status = matrices.data.ptr, vectors.data.ptr, info.data.ptr
        cupy.cuda.cusolver.spotrfBatched(handle, LOWER, n, A, n, status, worlds)
        cupy.cuda.cusolver.spotrsBatched(handle, LOWER, n, 1, A, n, x, n, status, worlds)

    def restore() -> None:
        for A, x in copies:
            cupy.copyto(A, stack)
            cupy.copyto(x, b)

    steps = [partial(step, _addresses(A), _addresses(x)) for A, x in copies]
    timing = time_calls(steps, restore, in_place=True)
    error = max(problem.check(x.get()) for _, x in copies)
    return {"work": problem.name, "solver": "cusolver", "error": error, **timing}


def _addresses(batch: Any) -> Any:
    """A device array of pointers, one to each world."""
    return cupy.asarray(batch.data.ptr + batch.strides[0] * np.arange(len(batch), dtype=np.uint64))
