"""Our own CPU back end on the meshes, with every core of the GPU's host."""

import statistics
import time
from functools import partial

import numpy as np

import blocksolve as bs
from bench.gpu import workloads
from bench.gpu.workloads import Jobs, Problem, Result, Sizes

SAMPLES = 5


def jobs(sizes: Sizes) -> Jobs:
    return (partial(refactor_and_solve, problem) for problem in workloads.meshes(sizes))


def refactor_and_solve(problem: Problem) -> Result:
    lower = workloads.lower(problem.A)
    F = bs.factor(lower, uplo="L", device="cpu", errors="status")
    x, samples, errors = F.solve(problem.b), [], []
    for scale in 2.0 ** np.arange(1, SAMPLES + 1):
        values = scale * lower.data
        start = time.perf_counter()
        F.refactor(values).solve(problem.b, out=x)
        samples.append(time.perf_counter() - start)
        errors.append(problem.check(scale * x))
    return {
        "work": problem.name,
        "solver": "cpu",
        "error": max(errors),
        "seconds": statistics.median(samples),
        "samples": samples,
        "method": f"host clock, {bs.get_num_threads()} threads",
    }
