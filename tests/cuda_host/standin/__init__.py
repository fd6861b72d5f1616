"""A strict stand-in for CuPy. Whatever it does not offer is an AttributeError, on purpose."""

import contextlib
import sys
from types import ModuleType

from tests.cuda_host.standin import arrays, machine, modules, sparse, streams

# For each imitated module, where its names are defined.
_OFFERED = {
    "cupy": {
        arrays: "ndarray empty zeros asarray asnumpy copyto from_dlpack",
        machine: "is_available get_default_memory_pool",
        modules: "RawModule RawKernel",
    },
    "cupy.cuda": {
        arrays: "MemoryPointer",
        machine: "Device MemoryPool get_allocator",
        streams: "Stream Event Graph get_current_stream",
    },
    "cupy.cuda.runtime": {
        machine: "CUDARuntimeError driverGetVersion getDevice getDeviceCount getDeviceProperties "
        "memGetInfo"
    },
    "cupyx": {},
    "cupyx.scipy": {},
    "cupyx.scipy.sparse": {sparse: "spmatrix csr_matrix csc_matrix coo_matrix dia_matrix issparse"},
}


def _assemble():
    assembled = {}
    for path, sources in _OFFERED.items():
        module = assembled[path] = ModuleType(path)
        for source, names in sources.items():
            vars(module).update({name: getattr(source, name) for name in names.split()})
        parent, _, child = path.rpartition(".")
        if parent:
            setattr(assembled[parent], child, module)
    return assembled


# One set for the whole process, so that tables cached on a device outlive a test, as on a GPU.
MODULES = _assemble()


@contextlib.contextmanager
def stand_in(**settings):
    """Make `import cupy` give the stand-in, and yield the `Machine` made from `settings`.

    A kernel's fault is raised when its work is first waited for, or else on leaving the block.
    """
    displaced = {path: sys.modules[path] for path in MODULES if path in sys.modules}
    sys.modules.update(MODULES)
    machine.installed.append(machine.Machine(**settings))
    try:
        yield machine.installed[-1]
        streams.finish_all_work()
    finally:
        streams.discard_all_work()
        machine.installed.pop()
        for path in MODULES:
            sys.modules.pop(path, None)
        sys.modules.update(displaced)


def real_gpu_present():
    """Tell whether the real CuPy has a GPU. Call it outside `stand_in()`."""
    if machine.installed:
        raise RuntimeError("the stand-in hides the real CuPy")
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False
