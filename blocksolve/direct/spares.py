"""The workspaces of recent small factors, for later factors of the same plan to take over.

To set up a small factor takes many times longer than to compute it. The one that takes over a
workspace overwrites all of it, as `refactor` does, so no result depends on this.
"""

import weakref
from collections import deque

import numpy as np

from blocksolve._locks import new_lock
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
    __slots__ = ("intake", "lease", "numeric", "options", "probe")

    def __init__(self, plan: Plan, options: Options, lease: Lease) -> None:
        self.options, self.lease = options, weakref.ref(lease)
        self.numeric, self.intake = Numeric(plan, options), Intake(plan, options)
        self.probe = Probe(self.numeric) if options.raises else None


_spares: deque[Spare] = deque(maxlen=MOST_SPARES)
_lock = new_lock()


def is_small(plan: Plan, options: Options) -> bool:
    """On a GPU the streams would have to agree, and an indefinite solve's workspace can grow."""
    numbers = (plan.nnz + plan._pattern.nnz) * options.worlds
    fixed_on_host = options.backend.name == "cpu" and not options.pivoting.indefinite
    return 0 < numbers <= SMALL_NUMBERS and fixed_on_host


def borrow(plan: Plan, options: Options) -> tuple[Spare, Lease]:
    """A workspace whose last factor is gone, or else a new one."""
    lease = np.empty(0)
    with _lock:
        for spare in _spares:
            if spare.numeric.plan is plan and spare.lease() is None and spare.options == options:
                spare.lease = weakref.ref(lease)
                return spare, lease
    spare = Spare(plan, options, lease)
    with _lock:
        _spares.appendleft(spare)
    return spare, lease


def withdraw(lease: Lease) -> None:
    """Never lend this lease's workspace again: the caller has been given a view of it."""
    with _lock:
        for spare in [spare for spare in _spares if spare.lease() is lease]:
            _spares.remove(spare)


def _clear() -> None:
    with _lock:
        _spares.clear()


cache.on_clear.append(_clear)
