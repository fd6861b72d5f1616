"""The seam between a factor and its method: what every kind of factorization provides."""

import abc
import functools
from typing import Any, ClassVar, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from blocksolve.analysis.indexing import Indices
from blocksolve.backends import to_host, transfer
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import FULL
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
    widens: bool  # whether the values choose the kind, and not the caller


class Factorization(abc.ABC):
    """One plan's factor, for one batch and type on one device, with its workspaces.

    A kind owns its scaling, its parts, its refinement, and what it can tell of the matrix. Its
    caller holds the lock, and gives it arrays that are checked and ready for the back end. Figures
    are by world, on the host, and those of a world that failed are ignored.
    """

    name: ClassVar[str]  # as `assume_a`
    is_symmetric: ClassVar[bool] = True
    has_halves: ClassVar[bool] = False  # whether it offers `LOWER_HALF` and `UPPER_HALF`
    is_reusable: ClassVar[bool] = False  # whether new values leave no trace of the old, nor grow it
    error_type: ClassVar[type[NotPositiveDefiniteError | SingularMatrixError]]  # of a failed pivot
    singular_epsilons: ClassVar[int] = 1  # rounding lifts a singular matrix's rcond to under this
    fuses = False  # whether `run` gains from doing both halves of a step at once
    verdicts: Verdicts

    @abc.abstractmethod
    def __init__(
        self, plan: PlanData, options: Options, tuning: Tuning, old: "Factorization | None"
    ) -> None:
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
        self,
        values: Array | None,
        b: Array,
        x: Array,
        columns: int,
        where: Array | None = None,
        operation: int = FULL,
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
        """The error, if these rows of a world are not of a form that this kind takes."""

    @abc.abstractmethod
    def explain_pivot(self, A: scipy.sparse.csr_array, row: int, where: str) -> str:
        """Why a pivot failed in `A`, which has no such fault, and what to do."""

    @functools.cached_property
    def epoch(self) -> Indices:
        """One number on the host. A native handle is valid until it changes."""
        return np.zeros(1, np.int64)

    def expire_handles(self) -> None:
        """Call this before any change to the kernels or the memory that a step uses."""
        self.epoch[0] += 1

    def serves(self, filled: Indices) -> bool:
        """Whether its pivots also serve values in these of the plan's slots."""
        return True

    def admit(self, filled: Indices) -> None:  # noqa: B027
        """Get ready for such values. Unless it `serves` them, they will come with no mask."""

    def stop_keeping(self) -> None:  # noqa: B027
        """From now on, each `run` that solves also factors. So the factor need not be stored."""

    def forget_pivots(self) -> None:  # noqa: B027
        """Let the next factorization, which has no mask, plan them anew."""

    def reference(self) -> Any:
        """Its planned pivots, if any. They are one object for as long as they stand."""
        return None

    def adopt(self, reference: Any) -> None:  # noqa: B027
        """Take another's `reference` in place of planning. None means the plan's own order."""

    def require_accuracy(self, mask: Array | None) -> None:  # noqa: B027
        """Raise if the last solve was refused, and so has left x as it was."""

    def check_solve(self, mask: Array | None, given: Array, name: str, warns: bool) -> None:
        """Raise or warn for what a solve has just found. `given` is the caller's b or J."""
        self.require_accuracy(mask)
        self.verdicts.check_solve(mask, given, name, warns)

    def dump(self) -> Any:
        return [np.array(to_host(array)) for array in self.contents]

    def load(self, dumped: Any) -> None:
        for array, saved in zip(self.contents, dumped, strict=True):
            transfer(array, saved)


def reciprocals(conditions: Floats) -> Floats:
    with np.errstate(all="ignore"):
        return np.fmax(np.minimum(1 / conditions, 1), 0)  # an overflow is a zero


def irregular(n: int) -> Floats:
    """A fixed vector. Its mean is not 0, since null vectors are often nearly constant."""
    return np.random.default_rng(0).uniform(-0.75, 1.25, n)
