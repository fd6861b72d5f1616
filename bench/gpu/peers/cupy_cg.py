"""CuPy's `cg`. It has no block format, so the matrix and block Jacobi are both CSR."""

from typing import Any

import cupy
import cupyx.scipy.sparse
import cupyx.scipy.sparse.linalg

from bench import problems
from bench.accuracy import KRYLOV_TOLERANCE
from bench.gpu.timing import time_calls
from bench.gpu.workloads import Problem, Result


def solve(problem: Problem) -> Result:
    A = cupyx.scipy.sparse.csr_matrix(problem.A.tocsr())
    M = cupyx.scipy.sparse.csr_matrix(problems.block_jacobi(problem.A).tocsr())
    b = cupy.asarray(problem.b)
    calls: list[None] = []
    answers: list[Any] = []

    def count(x: cupy.ndarray) -> None:
        calls.append(None)

    def step() -> None:
        answers[:] = cupyx.scipy.sparse.linalg.cg(A, b, rtol=KRYLOV_TOLERANCE, M=M)

    # This call also compiles, which could outlast the time that sampling allows for warming up.
    cupyx.scipy.sparse.linalg.cg(A, b, rtol=KRYLOV_TOLERANCE, M=M, callback=count)
    timing = time_calls([step], answers.clear)
    error = problem.check(answers[0].get())
    result = {"work": problem.name, "solver": "cupy", "error": error, "iterations": len(calls)}
    return result | timing
