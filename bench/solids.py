"""Linear finite elements on triangles and tetrahedra: the meshes that multigrid is measured on."""

import itertools
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

STEEL, POISSON_RATIO = 2e11, 0.3


def box(*cells: int) -> tuple[np.ndarray, np.ndarray]:
    """The points of a grid of unit cells, and the simplices around each cell's diagonal."""
    shape = np.add(cells, 1)
    points = np.indices(shape).reshape(len(cells), -1).T
    corners = np.flatnonzero((points < cells).all(axis=1))
    steps = [shape[axis + 1 :].prod() for axis in range(len(cells))]
    paths = np.array([np.cumsum([0, *order]) for order in itertools.permutations(steps)])
    return points.astype(float), (corners[:, None, None] + paths).reshape(-1, len(cells) + 1)


def diffusion(points: np.ndarray, cells: np.ndarray, coefficient: ArrayLike = 1) -> sp.csr_array:
    """With no boundary held. `coefficient` may be by cell."""
    gradients, volumes = _gradients(points, cells)
    return _sum(np.einsum("e,eak,ebk->eab", volumes * coefficient, gradients, gradients), cells)


def stiffness(points: np.ndarray, cells: np.ndarray, modulus: ArrayLike = STEEL) -> sp.csr_array:
    """That of a free, elastic body. Young's `modulus` may be by cell."""
    g, volumes = _gradients(points, cells)
    axes = points.shape[1]
    K = np.einsum("eak,ebk,ij->eaibj", g, g, np.eye(axes)) + np.einsum("eaj,ebi->eaibj", g, g)
    K += 2 * POISSON_RATIO / (1 - 2 * POISSON_RATIO) * np.einsum("eai,ebj->eaibj", g, g)
    K *= (volumes * modulus / (2 + 2 * POISSON_RATIO)).reshape(-1, 1, 1, 1, 1)
    rows = (cells[:, :, None] * axes + np.arange(axes)).reshape(len(cells), -1)
    return _sum(K.reshape(*rows.shape, -1), rows)


def clamped(
    A: sp.csr_array, points: np.ndarray, held: np.ndarray
) -> tuple[sp.csr_array, np.ndarray]:
    """The matrix and the points, less the nodes that are `held`: a bool for each."""
    free = np.flatnonzero(~held.repeat(A.shape[0] // len(points)))
    return A[free][:, free].sorted_indices(), points[~held]


def cantilever(*cells: int) -> tuple[sp.csr_array, np.ndarray]:
    """A steel beam that is clamped at x = 0, and its free nodes."""
    points, simplices = box(*cells)
    return clamped(stiffness(points, simplices), points, points[:, 0] == 0)


def stored(path: Path) -> tuple[sp.csr_array, np.ndarray]:
    """The same for one of SOFA's meshes, which names its fixed nodes."""
    with np.load(path) as mesh:
        points, held = mesh["points"].astype(float), mesh["fixed"]
        A = stiffness(points, mesh["tets"], 1e4)
    return clamped(A, points, np.isin(np.arange(len(points)), held))


def _gradients(points: np.ndarray, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each cell's shape functions; and its volume, but for a common factor."""
    edges, axes = points[cells[:, 1:]] - points[cells[:, :1]], points.shape[1]
    gradients = np.vstack([-np.ones(axes), np.eye(axes)]) @ np.linalg.inv(edges).swapaxes(1, 2)
    return gradients, abs(np.linalg.det(edges))


def _sum(elements: np.ndarray, rows: np.ndarray) -> sp.csr_array:
    i, j = np.broadcast_arrays(rows[:, :, None].astype(np.int32), rows[:, None].astype(np.int32))
    A = sp.coo_array((elements.ravel(), (i.ravel(), j.ravel()))).tocsr()
    return (A + A.T.tocsr()) / 2
