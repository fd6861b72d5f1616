"""What our timed solves share: rotated inputs, the check, and the counts behind a floor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import numpy as np

from bench.gpu.timing import poison, scales, time_graph
from bench.gpu.workloads import Problem, Result


def time_solves(problem: Problem, F: Any, values: np.ndarray, step: Callable[..., Any]) -> Result:
    """Time `step(values, b, out=x)`, which factors into `F` and solves."""
    b, factors = problem.b, scales(values.nbytes + problem.b.nbytes)
    answers = [cupy.empty(b.shape, b.dtype) for _ in factors]
    steps = [
        partial(step, cupy.asarray(factor * values), cupy.asarray(b), out=x)
        for factor, x in zip(factors, answers, strict=True)
    ]
    timing = time_graph(steps, partial(poison, answers))
    error = max(problem.check(factor * x.get()) for factor, x in zip(factors, answers, strict=True))

    # At the least, one triangle and `b` are read, and the factor and `x` are written.
    plan, worlds = F.plan, b.size // b.shape[-1]
    triangle = plan.nnz if values.ndim == 3 else values.shape[-1]
    return timing | {
        "work": problem.name,
        "solver": "blocksolve",
        "error": error,
        "dtype": b.dtype.name,
        "bytes": int(worlds * (triangle + plan.nnz) * b.itemsize + 2 * b.nbytes),
        "flops": float(worlds * (plan.flops + 4 * plan.nnz)),
    }
