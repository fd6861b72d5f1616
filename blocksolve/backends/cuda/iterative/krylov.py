"""The stages of a Krylov solver, and its scalar programs. See krylov.cu.

One kernel takes any stage as its arguments. So a new method or option compiles nothing.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from blocksolve.analysis.storage.conversion import Product
from blocksolve.backends.cuda.iterative.jacobi import Diagonal, as_diagonal
from blocksolve.backends.cuda.iterative.products import UNROLLED_SIZES, Matrix, as_matrix, lane_bits
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import (
    ANY_SIZE,
    WARP,
    cover,
    in_both_types,
    instance,
    team_bits,
)
from blocksolve.backends.cuda.runtime.streams import Launch, Replay
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.fusing import NO_MASK, Rowwise, Stage
from blocksolve.backends.protocols.iterative import Matvec, Program, Space, VectorPass

# A row for each thread, so that a product has as many threads as in a kernel of its own.
CHUNK_ROWS = PASS_THREADS = 256
# This many fill a large GPU five times, and leave a lane 64 partials to add. Past it, chunks grow.
MOST_CHUNKS = 2048
# A system with up to this many entries for each lane is left to a warp, which needs no barrier.
ENTRIES_PER_LANE = 8
# Four lanes read a CSR row in whole sectors. More would only make a chunk take more turns.
MOST_LANE_BITS = 2

FILE = "iterative/krylov.cu"
_STAGES = [in_both_types("run_stage", size) for size in (*UNROLLED_SIZES, ANY_SIZE)]
INSTANCES: dict[str, tuple[str, ...]] = {FILE: sum(_STAGES, ("compute",))}


class _VectorPass(NamedTuple):
    out: int = -1
    gate: int = -1
    terms: Array = None
    dots: Array = None
    term_count: int = 0
    dot_count: int = 0


class _Operator(NamedTuple):
    matvec: Matvec = Matvec(None, None, 0, 0)
    matrix: Matrix = Matrix(None, None, None, None, 0, 0, 0, 0)
    lane_bits: int = 0
    diagonal: Diagonal = Diagonal(None, None, None, 0, 0, 0)
    inverse: Array = None
    failed: Array = None


class _Scalars(NamedTuple):
    registers: Array
    partials: Array
    systems: int
    chunks: int
    mask: int


class _Extremes(NamedTuple):
    values: Array
    columns: int
    parts: int


class _Program(NamedTuple):
    code: Array
    lines: int
    constants: Array
    extremes: _Extremes
    lane_bits: int


class _Spread(NamedTuple):
    worlds: int
    n: int
    columns: int
    column_bits: int
    owners: int
    chunk_rows: int


class CudaFuser:
    """See `Fuser`."""

    def __init__(self, device: Device, space: Space) -> None:
        self._device, self._space = device, space
        self._arrived = device.empty(space.registers.shape[1], np.int32)
        device.fill_bytes(self._arrived)

    def prepare(self, stages: Sequence[Stage]) -> Callable[[], None]:
        return partial(self._device.submit, self._launches(stages, NO_MASK))

    def repeat(self, stages: Sequence[Stage], times: int, mask: int) -> Callable[[], None]:
        launches = self._launches(stages, mask) * times
        return Replay(self._device, partial(self._device.submit, launches))

    def _launches(self, stages: Sequence[Stage], mask: int) -> list[Launch]:
        device, space = self._device, self._space
        if not space.vectors.size:
            stages = [Stage(program=stage.program) for stage in stages if stage.program]
        return [_launch(device, stage, space, mask, self._arrived) for stage in stages]


def run_pass(device: Device, vector_pass: VectorPass, space: Space) -> None:
    device.submit([_launch(device, Stage(vector_pass), space)])


def compute(device: Device, program: Program, space: Space) -> None:
    device.submit([_launch(device, Stage(program=program), space)])


def _launch(
    device: Device, stage: Stage, space: Space, mask: int = NO_MASK, arrived: Array = None
) -> Launch:
    _, systems, room = space.partials.shape
    joined = max(-(-room // MOST_CHUNKS), 1)
    scalars = _Scalars(space.registers, space.partials, systems, -(-room // joined), mask)
    program = _as_program(stage.program, space, scalars)
    if not (stage.first or stage.operator or stage.second):
        grid = cover(systems << program.lane_bits)
        return device.kernel(FILE, "compute").prepare(*grid, program, scalars)

    _, worlds, n, columns = space.vectors.shape
    column_bits = team_bits(columns)
    owners = WARP if n << column_bits <= WARP * ENTRIES_PER_LANE else PASS_THREADS
    threads = worlds * scalars.chunks * -(-columns >> column_bits) * owners
    operator = _as_operator(*stage.operator, n) if stage.operator else _Operator()
    size = operator.matrix.blocksize
    name = instance("run_stage", space.vectors.dtype, size if size in UNROLLED_SIZES else ANY_SIZE)
    return device.kernel(FILE, name).prepare(
        -(-threads // PASS_THREADS),
        min(max(threads, WARP), PASS_THREADS),
        _as_pass(stage.first),
        operator,
        _as_pass(stage.second),
        program,
        space.vectors,
        space.scaling.weights,
        scalars,
        _Spread(worlds, n, columns, column_bits, owners, joined * CHUNK_ROWS),
        arrived,
    )


def _as_pass(given: VectorPass | None) -> _VectorPass:
    return _VectorPass(*given, len(given.terms), len(given.dots)) if given else _VectorPass()


def _as_operator(operator: Rowwise, matvec: Matvec, n: int) -> _Operator:
    tables, values, failed = operator.tables, operator.values, operator.failed
    if not isinstance(tables, Product):
        diagonal = as_diagonal(tables, values, matvec.worlds, n)
        return _Operator(matvec, diagonal=diagonal, inverse=values, failed=failed)
    shares_rows = tables.blocksize == matvec.columns == 1
    bits = min(lane_bits(tables.columns.size // n), MOST_LANE_BITS) if shares_rows else 0
    return _Operator(matvec, as_matrix(tables, values, matvec.worlds), bits)


def _as_program(program: Program | None, space: Space, scalars: _Scalars) -> _Program:
    """A system has a lane for each chunk, up to a warp, so small ones lie across a warp's lanes."""
    worlds, _, parts = space.scaling.extremes.shape
    extremes = _Extremes(space.scaling.extremes, scalars.systems // max(worlds, 1), parts)
    code, constants = program or (None, None)
    lines = len(program.code) if program else 0
    return _Program(code, lines, constants, extremes, team_bits(scalars.chunks))
