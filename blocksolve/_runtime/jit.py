"""How blocksolve compiles with Numba, and how compiled code is kept on disk."""

import ast
import contextlib
import functools
import gc
import hashlib
import os
import pickle
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.typed_passes import NativeLowering

from blocksolve._runtime.lowering import Lowering

if numba.config.DISABLE_JIT:
    raise ImportError(
        "blocksolve cannot run with NUMBA_DISABLE_JIT set: its kernels use vectors that exist only "
        "in compiled code. Unset it, and debug a function of your own through its py_func"
    )

Function = TypeVar("Function", bound=Callable[..., Any])

# A cast to Numba's index type. Numba compiles an inline once more for each constant and each other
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
    lowering: type[NativeLowering] = Lowering

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        """The garbage collector waits. It would walk the compiler's objects again and again."""
        collects = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if collects:
                gc.enable()

    def define_pipelines(self) -> list[Any]:
        self.state.library = self.library_class(self.state.targetctx.codegen(), "blocksolve")
        self.state.library.enable_object_caching()
        manager = DefaultPassBuilder.define_nopython_pipeline(self.state)
        place = [kind for kind, _ in manager.passes].index(NativeLowering)
        manager.passes[place] = self.lowering, "native lowering"
        manager.finalize()
        return [manager]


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


def inline(function: Function, compiler: type[Compiler] = Compiler) -> Function:
    """Compile a function that is inlined into the kernels and routines that call it."""
    dispatcher = numba.njit(function, pipeline_class=compiler, forceinline=True, **_NATIVE)
    return cast(Function, dispatcher)


def _cached(function: Function, dispatcher: Any) -> Function:
    assert function.__closure__ is None, "the cache cannot tell closures apart"
    try:
        dispatcher._cache = _Cache(function, dispatcher)
    except RuntimeError:  # no cache folder is writable, so we compile in each process
        pass
    except AttributeError:
        warnings.warn(
            f"blocksolve does not know the cache of Numba {numba.__version__}, so every process "
            "compiles its kernels anew; install the Numba that `pip check` asks for",
            RuntimeWarning,
            stacklevel=1,  # one place, so that it is shown once
        )
    return cast(Function, dispatcher)


def _sources(module: str) -> list[Path]:
    """Every file whose code a kernel of this module can inline, or whose constants it can freeze.

    They are all that the module imports, directly or not, and all in its layer that extends Numba:
    a kernel uses the types and overloads of those without naming them.
    """
    packages = {name.partition(".")[0] for name in (__name__, module)}
    files = {
        name: Path(file).with_suffix(".py")
        for name, loaded in sys.modules.copy().items()
        if name.partition(".")[0] in packages and (file := getattr(loaded, "__file__", None))
    }
    if module not in files:
        raise FileNotFoundError(module)
    texts = {name: file.read_bytes() for name, file in files.items()}
    layer = (name for name in files if name.split(".")[:2] == module.split(".")[:2])
    reached = [module, *(name for name in layer if b"numba.extending" in texts[name])]
    for importer in reached:
        for source, name in _imports(texts[importer]):
            imported = f"{source}.{name}" if f"{source}.{name}" in files else source
            if imported in files and imported not in reached:
                reached.append(imported)
    return sorted({Path(__file__), *(files[name] for name in reached)})


@functools.cache
def _imports(text: bytes) -> list[tuple[str, str]]:
    """Each module that a file imports, with each name that it takes from it. None is relative."""
    found = []
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            found += [(alias.name, "") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            found += [(node.module or "", alias.name) for alias in node.names]
    return found


@functools.cache
def _digest(folder: str, name: bytes) -> bytes:
    with open(os.path.join(folder, os.fsdecode(name)), "rb") as file:
        return hashlib.sha256(file.read()).digest()


def _field_names(kind: Any) -> list[Any]:
    """What the name of a tuple's type leaves out. Its class may come from another folder."""
    if not isinstance(kind, tuple | numba.types.BaseTuple):
        return []
    return [getattr(kind, "fields", ()), *map(_field_names, kind)]


class _Cache(FunctionCache):
    """Numba's cache, on files of our own.

    Numba watches only the file that defines a kernel, so an edit to an inline would leave
    stale code. Its index also numbers the data files, so two processes that compile different
    signatures at once can overwrite each other's. `_Files` has neither fault.
    """

    def __init__(self, function: Callable[..., Any], dispatcher: Any) -> None:
        super().__init__(function)
        hooks = (dispatcher, "_cache"), (self, "_cache_file"), (FunctionCache, "_index_key")
        if not all(hasattr(*hook) for hook in hooks):
            raise AttributeError("Numba would pass over our files, and might load stale code")
        self._cache_file = _Files(Path(self.cache_path), self._impl.filename_base, function)

    def save_overload(self, sig: Any, data: Any) -> None:
        # The folder may be full or no longer writable, or the sources out of reach.
        with contextlib.suppress(OSError):
            super().save_overload(sig, data)

    def _index_key(self, sig: Any, codegen: Any) -> str:
        settings = [getattr(numba.config, name, None) for name in _SETTINGS]
        # Tasks read Python objects, whose heads are larger in a free-threaded build.
        machine = codegen.magic_tuple(), object.__basicsize__
        return repr((sig, _field_names(sig), settings, machine))


class _Files:
    """One file for each compiled signature, replaced atomically.

    It has a line with its *stamp*, a line with the paths of its sources, and the code. The stamp
    is a digest of the compiler's version, the sources and the code, so that nothing stale or
    damaged is run. Nothing is kept if the sources cannot be read, as in a zip file.
    """

    def __init__(self, folder: Path, name: str, function: Callable[..., Any]) -> None:
        self._folder, self._name, self._module = folder, name, function.__module__
        self._home, self._imported = os.path.dirname(function.__code__.co_filename), time.time()

    def _path(self, key: str) -> Path:
        return self._folder / f"{self._name}.{hashlib.sha256(key.encode()).hexdigest()[:20]}.nbc"

    def _stamp(self, names: bytes, code: bytes) -> bytes:
        compiler = f"{numba.__version__} {llvmlite.__version__}".encode()
        sources = (_digest(self._home, name) for name in names.split(b"\0"))
        return hashlib.sha256(b"".join([compiler, *sources, code])).hexdigest().encode()

    def load(self, key: str) -> Any:
        with contextlib.suppress(OSError, ValueError):
            stamp, names, code = self._path(key).read_bytes().split(b"\n", 2)
            if stamp == self._stamp(names, code):
                return pickle.loads(code)
        return None

    def save(self, key: str, data: Any) -> None:
        sources = _sources(self._module)
        if any(self._imported < path.stat().st_mtime <= time.time() for path in sources):
            return  # edited while we ran, so this is the code of an earlier text
        names = b"\0".join(os.fsencode(os.path.relpath(path, self._home)) for path in sources)
        code = numba.core.serialize.dumps(data)
        with tempfile.TemporaryDirectory(dir=self._folder) as draft:
            Path(draft, "kernel").write_bytes(b"\n".join([self._stamp(names, code), names, code]))
            os.replace(Path(draft, "kernel"), self._path(key))
