"""Streams, graph capture, and arrays that come from other libraries."""

import contextlib
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import blocksolve as bs
from blocksolve.backends.cuda.runtime.device import open_device, use_stream
from blocksolve.backends.cuda.runtime.loans import MOST_HELD
from blocksolve.backends.cuda.runtime.streams import Replay
from tests.cuda_host import ForeignTensor, JaxArray, KernelError, Temporary, WarpArray

LIBRARIES = ForeignTensor, WarpArray, JaxArray
DISGUISES = {
    "cupy": lambda stream: stream,
    "handle": lambda stream: stream.ptr,
    "protocol": lambda stream: SimpleNamespace(__cuda_stream__=lambda: (0, stream.ptr)),
    "torch": lambda s: SimpleNamespace(
        cuda_stream=s.ptr, device=SimpleNamespace(index=s.device_id)
    ),
    "warp": lambda s: SimpleNamespace(
        cuda_stream=s.ptr, device=SimpleNamespace(ordinal=s.device_id)
    ),
}


def new_stream(device):
    import cupy

    with device.activate():
        return cupy.cuda.Stream(non_blocking=True)


def doubling(device, samples, array):
    axpy = device.kernel(samples / "correct.cu", "axpy<float>")
    return lambda: axpy(1, 32, 1, array, array, array.size)


@pytest.mark.parametrize("disguise", DISGUISES)
def test_any_librarys_stream_becomes_current(device, disguise):
    stream = new_stream(device)
    with contextlib.suppress(KeyError), use_stream(DISGUISES[disguise](stream)):
        assert device.current_stream().ptr == stream.ptr
        raise KeyError
    assert device.current_stream().ptr == 0


@pytest.mark.parametrize("disguise", ["cupy", "torch", "warp"])
def test_a_stream_of_another_gpu_is_current_only_there(host_device, disguise):
    second = open_device(1)
    stream = new_stream(second)
    with use_stream(DISGUISES[disguise](stream)):
        assert (second.current_stream().ptr, host_device.current_stream().ptr) == (stream.ptr, 0)
        assert open_device() is host_device
    assert second.current_stream().ptr == 0


@pytest.mark.parametrize(
    ("stream", "error"), [("0", TypeError), (None, TypeError), (-1, ValueError)]
)
def test_what_is_no_stream_is_refused(stream, error):
    with pytest.raises(error, match="stream"), use_stream(stream):
        pass


def test_a_handle_that_is_no_streams_gives_cudas_own_error(host_device):
    with use_stream(12345), pytest.raises(RuntimeError, match="InvalidResourceHandle"):
        host_device.is_capturing()


def test_a_replay_repeats_its_steps(device, samples):
    array = device.upload(np.ones(4, np.float32))
    replay = Replay(device, doubling(device, samples, array))
    for _ in range(3):
        replay()
    assert_array_equal(device.download(array), 8)


def test_a_replay_is_one_graph_launch_after_its_first_call(machine, host_device, samples):
    replay = Replay(
        host_device, doubling(host_device, samples, host_device.upload(np.zeros(4, np.float32)))
    )
    for _ in range(3):
        replay()
    assert (len(machine.launches), machine.graph_launches) == (3, 2)


