"""What a Krylov solve returns."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any


class Reason(enum.IntEnum):
    """Why a system stopped.

    Attributes
    ----------
    CONVERGED
        The true residual meets the tolerance, with the rows scaled too.
    MAXITER
        It ran out of iterations.
    STAGNATED
        The true residual stopped falling, as it does at the limit of the precision.
    BREAKDOWN
        The method cannot take a step on this matrix; try `gmres`.
    NONFINITE
        The matrix, `b` or `x0` holds a NaN or an infinity, or the iterates overflowed.
    """

    CONVERGED = 0
    MAXITER = 1
    STAGNATED = 2
    BREAKDOWN = 3
    NONFINITE = 4


@dataclass(frozen=True, eq=False)
class Result:
    """The outcome of a Krylov solve. It unpacks as `x, info`.

    With a batch or several right-hand sides, each field but `x` is an array with an entry for each
    system: `(batch,)`, `(k,)` or `(batch, k)`.

    Attributes
    ----------
    x : array
        The last iterate, shaped as `b` and where it lives.
    info : int
        0 if it converged, `max(iterations, 1)` if it stopped short, and negative on a breakdown or
        a number that is not finite.
    converged : bool
        Whether the true residual meets the tolerance.
    iterations, exact_iterations : int
        All iterations, and those on the exact matrix. For `gmres`, the steps within its cycles.
    residual : float
        The true `‖b − A x‖₂ / ‖b‖₂`.
    reason : Reason
    history : ndarray or None
        If asked for, the relative residual at the start and after each iteration, along the last
        axis: the method's estimate, or the true one where that was computed. A system that stopped
        before the others has NaN after its end.
    """

    x: Any = field(repr=False)
    info: Any
    converged: Any
    iterations: Any
    exact_iterations: Any
    residual: Any
    reason: Any
    history: Any = field(repr=False)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.x, self.info))

    def __getitem__(self, index: Any) -> Any:
        return (self.x, self.info)[index]

    def __len__(self) -> int:
        return 2
