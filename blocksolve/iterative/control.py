"""What all Krylov methods share: when to compute the true residual, and what to conclude from it.

A method iterates until its own estimate of the residual reaches a *goal*. A *checkpoint* then
computes the true residual with the exact matrix, which alone can end a solve. If the solve goes on,
the method continues from that residual. So one mechanism verifies the answer, repairs the drift of
the recurrences, and corrects the error of a quantized matrix.

Residuals are kept multiplied by a power of two that makes `b` about 1, so that their squares
neither overflow nor underflow. `x` is not scaled: what is judged is what is returned.
"""

import math
import sys
from typing import Literal, NamedTuple

from blocksolve.backends.iterative_protocol import Op
from blocksolve.iterative.result import Reason
from blocksolve.iterative.script import (
    ZERO,
    Scalar,
    Script,
    Vector,
    is_finite,
    maximum,
    sqrt,
    where,
)

# If the estimate met the target and the truth did not, the next goal is under the target by this
# factor, so that the same small drift does not fail it again.
MARGIN = 0.5
# Near the limit of the precision, the true residual is checked at each drop by this factor. The
# system has stagnated when STALLS checks in a row have not halved its best residual.
DROP_NEAR_LIMIT, STALLS = 0.03, 3
# A quantized matrix is abandoned when the estimate has drifted from the truth by too much: at a
# goal, by this share of the residual at the last checkpoint.
DRIFT_AT_GOAL = 0.2
# Short of a goal, it is the pace's share of the present residual. A restart cycle may also drift
# as far as rounding to int8 takes it, which is this share of the residual that it started from.
CYCLE_DRIFT = 0.02
# A quantized system whose estimate grows by this factor is checked at once.
GROWTH = 100
# Exact methods end in about n iterations, and corrected ones do not: they get this many more.
SPARE_ITERATIONS = 30
# A residual that falls quickly by DEEP_FALL shows a b with little in the slowest modes, which the
# quantization's error then fills. So if the switch comes within FEW_ITERATIONS, and a quarter of
# those allowed, it is quicker to start over.
DEEP_FALL, FEW_ITERATIONS = 0.2, 50

Products = Literal["exact", "quantized", "both"]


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


class Pace(NamedTuple):
    """How often a method stops to correct a quantized matrix."""

    drop: float  # the fall of the residual that it aims for
    patience: float  # the iterations after which it is checked all the same
    drift_when_slow: float  # see DRIFT_AT_GOAL; 0 if a slow system must switch


