"""`assume_a="pos"`: the factor of a positive definite matrix, with no scaling or pivoting."""

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from blocksolve._runtime.memory import require_memory
from blocksolve.analysis.symbolic.schedule import Schedule, build_schedule
from blocksolve.backends import to_host
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import (
    FULL,
    LOWER_HALF,
    RCOND_EPSILONS,
    Pivoting,
    Sizes,
)
from blocksolve.direct import cache
from blocksolve.direct.kinds.base import Factorization, Floats, Tuning, reciprocals
from blocksolve.direct.kinds.condition import Probe, rayleigh_quotients
from blocksolve.direct.kinds.parts import Parts, mirrors_on
from blocksolve.direct.options import Options
from blocksolve.direct.plan import PlanData
from blocksolve.direct.verdicts import Verdicts, or_float64
from blocksolve.errors import NotPositiveDefiniteError
from blocksolve.matrix.input.faults import find_not_symmetric
from blocksolve.matrix.reading import Stored

# A pivot fails unless it exceeds this many ε · |A[r, r]|, plus the smallest normal number, below
# which its reciprocal could overflow.
PIVOT_EPSILONS = 4
# A condition estimate keeps its workspace if it has at most this many rows in all worlds, since
# making one then takes longer than using it.
KEPT_PROBE_ROWS = 8192


class Cholesky(Factorization):
    name, error_type = "pos", NotPositiveDefiniteError
    has_halves = is_reusable = fuses = True
    _probe: Probe | None = None

    def __init__(
        self, plan: PlanData, options: Options, tuning: Tuning, old: Factorization | None
    ) -> None:
        backend, dtype, worlds = options.backend, options.dtype, options.worlds
        require_memory(backend.free_bytes, plan.nnz * max(worlds, 1) * dtype.itemsize)
        self._options, self._symbolic, self._floor = options, plan.symbolic, tuning.pivot_floor
        relative = self._floor or PIVOT_EPSILONS * options.epsilon
        pivoting = Pivoting(relative, float(np.finfo(dtype).tiny), floors=self._floor > 0)
        n, held = plan.pattern.shape[0], plan.memo.nbytes
        self._sizes = sizes = Sizes(worlds, n, plan.slots, dtype, plan.block_count, pivoting)
        schedule = plan.memo.get(Schedule, lambda: build_schedule(plan.symbolic))
        replaced = old._parts if isinstance(old, Cholesky) else None
        self._parts: Parts = Parts(backend, schedule, sizes, plan.memo, old=replaced)
        self.verdicts = Verdicts(plan, options)
        self._mirrors = mirrors_on(backend, plan)
        self._run = self.verdicts.link(sizes, self._parts, self._mirrors)
        self._least_rcond = RCOND_EPSILONS * options.epsilon
        if plan.memo.nbytes != held:
            cache.trim(plan)

    @property
    def contents(self) -> list[Array]:
        return [*self.verdicts.contents, *(part.storage for part in self._parts)]

    @property
    def nbytes(self) -> int:
        return self.verdicts.nbytes + self._parts.nbytes

    def run(
        self,
        values: Array | None,
        b: Array,
        x: Array,
        columns: int,
        where: Array | None = None,
        operation: int = FULL,
    ) -> bool:
        if not self._parts or (values is None and not columns):
            return True
        if operation >= LOWER_HALF:  # it shows too little to be judged
            self._run(None, b, x, columns, where, operation)
            return True
        return self._run(values, b, x, columns, where, FULL, self._least_rcond if columns else 0.0)

    def stop_keeping(self) -> None:
        if self.fuses:
            for part in self._parts:
                self._options.backend.stop_keeping(part)
            self._run, self._probe = (
                self.verdicts.link(self._sizes, self._parts, self._mirrors),
                None,
            )

    def split_schur(self, Jt: Array, mixed: Array) -> tuple[Array, Array, bool]:
        """Both are √D⁻¹ L⁻¹ Jᵀ: half a solve, which passes over what a row of J does not reach."""
        sound = self.run(None, mixed, mixed, 1)
        self.run(None, Jt, Jt, Jt.shape[-1], None, LOWER_HALF)
        return Jt, Jt, sound

    def log_determinants(self) -> Floats:
        return self._parts.summarize().logdet

    def negative_eigenvalues(self) -> NDArray[np.int64]:
        return np.zeros(self._sizes.worlds, np.int64)

    def reciprocal_conditions(self) -> Floats:
        if not self._parts:
            return np.ones(self._sizes.worlds)
        return _of_product(*self._get_probe().measure(self._run))

    def first_conditions(self, stored: Stored) -> Floats | None:
        """Estimates that rounding may have raised above ε are checked against the values.

        A pivot gathers one rounding error for each entry of its row. In a long row of equal entries
        they add up, and make the factor of a singular matrix look as if it were not.
        """
        if not self._parts:
            return None
        probe, (worlds, n), epsilon = self._get_probe(), self._sizes[:2], self._options.epsilon
        norm, growth = probe.measure(self._run)
        if worlds == 1 and norm.item() * growth.item() * epsilon * n < 1:
            return None
        rcond, longest = _of_product(norm, growth), np.diff(self._symbolic.block_start).max()
        doubtful = (rcond >= epsilon) & (rcond < epsilon * longest)
        if len(chosen := np.flatnonzero(doubtful & (to_host(self.verdicts.floored) == 0))):
            weakest = to_host(probe.x), to_host(probe.diagonal)
            least = rayleigh_quotients(stored, self._symbolic.block_of_row, chosen, *weakest)
            rcond[chosen] = np.minimum(rcond[chosen], np.maximum(least, 0) / norm[chosen])
        return rcond

    def find_fault(self, stored: Stored, world: int, rows: np.ndarray) -> Exception | None:
        fault = find_not_symmetric(stored, self._sizes.dtype, world, rows)
        if fault and self._floor:
            return type(fault)(f"{fault}. With assume_a='gen', leave out pivot_floor")
        return fault

    def explain_pivot(self, A: scipy.sparse.csr_array, row: int, where: str) -> str:
        diagonal = A[row, row]
        if diagonal <= 0:
            cause = (
                f"the diagonal of row {row} is {diagonal!s}; it must be stored and positive. For a "
                "constraint system, pass assume_a='sym'"
            )
        elif diagonal * (self._floor or 1) <= 2 * np.finfo(A.dtype).tiny:
            cause = f"the diagonal of row {row} is {diagonal!s}, which underflows; rescale it"
        else:
            cause = (
                f"the pivot of row {row} is negative or lost in rounding. If the matrix may be "
                f"indefinite, pass assume_a='sym'{' in place of pivot_floor' * bool(self._floor)}. "
                f"Otherwise look for a body or a variable that nothing holds{or_float64(A.dtype)}"
            )
        return f"the matrix is not positive definite{where}: {cause}"

    def _get_probe(self) -> Probe:
        backend = self._options.backend
        probe = self._probe or Probe(backend, self._sizes, self._parts)
        if backend.name == "cpu" and probe.x.size <= KEPT_PROBE_ROWS:
            self._probe = probe
        return probe


def _of_product(norm: Floats, growth: Floats) -> Floats:
    with np.errstate(all="ignore"):
        return reciprocals(norm * growth)
