"""The package as a whole: its layers and back ends, what importing it costs, and its docstrings."""

import ast
import doctest
import importlib
from pathlib import Path

import pytest

import blocksolve as bs
from tests.environment import run_python

PACKAGE = Path(bs.__file__).parent
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
}

# From the bottom up. A module imports from its own layer, and from those before it.
LAYERS = [
    {"_cgroups", "_jit", "_locks", "_memory", "_version", "errors"},
    {"analysis"},
    {"backends"},
    {"matrix"},
    {"direct"},
    {"iterative"},
    {"", "__main__", "cli", "io", "mujoco", "petsc"},
]

# The files of a back end that rightly have no twin, by the reason.
WITHOUT_TWIN = {
    "cpu": {
        "vectors, which CUDA has as warps": "simd spans floats block_lanes block_loads strips",
        "threads, which CUDA schedules itself": "threads atomics pieces sweep_order",
        "the seam to Numba and the machine": "arrays frames host",
        "steps that CUDA keeps in its users' files": "pack_tasks pivots",
        "moving numbers across lanes": "gathers moves transposes",
        "fewer instructions for one thread": "unrolled",
    },
    "cuda": {
        "the seam to CuPy": "device driver streams interop replay",
        "compiling and checking a launch": "source signature arguments kernel",
        "structs for tables that Numba takes as they are": "block_rows rows",
        "steps that a team of threads shares": "common team invert levels triangles",
    },
}


def layer_of(module):
    part = f"{module}.".split(".")[1]
    return next(level for level, names in enumerate(LAYERS) if part in names)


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


def test_imports_point_down_the_layers():
    upward = [
        (module, imported)
        for module in SOURCES
        for imported in imports_of(module)
        if imported in SOURCES and layer_of(imported) > layer_of(module)
    ]
    assert not upward


@pytest.mark.parametrize(("own", "other"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_the_back_ends_mirror_each_other_by_name(own, other):
    """A long job may be cut into parts such as `supernodal_factor`, as suits each back end."""

    def names(backend):
        paths = (PACKAGE / "backends" / backend).rglob("*")
        return {path.stem for path in paths if path.suffix in (".py", ".cu", ".cuh")}

    twins = names(own) & names(other)
    alone = {name for name in names(own) - twins if name.partition("_")[0] not in twins}
    assert alone == set(" ".join(WITHOUT_TWIN[own].values()).split())


def test_only_the_cuda_back_end_imports_cupy():
    users = {module for module in SOURCES if any(i.startswith("cupy") for i in imports_of(module))}
    assert all(module.startswith("blocksolve.backends.cuda.") for module in users), users


def test_a_solve_on_the_cpu_imports_nothing_optional():
    script = """
        import sys
        import blocksolve as bs

        bs.solve([[4.0, 1.0], [1.0, 3.0]], [1.0, 2.0])
        print(sorted({"cupy", "mujoco", "pymetis"} & set(sys.modules)))
    """
    assert run_python(script) == "[]"


@pytest.mark.parametrize(
    "module", [module for module, path in SOURCES.items() if b">>> " in path.read_bytes()]
)
def test_the_examples_in_docstrings_are_true(module):
    assert not doctest.testmod(importlib.import_module(module)).failed
