"""`assume_a="sym"`: L D Lᵀ of a symmetric matrix that may be indefinite, once it is equilibrated.

A pivot that is a rounded zero is replaced, and counts in `floored`. So a singular matrix has a
factor, as one with redundant constraints must: refinement solves a system that is consistent, and
refuses one that is not.
"""

from collections.abc import Generator, Iterator

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from blocksolve.backends import to_host
from blocksolve.backends.protocols.direct import NULL_EPSILONS, Call, Pivoting
from blocksolve.backends.protocols.refining import Balanced
from blocksolve.direct.kinds.base import Factorization, Floats, Tuning
from blocksolve.direct.kinds.delays import Entries, plan_delays
from blocksolve.direct.kinds.matching import as_scales, match
from blocksolve.direct.kinds.parts import mirrors_on
from blocksolve.direct.kinds.pivoted import Layout, Pivoted, Pivots
from blocksolve.direct.options import Options
from blocksolve.direct.plan import PlanData
from blocksolve.direct.verdicts import or_float64
from blocksolve.matrix.input.faults import find_not_symmetric, find_unmatched
from blocksolve.matrix.reading import Stored

# Ruiz's passes, after the scaling to a unit diagonal. Each takes the square root of what is left of
# the imbalance. The number is even, so that the last pass writes the array that the first did.
EQUILIBRATION_PASSES = 4
# At first, a pivot under this power of ε is taken for a rounded zero. It becomes √ε, which does as
# much harm by its growth as by its error, and refinement undoes both.
NULL_POWER = 0.75


class LDL(Pivoted):
    name = "sym"

    def __init__(
        self, plan: PlanData, options: Options, tuning: Tuning, old: Factorization | None
    ) -> None:
        super().__init__(plan, options, tuning, old)
        backend, (worlds, n, slots, dtype) = options.backend, self._sizes[:4]
        rows = self._memo.get((Balanced, backend), lambda: backend.upload(self._rows[0]))
        scales, self._next_scales = (backend.empty((worlds, n), dtype) for _ in range(2))
        self._matrix = Balanced(rows, self._kept, scales, scales, is_scaled=True)
        self._scaled = backend.empty((worlds, slots), dtype)
        mirrors = mirrors_on(backend, plan)
        self._check_mirrors = self.verdicts.link(self._sizes, [], mirrors, settles=False)
        null, root = (float(dtype.type(options.epsilon**power)) for power in (NULL_POWER, 0.5))
        self._own_order = Pivots(Pivoting(0.0, null, has_signs=True, substitute=root))

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._scaled.nbytes + 2 * self._next_scales.nbytes

    def log_determinants(self) -> Floats:
        return self._figures(LDL._read_log_determinants, 0.0)

    def negative_eigenvalues(self) -> NDArray[np.int64]:
        return self._figures(LDL._count_negative_pivots, 0.0).astype(np.int64)

    def _read_log_determinants(self) -> Floats:
        of_scales = np.log(self._scales()[0], dtype=np.float64).sum(axis=1)
        return self._laid_out().parts.summarize().logdet - 2 * of_scales

    def _count_negative_pivots(self) -> np.ndarray:
        return self._laid_out().parts.summarize().negatives

    def find_fault(self, stored: Stored, world: int, rows: np.ndarray) -> Exception | None:
        fault = find_not_symmetric(stored, self._sizes.dtype, world, rows)
        return fault or (find_unmatched(stored, world) if self._tuning.widens else None)

    def explain_pivot(self, A: sp.csr_array, row: int, where: str) -> str:
        remedy = f"rescale the matrix{or_float64(A.dtype)}{self._advise_replanning()}"
        return f"the pivot of row {row}{where} overflowed; {remedy}"

    def _list_pivots(self, values: np.ndarray | None, world: int) -> Iterator[Pivots]:
        """The plan's order; then planned pairs; then those under a matching's scales.

        If the matrix still looks singular, all pivots under √ε are rounded zeros, unless replacing
        them makes the factor a poor one.
        """
        yield self._own_order
        if values is None:
            return
        rule = self._own_order.rule
        if self._options.batch is not None and not self._has_planned_blocks():
            # Dense blocks owe nothing to the reference, but for units that only a matching undoes.
            if to_host(self.verdicts.floored)[world] and (start := self._match(values)) is not None:
                yield self._own_order._replace(start=start)
                yield self._own_order
            return
        planned = yield from self._list_pairs(values, self._scales()[0][world].copy(), None, world)
        if (start := self._match(values)) is not None:
            yield from self._list_pairs(values, start, start, world)
        yield planned._replace(rule=rule._replace(absolute=rule.substitute))
        if not self._are_stable()[world]:
            yield planned

    def _match(self, values: np.ndarray) -> Floats | None:
        """Scales that no choice of units changes. With a zero diagonal, Ruiz's are not unique."""
        matching = match(self._host_matrix(values))
        return matching and as_scales((matching.left + matching.right) / 2, self._sizes.dtype)

    def _list_pairs(
        self, values: np.ndarray, scales: np.ndarray, start: Floats | None, world: int
    ) -> Generator[Pivots, None, Pivots]:
        """Ever stricter ones, until they are stable. Return the last."""
        null, rows = NULL_EPSILONS * self._options.epsilon, self._rows[0]
        scaled = Entries(rows, rows.slots, values, scales, scales)
        pivots = Pivots(self._own_order.rule._replace(absolute=null), None, start)
        for threshold in self._thresholds():
            if self._has_planned_blocks():
                pairs = plan_delays(self._plan.symbolic, scaled, False, threshold, null)
                pivots = pivots._replace(transform=pairs)
            yield pivots
            if not self._has_planned_blocks() or self._are_stable()[world]:
                break
        return pivots

    def _factor(self, layout: Layout, call: Call) -> bool:
        kernels, matrix, sizes = self._backend.refining, self._matrix, self._sizes
        self._check_mirrors(call.values, None, None, 0, call.where)
        old, new = matrix.left, self._next_scales
        kernels.rescale(matrix.rows, layout.start, old, sizes, call)
        for _ in range(EQUILIBRATION_PASSES):
            kernels.rescale(matrix.rows, old, new, sizes, call)
            old, new = new, old
        kernels.balance(matrix, self._scaled, sizes, call)
        return self._factor_parts(layout, self._scaled, call.where)

    def _scales(self) -> tuple[np.ndarray, np.ndarray]:
        return (scales := to_host(self._matrix.left)), scales
