"""The exceptions that blocksolve raises."""

from numpy.linalg import LinAlgError


class _LocatedError(LinAlgError):
    """A numerical failure that knows where it happened."""

    def __init__(self, message: str, row: int | None = None, world: int | None = None) -> None:
        super().__init__(message)
        self.row = row
        self.world = world


class NotPositiveDefiniteError(_LocatedError):
    """A pivot failed.

    Attributes
    ----------
    row : int
        The pivot's row, in the caller's numbering.
    world : int or None
        The first world that failed, or None if the matrix is not batched.
    """


class SingularMatrixError(_LocatedError):
    """An indefinite solve cannot be made accurate, or a preconditioner's block is singular.

    Attributes
    ----------
    row, world : int or None
        Where it failed, if that is known.
    """


class NotSymmetricError(ValueError):
    """An entry and its mirror differ by more than rounding."""


class NonFiniteError(ValueError):
    """The matrix holds a NaN or an infinity."""


class DeviceError(RuntimeError):
    """The GPU that was asked for cannot be used: there is no CuPy, no driver or no such card."""
