"""A chain of rigid links swings from a hook, with its joints solved exactly as a KKT system.

The integrator is RATTLE, which keeps the joints closed and the energy from drifting. A step takes
one factor of the symmetric indefinite matrix [[M, Jᵀ], [J, 0]], and several solves with it.

Run it with `python examples/chain.py`.
"""

import argparse
from typing import Any

import numpy as np
import scipy.sparse
from _common import at_least, picture_path, progress, save_picture

import blocksolve as bs

LENGTH, MASS, GRAVITY = 2.0, 1.0, 9.81  # of the whole chain, in m and kg
RELEASE_ANGLE = -0.3  # from the horizontal
TIME_STEP_PER_METRE = 0.005  # of a link, since shorter links whip faster
JOINT_TOLERANCE, MAX_CORRECTIONS = 1e-12, 50
PICTURED_POSES = 40


class Chain:
    """Rods in a plane, each a row (x, z, angle). Joint i pins rod i to the one before it."""

    def __init__(self, links: int) -> None:
        self.links, self.half = links, LENGTH / links / 2
        self.time_step = TIME_STEP_PER_METRE * LENGTH / links
        self.mass = MASS / links * np.array([1, 1, self.half**2 / 3])
        self.pose = np.full((links, 3), RELEASE_ANGLE)
        self.pose[:, :2] = (2 * np.arange(links)[:, None] + 1) * self._arms(self.pose)
        self.velocity = np.zeros_like(self.pose)
        K = scipy.sparse.coo_array((self._values(), self._pattern()), shape=(5 * links,) * 2)
        self.factor = bs.factor(K, uplo="L", assume_a="sym")

    def step(self) -> None:
        h = self.time_step
        self.velocity[:, 1] -= h / 2 * GRAVITY
        self._aim_at_closed_joints()
        self.pose += h * self.velocity
        self.factor.refactor(self._values())
        self.velocity[:, 1] -= h / 2 * GRAVITY
        self.velocity = self._solve(self.mass * self.velocity, np.zeros((self.links, 2)))

    def gaps(self, pose: np.ndarray) -> np.ndarray:
        """How far each joint has come apart."""
        centres, arms = pose[:, :2], self._arms(pose)
        return centres - arms - np.vstack([[0, 0], (centres + arms)[:-1]])

    def energy(self) -> float:
        return (self.mass * self.velocity**2).sum() / 2 + MASS * GRAVITY * self.pose[:, 1].mean()

    def joints(self) -> np.ndarray:
        return np.vstack([[0, 0], self.pose[:, :2] + self._arms(self.pose)])

    def _aim_at_closed_joints(self) -> None:
        """Apply impulses at the joints until the coming move opens none of them."""
        for _ in range(MAX_CORRECTIONS):
            gaps = self.gaps(self.pose + self.time_step * self.velocity)
            if abs(gaps).max() < JOINT_TOLERANCE:
                return
            self.velocity += self._solve(np.zeros_like(self.pose), -gaps / self.time_step)
        raise SystemExit("The joints would not close; try a smaller TIME_STEP_PER_METRE.")

    def _solve(self, momentum: np.ndarray, rates: np.ndarray) -> np.ndarray:
        """The v for which M v + Jᵀ λ = momentum and J v = rates."""
        solution = self.factor.solve(np.concatenate([momentum, rates], axis=None))
        return solution[: self.pose.size].reshape(-1, 3)

    def _pattern(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower triangle: M's diagonal, and J's entries for each rod's near and far joint."""
        dofs = np.arange(3 * self.links).reshape(-1, 3)
        joints = dofs.size + np.arange(2 * self.links).reshape(-1, 2)
        centres, angles = dofs[:, :2], dofs[:, [2, 2]]
        rows = [dofs, joints, joints, joints[1:], joints[1:]]
        columns = [dofs, centres, angles, centres[:-1], angles[:-1]]
        return np.concatenate(rows, axis=None), np.concatenate(columns, axis=None)

    def _values(self) -> np.ndarray:
        """The entries, in the order of `_pattern`."""
        swing = self._arms(self.pose)[:, ::-1] * [1, -1]
        ones, masses = np.ones_like(swing), np.tile(self.mass, self.links)
        return np.concatenate([masses, ones, swing, -ones[:-1], swing[:-1]], axis=None)

    def _arms(self, pose: np.ndarray) -> np.ndarray:
        """From each rod's centre to its far end."""
        return self.half * np.column_stack([np.cos(pose[:, 2]), np.sin(pose[:, 2])])


def draw(figure: Any, poses: np.ndarray, times: np.ndarray, energy_errors: np.ndarray) -> None:
    scene, chart = figure.subplots(1, 2, width_ratios=[3, 2])
    shown = poses[:: -max(len(poses) // PICTURED_POSES, 1)][::-1]
    for age, pose in zip(np.linspace(0.1, 0.7, len(shown)), shown, strict=True):
        scene.plot(*pose.T, color="C0", alpha=age, linewidth=1)
    scene.plot(*poses[-1].T, "o-", color="black", markersize=3)
    scene.set(aspect="equal", xlabel="x (m)", ylabel="z (m)", title="The chain, at equal intervals")
    chart.plot(times, energy_errors)
    chart.set(xlabel="time (s)", title="Change in energy / m g l")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--links", type=at_least(1), default=20)
    parser.add_argument("--steps", type=at_least(1), default=3000)
    parser.add_argument("--output", type=picture_path, default="chain.png")
    options = parser.parse_args()

    print("Analysing. The first run also compiles the kernels, which takes a while.")
    chain = Chain(options.links)
    start, poses, energies, widest = chain.energy(), [], [], 0.0
    for _ in progress(options.steps):
        chain.step()
        poses.append(chain.joints())
        energies.append(chain.energy())
        widest = max(widest, abs(chain.gaps(chain.pose)).max())

    times = chain.time_step * np.arange(1, options.steps + 1)
    errors = (np.array(energies) - start) / (MASS * GRAVITY * LENGTH)
    positive, negative = chain.factor.inertia
    print(f"The matrix has {positive} positive eigenvalues and {negative} negative ones.")
    print(f"In {times[-1]:.3g} s the tip swung to x = {poses[-1][-1, 0]:.3f} m.")
    print(f"No joint opened by more than {widest:.0e} m.")
    print(f"The energy stayed within {abs(errors).max():.1e} of m g l.")
    save_picture(options.output, draw, np.array(poses), times, errors)


if __name__ == "__main__":
    main()