def test_a_callers_capture_takes_replays_copies_and_fills(device, samples):
    source, array = device.upload(np.arange(8.0)), device.empty(4, np.float32)
    replay = Replay(device, doubling(device, samples, array))

    def step():
        device.copy(array, source[::2])
        replay()
        device.fill_bytes(array[3:])

    step()
    graph = device.capture(step)
    device.copy(source, np.ones(8))
    device.launch_graph(graph)
    assert_array_equal(device.download(array), [2, 2, 2, 0])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda device, array: device.empty(1, np.int32), "allocate an array"),
        (lambda device, array: device.upload([1]), "upload host data"),
        (lambda device, array: device.copy(array, np.ones(4)), "upload host data"),
        (lambda device, array: device.download(array), "read an array back"),
        (lambda device, array: device.synchronize(), "wait for the GPU"),
        (lambda device, array: device.kernel("any.cu", "k<int>"), "compile k<int>"),
    ],
)
def test_set_up_during_capture_is_refused(device, action, message):
    array = device.upload(np.zeros(4, np.float64))
    with pytest.raises(RuntimeError, match=f"cannot {message}.* during CUDA graph capture"):
        device.capture(lambda: action(device, array))
    assert not device.is_capturing()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda array: array.get(), "a host read"),
        (lambda array: array.set(np.ones((2, 2))), "an upload"),
        (lambda array: array.T.reshape(4), "allocating an array"),
    ],
)
def test_the_stand_in_catches_what_goes_around_the_seam(host_device, action, message):
    array = host_device.upload(np.zeros((2, 2), np.float64))
    with pytest.raises(RuntimeError, match=f"{message} is not permitted during stream capture"):
        host_device.capture(lambda: action(array))


def test_replaying_over_a_freed_array_fails(host_device, samples):
    graph = host_device.capture(
        doubling(host_device, samples, host_device.upload(np.zeros(4, np.float32)))
    )
    with pytest.raises(KernelError, match=r"axpy<float> is replayed on an array .* freed"):
        host_device.launch_graph(graph)


def test_missing_ordering_between_streams_shows(host_device, samples):
    array, producer = host_device.upload(np.ones(4, np.float32)), new_stream(host_device)
    with use_stream(producer):
        doubling(host_device, samples, array)()
    assert_array_equal(host_device.download(array), 1)
    host_device.current_stream().wait_event(producer.record())
    assert_array_equal(host_device.download(array), 2)


def test_the_default_stream_waits_for_blocking_streams(device, cupy, samples):
    array = device.upload(np.ones(4, np.float32))
    with use_stream(cupy.cuda.Stream()):
        doubling(device, samples, array)()
    assert_array_equal(device.download(array), 2)


@pytest.mark.parametrize("library", LIBRARIES)
def test_an_import_shares_memory_and_waits_for_its_producer(host_device, samples, library):
    array, producer = host_device.upload(np.ones(4, np.float32)), new_stream(host_device)
    with use_stream(producer):
        doubling(host_device, samples, array)()
    imported = host_device.import_array(library(array, producer))
    assert imported.data.ptr == array.data.ptr
    assert_array_equal(host_device.download(imported), 2)


def test_an_import_during_capture_waits_for_nothing(device):
    array = device.upload(np.ones(4, np.float32))

    def export(**options):
        with use_stream(0):  # The other library is on the default stream.
            return array.__dlpack__(**options)

    tensor = SimpleNamespace(__dlpack__=export, __dlpack_device__=array.__dlpack_device__)
    device.launch_graph(device.capture(lambda: device.fill_bytes(device.import_array(tensor))))
    assert_array_equal(device.download(array), 0)


@pytest.mark.parametrize("library", LIBRARIES)
def test_each_librarys_array_can_be_read_during_capture(host_device, library):
    tensor, array = library(host_device.upload(np.ones(4))), host_device.empty(4, np.float64)
    graph = host_device.capture(lambda: host_device.copy(array, host_device.import_array(tensor)))
    host_device.launch_graph(graph)
    assert_array_equal(host_device.download(array), 1)


def test_a_jax_array_is_never_written(host_device):
    A, array = bs.CSR(2 * np.eye(2)).to("cuda"), host_device.upload(np.ones(2))
    with pytest.raises(ValueError, match="out is read-only"):
        A.matvec(host_device.upload(np.ones(2)), out=JaxArray(array))
    A.matvec(JaxArray(array), out=WarpArray(array))
    assert_array_equal(host_device.download(array), 2)


def test_a_type_that_cupy_lacks_is_a_type_error(host_device, monkeypatch):
    def refuse(array):
        raise NotImplementedError("CuPy does not support bfloat16.")

    monkeypatch.setattr("cupy.from_dlpack", refuse)
    with pytest.raises(TypeError, match=r"bfloat16.*float32"):
        bs.CSR(np.eye(2)) @ ForeignTensor(host_device.upload(np.ones(2)))


