"""The package as a whole: its layers and back ends, what importing it costs, and its docstrings."""

import ast
import doctest
import graphlib
import importlib
import re
from pathlib import Path

import pytest

import blocksolve as bs
from tests.environment import run_python

PACKAGE = Path(bs.__file__).parent
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
}

# For each folder, what it holds from the bottom up. A module imports only from its own line, and
# from the lines before it.
LAYERS = {
    "": [
        "_runtime _version errors",
        "analysis",
        "backends",
        "matrix",
        "direct",
        "gradients preconditioners",
        "iterative",
        "__init__ __main__ cli io jax mujoco petsc torch",
    ],
    "analysis": [
        "__init__ jit indexing pattern",
        "storage",
        "assembly graph",
        "ordering",
        "symbolic",
    ],
    "backends": ["memo workspaces", "protocols", "cpu", "cuda", "__init__"],
    "backends.cpu": [
        "host",
        "llvm",
        "runtime",
        "direct quantized",
        "contacts iterative",
        "assembly multigrid",
        "__init__",
    ],
    "backends.cuda": [
        "runtime",
        "direct quantized",
        "contacts iterative",
        "assembly multigrid",
        "__init__",
    ],
    "direct": [
        "__init__ cache options plan",
        "arguments inverse verdicts",
        "kinds",
        "schur workspace",
        "diagnosis native",
        "factor",
        "contacts",
        "api",
    ],
}

# Named tuples' methods, and the hooks of Numba, pymetis and PyTorch.
OTHER_LIBRARIES = {"_asdict", "_fields", "_make", "_replace", "_cache", "_getvalue"}
OTHER_LIBRARIES |= {"_get_return_status", "_internal", "_tm", "_functorch"}


def level_in(folder, module):
    """None if the module is not in this folder."""
    path = SOURCES[module].relative_to(PACKAGE).with_suffix("").parts
    depth = len(folder.split(".")) if folder else 0
    if ".".join(path[:depth]) != folder:
        return None
    (level,) = (k for k, names in enumerate(LAYERS[folder]) if path[depth] in names.split())
    return level


def imports_of(module):
    """Every module that this one imports, at its top or inside a function."""
    for node in ast.walk(ast.parse(SOURCES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in SOURCES else node.module


IMPORTS = {module: {*imports_of(module)} & {*SOURCES} for module in SOURCES}


@pytest.mark.parametrize("folder", LAYERS)
def test_imports_point_down_the_layers(folder):
    level = {module: level_in(folder, module) for module in SOURCES}
    pairs = [(module, imported) for module in SOURCES for imported in IMPORTS[module]]
    inside = [pair for pair in pairs if None not in map(level.get, pair)]
    assert inside
    assert [(a, b) for a, b in inside if level[b] > level[a]] == []


def test_there_is_no_import_circle():
    assert {*graphlib.TopologicalSorter(IMPORTS).static_order()} == {*SOURCES}


def test_no_module_reads_the_private_members_of_another():
    """An object's own class may, and so may whatever stands in the same file."""
    foreign = []
    for module, path in SOURCES.items():
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        uses = [node for node in nodes if isinstance(node, ast.Attribute)]
        own = {use.attr for use in uses if ast.unparse(use.value) in ("self", "cls", "super()")}
        own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        private = {use.attr for use in uses if re.match("_[a-z]", use.attr)}
        foreign += [(module, name) for name in private - own - OTHER_LIBRARIES]
    assert foreign == []


def test_the_back_ends_have_the_same_folders():
    def folders(backend):
        home = PACKAGE / "backends" / backend
        return {path.parent.relative_to(home).as_posix() for path in home.rglob("*.py")}

    assert folders("cpu") == folders("cuda") | {"llvm"}


def test_only_the_cuda_back_end_imports_cupy():
    users = {module for module in SOURCES if any(i.startswith("cupy") for i in imports_of(module))}
    assert all(module.startswith("blocksolve.backends.cuda.") for module in users), users


def test_a_solve_on_the_cpu_imports_nothing_optional():
    script = """
        import sys
        import blocksolve as bs

        bs.solve([[4.0, 1.0], [1.0, 3.0]], [1.0, 2.0])
        print(sorted({"cupy", "jax", "mujoco", "pymetis", "torch"} & set(sys.modules)))
    """
    assert run_python(script) == "[]"


@pytest.mark.parametrize(
    "module", [module for module, path in SOURCES.items() if b">>> " in path.read_bytes()]
)
def test_the_examples_in_docstrings_are_true(module):
    assert not doctest.testmod(importlib.import_module(module)).failed
