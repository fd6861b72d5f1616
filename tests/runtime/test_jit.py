"""The cache of compiled kernels is reused and never stale, and Numba may change beneath us."""

import collections
import gc
import importlib
import os
import resource
import runpy
import shutil
import sys
import time
from pathlib import Path

import numba
import numpy as np
import pytest
from numba.core import caching
from numba.core.codegen import JITCodeLibrary

from blocksolve._runtime import jit as _jit
from blocksolve.analysis import jit
from blocksolve.backends.cpu.runtime import frames

STEPS = """
from blocksolve._runtime.jit import inline
from sample.protocols import limits

@inline
def scaled(x):
    return {factor} * x + limits.OFFSET
"""
KERNELS = """
from blocksolve._runtime.jit import kernel
from sample.cpu.llvm.steps import scaled

@kernel
def answer(pair):
    return scaled(pair.x) + 1
"""
Pair = collections.namedtuple("Pair", "x y")
PAIR = Pair(10, 20)
FILE_SIZE = resource.RLIMIT_FSIZE


@pytest.fixture
def package(tmp_path, monkeypatch):
    folder = tmp_path / "sample"
    files = {
        "cpu/direct/packed/kernels.py": KERNELS,
        "cpu/llvm/steps.py": STEPS.format(factor=2),
        "protocols/limits.py": "from sample._runtime import OFFSET",
        "_runtime/__init__.py": "OFFSET = 0",
        "cpu/llvm/overloads.py": "import numba.extending",
        "cpu/driver.py": "",
        "__init__.py": "import sample.cpu.driver, sample.cpu.llvm.overloads",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    return folder


def call(pair=PAIR, meanwhile=lambda: None):
    """Import the package and call its kernel, as a new process would."""
    _jit._digest.cache_clear()
    try:
        answer = importlib.import_module("sample.cpu.direct.packed.kernels").answer
        meanwhile()
        return answer(pair), "cached" if answer.stats.cache_hits else "compiled"
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
            del sys.modules[name]


@pytest.mark.parametrize(
    ("file", "text", "expected"),
    [
        ("cpu/llvm/steps.py", STEPS.format(factor=3), (31, "compiled")),
        ("_runtime/__init__.py", "OFFSET = 5", (26, "compiled")),
        ("protocols/limits.py", "OFFSET = 7", (28, "compiled")),
        ("cpu/llvm/overloads.py", "", (21, "compiled")),
        ("cpu/driver.py", "UNSEEN = 1", (21, "cached")),
    ],
    ids=["step", "constant", "its importer", "overloads", "unrelated"],
)
def test_an_edit_in_any_folder_compiles_the_kernels_that_it_reaches(package, file, text, expected):
    assert call() == (21, "compiled")
    assert call() == (21, "cached")
    (package / file).write_text(text)
    assert call() == expected
    assert len(list(package.rglob("*.nbc"))) == 1


def test_code_is_not_stamped_with_a_text_that_came_after_its_import(package):
    def edit():
        (steps := package / "cpu/llvm/steps.py").write_text(STEPS.format(factor=3))
        os.utime(steps, (time.time(), time.time()))  # a file system's own clock is coarse

    assert call(meanwhile=edit) == (21, "compiled")
    assert call() == (31, "compiled")


def test_a_task_is_stamped_with_the_frames_that_it_never_imports():
    assert Path(frames.__file__) in _jit._sources("blocksolve.backends.cpu.direct.diagonal")


@pytest.mark.parametrize("fate", ["removed", "blocked", "full"])
def test_a_cache_that_fails_after_the_import_costs_only_a_compilation(package, fate):
    folder, limits = package / "cpu/direct/packed/__pycache__", resource.getrlimit(FILE_SIZE)

    def spoil():
        shutil.rmtree(folder)
        if fate == "blocked":  # unlike permissions, this stops root too
            folder.touch()
        if fate == "full":
            resource.setrlimit(FILE_SIZE, (1000, limits[1]))

    try:
        outcome = call(meanwhile=spoil)
    finally:
        resource.setrlimit(FILE_SIZE, limits)
    assert outcome == (21, "compiled")
    assert len(list(folder.glob("*"))) == (fate == "removed")


def test_tables_whose_fields_have_moved_compile_the_kernel_again(package):
    call()
    moved = collections.namedtuple("Pair", "y x")
    assert call(moved(x=10, y=20)) == (21, "compiled")


@pytest.mark.parametrize(
    "damage",
    [
        lambda code: code[:-100],
        lambda code: code[:70],
        lambda code: code.replace(b"answer", b"ANSWER", 1),
        lambda code: code.replace(b"steps.py", b"ste\xffs.py", 1),
    ],
    ids=["truncated", "only a stamp", "altered", "another source"],
)
def test_a_damaged_file_is_compiled_again(package, damage):
    call()
    (path,) = package.rglob("*.nbc")
    path.write_bytes(damage(path.read_bytes()))
    assert call() == (21, "compiled")


@pytest.mark.parametrize("setting", ["BOUNDSCHECK", "LOOP_VECTORIZE"])
def test_code_is_not_reused_under_other_settings(package, monkeypatch, setting):
    call()
    monkeypatch.setattr(numba.config, setting, int(not getattr(numba.config, setting)))
    assert call() == (21, "compiled")


def test_nothing_is_kept_if_the_sources_cannot_be_read(package, monkeypatch):
    monkeypatch.setattr(_jit, "__file__", str(package / "program.zip" / "_jit.py"))
    assert call() == (21, "compiled")
    assert not list(package.rglob("*.nbc"))


def test_a_numba_whose_cache_has_other_private_names_is_reported(package, monkeypatch):
    monkeypatch.delattr(caching.Cache, "_index_key")
    with pytest.warns(RuntimeWarning, match=f"the cache of Numba {numba.__version__}"):
        assert call() == (21, "compiled")
    assert not list(package.rglob("*.nb[ci]"))


def test_a_constant_index_still_counts_from_the_end():
    @numba.njit(pipeline_class=jit._Compiler)
    def ends(array, k):
        array[-2] = array[k]
        return array[-1]

    array = np.arange(10)
    assert ends(array[5:], 0) == 9
    assert array.tolist() == [0, 1, 2, 3, 4, 5, 6, 7, 5, 9]


def test_disabling_the_compiler_is_refused(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    with pytest.raises(ImportError, match=r"NUMBA_DISABLE_JIT.*Unset it"):
        runpy.run_path(_jit.__file__)


def test_another_layout_of_arrays_is_refused(monkeypatch):
    monkeypatch.setattr(frames, "DATA_OFFSET", frames.DATA_OFFSET + 8)
    with pytest.raises(ImportError, match=r"how NumPy .* lays out arrays"):
        frames._require_known_layout()


def test_a_task_without_an_address_is_never_called(monkeypatch):
    @numba.njit
    def idle(worker, workers, job, work):
        pass

    frame = frames.Frame(Pair(1, 2))
    idle.compile((numba.intp, numba.intp, *[frames._FrameType(frame.content)] * 2))
    monkeypatch.setattr(JITCodeLibrary, "get_pointer_to_function", lambda *_: 0)
    with pytest.raises(RuntimeError, match="no address for the kernel idle"):
        frames.task_address(idle, frame, frame)


@pytest.mark.parametrize("collects", [True, False])
def test_the_garbage_collector_is_left_as_it_was_even_by_a_failed_compilation(collects):
    def bad(x):
        return x.missing

    (gc.enable if collects else gc.disable)()
    try:
        with pytest.raises(numba.TypingError):
            numba.njit(bad, pipeline_class=_jit.Compiler)(1)
        assert gc.isenabled() == collects
    finally:
        gc.enable()
