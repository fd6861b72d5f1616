"""The main loop of a Krylov solve: records a method once, runs its traces, and reads the result."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import numpy as np

from blocksolve._runtime.memory import require_memory
from blocksolve.analysis.indexing import Gather, arange
from blocksolve.backends import backend_of, transfer
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.iterative import Program, RowScaling
from blocksolve.iterative.control import Control, Guess, Setting
from blocksolve.iterative.methods import bicgstab, cg, gmres, minres
from blocksolve.iterative.null_space import NullSpace
from blocksolve.iterative.operators import Operator
from blocksolve.iterative.result import Reason, Result
from blocksolve.iterative.trace.interpreter import Interpreter, upload
from blocksolve.iterative.trace.recorder import Apply, Operators, Recorder, Trace, Waits
from blocksolve.iterative.trace.script import Scripted
from blocksolve.matrix.input.arrays import copy_to, count_worlds
from blocksolve.matrix.input.staging import Vectors

METHODS = {"cg": cg, "bicgstab": bicgstab, "gmres": gmres, "minres": minres}
GUESSES: tuple[Guess, ...] = get_args(Guess)
# Those of a `Result` that are registers of a `Control`: the type of an array, and of one number.
FIELDS: dict[str, tuple[type, Callable[[Any], Any]]] = {
    "info": (np.int32, int),
    "converged": (np.bool_, bool),
    "iterations": (np.int32, int),
    "exact_iterations": (np.int32, int),
    "residual": (np.float64, float),
    "reason": (np.int32, Reason),
}
# Waiting for a GPU empties its queue, so it is asked only this often whether all systems are done.
ITERATIONS_PER_WAIT = 8
# Each system keeps a triangle of this order in registers, which have 32-bit numbers.
LONGEST_RESTART = 60_000
TRIANGLE_BYTES = 4  # times the square of the restart: half a square of float64


class Parameters(NamedTuple):
    """A solver's checked options."""

    method: str
    rtol: float
    atol: float
    maxiter: int  # for `gmres`, cycles
    callback: Callable[[Array], object] | None
    history: bool


