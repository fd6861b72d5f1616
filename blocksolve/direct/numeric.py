"""The numeric factor: hands each family of blocks to the back end."""

import numpy as np

from blocksolve.analysis.schedule import Schedule, build_schedule
from blocksolve.backends import to_host, transfer
from blocksolve.backends.protocol import (
    NO_FAILURE,
    Array,
    Backend,
    Failures,
    Part,
    Profile,
    Sizes,
    Step,
    require_memory,
)
from blocksolve.direct import cache
from blocksolve.direct.options import Options
from blocksolve.direct.plan import Plan
from blocksolve.matrix.arrays import INT32


class Numeric:
    """The storage and the workspaces of one plan's factor, for one batch and type on one device.

    Its arrays are ready for the back end: nothing is checked here, and nothing is read back.
    """

    def __init__(self, plan: Plan, options: Options) -> None:
        backend, dtype, batch, _, _ = options
        worlds = 1 if batch is None else batch
        require_memory(backend.free_bytes, plan.nnz * max(worlds, 1) * dtype.itemsize)
        memo, held = plan._memo, plan._memo.nbytes
        schedule = memo.get(Schedule, lambda: build_schedule(plan._symbolic))
        self._perm, rank, self._merge, self._mirrors = memo.get(
            (Schedule, backend),
            lambda: (
                backend.upload(schedule.perm),
                backend.upload(schedule.rank),
                backend.upload(schedule.merge),
                backend.upload(schedule.mirrors),
            ),
        )
        slots = plan._pattern.nnz if schedule.merge is None else len(schedule.merge.start) - 1
        self.plan, self.backend = plan, backend
        self.sizes = Sizes(worlds, len(schedule.perm), slots, dtype)
        self._merged = backend.empty((worlds, 0 if schedule.merge is None else slots), dtype)
        self._parts = _make_parts(backend, schedule, self.sizes, plan) if worlds else []
        self._failures = Failures(backend.empty((worlds,), INT32), rank)
        self.status = backend.empty((worlds,), INT32)
        transfer(self.status, np.zeros(worlds, INT32))
        self.forget_failures()
        if memo.nbytes != held:
            cache.trim()

    @property
    def nbytes(self) -> int:
        arrays = self._merged, self._failures.lowest, self.status
        return sum(item.nbytes for item in (*arrays, *self._parts))

    def run(self, values: Array | None, b: Array | None, x: Array | None, columns: int) -> None:
        """Factor if there are `values`, and then solve for `columns` right-hand sides."""
        if not self._parts or (values is None and not columns):
            return
        backend, sizes = self.backend, self.sizes
        if values is not None and self._merge is not None:
            backend.gather(self._merge, values, self._merged, sizes.worlds)
            values = self._merged
        step = Step(values, self._failures, *((b, x) if columns else (None, None)), columns)
        if values is not None and self._mirrors is not None:
            backend.check_mirrors(self._mirrors, sizes, step)
        for part in self._parts:
            part.run(step)
        backend.settle(self._perm, self.status, sizes, step)

    def forget_failures(self) -> None:
        """Clear what a step that was cut short has reported."""
        transfer(self._failures.lowest, np.full(self.sizes.worlds, NO_FAILURE, INT32))

    def profile(self) -> Profile:
        shape = (self.sizes.worlds, self.sizes.n)
        profile = Profile(*(self.backend.empty(shape, self.sizes.dtype) for _ in Profile._fields))
        for part in self._parts:
            part.profile(profile)
        return profile

    def dump(self) -> list[np.ndarray]:
        """The factor's contents, on the host."""
        return [np.array(to_host(array)) for array in self._contents()]

    def load(self, contents: list[np.ndarray]) -> None:
        for array, saved in zip(self._contents(), contents, strict=True):
            transfer(array, saved)

    def _contents(self) -> list[Array]:
        return [self.status, *(part.storage for part in self._parts)]


def _make_parts(backend: Backend, schedule: Schedule, sizes: Sizes, plan: Plan) -> list[Part]:
    parts, memo = [], plan._memo
    if schedule.diagonal is not None:
        parts.append(backend.diagonal(schedule.diagonal, sizes, memo))
    if schedule.dense is not None:
        parts.append(backend.dense(schedule.dense, sizes, memo))
    if schedule.tree is not None:
        parts.append(backend.tree(schedule.tree, sizes, memo))
    if schedule.supernodal is not None:
        parts.append(backend.supernodal(schedule.supernodal, sizes, memo))
    return parts
