"""The preconditioner by itself, against dense formulas. `test_petsc.py` runs this under MPI."""

import numpy as np
import pytest
import scipy.sparse
from petsc4py import PETSc

import blocksolve as bs
from bench.problems import springs
from bench.solids import cantilever
from blocksolve import petsc
from blocksolve.backends.cpu.runtime import threads
from blocksolve.matrix.input.petsc import Reader, Rows, read_rows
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

INDEFINITE = with_entry(A, 7, 7, -1.0)


def direct(mat, **ours):
    options = {f"pc_blocksolve_{name}": value for name, value in ours.items()}
    return make_solver(mat, ksp_type="preonly", pc_type="python", pc_python_type=OURS, **options)


def viewed(ksp, folder):
    viewer = PETSc.Viewer().createASCII(str(folder / "view.txt"))
    ksp.view(viewer)
    viewer.destroy()
    return (folder / "view.txt").read_text()


def refusal(ksp_maker):
    """Our own message, which petsc4py may wrap in its error."""
    with pytest.raises((PETSc.Error, TypeError, ValueError)) as caught:
        ksp_maker().setUp()
    return str(caught.value.__cause__ or caught.value)


@pytest.mark.parametrize("blocksize", [1, 3])
@pytest.mark.parametrize("format", FORMATS)
def test_the_factor_solves_and_so_does_its_transpose(format, blocksize):
    ksp = direct(to_petsc(A, format, blocksize))
    assert_close(solve(ksp, B), X)
    assert_close(solve(ksp, B, transpose=True), X)


def test_the_device_is_chosen_by_an_option(target, tmp_path):
    small = springs(2, 2, 2)
    ksp = direct(to_petsc(small), device=target.device)
    assert_close(small @ solve(ksp, B), B[:24])
    assert repr(ksp.pc.getPythonContext()._inverse).endswith(f"on {target.device}>")


@pytest.mark.parametrize("kind", ["auto", "lu", "gen"])
@pytest.mark.parametrize("format", FORMATS)
def test_lu_solves_any_matrix_and_its_transpose(format, kind):
    matrix = INDEFINITE if format == "sbaij" else SKEWED
    ksp = direct(to_petsc(matrix, format), type=kind)
    assert_close(matrix @ solve(ksp, B), B)
    assert_close(matrix.T @ solve(ksp, B, transpose=True), B)


def test_the_default_widens_with_the_values_and_shows_its_kind(tmp_path):
    ksp = direct(mat := to_petsc(A))
    for matrix, kind in (A, "cholesky"), (INDEFINITE, "ldlt"), (SKEWED, "lu"), (A, "lu"):
        fill(mat, matrix)
        assert_close(matrix.T @ solve(ksp, B, transpose=True), B)
        assert f"type auto ({kind})" in viewed(ksp, tmp_path)


@pytest.mark.parametrize("starts_diagonal", [False, True])
def test_a_triangular_matrix_is_solved_as_it_stands(starts_diagonal):
    upwind = scipy.sparse.tril(A, format="csr")
    ksp = direct(mat := to_petsc(scipy.sparse.eye_array(N) if starts_diagonal else upwind))
    ksp.setUp()
    fill(mat, upwind)
    assert_close(upwind @ solve(ksp, B), B)


@pytest.mark.parametrize("kind", ["auto", "cholesky"])
@pytest.mark.parametrize("format", FORMATS)
def test_the_halves_of_a_cholesky_factor_turn_the_matrix_into_the_identity(format, kind):
    pc = direct(mat := to_petsc(A, format), type=kind).pc
    b, x = mat.createVecs()
    b.array = B
    pc.applySymmetricRight(b, x)
    assert x.array @ A @ x.array == pytest.approx(B @ B, rel=1e-12)
    mat.mult(x, b)
    pc.applySymmetricLeft(b, x)
    assert_close(x.array, B)


@pytest.mark.parametrize(("kind", "used"), [("auto", "lu"), ("ilu0", "ilu0")])
def test_other_types_have_no_halves_and_say_so(kind, used, caplog):
    ours = {"pc_type": "python", "pc_python_type": OURS, "pc_blocksolve_type": kind}
    ksp = make_solver(to_petsc(SKEWED), ksp_type="gmres", ksp_pc_side="symmetric", **ours)
    solve(ksp, B)
    assert ksp.reason == PC_FAILED
    assert f"needs a Cholesky factor, not {used}" in caplog.text


def test_a_constraint_system_is_solved_by_all_but_cholesky(caplog):
    J = scipy.sparse.eye_array(6, N) - scipy.sparse.eye_array(6, N, k=9)
    K = scipy.sparse.block_array([[A, J.T], [J, None]], format="csr")
    b = np.cos(np.arange(N + 6))
    for kind in "auto", "ldlt", "sym", "lu":
        assert_close(solve(direct(to_petsc(K), type=kind), b), np.linalg.solve(K.toarray(), b))
    solve(ksp := direct(to_petsc(K), type="cholesky"), b)
    assert ksp.reason == PC_FAILED
    assert f"pass -{ksp.getOptionsPrefix()}pc_blocksolve_type ldlt" in caplog.text


