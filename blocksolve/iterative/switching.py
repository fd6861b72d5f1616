"""When a system gives up on a quantized matrix, and goes on with the exact one."""

import math
from typing import TYPE_CHECKING, NamedTuple

from blocksolve.iterative.symbols import Scalar, maximum, sqrt, where

if TYPE_CHECKING:
    from blocksolve.iterative.control import Control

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
# those allowed, it is quicker to start over. So it is if the residual has grown by 1/√ε.
DEEP_FALL, FEW_ITERATIONS = 0.2, 50


class Pace(NamedTuple):
    """How often a method stops to correct a quantized matrix."""

    drop: float  # the fall of the residual that it aims for
    patience: float  # the iterations after which it is checked all the same
    drift_when_slow: float  # see DRIFT_AT_GOAL; 0 if a slow system must switch


class Switch:
    """Watches the systems of a `Control` that still iterate on the quantized matrix."""

    def __init__(self, control: "Control", pace: Pace) -> None:
        self._control, self._pace, script = control, pace, control.script
        self._origin = script.vector()
        self._initial, self._since = script.scalars(2)  # since: iterations from the last checkpoint
        self._fell = script.scalar()  # whether the estimate has been under DEEP_FALL

    def start(self, true: Scalar, gate: Scalar) -> None:
        c = self._control
        c.script.assign(self._origin, c.x, gate)
        self._initial.set(true)
        self._since.set(0)
        self._fell.set(0)

    def watch(self, stepped: Scalar) -> Scalar:
        """Whether a system is so slow that it is due for a checkpoint short of its goal."""
        c = self._control
        self._since.set(self._since + stepped)
        self._fell.set(1, only=c.estimate < DEEP_FALL * self._initial)
        slow = ~(self._since < self._pace.patience) | (c.estimate > GROWTH * c.true)
        return slow & ~c.exact

    def consider(self, before: Scalar, reached: Scalar, cycled: bool) -> None:
        """At a checkpoint, switch the systems whose estimate has not been faithful."""
        c, true = self._control, self._control.true
        drift = sqrt(abs(true * true - c.estimate * c.estimate))
        slow = maximum(self._pace.drift_when_slow * true, CYCLE_DRIFT * cycled * before)
        faithful = drift < where(reached, DRIFT_AT_GOAL * before, slow)
        spent = c.iterations > c.n + SPARE_ITERATIONS
        switches = c.due & ~c.exact & (c.broke | ~faithful | spent)
        c.exact.set(1, only=switches)
        self._since.set(0, only=c.due)

        early = (c.iterations <= FEW_ITERATIONS) & (4 * c.iterations <= c.allowed)
        ruined = ~(true * math.sqrt(c.setting.epsilon) < self._initial)
        misled = switches & ((early & self._fell) | ruined) & ~c.tests.passed()
        with c.script.when(misled):
            c.script.assign(c.x, self._origin, misled)
            c.measure(misled)
        if c.fallback is not None:
            c.fallback.estimate.set(self._initial, only=switches)
