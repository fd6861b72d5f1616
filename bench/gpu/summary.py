"""Our times beside their floors, peers and targets."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

# Set for an H100: the most seconds for a step, and the least speed-up over each peer.
TARGET_SECONDS = {"humanoids": 12e-6, "dense81": 250e-6}
TARGET_SPEEDUPS = {
    "humanoids": {"cusolver": 5},
    "dense81": {"cusolver": 2},
    "solid": {"csrlsvchol": 10, "cudss": 1},
    "cloth": {"csrlsvchol": 10, "cudss": 1},
    "product-int8": {"cusparse": 4},
    "cg": {"cupy": 3},
}
# The least share of the measured bandwidth.
TARGET_BANDWIDTH = {"product-int8": 0.7}
FAILURE_LINES, SHOWN_FAILURES = 12, 3


def compare(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A row for each of our results. What was not measured is None."""
    rates = {result["solver"]: result["rate"] for result in results if result["work"] == "ceiling"}
    rows = []
    for ours in filter(_is_ours, results):
        work, seconds = ours["work"], ours["seconds"]
        peers = [peer for peer in results if peer["work"] == work and not _is_ours(peer)]
        speedups = {peer["solver"]: peer["seconds"] / seconds for peer in peers}
        targets = {
            f"{least}x {peer}": speedups[peer] >= least if peer in speedups else None
            for peer, least in TARGET_SPEEDUPS.get(work, {}).items()
        }
        if work in TARGET_SECONDS:
            targets[f"{TARGET_SECONDS[work] * 1e6:g} us"] = seconds <= TARGET_SECONDS[work]
        share = ours["bytes"] / seconds / rates["bytes"] if "bytes" in rates else None
        if least := TARGET_BANDWIDTH.get(work):
            targets[f"{least:.0%} of bandwidth"] = None if share is None else share >= least
        floor = None
        if {"bytes", ours["dtype"]} <= rates.keys():
            floor = max(ours["bytes"] / rates["bytes"], ours["flops"] / rates[ours["dtype"]])
        row = {"work": work, "solver": ours["solver"], "seconds": seconds, "bandwidth_share": share}
        row["iterations"] = {
            each["solver"]: each["iterations"] for each in (ours, *peers) if "iterations" in each
        }
        rows.append(row | {"floor_seconds": floor, "speedups": speedups, "targets_met": targets})
    return rows


def stage_line(name: str, stage: dict[str, Any]) -> str:
    """How a stage ended, with the end of the output of the first things that went badly."""
    passed = sum(job["status"] == "ok" for job in stage["jobs"].values())
    found = [f"{name:<12} {stage['status']}: {passed} of {len(stage['jobs'])} jobs passed"]
    ends = [*stage["jobs"].items(), *(("a worker", end) for end in stage["workers"].values())]
    bad = [(what, end) for what, end in ends if end["status"] not in ("ok", "skipped", "pending")]
    for what, end in bad[:SHOWN_FAILURES]:
        found += f"{what}: {end['status']}", *end["output"].splitlines()[-FAILURE_LINES:]
    return "\n    ".join(found)


def lines(report: dict[str, Any]) -> Iterator[str]:
    yield ""
    if report["rehearsal"]:
        yield report["rehearsal"]
        yield f"{len(report['results'])} results passed their checks."
    else:
        yield report["card"]["name"] if report["card"] else "The card could not be identified."
        for result in report["results"]:
            if result["work"] == "ceiling":
                unit = "TB/s" if result["solver"] == "bytes" else f"TFLOP/s in {result['solver']}"
                yield f"  measured ceiling: {result['rate'] / 1e12:.2f} {unit}"
            if result["work"] == "eager":
                yield f"  eager {result['solver']}: {result['seconds'] * 1e6:.1f} us of the host"
        if find_spec("pymetis") is None:
            yield "  pymetis is missing, so the meshes are in AMD's costlier order"
    for row in report["comparisons"]:
        yield from _row_lines(row)
    by_status: dict[str, list[str]] = {}
    for name, stage in report["stages"].items():
        by_status.setdefault(stage["status"], []).append(name)
    for status, names in by_status.items():
        yield f"{status}: {', '.join(names)}" + "; run this again to go on" * (status == "pending")


def _row_lines(row: dict[str, Any]) -> Iterator[str]:
    microseconds, floor = row["seconds"] * 1e6, row["floor_seconds"]
    yield f"{row['work']:<16} {row['solver']:<15} {microseconds:>12.1f} us" + (
        ""
        if floor is None
        else f"   floor {floor * 1e6:.1f} us, {row['bandwidth_share']:.0%} of bandwidth"
    )
    for peer, speedup in row["speedups"].items():
        yield f"{'':<16} {peer:<15} {microseconds * speedup:>12.1f} us   speed-up {speedup:.2f}x"
    if counts := ", ".join(f"{solver} {count}" for solver, count in row["iterations"].items()):
        yield f"{'':<16} iterations: {counts}"
    words = {True: "met", False: "MISSED", None: "not measured"}
    for target, met in row["targets_met"].items():
        yield f"{'':<16} target {target}: {words[met]}"


def _is_ours(result: dict[str, Any]) -> bool:
    return result["solver"].startswith("blocksolve")