def test_a_factor_that_leaves_few_digits_is_applied_quietly():
    """A chain loses its support. The suite turns a `LinAlgWarning` into a failure."""
    edges = scipy.sparse.csr_array(np.diff(np.eye(4), axis=0))
    chain = (edges.T @ scipy.sparse.diags_array([100.1, 0.3, 0.1]) @ edges).tocsr()
    ksp = direct(mat := to_petsc((chain + scipy.sparse.eye_array(4)).tocsr(), blocksize=1))
    ksp.setUp()
    fill(mat, chain)
    assert np.isfinite(solve(ksp, np.ones(4))).all()
    assert ksp.is_converged


def test_a_solve_that_overflows_is_a_failure():
    ksp = direct(to_petsc(scipy.sparse.csr_array(1e-300 * np.eye(3))))
    assert np.isinf(solve(ksp, np.full(3, 1e100))).all()
    assert ksp.reason == PC_FAILED


def test_a_solve_that_sym_cannot_make_accurate_is_a_failure():
    ksp = direct(to_petsc(scipy.sparse.csr_array(np.ones((3, 3)))), type="sym")
    assert np.isinf(solve(ksp, np.array([1.0, 2.0, 3.0]))).all()
    assert ksp.reason == PC_FAILED
    ksp.pc.setFailedReason(0)  # the matrix is unchanged, so PETSc calls no set-up
    assert_close(solve(ksp, np.ones(3)).sum(), 1)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("kind", "theirs"),
    [
        ("jacobi", {"pc_type": "pbjacobi"}),
        ("sgs", {"pc_type": "sor", "pc_sor_symmetric": True}),
        ("ilu0", {"pc_type": "ilu"}),
    ],
)
def test_preconditioners_are_petscs_own_over_the_same_blocks(format, kind, theirs):
    matrix = A if format == "sbaij" else SKEWED
    mat = to_petsc(matrix, format)
    ksp = direct(mat, type=kind)
    for values in matrix, matrix + scipy.sparse.eye_array(N):
        fill(mat, values)
        for transpose in False, True:
            reference = to_petsc(values.T if transpose else values, "baij")
            expected = solve(make_solver(reference, ksp_type="preonly", **theirs), B)
            assert_close(solve(ksp, B, transpose), expected)


@pytest.mark.parametrize("storage", ["exact", "int8"])
@pytest.mark.parametrize("format", FORMATS)
def test_multigrid_takes_the_near_null_space(format, storage):
    beam, points = cantilever(30, 3, 3)
    mat, b = to_petsc(beam, format), np.sin(np.arange(beam.shape[0]))
    ours = {"pc_blocksolve_type": "amg", "pc_blocksolve_storage": storage}
    ksp = make_solver(
        mat, ksp_type="cg", ksp_rtol=1e-11, pc_type="python", pc_python_type=OURS, **ours
    )
    solve(ksp, b)
    without = ksp.getIterationNumber()
    nodes = PETSc.Vec().createWithArray(points.ravel(), bsize=3)
    mat.setNearNullSpace(PETSc.NullSpace().createRigidBody(nodes))
    fill(mat, 2 * beam)
    assert_close(2 * beam @ solve(ksp, b), b, 1e-7)
    assert ksp.getIterationNumber() < min(30, without / 2)


def test_a_storage_that_the_type_would_ignore_is_refused():
    assert "storage" in refusal(lambda: direct(to_petsc(A), type="lu", storage="int8"))


def test_blocks_that_aij_stores_in_part_are_padded():
    chain = scipy.sparse.diags_array([-1.0, 3.0, -2.0], offsets=[-1, 0, 1], shape=(9, 9)).tocsr()
    blocks = chain.toarray() * np.kron(np.eye(3), np.ones((3, 3)))
    assert_close(blocks @ solve(direct(to_petsc(chain), type="jacobi"), B), B[:9])


@pytest.mark.parametrize("kind", ["pos", "lu", "ilu0"])
def test_columns_are_solved_together(kind):
    ksp = direct(to_petsc(A if kind == "pos" else SKEWED), type=kind)
    columns = np.column_stack([B, B[::-1], B**2])
    right = PETSc.Mat().createDense(columns.shape, array=np.asfortranarray(columns))
    for transpose, apply in enumerate([ksp.pc.matApply, ksp.pc.matApplyTranspose]):
        apply(right, left := right.duplicate())
        expected = [solve(ksp, b, transpose) for b in columns.T]
        assert_close(left.getDenseArray(), np.transpose(expected))


def test_columns_may_lie_apart_in_a_larger_array():
    def padded(columns):
        mat = PETSc.Mat().create()
        mat.setSizes(columns.shape)
        mat.setType("seqdense")
        mat.setDenseLDA(N + 5)
        mat.setUp()
        mat.getDenseArray()[...] = columns
        mat.assemble()
        return mat

    direct(to_petsc(A)).pc.matApply(padded(np.outer(B, [1, 2])), left := padded(np.zeros((N, 2))))
    assert_close(left.getDenseArray(), np.outer(X, [1, 2]))


