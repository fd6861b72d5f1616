"""Real exchange with JAX: its arrays, and a solve inside its compiled programs.

A rehearsal has no CUDA build of it, and takes only the gradient, on the CPU.
"""

from functools import partial
from typing import Any

import jax
import numpy as np

import blocksolve as bs
import blocksolve.jax
from bench import problems, robots
from bench.accuracy import solution_check
from bench.gpu.workloads import Jobs, Sizes

WORLDS = 37


def jobs(sizes: Sizes) -> Jobs:
    jax.config.update("jax_enable_x64", True)
    yield partial(differentiate, "cpu" if sizes.tiny else "gpu")
    yield from () if sizes.tiny else (step_on_temporaries,)


def differentiate(platform: str) -> None:
    M, values, b = _humanoids(platform)
    solve = partial(blocksolve.jax.solve, bs.analyze(bs.CSR(tuple(M), uplo="L")))

    @jax.jit
    def compute(values: Any, b: Any) -> tuple[Any, ...]:
        x, pull_back = jax.vjp(solve, values, b)
        return x, *pull_back(x)

    x, gradient, adjoint = compute(values, b)
    np.testing.assert_allclose((gradient * values).sum(), -(x * x).sum())  # x scales as 1 / values
    assert x.devices() == b.devices()
    solution_check(M, np.asarray(b))(np.asarray(x))
    solution_check(M, np.asarray(x))(np.asarray(adjoint))


def step_on_temporaries() -> None:
    """JAX is free to give each input's memory to the next."""
    M, values, b = _humanoids("gpu")
    F = bs.factor(bs.CSR(tuple(M), uplo="L"), device="cuda", errors="status")
    answers = [F.factor_solve(2.0**k * values, b + 0) for k in range(8)]
    for k, x in enumerate(answers):
        solution_check(M, np.asarray(b))(2.0**k * x.get())


def _humanoids(platform: str) -> tuple[robots.Inertia, Any, Any]:
    M = robots.random_inertia(robots.humanoid_parents(), WORLDS)
    return M, *jax.device_put((M.values, problems.vectors(WORLDS, M.n)), jax.devices(platform)[0])
