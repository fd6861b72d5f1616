"""What `"sym"` and `"gen"` share: pivots that are planned from one world, and refined solves.

Dense blocks choose their pivots in each world. Sparse ones keep one order, so that one plan serves
every step, and that order comes from a *reference*: the first finite world at set-up. A kind lists
`Pivots` from the cheapest on, and the first that *suit* the reference are kept. Other values may
suit them less, so each solve is refined against the true matrix, and refused if that fails.
"""

import abc
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from blocksolve._runtime.memory import require_memory
from blocksolve.analysis.indexing import lengths
from blocksolve.analysis.storage.rows import Rows, whole_rows
from blocksolve.analysis.symbolic.analysis import Symbolic
from blocksolve.analysis.symbolic.schedule import Schedule, build_schedule, pivots_itself
from blocksolve.backends import to_host, transfer
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import (
    ASYMMETRY,
    BAD_ENTRY,
    FULL,
    GROWTH,
    INACCURACY,
    OVERFLOW,
    RCOND_EPSILONS,
    TRANSPOSED,
    Call,
    Pivoting,
    Run,
    Sizes,
)
from blocksolve.backends.protocols.refining import Balanced
from blocksolve.direct import cache
from blocksolve.direct.kinds.base import (
    Factorization,
    Floats,
    Tuning,
    irregular,
)
from blocksolve.direct.kinds.condition import iterate_inverse
from blocksolve.direct.kinds.parts import Parts
from blocksolve.direct.kinds.refinement import Refinement
from blocksolve.direct.kinds.transform import Maps, Transform, analyze_transformed
from blocksolve.direct.options import Options
from blocksolve.direct.plan import PlanData
from blocksolve.direct.verdicts import Verdicts, name_block, or_float64
from blocksolve.errors import Failure, SingularMatrixError
from blocksolve.matrix.input.faults import read_world
from blocksolve.matrix.input.staging import Buffers
from blocksolve.matrix.reading import Stored

# A factor is *stable* if its own backward error is a hundredth of the matrix's distance from a
# singular one. Its inertia is then right, and each step of refinement gains two digits.
MARGIN = 100
# The error must also be under this share of √ε, so that one step is enough, or under so many ε.
STABLE_SHARE, STABLE_EPSILONS = 0.1, 1000
BEST_EPSILONS = 16  # no pivots do better
# Threshold pivoting takes a pivot that has this share of its column's largest entry. Each one that
# it passes over adds fill, so the next share is tried only if the factor is not stable.
THRESHOLDS = 0.001, 0.05, 0.3
MOST_REFERENCES = 4  # each costs a set-up of the whole batch


class Pivots(NamedTuple):
    rule: Pivoting
    transform: Transform | None = None  # None for the plan's own order
    start: Floats | None = None  # the columns' scales, from which each world is equilibrated


class Layout(NamedTuple):
    """`Pivots` on a device."""

    pivots: Pivots
    symbolic: Symbolic  # of what the parts factor
    parts: Parts
    run: Run  # which settles
    solve: Run  # which does not
    maps: Maps | None
    values: Array | None  # what `maps` makes of the matrix's
    start: Array | None


class Reference(NamedTuple):
    """What the world was like for which the pivots were planned."""

    floored: int = 0
    is_regular: bool = False


