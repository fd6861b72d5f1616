"""Keep your own solver: a preconditioner or an old factor plugs into any CG loop, and SciPy's.

Run it with `python examples/own_cg_loop.py`.
"""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

import blocksolve as bs

TOLERANCE = 1e-8


def conduction(size: int, time: float) -> scipy.sparse.csr_array:
    """Heat flow in a square plate with cold edges, whose conductivity drifts with time."""
    line = scipy.sparse.eye_array(size)
    step = scipy.sparse.eye_array(size + 1, size) - scipy.sparse.eye_array(size + 1, size, k=-1)
    gradient = scipy.sparse.vstack([scipy.sparse.kron(step, line), scipy.sparse.kron(line, step)])
    phase = np.random.default_rng(0).uniform(0, 2 * np.pi, gradient.shape[0])
    conductivity = scipy.sparse.diags_array(np.exp(2 * np.sin(phase + time)))
    return scipy.sparse.csr_array(gradient.T @ conductivity @ gradient)


def own_cg(A: Any, b: np.ndarray, M: Any) -> tuple[np.ndarray, int]:
    """The textbook loop. All that it asks of `M` is `solve`, which here allocates nothing."""
    x, r = np.zeros_like(b), b.copy()
    z = M.solve(r)
    p, rz = z.copy(), r @ z
    for iteration in range(1, 10 * len(b)):
        Ap = A @ p
        alpha = rz / (p @ Ap)
        x += alpha * p
        r -= alpha * Ap
        if np.linalg.norm(r) <= TOLERANCE * np.linalg.norm(b):
            return x, iteration
        M.solve(r, out=z)
        rz, previous = r @ z, rz
        p = z + rz / previous * p
    raise RuntimeError("the loop did not converge")


def scipy_cg(A: Any, b: np.ndarray, M: Any) -> tuple[np.ndarray, int]:
    """SciPy takes the same objects as `M=`."""
    calls: list[None] = []
    x, info = scipy.sparse.linalg.cg(
        A, b, rtol=TOLERANCE, M=M, callback=lambda _: calls.append(None)
    )
    if info:
        raise RuntimeError("SciPy's cg did not converge")
    return x, len(calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=150, help="nodes along a side of the plate")
    size = parser.parse_args().size
    if size < 1:
        parser.error("the plate needs a size of 1 or more")

    print("The first run also compiles the kernels, which takes a while.\n")
    earlier, A, b = conduction(size, time=0.0), conduction(size, time=0.1), np.ones(size * size)
    preconditioners = {
        "jacobi": bs.jacobi(A),
        "ilu0": bs.ilu0(A),
        "stale factor": bs.factor(earlier),  # of a matrix that has changed since
    }
    loops: dict[str, Callable[..., tuple[np.ndarray, int]]] = {"own": own_cg, "scipy": scipy_cg}
    print(f"{'preconditioner':<16}{'loop':<7}{'iterations':>10}{'true residual':>16}")
    for name, M in preconditioners.items():
        for loop, solve in loops.items():
            x, iterations = solve(A, b, M)
            residual = np.linalg.norm(b - A @ x) / np.linalg.norm(b)
            print(f"{name:<16}{loop:<7}{iterations:>10}{residual:>16.1e}")


if __name__ == "__main__":
    main()
