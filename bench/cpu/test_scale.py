"""Time and peak memory at one size and at ten times that, beside flops and stored entries.

Memory is the rise of the peak resident size over its level once the inputs exist, so a solve's
includes the factor that it uses.
"""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from bench import problems, robots
from bench.accuracy import (
    KRYLOV_TOLERANCE,
    int8_product_check,
    product_check,
    residual_check,
    solution_check,
)
from bench.cpu import ceilings, memory
from bench.cpu.race import US, Contestant
from bench.cpu.solvers import Blocksolve

pytestmark = pytest.mark.skipif(not memory.measurable(), reason="needs Linux's peak resident size")

# A call is repeated until it has had this long, or this many samples.
STEP_SECONDS, MOST_SAMPLES = 0.5, 9
# Posing a humanoid takes longer than solving for it, so a large batch repeats these poses.
POSES = 1000


class Step(NamedTuple):
    """One workload on a problem. Its counts are asked for after it has run."""

    workload: str
    call: Callable[[], Any]
    check: Callable[[Any], float]
    counts: Callable[[], tuple[float, int]]  # flops; and entries of the factor, or else the matrix
    prepare: Callable[[], Any] = lambda: None


# A study makes its inputs, and gives their size and the steps. Those hold no factor yet.
Study = tuple[str, Iterator[Step]]


def _humanoids(worlds: int) -> Study:
    M = robots.humanoids(min(worlds, POSES))
    M = M._replace(values=M.values[np.arange(worlds) % len(M.values)])
    return _batch("robots", bs.CSR(tuple(M), uplo="L"), M.values, M, M.n)


def _dense(worlds: int) -> Study:
    stack = problems.dense_batch(worlds, 27)
    return _batch("dense", stack, stack, stack, 27)


def _batch(workload: str, A: Any, values: np.ndarray, oracle: Any, n: int) -> Study:
    worlds, b = len(values), problems.vectors(len(values), n)
    check, x = solution_check(oracle, b), np.ones_like(b)

    def steps() -> Iterator[Step]:
        F = bs.factor(A)
        counts = ceilings.factoring_and_solving(F.plan, 0, worlds).flops, worlds * F.plan.nnz
        call = partial(F.factor_solve, values, b, out=x)
        yield Step(workload, call, check, lambda: counts, partial(x.fill, np.nan))

    return f"{worlds:,} worlds", steps()


def _direct(build: Callable[..., sp.csr_array], dimensions: int, side: int) -> Study:
    A = build(*[side] * dimensions)
    ours, n = Blocksolve(A), A.shape[0]
    sides = {1: problems.vectors(n), 32: problems.vectors(n, 32)}
    checks = {columns: solution_check(A, b) for columns, b in sides.items()}

    def first() -> np.ndarray:
        ours.factor()
        return ours.solve(sides[1])

    def counts(factors: int, columns: int) -> tuple[float, int]:
        plan = ours.held.plan
        return factors * plan.flops + ceilings.solving(plan, columns).flops, plan.nnz

    def steps() -> Iterator[Step]:
        yield Step("first", first, checks[1], partial(counts, 1, 1), ours.release)
        yield Step(
            "refactor",
            ours.refactor,
            lambda _: checks[1](ours.solve(sides[1])),
            partial(counts, 1, 0),
        )
        for k, b in sides.items():
            yield Step(f"solve{k}", partial(ours.solve, b), checks[k], partial(counts, 0, k))
        ours.release()

    return f"{n:,} rows", steps()


def _flow(side: int) -> Study:
    A = problems.euler((side,) * 3)
    b = problems.vectors(A.shape[0])
    rows = {
        "product64": (bs.BSR, product_check(A, b)),
        "product": (bs.quantize, int8_product_check(A, b)),
    }

    def steps() -> Iterator[Step]:
        for workload, (store, check) in rows.items():
            yield Step(workload, partial(store(A).matvec, b), check, lambda: (2 * A.nnz, A.nnz))
        yield _krylov("bicgstab", A, b)
        yield _krylov("gmres", A, b)

    return f"{len(b):,} rows", steps()


def _soft_solid(side: int) -> Study:
    A = problems.soft_solid(side)
    return f"{A.shape[0]:,} rows", iter([_krylov("cg", A, problems.vectors(A.shape[0]))])


def _krylov(method: str, A: sp.bsr_array, b: np.ndarray) -> Step:
    products = []

    def solve() -> np.ndarray:
        Q = bs.quantize(A)
        result = getattr(bs, method)(Q, b, M=bs.jacobi(Q), rtol=KRYLOV_TOLERANCE)
        products.append(ceilings.PRODUCTS_PER_ITERATION[method] * result.iterations)
        return result.x

    return Step(method, solve, residual_check(A, b), lambda: (2 * A.nnz * products[-1], A.nnz))


# Each study, with its two sizes in a full run and in a short one: worlds, or a grid's side.
STUDIES: dict[str, tuple[Callable[[int], Study], tuple[int, int], tuple[int, int]]] = {
    "humanoid": (_humanoids, (10_000, 100_000), (100, 1000)),
    "rows27": (_dense, (10_000, 100_000), (100, 1000)),
    "poisson2d": (partial(_direct, problems.poisson, 2), (316, 1000), (19, 60)),
    "poisson3d": (partial(_direct, problems.poisson, 3), (22, 47), (6, 13)),
    "solid": (partial(_direct, problems.springs, 3), (12, 26), (4, 9)),
    "cloth": (partial(_direct, problems.springs, 2), (70, 221), (7, 22)),
    "euler": (_flow, (27, 58), (6, 13)),
    "springs": (_soft_solid, (32, 69), (6, 13)),
}


@pytest.mark.parametrize("problem", STUDIES)
def test_scale(record: Callable, pytestconfig: pytest.Config, problem: str) -> None:
    (study, full, short), mode = STUDIES[problem], pytestconfig.option.mode
    (small, large), seconds = (full, STEP_SECONDS) if mode == "full" else (short, 0)
    memory.warm_up(Blocksolve)  # these two load the kernels, whose memory would count
    _measure(study(small), seconds=0)
    one, ten = _measure(study(small), seconds), _measure(study(large), seconds)
    for workload in one:
        record(workload, {"1x": one[workload], "10x": ten[workload]})


def _measure(study: Study, seconds: float) -> dict[str, dict[str, Any]]:
    bs.cache_clear()
    (size, steps), level = study, memory.reset_peak()
    return {step.workload: _measure_step(step, level, seconds) | {"size": size} for step in steps}


def _measure_step(step: Step, level: int, seconds: float) -> dict[str, Any]:
    peaks = []

    def check(result: Any) -> float:
        peaks.append(memory.peak())  # before the check's own arrays
        return step.check(result)

    ours = Contestant(US, step.call, check, step.prepare)
    memory.reset_peak()
    ours.take_first_turn()
    while sum(ours.seconds) < seconds and len(ours.seconds) < MOST_SAMPLES:
        ours.take_turn()
    flops, entries = step.counts()
    figures = {"seconds": statistics.median(ours.seconds), "bytes": max(peaks[0] - level, 0)}
    return figures | {"flops": flops, "entries": entries, "error": ours.error}
