"""BiCGSTAB (van der Vorst, 1992), preconditioned on the right. A checkpoint restarts it."""

import math

from blocksolve.iterative.control import Control, Pace
from blocksolve.iterative.trace.recorder import Trace, is_finite, sqrt, where

PACE = Pace(drop=0.03, margin=3, patience=36, drift_when_slow=0)


def record(c: Control) -> list[Trace]:
    recorder, r, active = c.recorder, c.r, c.active
    shadow, p, v, t = (recorder.vector() for _ in range(4))
    rho, last_rho, alpha, omega, blind = recorder.scalars(5)

    restarts = active & (c.fresh | blind)
    with recorder.when(restarts):
        recorder.assign(shadow, r, restarts)
        rho.set(c.dot(restarts, (shadow, r))[0], only=restarts)
    beta = where(restarts, 0, rho / last_rho * alpha)
    recorder.assign(p, r + where(restarts, 0, beta / omega) * p - beta * v, active)

    # The step of biconjugate gradients.
    y = c.precondition(p, active)
    c.multiply(y, v, active)
    alpha.set(rho / c.dot(active, (shadow, v))[0])
    steps = active & is_finite(alpha) & (abs(alpha) > 0)
    recorder.assign(r, r - alpha * v, steps)
    halfway = c.length(r, steps)

    # The step that minimises the residual, unless the first was enough.
    goes_on = steps & (halfway > c.goal)
    z = c.precondition(r, goes_on)
    c.multiply(z, t, goes_on)
    tr, tt = c.dot(goes_on, (t, r), (t, t))
    omega.set(where(goes_on & is_finite(tr / tt), tr / tt, 0))
    c.move(alpha * y + omega * z, steps)
    last_rho.set(rho)
    recorder.assign(r, r - omega * t, steps)
    rr, next_rho = c.dot(steps, (r, r), (shadow, r))
    # A first step may clear the few rows that held all of the residual, as those of a boundary do.
    # The shadow then sees nothing but their rounding errors, and the method starts again.
    blind.set(restarts & (abs(next_rho) < math.sqrt(c.setting.epsilon) * sqrt(last_rho * rr)))
    rho.set(next_rho)
    c.count(active, steps, sqrt(rr))
    c.checkpoint()
    return [recorder.finish()]
