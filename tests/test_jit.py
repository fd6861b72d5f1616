"""The cache of compiled kernels on disk is reused, and is never stale."""

import pytest

from tests.environment import run_python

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
def answer(x):
    return scaled(x) + 1
"""
CALL = """
import sys

sys.dont_write_bytecode = True
sys.path.insert(0, sys.argv[1])
from sample.kernels import answer

print(answer(10), "cached" if answer.stats.cache_hits else "compiled")
"""


@pytest.fixture
def package(tmp_path):
    folder = tmp_path / "sample"
    folder.mkdir()
    (folder / "__init__.py").touch()
    (folder / "steps.py").write_text(STEPS.format(factor=2))
    (folder / "kernels.py").write_text(KERNELS)
    return folder


def call(package, **variables):
    return run_python(CALL, package.parent, NUMBA_CACHE_DIR="", **variables)


def test_an_edit_to_an_inlined_step_compiles_the_kernel_again(package):
    assert call(package) == "21 compiled"
    assert call(package) == "21 cached"
    (package / "steps.py").write_text(STEPS.format(factor=3))
    assert call(package) == "31 compiled"
    assert len(list(package.rglob("*.nbc"))) == 1


def test_a_truncated_file_is_compiled_again(package):
    call(package)
    (path,) = package.rglob("*.nbc")
    path.write_bytes(path.read_bytes()[:-100])
    assert call(package) == "21 compiled"


def test_bounds_checks_do_not_reuse_unchecked_code(package):
    call(package, NUMBA_BOUNDSCHECK="0")
    assert call(package, NUMBA_BOUNDSCHECK="1") == "21 compiled"


def test_an_edit_to_a_protocols_constants_compiles_the_kernel_again(package):
    call(package)
    (package.parent / "protocol.py").write_text("LIMIT = 2")
    assert call(package) == "21 compiled"
