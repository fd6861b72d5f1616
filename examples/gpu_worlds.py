"""Thousands of humanoids coast to rest, each step one replay of a captured CUDA graph.

Run it with `python examples/gpu_worlds.py`. With no GPU it takes the same steps on the CPU.

Each world follows (M + h K) v' = M v, which is implicit Euler for joints with the damping K.
"""

import argparse

import numpy as np

import blocksolve as bs

TIME_STEP, DAMPING = 0.01, 2.0
# Each dof's parent: a free torso and a waist, two legs on the waist, and two arms on the torso.
PARENTS = [*range(-1, 14), 8, *range(15, 20), 5, 21, 22, 5, 24, 25]


def inertia(worlds: int, rng: np.random.Generator) -> np.ndarray:
    """A dense inertia matrix for each world: Σ m JᵀJ, where a body moves with its ancestors."""
    n = len(PARENTS)
    moves = np.eye(n)
    for dof, parent in enumerate(PARENTS[1:], start=1):
        moves[dof] += moves[parent]
    jacobian = moves * rng.uniform(0.2, 1, (worlds, n, n))
    return jacobian.mT @ jacobian + np.eye(n)


def lower_triangle(dense: np.ndarray) -> bs.CSR:
    """The batch in the tree's own pattern, which has 243 entries and factors with no fill."""
    rows, columns = np.nonzero(np.tril(dense[0]))
    indptr = np.searchsorted(rows, np.arange(len(PARENTS) + 1))
    values = np.ascontiguousarray(dense[:, rows, columns], np.float32)
    return bs.CSR((values, columns, indptr), uplo="L")


def simulate(M: bs.CSR, A: bs.CSR, velocity: np.ndarray, steps: int) -> np.ndarray:
    """The velocities after `steps`, computed where the matrices are."""
    on_gpu = A.device != "cpu"
    if on_gpu:
        import cupy as xp
    else:
        xp = np
    velocity = xp.asarray(velocity.astype(np.float32))
    momentum = xp.empty(velocity.shape, np.float32)
    factor = bs.factor(A, errors="status")

    def step() -> None:
        # An engine would write this step's values into A.data first.
        M.matvec(velocity, out=momentum)
        factor.factor_solve(A.data, momentum, out=velocity)

    if not on_gpu:
        for _ in range(steps):
            step()
        return velocity

    stream = xp.cuda.Stream()
    with bs.stream(stream):
        step()  # The first call compiles and uploads, which a capture does not allow.
        stream.begin_capture()
        step()
        graph = stream.end_capture()
        for _ in range(steps - 1):
            graph.launch(stream)
        return velocity.get()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--worlds", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args(arguments)
    if options.worlds < 1 or options.steps < 1:
        parser.error("there must be at least one world and one step")

    rng = np.random.default_rng(0)
    M = inertia(options.worlds, rng)
    A = M + TIME_STEP * DAMPING * np.eye(len(PARENTS))
    start = rng.standard_normal(M.shape[:2])
    matrices = [lower_triangle(dense).to("auto") for dense in (M, A)]
    velocity = simulate(*matrices, start, options.steps)

    propagator = np.linalg.matrix_power(np.linalg.solve(A, M), options.steps)
    expected = np.einsum("wij,wj->wi", propagator, start)
    error = abs(velocity - expected).max() / abs(start).max()
    print(f"{options.worlds} worlds took {options.steps} steps on {matrices[0].device}.")
    print(f"The largest difference from LAPACK in float64 is {error:.1e}.")
    # Each step may lose the condition number times the precision. A failed world is NaN.
    if not error < options.steps * np.linalg.cond(A[0]) * np.finfo(np.float32).eps:
        raise SystemExit("That is more than rounding explains.")


if __name__ == "__main__":
    main()
