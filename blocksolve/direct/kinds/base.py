"""The seam between a factor and its method: what every kind of factorization provides."""

import abc
from typing import ClassVar, NamedTuple, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from blocksolve.backends import to_host, transfer
from blocksolve.backends.protocols.arrays import Array
from blocksolve.direct.options import Options
from blocksolve.direct.plan import PlanData
from blocksolve.direct.verdicts import Verdicts
from blocksolve.errors import NotPositiveDefiniteError, SingularMatrixError
from blocksolve.matrix.reading import Stored

Floats = NDArray[np.float64]


class Tuning(NamedTuple):
    """The options that only some kinds read."""

    pivot_floor: float  # 0 for none
    refine: int


class Factorization(abc.ABC):
    """One plan's factor, for one batch and type on one device, with its workspaces.

    A kind owns its scaling, its parts, its refinement, and what it can tell of the matrix. Its
    caller holds the lock, and gives it arrays that are checked and ready for the back end. Figures
    are by world, on the host, and those of a world that failed are ignored.
    """

    # Whether `run` does both halves of a step in one pass, and never raises.
    fuses: ClassVar[bool]
    error_type: ClassVar[type[NotPositiveDefiniteError | SingularMatrixError]]  # of a failed pivot
    verdicts: Verdicts

    @abc.abstractmethod
    def __init__(self, plan: PlanData, options: Options, tuning: Tuning, old: Self | None) -> None:
        """`old` is the one that this will replace. Its memory may be used, from the first step."""

    @property
    @abc.abstractmethod
    def contents(self) -> list[Array]:
        """The arrays that a copy needs."""

    @property
    @abc.abstractmethod
    def nbytes(self) -> int: ...

    @abc.abstractmethod
    def run(
        self, values: Array | None, b: Array, x: Array, columns: int, where: Array | None = None
    ) -> bool:
        """Factor if there are `values`, then solve for `columns` right-hand sides. See `Run`."""

    @abc.abstractmethod
    def split_schur(self, Jt: Array, mixed: Array) -> tuple[Array, Array, bool]:
        """U and V with J A⁻¹ Jᵀ = Uᵀ V, and what `run` returns. Either may be written over `Jt`.

        `Jt` is `(worlds, n, columns)`. `mixed` is a generic sum of its columns, to judge by.
        """

    @abc.abstractmethod
    def log_determinants(self) -> Floats: ...

    @abc.abstractmethod
    def negative_eigenvalues(self) -> NDArray[np.int64]: ...

    @abc.abstractmethod
    def reciprocal_conditions(self) -> Floats: ...

    @abc.abstractmethod
    def first_conditions(self, stored: Stored) -> Floats | None:
        """The same, while the values are at hand. None if the one world is far from singular."""

    @abc.abstractmethod
    def find_fault(self, stored: Stored, world: int, rows: np.ndarray) -> Exception | None:
        """The error, if these rows of a world are not of the form that this kind takes."""

    @abc.abstractmethod
    def explain_pivot(self, A: scipy.sparse.csr_array, row: int, where: str) -> str:
        """Why a pivot failed in `A`, which has no such fault, and what to do."""

    def dump(self) -> list[np.ndarray]:
        return [np.array(to_host(array)) for array in self.contents]

    def load(self, contents: list[np.ndarray]) -> None:
        for array, saved in zip(self.contents, contents, strict=True):
            transfer(array, saved)
