"""Every kernel instance that a launcher can ask for is listed, and compiles for real GPUs."""

import importlib
import pkgutil
import re

import pytest

import blocksolve as bs
from blocksolve.analysis.blocks import PACKED_ROWS
from blocksolve.backends import cuda, protocol, refining_protocol
from blocksolve.backends.cuda import dense, schur, tree, work
from blocksolve.backends.cuda.source import KERNEL_DIRECTORY, instance_source
from tests.cuda_host.nvrtc import TUNED_ARCHITECTURE, compile_instances
from tests.problems import make_problem


def listed_instances():
    listed = {}
    for found in pkgutil.iter_modules(cuda.__path__, f"{cuda.__name__}."):
        for file, names in getattr(importlib.import_module(found.name), "INSTANCES", {}).items():
            listed.setdefault(file, set()).update(names)
    return listed


def kernels_in(path):
    code = re.sub(r"//.*", "", path.read_text(encoding="utf-8"))
    code = re.sub(r"__launch_bounds__\s*\((?:[^()]|\([^()]*\))*\)", "", code)
    names = re.findall(r"__global__\s+void\s+(\w+)", code)
    assert len(names) == code.count("__global__")
    return set(names)


LISTED = listed_instances()
INSTANCES = sorted((file, name) for file, names in LISTED.items() for name in names)


def test_every_kernel_has_a_listed_instance():
    defined = set().union(*map(kernels_in, KERNEL_DIRECTORY.iterdir()))
    assert defined == {name.partition("<")[0] for _, name in INSTANCES}


def test_the_launchers_ask_only_for_listed_instances(machine, dtype):
    problem = make_problem("mixed", dtype)
    A = problem.matrix.to("cuda")
    bs.factor(2 * A).solve(A @ problem.rhs())
    assert {launch.instance for launch in machine.launches} <= {name for _, name in INSTANCES}


@pytest.mark.parametrize(("file", "instance"), INSTANCES)
def test_an_instance_compiles_and_does_not_spill(file, instance):
    reports = {report.architecture: report for report in compile_instances(file, [instance])}
    assert reports[TUNED_ARCHITECTURE].spill_bytes == 0


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (protocol, "GRAM_COLUMNS"),
        (protocol, "MIRROR_EPSILONS"),
        (protocol, "NO_FAILURE"),
        (refining_protocol, "CONVERGED_EPSILONS"),
        (refining_protocol, "ACCURATE_EPSILONS"),
        (refining_protocol, "STALLED"),
        (schur, "GRAM_WARPS"),
        (work, "WARP"),
        (dense, "DENSE_THREADS"),
        (tree, "TREE_THREADS"),
    ],
)
def test_a_constant_is_the_same_in_both_languages(module, name):
    code = "".join(instance_source(file, min(LISTED[file]))[0] for file in LISTED)
    assert {*map(float, re.findall(rf"constexpr \w+ {name} = ([\d.]+);", code))} == {
        getattr(module, name)
    }


def test_the_dense_classes_reach_the_largest_packed_block():
    capacities = [side * tiles for side, tiles in dense.CLASSES]
    assert capacities == sorted(capacities)
    assert capacities[-1] >= PACKED_ROWS


def test_what_is_compiled_can_be_written_in_any_locale():
    for file, names in listed_instances().items():
        assert instance_source(file, min(names))[0].isascii()
