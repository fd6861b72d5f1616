"""The seam to CuPy: a GPU's memory and kernels.

Only this folder names CuPy's runtime, and only once a GPU is asked for.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from blocksolve.backends.cuda.runtime import interop
from blocksolve.backends.cuda.runtime.driver import INSTALL, device_count, import_cupy
from blocksolve.backends.cuda.runtime.kernel import Kernel
from blocksolve.backends.cuda.runtime.loans import Loans
from blocksolve.backends.cuda.runtime.signature import COMPILE_OPTIONS, instance_source
from blocksolve.backends.cuda.runtime.streams import Streams
from blocksolve.errors import DeviceError

DeviceArray = Any  # A cupy.ndarray, which cannot be named without importing CuPy.

# Keyed by the module too, so that a stand-in for CuPy and the real one never share a Device.
_devices: dict[tuple[Any, int], "Device"] = {}


def open_device(index: int | None = None) -> "Device":
    """Return the one object for GPU `index`, by default CuPy's current GPU."""
    count, cupy = device_count(), import_cupy()
    if index is None:
        index = cupy.cuda.runtime.getDevice()
    if not 0 <= index < count:
        raise DeviceError(f"there is no GPU cuda:{index}: the last one visible is cuda:{count - 1}")
    key = (cupy, index)
    return _devices.get(key) or _devices.setdefault(key, _proven(Device(cupy, int(index))))


def _proven(device: "Device") -> "Device":
    """CuPy finds a GPU with only a driver, but compiles only with NVRTC and the CUDA headers."""
    try:
        device.kernel("iterative/products.cu", "scale<float>")
    except Exception as error:
        raise DeviceError(
            f"CuPy cannot compile for {device.name} ({error}). The card must be sm_75 or newer, "
            f"and NVRTC and the CUDA headers must be installed: {INSTALL}"
        ) from error
    return device


@contextlib.contextmanager
def use_stream(stream: Any) -> Iterator[None]:
    """Make a CuPy, PyTorch or Warp stream, or a raw handle, current on its GPU in this thread."""
    foreign, cupy = interop.ForeignStream(stream), import_cupy()
    known_index = getattr(stream, "device_id", -1)
    device = open_device(known_index if known_index >= 0 else foreign.index)
    if not isinstance(stream, cupy.cuda.Stream):
        with device.activate():
            stream = cupy.cuda.Stream.from_external(foreign)
    with device.on_stream(stream):
        yield


