"""Runs traces on a back end, in a workspace of vectors and registers."""

from typing import Any

import numpy as np

from blocksolve._runtime.memory import require_memory
from blocksolve.backends import transfer
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.backend import Backend
from blocksolve.backends.protocols.iterative import Program, RowScaling, Space, VectorPass
from blocksolve.iterative.trace.fusion import Fusion
from blocksolve.iterative.trace.recorder import (
    Apply,
    Operators,
    Recorder,
    Scalar,
    Trace,
    Vector,
    Waits,
    When,
)
from blocksolve.matrix.input.arrays import FLOAT64


def upload(traces: Any, backend: Backend, shared: dict[int, Array]) -> Any:
    """As `Backend.upload`, but tables that are the first rows of one table stay so."""
    if isinstance(traces, tuple):
        return getattr(traces, "_make", tuple)(upload(part, backend, shared) for part in traces)
    if not isinstance(traces, np.ndarray) or traces.base is None:
        return backend.upload(traces)
    if id(traces.base) not in shared:
        shared[id(traces.base)] = backend.upload(traces.base)
    return shared[id(traces.base)][: len(traces)]


class Interpreter:
    """The vectors and registers that a recorder has counted, for `(worlds, n, columns)`."""

    def __init__(
        self,
        recorder: Recorder,
        backend: Backend,
        dtype: DType,
        shape: tuple[int, int, int],
        scaling: RowScaling,
    ) -> None:
        worlds, n, columns = shape
        systems, chunks = worlds * columns, -(-n // backend.iterative.chunk_rows)
        each = recorder.vectors * n * dtype.itemsize + recorder.registers * FLOAT64.itemsize
        require_memory(
            backend.free_bytes, systems * each, "the solver", "a smaller batch or restart"
        )
        self._kernels = backend.iterative
        self.space = Space(
            backend.empty((recorder.vectors, *shape), dtype),
            backend.empty((recorder.registers, systems), FLOAT64),
            backend.empty((recorder.dots, systems, chunks), FLOAT64),
            scaling,
        )
        fuser = backend.fuser(self.space)
        self.fusion = None if fuser is None else Fusion(fuser, self.space, backend.address)
        # What a GPU's registers pass through, on their way to the host and from it.
        self._host = None if isinstance(self.space.registers, np.ndarray) else np.empty(systems)

    def vector(self, vector: Vector) -> Array:
        return self.space.vectors[vector.index]

    def register(self, scalar: Scalar) -> Array:
        return self.space.registers[scalar.register]

    def fill(self, scalar: Scalar, value: float) -> None:
        if self._host is None:
            self.space.registers[scalar.register] = value
        else:
            transfer(self.register(scalar), np.full_like(self._host, value))

    def read(self, register: int) -> np.ndarray:
        """Each system's value, valid until the next call. This waits for the device."""
        if self._host is None:
            return self.space.registers[register]
        transfer(self._host, self.space.registers[register])
        return self._host

    def run(self, trace: Trace, operators: Operators, waits: Waits, observe: Any = None) -> None:
        """`observe` is called after the trace, and after each body of a `When` that is run."""
        kernels, space = self._kernels, self.space
        for operation in trace if self.fusion is None else self.fusion.fuse(trace, waits):
            kind = type(operation)
            if kind is Program:
                kernels.compute(operation, space)
            elif kind is VectorPass:
                kernels.run_pass(operation, space)
            elif kind is Apply:
                operators[operation.operator](operation.matvec(space))
            elif kind is When:
                looks = waits == "always" or (waits == "seldom" and operation.worth_a_wait)
                if not looks or np.count_nonzero(self.read(operation.flag)):
                    self.run(operation.body, operators, waits, observe)
                elif waits == "seldom":
                    waits = "always"  # what follows is likely to be idle as well
            else:
                operation()  # stages
        if observe is not None:
            observe()
