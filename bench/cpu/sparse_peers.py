"""The sparse direct peers. Each library is imported only when it is used."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import scipy.sparse as sp

from bench.cpu.solvers import Solver

# SuperLU and QDLDL run at a few GFLOP/s, so beyond this each of their calls takes many seconds.
MOST_SLOW_FLOPS = 3e9


class Cholmod(Solver):
    """Through scikit-sparse 0.4, with its own choice of AMD or METIS, supernodal or simplicial."""

    name, module = "cholmod", "sksparse"
    mode = "auto"

    def factor(self) -> None:
        from sksparse.cholmod import cholesky

        ordering = self.ordering or "default"
        self.held = cholesky(self.matrix, mode=self.mode, ordering_method=ordering)

    def refactor(self) -> None:
        self.held.cholesky_inplace(self.matrix)

    def solve(self, b: np.ndarray) -> np.ndarray:
        return self.held.solve_A(b)


class CholmodBlasThreads(Cholmod):
    """The same with threads in BLAS alone: its OpenMP team can compete with BLAS's for cores."""

    name = "cholmod-blas"
    only_threaded = True
    OPENBLAS_ON_OPENMP = 2

    @classmethod
    def installed(cls) -> bool:
        """An OpenBLAS built on OpenMP shares CHOLMOD's team, and would hang if denied it."""
        if not super().installed():
            return False
        threading = getattr(_cholmod_openmp(), "openblas_get_parallel", None)
        return threading is None or threading() != cls.OPENBLAS_ON_OPENMP

    def factor(self) -> None:
        with _serial_openmp():
            super().factor()

    def refactor(self) -> None:
        with _serial_openmp():
            super().refactor()


class CholmodSupernodal(Cholmod):
    """Supernodal even for thin factors, which flatters its rivals on those."""

    name, mode, counted = "cholmod-super", "supernodal", False
    optional = True


@contextlib.contextmanager
def _serial_openmp() -> Iterator[None]:
    if (openmp := _cholmod_openmp()) is None:
        yield
        return
    levels = openmp.omp_get_max_active_levels()
    openmp.omp_set_max_active_levels(0)
    try:
        yield
    finally:
        openmp.omp_set_max_active_levels(levels)


@functools.cache
def _cholmod_openmp() -> ctypes.CDLL | None:
    from sksparse import cholmod

    library = ctypes.CDLL(cholmod.__file__)  # symbols are also sought in what it links to
    return library if hasattr(library, "omp_set_max_active_levels") else None


