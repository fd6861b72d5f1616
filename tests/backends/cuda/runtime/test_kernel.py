"""Signatures are read from the source, and every launch is checked against them."""

import weakref
from typing import Any, NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import blocksolve as bs
from blocksolve.backends.cuda.runtime.arguments import Struct
from blocksolve.backends.cuda.runtime.device import open_device
from blocksolve.backends.cuda.runtime.kernel import Kernel, Template
from blocksolve.backends.cuda.runtime.signature import instance_source, read_signature
from tests.cuda_host.build import CompileError


class Gather(NamedTuple):
    count: int
    slots: Any
    negate: bool
    weights: Any
    scale: float


@pytest.fixture
def axpy(device, samples):
    return device.kernel(samples / "correct.cu", "axpy<float>")


@pytest.fixture
def x(device):
    return device.upload(np.arange(8), np.float32)


def test_python_and_numpy_scalars_take_the_parameters_types(device, axpy, x):
    y = device.upload(np.zeros(8, np.float32))
    axpy(1, 32, 2, x, y, 8)
    axpy(np.int64(1), (32,), np.float64(0.5), x, y, np.int64(8))
    assert_array_equal(device.download(y), 2.5 * np.arange(8))


def test_wrong_arguments_are_refused(device, axpy, x):
    cases = [
        ((1, x, x), TypeError, r"takes 4 arguments \(alpha, x, y, count\), got 3"),
        ((1, device.empty(8, np.float64), x, 8), TypeError, "x must be .* of float32, .*float64"),
        ((1, np.ones(1, np.float32), x, 1), TypeError, "got numpy.ndarray"),
        ((1, x, x[::2], 4), ValueError, "y must be C-contiguous"),
        ((1, x, x, 8.0), TypeError, "count must be an integer, got float"),
        ((1, x, x, True), TypeError, "count must be an integer, got bool"),
        ((1, x, x, 2**31 - 1), ValueError, "a GPU takes .* fewer worlds"),
        ((1e300, x, x, 8), OverflowError, "does not fit in float32"),
        ((None, x, x, 8), TypeError, "alpha must be a real number"),
    ]
    for arguments, error, message in cases:
        with pytest.raises(error, match=message):
            axpy(1, 32, *arguments)


@pytest.mark.parametrize(
    ("grid", "block"),
    [(-1, 1), (2**31, 1), ((1, 65536), 1), ((1,) * 4, 1), (1, 0), (1, (1, 1, 65)), (1, (64, 32))],
)
def test_impossible_shapes_are_refused(axpy, x, grid, block):
    with pytest.raises(ValueError, match=r"axpy<float>.*(grid|block)"):
        axpy(grid, block, 1, x, x, 8)


def test_launch_bounds_limit_the_block(device, samples):
    kernel = device.kernel(samples / "correct.cu", "total<double, 128>")
    with pytest.raises(ValueError, match="at most 128 threads"):
        kernel(1, 256, None, None, None, None)


def test_more_shared_memory_than_the_device_has_is_refused(device, axpy, x):
    with pytest.raises(ValueError, match="dynamic shared memory"):
        axpy(1, 32, 1, x, x, 8, shared_bytes=device.max_shared_bytes + 1)


def test_an_empty_grid_runs_nothing(device, axpy, x):
    axpy(0, 32, 1, x, x, 8)
    assert_array_equal(device.download(x), np.arange(8))


def test_a_kernel_runs_on_its_own_gpu_and_takes_only_its_arrays(machine, host_device, samples):
    second = open_device(1)
    axpy = second.kernel(samples / "correct.cu", "axpy<float>")
    ones = second.upload(np.ones(4, np.float32))
    with pytest.raises(ValueError, match="x is on cuda:0, not on cuda:1"):
        axpy(1, 4, 1, host_device.upload(np.zeros(4, np.float32)), ones, 4)
    axpy(1, 4, 1, ones, ones, 4)
    assert_array_equal(second.download(ones), 2)
    assert machine.launches == [("axpy<float>", (1, 1, 1), (4, 1, 1), 0)]


def test_a_struct_carries_pointers_scalars_and_nulls(device, samples, x):
    gather = device.kernel(samples / "correct.cu", "gather<float>")
    slots, out = device.upload([7, 1, 2], np.int32), device.empty(3, np.float32)
    gather(1, 32, Gather(3, slots, False, None, 2), x, out)
    assert_array_equal(device.download(out), [14, 2, 4])
    gather(1, 32, Struct(Gather(3, slots, True, x[1:4], 1)), x, out)
    assert_array_equal(device.download(out), [-7, -2, -6])


