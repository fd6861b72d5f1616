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

if numba.config.DISABLE_JIT:
    raise ImportError(
        "blocksolve cannot run with NUMBA_DISABLE_JIT set: its kernels use vectors that exist only "
        "in compiled code. Unset it, and debug a function of your own through its py_func"
    )

Function = TypeVar("Function", bound=Callable[..., Any])

# A cast to Numba's index type. Numba compiles a step once more for each constant and each other
# integer type that it is called with.
index = cast(Callable[[Any], int], np.intp)

# No fast-math: it would let LLVM reorder sums and assume that no pivot is NaN.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
# Those of Numba's settings that change the code, and that its own cache overlooks.
_SETTINGS = "BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT"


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


_BARE = {**_OPTIONS, "_nrt": False}
_NATIVE = {**_BARE, "no_cpython_wrapper": True}


def routine(function: Function) -> Function:
    """Compile a function that Python calls, and that may allocate."""
    return _cached(function, numba.njit(function, **_OPTIONS))


def kernel(function: Function, compiler: type[Compiler] = Compiler) -> Function:
    """Compile a function that Python calls. It has no allocator, and counts no references."""
    return _cached(function, numba.njit(function, pipeline_class=compiler, **_BARE))


def task(function: Function) -> Function:
    """Compile a kernel that is called through its address, and never from Python."""
    return _cached(function, numba.njit(function, pipeline_class=Compiler, **_NATIVE))


def step(function: Function, compiler: type[Compiler] = Compiler) -> Function:
    """Compile a named step, which is inlined into the kernels and routines that call it."""
    dispatcher = numba.njit(function, pipeline_class=compiler, forceinline=True, **_NATIVE)
    return cast(Function, dispatcher)


def _cached(function: Function, dispatcher: Any) -> Function:
    assert function.__closure__ is None, "the cache cannot tell closures apart"
    # We compile in each process if no cache folder is writable, for which Numba raises
    # RuntimeError, or if it lacks a private name that `_Cache` relies on.
    with contextlib.suppress(RuntimeError, AttributeError):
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


def _field_names(kind: Any) -> list[Any]:
    """What the name of a tuple's type leaves out. Its class may come from another folder."""
    if not isinstance(kind, tuple | numba.types.BaseTuple):
        return []
    return [getattr(kind, "fields", ()), *map(_field_names, kind)]


class _Cache(FunctionCache):
    """Numba's cache, on files of our own.

    Numba watches only the file that defines a kernel, so an edit to an inlined step would leave
    stale code. Its index also numbers the data files, so two processes that compile different
    signatures at once can overwrite each other's. `_Files` has neither fault.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        if not (hasattr(self, "_cache_file") and hasattr(FunctionCache, "_index_key")):
            raise AttributeError("Numba would pass over our files, and might load stale code")
        source = Path(function.__code__.co_filename)
        self._cache_file = _Files(Path(self.cache_path), self._impl.filename_base, source.parent)

    def _index_key(self, sig: Any, codegen: Any) -> str:
        settings = [getattr(numba.config, name, None) for name in _SETTINGS]
        # Tasks read Python objects, whose heads are larger in a free-threaded build.
        machine = codegen.magic_tuple(), object.__basicsize__
        return repr((sig, _field_names(sig), settings, machine))


class _Files:
    """One file for each compiled signature, replaced atomically.

    It starts with a digest of its sources and of the rest, so that no stale or damaged code is run.
    Nothing is kept if the sources cannot be read, as in a zip file or a frozen program.
    """

    def __init__(self, folder: Path, name: str, sources: Path) -> None:
        self._folder, self._name, self._sources = folder, name, sources

    def _path(self, key: str) -> Path:
        return self._folder / f"{self._name}.{hashlib.sha256(key.encode()).hexdigest()[:20]}.nbc"

    def _seal(self, code: bytes) -> bytes:
        return hashlib.sha256(_stamp(self._sources) + code).digest()

    def load(self, key: str) -> Any:
        with contextlib.suppress(OSError), self._path(key).open("rb") as file:
            seal, code = file.read(hashlib.sha256().digest_size), file.read()
            if seal == self._seal(code):
                return pickle.loads(code)
        return None

    def save(self, key: str, data: Any) -> None:
        code = numba.core.serialize.dumps(data)
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=self._folder) as draft:
            Path(draft, "kernel").write_bytes(self._seal(code) + code)
            os.replace(Path(draft, "kernel"), self._path(key))