@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_rows_of_64_bit_indices_and_single_precision_are_read(format, in_blocks):
    """As other builds of PETSc give them."""
    form, indptr, indices, values = read_rows(to_petsc(A, format))
    rows = Rows(form, indptr.astype(np.int64), indices.astype(np.int64), values.astype(np.float32))
    read = Reader(form, in_blocks).read(rows).to_scipy().toarray()
    np.testing.assert_allclose(read, A.toarray().astype(np.float32), 1e-6, 1e-6, strict=True)


@pytest.mark.parametrize("format", FORMATS)
def test_new_values_reuse_the_plan_and_a_new_pattern_is_followed(format):
    ksp = direct(mat := to_petsc(A, format))
    solve(ksp, B)
    bs.cache_clear()
    before = bs.cache_info()
    fill(mat, 2 * A)
    assert_close(solve(ksp, B), X / 2)
    assert bs.cache_info() == before

    tied = with_entry(with_entry(A, 0, N - 1, 0.5), N - 1, 0, 0.5)
    fill(mat, tied)
    assert_close(tied @ solve(ksp, B), B)


def test_one_solver_takes_another_format_and_another_size():
    solve(ksp := direct(to_petsc(A, "sbaij")), B)
    ksp.setOperators(to_petsc(SKEWED))  # its upper triangle alone would pass
    assert_close(SKEWED @ solve(ksp, B), B)
    ksp.reset()
    ksp.setOperators(to_petsc(A[:30, :30]))
    assert_close(A[:30, :30] @ solve(ksp, B), B[:30])


def test_reading_sbaij_leaves_its_options_alone():
    solve(direct(mat := to_petsc(A, "sbaij")), B)
    with pytest.raises(PETSc.Error):
        mat.getRow(0)


def test_options_may_be_read_again_or_deleted_once_read(tmp_path):
    ksp = direct(to_petsc(A), ordering="rcm")
    solve(ksp, B)
    ksp.setFromOptions()
    del PETSc.Options(ksp.getOptionsPrefix())["pc_blocksolve_ordering"]
    assert_close(solve(ksp, B), X)
    assert f"{bs.analyze(A, ordering='rcm').nnz:,} factor entries" in viewed(ksp, tmp_path)


@pytest.mark.parametrize(
    ("column", "value", "reason", "cause"),
    [
        (7, -1.0, "FACTOR_NUMERIC_ZEROPIVOT", "the diagonal of row 7 is -1.0"),
        (7, np.nan, "FACTOR_OTHER", "nan"),
        (8, 99.0, "FACTOR_OTHER", "symmetric"),
    ],
)
def test_bad_values_fail_and_say_why(column, value, reason, cause, caplog, tmp_path):
    ksp = direct(mat := to_petsc(with_entry(A, 7, column, value)), type="pos")
    assert np.isinf(solve(ksp, B)).all()
    assert ksp.reason == PC_FAILED
    assert ksp.pc.getFailedReason() == getattr(PETSc.PC.FailedReason, reason)
    assert cause in caplog.text
    assert cause in viewed(ksp, tmp_path)
    fill(mat, A)
    assert_close(solve(ksp, B), X)
    assert ksp.is_converged


def test_bad_options_and_other_matrices_are_refused_in_words():
    assert "pc_blocksolve_type must be 'auto' or" in refusal(lambda: direct(to_petsc(A), type="qr"))
    assert "not 'nd'" in refusal(lambda: direct(to_petsc(A), ordering="nd"))
    assert "unknown device 'gpu'" in refusal(lambda: direct(to_petsc(A), device="gpu"))
    assert "SBAIJ matrix, not seqdense" in refusal(lambda: direct(to_petsc(A).convert("dense")))


@pytest.mark.parametrize(
    ("ranks", "ours", "omp", "before", "after"),
    [
        (4, "", "", 16, 4),
        (32, "", "", 16, 1),
        (4, "16", "", 16, 16),
        (4, "", "", 6, 6),
        (4, "", "2", 2, 2),
        (4, "", "8", 8, 4),
    ],
)
def test_ranks_share_their_cores_unless_the_user_chose(
    ranks, ours, omp, before, after, monkeypatch, set_threads
):
    for module in petsc, threads:
        monkeypatch.setattr(module, "usable_cores", lambda: 16)
    monkeypatch.setattr(petsc, "_ranks_on_our_cores", lambda _: ranks)
    monkeypatch.setenv("BLOCKSOLVE_NUM_THREADS", ours)
    monkeypatch.setenv("OMP_NUM_THREADS", omp)
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    set_threads(before)
    petsc._share_cores.cache_clear()
    direct(to_petsc(A)).setUp()
    assert bs.get_num_threads() == after
