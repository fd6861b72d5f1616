"""The part of a factor that holds supernodal blocks: its memory, and its sequences of launches.

The launches that see the caller's arrays come first and last. Those between them see only what
the part owns, and are replayed as a graph. A graph freezes addresses, so a mask is first copied
into the part, and each kind of call has a graph of its own.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from blocksolve._runtime.memory import require_memory
from blocksolve.analysis.symbolic.supernodes import Panels
from blocksolve.backends.cuda.direct.supernodal.tables import SIDE, Stage, Tables, build_tables
from blocksolve.backends.cuda.direct.work import Work, as_work
from blocksolve.backends.cuda.runtime.arguments import Struct
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.kernel import Extent, Kernel
from blocksolve.backends.cuda.runtime.launch import WARP, cover, in_both_types, instance, upload
from blocksolve.backends.cuda.runtime.streams import Replay
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import (
    LOWER_HALF,
    TRANSPOSED,
    UPPER_HALF,
    Call,
    Evidence,
    Profile,
    Sizes,
)

PANEL_THREADS = SIDE * SIDE
# Up to this many systems, a stage is too thin to be worth a launch, so one launch relays them all.
MOST_RELAYED = 32
FACTOR_FILE, SOLVE_FILE = "direct/supernodal/factor.cu", "direct/supernodal/solve.cu"
_FILES = {
    "gather_entries": FACTOR_FILE,
    "factor_subtrees": FACTOR_FILE,
    "update_tiles": FACTOR_FILE,
    "finish_tiles": FACTOR_FILE,
    "invert_pivots": FACTOR_FILE,
    "gather_vectors": SOLVE_FILE,
    "solve_forward": SOLVE_FILE,
    "solve_backward": SOLVE_FILE,
    "scatter_vectors": SOLVE_FILE,
    "weigh_chunks": SOLVE_FILE,
    "judge_blocks": SOLVE_FILE,
    "apply_signs": SOLVE_FILE,
    "profile_panels": SOLVE_FILE,
}
# These are compiled apart for each variant, so that the default pays nothing for the others. A
# variant is whether the rule perturbs pivots, and the number of halves.
_VARYING = "factor_subtrees", "update_tiles", "finish_tiles"
_VARIANTS = (False, 1), (True, 1), (True, 2)


def _constants(name: str, perturbs: bool, halves: int) -> tuple[str | int, ...]:
    return (str(perturbs).lower(), halves) if name in _VARYING else ()


INSTANCES: dict[str, set[str]] = {
    file: {
        typed
        for name in _FILES
        if _FILES[name] == file
        for variant in _VARIANTS
        for typed in in_both_types(name, *_constants(name, *variant))
    }
    for file in (FACTOR_FILE, SOLVE_FILE)
}


class _Launch(NamedTuple):
    kernel: Kernel
    blocks: Extent
    arguments: tuple[Any, ...]


class _Kind(NamedTuple):
    """What a graph freezes of a call."""

    columns: int  # 0 for the factorization
    operation: int
    mask_size: int


class _Columns(NamedTuple):
    first: int
    width: int


class _Relay(NamedTuple):
    tasks: Array = None
    counters: Array = None


class _Solver(NamedTuple):
    """The substitutions, in place on `solutions`."""

    solutions: Array
    substitute: Replay


class SupernodalPart:
    def __init__(self, device: Device, panels: Panels, sizes: Sizes, memo: Memo) -> None:
        self._device, self._sizes = device, sizes
        self._tables = memo.get((Tables, device), lambda: upload(device, build_tables(panels)))
        self._layout, self._chunks = Struct(self._tables.layout), Struct(self._tables.chunks)
        self._entries = [Struct(entries) for entries in self._tables.entries]
        variant = sizes.pivoting.floors or sizes.pivoting.has_signs, len(self._entries)
        self._kernels = {
            name: device.kernel(file, instance(name, sizes.dtype, *_constants(name, *variant)))
            for name, file in _FILES.items()
            if name != "apply_signs" or sizes.pivoting.has_signs
        }
        self.storage = self._allocate(length := self._tables.layout.world_length)
        self._halves = [self.storage[at:] for at in range(0, length, length // len(self._entries))]
        self._mask = device.empty(sizes.worlds * sizes.blocks, np.bool_)
        self._counters = device.empty((2, 2 * MOST_RELAYED), np.int32)  # by direction
        # A caller's graph may use any of these, so none is ever let go.
        self._workspaces = [self._allocate(self._tables.layout.unknowns)]
        self._evidence = [self._allocate_evidence(1)]
        self._factorizers: dict[_Kind, Replay] = {}
        self._solvers: dict[_Kind, _Solver] = {}

    @property
    def nbytes(self) -> int:
        held = self.storage, self._mask, self._counters, *self._workspaces, *self._evidence
        return sum(array.nbytes for array in held)

    def run(self, call: Call) -> None:
        work = as_work(call, self._sizes, takes_roots=True)
        at_once = self._make_room(call.columns)
        if call.where is not None:
            work = work._replace(where=self._mask[: call.where.size])
            self._device.copy(work.where, call.where.reshape(-1))
        if call.values is not None:
            self._factor(work)
        for first in range(0, call.columns, at_once):
            self._solve(work, _Columns(first, min(at_once, call.columns - first)))

    def profile(self, out: Profile) -> None:
        panels, sizes = self._tables.layout.height.size, self._sizes
        arguments = self._layout, panels, self.storage, sizes.n, out
        self._kernels["profile_panels"](sizes.worlds * panels, PANEL_THREADS, *arguments)

    def _factor(self, work: Work) -> None:
        tiles, unknowns = self._tables.layout.tile_panel.size, self._tables.layout.unknowns
        if (kind := _kind_of(work, 0)) not in self._factorizers:
            self._factorizers[kind] = self._replay(self._factor_launches(_frozen(work, 0)))
        for entries, half in zip(self._entries, self._halves, strict=True):
            arguments = self._layout, entries, tiles, half, work
            self._kernels["gather_entries"](work.worlds * tiles, PANEL_THREADS, *arguments)
        self._factorizers[kind]()
        for half in self._halves:
            self._kernels["invert_pivots"](*cover(work.worlds * unknowns), self._layout, half, work)

    def _solve(self, work: Work, columns: _Columns) -> None:
        if (kind := _kind_of(work, columns.width)) not in self._solvers:
            launches = self._solve_launches(self._workspaces[-1], _frozen(work, columns.width))
            self._solvers[kind] = _Solver(self._workspaces[-1], self._replay(launches))
        solutions, substitute = self._solvers[kind]
        entries = cover(work.worlds * columns.width * self._tables.layout.unknowns)
        self._kernels["gather_vectors"](*entries, self._layout, solutions, columns, work)
        self._device.fill_bytes(self._counters)
        substitute()
        if work.rcond:
            self._judge(solutions, columns, work)
        self._kernels["scatter_vectors"](*entries, self._layout, solutions, columns, work)

    def _judge(self, solutions: Array, columns: _Columns, work: Work) -> None:
        chunks, threads = self._tables.chunks, work.worlds * columns.width * WARP
        tables, sums = (self._layout, self._chunks), (self._evidence[-1], columns, work)
        weigh, judge = self._kernels["weigh_chunks"], self._kernels["judge_blocks"]
        weigh(*cover(threads * chunks.total), *tables, self.storage, solutions, *sums)
        judge(*cover(threads * chunks.blocks), *tables, *sums)

    def _factor_launches(self, work: Struct) -> Iterator[_Launch]:
        tables, worlds = self._tables, self._sizes.worlds
        jobs, (subtrees, *levels) = Struct(tables.updates.jobs), tables.updates.stages
        order: list[tuple[str, Any, Any]] = [("factor_subtrees", jobs, subtrees)]
        for update, finish in zip(levels, tables.finish_stages[1:], strict=True):
            order += ("update_tiles", jobs, update), ("finish_tiles", tables.finish_tiles, finish)
        for name, table, stage in order:
            arguments = self._layout, table, stage, self.storage, work
            halves = len(self._halves) if name == "update_tiles" else 1
            yield _Launch(self._kernels[name], (worlds * stage.tasks, halves), arguments)

    def _solve_launches(self, solutions: Array, work: Struct) -> Iterator[_Launch]:
        systems, operation = self._sizes.worlds * work.fields.columns, work.fields.operation
        halves = self._halves[::-1] if operation == TRANSPOSED else self._halves

        def substitution(name: str, way: int, half: Array) -> Iterator[_Launch]:
            jobs, stages = (self._tables.forward, self._tables.backward)[way]
            tasks, steps = self._tables.relays[way], [(stage, _Relay()) for stage in stages]
            if systems <= MOST_RELAYED and len(stages) > 2:
                steps[1:] = [(Stage(0, 0, len(tasks)), _Relay(tasks, self._counters[way]))]
            for stage, relay in reversed(steps) if way else steps:
                arguments = self._layout, Struct(jobs), stage, relay, half, solutions, work
                yield _Launch(self._kernels[name], systems * stage.tasks, arguments)

        if operation != UPPER_HALF:
            yield from substitution("solve_forward", 0, halves[0])
        if self._sizes.pivoting.has_signs:
            blocks = -(-systems * self._tables.layout.unknowns // PANEL_THREADS)
            arguments = self._layout, self.storage, solutions, work
            yield _Launch(self._kernels["apply_signs"], blocks, arguments)
        if operation != LOWER_HALF:
            yield from substitution("solve_backward", 1, halves[-1])

    def _replay(self, launches: Iterator[_Launch]) -> Replay:
        # A replay that referred to this part would keep its memory until a garbage collection.
        return Replay(self._device, partial(_issue, list(launches)))

    def _make_room(self, columns: int) -> int:
        """How many columns are solved at once: all, unless a capture forbids a larger workspace.

        Doubling keeps all outgrown workspaces smaller than the last.
        """
        unknowns = self._tables.layout.unknowns
        held = self._workspaces[-1].size // (self._sizes.worlds * unknowns)
        if held < columns and not self._device.is_capturing():
            held = max(columns, 2 * held)
            self._evidence.append(self._allocate_evidence(held))
            self._workspaces.append(self._allocate(held * unknowns))
        return held

    def _allocate_evidence(self, columns: int) -> Array:
        chunks = self._sizes.worlds * columns * self._tables.chunks.total
        return self._device.empty(chunks * len(Evidence._fields), np.float64)

    def _allocate(self, world_length: int) -> Array:
        length, dtype = self._sizes.worlds * world_length, self._sizes.dtype
        require_memory(self._device.free_bytes, length * dtype.itemsize)
        return self._device.empty(length, dtype)


def _kind_of(work: Work, columns: int) -> _Kind:
    return _Kind(columns, work.operation, 0 if work.where is None else work.where.size)


def _frozen(work: Work, columns: int) -> Struct:
    """A call's work with none of the caller's arrays."""
    return Struct(work._replace(values=None, b=None, x=None, columns=columns))


def _issue(launches: list[_Launch]) -> None:
    for kernel, blocks, arguments in launches:
        kernel(blocks, PANEL_THREADS, *arguments)
