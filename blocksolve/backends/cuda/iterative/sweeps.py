"""Incomplete factors and triangular sweeps, as sequences of launches. See sweeps.cu.

A wide level is a launch of its own, and a run of narrow ones is one launch with barriers. A long
sequence works on vectors that the sweeper owns, so that it can be replayed as a graph.
"""

import itertools
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from blocksolve.analysis.indexing import Indices, arange
from blocksolve.analysis.storage.block_rows import BlockRows, Levels, find_levels, transpose_rows
from blocksolve.backends.cuda.runtime.arguments import Struct
from blocksolve.backends.cuda.runtime.block_rows import C_INTEGERS, INT8, as_rows
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.kernel import Kernel
from blocksolve.backends.cuda.runtime.launch import (
    cover_matvec,
    in_both_types,
    instance,
    team_bits,
    upload,
    whole_warps,
)
from blocksolve.backends.cuda.runtime.streams import Replay
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import Failures
from blocksolve.backends.protocols.iterative import Matvec, Packed
from blocksolve.backends.workspaces import Workspaces

LEVEL_THREADS = 256
# A level is narrow if one thread block gets through it in this many turns, which take about as long
# as a launch.
NARROW_TURNS = 2
# With this many worlds for each multiprocessor, a thread block for each world fills the GPU.
WORLDS_TO_FILL = 4
# Up to this many launches cost the host no more than a graph and the copies around it.
DIRECT_LAUNCHES = 4
SCRATCH_BYTES = 8  # for each row of a team's block
OPEN_GATE_BYTE = 0x3F  # eight of them make a float64 that is not 0

FILE = "iterative/sweeps.cu"
INSTANCES: dict[str, tuple[str, ...]] = {
    FILE: (
        *in_both_types("factor_levels"),
        *(name for kind in C_INTEGERS.values() for name in in_both_types("sweep_levels", kind)),
        *in_both_types("copy_systems"),
    )
}


class _Levels(NamedTuple):
    """The struct `Stage`."""

    start: Array
    order: Array
    first: int
    stop: int
    spread: int
    lane_bits: int


class _Stage(NamedTuple):
    levels: Struct
    spread: int
    threads: int
    shared_bytes: int


class _Launches(NamedTuple):
    """One kernel, over the stages of a sweep."""

    kernel: Kernel
    stages: list[_Stage]
    systems: int
    arguments: tuple[Any, ...]


class _Route(NamedTuple):
    """The way of both sweeps through a matrix, or through its transpose."""

    rows: Struct
    source: Array | None  # of a transpose: where each block is stored
    forward: list[_Stage]
    backward: list[_Stage]


