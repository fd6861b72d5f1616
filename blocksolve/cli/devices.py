"""`blocksolve devices`: which back ends work here, and why one does not."""

from argparse import Namespace

import llvmlite.binding

import blocksolve as bs
from blocksolve._runtime.memory import free_bytes
from blocksolve.backends.cuda.runtime.device import open_device
from blocksolve.backends.cuda.runtime.driver import device_count
from blocksolve.cli.progress import Progress
from blocksolve.cli.report import Report, fields


def run(arguments: Namespace, progress: Progress) -> Report:
    cpu = {
        "name": "cpu",
        "available": True,
        "model": llvmlite.binding.get_host_cpu_name(),
        "threads": bs.get_num_threads(),
        "free_bytes": free_bytes(),
    }
    with progress.phase("look for GPUs"):
        try:
            gpus = [_try_gpu(index) for index in range(device_count())]
        except bs.DeviceError as error:
            gpus = [_unavailable("cuda", error)]
    return {"devices": [cpu, *gpus]}


def _try_gpu(index: int) -> Report:
    """Opening a GPU compiles a kernel for it, which a driver alone cannot do."""
    try:
        gpu = open_device(index)
        free = gpu.free_bytes()
    except RuntimeError as error:  # ours, or CuPy's for a card that is busy or lost
        return _unavailable(f"cuda:{index}", error)
    return {"name": gpu.name, "available": True, "model": gpu.model, "free_bytes": free}


def _unavailable(name: str, error: Exception) -> Report:
    reason = " ".join(str(error).split()).replace('device="cpu"', "--device cpu")
    return {"name": name, "available": False, "reason": reason}


def describe(report: Report) -> str:
    return fields([(device["name"], _describe_device(device)) for device in report["devices"]])


def _describe_device(device: Report) -> str:
    if not device["available"]:
        return f"not available: {device['reason']}"
    threads = f", threads: {device['threads']}" if "threads" in device else ""
    return f"available: {device['model']}, {device['free_bytes'] / 1e9:.1f} GB free{threads}"
