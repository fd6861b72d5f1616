"""The host's time in an eager step: `python -m bench.gpu.calls`.

Run so, it needs no GPU. Launches go to the stand-in for CuPy and do nothing, which leaves our own
Python. As a stage on a card, the time includes CuPy's launches and the driver's.
"""

import sys
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np

import blocksolve as bs
from bench import problems, robots
from bench.gpu.workloads import Jobs, Result, Sizes

WORLDS = 4  # so few that a GPU keeps up with the host
# A sample is too short to fill the driver's queue, which would make the host wait.
CALLS, SAMPLES = 20, 50


def steps() -> dict[str, Callable[[], object]]:
    import cupy

    M = robots.random_inertia(robots.humanoid_parents(), WORLDS)
    A = bs.CSR((cupy.asarray(M.values, np.float32), *M[1:]), uplo="L")
    b, x = (cupy.asarray(problems.vectors(WORLDS, M.n, dtype=np.float32)) for _ in range(2))
    F, K = (bs.factor(A, assume_a=kind, errors="status", refine=1) for kind in ("pos", "sym"))
    mask = cupy.asarray(np.arange(WORLDS) % 2 == 0)
    return {
        "factor_solve": partial(F.factor_solve, A.data, b, out=x),
        "refactor": partial(F.refactor, A.data),
        "solve": partial(F.solve, b, out=x),
        "factor_solve, of a matrix": partial(F.factor_solve, A, b, out=x),
        "factor_solve, masked": partial(F.factor_solve, A.data, b, out=x, where=mask),
        "factor_solve, sym": partial(K.factor_solve, A.data, b, out=x),
        "matvec": partial(A.matvec, b, out=x),
        "jacobi": partial(bs.jacobi(A).solve, b, out=x),
    }


def jobs(sizes: Sizes) -> Jobs:
    return (partial(measure, name, step, sizes.tiny) for name, step in steps().items())


def measure(name: str, step: Callable[[], object], once: bool = False) -> Result:
    wait = sys.modules["cupy"].cuda.get_current_stream().synchronize
    calls, samples = (1, 1) if once else (CALLS, SAMPLES)
    seconds = np.median(timeit.repeat(step, wait, number=calls, repeat=samples)) / calls
    return {"work": "eager", "solver": name, "seconds": float(seconds)}


def main() -> None:
    from tests.cuda_host import stand_in

    with stand_in() as machine:
        prepared = steps()
        machine.idle = True
        print("Microseconds of Python in a step on humanoids. No GPU ran.")
        for name, step in prepared.items():
            print(f"{name:<28}{measure(name, step)['seconds'] * 1e6:8.1f}")


if __name__ == "__main__":
    main()
