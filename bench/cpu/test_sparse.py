"""Sparse direct solves against CHOLMOD and PARDISO: the step, the first answer, and its memory."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from bench import problems
from bench.accuracy import solution_check
from bench.cpu import memory
from bench.cpu.race import Contestant, race
from bench.cpu.solvers import Blocksolve, Solver
from bench.cpu.sparse_peers import PEERS

Record = Callable[..., None]
Ready = dict[Solver, float]


@pytest.fixture(scope="module")
def ready(A: sp.csr_array, pytestconfig: pytest.Config) -> Iterator[Ready]:
    """Each solver, ours first, with a factor of `A`; and how long that took it."""
    kinds: list[type[Solver]] = [Blocksolve]
    kinds += [kind for kind in PEERS if kind.counted or pytestconfig.option.all_peers]
    kinds = [kind for kind in kinds if bs.get_num_threads() > 1 or not kind.only_threaded]
    lower, solvers = sp.tril(A, format="csc"), {}
    for solver in [kind(lower) for kind in kinds if kind.installed()]:
        start = time.perf_counter()
        _first_answer(solver, problems.vectors(A.shape[0]))
        solvers[solver] = time.perf_counter() - start
    yield solvers
    for solver in solvers:
        solver.release()


def test_refactor(benchmark: Any, record: Record, A: sp.csr_array, ready: Ready) -> None:
    b = problems.vectors(A.shape[0])
    check = solution_check(A, b)

    def enter(solver: Solver) -> Contestant:
        def stale() -> None:
            """Give the call new values, so that an old factor fails the check."""
            values = solver.matrix.data
            values *= 2 if values[0] == A[0, 0] else 0.5

        def solves(_: None) -> float:
            return check(solver.solve(b) * (solver.matrix.data[0] / A[0, 0]))

        return Contestant(solver.name, solver.refactor, solves, stale, solver.counted)

    try:
        record("refactor", _race(benchmark, enter, ready), n=A.shape[0], nnz=A.nnz)
    finally:
        for solver in ready:
            if solver.matrix.data[0] != A[0, 0]:
                solver.matrix.data *= 0.5
                solver.refactor()


@pytest.mark.parametrize("columns", [1, 32], ids="rhs{:02}".format)
def test_solve(benchmark: Any, record: Record, A: sp.csr_array, ready: Ready, columns: int) -> None:
    n = A.shape[0]
    b = problems.vectors(n) if columns == 1 else problems.vectors(n, columns)
    check = solution_check(A, b)

    def enter(solver: Solver) -> Contestant:
        call = partial(solver.solve, b.copy(solver.layout))
        return Contestant(solver.name, call, check, counted=solver.counted)

    record(f"solve{columns}", _race(benchmark, enter, ready), n=n, nnz=A.nnz)


def test_first(benchmark: Any, record: Record, A: sp.csr_array, ready: Ready) -> None:
    b = problems.vectors(A.shape[0])
    check = solution_check(A, b)

    def enter(solver: Solver) -> Contestant:
        call = partial(_first_answer, solver, b)
        return Contestant(solver.name, call, check, solver.release, solver.counted, ready[solver])

    record("first", _race(benchmark, enter, ready), n=A.shape[0], nnz=A.nnz)


@pytest.mark.skipif(not memory.measurable(), reason="peak memory is measured on Linux only")
def test_memory(record: Record, A: sp.csr_array, tmp_path: Path) -> None:
    path = tmp_path / "matrix.npz"
    sp.save_npz(path, A, compressed=False)
    figures = {kind.name: memory.measure(kind, path) for kind in memory.SOLVERS if kind.installed()}
    path.unlink()
    record("memory", figures, n=A.shape[0], nnz=A.nnz)


def _first_answer(solver: Solver, b: np.ndarray) -> np.ndarray:
    solver.factor()
    return solver.solve(b)


def _race(benchmark: Any, enter: Callable[[Solver], Contestant], ready: Ready) -> dict[str, Any]:
    ours, *peers = map(enter, ready)
    return race(benchmark, ours, peers)