def test_a_struct_is_packed_once_and_keeps_its_arrays(device, samples, x):
    gather = device.kernel(samples / "correct.cu", "gather<float>")
    table = Struct(Gather(1, device.upload(np.zeros(1, np.int32)), False, None, 1))
    slots = weakref.ref(table.fields.slots)
    out = device.empty(1, np.float32)
    gather(1, 1, table, x, out)
    (packed,) = table.packed.values()
    gather(1, 1, table, x, out)
    assert next(iter(table.packed.values())) is packed
    del table
    assert slots() is not None
    del packed
    assert slots() is None


def test_a_structs_fields_are_checked(device, samples, x):
    gather = device.kernel(samples / "correct.cu", "gather<float>")
    renamed = NamedTuple("Renamed", [(name, Any) for name in reversed(Gather._fields)])
    cases = [
        (Gather(1, x, False, None, 1), r"table\.slots must be a device array of int32"),
        (Gather(1, None, 0, None, 1), r"table\.negate must be a bool"),
        (renamed(1, None, False, None, 1), "must have the fields"),
        ((1, None, False, None, 1), "must be a named tuple"),
    ]
    for fields, message in cases:
        with pytest.raises(TypeError, match=message):
            gather(1, 1, Struct(fields), x, x)


def test_structs_nest(device, tmp_path):
    (tmp_path / "nested.cu").write_text(
        "struct Inner { short tag; double* out; };\n"
        "struct Outer { bool flag; Inner inner; };\n"
        "__global__ void nested(Outer outer) { *outer.inner.out = outer.inner.tag + outer.flag; }"
    )
    inner = NamedTuple("Inner", [("tag", int), ("out", Any)])  # noqa: UP014
    outer = NamedTuple("Outer", [("flag", bool), ("inner", Any)])  # noqa: UP014
    out = device.empty(1, np.float64)
    device.kernel(tmp_path / "nested.cu", "nested")(1, 1, outer(True, inner(41, out)))
    assert device.download(out) == 42


def test_an_edit_to_a_header_changes_the_code_that_is_cached(tmp_path):
    (tmp_path / "k.cu").write_text('#include "h.cuh"\n__global__ void k(Real x) {}')
    seen = []
    for real in ("float", "double"):
        (tmp_path / "h.cuh").write_text(f"using Real = {real};")
        code, signature = instance_source(tmp_path / "k.cu", "k")
        assert f"using Real = {real};" in code
        seen.append(signature.parameters[0].dtype)
    assert seen == [np.float32, np.float64]


def test_the_compiler_rejects_a_misread_signature(host_device, tmp_path):
    (tmp_path / "k.cu").write_text(
        "#define float double\n__global__ void k(float x) {}\n#undef float"
    )
    with pytest.raises(CompileError, match="the signature was misread"):
        host_device.kernel(tmp_path / "k.cu", "k")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("__global__ void other(int n) {}", "declares no"),
        ("__global__ void k(long n) {}", "cannot be passed"),
        ("__global__ void k(float** rows) {}", "cannot be passed"),
        ("template <class T> __global__ void k(T x) {}", "template arguments"),
        ("struct S { int sizes[3]; }; __global__ void k(S s) {}", "cannot read"),
    ],
)
def test_what_cannot_be_read_is_an_error(code, message):
    with pytest.raises(ValueError, match=message):
        read_signature(code, "k")


def test_a_template_launches_on_other_arrays_and_keeps_none(device, samples, x):
    gather = device.kernel(samples / "correct.cu", "gather<float>")
    slots, out = device.upload([1, 2], np.int32), device.empty(2, np.float32)
    models = x[...], out[...]
    launch = gather.prepare(1, 32, Gather(2, slots, False, models[0], 1), x, models[1])
    template = Template(device, [launch], models)
    for weight in 2, 3:
        weights, out = device.upload(np.full(8, weight, np.float32)), device.empty(2, np.float32)
        template(weights, out)
        assert_array_equal(device.download(out), [weight, 2 * weight])
    references = [weakref.ref(array) for array in (weights, out, *models)]
    del weights, out, models
    assert [reference() for reference in references] == [None] * 4


def test_a_step_is_checked_once_for_each_shape(host_device, monkeypatch):
    F = bs.factor(np.stack([np.eye(3)] * 2), device="cuda", errors="status")

    def step(diagonal, *columns):
        values = host_device.upload(np.stack([diagonal * np.eye(3)] * 2))
        x = F.factor_solve(values, host_device.upload(np.ones((2, 3, *columns))))
        assert_array_equal(x.get(), 1 / diagonal)

    step(2), step(2, 5)
    monkeypatch.delattr(Kernel, "prepare")
    step(4), step(8, 5)
