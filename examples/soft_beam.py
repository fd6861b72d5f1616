"""A soft beam sags under gravity: one pattern, and a new matrix at every implicit Euler step.

Run it with `python examples/soft_beam.py`.
"""

import argparse
import itertools
import time

import numpy as np
import scipy.sparse

import blocksolve as bs

TIME_STEP, STIFFNESS, DAMPING, GRAVITY = 0.05, 4e5, 3.0, np.array([0.0, 0.0, -9.81])


def lattice(shape: tuple[int, int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Unit masses on a grid, with springs along the edges of the tetrahedra that fill it."""
    node = np.arange(np.prod(shape)).reshape(shape)
    springs = []
    for offset in list(itertools.product((0, 1), repeat=3))[1:]:
        near = node[tuple(slice(0, size - step) for size, step in zip(shape, offset, strict=True))]
        far = node[tuple(slice(step, None) for step in offset)]
        springs.append(np.column_stack([near.ravel(), far.ravel()]))
    return np.indices(shape, float).reshape(3, -1).T.copy(), np.vstack(springs)


class Beam:
    """A lattice whose end at x = 0 is held."""

    def __init__(self, shape: tuple[int, int, int]) -> None:
        self.position, self.springs = lattice(shape)
        self.velocity = np.zeros_like(self.position)
        self.rest = np.linalg.norm(self._spans(), axis=1)
        self.free = np.repeat(self.position[:, 0] > 0, 3)
        # Each spring adds a 6×6 block. Duplicates add up, so the triplets need no assembly.
        dofs = (3 * self.springs[:, :, None] + np.arange(3)).reshape(-1, 6)
        diagonal = np.arange(self.position.size)
        self.rows = np.concatenate([np.repeat(dofs, 6, axis=1).ravel(), diagonal])
        self.columns = np.concatenate([np.tile(dofs, 6).ravel(), diagonal])
        self.kept = (self.free[self.rows] & self.free[self.columns])[: -len(diagonal)]

    def system(self) -> tuple[np.ndarray, np.ndarray]:
        """The values of M + h C + h² K, and the momentum that it turns into the next velocity."""
        spans = self._spans()
        length = np.linalg.norm(spans, axis=1)
        direction = spans / length[:, None]
        pull = STIFFNESS * (length - self.rest)[:, None] * direction
        force = np.tile(GRAVITY, (len(self.position), 1))
        np.add.at(force, self.springs, np.stack([pull, -pull], axis=1))

        along = direction[:, :, None] * direction[:, None, :]
        tension = np.maximum(1 - self.rest / length, 0)[:, None, None]
        block = TIME_STEP**2 * STIFFNESS * (along + tension * (np.eye(3) - along))
        springs = np.block([[block, -block], [-block, block]]).ravel() * self.kept
        masses = np.full(self.position.size, 1 + TIME_STEP * DAMPING)
        momentum = (self.velocity + TIME_STEP * force).ravel() * self.free
        return np.concatenate([springs, masses]), momentum

    def matrix(self, values: np.ndarray) -> scipy.sparse.coo_array:
        return scipy.sparse.coo_array((values, (self.rows, self.columns)))

    def _spans(self) -> np.ndarray:
        return self.position[self.springs[:, 1]] - self.position[self.springs[:, 0]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--length", type=int, default=40, help="nodes along the beam")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    if options.length < 2 or options.steps < 1:
        parser.error("the beam needs a length of 2 or more, and at least one step")

    beam = Beam((options.length, 7, 7))
    print("Analysing. The first run also compiles the kernels, which takes some 20 seconds.")
    values, momentum = beam.system()
    factor = bs.factor(beam.matrix(values))
    print(factor.plan)

    height, seconds = beam.position[-1, 2], 0.0
    for _ in range(options.steps):
        values, momentum = beam.system()
        start = time.perf_counter()
        factor.factor_solve(values, momentum, out=beam.velocity.reshape(-1))
        seconds += time.perf_counter() - start
        beam.position += TIME_STEP * beam.velocity

    residual = momentum - beam.matrix(values) @ beam.velocity.ravel()
    print(f"\nThe tip sank by {height - beam.position[-1, 2]:.3f} in {options.steps} steps.")
    print(f"factor_solve took {1e3 * seconds / options.steps:.2f} ms a step.")
    print(f"Its last residual was {np.linalg.norm(residual) / np.linalg.norm(momentum):.0e}.")


if __name__ == "__main__":
    main()
