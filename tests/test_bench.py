"""The CPU benchmarks run, refuse wrong answers, and compute their ratios rightly."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from bench import problems, robots
from bench.accuracy import WrongAnswerError, solution_check
from bench.cpu import memory, summary

ROOT = Path(__file__).parents[1]


def test_the_tiny_suite_runs_every_workload_beside_the_installed_peers(tmp_path):
    pytest.importorskip("pytest_benchmark")
    path = tmp_path / "report.json"
    command = [sys.executable, "-m", "bench", "--tiny", "--all-peers", "--threads", "2"]
    command += ["-k", "not memory or solid", "--json", str(path)]
    environment = {name: value for name, value in os.environ.items() if name != "BLOCKSOLVE_CORPUS"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    report = json.loads(path.read_text())
    (run,) = report["runs"]
    workloads = set(summary.TITLES) - (set() if memory.measurable() else {"memory"})
    assert {row["workload"] for row in run["rows"]} == workloads
    ran = {name for row in run["rows"] for name in row["figures"]}
    assert {"blocksolve", "numpy", "superlu"} <= ran
    for peer, module in [("mujoco", "mujoco"), ("cholmod", "sksparse"), ("pardiso", "pypardiso")]:
        assert (peer in ran) == (peer not in report["missing"]) == bool(find_spec(module))
    assert not run["verdicts"]
    assert "rehearsal" in done.stdout


def _systems():
    M, mesh = robots.random_inertia([-1, 0, 0, 2], 3), problems.springs(3, 3)
    stack, b, columns = M.dense(), problems.vectors(3, 4), problems.vectors(27, 2)
    x = np.linalg.solve(stack, b[..., None])[..., 0]
    return [(M, b, x), (stack, b, x), (mesh, columns, np.linalg.solve(mesh.toarray(), columns))]


@pytest.mark.parametrize(("A", "b", "x"), _systems(), ids=["inertia", "stack", "sparse"])
@pytest.mark.parametrize("fault", [1e-9, np.nan, np.inf])
def test_one_wrong_entry_fails_the_check(A, b, x, fault):
    check = solution_check(A, b)
    assert check(x) < 10 * np.finfo(float).eps
    wrong = x.copy()
    wrong[-1, -1] += fault
    with pytest.raises(WrongAnswerError):
        check(wrong)


def test_the_humanoid_has_the_same_pattern_with_and_without_mujoco():
    pytest.importorskip("mujoco")
    real, made_up = robots.humanoids(1), robots.random_inertia(robots.humanoid_parents(), 1)
    assert real.n == 27
    np.testing.assert_array_equal(real.indptr, made_up.indptr)
    np.testing.assert_array_equal(real.indices, made_up.indices)


def _row(workload, values):
    figures = {name: {"value": v, "counted": name != "qdldl"} for name, v in values.items()}
    return {"workload": workload, "problem": "mesh", "figures": figures}


def test_ratios_take_the_best_way_of_each_counted_peer():
    times = {"blocksolve": 2, "cholmod": 8, "cholmod-blas": 6, "pardiso": 4, "qdldl": 1}
    assert summary.ratios(_row("refactor", times)) == {"cholmod": 3, "pardiso": 2, "fastest": 2}


def test_a_target_is_a_floor_for_speed_and_a_ceiling_for_memory():
    rows = [
        _row(workload, {"blocksolve": ours, "cholmod": 4})
        for workload in ("refactor", "memory")
        for ours in (2, 8)
    ]
    found = {
        (verdict["workload"], verdict["statistic"]): (round(verdict["value"], 9), verdict["met"])
        for verdict in summary.verdicts(rows)
        if verdict["kind"] == "target"
    }
    assert found == {
        ("refactor", "geometric mean"): (1, True),
        ("memory", "geometric mean"): (1, True),
        ("memory", "highest"): (2, False),
    }
