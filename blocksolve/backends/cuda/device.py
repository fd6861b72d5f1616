"""The seam to CuPy: the only module that names its runtime, and only once a GPU is asked for.

Work goes on the current stream of the device it is asked of, whichever device is current.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from blocksolve.backends.cuda import interop
from blocksolve.backends.cuda.kernel import Kernel
from blocksolve.backends.cuda.source import COMPILE_OPTIONS, instance_source
from blocksolve.errors import DeviceError

DeviceArray = Any  # A cupy.ndarray, which cannot be named without importing CuPy.

_INSTALL = (
    'from a clone of blocksolve, run `pip install ".[cuda12]"` or `pip install ".[cuda13]"`, '
    "whichever matches the CUDA version that `nvidia-smi` shows"
)
_CUDA_ERROR_NO_DEVICE = 100
_ALREADY_CURRENT = contextlib.nullcontext()


def device_count() -> int:
    """Return the number of GPUs, or raise a DeviceError that says why there is none."""
    runtime = _import_cupy().cuda.runtime
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if error.status != _CUDA_ERROR_NO_DEVICE:
            raise _driver_error(runtime.driverGetVersion(), error) from error
        count = 0
    if count == 0:
        raise DeviceError(
            "CuPy and the NVIDIA driver are installed, but no GPU is visible: "
            'check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use device="cpu"'
        )
    return int(count)


def open_device(index: int | None = None) -> "Device":
    """Return the one object for GPU `index`, by default CuPy's current GPU."""
    count, cupy = device_count(), _import_cupy()
    if index is None:
        index = cupy.cuda.runtime.getDevice()
    if not 0 <= index < count:
        raise DeviceError(f"there is no GPU cuda:{index}: the last one visible is cuda:{count - 1}")
    key = (cupy, index)
    return _devices.get(key) or _devices.setdefault(key, _proven(Device(cupy, int(index))))


def _proven(device: "Device") -> "Device":
    """CuPy finds a GPU with only a driver, but compiles only with NVRTC and the CUDA headers."""
    try:
        device.kernel("products.cu", "scale<float>")
    except Exception as error:
        raise DeviceError(
            f"CuPy cannot compile for {device.name} ({error}). The card must be sm_75 or newer, "
            f"and NVRTC and the CUDA headers must be installed: {_INSTALL}"
        ) from error
    return device


@contextlib.contextmanager
def use_stream(stream: Any) -> Iterator[None]:
    """Make a CuPy, PyTorch or Warp stream, or a raw handle, current on its GPU in this thread."""
    foreign, cupy = interop.ForeignStream(stream), _import_cupy()
    known_index = getattr(stream, "device_id", -1)
    device = open_device(known_index if known_index >= 0 else foreign.index)
    if not isinstance(stream, cupy.cuda.Stream):
        with device.activate():
            stream = cupy.cuda.Stream.from_external(foreign)
    with device.on_stream(stream):
        yield


def _import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        problem = "is not installed" if missing else f"failed to import ({error})"
        raise DeviceError(f"the GPU needs CuPy, which {problem}: {_INSTALL}") from error
    return cupy


def _driver_error(version: int, error: Exception) -> DeviceError:
    if version == 0:
        return DeviceError(
            'CuPy is installed, but no NVIDIA driver was found: install one, or use device="cpu"'
        )
    return DeviceError(
        f"CuPy cannot use the NVIDIA driver, which supports CUDA {version // 1000}."
        f"{version % 1000 // 10} ({error}): update the driver or, {_INSTALL}"
    )


