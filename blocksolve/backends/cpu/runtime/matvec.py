"""A `Matvec` as the CPU kernels take it."""

import functools
from typing import NamedTuple

import numpy as np

from blocksolve._runtime.jit import inline
from blocksolve.backends.cpu.llvm.spans import Span, numbers
from blocksolve.backends.cpu.llvm.vectors import Lanes, lanes_of
from blocksolve.backends.cpu.runtime.arrays import as_input
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.iterative import Matvec

LARGEST_UNROLLED = 8  # larger blocks have loops that are long enough as they are


class Vectors(NamedTuple):
    """One Numba type for each float type: what is absent is empty."""

    x: Array
    y: Array
    b: Array
    gate: Array
    worlds: int
    columns: int


class System(NamedTuple):
    """One system's vectors. Row i is at `i * stride`."""

    x: Span
    y: Span
    b: Span
    stride: int
    gate: float
    subtracts: bool


def as_vectors(matvec: Matvec) -> Vectors:
    x, y, worlds, columns, gate, b = matvec
    b = _nothing(y.dtype) if b is None else as_input(b)
    gate = _nothing(np.dtype(np.float64)) if gate is None else as_input(gate)
    return Vectors(as_input(x), y.ravel(), b, gate, worlds, columns)


def zero_for(matvec: Matvec) -> float:
    """A zero of the type that sums are kept in."""
    return matvec.y.dtype.type(0) if matvec.b is None else 0.0


def unrolled(size: int) -> Lanes:
    """Lanes that fix a kernel's block size when it is compiled, or none, which leave it open."""
    return lanes_of(size if size <= LARGEST_UNROLLED else 0)


@inline
def open_system(v: Vectors, world: int, column: int) -> System:
    source, target = len(v.x) // v.worlds * world + column, len(v.y) // v.worlds * world + column
    gate = v.gate[world * v.columns + column] if len(v.gate) else 1.0
    x, y, b = numbers(v.x, source), numbers(v.y, target), numbers(v.b, target)
    return System(x, y, b, v.columns, gate, len(v.b) > 0)


@inline
def store(system: System, row: int, total: float) -> None:
    at = row * system.stride
    system.y[at] = system.gate * (system.b[at] - total) if system.subtracts else total


@functools.cache
def _nothing(dtype: DType) -> Array:
    return as_input(np.empty(0, dtype))
