"""Steady flow in a lid-driven cavity, by Newton's method: one factor that changes its kind.

At rest the Jacobian of the Navier-Stokes equations is Stokes's matrix, which is symmetric and
indefinite. Once the fluid moves it is not symmetric, and the factor widens from LDLᵀ to LU by
itself. scikit-fem assembles the Taylor-Hood elements.

Run it with `python examples/cavity_flow.py`.
"""

import argparse
import time
from typing import Any

import numpy as np
import scipy.sparse
import skfem
from _common import at_least, picture_path, save_picture
from skfem.helpers import curl, dot, grad, mul
from skfem.models.general import divergence
from skfem.models.poisson import laplace, vector_laplace

import blocksolve as bs

REYNOLDS = 100, 400, 700, 1000  # Newton's method needs each flow as its guess for the next
TOLERANCE, MAX_STEPS = 1e-10, 12
# Botella and Peyret's spectral solution at Re = 1000 (1998, doi:10.1016/S0045-7930(98)00002-4):
# the extremes of the velocity across the centre lines, each with its component and its point.
PUBLISHED = {
    "least u": (0, (0.5, 0.1717), -0.388570),
    "greatest v": (1, (0.1578, 0.5), 0.376945),
    "least v": (1, (0.9092, 0.5), -0.527077),
}


@skfem.BilinearForm
def convection_derivative(u: Any, v: Any, w: Any) -> Any:
    return dot(mul(grad(u), w.flow) + mul(grad(w.flow), u), v)


@skfem.LinearForm
def vorticity(v: Any, w: Any) -> Any:
    return curl(w.flow) * v


class Cavity:
    """The unit square, whose lid slides at speed 1. `state` holds velocities, then pressures."""

    def __init__(self, cells: int) -> None:
        ticks = (1 - np.cos(np.linspace(0, np.pi, cells + 1))) / 2  # finer at the walls
        mesh = skfem.MeshTri.init_tensor(ticks, ticks)
        self.basis = skfem.Basis(mesh, skfem.ElementVector(skfem.ElementTriP2()), intorder=5)
        self.scalars = self.basis.with_element(skfem.ElementTriP2())
        pressures = self.basis.with_element(skfem.ElementTriP1())
        self.viscous = vector_laplace.assemble(self.basis)
        self.divergence = divergence.assemble(self.basis, pressures)

        self.state = np.zeros(self.basis.N + pressures.N)
        self.velocity = self.state[: self.basis.N]
        # The walls set the velocity, and one node sets the level of the pressure.
        self.fixed = np.append(self.basis.get_dofs().all(), self.basis.N)
        self.free = np.setdiff1d(np.arange(len(self.state)), self.fixed)
        self.prescribed = np.zeros_like(self.state)
        x, y = self.scalars.doflocs
        self.prescribed[: self.basis.N : 2] = (y == 1) & (x > 0) & (x < 1)

    def linearize(self, reynolds: float) -> tuple[Any, np.ndarray]:
        """Newton's system for the free unknowns, in a step that also brings the lid to speed."""
        C = convection_derivative.assemble(self.basis, flow=self.basis.interpolate(self.velocity))
        B = self.divergence
        J = scipy.sparse.block_array([[self.viscous / reynolds + C, -B.T], [-B, None]]).tocsr()
        residual = J @ self.state
        residual[: self.basis.N] -= C @ self.velocity / 2  # convection is quadratic
        residual += J[:, self.fixed] @ (self.prescribed - self.state)[self.fixed]
        return J[self.free][:, self.free], -residual[self.free]

    def move(self, step: np.ndarray) -> None:
        self.state[self.free] += step
        self.state[self.fixed] = self.prescribed[self.fixed]

    def probe(self, component: int, points: Any) -> np.ndarray:
        return self.scalars.probes(np.transpose(points)) @ self.velocity[component::2]

    def stream_function(self) -> np.ndarray:
        inner = self.scalars.complement_dofs(self.scalars.get_dofs())
        source = vorticity.assemble(self.scalars, flow=self.basis.interpolate(self.velocity))
        psi = np.zeros(self.scalars.N)
        psi[inner] = bs.solve(laplace.assemble(self.scalars)[inner][:, inner], source[inner])
        return psi


def draw(figure: Any, cavity: Cavity) -> None:
    """The streamlines, and the velocity across the centre lines."""
    left, right = figure.subplots(1, 2, width_ratios=[1, 1.3])
    nodes, psi = cavity.scalars.doflocs, cavity.stream_function()
    speed = np.hypot(cavity.velocity[::2], cavity.velocity[1::2])
    figure.colorbar(left.tripcolor(*nodes, speed, shading="gouraud"), label="speed")
    levels = [*np.linspace(-0.115, -0.005, 9), -1e-4, 2e-5, 1e-4, 5e-4, 1.2e-3]
    left.tricontour(*nodes, psi, levels, colors="white", linewidths=0.6, linestyles="solid")
    left.set(aspect="equal", xlabel="x", ylabel="y")

    along = np.linspace(0, 1, 201)
    right.plot(along, cavity.probe(0, [(0.5, y) for y in along]), label="u at x = ½")
    right.plot(along, cavity.probe(1, [(x, 0.5) for x in along]), label="v at y = ½")
    marks = [(point[1 - component], value) for component, point, value in PUBLISHED.values()]
    right.plot(*np.transpose(marks), "ko", fillstyle="none", label="Botella and Peyret")
    right.set(xlabel="y for u, x for v", ylabel="velocity")
    right.legend(frameon=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=at_least(16), default=32, help="cells along a side")
    parser.add_argument("--output", type=picture_path, default="cavity_flow.png")
    options = parser.parse_args()

    cavity = Cavity(options.size)
    print("Analysing. The first run also compiles the kernels, which takes a while.")
    J, b = cavity.linearize(REYNOLDS[0])
    factor = bs.factor(J)
    print(f"At rest, the factor of {len(b):,} unknowns has assume_a={factor.assume_a!r}.\n")

    print("  Re  step  residual  assume_a  factor_solve")
    for reynolds in REYNOLDS:
        for step in range(1, MAX_STEPS + 1):
            J, b = cavity.linearize(reynolds)
            if (residual := np.linalg.norm(b)) < TOLERANCE:
                break
            start = time.perf_counter()
            cavity.move(factor.factor_solve(J, b))
            ms = 1e3 * (time.perf_counter() - start)
            print(f"{reynolds:4}  {step:4}  {residual:8.1e}  {factor.assume_a:8}  {ms:9.1f} ms")
        else:
            raise SystemExit(f"Newton's method failed at Re = {reynolds}; try a larger --size.")

    print(f"\nThe last residual was {residual:.0e}.")
    for name, (component, point, published) in PUBLISHED.items():
        (ours,) = cavity.probe(component, [point])
        print(f"The {name} is {ours:.6f}; Botella and Peyret give {published:.6f}.")
    save_picture(options.output, draw, cavity)


if __name__ == "__main__":
    main()
