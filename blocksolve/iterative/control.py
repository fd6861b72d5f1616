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
from blocksolve.iterative.result import Reason
from blocksolve.iterative.trace.recorder import (
    ZERO,
    Recorder,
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

# See `_NullSpace.make_consistent`.
ROUNDING_LEFT = 0.01

# A quantized matrix is abandoned when the estimate has drifted from the truth by too much: at a
# goal, by this share of the residual at the last checkpoint.
DRIFT_AT_GOAL = 0.2
# Short of a goal, it is the pace's share of the present residual. A restart cycle may also drift
# as far as rounding to int8 takes it, which is this share of the residual that it started from.
CYCLE_DRIFT = 0.02
# However small the drift has been, a quantized system is corrected after a fall by this factor.
DEEPEST_DROP = 1e-3
# A quantized system whose estimate grows by this factor is checked at once.
MOST_RISE = 100
# Exact methods end in about n iterations, and corrected ones do not: they get this many more.
EXTRA_ITERATIONS = 30
# A residual that falls quickly by DEEP_FALL shows a b with little in the slowest modes, which the
# quantization's error then fills. So if the switch comes within FEW_ITERATIONS, and a quarter of
# those allowed, it is quicker to start over. So it is if the residual has grown by 1/√ε.
DEEP_FALL, FEW_ITERATIONS = 0.2, 20

Products = Literal["exact", "quantized", "both"]
Guess = Literal["zero", "given", "Mb"]


class Pace(NamedTuple):
    """How often a method stops to correct a quantized matrix."""

    drop: float  # the first fall of the residual that it aims for, and the least
    margin: float  # later it aims to stop this many times above the drift that it has seen
    patience: float  # the iterations that it may take to fall by `drop`
    drift_when_slow: float  # see DRIFT_AT_GOAL; 0 if a slow system must switch


class Setting(NamedTuple):
    """What a recording depends on."""

    epsilon: float
    products: Products
    preconditioners: int  # 2 if systems on the exact matrix have their own
    foreign: bool  # whether `A` is the caller's operator, which can only multiply
    restart: int
    nullity: int  # the vectors of the null space

    @property
    def switches(self) -> bool:
        return self.products == "both"


class Control:
    """Records what all methods do, and names the state that they keep for each system."""

    def __init__(self, recorder: Recorder, setting: Setting, pace: Pace) -> None:
        self.recorder, self.setting = recorder, setting
        self.b, self.x, self.r = (recorder.vector() for _ in range(3))
        self.null = _NullSpace(recorder, setting.nullity)
        self._product = recorder.vector() if setting.foreign else None
        # `gmres` needs no good iterate to fall back on: its residual cannot grow.
        self.fallback = None if setting.restart else _Fallback(recorder, self.x, setting.epsilon)
        self._switch = _Switch(self, pace) if setting.switches else None
        # An operator rounds its product to float32 itself, which hides a residual of this size.
        rounds = setting.foreign and setting.epsilon > sys.float_info.epsilon
        hidden = setting.epsilon if rounds else 0
        self.tests = Tests(recorder, setting.epsilon, hidden, evens=setting.restart > 0)
        self.scale, self.target = self.tests.scale, self.tests.target
        self.n, self.allowed, self.goal = recorder.scalars(3)  # allowed: iterations
        # Flags: unfinished; just past a checkpoint; on the exact matrix; in need of a checkpoint.
        self.active, self.fresh, self.exact, self.due = recorder.scalars(4)
        self.broke, self.fatal = recorder.scalars(2)  # the recurrence failed; and at its first step
        self.true, (self.estimate, self.best) = self.tests.weighted, recorder.scalars(2)
        # What a system waits for: 1 for an iteration, -1 for a checkpoint, or 0 for nothing.
        self.stalls, self._turns, self.pending = recorder.scalars(3)
        self.iterations, self.exact_iterations, self.reason = recorder.scalars(3)
        self.info, self.converged, self.residual = recorder.scalars(3)

    def multiply(self, source: Vector, target: Vector, gate: Scalar) -> None:
        """The product with the matrix that each system is iterating on."""
        if self.setting.switches:
            self._apply_either("quantized", "exact", source, target, gate)
        else:
            self.recorder.apply("exact", source, target, gate)

    def precondition(self, source: Vector, gate: Scalar, target: Vector | None = None) -> Vector:
        """`source` first loses the part that no product can reach. `M` might magnify it."""
        self.null.project_residual(source, gate)
        if not self.setting.preconditioners:
            return source
        target = self.recorder.vector() if target is None else target
        if self.setting.preconditioners == 2:
            self._apply_either("preconditioner", "exact preconditioner", source, target, gate)
        else:
            self.recorder.apply("preconditioner", source, target, gate)
        self.null.project(target, gate)
        return target

    def dot(self, gate: Scalar, *pairs: tuple[Vector, Vector]) -> list[Scalar]:
        """Inner products of vectors like the residual, with their rows weighted."""
        return self.recorder.dot(gate, *((u, v, self.tests.weighting) for u, v in pairs))

    def length(self, r: Vector, gate: Scalar) -> Scalar:
        return sqrt(self.dot(gate, (r, r))[0])

    def move(self, direction: Vector, gate: Scalar) -> None:
        """Add a combination of vectors, which are in the residual's scale, to `x`."""
        self.recorder.assign(self.x, self.x + (1 / self.scale) * direction, gate)

    def start(self, guess: Guess) -> None:
        recorder, everyone = self.recorder, self.active
        everyone.set(1)
        if not self.setting.switches:  # or else the driver has chosen
            self.exact.set(1)
        self.null.make_consistent(self.b)
        size = self.tests.start(self.b, self.r, everyone)
        if guess == "Mb":
            recorder.assign(self.x, self.precondition(self.b, everyone, self.x), everyone)
        recorder.assign(self.x, ZERO, everyone if guess == "zero" else size <= 0)
        if guess != "zero":
            self.null.project(self.x, everyone)  # and again below, since that may be most of it
            self.measure(size > 0)
        lost = ~is_finite(size)
        with recorder.when(lost):
            recorder.assign(self.x, (size - size) * self.b, lost)  # all NaN
        for state in self.broke, self.fatal, self.stalls, self.iterations, self.exact_iterations:
            state.set(0)
        self._turns.set(0)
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
        self._turns.set(self._turns + gate)
        self.pending.set(where(due, -1, self._turns < self.allowed), only=gate)
        if self.fallback is not None:
            self.fallback.keep()

    def checkpoint(self, cycled: bool = False) -> None:
        """Judge the systems that are due. If they have `cycled`, each must have improved."""
        with self.recorder.when(self.due):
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
        self.null.project(self.x, gate)
        self.tests.note(self.true_residual(gate, self.r), gate)

    def true_residual(self, gate: Scalar, r: Vector) -> Lengths:
        """Put it in `r`."""
        scaled = where(gate, self.scale, 0)
        if self._product is None:
            self.recorder.apply("exact", self.x, r, scaled, rhs=self.b)
        else:
            self.recorder.apply("exact", self.x, self._product, scaled)
            self.recorder.assign(r, scaled * (self.b - self._product), scaled)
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
            with self.recorder.when(chosen):
                self.recorder.apply(operator, source, target, chosen)

    def _conclude(self, stagnated: Scalar, target: Scalar, drop: Scalar | float) -> None:
        """Give each due system its reason, and its next goal."""
        due, true = self.due, self.true
        reason = where(stagnated, Reason.STAGNATED, Reason.MAXITER)
        at_limit = true <= 2 * self.setting.epsilon * self.tests.norm
        reason = where(self.fatal, where(at_limit, Reason.STAGNATED, Reason.BREAKDOWN), reason)
        reason = where(self.tests.passed(), Reason.CONVERGED, reason)
        self.reason.set(where(is_finite(true), reason, Reason.NONFINITE), only=due)
        self.active.set(self.reason.equals(Reason.MAXITER), only=due)
        if self._switch is not None:
            drop = where(self.exact, drop, self._switch.drop)
        self.goal.set(maximum(target, true * drop), only=due)
        self.estimate.set(true, only=due)
        self.fresh.set(1, only=due)
        self.pending.set(self.active & (self._turns < self.allowed), only=due)
        due.set(0)


class _NullSpace:
    """An orthonormal basis among each system's vectors. With none, this records nothing."""

    def __init__(self, recorder: Recorder, count: int) -> None:
        self._recorder, self.basis = recorder, [recorder.vector() for _ in range(count)]
        self.two_sided = recorder.scalar()  # whether it is the transpose's null space too

    def project(self, v: Vector, gate: Scalar) -> None:
        """Take it out of `v`."""
        if self.basis:
            parts = self._recorder.dot(gate, *((u, v) for u in self.basis))
            terms = (-part * u for part, u in zip(parts, self.basis, strict=True))
            self._recorder.assign(v, sum(terms, v), gate)

    def project_residual(self, r: Vector, gate: Scalar) -> None:
        if self.basis:
            self.project(r, gate & self.two_sided)

    def make_consistent(self, b: Vector) -> None:
        """Project twice. If the second takes most of what was left, that was all rounding error."""
        if self.basis:
            gate, sizes = self.two_sided, []
            for _ in range(2):
                self.project(b, gate)
                sizes += self._recorder.dot(gate, (b, None))
            self._recorder.assign(b, ZERO, gate & (sizes[1] < ROUNDING_LEFT * sizes[0]))


class _Fallback:
    """Keeps `x` each time the estimate has halved, to go back to if the residual runs away.

    No definite matrix that is regular to working precision lets a residual grow by 1/√ε. A singular
    one does, once the part of `b` that it cannot reach is all that is left.
    """

    def __init__(self, recorder: Recorder, x: Vector, epsilon: float) -> None:
        self._recorder, self._x, self._kept, self._epsilon = recorder, x, recorder.vector(), epsilon
        self.estimate, self._initial = recorder.scalars(2)  # the residual to halve, and the first
        self._halved, self._diverged = recorder.scalars(2)

    def start(self, true: Scalar, gate: Scalar) -> None:
        self._recorder.assign(self._kept, self._x, gate)
        self.estimate.set(true)
        self._initial.set(true)
        self._halved.set(0)
        self._diverged.set(0)

    def would_keep(self, residual: Scalar) -> Scalar:
        return residual < 0.5 * self.estimate

    def watch(self, estimate: Scalar, stepped: Scalar, true: Scalar | None) -> Scalar:
        """Whether the residual has run away since `x` was kept. `true` is 0 where it is unknown.

        Before it has first halved, going back would end the solve. So then it may grow by 1/ε²,
        past the early peaks that bad scaling brings, unless the estimate has lost touch with it.
        """
        residual = estimate if true is None else maximum(estimate, true)
        self._halved.set(stepped & self.would_keep(residual))
        self.estimate.set(residual, only=self._halved)
        root, strict = math.sqrt(self._epsilon), self.estimate < self._initial
        if true is not None:
            strict = strict | (true * root > estimate)
        share = where(strict, root, self._epsilon**2)
        self._diverged.set(stepped & (residual * share > self.estimate))
        return self._diverged

    def keep(self) -> None:
        """After `watch`. It may be repeated until `x` next changes."""
        with self._recorder.when(self._halved):
            self._recorder.assign(self._kept, self._x, self._halved)

    def restore(self) -> Scalar:
        """Go back in the systems that have diverged, and say which they are."""
        diverged = self._diverged + 0
        self._halved.set(0)
        self._diverged.set(0)
        with self._recorder.when(diverged):
            self._recorder.assign(self._x, self._kept, diverged)
        return diverged


class _Switch:
    """Decides when a system gives up on the quantized matrix, and goes on with the exact one."""

    def __init__(self, control: Control, pace: Pace) -> None:
        self._control, self._pace, recorder = control, pace, control.recorder
        self._origin = recorder.vector()
        self._initial, self.drop = recorder.scalars(2)  # drop: to the next goal
        self._mark, self._since = recorder.scalars(2)  # the estimate some iterations ago; how many
        self._fell = recorder.scalar()  # whether the estimate has been under DEEP_FALL

    def start(self, true: Scalar, gate: Scalar) -> None:
        c = self._control
        c.recorder.assign(self._origin, c.x, gate)
        self._initial.set(true)
        self.drop.set(self._pace.drop)
        self._mark.set(true)
        self._since.set(0)
        self._fell.set(0)

    def watch(self, stepped: Scalar) -> Scalar:
        """Whether a system is so slow that it is due for a checkpoint short of its goal."""
        c = self._control
        kept_pace = stepped & (c.estimate <= self._pace.drop * self._mark)
        self._mark.set(c.estimate, only=kept_pace)
        self._since.set(where(kept_pace, 0, self._since + stepped))
        self._fell.set(1, only=c.estimate < DEEP_FALL * self._initial)
        slow = ~(self._since < self._pace.patience) | (c.estimate > MOST_RISE * c.true)
        return slow & ~c.exact

    def consider(self, before: Scalar, reached: Scalar, cycled: bool) -> None:
        """At a checkpoint, switch the systems whose estimate has not been faithful."""
        c, true = self._control, self._control.true
        drift = sqrt(abs(true * true - c.estimate * c.estimate))
        slow = maximum(self._pace.drift_when_slow * true, CYCLE_DRIFT * cycled * before)
        faithful = drift < where(reached, DRIFT_AT_GOAL * before, slow)
        spent = c.iterations > c.n + EXTRA_ITERATIONS
        switches = c.due & ~c.exact & (c.broke | ~faithful | spent)
        c.exact.set(1, only=switches)
        drop = maximum(self._pace.margin * drift / before, DEEPEST_DROP)
        self.drop.set(minimum(drop, self._pace.drop), only=c.due & reached)

        early = (c.iterations <= FEW_ITERATIONS) & (4 * c.iterations <= c.allowed)
        ruined = ~(true * math.sqrt(c.setting.epsilon) < self._initial)
        misled = switches & ((early & self._fell) | ruined) & ~c.tests.passed()
        with c.recorder.when(misled):
            c.recorder.assign(c.x, self._origin, misled)
            c.measure(misled)
        if c.fallback is not None:
            c.fallback.estimate.set(self._initial, only=switches)
