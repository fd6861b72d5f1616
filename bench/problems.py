"""The meshes and dense batches that are timed, and the real matrices of `BLOCKSOLVE_CORPUS`."""

import os
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import scipy.sparse as sp

# Smaller matrices of the corpus would time the call, not the solver.
FEWEST_CORPUS_ROWS = 1001

# The steps along which a node is tied to its neighbours. A cloth has stretch, shear and bending
# springs; a solid has the edges of each cube's six tetrahedra.
_CLOTH_STEPS: list[tuple[int, ...]] = [(1, 0), (0, 1), (1, 1), (2, 0), (0, 2)]
_SOLID_STEPS = [step for step in product((0, 1), repeat=3) if any(step)]


def poisson(*shape: int) -> sp.csr_array:
    """The finite-difference Laplacian of a grid, with Dirichlet boundaries."""
    n = int(np.prod(shape))
    tail, head = _edges(shape, [tuple(step) for step in np.eye(len(shape), dtype=int)])
    links = sp.coo_array((np.ones(len(tail)), (tail, head)), shape=(n, n))
    return _compact(2 * len(shape) * sp.eye_array(n) - links - links.T)


def springs(*shape: int, stiffness: float = 100.0) -> sp.csr_array:
    """`M + h²K` for unit masses tied by springs: a wavy cloth in 2-D, a soft solid in 3-D.

    Each node has three rows, and every 3×3 block is full.
    """
    rng = np.random.default_rng(0)
    points = np.argwhere(np.ones(shape)).astype(float)
    if len(shape) == 2:
        u, v = points.T
        points = np.column_stack([u, v, 3 * np.sin(u / 9) * np.cos(v / 7)])
    points += rng.normal(scale=0.15, size=points.shape)
    tail, head = _edges(shape, _CLOTH_STEPS if len(shape) == 2 else _SOLID_STEPS)
    along = points[head] - points[tail]
    along /= np.linalg.norm(along, axis=1, keepdims=True)
    blocks = np.einsum("ei,ej->eij", along, along) + 0.05 * np.eye(3)
    blocks *= stiffness * rng.uniform(0.5, 1.5, (len(blocks), 1, 1))

    count = len(tail)
    incidence = _selection(head, len(points)) - _selection(tail, len(points))
    stretch = sp.kron(incidence, sp.eye_array(3), format="csr")
    law = sp.bsr_array((blocks, np.arange(count), np.arange(count + 1))).tocsr()
    lower = sp.tril(stretch.T @ law @ stretch + sp.eye_array(3 * len(points)))
    return _compact(lower + sp.tril(lower, -1).T)  # symmetric to the bit


def dense_batch(worlds: int, n: int, dtype: type = np.float64) -> np.ndarray:
    """A stack of different, well-conditioned positive definite matrices."""
    noise = np.random.default_rng(n).standard_normal((worlds, n, n), dtype)
    stack = np.add(noise, noise.mT, order="C")
    # The norm of the noise is near 2√(2n). The shift is many standard deviations beyond that.
    stack += (3 * (2 * n) ** 0.5 + 10) * np.eye(n, dtype=dtype)
    return stack


def vectors(*shape: int, dtype: type = np.float64) -> np.ndarray:
    """Right-hand sides."""
    return np.random.default_rng(1).standard_normal(shape, dtype)


def meshes(tiny: bool) -> dict[str, Callable[[], sp.csr_array]]:
    """The generators of the synthetic sparse matrices, by name."""
    square, cube, solid, cloth = (12, 5, 3, 6) if tiny else (500, 40, 22, 200)
    return {
        "poisson2d": partial(poisson, square, square),
        "poisson3d": partial(poisson, cube, cube, cube),
        "solid": partial(springs, solid, solid, solid),
        "cloth": partial(springs, cloth, cloth),
    }


def corpus_matrices() -> dict[str, Callable[[], sp.csr_array]]:
    """The loaders of the corpus's larger positive definite matrices, by name."""
    return {
        path.stem: partial(_load, path)
        for path in corpus_files("spd")
        if _rows(path) >= FEWEST_CORPUS_ROWS
    }


def corpus_files(folder: str) -> list[Path]:
    """The arrays in one folder of the corpus; none if there is no corpus."""
    root = os.environ.get("BLOCKSOLVE_CORPUS")
    return sorted(Path(root, folder).glob("*.npz")) if root else []


def _edges(shape: tuple[int, ...], steps: list[tuple[int, ...]]) -> tuple[np.ndarray, np.ndarray]:
    """The two ends of every step that stays inside the grid."""
    nodes = np.argwhere(np.ones(shape))
    reached = nodes + np.array(steps)[:, None]
    inside = (reached < shape).all(axis=2)
    return np.nonzero(inside)[1], np.ravel_multi_index(tuple(reached[inside].T), shape)


def _selection(nodes: np.ndarray, n: int) -> sp.csr_array:
    return sp.eye_array(n, format="csr")[nodes]


def _compact(matrix: sp.sparray) -> sp.csr_array:
    """Sorted rows and 32-bit indices, which every peer takes without a conversion."""
    rows = sp.csr_array(matrix)
    rows.sum_duplicates()
    arrays = rows.data, rows.indices.astype(np.int32), rows.indptr.astype(np.int32)
    return sp.csr_array(arrays, shape=rows.shape)


def _load(path: Path) -> sp.csr_array:
    return _compact(sp.load_npz(path))


def _rows(path: Path) -> int:
    with np.load(path) as arrays:
        return int(arrays["shape"][0])
