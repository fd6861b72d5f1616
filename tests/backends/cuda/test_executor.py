"""The host executor computes what a GPU would, and catches what a GPU would let pass."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.cuda_host import ORDERS, KernelError, build


class Gather(NamedTuple):
    count: int
    slots: Any
    negate: bool
    weights: Any
    scale: float


# In the order of faulty.cu: the comment on the faulty line, the blocks, and the message.
FAULTS = [
    ("dropped barrier", 1, "race: (read after a write|write after a read) by thread"),
    ("overrun", 1, r"out-of-bounds write of 4 bytes at output\[64\], which has 64 items"),
    ("underrun", 1, r"out-of-bounds read of 4 bytes at input\[-1\]"),
    ("overrun as far as the next array", 1, r"out-of-bounds read of 4 bytes at input\[1\d\d\]"),
    ("uninitialised", 1, "read of uninitialised shared memory"),
    ("const argument", 1, "write through a const pointer"),
    ("skipped barrier", 1, "divergent barrier: thread 32 has returned"),
    ("two barriers", 1, "divergent barrier: thread 32 waits at another one"),
    ("two blocks", 2, "race: write after a write by thread 0 of block"),
    ("static overrun", 1, "out-of-bounds index"),
    ("dynamic overrun", 1, "out-of-bounds write"),
    ("misaligned", 1, "misaligned access"),
    ("struct overrun", 1, r"out-of-bounds read of 4 bytes at slots\[64\]"),
    ("const field", 1, "write through a const pointer"),
    ("null", 1, "a null pointer"),
    ("outside the mask", 1, "not in the mask"),
    ("absent lane", 1, "divergent warp"),
    ("shuffle as a barrier", 1, "race"),
    ("index overflow", 1, "signed overflow"),
    ("dropped fence", 2, "race: read after a write"),
]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("fault", range(len(FAULTS)), ids=[fault[0] for fault in FAULTS])
def test_a_planted_fault_is_reported_with_its_line(machine, host_device, samples, fault, order):
    comment, blocks, message = FAULTS[fault]
    lines = (samples / "faulty.cu").read_text().splitlines()
    (line,) = (n for n, text in enumerate(lines, 1) if text.endswith(f"// {comment}"))
    machine.order = order
    source, output, slots = (host_device.upload(np.zeros(64, np.int32)) for _ in range(3))
    kernel = host_device.kernel(samples / "faulty.cu", "faulty")
    kernel(blocks, 64, fault, source, output, Gather(64, slots, False, None, 1), shared_bytes=256)
    with pytest.raises(KernelError, match=rf"faulty\.cu:{line}\b.*{message}"):
        host_device.synchronize()


def test_a_view_is_bounded_by_its_own_extent(host_device, samples):
    whole = host_device.upload(np.zeros(64, np.float32))
    host_device.kernel(samples / "correct.cu", "axpy<float>")(1, 32, 1, whole[:9], whole[32:40], 9)
    with pytest.raises(KernelError, match=r"y\[8\], which has 8 items"):
        host_device.synchronize()


def test_overlapping_arguments_race_unless_they_coincide(host_device, samples):
    axpy = host_device.kernel(samples / "correct.cu", "axpy<float>")
    values = host_device.upload(np.ones(9, np.float32))
    axpy(1, 32, 1, values, values, 9)
    assert_array_equal(host_device.download(values), 2)
    axpy(1, 32, 1, values[1:], values[:8], 8)
    with pytest.raises(KernelError, match="race"):
        host_device.synchronize()


def run_total(device, samples, values):
    blocks = len(values) // 128
    result = device.empty((), np.float64)
    workspace = device.empty(blocks, np.float64), device.upload(np.zeros(1, np.uint32))
    kernel = device.kernel(samples / "correct.cu", "total<double, 128>")
    kernel(blocks, 128, device.upload(values), *workspace, result)
    return float(device.download(result))


def test_a_reduction_across_blocks_is_right(device, samples):
    assert run_total(device, samples, np.arange(640.0)) == 639 * 320


def test_every_order_and_mode_gives_the_same_bits(machine, host_device, samples):
    values = np.random.default_rng(0).normal(size=640)
    results = set()
    for machine.checked in (True, False):
        for machine.order in (*ORDERS, 7):
            results.add(run_total(host_device, samples, values))
    assert len(results) == 1


def test_the_order_decides_who_arrives_first(machine, host_device, samples):
    kernel = host_device.kernel(samples / "correct.cu", "arrival_order")
    arrivals = {}
    for machine.order in (*ORDERS, 7):
        order = host_device.empty(24, np.int32)
        kernel(3, 8, host_device.upload(np.zeros(1, np.int32)), order)
        arrivals[machine.order] = tuple(host_device.download(order))
    assert arrivals["forward"] == tuple(range(24)) == arrivals["reverse"][::-1]
    assert len(set(arrivals.values())) == 4


def test_python_threads_can_launch_at_once(host_device, samples):
    with ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda k: run_total(host_device, samples, np.full(256, k / 1)), range(16))
        assert list(sums) == [256 * k for k in range(16)]


def test_warp_collectives_and_atomics(device, samples):
    out, extremes = device.empty((32, 10), np.int32), device.upload(np.zeros(2, np.int32))
    device.kernel(samples / "correct.cu", "collectives")(1, 32, out, extremes)
    lane = np.arange(32)
    shuffles = [31 - lane, lane // 8 * 8 + 3, np.where(lane < 2, lane, lane - 2), lane ^ 5]
    votes = [0x01010101, lane >= 16, 0, 1, 5]
    bits = np.minimum(lane, 4).astype(np.float32).view(np.int32)
    assert_array_equal(device.download(out).T, np.broadcast_arrays(*shuffles, *votes, bits))
    assert_array_equal(device.download(extremes), [-3, 31])


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_mathematics_has_the_precision_of_its_type(device, samples, name, dtype):
    out = device.empty(5, dtype)
    device.kernel(samples / "correct.cu", f"mathematics<{name}>")(1, 1, 3.0, out)
    expected = [3**0.5, 3**-0.5, np.log(3), 3, 0]
    assert_allclose(device.download(out), expected, rtol=4 * np.finfo(dtype).eps)


def test_grids_and_blocks_have_three_dimensions(device, samples):
    out = device.empty(12 * 24, np.int32)
    device.kernel(samples / "correct.cu", "coordinates")((2, 3, 2), (4, 2, 3), out)
    assert_array_equal(device.download(out), np.arange(12 * 24))


def test_all_of_the_opt_in_shared_memory_can_be_used(device, samples):
    kernel = device.kernel(samples / "correct.cu", "reverse")
    host = np.arange(kernel.max_shared_bytes // 16 * 4, dtype=np.float32)
    values = device.upload(host)
    kernel(1, 256, values, host.size, shared_bytes=host.nbytes)
    assert host.nbytes > 48 * 1024
    assert_array_equal(device.download(values), host[::-1])


def test_floating_point_atomics_do_not_compile(host_device, tmp_path):
    (tmp_path / "sum.cu").write_text("\n__global__ void sum(float* x) { atomicAdd(x, 1.0f); }")
    with pytest.raises(build.CompileError, match=r"sum\.cu:2.*atomicAdd"):
        host_device.kernel(tmp_path / "sum.cu", "sum")


def test_static_shared_memory_stops_at_48_kb(host_device, tmp_path):
    body = "__shared__ int s[12289]; s[threadIdx.x] = 1; __syncthreads(); *x = s[*x];"
    (tmp_path / "big.cu").write_text(f"__global__ void big(int* x) {{ {body} }}")
    with pytest.raises(KernelError, match="48 KB of static shared memory"):
        host_device.kernel(tmp_path / "big.cu", "big")
