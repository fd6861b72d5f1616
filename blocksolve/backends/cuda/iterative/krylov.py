"""A pass over a solver's vectors, and its scalar programs. See krylov.cu."""

from typing import NamedTuple

from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import WARP, cover, in_both_types, instance, team_bits
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.iterative import Program, Space, VectorPass

# Four rows for each thread. A million rows then fill a large GPU once, and leave a warp about 30
# partials a lane to add.
CHUNK_ROWS, PASS_THREADS = 1024, 256
# A system with up to this many entries for each lane is left to a warp, which needs no barrier.
ENTRIES_PER_LANE = 8

FILE = "iterative/krylov.cu"
INSTANCES: dict[str, tuple[str, ...]] = {FILE: (*in_both_types("run_pass"), "compute")}


class _VectorPass(NamedTuple):
    out: int
    gate: int
    terms: Array
    dots: Array
    term_count: int
    dot_count: int


class _Scalars(NamedTuple):
    registers: Array
    partials: Array
    systems: int
    chunks: int


class _Extremes(NamedTuple):
    values: Array
    columns: int
    parts: int


class _Spread(NamedTuple):
    worlds: int
    n: int
    columns: int
    column_bits: int
    owners: int


def run_pass(device: Device, vector_pass: VectorPass, space: Space) -> None:
    (_, worlds, n, columns), scalars = space.vectors.shape, _scalars(space)
    column_bits = team_bits(columns)
    owners = WARP if n << column_bits <= WARP * ENTRIES_PER_LANE else PASS_THREADS
    threads = worlds * scalars.chunks * -(-columns >> column_bits) * owners
    kernel = device.kernel(FILE, instance("run_pass", space.vectors.dtype))
    kernel(
        -(-threads // PASS_THREADS),
        min(max(threads, WARP), PASS_THREADS),
        _VectorPass(*vector_pass, len(vector_pass.terms), len(vector_pass.dots)),
        space.vectors,
        space.scaling.weights,
        scalars,
        _Spread(worlds, n, columns, column_bits, owners),
    )


def compute(device: Device, program: Program, space: Space) -> None:
    """A system has a lane for each chunk, up to a warp, so small ones lie across a warp's lanes."""
    scalars = _scalars(space)
    bits = team_bits(scalars.chunks)
    worlds, _, parts = space.scaling.extremes.shape
    extremes = _Extremes(space.scaling.extremes, scalars.systems // max(worlds, 1), parts)
    arguments = program.code, len(program.code), program.constants, scalars, extremes, bits
    device.kernel(FILE, "compute")(*cover(scalars.systems << bits), *arguments)


def _scalars(space: Space) -> _Scalars:
    return _Scalars(space.registers, space.partials, *space.partials.shape[1:])
