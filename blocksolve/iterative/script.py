"""Scripts: a Krylov method, written once in Python and recorded as steps for any back end.

A method's scalars must stay on the device, and each system must take its own branches. So a method
is not run but recorded. Arithmetic on a `Scalar` becomes an instruction of a `Program`, and a sum
of `Vector`s with the dots that follow it becomes one `Sweep`. A branch is `where`, or a gate.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from blocksolve.backends.iterative_protocol import Op, Program, Sweep


class Apply(NamedTuple):
    """target ← an operator times source, in the systems whose register `gate` is not 0.

    With `rhs`, it is gate · (rhs − the operator times source).
    """

    operator: str
    source: int
    target: int
    gate: int
    rhs: int | None


class When(NamedTuple):
    """Steps that change nothing in a system whose register `flag` is 0, and so may be skipped."""

    flag: int
    steps: tuple[Any, ...]
    worth_a_wait: bool  # whether to wait for the device, to learn if any system needs them


Steps = tuple[Any, ...]  # of Sweep, Program, Apply and When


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


class Script:
    """Records steps, and counts the workspace that they need."""

    def __init__(self) -> None:
        self.vectors = self.registers = self.dots = 0
        self._constants: dict[float, Scalar] = {}
        self._steps: list[Any] = []
        self._code: list[tuple[int, ...]] = []
        self._sweep: Sweep | None = None  # still open to more dots, if no step has followed it

    def vector(self) -> Vector:
        self.vectors += 1
        return Vector([(1, self.vectors - 1)])

    def scalar(self, count: int = 1) -> Scalar:
        """The first of `count` new registers."""
        self.registers += count
        return Scalar(self, self.registers - count)

    def emit(self, op: Op, *operands: Any, target: Scalar | None = None) -> Scalar:
        target = self.scalar() if target is None else target
        registers = [self._register(operand) for operand in operands]
        self._code.append((op, target.register, *registers, *[0] * (3 - len(operands))))
        return target

    def emit_over(self, op: Op, target: Scalar, a: Scalar, b: Any, count: int) -> None:
        """An instruction over arrays of `count` registers."""
        self._code.append((op, target.register, a.register, self._register(b), count))

    def assign(self, target: Vector, value: Vector, gate: Scalar) -> None:
        terms = [(self._register(weight), index) for weight, index in value.terms]
        self._flush()
        self._sweep = Sweep(target.index, gate.register, terms, [])

    def dot(self, gate: Scalar, *pairs: tuple[Vector, Vector | None]) -> list[Scalar]:
        """Inner products, in adjacent registers. A pair with None is the sum of magnitudes."""
        first = self.scalar(len(pairs))
        self._add_dots(gate, [(u.index, -1 if v is None else v.index) for u, v in pairs], first)
        return [first.at(k) for k in range(len(pairs))]

    # A basis is a range of vectors. Its tables are made at once, since it may hold thousands.
    def project(self, gate: Scalar, w: Vector, basis: range, into: Scalar) -> None:
        """The inner products of `w` with the basis, in the registers from `into` on."""
        vectors = np.arange(basis.start, basis.stop)
        self._add_dots(gate, np.column_stack([vectors, np.full_like(vectors, w.index)]), into)

    def reflect(self, gate: Scalar, w: Vector, basis: range, weights: Scalar) -> None:
        """w ← the weighted basis − w. Negating `w` saves negating each weight."""
        terms = np.arange(len(basis) + 1)[:, None] + (weights.register, basis.start)
        terms[-1] = self._register(-1), w.index
        self._flush()
        self._sweep = Sweep(w.index, gate.register, terms, [])

    def apply(
        self, operator: str, source: Vector, target: Vector, gate: Scalar, rhs: Vector | None = None
    ) -> None:
        self._flush()
        subtracted_from = None if rhs is None else rhs.index
        self._steps.append(
            Apply(operator, source.index, target.index, gate.register, subtracted_from)
        )

    @contextlib.contextmanager
    def when(self, flag: Scalar, worth_a_wait: bool = False) -> Iterator[None]:
        self._flush()
        before, self._steps = self._steps, []
        yield
        before.append(When(flag.register, self.finish(), worth_a_wait))
        self._steps = before

    def finish(self) -> Steps:
        """The steps recorded since the last call."""
        self._flush()
        steps, self._steps = tuple(self._steps), []
        return steps

    def prologue(self) -> Program:
        """What sets the constants, once for a workspace. Call it last."""
        code = [(Op.CONSTANT, s.register, k, 0, 0) for k, s in enumerate(self._constants.values())]
        return Program(_table(code, 5), np.array(list(self._constants), np.float64))

    def _register(self, operand: Any) -> int:
        if isinstance(operand, Scalar):
            return operand.register
        if float(operand) not in self._constants:
            self._constants[float(operand)] = self.scalar()
        return self._constants[float(operand)].register

    def _add_dots(self, gate: Scalar, pairs: Any, first: Scalar) -> None:
        if self._code or self._sweep is None or self._sweep.gate != gate.register:
            self._flush()
            self._sweep = Sweep(-1, gate.register, [], [])
        self._sweep, self.dots = self._sweep._replace(dots=pairs), max(self.dots, len(pairs))
        self._code.append((Op.TOTAL, first.register, 0, 0, len(pairs)))

    def _flush(self) -> None:
        if self._sweep is not None:
            out, gate, terms, dots = self._sweep
            self._steps.append(Sweep(out, gate, _table(terms, 2), _table(dots, 2)))
        if self._code:
            self._steps.append(Program(_table(self._code, 5), np.empty(0)))
        self._sweep, self._code = None, []


def _table(rows: Any, width: int) -> np.ndarray:
    return np.array(rows, np.int32).reshape(-1, width)
