"""A mesh of tetrahedra, and the element matrices of an elastic solid on it."""

import itertools
import math

import numpy as np

SHEAR, BULK = 1.0, 10.0


def tetrahedra(count: int) -> tuple[np.ndarray, np.ndarray]:
    """The points of a jittered cubic grid, and `count` tetrahedra that fill its cells by sixes."""
    side = math.ceil((count / 6) ** (1 / 3)) + 1
    points = np.indices((side,) * 3).reshape(3, -1).T
    corners = np.flatnonzero((points < side - 1).all(axis=1))
    paths = [np.cumsum([0, *steps]) for steps in itertools.permutations([1, side, side**2])]
    elements = (corners[:, None, None] + np.array(paths)).reshape(-1, 4)[:count]
    return points + np.random.default_rng(0).uniform(-0.1, 0.1, points.shape), elements


def neo_hookean(corners: np.ndarray, squeezed: np.ndarray) -> np.ndarray:
    """The 12×12 Hessian of μ (‖F‖² / 2 − log J) + λ log² J / 2 for each of these tetrahedra.

    The `squeezed` ones are indefinite. The others are stretched a little, and are semidefinite with
    the translations as their null space.
    """
    edges = corners[:, 1:] - corners[:, :1]
    gradients = np.vstack([-np.ones(3), np.eye(3)]) @ np.linalg.inv(edges).swapaxes(1, 2)
    noise = np.random.default_rng(1).uniform(-1, 1, edges.shape)
    F = np.where(squeezed[:, None, None], 0.7 * np.eye(3) + 0.1 * noise, 1.02 * np.eye(3))
    deformed, log_J = gradients @ np.linalg.inv(F), np.log(np.linalg.det(F))
    K = SHEAR * np.einsum("eak,ebk,ij->eaibj", gradients, gradients, np.eye(3))
    K += np.einsum("e,eaj,ebi->eaibj", SHEAR - BULK * log_J, deformed, deformed)
    K += BULK * np.einsum("eai,ebj->eaibj", deformed, deformed)
    return K.reshape(-1, 12, 12) * abs(np.linalg.det(edges))[:, None, None] / 6
