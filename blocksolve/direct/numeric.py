"""The numeric factor: hands each family of blocks to the back end."""

from collections.abc import Callable

import numpy as np

from blocksolve._runtime.memory import require_memory
from blocksolve.analysis.symbolic.schedule import Mirrors, Schedule, build_schedule
from blocksolve.backends import to_host, transfer
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.backend import Backend
from blocksolve.backends.protocols.direct import (
    NO_FAILURE,
    RCOND_EPSILONS,
    BlockStatus,
    Failures,
    Part,
    Profile,
    Run,
    Sizes,
    Stages,
)
from blocksolve.direct import cache
from blocksolve.direct.options import EPSILON, Options
from blocksolve.direct.plan import Plan
from blocksolve.matrix.input.arrays import INT32


class Numeric:
    """The storage and the workspaces of one plan's factor, for one batch and type on one device.

    Its arrays are ready for the back end: nothing is checked here, and nothing is read back.
    """

    def __init__(self, plan: Plan, options: Options, old: "Numeric | None" = None) -> None:
        backend, dtype, worlds = options.backend, options.dtype, options.worlds
        require_memory(backend.free_bytes, plan.nnz * max(worlds, 1) * dtype.itemsize)
        memo, held, symbolic = plan._memo, plan._memo.nbytes, plan._symbolic
        schedule = memo.get(Schedule, lambda: build_schedule(symbolic))
        tables = schedule.perm, schedule.rank, schedule.mirrors, symbolic.block_of_row
        self._perm, rank, self._mirrors, block_of_row = memo.get(
            (Schedule, backend), lambda: backend.upload(tables)
        )
        blocks = len(symbolic.kernel)
        self.plan, self.backend = plan, backend
        self.sizes = Sizes(worlds, len(schedule.perm), plan._slots, dtype, blocks, options.pivoting)
        replaced = old._parts[-1] if old is not None and old._parts else None
        self._parts: list[Part] = (
            _make_parts(backend, schedule, self.sizes, memo, replaced) if worlds else []
        )
        self._failures = Failures(backend.empty((worlds,), INT32), rank)
        self.status, self.floored, self.failure = (
            backend.empty((worlds,), INT32) for _ in range(3)
        )
        self.findings = backend.empty((worlds * blocks,), INT32)
        self.rcond = RCOND_EPSILONS * EPSILON[dtype]  # the least that a solve may show
        news, records = (backend.empty((2 * worlds * blocks,), INT32) for _ in range(2))
        self._block_status = BlockStatus(
            block_of_row, news, records, self.findings, self.floored, self.failure
        )
        self._link()
        self.forget_failures()
        if memo.nbytes != held:
            cache.trim()

    @property
    def nbytes(self) -> int:
        arrays = self._failures.lowest, self.status, *self._block_status[1:]
        return sum(item.nbytes for item in (*arrays, *self._parts))

    def run(
        self, values: Array | None, b: Array, x: Array, columns: int, where: Array | None = None
    ) -> bool:
        """Factor if there are `values`, then solve for `columns` right-hand sides. See `Run`."""
        if not self._parts or (values is None and not columns):
            return True
        return self._run(values, b, x, columns, where, False, self.rcond if columns else 0.0)

    def solve_half(self, x: Array, columns: int, entries: int) -> bool:
        """In place; see `Call`. No column of x has more than so many `entries` that are not zero.

        A half solve bounds the condition through the 2-norm of b, which these limit.
        """
        return self._run(None, x, x, columns, None, True, self.rcond / max(entries, 1))

    def substitute(self, x: Array) -> None:
        """Solve one column in place with the factor as it is stored, and judge nothing."""
        self._run(None, x, x, 1)

    def forget_failures(self) -> None:
        """Clear all that has been reported. Every block must then be factored."""
        transfer(self._failures.lowest, np.full(self.sizes.worlds, NO_FAILURE, INT32))
        for array in self.status, *self._block_status[1:]:
            self.backend.clear(array)

    def profiler(self) -> tuple[Profile, Callable[[], object]]:
        """New arrays, and a call that fills them from the factor as it then is."""
        shape = (self.sizes.worlds, self.sizes.n)
        profile = Profile(*(self.backend.empty(shape, self.sizes.dtype) for _ in Profile._fields))
        return profile, self.backend.profiler(self._parts, profile)

    def profile(self) -> Profile:
        profile, fill = self.profiler()
        fill()
        return profile

    def dump(self) -> list[np.ndarray]:
        """The factor's contents, on the host."""
        return [np.array(to_host(array)) for array in self._contents()]

    def load(self, contents: list[np.ndarray]) -> None:
        for array, saved in zip(self._contents(), contents, strict=True):
            transfer(array, saved)

    def _contents(self) -> list[Array]:
        codes = self.status, self.floored, self.failure, self.findings, self._block_status.records
        return [*codes, *(part.storage for part in self._parts)]

    def _link(self) -> None:
        self._run = self._sequence(self._mirrors, self._parts, self.status)

    def _sequence(self, mirrors: Mirrors | None, parts: list[Part], status: Array | None) -> Run:
        stages = Stages(mirrors, parts, self._perm, status)
        return self.backend.sequence(stages, self.sizes, self._failures, self._block_status)


def _make_parts(
    backend: Backend, schedule: Schedule, sizes: Sizes, memo: Memo, old: Part | None
) -> list[Part]:
    parts = []
    if schedule.diagonal is not None:
        parts.append(backend.diagonal(schedule.diagonal, sizes, memo))
    if schedule.dense is not None:
        parts.append(backend.dense(schedule.dense, sizes, memo))
    if schedule.tree is not None:
        parts.append(backend.tree(schedule.tree, sizes, memo))
    if schedule.supernodal is not None:
        parts.append(backend.supernodal(schedule.supernodal, sizes, memo, old))
    return parts
