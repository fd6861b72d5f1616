"""The CPU benchmarks run, refuse wrong answers, and compute their ratios rightly."""

import contextlib
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import scipy.sparse as sp

import blocksolve as bs
from bench import machine, problems, robots
from bench.accuracy import WrongAnswerError, int8_product_check, residual_check, solution_check
from bench.cpu import apart, memory, petsc_peer, solvers, summary, tables
from bench.cpu.race import MOST_CALLS, Contestant
from bench.cpu.sparse_peers import Splu
from bench.cpu.targets import WORKLOADS

ROOT = Path(__file__).parents[2]


def _bench(*arguments):
    command = [sys.executable, "-m", "bench", *map(str, arguments)]
    environment = {name: value for name, value in os.environ.items() if name != "BLOCKSOLVE_CORPUS"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_quick_suite_runs_every_workload_beside_the_installed_peers(tmp_path):
    """The empty cache aside, whose whole point is to compile for a long time."""
    pytest.importorskip("pytest_benchmark")
    path = tmp_path / "report.json"
    chosen = "not (start_cold or start_warm and mesh or cloth or rows48 or rows81 or oseen"
    chosen += " or poisson2d or poisson3d or large_poisson or amg_or_factor and not beam-2)"
    output = _bench("--quick", "--threads", 2, "-k", chosen, "--json", path)

    report = json.loads(path.read_text())
    (run,) = report["runs"]
    workloads = set(WORKLOADS) - {"start_cold"} - (set() if find_spec("skfem") else {"sym_step"})
    workloads -= set() if memory.measurable() else {"memory", "lu_memory"}
    workloads -= set() if find_spec("mujoco") else {"contacts"}
    workloads -= set() if petsc_peer.installed() else {"ilu0_setup", "ilu0_apply", "amg_solve"}
    workloads -= set() if find_spec("torch") else {"torch_gradient"}
    workloads -= set() if find_spec("jax") else {"jax_gradient", "jax_scan"}
    assert {row["workload"] for row in run["rows"]} == workloads
    ran = {name for row in run["rows"] for name in row["figures"]}
    assert {"blocksolve", "numpy", "superlu", "splu", "pos", "imports"} <= ran
    assert not any("failed" in row["figures"].get("splu", ()) for row in run["rows"])
    for peer, module in [("mujoco", "mujoco"), ("cholmod", "sksparse"), ("pardiso", "pypardiso")]:
        assert (peer in ran) == (peer not in report["missing"]) == bool(find_spec(module))
    assert ("petsc" in ran) == ("petsc" not in report["missing"]) == petsc_peer.installed()
    for row in run["rows"]:
        if row["workload"] in ("bicgstab", "gmres", "cg"):
            assert list(row["figures"])[1] == ("petsc" if "petsc" in ran else "scipy")
            assert all(f["iterations"] > 0 and f["error"] <= 1e-8 for f in row["figures"].values())
    assert not run["verdicts"]
    assert "rehearsal" in output


@pytest.mark.skipif(not memory.measurable(), reason="needs Linux's peak resident size")
def test_the_scale_study_sets_time_and_memory_beside_the_work(tmp_path):
    pytest.importorskip("pytest_benchmark")
    path, chosen = tmp_path / "report.json", "humanoid or cloth or euler"
    output = _bench("--scale", "--tiny", "--threads", 1, "-k", chosen, "--json", path)
    rows = {row["workload"]: row for row in json.loads(path.read_text())["runs"][0]["scale"]}
    assert {"robots", "first", "refactor", "solve32", "product", "gmres"} <= set(rows)
    assert summary.growth(rows["robots"])["flops"] == pytest.approx(10)
    assert summary.growth(rows["refactor"])["flops"] > summary.growth(rows["refactor"])["entries"]
    assert "1,000 worlds" in output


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
    A, r = problems.soft_solid(3), problems.vectors(81)
    np.testing.assert_allclose(problems.block_jacobi(A) @ r, bs.jacobi(A).solve(r), atol=1e-14)


def test_the_humanoid_has_the_same_pattern_with_and_without_mujoco():
    pytest.importorskip("mujoco")
    real, made_up = robots.humanoids(1), robots.random_inertia(robots.humanoid_parents(), 1)
    assert real.n == 27
    np.testing.assert_array_equal(real.indptr, made_up.indptr)
    np.testing.assert_array_equal(real.indices, made_up.indices)


def _row(workload, values, problem="mesh"):
    figures = {name: {"value": v, "counted": name != "qdldl"} for name, v in values.items()}
    row = {"workload": workload, "problem": problem, "figures": figures, "sizes": {"n": 9}}
    return row | {"work": None, "ceilings": {"flops": 40, "bytes": 20}, "foreign_load": 0}


def _report(*rows, mode="full"):
    runs = [{"threads": 1, "exit_code": 0, "rows": list(rows), "scale": []}]
    host = machine.describe()
    return {"machine": host, "mode": mode, "corpus": True, "missing": ["petsc"], "runs": runs}


def test_ratios_take_the_best_way_of_each_counted_peer():
    times = {"blocksolve": 2, "cholmod": 8, "cholmod-blas": 6, "pardiso": 4, "qdldl": 1}
    assert summary.ratios(_row("refactor", times)) == {"cholmod": 3, "pardiso": 2, "fastest": 2}


def test_a_target_is_a_floor_for_speed_and_a_ceiling_for_memory():
    rows = [
        _row(workload, {"blocksolve": ours, "cholmod": 4}, problem)
        for workload in ("refactor", "memory")
        for problem, ours in [("good", 1), ("bad", 8)]
    ]
    found = {
        (each["workload"], each["statistic"]): (round(each["value"], 2), each["met"], each["worst"])
        for each in summary.conclude(_report(*rows))["runs"][0]["verdicts"]
    }
    assert found == {
        ("refactor", "geometric mean"): (1.41, False, "bad"),
        ("refactor", "worst"): (0.5, False, "bad"),
        ("memory", "geometric mean"): (0.71, True, "bad"),
        ("memory", "worst"): (2, False, "bad"),
    }


def test_a_row_is_measured_against_the_best_reading_of_the_ceiling_that_binds_it():
    row, slow_spell = _row("refactor", {"blocksolve": 2}), {"ceilings": {"flops": 9, "bytes": 9}}
    rows = [row | {"work": {"flops": 40, "bytes": nbytes}} for nbytes in (10, 30)]
    (run,) = summary.conclude(_report(rows[0] | slow_spell, rows[1]))["runs"]
    assert [row["of_ceiling"] for row in run["rows"]] == [(0.5, "flops"), (0.75, "bytes")]


def test_a_later_run_replaces_only_the_rows_that_it_measured_again():
    old = [_row("refactor", {"blocksolve": 4, "cholmod": 4}, problem) for problem in "ab"]
    new = _row("refactor", {"blocksolve": 1, "cholmod": 4}, "a")
    (run,) = summary.merge([_report(*old), _report(new)])["runs"]
    assert [row["ratios"]["fastest"] for row in run["rows"]] == [4, 1]
    assert run["verdicts"][0]["value"] == pytest.approx(2)
    with pytest.raises(ValueError, match=r"full sizes .* quick sizes"):
        summary.merge([_report(*old), _report(new, mode="quick")])


def test_a_saved_report_shows_its_losses_and_what_it_could_not_compare(tmp_path):
    pytest.importorskip("matplotlib")
    saved, text, chart = (tmp_path / name for name in ("run.json", "tables.md", "chart.svg"))
    loss = _row("solve1", {"blocksolve": 2, "cholmod": 1})
    saved.write_text(json.dumps(_report(loss, _row("cg", {"blocksolve": 1, "scipy": 9}))))
    _bench("--report", saved, "--markdown", text, "--chart", chart)
    tables = text.read_text(encoding="utf-8")
    assert "**0.500×, missed**" in tables
    assert ", met" not in tables  # beating SciPy does not meet a target set against PETSc
    assert "not compared: petsc" in tables
    assert "0.500×" in chart.read_text(encoding="utf-8")


def test_a_table_names_the_fastest_peer_and_those_that_were_not_counted():
    row = _row("lu_first", {"blocksolve": 2, "mumps": 3, "splu": 8, "pardiso": None})
    row["figures"]["pardiso"]["failed"] = "crashed"
    row["sizes"]["left_out"] = ["superlu-petsc"]
    text = " ".join(tables.markdown(summary.conclude(_report(row))).split())
    assert "| mesh | 9 rows | 2,000 | 3,000 | mumps | 1.50× |" in text
    assert "pardiso on mesh (crashed); superlu-petsc on mesh (too slow to run)" in text
    assert "| PARDISO, MUMPS or SuperLU | 1 | ≥ 1× | 1.50×, met |" in text
    assert "| SciPy's `splu` | 1 | ≥ 3× | 4.00×, met |" in text


class _Stale(Splu):
    """In its plain way, it keeps the old factor."""

    ways: ClassVar = {"plain": {}, "careful": {}}

    def refactor(self):
        if self.way == "careful":
            self.factor()


class _Wrong(_Stale):
    ways: ClassVar = {"plain": {}}


class _Dying(Splu):
    """Its process ends in the second turn."""

    turns = 0

    def refactor(self):
        self.turns += 1
        if self.turns > 1 + MOST_CALLS:
            os._exit(9)
        self.factor()


def test_a_peer_that_crashes_or_is_wrong_costs_only_its_own_figure(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    sp.save_npz(path := tmp_path / "A.npz", problems.euler((2, 2, 2)).tocsr())
    found = []
    with contextlib.closing(apart.Process()) as process:
        for kind in _Dying, _Wrong, _Stale:
            peer = apart.Peer(process, kind, solvers.stepping, path)
            peer.take_first_turn()
            for _ in range(1 + MOST_CALLS):
                peer.take_turn()
            figures = peer.figures()
            found.append((figures.get("failed"), figures["counted"], figures["way"]))
    assert found == [
        ("crashed", False, "plain"),
        ("wrong answer", False, "plain"),
        (None, True, "careful"),
    ]


def test_a_peer_is_checked_at_every_call_and_may_keep_its_own_clock():
    A, b = problems.poisson(5), problems.vectors(5)
    answers = iter([np.linalg.solve(A.toarray(), b), b])
    peer = Contestant("peer", lambda: next(answers), solution_check(A, b), clock=lambda: 7.0)
    assert peer.time_call() == 7
    with pytest.raises(WrongAnswerError, match="peer: the error is"):
        peer.time_call()