class Driver:
    """Solves for one number of columns, in a workspace that it keeps."""

    def __init__(
        self,
        parameters: Parameters,
        setting: Setting,
        A: Operator,
        columns: int,
        scaling: RowScaling,
    ) -> None:
        backend, worlds = A.backend, count_worlds(A.batch)
        if setting.restart:
            _check_restart(setting.restart, A, worlds * columns)
        recording = _record(parameters.method, setting)
        control, shape = recording.control, (worlds, A.n, columns)
        self._parameters, self._backend, self._control = parameters, backend, control
        self._interpreter = interpreter = Interpreter(
            control.recorder, backend, A.dtype, shape, scaling
        )
        prologue, self._starts, self.iterations, self._finish = recording.uploads.get(
            backend, lambda: upload(recording[1:5], backend, {})
        )
        self._scripts = recording.scripts
        backend.iterative.compute(prologue, interpreter.space)
        interpreter.fill(control.tests.rtol, parameters.rtol)
        interpreter.fill(control.tests.atol, parameters.atol)
        interpreter.fill(control.n, A.n)
        interpreter.fill(control.allowed, parameters.maxiter * max(setting.restart, 1))
        self._null: NullSpace | None = None
        if setting.switches:
            self._to_columns = backend.upload(Gather(arange(columns + 1), 0 * arange(columns)))
        self._reused: dict[tuple[bool, tuple[int, ...]], dict[str, Array]] = {}
        self._on_host: dict[str, Array] = {  # the fields of a solve with `out=`
            name: np.empty(worlds * columns, kind) for name, (kind, _) in FIELDS.items()
        }
        self._on_device: dict[str, Array] = {}  # the fields of a solve that is being captured
        if not backend.iterative.reads_freely:
            for name, (kind, _) in FIELDS.items():
                self._on_device[name] = backend.empty((worlds * columns,), np.dtype(kind))
            self._copy_fields(self._on_device)  # CuPy compiles each cast at first use

    def clear_vectors(self) -> None:
        """For the caller's own functions, which are shown the vectors of idle systems too."""
        self._backend.clear(self._interpreter.space.vectors)

    def load(self, null: NullSpace | None) -> None:
        """Give each system its world's null space, unless it has this one."""
        if null is None or null is self._null:
            return
        self._backend.require_host_access("take a null space", "solve once before the capture")
        interpreter, own, self._null = self._interpreter, self._control.null, None
        columns = interpreter.space.vectors.shape[-1]
        for vector, entries in zip(own.basis, null.basis, strict=True):
            target = interpreter.vector(vector)
            transfer(target, np.broadcast_to(entries[..., None], target.shape))
        flags = np.repeat(null.two_sided, columns).astype(np.float64)
        transfer(interpreter.register(own.two_sided), flags)
        self._null = null

    def start_exactly(self, worlds: Array) -> None:
        """Have the next solve leave the quantized matrix alone in the worlds that are 1."""
        if worlds.size:
            flags = self._interpreter.register(self._control.exact)
            self._backend.gather(self._to_columns, worlds, flags, worlds.size)

    def rehearse(self, operators: Operators) -> None:
        """Call each operator with its gates shut, so that it compiles and allocates what it needs.

        An eager solve skips the operators that it finds no use for, but a capture records them all.
        """
        interpreter, control = self._interpreter, self._control
        interpreter.fill(control.due, 0)
        self._backend.clear(interpreter.vector(control.b))  # a factor heeds no gate
        b, r, shut = control.b.index, control.r.index, control.due.register
        products = [Apply(name, b, r, shut, None) for name in operators]
        if interpreter.fusion is not None:
            interpreter.fusion.follow(operators)
        interpreter.run((*products, Apply("exact", b, r, shut, b)), operators, "never")

    def solve(
        self,
        operators: Operators,
        vectors: Vectors,
        x0: Any,
        systems: tuple[int, ...],
        *,
        ours: bool,
        reused: bool,
    ) -> Result:
        """With fields of the shape `systems`, which are its own unless they are to be `reused`.

        The operators are `ours` if they heed gates.
        """
        interpreter, control, b = self._interpreter, self._control, vectors.source
        transfer(interpreter.vector(control.b).reshape(b.shape), b)
        x = interpreter.vector(control.x).reshape(b.shape)
        guess: Guess = "zero" if x0 is None else "Mb" if isinstance(x0, str) else "given"
        if guess == "given":
            transfer(x, x0)
        history = _History(interpreter, control) if self._parameters.history else None
        self._iterate(operators, guess, self._waits(ours), history, b)
        transfer(vectors.target, x)
        table = None if history is None else history.table(systems)
        return Result(vectors.result, **self._fields(systems, reused), history=table)

    def _waits(self, ours: bool) -> Waits:
        if self._backend.is_recording():
            return "never"
        watched = self._parameters.callback is not None or self._parameters.history
        return "always" if watched or not ours or self._backend.iterative.reads_freely else "seldom"

    def _iterate(
        self, operators: Operators, guess: Guess, waits: Waits, history: "_History | None", b: Array
    ) -> None:
        interpreter, control, traces = self._interpreter, self._control, self.iterations
        method, _, _, turns, callback, _ = self._parameters
        period = ITERATIONS_PER_WAIT if waits == "seldom" and method != "gmres" else 1
        if method == "gmres" and control.setting.switches and turns:
            turns += gmres.SHORT_CYCLES
        start = self._starts[GUESSES.index(guess)]
        if history is None and callback is None and self._backend.iterative.reads_freely:
            if (scripted := self._scripts.get(guess)) is None:
                scripted = Scripted(start, traces, control.active, self._finish)
                self._scripts[guess] = scripted
            if scripted.suits(interpreter.space):
                return scripted.run(interpreter.space, operators, turns)

        fusion = interpreter.fusion
        is_fused = fusion is not None and fusion.follow(operators)
        interpreter.run(start, operators, waits)
        if fusion is not None and is_fused and period > 1:
            fusion.iterate(traces, period, control.pending.register, interpreter.read)
            turns = 0
        if history is not None:
            history()
        for turn in range(turns):
            looks = waits != "never" and turn % period == 0
            if looks and not np.count_nonzero(interpreter.read(control.active.register)):
                break
            interpreter.run(traces[turn % len(traces)], operators, waits, history)
            if callback is not None:
                x = interpreter.vector(control.x).reshape(b.shape)
                callback(copy_to(backend_of(b), x, x.dtype))
        interpreter.run(self._finish, operators, waits, history)

    def _fields(self, systems: tuple[int, ...], reused: bool) -> dict[str, Any]:
        recording, read = self._backend.is_recording(), self._interpreter.read
        if not recording and not systems:
            return {
                name: number(read(getattr(self._control, name).register).item())
                for name, (_, number) in FIELDS.items()
            }
        fields: dict[str, Array]
        if not recording and not reused:
            fields = {name: np.empty(systems, kind) for name, (kind, _) in FIELDS.items()}
        elif not (fields := self._reused.setdefault((recording, systems), {})):
            kept = self._on_device if recording else self._on_host
            fields.update((name, array.reshape(systems)) for name, array in kept.items())
        self._copy_fields(fields)
        return fields

    def _copy_fields(self, fields: dict[str, Array]) -> None:
        for name, array in fields.items():
            transfer(array.reshape(-1), self._interpreter.register(getattr(self._control, name)))


def _check_restart(length: int, A: Operator, systems: int) -> None:
    """Refuse one that is too long, before the time that recording it would take."""
    what, remedy = f"gmres with a restart of {length:,}", "a smaller restart"
    needed = systems * length * (A.n * A.dtype.itemsize + TRIANGLE_BYTES * length)
    require_memory(A.backend.free_bytes, needed, what, remedy)
    if length > LONGEST_RESTART:
        raise ValueError(f"restart must be at most {LONGEST_RESTART:,}, not {length:,}")


class _Recording(NamedTuple):
    control: Control
    prologue: Program
    starts: tuple[Trace, ...]  # for each of GUESSES
    iterations: tuple[Trace, ...]  # taken in turn
    finish: Trace
    uploads: Memo
    scripts: dict[Guess, Scripted]


@functools.lru_cache(maxsize=32)
def _record(method: str, setting: Setting) -> _Recording:
    recorder = Recorder()
    control = Control(recorder, setting, METHODS[method].PACE)
    starts = []
    for guess in GUESSES:
        control.start(guess)
        starts.append(recorder.finish())
    iterations = tuple(METHODS[method].record(control))
    control.finish()
    finish = recorder.finish()
    return _Recording(control, recorder.prologue(), tuple(starts), iterations, finish, Memo(), {})


class _History:
    """Each call notes every system's residual, at the number of its iterations."""

    def __init__(self, interpreter: Interpreter, control: Control) -> None:
        self._read, tests = interpreter.read, control.tests
        self._scalars = control.iterations, control.estimate, control.true, tests.plain, tests.norm
        self._rows: list[np.ndarray] = []

    def __call__(self) -> None:
        counts, estimate, true, plain, norm = (self._read(s.register).copy() for s in self._scalars)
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
