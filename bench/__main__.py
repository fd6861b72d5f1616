"""Time blocksolve on the CPU beside each installed peer. Other options go to pytest."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bench import machine, problems
from bench.cpu import summary
from bench.cpu.sparse_peers import PEERS

SUITE = Path(__file__).with_name("cpu")

# Libraries read these as they load. CHOLMOD's loops name their own team size, which only
# OMP_THREAD_LIMIT overrides.
THREAD_VARIABLES = (
    "BLOCKSOLVE_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OMP_THREAD_LIMIT",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def main() -> int:
    options, for_pytest = _parser().parse_known_args()
    if find_spec("pytest_benchmark") is None:
        sys.exit("The benchmarks need pytest-benchmark: pip install -e '.[bench]'")
    for_pytest += ["-k", options.k]
    for_pytest += ["--tiny"] * options.tiny + ["--all-peers"] * options.all_peers
    modules = {"mujoco": "mujoco"} | {
        kind.name.partition("-")[0]: kind.module
        for kind in PEERS
        if kind.counted or options.all_peers
    }
    report: dict[str, Any] = {
        "machine": machine.describe("mujoco", "scikit-sparse", "mkl", "qdldl"),
        "tiny": options.tiny,
        "missing": [name for name, module in modules.items() if find_spec(module) is None],
        "runs": [],
    }
    for threads in options.threads:
        report["runs"].append(_run(threads, for_pytest))
        if options.json:
            options.json.write_text(json.dumps(report, indent=1))
    _print(report)
    return max(run["exit_code"] != 0 for run in report["runs"])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--threads", type=int, nargs="+", default=[1, 2], help="thread counts (default: 1 2)")
    add("-k", default="", help="a pytest filter, such as 'robots or refactor and not poisson'")
    add("--tiny", action="store_true", help="rehearse at sizes whose figures mean nothing")
    add("--all-peers", action="store_true", help="also show the peers that are never counted")
    add("--json", type=Path, metavar="PATH", help="write every sample here")
    return parser


def _run(threads: int, for_pytest: list[str]) -> dict[str, Any]:
    print(f"Running on {threads} thread(s)", flush=True)
    environment = os.environ | dict.fromkeys(THREAD_VARIABLES, str(threads))
    environment.pop("PYTEST_XDIST_WORKER", None)  # it would turn pytest-benchmark off
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.jsonl")
        path.touch()
        command = [sys.executable, "-m", "pytest", str(SUITE), "-q", f"--rows={path}", *for_pytest]
        code = subprocess.run(command, env=environment).returncode
        rows = [json.loads(line) for line in path.read_text().splitlines()]
    for row in rows:
        row["ratios"] = summary.ratios(row)
    verdicts = [] if "--tiny" in for_pytest else summary.verdicts(rows, threads)
    return {"threads": threads, "exit_code": code, "rows": rows, "verdicts": verdicts}


def _print(report: dict[str, Any]) -> None:
    for run in report["runs"]:
        print(
            f"\n=== {run['threads']} thread(s): medians; 'vs' is our speed-up, or share of memory\n"
        )
        print(*summary.tables(run["rows"]), *map(summary.verdict_line, run["verdicts"]), sep="\n")
        if run["exit_code"]:
            print(f"INCOMPLETE: pytest ended with code {run['exit_code']}; see its output above.")
    host = report["machine"]
    print(f"\n{host['processor']}, {host['cores']} cores, {host['system']}")
    print(", ".join(f"{name} {version}" for name, version in host["versions"].items()))
    if "AMD" in host["processor"] and "pardiso" not in report["missing"]:
        print("On AMD processors, MKL runs PARDISO with generic kernels.")
    if report["missing"]:
        print(f"Peers that are not installed, and so not compared: {', '.join(report['missing'])}.")
    if not problems.corpus_files("spd"):
        print("BLOCKSOLVE_CORPUS names no corpus, so only generated problems were run.")
    if report["tiny"]:
        print("This was a rehearsal at tiny sizes: its figures mean nothing.")


if __name__ == "__main__":
    sys.exit(main())
