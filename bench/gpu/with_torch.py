"""Real exchange with PyTorch: its tensors, its streams, its graphs and its gradients.

A rehearsal has no CUDA build of it, and takes only the gradient, on the CPU.
"""

from functools import partial
from typing import Any

import numpy as np
import torch

import blocksolve as bs
import blocksolve.torch
from bench import problems, robots
from bench.accuracy import solution_check
from bench.gpu.workloads import Jobs, Sizes

WORLDS = 37


def jobs(sizes: Sizes) -> Jobs:
    yield partial(differentiate, "cpu" if sizes.tiny else "cuda")
    yield from () if sizes.tiny else (step_on_its_stream, join_its_graph)


def differentiate(device: str) -> None:
    M, values, b = _humanoids(device)
    plan = bs.analyze(bs.CSR(tuple(M), uplo="L"))
    x = blocksolve.torch.solve(plan, values.requires_grad_(), b.requires_grad_())
    gradient, adjoint = torch.autograd.grad(x.square().sum() / 2, (values, b))
    # x scales as 1 / values, so by Euler's theorem:
    np.testing.assert_allclose(_on_host((gradient * values).sum()), -_on_host(x.square().sum()))
    assert x.device == adjoint.device == b.device
    solution_check(M, _on_host(b))(_on_host(x))
    solution_check(M, _on_host(x))(_on_host(adjoint))


def step_on_its_stream() -> None:
    """Each input is a temporary, whose memory PyTorch is free to give to the next."""
    M, values, b = _humanoids("cuda")
    F = bs.factor(bs.CSR(tuple(M), uplo="L"), device="cuda", errors="status")
    answers, stream = [torch.empty_like(b) for _ in range(8)], torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), bs.stream(stream):
        for k, x in enumerate(answers):
            F.factor_solve(2.0**k * values, b.clone(), out=x)
    stream.synchronize()
    for k, x in enumerate(answers):
        solution_check(M, _on_host(b))(2.0**k * _on_host(x))


def join_its_graph() -> None:
    """A call on another stream would be left out of the graph, so it must raise."""
    M, values, b = _humanoids("cuda")
    F = bs.factor(bs.CSR(tuple(M), uplo="L"), device="cuda", errors="status")
    x, graph, refusals = torch.empty_like(b), torch.cuda.CUDAGraph(), []
    F.factor_solve(values, b, out=x)
    with torch.cuda.graph(graph):
        try:
            F.factor_solve(values, b, out=x)
        except RuntimeError as error:
            refusals.append(str(error))
        with bs.stream(torch.cuda.current_stream()):
            F.factor_solve(values, b, out=x)
    assert "bs.stream" in "".join(refusals)
    values *= 2
    graph.replay()
    solution_check(M, _on_host(b))(2 * _on_host(x))


def _humanoids(device: str) -> tuple[robots.Inertia, Any, Any]:
    M = robots.random_inertia(robots.humanoid_parents(), WORLDS)
    return M, *(torch.tensor(a, device=device) for a in (M.values, problems.vectors(WORLDS, M.n)))


def _on_host(tensor: Any) -> np.ndarray:
    return tensor.detach().cpu().numpy()
