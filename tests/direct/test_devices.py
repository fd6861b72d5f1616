"""Where a factor computes, and where its results go."""

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from tests.environment import run_python
from tests.oracles import assert_close
from tests.problems import B, S, X
from tests.storage import Foreign
from tests.targets import fetch


def test_by_default_it_computes_where_the_values_live(target):
    for A in target.put(S), bs.CSR(S).to(target.device):
        assert target.holds(bs.factor(A).status)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_solution_lives_where_b_does(cuda_target, device):
    F = bs.factor(cuda_target.put(S), device=device)
    assert cuda_target.holds(F.status) == (device == "cuda")
    on_host, on_gpu = F.solve(B), F.solve(cuda_target.put(B))
    assert type(on_host) is np.ndarray
    assert cuda_target.holds(on_gpu)
    assert_close(on_host, X)
    assert_close(fetch(on_gpu), X)


def test_out_must_live_where_b_does(cuda_target):
    F = cuda_target.factor(S)
    for b, out in (B, cuda_target.put(B)), (cuda_target.put(B), B.copy()):
        with pytest.raises(ValueError, match="out is on"):
            F.solve(b, out=out)


def test_auto_takes_a_gpu_that_is_there(cuda_target):
    assert cuda_target.holds(bs.factor(S, device="auto").status)


def test_without_cupy_auto_falls_back_and_cuda_says_what_to_install():
    script = """
        import sys
        import blocksolve as bs

        sys.modules["cupy"] = None
        print(bs.CSR([[2.0]]).to("auto").device)
        try:
            bs.factor([[2.0]], device="cuda")
        except bs.DeviceError as error:
            print(error)
    """
    device, message = run_python(script).split("\n", 1)
    assert device == "cpu"
    assert "install" in message.lower()


@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
def test_cupys_sparse_matrices_are_taken(cuda_target, format):
    import cupyx.scipy.sparse

    A = getattr(cupyx.scipy.sparse, f"{format}_matrix")(sp.csr_matrix(S).asformat(format))
    F = bs.factor(A)
    assert cuda_target.holds(F.status)
    assert_close(cuda_target.solve(F, B), X)


def test_b_on_the_device_is_cast_and_gathered(target):
    F = target.factor(S.astype(np.float32))
    for kind in np.float64, np.int32:
        x = F.solve(target.put(np.array([B, 2 * B], kind)).T)
        assert x.dtype == np.float32
        assert_close(fetch(x), np.c_[X, 2 * X])


def test_other_libraries_arrays_come_in_through_dlpack(target):
    F, memory = bs.factor(Foreign(target.put(S))), target.blank(2, np.float64)
    assert target.holds(F.solve(Foreign(target.put(B))))
    step, out = (Foreign(target.put(2 * S)), Foreign(target.put(B))), Foreign(memory)
    if target.xp is np and not np.from_dlpack(memory).flags.writeable:  # as in early NumPy 2
        with pytest.raises(ValueError, match="out is read-only"):
            F.factor_solve(*step, out=out)
        out = memory
    assert F.factor_solve(*step, out=out) is out
    assert_close(fetch(memory), X / 2)


def test_a_host_array_that_predates_dlpack_1_serves_as_out():
    class Tensor:
        def __init__(self, array):
            self.array, self.__array_interface__ = array, array.__array_interface__

        def __dlpack__(self, stream=None):
            return self.array.__dlpack__()

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

    out = Tensor(np.zeros(2))
    assert bs.factor(np.diag([4.0, 16.0])).solve([4, 32], out=out) is out
    assert out.array.tolist() == [1, 2]
