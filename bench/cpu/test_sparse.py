"""Sparse direct solves against CHOLMOD and PARDISO: the first answer, the step, and its memory."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from bench import problems
from bench.accuracy import Check, solution_check
from bench.cpu import ceilings, memory
from bench.cpu.race import Contestant
from bench.cpu.solvers import Blocksolve, Solver
from bench.cpu.sparse_peers import PEERS

# SuperLU and QDLDL run at a few GFLOP/s, so beyond this each of their calls takes many seconds.
MOST_UNCOUNTED_FLOPS = 3e9


class Field(NamedTuple):
    """The solvers of one matrix, ours first. Each holds a factor from its first turn."""

    first: dict[Solver, Contestant]
    plan: Any
    sizes: dict[str, Any]


@pytest.fixture(scope="module")
def field(A: sp.csr_array, pytestconfig: pytest.Config) -> Iterator[Field]:
    lower, b = sp.tril(A, format="csc"), problems.vectors(A.shape[0])
    check, first, left_out = solution_check(A, b), {}, []

    def admit(kind: type[Solver]) -> Solver:
        _load(kind)
        solver = kind(lower)
        first[solver] = _enter(solver, partial(_first_answer, solver, b), check, solver.release)
        first[solver].take_first_turn()
        return solver

    plan = admit(Blocksolve).held.plan
    for kind in _peers(pytestconfig.option):
        if kind.counted or pytestconfig.option.all_peers or plan.flops <= MOST_UNCOUNTED_FLOPS:
            admit(kind)
        else:
            left_out.append(kind.name)
    yield Field(first, plan, {"n": A.shape[0], "nnz": lower.nnz, "left_out": left_out})
    for solver in first:
        solver.release()


def test_first(race: Callable, record: Callable, field: Field) -> None:
    ours, *peers = field.first.values()
    work = ceilings.factoring_and_solving(field.plan, field.sizes["nnz"])
    record("first", race(ours, peers), work, **field.sizes)


@pytest.mark.parametrize("columns", [1, 32], ids="solve{0}-rhs{0:02}".format)
def test_solve(
    race: Callable, record: Callable, A: sp.csr_array, field: Field, columns: int
) -> None:
    b = problems.vectors(A.shape[0]) if columns == 1 else problems.vectors(A.shape[0], columns)
    check = solution_check(A, b)

    def enter(solver: Solver) -> Contestant:
        scaled = np.multiply(b, _scale(solver, A), order=solver.layout)
        return _enter(solver, partial(solver.solve, scaled), check)

    # A peer that only factors in another way would repeat its twin's solve.
    ours, *peers = (enter(solver) for solver in field.first if not solver.only_threaded)
    work = ceilings.solving(field.plan, columns)
    record(f"solve{columns}", race(ours, peers), work, **field.sizes)


def test_refactor(race: Callable, record: Callable, A: sp.csr_array, field: Field) -> None:
    b = problems.vectors(A.shape[0])
    check = solution_check(A, b)

    def enter(solver: Solver) -> Contestant:
        def stale() -> None:
            """Give the call new values, so that an old factor fails the check."""
            solver.matrix.data *= 2 if _scale(solver, A) == 1 else 0.5

        def solves(_: None) -> float:
            return check(solver.solve(b) * _scale(solver, A))

        return _enter(solver, solver.refactor, solves, stale)

    ours, *peers = map(enter, field.first)
    work = ceilings.factoring(field.plan, field.sizes["nnz"])
    record("refactor", race(ours, peers), work, **field.sizes)


@pytest.mark.once
@pytest.mark.skipif(not memory.measurable(), reason="peak memory is measured on Linux only")
def test_memory(record: Callable, stored: Callable, name: str, A: sp.csr_array) -> None:
    kinds = [kind for kind in memory.SOLVERS if kind.installed()]
    record("memory", {k.name: memory.measure(k, stored(name)) for k in kinds}, n=A.shape[0])


def _peers(options: Any) -> Iterator[type[Solver]]:
    for kind in PEERS:
        wanted = kind.counted or options.all_peers or not (kind.optional or options.brief)
        if wanted and kind.installed() and (bs.get_num_threads() > 1 or not kind.only_threaded):
            yield kind


@cache
def _load(kind: type[Solver]) -> None:
    """Import a solver's library and start its threads, so that no sample includes that."""
    A = problems.springs(5, 5, 5)
    solver = kind(sp.tril(A, format="csc"))
    _first_answer(solver, problems.vectors(A.shape[0]))
    solver.release()


def _enter(solver: Solver, call: Callable, check: Check, *prepare: Callable) -> Contestant:
    counted = solver.counted
    return Contestant(solver.name, call, check, *prepare, counted=counted, once=not counted)


def _scale(solver: Solver, A: sp.csr_array) -> float:
    """The solver's matrix over `A`: 1 or 2."""
    return solver.matrix.data[0] / A.data[0]


def _first_answer(solver: Solver, b: np.ndarray) -> np.ndarray:
    solver.factor()
    return solver.solve(b)
