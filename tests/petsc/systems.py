"""SciPy's matrices as PETSc's, and solvers for them."""

import itertools

import numpy as np
import scipy.sparse
from mpi4py import MPI  # noqa: F401  (once it is loaded, an error on one rank ends them all)
from petsc4py import PETSc

from bench.problems import springs

OURS = "blocksolve.petsc.Preconditioner"
FORMATS = ["aij", "baij", "sbaij"]
PC_FAILED = PETSc.KSP.ConvergedReason.DIVERGED_PCSETUP_FAILED  # C's KSP_DIVERGED_PC_FAILED

A = springs(8, 4, 4, stiffness=10)
N = A.shape[0]
B = np.sin(np.arange(N))
X = np.linalg.solve(A.toarray(), B)
SKEWED = (A + 0.2 * scipy.sparse.triu(A, 1)).tocsr()

_prefixes = (f"test{number}_" for number in itertools.count())


def to_petsc(A, format="aij", blocksize=3, rows=None):
    """`A`, of which this rank holds `rows` rows, or by default an even share."""
    mat = PETSc.Mat().create()
    mat.setSizes(((rows, A.shape[0]),) * 2, blocksize)
    mat.setType(format)
    mat.setUp()
    return fill(mat, A)


def fill(mat, A):
    """Put in new values. SBAIJ gets the upper triangle, also of its diagonal blocks."""
    A = scipy.sparse.triu(A, format="csr") if "sbaij" in mat.getType() else A
    mine = scipy.sparse.csr_array(A)[slice(*mat.getOwnershipRange())]
    if mat.assembled:
        mat.zeroEntries()
        mat.setOption(mat.Option.NEW_NONZERO_ALLOCATION_ERR, False)
        mat.setOption(mat.Option.NEW_NONZERO_LOCATION_ERR, False)
    indptr, indices = (array.astype(PETSc.IntType) for array in (mine.indptr, mine.indices))
    mat.setValuesCSR(indptr, indices, mine.data)
    mat.assemble()
    return mat


def make_solver(mat, **options):
    ksp = PETSc.KSP().create()
    ksp.setOptionsPrefix(next(_prefixes))
    for name, value in options.items():
        PETSc.Options(ksp.getOptionsPrefix())[name] = value
    ksp.setOperators(mat)
    ksp.setFromOptions()
    return ksp


def solve(ksp, b, transpose=False):
    """This rank's part of the solution."""
    x, right = ksp.getOperators()[0].createVecs()
    right.array = b[slice(*right.getOwnershipRange())]
    (ksp.solveTranspose if transpose else ksp.solve)(right, x)
    return x.array.copy()


def with_entry(A, row, column, value):
    changed = scipy.sparse.lil_array(A)
    changed[row, column] = value
    return changed.tocsr()


def assert_close(x, expected, tolerance=1e-12):
    assert np.linalg.norm(x - expected) <= tolerance * np.linalg.norm(expected)
