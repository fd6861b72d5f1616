"""The exceptions that blocksolve raises, and the codes that stand for them."""

import enum

from numpy.linalg import LinAlgError


class Failure(enum.IntEnum):
    """What is wrong with a world's answer, as `Factor.failure` reports it.

    Attributes
    ----------
    NONE
        Nothing.
    FLOORED
        `pivot_floor` altered a pivot, and `x` solves the altered matrix.
    ILL_CONDITIONED
        The matrix may be singular, and `x` may have under two digits.
    INACCURATE
        Refinement did not reach the backward error.
    NONFINITE
        A NaN or an infinity came in, or a number overflowed.
    SINGULAR, NOT_POSITIVE_DEFINITE, NOT_SYMMETRIC
        The factorization failed, and `status` has the row.
    BAD_INDEX
        A `Jacobian`'s count, or a column in one of its live rows, is out of range.
    CAPACITY
        An island of a `ContactMatrix` is larger than its `max_island`.
    """

    NONE = 0
    FLOORED = 1
    ILL_CONDITIONED = 2
    INACCURATE = 3
    NONFINITE = 4
    SINGULAR = 5
    NOT_POSITIVE_DEFINITE = 6
    NOT_SYMMETRIC = 7
    BAD_INDEX = 8
    CAPACITY = 9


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
    """The matrix or a preconditioner's block is singular, or a solve cannot be made accurate.

    Attributes
    ----------
    row, world : int or None
        Where it failed, if that is known.
    """


class NotSymmetricError(ValueError):
    """An entry and its mirror differ by more than rounding."""


class NonFiniteError(ValueError):
    """The matrix holds a NaN or an infinity, or `b` or `x` overflows the matrix's type."""


class DeviceError(RuntimeError):
    """The GPU that was asked for cannot be used: there is no CuPy, no driver or no such card."""
