"""The way from a caller's values to those that a plan's tables index."""

from blocksolve.analysis.indexing import Gather
from blocksolve.analysis.pattern import Pattern
from blocksolve.backends.protocols.arrays import Array
from blocksolve.direct.options import Options
from blocksolve.direct.plan import Plan
from blocksolve.direct.tables import LastTables


class Intake:
    """Takes values of the plan's own pattern, or of one that is part of what the plan knows."""

    def __init__(self, plan: Plan, options: Options) -> None:
        backend, merge = options.backend, plan._symbolic.merge
        self._plan, self._options = plan, options
        self._own = plan._memo.get((Gather, backend), lambda: backend.upload(merge))
        self._part: LastTables[Pattern, Gather] = LastTables(backend)
        self._merged: Array | None = None
        self.pattern = plan._pattern  # what a bare array of values follows

    @property
    def nbytes(self) -> int:
        return 0 if self._merged is None else self._merged.nbytes

    def resume(self, pattern: Pattern) -> bool:
        """Follow `pattern` if its map is at hand, and say whether it was."""
        if pattern is self.pattern:
            return True
        if self._part.select(pattern):
            self.pattern = pattern
        elif pattern == self._plan._pattern:
            self.pattern = self._plan._pattern
        else:
            return False
        return True

    def follow(self, pattern: Pattern, gather: Gather) -> None:
        self._part.add(pattern, gather)
        self.pattern = pattern

    def merge(self, values: Array, where: Array | None) -> Array:
        gather = self._own if self.pattern is self._plan._pattern else self._part.use()
        if gather is None:
            return values
        backend, worlds = self._options.backend, self._options.worlds
        if self._merged is None:
            self._merged = backend.empty((worlds, self._plan._slots), self._options.dtype)
        by_world = where if where is not None and where.size == worlds else None
        backend.gather(gather, values, self._merged, worlds, by_world)
        return self._merged
