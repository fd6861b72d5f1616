"""What all Krylov methods share: when to compute the true residual, and what to conclude from it.

A method iterates until its own estimate of the residual reaches a *goal*. A *checkpoint* then
computes the true residual with the exact matrix, which alone can end a solve. If the solve goes on,
the method continues from that residual. So one mechanism verifies the answer, repairs the drift of
the recurrences, and corrects the error of a quantized matrix.

Residuals are scaled, and their lengths weighted, as `convergence.py` says. `x` is not scaled: what
is judged is what is returned.
"""

import math
import sys
from typing import Literal, NamedTuple

from blocksolve.iterative.convergence import Lengths, Tests
from blocksolve.iterative.fallback import Fallback
from blocksolve.iterative.result import Reason
from blocksolve.iterative.script import Script
from blocksolve.iterative.switching import Pace, Switch
from blocksolve.iterative.symbols import (
    ZERO,
    Scalar,
    Vector,
    is_finite,
    maximum,
    minimum,
    sqrt,
    where,
)

# If the estimate met the target and the truth did not, the next goal is under the target by this
# factor, so that the same small drift does not fail it again.
MARGIN = 0.5
# Near the limit of the precision, the true residual is checked at each drop by this factor. The
# system has stagnated when STALLS checks in a row have not halved its best residual.
DROP_NEAR_LIMIT, STALLS = 0.03, 3

Products = Literal["exact", "quantized", "both"]
Guess = Literal["zero", "given", "Mb"]


class Setting(NamedTuple):
    """What a recording depends on."""

    epsilon: float
    products: Products
    preconditioners: int  # 2 if systems on the exact matrix have their own
    foreign: bool  # whether `A` is the caller's operator, which can only multiply
    restart: int

    @property
    def switches(self) -> bool:
        return self.products == "both"


