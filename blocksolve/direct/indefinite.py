"""The factor of a symmetric indefinite matrix.

No rows are exchanged, so the plan serves every matrix of its pattern. Instead the matrix is
equilibrated, tiny pivots are perturbed, and each solution is refined against the true matrix until
its backward error is known to be small.
"""

from collections.abc import Callable

import numpy as np

from blocksolve._runtime.memory import require_memory
from blocksolve.analysis.storage.rows import Rows, symmetric_rows
from blocksolve.backends import to_host, transfer
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import Call, Profile
from blocksolve.backends.protocols.refining import NORMS, Balanced, Systems
from blocksolve.direct.diagnosis import require_accuracy
from blocksolve.direct.numeric import Numeric
from blocksolve.direct.options import Options
from blocksolve.direct.plan import Plan
from blocksolve.matrix.input.arrays import BOOL, FLOAT64, INT32
from blocksolve.matrix.input.staging import Buffers

# Ruiz's passes, after the scaling to a unit diagonal. Each takes the square root of what is left of
# the imbalance. The number is even, so that the last pass writes the array that the first did.
EQUILIBRATION_PASSES = 4


class Indefinite(Numeric):
    def __init__(self, plan: Plan, options: Options, old: Numeric | None = None) -> None:
        backend, dtype, worlds = options.backend, options.dtype, options.worlds
        require_memory(backend.free_bytes, (plan.nnz + 2 * plan._slots) * worlds * dtype.itemsize)
        symbolic = plan._symbolic
        rows = plan._memo.get(
            (Rows, backend), lambda: backend.upload(symmetric_rows(symbolic.lower, symbolic.rows))
        )
        super().__init__(plan, options, old)
        kept, scaled = (backend.empty((worlds, plan._slots), dtype) for _ in range(2))
        self.scales, self._spare = (backend.empty((worlds, self.sizes.n), dtype) for _ in range(2))
        self._matrix = Balanced(rows, kept, scaled, self.scales)
        self._options, self._buffers = options, Buffers(backend)
        backend.clear(kept)  # slots that are never read are still pickled

    @property
    def nbytes(self) -> int:
        held = *self._matrix[1:], self._spare, self._buffers
        return super().nbytes + sum(item.nbytes for item in held)

    def run(
        self, values: Array | None, b: Array, x: Array, columns: int, where: Array | None = None
    ) -> bool:
        sound, failures, block_status = True, self._failures, self._block_status
        if self._parts and values is not None:
            sound = self._factor(Call(values, failures, None, None, 0, block_status, where))
        if self._parts and columns:
            sound = self._solve(
                Call(None, failures, b, x, columns, block_status, where, False, self.rcond)
            )
        return sound

    def profiler(self) -> tuple[Profile, Callable[[], object]]:
        """That of the equilibrated matrix, whose largest entries are 1."""
        profile, fill_as_if_definite = super().profiler()

        def fill() -> None:
            fill_as_if_definite()
            ones = np.ones(profile.pivots.shape, self.sizes.dtype)
            transfer(profile.diagonal, ones)
            transfer(profile.weights, ones)

        return profile, fill

    def _link(self) -> None:
        self._check = self._sequence(self._mirrors, [], None)  # it reads the caller's values
        self._run = self._sequence(None, self._parts, self.status)
        self._settle = self._sequence(None, [], self.status)

    def _contents(self) -> list[Array]:
        return [*super()._contents(), self._matrix.kept, self.scales]

    def _factor(self, call: Call) -> bool:
        kernels, matrix = self.backend.refining, self._matrix
        self._check(call.values, None, None, 0, call.where)
        old, new = self.scales, self._spare
        kernels.rescale(matrix.rows, None, old, self.sizes, call)
        for _ in range(EQUILIBRATION_PASSES):
            kernels.rescale(matrix.rows, old, new, self.sizes, call)
            old, new = new, old
        kernels.balance(matrix, self.sizes, call)
        return self._run(matrix.scaled, None, None, 0, call.where)

    def _solve(self, call: Call) -> bool:
        kernels, matrix, sizes = self.backend.refining, self._matrix, self.sizes
        raises, solves = self._options.raises, 1 + self._options.refine
        if raises:
            self.backend.require_host_access("raise errors", "make the factor with errors='status'")
        systems = self._start(call.columns)
        by_block = call.where is not None and call.where.size > sizes.worlds
        where = call.where if by_block else systems.running
        for done in range(solves + 1):
            kernels.residual(matrix, systems, done == 0, sizes, call)
            kernels.judge(systems, self.status, done == 0, done == solves, sizes, call)
            # Where the host may not look, the remaining steps find nothing to do.
            looks = raises or self.backend.iterative.reads_freely
            if done == solves or (looks and not to_host(systems.running).any()):
                break
            self._run(None, systems.r, systems.r, call.columns, where)
            kernels.correct(matrix, systems, sizes, call)
        kernels.report(systems, self.status, sizes, call)
        sound = self._settle(None, None, None, 0, call.where, False, call.rcond)
        if raises and not sound:
            require_accuracy(self, self._options, call.where)
        kernels.deliver(systems, sizes, call)
        return sound

    def _start(self, columns: int) -> Systems:
        (worlds, n, _, dtype, blocks, _), get = self.sizes, self._buffers.get
        systems = Systems(
            x=get("x", (worlds, n, columns), dtype),
            r=get("r", (worlds, n, columns), dtype),
            norms=get("norms", (worlds, blocks, columns, NORMS), FLOAT64),
            given=get("given", (worlds, blocks, columns), FLOAT64),
            last=get("last", (worlds, blocks, columns), FLOAT64),
            verdict=get("verdict", (worlds, blocks, columns), INT32),
            running=get("running", (worlds,), BOOL),
            spoiled=get("spoiled", (worlds, columns), BOOL),
        )
        for array in systems.x, systems.norms, systems.verdict:
            self.backend.clear(array)
        return systems
