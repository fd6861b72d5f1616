"""`assume_a="gen"`: the LU factor of any square matrix.

Small blocks equilibrate themselves, and most can *prove* from their growth that they are stable. If
a plan has no others, a step is one pass, and only the blocks that are in *doubt* keep their values
and are refined. A factor that may plan again keeps and refines everything.
"""

from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from blocksolve._runtime.jit import routine
from blocksolve.analysis.graph.costs import BATCHED_ROWS
from blocksolve.analysis.indexing import Indices, lengths, owners
from blocksolve.analysis.storage.rows import Rows, whole_rows
from blocksolve.analysis.symbolic.analysis import Symbolic
from blocksolve.analysis.symbolic.schedule import Schedule, pivots_itself
from blocksolve.backends import to_host, transfer
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import (
    FULL,
    RCOND_EPSILONS,
    TRANSPOSED,
    Call,
    Pivoting,
    Sizes,
)
from blocksolve.backends.protocols.refining import Balanced
from blocksolve.direct.kinds.base import Factorization, Floats, Tuning
from blocksolve.direct.kinds.delays import Entries, plan_delays
from blocksolve.direct.kinds.matching import as_scales, match
from blocksolve.direct.kinds.parts import Parts
from blocksolve.direct.kinds.pivoted import Layout, Pivoted, Pivots
from blocksolve.direct.kinds.transform import Transform
from blocksolve.direct.options import Options
from blocksolve.direct.plan import PlanData
from blocksolve.direct.verdicts import or_float64
from blocksolve.matrix.input.arrays import BOOL
from blocksolve.matrix.input.faults import find_unmatched
from blocksolve.matrix.reading import Stored

# If this share of the entries have a mirror, exchanges within the plan's own order add less fill
# than a matching does. Otherwise most rows might be delayed to the root.
PAIRED_SHARE = 0.75
TINY = float(np.finfo(np.float64).tiny)


