"""Recognise other libraries' arrays, matrices, streams and captures, without importing them."""

import sys
from typing import Any

import numpy as np

# DLPack's device types for CUDA memory and for CUDA managed memory.
_DLPACK_CUDA = (2, 13)
_TRACED_BY_JAX = "is being traced by JAX, and has no values yet; use blocksolve.jax.solve"
_TRACED_BY_TORCH = (
    "is being traced or transformed by PyTorch, which cannot see this call; use "
    "blocksolve.torch.solve"
)
_DIFFERENTIATED = (
    "requires a gradient, which this call would lose; use blocksolve.torch.solve, or if you need "
    "no gradient, .detach()"
)


def is_cupy_array(value: object) -> bool:
    # No CuPy array can exist unless something has already imported CuPy.
    array_type = getattr(sys.modules.get("cupy"), "ndarray", None)
    return array_type is not None and isinstance(value, array_type)


def is_cupy_sparse(value: object) -> bool:
    issparse = getattr(sys.modules.get("cupyx.scipy.sparse"), "issparse", None)
    return issparse is not None and bool(issparse(value))


def is_jax_array(value: object) -> bool:
    """JAX's arrays must never be written, but neither its DLPack nor CuPy's can say so."""
    return type(value).__module__.partition(".")[0] in ("jax", "jaxlib")


def why_not_plain(value: Any) -> str | None:
    """The end of a refusal, if this array's library must see all that is done with it."""
    torch: Any = sys.modules.get("torch")
    if not isinstance(value, getattr(torch, "Tensor", ())):
        is_traced = isinstance(value, getattr(sys.modules.get("jax.core"), "Tracer", ()))
        return _TRACED_BY_JAX if is_traced else None
    tensor: Any = value
    if torch.compiler.is_dynamo_compiling():
        return _TRACED_BY_TORCH
    if tensor.requires_grad or torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        return _DIFFERENTIATED
    # A trace would keep this answer for all inputs. A wrapper exports memory that is not its own.
    make_fx = sys.modules.get("torch.fx.experimental.proxy_tensor")
    is_traced = torch.jit.is_tracing() or getattr(make_fx, "get_proxy_mode", bool)()
    is_wrapper = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return _TRACED_BY_TORCH if is_traced or is_wrapper else None


def is_lazy(array: Any) -> bool:
    """Whether it has PyTorch's negative bit or zero bit, which DLPack cannot carry."""
    return getattr(array, "is_neg", bool)() or getattr(array, "_is_zerotensor", bool)()


def written_out(array: Any) -> Any:
    """A lazy tensor's values, in memory of their own."""
    return array.resolve_neg() if array.is_neg() else array.clone()


def is_warp_matrix(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("warp.sparse"), "BsrMatrix", ()))


def warp_captures_on_host() -> bool:
    runtime = _warp_runtime()
    return runtime is not None and runtime.cpu_device.is_capturing


def capturing_library(index: int) -> str | None:
    """The library that is capturing a CUDA graph, in this thread or on GPU `index`, if any is."""
    torch: Any = sys.modules.get("torch.cuda")
    # Another thread may be half-way through importing it.
    if getattr(torch, "is_initialized", bool)() and torch.is_current_stream_capturing():
        return "PyTorch"
    devices = getattr(_warp_runtime(), "cuda_devices", ())
    return "Warp" if index < len(devices) and devices[index].captures else None


def _warp_runtime() -> Any:
    """None until Warp has started. Its public functions would start it."""
    module = sys.modules.get("warp._src.context") or sys.modules.get("warp.context")
    return getattr(module, "runtime", None)


def gpu_index(value: Any) -> int | None:
    """Return the GPU that holds an array of any library, or None for anything else."""
    if is_cupy_array(value):
        return int(value.data.device_id)
    if not hasattr(value, "__dlpack_device__"):
        return None
    kind, index = value.__dlpack_device__()
    return int(index) if kind in _DLPACK_CUDA else None


def address_range(array: Any) -> tuple[int, int]:
    """Return the first address of a CuPy array's elements, and the one past the last."""
    start = array.data.ptr
    if array.flags.c_contiguous:  # as an empty one is
        return start, start + array.nbytes
    reach = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    low = start + sum(step for step in reach if step < 0)
    return low, start + sum(step for step in reach if step > 0) + array.dtype.itemsize


def may_overlap(first: Any, second: Any) -> bool:
    """Tell whether two CuPy arrays' address ranges meet. All GPUs share one address space."""
    (low, high), (other_low, other_high) = address_range(first), address_range(second)
    return max(low, other_low) < min(high, other_high)


class UnorderedExport:
    """Exports a tensor by DLPack without ordering its library's stream before ours.

    That ordering is an event wait, and waiting on a stream outside a capture invalidates it.
    """

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack_device__(self) -> Any:
        return self._tensor.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        # JAX would hand -1 to the driver as a stream. Given none, it waits on the host.
        options["stream"] = None if is_jax_array(self._tensor) else -1
        return self._tensor.__dlpack__(**options)


class ForeignStream:
    """A PyTorch or Warp stream, or a raw handle, behind the CUDA stream protocol.

    `index` is the stream's GPU, or None if it does not say.
    """

    def __init__(self, stream: Any) -> None:
        if hasattr(stream, "__cuda_stream__"):
            handle = stream.__cuda_stream__()[1]
        else:
            # Warp reports the default stream's handle as None.
            handle = (stream.cuda_stream or 0) if hasattr(stream, "cuda_stream") else stream
        if isinstance(handle, bool) or not isinstance(handle, (int, np.integer)):
            raise TypeError(
                "expected a CuPy, PyTorch or Warp stream, or an integer handle, "
                f"got {type(stream).__name__}"
            )
        if handle < 0:
            raise ValueError(f"a stream handle cannot be negative, got {handle}")
        self._owner = stream  # The handle is valid only while its owner lives.
        self._handle = int(handle)
        device = getattr(stream, "device", None)
        index = getattr(device, "ordinal", getattr(device, "index", None))  # Warp, then PyTorch.
        self.index = index if isinstance(index, int) else None

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle
