"""A soft beam of tetrahedra sags onto the floor: one pattern, and new values at every step.

The material is corotated linear elasticity, and each implicit Euler step solves
(M + h C + h² K) v' = M v + h f + Jᵀ λ. The floor's impulses λ never enter the factor: they come
from a small dense problem in J A⁻¹ Jᵀ.

Run it with `python examples/soft_beam.py`.
"""

import argparse
import itertools
import time
from typing import Any

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.sparse
from _common import at_least, picture_path, progress, save_picture

import blocksolve as bs

TIME_STEP, DAMPING, GRAVITY = 0.02, 3.0, np.array([0.0, 0.0, -9.81])
CELL, DENSITY = 0.025, 1000.0  # m, kg/m³
LAMBDA, MU = 2e5, 1e5  # Lamé's constants, in Pa
DROP = 0.25  # from the beam to the floor, in beam lengths


def box_mesh(shape: tuple[int, int, int]) -> tuple[np.ndarray, np.ndarray]:
    """A grid of nodes, and six tetrahedra to a cell: one for each path along its edges."""
    origins = np.argwhere(np.ones(np.subtract(shape, 1)))
    paths = np.cumsum([[(0, 0, 0), *axes] for axes in itertools.permutations(np.eye(3))], axis=1)
    corners = (origins[:, None, None] + paths.astype(int)).reshape(-1, 4, 3)
    return CELL * np.argwhere(np.ones(shape)), corners @ [shape[1] * shape[2], shape[2], 1]


class Beam:
    """A box whose end at x = 0 is held."""

    def __init__(self, shape: tuple[int, int, int]) -> None:
        self.shape = shape
        self.position, self.tetrahedra = box_mesh(shape)
        self.velocity = np.zeros_like(self.position)
        self.floor = -DROP * self.position[:, 0].max()
        self.held = self.position[:, 0] == 0
        self.underside = np.flatnonzero((self.position[:, 2] == 0) & ~self.held)

        corners = np.insert(self.position[self.tetrahedra], 3, 1.0, axis=2)
        self.volume = abs(np.linalg.det(corners)) / 6
        self.gradients = np.linalg.inv(corners)[:, :3].mT  # of the four shape functions
        shares = np.repeat(DENSITY * self.volume / 4, 4)
        self.mass = np.bincount(self.tetrahedra.ravel(), shares)
        self.assembler = bs.Assembler(
            len(self.position), self.tetrahedra, blocksize=3, fixed=np.flatnonzero(self.held)
        )

    def system(self, out: Any = None) -> tuple[bs.BSR, np.ndarray]:
        """M + h C + h² K, and the momentum that it turns into the next velocity."""
        stiffness, force = self._elasticity()
        inertia = np.repeat((1 + TIME_STEP * DAMPING) * self.mass, 3)
        A = self.assembler.assemble(TIME_STEP**2 * stiffness, diagonal=inertia, out=out)
        momentum = self.mass[:, None] * (self.velocity + TIME_STEP * GRAVITY)
        momentum[self.held] = 0
        return A, momentum.ravel() + self.assembler.assemble_vector(TIME_STEP * force)

    def floor_impulse(self, factor: Any, velocity: np.ndarray) -> np.ndarray:
        """Jᵀ λ, for the least λ ≥ 0 that keeps the underside above the floor."""
        gaps = self.position[:, 2] + TIME_STEP * velocity[2::3] - self.floor
        near = self.underside[gaps[self.underside] < CELL]
        if len(near) == 0:
            return np.zeros_like(velocity)
        J = scipy.sparse.eye_array(len(velocity), format="csr")[3 * near + 2]
        # With L Lᵀ = J A⁻¹ Jᵀ, the contact conditions say that λ minimises ‖Lᵀ λ + L⁻¹ gaps / h‖.
        L = np.linalg.cholesky(factor.schur(J))
        target = scipy.linalg.solve_triangular(L, -gaps[near] / TIME_STEP, lower=True)
        return J.T @ scipy.optimize.nnls(L.T, target)[0]

    def move(self, velocity: np.ndarray) -> None:
        self.velocity = velocity.reshape(-1, 3)
        self.position += TIME_STEP * self.velocity

    def _elasticity(self) -> tuple[np.ndarray, np.ndarray]:
        """The 12×12 stiffness of each tetrahedron, and the forces on its corners."""
        deformation = self.position[self.tetrahedra].mT @ self.gradients
        U, _, Vt = np.linalg.svd(deformation)
        U[:, :, 2] *= np.sign(np.linalg.det(deformation))[:, None]  # never a reflection
        rotation = U @ Vt
        strain = rotation.mT @ deformation - np.eye(3)
        stress = 2 * MU * strain + LAMBDA * np.einsum("eii,jk->ejk", strain, np.eye(3))
        force = -self.volume[:, None, None] * self.gradients @ (rotation @ stress).mT

        turned = self.gradients @ rotation.mT
        products = np.einsum("eai,ebj->eaibj", turned, turned)
        shear = products.swapaxes(2, 4) + np.einsum("eakbk,ij->eaibj", products, np.eye(3))
        stiffness = (LAMBDA * products + MU * shear).reshape(-1, 12, 12)
        return self.volume[:, None, None] * stiffness, force.reshape(-1, 12)


