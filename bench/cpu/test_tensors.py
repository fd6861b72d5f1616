"""Gradients and traced loops in PyTorch and JAX, against each library's own dense Cholesky.

The peers are handed whole matrices, ready made. This file runs last, since the libraries bring
thread pools that could disturb the other races.
"""

import importlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pytest

import blocksolve as bs
from bench import problems, robots
from bench.accuracy import solution_check
from bench.cpu.race import US, Contestant
from bench.sizes import Sizes


@pytest.fixture
def jax() -> Any:
    os.environ["PJRT_NPROC"] = str(bs.get_num_threads())  # XLA reads it when it starts
    with (jax := pytest.importorskip("jax")).enable_x64():
        yield jax


@pytest.mark.parametrize("problem", ["humanoid"])
def test_torch_gradient(race: Callable, record: Callable, sizes: Sizes, problem: str) -> None:
    torch = pytest.importorskip("torch")
    torch.set_num_threads(bs.get_num_threads())
    M, b, plan = _humanoids(sizes.worlds)
    solve = importlib.import_module("blocksolve.torch").solve

    def cholesky(A: Any, b: Any) -> Any:
        return torch.cholesky_solve(b[..., None], torch.linalg.cholesky(A))[..., 0]

    def enter(name: str, function: Callable, A: np.ndarray) -> Contestant:
        inputs = [torch.tensor(array, requires_grad=True) for array in (A, b)]

        def call() -> tuple[Any, ...]:
            x = function(*inputs)
            return x.detach(), *torch.autograd.grad(x.square().sum() / 2, inputs)

        return Contestant(name, call, _gradient_check(M, b))

    peers = [enter("cholesky", cholesky, M.dense()), enter("lu", torch.linalg.solve, M.dense())]
    figures = race(enter(US, partial(solve, plan), M.values), peers)
    record("torch_gradient", figures, n=M.n, worlds=len(b))


@pytest.mark.parametrize("problem", ["humanoid"])
def test_jax_gradient(
    race: Callable, record: Callable, sizes: Sizes, jax: Any, problem: str
) -> None:
    """The peer is the Cholesky whose gradient reuses the factor, and is not taken through it."""
    M, b, plan = _humanoids(sizes.worlds)
    solve = importlib.import_module("blocksolve.jax").solve

    def enter(name: str, function: Callable, A: np.ndarray) -> Contestant:
        @jax.jit
        def compute(*inputs: Any) -> tuple[Any, ...]:
            x, pull_back = jax.vjp(jax.vmap(function), *inputs)
            return x, *pull_back(x)

        return Contestant(name, _warm(jax, compute, A, b), _gradient_check(M, b))

    peer = enter("cholesky", partial(jax.scipy.linalg.solve, assume_a="pos"), M.dense())
    figures = race(enter(US, partial(solve, plan), M.values), [peer])
    record("jax_gradient", figures, n=M.n, worlds=len(b))


@pytest.mark.parametrize("problem", ["humanoid"])
def test_jax_scan(race: Callable, record: Callable, sizes: Sizes, jax: Any, problem: str) -> None:
    """Each step has a new pose. The figures are of one step."""
    M, b, plan = _humanoids(steps := sizes.worlds // 4)
    solve, dense = importlib.import_module("blocksolve.jax").solve, jax.scipy.linalg

    def enter(name: str, function: Callable, A: np.ndarray) -> Contestant:
        loop = jax.jit(partial(jax.lax.scan, lambda _, pair: (None, function(*pair)), None))
        check = solution_check(M, b)
        return Contestant(name, _warm(jax, loop, (A, b)), lambda result: check(result[1]))

    peer = enter("cholesky", lambda A, b: dense.cho_solve(dense.cho_factor(A), b), M.dense())
    figures = race(enter(US, partial(solve, plan), M.values), [peer])
    for figure in figures.values():
        figure["value"] /= steps
        figure["samples"] = [seconds / steps for seconds in figure["samples"]]
    record("jax_scan", figures, n=M.n)


def _humanoids(count: int) -> tuple[robots.Inertia, np.ndarray, Any]:
    M = robots.humanoids(count)
    return M, problems.vectors(count, M.n), bs.analyze(bs.CSR(tuple(M), uplo="L"))


def _warm(jax: Any, function: Callable, *arrays: Any) -> Callable[[], Any]:
    inputs = jax.device_put(arrays)
    compiled = function.lower(*inputs).compile()
    return lambda: jax.block_until_ready(compiled(*inputs))


def _gradient_check(M: robots.Inertia, b: np.ndarray) -> Callable[[Any], float]:
    """Of ½‖x‖². The gradient of `b` is λ = M⁻¹ x, and that of an entry pair is −λᵢ xⱼ − λⱼ xᵢ."""
    check, rows, columns = solution_check(M, b), M.rows, M.indices
    share = np.where(rows == columns, 0.5, 1)

    def check_all(results: Any) -> float:
        x, gradient, adjoint = map(np.asarray, results)
        if gradient.ndim == 3:
            gradient = share * (gradient + gradient.mT)[:, rows, columns]
        pairs = adjoint[:, rows] * x[:, columns] + adjoint[:, columns] * x[:, rows]
        assert abs(gradient + share * pairs).max() <= 1e-9 * abs(pairs).max()
        return max(check(x), solution_check(M, x)(adjoint))

    return check_all
