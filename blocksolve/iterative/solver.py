"""The Krylov solver: checks its input, runs a recorded method, and reports."""

import math
import numbers
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from blocksolve._locks import new_lock
from blocksolve.analysis.pattern import Uplo
from blocksolve.backends import backend_of, transfer
from blocksolve.backends.iterative_protocol import Flow
from blocksolve.backends.protocol import Array
from blocksolve.iterative.control import Setting
from blocksolve.iterative.gmres import SHORT_CYCLES
from blocksolve.iterative.limits import check_restart
from blocksolve.iterative.machine import METHODS, Machine, Operators, record
from blocksolve.iterative.operators import exact_sweeps, read_operator, read_preconditioner
from blocksolve.iterative.report import History, Report
from blocksolve.iterative.result import Result
from blocksolve.matrix.arrays import as_array, copy_to, count_worlds
from blocksolve.matrix.indices import check_choice, check_count
from blocksolve.matrix.staging import Vectors, check_vectors

DEFAULT_RESTART = 20
# Waiting for a GPU empties its queue, so it is asked only this often whether all systems are done.
ITERATIONS_PER_WAIT = 8


class KrylovSolver:
    """A Krylov method on one matrix, which keeps its workspace from solve to solve.

    It reads the live values of a `CSR`, a `BSR` or a quantized matrix, and copies any other matrix.
    After one solve of the same shape, a solve on the GPU can be captured in a graph, if it has an
    explicit `maxiter`, `out=`, no callback or history, and our own `A` and `M`.

    Parameters
    ----------
    A : matrix or LinearOperator
    method : {"cg", "bicgstab", "gmres", "minres"}
    rtol, atol, maxiter, M, callback, history, uplo, device
        As for `cg`.
    restart : int, optional
        As for `gmres`, which alone takes it.
    """

    def __init__(
        self,
        A: Any,
        method: str = "cg",
        *,
        rtol: float = 1e-5,
        atol: float = 0.0,
        maxiter: int | None = None,
        M: Any = None,
        callback: Callable[[Array], object] | None = None,
        history: bool = False,
        uplo: Uplo = None,
        device: str | None = None,
        restart: int | None = None,
    ) -> None:
        self._method = check_choice("method", method, tuple(METHODS))
        self._tolerances = _check_tolerance("rtol", rtol), _check_tolerance("atol", atol)
        self._maxiter = None if maxiter is None else check_count("maxiter", maxiter, 0)
        if restart is not None and method != "gmres":
            raise ValueError(f"only gmres takes restart, not {method}")
        restart = DEFAULT_RESTART if restart is None else check_count("restart", restart, 1)
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function, not {type(callback).__name__}")
        self._callback, self._history = callback, bool(history)

        self._A = A = read_operator(A, uplo, device)
        if method in ("cg", "minres"):
            A.check_symmetry()
        self._M: Callable[[Flow, Array], None] | None = None
        ours = True
        if M is not None:
            self._M, ours = read_preconditioner(M, A)
        self._ours = ours and A.ours
        self._exact_M = exact_sweeps(M, A)
        preconditioners = (M is not None) + (self._exact_M is not None)
        default = (5 if method == "minres" else 10) * A.n  # as in SciPy
        self._turns = default if self._maxiter is None else self._maxiter
        length = max(1, min(restart, A.n)) if method == "gmres" else 0
        epsilon = float(np.finfo(A.dtype).eps)
        self._setting = Setting(epsilon, A.products_held, preconditioners, not A.ours, length)
        self._workspaces: dict[tuple[int, ...], tuple[Machine, Report]] = {}
        self._lock, self._user = new_lock(), 0  # the thread that holds the lock

    def solve(self, b: Any, x0: Any = None, *, out: Any = None) -> Result:
        """Solve `A x = b`.

        Parameters
        ----------
        b : array
            `(n,)` or `(n, k)`; for a batch, `(batch, n)` or `(batch, n, k)`.
        x0 : array, optional
            A first guess, shaped as `b`. Zero by default.
        out : array, optional
            Where to put `x`. It may be `b` or `x0`.

        Returns
        -------
        Result
            Its arrays, `x` aside, are written again by the next solve of this shape. Under graph
            capture they are all on the device.
        """
        A = self._A
        vectors = check_vectors(b, out, "b", (A.n, A.n), A.batch, A.dtype)
        b = vectors.source
        if x0 is not None and (x0 := as_array(x0, "x0")).shape != b.shape:
            raise ValueError(f"x0 must have the shape of b, {b.shape}, not {x0.shape}")
        steered = not self._ours or self._maxiter is None or self._callback or self._history
        if steered:
            remedy = "give it a maxiter, our own A and M, and no callback or history"
            A.backend.require_host_access("steer this solver", remedy)
        if self._lock.locked() and self._user == threading.get_ident():
            raise RuntimeError(
                "this solver was called from its own callback or operator, while its workspace "
                "is in use; make a second solver for the inner solve"
            )
        with self._lock:  # bare, since Ctrl-C can leave a lock held that a generator wraps
            try:
                self._user = threading.get_ident()
                return self._solve(vectors, x0, bool(steered))
            finally:
                self._user = 0

    def _solve(self, vectors: Vectors, x0: Array | None, steered: bool) -> Result:
        A, (b, x, result, columns) = self._A, vectors
        operators = A.products(x)
        is_new = b.shape not in self._workspaces
        machine, report = self._workspace(b.shape, columns)
        transfer(machine.vector(machine.control.b).reshape(b.shape), b)
        iterate = machine.vector(machine.control.x).reshape(b.shape)
        if x0 is not None:
            transfer(iterate, x0)
        if (M := self._M) is not None:
            operators["preconditioner"] = lambda flow: M(flow, b)
        if self._exact_M is not None:
            operators["exact preconditioner"] = self._exact_M
        if is_new and not steered and not A.backend.iterative.reads_freely:
            machine.rehearse(operators)
        history = History(machine) if self._history else None
        self._iterate(machine, operators, x0 is not None, history, b)
        transfer(x, iterate)
        return report.result(result, history)

    def _workspace(self, shape: tuple[int, ...], columns: int) -> tuple[Machine, Report]:
        if shape not in self._workspaces:
            A = self._A
            A.backend.require_host_access("make a workspace", "solve once before the capture")
            worlds = count_worlds(A.batch)
            check_restart(self._setting.restart, A, worlds * columns)
            recording = record(self._method, self._setting)
            machine = Machine(recording, A.backend, A.dtype, (worlds, A.n, columns), not self._ours)
            machine.fill(machine.control.rtol, self._tolerances[0])
            machine.fill(machine.control.atol, self._tolerances[1])
            machine.fill(machine.control.n, A.n)
            machine.fill(machine.control.allowed, self._turns * max(self._setting.restart, 1))
            systems = shape[1:] if A.batch is None else shape[:1] + shape[2:]
            self._workspaces[shape] = machine, Report(machine, A.backend, systems)
        return self._workspaces[shape]

    def _iterate(
        self,
        machine: Machine,
        operators: Operators,
        guessed: bool,
        history: History | None,
        b: Array,
    ) -> None:
        backend, control = self._A.backend, machine.control
        steered = not self._ours or self._callback is not None or history is not None
        waits = "always" if steered or backend.iterative.reads_freely else "seldom"
        if backend.is_recording():
            waits = "never"
        period = ITERATIONS_PER_WAIT if waits == "seldom" and self._method != "gmres" else 1

        machine.run(machine.starts[guessed], operators, waits)
        if history is not None:
            history()
        short_cycles = self._method == "gmres" and self._setting.switches and self._turns > 0
        for turn in range(self._turns + SHORT_CYCLES * short_cycles):
            if waits != "never" and turn % period == 0 and not machine.any(control.active.register):
                break
            machine.run(
                machine.iterations[turn % len(machine.iterations)], operators, waits, history
            )
            if self._callback is not None:
                x = machine.vector(control.x).reshape(b.shape)
                self._callback(copy_to(backend_of(b), x, x.dtype))
        machine.run(machine.finish, operators, waits, history)


def _check_tolerance(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, but is {value}")
    return float(value)