class LU(Pivoted):
    name, is_symmetric = "gen", False

    def __init__(
        self, plan: PlanData, options: Options, tuning: Tuning, old: Factorization | None
    ) -> None:
        super().__init__(plan, options, tuning, old)
        backend, (worlds, n, slots, dtype, blocks, _) = options.backend, self._sizes
        rows, transposed = self._memo.get((Balanced, backend), lambda: backend.upload(self._rows))
        left, right = (backend.empty((worlds, n), dtype) for _ in range(2))
        self._matrix = Balanced(rows, self._kept, left, right, is_scaled=False)
        self._transposed = Balanced(transposed, self._kept, right, left, is_scaled=False)
        self._doubts, self._chosen = (backend.empty((worlds, blocks), BOOL) for _ in range(2))
        for array in left, right, self._doubts:
            backend.clear(array)
        merge = plan.symbolic.merge
        self._is_filled = np.ones(slots, BOOL) if merge is None else lengths(merge.start) > 0
        self._own_order = Pivots(Pivoting(0.0, float(np.finfo(dtype).tiny), has_signs=True))
        self._least_rcond = RCOND_EPSILONS * options.epsilon

    @property
    def contents(self) -> list[Array]:
        return [*super().contents, self._doubts]

    @property
    def nbytes(self) -> int:
        return super().nbytes + 2 * (self._matrix.left.nbytes + self._doubts.nbytes)

    def run(
        self,
        values: Array | None,
        b: Array,
        x: Array,
        columns: int,
        where: Array | None = None,
        operation: int = FULL,
    ) -> bool:
        if self._reference is None and self._sizes.worlds * self._sizes.n:
            super().run(values, None, None, 0)
            return self.run(None, b, x, columns, where, operation) if columns else False
        if not self.fuses:
            return super().run(values, b, x, columns, where, operation)
        if values is not None:
            self._is_reference, self._rcond = False, None
        elif not columns:
            return True
        return self._run_and_prove(self._laid_out(), values, b, x, columns, where, operation)

    def serves(self, filled: Indices) -> bool:
        return bool(self._is_filled[filled].all()) or not (
            self._layout and self._layout.pivots.transform
        )

    def admit(self, filled: Indices) -> None:
        if not self.serves(filled):
            self.forget_pivots()
        self._is_filled[filled] = True

    def log_determinants(self) -> Floats:
        return self._figures(LU._log_determinants, 0.0)

    def negative_eigenvalues(self) -> NDArray[np.int64]:
        raise ValueError(
            "an LU factor has no inertia; for a symmetric matrix, factor it with assume_a='sym'"
        )

    def find_fault(self, stored: Stored, world: int, rows: np.ndarray) -> Exception | None:
        return find_unmatched(stored, world) if rows.all() else None

    def explain_pivot(self, A: sp.csr_array, row: int, where: str) -> str:
        return (
            f"the matrix is singular{where}: the pivot of row {row} is zero or out of range. Look "
            f"for dependent rows{or_float64(A.dtype)}{self._advise_replanning()}"
        )

    def load(self, dumped: Any) -> None:
        self._is_filled = dumped[1]
        super().load(dumped)

    # A step.

    def _run_and_prove(
        self,
        layout: Layout,
        values: Array | None,
        b: Array,
        x: Array,
        columns: int,
        where: Array | None,
        operation: int,
    ) -> bool:
        rcond, refinement = self._least_rcond if columns else 0.0, self._refinement
        sound = layout.run(values, b, x, columns, where, operation, rcond)
        if columns:
            refinement.make_room(columns)  # so that a later step need not
            self._options.require_host_to_raise()
        if refinement.is_idle(self._doubts):
            return sound
        self._backend.refining.choose(
            self._doubts, self._chosen, self._sizes, self.verdicts.call(None, where)
        )
        if values is not None:
            self._keep(layout, self.verdicts.call(values, self._chosen))
        return self._solve(b, x, columns, self._chosen, operation) if columns else sound

    def _factor(self, layout: Layout, call: Call) -> bool:
        if self.fuses:
            return self._run_and_prove(layout, call.values, None, None, 0, call.where, FULL)
        self._keep(layout, call)
        return self._factor_parts(layout, call.values, call.where)

    def _keep(self, layout: Layout, call: Call) -> None:
        equilibrate, (rows, kept, left, right, _) = self._backend.refining.equilibrate, self._matrix
        equilibrate(rows, layout.start, left, kept, self._sizes, call)
        equilibrate(self._transposed.rows, left, right, None, self._sizes, call)

    def _balanced(self, operation: int) -> Balanced:
        return self._transposed if operation == TRANSPOSED else self._matrix

    def _refined_blocks(self) -> Array | None:
        return self._doubts if self.fuses else None

    # Planning.

    def _make_parts(self, pivots: Pivots, schedule: Schedule, sizes: Sizes, memo: Memo) -> Parts:
        """The rounding errors of a long row add up, so its growth would prove too little."""
        symbolic = self._plan.symbolic
        are_small = (symbolic.dense | (lengths(symbolic.block_start) <= BATCHED_ROWS)).all()
        is_packed = pivots.transform is None and schedule.supernodal is None
        self.fuses = bool(is_packed and are_small and not self._may_replan)
        doubts = self._doubts if self.fuses else None
        return Parts(self._backend, schedule, sizes, memo, general=True, doubts=doubts)

    def _list_pivots(self, values: np.ndarray | None, world: int) -> Iterator[Pivots]:
        """The plan's order, and then a matching's. Threshold pivoting may follow each.

        In a batch, the dense blocks stay as they are, and owe nothing to the reference.
        """
        symbolic, own, is_alone = self._plan.symbolic, self._own_order, self._options.batch is None
        is_dense = pivots_itself(symbolic, True)[symbolic.block_of_row]
        if is_tried := values is None or not self._starts_with_zero(values, is_dense):
            yield own
        if values is None or (is_dense.all() and not is_alone):
            return
        if not (is_tried and self._are_stable()[world]):
            entries, paired = _survey(*self._rows, np.require(values, np.float64, ["C", "W"]))
            is_hopeful = (is_dense | (paired > 0)).all()  # a mirror can fill a zero on the diagonal
            if is_hopeful and paired.sum() >= PAIRED_SHARE * np.count_nonzero(values):
                yield from self._list_exchanges(own, symbolic, entries, world)
        A = self._host_matrix(values)
        if (matching := match(A if is_alone else _with_identity(A, is_dense))) is None:
            yield own
            return
        R, C = (as_scales(side, self._sizes.dtype) for side in matching[1:])
        left, right = sp.diags_array(R).tocsr()[matching.row_of], sp.diags_array(C).tocsr()
        logdet = np.log(R).sum() + np.log(C).sum()
        transform = Transform(left, right, self._plan.request.unpack_ordering(), logdet)
        yield (matched := Pivots(own.rule, transform, C))
        if not self._are_stable()[world]:
            symbolic, T = self._laid_out().symbolic, self._laid_out().values
            rows = self._rows if T is None else whole_rows(symbolic.lower, symbolic.rows, True)
            values, ones = values if T is None else to_host(T[world])[:, 0], np.ones(len(R))
            entries = Entries(rows[0], rows[1].slots, np.array(values), ones, ones)
            yield from self._list_exchanges(matched, symbolic, entries, world)
        if is_alone and is_dense.any() and not self._are_stable()[world]:
            # Entries that grow under partial pivoting do so only in a special order.
            order, last = self._laid_out().symbolic.perm.copy(), self._laid_out().pivots.transform
            order[is_dense[order]] = order[is_dense[order]][::-1]
            yield matched._replace(transform=last and last._replace(ordering=order))

    def _list_exchanges(
        self, base: Pivots, symbolic: Symbolic, T: Entries, world: int
    ) -> Iterator[Pivots]:
        """Ever stricter ones, until they are stable. `base` makes `T`, and `symbolic` is T's."""
        before = base.transform
        for threshold in self._thresholds():
            if (after := plan_delays(symbolic, T, True, threshold)) is not None:
                if before is not None:
                    after = before._replace(
                        right=before.right @ after.right, ordering=after.ordering
                    )
                yield base._replace(transform=after)
                if self._are_stable()[world]:
                    return

    def _starts_with_zero(self, values: np.ndarray, is_dense: np.ndarray) -> bool:
        """Whether the plan's order must fail, since a leaf of its tree has no pivot."""
        (start, _, slots), symbolic = self._rows[0], self._plan.symbolic
        if not (is_zero := (values[slots[start[1:] - 1]] == 0) & ~is_dense).any():
            return False
        is_zero = is_zero[symbolic.rows[symbolic.order]]
        children = symbolic.parent_step.nonzero()[0]
        is_zero[children + symbolic.parent_step[children]] = False
        return bool(is_zero.any())

    def _filled(self) -> np.ndarray:
        return self._is_filled

    def _take_slots_of(self, other: Self) -> None:
        self._is_filled = other._is_filled.copy()

    # What the factor tells of the matrix.

    def _scales(self) -> tuple[np.ndarray, np.ndarray]:
        left, right = to_host(self._matrix.left), to_host(self._matrix.right)
        if not self.fuses:
            return left, right
        rows, _, columns = map(to_host, self._laid_out().parts.profile())
        is_kept = to_host(self._doubts)[:, self._plan.symbolic.block_of_row]
        with np.errstate(all="ignore"):
            return np.where(is_kept, left, 1 / abs(rows)), np.where(is_kept, right, 1 / columns)

    def _log_determinants(self) -> Floats:
        parts, transform = self._laid_out().parts, self._laid_out().pivots.transform
        return parts.summarize().logdet - (transform.logdet if transform else 0)

    def _figure_alone(self, figure: Callable[[Self], np.ndarray], world: int) -> Any:
        """Proven blocks kept no values, so the identity stands in, and their own figure counts."""
        if not self.fuses:
            return super()._figure_alone(figure, world)
        start, columns, slots = self._rows[0]
        is_proven = ~to_host(self._doubts)[world][self._plan.symbolic.block_of_row]
        values, of_proven = np.array(to_host(self._kept[world])), is_proven[columns]
        values[slots[of_proven]] = (columns == owners(start))[of_proven]
        transfer(on_device := self._backend.empty(values.shape, values.dtype), values)
        of_doubted = figure(self._alone(on_device))[0]
        if figure is not LU._log_determinants:
            return min(of_doubted, figure(self)[world]) if is_proven.any() else of_doubted
        pivots = to_host(self._laid_out().parts.profile().pivots[world])[is_proven]
        return of_doubted + np.log(abs(pivots), dtype=np.float64).sum()


@routine
def _survey(rows: Rows, transposed: Rows, values: Floats) -> tuple[Entries, Indices]:
    """The matrix with the scales that kernels would find, and each row's nonzeros with a mirror."""
    n = len(rows.start) - 1
    left, right, paired = np.empty(n), np.empty(n), np.zeros(n, np.int32)
    for i in range(n):
        largest = 0.0
        for e in range(rows.start[i], rows.start[i + 1]):
            largest = max(largest, abs(values[rows.slots[e]]))
        left[i] = 1 / largest if largest > TINY else 1
    for j in range(n):
        largest = 0.0
        for e in range(rows.start[j], rows.start[j + 1]):
            mirror = values[transposed.slots[e]]
            largest = max(largest, abs(mirror) * left[rows.columns[e]])
            paired[j] += (mirror != 0) & (values[rows.slots[e]] != 0)
        right[j] = 1 / largest if largest > TINY else 1
    return Entries(rows, transposed.slots, values, left, right), paired


def _with_identity(A: sp.csr_array, replaced: np.ndarray) -> sp.csr_array:
    """The rows that are `replaced` make up whole blocks."""
    return sp.csr_array(sp.diags_array(1.0 * ~replaced) @ A + sp.diags_array(1.0 * replaced))
