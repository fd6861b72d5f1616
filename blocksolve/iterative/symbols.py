"""The scalars and vectors that a Krylov method is written in. They record what is done to them."""

from typing import TYPE_CHECKING, Any

import numpy as np

from blocksolve.backends.iterative_protocol import Op

if TYPE_CHECKING:
    from blocksolve.iterative.script import Script


class Scalar:
    """A float64 register that each system has for itself. Truth is 1 or 0."""

    def __init__(self, script: "Script", register: int) -> None:
        self.script, self.register = script, register

    def at(self, offset: int) -> "Scalar":
        """A later register of the same array."""
        return Scalar(self.script, self.register + offset)

    def set(self, value: Any, only: "Scalar | None" = None) -> None:
        """Assign, in the systems where `only` holds."""
        self.script.emit(Op.SELECT, 1 if only is None else only, value, self, target=self)

    def equals(self, other: Any) -> "Scalar":
        return abs(self - other) <= 0

    def __add__(self, other: Any) -> "Scalar":
        return self.script.emit(Op.ADD, self, other)

    def __sub__(self, other: Any) -> "Scalar":
        return self.script.emit(Op.SUBTRACT, self, other)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Vector):
            return Vector([(self if w == 1 else self * w, v) for w, v in other.terms])
        return self.script.emit(Op.MULTIPLY, self, other)

    def __truediv__(self, other: Any) -> "Scalar":
        return self.script.emit(Op.DIVIDE, self, other)

    def __rtruediv__(self, other: float) -> "Scalar":
        return self.script.emit(Op.DIVIDE, other, self)

    def __neg__(self) -> "Scalar":
        return self * -1

    def __abs__(self) -> "Scalar":
        return self.script.emit(Op.ABS, self)

    def __lt__(self, other: Any) -> "Scalar":
        return self.script.emit(Op.LESS, self, other)

    def __le__(self, other: Any) -> "Scalar":
        return self.script.emit(Op.AT_MOST, self, other)

    def __gt__(self, other: Any) -> "Scalar":
        return self.script.emit(Op.LESS, other, self)

    def __and__(self, other: "Scalar") -> "Scalar":
        return self * other

    def __or__(self, other: "Scalar") -> "Scalar":
        return where(self, self, other)

    def __invert__(self) -> "Scalar":
        return self <= 0

    def __bool__(self) -> bool:
        raise TypeError("a recorded scalar has no value yet; branch with where or a gate")

    __rmul__ = __mul__


def where(condition: Scalar, then: Any, otherwise: Any) -> Scalar:
    return condition.script.emit(Op.SELECT, condition, then, otherwise)


def maximum(a: Scalar, b: Any) -> Scalar:
    return where(a < b, b, a)


def minimum(a: Scalar, b: Any) -> Scalar:
    return where(a > b, b, a)


def sqrt(a: Scalar) -> Scalar:
    return a.script.emit(Op.SQRT, a)


def is_finite(a: Scalar) -> Scalar:
    return abs(a) < np.inf


class Vector:
    """A sum of weighted vectors of the workspace. A plain vector has one term, of weight 1."""

    def __init__(self, terms: list[tuple[Any, int]]) -> None:
        self.terms = terms

    @property
    def index(self) -> int:
        return self.terms[0][1]

    def __add__(self, other: "Vector") -> "Vector":
        return Vector(self.terms + other.terms)

    def __sub__(self, other: "Vector") -> "Vector":
        return Vector(self.terms + [(-weight, index) for weight, index in other.terms])


ZERO = Vector([])
