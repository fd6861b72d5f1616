"""A batched Newton solver for MuJoCo's constraints, checked against MuJoCo's own accelerations.

In each world, the acceleration a minimises the convex cost

    ½ aᵀ M a − aᵀ τ + s(J a − reference),

where τ is the applied force. The constraints' forces are f = −s′, and D = s″ has a number for each
row, or a block for each elliptic cone. A Newton step solves (M + Jᵀ D J) p = net, where
net = τ + Jᵀ f − M a is minus the gradient. That equation also gives M p, so a step of length α
needs no product with M:

    net ← (1 − α) net + Jᵀ (α D J p + new f − old f).

The last bracket, the *surprise*, is zero for the rows that behaved as D foretold, which are most.
Islands do not interact, so each has its own line search, and stops on its own. A thread finishes a
*chunk* of worlds while they are in its cache, in one compiled loop around a native handle.

Run it with `python examples/contact_newton.py`. It needs the `mujoco` package.
"""

import argparse
from collections import namedtuple
from collections.abc import Iterator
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
CHUNK_BYTES = 2**19  # of the values of J and M, so that a chunk stays in L2

# Kernels see a chunk's rows end to end. Those that follow one another with the same columns are a
# *run*, and `alike` has its length. `Line` has J a − reference, J p, D J p, and the old forces.
Rows = namedtuple("Rows", "J columns alike size stiffness reference lower upper friction force D")
Line = namedtuple("Line", "residual rate foretold old")
Dofs = namedtuple("Dofs", "applied start a pushed island block")
# An island goes by its first dof. It has linked lists of its dofs and its runs, which end with -1.
Lists = namedtuple("Lists", "next_dof first_run next_run entries")

Vector = np.ndarray
kernel = numba.njit(nogil=True, error_model="numpy", fastmath={"contract"})
inline = numba.njit(error_model="numpy", fastmath={"contract"}, forceinline=True, _nrt=False)
unsigned = np.uintp  # Numba does not test such an index for wrapping around


