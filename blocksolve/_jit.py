"""How blocksolve compiles with Numba, and how compiled code is kept on disk."""

import contextlib
import functools
import hashlib
import os
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase, DefaultPassBuilder

Function = TypeVar("Function", bound=Callable[..., Any])

# A cast to Numba's index type. Numba compiles a step once more for each constant and each other
# integer type that it is called with.
index = cast(Callable[[Any], int], np.intp)

# No fast-math: it would let LLVM reorder sums and assume that no pivot is NaN.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


class Library(JITCodeLibrary):
    """Numba optimises each function alone and then its module twice. The first gains nothing."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = str(self.codegen.target_data)


class Compiler(CompilerBase):
    library_class = Library

    def define_pipelines(self) -> list[Any]:
        self.state.library = self.library_class(self.state.targetctx.codegen(), "blocksolve")
        self.state.library.enable_object_caching()
        return [DefaultPassBuilder.define_nopython_pipeline(self.state)]


_BARE = {**_OPTIONS, "_nrt": False, "pipeline_class": Compiler}


def routine(function: Function) -> Function:
    """Compile a function that Python calls, and that may allocate."""
    return _cached(function, numba.njit(function, **_OPTIONS))


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It has no allocator, and counts no references."""
    return _cached(function, numba.njit(function, **_BARE))


def task(function: Function) -> Function:
    """Compile a kernel that is called through its address, and never from Python."""
    return _cached(function, numba.njit(function, no_cpython_wrapper=True, **_BARE))


def step(function: Function) -> Function:
    """Compile a named step, which is inlined into the kernels and routines that call it."""
    return cast(Function, numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_BARE))


def _cached(function: Function, dispatcher: Any) -> Function:
    # With no writable cache folder Numba raises RuntimeError; we then compile in each process.
    with contextlib.suppress(RuntimeError):
        dispatcher._cache = _Cache(function)
    return cast(Function, dispatcher)


@functools.cache
def _stamp(folder: Path) -> bytes:
    """A digest of all that a kernel in `folder` can have inlined, and of the compiler."""
    digest = hashlib.sha256(f"{numba.__version__} {llvmlite.__version__}".encode())
    constants = folder.parent.glob("*protocol.py")  # Numba freezes those that a kernel names
    for path in [Path(__file__), *sorted(folder.glob("*.py")), *sorted(constants)]:
        digest.update(path.read_bytes())
    return digest.digest()


class _Cache(FunctionCache):
    """Numba's cache, on files of our own.

    Numba watches only the file that defines a kernel, so an edit to an inlined step would leave
    stale code. Its index also numbers the data files, so two processes that compile different
    signatures at once can overwrite each other's. `_Files` has neither fault.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        source = Path(function.__code__.co_filename)
        self._cache_file = _Files(Path(self.cache_path), self._impl.filename_base, source.parent)

    def _index_key(self, sig: Any, codegen: Any) -> str:
        closure = [cell.cell_contents.py_func for cell in self._py_func.__closure__ or ()]
        steps = [f"{inner.__module__}.{inner.__qualname__}" for inner in closure]
        return repr((sig, steps, codegen.magic_tuple(), numba.config.BOUNDSCHECK))


class _Files:
    """One file for each compiled signature, stamped with its sources and replaced atomically."""

    def __init__(self, folder: Path, name: str, sources: Path) -> None:
        self._folder, self._name, self._sources = folder, name, sources

    def _path(self, key: str) -> Path:
        return self._folder / f"{self._name}.{hashlib.sha256(key.encode()).hexdigest()[:20]}.nbc"

    def load(self, key: str) -> Any:
        stamp = _stamp(self._sources)
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            content = self._path(key).read_bytes()
            if content.startswith(stamp):
                return pickle.loads(content[len(stamp) :])
        return None

    def save(self, key: str, data: Any) -> None:
        content = _stamp(self._sources) + numba.core.serialize.dumps(data)
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=self._folder) as draft:
            Path(draft, "kernel").write_bytes(content)
            os.replace(Path(draft, "kernel"), self._path(key))
