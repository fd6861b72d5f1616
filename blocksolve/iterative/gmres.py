"""Flexible restarted GMRES (Saad, 1993), preconditioned on the right.

All systems go through a cycle together, and one that reaches its goal rests until the cycle ends.
Classical Gram-Schmidt is done twice, which is as accurate as the modified form and takes three
passes over the basis whatever its size. On a quantized matrix once is enough, in two passes: a
basis loses its orthogonality only when the residual falls much further than such a cycle aims for.
"""

import math

from blocksolve.backends.iterative_protocol import Op
from blocksolve.iterative.control import Control, Pace
from blocksolve.iterative.script import ZERO, Scalar, Steps, Vector, is_finite, sqrt, where

PACE = Pace(drop=0.03, patience=math.inf, drift_when_slow=0.05)  # each cycle has a checkpoint
# A quantized system ends a cycle at each correction. So that this does not eat into `maxiter`, it
# gets this many more cycles, enough for sixteen digits, but no more iterations.
SHORT_CYCLES = 12
# A GPU is asked this often whether any system still runs.
STEPS_PER_WAIT = 4


def record(c: Control) -> list[Steps]:
    script, length = c.script, c.setting.restart
    basis = [script.vector() for _ in range(length + 1)]
    columns = [script.scalar(j + 2) for j in range(length)]  # of the Hessenberg matrix, then of R
    cosines, sines, g = script.scalar(length), script.scalar(length), script.scalar(length + 1)
    correction, running, taken = script.scalar(length + 1), script.scalar(), script.scalar()

    running.set(c.active)
    taken.set(0)
    g.set(c.true)
    script.assign(basis[0], (1 / c.true) * c.r, running)
    searched = []
    for j, column in enumerate(columns):
        with script.when(running, worth_a_wait=j % STEPS_PER_WAIT == STEPS_PER_WAIT - 1):
            searched.append(c.precondition(basis[j], running))
            c.multiply(searched[j], basis[j + 1], running)
            below, sign = _orthogonalize(c, basis[: j + 2], column, correction, running)
            script.emit_over(Op.ROTATE, column, cosines, sines, j)
            diagonal = sqrt(column.at(j) * column.at(j) + below * below)
            steps = running & is_finite(diagonal) & (diagonal > 0)
            cosines.at(j).set(column.at(j) / diagonal)
            sines.at(j).set(below / diagonal)
            column.at(j).set(diagonal)
            g.at(j + 1).set(-sines.at(j) * g.at(j))
            g.at(j).set(cosines.at(j) * g.at(j))
            taken.set(taken + steps)
            c.count(running, steps, abs(g.at(j + 1)))
            running.set(running & ~c.due & (c.iterations < c.allowed))
            script.assign(basis[j + 1], (sign / below) * basis[j + 1], running)

    update = ZERO
    for j in reversed(range(length)):
        weight = where(taken > j, g.at(j) / columns[j].at(j), 0)
        script.emit_over(Op.AXPY, g, columns[j], -weight, j)
        update = weight * searched[j] + update
    c.move(update, c.active)
    c.due.set(c.active)
    c.checkpoint(monotone=True)
    c.active.set(c.active & (c.iterations < c.allowed))
    return [script.finish()]


def _orthogonalize(
    c: Control, basis: list[Vector], column: Scalar, correction: Scalar, gate: Scalar
) -> tuple[Scalar, Scalar]:
    """Take the earlier vectors out of the last, with the weights in `column`.

    Return its norm, and the sign that it is left with.
    """
    script, earlier, w = c.script, range(basis[0].index, basis[-1].index), basis[-1]
    script.project(gate, w, earlier, into=column)
    twice, square = gate & c.exact, script.scalar()
    if c.setting.switches:
        once = gate & ~c.exact
        with script.when(once):
            script.reflect(once, w, earlier, column)
            square.set(script.dot(once, (w, w))[0], only=once)
    with script.when(twice):
        script.reflect(twice, w, earlier, column)
        script.project(twice, w, earlier, into=correction)
        script.reflect(twice, w, earlier, correction)
        square.set(script.dot(twice, (w, w))[0], only=twice)
        script.emit_over(Op.AXPY, column, correction, -twice, len(earlier))
    return sqrt(square), where(twice, 1, -1)