class CudaSweeper:
    """See `Sweeper`."""

    in_place = True

    def __init__(self, device: Device, rows: BlockRows, worlds: int) -> None:
        self._device, self._worlds, self._host_rows = device, worlds, rows
        count, size = len(rows.diagonal), rows.size
        self._n, self.slots = count * size, len(rows.columns) * size**2
        self._route = self._plan_route(rows, None)
        all_at_once = Levels(np.array([0, count], np.int32), arange(count))
        self._unordered = _plan_stages(device, all_at_once, size, worlds)
        # By the addresses that they froze. A caller's graph may use any.
        self._factors: dict[tuple[int, ...], Replay] = {}
        self._sweeps: Workspaces[tuple[Matvec, Replay]] = Workspaces()

    @cached_property
    def _transposed_route(self) -> _Route:
        return self._plan_route(*transpose_rows(self._host_rows))

    def _plan_route(self, rows: BlockRows, source: Indices | None) -> _Route:
        device = self._device
        forward, backward = (
            _plan_stages(device, find_levels(rows, way), rows.size, self._worlds)
            for way in (True, False)
        )
        rows, source = upload(device, (rows, source))
        return _Route(Struct(as_rows(rows)), source, forward, backward)

    def factor(
        self, values: Array, blocks: Array, inverse: Array, failures: Failures, eliminate: bool
    ) -> None:
        assert values is blocks
        kernel = self._device.kernel(FILE, instance("factor_levels", blocks.dtype))
        stages, arrays = self._route.forward if eliminate else self._unordered, (blocks, inverse)
        arguments = self._route.rows, *arrays, failures.lowest, eliminate
        issue = partial(_issue, _Launches(kernel, stages, self._worlds, arguments))
        if len(stages) <= DIRECT_LAUNCHES:
            return issue()
        key = _addresses(*arrays, failures.lowest)
        self._factors.setdefault(key, Replay(self._device, issue))()

    def apply(
        self, blocks: Array | Packed, inverse: Array, matvec: Matvec, transpose: bool = False
    ) -> None:
        device, route = self._device, self._transposed_route if transpose else self._route
        if len(route.forward) + len(route.backward) <= DIRECT_LAUNCHES:
            return _issue(*self._both_sweeps(route, blocks, inverse, matvec))
        own, sweeps = self._recorded(route, blocks, inverse, matvec)
        if matvec.gate is None:
            device.fill_bytes(own.gate, OPEN_GATE_BYTE)
        else:
            device.copy(own.gate, matvec.gate)
        copy = device.kernel(FILE, instance("copy_systems", inverse.dtype))
        grid = cover_matvec(device, matvec, matvec.y.size)
        copy(*grid, self._n, matvec._replace(y=own.y))
        sweeps()
        copy(*grid, self._n, matvec._replace(x=own.y))

    def _recorded(
        self, route: _Route, blocks: Array | Packed, inverse: Array, matvec: Matvec
    ) -> tuple[Matvec, Replay]:
        """Both sweeps, in place on vectors and gates of our own."""

        def record() -> tuple[Matvec, Replay]:
            vectors = self._device.empty(matvec.y.size, matvec.y.dtype)
            gate = self._device.empty(matvec.worlds * matvec.columns, np.float64)
            own = Matvec(vectors, vectors, matvec.worlds, matvec.columns, gate)
            issue = partial(_issue, *self._both_sweeps(route, blocks, inverse, own))
            return own, Replay(self._device, issue)

        frozen = _addresses(*(blocks if isinstance(blocks, Packed) else (blocks,)), inverse)
        key = matvec.columns, (route is self._route, frozen)
        return self._sweeps.use(key, self._device.is_capturing(), record)

    def _both_sweeps(
        self, route: _Route, blocks: Array | Packed, inverse: Array, matvec: Matvec
    ) -> list[_Launches]:
        if isinstance(blocks, Packed):
            values, packed, integer = None, blocks, blocks.records.dtype
        else:
            values, packed, integer = blocks, Packed(None, None, None), INT8
        name = instance("sweep_levels", inverse.dtype, C_INTEGERS[integer])
        kernel, systems = self._device.kernel(FILE, name), matvec.worlds * matvec.columns
        stored = self._route.rows, values, Struct(packed), inverse
        arguments = route.rows, route.source, *stored, Struct(matvec)
        return [
            _Launches(kernel, route.forward, systems, (*arguments, True)),
            _Launches(kernel, route.backward, systems, (*arguments, False)),
        ]


def _plan_stages(device: Device, levels: Levels, size: int, worlds: int) -> list[_Stage]:
    bits, tables, stages = team_bits(size), upload(device, levels), []
    lanes = np.diff(levels.start).astype(np.int64) << bits
    filled = worlds >= WORLDS_TO_FILL * device.multiprocessors
    wide = (lanes > NARROW_TURNS * LEVEL_THREADS) & (not filled)
    cuts = np.flatnonzero(wide)
    for first, stop in itertools.pairwise(sorted({0, len(lanes), *cuts, *(cuts + 1)})):
        widest = int(lanes[first:stop].max())
        threads = min(whole_warps(widest), LEVEL_THREADS)
        spread = -(-widest // threads) if wide[first] else 1
        fields = _Levels(*tables, first, stop, spread, bits)
        stages.append(
            _Stage(Struct(fields), spread, threads, (threads >> bits) * size * SCRATCH_BYTES)
        )
    return stages


def _addresses(*arrays: Array) -> tuple[int, ...]:
    return tuple(array.data.ptr for array in arrays)


def _issue(*sequences: _Launches) -> None:
    for kernel, stages, systems, arguments in sequences:
        for levels, spread, threads, shared_bytes in stages:
            kernel(systems * spread, threads, levels, *arguments, shared_bytes=shared_bytes)
