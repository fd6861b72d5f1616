"""The cache of compiled kernels is reused and never stale, and Numba may change beneath us."""

import ast
import collections
import importlib
import runpy
import sys

import numba
import numpy as np
import pytest
from numba.core import caching
from numba.core.codegen import JITCodeLibrary

from blocksolve import _jit
from blocksolve.analysis import jit
from blocksolve.backends.cpu import frames
from tests.environment import ROOT

STEPS = """
from blocksolve._jit import step

@step
def scaled(x):
    return {factor} * x
"""
KERNELS = """
from blocksolve._jit import kernel
from sample.steps import scaled

@kernel
def answer(pair):
    return scaled(pair.x) + 1
"""
Pair = collections.namedtuple("Pair", "x y")
PAIR = Pair(10, 20)


@pytest.fixture
def package(tmp_path, monkeypatch):
    folder = tmp_path / "sample"
    folder.mkdir()
    (folder / "__init__.py").touch()
    (folder / "steps.py").write_text(STEPS.format(factor=2))
    (folder / "kernels.py").write_text(KERNELS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    return folder


def call(pair=PAIR):
    """Import the package and call its kernel, as a new process would."""
    _jit._stamp.cache_clear()
    try:
        answer = importlib.import_module("sample.kernels").answer
        return answer(pair), "cached" if answer.stats.cache_hits else "compiled"
    finally:
        for name in ("sample", "sample.steps", "sample.kernels"):
            sys.modules.pop(name, None)


def test_an_edit_to_an_inlined_step_compiles_the_kernel_again(package):
    assert call() == (21, "compiled")
    assert call() == (21, "cached")
    (package / "steps.py").write_text(STEPS.format(factor=3))
    assert call() == (31, "compiled")
    assert len(list(package.rglob("*.nbc"))) == 1


def test_an_edit_to_a_protocols_constants_compiles_the_kernel_again(package):
    call()
    (package.parent / "protocol.py").write_text("LIMIT = 2")
    assert call() == (21, "compiled")


def test_tables_whose_fields_have_moved_compile_the_kernel_again(package):
    call()
    moved = collections.namedtuple("Pair", "y x")
    assert call(moved(x=10, y=20)) == (21, "compiled")


@pytest.mark.parametrize(
    "damage",
    [lambda code: code[:-100], lambda code: code.replace(b"answer", b"ANSWER", 1)],
    ids=["truncated", "altered"],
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
    call()
    monkeypatch.setattr(_jit, "__file__", str(package / "program.zip" / "_jit.py"))
    assert call() == (21, "compiled")


def test_nothing_is_kept_if_numbas_cache_has_other_private_names(package, monkeypatch):
    monkeypatch.delattr(caching.Cache, "_index_key")
    assert call() == (21, "compiled")
    assert not list(package.rglob("*.nb[ci]"))


@pytest.mark.parametrize("folder", ["analysis", "backends/cpu"])
def test_kernels_name_only_steps_and_constants_that_their_stamp_covers(folder):
    """Numba freezes the globals that a kernel names. Tables' fields are part of the key."""
    package = f"blocksolve.{folder.replace('/', '.')}"
    decorators = {"kernel", "routine", "step", "task"}
    for path in (ROOT / "blocksolve" / folder).glob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        unstamped = {
            alias.asname or alias.name
            for node in nodes
            if isinstance(node, ast.ImportFrom) and node.module.startswith("blocksolve")
            if not (node.module.startswith(package) or node.module.endswith(("protocol", "_jit")))
            for alias in node.names
        }
        for node in nodes:
            if decorators & set(map(ast.unparse, getattr(node, "decorator_list", ()))):
                inside = [part for statement in node.body for part in ast.walk(statement)]
                named = {part.id for part in inside if isinstance(part, ast.Name)}
                assert not named & unstamped, f"{node.name} in {path.name}"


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
    monkeypatch.setattr(frames, "_DATA_OFFSET", frames._DATA_OFFSET + 8)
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
