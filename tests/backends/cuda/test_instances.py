"""Every kernel instance that a launcher can ask for is listed, and compiles for real GPUs."""

import importlib
import pkgutil
import re

import pytest

import blocksolve as bs
from blocksolve.analysis.graph.costs import PACKED_ROWS
from blocksolve.backends import cuda
from blocksolve.backends.cuda.direct.packed import dense, squares, tree
from blocksolve.backends.cuda.runtime.kernel import DEFAULT_SHARED_BYTES
from blocksolve.backends.cuda.runtime.signature import KERNEL_DIRECTORY, instance_source
from tests.cuda_host.nvrtc import ARCHITECTURES, TUNED_ARCHITECTURE, compile_instances
from tests.environment import THOROUGH
from tests.problems import make_problem


def listed_instances():
    listed = {}
    for found in pkgutil.walk_packages(cuda.__path__, f"{cuda.__name__}."):
        for file, names in getattr(importlib.import_module(found.name), "INSTANCES", {}).items():
            listed.setdefault(file, set()).update(names)
    return listed


def kernels_in(path):
    code = re.sub(r"//.*", "", path.read_text(encoding="utf-8"))
    code = re.sub(r"__launch_bounds__\s*\((?:[^()]|\([^()]*\))*\)", "", code)
    names = re.findall(r"__global__\s+void\s+(\w+)", code)
    assert len(names) == code.count("__global__")
    return set(names)


SOURCES = sorted([*KERNEL_DIRECTORY.rglob("*.cu"), *KERNEL_DIRECTORY.rglob("*.cuh")])
LISTED = listed_instances()
INSTANCES = sorted((file, name) for file, names in LISTED.items() for name in names)


def test_every_kernel_has_a_listed_instance():
    defined = set().union(*map(kernels_in, SOURCES))
    assert defined == {name.partition("<")[0] for _, name in INSTANCES}


def test_the_launchers_ask_only_for_listed_instances(machine, dtype):
    problem = make_problem("mixed", dtype)
    A = problem.matrix.to("cuda")
    for assume_a in "pos", "sym", "gen":
        bs.factor(2 * A, assume_a=assume_a, errors="status", refine=0).solve(A @ problem.rhs())
    assert {launch.instance for launch in machine.launches} <= {name for _, name in INSTANCES}


def sampled(file, reverse):
    """The last instance of each kernel. In reverse that is a double one, and else a float one."""
    names = sorted(LISTED[file], reverse=reverse)
    return names if THOROUGH else sorted({name.partition("<")[0]: name for name in names}.values())


@pytest.mark.parametrize("file", sorted(LISTED))
def test_the_instances_compile_and_do_not_spill(file):
    reports = compile_instances(file, sampled(file, reverse=False), [TUNED_ARCHITECTURE])
    assert {report.spill_bytes for report in reports} == {0}


@pytest.mark.parametrize("file", sorted(LISTED))
def test_the_instances_compile_for_the_oldest_and_the_newest_cards(file):
    others = sorted({*ARCHITECTURES} - {TUNED_ARCHITECTURE})
    reports = compile_instances(file, sampled(file, reverse=True), others)
    assert all(report.shared_bytes <= DEFAULT_SHARED_BYTES for report in reports)
    # These launchers hand out the rest of a card's shared memory themselves.
    kept = dict.fromkeys(tree.INSTANCES, tree.STATIC_BYTES) | dict.fromkeys(squares.INSTANCES, 0)
    assert file not in kept or all(report.shared_bytes <= kept[file] for report in reports)


SHARED_CONSTANTS = {
    "protocols.direct": "GRAM_COLUMNS MIRROR_EPSILONS NO_FAILURE NEWS_SHIFT PROVEN_GROWTH "
    "DOMINANT_SHARE NULL_EPSILONS NULL_EPSILONS_PER_ROW",
    "protocols.refining": "CONVERGED_EPSILONS ACCURATE_EPSILONS STALLED NORMS "
    "ROW_EPSILONS WEAK_DIAGONAL SETTLED",
    "protocols.iterative": "LARGEST_NORMALIZER PENALTY_RATIO SINGULAR_EPSILONS EXPONENT_RANGE "
    "LARGEST_QUANTIZED_BLOCK SAMPLED_ROWS BALANCING_ROUNDS UNIT_RANGE DIAGONAL_DISCOUNT",
    "protocols.assembly": "SEMIDEFINITE_EPSILONS SWEEPS_PER_ROW",
    "cuda.assembly.sums": "TILE TILE_THREADS",
    "cuda.contacts.islands": "WORLD_THREADS ISLAND_THREADS GROUP_ROWS",
    "cuda.contacts.products": "ROW_THREADS SPAN_COLUMNS SPAN_WARPS",
    "cuda.direct.packed.dense": "DENSE_THREADS",
    "cuda.iterative.krylov": "PASS_THREADS",
    "cuda.quantized.quantize": "SCALING_THREADS",
    "cuda.quantized.product": "PRODUCT_WARPS",
    "cuda.direct.schur": "GRAM_WARPS",
    "cuda.direct.supernodal.tables": "SIDE TILE_ROWS SLICE_COLUMNS SUBTREE_COLUMNS",
    "cuda.iterative.sweeps": "LEVEL_THREADS",
    "cuda.direct.packed.squares": "SQUARE_THREADS",
    "cuda.direct.packed.tree": "TREE_THREADS",
    "cuda.direct.packed.unrolled": "UNROLLED_THREADS",
    "cuda.runtime.launch": "WARP THREADS",
}


@pytest.mark.parametrize("path", SHARED_CONSTANTS)
def test_a_constant_is_the_same_in_both_languages(path):
    code = "".join(file.read_text(encoding="utf-8") for file in SOURCES)
    module = importlib.import_module(f"blocksolve.backends.{path}")
    for name in SHARED_CONSTANTS[path].split():
        found = re.findall(rf"constexpr \w+ {name} = ([\d.]+);", code)
        assert {*map(float, found)} == {getattr(module, name)}, name


def test_the_dense_classes_reach_the_largest_packed_block():
    capacities = [side * tiles for side, tiles in dense.CLASSES]
    assert capacities == sorted(capacities)
    assert capacities[-1] >= PACKED_ROWS


def test_what_is_compiled_can_be_written_in_any_locale():
    for file, names in listed_instances().items():
        assert instance_source(file, min(names))[0].isascii()
