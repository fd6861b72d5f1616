"""Test, sanitize and time the CUDA back end beside its peers. Run it again to go on."""

import argparse
import json
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from bench import machine
from bench.gpu import summary
from bench.gpu.runner import Settings, run_stage
from bench.gpu.stages import FIRST, STAGES

PACKAGES = "cupy", "cupy-cuda12x", "cupy-cuda13x", "nvmath-python", "mujoco-warp", "torch", "jax"
REHEARSAL = (
    "A rehearsal on the host executor, with imitated peers. No GPU ran, and nothing is timed."
)
MOST_PROCESSES = 16
# A stage has the first of these that any of its workers or jobs has.
STATUSES = "no GPU", "pending", "timed out", "failed", "missing", "ok"
FAILURES = "timed out", "failed"

Report = dict[str, Any]


def main() -> int:
    options = _parser().parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are ended
    deadline = time.monotonic() + 60 * options.minutes
    settings = Settings(options.processes, deadline, options.patience, options.rehearse)
    report = _open(options.output, options.rehearse, options.retry)
    save = partial(_write, options.output, report)
    for name in (name for name in STAGES if name == FIRST or name in options.stages):
        stage = report["stages"].setdefault(name, {"status": "pending", "jobs": {}})
        if stage["status"] != "pending" or time.monotonic() > deadline:
            continue
        if name == "tests":
            stage["jobs"] |= report["stages"].get("first-tests", {}).get("jobs", {})
        stage["workers"] = run_stage(STAGES[name], stage["jobs"], settings, save)
        stage["status"] = _status(stage)
        if stage["status"] == "no GPU" and name == FIRST:
            sys.exit(f"No usable GPU: {stage['workers']['0']['output'].splitlines()[-1]}")
        print(summary.stage_line(name, stage), flush=True)
        save()
    save()
    print(*summary.lines(report), f"The report is in {options.output}.", sep="\n")
    return any(stage["status"] in FAILURES for stage in report["stages"].values())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__)
    add, processes = parser.add_argument, min(os.cpu_count() or 1, MOST_PROCESSES)
    add("--output", type=Path, default=Path("gpu-report.json"), help="default: %(default)s")
    add(
        "--stages",
        nargs="+",
        choices=STAGES,
        default=list(STAGES),
        metavar="STAGE",
        help="run only these, of: %(choices)s",
    )
    add("--minutes", type=float, default=9, help="stop after this long (default: %(default)s)")
    add("--patience", type=float, default=150, help="a job's seconds (default: %(default)s)")
    add(
        "--processes",
        type=int,
        default=processes,
        help="for what is not timed (default: %(default)s)",
    )
    add("--retry", action="store_true", help="do again what failed, timed out or was missing")
    add("--rehearse", action="store_true", help="run at tiny sizes on the host, timing nothing")
    return parser


def _open(path: Path, rehearse: bool, retry: bool) -> Report:
    """The report to go on from, or a new one."""
    rehearsal = REHEARSAL if rehearse else None
    if not path.exists():
        return {"rehearsal": rehearsal, "host": machine.describe(*PACKAGES), "stages": {}}
    try:
        report = json.loads(path.read_text())
        is_alike = report["rehearsal"] == rehearsal
    except (ValueError, KeyError, TypeError):
        is_alike = False
    if not is_alike:
        sys.exit(f"{path} is not the report of such a run; delete it, or give another --output")
    for name, stage in report["stages"].items():
        if retry and stage["status"] != "ok":
            jobs = {} if STAGES[name].tool else stage["jobs"]  # a tool does not say which failed
            stage["jobs"] = {job: end for job, end in jobs.items() if end["status"] not in FAILURES}
            stage["status"] = "pending"
    return report


def _status(stage: dict[str, Any]) -> str:
    found = {end["status"] for end in (*stage["workers"].values(), *stage["jobs"].values())}
    if {job["status"] for job in stage["jobs"].values()} == {"skipped"}:
        found.add("failed")
    return next(status for status in STATUSES if status in found)


def _write(path: Path, report: Report) -> None:
    """Replace the report in one step, so that being killed leaves the last whole one."""
    stages = (stage for name, stage in report["stages"].items() if not STAGES[name].tool)
    results = [
        job["result"] for stage in stages for job in stage["jobs"].values() if job.get("result")
    ]
    report["card"] = next((result["card"] for result in results if "card" in result), None)
    report["results"] = [result for result in results if "card" not in result]
    report["comparisons"] = [] if report["rehearsal"] else summary.compare(report["results"])
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(json.dumps(report, indent=1))
    draft.replace(path)


if __name__ == "__main__":
    sys.exit(main())
