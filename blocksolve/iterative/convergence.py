"""The two tests of convergence, and the one weighted norm in which a method aims at both.

A system passes by `rtol` if ‖r‖ ≤ rtol ‖b‖, and also ‖D r‖ ≤ c rtol ‖D b‖, where D divides each row
by its largest entry. Without the second test, a few large rows would be all that the first one saw.

With ρ = ‖b‖ / (c ‖D b‖), the second test is ‖ρ D r‖ ≤ rtol ‖b‖. So both hold once ‖W r‖ ≤ rtol ‖b‖,
where W = max(1, ρ D), which asks at most √2 times too much. Methods measure residuals by W, and
the tests alone judge them. W is 1 if the rows are within a factor of c, and is then never read.

Residuals are kept multiplied by a power of two, and W divided by one, so that ‖W b‖ is about 1 and
W lies evenly about 1. Then neither the large rows nor the small ones leave the range of their type.
"""

from typing import NamedTuple

from blocksolve.backends.protocols.iterative import LARGEST_NORMALIZER, PENALTY_RATIO, Op
from blocksolve.iterative.trace.recorder import (
    Recorder,
    Scalar,
    Vector,
    is_finite,
    maximum,
    minimum,
    sqrt,
    where,
)

# c, unless there is a penalty row. It spares ordinary matrices any more iterations.
SLACK = 100
# A penalty row puts its whole boundary value in D b. If it were eliminated, its neighbour would get
# about a quarter of that. So where such rows are the largest, methods aim up to this much lower,
# and end with the same error.
PENALTY_AIM = 4


class Lengths(NamedTuple):
    """Of a residual r, at one scale."""

    weighted: Scalar  # ‖W r‖
    plain: Scalar  # ‖r‖
    scaled: Scalar  # ‖ρ D r‖, or 0 where the first test is enough


class Tests:
    """Records the verdict on each system's last true residual."""

    def __init__(self, recorder: Recorder, epsilon: float, hidden: float, evens: bool) -> None:
        """A residual of `hidden` times ‖b‖ may have been lost in the product.

        If it `evens` the rows, W is taken up to c times closer to a multiple of D. Restarted GMRES
        stalls on rows that stay c times too heavy, and each cycle's verdict stops it in time.
        """
        self._recorder, self._epsilon, self._hidden, self._evens = recorder, epsilon, hidden, evens
        self.rtol, self.atol, self.scale, self.norm, self.target = recorder.scalars(5)  # norm: ‖b‖
        self.weighted, self.plain, self._scaled = self._last = Lengths(*recorder.scalars(3))
        self.weighting, self._plainly, self._by_rows = (recorder.scalar(2) for _ in range(3))

    def start(self, b: Vector, r: Vector, everyone: Scalar) -> Scalar:
        """Choose the scale and the weights, and make `r` the residual of x = 0. Return Σ|b|."""
        recorder = self._recorder
        self._weigh(1, 1)
        size, scaled_size = recorder.dot(everyone, (b, None), (b, None, self._by_rows))
        heaviest, peak = recorder.extreme(0), recorder.extreme(1)
        penalty = peak * heaviest > PENALTY_RATIO
        slack = where(penalty, 1, SLACK)

        # Sums of magnitudes, which cannot overflow as squares do, give ρ well enough for scaling.
        rough = _finite_or_zero(size / scaled_size / slack)
        floor = minimum(2 * recorder.emit(Op.NORMALIZER, sqrt(rough) * sqrt(heaviest)), 1)
        self.scale.set(minimum(recorder.emit(Op.NORMALIZER, size) / floor, 2.0**LARGEST_NORMALIZER))
        self._weigh(floor, floor * rough)
        recorder.assign(r, self.scale * b, everyone)
        squares = recorder.dot(everyone, (r, r, self._plainly), (r, r, self._by_rows))
        self.norm.set(sqrt(squares[0]))
        factor = _finite_or_zero(floor * rough * (self.norm / (slack * sqrt(squares[1]))))

        self.target.set(maximum(self.rtol * self.norm, self._absolute()))
        binds = (factor * heaviest > floor) & ~(self._absolute() > self.rtol * self.norm)
        self._weigh(floor, where(binds, factor, 0))
        held = penalty & (factor < 2 * peak * floor)  # a larger ρ comes from rows that are larger
        aim = where(held, PENALTY_AIM, slack if self._evens else 1)
        self.weighting.at(1).set(factor * minimum(factor * heaviest / floor, aim), only=binds)
        self.note(Lengths(self.norm, self.norm, where(binds, self.norm / slack, 0)), everyone)
        with recorder.when(binds):
            self.weighted.set(sqrt(recorder.dot(binds, (r, r, self.weighting))[0]), only=binds)
        return size

    def lengths(self, r: Vector, gate: Scalar) -> Lengths:
        ways = self.weighting, self._plainly, self._by_rows
        lengths = [sqrt(square) for square in self._recorder.dot(gate, *((r, r, w) for w in ways))]
        if self._hidden:
            lengths = [length + self._hidden * self.norm for length in lengths]
        return Lengths(*lengths)

    def note(self, lengths: Lengths, gate: Scalar) -> None:
        for last, length in zip(self._last, lengths, strict=True):
            last.set(length, only=gate)

    def passed(self) -> Scalar:
        """The residual was rounded to the vectors' type, so it must pass by more than that."""
        margin = 1 + self._epsilon
        relative = maximum(self.plain, self._scaled) * margin <= self.target
        return relative | (self.plain * margin <= self._absolute())

    def _absolute(self) -> Scalar:
        """`atol`, at the scale of the lengths."""
        return self.atol * (self.scale * self._plainly)

    def _weigh(self, floor: Scalar | float, factor: Scalar | float) -> None:
        """Have the three weightings be max(floor, factor D), floor, and factor D."""
        pairs = (floor, factor), (floor, 0), (0, factor)
        for first, pair in zip((self.weighting, self._plainly, self._by_rows), pairs, strict=True):
            first.set(pair[0])
            first.at(1).set(pair[1])


def _finite_or_zero(a: Scalar) -> Scalar:
    return where(is_finite(a), a, 0)