class Device:
    """One GPU: its memory, its kernels and its current stream. Made by `open_device`."""

    def __init__(self, cupy: Any, index: int) -> None:
        self._cupy = cupy
        self._kernels: dict[tuple[str | Path, str], Kernel] = {}
        self.index = index
        self.name = f"cuda:{index}"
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

    def activate(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which this GPU is CuPy's current one."""
        cuda = self._cupy.cuda
        if cuda.runtime.getDevice() == self.index:
            return _ALREADY_CURRENT
        return cuda.Device(self.index)

    def holds(self, array: Any) -> bool:
        """Tell whether `array` is a CuPy array on this GPU."""
        return isinstance(array, self._cupy.ndarray) and array.data.device_id == self.index

    def free_bytes(self) -> int:
        """Return the memory left for new arrays, counting what CuPy's pool holds unused."""
        with self.activate():
            free, _ = self._cupy.cuda.runtime.memGetInfo()
            return int(free + self._cupy.get_default_memory_pool().free_bytes())

    def current_stream(self) -> Any:
        return self._cupy.cuda.get_current_stream(self.index)

    @contextlib.contextmanager
    def on_stream(self, stream: Any) -> Iterator[None]:
        """Make a CuPy stream of this GPU current for a while."""
        previous = self.current_stream()
        # CuPy enters and leaves a stream only while that stream's GPU is current.
        with self.activate():
            stream.__enter__()
        try:
            yield
        finally:
            with self.activate():
                stream.__exit__(None, None, None)
                previous.use()  # Leaving a `with` forgets a stream that was set by `use`.

    def is_capturing(self) -> bool:
        with self.activate():
            return bool(self.current_stream().is_capturing())

    def synchronize(self) -> None:
        """Wait for the work on the current stream."""
        self._refuse_in_capture("wait for the GPU")
        with self.activate():
            self.current_stream().synchronize()

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        self._refuse_in_capture("allocate an array")
        with self.activate():
            return self._cupy.empty(shape, dtype)

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        array = self.empty(shape, dtype)
        self.fill_bytes(array, 0)
        return array

    def fill_bytes(self, array: DeviceArray, byte: int = 0) -> None:
        """Set every byte: 0 gives zeros, and 0xFF gives NaN or -1. It can be captured."""
        self._check_destination(array)
        if array.size:
            with self.activate():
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
        with self.activate():
            host: np.ndarray = array.get(out=out)
        return host if out is None else out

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

    def import_array(self, tensor: Any) -> DeviceArray:
        """View any library's array on this GPU as a CuPy array, without a copy.

        The current stream waits for the producer's. During capture it may not, so the tensor must
        then be written on the capturing stream, or be ready when the graph is launched.
        """
        if interop.gpu_index(tensor) != self.index:
            raise ValueError(f"this {type(tensor).__name__} is not an array on {self.name}")
        if isinstance(tensor, self._cupy.ndarray):
            return tensor
        with self.activate():
            return self._cupy.from_dlpack(
                interop.UnorderedExport(tensor) if self.is_capturing() else tensor
            )

    def kernel(self, file: str | Path, instance: str) -> Kernel:
        """Return `instance`, such as "factor<float, 32>", of a .cu file. It is compiled once."""
        kernel = self._kernels.get((file, instance))
        if kernel is None:
            self._refuse_in_capture(f"compile {instance}")
            code, signature = instance_source(file, instance)
            with self.activate():
                module = self._cupy.RawModule(
                    code=code, options=COMPILE_OPTIONS, name_expressions=[instance]
                )
                kernel = Kernel(self, module.get_function(instance), signature)
            kernel = self._kernels.setdefault((file, instance), kernel)
        return kernel

    def capture(self, steps: Callable[[], object]) -> Any:
        """Record what `steps` launches as a CuPy graph, and run none of it. See `Replay`."""
        with self.activate(), self.on_stream(self._cupy.cuda.Stream(non_blocking=True)):
            stream = self.current_stream()
            stream.begin_capture()
            try:
                steps()
            except BaseException:
                # An invalidated capture also fails to end, which must not hide the cause.
                with contextlib.suppress(RuntimeError):
                    stream.end_capture()
                raise
            return stream.end_capture()

    def launch_graph(self, graph: Any) -> None:
        with self.activate():
            graph.launch(self.current_stream())

    def _copy_from_host(self, destination: DeviceArray, source: ArrayLike) -> None:
        self._refuse_in_capture("upload host data")
        host = np.asarray(source, destination.dtype, order="C")
        with self.activate():
            destination.set(host)
            # Pinned memory is read asynchronously, and the caller is free to overwrite it.
            self.current_stream().synchronize()

    def _copy_on_device(self, destination: DeviceArray, source: DeviceArray) -> None:
        same_layout = source.dtype == destination.dtype and source.flags.c_contiguous
        if same_layout and source.data.ptr == destination.data.ptr:
            return
        if interop.may_overlap(destination, source):
            staged = self.empty(destination.shape, destination.dtype)
            self._copy_on_device(staged, source)
            source, same_layout = staged, True
        with self.activate():
            if same_layout:
                stream = self.current_stream()
                destination.data.copy_from_device_async(source.data, source.nbytes, stream)
            else:
                self._cupy.copyto(destination, source, casting="unsafe")

    def _check_destination(self, array: DeviceArray) -> None:
        if not isinstance(array, self._cupy.ndarray):
            raise TypeError(f"the destination must be a CuPy array, got {type(array).__name__}")
        if array.data.device_id != self.index or not array.flags.c_contiguous:
            raise ValueError(f"the destination must be C-contiguous and on {self.name}")

    def _refuse_in_capture(self, action: str) -> None:
        if self.is_capturing():
            raise RuntimeError(
                f"cannot {action} during CUDA graph capture: keep every array on {self.name}, "
                'pass out= and errors="status", and run the step once before capturing it'
            )


# Keyed by the module too, so that a stand-in for CuPy and the real one never share a Device.
_devices: dict[tuple[Any, int], Device] = {}
