"""What a factor computes in, and the pool that hands a small one's on to the next of its plan.

To set up a small factor takes many times longer than to compute it. The one that takes over a
workspace overwrites all of it, as `refactor` does, so no result depends on this.
"""

import weakref

import numpy as np

from blocksolve.direct import cache
from blocksolve.direct.arguments import ValueMap
from blocksolve.direct.kinds import Kind
from blocksolve.direct.kinds.base import Factorization
from blocksolve.direct.options import Options
from blocksolve.direct.plan import PlanData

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