def test_a_capture_on_a_stream_that_was_not_passed_on_is_named(device, cupy):
    warps = cupy.cuda.Stream()  # blocking, as Warp's are
    warps.begin_capture()
    try:
        with pytest.raises(RuntimeError, match=r"another stream is capturing.*bs\.stream"):
            device.is_capturing()
    finally:
        warps.end_capture()


def test_an_ordered_import_breaks_a_capture(host_device):
    import cupy

    tensor = ForeignTensor(host_device.upload(np.zeros(4, np.float32)))
    with pytest.raises(RuntimeError, match="boundary of a stream capture"):
        host_device.capture(lambda: cupy.from_dlpack(tensor))


def test_a_stream_that_was_set_by_use_stays_current(device):
    stream, before = new_stream(device), device.current_stream()
    A = 100 * np.eye(100) + 1  # large enough for its launches to be recorded as a graph
    stream.use()
    try:
        with bs.stream(new_stream(device)):
            pass
        x = bs.factor(A, device="cuda", errors="status").solve(np.full(100, 200.0))
        assert_array_equal(device.download(device.upload(np.arange(4))[::2]), [0, 2])
        assert device.current_stream().ptr == stream.ptr
    finally:
        before.use()
    np.testing.assert_allclose(x, 1, rtol=100 * np.finfo(float).eps)


def test_a_temporary_lives_until_our_kernels_have_read_it(host_device):
    F, stream = bs.factor(2 * np.eye(3), device="cuda", errors="status"), new_stream(host_device)
    host_device.synchronize()
    with bs.stream(stream):
        b = Temporary(host_device.upload(np.ones(3)))
        lent, x = weakref.ref(b), F.solve(b)
        del b
    assert lent() is not None
    stream.synchronize()
    assert_array_equal(x.get(), 0.5)
    host_device.import_array(ForeignTensor(x))
    assert lent() is None


def test_a_matrix_may_be_dropped_before_its_product_has_run(host_device):
    x = host_device.upload(np.ones(2))
    y = bs.CSR((Temporary(host_device.upload([2.0, 3.0])), [0, 1], [0, 1, 2])) @ x
    assert_array_equal(y.get(), [2, 3])


def test_a_host_that_runs_ahead_holds_only_so_many_temporaries(host_device):
    total, lent = host_device.empty(1, np.float64), weakref.WeakSet()
    for array in [host_device.upload(np.ones(1)) for _ in range(2 * MOST_HELD)]:
        lent.add(tensor := Temporary(array))
        host_device.copy(total, host_device.import_array(tensor))
    assert len(lent) == MOST_HELD


def test_dropping_an_import_during_capture_spoils_nothing(host_device):
    out, views = host_device.empty(1, np.float64), []
    for _ in range(2):
        views.append(host_device.import_array(Temporary(host_device.upload(np.ones(1)))))
    for view in views:
        host_device.copy(out, view)
    del view
    host_device.capture(views.clear)
    assert host_device.download(out) == 1


def test_nothing_is_queued_behind_the_back_of_a_pytorch_capture(host_device, samples, monkeypatch):
    array, other = (host_device.upload(np.ones(4, np.float32)) for _ in range(2))
    double = doubling(host_device, samples, array)
    graph = host_device.capture(double)
    torch = SimpleNamespace(is_initialized=lambda: True, is_current_stream_capturing=lambda: True)
    monkeypatch.setitem(sys.modules, "torch.cuda", torch)
    for work in (
        double,
        lambda: host_device.launch_graph(graph),
        lambda: host_device.fill_bytes(array),
        lambda: host_device.copy(array, other),
        lambda: host_device.overwrite(array, other),
    ):
        with pytest.raises(RuntimeError, match="PyTorch is capturing"):
            work()
