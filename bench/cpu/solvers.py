"""The interface that blocksolve and its sparse peers share, and their entries in a race."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, ClassVar, Literal

import numpy as np
import scipy.sparse as sp

from bench import problems
from bench.accuracy import Check, solution_check
from bench.cpu.race import Contestant


class Solver(ABC):
    """A solver with its own copy of the matrix. It converts here, outside the timed calls."""

    name: ClassVar[str]
    module: ClassVar[str]  # what must be installed
    counted: ClassVar[bool] = True  # whether it can be the fastest peer
    general: ClassVar[bool] = False  # whether it reads the whole matrix, and not one triangle
    slow: ClassVar[bool] = False  # whether it is left out on large matrices
    optional: ClassVar[bool] = False  # whether it runs only under --all-peers
    only_threaded: ClassVar[bool] = False  # whether on one thread it would repeat another peer
    layout: ClassVar[Literal["C", "F"]] = "F"  # how it prefers several right-hand sides
    # Its settings by name, cheapest first. It runs in the first way that gives a good answer.
    ways: ClassVar[dict[str, dict[Any, Any]]] = {"plain": {}}

    def __init__(self, A: sp.csr_array, ordering: str | None = None, way: str = "plain") -> None:
        self.matrix, self.ordering, self.way = self.convert(A), ordering, way
        self.scale = 1.0  # `matrix` over `A`
        self.held: Any = None

    @classmethod
    def installed(cls) -> bool:
        return find_spec(cls.module) is not None

    def convert(self, A: sp.csr_array) -> Any:
        return A.copy() if self.general else sp.csc_matrix(sp.tril(A))

    def change_values(self) -> None:
        """Double or halve `matrix`, so that an old factor fails the check."""
        step = 2.0 if self.scale == 1 else 0.5
        self.matrix *= step
        self.scale *= step

    @abstractmethod
    def factor(self) -> None:
        """Analyse the pattern, and factor."""

    @abstractmethod
    def refactor(self) -> None:
        """Factor the present values of `matrix`, reusing what it can."""

    @abstractmethod
    def solve(self, b: np.ndarray) -> np.ndarray:
        """Solve into a new array."""

    def release(self) -> None:
        """Forget the factor and the analysis."""
        self.held = None


class Blocksolve(Solver):
    name = module = "blocksolve"
    layout = "C"
    options: ClassVar[dict[str, Any]] = {"uplo": "L"}

    def factor(self) -> None:
        import blocksolve as bs

        self.held = bs.factor(self.matrix, ordering=self.ordering or "auto", **self.options)

    def refactor(self) -> None:
        self.held.refactor(self.matrix.data)

    def solve(self, b: np.ndarray) -> np.ndarray:
        return self.held.solve(b)

    def release(self) -> None:
        import blocksolve as bs

        super().release()
        bs.cache_clear()


class BlocksolveLDL(Blocksolve):
    options: ClassVar = {"uplo": "L", "assume_a": "sym"}


class BlocksolveLU(Blocksolve):
    general = True
    options: ClassVar = {}


def first_answer(solver: Solver, A: sp.csr_array) -> Contestant:
    """Analyse, factor and solve, with nothing kept from the last call."""
    return _answering(solver, A, solver.factor, solver.release)


def stepping(solver: Solver, A: sp.csr_array) -> Contestant:
    """Factor new values, and solve."""
    return _answering(solver, A, solver.refactor, solver.change_values)


def refactoring(solver: Solver, A: sp.csr_array) -> Contestant:
    """Factor new values. The solve that checks them is not timed."""
    b = problems.vectors(A.shape[0])
    check = partial(_judge, solver, solution_check(A, b))
    return enter(solver, solver.refactor, lambda _: check(solver.solve(b)), solver.change_values)


def enter(solver: Solver, call: Callable, check: Check, *prepare: Callable) -> Contestant:
    counted = solver.counted
    return Contestant(solver.name, call, check, *prepare, counted=counted, once=not counted)


def _answering(solver: Solver, A: sp.csr_array, factor: Callable, prepare: Callable) -> Contestant:
    b = problems.vectors(A.shape[0])

    def answer() -> np.ndarray:
        factor()
        return solver.solve(b)

    return enter(solver, answer, partial(_judge, solver, solution_check(A, b)), prepare)


def _judge(solver: Solver, check: Check, x: np.ndarray) -> float:
    return check(x * solver.scale)
