"""The GPU command is rehearsed on the host, so that no time on a GPU is lost to a slip."""

import ast
import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bench.gpu import __main__ as command
from bench.gpu import stages, summary
from tests.cuda_host import real_gpu_present, tools
from tests.environment import ROOT, run_python

SANITIZER = """#!/bin/sh
# Accept the options that compute-sanitizer is given. Both tools get one program, so run it once.
while true; do
    case "$1 $2" in
        "--tool memcheck" | "--tool racecheck" | "--report-api-errors no" | "--error-exitcode 1")
            shift 2 ;;
        *) break ;;
    esac
done
grep -qsxF "$1 $2 $3 $4" "$0.ran" && exit
echo "$1 $2 $3 $4" > "$0.ran"
exec "$@"
"""


def run_command(*arguments, **variables):
    return subprocess.run(
        [sys.executable, "-m", "bench.gpu", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )


def test_every_stage_of_the_rehearsal_succeeds_and_nothing_is_timed(tmp_path):
    tools.require_program("g++")
    tools.require_module("mujoco", "MuJoCo")
    sanitizer, output = tmp_path / "compute-sanitizer", tmp_path / "report.json"
    sanitizer.write_text(SANITIZER)
    sanitizer.chmod(0o755)
    search_path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    done = run_command("--rehearse", "--output", output, PATH=search_path)
    assert done.returncode == 0, done.stdout + done.stderr

    report = json.loads(output.read_text())
    statuses = {name: stage["status"] for name, stage in report["stages"].items()}
    assert statuses == dict.fromkeys(stages.STAGES, "ok")
    checked = {(result["work"], result["solver"]) for result in report["results"]}
    for work, peers in summary.TARGET_SPEEDUPS.items():
        assert {(work, solver) for solver in ("blocksolve", *peers)} <= checked
    assert "rehearsal" in report["rehearsal"]
    assert "rehearsal" in report["card"]["name"]
    assert not re.search(r'"(\w*seconds|samples|rate|speedups)"', output.read_text())


def test_the_sanitizer_is_shown_every_kernel():
    tools.require_program("g++")
    printed = run_python("""
        import numpy as np
        from tests.cuda_host import stand_in

        with stand_in() as machine:
            from bench.gpu import tour

            for job in tour.jobs_in(np.float64, tiny=False):
                job()
        print(*{launch.kernel for launch in machine.launches})
    """)
    sources = "".join(path.read_text() for path in (ROOT / "blocksolve").rglob("*.cu"))
    defined = re.findall(r"__global__\s.*?\b(?!__launch_bounds__)(\w+)\(", sources, re.DOTALL)
    assert set(printed.splitlines()[-1].split()) == set(defined)


def test_without_a_gpu_it_says_so_in_one_line(tmp_path):
    if real_gpu_present():
        pytest.skip("needs a machine without a GPU")
    done = run_command("--output", tmp_path / "report.json")
    assert done.returncode != 0
    (line,) = (done.stdout + done.stderr).splitlines()
    assert line.startswith("No usable GPU")
    assert not (tmp_path / "report.json").exists()


def test_a_hung_process_is_killed():
    code, _ = stages.run_process([sys.executable, "-c", "import time; time.sleep(3600)"], 0.1)
    assert code is None


def test_if_every_stage_hangs_each_has_its_share_and_the_total_holds():
    names, elapsed = list(stages.STAGES), 0
    for index, name in enumerate(names):
        seconds = stages.deadline(name, names[index + 1 :], elapsed)
        assert seconds >= stages.STAGES[name].share
        elapsed += seconds
    assert elapsed <= 8 * 60


def test_a_failed_stage_stops_no_other_and_the_report_follows_each(tmp_path, monkeypatch, capsys):
    output, pending = tmp_path / "report.json", []
    ours = {"solver": "blocksolve", "dtype": "float32", "bytes": 2e7, "flops": 1e6}
    given = {
        "card": [
            {"card": {"name": "Some Card"}},
            {"work": "ceiling", "solver": "bytes", "rate": 2e12},
            {"work": "ceiling", "solver": "float32", "rate": 1e13},
        ],
        "batches": [{"work": "humanoids", "seconds": 25e-6, **ours}],
        "cusolver": [{"work": "humanoids", "solver": "cusolver", "seconds": 250e-6}],
    }

    def run_stage(name, seconds, rehearse):
        if output.exists():
            pending.append(json.loads(output.read_text())["pending"])
        return {"status": "timed out" if name == "batches" else "ok", "output": ""}, given[name]

    monkeypatch.setattr(command, "run_stage", run_stage)
    monkeypatch.setattr(sys, "argv", ["gpu", "--output", str(output), "--stages", *given])
    assert command.main() != 0
    assert pending == [["batches", "cusolver"], ["cusolver"]]
    (row,) = json.loads(output.read_text())["comparisons"]
    assert row["floor_seconds"] == pytest.approx(10e-6)
    assert row["speedups"] == pytest.approx({"cusolver": 10})
    assert row["targets_met"] == {"5x cusolver": True, "20 us": False}
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("Some Card", "20 us: MISSED", "timed out: batches"))


