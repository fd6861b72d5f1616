"""A batched Newton solver for MuJoCo's constraints, checked against MuJoCo's own accelerations.

In each world, the acceleration a minimises the convex cost

    ½ aᵀ M a − aᵀ τ + s(J a − reference),

where τ is the applied force. The constraints' forces are f = −s′, and D = s″ has a number for each
row, or a block for each elliptic cone. So a Newton step solves (M + Jᵀ D J) p = τ + Jᵀ f − M a.
Islands do not interact, so each has its own line search, and stops on its own.

Run it with `python examples/contact_newton.py`. It needs the `mujoco` package.
"""

import argparse
from collections import namedtuple
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import mujoco
import numba
import numpy as np

import blocksolve as bs
from blocksolve.mujoco import constraints, inertia

MOST_ITERATIONS, MOST_TRIALS = 100, 50
SLOPE_REDUCTION = 0.01  # a line search ends when the slope is this share of its first value
GROUPS_PER_THREAD = 10_000  # fewer are not worth waking one for

# Arrays by world, and then by group of rows: see `blocksolve.mujoco.constraints`. The residual is
# J a − reference, and its rate is J p.
Rows = namedtuple("Rows", "size stiffness reference lower upper friction residual rate force D")
# By world and dof. `net` is τ + Jᵀ f − M a, which is minus the gradient.
Dofs = namedtuple("Dofs", "applied mass a Ma p Mp constraint net")
# An island goes by its first dof. Its dofs and its groups are linked lists, which end with -1.
Islands = namedtuple("Islands", "of_dof next_dof first_group next_group least block is_open")

kernel = numba.njit(cache=True, nogil=True, error_model="numpy", _nrt=False)
inline = numba.njit(error_model="numpy", forceinline=True, _nrt=False)


class Newton:
    """It shares the arrays of `M` and `rows`, so an engine may rewrite them between solves."""

    def __init__(self, M: bs.CSR, rows: Any, tolerance: float = 1e-8) -> None:
        (worlds, groups, k), n = rows.stiffness.shape, M.shape[0]
        self.M, self.J, self.tolerance = M, rows.J, tolerance
        D = np.zeros((worlds, groups, k, k))
        self.rows = Rows(*rows[1:], *np.zeros((3, worlds, groups, k)), D)
        self.dofs = Dofs(*np.zeros((len(Dofs._fields), worlds, n)))
        self.H = bs.ContactMatrix(M, self.J, D, max_island=32)  # the factor grows if it must
        self.F = bs.factor(self.H)
        self.islands = Islands(
            *np.zeros((3, worlds, n), np.int32),
            next_group=np.zeros((worlds, groups), np.int32),
            least=np.zeros((worlds, n)),
            block=self.F.plan.block_of_row,
            is_open=np.zeros((worlds, len(self.F.plan.blocks)), bool),
        )
        self.unsolved = np.zeros(worlds, bool)
        self.pool = ThreadPoolExecutor()

    def solve(self, applied: np.ndarray, start: np.ndarray) -> np.ndarray:
        """`qacc`, from `qfrc_smooth` and a guess. The next solve overwrites it.

        `dofs.constraint` is then `qfrc_constraint`, and `rows.force` has `efc_force`.
        """
        M, J, dofs, unsolved = self.M, self.J, self.dofs, self.unsolved
        residual, rate, force = (x.reshape(len(unsolved), -1) for x in self.rows[6:9])
        dofs.applied[:], dofs.a[:], dofs.mass[:], unsolved[:] = applied, start, M.diagonal(), True
        self.H.islands(out=self.islands.of_dof)
        M.matvec(dofs.a, out=dofs.Ma)
        J.matvec(dofs.a, out=residual)
        self.each_world(begin, J.columns, J.count, self.tolerance)
        for _ in range(MOST_ITERATIONS):
            J.rmatvec(force, out=dofs.constraint, where=unsolved)
            self.each_world(close_islands, unsolved)
            if not unsolved.any():
                return dofs.a
            self.F.factor_solve(self.H, dofs.net, out=dofs.p, where=self.islands.is_open)
            M.matvec(dofs.p, out=dofs.Mp, where=unsolved)
            J.matvec(dofs.p, out=rate, where=unsolved)
            self.each_world(advance)
        raise RuntimeError(f"world {unsolved.argmax()} did not converge")

    def each_world(self, work: Callable[..., None], *others: Any) -> None:
        """Share the unsolved worlds among as many threads as blocksolve has."""
        worlds = np.flatnonzero(self.unsolved)
        worthwhile = 1 + len(worlds) * self.rows.size.shape[1] // GROUPS_PER_THREAD
        threads = min(bs.get_num_threads(), worthwhile)
        own, *shares = np.array_split(worlds, threads) if threads > 1 else [worlds]
        arguments = self.rows, self.dofs, self.islands, *others
        helpers = [self.pool.submit(work, share, *arguments) for share in shares]
        work(own, *arguments)
        for helper in helpers:
            helper.result()


