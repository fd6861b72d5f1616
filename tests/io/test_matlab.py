"""MATLAB's files, against SciPy's reader where that survives them."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse

from blocksolve.io.matlab import read_mat
from tests.io.test_numpy_files import DENSE, SPARSE, saved


def mat(compress=False, **variables):
    return saved(scipy.io.savemat, variables, do_compression=compress)


def test_the_collections_struct_gives_its_matrix_and_its_right_hand_side(load_dense, read_b):
    problem = {"title": "a test", "id": 7, "b": [[1.0], [2.0]], "A": SPARSE, "aux": {"c": 1}}
    assert load_dense(content := mat(True, Problem=problem)) == DENSE.tolist()
    assert read_b(content, 2) == [1, 2]


def test_the_variable_is_the_one_of_that_name_or_the_only_one(load, read_b):
    assert load(mat(K=DENSE, note="text")).nnz == 3
    assert load(mat(A=DENSE.astype("f4"), M=np.eye(9))).dtype == np.float32
    assert read_b(mat(f=[1, 2, 3])) == read_b(mat(A=DENSE, b=[1, 2, 3], z=1j)) == [1, 2, 3]
    with pytest.raises(ValueError, match="no matrix A, but holds 'K', 'M'; save yours as A"):
        load(mat(K=SPARSE, M=SPARSE))


def test_a_matrix_is_never_taken_for_b(read_b):
    for content in mat(A=DENSE), mat(Problem={"A": SPARSE, "id": 7}):
        with pytest.raises(ValueError, match="a matrix and no right-hand side"):
            read_b(content, 2)


def test_complex_values_are_refused(load):
    for A in DENSE * 1j, SPARSE * 1j:
        with pytest.raises(TypeError, match="complex"):
            load(mat(A=A))


def test_files_that_matlab_wrote_in_either_byte_order():
    folder = Path(scipy.io.matlab.__file__).parent / "tests" / "data"
    kinds = "matrix", "sparse", "sparsefloat", "multi", "minus"
    paths = [path for kind in kinds for path in folder.glob(f"test{kind}_[67].*.mat")]
    if not paths:
        pytest.skip("SciPy was installed without its samples")
    for path in [*paths, folder / "logical_sparse.mat"]:
        with path.open("rb") as file:
            contents = read_mat(file)
        assert list(contents) == [name for name, *_ in scipy.io.whosmat(path)]
        for name, array in contents.items():
            expected = scipy.sparse.csr_array(scipy.io.loadmat(path)[name].astype(float))
            assert (scipy.sparse.csr_array(array) != expected).nnz == 0, path.name


def test_a_damaged_file_is_refused_or_sound_and_never_ends_the_process(load):
    content = mat(A=DENSE)
    tag = len(content) - DENSE.nbytes - 8  # the type of the values, on which SciPy crashes
    with pytest.raises(ValueError, match="MATLAB file is damaged"):
        load(content[:tag] + b"\0" + content[tag + 1 :])
    for content in mat(Problem={"A": SPARSE}), mat(True, A=SPARSE):
        for at in range(124, len(content)):
            with pytest.raises(ValueError, match=r"damaged|no numbers"):
                load(content[:at])
            with contextlib.suppress(ValueError, TypeError, MemoryError):
                load(content[:at] + b"\xff" + content[at + 1 :]).to_scipy().check_format()
