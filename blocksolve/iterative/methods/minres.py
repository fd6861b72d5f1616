"""MINRES (Paige and Saunders, 1975), with a definite preconditioner. A checkpoint restarts it.

The method's own measure of the residual is in the preconditioner's norm. The residual itself is
therefore carried along, by the recurrence of Choi (2006), and its length is the estimate. That
estimate never grows, even when a singular matrix makes `x` run away. A step's rounding error is up
to ε κ² of its size, so a step that could spoil the residual is followed by a look at the true
one.
"""

from blocksolve.iterative.control import Control, Pace
from blocksolve.iterative.trace.recorder import (
    Scalar,
    Trace,
    Vector,
    is_finite,
    maximum,
    sqrt,
    where,
)

PACE = Pace(drop=0.02, margin=1, patience=36, drift_when_slow=0)


def record(c: Control) -> list[Trace]:
    """Two iterations, in which the older and the newer of each pair of vectors change places."""
    recorder = c.recorder
    lanczos, directions = (
        [recorder.vector(), recorder.vector()],
        [recorder.vector(), recorder.vector()],
    )
    work, state = [recorder.vector() for _ in range(3)], recorder.scalars(12)
    return [_iterate(c, lanczos[::turn], directions[::turn], work, state) for turn in (1, -1)]


def _iterate(
    c: Control,
    lanczos: list[Vector],
    directions: list[Vector],
    work: list[Vector],
    state: list[Scalar],
) -> Trace:
    recorder, active, (older, newer), (v, product, scratch) = c.recorder, c.active, lanczos, work
    beta, last_beta, cosine, sine, delta_bar, epsilon, phi_bar, suspect, *sizes = state

    restarts = active & c.fresh
    with recorder.when(restarts):
        recorder.assign(newer, c.r, restarts)
        z = c.precondition(newer, restarts, scratch)
        beta.set(sqrt(recorder.dot(restarts, (newer, z))[0]), only=restarts)
        for scalar, value in (cosine, -1), (sine, 0), (delta_bar, 0), (epsilon, 0), (phi_bar, beta):
            scalar.set(value, only=restarts)
        for scalar in suspect, *sizes:
            scalar.set(0, only=restarts)

    # The Lanczos step. Its vectors are kept unpreconditioned, with norms of beta.
    recorder.assign(v, (1 / beta) * z, active)
    c.multiply(v, product, active)
    recorder.assign(older, product - where(restarts, 0, beta / last_beta) * older, active)
    (alpha,) = recorder.dot(active, (v, older))
    last_beta.set(beta)
    recorder.assign(older, older - (alpha / beta) * newer, active)
    (square,) = recorder.dot(active, (older, c.precondition(older, active, scratch)))
    if c.setting.nullity:  # a last vector that is all rounding error may lie in the null space
        square = where(abs(square) < c.setting.epsilon**2 * alpha * alpha, 0, square)
    beta.set(sqrt(square))

    # The last rotation, and then the new one.
    delta, gamma_bar = cosine * delta_bar + sine * alpha, sine * delta_bar - cosine * alpha
    gamma = sqrt(gamma_bar * gamma_bar + beta * beta)
    noise = c.setting.epsilon * (abs(alpha) + abs(delta) + abs(epsilon))
    steps = active & is_finite(gamma) & (gamma > noise)
    delta = where(restarts, 0, delta)
    condition = _squared_condition(sizes, epsilon, delta, gamma)
    earlier = epsilon * directions[0] + delta * directions[1]
    recorder.assign(directions[0], (1 / gamma) * (v - earlier), steps)
    epsilon.set(sine * beta)
    delta_bar.set(-cosine * beta)
    cosine.set(gamma_bar / gamma)
    sine.set(beta / gamma)
    phi = cosine * phi_bar
    phi_bar.set(sine * phi_bar)

    c.move(phi * directions[0], steps)
    recorder.assign(c.r, (sine * sine) * c.r - (phi / gamma) * older, steps)
    estimate = c.length(c.r, steps)
    risky = steps & (c.setting.epsilon * condition * abs(cosine) > 1)
    suspect.set(1, only=risky)
    c.count(active, steps, estimate, _verify(c, estimate, risky, steps & suspect, product))
    c.checkpoint()
    return recorder.finish()


def _verify(
    c: Control, estimate: Scalar, risky: Scalar, suspect: Scalar, scratch: Vector
) -> Scalar:
    """The true residual after a risky step, and from then on before `x` is kept. Otherwise 0."""
    assert c.fallback is not None
    doubted, true = risky | (suspect & c.fallback.would_keep(estimate)), c.recorder.scalar()
    true.set(0)
    with c.recorder.when(doubted):
        true.set(c.true_residual(doubted, scratch).weighted, only=doubted)
    return true


def _squared_condition(
    sizes: list[Scalar], epsilon: Scalar, delta: Scalar, gamma: Scalar
) -> Scalar:
    """A lower bound on κ², as the squared norms of the matrix and of the new direction.

    The Lanczos vectors are orthonormal, so the directions' inner products follow from their
    recurrence. They are kept times the matrix's squared norm, which makes them free of scale.
    """
    norm, older, newer, between = sizes
    largest = maximum(norm, gamma)
    growth, epsilon, delta = where(norm, largest / norm, 0), epsilon / gamma, delta / gamma
    a, b, ab = (growth * growth * size for size in (older, newer, between))
    own = largest / gamma
    newer.set(own * own + epsilon * epsilon * a + 2 * epsilon * delta * ab + delta * delta * b)
    between.set(-epsilon * ab - delta * b)
    older.set(b)
    norm.set(largest)
    return newer
