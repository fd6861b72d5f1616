"""Reads a solver's registers into its result."""

from typing import Any

import numpy as np

from blocksolve.backends import transfer
from blocksolve.backends.protocol import Backend
from blocksolve.iterative.machine import Machine
from blocksolve.iterative.result import Reason, Result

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