class Control:
    """Records the shared steps, and names the state that they keep for each system."""

    def __init__(self, script: Script, setting: Setting, pace: Pace) -> None:
        self.script, self.setting, self._pace = script, setting, pace
        self.b, self.x, self.r = (script.vector() for _ in range(3))
        self._product = script.vector() if setting.foreign else None
        # `gmres` needs no good iterate to fall back on: its residual cannot grow.
        self._kept = None if setting.restart else script.vector()
        self.kept_estimate, self.diverged = self._scalars(2)
        self._origin = script.vector() if setting.switches else None
        self.rtol, self.atol, self.n, self.allowed = self._scalars(4)  # allowed: iterations
        self.scale, self.target, self.goal, self.initial = self._scalars(4)
        self.fell = script.scalar()  # whether the estimate has been under DEEP_FALL
        # Flags: unfinished; just past a checkpoint; on the exact matrix; in need of a checkpoint.
        self.active, self.fresh, self.exact, self.due = self._scalars(4)
        self.broke, self.fatal = self._scalars(2)  # the recurrence failed; and at its first step
        self.norm, self.estimate, self.true, self.best = self._scalars(4)
        self.stalls, self.since = self._scalars(2)  # since: iterations from the last checkpoint
        self.iterations, self.exact_iterations, self.reason = self._scalars(3)
        self.info, self.converged, self.residual = self._scalars(3)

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

    def move(self, direction: Vector, gate: Scalar) -> None:
        """Add a combination of vectors, which are in the residual's scale, to `x`."""
        self.script.assign(self.x, self.x + (1 / self.scale) * direction, gate)

    def start(self, guessed: bool) -> None:
        script, everyone = self.script, self.active
        everyone.set(1)
        (size,) = script.dot(everyone, (self.b, None))
        self.scale.set(script.emit(Op.NORMALIZER, size))
        script.assign(self.r, self.scale * self.b, everyone)
        self.norm.set(sqrt(script.dot(everyone, (self.r, self.r))[0]))
        self.true.set(self.norm)
        script.assign(self.x, ZERO, size <= 0 if guessed else everyone)
        if guessed:
            self.true.set(self._true_residual(size > 0), only=size > 0)
        lost = ~is_finite(size)
        with script.when(lost):
            script.assign(self.x, (size - size) * self.b, lost)  # all NaN
        self.target.set(maximum(self.rtol * self.norm, self.atol * self.scale))
        for state in self.broke, self.fatal, self.stalls, self.iterations, self.exact_iterations:
            state.set(0)
        self.exact.set(not self.setting.switches)
        self.best.set(self.true)
        self.initial.set(self.true)
        self.kept_estimate.set(self.true)
        self.fell.set(0)
        self.diverged.set(0)
        if self._origin is not None:
            script.assign(self._origin, self.x, everyone)
        self.due.set(1)
        self._conclude(~everyone, self.target, self.setting.epsilon)

    def count(self, gate: Scalar, stepped: Scalar, estimate: Scalar) -> None:
        """End an iteration of the systems `gate`. Those that have not `stepped` broke down."""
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
        if self.setting.switches:
            self.since.set(self.since + stepped)
            self.fell.set(1, only=self.estimate < DEEP_FALL * self.initial)
            slow = ~(self.since < self._pace.patience) | (self.estimate > GROWTH * self.true)
            due = due | (slow & ~self.exact)
        self.due.set(due | self._watch_for_divergence(stepped), only=gate)

    def checkpoint(self, monotone: bool = False) -> None:
        """Judge the systems that are due. A `monotone` method must improve at every checkpoint."""
        with self.script.when(self.due):
            before = self.true + 0
            if self._kept is not None:
                with self.script.when(self.diverged):
                    self.script.assign(self.x, self._kept, self.diverged)
            self.true.set(self._true_residual(self.due), only=self.due)
            reached = self.estimate <= self.goal
            at_limit = self.true > 2 * self.estimate  # the recurrence claims what x does not have
            needed = where(
                reached | self.diverged | at_limit,
                0.5,
                1 - math.sqrt(self.setting.epsilon) if monotone else math.inf,
            )
            self.kept_estimate.set(self.true, only=self.due & reached)
            drop = where(reached & self.exact, DROP_NEAR_LIMIT, self.setting.epsilon)
            stalled = self.exact & ~(self.true < needed * self.best)
            self.stalls.set(where(stalled, self.stalls + 1, 0), only=self.due)
            improved = (self.true < self.best) | ~self.exact
            if self.setting.switches:
                self._consider_switching(before, reached, monotone)
            self.best.set(self.true, only=self.due & improved)
            target = where(self.estimate <= self.target, MARGIN * self.target, self.target)
            self.diverged.set(0)
            self._conclude(~(self.stalls < STALLS), target, drop)

    def finish(self) -> None:
        """Judge the systems that ran out of iterations, and fill in the report."""
        self.due.set(self.active & ~self.fresh)
        self.checkpoint()
        self.converged.set(self.reason <= Reason.CONVERGED)
        short = where(self.reason < Reason.BREAKDOWN, maximum(self.iterations, 1), -self.reason)
        self.info.set(where(self.converged, 0, short))
        self.residual.set(where(self.norm <= 0, 0, self.true / self.norm))

    def _watch_for_divergence(self, stepped: Scalar) -> Scalar:
        """Keep `x` each time the estimate has halved, and say if it has since run away.

        No definite matrix that is regular to working precision lets a residual grow by 1/√ε. A
        singular one does, once the part of `b` that it cannot reach is all that is left.
        """
        if self._kept is None:
            return self.diverged
        halved = stepped & (self.estimate < 0.5 * self.kept_estimate)
        with self.script.when(halved):
            self.script.assign(self._kept, self.x, halved)
        self.kept_estimate.set(self.estimate, only=halved)
        grown = self.estimate * math.sqrt(self.setting.epsilon) > self.kept_estimate
        self.diverged.set(stepped & grown & (self.kept_estimate < self.initial))
        return self.diverged

    def _consider_switching(self, before: Scalar, reached: Scalar, monotone: bool) -> None:
        true, iterations = self.true, self.iterations
        drift = sqrt(abs(true * true - self.estimate * self.estimate))
        slow = maximum(self._pace.drift_when_slow * true, CYCLE_DRIFT * monotone * before)
        faithful = drift < where(reached, DRIFT_AT_GOAL * before, slow)
        spent = iterations > self.n + SPARE_ITERATIONS
        switches = self.due & ~self.exact & (self.broke | ~faithful | spent)
        self.exact.set(1, only=switches)

        early = (iterations <= FEW_ITERATIONS) & (4 * iterations <= self.allowed)
        misled = switches & early & self.fell & (true > self.target)
        with self.script.when(misled):
            assert self._origin is not None
            self.script.assign(self.x, self._origin, misled)
            true.set(self._true_residual(misled), only=misled)
        self.kept_estimate.set(self.initial, only=switches)

    def _apply_either(
        self, before: str, after: str, source: Vector, target: Vector, gate: Scalar
    ) -> None:
        """One operator for systems that have switched to the exact matrix, and one for the rest."""
        for operator, chosen in (before, gate & ~self.exact), (after, gate & self.exact):
            with self.script.when(chosen):
                self.script.apply(operator, source, target, chosen)

    def _true_residual(self, gate: Scalar) -> Scalar:
        scaled = where(gate, self.scale, 0)
        if self._product is None:
            self.script.apply("exact", self.x, self.r, scaled, rhs=self.b)
        else:
            self.script.apply("exact", self.x, self._product, scaled)
            self.script.assign(self.r, scaled * (self.b - self._product), scaled)
        true = sqrt(self.script.dot(scaled, (self.r, self.r))[0])
        # An operator rounds its product to float32 itself, which hides a residual of this size.
        rounds = self.setting.foreign and self.setting.epsilon > sys.float_info.epsilon
        return true + self.setting.epsilon * self.norm if rounds else true

    def _conclude(self, stagnated: Scalar, target: Scalar, drop: Scalar | float) -> None:
        """Give each due system its reason, and its next goal."""
        due, true = self.due, self.true
        reason = where(stagnated, Reason.STAGNATED, Reason.MAXITER)
        at_limit = true <= 2 * self.setting.epsilon * self.norm
        reason = where(self.fatal, where(at_limit, Reason.STAGNATED, Reason.BREAKDOWN), reason)
        # The residual was rounded to the vectors' type, so it must pass by more than that.
        reason = where(true * (1 + self.setting.epsilon) <= self.target, Reason.CONVERGED, reason)
        self.reason.set(where(is_finite(true), reason, Reason.NONFINITE), only=due)
        self.active.set(abs(self.reason - Reason.MAXITER) <= 0, only=due)
        self.goal.set(maximum(target, true * where(self.exact, drop, self._pace.drop)), only=due)
        self.estimate.set(true, only=due)
        self.fresh.set(1, only=due)
        self.since.set(0, only=due)
        due.set(0)

    def _scalars(self, count: int) -> list[Scalar]:
        return [self.script.scalar() for _ in range(count)]
