"""Our CSR and BSR products, on a solid with 3×3 blocks."""

from functools import partial

import cupy

import blocksolve as bs
from bench.gpu import workloads
from bench.gpu.timing import poison, scales, time_graph
from bench.gpu.workloads import Jobs, Problem, Result, Sizes


def jobs(sizes: Sizes) -> Jobs:
    for problem in workloads.products(sizes):
        yield partial(multiply, problem, blocked=False)
        yield partial(multiply, problem, blocked=True)


def multiply(problem: Problem, blocked: bool) -> Result:
    A = bs.BSR(problem.A.tobsr((3, 3))) if blocked else bs.CSR(problem.A)
    x, on_gpu, factors = problem.b, A.to("cuda"), scales(A.data.nbytes)
    answers = [cupy.empty(x.shape, x.dtype) for _ in factors]
    steps = [
        partial(on_gpu.with_values(cupy.asarray(factor * A.data)).matvec, cupy.asarray(x), out=y)
        for factor, y in zip(factors, answers, strict=True)
    ]
    timing = time_graph(steps, partial(poison, answers))
    error = max(problem.check(y.get() / factor) for factor, y in zip(factors, answers, strict=True))
    return timing | {
        "work": problem.name,
        "solver": "blocksolve BSR" if blocked else "blocksolve CSR",
        "error": error,
        "dtype": x.dtype.name,
        "bytes": A.data.nbytes + 4 * (A.indices.size + A.indptr.size) + 2 * x.nbytes,
        "flops": 2 * A.data.size,
    }
