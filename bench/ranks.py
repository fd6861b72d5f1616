"""blocksolve against PETSc's Cholesky factors, as the solver on each rank of block Jacobi.

Run it with `mpiexec -n 2 python -m bench.ranks`. Every solver has one thread a rank.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.sparse as sp
from petsc4py import PETSc
from threadpoolctl import threadpool_limits

import blocksolve as bs
from bench.machine import describe
from bench.problems import poisson, springs, vectors

WORLD, say = PETSc.COMM_WORLD, PETSc.Sys.Print
TOLERANCE = 1e-8
PHASES = ("first set-up", "new values", "CG solve")


def problems(tiny: bool) -> dict[str, Callable[[], sp.csr_array]]:
    square, solid, cloth = (12, 4, 6) if tiny else (200, 14, 80)
    return {
        "poisson2d": partial(poisson, square, square),
        "solid": partial(springs, solid, solid, solid),
        "cloth": partial(springs, cloth, cloth),
    }


def solvers() -> dict[str, str]:
    """The options of each local solver that this PETSc has."""
    cholesky = "-sub_pc_type cholesky -sub_pc_factor_mat_solver_type"
    # PETSc's own factor does best with METIS's order. The other two choose theirs.
    ordering = "metisnd" if PETSc.Sys.hasExternalPackage("metis") else "nd"
    found = {
        "blocksolve": "-sub_pc_type python -sub_pc_python_type blocksolve.petsc.Preconditioner",
        "petsc": f"{cholesky} petsc -sub_pc_factor_mat_ordering_type {ordering}",
    }
    for name in "cholmod", "mumps":
        if PETSc.Sys.hasExternalPackage(name):
            found[name] = f"{cholesky} {name}"
        else:
            say(f"This PETSc has no {name}.")
    return found


def distribute(A: sp.csr_array, blocksize: int) -> PETSc.Mat:
    mat = PETSc.Mat().createAIJ(A.shape, blocksize, nnz=(int(np.diff(A.indptr).max()),) * 2)
    mine = A[slice(*mat.getOwnershipRange())]
    indptr, indices = (array.astype(PETSc.IntType) for array in (mine.indptr, mine.indices))
    mat.setValuesCSR(indptr, indices, mine.data)
    mat.assemble()
    mat.setOption(mat.Option.SPD, True)
    return mat


def slowest_rank(work: Callable[[], None]) -> float:
    WORLD.barrier()
    start = time.perf_counter()
    work()
    WORLD.barrier()
    return time.perf_counter() - start


def measure(mat: PETSc.Mat, name: str, options: str) -> list[float]:
    """The seconds of each phase, and then the iterations."""
    database = PETSc.Options()
    database.prefixPush(f"{name}_")
    database.insertString(
        f"-ksp_type cg -ksp_norm_type unpreconditioned -pc_type bjacobi {options}"
    )
    database.prefixPop()
    ksp, (x, b) = PETSc.KSP().create(), mat.createVecs()
    b.array = vectors(b.size)[slice(*b.getOwnershipRange())]
    ksp.setOptionsPrefix(f"{name}_")
    ksp.setTolerances(rtol=TOLERANCE)
    ksp.setFromOptions()

    def set_up() -> None:
        ksp.setOperators(mat)  # without this, new values wait for the solve
        ksp.setUp()
        ksp.setUpOnBlocks()

    bs.cache_clear()
    first = slowest_rank(set_up)
    mat.scale(2.0)
    figures = [first, slowest_rank(set_up), slowest_rank(lambda: ksp.solve(b, x)), ksp.its]
    if not (b - mat @ x).norm() <= 2 * TOLERANCE * b.norm():
        raise RuntimeError(f"{name} gave a wrong answer")
    ksp.destroy()
    return figures


def report(problem: str, rows: int, medians: dict[str, np.ndarray]) -> None:
    for name, (*seconds, iterations) in medians.items():
        ratios = seconds / medians["blocksolve"][:-1]
        cells = (f"{1e3 * t:>9.1f} ms {r:>5.2f}×" for t, r in zip(seconds, ratios, strict=True))
        say(f"{problem:<10}{rows:>8,}  {name:<11}{iterations:>10.0f}{''.join(cells)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="rehearse on small problems")
    parser.add_argument("--only", choices=list(problems(True)), help="time one problem")
    parser.add_argument("--repeats", type=int, choices=range(1, 10), default=3)
    options, local = parser.parse_args(), solvers()
    bs.set_num_threads(1)
    threadpool_limits(1)
    say(f"{WORLD.size} ranks on {describe('petsc4py')}")
    say("Medians, and each time as a multiple of blocksolve's.")
    say(f"{'problem':<10}{'rows':>8}  {'solver':<11}iterations", *(f"{p:>18}" for p in PHASES))
    for problem, generate in problems(options.tiny).items():
        if options.only in (None, problem):
            mat = distribute(generate(), 1 if problem == "poisson2d" else 3)
            measure(mat, "blocksolve", local["blocksolve"])  # compiles or loads the kernels
            turns = [
                [measure(mat, *pair) for pair in local.items()] for _ in range(options.repeats)
            ]
            report(problem, mat.size[0], dict(zip(local, np.median(turns, axis=0), strict=True)))


if __name__ == "__main__":
    main()
