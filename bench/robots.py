"""Batches of inertia matrices: our humanoid's, and those of the corpus's robots."""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

HUMANOID = Path(__file__).with_name("humanoid.xml")


class Inertia(NamedTuple):
    """One lower triangle in compressed rows, with a row of values for each world."""

    values: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray

    @property
    def n(self) -> int:
        return len(self.indptr) - 1

    @property
    def rows(self) -> np.ndarray:
        """The row of each entry."""
        return np.repeat(np.arange(self.n), np.diff(self.indptr))

    @property
    def parents(self) -> np.ndarray:
        """The parent of each degree of freedom, or -1: the column just before the diagonal."""
        return np.where(np.diff(self.indptr) > 1, self.indices[self.indptr[1:] - 2], -1)

    def dense(self) -> np.ndarray:
        """The whole matrices, as a stack."""
        stack = np.zeros((len(self.values), self.n, self.n), self.values.dtype)
        stack[:, self.rows, self.indices] = stack[:, self.indices, self.rows] = self.values
        return stack


def humanoids(worlds: int) -> Inertia:
    """The humanoid in random poses; without MuJoCo, random values on the same pattern."""
    if find_spec("mujoco") is None:
        return random_inertia(humanoid_parents(), worlds)
    import mujoco

    model = mujoco.MjModel.from_xml_path(str(HUMANOID))
    data, rng = mujoco.MjData(model), np.random.default_rng(0)
    values = np.empty((worlds, len(model.M_colind)))
    for world in values:
        data.qpos[:] = model.qpos0 + rng.uniform(-0.7, 0.7, model.nq)
        mujoco.mj_fwdPosition(model, data)
        world[:] = data.M
    return Inertia(values, model.M_colind.copy(), np.append(model.M_rowadr, values.shape[1]))


def humanoid_parents() -> list[int]:
    """The parent of each of the humanoid's degrees of freedom, read from its model file."""
    parents: list[int] = []

    def visit(body: ElementTree.Element, last: int) -> None:
        for _ in range(6 * len(body.findall("freejoint")) + len(body.findall("joint"))):
            parents.append(last)
            last = len(parents) - 1
        for child in body.findall("body"):
            visit(child, last)

    for world in ElementTree.parse(HUMANOID).findall("worldbody"):
        visit(world, -1)
    return parents


def random_inertia(parents: list[int], worlds: int) -> Inertia:
    """`I + JᵀJ`, where row `i` of `J` is random on `i` and its ancestors: a tree's pattern."""
    n = len(parents)
    moves = np.eye(n, dtype=bool)
    for dof, parent in enumerate(parents):
        if parent >= 0:
            moves[dof] |= moves[parent]
    J = np.random.default_rng(0).standard_normal((worlds, n, n)) * moves
    values = np.ascontiguousarray((J.mT @ J + np.eye(n))[:, moves])
    return Inertia(values, np.nonzero(moves)[1], np.append(0, np.cumsum(moves.sum(axis=1))))


def implicit_step(M: Inertia) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
    """`M` plus a skew term, as a stack and as the arrays of whole compressed rows.

    The term stands for an implicit integrator's velocity derivatives. Each of its entries is
    about a tenth of the inertia's.
    """
    noise = np.random.default_rng(3).normal(scale=0.07, size=(len(M.values), M.n, M.n))
    stack = M.dense() * (1 + noise - noise.mT)
    stored = M._replace(values=np.ones((1, len(M.indices)), bool)).dense()[0]
    indptr = np.append(0, np.cumsum(stored.sum(axis=1)))
    return stack, (np.ascontiguousarray(stack[:, stored]), np.nonzero(stored)[1], indptr)


def recorded(path: Path, worlds: int) -> Inertia:
    """A robot of the corpus, its poses repeated. Large scenes get fewer worlds."""
    with np.load(path) as arrays:
        poses, indices, indptr = arrays["data"], arrays["indices"], arrays["indptr"]
    n = len(indptr) - 1
    # An MjData takes over a kilobyte for each degree of freedom.
    worlds = min(worlds, 64 if n > 1000 else 256 if n > 200 else worlds)
    return Inertia(poses[np.arange(worlds) % len(poses)], indices, indptr)
