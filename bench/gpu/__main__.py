"""Test, sanitize and time the CUDA back end beside its peers, within eight minutes."""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

from bench import machine
from bench.gpu import summary
from bench.gpu.stages import FIRST, STAGES, deadline, run_stage

PACKAGES = "cupy", "cupy-cuda12x", "cupy-cuda13x", "nvmath-python", "mujoco-warp"
REHEARSAL = (
    "A rehearsal on the host executor, with imitated peers. No GPU ran, and nothing is timed."
)


def main() -> int:
    start, options = time.monotonic(), _parser().parse_args()
    names = [name for name in STAGES if name == FIRST or name in options.stages]
    stages: dict[str, dict[str, Any]] = {}
    results: list[dict[str, Any]] = []
    for index, name in enumerate(names):
        seconds = deadline(name, names[index + 1 :], time.monotonic() - start)
        stages[name], found = run_stage(name, seconds, options.rehearse)
        if stages[name]["status"] == "no GPU" and name == FIRST:
            sys.exit(f"No usable GPU: {stages[name]['output'].splitlines()[-1]}")
        print(summary.stage_line(name, stages[name]), flush=True)
        results += found
        report = _report(stages, names[index + 1 :], results, options.rehearse)
        _write(options.output, report)

    print(*summary.lines(report), f"The report is in {options.output}.", sep="\n")
    return any(stage["status"] not in ("ok", "missing") for stage in stages.values())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=Path("gpu-report.json"), help="default: %(default)s")
    add(
        "--stages",
        nargs="+",
        choices=STAGES,
        default=list(STAGES),
        metavar="STAGE",
        help="run only these, of: %(choices)s",
    )
    add("--rehearse", action="store_true", help="run at tiny sizes on the host, timing nothing")
    return parser


def _report(
    stages: dict[str, Any], pending: list[str], results: list[dict[str, Any]], rehearse: bool
) -> dict[str, Any]:
    card = next((result["card"] for result in results if "card" in result), None)
    results = [result for result in results if "card" not in result]
    rows = summary.compare(results)  # in a rehearsal too, so that it is rehearsed
    if rehearse:
        rows = []
        results = [{key: result[key] for key in ("work", "solver", "error")} for result in results]
    return {
        "rehearsal": REHEARSAL if rehearse else None,
        "card": card,
        "host": machine.describe(*PACKAGES),
        "stages": stages,
        "pending": pending,
        "results": results,
        "comparisons": rows,
    }


def _write(path: Path, report: dict[str, Any]) -> None:
    """Replace the report in one step, so that being killed leaves the last whole one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(json.dumps(report, indent=1))
    draft.replace(path)


if __name__ == "__main__":
    sys.exit(main())
