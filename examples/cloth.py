"""A cloth falls on a spinning ball, and its folds rub: a new pattern at almost every step.

Each implicit Euler step solves (M + h C + h² K + h² Jᵀ D J) v' = M v + h f. The springs in K never
change their pattern. J has a row for each pair of nodes that touch, and those come and go.

Run it with `python examples/cloth.py`. `cloth_benchmark.py` times its steps.
"""

import argparse
from typing import Any, NamedTuple

import numpy as np
from _common import at_least, picture_path, progress, save_picture
from scipy.spatial import KDTree

import blocksolve as bs

TIME_STEP, GRAVITY = 1 / 120, np.array([0.0, 0.0, -9.81])
WIDTH, DENSITY = 2.0, 0.2  # m, kg/m²
CENTRE, RADIUS, SPIN = np.array([0.0, 0.0, 0.5]), 0.3, np.array([0.0, 0.0, 4.0])  # m, m, rad/s
# Each node's springs, by their reach across the grid, in N/m: stretch, shear and bending.
SPRINGS = {(1, 0): 200.0, (0, 1): 200.0, (1, 1): 10.0, (1, -1): 10.0, (2, 0): 0.2, (0, 2): 0.2}
# The rate at which a node takes the velocity of the air, the floor and the ball, in 1/s.
AIR_DRAG, FLOOR_DRAG, BALL_DRAG = 2.0, 10.0, 300.0
# Nodes collide as beads. At this diameter, in grid spacings, none slips between four others.
THICKNESS = 1.2
CONTACT_MODULUS = 400.0  # Pa


class Terms(NamedTuple):
    """What the physics gives the solver at each step."""

    matrices: list[np.ndarray]  # h² K for each spring, and M + h C + h² K for each node
    momenta: list[np.ndarray]  # h f for each spring, and M v + h f for each node
    pairs: np.ndarray  # (contacts, 2): the nodes that touch
    normals: np.ndarray  # from the first of each pair to the second
    depths: np.ndarray


class Cloth:
    """A square of `size` by `size` masses, which starts level and a little off the ball's axis."""

    def __init__(self, size: int) -> None:
        self.size, spacing = size, WIDTH / (size - 1)
        self.grid = np.argwhere(np.ones((size, size)))
        height = np.full(size**2, CENTRE[2] + RADIUS + 0.1)
        self.position = np.column_stack([spacing * self.grid - WIDTH / 2 + [0.05, 0.02], height])
        self.velocity = np.zeros_like(self.position)
        self.mass, self.thickness = DENSITY * spacing**2, THICKNESS * spacing
        self.contact_stiffness = CONTACT_MODULUS * spacing

        self.springs, self.stiffness = grid_springs(self.grid, size)
        self.rest_length, _ = separation(self.position, self.springs)
        nodes = np.arange(size**2)[:, None]
        self.assembler = bs.Assembler(size**2, [self.springs, nodes], blocksize=3)
        self.A = self.assembler.assemble(self.terms().matrices)
        self.factor = bs.factor(self.A)

    def step(self) -> np.ndarray:
        """Advance by one time step, and return the pairs of nodes that touched."""
        terms = self.terms()
        H, momentum = self.system(terms, self.jacobian(terms))
        self.move(self.factor.refactor(H).solve(momentum))
        return terms.pairs

    def jacobian(self, terms: Terms) -> bs.CSR:
        """J, whose product with the velocities is the rate at which each pair parts."""
        values = np.hstack([-terms.normals, terms.normals]).ravel()
        columns = (3 * terms.pairs[:, :, None] + np.arange(3)).ravel()
        indptr = 6 * np.arange(len(terms.pairs) + 1)
        return bs.CSR((values, columns, indptr), shape=(len(terms.pairs), self.position.size))

    def system(self, terms: Terms, J: bs.CSR, out: Any = None) -> tuple[bs.BSR, np.ndarray]:
        """The step's matrix, and the momentum that it turns into the next velocity."""
        self.assembler.assemble(terms.matrices, out=self.A)
        weights = np.full(len(terms.pairs), TIME_STEP**2 * self.contact_stiffness)
        H = bs.hessian(self.A, J, weights, out=out)
        impulses = TIME_STEP * self.contact_stiffness * terms.depths
        return H, self.assembler.assemble_vector(terms.momenta) + J.rmatvec(impulses)

    def move(self, velocity: np.ndarray) -> None:
        self.velocity = velocity.reshape(-1, 3)
        self.position += TIME_STEP * self.velocity

    def terms(self) -> Terms:
        matrices, momenta = zip(self._spring_terms(), self._node_terms(), strict=True)
        return Terms(list(matrices), list(momenta), *self._self_contacts())

    def _spring_terms(self) -> tuple[np.ndarray, np.ndarray]:
        length, direction = separation(self.position, self.springs)
        pull = (TIME_STEP * self.stiffness * (length - self.rest_length))[:, None] * direction
        # Only a stretched spring is stiff sideways, which keeps K positive semidefinite.
        tension = np.maximum(1 - self.rest_length / length, 0)[:, None, None]
        block = (1 - tension) * outer(direction) + tension * np.eye(3)
        block *= TIME_STEP**2 * self.stiffness[:, None, None]
        return np.block([[block, -block], [-block, block]]), np.hstack([pull, -pull])

    def _node_terms(self) -> tuple[np.ndarray, np.ndarray]:
        matrices = np.tile(self.mass * (1 + TIME_STEP * AIR_DRAG) * np.eye(3), (self.size**2, 1, 1))
        momenta = self.mass * (self.velocity + TIME_STEP * GRAVITY)
        arm = self.position - CENTRE
        distance = np.linalg.norm(arm, axis=1)
        up = np.broadcast_to([0.0, 0.0, 1.0], arm.shape)
        for gap, normal, drag, surface_velocity in [
            (distance - RADIUS, arm / distance[:, None], BALL_DRAG, np.cross(SPIN, arm)),
            (self.position[:, 2], up, FLOOR_DRAG, np.zeros_like(arm)),
        ]:
            on = gap < 0
            push, grip = TIME_STEP * self.contact_stiffness, TIME_STEP * drag * self.mass
            matrices[on] += TIME_STEP * push * outer(normal[on]) + grip * np.eye(3)
            momenta[on] += grip * surface_velocity[on] - push * gap[on, None] * normal[on]
        return matrices, momenta

    def _self_contacts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        pairs = KDTree(self.position).query_pairs(self.thickness, output_type="ndarray")
        reach = abs(self.grid[pairs[:, 0]] - self.grid[pairs[:, 1]]).sum(axis=1)
        pairs = np.unique(pairs[reach > 2], axis=0)  # nearer nodes have a spring between them
        distance, normals = separation(self.position, pairs)
        return pairs, normals, self.thickness - distance


