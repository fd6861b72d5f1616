"""What the symmetric kinds share: L D Lᵀ in the plan's order, with no exchange of rows.

Each family of blocks is a *part*, which the back end lays out and computes.
"""

from collections.abc import Callable
from typing import Self

import numpy as np

from blocksolve._runtime.memory import require_memory
from blocksolve.analysis.symbolic.schedule import Mirrors, Schedule, build_schedule
from blocksolve.backends import to_host
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.backend import Backend
from blocksolve.backends.protocols.direct import (
    RCOND_EPSILONS,
    Part,
    Pivoting,
    Profile,
    Run,
    Sizes,
    Stages,
    Summary,
)
from blocksolve.direct import cache
from blocksolve.direct.kinds.base import Factorization, Floats
from blocksolve.direct.options import Options
from blocksolve.direct.plan import PlanData
from blocksolve.direct.verdicts import Verdicts
from blocksolve.matrix.input.arrays import FLOAT64
from blocksolve.matrix.input.faults import find_not_symmetric
from blocksolve.matrix.reading import Stored

# The first step turns the probe towards the weakest direction, and the second measures it. A
# singular direction outgrows the others so fast that more steps would tell nothing new.
INVERSE_ITERATIONS = 2
# A condition estimate keeps its workspace if it has at most this many rows in all worlds, since
# making one then takes longer than using it.
KEPT_PROBE_ROWS = 8192


class Probe:
    """The workspace of a condition estimate. `x` is left near the weakest direction."""

    def __init__(
        self, backend: Backend, sizes: Sizes, profile: Profile, fill: Callable[[], object]
    ) -> None:
        self._backend, self._sizes, self._profile, self._fill = backend, sizes, profile, fill
        self._summary = _new_summary(backend, sizes)
        self._growth = backend.empty((sizes.worlds,), FLOAT64)
        self.diagonal, self.x = profile.diagonal, profile.weights

    def measure(self, solve: Run) -> tuple[Floats, Floats]:
        """‖Â‖₂ and ‖Â⁻¹‖₂ for each world, where Â is A scaled to a unit diagonal.

        Both are from below: the first by the largest column of Â's factor, and the second by
        inverse iteration.
        """
        backend, sizes = self._backend, self._sizes
        self._fill()
        backend.summarize(self._profile, sizes, self._summary)
        backend.start_probe(self.diagonal, sizes, self.x)
        for _ in range(INVERSE_ITERATIONS):
            solve(None, self.x, self.x, 1)
            backend.advance_probe(self.diagonal, sizes, self.x, self._growth)
        return to_host(self._summary.norm), to_host(self._growth)


class Symmetric(Factorization):
    """A subclass chooses the rule for pivots, and links the parts into `_run`."""

    _run: Run
    _probe: Probe | None = None

    def _lay_out(
        self, plan: PlanData, options: Options, pivoting: Pivoting, old: Self | None
    ) -> None:
        backend, dtype, worlds = options.backend, options.dtype, options.worlds
        require_memory(backend.free_bytes, plan.nnz * max(worlds, 1) * dtype.itemsize)
        memo, held, symbolic = plan.memo, plan.memo.nbytes, plan.symbolic
        schedule = memo.get(Schedule, lambda: build_schedule(symbolic))
        tables = schedule.perm, schedule.rank, schedule.mirrors, symbolic.block_of_row
        self._perm, rank, self._mirrors, block_of_row = memo.get(
            (Schedule, backend), lambda: backend.upload(tables)
        )
        self._options, self._backend = options, backend
        self._sizes = Sizes(
            worlds, len(schedule.perm), plan.slots, dtype, plan.block_count, pivoting
        )
        self._least_rcond = RCOND_EPSILONS * options.epsilon
        replaced = old.parts[-1] if old is not None and old.parts else None
        self.parts: list[Part] = (
            _make_parts(backend, schedule, self._sizes, memo, replaced) if worlds else []
        )
        self.verdicts = Verdicts(plan, options, rank, block_of_row)
        if memo.nbytes != held:
            cache.trim()

    @property
    def contents(self) -> list[Array]:
        return [*self.verdicts.contents, *(part.storage for part in self.parts)]

    @property
    def nbytes(self) -> int:
        return self.verdicts.nbytes + sum(part.nbytes for part in self.parts)

    def log_determinants(self) -> Floats:
        return self._summarize(self._profile()).logdet

    def reciprocal_conditions(self) -> Floats:
        if not self.parts:
            return np.ones(self._sizes.worlds)
        return _reciprocals(*self._get_probe().measure(self._run))

    def first_conditions(self, stored: Stored) -> Floats | None:
        if not self.parts:
            return None
        probe, (worlds, n) = self._get_probe(), self._sizes[:2]
        norm, growth = probe.measure(self._run)
        if worlds == 1 and norm.item() * growth.item() * self._options.epsilon * n < 1:
            return None
        return self._confirm(_reciprocals(norm, growth), norm, probe, stored)

    def find_fault(self, stored: Stored, world: int, rows: np.ndarray) -> Exception | None:
        return find_not_symmetric(stored, self._sizes.dtype, world, rows)

    def _confirm(self, rcond: Floats, norm: Floats, probe: Probe, stored: Stored) -> Floats:
        """A last look at the estimates, with the matrix's own values."""
        return rcond

    def _link(self, mirrors: Mirrors | None, parts: list[Part], status: Array | None) -> Run:
        stages, verdicts = Stages(mirrors, parts, self._perm, status), self.verdicts
        return self._backend.sequence(stages, self._sizes, verdicts.failures, verdicts.block_status)

    def _profiler(self) -> tuple[Profile, Callable[[], object]]:
        """New arrays, and a call that fills them from the factor as it then is."""
        worlds, n, _, dtype = self._sizes[:4]
        profile = Profile(*(self._backend.empty((worlds, n), dtype) for _ in Profile._fields))
        return profile, self._backend.profiler(self.parts, profile)

    def _profile(self) -> Profile:
        profile, fill = self._profiler()
        fill()
        return profile

    def _get_probe(self) -> Probe:
        probe = self._probe or Probe(self._backend, self._sizes, *self._profiler())
        if self._backend.name == "cpu" and probe.x.size <= KEPT_PROBE_ROWS:
            self._probe = probe
        return probe

    def _summarize(self, profile: Profile) -> Summary:
        """The totals, on the host."""
        if not self.parts:
            return Summary(*np.zeros((len(Summary._fields), self._sizes.worlds)))
        summary = _new_summary(self._backend, self._sizes)
        self._backend.summarize(profile, self._sizes, summary)
        return Summary(*map(to_host, summary))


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


def _new_summary(backend: Backend, sizes: Sizes) -> Summary:
    return Summary(*(backend.empty((sizes.worlds,), FLOAT64) for _ in Summary._fields))


def _reciprocals(norm: Floats, growth: Floats) -> Floats:
    with np.errstate(all="ignore"):
        return np.fmax(np.minimum(1 / (norm * growth), 1), 0)  # an overflow is a zero
