"""One of `petsc_peer`'s ranks: `mpiexec -n 2 python -m bench.cpu.petsc_rank MATRIX.npz FOLDER`.

PETSc starts from an assembled AIJ or BAIJ matrix, its own formats. A solve's time includes making
the solver and its preconditioner.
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
# As their manuals advise for three dimensions: for scalars, and what a solid adds.
MULTIGRIDS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "gamg": ({"pc_type": "gamg"}, {}),
    "boomeramg": (
        {
            "pc_type": "hypre",
            "pc_hypre_boomeramg_strong_threshold": 0.5,
            "pc_hypre_boomeramg_coarsen_type": "HMIS",
            "pc_hypre_boomeramg_interp_type": "ext+i",
            "pc_hypre_boomeramg_P_max": 4,
        },
        {
            "pc_hypre_boomeramg_nodal_coarsen": 1,
            "pc_hypre_boomeramg_vec_interp_variant": 2,
            "pc_hypre_boomeramg_vec_interp_qmax": 4,
        },
    ),
}
AGGRESSIVE = {"pc_hypre_boomeramg_agg_nl": 1}  # which does not go with a solid's interpolation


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
            if work in MULTIGRIDS:
                figures = _solve_by_multigrid(A, b, x, folder / "points.npy", **order)
            else:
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


def _solve_by_multigrid(A: Any, b: Any, x: Any, points: Path, work: str, rtol: float) -> Any:
    """Both need AIJ. A solid also gives them its block size and its rigid-body modes."""
    fresh, solver = A.convert("aij", PETSc.Mat()), PETSc.KSP().create(WORLD)
    common, for_solids = MULTIGRIDS[work]
    if points.exists():
        (nodes := b.duplicate()).array[:] = np.load(points).ravel()[slice(*b.getOwnershipRange())]
        fresh.setNearNullSpace(PETSc.NullSpace().createRigidBody(nodes))
    fresh.setOption(PETSc.Mat.Option.SPD, True)
    solver.setOptionsPrefix(work)
    for name, value in (common | (for_solids if points.exists() else AGGRESSIVE)).items():
        PETSc.Options(work)[name] = value
    solver.setOperators(fresh)
    solver.setType("cg")
    solver.setNormType(PETSc.KSP.NormType.UNPRECONDITIONED)
    solver.setTolerances(rtol=rtol, atol=0.0)
    solver.setFromOptions()
    figures = _timed(lambda: solver.solve(b, x)) | {"iterations": solver.getIterationNumber()}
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