def draw(figure: Any, beam: Beam) -> None:
    """The beam's near side, coloured by how much each cell has lengthened."""
    side = beam.position.reshape(*beam.shape, 3)[:, 0]
    stretch = np.linalg.norm(np.diff(side, axis=0), axis=2) / CELL - 1
    stretch = 50 * (stretch[:, 1:] + stretch[:, :-1])
    limit = abs(stretch).max()
    axes = figure.add_subplot(aspect="equal", xlabel="x (m)", ylabel="z (m)")
    cells = axes.pcolormesh(
        side[..., 0], side[..., 2], stretch, cmap="coolwarm", vmin=-limit, vmax=limit
    )
    cells.set(edgecolor="0.3", linewidth=0.3)
    axes.axhspan(beam.floor - CELL, beam.floor, color="0.4")
    axes.axvspan(-CELL, 0, color="0.4")
    axes.use_sticky_edges = False
    figure.colorbar(cells, label="stretch along the beam (%)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--length", type=int, default=40, help="nodes along the beam")
    parser.add_argument("--steps", type=at_least(1), default=40)
    parser.add_argument("--output", type=picture_path, default="soft_beam.png")
    options = parser.parse_args()
    if options.length < 2:
        parser.error("the beam needs a length of 2 or more")

    beam = Beam((options.length, 7, 7))
    print("Analysing. The first run also compiles the kernels, which takes a while.")
    A, _ = beam.system()
    factor = bs.factor(A)
    print(factor.plan)

    height, seconds = beam.position[-1, 2], 0.0
    for _ in progress(options.steps):
        A, momentum = beam.system(out=A)
        start = time.perf_counter()
        unhindered = factor.factor_solve(A.data, momentum)
        seconds += time.perf_counter() - start
        impulse = beam.floor_impulse(factor, unhindered)
        beam.move(unhindered + factor.solve(impulse))

    residual = momentum + impulse - A @ beam.velocity.ravel()
    gap = beam.position[:, 2].min() - beam.floor
    print(f"\nThe tip sank by {height - beam.position[-1, 2]:.3g} in {options.steps} steps.")
    print(f"The floor carries {np.count_nonzero(impulse)} nodes, and the least gap is {gap:.0e} m.")
    print(f"factor_solve took {1e3 * seconds / options.steps:.2f} ms a step.")
    print(f"The last residual was {np.linalg.norm(residual) / np.linalg.norm(momentum):.0e}.")
    save_picture(options.output, draw, beam)


if __name__ == "__main__":
    main()
