"""The back ends, and which one an array or a `device=` belongs to."""

import contextlib
import re
from typing import Any

import numpy as np

from blocksolve._runtime.memory import allocate
from blocksolve.backends.cpu import CPU
from blocksolve.backends.cuda import backend_holding, open_backend
from blocksolve.backends.cuda.runtime import interop
from blocksolve.backends.cuda.runtime.device import open_device, use_stream
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.backend import Backend
from blocksolve.errors import DeviceError

_ARRAY_PROTOCOLS = "__array_interface__", "__array__"


def choose_backend(device: str | None, default: Backend) -> Backend:
    """The back end that `device=` names. `default` is where the values live."""
    if device is None:
        return default
    if not isinstance(device, str):
        raise TypeError(f"device must be a string such as 'cpu', not {type(device).__name__}")
    if device == "cpu":
        return CPU
    if device in ("auto", "cuda") and default.name != "cpu":
        return default
    if device == "auto":
        try:
            return open_backend()
        except DeviceError:
            return CPU
    if gpu := re.fullmatch(r"cuda(?::([0-9]+))?", device):
        return open_backend(None if gpu[1] is None else int(gpu[1]))
    raise ValueError(f"unknown device {device!r}; use 'cpu', 'cuda', 'cuda:1' or 'auto'")


def stream(stream: Any) -> contextlib.AbstractContextManager[None]:
    """Put the GPU work of a `with` block on a stream, in this thread.

    Outside such a block, work goes on CuPy's current stream. Nothing is synchronized on entering
    or on leaving. Use a factor or a matrix from one stream at a time.

    Parameters
    ----------
    stream : stream or int
        A CuPy, PyTorch or Warp stream, or the raw handle of a stream on CuPy's current GPU.

    Returns
    -------
    context manager

    Raises
    ------
    DeviceError
        On entering, if there is no CuPy, no driver or no GPU.

    Examples
    --------
    >>> with bs.stream(torch.cuda.current_stream()):  # doctest: +SKIP
    ...     F.factor_solve(values, force, out=acceleration)
    """
    return use_stream(stream)


def import_array(array: Any) -> Array:
    """A view of another library's array, or None if `array` is not one."""
    if interop.is_cupy_array(array):
        return array
    if not hasattr(array, "__dlpack_device__"):
        return None
    if interop.is_lazy(array):
        array = interop.written_out(array)
    index = interop.gpu_index(array)
    return _import_host_array(array) if index is None else open_device(index).import_array(array)


def _import_host_array(array: Any) -> np.ndarray:
    view = np.from_dlpack(array)
    # NumPy marks all that comes by DLPack before 1.0 as read-only, so ask the array protocols too.
    if not view.flags.writeable and any(hasattr(array, name) for name in _ARRAY_PROTOCOLS):
        other = np.asarray(array)
        if (other.ctypes.data, other.shape, other.dtype) == (
            view.ctypes.data,
            view.shape,
            view.dtype,
        ):
            return other
    return view


def check_capture(array: Array) -> None:
    """Raise if another library is capturing a graph that would lack our work on this array."""
    if interop.warp_captures_on_host():
        raise RuntimeError(
            "Warp is capturing a graph on the CPU, which records only Warp's own work and would "
            "lack this call; capture what comes before and after it as two graphs"
        )
    if not isinstance(array, np.ndarray) and interop.capturing_library(array.data.device_id):
        open_device(array.data.device_id).is_capturing()


def backend_of(array: Array) -> Backend:
    return CPU if isinstance(array, np.ndarray) else backend_holding(array)


def transfer(target: Array, source: Array) -> None:
    """Copy and cast into a contiguous array, between any two devices."""
    backend_of(source if isinstance(target, np.ndarray) else target).copy(target, source)


def to_host(array: Array) -> np.ndarray:
    """`array` itself if it is on the host, and otherwise a copy."""
    if isinstance(array, np.ndarray):
        return array
    host = allocate(array.shape, array.dtype)
    transfer(host, array)
    return host