def grid_springs(grid: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The two nodes of each spring, and its stiffness."""
    springs = []
    for reach in SPRINGS:
        far = grid + reach
        inside = ((far >= 0) & (far < size)).all(axis=1)
        springs.append(np.column_stack([np.flatnonzero(inside), far[inside] @ [size, 1]]))
    return np.vstack(springs), np.repeat(list(SPRINGS.values()), list(map(len, springs)))


def separation(position: np.ndarray, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distance and the direction from the first node of each pair to the second."""
    span = position[pairs[:, 1]] - position[pairs[:, 0]]
    distance = np.linalg.norm(span, axis=1)
    return distance, span / distance[:, None]


def outer(vectors: np.ndarray) -> np.ndarray:
    return vectors[:, :, None] * vectors[:, None, :]


def draw(figure: Any, cloth: Cloth, counts: np.ndarray) -> None:
    scene = figure.add_subplot(1, 2, 1, projection="3d")
    surface = cloth.position.T.reshape(3, cloth.size, cloth.size)
    checks = (8 * cloth.grid // (cloth.size - 1)).sum(axis=1) % 2
    colours = np.where(checks, "#f2e8d5", "#d1495b").reshape(cloth.size, cloth.size)
    faces = scene.plot_surface(*surface, rstride=1, cstride=1, facecolors=colours, linewidth=0.2)
    faces.set_clip_on(False)
    scene.set(xlim=(-0.6, 0.6), ylim=(-0.6, 0.6), zlim=(-0.1, 0.8))
    scene.set_box_aspect((4, 4, 3), zoom=1.35)
    scene.view_init(elev=20)
    scene.set_axis_off()

    chart = figure.add_subplot(1, 2, 2)
    chart.plot(TIME_STEP * np.arange(len(counts)), counts, label=["touching", "new in this step"])
    chart.set(xlabel="time (s)", ylabel="pairs of nodes", title="Self-contacts")
    chart.legend(frameon=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=at_least(8), default=64, help="nodes along each side")
    parser.add_argument("--steps", type=at_least(1), default=220)
    parser.add_argument("--output", type=picture_path, default="cloth.png")
    options = parser.parse_args()

    print("Analysing. The first run also compiles the kernels, which takes a while.")
    cloth = Cloth(options.size)
    touching, counts, changes = set(), [], 0
    for _ in progress(options.steps):
        before, touching = touching, set(map(tuple, cloth.step().tolist()))
        counts.append((len(touching), len(touching - before)))
        changes += touching != before

    length, _ = separation(cloth.position, cloth.springs)
    stretch = (length / cloth.rest_length).max() - 1
    depth = RADIUS - np.linalg.norm(cloth.position - CENTRE, axis=1).min()
    print(f"The self-contacts changed in {changes} of {options.steps} steps.")
    print(f"At most {max(counts)[0]} pairs of nodes touched at once.")
    print(f"At the end, no spring is stretched by more than {stretch:.1%},")
    print(f"and no node is more than {1e3 * max(depth, 0):.1f} mm into the ball.")
    save_picture(options.output, draw, cloth, np.array(counts))


if __name__ == "__main__":
    main()
