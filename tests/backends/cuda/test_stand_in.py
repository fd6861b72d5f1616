"""The stand-in is stricter than CuPy, and offers nothing that CuPy lacks."""

import ast
import contextlib
import importlib
import inspect
import re
import sys

import numpy as np
import pytest

from blocksolve.backends.cuda.runtime import device as seam
from blocksolve.backends.cuda.runtime import driver, loans, streams
from blocksolve.backends.cuda.runtime.signature import instance_source
from blocksolve.errors import DeviceError
from tests.cuda_host import KernelError, real_gpu_present, stand_in, tools
from tests.cuda_host.standin import MODULES

# These are only ever made by CuPy, so the stand-in's constructors are its own business.
NEVER_CONSTRUCTED = {"MemoryPointer", "Graph", "RawKernel"}


def offered():
    """Yield the module, the attribute path and the object for all that the stand-in offers."""
    for path, module in MODULES.items():
        for name, value in vars(module).items():
            if name.startswith("_") or inspect.ismodule(value):
                continue
            yield path, name, value
            if inspect.isclass(value) and not issubclass(value, Exception):
                protocols = ("__call__", "__enter__", "__exit__", "__dlpack", "__cuda_stream__")
                for member in dir(value):
                    if not member.startswith("_") or member.startswith(protocols):
                        yield path, f"{name}.{member}", getattr(value, member)


def real_parameters(function):
    """Return parameter names in order, from the docstring where Cython gives no signature."""
    # A class that only forwards **kwargs has the parameters of its base.
    for candidate in getattr(function, "__mro__", (function, object))[:-1]:
        with contextlib.suppress(ValueError):
            parameters = inspect.signature(candidate).parameters
            if parameters and "kwargs" not in parameters:
                return [name for name in parameters if name != "self"]
    written = re.findall(rf"\b(?:{function.__name__}|__init__)\((.*)\)", function.__doc__)
    items = [item.split("=")[0].split()[-1] for item in written[0].split(",") if item.strip()]
    return [item for item in items if item not in ("self", "cls", "*")]


def test_all_that_the_stand_in_offers_is_in_cupy():
    tools.require_module("cupy", "CuPy")
    for path, name, ours in offered():
        theirs = importlib.import_module(path)
        for part in name.split("."):
            assert hasattr(theirs, part), f"{path}.{name}"
            theirs = getattr(theirs, part)
        skipped = name in NEVER_CONSTRUCTED or name.endswith(("__enter__", "__exit__", "spmatrix"))
        if skipped or not callable(ours) or name == "CUDARuntimeError":
            continue
        parameters = [p for p in inspect.signature(ours).parameters.values() if p.name != "self"]
        positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        keywords = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
        if positional or keywords:
            real = real_parameters(theirs)
            if name == "RawKernel.__call__":  # Its docstring spells out **kwargs on a later line.
                real += re.findall(r"(\w+)=", theirs.__doc__)
            assert real[: len(positional)] == positional, f"{path}.{name}"
            assert keywords <= set(real), f"{path}.{name}"


def test_every_cupy_name_and_keyword_in_the_seam_is_one_that_is_checked():
    cupy = MODULES["cupy"]
    roots = {"cupy": cupy, "cuda": cupy.cuda, "runtime": cupy.cuda.runtime}

    def resolve(node):
        root, *parts = ast.unparse(node).removeprefix("self._").split(".")
        if root not in roots or not all(part.isidentifier() for part in parts):
            return None
        value = roots[root]
        for part in parts:
            value = getattr(value, part)
        return value

    calls = 0
    for node in ast.walk(
        ast.parse("".join(map(inspect.getsource, (seam, driver, loans, streams))))
    ):
        if isinstance(node, ast.Attribute):
            resolve(node)
        if isinstance(node, ast.Call) and (function := resolve(node.func)):
            inspect.signature(function).bind(*node.args, **{k.arg: k for k in node.keywords})
            calls += 1
    assert calls > 10


def test_instance_attributes_and_device_attributes_are_in_cupy():
    cupy = tools.require_module("cupy", "CuPy")
    assert hasattr(cupy.cuda.MemoryPointer, "ptr")
    assert hasattr(cupy.cuda.MemoryPointer, "device_id")
    assert (cupy.cuda.Stream.null.ptr, cupy.cuda.Stream.null.device_id) == (0, -1)
    assert cupy.cuda.runtime.CUDARuntimeError(100).status == 100
    for name in MODULES["cupy"].cuda.Device(0).attributes:
        assert hasattr(cupy.cuda.runtime, f"cudaDevAttr{name}")


def test_the_real_cupy_without_a_gpu_gives_a_device_error():
    tools.require_module("cupy", "CuPy")
    if real_gpu_present():
        pytest.skip("needs a machine with no GPU")
    with pytest.raises(DeviceError, match="driver"):
        seam.open_device()


def test_leaving_the_stand_in_restores_what_was_there():
    before = sys.modules.get("cupy")
    with stand_in():
        assert importlib.import_module("cupy") is MODULES["cupy"]
    assert sys.modules.get("cupy") is before


@pytest.mark.parametrize(
    "use", [np.asarray, np.sqrt, bool, float, list, lambda a: a + 1, lambda a: a == 0]
)
def test_an_array_is_opaque(host_device, use):
    with pytest.raises(TypeError):
        use(host_device.upload(np.zeros(1, np.float64)))


def test_new_memory_is_poisoned(host_device):
    assert np.isnan(host_device.download(host_device.empty(3, np.float32))).all()


def test_a_fault_that_nobody_waits_for_is_still_raised(samples):
    def overrun():
        with stand_in():
            device = seam.open_device()
            device.kernel(samples / "correct.cu", "coordinates")(1, 2, device.empty(1, np.int32))

    with pytest.raises(KernelError, match="out-of-bounds write"):
        overrun()


def test_a_raw_launch_is_checked_too(host_device, samples):
    code, _ = instance_source(samples / "correct.cu", "axpy<float>")
    module = MODULES["cupy"].RawModule(code=code, name_expressions=["axpy<float>"])
    axpy, x = module.get_function("axpy<float>"), host_device.upload(np.zeros(4, np.float32))
    good = (np.float32(1), x, x, np.int32(4))
    cases = [
        ((1,), (*good[:3], 4), 0, "count is not a int"),
        ((1,), good[:3], 0, "takes 4 arguments"),
        ((1,), (good[0], x[::2], x, good[3]), 0, "x is strided"),
        ((0,), good, 0, "cannot be launched"),
        ((1,), good, 50_000, "has not opted in"),
    ]
    for grid, arguments, shared_bytes, message in cases:
        with pytest.raises(KernelError, match=message):
            axpy(grid, (4,), arguments, shared_mem=shared_bytes)


@pytest.mark.parametrize(("ci", "outcome"), [("true", pytest.fail), ("", pytest.skip)])
def test_a_missing_tool_fails_only_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    with pytest.raises(outcome.Exception, match="absent-compiler"):
        tools.require_program("absent-compiler")
