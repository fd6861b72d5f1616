"""The meshes and dense batches that are timed, and the real matrices of `BLOCKSOLVE_CORPUS`."""

import os
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

# Smaller matrices of the corpus would time the call, not the solver.
FEWEST_CORPUS_ROWS = 1001

# The steps along which a node is tied to its neighbours. A cloth has stretch, shear and bending
# springs; a solid has the edges of each cube's six tetrahedra.
_CLOTH_STEPS: list[tuple[int, ...]] = [(1, 0), (0, 1), (1, 1), (2, 0), (0, 2)]
_SOLID_STEPS = [step for step in product((0, 1), repeat=3) if any(step)]
# The ratio of specific heats of air.
_GAMMA = 1.4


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


def soft_solid(side: int) -> sp.bsr_array:
    """A cube of springs in 3×3 blocks, soft enough for `cg` with block Jacobi."""
    return springs(side, side, side, stiffness=10).tobsr((3, 3)).sorted_indices()


def euler(shape: tuple[int, ...], cfl: float = 25.0, seed: int = 0) -> sp.bsr_array:
    """The matrix of an implicit step of the 3-D Euler equations near Mach 0.8, in 5×5 blocks.

    Cells meet along the solid's edges, through first-order Rusanov fluxes, and a far-field face
    closes each outer cell. The flux Jacobians of a closed cell's own state cancel, so a diagonal
    block is a multiple of the identity.
    """
    points = np.argwhere(np.ones(shape)).astype(float)
    points += np.random.default_rng(seed).normal(scale=0.1, size=points.shape)
    tail, head = _edges(shape, _SOLID_STEPS)
    normals = points.take(head, axis=0) - points.take(tail, axis=0)
    normals /= np.einsum("fd,fd->f", normals, normals)[:, None]
    return _rusanov(points, tail, head, normals, cfl)


def euler_on_mesh(path: Path, cfl: float = 25.0) -> sp.bsr_array:
    """The same on the median dual of one of SU2's meshes. In 2-D the blocks are 4×4."""
    with np.load(path) as mesh:
        points, cells = mesh["points"], mesh["tets" if "tets" in mesh else "triangles"]
        if "quads" in mesh:
            cells = np.vstack([cells, mesh["quads"][:, :3], mesh["quads"][:, [0, 2, 3]]])
    n, d = points.shape
    spans = points[cells[:, 1:]] - points[cells[:, :1]]
    gradients = np.vstack([-np.ones(d), np.eye(d)]) @ np.linalg.inv(spans).swapaxes(1, 2)
    gradients *= abs(np.linalg.det(spans))[:, None, None]
    # A simplex's share of the face between two corners lies along their gradients' difference.
    first, second = np.triu_indices(d + 1, 1)
    a, b = cells[:, first].astype(np.int64), cells[:, second].astype(np.int64)
    shares = (gradients[:, second] - gradients[:, first]) * np.sign(b - a)[..., None]
    edges, owner = np.unique(np.minimum(a, b) * n + np.maximum(a, b), return_inverse=True)
    normals = np.zeros((len(edges), 3))
    np.add.at(normals[:, :d], owner.ravel(), shares.reshape(-1, d))
    A = _rusanov(10 * np.pad(points, [(0, 0), (0, 3 - d)]), *np.divmod(edges, n), normals, cfl)
    kept = [*range(d + 1), 4]
    return sp.bsr_array((np.ascontiguousarray(A.data[:, kept][..., kept]), A.indices, A.indptr))


