"""A factor's numbers on a back end: one *part* for each family of blocks that is present."""

from collections.abc import Callable

import numpy as np

from blocksolve.analysis.symbolic.groups import Squares, TreePairs, Trees, Triangles
from blocksolve.analysis.symbolic.schedule import Mirrors, Schedule, find_mirrors
from blocksolve.backends import to_host
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.backend import Backend
from blocksolve.backends.protocols.direct import Part, Profile, Sizes, Summary
from blocksolve.direct.plan import PlanData
from blocksolve.matrix.input.arrays import FLOAT64


class Parts(list[Part]):
    def __init__(
        self,
        backend: Backend,
        schedule: Schedule,
        sizes: Sizes,
        memo: Memo,
        *,
        general: bool = False,
        doubts: Array | None = None,
        old: "Parts | None" = None,
    ) -> None:
        """`doubts` are for an LU, which is `general`. The memory of `old` may be taken over."""
        self._backend, self._sizes = backend, sizes
        if not sizes.worlds:
            return
        diagonal, dense, tree, supernodal = schedule
        if diagonal is not None:
            self.append(backend.diagonal(diagonal, sizes, memo))
        if isinstance(dense, Triangles):
            self.append(backend.dense(dense, sizes, memo))
        elif isinstance(dense, Squares) and general:
            self.append(backend.squares(dense, sizes, memo, doubts))
        elif isinstance(dense, Squares):
            self.append(backend.symmetric_squares(dense, sizes, memo))
        if isinstance(tree, Trees):
            self.append(backend.tree(tree, sizes, memo))
        elif isinstance(tree, TreePairs):
            self.append(backend.tree_pairs(tree, sizes, memo, doubts))
        if supernodal is not None:
            self.append(backend.supernodal(supernodal, sizes, memo, old[-1] if old else None))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self)

    def profiler(self) -> tuple[Profile, Callable[[], object]]:
        """New arrays, and a call that fills them from the factor as it then is."""
        worlds, n, _, dtype = self._sizes[:4]
        profile = Profile(*(self._backend.empty((worlds, n), dtype) for _ in Profile._fields))
        return profile, self._backend.profiler(self, profile)

    def profile(self) -> Profile:
        profile, fill = self.profiler()
        fill()
        return profile

    def summarize(self) -> Summary:
        """The totals, on the host."""
        if not self:
            return Summary(*np.zeros((len(Summary._fields), self._sizes.worlds)))
        summary = new_summary(self._backend, self._sizes)
        self._backend.summarize(self.profile(), self._sizes, summary)
        return Summary(*map(to_host, summary))


def new_summary(backend: Backend, sizes: Sizes) -> Summary:
    return Summary(*(backend.empty((sizes.worlds,), FLOAT64) for _ in Summary._fields))


def mirrors_on(backend: Backend, plan: PlanData) -> Mirrors | None:
    """The pairs of values that a symmetric kind must compare."""
    return plan.memo.get((Mirrors, backend), lambda: backend.upload(find_mirrors(plan.symbolic)))
