"""One implicit step of a compressible flow, solved to the same accuracy in float64 and in int8.

A pocket of high pressure sits in a stream at Mach 0.8. Each cell of a cubic grid holds its density,
momentum and energy, so the Jacobian is made of 5×5 blocks.

Run it with `python examples/euler_flow.py`.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import blocksolve as bs

GAMMA, STREAM, CFL, TOLERANCE = 1.4, np.array([0.8, 0.03, 0.0]), 25.0, 1e-10


def gas(bump: np.ndarray) -> np.ndarray:
    """Rows of (ρ, ρu, E) for the stream, compressed to a density of `1 + bump`."""
    density = 1 + bump
    energy = density**GAMMA / (GAMMA * (GAMMA - 1)) + density * (STREAM @ STREAM) / 2
    return np.column_stack([density, np.outer(density, STREAM), energy])


def pressure(state: np.ndarray) -> np.ndarray:
    return (GAMMA - 1) * (state[:, 4] - (state[:, 1:4] ** 2).sum(axis=1) / (2 * state[:, 0]))


def flux(state: np.ndarray, axis: int) -> np.ndarray:
    """What the gas carries through a unit face across this axis."""
    speed, p = state[:, 1 + axis] / state[:, 0], pressure(state)
    carried = speed[:, None] * state
    carried[:, 1 + axis] += p
    carried[:, 4] += speed * p
    return carried


def flux_jacobian(state: np.ndarray, axis: int) -> np.ndarray:
    """∂flux/∂state by a complex step, which is exact to rounding."""
    return np.stack([flux(state + 1e-30j * unit, axis).imag / 1e-30 for unit in np.eye(5)], axis=2)


def linearize(state: np.ndarray, size: int) -> tuple[np.ndarray, bs.BSR]:
    """Each cell's net outflow R by Rusanov's flux, and I/Δt + ∂R/∂state at frozen wave speeds."""
    n = len(state)
    state = np.vstack([state, gas(np.zeros(1))])  # cell n is the stream all around the grid
    grid = np.pad(np.arange(n).reshape(size, size, size), 1, constant_values=n)
    sound = np.sqrt(GAMMA * pressure(state) / state[:, 0])
    outflow, diagonal, couplings = np.zeros_like(state), np.zeros((n + 1, 5, 5)), []
    for axis in range(3):
        F, dF = flux(state, axis), flux_jacobian(state, axis)
        wave = abs(state[:, 1 + axis] / state[:, 0]) + sound
        diagonal += wave[:, None, None] / CFL * np.eye(5)
        for side in (-1, 1):
            other = np.roll(grid, -side, axis)[1:-1, 1:-1, 1:-1].ravel()
            speed = np.maximum(wave[:n], wave[other])[:, None]
            outflow[:n] += (side * (F[:n] + F[other]) + speed * (state[:n] - state[other])) / 2
            damping = speed[:, None] * np.eye(5)
            diagonal[:n] += (side * dF[:n] + damping) / 2
            couplings.append((other, (side * dF[other] - damping) / 2))

    columns, blocks = zip((np.arange(n), diagonal[:n]), *couplings, strict=True)
    indices, data = np.stack(columns, axis=1), np.stack(blocks, axis=1)
    inside = indices < n
    indptr = np.append(0, np.cumsum(inside.sum(axis=1)))
    return outflow[:n].ravel(), bs.BSR((data[inside], indices[inside], indptr))


def plot(results: dict[str, Any], title: str, path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for (label, result), style in zip(results.items(), ("-", "--"), strict=True):
        axes.semilogy(result.history, style, linewidth=2, label=label)
    axes.set(title=title, xlabel="GMRES iteration", ylabel="relative residual")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=32, help="cells along a side of the grid")
    parser.add_argument("--output", type=Path, default="convergence.png", help="where to plot")
    options = parser.parse_args()
    if (size := options.size) < 2:
        parser.error("the grid needs a size of 2 or more")
    if not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent} for the plot")

    print("The first run also compiles the kernels, which takes a while.\n")
    centres = (np.argwhere(np.ones((size, size, size))) + 0.5) / size
    state = gas(0.3 * np.exp(-30 * ((centres - 0.5) ** 2).sum(axis=1)))
    outflow, J = linearize(state, size)

    results = {}
    print(f"{'storage':<9}{'matrix bytes':>14}{'iterations':>12}{'true residual':>15}")
    for name, A in {"float64": J, "int8": bs.quantize(J)}.items():
        result = bs.gmres(A, -outflow, M=bs.jacobi(A), rtol=TOLERANCE, history=True)
        residual = np.linalg.norm(J @ result.x + outflow) / np.linalg.norm(outflow)
        print(f"{name:<9}{A.nbytes:>14,}{result.iterations:>12}{residual:>15.1e}")
        results[f"{name}, {A.nbytes / 1e6:.3g} MB"] = result

    after, _ = linearize(state + result.x.reshape(-1, 5), size)
    before, after = np.linalg.norm(outflow), np.linalg.norm(after)
    print(f"\nThe int8 step takes the flow's residual from {before:.2e} to {after:.2e}.")
    plot(results, f"An implicit Euler flow step on {size}³ cells", options.output)
    print(f"The plot is in {options.output}.")


if __name__ == "__main__":
    main()
