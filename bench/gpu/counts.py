"""`python -m bench.gpu.counts`: the memory traffic of the main kernels, counted with no GPU.

tests/cuda_host/traffic.py gives the model. These are counts, and say nothing of time.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import blocksolve as bs
from bench import problems, robots
from tests.cuda_host import Traffic, stand_in

# Whole thread blocks, enough of them to meet every alignment of a world's values.
WORLDS = {"humanoid": 64, "dense 27": 32, "dense 81": 8}
# Small enough for the tests. With longer lines of nodes a thread block finds less of its
# neighbours' x in its own cache, so the manual's figures are for lines of 100.
MESH = 6, 6, 50


class Count(NamedTuple):
    traffic: Traffic
    least_bytes: int

    @property
    def moved(self) -> float:
        return self.traffic.moved_bytes / self.least_bytes

    @property
    def asked(self) -> float:
        return self.traffic.asked_bytes / self.least_bytes


def factor_solve(name: str, dtype: type) -> Count:
    """At the least, one triangle and `b` are read, and the factor and `x` are written."""
    worlds = WORLDS[name]
    if name == "humanoid":
        M = robots.random_inertia(robots.humanoid_parents(), worlds)
        values = M.values.astype(dtype)
        A: Any = bs.CSR((values, M.indices, M.indptr))
    else:
        A = values = problems.dense_batch(worlds, int(name.split()[1]), dtype)
    with stand_in() as machine:
        F = bs.factor(A, uplo="L", device="cuda", errors="status")
        b = problems.vectors(worlds, F.shape[0], dtype=dtype)
        machine.traffic = Traffic()
        F.factor_solve(values, b)
    return Count(machine.traffic, 2 * worlds * F.plan.nnz * b.itemsize + 2 * b.nbytes)


def product(size: int, int8: bool, dtype: type, mesh: tuple[int, ...] = MESH) -> Count:
    """At the least, the stored matrix with its indices and `x` are read, and `y` is written."""
    A = (
        problems.springs(*mesh).tobsr((3, 3)).sorted_indices()
        if size == 3
        else problems.euler(mesh)
    )
    x = problems.vectors(A.shape[0], dtype=dtype)
    with stand_in() as machine:
        matrix: Any = bs.BSR(A.astype(dtype)).to("cuda")
        matrix = bs.quantize(matrix) if int8 else matrix
        machine.traffic = Traffic()
        matrix @ x
    stored = A.data.size * x.itemsize + 4 * (A.indices.size + A.indptr.size)
    return Count(machine.traffic, (matrix.nbytes if int8 else stored) + 2 * x.nbytes)


def cases(mesh: tuple[int, ...]) -> Iterator[tuple[str, Callable[[type], Count]]]:
    for name in WORLDS:
        yield f"factor_solve, {name}", partial(factor_solve, name)
    for int8, size in itertools.product((False, True), (3, 5)):
        yield f"product, {size}×{size}{' int8' * int8}", partial(product, size, int8, mesh=mesh)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.gpu.counts", description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    parser.add_argument("--lines", action="store_true", help="list each load and store")
    parser.add_argument("--mesh", nargs=3, type=int, default=MESH, help="the nodes of a product")
    options = parser.parse_args()
    for name, case in cases(tuple(options.mesh)):
        for dtype in (np.float32, np.float64) if options.only in name else ():
            traffic, _ = count = case(dtype)
            print(
                f"{name}, {np.dtype(dtype)}: moves {count.moved:.2f} and asks for "
                f"{count.asked:.2f} times the least; conflicts: worst {traffic.worst_conflict}, "
                f"mean {traffic.mean_conflict:.2f}"
            )
            for site in traffic if options.lines else ():
                print(f"    {site.argument or 'shared'} {site[3:]} {site.line}")


if __name__ == "__main__":
    main()
