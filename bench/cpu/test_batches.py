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
    _race_robots(race, record, sizes, robot, keep=True)


def test_not_kept(race: Callable, record: Callable, sizes: Sizes, robot: Path | None) -> None:
    _race_robots(race, record, sizes, robot, keep=False)


def _race_robots(
    race: Callable, record: Callable, sizes: Sizes, robot: Path | None, keep: bool
) -> None:
    M = robots.recorded(robot, sizes.worlds) if robot else robots.humanoids(sizes.worlds)
    b = problems.vectors(len(M.values), M.n)
    check, peers = solution_check(M, b), []
    if find_spec("mujoco"):
        x = np.empty_like(b)
        loop = MujocoLoop(M, b, x, bs.get_num_threads())
        peers.append(Contestant("mujoco", loop, check, partial(x.fill, np.nan)))
    F = bs.factor(bs.CSR(tuple(M), uplo="L"), keep=keep)
    work = ceilings.factoring_and_solving(F.plan, len(M.indices), len(b)) if keep else None
    figures = race(_fused(F, M.values, b, check), peers)
    record("robots" if keep else "not_kept", figures, work, n=M.n, worlds=len(b))


@pytest.mark.parametrize("problem", DENSE)
def test_dense(race: Callable, record: Callable, sizes: Sizes, problem: str) -> None:
    _race_dense(race, record, "dense", problems.dense_batch(sizes.worlds, DENSE[problem]))


@pytest.mark.pivoting
@pytest.mark.parametrize("problem", ["rows6", "rows27", "rows48"])
def test_gen_dense(race: Callable, record: Callable, sizes: Sizes, problem: str) -> None:
    """Plain Gaussian entries, so that every world exchanges rows of its own."""
    n = DENSE[problem]
    stack = np.random.default_rng(n).standard_normal((sizes.worlds, n, n))
    _race_dense(race, record, "gen_dense", stack, assume_a="gen")


@pytest.mark.pivoting
@pytest.mark.parametrize("problem", ["humanoid"])
def test_gen_tree(race: Callable, record: Callable, sizes: Sizes, problem: str) -> None:
    """The rival is our own Cholesky step, on the lower triangle of the inertia alone."""
    M = robots.humanoids(sizes.worlds)
    b = problems.vectors(sizes.worlds, M.n)
    stack, arrays = robots.implicit_step(M)
    general, definite = bs.factor(bs.CSR(arrays), assume_a="gen"), bs.CSR(tuple(M), uplo="L")
    ours = _fused(general, arrays[0], b, solution_check(stack, b))
    peer = _fused(bs.factor(definite), M.values, b, solution_check(M, b), "pos")
    record("gen_tree", race(ours, [peer]), n=M.n, worlds=len(b))


def _race_dense(
    race: Callable, record: Callable, workload: str, stack: np.ndarray, **options: str
) -> None:
    worlds, n, _ = stack.shape
    b = problems.vectors(worlds, n)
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
    F = bs.factor(stack, **options)
    work = ceilings.factoring_and_solving(F.plan, n * n, worlds) if F.assume_a == "pos" else None
    record(workload, race(_fused(F, stack, b, check), peers), work, n=n, worlds=worlds)


def _fused(F: Any, values: np.ndarray, b: np.ndarray, check: Check, name: str = US) -> Contestant:
    x = np.empty_like(b)
    F.factor_solve(2 * values, b, out=x)  # loads the kernel, and leaves a factor that is no use
    call = partial(F.factor_solve, values, b, out=x)
    return Contestant(name, call, check, partial(x.fill, np.nan))
