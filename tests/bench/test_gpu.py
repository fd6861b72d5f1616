"""The GPU command is rehearsed on the host, so that no time on a GPU is lost to a slip."""

import ast
import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bench.gpu import __main__ as command
from bench.gpu import runner, stages, summary
from tests.cuda_host import real_gpu_present, tools
from tests.environment import ROOT, run_python

TOOL = """#!/bin/sh
# Accept the options that compute-sanitizer and ncu are given. Only one tool runs its program.
while true; do
    case "$1 $2" in
        "--tool racecheck" | "--kernel-id :::1") exit ;;
        "--tool memcheck" | "--report-api-errors no" | "--error-exitcode 1") shift 2 ;;
        *) break ;;
    esac
done
exec "$@"
"""
# Stands in for a stage's module. Its second job overruns an array, and its third never ends.
TROUBLE = """
from pathlib import Path
from blocksolve.backends.cuda.runtime.device import open_device

def jobs(sizes):
    def note():
        with open(Path(__file__).with_name("notes"), "a") as notes:
            notes.write("x")

    def overrun():
        print("a tool's finding")
        device = open_device()
        kernel = device.kernel(Path(__file__).with_name("overrun.cu"), "overrun")
        kernel(1, 32, device.empty(8, "float32"))
        device.synchronize()

    def hang():
        device = open_device()
        device.kernel(Path(__file__).with_name("overrun.cu"), "spin")(1, 1, device.upload([1.0]))
        device.synchronize()

    return note, overrun, hang, note
"""
TROUBLE_KERNELS = """
__global__ void overrun(float* x) { x[threadIdx.x] = 0; }
__global__ void spin(const double* x) { while (*(const volatile double*)x) {} }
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
    for module in "mujoco", "torch", "jax":
        tools.require_module(module, module)
    output, search_path = tmp_path / "report.json", f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    for tool in "compute-sanitizer", "ncu":
        (tmp_path / tool).write_text(TOOL)
        (tmp_path / tool).chmod(0o755)
    limits = "--minutes", 30, "--patience", 600, "--processes", 1
    done = run_command("--rehearse", "--output", output, *limits, PATH=search_path)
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


def test_a_failing_kernel_and_a_hanging_one_cost_only_their_jobs(tmp_path, monkeypatch):
    """The worker finds the module through a `sitecustomize` of the test's."""
    tools.require_program("g++")
    (tmp_path / "trouble.py").write_text(TROUBLE)
    (tmp_path / "overrun.cu").write_text(TROUBLE_KERNELS)
    extend = f"import bench.gpu; bench.gpu.__path__.append({str(tmp_path)!r})"
    (tmp_path / "sitecustomize.py").write_text(extend)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{ROOT}")
    poll, jobs, saved = runner._Worker.poll, {}, []

    def impatient(worker):
        if worker._begun == "2 hang":
            worker._settings = worker._settings._replace(patience=3)
        return poll(worker)

    monkeypatch.setattr(runner._Worker, "poll", impatient)
    stage, settings = stages.Stage("trouble", False), runner.Settings(2, math.inf, 600, True)
    ends = runner.run_stage(stage, jobs, settings, lambda: saved.append(len(jobs)))
    assert {end["status"] for end in ends.values()} == {"ok"}
    assert [jobs[name]["status"] for name in sorted(jobs)] == ["ok", "failed", "timed out", "ok"]
    assert "out-of-bounds" in jobs["1 overrun"]["output"]
    assert "a tool's finding" in jobs["1 overrun"]["output"]
    assert "in hang" in jobs["2 hang"]["output"]
    assert saved[0] < saved[-1] == 4

    del jobs["3 note"]
    late = runner.run_stage(stage, jobs, settings._replace(deadline=0), list)
    assert {end["status"] for end in late.values()} == {"pending"}
    runner.run_stage(stage, jobs, settings._replace(processes=1), list)
    assert (tmp_path / "notes").read_text() == "xxx"


def test_a_missing_tool_is_named():
    stage = stages.Stage("tour", tool=("no-such-sanitizer",))
    (end,) = runner.run_stage(stage, {}, runner.Settings(1, math.inf, 1, True), list).values()
    assert end == {"status": "missing", "output": "no-such-sanitizer is not installed"}


def test_a_second_run_goes_on_and_a_retry_repeats_only_failures(tmp_path, monkeypatch, capsys):
    output, calls = tmp_path / "report.json", []
    ours = {"solver": "blocksolve", "dtype": "float32", "bytes": 2e7, "flops": 1e6}
    given = {
        "card": [
            {"card": {"name": "Some Card"}},
            {"work": "ceiling", "solver": "bytes", "rate": 2e12},
            {"work": "ceiling", "solver": "float32", "rate": 1e13},
        ],
        "batches": [{"work": "humanoids", "seconds": 25e-6, **ours}, None],
        "peers.cusolver": [{"work": "humanoids", "solver": "cusolver", "seconds": 250e-6}],
    }

    def run_stage(stage, jobs, settings, save):
        calls.append((stage.module, len(jobs)))
        if calls == [("card", 0), ("batches", 0), ("peers.cusolver", 0)]:
            return {"0": {"status": "pending"}}
        for k, result in enumerate(given[stage.module]):
            jobs[str(k)] = {"status": "ok" if result else "failed", "result": result, "output": "!"}
        return {"0": {"status": "ok"}}

    monkeypatch.setattr(command, "run_stage", run_stage)
    monkeypatch.setattr(command.signal, "signal", lambda *_: None)
    arguments = ["gpu", "--output", str(output), "--stages", "batches", "cusolver"]
    for more in [], [], ["--retry"]:
        monkeypatch.setattr(sys, "argv", arguments + more)
        assert command.main() != 0
    assert calls[3:] == [("peers.cusolver", 0), ("batches", 1)]
    (row,) = json.loads(output.read_text())["comparisons"]
    assert row["floor_seconds"] == pytest.approx(10e-6)
    assert row["speedups"] == pytest.approx({"cusolver": 10})
    assert row["targets_met"] == {"5x cusolver": True, "12 us": False}
    printed = capsys.readouterr().out
    expected = "Some Card", "12 us: MISSED", "failed: batches", "pending: cusolver; run this again"
    assert all(text in printed for text in expected)
    monkeypatch.setattr(sys, "argv", [*arguments, "--rehearse"])
    with pytest.raises(SystemExit, match="not the report of such a run"):
        command.main()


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
