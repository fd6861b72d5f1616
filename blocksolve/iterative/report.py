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
        counts, estimate, norm = map(
            self._machine.read, (control.iterations, control.estimate, control.norm)
        )
        with np.errstate(all="ignore"):
            relative = np.where(norm == 0, 0, estimate / norm)
        while len(self._rows) <= counts.max(initial=0):
            self._rows.append(np.full(len(counts), np.nan))
        for count in np.unique(counts):
            self._rows[int(count)][counts == count] = relative[counts == count]

    def table(self, systems: tuple[int, ...]) -> np.ndarray:
        return np.stack(self._rows, axis=-1).reshape(*systems, len(self._rows))


class Report:
    """The arrays of a result: on the host, and on the device for a solve that is being captured."""

    def __init__(self, machine: Machine, backend: Backend, systems: tuple[int, ...]) -> None:
        self._machine, self._backend, self._systems = machine, backend, systems
        self._host: dict[str, Any] = {
            name: np.empty(systems, kind) for name, kind in FIELDS.items()
        }
        self._device = {
            name: backend.empty(systems, np.dtype(kind)) for name, kind in FIELDS.items()
        }
        if not backend.iterative.reads_freely:
            self._fill(self._device)  # CuPy compiles each cast at first use: not in a capture

    def result(self, x: Any, history: History | None) -> Result:
        recording = self._backend.is_recording()
        fields: dict[str, Any] = self._device if recording else self._host
        self._fill(fields)
        if not recording and not self._systems:
            fields = {name: array.item() for name, array in fields.items()}
            fields["reason"] = Reason(fields["reason"])
        return Result(
            x, **fields, history=None if history is None else history.table(self._systems)
        )

    def _fill(self, fields: dict[str, Any]) -> None:
        machine = self._machine
        for name, array in fields.items():
            transfer(array, machine.register(getattr(machine.control, name)).reshape(array.shape))
