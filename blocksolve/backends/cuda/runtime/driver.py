"""Find CuPy, the driver and the GPUs, or say which is missing."""

from typing import Any

from blocksolve.errors import DeviceError

INSTALL = (
    'from a clone of blocksolve, run `pip install ".[cuda12]"` or `pip install ".[cuda13]"`, '
    "whichever matches the CUDA version that `nvidia-smi` shows"
)
_CUDA_ERROR_NO_DEVICE = 100


def device_count() -> int:
    """Return the number of GPUs, or raise a DeviceError that says why there is none."""
    runtime = import_cupy().cuda.runtime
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


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        problem = "is not installed" if missing else f"failed to import ({error})"
        raise DeviceError(f"the GPU needs CuPy, which {problem}: {INSTALL}") from error
    return cupy


def _driver_error(version: int, error: Exception) -> DeviceError:
    if version == 0:
        return DeviceError(
            'CuPy is installed, but no NVIDIA driver was found: install one, or use device="cpu"'
        )
    return DeviceError(
        f"CuPy cannot use the NVIDIA driver, which supports CUDA {version // 1000}."
        f"{version % 1000 // 10} ({error}): update the driver or, {INSTALL}"
    )
