"""Our `refactor` and `solve` on the solid and the cloth, in float64."""

from functools import partial
from typing import Any

import blocksolve as bs
from bench.gpu import workloads
from bench.gpu.ours import time_solves
from bench.gpu.workloads import Jobs, Problem, Result, Sizes


def jobs(sizes: Sizes) -> Jobs:
    return (partial(refactor_and_solve, problem) for problem in workloads.meshes(sizes))


def refactor_and_solve(problem: Problem) -> Result:
    lower = workloads.lower(problem.A)
    F = bs.factor(lower, uplo="L", device="cuda", errors="status")

    def step(values: Any, b: Any, out: Any) -> None:
        F.refactor(values).solve(b, out=out)

    return time_solves(problem, F, lower.data, step)
