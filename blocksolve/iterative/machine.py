"""Reads a solver's registers into its result."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, get_args

import numpy as np

from blocksolve._runtime.memory import require_memory
from blocksolve.backends import to_host, transfer
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.backend import Backend
from blocksolve.backends.protocols.iterative import Matvec, Program, RowScaling, Space, VectorPass
from blocksolve.iterative.control import Control, Guess, Setting
from blocksolve.iterative.methods import bicgstab, cg, gmres, minres
from blocksolve.iterative.result import Reason, Result
from blocksolve.iterative.trace.recorder import Apply, Scalar, Script, Steps, Vector, When
from blocksolve.matrix.input.arrays import FLOAT64

# Runs a recorded method on a back end, for one shape of right-hand side.


METHODS = {"cg": cg, "bicgstab": bicgstab, "gmres": gmres, "minres": minres}
GUESSES: tuple[Guess, ...] = get_args(Guess)

Operators = Mapping[str, Callable[[Matvec], None]]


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
            apply(Matvec(x, y, worlds, columns, gate))

    def run(self, steps: Steps, operators: Operators, waits: str, observe: Any = None) -> None:
        """`waits` is "always", "seldom" or "never": how often to look at flags and skip work."""
        kernels, space, (worlds, _, columns) = self._backend.iterative, self._space, self._shape
        for step in steps:
            kind = type(step)
            if kind is Program:
                kernels.compute(step, space)
            elif kind is VectorPass:
                kernels.run_pass(step, space)
            elif kind is Apply:
                x, y = space.vectors[step.source], space.vectors[step.target]
                b = None if step.rhs is None else space.vectors[step.rhs]
                operators[step.operator](
                    Matvec(x, y, worlds, columns, space.registers[step.gate], b)
                )
            elif kind is When:
                looks = waits == "always" or (waits == "seldom" and step.worth_a_wait)
                if not looks or self.any(step.flag):
                    self.run(step.steps, operators, waits, observe)
                elif waits == "seldom":
                    waits = "always"  # the steps that follow are likely to be idle as well
        if observe is not None:
            observe()


FIELDS = {
    "info": np.int32,
    "converged": np.bool_,
    "iterations": np.int32,
    "exact_iterations": np.int32,
    "residual": np.float64,
    "reason": np.int32,
}


class History:
    """Each call notes every system's residual, at the number of its iterations."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._rows: list[np.ndarray] = []

    def __call__(self) -> None:
        control = self._machine.control
        tests = control.tests
        counts, estimate, true, plain, norm = map(
            self._machine.read,
            (control.iterations, control.estimate, control.true, tests.plain, tests.norm),
        )
        with np.errstate(all="ignore"):
            # A weighted estimate is taken to the 2-norm by their ratio at the last checkpoint.
            estimate = np.where(true == plain, estimate, estimate / true * plain)
            relative = np.where(norm == 0, 0, estimate / norm)
        while len(self._rows) <= counts.max(initial=0):
            self._rows.append(np.full(len(counts), np.nan))
        for count in np.unique(counts):
            self._rows[int(count)][counts == count] = relative[counts == count]

    def table(self, systems: tuple[int, ...]) -> np.ndarray:
        return np.stack(self._rows, axis=-1).reshape(*systems, len(self._rows))


class Report:
    """The arrays of a result: on the host, and on the device for a solve that is being captured."""

    def __init__(self, machine: Machine, backend: Backend, systems: int) -> None:
        self._machine, self._backend = machine, backend
        self._host: dict[str, Any] = {
            name: np.empty(systems, kind) for name, kind in FIELDS.items()
        }
        self._device = {
            name: backend.empty((systems,), np.dtype(kind)) for name, kind in FIELDS.items()
        }
        self._views: dict[tuple[bool, tuple[int, ...]], dict[str, Any]] = {}
        if not backend.iterative.reads_freely:
            self._fill(self._device)  # CuPy compiles each cast at first use: not in a capture

    def result(
        self, x: Any, shape: tuple[int, ...], history: History | None, reused: bool
    ) -> Result:
        """With fields of `shape`. Unless they are to be `reused`, the result gets its own."""
        recording = self._backend.is_recording()
        arrays = self._device if recording else self._host
        self._fill(arrays)
        fields: dict[str, Any]
        if not recording and not shape:
            fields = {name: array.item() for name, array in arrays.items()}
            fields["reason"] = Reason(fields["reason"])
        else:
            fields = {name: array.reshape(shape) for name, array in arrays.items()}
            if recording or reused:
                fields = self._views.setdefault((recording, shape), fields)
            else:
                fields = {name: array.copy() for name, array in fields.items()}
        return Result(x, **fields, history=None if history is None else history.table(shape))

    def _fill(self, arrays: dict[str, Any]) -> None:
        machine = self._machine
        for name, array in arrays.items():
            transfer(array, machine.register(getattr(machine.control, name)))
