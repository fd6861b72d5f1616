"""What a factor computes in, and the pool that hands a small one's on to the next of its plan.

To set up a small factor takes many times longer than to compute it. The one that takes over a
workspace overwrites all of it, as `refactor` does, so no result depends on this.
"""

import weakref

import numpy as np

from blocksolve.analysis.indexing import arange, lengths
from blocksolve.analysis.pattern import Pattern
from blocksolve.analysis.storage.changes import map_part
from blocksolve.backends.protocols.arrays import Array
from blocksolve.direct import cache
from blocksolve.direct.arguments import Shift, ValueMap
from blocksolve.direct.kinds import Kind
from blocksolve.direct.kinds.base import Factorization
from blocksolve.direct.options import Options
from blocksolve.direct.plan import PlanData, grow_plan

# Beyond this many numbers in a factor and its matrix, set-up is the lesser cost. The workspaces
# that are kept then take a few megabytes at most.
SMALL_NUMBERS, MOST_POOLED = 8192, 8

# A factor holds one for as long as it may use a workspace. The garbage collector does not track
# arrays, so a weak reference to one stands until the last finalizer that could reach it has run.
Lease = np.ndarray


class Workspace:
    """All of a factor that is laid out for one plan."""

    __slots__ = (
        "factorization",
        "is_exposed",
        "is_shifted",
        "kind",
        "lease",
        "options",
        "plan",
        "value_map",
    )
    lease: "weakref.ref[Lease]"

    def __init__(
        self, plan: PlanData, options: Options, kind: Kind, old: Factorization | None = None
    ) -> None:
        self.plan, self.options, self.kind = plan, options, kind
        self.factorization = kind.set_up(plan, options, old)
        self.value_map = ValueMap(plan, options)
        self.is_shifted = False  # whether the factorization knows that the diagonal is filled
        self.is_exposed = False  # once the caller has a view of it, it is never lent again

    def follow(self, pattern: Pattern, mask: Array | None) -> "Workspace":
        """Map a pattern's values to the plan's. New entries get a new plan and workspace."""
        factorization, before = self.factorization, self.value_map.pattern
        if self.value_map.resume(pattern):
            if self.value_map.pattern is not before and pattern != before:
                factorization.expire_handles()
            return self
        remedy = "refactor with this pattern before the capture"
        self.options.backend.require_host_access("change the pattern", remedy)
        match = self.plan.compare(pattern)
        gather = map_part(match, self.plan.slots) if match.is_part else None
        filled = arange(0) if gather is None else lengths(gather.start).nonzero()[0]
        if gather is not None and (mask is None or factorization.serves(filled)):
            factorization.expire_handles()
            factorization.admit(filled)
            self.value_map.follow(pattern, gather)
            return self
        if mask is not None:
            raise ValueError(
                "the matrix has entries that the plan does not know, so nothing of the old factor "
                "can be kept; leave out the mask"
            )
        plan = grow_plan(self.plan, pattern, match)
        grown = Workspace(plan, self.options, self.kind, factorization)
        factorization.expire_handles()
        return grown

    def admit_shift(self, shift: Shift, mask: Array | None) -> None:
        """It fills the diagonal, which pivots that were planned without one may not serve."""
        if shift is not None and not self.is_shifted:
            diagonal = self.plan.diagonal_slots()
            if mask is not None and not self.factorization.serves(diagonal):
                raise ValueError("the first shift changes this factor's pivots; leave out the mask")
            self.factorization.admit(diagonal)
            self.is_shifted = True

    def is_free(self) -> bool:
        return self.lease() is None and not self.is_exposed


_pool: list[Workspace] = []  # the last one lent comes first; under no lock, see `locks.py`


def borrow(plan: PlanData, options: Options, kind: Kind) -> tuple[Workspace, Lease | None]:
    """A pooled workspace whose last factor is gone, or else a new one."""
    # On a GPU the streams would have to agree.
    is_small = 0 < (plan.nnz + plan.pattern.nnz) * options.worlds <= SMALL_NUMBERS
    if not (is_small and options.backend.name == "cpu" and kind.method.is_reusable):
        return Workspace(plan, options, kind), None
    lease = np.empty(0)
    for held in _pool.copy():
        if held.is_exposed:
            _take(held)
        fits = held.plan is plan and held.is_free() and (held.options, held.kind) == (options, kind)
        if fits and _take(held) and held.is_free():  # it may have been lent again in between
            break
    else:
        held = Workspace(plan, options, kind)
    held.lease = weakref.ref(lease)
    _pool.insert(0, held)
    del _pool[MOST_POOLED:]
    return held, lease


def _take(workspace: Workspace) -> bool:
    """Remove it from the pool. Of callers that race, one succeeds."""
    try:
        _pool.remove(workspace)
    except ValueError:
        return False
    return True


cache.on_clear.append(_pool.clear)
