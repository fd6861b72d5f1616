"""Find a soft beam's stiffness from how it swings, by gradient descent through its simulation.

The beam is corotated triangles in a plane, and each implicit Euler step solves
(M + h² K) v' = M v + h f. It has four sections, each of its own unknown stiffness. All that is
observed is the noisy path of a marker at the end of each. JAX differentiates the whole rollout.

Run it with `python examples/fit_stiffness.py`.
"""

import argparse
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from _common import at_least, picture_path, progress, save_picture

import blocksolve as bs
import blocksolve.jax

TIME_STEP, STEPS, GRAVITY = 0.02, 50, np.array([0.0, -9.81])
LENGTH, DENSITY, POISSON = 0.6, 1000.0, 0.3  # m, kg/m³
TRUTH, GUESS = np.array([9e5, 2e5, 4e5, 0.5e5]), 1e6  # Young's moduli, in Pa
NOISE = 2e-4  # of the markers, in m
RATE, MOMENTUM, MEMORY = 0.15, 0.85, 0.9  # Adam's, on the moduli's logarithms


class Beam:
    """A strip of `cells` × 8 `cells` squares, two triangles each, whose end at x = 0 is held."""

    def __init__(self, cells: int) -> None:
        nodes = np.arange((8 * cells + 1) * (cells + 1)).reshape(-1, cells + 1)
        self.rest = LENGTH / (8 * cells) * np.argwhere(nodes >= 0)
        a, b, c, d = nodes[:-1, :-1], nodes[1:, :-1], nodes[1:, 1:], nodes[:-1, 1:]
        self.triangles = np.stack([a, b, c, a, c, d], axis=-1).reshape(-1, 3)
        self.section = np.repeat(np.arange(len(TRUTH)), len(self.triangles) // len(TRUTH))
        self.markers, self.held = nodes[2 * cells :: 2 * cells, -1], cells + 1

        corners = np.insert(self.rest[self.triangles], 2, 1.0, axis=2)
        area = abs(np.linalg.det(corners)) / 2
        self.gradients = np.linalg.inv(corners)[:, :2].mT  # of the three shape functions
        products = np.einsum("e,eai,ebj->eaibj", area, self.gradients, self.gradients)
        shear = products.swapaxes(2, 4) + np.einsum("eakbk,ij->eaibj", products, np.eye(2))
        self.unit_stiffness = (POISSON / (1 - POISSON) * products + shear / 2) / (1 + POISSON)
        shares = np.repeat(DENSITY * area / 3, 3)
        self.mass = np.bincount(self.triangles.ravel(), shares)[self.held :, None]

        # The matrix is a list of triplets, whose duplicates add up. So nothing is assembled: the
        # values are the triangles' matrices, but for the held nodes' entries, and then the masses.
        dofs = (2 * (self.triangles[..., None] - self.held) + [0, 1]).reshape(-1, 6)
        rows, columns = np.repeat(dofs, 6, axis=1).ravel(), np.tile(dofs, 6).ravel()
        self.entries = np.flatnonzero((columns >= 0) & (rows >= columns))
        places = [np.append(i[self.entries], range(2 * len(self.mass))) for i in (rows, columns)]
        self.plan = bs.analyze(scipy.sparse.coo_array((np.ones(len(places[0])), places)), uplo="L")

    def simulate(self, moduli: Any) -> Any:
        """Every node's position after each step, from rest."""
        stiffness = moduli[self.section, None, None, None, None] * self.unit_stiffness

        def step(state: Any, _: None) -> Any:
            position, velocity = state
            K, force = self._elasticity(stiffness, position)
            values = jnp.append(TIME_STEP**2 * K.ravel()[self.entries], np.repeat(self.mass, 2))
            momentum = self.mass * (velocity + TIME_STEP * GRAVITY) + TIME_STEP * force
            velocity = blocksolve.jax.solve(self.plan, values, momentum.ravel()).reshape(-1, 2)
            position = position.at[self.held :].add(TIME_STEP * velocity)
            return (position, velocity), position

        return jax.lax.scan(step, (self.rest, 0 * self.rest[self.held :]), length=STEPS)[1]

    def _elasticity(self, stiffness: Any, position: Any) -> tuple[Any, Any]:
        """Each triangle's stiffness, turned with it, and the force on each free node."""
        corners = position[self.triangles]
        F = corners.mT @ self.gradients
        angle = jnp.arctan2(F[:, 1, 0] - F[:, 0, 1], F[:, 0, 0] + F[:, 1, 1])[:, None, None]
        R = jnp.cos(angle) * np.eye(2) + jnp.sin(angle) * np.array([[0, -1], [1, 0]])
        K = jnp.einsum("eik,eakbl,ejl->eaibj", R, stiffness, R)
        forces = jnp.einsum("eaibj,ebj->eai", K, self.rest[self.triangles] @ R.mT - corners)
        return K, jnp.zeros_like(position).at[self.triangles].add(forces)[self.held :]


def draw(figure: Any, beam: Beam, observed: Any, first: Any, last: Any, history: Any) -> None:
    """The beams at their lowest, the tip's height in time, and the way to the moduli."""
    shapes, heights, moduli = figure.subplots(1, 3)
    times, tip = TIME_STEP * np.arange(1, STEPS + 1), beam.markers[-1]
    for motion, label, colour in (first, "first guess", "0.6"), (last, "fitted", "black"):
        lowest = motion[motion[:, tip, 1].argmin()]
        shapes.triplot(*lowest.T, beam.triangles, color=colour, linewidth=0.4)
        heights.plot(times, motion[:, tip, 1], color=colour, label=label)
    shapes.plot(*observed.reshape(-1, 2).T, ".", color="C3", markersize=3)
    shapes.set(aspect="equal", xlabel="x (m)", ylabel="y (m)")
    heights.plot(times, observed[:, -1, 1], ".", color="C3", label="observed")
    heights.set(xlabel="time (s)", ylabel="the tip's height (m)")
    heights.legend()
    for section, modulus in enumerate(TRUTH):
        (line,) = moduli.semilogy(history[:, section], label=f"section {section + 1}")
        moduli.axhline(modulus, color=line.get_color(), linestyle=":")
    moduli.set(xlabel="iteration", ylabel="Young's modulus (Pa); dotted: true")
    moduli.legend()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cells", type=at_least(1), default=4, help="across the beam")
    parser.add_argument("--iterations", type=at_least(1), default=150)
    parser.add_argument("--output", type=picture_path, default="fit_stiffness.png")
    options = parser.parse_args()

    beam = Beam(options.cells)
    print("Compiling. The first run also compiles the kernels, which takes a while.")
    simulate = jax.jit(beam.simulate)
    observed = np.array(simulate(TRUTH))[:, beam.markers]
    observed += np.random.default_rng(0).normal(0, NOISE, observed.shape)

    @jax.jit
    @jax.value_and_grad
    def misfit(logarithms: Any) -> Any:
        paths = simulate(jnp.exp(logarithms))[:, beam.markers]
        return jnp.sqrt(jnp.mean((paths - observed) ** 2))

    history, mean, square = [np.log(np.full(len(TRUTH), GUESS))], 0.0, 0.0
    first_misfit, start = float(misfit(history[0])[0]), time.perf_counter()
    for k in progress(options.iterations):
        gradient = np.asarray(misfit(history[-1])[1])
        mean += (1 - MOMENTUM) * (gradient - mean)
        square += (1 - MEMORY) * (gradient**2 - square)
        rate = RATE * (1 - k / options.iterations)
        history.append(history[-1] - rate * mean / np.sqrt(square))
    seconds, moduli = time.perf_counter() - start, np.exp(history)

    last_misfit = float(misfit(history[-1])[0])
    print(f"\nA rollout of {STEPS} steps and its gradient took {seconds / (k + 1):.3f} s.")
    print(f"The markers' misfit fell from {1e3 * first_misfit:.1f} to {1e3 * last_misfit:.2f} mm.")
    for section, (found, true) in enumerate(zip(moduli[-1], TRUTH, strict=True), 1):
        print(f"Section {section} has {found / 1e3:.0f} kPa; the truth is {true / 1e3:.0f} kPa.")
    first, last = (np.asarray(simulate(each)) for each in moduli[[0, -1]])
    save_picture(options.output, draw, beam, observed, first, last, moduli)


if __name__ == "__main__":
    with jax.enable_x64():
        main()
