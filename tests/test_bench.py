"""The CPU benchmarks run, refuse wrong answers, and compute their ratios rightly."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import blocksolve as bs
from bench import problems, robots
from bench.accuracy import WrongAnswerError, int8_product_check, residual_check, solution_check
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
    for row in run["rows"]:
        if row["workload"] in ("bicgstab", "gmres", "cg"):
            assert list(row["figures"]) == ["blocksolve", "float64", "scipy"]
            assert all(f["iterations"] > 0 and f["error"] <= 1e-8 for f in row["figures"].values())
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


@pytest.mark.parametrize("fault", [1e-6, np.nan, np.inf])
def test_one_wrong_entry_fails_the_residual_check(fault):
    A, b = problems.euler((3, 3, 3)), problems.vectors(135)
    check, x = residual_check(A, b), np.linalg.solve(A.toarray(), b)
    assert check(x) < 1e-13
    x[-1] += fault
    with pytest.raises(WrongAnswerError):
        check(x)


def test_the_int8_check_allows_rounding_but_not_a_lost_block():
    A, x = problems.euler((3, 3, 3)), problems.vectors(135)
    check = int8_product_check(A, x)
    assert check(bs.quantize(A) @ x) > 0
    A.data[1] = 0
    with pytest.raises(WrongAnswerError):
        check(A @ x)


def test_the_peers_are_given_our_block_jacobi():
    A, r = problems.block_matrices(tiny=True)["springs"](), problems.vectors(81)
    np.testing.assert_allclose(problems.block_jacobi(A) @ r, bs.jacobi(A).solve(r), atol=1e-14)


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
        for verdict in summary.verdicts(rows, threads=1)
        if verdict["kind"] == "target"
    }
    assert found == {
        ("refactor", "geometric mean"): (1, True),
        ("memory", "geometric mean"): (1, True),
        ("memory", "highest"): (2, False),
    }


def test_the_int8_product_is_judged_on_one_thread_and_its_bytes_on_any():
    rows = [
        _row("product", {"blocksolve": 2, "scipy": 7}) | {"problem": "euler"},
        _row("bytes", {"blocksolve": 3, "float64": 10}) | {"problem": "euler"},
    ]
    one, two = (
        {v["workload"]: (v["value"], v["met"]) for v in summary.verdicts(rows, threads)}
        for threads in (1, 2)
    )
    assert one == {"product": (3.5, True), "bytes": (0.3, False)}
    assert two == {"bytes": (0.3, False)}
