"""The part of a factor that holds supernodal blocks: its memory, and its sequences of launches.

The launches that see the caller's arrays come first and last. Those between them see only what
the part owns, and are replayed as a graph.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from blocksolve.analysis.supernodes import Panels
from blocksolve.backends.cuda.arguments import Struct
from blocksolve.backends.cuda.device import Device
from blocksolve.backends.cuda.kernel import Kernel
from blocksolve.backends.cuda.replay import Replay
from blocksolve.backends.cuda.supernodal_tables import SIDE, Tables, build_tables
from blocksolve.backends.cuda.work import Work, as_work, cover, in_both_types, instance, upload
from blocksolve.backends.protocol import Array, Memo, Profile, Sizes, Step, require_memory

PANEL_THREADS = SIDE * SIDE
_KERNELS = {
    "supernodal_factor.cu": (
        "gather_entries",
        "factor_subtrees",
        "update_tiles",
        "finish_tiles",
        "invert_pivots",
    ),
    "supernodal_solve.cu": (
        "gather_vectors",
        "solve_forward",
        "solve_backward",
        "scatter_vectors",
        "profile_panels",
    ),
}
INSTANCES: dict[str, tuple[str, ...]] = {
    file: tuple(typed for name in names for typed in in_both_types(name))
    for file, names in _KERNELS.items()
}


class _Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    arguments: tuple[Any, ...]


class _Solver(NamedTuple):
    """Both substitutions, in place on `solutions`, for one number of columns."""

    solutions: Array
    substitute: Replay


class SupernodalPart:
    def __init__(self, device: Device, panels: Panels, sizes: Sizes, memo: Memo) -> None:
        self._device, self._sizes = device, sizes
        self._tables = memo.get((Tables, device), lambda: upload(device, build_tables(panels)))
        self._layout, self._entries = Struct(self._tables.layout), Struct(self._tables.entries)
        self._kernels = {
            name: device.kernel(file, instance(name, sizes.dtype))
            for file, names in _KERNELS.items()
            for name in names
        }
        self.storage = self._allocate(self._tables.layout.world_length)
        self._factor_stages = self._replay(self._factor_launches())
        # A caller's graph may use any of these, so none is ever let go.
        self._workspaces = [self._allocate(self._tables.layout.unknowns)]
        self._solvers: dict[int, _Solver] = {}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.storage, *self._workspaces))

    def run(self, step: Step) -> None:
        work = as_work(step, self._sizes)
        if step.values is not None:
            self._factor(work)
        if step.b is not None:
            self._solve(work)

    def profile(self, out: Profile) -> None:
        panels, (worlds, n, _, _) = self._tables.layout.height.size, self._sizes
        arguments = self._layout, panels, self.storage, n, out
        self._kernels["profile_panels"](worlds * panels, PANEL_THREADS, *arguments)

    def _factor(self, work: Work) -> None:
        tiles, unknowns = self._tables.layout.tile_panel.size, self._tables.layout.unknowns
        arguments = self._layout, self._entries, tiles, self.storage, work
        self._kernels["gather_entries"](work.worlds * tiles, PANEL_THREADS, *arguments)
        self._factor_stages()
        pivots = cover(work.worlds * unknowns)
        self._kernels["invert_pivots"](*pivots, self._layout, self.storage, work)

    def _solve(self, work: Work) -> None:
        count = work.worlds * work.columns * self._tables.layout.unknowns
        if work.columns not in self._solvers:
            solutions = self._workspace(count)
            launches = self._solve_launches(solutions, work.columns)
            self._solvers[work.columns] = _Solver(solutions, self._replay(launches))
        solutions, substitute = self._solvers[work.columns]
        self._kernels["gather_vectors"](*cover(count), self._layout, solutions, count, work)
        substitute()
        self._kernels["scatter_vectors"](*cover(count), self._layout, solutions, count, work)

    def _factor_launches(self) -> Iterator[_Launch]:
        tables, worlds = self._tables, self._sizes.worlds
        jobs, (subtrees, *levels) = Struct(tables.updates.jobs), tables.updates.stages
        order: list[tuple[str, Any, Any]] = [("factor_subtrees", jobs, subtrees)]
        for update, finish in zip(levels, tables.finish_stages[1:], strict=True):
            order += ("update_tiles", jobs, update), ("finish_tiles", tables.finish_tiles, finish)
        for name, table, stage in order:
            arguments = self._layout, table, stage, self.storage
            yield _Launch(self._kernels[name], worlds * stage.tasks, arguments)

    def _solve_launches(self, solutions: Array, columns: int) -> Iterator[_Launch]:
        phases = (
            ("solve_forward", self._tables.forward, 1),
            ("solve_backward", self._tables.backward, -1),
        )
        for name, phase, direction in phases:
            jobs = Struct(phase.jobs)
            for stage in phase.stages[::direction]:
                arguments = self._layout, jobs, stage, self.storage, solutions, columns
                blocks = self._sizes.worlds * stage.tasks * columns
                yield _Launch(self._kernels[name], blocks, arguments)

    def _replay(self, launches: Iterator[_Launch]) -> Replay:
        # A replay that referred to this part would keep its memory until a garbage collection.
        return Replay(self._device, partial(_issue, list(launches)))

    def _workspace(self, count: int) -> Array:
        """At least `count` entries. Doubling keeps all outgrown ones smaller than the last."""
        held = self._workspaces[-1].size
        if held < count:
            self._workspaces.append(self._allocate(max(count, 2 * held) // self._sizes.worlds))
        return self._workspaces[-1]

    def _allocate(self, world_length: int) -> Array:
        length, dtype = self._sizes.worlds * world_length, self._sizes.dtype
        require_memory(self._device.free_bytes, length * dtype.itemsize)
        return self._device.empty(length, dtype)


def _issue(launches: list[_Launch]) -> None:
    for kernel, blocks, arguments in launches:
        kernel(blocks, PANEL_THREADS, *arguments)
