"""`factor_solve` on batches: robots against MuJoCo, and dense matrices against NumPy."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import pytest

import blocksolve as bs
from bench import problems, robots
from bench.accuracy import Check, solution_check
from bench.cpu.batch_peers import MujocoLoop, numpy_solve
from bench.cpu.race import US, Contestant, race

CORPUS = {f"corpus-{path.stem}": path for path in problems.corpus_files("mujoco")}
DENSE = {f"rows{n}": n for n in (6, 27, 48, 81)}


@pytest.mark.parametrize("problem", ["humanoid", *CORPUS])
def test_robots(benchmark: Any, record: Callable[..., None], problem: str, worlds: int) -> None:
    M = robots.recorded(CORPUS[problem], worlds) if problem in CORPUS else robots.humanoids(worlds)
    b = problems.vectors(len(M.values), M.n)
    check, peers = solution_check(M, b), []
    if find_spec("mujoco"):
        x = np.empty_like(b)
        loop = MujocoLoop(M, b, x, bs.get_num_threads())
        peers.append(Contestant("mujoco", loop, check, partial(x.fill, np.nan)))
    ours = _fused(bs.factor(bs.CSR(tuple(M), uplo="L")), M.values, b, check)
    record("robots", race(benchmark, ours, peers), n=M.n, worlds=len(b))


@pytest.mark.parametrize("problem", DENSE)
def test_dense(benchmark: Any, record: Callable[..., None], problem: str, worlds: int) -> None:
    n = DENSE[problem]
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
    ours = _fused(bs.factor(stack), stack, b, check)
    record("dense", race(benchmark, ours, peers), n=n, worlds=worlds)


def _fused(F: Any, values: np.ndarray, b: np.ndarray, check: Check) -> Contestant:
    x = np.empty_like(b)
    F.factor_solve(2 * values, b, out=x)  # loads the kernel, and leaves a factor that is no use
    return Contestant(US, partial(F.factor_solve, values, b, out=x), check, partial(x.fill, np.nan))