def test_the_int8_product_is_judged_by_its_peer_and_its_share_of_the_bandwidth():
    ours = {"solver": "blocksolve", "dtype": "float32", "bytes": 6e8, "flops": 1, "seconds": 5e-4}
    peer = {"solver": "cusparse", "seconds": 25e-4}
    results = [{"work": "product-int8", **result} for result in (ours, peer)]
    (row,) = summary.compare([{"work": "ceiling", "solver": "bytes", "rate": 2e12}, *results])
    assert row["bandwidth_share"] == pytest.approx(0.6)
    assert row["targets_met"] == {"4x cusparse": True, "70% of bandwidth": False}
    (row,) = summary.compare(results[:1])
    assert row["targets_met"] == {"4x cusparse": None, "70% of bandwidth": None}


def test_a_krylov_row_shows_everyones_iterations():
    ours = {"solver": "blocksolve int8", "dtype": "float64", "bytes": 1, "iterations": 12}
    peer = {"solver": "cupy", "iterations": 10}
    rows = summary.compare([{"work": "cg", "seconds": 1.0, **each} for each in (ours, peer)])
    report = {"rehearsal": None, "card": None, "results": [], "stages": {}, "comparisons": rows}
    printed = "\n".join(summary.lines(report))
    assert "iterations: blocksolve int8 12, cupy 10" in printed
    assert "3x cupy: MISSED" in printed


def cupy_uses():
    """Each dotted name of CuPy's in the benchmarks, with the call that it makes, or None."""
    for path in sorted((ROOT / "bench").rglob("*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        calls = {node.func: node for node in nodes if isinstance(node, ast.Call)}
        for node in nodes:
            if isinstance(node, ast.Attribute):
                name = ast.unparse(node)
                if re.fullmatch(r"cupyx?(\.\w+)+", name):
                    yield name, calls.get(node)


@functools.cache
def source_of(module):
    """Found without importing the packages that hold it."""
    root, *folders, name = module.split(".")
    folder = Path(*importlib.util.find_spec(root).submodule_search_locations, *folders)
    origin = importlib.machinery.PathFinder.find_spec(name, [str(folder)]).origin
    return Path(origin).read_bytes().decode(errors="replace")


# These do not import without NVIDIA's libraries, so their signatures are read from their files.
NEEDS_LIBRARIES = {
    "cupy.cuda.cusolver": "cupy_backends.cuda.libs.cusolver",
    "cupy.cuda.cusparse": "cupy_backends.cuda.libs.cusparse",
    "cupyx.cusparse": "cupyx.cusparse",
    "cupyx.scipy.sparse.linalg": "cupyx.scipy.sparse.linalg._iterative",
}


def resolve(name):
    importlib.import_module("cupyx.scipy.sparse")
    root, *parts = name.split(".")
    return functools.reduce(getattr, parts, importlib.import_module(root))


def real_signature(name):
    """From the function itself, or else from the line that Cython writes in its docstring."""
    module, _, function = name.rpartition(".")
    if module in NEEDS_LIBRARIES:
        text = source_of(NEEDS_LIBRARIES[module])
    else:
        try:
            return inspect.signature(resolve(name))
        except ValueError:
            text = resolve(name).__doc__
    written = re.search(rf"(?<![\w.]){function}\(([^)\0]*)\)", text)
    assert written, f"CuPy has no {name}"
    items = [item.partition("=") for item in written[1].split(",") if item.strip()]
    kind, required = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    parameters = []
    for left, _, default in items:
        if left.strip() == "*":
            kind = inspect.Parameter.KEYWORD_ONLY
        else:
            parameters.append(
                inspect.Parameter(left.split()[-1], kind, default=default or required)
            )
    return inspect.Signature(parameters)


def test_every_cupy_name_and_argument_is_in_the_real_package():
    tools.require_module("cupy", "CuPy")
    uses = list(cupy_uses())
    assert {"cupy.cuda.cusolver.dcsrlsvchol", "cupyx.scipy.sparse.linalg.cg"} <= dict(uses).keys()
    for name, call in uses:
        if call is not None:
            signature = real_signature(name)
            try:
                signature.bind(*call.args, **{word.arg: word for word in call.keywords})
            except TypeError as error:
                pytest.fail(f"{ast.unparse(call)}: {error}")
        elif name not in NEEDS_LIBRARIES:
            resolve(name)


def test_the_properties_of_the_card_are_in_the_real_package():
    tools.require_module("cupy", "CuPy")
    from bench.gpu.card import PROPERTIES

    runtime = source_of("cupy_backends.cuda.api.runtime")
    assert [name for name in PROPERTIES if name not in runtime] == []
