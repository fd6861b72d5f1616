"""`factor_solve` on batches: robots against MuJoCo, and dense matrices against NumPy."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import blocksolve as bs
from bench import problems, robots
from bench.accuracy import Check, solution_check
from bench.cpu import ceilings
from bench.cpu.batch_peers import MujocoLoop, numpy_solve
from bench.cpu.race import US, Contestant
from bench.sizes import Sizes

DENSE = {f"rows{n}": n for n in (6, 27, 48, 81)}


def test_robots(race: Callable, record: Callable, sizes: Sizes, robot: Path | None) -> None:
    M = robots.recorded(robot, sizes.worlds) if robot else robots.humanoids(sizes.worlds)
    b = problems.vectors(len(M.values), M.n)
    check, peers = solution_check(M, b), []
    if find_spec("mujoco"):
        x = np.empty_like(b)
        loop = MujocoLoop(M, b, x, bs.get_num_threads())
        peers.append(Contestant("mujoco", loop, check, partial(x.fill, np.nan)))
    F = bs.factor(bs.CSR(tuple(M), uplo="L"))
    work = ceilings.factoring_and_solving(F.plan, len(M.indices), len(b))
    record("robots", race(_fused(F, M.values, b, check), peers), work, n=M.n, worlds=len(b))


@pytest.mark.parametrize("problem", DENSE)
def test_dense(race: Callable, record: Callable, sizes: Sizes, problem: str) -> None:
    n, worlds = DENSE[problem], sizes.worlds
    stack, b = problems.dense_batch(worlds, n), problems.vectors(worlds, n)
    check = solution_check(stack, b)
    # Splitting a batch over threads does not always pay for NumPy, so it runs both ways.
    peers = [
        Contestant(
            "numpy" if threads == 1 else "numpy-split",
            partial(numpy_solve, stack, b, threads),
            lambda shares: check(np.concatenate(shares)),
        )
        for threads in sorted({1, bs.get_num_threads()})
    ]
    F = bs.factor(stack)
    work = ceilings.factoring_and_solving(F.plan, n * n, worlds)
    record("dense", race(_fused(F, stack, b, check), peers), work, n=n, worlds=worlds)


def _fused(F: Any, values: np.ndarray, b: np.ndarray, check: Check) -> Contestant:
    x = np.empty_like(b)
    F.factor_solve(2 * values, b, out=x)  # loads the kernel, and leaves a factor that is no use
    return Contestant(US, partial(F.factor_solve, values, b, out=x), check, partial(x.fill, np.nan))
