"""The preconditioner inside bjacobi and asm. `test_petsc.py` runs this on two ranks at once."""

import os

import numpy as np
import pytest
from petsc4py import PETSc

from blocksolve import petsc
from tests.petsc.systems import (
    FORMATS,
    OURS,
    PC_FAILED,
    SKEWED,
    A,
    B,
    N,
    X,
    assert_close,
    fill,
    make_solver,
    solve,
    to_petsc,
    with_entry,
)

BAD_ON_LAST_RANK = with_entry(A, N - 1, N - 1, -1.0)
RANK = PETSc.COMM_WORLD.rank
DEFAULT = {"sub_pc_type": "python", "sub_pc_python_type": OURS}
CHOLESKY = DEFAULT | {"sub_pc_blocksolve_type": "cholesky"}


def krylov(mat, outer="bjacobi", method=None, **options):
    method = method or {"bjacobi": "cg", "asm": "gmres"}[outer]
    options = options or DEFAULT
    ksp = make_solver(mat, ksp_type=method, ksp_rtol=1e-10, pc_type=outer, **options)
    ksp.setConvergenceHistory()
    return ksp


def assert_solves(ksp, expected=X, transpose=False):
    x = solve(ksp, B, transpose)
    assert ksp.is_converged
    assert_close(x, expected[slice(*ksp.getOperators()[0].getOwnershipRange())], 1e-8)


@pytest.mark.parametrize("outer", ["bjacobi", "asm"])
@pytest.mark.parametrize("format", FORMATS)
def test_the_iterations_are_those_of_petscs_cholesky(format, outer):
    mat = to_petsc(A, format)
    ours, theirs = krylov(mat, outer), krylov(mat, outer, sub_pc_type="cholesky")
    assert_solves(ours)
    assert_solves(theirs)
    assert ours.its == theirs.its > 3
    np.testing.assert_allclose(ours.history, theirs.history, rtol=1e-3)


@pytest.mark.parametrize("outer", ["bjacobi", "asm"])
@pytest.mark.parametrize(("method", "transpose"), [("gmres", 0), ("gmres", 1), ("bicg", 0)])
def test_a_nonsymmetric_system_takes_the_iterations_of_petscs_lu(method, transpose, outer):
    mat, dense = to_petsc(SKEWED), SKEWED.toarray()
    ours, theirs = krylov(mat, outer, method), krylov(mat, outer, method, sub_pc_type="lu")
    for ksp in ours, theirs:
        assert_solves(ksp, np.linalg.solve(dense.T if transpose else dense, B), transpose)
    assert ours.its == theirs.its > 3
    # BiCG magnifies rounding, so only the first residuals agree closely.
    np.testing.assert_allclose(ours.history[:5], theirs.history[:5], rtol=1e-8)


def test_each_rank_takes_the_kind_that_its_own_rows_need():
    ksp = krylov(to_petsc(BAD_ON_LAST_RANK), method="gmres")
    assert_solves(ksp, np.linalg.solve(BAD_ON_LAST_RANK.toarray(), B))
    (local,) = ksp.pc.getBJacobiSubKSP()
    assert local.pc.getPythonContext()._inverse.assume_a == ["pos", "sym"][RANK]


def test_symmetric_preconditioning_needs_cholesky_on_every_rank(caplog):
    options = DEFAULT | {"method": "gmres", "ksp_pc_side": "symmetric"}
    assert_solves(krylov(to_petsc(A), **options))
    solve(ksp := krylov(to_petsc(BAD_ON_LAST_RANK), **options), B)
    assert ksp.is_diverged
    assert ("needs a Cholesky factor, not ldlt" in caplog.text) == (RANK == 1)


@pytest.mark.parametrize("outer", ["bjacobi", "asm"])
def test_a_failure_on_one_rank_reaches_both_until_the_values_are_good(outer, caplog):
    ksp = krylov(mat := to_petsc(A), outer, **CHOLESKY)
    for update in fill, lambda *new: ksp.setOperators(fill(*new)):  # SNES does the second
        update(mat, BAD_ON_LAST_RANK)
        solve(ksp, B)
        assert ksp.reason == PC_FAILED
        update(mat, A)
        ksp.pc.setFailedReason(0)  # bjacobi and asm never clear their own flag, whatever they hold
        assert_solves(ksp)
    assert caplog.text.count("rank 1: the matrix is not positive definite") == 2 * RANK


@pytest.mark.parametrize("kind", ["auto", "pos", "sym", "lu", "jacobi", "sgs", "ilu0", "amg"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_rank_may_have_no_rows(format, kind):
    mat = to_petsc(A, format, rows=RANK * N)
    options = DEFAULT | {"sub_pc_blocksolve_type": kind}
    assert_solves(ksp := krylov(mat, **options))
    fill(mat, A)
    assert_solves(ksp)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize(("core", "sharers"), [(RANK, 1), (0, 2)], ids=["own", "shared"])
def test_bound_ranks_know_whether_they_share_their_cores(core, sharers):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [sorted(cores)[core]])
    PETSc.COMM_WORLD.barrier()
    found = petsc._ranks_on_our_cores(2)
    PETSc.COMM_WORLD.barrier()
    os.sched_setaffinity(0, cores)
    assert found == sharers


def test_a_parallel_matrix_is_refused_on_every_rank():
    with pytest.raises(PETSc.Error) as caught:
        make_solver(to_petsc(A), pc_type="python", pc_python_type=OURS).setUp()
    assert "spread over 2; use -pc_type bjacobi" in str(caught.value.__cause__)
