"""The suite's options, and the file to which it appends one line of JSON for each result."""

import json
import time
from collections.abc import Callable
from typing import Any

import pytest

from bench import machine, problems


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--tiny", action="store_true", help="use sizes that only show that it runs")
    parser.addoption("--all-peers", action="store_true", help="show the uncounted peers too")
    parser.addoption("--rows", help="the file for the results")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Run a sparse workload on each matrix, with all of one matrix's workloads together."""
    if "A" in metafunc.fixturenames:
        names = list(_matrices(metafunc.config))
        metafunc.parametrize("A", names, indirect=True, scope="module")


@pytest.fixture(scope="module")
def A(request: pytest.FixtureRequest) -> Any:
    return _matrices(request.config)[request.param]()


@pytest.fixture
def worlds(pytestconfig: pytest.Config) -> int:
    return 9 if pytestconfig.option.tiny else 4096


@pytest.fixture
def record(request: pytest.FixtureRequest) -> Callable[..., None]:
    """Keep the figures of one workload on this test's problem, and the problem's sizes."""
    start, foreign = time.monotonic(), machine.foreign_seconds()

    def append(workload: str, figures: dict[str, Any], **sizes: int) -> None:
        params = request.node.callspec.params
        problem = params.get("A") or params["problem"]
        # The system counts in ticks, which would swamp a shorter span.
        load = (machine.foreign_seconds() - foreign) / max(time.monotonic() - start, 0.5)
        row = {"workload": workload, "problem": str(problem), "sizes": sizes, "figures": figures}
        if request.config.option.rows:
            with open(request.config.option.rows, "a") as rows:
                print(json.dumps(row | {"foreign_load": load}), file=rows)

    return append


def _matrices(config: pytest.Config) -> dict[str, Callable[[], Any]]:
    tiny = config.option.tiny
    return problems.meshes(tiny) | ({} if tiny else problems.corpus_matrices())
