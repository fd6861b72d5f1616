"""PyTorch's lazy signs, Warp's types, and captures that would leave our work out."""

import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import blocksolve as bs
from tests.cuda_host import stand_in
from tests.oracles import assert_close
from tests.problems import B, S, X


class Tensor:
    """As PyTorch's on the CPU, whose DLPack export forgets the negative bit."""

    def __init__(self, memory, negative):
        self._memory, self._negative = memory, negative
        self.__dlpack_device__ = memory.__dlpack_device__

    def __dlpack__(self, **options):
        return self._memory.__dlpack__(**options)

    def is_neg(self):
        return self._negative

    def resolve_neg(self):
        return Tensor(-self._memory, False) if self._negative else self


@pytest.fixture
def wp():
    return pytest.importorskip("warp")


def advice(call, error):
    """The pieces of code that an error's message gives."""
    with pytest.raises(error) as caught:
        call()
    return re.findall("`(.*?)`", str(caught.value))


def test_a_negative_bit_is_honoured_and_cannot_be_written():
    assert_close(bs.solve(Tensor(-S, True), B), X)
    assert_close(bs.solve(S, Tensor(-B, True)), X)
    with pytest.raises(ValueError, match="negative bit"):
        bs.factor(S).solve(B, out=Tensor(np.zeros(2), True))


@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_vector_for_each_node_is_flattened_as_advised(wp, batch):
    F = bs.factor(np.tile(2 * np.eye(6, dtype=np.float32), (*batch, 1, 1)))
    nodes = np.arange(6, dtype=np.float32).reshape(2, 3) + np.zeros((*batch, 1, 1), np.float32)
    for which, b in enumerate([nodes, wp.array(nodes, dtype=wp.vec3, device="cpu")]):
        flat = eval(advice(lambda b=b: F.solve(b), ValueError)[which], {"b": b, "wp": wp})
        assert_close(F.solve(flat), nodes.reshape(*batch, 6) / 2)
    code = advice(lambda: F.solve(flat, out=b), ValueError)[1]
    F.solve(flat, out=eval(code, {"out": b, "wp": wp}))
    assert_close(b.numpy(), nodes / 2)


def test_warps_matrix_is_shared_as_advised(wp):
    import warp.sparse

    A = warp.sparse.bsr_zeros(2, 2, wp.mat33d, device="cpu")
    A.offsets, A.columns = (wp.array(a, dtype=int, device="cpu") for a in ([0, 1, 2], [0, 1, 7]))
    A.values = values = wp.array(
        np.array([k * np.eye(3) for k in (2, 4, 9)]), dtype=wp.mat33d, device="cpu"
    )
    names = {"A": A, "bs": bs}
    exec(advice(lambda: bs.factor(A), TypeError)[0], names)
    values.numpy()[0] *= 4
    assert bs.solve(names["A"], np.ones(6)).tolist() == [0.125] * 3 + [0.25] * 3


def test_warps_capture_on_the_cpu_refuses_every_call(wp):
    b, x = wp.array(B, device="cpu"), wp.zeros(2, dtype=wp.float64, device="cpu")
    A, F, asm = bs.CSR(S), bs.factor(S), bs.Assembler(2, [[0, 1]])
    values = S.copy()
    calls = [
        lambda: F.solve(b, out=x),
        lambda: F.solve(b.numpy(), out=x.numpy()),
        lambda: F.refactor(values),
        lambda: F.refactor(A),
        lambda: A.matvec(b.numpy(), out=x.numpy()),
        lambda: A.__imul__(2),
        lambda: bs.cg(A, b),
        lambda: asm.assemble(S[None], out=A),
    ]
    with wp.ScopedCapture("cpu", force_module_load=False):
        for call in calls:
            with pytest.raises(RuntimeError, match="Warp is capturing"):
                call()
    assert_close(F.solve(b, out=x).numpy(), X)


@pytest.mark.parametrize("library", ["PyTorch", "Warp"])
def test_a_cuda_capture_has_the_call_or_refuses_it(monkeypatch, library):
    with stand_in():
        import cupy

        stream, gpu = cupy.cuda.Stream(non_blocking=True), SimpleNamespace(captures={})
        if library == "PyTorch":
            torch = SimpleNamespace(
                is_initialized=lambda: True, is_current_stream_capturing=stream.is_capturing
            )
            monkeypatch.setitem(sys.modules, "torch.cuda", torch)
        else:
            runtime = SimpleNamespace(
                cpu_device=SimpleNamespace(is_capturing=False), cuda_devices=[gpu]
            )
            monkeypatch.setitem(sys.modules, "warp._src.context", SimpleNamespace(runtime=runtime))
        A, b, x = bs.CSR(cupy.asarray(S)), cupy.asarray(B), cupy.zeros(2)
        F = bs.factor(A, errors="status")
        calls = lambda: A.__imul__(2), lambda: F.refactor(A), lambda: F.solve(b, out=x)
        for call in calls:
            call()
        cupy.cuda.Stream.null.synchronize()

        stream.begin_capture()
        gpu.captures[stream] = None
        for call in calls:
            with pytest.raises(RuntimeError, match=rf"{library} is capturing.*bs\.stream"):
                call()
            with bs.stream(stream):
                call()
        graph = stream.end_capture()
        gpu.captures.clear()
        graph.launch(stream)
        stream.synchronize()
        assert_close(x.get(), X / 4)
