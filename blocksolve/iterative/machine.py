"""Runs a recorded method on a back end, for one shape of right-hand side."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, get_args

import numpy as np

from blocksolve._memory import require_memory
from blocksolve.backends import to_host, transfer
from blocksolve.backends.iterative_protocol import Flow, Program, RowScaling, Space, Sweep
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocol import Array, Backend, DType
from blocksolve.iterative import bicgstab, cg, gmres, minres
from blocksolve.iterative.control import Control, Guess, Setting
from blocksolve.iterative.script import Apply, Script, Steps, When
from blocksolve.iterative.symbols import Scalar, Vector
from blocksolve.matrix.arrays import FLOAT64

METHODS = {"cg": cg, "bicgstab": bicgstab, "gmres": gmres, "minres": minres}
GUESSES: tuple[Guess, ...] = get_args(Guess)

Operators = Mapping[str, Callable[[Flow], None]]


class Recording(NamedTuple):
    control: Control
    prologue: Program
    starts: tuple[Steps, ...]  # for each of GUESSES
    iterations: tuple[Steps, ...]  # taken in turn
    finish: Steps
    uploads: Memo


@functools.lru_cache(maxsize=32)
def record(method: str, setting: Setting) -> Recording:
    script = Script()
    control = Control(script, setting, METHODS[method].PACE)
    starts = []
    for guess in GUESSES:
        control.start(guess)
        starts.append(script.finish())
    iterations = tuple(METHODS[method].record(control))
    control.finish()
    finish = script.finish()
    return Recording(control, script.prologue(), tuple(starts), iterations, finish, Memo())


def _upload(steps: Any, backend: Backend, shared: dict[int, Array]) -> Any:
    """As `Backend.upload`, but tables that are the first rows of one table stay so."""
    if isinstance(steps, tuple):
        return getattr(steps, "_make", tuple)(_upload(step, backend, shared) for step in steps)
    if not isinstance(steps, np.ndarray) or steps.base is None:
        return backend.upload(steps)
    if id(steps.base) not in shared:
        shared[id(steps.base)] = backend.upload(steps.base)
    return shared[id(steps.base)][: len(steps)]


class Machine:
    """The workspace of a recording, and the steps that act on it."""

    def __init__(
        self,
        recording: Recording,
        backend: Backend,
        dtype: DType,
        shape: tuple[int, int, int],
        scaling: RowScaling,
        shown: bool,
    ) -> None:
        """If vectors are `shown` to the caller's functions, idle systems' start as zeros."""
        worlds, n, columns = shape
        script, systems = recording.control.script, worlds * columns
        chunks = -(-n // backend.iterative.chunk_rows)
        needed = systems * (
            script.vectors * n * dtype.itemsize + script.registers * FLOAT64.itemsize
        )
        require_memory(backend.free_bytes, needed, "the solver", "a smaller batch or restart")
        self.control, self._backend, self._shape = recording.control, backend, shape
        self._space = Space(
            backend.empty((script.vectors, *shape), dtype),
            backend.empty((script.registers, systems), FLOAT64),
            backend.empty((script.dots, systems, chunks), FLOAT64),
            scaling,
        )
        prologue, starts, self.iterations, self.finish = recording.uploads.get(
            backend, lambda: _upload(recording[1:5], backend, {})
        )
        self.starts = dict(zip(GUESSES, starts, strict=True))
        backend.iterative.compute(prologue, self._space)
        self._flags = np.empty(systems)
        if shown:
            transfer(self._space.vectors, np.zeros(self._space.vectors.shape, dtype))

    def vector(self, vector: Vector) -> Array:
        return self._space.vectors[vector.index]

    def register(self, scalar: Scalar) -> Array:
        return self._space.registers[scalar.register]

    def fill(self, scalar: Scalar, value: float) -> None:
        transfer(self.register(scalar), np.full_like(self._flags, value))

    def read(self, scalar: Scalar) -> np.ndarray:
        return np.array(to_host(self.register(scalar)))

    def any(self, flag: int) -> bool:
        """Whether a register is not 0 in some system. This waits for the device."""
        flags = self._space.registers[flag]
        if not isinstance(flags, np.ndarray):
            transfer(self._flags, flags)
            flags = self._flags
        return bool(np.count_nonzero(flags))

    def rehearse(self, operators: Operators) -> None:
        """Call each operator with its gates shut, so that it compiles and allocates what it needs.

        An eager solve skips the operators that it finds no use for, but a capture records them all.
        """
        control, (worlds, _, columns) = self.control, self._shape
        self.fill(control.due, 0)
        x, y, gate = self.vector(control.b), self.vector(control.r), self.register(control.due)
        self._backend.clear(x)  # a factor heeds no gate
        for apply in operators.values():
            apply(Flow(x, y, worlds, columns, gate))

    def run(self, steps: Steps, operators: Operators, waits: str, observe: Any = None) -> None:
        """`waits` is "always", "seldom" or "never": how often to look at flags and skip work."""
        kernels, space, (worlds, _, columns) = self._backend.iterative, self._space, self._shape
        for step in steps:
            kind = type(step)
            if kind is Program:
                kernels.compute(step, space)
            elif kind is Sweep:
                kernels.sweep(step, space)
            elif kind is Apply:
                x, y = space.vectors[step.source], space.vectors[step.target]
                b = None if step.rhs is None else space.vectors[step.rhs]
                operators[step.operator](Flow(x, y, worlds, columns, space.registers[step.gate], b))
            elif kind is When:
                looks = waits == "always" or (waits == "seldom" and step.worth_a_wait)
                if not looks or self.any(step.flag):
                    self.run(step.steps, operators, waits, observe)
                elif waits == "seldom":
                    waits = "always"  # the steps that follow are likely to be idle as well
        if observe is not None:
            observe()
