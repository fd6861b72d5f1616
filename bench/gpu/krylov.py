"""Our `cg` with block Jacobi on a soft solid, in float64 and int8, and then CuPy's.

Each starts from a matrix and a preconditioner that are on the GPU; in int8 the quantizing is timed
too. They are timed as calls, because a graph would need the number of iterations beforehand.
"""

from functools import partial

import cupy

import blocksolve as bs
from bench.accuracy import KRYLOV_TOLERANCE
from bench.gpu import workloads
from bench.gpu.timing import poison, time_calls
from bench.gpu.workloads import Jobs, Problem, Result, Sizes

# An iteration at the least reads and writes the iterate, the residual and the direction.
VECTOR_PASSES = 6


def jobs(sizes: Sizes) -> Jobs:
    problem = workloads.soft_solid(sizes)
    yield partial(solve, problem, quantized=False)
    yield partial(solve, problem, quantized=True)
    from bench.gpu.peers import cupy_cg  # only now, so that its absence cannot cost our figures

    yield partial(cupy_cg.solve, problem)


def solve(problem: Problem, quantized: bool) -> Result:
    exact = bs.BSR(problem.A).to("cuda")
    A = bs.quantize(exact) if quantized else exact
    solver = bs.KrylovSolver(A, "cg", M=bs.jacobi(A), rtol=KRYLOV_TOLERANCE)
    b, x = cupy.asarray(problem.b), cupy.empty(problem.b.shape, problem.b.dtype)
    iterations = solver.solve(b, out=x).iterations  # compiles

    def step() -> None:
        if quantized:
            A.update(exact.data)
        solver.solve(b, out=x)

    timing = time_calls([step], partial(poison, [x]))
    inverse = problem.A.blocksize[0] * b.size  # the entries of the preconditioner
    return timing | {
        "work": problem.name,
        "solver": "blocksolve int8" if quantized else "blocksolve",
        "error": problem.check(x.get()),
        "iterations": iterations,
        "dtype": b.dtype.name,
        "bytes": iterations * (A.nbytes + inverse * b.itemsize + VECTOR_PASSES * b.nbytes),
        "flops": iterations * 2 * (problem.A.data.size + inverse),
    }
