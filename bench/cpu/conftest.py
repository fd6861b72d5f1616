"""The suite's options, and the file to which it appends one line of JSON for each result."""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import scipy.sparse as sp

from bench import machine, problems
from bench.cpu import ceilings
from bench.cpu import race as racing
from bench.sizes import MODES, Sizes


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.addoption
    add("--mode", choices=list(MODES), default="full", help="the sizes of the problems")
    add("--tiny", action="store_const", dest="mode", const="tiny", help="short for --mode=tiny")
    add("--scale", action="store_true", help="run the scale study in place of the races")
    add("--all-peers", action="store_true", help="run the slow peers however long they take")
    add("--brief", action="store_true", help="leave out what is measured at one thread count only")
    add("--rows", help="the file for the results")
    add("--problems", type=Path, help="a folder that keeps the matrices from one run to the next")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Run a sparse workload on each matrix, with all of one matrix's workloads together."""
    sizes = MODES[metafunc.config.option.mode]
    if "A" in metafunc.fixturenames:
        metafunc.parametrize("A", list(sizes.meshes()), indirect=True, scope="module")
    for family in {"nonsymmetric", "indefinite"}.intersection(metafunc.fixturenames):
        metafunc.parametrize(family, list(getattr(sizes, family)()))
    if "large" in metafunc.fixturenames:
        metafunc.parametrize("large", list(sizes.large_meshes()), indirect=True, scope="module")
    if "robot" in metafunc.fixturenames:
        paths = problems.corpus_files("mujoco") if sizes.corpus else []
        names = [f"corpus-{path.stem}" for path in paths] or ["humanoid"]
        metafunc.parametrize("robot", paths or [None], ids=names)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    items[:] = [
        item
        for item in items
        if (item.path.name == "test_scale.py") == config.option.scale
        and not (config.option.brief and item.get_closest_marker("once"))
    ]


@pytest.fixture(scope="session")
def sizes(pytestconfig: pytest.Config) -> Sizes:
    return MODES[pytestconfig.option.mode]


@pytest.fixture(scope="session")
def stored(pytestconfig: pytest.Config, tmp_path_factory: Any, sizes: Sizes) -> Callable[..., Path]:
    """Give the file of a named matrix, which is built only the first time."""
    folder = pytestconfig.option.problems or tmp_path_factory.mktemp("problems")

    def path_of(name: str) -> Path:
        path = folder / f"{pytestconfig.option.mode}-{name}.npz"
        if not path.exists():
            builders = sizes.meshes() | sizes.block_matrices()
            builders |= sizes.nonsymmetric() | sizes.indefinite()
            sp.save_npz(path, builders[name](), compressed=False)
        return path

    return path_of


@pytest.fixture(scope="module")
def A(request: pytest.FixtureRequest, stored: Callable[..., Path]) -> sp.csr_array:
    return sp.load_npz(stored(request.param))


@pytest.fixture
def name(request: pytest.FixtureRequest) -> str:
    """The name of this test's problem."""
    params = request.node.callspec.params
    return params.get("A") or params.get("problem") or request.node.callspec.id


@pytest.fixture
def race(benchmark: Any, sizes: Sizes) -> Callable[..., dict[str, Any]]:
    return partial(racing.race, benchmark, seconds=sizes.race_seconds)


def _ceilings_scope(fixture_name: str, config: pytest.Config) -> Any:
    return "module" if config.option.mode == "full" else "session"


@pytest.fixture(scope=_ceilings_scope)
def machine_ceilings(pytestconfig: pytest.Config) -> dict[str, float]:
    """A full run measures them for each family and keeps the best, in case of a slow spell."""
    return ceilings.measure(thorough=pytestconfig.option.mode == "full")


@pytest.fixture
def record(
    pytestconfig: pytest.Config, name: str, machine_ceilings: dict[str, float]
) -> Callable[..., None]:
    """Keep the figures of one workload on this test's problem, with its work and its sizes."""
    start, foreign = time.monotonic(), machine.foreign_seconds()

    def append(
        workload: str, figures: dict[str, Any], work: ceilings.Work | None = None, **sizes: Any
    ) -> None:
        # The system counts in ticks, which would swamp a shorter span.
        load = (machine.foreign_seconds() - foreign) / max(time.monotonic() - start, 0.5)
        row = {"workload": workload, "problem": name, "sizes": sizes, "figures": figures}
        row |= {"work": work and work._asdict(), "ceilings": machine_ceilings, "foreign_load": load}
        if pytestconfig.option.rows:
            with open(pytestconfig.option.rows, "a") as rows:
                print(json.dumps(row), file=rows)

    return append
