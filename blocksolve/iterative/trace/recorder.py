"""Records a Krylov method, written once in Python, as *traces* that any back end can run.

A method's scalars must stay on the device, and each system must take its own branches. So a method
is not run but recorded. Arithmetic on a `Scalar` becomes an instruction of a `Program`, and a sum
of `Vector`s with the dots that follow it becomes one `VectorPass`. A branch is `where`, or a
*gate*: a scalar that is 0 in the systems which an operation must leave alone.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from blocksolve.backends.protocols.iterative import Matvec, Op, Program, Space, VectorPass

Trace = tuple[Any, ...]  # of operations: VectorPass, Program, Apply and When
Operators = Mapping[str, Callable[[Matvec], None]]  # by their names in traces
# How often to read a `When`'s flag and skip its body. On a GPU, each reading is a wait.
Waits = Literal["always", "seldom", "never"]


class Scalar:
    """A float64 register that each system has for itself. Truth is 1 or 0."""

    def __init__(self, recorder: "Recorder", register: int) -> None:
        self.recorder, self.register = recorder, register

    def at(self, offset: int) -> "Scalar":
        """A later register of the same array."""
        return Scalar(self.recorder, self.register + offset)

    def set(self, value: Any, only: "Scalar | None" = None) -> None:
        """Assign, in the systems where `only` holds."""
        self.recorder.emit(Op.SELECT, 1 if only is None else only, value, self, target=self)

    def equals(self, other: Any) -> "Scalar":
        return abs(self - other) <= 0

    def __add__(self, other: Any) -> "Scalar":
        return self.recorder.emit(Op.ADD, self, other)

    def __sub__(self, other: Any) -> "Scalar":
        return self.recorder.emit(Op.SUBTRACT, self, other)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Vector):
            return Vector([(self if w == 1 else self * w, v) for w, v in other.terms])
        return self.recorder.emit(Op.MULTIPLY, self, other)

    def __truediv__(self, other: Any) -> "Scalar":
        return self.recorder.emit(Op.DIVIDE, self, other)

    def __rtruediv__(self, other: float) -> "Scalar":
        return self.recorder.emit(Op.DIVIDE, other, self)

    def __neg__(self) -> "Scalar":
        return self * -1

    def __abs__(self) -> "Scalar":
        return self.recorder.emit(Op.ABS, self)

    def __lt__(self, other: Any) -> "Scalar":
        return self.recorder.emit(Op.LESS, self, other)

    def __le__(self, other: Any) -> "Scalar":
        return self.recorder.emit(Op.AT_MOST, self, other)

    def __gt__(self, other: Any) -> "Scalar":
        return self.recorder.emit(Op.LESS, other, self)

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
    return condition.recorder.emit(Op.SELECT, condition, then, otherwise)


def maximum(a: Scalar, b: Any) -> Scalar:
    return where(a < b, b, a)


def minimum(a: Scalar, b: Any) -> Scalar:
    return where(a > b, b, a)


def sqrt(a: Scalar) -> Scalar:
    return a.recorder.emit(Op.SQRT, a)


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


class Apply(NamedTuple):
    """target ← an operator times source, in the systems whose register `gate` is not 0.

    With `rhs`, it is gate · (rhs − the operator times source).
    """

    operator: str
    source: int
    target: int
    gate: int
    rhs: int | None

    def matvec(self, space: Space) -> Matvec:
        (_, source, target, gate, rhs), vectors = self, space.vectors
        _, worlds, _, columns = vectors.shape
        b = None if rhs is None else vectors[rhs]
        return Matvec(vectors[source], vectors[target], worlds, columns, space.registers[gate], b)


class When(NamedTuple):
    """Operations that change nothing in a system whose register `flag` is 0, so may be skipped."""

    flag: int
    body: Trace
    worth_a_wait: bool  # whether to wait for the device, to learn if any system needs them


class _Dot(NamedTuple):
    """An inner product."""

    u: Vector
    v: Vector | None  # with None, it is the sum of the magnitudes of `u`
    weighting: Scalar | None = None  # the first of the two registers that a `VectorPass` describes

    def as_row(self) -> tuple[int, int, int]:
        u, v, weighting = self
        return (
            u.index,
            -1 if v is None else v.index,
            -1 if weighting is None else weighting.register,
        )


class Basis(NamedTuple):
    """Vectors to take out of `w`. There may be thousands, so all its passes share two tables."""

    vectors: list[Vector]
    w: Vector
    weights: Scalar  # one for each vector
    dots: np.ndarray
    terms: np.ndarray


class Recorder:
    """Records operations, and counts the workspace that they need."""

    def __init__(self) -> None:
        self.vectors = self.registers = self.dots = 0
        self._constants: dict[float, Scalar] = {}
        self._trace: list[Any] = []
        self._code: list[tuple[int, ...]] = []
        self._pass: VectorPass | None = None  # still open to more dots, if nothing has followed it

    def vector(self) -> Vector:
        self.vectors += 1
        return Vector([(1, self.vectors - 1)])

    def scalar(self, count: int = 1) -> Scalar:
        """The first of `count` new registers."""
        self.registers += count
        return Scalar(self, self.registers - count)

    def scalars(self, count: int) -> list[Scalar]:
        return [self.scalar() for _ in range(count)]

    def basis(self, count: int, weighting: Scalar) -> Basis:
        vectors = [self.vector() for _ in range(count)]
        w, weights = self.vector(), self.scalar(count)
        dots = [(v.index, w.index, weighting.register) for v in vectors]
        terms = [(weights.register + k, v.index) for k, v in enumerate(vectors)]
        terms.insert(0, (self._register(-1), w.index))
        return Basis(vectors, w, weights, _table(dots, 3), _table(terms, 2))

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
        self._pass = VectorPass(target.index, gate.register, terms, [])

    def dot(self, gate: Scalar, *dots: tuple[Any, ...]) -> list[Scalar]:
        """Inner products, in adjacent registers. Each is the arguments of a `_Dot`."""
        first = self.scalar(len(dots))
        self._add_dots(gate, [_Dot(*dot).as_row() for dot in dots], first)
        return [first.at(k) for k in range(len(dots))]

    def extreme(self, kind: int) -> Scalar:
        """The largest of each world's `RowScaling.extremes` of one kind."""
        target = self.scalar()
        self._code.append((Op.EXTREME, target.register, kind, 0, 0))
        return target

    def total(self, first: Scalar, count: int) -> None:
        """Put the last pass's inner products in the registers from `first` on."""
        self._code.append((Op.TOTAL, first.register, 0, 0, count))

    def project(self, gate: Scalar, basis: Basis, count: int) -> None:
        """basis.weights ← the inner products of `basis.w` with its first `count` vectors."""
        self._add_dots(gate, basis.dots[:count], basis.weights)

    def reflect(self, gate: Scalar, basis: Basis, count: int) -> None:
        """w ← the first `count` vectors, weighted, − w. Negating `w` saves negating each weight."""
        self._flush()
        self._pass = VectorPass(basis.w.index, gate.register, basis.terms[: count + 1], [])

    def apply(
        self, operator: str, source: Vector, target: Vector, gate: Scalar, rhs: Vector | None = None
    ) -> None:
        self._flush()
        subtracted_from = None if rhs is None else rhs.index
        self._trace.append(
            Apply(operator, source.index, target.index, gate.register, subtracted_from)
        )

    @contextlib.contextmanager
    def when(self, flag: Scalar, worth_a_wait: bool = False) -> Iterator[None]:
        self._flush()
        before, self._trace = self._trace, []
        yield
        before.append(When(flag.register, self.finish(), worth_a_wait))
        self._trace = before

    def finish(self) -> Trace:
        """The operations recorded since the last call."""
        self._flush()
        trace, self._trace = tuple(self._trace), []
        return trace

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
        if self._code or self._pass is None or self._pass.gate != gate.register:
            self._flush()
            self._pass = VectorPass(-1, gate.register, [], [])
        self._pass, self.dots = self._pass._replace(dots=pairs), max(self.dots, len(pairs))
        self.total(first, len(pairs))

    def _flush(self) -> None:
        if self._pass is not None:
            out, gate, terms, dots = self._pass
            self._trace.append(VectorPass(out, gate, _table(terms, 2), _table(dots, 3)))
        if self._code:
            self._trace.append(Program(_table(self._code, 5), np.empty(0)))
        self._pass, self._code = None, []


def _table(rows: Any, width: int) -> np.ndarray:
    return (
        rows if isinstance(rows, np.ndarray) else np.array(rows or np.empty((0, width)), np.int32)
    )
