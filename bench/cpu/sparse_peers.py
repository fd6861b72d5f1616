"""The sparse direct peers. Each library is imported only when it is used."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp

from bench.cpu.solvers import Solver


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
    POSITIVE_DEFINITE = 2
    ANALYSE_AND_FACTOR, FACTOR, SOLVE, RELEASE = 12, 22, 33, -1

    def factor(self) -> None:
        self.held = np.zeros(64, np.int64)
        self._settings = np.zeros(64, np.int32)
        self._settings[0] = 1  # no defaults
        self._settings[1] = 2  # METIS
        self._settings[34] = 1  # indices start at 0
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
            for number in (1, self.POSITIVE_DEFINITE, phase, A.shape[0], columns, 0)
        )
        problem = n, A.data.ctypes, A.indptr.ctypes, A.indices.ctypes
        options = None, count, self._settings.ctypes, silent
        _pardiso()(
            self.held.ctypes, one, one, kind, step, *problem, *options, b, x, ctypes.byref(error)
        )
        if error.value:
            raise RuntimeError(f"PARDISO's phase {phase} failed with code {error.value}")


@functools.cache
def _pardiso() -> Any:
    from pypardiso import PyPardisoSolver

    return PyPardisoSolver().libmkl["pardiso"]  # by item, to be free of pypardiso's argument types


class Qdldl(Solver):
    name = module = "qdldl"
    counted = False

    def convert(self, lower: sp.csc_array) -> Any:
        return sp.csc_matrix(lower.T)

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

    name, module, counted = "superlu", "scipy", False

    def convert(self, lower: sp.csc_array) -> Any:
        return sp.csc_matrix(lower + sp.tril(lower, -1).T)

    def factor(self) -> None:
        from scipy.sparse.linalg import splu

        self.held = splu(self.matrix, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})

    refactor = factor

    def solve(self, b: np.ndarray) -> np.ndarray:
        return self.held.solve(b)


PEERS: list[type[Solver]] = [
    Cholmod,
    CholmodBlasThreads,
    Pardiso,
    CholmodSupernodal,
    Qdldl,
    SuperLU,
]
