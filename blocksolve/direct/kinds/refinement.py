"""Iterative refinement, which makes a solve with an inexact factor accurate or refuses it.

Each system's verdict stays on the device, and the worlds that are still running are the mask of the
next solve. So a graph or a native handle can record every step, and those after convergence do
nothing.
"""

from collections.abc import Callable

import numpy as np

from blocksolve.backends import to_host, transfer
from blocksolve.backends.cpu.runtime.recording import rejoin, skip_unless
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import FULL, INACCURACY, RCOND_EPSILONS, Call, Sizes
from blocksolve.backends.protocols.refining import NORMS, Balanced, Systems
from blocksolve.direct.kinds.base import Floats
from blocksolve.direct.options import Options
from blocksolve.direct.verdicts import Verdicts
from blocksolve.matrix.input.arrays import BOOL, FLOAT64, INT32
from blocksolve.matrix.input.staging import Buffers

Solver = Callable[[Array, Array | None], None]  # with the factor, in place, under a mask
SCALED_RESIDUAL, SCALED_SIZE = 2, 3  # among the `NORMS`


class Refinement:
    def __init__(self, options: Options, sizes: Sizes, verdicts: Verdicts, steps: int) -> None:
        self._options, self._sizes, self._verdicts, self.steps = options, sizes, verdicts, steps
        self._kernels, self._buffers = options.backend.refining, Buffers(options.backend)
        self._settle, self._rcond = verdicts.link(sizes, []), RCOND_EPSILONS * options.epsilon
        # Where the host may not look, the remaining steps find nothing to do.
        self._looks = options.raises or options.backend.iterative.reads_freely
        self._systems: Systems | None = None

    @property
    def nbytes(self) -> int:
        return self._buffers.nbytes

    def solve(self, matrix: Balanced, solver: Solver, call: Call) -> bool:
        """Judge each system, and return as `Run` does. x is not written before `deliver`."""
        systems = self._iterate(matrix, solver, call)
        self._kernels.report(systems, self._verdicts.status, self._sizes, call)
        return self._settle(None, None, None, 0, call.where, FULL, self._rcond)

    def try_out(self, matrix: Balanced, solver: Solver, call: Call) -> np.ndarray:
        """Which worlds such a solve would refuse. Nothing is reported."""
        verdicts = to_host(self._iterate(matrix, solver, call).verdict)
        return (verdicts & INACCURACY).any(axis=(1, 2))

    def _iterate(self, matrix: Balanced, solver: Solver, call: Call) -> Systems:
        kernels, sizes, status = self._kernels, self._sizes, self._verdicts.status
        systems, solves = self._start(call.columns), 1 + self.steps
        call = call._replace(rcond=self._rcond)
        by_block = call.where is not None and call.where.size > sizes.worlds
        for done in range(solves + 1):
            kernels.residual(matrix, systems, done == 0, sizes, call)
            kernels.judge(systems, status, done == 0, done == solves, sizes, call)
            if done == solves or self.is_idle(systems.running):
                break
            solver(systems.r, call.where if by_block else systems.running)
            kernels.correct(matrix, systems, sizes, call)
        rejoin(systems.running)
        return systems

    def is_idle(self, mask: Array) -> bool:
        """Whether the mask is known to choose nothing. A native handle finds out as it runs."""
        return not skip_unless(mask) and self._looks and not to_host(mask).any()

    def deliver(self, call: Call) -> None:
        self._kernels.deliver(self.make_room(call.columns), self._sizes, call)

    def backward_errors(
        self, matrix: Balanced, solver: Solver, x: np.ndarray, call: Call
    ) -> Floats:
        """The factor's own, by world, on the consistent system whose solution is `x`.

        `call.b` is zero, so one step of refinement leaves only the error in x.
        """
        kernels, sizes, systems = self._kernels, self._sizes, self._start(1)
        transfer(systems.x, x[..., None])
        transfer(systems.running, np.ones(sizes.worlds, BOOL))
        kernels.residual(matrix, systems, False, sizes, call)
        size = np.array(to_host(systems.norms)[..., SCALED_SIZE])
        self._options.backend.clear(systems.norms)
        solver(systems.r, call.where)
        kernels.correct(matrix, systems, sizes, call)
        kernels.residual(matrix, systems, False, sizes, call)
        left = to_host(systems.norms)[..., SCALED_RESIDUAL]
        with np.errstate(all="ignore"):
            return np.where(left == 0, 0, left / size).max(axis=(1, 2))

    def make_room(self, columns: int) -> Systems:
        if self._systems is None or self._systems.x.shape[2] != columns:
            (worlds, n, _, dtype, blocks, _), get = self._sizes, self._buffers.get
            self._systems = Systems(
                x=get("x", (worlds, n, columns), dtype),
                r=get("r", (worlds, n, columns), dtype),
                norms=get("norms", (worlds, blocks, columns, NORMS), FLOAT64),
                given=get("given", (worlds, blocks, columns), FLOAT64),
                last=get("last", (worlds, blocks, columns), FLOAT64),
                verdict=get("verdict", (worlds, blocks, columns), INT32),
                running=get("running", (worlds,), BOOL),
                spoiled=get("spoiled", (worlds, columns), BOOL),
            )
        return self._systems

    def _start(self, columns: int) -> Systems:
        systems = self.make_room(columns)
        for array in systems.x, systems.norms, systems.verdict:
            self._options.backend.clear(array)
        return systems