class Device(Streams):
    """One GPU: its memory, its kernels and its current stream. Made by `open_device`."""

    def __init__(self, cupy: Any, index: int) -> None:
        super().__init__(cupy, index)
        self._kernels: dict[tuple[str | Path, str, str], Kernel] = {}
        self._loans = Loans(self, cupy)
        self.array_type: type = cupy.ndarray
        attributes = cupy.cuda.Device(index).attributes
        self.multiprocessors: int = attributes["MultiProcessorCount"]
        self.max_shared_bytes: int = attributes["MaxSharedMemoryPerBlockOptin"]

    def __reduce__(self) -> tuple[Any, ...]:
        return open_device, (self.index,)

    @functools.cached_property
    def model(self) -> str:
        """The card's product name."""
        return str(self._cupy.cuda.runtime.getDeviceProperties(self.index)["name"].decode())

    def holds(self, array: Any) -> bool:
        """Tell whether `array` is a CuPy array on this GPU."""
        return isinstance(array, self._cupy.ndarray) and array.data.device_id == self.index

    def free_bytes(self) -> int:
        """Return the memory left for new arrays, within any limit that CuPy's pool was given."""
        with self.activate():
            free, total = self._cupy.cuda.runtime.memGetInfo()
            pool = self._cupy.get_default_memory_pool()
            if self._cupy.cuda.get_allocator() != pool.malloc:
                return int(total)  # Another library's pool may hold nearly all of it, unused.
            free, limit = free + pool.free_bytes(), pool.get_limit()
            return int(min(free, max(limit - pool.used_bytes(), 0)) if limit else free)

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        self._refuse_in_capture("allocate an array")
        try:
            with self.activate():
                return self._cupy.empty(shape, dtype)
        except MemoryError as error:
            needed = np.prod(shape, dtype=float) * np.dtype(dtype).itemsize
            raise MemoryError(
                f"this call needs at least {needed / 1e9:,.2f} GB more, which {self.name} does not "
                "have; try float32, or fewer worlds or columns at once"
            ) from error

    def fill_bytes(self, array: DeviceArray, byte: int = 0) -> None:
        """Set every byte: 0 gives zeros, and 0xFF gives NaN or -1. It can be captured."""
        self._check_destination(array)
        if array.size:
            with self.queueing():
                array.data.memset_async(byte, array.nbytes, self.current_stream())

    def upload(self, values: ArrayLike, dtype: DTypeLike | None = None) -> DeviceArray:
        """Return a new C-contiguous device array with the host's `values`."""
        self._refuse_in_capture("upload host data")
        host = np.asarray(values, dtype)
        array = self.empty(host.shape, host.dtype.newbyteorder("="))
        self.copy(array, host)
        return array

    def download(self, array: DeviceArray, out: np.ndarray | None = None) -> np.ndarray:
        """Wait for `array` and return it in a NumPy array: a new one, or C-contiguous `out`."""
        self._refuse_in_capture("read an array back to the host")
        if not array.flags.c_contiguous:
            # CuPy would do this too, but would then forget a stream that was set by `use`.
            array = self._compacted(array, array.dtype)
        # Without `out`, CuPy may return a view of unified memory, and not wait.
        host = np.empty(array.shape, array.dtype) if out is None else out
        with self.activate():
            array.get(out=host)
        return host

    def copy(self, destination: DeviceArray, source: Any) -> None:
        """Copy a host or CuPy array of any type and strides into a C-contiguous array here.

        It can be captured if `source` is on this GPU and does not partly overlap `destination`.
        """
        self._check_destination(destination)
        if np.shape(source) != destination.shape:
            raise ValueError(f"cannot copy the shape {np.shape(source)} into {destination.shape}")
        if destination.size == 0:
            return
        if not isinstance(source, self._cupy.ndarray):
            self._copy_from_host(destination, source)
        elif source.data.device_id != self.index:
            # Through the host, which needs no peer access and orders the two GPUs' streams.
            self._refuse_in_capture("copy from another GPU")
            self._copy_from_host(destination, open_device(source.data.device_id).download(source))
        else:
            self._copy_on_device(destination, source)

    def overwrite(self, destination: DeviceArray, source: DeviceArray) -> None:
        """Copy between two arrays on this GPU that do not overlap, of any types and strides."""
        with self.queueing():
            self._cupy.copyto(destination, source, casting="unsafe")

    def import_array(self, tensor: Any) -> DeviceArray:
        """View any library's array on this GPU as a CuPy array, without a copy.

        The current stream waits for the producer's, and the memory is held until that stream is
        done with it. During capture neither can be, so the tensor must then be written on the
        capturing stream or be ready when the graph is launched, and must outlive the graph.
        """
        if interop.gpu_index(tensor) != self.index:
            raise ValueError(f"this {type(tensor).__name__} is not an array on {self.name}")
        if isinstance(tensor, self._cupy.ndarray):
            return tensor
        capturing = self.is_capturing()
        exporter = interop.UnorderedExport(tensor) if capturing else tensor
        try:
            with self.activate():
                array = self._cupy.from_dlpack(exporter)
        except NotImplementedError as error:  # for bfloat16
            raise BufferError(f"{error} Convert it to float32 or float64") from error
        if not capturing:
            self._loans.hold(array)
        return array

    def kernel(self, file: str | Path, instance: str, prelude: str = "") -> Kernel:
        """Return `instance`, such as "factor<float, 32>", of a .cu file. It is compiled once."""
        kernel = self._kernels.get((file, instance, prelude))
        if kernel is None:
            self._refuse_in_capture(f"compile {instance}")
            code, signature = instance_source(file, instance, prelude)
            with self.activate():
                module = self._cupy.RawModule(
                    code=code, options=COMPILE_OPTIONS, name_expressions=[instance]
                )
                function = module.get_function(instance)
                kernel = Kernel(self, function, signature, self.array_type, self.max_shared_bytes)
            kernel = self._kernels.setdefault((file, instance, prelude), kernel)
        return kernel

    def _copy_from_host(self, destination: DeviceArray, source: ArrayLike) -> None:
        self._refuse_in_capture("upload host data")
        host = np.asarray(source, destination.dtype, order="C")
        with self.activate():
            destination.set(host)
        self.synchronize()  # Pinned memory is read later, and the caller is free to overwrite it.

    def _copy_on_device(self, destination: DeviceArray, source: DeviceArray) -> None:
        same_layout = source.dtype == destination.dtype and source.flags.c_contiguous
        if same_layout and source.data.ptr == destination.data.ptr:
            return
        if interop.may_overlap(destination, source):
            source, same_layout = self._compacted(source, destination.dtype), True
        if not same_layout:
            self.overwrite(destination, source)
            return
        with self.queueing():
            stream = self.current_stream()
            destination.data.copy_from_device_async(source.data, source.nbytes, stream)

    def _compacted(self, array: DeviceArray, dtype: DTypeLike) -> DeviceArray:
        copy = self.empty(array.shape, dtype)
        self._copy_on_device(copy, array)
        return copy

    def _check_destination(self, array: DeviceArray) -> None:
        if not isinstance(array, self._cupy.ndarray):
            raise TypeError(f"the destination must be a CuPy array, got {type(array).__name__}")
        if array.data.device_id != self.index or not array.flags.c_contiguous:
            raise ValueError(f"the destination must be C-contiguous and on {self.name}")