def _rusanov(
    points: np.ndarray, tail: np.ndarray, head: np.ndarray, normals: np.ndarray, cfl: float
) -> sp.bsr_array:
    """Each face's normal points from its tail to its head, and has its area."""
    wave, n = np.sin(points / 5), len(points)
    velocity, sound = [0.8, 0.03, 0] + 0.1 * np.roll(wave, -1, axis=1), 1 + 0.05 * wave[:, 0]

    def fastest_wave(cells: np.ndarray, normals: np.ndarray) -> np.ndarray:
        flow = np.einsum("fd,fd->f", velocity.take(cells, axis=0), normals)
        return abs(flow) + sound[cells] * np.sqrt(np.einsum("fd,fd->f", normals, normals))

    speed = np.maximum(fastest_wave(tail, normals), fastest_wave(head, normals))
    around = np.bincount(tail, speed, n) + np.bincount(head, speed, n)
    far = np.column_stack([np.bincount(head, d, n) - np.bincount(tail, d, n) for d in normals.T])
    cells = np.arange(n)
    own = around / cfl + (around + fastest_wave(cells, far)) / 2

    # A block is a weighted sum of its column's three flux Jacobians and the identity. One sparse
    # product writes them all in place, with no temporary of their size.
    rows, columns = np.concatenate([cells, tail, head]), np.concatenate([cells, head, tail])
    weights = np.zeros((len(rows), 1, 4))
    weights[n:, 0, :3] = np.concatenate([normals / 2, normals / -2])
    weights[:, 0, 3] = np.concatenate([own, speed / -2, speed / -2])
    order = np.argsort(rows * n + columns, kind="stable")
    weights, indices = weights.take(order, axis=0), columns[order].astype(np.int32)
    mix = sp.bsr_array((weights, indices, np.arange(len(rows) + 1)), shape=(len(rows), 4 * n))
    blocks = mix @ _flux_jacobians(velocity, sound).reshape(4 * n, 25)
    indptr = np.append(0, np.cumsum(np.bincount(rows))).astype(np.int32)
    return sp.bsr_array((blocks.reshape(-1, 5, 5), indices, indptr), shape=(5 * n, 5 * n))


def channel_flow(cells: int, reynolds: float = 0.0) -> sp.csr_array:
    """Taylor-Hood flow in a square channel with one open end. It needs scikit-fem.

    This is Stokes's symmetric saddle point; with `reynolds`, it is Oseen's, in a wavy wind.
    """
    import skfem
    from skfem.helpers import ddot, dot, grad, mul

    def momentum(u: Any, v: Any, at: Any) -> Any:
        x, y = at.x
        wind = reynolds * np.array([4 * y * (1 - y), 0.3 * np.sin(6 * x)])
        return ddot(grad(u), grad(v)) + dot(mul(grad(u), wind), v)

    elements = skfem.ElementVector(skfem.ElementTriP2()), skfem.ElementTriP1()
    A, basis = _saddle_point(cells, *elements, momentum, sign=-1)
    walls = basis.mesh.facets_satisfying(lambda x: ~np.isclose(x[0], 1), boundaries_only=True)
    free = np.delete(np.arange(A.shape[0]), basis.get_dofs(walls).all())
    return _compact(A[free][:, free])


def mixed_poisson(cells: int) -> sp.csr_array:
    """The saddle point of Raviart-Thomas fluxes and constant pressures. It needs scikit-fem."""
    import skfem
    from skfem.helpers import dot

    elements = skfem.ElementTriRT0(), skfem.ElementTriP0()
    return _saddle_point(cells, *elements, lambda u, v, _: dot(u, v), sign=1)[0]


def dense_batch(worlds: int, n: int, dtype: type = np.float64) -> np.ndarray:
    """A stack of different, well-conditioned positive definite matrices."""
    noise = np.random.default_rng(n).standard_normal((worlds, n, n), dtype)
    stack = np.add(noise, noise.mT, order="C")
    # The norm of the noise is near 2√(2n). The shift is many standard deviations beyond that.
    stack += (3 * (2 * n) ** 0.5 + 10) * np.eye(n, dtype=dtype)
    return stack


