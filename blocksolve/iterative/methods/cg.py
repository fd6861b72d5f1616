"""Conjugate gradients, in the flexible form of Notay (2000).

Each direction is made conjugate to the last one explicitly, and each step is the best along its
direction. So the direction can be kept when a checkpoint replaces the residual.
"""

from blocksolve.iterative.control import Control, Pace
from blocksolve.iterative.trace.recorder import Trace, is_finite, where

PACE = Pace(drop=0.1, margin=10, patience=70, drift_when_slow=0)
# A step that leaves under this many ε of the error's energy, as one that sets penalty rows does,
# leaves its own rounding error too. No direction conjugate to it could remove that.
SPENT_EPSILONS = 16


def record(c: Control) -> list[Trace]:
    recorder, r, active = c.recorder, c.r, c.active
    p, q, curvature = recorder.vector(), recorder.vector(), recorder.scalar()

    z = c.precondition(r, active)
    (coupling,) = recorder.dot(active, (z, q))
    # Start again on the exact matrix, where a replaced residual is mostly rounding error.
    restarts = c.fresh & (c.exact | (c.iterations <= 0))
    beta = -coupling / curvature
    spent = abs(beta) < SPENT_EPSILONS * c.setting.epsilon
    recorder.assign(p, z + where(restarts | spent, 0, beta) * p, active)
    c.multiply(p, q, active)
    pq, pr = recorder.dot(active, (p, q), (p, r))
    curvature.set(pq)
    alpha = pr / pq
    # Quantizing can make a definite matrix indefinite.
    steps = active & is_finite(alpha) & (where(c.exact, abs(alpha), alpha) > 0)
    residual = r - alpha * q  # first, so that no scalar work comes between the two passes
    c.move(alpha * p, steps)
    recorder.assign(r, residual, steps)
    c.count(active, steps, c.length(r, steps))
    c.checkpoint()
    return [recorder.finish()]
