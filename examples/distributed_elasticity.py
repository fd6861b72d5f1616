"""An elastic cantilever on several ranks: PETSc iterates, and blocksolve solves on each rank.

Run it with `mpiexec -n 2 python examples/distributed_elasticity.py`. PETSc's options may follow,
such as `-ksp_view`, `-mat_type sbaij`, `-sub_pc_blocksolve_type ilu0` or `-sub_pc_type cholesky`.
"""

import argparse
import itertools
import shlex
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

try:
    from petsc4py import PETSc
except ImportError:
    sys.exit("This example needs petsc4py and MPI; docs/petsc.md says how to install them.")

YOUNG, POISSON, WEIGHT = 1e4, 0.3, 1.0  # the beam's section is 1 × 1
SLENDERNESS = 8
CORNERS = np.array(list(itertools.product((0, 1), repeat=3)))
OPTIONS = {
    "ksp_type": "cg",
    "ksp_rtol": 1e-8,
    "ksp_norm_type": "unpreconditioned",
    "pc_type": "bjacobi",
    "sub_pc_type": "python",
    "sub_pc_python_type": "blocksolve.petsc.Preconditioner",
}


def cube_stiffness(side: float) -> np.ndarray:
    """The 24×24 matrix of a trilinear element, by Gauss's rule of 8 points."""
    shear = YOUNG / (2 * (1 + POISSON))
    lame = 2 * shear * POISSON / (1 - 2 * POISSON)
    signs = 2 * CORNERS - 1
    hats = (1 + signs[:, None] * signs / np.sqrt(3)) / 2  # point, corner, axis
    gradients = hats.prod(axis=2, keepdims=True) / hats * signs / side
    pairs = np.einsum("pai,pbj->aibj", gradients, gradients) * side**3 / 8
    laplacian = np.einsum("akbk,ij->aibj", pairs, np.eye(3))
    return (lame * pairs + shear * (pairs.transpose(0, 3, 2, 1) + laplacian)).reshape(24, 24)


def number_nodes(size: int) -> np.ndarray:
    """The grid of nodes. Those on the wall are negative, so that PETSc leaves them out."""
    section = (size + 1) ** 2
    nodes = np.arange(-section, SLENDERNESS * size * section, dtype=PETSc.IntType)
    return nodes.reshape(-1, size + 1, size + 1)


def assemble(size: int) -> tuple[PETSc.Mat, PETSc.Vec]:
    """The stiffness and the weight. Each rank adds its share of the elements."""
    nodes, world = number_nodes(size), PETSc.COMM_WORLD
    cells = np.argwhere(np.ones(np.subtract(nodes.shape, 1)))
    mine = np.array_split(cells, world.size)[world.rank]
    elements = nodes[tuple((mine[:, None] + CORNERS).transpose(2, 0, 1))]

    K = PETSc.Mat().create(world)
    K.setSizes(3 * (int(nodes.max()) + 1), bsize=3)
    K.setFromOptions()
    K.setUp()
    load = K.createVecLeft()
    load.setOption(load.Option.IGNORE_NEGATIVE_INDICES, True)
    stiffness, weight = cube_stiffness(1 / size), np.tile([0, 0, -WEIGHT / size**3 / 8], 8)
    for element in np.ascontiguousarray(elements):
        K.setValuesBlocked(element, element, stiffness, addv=True)
        load.setValuesBlocked(element, weight, addv=True)
    K.assemble()
    load.assemble()
    return K, load


def gather(u: PETSc.Vec, size: int) -> np.ndarray:
    """The displacement of every node, on every rank."""
    scatter, whole = PETSc.Scatter.toAll(u)
    scatter.scatter(u, whole)
    free = whole.array.reshape(-1, size + 1, size + 1, 3)
    return np.concatenate([np.zeros_like(free[:1]), free])


def plot(moved: np.ndarray, owners: np.ndarray, history: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(6.4, 4.6), layout="constrained")
    beam, residuals = figure.subplots(2)
    face = moved[:, 0]
    x, z = np.indices(face.shape[:2]) / (face.shape[1] - 1) + [face[..., 0], face[..., 2]]
    colours = {"cmap": "Set2", "vmin": 0, "vmax": 8, "edgecolors": "white", "linewidth": 0.3}
    beam.pcolormesh(x, z, owners[1:, 0, 1:] % 8, antialiased=True, **colours)
    beam.set(title="The beam under its weight, coloured by rank", aspect="equal")
    residuals.semilogy(history / history[0], linewidth=2)
    residuals.set(xlabel="iteration", ylabel="relative residual")
    residuals.grid(alpha=0.3)
    figure.savefig(path)


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--size", type=int, default=10, help="elements across the beam")
    parser.add_argument("--output", type=Path, default="elasticity.png", help="where to plot")
    options, rest = parser.parse_known_args()
    if unknown := [word for word in rest if word.startswith("--")]:
        parser.error(f"there is no option {unknown[0]}")
    if options.size < 1:
        parser.error("the beam needs a size of 1 or more")
    if not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent} for the plot")
    database = PETSc.Options()
    database.insertString(shlex.join(rest))
    for name, value in OPTIONS.items():
        if name not in database:
            database[name] = value
    return options


def main() -> None:
    options, say = read_options(), PETSc.Sys.Print
    K, load = assemble(options.size)
    say(f"{K.size[0]:,} unknowns on {K.comm.size} ranks. The first run also compiles the kernels.")
    ksp, u = PETSc.KSP().create(K.comm), K.createVecRight()
    ksp.setOperators(K)
    ksp.setFromOptions()
    ksp.setConvergenceHistory()
    ksp.solve(load, u)
    if not ksp.is_converged:
        sys.exit(f"The solve failed with PETSc's reason {ksp.reason}.")

    moved, residual = gather(u, options.size), (load - K @ u).norm() / load.norm()
    theory = 1.5 * WEIGHT * SLENDERNESS**4 / YOUNG
    say(f"{ksp.its} iterations reached a true residual of {residual:.1e}.")
    say(f"The tip sank by {-moved[-1, ..., 2].mean():.6f}; beam theory gives {theory:.4f}.")
    if K.comm.rank == 0:
        ends = K.getOwnershipRanges()[1:]
        owners = np.searchsorted(ends, 3 * number_nodes(options.size), side="right")
        plot(moved, owners, ksp.getConvergenceHistory(), options.output)
        print(f"The plot is in {options.output}.")


if __name__ == "__main__":
    main()
