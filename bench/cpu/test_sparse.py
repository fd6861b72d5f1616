"""Sparse direct solves against CHOLMOD and PARDISO: the first answer, the step, and its memory."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from bench import problems
from bench.accuracy import solution_check
from bench.cpu import ceilings, memory
from bench.cpu.race import Contestant
from bench.cpu.solvers import Blocksolve, Solver, enter, first_answer, refactoring
from bench.cpu.sparse_peers import MOST_SLOW_FLOPS, PEERS, Cholmod


class Field(NamedTuple):
    """The solvers of one matrix, ours first. Each holds a factor from its first turn."""

    first: dict[Solver, Contestant]
    plan: Any
    sizes: dict[str, Any]


@pytest.fixture(scope="module")
def field(A: sp.csr_array, pytestconfig: pytest.Config) -> Iterator[Field]:
    first = {}

    def admit(kind: type[Solver]) -> Solver:
        _load(kind)
        solver = kind(A)
        first[solver] = first_answer(solver, A)
        first[solver].take_first_turn()
        return solver

    plan = admit(Blocksolve).held.plan
    for kind in _peers(pytestconfig.option):
        if not kind.slow or pytestconfig.option.all_peers or plan.flops <= MOST_SLOW_FLOPS:
            admit(kind)
    yield Field(first, plan, {"n": A.shape[0], "nnz": sp.tril(A).nnz})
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

    def solving(solver: Solver) -> Contestant:
        scaled = np.multiply(b, solver.scale, order=solver.layout)
        return enter(solver, partial(solver.solve, scaled), check)

    # A peer that only factors in another way would repeat its twin's solve.
    ours, *peers = (solving(solver) for solver in field.first if not solver.only_threaded)
    work = ceilings.solving(field.plan, columns)
    record(f"solve{columns}", race(ours, peers), work, **field.sizes)


def test_refactor(race: Callable, record: Callable, A: sp.csr_array, field: Field) -> None:
    ours, *peers = (refactoring(solver, A) for solver in field.first)
    work = ceilings.factoring(field.plan, field.sizes["nnz"])
    record("refactor", race(ours, peers), work, **field.sizes)


@pytest.mark.once
@pytest.mark.skipif(not memory.measurable(), reason="peak memory is measured on Linux only")
def test_memory(record: Callable, stored: Callable, name: str, A: sp.csr_array) -> None:
    kinds = [kind for kind in (Blocksolve, Cholmod) if kind.installed()]
    record("memory", memory.compare(kinds, stored(name)), n=A.shape[0])


def _peers(options: Any) -> Iterator[type[Solver]]:
    for kind in PEERS:
        wanted = kind.counted or options.all_peers or not (kind.optional or options.brief)
        if wanted and kind.installed() and (bs.get_num_threads() > 1 or not kind.only_threaded):
            yield kind


@cache
def _load(kind: type[Solver]) -> None:
    """Import a solver's library and start its threads, so that no sample includes that."""
    A = problems.springs(5, 5, 5)
    solver = kind(A)
    first_answer(solver, A).call()
    solver.release()
