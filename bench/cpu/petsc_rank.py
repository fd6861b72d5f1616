"""One of `petsc_peer`'s ranks: `mpiexec -n 2 python -m bench.cpu.petsc_rank MATRIX.npz FOLDER`.

PETSc starts from an assembled AIJ or BAIJ matrix, its own formats. A solve's time includes making
the solver and inverting the diagonal blocks.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from petsc4py import PETSc

WORLD = PETSc.COMM_WORLD
METHODS = {"bicgstab": "bcgs", "gmres": "gmres", "cg": "cg"}


def serve(matrix: Path, folder: Path) -> None:
    _take_a_core()
    A = _assemble(sp.load_npz(matrix))
    x, b = A.createVecs()
    own = slice(*A.getOwnershipRange())
    b.array[:] = np.load(folder / "b.npy")[own]
    answer = np.load(folder / "x.npy", mmap_mode="r+")
    incomplete = PETSc.PC()
    steps = {
        "product": lambda: A.mult(b, x),
        "ilu0_setup": lambda: _set_up_ilu(incomplete, A),
        "ilu0_apply": lambda: incomplete.apply(b, x),
    }
    with open(folder / f"orders{WORLD.rank}") as orders:
        _reply(folder, {})
        for order in map(json.loads, orders):
            x.zeroEntries()
            if (work := order["work"]) == "ilu0_setup":
                incomplete.destroy()
            figures = _timed(steps[work]) if work in steps else _solve(A, b, x, **order)
            if work == "ilu0_setup":
                incomplete.apply(b, x)
            answer[own] = x.array_r
            _reply(folder, figures)


def _take_a_core() -> None:
    """Ranks wait for each other by spinning, so two must not wake on one core."""
    if WORLD.size > 1 and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[WORLD.rank :: WORLD.size] or cores)


def _assemble(whole: sp.bsr_array | sp.csr_array) -> Any:
    """This rank's even share of the block rows."""
    size, nodes = whole.blocksize[0] if whole.format == "bsr" else 1, len(whole.indptr) - 1
    first, last = (nodes * rank // WORLD.size for rank in (WORLD.rank, WORLD.rank + 1))
    blocks = slice(whole.indptr[first], whole.indptr[last])
    indptr = (whole.indptr[first : last + 1] - blocks.start).astype(PETSc.IntType)
    csr = indptr, whole.indices[blocks].astype(PETSc.IntType), whole.data[blocks].ravel()
    rows = size * (last - first), size * nodes
    create = PETSc.Mat().createBAIJ if size > 1 else PETSc.Mat().createAIJ
    A = create((rows, rows), size, csr=csr, comm=WORLD)
    A.assemble()
    return A


def _set_up_ilu(pc: Any, A: Any) -> None:
    pc.create(WORLD)
    pc.setType("ilu")
    pc.setOperators(A)
    pc.setUp()


def _solve(A: Any, b: Any, x: Any, work: str, rtol: float, restart: int) -> dict[str, Any]:
    """Stop on the unpreconditioned residual, so that no iteration is spent beyond the goal."""
    fresh, solver = A.duplicate(copy=True), PETSc.KSP()  # a matrix keeps its inverted blocks

    def solve() -> None:
        solver.create(WORLD)
        solver.setOperators(fresh)
        solver.setType(METHODS[work])
        solver.getPC().setType("pbjacobi")
        solver.setPCSide(PETSc.PC.Side.LEFT if work == "cg" else PETSc.PC.Side.RIGHT)
        solver.setNormType(PETSc.KSP.NormType.UNPRECONDITIONED)
        solver.setGMRESRestart(restart)
        solver.setTolerances(rtol=rtol, atol=0.0)
        solver.solve(b, x)

    figures = _timed(solve) | {"iterations": solver.getIterationNumber()}
    solver.destroy()
    fresh.destroy()
    return figures


def _timed(call: Callable[[], Any]) -> dict[str, Any]:
    WORLD.barrier()
    start = time.perf_counter()
    call()
    WORLD.barrier()
    return {"seconds": time.perf_counter() - start}


def _reply(folder: Path, figures: dict[str, Any]) -> None:
    WORLD.barrier()
    if WORLD.rank == 0:
        (folder / "replies").write_text(json.dumps(figures))


if __name__ == "__main__":
    serve(*map(Path, sys.argv[1:]))
