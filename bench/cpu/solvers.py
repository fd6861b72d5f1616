"""The interface that blocksolve and its sparse peers share, on a lower triangle by columns."""

from abc import ABC, abstractmethod
from importlib.util import find_spec
from typing import Any, ClassVar, Literal

import numpy as np
import scipy.sparse as sp


class Solver(ABC):
    """A solver with its own copy of the matrix. It converts here, outside the timed calls."""

    name: ClassVar[str]
    module: ClassVar[str]  # what must be installed
    counted: ClassVar[bool] = True  # whether it can be the fastest peer
    optional: ClassVar[bool] = False  # whether it runs only under --all-peers
    only_threaded: ClassVar[bool] = False  # whether on one thread it would repeat another peer
    layout: ClassVar[Literal["C", "F"]] = "F"  # how it prefers several right-hand sides

    def __init__(self, lower: sp.csc_array, ordering: str | None = None) -> None:
        self.matrix, self.ordering = self.convert(lower), ordering
        self.held: Any = None

    @classmethod
    def installed(cls) -> bool:
        return find_spec(cls.module) is not None

    def convert(self, lower: sp.csc_array) -> Any:
        return sp.csc_matrix(lower, copy=True)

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

    def factor(self) -> None:
        import blocksolve as bs

        self.held = bs.factor(self.matrix, uplo="L", ordering=self.ordering or "auto")

    def refactor(self) -> None:
        self.held.refactor(self.matrix.data)

    def solve(self, b: np.ndarray) -> np.ndarray:
        return self.held.solve(b)

    def release(self) -> None:
        import blocksolve as bs

        super().release()
        bs.cache_clear()
