"""Our fused step on batches in float32: humanoids, and dense matrices."""

from functools import partial

import blocksolve as bs
from bench.gpu import workloads
from bench.gpu.ours import time_solves
from bench.gpu.workloads import Jobs, Result, Sizes


def jobs(sizes: Sizes) -> Jobs:
    yield partial(humanoids, sizes)
    yield partial(dense, sizes)


def humanoids(sizes: Sizes) -> Result:
    problem = workloads.humanoids(sizes)
    F = bs.factor(bs.CSR(tuple(problem.A), uplo="L"), device="cuda", errors="status")
    return time_solves(problem, F, problem.A.values, F.factor_solve)


def dense(sizes: Sizes) -> Result:
    problem = workloads.dense(sizes)
    F = bs.factor(problem.A, uplo="L", device="cuda", errors="status")  # cuSOLVER's triangle
    return time_solves(problem, F, problem.A, F.factor_solve)
