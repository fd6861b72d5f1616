"""How `device=` and the caller's arrays find a GPU, and what is kept there."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import blocksolve as bs
from blocksolve.backends.cuda import open_backend
from tests import patterns
from tests.cuda_host import ForeignTensor, stand_in
from tests.oracles import assert_product, assert_same_bits
from tests.problems import SMALL_FAMILIES, B, S, X, make_problem
from tests.targets import fetch

EVERY_SMALL_KERNEL = patterns.side_by_side(
    patterns.diagonal(3), patterns.full(10), patterns.kinematic_tree(patterns.HUMANOID)
)


def test_importing_and_solving_on_the_cpu_never_imports_cupy(pytestconfig):
    code = "import sys, blocksolve as bs; bs.solve([[2.0]], [1.0]); sys.exit('cupy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=pytestconfig.rootpath).returncode == 0


@pytest.mark.parametrize("settings", [{"devices": 0}, {"driver_version": 0}])
def test_with_no_gpu_cuda_is_an_error_and_auto_is_the_cpu(settings):
    with stand_in(**settings):
        with pytest.raises(bs.DeviceError, match='device="cpu"'):
            bs.factor(S, device="cuda")
        assert bs.CSR(S).to("auto").device == "cpu"


def test_with_no_cupy_cuda_is_an_error_and_auto_is_the_cpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(bs.DeviceError, match="cuda13"):
        bs.factor(S, device="cuda")
    with pytest.raises(bs.DeviceError, match="cuda13"), bs.stream(0):
        pass
    np.testing.assert_allclose(bs.solve(S, B, device="auto"), X)


@pytest.mark.parametrize("name", ["cuda:", "cuda:-1", "cuda:one", "cuda0", "gpu"])
def test_a_malformed_device_is_refused(name):
    with pytest.raises(ValueError, match="unknown device"):
        bs.factor(S, device=name)


def test_each_gpu_has_one_back_end(machine):
    assert open_backend() is open_backend(0) is not open_backend(1)
    assert pickle.loads(pickle.dumps(open_backend(1))) is open_backend(1)
    with pytest.raises(bs.DeviceError, match="no GPU cuda:2"):
        bs.factor(S, device="cuda:2")


def test_a_second_gpu_computes_while_the_first_is_current(machine):
    import cupy

    problem = make_problem(EVERY_SMALL_KERNEL, batch=2)
    A, b = problem.matrix.to("cuda:1"), problem.rhs()
    assert A.to("cuda").device == A.to("auto").device == "cuda:1"
    F = pickle.loads(pickle.dumps(bs.factor(A)))
    x = F.solve(cupy.asarray(b))
    assert (F.status.data.device_id, x.data.device_id) == (1, 0)
    problem.assert_solved(x.get(), b)
    assert_product(A @ b, problem.dense, b)


@pytest.mark.parametrize("name", SMALL_FAMILIES)
def test_a_pickled_factor_gives_the_same_bits(cuda_target, name):
    problem = make_problem(name, "float32", batch=5)
    F, b = cuda_target.factor(problem.matrix), problem.rhs()
    assert_same_bits(pickle.loads(pickle.dumps(F)).solve(b), F.solve(b))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("b_on_host", [True, False])
def test_vectors_of_any_type_and_strides_cross_between_devices(cuda_target, device, b_on_host):
    problem = make_problem("tree", "float32")
    F, b = bs.factor(problem.matrix.to("cuda"), device=device), problem.rhs(3)
    wide = b.T.astype(np.float64, order="C")
    x = F.solve((wide if b_on_host else cuda_target.put(wide)).T)
    assert cuda_target.holds(x) != b_on_host
    problem.assert_solved(fetch(x), b)


def test_dlpack_tensors_are_used_in_place_after_their_producer(machine):
    import cupy

    problem = make_problem("packed", batch=2)
    b, indices = problem.rhs(), (problem.pattern.indices, problem.pattern.indptr)
    values, source, x = map(cupy.asarray, (problem.values, b, np.zeros_like(b)))
    A = bs.CSR((ForeignTensor(values), *indices))
    assert A.data.data.ptr == values.data.ptr
    F = bs.factor(A, errors="status")  # one that may raise solves beside b, so as not to lose it
    with cupy.cuda.Stream(non_blocking=True) as producer:
        cupy.copyto(x, source)
    tensor, allocations = ForeignTensor(x, producer), machine.allocations
    assert F.solve(tensor, out=tensor) is tensor
    assert machine.allocations == allocations
    problem.assert_solved(x.get(), b)


def test_a_cupy_format_with_no_stored_order_is_converted(cuda_target):
    from cupyx.scipy import sparse

    problem = make_problem(patterns.band(12, 2))
    F, b = bs.factor(sparse.dia_matrix(problem.scipy.todia())), problem.rhs()
    assert cuda_target.holds(F.status)
    problem.assert_solved(F.solve(b), b)
    with pytest.raises(TypeError, match="no stored order"):
        F.refactor(cuda_target.put(problem.values))


def test_tables_are_uploaded_once_for_each_plan_and_device(machine, empty_cache):
    def uploads_to_factor(pattern, device):
        A = make_problem(pattern, batch=2).matrix.to(device)
        before = machine.uploads
        bs.factor(A, errors="status")
        return machine.uploads - before

    uploads_to_factor(patterns.diagonal(1), "cuda:0")
    without_tables = uploads_to_factor(patterns.diagonal(1), "cuda:0")
    for device in "cuda:0", "cuda:1":
        assert uploads_to_factor(EVERY_SMALL_KERNEL, device) > without_tables
        assert uploads_to_factor(EVERY_SMALL_KERNEL, device) == without_tables


def test_a_step_neither_allocates_nor_crosses_to_the_host(machine):
    import cupy

    problem = make_problem(EVERY_SMALL_KERNEL, batch=2)
    A, x = problem.matrix.to("cuda"), cupy.asarray(problem.rhs(3))
    F = bs.factor(A, errors="status")
    before = machine.allocations, machine.uploads, machine.downloads
    F.factor_solve(A.data, x, out=x)
    F.refactor(A).solve(x, out=x)
    assert (machine.allocations, machine.uploads, machine.downloads) == before


@pytest.mark.parametrize("name", SMALL_FAMILIES)
def test_a_factor_that_does_not_fit_says_so_first(machine, monkeypatch, name):
    monkeypatch.setattr("blocksolve._runtime.memory.UNCHECKED_BYTES", 0)
    A = make_problem(name, batch=50).matrix.to("cuda")
    machine.free_bytes = 1000
    with pytest.raises(MemoryError, match="the factor needs"):
        bs.factor(A)
    assert not machine.launches
