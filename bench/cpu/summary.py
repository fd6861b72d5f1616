"""Ratios to the peers and to the machine's ceilings, the verdict on each target, and merging."""

import math
from statistics import geometric_mean
from typing import Any

from bench.cpu.race import US
from bench.cpu.targets import TARGETS, WORKLOADS, Target

Row = dict[str, Any]
Report = dict[str, Any]

# In cores. Threads that wait by spinning, as the peers' do, slow down badly if they lose a core.
DISTURBING_LOAD = 0.2


def counted_peers(row: Row) -> dict[str, float]:
    """The figure of each peer that can be the fastest, by name."""
    figures = row["figures"].items()
    return {name: f["value"] for name, f in figures if name != US and f["counted"] and f["value"]}


def ratios(row: Row) -> dict[str, float]:
    """Our speed-up over each counted peer and over the fastest; or our share of their figures.

    A peer that runs in several ways, as "numpy" and "numpy-split", is judged by its best.
    """
    ours = row["figures"][US]["value"]
    peers: dict[str, float] = {}
    for name, value in counted_peers(row).items() if ours else ():
        peer = name.partition("-")[0]
        peers[peer] = min(value, peers.get(peer, math.inf))
    if peers:
        peers["fastest"] = min(peers.values())
    share = WORKLOADS[row["workload"]].share
    return {name: ours / value if share else value / ours for name, value in peers.items()}


def best_ceilings(run: dict[str, Any]) -> dict[str, float]:
    """The highest rates that the machine reached at any time in a run."""
    found = [row["ceilings"] for row in run["rows"] + run["scale"]]
    return {kind: max(each[kind] for each in found) for kind in found[0]} if found else {}


def of_ceiling(row: Row, ceilings: dict[str, float]) -> tuple[float, str] | None:
    """The fraction that we reach of the ceiling that binds this work: "flops" or "bytes"."""
    if not row["work"]:
        return None
    seconds = row["figures"][US]["value"]
    return max((row["work"][kind] / seconds / rate, kind) for kind, rate in ceilings.items())


def growth(row: Row) -> dict[str, float]:
    """How many times each figure of a scale row grows. It is NaN where the first is too small."""
    one, ten = row["figures"]["1x"], row["figures"]["10x"]
    names = "seconds", "flops", "bytes", "entries"
    return {name: ten[name] / one[name] if one[name] else math.nan for name in names}


def ratios_for(target: Target, rows: list[Row]) -> dict[str, float]:
    """The ratio on each problem that a target covers and that ran beside its peer."""
    return {
        row["problem"]: ratios(row)[target.peer]
        for row in rows
        if row["workload"] == target.workload
        and target.problem in (None, row["problem"])
        and target.peer in ratios(row)
    }


def verdict(target: Target, rows: list[Row]) -> dict[str, Any] | None:
    """What was measured for a target, if these rows bear on it."""
    if not (found := ratios_for(target, rows)):
        return None
    share = WORKLOADS[target.workload].share
    worst = (max if share else min)(found, key=found.__getitem__)
    value = found[worst] if target.statistic == "worst" else geometric_mean(found.values())
    met = value <= target.bound if share else value >= target.bound
    busy = any(disturbed(row) for row in rows if ratios_for(target, [row]))
    figures = {"value": value, "problems": len(found), "worst": worst, "disturbed": busy}
    return target._asdict() | figures | {"met": met}


def disturbed(row: Row) -> bool:
    return WORKLOADS[row["workload"]].unit != "MB" and row["foreign_load"] > DISTURBING_LOAD


def conclude(report: Report) -> Report:
    """Fill in what follows from the samples. The targets apply only at the full sizes."""
    for run in report["runs"]:
        best = best_ceilings(run)
        for row in run["rows"]:
            row["ratios"], row["of_ceiling"] = ratios(row), of_ceiling(row, best)
        found = [verdict(target, run["rows"]) for target in TARGETS]
        run["verdicts"] = list(filter(None, found)) if report["mode"] == "full" else []
    return report


def merge(reports: list[Report]) -> Report:
    """Join reports. A later row replaces an earlier one of its workload, problem and threads."""
    kinds = {f"{each['mode']} sizes on {each['machine']['processor']}" for each in reports}
    if len(kinds) > 1:
        raise ValueError(f"cannot merge reports of {' and of '.join(sorted(kinds))}")
    runs: dict[int, dict[str, Any]] = {}
    for run in (run for report in reports for run in report["runs"]):
        threads = run["threads"]
        merged = runs.setdefault(
            threads, {"threads": threads, "exit_code": 0, "rows": [], "scale": []}
        )
        merged["exit_code"] = merged["exit_code"] or run["exit_code"]
        for part in ("rows", "scale"):
            latest = {(row["workload"], row["problem"]): row for row in merged[part] + run[part]}
            merged[part] = list(latest.values())
    joined = {
        "runs": [runs[threads] for threads in sorted(runs)],
        "missing": sorted({name for report in reports for name in report["missing"]}),
        "corpus": any(report["corpus"] for report in reports),
    }
    return conclude(reports[-1] | joined)