class Pardiso(Solver):
    """MKL's positive definite PARDISO, with METIS and no refinement, one phase at a time.

    pypardiso only finds the library: its own methods would repeat the analysis. The lower triangle
    by columns is the upper triangle by rows, which is what PARDISO reads.
    """

    name, module = "pardiso", "pypardiso"
    TYPE = 2
    SETTINGS: ClassVar[dict[int, int]] = {}  # by their places in `iparm`, counted from 0
    ANALYSE_AND_FACTOR, FACTOR, SOLVE, RELEASE = 12, 22, 33, -1

    def factor(self) -> None:
        self.held = np.zeros(64, np.int64)
        self._settings = np.zeros(64, np.int32)
        self._settings[0] = 1  # no defaults
        self._settings[1] = 2  # METIS
        self._settings[34] = 1  # indices start at 0
        for place, value in (self.SETTINGS | self.ways[self.way]).items():
            self._settings[place] = value
        self._run(self.ANALYSE_AND_FACTOR)

    def refactor(self) -> None:
        self._run(self.FACTOR)

    def solve(self, b: np.ndarray) -> np.ndarray:
        b = np.asfortranarray(b)
        x = np.empty_like(b)
        self._run(self.SOLVE, b.ctypes, x.ctypes, columns=b.size // len(b))
        return x

    def release(self) -> None:
        if self.held is not None:
            self._run(self.RELEASE)
        super().release()

    def _run(self, phase: int, b: Any = None, x: Any = None, columns: int = 1) -> None:
        A, error = self.matrix, ctypes.c_int32()
        one, kind, step, n, count, silent = (
            ctypes.byref(ctypes.c_int32(number))
            for number in (1, self.TYPE, phase, A.shape[0], columns, 0)
        )
        problem = n, A.data.ctypes, A.indptr.ctypes, A.indices.ctypes
        options = None, count, self._settings.ctypes, silent
        _pardiso()(
            self.held.ctypes, one, one, kind, step, *problem, *options, b, x, ctypes.byref(error)
        )
        if error.value:
            raise RuntimeError(f"PARDISO's phase {phase} failed with code {error.value}")


class PardisoLU(Pardiso):
    """The nonsymmetric type. It always refines if it had to perturb a pivot."""

    general, TYPE = True, 11
    SETTINGS: ClassVar = {9: 13}  # its default perturbation
    ways: ClassVar = {
        "plain": {},
        "refined": {7: 2},
        "matched": {10: 1, 12: 1},  # and scaled
        "matched, refined": {7: 10, 10: 1, 12: 1},
    }


class PardisoLDL(PardisoLU):
    """The symmetric indefinite type."""

    general, TYPE = False, -2
    SETTINGS: ClassVar = {9: 8, 20: 1}  # its default perturbation, and 2×2 pivots

    def convert(self, A: sp.csr_array) -> Any:
        return _upper_with_diagonal(A)


def _upper_with_diagonal(A: sp.csr_array) -> sp.csr_array:
    """The lower triangle's transpose, with the diagonal stored even where it is zero."""
    lower, rows = sp.tril(A, -1), np.arange(A.shape[0], dtype=np.int32)
    places = np.append(lower.col, rows), np.append(lower.row, rows)
    return sp.csr_array((np.append(lower.data, A.diagonal()), places), shape=A.shape)


@functools.cache
def _pardiso() -> Any:
    from pypardiso import PyPardisoSolver

    return PyPardisoSolver().libmkl["pardiso"]  # by item, to be free of pypardiso's argument types


class PetscFactor(Solver):
    """A package under PETSc, on one rank, with threads in its BLAS. It keeps its analysis."""

    module = "petsc4py"
    package: ClassVar[str]

    def convert(self, A: sp.csr_array) -> Any:
        from petsc4py import PETSc

        if not PETSc.Sys.hasExternalPackage(self.package):
            raise RuntimeError(f"this PETSc has no {self.package}")
        rows, mat = A if self.general else _upper_with_diagonal(A), PETSc.Mat()
        arrays = rows.indptr.astype(PETSc.IntType), rows.indices.astype(PETSc.IntType), rows.data
        (mat.createAIJ if self.general else mat.createSBAIJ)(A.shape, 1, csr=arrays)
        mat.assemble()
        self._x, self._b = mat.createVecs()
        return mat

    def factor(self) -> None:
        from petsc4py import PETSc

        self.held = PETSc.PC().create()
        self.held.setOptionsPrefix(prefix := f"way{list(self.ways).index(self.way)}_")
        for option, value in self.ways[self.way].items():
            PETSc.Options(prefix)[f"mat_{self.package}_{option}"] = value
        self.held.setOperators(self.matrix)
        self.held.setType("lu" if self.general else "cholesky")
        self.held.setFactorSolverType(self.package)
        self.refactor()

    def refactor(self) -> None:
        self.held.setUp()  # it sees that the values have changed
        if reason := self.held.getFailedReason():
            raise RuntimeError(f"PETSc's factorization failed for reason {reason}")

    def solve(self, b: np.ndarray) -> np.ndarray:
        self._b.array_w[:] = b
        self.held.apply(self._b, self._x)
        return self._x.array_r.copy()

    def release(self) -> None:
        if self.held is not None:
            self.held.destroy()
        super().release()


class MumpsLDL(PetscFactor):
    """With its own choice of ordering and scaling. Delayed pivots may need more room."""

    name = package = "mumps"
    ways: ClassVar = {
        "plain": {},
        "roomy": {"icntl_14": 400},
        "roomy, refined": {"icntl_14": 400, "icntl_10": -1},
        "roomy, refined twice": {"icntl_14": 400, "icntl_10": -2},
    }


class MumpsLU(MumpsLDL):
    general = True


class PetscSuperLU(PetscFactor):
    name, package = "superlu-petsc", "superlu"
    general = slow = True
    ways: ClassVar = {"plain": {}, "refined": {"iterrefine": "DOUBLE"}}


class Qdldl(Solver):
    name = module = "qdldl"
    counted, slow = False, True

    def convert(self, A: sp.csr_array) -> Any:
        return sp.csc_matrix(sp.tril(A).T)

    def factor(self) -> None:
        import qdldl

        self.held = qdldl.Solver(self.matrix, upper=True)

    def refactor(self) -> None:
        self.held.update(self.matrix, upper=True)

    def solve(self, b: np.ndarray) -> np.ndarray:
        if b.ndim == 1:
            return self.held.solve(b)
        return np.array([self.held.solve(column) for column in b.T]).T


class SuperLU(Solver):
    """SciPy's, in its symmetric mode. It needs both triangles, and cannot reuse an analysis."""

    name, module = "superlu", "scipy"
    counted, slow = False, True

    def convert(self, A: sp.csr_array) -> Any:
        return sp.csc_matrix(A, copy=True)

    def factor(self) -> None:
        from scipy.sparse.linalg import splu

        self.held = splu(self.matrix, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})

    refactor = factor

    def solve(self, b: np.ndarray) -> np.ndarray:
        return self.held.solve(b)


class Splu(SuperLU):
    """The same with no options, as a user calls it."""

    name = "splu"
    counted = general = True

    def factor(self) -> None:
        from scipy.sparse.linalg import splu

        self.held = splu(self.matrix)

    refactor = factor


LU_PEERS: list[type[Solver]] = [PardisoLU, MumpsLU, PetscSuperLU, Splu]
LDL_PEERS: list[type[Solver]] = [PardisoLDL, MumpsLDL]
PEERS: list[type[Solver]] = [
    Cholmod,
    CholmodBlasThreads,
    Pardiso,
    CholmodSupernodal,
    Qdldl,
    SuperLU,
]
