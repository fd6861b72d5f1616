"""The factor of M + Jᵀ D J, by each world's own islands. See `Islander`.

An island that fits M's pattern is summed into it, and left to the parts of M's own Cholesky factor.
So most of a scene costs what M does. The others are dense, in storage that follows a capacity.
"""

from typing import Any

import numpy as np

from blocksolve._runtime.memory import require_memory
from blocksolve.analysis.symbolic.islands import Bodies, find_bodies
from blocksolve.backends import to_host, transfer
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.assembly import Contacts
from blocksolve.backends.protocols.contacts import ROW_MULTIPLE, IslandFactor
from blocksolve.backends.protocols.direct import FULL, LOWER_HALF, TOO_LARGE
from blocksolve.direct.kinds.base import Factorization, Floats, Tuning
from blocksolve.direct.kinds.cholesky import Cholesky
from blocksolve.direct.kinds.condition import iterate_inverse
from blocksolve.direct.kinds.parts import mirrors_on
from blocksolve.direct.options import Options
from blocksolve.direct.plan import PlanData
from blocksolve.matrix.input.arrays import BOOL, INT32
from blocksolve.matrix.reading import Stored


class Islands(Cholesky):
    """Its `values` are M's. `take` must come before each factorization."""

    is_reusable = fuses = False
    singular_epsilons = 4  # its estimate takes the scaled matrix's norm as 1
    _contacts: Contacts | None = None

    def __init__(
        self, plan: PlanData, options: Options, tuning: Tuning, old: Factorization | None
    ) -> None:
        super().__init__(plan, options, tuning, old)
        backend, sizes, symbolic = options.backend, self._sizes, plan.symbolic
        worlds, n, slots, dtype, blocks, _ = sizes

        def upload() -> Bodies:
            return backend.upload(find_bodies(symbolic.lower, symbolic.rows, symbolic.block_of_row))

        self._islander = backend.contacting.islander(
            plan.memo.get((Bodies, backend), upload), sizes
        )
        self._check_mirrors = self.verdicts.link(
            sizes, [], mirrors_on(backend, plan), settles=False
        )
        self._run_fitting = self.verdicts.link(sizes, self._parts, settles=False)
        self._settle = self.verdicts.link(sizes, [])
        by_dof = (backend.empty((worlds, n), kind) for kind in (INT32, INT32, BOOL, dtype, dtype))
        rows, sums = backend.empty((worlds, n, 0), dtype), backend.empty((worlds, slots), dtype)
        masks = (backend.empty((worlds, blocks), BOOL) for _ in range(2))
        self._factor = IslandFactor._make([*by_dof, rows, 0, sums, *masks])
        for array in self._factor[:5]:
            backend.clear(array)

    @property
    def first(self) -> Array:
        return self._factor.first

    @property
    def contents(self) -> list[Array]:
        return [*super().contents, *self._factor[:6]]

    @property
    def nbytes(self) -> int:
        arrays = *self._factor[:6], *self._factor[7:], self._islander
        return super().nbytes + sum(array.nbytes for array in arrays)

    def take(self, contacts: Contacts, max_island: int) -> None:
        self._reserve(max_island)
        self._contacts = contacts

    def run(
        self,
        values: Array | None,
        b: Array,
        x: Array,
        columns: int,
        where: Array | None = None,
        operation: int = FULL,
    ) -> bool:
        sound = True
        if self._parts and values is not None:
            while not (sound := self._factor_islands(values, where)) and self._must_grow():
                self._reserve(2 * self._factor.capacity)
            self._contacts = None  # a factor is a snapshot, and keeps none of the caller's arrays
        if self._parts and columns and operation >= LOWER_HALF:
            self._solve(b, x, columns, where, operation, 0.0)
        elif self._parts and columns:
            sound = self._solve(b, x, columns, where, FULL, self._least_rcond)
        return sound

    def log_determinants(self) -> Floats:
        if not self._parts:
            return np.zeros(self._sizes.worlds)
        is_dense, dense = to_host(self._factor.is_dense), to_host(self._factor.pivots)
        with np.errstate(all="ignore"):
            pivots = np.where(is_dense, dense, to_host(self._parts.profile().pivots))
            return np.log(pivots, dtype=np.float64).sum(axis=1)

    def reciprocal_conditions(self) -> Floats:
        """With the diagonal scaled to ones."""
        if not self._parts:
            return np.ones(self._sizes.worlds)

        def solve(x: Array, _: int) -> None:
            self._solve(x, x, 1, None, FULL, 0.0)

        with np.errstate(all="ignore"):
            scales = 1 / np.sqrt(to_host(self._factor.diagonal), dtype=np.float64)
        return iterate_inverse(self._options.backend, self._sizes, solve, scales, scales)

    def first_conditions(self, stored: Stored) -> Floats:
        return self.reciprocal_conditions()

    def dump(self) -> Any:
        return self._factor.capacity, super().dump()

    def load(self, dumped: Any) -> None:
        self._reserve(dumped[0])
        super().load(dumped[1])

    def _factor_islands(self, values: Array, where: Array | None) -> bool:
        assert self._contacts is not None
        factor = self._factor
        self._islander.factor(self._contacts, factor, self.verdicts.call(values, where))
        self._check_mirrors(values, None, None, 0, factor.chosen)
        self._run_fitting(factor.sums, None, None, 0, factor.fitting)
        return self._settle(factor.sums, None, None, 0, factor.chosen)

    def _solve(
        self, b: Array, x: Array, columns: int, where: Array | None, operation: int, rcond: float
    ) -> bool:
        factor, call = self._factor, self.verdicts.call(None, where, b, x, columns)
        self._islander.solve(factor, call._replace(operation=operation, rcond=rcond))
        self._run_fitting(None, b, x, columns, factor.fitting, operation, rcond)
        return self._settle(None, b, x, columns, factor.chosen, operation, rcond)

    def _must_grow(self) -> bool:
        return self._options.raises and self.verdicts.first_with(TOO_LARGE, None) is not None

    def _reserve(self, capacity: int) -> None:
        """The rows that are there stay, for the islands that a mask leaves out."""
        (worlds, n, _, dtype), backend, old = self._sizes[:4], self._options.backend, self._factor
        if (capacity := min(capacity, n)) <= old.capacity:
            return
        backend.require_host_access(
            "make room for islands", "factor this matrix before the capture"
        )
        shape = worlds, n, -(-capacity // ROW_MULTIPLE) * ROW_MULTIPLE
        needed = worlds * n * shape[2] * dtype.itemsize
        require_memory(backend.free_bytes, needed, "the islands' factor", "a smaller max_island")
        rows = backend.empty(shape, dtype)
        if old.capacity:
            transfer(
                rows, np.pad(to_host(old.rows), [(0, 0), (0, 0), (0, shape[2] - old.rows.shape[2])])
            )
        self.expire_handles()
        self._factor = old._replace(rows=rows, capacity=capacity)