class Pivoted(Factorization):
    error_type, singular_epsilons = SingularMatrixError, 4
    _matrix: Balanced
    _layout: Layout | None = None
    _reference: Reference | None = None  # None until pivots are planned
    _is_reference = False  # whether the one world's values still are
    _rcond: Floats | None = None  # of the present values, if it is known

    def __init__(
        self, plan: PlanData, options: Options, tuning: Tuning, old: Factorization | None
    ) -> None:
        backend, dtype, worlds = options.backend, options.dtype, options.worlds
        numbers = plan.nnz + 2 * plan.slots if self.is_symmetric else 2 * plan.slots  # or more
        require_memory(backend.free_bytes, numbers * worlds * dtype.itemsize)
        self._plan, self._options, self._tuning, self._backend = plan, options, tuning, backend
        self._sizes = Sizes(worlds, plan.pattern.shape[0], plan.slots, dtype, plan.block_count)
        self._may_replan = options.raises and options.batch is None
        self.verdicts, self._buffers = Verdicts(plan, options), Buffers(backend)
        self._refinement = Refinement(options, self._sizes, self.verdicts, tuning.refine)
        self._memo, symbolic = plan.memo.within(self.name), plan.symbolic
        self._rows = self._memo.get(
            Rows, lambda: whole_rows(symbolic.lower, symbolic.rows, not self.is_symmetric)
        )
        self._kept = backend.empty((worlds, plan.slots), dtype)
        backend.clear(self._kept)  # slots that are never read are still pickled

    # What each kind provides.

    @abc.abstractmethod
    def _list_pivots(self, values: np.ndarray | None, world: int) -> Iterator[Pivots]:
        """Each is factored before the next is asked for. With no reference, only the first is."""

    @abc.abstractmethod
    def _factor(self, layout: Layout, call: Call) -> bool: ...

    @abc.abstractmethod
    def _scales(self) -> tuple[np.ndarray, np.ndarray]:
        """R and C, on the host."""

    def _balanced(self, operation: int) -> Balanced:
        return self._matrix

    def _make_parts(self, pivots: Pivots, schedule: Schedule, sizes: Sizes, memo: Memo) -> Parts:
        return Parts(self._backend, schedule, sizes, memo)

    def _filled(self) -> np.ndarray | None:
        """See `analyze_transformed`."""
        return None

    def _refined_blocks(self) -> Array | None:
        """The mask of those whose values are kept, or None for all."""
        return None

    # A step.

    @property
    def contents(self) -> list[Array]:
        parts = self._layout.parts if self._layout else []
        return [*self.verdicts.contents, *self._matrix[1:4], *(part.storage for part in parts)]

    @property
    def nbytes(self) -> int:
        held = [self.verdicts, self._kept, self._buffers, self._refinement]
        held += [self._layout.parts, self._layout.values] if self._layout else []
        return sum(item.nbytes for item in held if item is not None)

    def run(
        self,
        values: Array | None,
        b: Array,
        x: Array,
        columns: int,
        where: Array | None = None,
        operation: int = FULL,
    ) -> bool:
        if not self._sizes.worlds * self._sizes.n:
            return True
        sound = values is None
        if self._reference is None:  # at set-up, or if a solve that was planning was interrupted
            self._plan_pivots(values)
        elif values is not None:
            self._is_reference, self._rcond = False, None
            sound = self._factor(self._laid_out(), self.verdicts.call(values, where))
            if self._may_replan and where is None and self._has_outgrown_pivots(sound):
                self._plan_pivots(values)
        return self._solve(b, x, columns, where, operation) if columns else sound

    def split_schur(self, Jt: Array, mixed: Array) -> tuple[Array, Array, bool]:
        """Jᵀ and A⁻¹ Jᵀ, since only a whole solve can be refined."""
        solved = self._buffers.get("schur", Jt.shape, Jt.dtype)
        return Jt, solved, self.run(None, Jt, solved, Jt.shape[-1])

    def forget_pivots(self) -> None:
        self._backend.require_host_access("plan pivots", "do that before the capture")
        self.expire_handles()
        self._reference = None

    def reference(self) -> Pivots | None:
        return self._layout and self._layout.pivots

    def adopt(self, reference: Pivots | None) -> None:
        self._lay_out(reference or next(self._list_pivots(None, 0)))
        self._reference = Reference()

    def require_accuracy(self, mask: Array | None) -> None:
        batch, dtype = self._options.batch, self._options.dtype
        if self._may_replan and (failed := self.verdicts.first_failed()):  # on planning again
            A = self._host_matrix(to_host(self._kept[0])).astype(dtype)
            raise SingularMatrixError(self.explain_pivot(A, failed[1], ""), failed[1])
        if not (self._options.raises and (place := self.verdicts.first_with(INACCURACY, mask))):
            return
        cause = "constraints that contradict each other" if self.is_symmetric else "dependent rows"
        raise SingularMatrixError(
            f"the system has no accurate solution{name_block(batch, *place)}, within refine="
            f"{self._refinement.steps} steps. Look for {cause}; if the matrix is only "
            f"ill-conditioned, try a larger refine{or_float64(dtype)}{self._advise_replanning()}",
            world=None if batch is None else place[0],
        )

    def _advise_replanning(self) -> str:
        if self._is_reference or not self._has_planned_blocks():
            return ""
        advice = ". Its pivots were planned for other values: refactor with replan=True"
        return advice + ", or factor this world by itself" * (self._options.batch is not None)

    def _laid_out(self) -> Layout:
        assert self._layout is not None
        return self._layout

    def _factor_parts(self, layout: Layout, values: Array, where: Array | None) -> bool:
        if layout.maps is not None and layout.values is not None:
            source = values.reshape(self._sizes.worlds, -1, 1)
            by_world = self._by_world(where)
            self._backend.refining.combine(layout.maps.values, source, layout.values, by_world)
            values = layout.values
        return layout.run(values, None, None, 0, where)

    def _solve(self, b: Array, x: Array, columns: int, where: Array | None, operation: int) -> bool:
        self._options.require_host_to_raise()
        call, operation = self.verdicts.call(None, where, b, x, columns), self._own(operation)
        solver = functools.partial(self._solve_parts, operation)
        sound = self._refinement.solve(self._balanced(operation), solver, call)
        if not sound and self._may_replan and where is None and not self._is_reference:
            assert self._reference is not None
            signs = INACCURACY | (GROWTH | OVERFLOW) * self._reference.is_regular
            if self.verdicts.first_with(signs, None):
                self._plan_pivots(None)
                sound = self._refinement.solve(self._balanced(operation), solver, call)
        if sound or not (self._options.raises and self.verdicts.first_with(INACCURACY, where)):
            self._refinement.deliver(call)
        return sound

    def _own(self, operation: int) -> int:
        return FULL if self.is_symmetric else operation

    def _solve_parts(self, operation: int, r: Array, where: Array | None) -> None:
        layout, columns = self._laid_out(), r.shape[2]
        if layout.maps is None:
            layout.solve(None, r, r, columns, where, operation)
            return
        moved, by_world = self._buffers.get("moved", r.shape, r.dtype), self._by_world(where)
        combine, way = self._backend.refining.combine, operation == TRANSPOSED
        combine(layout.maps.into[way], r, moved, by_world)
        layout.solve(None, moved, moved, columns, where, operation)
        combine(layout.maps.back[way], moved, r, by_world)

    def _by_world(self, where: Array | None) -> Array | None:
        return where if where is not None and where.size == self._sizes.worlds else None

    # Planning.

    def _plan_pivots(self, values: Array | None) -> None:
        """For these values, or else for the one world's kept ones. It factors them too."""
        self.forget_pivots()
        self.verdicts.clear()
        if values is None:
            values = self._copy_values(0)
        for world, found in self._list_references(values.reshape(self._sizes.worlds, -1)):
            for pivots in self._list_pivots(found, world):
                self._lay_out(pivots)
                self._rcond = None
                self._factor(self._laid_out(), self.verdicts.call(values, None))
                if is_regular := found is None or self._suits(world):
                    break
            if self.verdicts.factored()[world] or not self._has_planned_blocks():
                break
        self._is_reference = self._options.batch is None
        self._reference = Reference(int(to_host(self.verdicts.floored)[world]), is_regular)
        cache.trim(self._plan)

    def _copy_values(self, world: int) -> Array:
        """One world's, as they were given. Of a symmetric matrix, only one triangle is kept."""
        values, (_, _, slots, mirrors) = (
            np.array(to_host(self._kept[world])),
            self._plan.symbolic.lower,
        )
        if self.is_symmetric and len(mirrors):
            values[mirrors] = values[slots]
        transfer(copy := self._backend.empty(values.shape, values.dtype), values)
        return copy

    def _list_references(self, values: Array) -> Iterator[tuple[int, np.ndarray | None]]:
        """The first finite world; and in case it fails, a few whose zeros lie elsewhere."""
        tried: list[bytes] = []
        for world in range(len(values)):
            own = to_host(values[world])
            is_finite = np.isfinite(own).all() or np.isfinite(own[self._rows[0].slots]).all()
            if is_finite and (zeros := (own == 0).tobytes()) not in tried:
                yield world, own
                tried.append(zeros)
            if len(tried) == MOST_REFERENCES:
                break
        if not tried:
            yield 0, None

    def _lay_out(self, pivots: Pivots) -> None:
        backend, general, worlds = self._backend, not self.is_symmetric, self._sizes.worlds
        if self._layout is not None and self._layout.pivots is pivots:
            return
        self._layout = None  # to make room
        symbolic, memo, sizes = self._plan.symbolic, self._memo, self._sizes
        maps = values = start = None
        if pivots.transform is not None:
            tables = self._plan, self._rows[0], self._filled()
            (symbolic, maps), memo = analyze_transformed(pivots.transform, *tables), Memo()
        if maps is not None:
            sizes, maps = sizes._replace(slots=len(maps.values.start) - 1), backend.upload(maps)
            values = backend.empty((worlds, sizes.slots, 1), sizes.dtype)
        numbers = int(symbolic.counts.sum(dtype=np.int64)) * (1 + general)
        require_memory(backend.free_bytes, numbers * worlds * sizes.dtype.itemsize)
        if pivots.start is not None:
            start = backend.empty((worlds, sizes.n), sizes.dtype)
            transfer(start, np.tile(pivots.start, (worlds, 1)))
        schedule = memo.get(Schedule, lambda: build_schedule(symbolic, True, general))
        sizes = sizes._replace(pivoting=pivots.rule)
        parts = self._make_parts(pivots, schedule, sizes, memo)
        runs = (self.verdicts.link(sizes, parts, settles=settles) for settles in (True, False))
        self._layout = Layout(pivots, symbolic, parts, next(runs), next(runs), maps, values, start)

    def _thresholds(self) -> tuple[float, ...]:
        """A batch needs a margin for its other worlds, and float32 has few digits to lose."""
        is_thrifty = self._options.batch is None and self._sizes.dtype == np.float64
        return THRESHOLDS[not is_thrifty :]

    def _has_planned_blocks(self) -> bool:
        return not pivots_itself(self._plan.symbolic, not self.is_symmetric).all()

    def _suits(self, world: int) -> bool:
        """Whether other pivots could do no better."""
        if to_host(self.verdicts.failure)[world] == Failure.NOT_SYMMETRIC:
            return True
        if not self.verdicts.factored()[world] or to_host(self.verdicts.floored)[world]:
            return False
        refined = self._refined_blocks()
        if refined is not None and self._options.batch and not to_host(refined)[world].any():
            return True
        rcond, epsilon = self._conditions()[world], self._options.epsilon
        if not (rcond >= RCOND_EPSILONS * epsilon and self._are_stable()[world]):
            return False
        return rcond >= epsilon**0.5 or self._solves_accurately(world)

    def _solves_accurately(self, world: int) -> bool:
        """Extreme scales can keep refinement from a small error in the caller's own units."""
        worlds, n, _, dtype = self._sizes[:4]
        b, solver = (
            self._backend.empty((worlds, n), dtype),
            functools.partial(self._solve_parts, FULL),
        )
        transfer(b, np.broadcast_to(irregular(n), (worlds, n)))
        call = self.verdicts.call(None, self._refined_blocks(), b, b, 1)
        return not self._refinement.try_out(self._matrix, solver, call)[world]

    def _are_stable(self) -> np.ndarray:
        """By world."""
        sizes, epsilon, factored = self._sizes, self._options.epsilon, self.verdicts.factored()
        if not factored.any():
            return factored
        zeros = self._backend.empty((sizes.worlds, sizes.n), sizes.dtype)
        self._backend.clear(zeros)
        call = self.verdicts.call(None, self._refined_blocks(), zeros, zeros, 1)
        solver = functools.partial(self._solve_parts, FULL)
        with np.errstate(all="ignore"):
            x = irregular(sizes.n) * self._scales()[1]
        errors = self._refinement.backward_errors(self._matrix, solver, x, call)
        most = max(STABLE_SHARE * epsilon**0.5, STABLE_EPSILONS * epsilon)
        allowed = np.clip(self._conditions() / MARGIN, BEST_EPSILONS * epsilon, most)
        return factored & (errors <= allowed)

    def _has_outgrown_pivots(self, sound: bool) -> bool:
        """Whether the one world's new values show that, even before a solve."""
        assert self._reference is not None
        if self._backend.is_recording():
            return False
        if not sound and not self.verdicts.factored()[0]:
            return not self.verdicts.first_with(ASYMMETRY | BAD_ENTRY, None)
        return to_host(self.verdicts.floored)[0] != self._reference.floored

    def _host_matrix(self, values: np.ndarray) -> sp.csr_array:
        start, columns, slots = self._rows[0]
        arrays = values[slots].astype(np.float64), columns.copy(), start.copy()
        return sp.csr_array(arrays, shape=self._plan.pattern.shape)

    # What the factor tells of the matrix.

    def reciprocal_conditions(self) -> Floats:
        def estimate(own: Self) -> Floats:
            return np.where(to_host(own.verdicts.floored) > 0, 0, own._conditions())

        return self._figures(estimate, 1.0)

    def first_conditions(self, stored: Stored) -> Floats | None:
        """Near ε, the norm of the equilibrated matrix counts, which is otherwise taken as 1."""
        if not self._sizes.worlds * self._sizes.n:
            return None
        rcond, least = self._conditions().copy(), self.singular_epsilons * self._options.epsilon
        longest = 2 * lengths(self._rows[0].start).max()
        for world in np.flatnonzero((rcond >= least) & (rcond < least * longest)).tolist():
            A, (left, right) = abs(read_world(stored, stored.dtype, world)), self._scales()
            A = A if stored.pattern.uplo is None else A.maximum(A.T)
            rcond[world] /= (left[world] * (A @ right[world].astype(np.float64))).max()
        # Whoever asks for "sym" may mean a matrix to be singular: see `LDL`.
        rcond[to_host(self.verdicts.floored) > 0] = 0 if self._tuning.widens else np.nan
        return rcond

    def _conditions(self) -> Floats:
        if self._rcond is None:

            def solve(x: Array, operation: int) -> None:
                self._solve_parts(self._own(operation), x, None)

            scales = (1.0, 1.0) if self._matrix.is_scaled else self._scales()
            self._rcond = iterate_inverse(self._backend, self._sizes, solve, *scales)
        return self._rcond

    def _figures(self, figure: Callable[[Self], np.ndarray], if_empty: float) -> np.ndarray:
        """A figure for each world. One that the pivots do not suit is factored by itself for it."""
        if not self._sizes.worlds * self._sizes.n:
            return np.full(self._sizes.worlds, if_empty)
        if self._reference is None:
            self._plan_pivots(None)
        if self._is_reference:
            return figure(self)
        self._rcond = None  # a graph may have been replayed since
        if self._may_replan and not self._are_stable()[0]:
            self._plan_pivots(None)
        figures = figure(self)
        if self._is_reference or (self.is_symmetric and not self._has_planned_blocks()):
            return figures
        assert self._reference is not None
        suited = self._are_stable() & (to_host(self.verdicts.floored) == self._reference.floored)
        for world in np.flatnonzero(~suited & self.verdicts.factored()):
            figures[world] = self._figure_alone(figure, int(world))
        return figures

    def _figure_alone(self, figure: Callable[[Self], np.ndarray], world: int) -> Any:
        return figure(self._alone(self._copy_values(world)))[0]

    def _alone(self, values: Array) -> Self:
        options = self._options._replace(batch=None, raises=True)
        alone = type(self)(self._plan, options, self._tuning, None)
        alone._take_slots_of(self)
        alone._plan_pivots(values)
        return alone

    def _take_slots_of(self, other: Self) -> None:
        """Get ready for any values that the other is ready for."""

    # Copies.

    def dump(self) -> Any:
        pivots = self._layout and self._layout.pivots
        return pivots, self._filled(), self._reference, self._is_reference, super().dump()

    def load(self, dumped: Any) -> None:
        pivots, _, self._reference, self._is_reference, contents = dumped
        if pivots is not None:
            self._lay_out(pivots)
        super().load(contents)
