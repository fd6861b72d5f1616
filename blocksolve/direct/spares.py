"""The workspaces of recent small factors, for later factors of the same plan to take over.

To set up a small factor takes many times longer than to compute it. The one that takes over a
workspace overwrites all of it, as `refactor` does, so no result depends on this.
"""

import weakref

import numpy as np

from blocksolve.direct import cache
from blocksolve.direct.condition import Probe
from blocksolve.direct.intake import Intake
from blocksolve.direct.numeric import Numeric
from blocksolve.direct.options import Options
from blocksolve.direct.plan import Plan

# Beyond this many numbers in a factor and its matrix, set-up is the lesser cost. The workspaces
# that are kept then take a few megabytes at most.
SMALL_NUMBERS, MOST_SPARES = 8192, 8

# A factor holds one for as long as it may use a workspace. The garbage collector does not track
# arrays, so a weak reference to one stands until the last finalizer that could reach it has run.
Lease = np.ndarray


class Spare:
    __slots__ = ("intake", "is_withdrawn", "lease", "numeric", "options", "probe")

    def __init__(self, plan: Plan, options: Options, lease: Lease) -> None:
        self.options, self.lease = options, weakref.ref(lease)
        self.numeric, self.intake = Numeric(plan, options), Intake(plan, options)
        self.probe = Probe(self.numeric) if options.raises else None
        self.is_withdrawn = False  # for good, once the caller has been given a view of it

    def is_free(self) -> bool:
        return self.lease() is None and not self.is_withdrawn


_spares: list[Spare] = []  # the last one lent comes first; under no lock, see `_locks`


def is_small(plan: Plan, options: Options) -> bool:
    """On a GPU the streams would have to agree, and an indefinite solve's workspace can grow."""
    numbers = (plan.nnz + plan._pattern.nnz) * options.worlds
    fixed_on_host = options.backend.name == "cpu" and not options.pivoting.indefinite
    return 0 < numbers <= SMALL_NUMBERS and fixed_on_host


def borrow(plan: Plan, options: Options) -> tuple[Spare, Lease]:
    """A workspace whose last factor is gone, or else a new one."""
    lease = np.empty(0)
    for spare in _spares.copy():
        if spare.is_withdrawn:
            _take(spare)
        fits = spare.numeric.plan is plan and spare.is_free() and spare.options == options
        if fits and _take(spare) and spare.is_free():  # it may have been lent again in between
            spare.lease = weakref.ref(lease)
            break
    else:
        spare = Spare(plan, options, lease)
    _spares.insert(0, spare)
    del _spares[MOST_SPARES:]
    return spare, lease


def _take(spare: Spare) -> bool:
    """Remove it from the list. Of callers that race, one succeeds."""
    try:
        _spares.remove(spare)
    except ValueError:
        return False
    return True


cache.on_clear.append(_spares.clear)
