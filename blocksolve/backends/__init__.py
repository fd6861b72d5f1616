"""The back ends, and which one an array or a `device=` belongs to."""

from typing import Any

import numpy as np

from blocksolve.backends.cpu import CPU
from blocksolve.backends.protocol import Array, Backend
from blocksolve.errors import DeviceError


def choose_backend(device: str | None, default: Backend) -> Backend:
    if device is None:
        return default
    if not isinstance(device, str):
        raise TypeError(f"device must be a string such as 'cpu', not {type(device).__name__}")
    if device in ("cpu", "auto"):
        return CPU
    if device.partition(":")[0] == "cuda":
        raise DeviceError("this build of blocksolve has no CUDA back end; use device='cpu'")
    raise ValueError(f"unknown device {device!r}; use 'cpu', 'cuda', 'cuda:1' or 'auto'")


def import_array(array: Any) -> Array:
    """A view of another library's array, or None if `array` is not one."""
    if hasattr(array, "__dlpack_device__"):
        return np.from_dlpack(array)
    return None


def backend_of(array: Array) -> Backend:
    return CPU


def transfer(target: Array, source: Array) -> None:
    """Copy and cast into a contiguous array, between any two devices."""
    backend_of(source if isinstance(target, np.ndarray) else target).copy(target, source)


def to_host(array: Array) -> np.ndarray:
    """`array` itself if it is on the host, and otherwise a copy."""
    if isinstance(array, np.ndarray):
        return array
    host = np.empty(array.shape, array.dtype)
    transfer(host, array)
    return host
