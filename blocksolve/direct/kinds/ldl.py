"""`assume_a="sym"`: the factor of a symmetric indefinite matrix.

No rows are exchanged, so the plan serves every matrix of its pattern. Instead the matrix is
equilibrated, tiny pivots are perturbed, and each solution is refined against the true matrix until
its backward error is known to be small.
"""

import math
from collections.abc import Callable
from typing import Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from blocksolve._runtime.memory import require_memory
from blocksolve.analysis.storage.rows import Rows, symmetric_rows
from blocksolve.backends import to_host, transfer
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import FULL, INACCURACY, Call, Pivoting, Profile
from blocksolve.backends.protocols.refining import NORMS, Balanced, Systems
from blocksolve.direct.kinds.base import Floats, Tuning
from blocksolve.direct.kinds.symmetric import Symmetric
from blocksolve.direct.options import Options
from blocksolve.direct.plan import PlanData
from blocksolve.direct.verdicts import name_block, or_float64
from blocksolve.errors import SingularMatrixError
from blocksolve.matrix.input.arrays import BOOL, FLOAT64, INT32
from blocksolve.matrix.input.staging import Buffers

# Ruiz's passes, after the scaling to a unit diagonal. Each takes the square root of what is left of
# the imbalance. The number is even, so that the last pass writes the array that the first did.
EQUILIBRATION_PASSES = 4


class LDL(Symmetric):
    fuses, error_type = False, SingularMatrixError

    def __init__(self, plan: PlanData, options: Options, tuning: Tuning, old: Self | None) -> None:
        backend, dtype, worlds = options.backend, options.dtype, options.worlds
        require_memory(backend.free_bytes, (plan.nnz + 2 * plan.slots) * worlds * dtype.itemsize)
        symbolic = plan.symbolic
        rows = plan.memo.get(
            (Rows, backend), lambda: backend.upload(symmetric_rows(symbolic.lower, symbolic.rows))
        )
        least = float(dtype.type(math.sqrt(options.epsilon)))
        self._lay_out(plan, options, Pivoting(0.0, least, has_signs=True), old)
        self._check_mirrors = self._link(self._mirrors, [], None)  # it reads the caller's values
        self._run = self._link(None, self.parts, self.verdicts.status)
        self._settle = self._link(None, [], self.verdicts.status)

        kept, scaled = (backend.empty((worlds, plan.slots), dtype) for _ in range(2))
        scales, self._next_scales = (
            backend.empty((worlds, self._sizes.n), dtype) for _ in range(2)
        )
        self._matrix = Balanced(rows, kept, scaled, scales)
        self._refine, self._buffers = tuning.refine, Buffers(backend)
        backend.clear(kept)  # slots that are never read are still pickled

    @property
    def contents(self) -> list[Array]:
        return [*super().contents, self._matrix.kept, self._matrix.scales]

    @property
    def nbytes(self) -> int:
        held = *self._matrix[1:], self._next_scales, self._buffers
        return super().nbytes + sum(item.nbytes for item in held)

    def run(
        self, values: Array | None, b: Array, x: Array, columns: int, where: Array | None = None
    ) -> bool:
        sound, failures, blocks = True, self.verdicts.failures, self.verdicts.block_status
        if self.parts and values is not None:
            sound = self._factor(Call(values, failures, None, None, 0, blocks, where))
        if self.parts and columns:
            call = Call(None, failures, b, x, columns, blocks, where, FULL, self._least_rcond)
            sound = self._solve(call)
        return sound

    def split_schur(self, Jt: Array, mixed: Array) -> tuple[Array, Array, bool]:
        """Jᵀ and A⁻¹ Jᵀ, since only a whole solve can be refined."""
        solved = self._buffers.get("schur", Jt.shape, Jt.dtype)
        return Jt, solved, self.run(None, Jt, solved, Jt.shape[-1])

    def log_determinants(self) -> Floats:
        profile = self._profile()
        of_scales = self._summarize(profile._replace(pivots=self._matrix.scales)).logdet
        return self._summarize(profile).logdet - 2 * of_scales

    def negative_eigenvalues(self) -> NDArray[np.int64]:
        return self._summarize(self._profile()).negatives.astype(np.int64)

    def explain_pivot(self, A: scipy.sparse.csr_array, row: int, where: str) -> str:
        remedy = f"try another ordering{or_float64(A.dtype)}"
        return f"the pivot of row {row}{where} overflowed; {remedy}"

    def _profiler(self) -> tuple[Profile, Callable[[], object]]:
        """That of the equilibrated matrix, whose diagonal and norm are taken as 1."""
        profile, fill_as_if_definite = super()._profiler()

        def fill() -> None:
            fill_as_if_definite()
            ones = np.ones(profile.pivots.shape, profile.pivots.dtype)
            transfer(profile.diagonal, ones)
            transfer(profile.weights, ones)

        return profile, fill

    def _factor(self, call: Call) -> bool:
        kernels, matrix, sizes = self._backend.refining, self._matrix, self._sizes
        self._check_mirrors(call.values, None, None, 0, call.where)
        old, new = matrix.scales, self._next_scales
        kernels.rescale(matrix.rows, None, old, sizes, call)
        for _ in range(EQUILIBRATION_PASSES):
            kernels.rescale(matrix.rows, old, new, sizes, call)
            old, new = new, old
        kernels.balance(matrix, sizes, call)
        return self._run(matrix.scaled, None, None, 0, call.where)

    def _solve(self, call: Call) -> bool:
        kernels, matrix, sizes = self._backend.refining, self._matrix, self._sizes
        raises, status, solves = self._options.raises, self.verdicts.status, 1 + self._refine
        self._options.require_host_to_raise()
        systems = self._start(call.columns)
        by_block = call.where is not None and call.where.size > sizes.worlds
        where = call.where if by_block else systems.running
        # Where the host may not look, the remaining steps find nothing to do.
        looks = raises or self._backend.iterative.reads_freely
        for done in range(solves + 1):
            kernels.residual(matrix, systems, done == 0, sizes, call)
            kernels.judge(systems, status, done == 0, done == solves, sizes, call)
            if done == solves or (looks and not to_host(systems.running).any()):
                break
            self._run(None, systems.r, systems.r, call.columns, where)
            kernels.correct(matrix, systems, sizes, call)
        kernels.report(systems, status, sizes, call)
        sound = self._settle(None, None, None, 0, call.where, FULL, call.rcond)
        if raises and not sound:
            self._require_accuracy(call.where)
        kernels.deliver(systems, sizes, call)
        return sound

    def _start(self, columns: int) -> Systems:
        (worlds, n, _, dtype, blocks, _), get = self._sizes, self._buffers.get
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
            self._backend.clear(array)
        return systems

    def _require_accuracy(self, mask: Array | None) -> None:
        if place := self.verdicts.first_with(INACCURACY, mask):
            batch, dtype = self._options.batch, self._options.dtype
            raise SingularMatrixError(
                f"the system has no accurate solution{name_block(batch, *place)}, within refine="
                f"{self._refine} steps. Look for constraints that contradict each other; if the "
                f"matrix is only ill-conditioned, try a larger refine{or_float64(dtype)}",
                world=None if batch is None else place[0],
            )
