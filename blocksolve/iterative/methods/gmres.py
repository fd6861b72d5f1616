"""Flexible restarted GMRES (Saad, 1993), preconditioned on the right.

All systems go through a cycle together, and one that reaches its goal rests until the cycle ends.
Classical Gram-Schmidt is done twice, which is as accurate as the modified form and takes three
passes over the basis whatever its size. On a quantized matrix once is enough, in two passes: a
basis loses its orthogonality only when the residual falls much further than such a cycle aims for.
"""

import math

from blocksolve.backends.protocols.iterative import Op
from blocksolve.iterative.control import Control, Pace
from blocksolve.iterative.trace.recorder import Basis, Scalar, Trace, Vector, is_finite, sqrt, where

# It needs no patience, since each cycle has a checkpoint.
PACE = Pace(drop=0.03, margin=1, patience=math.inf, drift_when_slow=0.05)
# A quantized system ends a cycle at each correction. So that this does not eat into `maxiter`, it
# gets this many more cycles, enough for sixteen digits, but no more iterations.
SHORT_CYCLES = 12
# A GPU is asked this often within a cycle whether any system still runs.
ITERATIONS_PER_WAIT = 4


def record(c: Control) -> list[Trace]:
    recorder, length = c.recorder, c.setting.restart
    basis = recorder.basis(length, c.tests.weighting)
    columns = [recorder.scalar(j + 1) for j in range(length)]  # of the Hessenberg matrix, then of R
    cosines, sines, g = (
        recorder.scalar(length),
        recorder.scalar(length),
        recorder.scalar(length + 1),
    )
    running, taken = recorder.scalars(2)

    running.set(c.active)
    taken.set(0)
    g.set(c.true)
    recorder.assign(basis.vectors[0], (1 / c.true) * c.r, running)
    searched = []
    for j, column in enumerate(columns):
        with recorder.when(
            running, worth_a_wait=j % ITERATIONS_PER_WAIT == ITERATIONS_PER_WAIT - 1
        ):
            searched.append(c.precondition(basis.vectors[j], running))
            c.multiply(searched[j], basis.w, running)
            below, sign = _orthogonalize(c, basis, j + 1, column, running)
            recorder.emit_over(Op.ROTATE, column, cosines, sines, j)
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
            if j + 1 < length:
                recorder.assign(basis.vectors[j + 1], (sign / below) * basis.w, running)

    terms = []
    for j in reversed(range(length)):
        weight = where(taken > j, g.at(j) / columns[j].at(j), 0)
        recorder.emit_over(Op.AXPY, g, columns[j], -weight, j)
        terms.append((weight, searched[j].index))
    c.move(Vector(terms[::-1]), c.active)
    c.due.set(c.active)
    c.checkpoint(cycled=True)
    c.active.set(c.active & (c.iterations < c.allowed))
    return [recorder.finish()]


def _orthogonalize(
    c: Control, basis: Basis, count: int, column: Scalar, gate: Scalar
) -> tuple[Scalar, Scalar]:
    """Take the first `count` vectors out of `basis.w`, with the weights in `column`.

    Return its norm, and the sign that it is left with.
    """
    recorder, w = c.recorder, basis.w
    recorder.project(gate, basis, count)
    recorder.total(column, count)
    twice, square = gate & c.exact, recorder.scalar()
    if c.setting.switches:
        once = gate & ~c.exact
        with recorder.when(once):
            recorder.reflect(once, basis, count)
            square.set(c.dot(once, (w, w))[0], only=once)
    with recorder.when(twice):
        recorder.reflect(twice, basis, count)
        recorder.project(twice, basis, count)
        recorder.reflect(twice, basis, count)
        square.set(c.dot(twice, (w, w))[0], only=twice)
        recorder.emit_over(Op.AXPY, column, basis.weights, -twice, count)
    return sqrt(square), where(twice, 1, -1)
