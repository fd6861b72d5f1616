"""NumPy's and SciPy's files, and the formats that are refused."""

import gzip
import io
import os
import pickle
import tarfile

import numpy as np
import pytest
import scipy.sparse

import blocksolve as bs
from tests.environment import run_python

DENSE = np.array([[4.0, 1.0], [0.0, 3.0]])
SPARSE = scipy.sparse.csr_array(DENSE)


def saved(save, *arguments, **options):
    buffer = io.BytesIO()
    save(buffer, *arguments, **options)
    return buffer.getvalue()


def test_every_sparse_format_and_dense_layout_gives_the_same_matrix(load):
    formats = "csr", "csc", "coo", "bsr", "dia"
    files = [saved(scipy.sparse.save_npz, SPARSE.asformat(format)) for format in formats]
    files += [saved(np.save, DENSE.astype(type, order="F")) for type in (">f8", "i2", "f2")]
    files += [saved(np.savez, K=DENSE), gzip.compress(files[-1])]
    for content in files:
        A = load(content)
        assert (A.dtype, A.to_scipy().toarray().tolist()) == (np.float64, DENSE.tolist())


def test_float32_is_kept_and_small_integers_add_up_without_overflow(load):
    assert load(saved(scipy.sparse.save_npz, SPARSE.astype("f4"))).dtype == np.float32
    assert load(saved(np.save, DENSE.astype(">f4"))).dtype == np.float32
    twice = scipy.sparse.coo_array((np.int8([100, 100]), ([0, 0], [0, 0])))
    assert load(saved(scipy.sparse.save_npz, twice)).data.tolist() == [200]


def csr_file(**changes):
    parts = {"data": [1.0, 2.0], "indices": [0, 1], "indptr": [0, 1, 2], "shape": [2, 2]}
    return saved(np.savez, **{"format": "csr", **parts, **changes})


def huge_npy():
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**7, 10**7)}
    return saved(np.lib.format.write_array_header_1_0, header)


REFUSED = {
    "empty": (b"", ValueError, "empty"),
    "short npy": (saved(np.save, DENSE)[:-1], ValueError, "cut short"),
    "short header": (saved(np.save, DENSE)[:30], ValueError, "cut short"),
    "short npz": (csr_file()[:-30], ValueError, "cut short"),
    "short gzip": (gzip.compress(saved(np.save, DENSE))[:-12], ValueError, "cut short"),
    "stack": (saved(np.save, np.ones((2, 2, 2))), ValueError, r"shape \(2, 2, 2\)"),
    "strings": (saved(np.save, [["1"]]), ValueError, "not numbers"),
    "complex npy": (saved(np.save, DENSE * 1j), TypeError, "complex"),
    "complex npz": (saved(scipy.sparse.save_npz, SPARSE * 1j), TypeError, "complex"),
    "two arrays": (saved(np.savez, K=DENSE, M=DENSE), ValueError, "K.npy, M.npy"),
    "index outside": (csr_file(format="csc", indices=[0, 10**9]), ValueError, "indices"),
    "index outside a vector": (
        csr_file(indices=[0, 10**9], indptr=[0, 2], shape=[3], _is_array=True),
        ValueError,
        "(indices|1D|shape)",  # SciPy 1.13 has no such vectors
    ),
    "falling pointers": (csr_file(indptr=[0, 9, 2]), ValueError, "indptr"),
    "real indices": (csr_file(indices=[0.0, 0.5]), ValueError, "integers"),
    "huge npy": (huge_npy(), MemoryError, "GB"),
    "huge npz": (csr_file(format="csc", shape=[10**14, 2]), MemoryError, "GB"),
    "v7.3": (b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM", ValueError, r"HDF5 .*-v7"),
    "tar": (gzip.compress(tarfile.TarInfo("A/A.mtx").tobuf()), ValueError, "unpack it"),
    "other bytes": (b"\x89PNG\0\0", ValueError, "unknown format"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_in_one_line_that_names_it(name, load):
    content, kind, cause = REFUSED[name]
    with pytest.raises(kind, match=rf"^\S*file: .*{cause}.*$"):
        load(content)


def test_a_missing_file_raises_the_usual_error(tmp_path):
    with pytest.raises(FileNotFoundError):
        bs.load(tmp_path / "missing.mtx")


def test_nothing_is_unpickled(load, tmp_path):
    class Trace:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    objects = np.array([Trace()])
    for content in pickle.dumps(Trace()), saved(np.save, objects), csr_file(data=objects):
        with pytest.raises(ValueError, match=r"pickle.*never loaded"):
            load(content)
    assert not (tmp_path / "unpickled").exists()


def test_importing_the_package_imports_no_reader():
    script = """
        import sys, blocksolve
        lazy = "scipy.io", "blocksolve.io.", "blocksolve.cli", "matplotlib"
        print([name for name in sys.modules if name.startswith(lazy)])
    """
    assert run_python(script) == "[]"