class Control:
    """Records the shared steps, and names the state that they keep for each system."""

    def __init__(self, script: Script, setting: Setting, pace: Pace) -> None:
        self.script, self.setting, self._pace = script, setting, pace
        self.b, self.x, self.r = (script.vector() for _ in range(3))
        self._product = script.vector() if setting.foreign else None
        # `gmres` needs no good iterate to fall back on: its residual cannot grow.
        self.fallback = None if setting.restart else Fallback(script, self.x, setting.epsilon)
        self._switch = Switch(self, pace) if setting.switches else None
        # An operator rounds its product to float32 itself, which hides a residual of this size.
        rounds = setting.foreign and setting.epsilon > sys.float_info.epsilon
        hidden = setting.epsilon if rounds else 0
        self.tests = Tests(script, setting.epsilon, hidden, evens=setting.restart > 0)
        self.scale, self.target = self.tests.scale, self.tests.target
        self.n, self.allowed, self.goal = script.scalars(3)  # allowed: iterations
        # Flags: unfinished; just past a checkpoint; on the exact matrix; in need of a checkpoint.
        self.active, self.fresh, self.exact, self.due = script.scalars(4)
        self.broke, self.fatal = script.scalars(2)  # the recurrence failed; and at its first step
        self.true, (self.estimate, self.best) = self.tests.weighted, script.scalars(2)
        self.stalls = script.scalar()
        self.iterations, self.exact_iterations, self.reason = script.scalars(3)
        self.info, self.converged, self.residual = script.scalars(3)

    def multiply(self, source: Vector, target: Vector, gate: Scalar) -> None:
        """The product with the matrix that each system is iterating on."""
        if self.setting.switches:
            self._apply_either("quantized", "exact", source, target, gate)
        else:
            self.script.apply("exact", source, target, gate)

    def precondition(self, source: Vector, gate: Scalar, target: Vector | None = None) -> Vector:
        if not self.setting.preconditioners:
            return source
        target = self.script.vector() if target is None else target
        if self.setting.preconditioners == 2:
            self._apply_either("preconditioner", "exact preconditioner", source, target, gate)
        else:
            self.script.apply("preconditioner", source, target, gate)
        return target

    def dot(self, gate: Scalar, *pairs: tuple[Vector, Vector]) -> list[Scalar]:
        """Inner products of vectors like the residual, with their rows weighted."""
        return self.script.dot(gate, *((u, v, self.tests.weighting) for u, v in pairs))

    def length(self, r: Vector, gate: Scalar) -> Scalar:
        return sqrt(self.dot(gate, (r, r))[0])

    def move(self, direction: Vector, gate: Scalar) -> None:
        """Add a combination of vectors, which are in the residual's scale, to `x`."""
        self.script.assign(self.x, self.x + (1 / self.scale) * direction, gate)

    def start(self, guess: Guess) -> None:
        script, everyone = self.script, self.active
        everyone.set(1)
        self.exact.set(not self.setting.switches)
        size = self.tests.start(self.b, self.r, everyone)
        if guess == "Mb":
            script.assign(self.x, self.precondition(self.b, everyone, self.x), everyone)
        script.assign(self.x, ZERO, everyone if guess == "zero" else size <= 0)
        if guess != "zero":
            self.measure(size > 0)
        lost = ~is_finite(size)
        with script.when(lost):
            script.assign(self.x, (size - size) * self.b, lost)  # all NaN
        for state in self.broke, self.fatal, self.stalls, self.iterations, self.exact_iterations:
            state.set(0)
        self.best.set(self.true)
        for watcher in self.fallback, self._switch:
            if watcher is not None:
                watcher.start(self.true, everyone)
        self.due.set(1)
        self._conclude(~everyone, self.target, self.setting.epsilon)

    def count(
        self, gate: Scalar, stepped: Scalar, estimate: Scalar, true: Scalar | None = None
    ) -> None:
        """End an iteration of the systems `gate`. Those that have not `stepped` broke down.

        A method that doubts its estimate also gives the `true` residual, and otherwise 0 for it.
        """
        stepped = gate & stepped
        self.iterations.set(self.iterations + stepped)
        if self.setting.products != "quantized":
            self.exact_iterations.set(self.exact_iterations + (stepped & self.exact))
        self.estimate.set(estimate, only=stepped)
        broke = gate & ~stepped
        self.broke.set(broke, only=gate)
        self.fatal.set(broke & self.fresh & self.exact, only=gate)
        self.fresh.set(0, only=gate)
        due = broke | ~(self.estimate > self.goal) | ~is_finite(self.estimate)
        if self._switch is not None:
            due = due | self._switch.watch(stepped)
        if self.fallback is not None:
            due = due | self.fallback.watch(self.estimate, stepped, true)
        self.due.set(due, only=gate)

    def checkpoint(self, cycled: bool = False) -> None:
        """Judge the systems that are due. If they have `cycled`, each must have improved."""
        with self.script.when(self.due):
            before, reached = self.true + 0, self.estimate <= self.goal
            diverged = self.due * 0 if self.fallback is None else self.fallback.restore()
            self.measure(self.due)
            self._count_stalls(before, reached, diverged, cycled)
            if self.fallback is not None:
                self.fallback.estimate.set(minimum(self.true, self.best), only=self.due & reached)
            drop = where(reached & self.exact, DROP_NEAR_LIMIT, self.setting.epsilon)
            improved = (self.true < self.best) | ~self.exact
            if self._switch is not None:
                self._switch.consider(before, reached, cycled)
            self.best.set(self.true, only=self.due & improved)
            target = where(self.estimate <= self.target, MARGIN * self.target, self.target)
            self._conclude(~(self.stalls < STALLS), target, drop)

    def finish(self) -> None:
        """Judge the systems that ran out of iterations, and fill in the report."""
        self.due.set(self.active & ~self.fresh)
        self.checkpoint()
        self.converged.set(self.reason <= Reason.CONVERGED)
        short = where(self.reason < Reason.BREAKDOWN, maximum(self.iterations, 1), -self.reason)
        self.info.set(where(self.converged, 0, short))
        self.residual.set(where(self.tests.norm <= 0, 0, self.tests.plain / self.tests.norm))

    def measure(self, gate: Scalar) -> None:
        """Replace the method's residual by the true one, and note its lengths for the verdict."""
        self.tests.note(self.true_residual(gate, self.r), gate)

    def true_residual(self, gate: Scalar, r: Vector) -> Lengths:
        """Put it in `r`."""
        scaled = where(gate, self.scale, 0)
        if self._product is None:
            self.script.apply("exact", self.x, r, scaled, rhs=self.b)
        else:
            self.script.apply("exact", self.x, self._product, scaled)
            self.script.assign(r, scaled * (self.b - self._product), scaled)
        return self.tests.lengths(r, scaled)

    def _count_stalls(
        self, before: Scalar, reached: Scalar, diverged: Scalar, cycled: bool
    ) -> None:
        at_limit = self.true > 2 * self.estimate  # the recurrence claims what x does not have
        otherwise = 1 - math.sqrt(self.setting.epsilon) if cycled else math.inf
        needed = where(reached | diverged | at_limit, 0.5, otherwise)
        stalled = self.exact & ~(self.true < needed * self.best)
        # Back where it last started, a system would only do the same again.
        repeats = diverged & self.true.equals(before)
        self.stalls.set(where(stalled, where(repeats, STALLS, self.stalls + 1), 0), only=self.due)

    def _apply_either(
        self, before: str, after: str, source: Vector, target: Vector, gate: Scalar
    ) -> None:
        """One operator for systems that have switched to the exact matrix, and one for the rest."""
        for operator, chosen in (before, gate & ~self.exact), (after, gate & self.exact):
            with self.script.when(chosen):
                self.script.apply(operator, source, target, chosen)

    def _conclude(self, stagnated: Scalar, target: Scalar, drop: Scalar | float) -> None:
        """Give each due system its reason, and its next goal."""
        due, true = self.due, self.true
        reason = where(stagnated, Reason.STAGNATED, Reason.MAXITER)
        at_limit = true <= 2 * self.setting.epsilon * self.tests.norm
        reason = where(self.fatal, where(at_limit, Reason.STAGNATED, Reason.BREAKDOWN), reason)
        reason = where(self.tests.passed(), Reason.CONVERGED, reason)
        self.reason.set(where(is_finite(true), reason, Reason.NONFINITE), only=due)
        self.active.set(self.reason.equals(Reason.MAXITER), only=due)
        self.goal.set(maximum(target, true * where(self.exact, drop, self._pace.drop)), only=due)
        self.estimate.set(true, only=due)
        self.fresh.set(1, only=due)
        due.set(0)
