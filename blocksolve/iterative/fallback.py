"""A good iterate to go back to, if the residual runs away.

No definite matrix that is regular to working precision lets a residual grow by 1/√ε. A singular one
does, once the part of `b` that it cannot reach is all that is left.
"""

import math

from blocksolve.iterative.script import Script
from blocksolve.iterative.symbols import Scalar, Vector, maximum, where


class Fallback:
    """Keeps `x` each time the estimate has halved."""

    def __init__(self, script: Script, x: Vector, epsilon: float) -> None:
        self._script, self._x, self._kept, self._epsilon = script, x, script.vector(), epsilon
        self.estimate, self._initial = script.scalars(2)  # the residual to halve, and the first
        self._diverged = script.scalar()

    def start(self, true: Scalar, gate: Scalar) -> None:
        self._script.assign(self._kept, self._x, gate)
        self.estimate.set(true)
        self._initial.set(true)
        self._diverged.set(0)

    def would_keep(self, residual: Scalar) -> Scalar:
        return residual < 0.5 * self.estimate

    def watch(self, estimate: Scalar, stepped: Scalar, true: Scalar | None) -> Scalar:
        """Whether the residual has run away since `x` was kept. `true` is 0 where it is unknown.

        Before it has first halved, going back would end the solve. So then it may grow by 1/ε²,
        past the early peaks that bad scaling brings, unless the estimate has lost touch with it.
        """
        residual = estimate if true is None else maximum(estimate, true)
        halved = stepped & self.would_keep(residual)
        with self._script.when(halved):
            self._script.assign(self._kept, self._x, halved)
        self.estimate.set(residual, only=halved)
        root, strict = math.sqrt(self._epsilon), self.estimate < self._initial
        if true is not None:
            strict = strict | (true * root > estimate)
        share = where(strict, root, self._epsilon**2)
        self._diverged.set(stepped & (residual * share > self.estimate))
        return self._diverged

    def restore(self) -> Scalar:
        """Go back in the systems that have diverged, and say which they are."""
        diverged = self._diverged + 0
        self._diverged.set(0)
        with self._script.when(diverged):
            self._script.assign(self._x, self._kept, diverged)
        return diverged