@kernel
def begin(
    worlds: np.ndarray,
    rows: Rows,
    dofs: Dofs,
    islands: Islands,
    columns: np.ndarray,
    count: np.ndarray,
    tolerance: float,
) -> None:
    """List and open each island, and find the first forces. Its inertia scales its tolerance."""
    n, k = dofs.a.shape[1], rows.force.shape[2]
    for w in worlds:
        for i in range(n):
            islands.next_dof[w, i], islands.first_group[w, i], islands.least[w, i] = -1, -1, 0
        for i in range(n - 1, -1, -1):
            first = islands.of_dof[w, i]
            islands.least[w, first] += tolerance * dofs.mass[w, i]
            islands.is_open[w, islands.block[first]] = True
            if i != first:
                islands.next_dof[w, i], islands.next_dof[w, first] = islands.next_dof[w, first], i
        for g in range(count[w] // k - 1, -1, -1):
            for j in range(k):
                rows.residual[w, g, j] -= rows.reference[w, g, j]
            update_group(rows, w, g)
            if columns[w, g * k, 0] >= 0:
                first = islands.of_dof[w, columns[w, g * k, 0]]
                islands.next_group[w, g] = islands.first_group[w, first]
                islands.first_group[w, first] = g


@kernel
def close_islands(
    worlds: np.ndarray, rows: Rows, dofs: Dofs, islands: Islands, unsolved: np.ndarray
) -> None:
    """Find the net force on each open island, and close those where it is small."""
    for w in worlds:
        unsolved[w] = False
        for first in range(dofs.a.shape[1]):
            if is_open(islands, w, first):
                i, squares = first, 0.0
                while i >= 0:
                    dofs.net[w, i] = dofs.applied[w, i] + dofs.constraint[w, i] - dofs.Ma[w, i]
                    i, squares = islands.next_dof[w, i], squares + dofs.net[w, i] ** 2
                is_solved = squares <= islands.least[w, first] ** 2
                islands.is_open[w, islands.block[first]] = not is_solved
                unsolved[w] |= not is_solved


@kernel
def advance(worlds: np.ndarray, rows: Rows, dofs: Dofs, islands: Islands) -> None:
    """Move each open island to the least cost along p, and close those that gain little."""
    for w in worlds:
        for first in range(dofs.a.shape[1]):
            if not is_open(islands, w, first):
                continue
            i, descent, slope, curvature = first, 0.0, 0.0, 0.0
            while i >= 0:
                descent += dofs.p[w, i] * dofs.net[w, i]
                slope += dofs.p[w, i] * (dofs.Ma[w, i] - dofs.applied[w, i])
                curvature += dofs.p[w, i] * dofs.Mp[w, i]
                i = islands.next_dof[w, i]
            step = search_line(rows, islands, w, first, descent, slope, curvature)
            i, g = first, islands.first_group[w, first]
            while i >= 0:
                dofs.a[w, i] += step * dofs.p[w, i]
                dofs.Ma[w, i] += step * dofs.Mp[w, i]
                i = islands.next_dof[w, i]
            while g >= 0:
                for j in range(rows.size[w, g]):
                    rows.residual[w, g, j] += step * rows.rate[w, g, j]
                update_group(rows, w, g)
                g = islands.next_group[w, g]
            if step * descent <= islands.least[w, first]:  # by convexity, the gain is no more
                islands.is_open[w, islands.block[first]] = False


@inline
def is_open(islands: Islands, w: int, dof: int) -> bool:
    return islands.of_dof[w, dof] == dof and islands.is_open[w, islands.block[dof]]


@inline
def search_line(
    rows: Rows, islands: Islands, w: int, first: int, descent: float, slope: float, curvature: float
) -> float:
    """Where the cost's slope is zero, by Newton's method within a bracket.

    That slope starts at minus `descent`. The last two arguments are those of the inertia's terms.
    """
    step, low, high = 1.0, 0.0, np.inf
    for _ in range(MOST_TRIALS):
        g, d1, d2 = islands.first_group[w, first], slope + step * curvature, curvature
        while g >= 0:
            own = derivatives(rows, w, g, step)
            g, d1, d2 = islands.next_group[w, g], d1 + own[0], d2 + own[1]
        if abs(d1) <= SLOPE_REDUCTION * descent:
            return step
        low, high = (step, high) if d1 < 0 else (low, step)
        step = step - d1 / d2 if low < step - d1 / d2 < high else (low + high) / 2
    return low


# A cone's residual, scaled by its friction, has a normal part N and a tangential part of length T.
# The contact is apart if N ≥ μ T, and sticks if μ N + T ≤ 0: then each row is a spring. Between
# them it slides, at the cost ½ weight (N − μ T)², where weight = stiffness[0] / (μ² + μ⁴).


@inline
def derivatives(rows: Rows, w: int, g: int, step: float) -> tuple[float, float]:
    """The first two derivatives of one group's cost along the line, at this step."""
    stiffness, v = rows.stiffness[w, g, 0], rows.rate[w, g, 0]
    r = rows.residual[w, g, 0] + step * v
    if rows.size[w, g] == 1:
        force = min(max(-stiffness * r, rows.lower[w, g]), rows.upper[w, g])
        return -force * v, stiffness * v * v * (force == -stiffness * r)
    mu = rows.friction[w, g, 0]
    N, dN, springs = mu * r, mu * v, (stiffness * r * v, stiffness * v * v)
    rr = rv = vv = 0.0
    for j in range(1, rows.size[w, g]):
        v, square, own = rows.rate[w, g, j], rows.friction[w, g, j] ** 2, rows.stiffness[w, g, j]
        r = rows.residual[w, g, j] + step * v
        rr, rv, vv = rr + square * r * r, rv + square * r * v, vv + square * v * v
        springs = springs[0] + own * r * v, springs[1] + own * v * v
    T = np.sqrt(rr)
    if mu * T <= N:
        return 0.0, 0.0
    if mu * N + T <= 0:
        return springs
    weight, gap, dT = stiffness / (mu**2 + mu**4), N - mu * T, rv / T
    rate, bend = dN - mu * dT, -mu * (vv - dT * dT) / T
    return weight * gap * rate, weight * (rate * rate + gap * bend)


@inline
def update_group(rows: Rows, w: int, g: int) -> None:
    """One group's force and D, from its residual."""
    size, k, r, scale = rows.size[w, g], rows.D.shape[2], rows.residual, rows.friction
    for i in range(k if k > 1 else 0):
        rows.force[w, g, i] = 0
        for j in range(k):
            rows.D[w, g, i, j] = 0
    if size == 1:
        spring = -rows.stiffness[w, g, 0] * r[w, g, 0]
        rows.force[w, g, 0] = force = min(max(spring, rows.lower[w, g]), rows.upper[w, g])
        rows.D[w, g, 0, 0] = rows.stiffness[w, g, 0] * (force == spring)
        return
    mu, squares = scale[w, g, 0], 0.0
    for j in range(1, size):
        squares += (scale[w, g, j] * r[w, g, j]) ** 2
    N, T = mu * r[w, g, 0], np.sqrt(squares)
    if mu * N + T <= 0:
        for j in range(size):
            rows.force[w, g, j] = -rows.stiffness[w, g, j] * r[w, g, j]
            rows.D[w, g, j, j] = rows.stiffness[w, g, j]
    elif mu * T > N:
        weight, gap, inverse = rows.stiffness[w, g, 0] / (mu**2 + mu**4), N - mu * T, 1 / T
        bend = -weight * gap * mu * inverse
        rows.force[w, g, 0], rows.D[w, g, 0, 0] = -weight * gap * mu, weight * mu**2
        for i in range(1, size):
            along = scale[w, g, i] ** 2 * r[w, g, i] * inverse  # T's derivative
            rows.force[w, g, i] = weight * gap * mu * along
            rows.D[w, g, i, 0] = rows.D[w, g, 0, i] = -weight * mu**2 * along
            for j in range(1, i + 1):
                other = scale[w, g, j] ** 2 * r[w, g, j] * inverse
                rows.D[w, g, i, j] = rows.D[w, g, j, i] = (weight * mu**2 - bend) * along * other
            rows.D[w, g, i, i] += bend * scale[w, g, i] ** 2
