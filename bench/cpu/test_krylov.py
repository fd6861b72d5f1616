"""Block products and Krylov solves: ours in int8, beside ours in float64 and SciPy's."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg

import blocksolve as bs
from bench import problems
from bench.accuracy import KRYLOV_TOLERANCE, int8_product_check, product_check, residual_check
from bench.cpu.race import RACE_SECONDS, US, Contestant, race

Record = Callable[..., None]


class Answer(NamedTuple):
    x: np.ndarray
    counts: dict[str, int]


@pytest.fixture(scope="module")
def problem(request: pytest.FixtureRequest) -> sp.bsr_array:
    return problems.block_matrices(request.config.option.tiny)[request.param]()


@pytest.mark.parametrize("problem", ["euler"], indirect=True)
def test_product(benchmark: Any, record: Record, problem: sp.bsr_array) -> None:
    x = problems.vectors(problem.shape[0])
    A, Q, y = bs.BSR(problem), bs.quantize(problem), np.empty_like(x)
    check, spoil = product_check(problem, x), partial(y.fill, np.nan)
    ours = Contestant(US, partial(Q.matvec, x, out=y), int8_product_check(problem, x), spoil)
    peers = [
        Contestant("float64", partial(A.matvec, x, out=y), check, spoil, counted=False),
        Contestant("scipy", lambda: problem @ x, check),
    ]
    record("product", race(benchmark, ours, peers), n=len(x), nnz=problem.nnz)
    sizes = {US: Q.nbytes, "float64": A.nbytes}
    record("bytes", {name: {"value": v, "counted": True} for name, v in sizes.items()}, n=len(x))


@pytest.mark.parametrize(
    ("method", "problem"),
    [("bicgstab", "euler"), ("gmres", "euler"), ("cg", "springs")],
    indirect=["problem"],
)
def test_method(
    benchmark: Any, record: Record, request: Any, method: str, problem: sp.bsr_array
) -> None:
    """Each call starts from SciPy's matrix, so all set-up is timed, and quantizing too."""
    b = problems.vectors(problem.shape[0])
    check = residual_check(problem, b)
    small = problems.block_matrices(tiny=True)[request.node.callspec.params["problem"]]()
    counts: dict[str, dict[str, int]] = {}

    def enter(name: str, solve: Callable[..., Answer]) -> Contestant:
        def judge(answer: Answer) -> float:
            counts[name] = answer.counts
            return check(answer.x)

        # A small solve loads the kernels, and the estimate spares a long untimed one.
        solve(method, small, problems.vectors(small.shape[0]))
        call = partial(solve, method, problem, b)
        return Contestant(name, call, judge, counted=name != "float64", estimate=RACE_SECONDS)

    figures = race(benchmark, enter(US, _int8), [enter("float64", _ours), enter("scipy", _scipy)])
    record(method, {name: figures[name] | counts[name] for name in figures}, n=len(b))


def _ours(method: str, A: Any, b: np.ndarray) -> Answer:
    result = getattr(bs, method)(A, b, M=bs.jacobi(A), rtol=KRYLOV_TOLERANCE)
    counts = {"iterations": result.iterations, "exact_iterations": result.exact_iterations}
    return Answer(result.x, counts)


def _int8(method: str, A: sp.bsr_array, b: np.ndarray) -> Answer:
    return _ours(method, bs.quantize(A), b)


def _scipy(method: str, A: sp.bsr_array, b: np.ndarray) -> Answer:
    """Its `gmres` restarts after 20 iterations, as ours does."""
    calls: list[None] = []
    options = {"callback_type": "pr_norm"} if method == "gmres" else {}
    solve, M = getattr(scipy.sparse.linalg, method), problems.block_jacobi(A)
    x, _ = solve(A, b, rtol=KRYLOV_TOLERANCE, M=M, callback=lambda _: calls.append(None), **options)
    return Answer(x, {"iterations": len(calls)})
