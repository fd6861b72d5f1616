"""Opening a GPU, and moving arrays to it, from it and within it."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import blocksolve as bs
from blocksolve.backends.cuda.runtime import interop
from blocksolve.backends.cuda.runtime.device import open_device
from blocksolve.errors import DeviceError
from tests.cuda_host import stand_in

MATRIX = np.arange(12.0).reshape(3, 4)


def test_importing_the_seam_does_not_import_cupy(pytestconfig):
    script = "import sys, blocksolve.backends.cuda.runtime.device; print('cupy' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath)
    assert output.strip() == b"False"


def test_missing_cupy_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(DeviceError, match=r'is not installed.*pip install "\.\[cuda12\]".*cuda13'):
        open_device()


@pytest.mark.parametrize(
    ("settings", "index", "message"),
    [
        ({"driver_version": 0}, 0, "no NVIDIA driver was found"),
        ({"driver_version": 12040}, 0, r"supports CUDA 12\.4.*update the driver.*cuda12"),
        ({"devices": 0}, 0, "no GPU is visible"),
        ({"devices": 1}, 1, "no GPU cuda:1"),
    ],
)
def test_a_missing_driver_or_gpu_is_named(settings, index, message):
    with stand_in(**settings), pytest.raises(DeviceError, match=message):
        open_device(index)


def test_each_gpu_has_one_object(device):
    assert open_device() is device
    assert pickle.loads(pickle.dumps(device)) is device
    assert device.model
    assert device.multiprocessors > 0
    assert device.free_bytes() > 0


@pytest.mark.parametrize("host", [MATRIX, MATRIX.T, MATRIX[:0], np.int32(3), MATRIX.astype(">f4")])
def test_an_upload_is_contiguous_and_comes_back(device, host):
    array = device.upload(host)
    assert array.flags.c_contiguous
    assert array.shape == host.shape
    out = np.empty(array.shape, array.dtype)
    assert device.download(array, out) is out
    assert_array_equal(out, host)


def test_filling_touches_only_the_view(device):
    array = device.upload(np.zeros(4, np.int32))
    device.fill_bytes(array[1:3], 0xFF)
    assert_array_equal(device.download(array), [0, -1, -1, 0])


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("view", [lambda a: a, lambda a: a.T, lambda a: a[::-1, 1::2]])
@pytest.mark.parametrize("on_host", [False, True])
def test_a_copy_takes_any_strides_and_type(device, dtype, view, on_host):
    destination = device.empty(view(MATRIX).shape, dtype)
    device.copy(destination, view(MATRIX if on_host else device.upload(MATRIX)))
    assert_array_equal(device.download(destination), view(MATRIX))


def test_a_copy_may_overlap_its_source(device):
    array = device.upload(np.arange(5))
    device.copy(array, array)
    device.copy(array[1:], array[:4])
    assert_array_equal(device.download(array), [0, 0, 1, 2, 3])


def test_a_copy_may_come_from_another_gpu(host_device):
    destination = host_device.empty((4, 3), np.float32)
    host_device.copy(destination, open_device(1).upload(MATRIX).T)
    assert_array_equal(host_device.download(destination), MATRIX.T)


def test_a_bad_destination_is_refused(device):
    array = device.upload(MATRIX)
    with pytest.raises(ValueError, match="C-contiguous"):
        device.copy(array.T, MATRIX.T)
    with pytest.raises(ValueError, match=r"shape \(4,\) into \(3, 4\)"):
        device.copy(array, MATRIX[0])
    with pytest.raises(TypeError, match="must be a CuPy array"):
        device.fill_bytes(MATRIX)


def test_address_ranges_follow_the_strides(device):
    array = device.upload(MATRIX)
    start = array.data.ptr
    assert interop.address_range(array[::-1]) == (start, start + 96)
    assert interop.address_range(array[:, 1]) == (start + 8, start + 80)
    assert interop.may_overlap(array[:2], array[1:])
    assert not interop.may_overlap(array[0], array[1])
    assert not interop.may_overlap(array, array[1:1])


def test_arrays_are_recognised(device):
    array = device.upload(MATRIX)
    assert interop.is_cupy_array(array)
    assert not interop.is_cupy_array(MATRIX)
    assert [interop.gpu_index(value) for value in (array, MATRIX, [1])] == [0, None, None]
    assert device.import_array(array) is array
    with pytest.raises(ValueError, match="not an array on cuda:0"):
        device.import_array(MATRIX)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "dia"])
def test_sparse_matrices_are_recognised(device, form):
    import cupyx.scipy.sparse
    import scipy.sparse

    host = scipy.sparse.coo_matrix(MATRIX).asformat(form)
    parts = (device.upload(host.data), device.upload(host.offsets)) if form == "dia" else host
    matrix = getattr(cupyx.scipy.sparse, f"{form}_matrix")(parts, shape=host.shape)
    assert interop.is_cupy_sparse(matrix)
    assert not interop.is_cupy_sparse(host)
    assert_array_equal(matrix.get().toarray(), MATRIX)


def test_a_gpu_that_cupy_cannot_compile_for_is_not_used(monkeypatch):
    def refuse(**arguments):
        raise RuntimeError("Failed to find CUDA headers")

    monkeypatch.setattr("blocksolve.backends.cuda.runtime.device._devices", {})
    with stand_in():
        monkeypatch.setattr("cupy.RawModule", refuse)
        with pytest.raises(DeviceError, match=r"CUDA headers.*pip install"):
            open_device()
        assert bs.CSR(np.eye(2)).to("auto").device == "cpu"