def cloth_elements(side: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes of a square cloth's triangles, and a symmetric 9×9 matrix for each."""
    corner = np.arange(side * side).reshape(side, side)[:-1, :-1].reshape(-1, 1)
    triangles = np.add(corner, [0, 1, side, 1, side + 1, side]).reshape(-1, 3)
    return triangles, dense_batch(len(triangles), 9)


def coo_assembler(
    elements: np.ndarray, matrices: np.ndarray, blocksize: int
) -> Callable[[], sp.csr_array]:
    """SciPy's way to add up element matrices, with each entry's row and column worked out once."""
    dofs = (blocksize * elements[:, :, None] + np.arange(blocksize)).astype(np.int32)
    dofs, shape = dofs.reshape(len(elements), -1), (int(dofs.max()) + 1,) * 2
    places = np.repeat(dofs, dofs.shape[1], 1).ravel(), np.tile(dofs, dofs.shape[1]).ravel()
    return lambda: sp.coo_array((matrices.ravel(), places), shape=shape).tocsr()


def contacts(side: int, count: int) -> sp.csr_array:
    """The Jacobian of a cube's contacts: each row is a normal, at one node of the same face."""
    rng = np.random.default_rng(2)
    nodes = side * rng.choice(side * side, count, replace=False)
    columns = (3 * nodes[:, None] + np.arange(3)).ravel()
    arrays = rng.standard_normal(3 * count), columns, 3 * np.arange(count + 1)
    return _compact(sp.csr_array(arrays, shape=(count, 3 * side**3)))


def vectors(*shape: int, dtype: type = np.float64) -> np.ndarray:
    """Right-hand sides."""
    return np.random.default_rng(1).standard_normal(shape, dtype)


def block_jacobi(A: sp.bsr_array) -> sp.bsr_array:
    """The inverses of the diagonal blocks, for the peers that have no such preconditioner."""
    rows = np.arange(len(A.indptr), dtype=np.int32)
    diagonal = A.data[A.indices == np.repeat(rows[:-1], np.diff(A.indptr))]
    return sp.bsr_array((np.linalg.inv(diagonal), rows[:-1], rows), shape=A.shape)


def corpus_matrices(folder: str) -> dict[str, Callable[[], sp.csr_array]]:
    """The loaders of the larger matrices in one folder of the corpus, by name."""
    return {
        path.stem: partial(_load, path)
        for path in corpus_files(folder)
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


def _flux_jacobians(velocity: np.ndarray, sound: np.ndarray) -> np.ndarray:
    """For each cell, ∂F/∂(ρ, ρu, E) of the flux along each axis, and then the identity.

    That flux is `u·(ρ, ρu, E + p)` plus the pressure on its own momentum, for the speed `u` along
    the axis. The rest is the product rule.
    """
    one, kinetic = np.ones(len(sound)), (velocity**2).sum(axis=1) / 2
    carried = np.column_stack([one, velocity, sound**2 / (_GAMMA - 1) + kinetic])
    pressure = (_GAMMA - 1) * np.column_stack([kinetic, -velocity, one])
    jacobians = np.zeros((len(sound), 4, 5, 5))
    for axis, u in enumerate(velocity.T[:, :, None]):
        jacobian = u[:, None] * np.eye(5)
        jacobian[:, :, 0] -= u * carried
        jacobian[:, :, 1 + axis] += carried
        jacobian[:, 1 + axis] += pressure
        jacobian[:, 4] += u * pressure
        jacobians[:, axis] = jacobian
    jacobians[:, 3] = np.eye(5)
    return jacobians


def _saddle_point(
    cells: int, velocity: Any, pressure: Any, form: Callable, sign: int
) -> tuple[sp.csr_array, Any]:
    """A form on the unit square, bordered by `sign` times the divergence; and the form's basis."""
    import skfem
    from skfem.helpers import div

    ticks = np.linspace(0, 1, cells + 1)
    basis = skfem.Basis(skfem.MeshTri.init_tensor(ticks, ticks), velocity)
    divergence = skfem.BilinearForm(lambda u, q, _: sign * div(u) * q)
    K = skfem.BilinearForm(form).assemble(basis)
    B = divergence.assemble(basis, basis.with_element(pressure))
    return _compact(sp.block_array([[K, B.T], [B, None]])), basis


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
