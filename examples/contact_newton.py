"""A batched Newton solver for MuJoCo's constraints, checked against MuJoCo's own accelerations.

In each world, the acceleration a minimises the convex cost

    ½ aᵀ M a − aᵀ τ + s(J a − reference),

where τ is the applied force. The constraints' forces are f = −s′, and D = s″ has a number for each
row, or a block for each elliptic cone. A Newton step solves (M + Jᵀ D J) p = net, where
net = τ + Jᵀ f − M a is minus the gradient. That equation also gives M p, so a step of length α
needs no product with M:

    net ← (1 − α) net + Jᵀ (α D J p + new f − old f).

The last bracket is zero for the rows that behaved as D foretold, which are most. Islands do not
interact, so each has its own line search, and stops on its own.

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
ROUNDING = 16 * np.finfo(float).eps
ROWS_PER_THREAD = 10_000  # fewer are not worth waking one for

# Kernels see flat arrays, with one world after another. Six of `Rows` are from `constraints`.
# The residual is J a − reference, its rate is J p, and `surprise` is the bracket above.
Rows = namedtuple(
    "Rows", "size stiffness reference lower upper friction residual rate force surprise D"
)
Dofs = namedtuple("Dofs", "a p net push mass")  # push is Jᵀ surprise, and mass is M's diagonal
# An island goes by its first dof. Each world has a list of those that are open, and each of them
# has lists of its dofs and its groups of rows. All are linked, and end with -1.
Islands = namedtuple("Islands", "of_dof first next next_dof first_row next_row least flag is_open")

kernel = numba.njit(nogil=True, error_model="numpy", _nrt=False)
inline = numba.njit(error_model="numpy", forceinline=True, _nrt=False)


class Newton:
    """It shares the arrays of `M` and `given`, so an engine may rewrite them between solves."""

    def __init__(self, M: bs.CSR, given: Any, tolerance: float = 1e-8) -> None:
        (worlds, rows), n, k = given.size.shape, M.shape[0], given.k
        self.M, self.J, self.tolerance = M, given.J, tolerance
        self.group = (0,) * k  # Numba knows a tuple's length, so it unrolls the loops over a group
        D = np.zeros((worlds, rows // k, k, k))
        self.H = bs.ContactMatrix(M, self.J, D, max_island=32)  # the factor grows if it must
        self.F = bs.factor(self.H)
        self.rows = Rows(*given[2:], *np.zeros((4, worlds, rows)), D)
        self.dofs = Dofs(*np.zeros((5, worlds, n)))
        is_open = np.zeros((worlds, len(self.F.plan.blocks)), bool)  # the factor's mask
        self.islands = Islands(
            of_dof=np.zeros((worlds, n), np.int32),
            first=np.zeros(worlds, np.int32),
            next=np.zeros((worlds, n), np.int32),
            next_dof=np.zeros((worlds, n), np.int32),
            first_row=np.zeros((worlds, n), np.int32),
            next_row=np.zeros((worlds, rows), np.int32),
            least=np.zeros((worlds, n)),  # its tolerance
            flag=np.arange(is_open.size).reshape(worlds, -1).take(self.F.plan.block_of_row, 1),
            is_open=is_open,
        )
        tables = self.rows, self.dofs, self.islands
        self.flat = [table._make(array.ravel() for array in table) for table in tables]
        self.unsolved, self.pool = np.zeros(worlds, bool), ThreadPoolExecutor()

    def solve(self, applied: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`qacc` and `qfrc_constraint`, from `qfrc_smooth` and a guess at `qacc`.

        The next solve overwrites them, and `rows.force`, which has `efc_force`.
        """
        J, rows, dofs, unsolved = self.J, self.rows, self.dofs, self.unsolved
        dofs.a[:], dofs.mass[:], unsolved[:] = start, self.M.diagonal(), True
        np.subtract(applied, self.M.matvec(dofs.a, out=dofs.net), out=dofs.net)
        if self.H.islands(out=self.islands.of_dof).min() < 0:
            raise ValueError("a count or a column of J is out of range")
        J.matvec(dofs.a, out=rows.residual)
        self.each_world(open_islands, J.columns, J.count, self.tolerance)
        for _ in range(MOST_ITERATIONS):
            J.rmatvec(rows.surprise, out=dofs.push, where=unsolved)
            self.each_world(close_islands)
            if not np.greater_equal(self.islands.first, 0, out=unsolved).any():
                return dofs.a, J.rmatvec(rows.force, out=dofs.push)
            self.F.factor_solve(self.H, dofs.net, out=dofs.p, where=self.islands.is_open)
            J.matvec(dofs.p, out=rows.rate, where=unsolved)
            self.each_world(advance)
        raise RuntimeError(f"world {unsolved.argmax()} did not converge")

    def each_world(self, work: Callable[..., None], *others: Any) -> None:
        """Share the unsolved worlds among as many threads as blocksolve has."""
        worlds = np.flatnonzero(self.unsolved)
        threads = min(bs.get_num_threads(), 1 + len(worlds) * self.J.shape[0] // ROWS_PER_THREAD)
        own, *shares = np.array_split(worlds, threads) if threads > 1 else [worlds]
        arguments = *self.flat, self.group, *others
        helpers = [self.pool.submit(work, share, *arguments) for share in shares]
        work(own, *arguments)
        for helper in helpers:
            helper.result()


@kernel
def open_islands(
    worlds: np.ndarray,
    rows: Rows,
    dofs: Dofs,
    islands: Islands,
    group: tuple,
    columns: np.ndarray,
    count: np.ndarray,
    tolerance: float,
) -> None:
    """Make the lists, and find the first forces. An island's inertia scales its tolerance."""
    n, height, k = len(dofs.a) // len(count), columns.shape[1], np.intp(len(group))
    for w in worlds:
        islands.first[w] = -1
        for i in range(w * n, (w + 1) * n):
            island = w * n + islands.of_dof[i]
            if i == island:
                islands.next[i], islands.first[w] = islands.first[w], i
                islands.next_dof[i], islands.first_row[i], islands.least[i] = -1, -1, 0
                islands.is_open[islands.flag[i]] = True
            else:
                islands.next_dof[i], islands.next_dof[island] = islands.next_dof[island], i
            islands.least[island] += tolerance * dofs.mass[i]
        for top in range(count[w] - k, -1, -k):
            row = w * height + top
            for r in range(row, row + k):
                rows.residual[r] -= rows.reference[r]
            update_group(rows, row, k)
            for r in range(row, row + k):
                rows.surprise[r] = rows.force[r]
            if columns[w, top, 0] >= 0:  # padding comes last, so otherwise it moves nothing
                island = w * n + islands.of_dof[w * n + columns[w, top, 0]]
                islands.next_row[row], islands.first_row[island] = islands.first_row[island], row


@kernel
def close_islands(
    worlds: np.ndarray, rows: Rows, dofs: Dofs, islands: Islands, group: tuple
) -> None:
    """Finish each net force, and drop the islands that are solved. Products skip their zeros."""
    for w in worlds:
        following, islands.first[w] = islands.first[w], -1
        while following >= 0:
            island, following = following, islands.next[following]
            i, squares = island, 0.0
            while i >= 0:
                dofs.net[i], dofs.p[i] = dofs.net[i] + dofs.push[i], 0
                i, squares = islands.next_dof[i], squares + dofs.net[i] ** 2
            if islands.is_open[islands.flag[island]] and not squares <= islands.least[island] ** 2:
                islands.next[island], islands.first[w] = islands.first[w], island
                continue
            islands.is_open[islands.flag[island]], row = False, islands.first_row[island]
            while row >= 0:
                for j in range(len(group)):
                    rows.surprise[row + j] = 0
                row = islands.next_row[row]


@kernel
def advance(worlds: np.ndarray, rows: Rows, dofs: Dofs, islands: Islands, group: tuple) -> None:
    """Move each open island to the least cost along p, and mark those that gain little."""
    k = np.intp(len(group))
    for w in worlds:
        island = islands.first[w]
        while island >= 0:
            i, descent = island, 0.0
            while i >= 0:
                i, descent = islands.next_dof[i], descent + dofs.p[i] * dofs.net[i]
            step = move_rows(rows, islands.next_row, islands.first_row[island], descent, k)
            i = island
            while i >= 0:
                dofs.a[i], dofs.net[i] = dofs.a[i] + step * dofs.p[i], (1 - step) * dofs.net[i]
                i = islands.next_dof[i]
            if step * descent <= islands.least[island]:  # by convexity, the gain is no more
                islands.is_open[islands.flag[island]] = False
            island = islands.next[island]


@inline
def move_rows(rows: Rows, next_row: np.ndarray, first: int, descent: float, k: int) -> float:
    """Search the line, and take one island's rows to the step that is found."""
    row, slope, curvature = first, -descent, descent
    while row >= 0:  # take the constraints' terms out of both, which leaves the inertia's
        for r in range(row, row + k):
            foretold = 0.0
            for j in range(k):
                foretold += rows.D[r * k + j] * rows.rate[row + j]
            rows.surprise[r] = foretold
            slope += rows.rate[r] * rows.force[r]
            curvature -= rows.rate[r] * foretold
        row = next_row[row]
    step, row = search_line(rows, next_row, first, descent, slope, curvature, k), first
    while row >= 0:
        for r in range(row, row + k):
            rows.residual[r] += step * rows.rate[r]
            rows.surprise[r] = step * rows.surprise[r] - rows.force[r]
        update_group(rows, row, k)
        for r in range(row, row + k):
            surprise = rows.surprise[r] + rows.force[r]
            rows.surprise[r] = surprise * (abs(surprise) > ROUNDING * abs(rows.force[r]))
        row = next_row[row]
    return step


@inline
def search_line(
    rows: Rows,
    next_row: np.ndarray,
    first: int,
    descent: float,
    slope: float,
    curvature: float,
    k: int,
) -> float:
    """Where the cost's slope, which starts at −descent, is zero: Newton's method in a bracket."""
    step, low, high = 1.0, 0.0, np.inf
    for _ in range(MOST_TRIALS):
        row, d1, d2 = first, slope + step * curvature, curvature
        while row >= 0:
            own = derivatives(rows, row, step, k)
            row, d1, d2 = next_row[row], d1 + own[0], d2 + own[1]
        if abs(d1) <= SLOPE_REDUCTION * descent:
            return step
        low, high = (step, high) if d1 < 0 else (low, step)
        step = step - d1 / d2 if low < step - d1 / d2 < high else min((low + high) / 2, 2 * step)
    return low


# A row that is in no cone is a spring whose force is clipped. A cone's residual, scaled by its
# friction, has a normal part N and a tangential part of length T. The contact is apart if N ≥ μ T,
# and sticks if μ N + T ≤ 0: then each row is a spring. Between them it slides, at the cost
# ½ weight (N − μ T)², where weight = stiffness / (μ² + μ⁴). Padding is zero, and adds nothing.


@inline
def derivatives(rows: Rows, row: int, step: float, k: int) -> tuple[float, float]:
    """The first two derivatives of one group's cost along the line, at this step."""
    stiffness, v = rows.stiffness[row], rows.rate[row]
    x = rows.residual[row] + step * v
    if k == 1 or rows.size[row] == 1:
        force = min(max(-stiffness * x, rows.lower[row]), rows.upper[row])
        return -force * v, stiffness * v * v * (force == -stiffness * x)
    mu = rows.friction[row]
    N, dN, springs = mu * x, mu * v, (stiffness * x * v, stiffness * v * v)
    xx = xv = vv = 0.0
    for r in range(row + 1, row + k):
        x, v, square = rows.residual[r] + step * rows.rate[r], rows.rate[r], rows.friction[r] ** 2
        xx, xv, vv = xx + square * x * x, xv + square * x * v, vv + square * v * v
        springs = springs[0] + rows.stiffness[r] * x * v, springs[1] + rows.stiffness[r] * v * v
    T = np.sqrt(xx)
    if mu * N + T <= 0:
        return springs
    if mu * T <= N:
        return 0.0, 0.0
    weight, gap, dT = stiffness / (mu**2 + mu**4), N - mu * T, xv / T
    rate, bend = dN - mu * dT, -mu * (vv - dT * dT) / T
    return weight * gap * rate, weight * (rate * rate + gap * bend)


@inline
def update_group(rows: Rows, row: int, k: int) -> None:
    """One group's force and D, from its residual."""
    x, friction, D, corner = rows.residual, rows.friction, rows.D, row * k
    if k == 1 or rows.size[row] == 1:
        for j in range(1, k * k):
            D[corner + j] = 0
        for j in range(1, k):
            rows.force[row + j] = 0
        spring = -rows.stiffness[row] * x[row]
        rows.force[row] = force = min(max(spring, rows.lower[row]), rows.upper[row])
        D[corner] = rows.stiffness[row] * (force == spring)
        return
    mu, squares = friction[row], 0.0
    for r in range(row + 1, row + k):
        squares += (friction[r] * x[r]) ** 2
    N, T = mu * x[row], np.sqrt(squares)
    sticks = mu * N + T <= 0
    if sticks or mu * T <= N:
        for i in range(k):
            rows.force[row + i] = -rows.stiffness[row + i] * x[row + i] * sticks
            for j in range(k):
                D[corner + i * k + j] = rows.stiffness[row + i] * (sticks and i == j)
        return
    weight, gap, inverse = rows.stiffness[row] / (mu**2 + mu**4), N - mu * T, 1 / T
    bend = -weight * gap * mu * inverse
    rows.force[row], D[corner] = -weight * gap * mu, weight * mu**2
    for i in range(1, k):
        along = friction[row + i] ** 2 * x[row + i] * inverse  # T's derivative
        rows.force[row + i] = weight * gap * mu * along
        D[corner + i] = D[corner + i * k] = -weight * mu**2 * along
        for j in range(1, i + 1):
            other = friction[row + j] ** 2 * x[row + j] * inverse
            D[corner + i * k + j] = D[corner + j * k + i] = (weight * mu**2 - bend) * along * other
        D[corner + i * k + i] += bend * friction[row + i] ** 2


# Contacts of each dimension, a stack, and a jointed arm with friction loss, limits and an equality.
SCENE = """
<mujoco>
  <size memory="1M"/>
  <default>
    <geom type="box" size="0.1 0.1 0.1" condim="1"/>
    <joint axis="0 1 0" range="-10 10" frictionloss="0.2"/>
  </default>
  <worldbody>
    <geom type="plane" size="9 9 1"/>
    <body pos="0 0 0.1"><freejoint/><geom condim="3" size="0.15 0.15 0.1"/></body>
    <body pos="0 0 0.3"><freejoint/><geom condim="4"/></body>
    <body pos="1 0 0.1"><freejoint/><geom condim="6" type="sphere"/></body>
    <body pos="2 0 0.1"><freejoint/><geom/></body>
    <body pos="0 2 0.2">
      <joint name="shoulder"/><geom pos="0.2 0 0"/>
      <body pos="0.4 0 0">
        <joint name="elbow"/><geom pos="0.2 0 0"/>
        <body pos="0.4 0 0"><joint range="-1 1"/><geom condim="3" pos="0.2 0 0"/></body>
      </body>
    </body>
  </worldbody>
  <equality><joint joint1="shoulder" joint2="elbow"/></equality>
</mujoco>
"""


def kicked(model: Any, rng: np.random.Generator) -> Any:
    """A world, a moment after a random kick, with MuJoCo's own solution."""
    data = mujoco.MjData(model)
    data.qvel[:] = 0.5 * rng.standard_normal(model.nv)
    mujoco.mj_step(model, data, int(rng.integers(20, 150)))
    mujoco.mj_forward(model, data)
    return data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--worlds", type=int, default=256)
    parser.add_argument("--cone", choices=["pyramidal", "elliptic"], default="elliptic")
    parser.add_argument("--model", help="a MuJoCo XML file, in place of the built-in scene")
    options = parser.parse_args()
    if options.worlds < 1:
        parser.error(f"--worlds must be 1 or more, not {options.worlds}")

    path, rng = options.model, np.random.default_rng(0)
    model = mujoco.MjModel.from_xml_path(path) if path else mujoco.MjModel.from_xml_string(SCENE)
    model.opt.cone = getattr(mujoco.mjtCone, f"mjCONE_{options.cone.upper()}")
    # MuJoCo is the judge here, so it solves the same problem almost to rounding.
    model.opt.solver, model.opt.tolerance = mujoco.mjtSolver.mjSOL_NEWTON, 1e-14
    model.opt.iterations, model.opt.noslip_iterations = MOST_ITERATIONS, 0
    worlds = [kicked(model, rng) for _ in range(options.worlds)]
    applied, start, expected = (
        np.array([getattr(data, name) for data in worlds])
        for name in ("qfrc_smooth", "qacc_smooth", "qacc")
    )
    print("Solving. The kernels are compiled first, which takes a while.")
    M = inertia(model, worlds)
    solver = Newton(M, constraints(model, worlds))
    gap = solver.solve(applied, start)[0] - expected
    error = ((gap * (M @ gap)).sum(axis=1) / 2 / M.diagonal().sum(axis=1)).max()
    print(f"{len(worlds)} worlds had up to {max(data.nefc for data in worlds)} constraint rows.")
    print(f"In the units of the tolerance, the largest difference from MuJoCo is {error:.1e}.")
    if not error <= solver.tolerance:
        raise SystemExit(f"That is more than the tolerance, {solver.tolerance}.")


if __name__ == "__main__":
    main()
