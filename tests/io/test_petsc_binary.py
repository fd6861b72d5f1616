"""PETSc's binary files, as its manual describes them and as PETSc itself writes them."""

import os
import subprocess

import numpy as np
import pytest

A, B = [[4, 0, 1], [0, 3, 0], [2, 0, 5]], [1.5, -2, 3]


def packed(indices, values, index=">i4", value=">f8"):
    return np.array(indices, index).tobytes() + np.array(values, value).tobytes()


def matrix(columns=(0, 2, 1, 0, 2), **types):
    return packed([1211216, 3, 3, 5, 2, 1, 2, *columns], [4, 1, 3, 2, 5], **types)


def vector(values=B, **types):
    return packed([1211214, len(values)], values, **types)


@pytest.mark.parametrize("index", [">i4", ">i8"])
def test_a_matrix_and_the_vector_after_it(index, load_dense, read_b):
    both = matrix(index=index) + vector(index=index) + vector([0, 0, 0], index=index)
    dense = packed([1211216, 3, 3, -1], A, index)
    assert load_dense(both) == load_dense(matrix(index=index)) == load_dense(dense) == A
    assert read_b(both) == read_b(vector(index=index)) == B


def test_only_a_matrix_that_is_not_square_is_taken_for_b(read_b):
    assert read_b(packed([1211216, 3, 2, -1], range(6))) == [[0, 1], [2, 3], [4, 5]]
    with pytest.raises(ValueError, match="a matrix and no right-hand side"):
        read_b(matrix())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (matrix(value=">c16") + vector(value=">c16"), "complex or single"),
        (vector(value=">f4"), "complex or single"),
        (matrix() + matrix(), "2 matrices"),
        (vector() + vector(), "2 vectors"),
        (matrix(columns=(0, 3, 1, 0, 2)), "index outside"),
    ],
    ids=range(5),
)
def test_what_cannot_be_read_is_refused(content, cause, load):
    with pytest.raises(ValueError, match=cause):
        load(content)


def test_a_file_that_is_cut_anywhere_gives_no_b(read_b):
    content = matrix() + vector()
    for end in range(4, len(content)):
        with pytest.raises(ValueError, match=r"cut short|no right-hand side"):
            read_b(content[:end])


def test_files_that_petsc_wrote(tmp_path, load_dense, read_b):
    if not (python := os.environ.get("BLOCKSOLVE_PETSC_PYTHON")):
        pytest.skip("BLOCKSOLVE_PETSC_PYTHON is not set")
    script = f"""if True:
        import numpy as np
        from petsc4py import PETSc
        dense = PETSc.Mat().createDense(3, array=np.array({A}, float, order="F"))
        for name, A in ("dense", dense), ("aij", dense.copy().convert("aij")):
            viewer = PETSc.Viewer().createBinary(name, "w")
            viewer.pushFormat(PETSc.Viewer.Format.NATIVE)
            A.view(viewer)
            PETSc.Vec().createWithArray({B}).view(viewer)
            viewer.destroy()
    """
    subprocess.run([python, "-c", script], cwd=tmp_path, check=True)
    for name in "dense", "aij":
        content = (tmp_path / name).read_bytes()
        assert (load_dense(content), read_b(content)) == (A, B)
