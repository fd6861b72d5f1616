"""`python -m bench.gpu.counts`: traffic, instructions and launches, counted with no GPU.

tests/cuda_host/traffic.py gives the model. These are counts, and say nothing of time.
"""

import argparse
import importlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import blocksolve as bs
from bench import problems, robots
from bench.sizes import MODES
from blocksolve.analysis.symbolic.groups import build_trees
from blocksolve.analysis.symbolic.supernodes import build_panels
from blocksolve.backends.cuda.direct.packed import dense, part, unrolled
from blocksolve.backends.cuda.direct.supernodal.tables import SIDE, build_tables
from blocksolve.backends.cuda.runtime.launch import WARP
from tests.cuda_host import Traffic, stand_in
from tests.cuda_host.nvrtc import TUNED_ARCHITECTURE, Resources, compile_instances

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
    bs.cache_clear()
    with stand_in() as machine, mock.patch.object(part, "FEWEST_SPECIALISED_BLOCKS", 0):
        F = bs.factor(A, uplo="L", device="cuda", errors="status")
        b = problems.vectors(worlds, F.shape[0], dtype=dtype)
        machine.traffic = Traffic()
        F.factor_solve(values, b)
    bs.cache_clear()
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


def humanoid_instructions() -> tuple[float, Resources]:
    """For each multiply-add, from above. Each warp is charged all the code that it can reach."""
    M = robots.random_inertia(robots.humanoid_parents(), 1)
    trees = build_trees(bs.analyze(bs.CSR(tuple(M), uplo="L"))._data.symbolic)
    code, name = unrolled.unroll(trees, 0, 4), "run_unrolled_trees<float, false>"
    assert code is not None
    texts = code.text, f"#define ONLY_MOVES\n{code.text}"
    whole, shared = (_compile(unrolled.FILE, name, text) for text in texts)
    helpers = unrolled.UNROLLED_THREADS // WARP - 1
    return (whole.instructions + helpers * shared.instructions) / code.multiply_adds, whole


def dense_instructions(n: int = 81) -> tuple[float, Resources]:
    """The same for a warp's dense block."""
    whole = _compile(dense.FILE, f"run_dense_warps<float, {n}, false>")
    return WARP * whole.instructions / ((n**3 - n) // 6 + n * (n - 1)), whole


def mesh_counts(A: Any) -> tuple[float, int]:
    """The multiply-adds that the updates run, over those that they need; and a solve's launches."""
    panels = build_panels((plan := bs.analyze(A))._data.symbolic, False)
    source, first, stop, begin, end = build_tables(panels).updates.jobs.items.astype(np.int64).T
    depth, (rows, columns) = np.diff(panels.first)[source], (end - begin, stop - first)
    # A warp is two crews, and one whose columns are all past the piece's multiplies nothing.
    run_columns = np.where(columns < SIDE, -(-columns // 2) * 2, -(-columns // SIDE) * SIDE)
    padding = (-(-rows // SIDE) * SIDE * run_columns * depth).sum() / (rows * columns * depth).sum()
    with stand_in() as machine:
        machine.idle = True
        F = plan.factor(A, assume_a="pos", device="cuda", errors="status")
        cupy = importlib.import_module("cupy")
        F.solve(b := cupy.asarray(problems.vectors(A.shape[0])), out=b)
        with cupy.cuda.Stream(non_blocking=True) as stream:  # where no graph is replayed
            before = machine.idle_launches
            stream.begin_capture()
            F.solve(b, out=b)
            stream.end_capture()
        return float(padding), machine.idle_launches - before


def _compile(file: str, name: str, prelude: str = "") -> Resources:
    return compile_instances(file, [name], [TUNED_ARCHITECTURE], prelude)[0]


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
    for name, counted in ("humanoid", humanoid_instructions), ("dense 81", dense_instructions):
        if options.only in (title := f"instructions, {name}"):
            ratio, kernel = counted()
            print(
                f"{title}: at most {ratio:.2f} for each multiply-add; "
                f"{kernel.instructions} in all, {kernel.registers} registers, "
                f"{kernel.spill_bytes} bytes spilled"
            )
    for name in "solid", "cloth":
        if options.only in (title := f"mesh, {name}"):
            padding, launches = mesh_counts(MODES["full"].meshes()[name]())
            print(f"{title}: updates are padded {padding:.2f} times; {launches} launches a solve")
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