class Newton:
    """It shares the arrays of `M` and `given`, so an engine may rewrite them between solves."""

    def __init__(self, M: bs.CSR, given: Any, tolerance: float = 1e-8) -> None:
        self.M, self.given, self.tolerance = M, given, tolerance
        self.results = np.zeros((2, M.batch, M.shape[0]))
        self.force, self.pool = np.zeros(given.size.shape), ThreadPoolExecutor()
        size = max(1, CHUNK_BYTES // (given.J.values[0].nbytes + M.data[0].nbytes))
        self.chunks = [Chunk(self, slice(w, w + size)) for w in range(0, M.batch, size)]

    def solve(self, applied: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`qacc` and `qfrc_constraint`, from `qfrc_smooth` and a guess at `qacc`.

        The next solve overwrites them, and `force`, which has `efc_force`.
        """

        def work(chunks: Iterator[Chunk]) -> None:
            for chunk in chunks:
                chunk.solve(applied[chunk.worlds], start[chunk.worlds], self.tolerance)

        left, threads = iter(self.chunks), min(bs.get_num_threads(), len(self.chunks))
        helpers = [self.pool.submit(work, left) for _ in range(threads - 1)]
        try:
            work(left)
        finally:
            for helper in helpers:
                helper.result()
        return self.results[0], self.results[1]


class Chunk:
    """Some worlds, as views of the solver's arrays, and their factor."""

    def __init__(self, solver: Newton, worlds: slice) -> None:
        M, given, k = solver.M.with_values(solver.M.data[worlds]), solver.given, solver.given.k
        values, columns = given.J.values[worlds], given.J.columns[worlds]
        self.worlds, self.count, (rows, n) = worlds, given.J.count[worlds], given.J.shape
        J, D = bs.Jacobian(values, columns, n=n, count=self.count), np.zeros((M.batch, rows, k))
        self.H = bs.ContactMatrix(M, J, D.reshape(M.batch, -1, k, k), max_island=32)
        self.F = bs.factor(self.H)
        self.handle, self.M = self.F.native(), (M.data, unsigned(M.indices), unsigned(M.indptr))
        entries = (array.reshape(M.batch * rows, -1) for array in (values, columns.view(np.uint32)))
        by_row = (array[worlds].ravel() for array in (*given[2:], solver.force))
        self.rows, self.results = Rows(*entries, *by_row, D.ravel()), solver.results[:, worlds]
        self.group = (0,) * k  # Numba knows a tuple's length, so it unrolls the loops over a group

    def solve(self, applied: np.ndarray, start: np.ndarray, tolerance: float) -> None:
        dofs = Dofs(applied, start, *self.results, self.F.islands, self.F.plan.block_of_row)
        arguments = self.M, self.rows, self.count, dofs, self.group, tolerance
        if not solve_chunk(self.handle, *arguments):
            self.F.refactor(self.H)  # it raises what is wrong, or makes room for a larger island
            self.handle = self.F.native()
            if not solve_chunk(self.handle, *arguments):
                raise RuntimeError(f"a world from {self.worlds.start} on did not converge")


@kernel
def solve_chunk(
    factor: Any,
    M: tuple,
    rows: Rows,
    count: np.ndarray,
    dofs: Dofs,
    group: tuple,
    tolerance: float,
) -> bool:
    """Return whether every world is solved. An island's inertia scales its tolerance."""
    (worlds, n), k, height = dofs.a.shape, len(group), len(rows.force) // len(count)
    x, by_dof = np.empty((4, worlds * height)), np.empty((3, worlds, n))
    by_island, by_run = np.empty((2, worlds, n), np.int32), np.empty((2, worlds * height), np.int32)
    line = Line(x[0], x[1], x[2], x[3])
    lists = Lists(by_island[0], by_island[1], by_run[0], by_run[1])
    net, p, least = by_dof[0], by_dof[1], by_dof[2]
    is_open = np.zeros((worlds, dofs.block.max() + 1), np.bool_)  # a mask by block chooses islands
    for w in range(worlds):
        for i in range(n):
            dofs.a[w, i], net[w, i] = dofs.start[w, i], dofs.applied[w, i]
        add_inertia(M, w, -1.0, dofs.a[w], net[w], least[w])
        if not 0 <= count[w] <= height or count[w] % k:
            return False
        if not first_forces(rows, line, lists, w * height, count[w], dofs.a[w], net[w], k):
            return False
        for i in range(n):
            least[w, i] *= tolerance
            is_open[w, dofs.block[i]] |= not abs(net[w, i]) <= least[w, i]

    islands, left = np.empty((worlds * n, 2), np.int32), 0  # each open one's world and first dof
    for iteration in range(MOST_ITERATIONS):
        if factor.factor_solve(None, net, p, is_open):
            return False
        for w in range(worlds if iteration == 0 else 0):
            list_islands(rows, lists, dofs, w, w * height, count[w], least[w], is_open[w])
            for i in range(n):
                islands[left, 0], islands[left, 1] = w, i
                left += dofs.island[w, i] == i and is_open[w, dofs.block[i]]
        before, left = left, 0
        for at in range(before):
            w, island = islands[left, 0], islands[left, 1] = islands[at, 0], islands[at, 1]
            goes_on = advance(rows, line, lists, w, island, dofs.a[w], p[w], net[w], least[w], k)
            is_open[w, dofs.block[island]], left = goes_on, left + goes_on
        if not left:
            break
    for w in range(worlds):
        for i in range(n):
            dofs.pushed[w, i] = net[w, i] - dofs.applied[w, i]
        add_inertia(M, w, 1.0, dofs.a[w], dofs.pushed[w], least[w])
    return not left


@inline
def first_forces(
    rows: Rows, line: Line, lists: Lists, top: int, count: int, a: Vector, net: Vector, k: int
) -> bool:
    """Find one world's forces at a, and add them to net. Return whether its indices are good."""
    end = top + count
    while top < end:
        stop, entries = top + rows.alike[top], 0
        while entries < rows.columns.shape[1] and rows.columns[top, entries] < len(a):
            entries += 1  # padding ends them, and the factor refuses a column that is out of range
        if not top < stop <= end or (stop - top) % k:
            return False
        lists.entries[top], run = entries, (unsigned(top), unsigned(stop), unsigned(entries))
        multiply(rows, run, a, line.residual)
        for row in range(run[0], run[1], unsigned(k)):
            for r in range(k):
                line.residual[row + r] -= rows.reference[row + r]
            update_group(rows, line.residual, row, k)
        add_transposed(rows, run, rows.force, net)
        top = stop
    return True


@inline
def list_islands(
    rows: Rows, lists: Lists, dofs: Dofs, w: int, top: int, count: int, least: Vector, is_open: Any
) -> None:
    """Make one world's lists, and gather each island's tolerance and flag at its first dof."""
    next_dof, first_run, end = lists.next_dof[w], lists.first_run[w], top + count
    for i in range(len(least)):
        island, next_dof[i], first_run[i] = unsigned(dofs.island[w, i]), -1, -1
        if i != island:
            next_dof[i], next_dof[island] = next_dof[island], i
            least[island] += least[i]
            was_open, is_open[dofs.block[i]] = is_open[dofs.block[i]], False
            is_open[dofs.block[island]] |= was_open
    while top < end:
        if lists.entries[top]:
            island = dofs.island[w, rows.columns[top, 0]]
            lists.next_run[top], first_run[island] = first_run[island], top
        top += rows.alike[top]


@inline
def advance(
    rows: Rows,
    line: Line,
    lists: Lists,
    w: int,
    island: int,
    a: Vector,
    p: Vector,
    net: Vector,
    least: Vector,
    k: int,
) -> bool:
    """Move an island to the least cost along p. Return whether it needs another iteration."""
    next_dof, first, i, descent = lists.next_dof[w], lists.first_run[w, island], island, 0.0
    while i >= 0:
        i, descent = next_dof[unsigned(i)], descent + p[unsigned(i)] * net[unsigned(i)]
    top, slope, curvature = first, -descent, descent
    while top >= 0:  # take the constraints' terms out of both, which leaves the inertia's
        run, top = open_run(rows, lists, top)
        multiply(rows, run, p, line.rate)
        for row in range(run[0], run[1], unsigned(k)):
            for r in range(k):
                line.old[row + r] = rows.force[row + r]
                line.foretold[row + r] = foretold = weigh(rows, line.rate, row, r, k)
                slope += line.rate[row + r] * rows.force[row + r]
                curvature -= line.rate[row + r] * foretold
    step, i = search_line(rows, line, lists, first, descent, slope, curvature, k), island
    while i >= 0:
        i, dof = next_dof[unsigned(i)], unsigned(i)
        a[dof], net[dof] = a[dof] + step * p[dof], (1 - step) * net[dof]
    top = first
    while top >= 0:
        run, top = open_run(rows, lists, top)
        for r in range(run[0], run[1]):
            surprise = step * line.foretold[r] + rows.force[r] - line.old[r]
            line.old[r] = surprise if abs(surprise) > ROUNDING * abs(line.old[r]) else 0.0
        add_transposed(rows, run, line.old, net)
    i, squares = island, 0.0
    while i >= 0:
        i, squares = next_dof[unsigned(i)], squares + net[unsigned(i)] ** 2
    # By convexity, the step has gained no more than step · descent.
    return not (squares <= least[island] ** 2 or step * descent <= least[island])


@inline
def search_line(
    rows: Rows,
    line: Line,
    lists: Lists,
    first: int,
    descent: float,
    slope: float,
    curvature: float,
    k: int,
) -> float:
    """Take the rows to where the cost's slope, −descent at first, is 0: Newton in a bracket."""
    step, trial, low, high = 0.0, 1.0, 0.0, np.inf
    for _ in range(MOST_TRIALS):
        top, change, step = first, trial - step, trial
        d1, d2 = slope + step * curvature, curvature
        while top >= 0:
            run, top = open_run(rows, lists, top)
            for row in range(run[0], run[1], unsigned(k)):
                for r in range(k):
                    line.residual[row + r] += change * line.rate[row + r]
                update_group(rows, line.residual, row, k)
                for r in range(k):
                    d1 -= line.rate[row + r] * rows.force[row + r]
                    d2 += line.rate[row + r] * weigh(rows, line.rate, row, r, k)
        if abs(d1) <= SLOPE_REDUCTION * descent:
            break
        low, high = (step, high) if d1 < 0 else (low, step)
        trial = step - d1 / d2 if low < step - d1 / d2 < high else min((low + high) / 2, 2 * step)
    return step


@inline
def open_run(rows: Rows, lists: Lists, top: int) -> tuple[tuple, int]:
    """Its first row, the row after it and its number of entries; and its island's next run."""
    run = unsigned(top), unsigned(top + rows.alike[top]), unsigned(lists.entries[top])
    return run, lists.next_run[top]


# The products take four rows of a run at a time, which share their columns. The last may repeat.


@inline
def multiply(rows: Rows, run: tuple, x: Vector, y: Vector) -> None:
    """y ← J x"""
    J, (top, stop, entries), last = rows.J, run, unsigned(run[1] - 1)
    for a in range(top, stop, unsigned(4)):
        b, c, d = min(unsigned(a + 1), last), min(unsigned(a + 2), last), min(unsigned(a + 3), last)
        ya = yb = yc = yd = 0.0
        for e in range(entries):
            known = x[rows.columns[top, e]]
            ya, yb = ya + J[a, e] * known, yb + J[b, e] * known
            yc, yd = yc + J[c, e] * known, yd + J[d, e] * known
        y[a], y[b], y[c], y[d] = ya, yb, yc, yd


@inline
def add_transposed(rows: Rows, run: tuple, f: Vector, y: Vector) -> None:
    """y += Jᵀ f"""
    J, (top, stop, entries), last = rows.J, run, unsigned(run[1] - 1)
    for a in range(top, stop, unsigned(4)):
        b, c, d = min(unsigned(a + 1), last), min(unsigned(a + 2), last), min(unsigned(a + 3), last)
        fa, fb, fc, fd = f[a], f[b] * (b > a), f[c] * (c > b), f[d] * (d > c)
        if (fa != 0) | (fb != 0) | (fc != 0) | (fd != 0):
            for e in range(entries):
                y[rows.columns[top, e]] += J[a, e] * fa + J[b, e] * fb + J[c, e] * fc + J[d, e] * fd


@inline
def add_inertia(M: tuple, w: int, sign: float, x: Vector, y: Vector, diagonal: Vector) -> None:
    """y += sign · M x, from M's lower triangle."""
    values, columns, start = M[0][w], M[1], M[2]
    for i in range(len(x)):
        total, own, mass = 0.0, sign * x[i], 0.0
        for e in range(start[i], start[i + 1]):
            total, mass = total + values[e] * x[columns[e]], values[e] if columns[e] == i else mass
            y[columns[e]] += values[e] * own
        y[i], diagonal[i] = y[i] + sign * total - mass * own, mass


@inline
def weigh(rows: Rows, x: Vector, row: int, r: int, k: int) -> float:
    """The number r of D x, in the group that starts at this row."""
    total = rows.D[(row + r) * k] * x[row]
    for j in range(1, k):
        total += rows.D[(row + r) * k + j] * x[row + j]
    return total


# A row that is in no cone is a spring whose force is clipped. A cone's residual, scaled by its
# friction, has a normal part N and a tangential part of length T. The contact is apart if N ≥ μ T,
# and sticks if μ N + T ≤ 0: then each row is a spring. Between them it slides, at the cost
# ½ weight (N − μ T)², where weight = stiffness / (μ² + μ⁴). Padding is zero, and adds nothing.


@inline
def update_group(rows: Rows, x: Vector, row: int, k: int) -> None:
    """One group's force and D, from its residual."""
    friction, D, corner = rows.friction, rows.D, row * k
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
