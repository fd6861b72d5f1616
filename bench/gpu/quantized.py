"""Our int8 block product on a flow matrix, and cuSPARSE's CSR product. Vectors are float32.

They share a stage because the matrix takes longer to generate than both take to time.
"""

from functools import partial

import cupy

import blocksolve as bs
from bench.accuracy import int8_product_check
from bench.gpu import workloads
from bench.gpu.timing import poison, scales, time_graph
from bench.gpu.workloads import Jobs, Problem, Result, Sizes


def jobs(sizes: Sizes) -> Jobs:
    problem = workloads.flow(sizes)
    yield partial(multiply, problem)
    from bench.gpu.peers import cusparse  # only now, so that its absence cannot cost our figure

    yield partial(cusparse.multiply, problem._replace(A=problem.A.tocsr()))


def multiply(problem: Problem) -> Result:
    A, x = bs.BSR(problem.A).to("cuda"), problem.b
    nbytes = bs.quantize(A).nbytes
    factors = scales(nbytes)
    copies = [bs.quantize(factor * A, keep_exact=False) for factor in factors]
    answers = [cupy.empty(x.shape, x.dtype) for _ in factors]
    steps = [
        partial(Q.matvec, cupy.asarray(x), out=y) for Q, y in zip(copies, answers, strict=True)
    ]
    timing = time_graph(steps, partial(poison, answers))
    check = int8_product_check(problem.A, x)
    error = max(check(y.get() / factor) for factor, y in zip(factors, answers, strict=True))
    return timing | {
        "work": problem.name,
        "solver": "blocksolve",
        "error": error,
        "dtype": x.dtype.name,
        "bytes": nbytes + 2 * x.nbytes,
        "flops": 2 * problem.A.data.size,
    }
