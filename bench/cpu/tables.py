"""A report as Markdown, with its columns aligned so that it reads in a terminal too.

It shows the best peer of each problem. The other peers and the ceilings are in the JSON.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from statistics import geometric_mean
from typing import Any

from bench.cpu import summary
from bench.cpu.race import US
from bench.cpu.summary import Report, Row
from bench.cpu.targets import TARGETS, UNITS, WORKLOADS, Target

ABSENT = "–"

# One problem's rows, one for each thread count; None where it was not run.
Across = list[Row | None]


def markdown(report: Report, targets_first: bool = False) -> str:
    """Each workload, the scale study and the conditions. A terminal shows the targets best last."""
    runs, sections = report["runs"], {}
    for key, workload in WORKLOADS.items():
        if problems := _across(runs, "rows", key):
            sections[f"{workload.title} ({workload.unit})"] = _workload(key, problems)
    if any(run["scale"] for run in runs):
        sections["Scale"] = _scale(runs)
    if any(run["verdicts"] for run in runs):
        targets = {"Targets": _targets(runs)}
        sections = targets | sections if targets_first else sections | targets
    sections["Conditions"] = (f"- {note}" for note in _notes(report))
    return "\n".join(
        f"### {title}\n\n" + "\n".join(body) + "\n" for title, body in sections.items()
    )


def target_title(target: Target) -> str:
    """The work, and which of its problems count where that needs saying."""
    twins = [other for other in TARGETS if other.workload == target.workload]
    plain = len(twins) == 1 and target.statistic == "worst"
    which = "" if plain else f": {target.problem or target.statistic}"
    return WORKLOADS[target.workload].title + which


def number(value: float) -> str:
    """Three significant digits, and never an exponent."""
    if not math.isfinite(value):
        return ABSENT
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value))) if value else 0}f}"


def _targets(runs: list[dict[str, Any]]) -> Iterator[str]:
    lines, absent = [], []
    for target in TARGETS:
        found = [summary.verdict(target, run["rows"]) for run in runs]
        if not any(found):
            absent.append(target.workload)
            continue
        bound = f"{'≤' if WORKLOADS[target.workload].share else '≥'} {target.bound:g}×"
        count = _cell(found, lambda verdict: str(verdict["problems"]))
        start = [target_title(target), target.against, count, bound]
        lines.append([*start, *map(_verdict, found)])
    header = ["Work", "Against", "Problems", "Target", *(_threads(run) for run in runs)]
    yield from _table(header, lines)
    if absent:
        yield f"\nNot measured against their peers: {', '.join(dict.fromkeys(absent))}."


def _verdict(verdict: dict[str, Any] | None) -> str:
    if verdict is None:
        return ABSENT
    named = verdict["statistic"] == "worst" and verdict["problems"] > 1
    value = f"{number(verdict['value'])}×" + (f" ({verdict['worst']})" if named else "")
    value += " †" if verdict["disturbed"] else ""
    return f"{value}, met" if verdict["met"] else f"**{value}, missed**"


def _workload(key: str, problems: list[Across]) -> Iterator[str]:
    workload = WORKLOADS[key]
    best, scale = "Leanest peer" if workload.unit == "MB" else "Fastest peer", UNITS[workload.unit]
    columns: dict[str, Callable[[Row], str]] = {
        US: lambda row: _figure(row, US, scale),
        best: lambda row: _figure(row, _best_peer(row), scale),
        "Which": _best_peer,
        "Ours over theirs" if workload.share else "Speed-up": lambda row: _times(_mean([row])),
    }
    lines = [
        [*_problem(across), *(_cell(across, show) for show in columns.values())]
        for across in problems
    ]
    if len(problems) > 1 and key != "where":
        mean = " / ".join(_times(_mean(run)) for run in zip(*problems, strict=True))
        lines.append(["Geometric mean", *[""] * len(columns), mean])
    yield from _table(["Problem", "Size", *columns], lines)
    yield from _shares(problems)
    if absences := dict.fromkeys(_absences(problems)):
        yield f"\nNot counted: {'; '.join(absences)}."


def _shares(problems: list[Across]) -> Iterator[str]:
    """Where our time goes, for a job of several calls."""

    def share(name: str) -> Callable[[Row], str]:
        return lambda row: f"{row['figures'][US]['shares'][name]:.0%}"

    if names := list(next(filter(None, problems[0]))["figures"][US].get("shares", ())):
        lines = [[_problem(row)[0], *(_cell(row, share(n)) for n in names)] for row in problems]
        yield ""
        yield from _table(["Share of our time", *names], lines)


def _absences(problems: list[Across]) -> Iterator[str]:
    for row in (row for across in problems for row in across if row):
        for name, figure in row["figures"].items():
            if "failed" in figure:
                yield f"{name} on {row['problem']} ({figure['failed']})"
        for name in row["sizes"].get("left_out", ()):
            yield f"{name} on {row['problem']} (too slow to run)"


def _problem(across: Across) -> tuple[str, str]:
    rows = list(filter(None, across))
    sizes, mark = rows[0]["sizes"], " †" if any(map(summary.disturbed, rows)) else ""
    worlds = f", {sizes['worlds']:,} worlds" if "worlds" in sizes else ""
    return rows[0]["problem"] + mark, f"{sizes['n']:,} rows{worlds}"


def _best_peer(row: Row) -> str:
    peers = summary.counted_peers(row)
    return min(peers, key=peers.__getitem__, default=ABSENT)


def _figure(row: Row, name: str, scale: float) -> str:
    if not (figure := row["figures"].get(name)):
        return ABSENT
    left_int8 = name == US and figure.get("exact_iterations")
    exact = f", {figure['exact_iterations']} exact" if left_int8 else ""
    iterations = f" ({figure['iterations']} its{exact})" if "iterations" in figure else ""
    return number(figure["value"] * scale) + iterations


def _mean(rows: Iterable[Row | None]) -> float:
    found = [row["ratios"]["fastest"] for row in rows if row and row["ratios"]]
    return geometric_mean(found) if found else math.nan


def _scale(runs: list[dict[str, Any]]) -> Iterator[str]:
    def at(size: str, name: str, unit: str) -> Callable[[Row], str]:
        return lambda row: number(row["figures"][size][name] * UNITS[unit])

    def grows(name: str, limit: str | None = None) -> Callable[[Row], str]:
        def show(row: Row) -> str:
            times = summary.growth(row)
            text = _times(times[name])
            return f"**{text}**" if limit and times[name] > times[limit] else text

        return show

    columns = {
        "1× ms": at("1x", "seconds", "ms"),
        "10× ms": at("10x", "seconds", "ms"),
        "Time grows": grows("seconds", "flops"),
        "Flops grow": grows("flops"),
        "1× MB": at("1x", "bytes", "MB"),
        "10× MB": at("10x", "bytes", "MB"),
        "Memory grows": grows("bytes", "entries"),
        "Entries grow": grows("entries"),
    }
    lines = []
    for key, workload in WORKLOADS.items():
        for across in _across(runs, "scale", key):
            rows = list(filter(None, across))
            name = rows[0]["problem"] + (" †" if any(map(summary.disturbed, rows)) else "")
            start = [workload.title, name, rows[0]["figures"]["10x"]["size"]]
            lines.append([*start, *(_cell(across, show) for show in columns.values())])
    yield from _table(["Work", "Problem", "10× size", *columns], lines)
    yield "\nBold is a miss: time that grows faster than flops, or memory faster than entries."


def _notes(report: Report) -> Iterator[str]:
    host, runs = report["machine"], report["runs"]
    versions = ", ".join(f"{name} {version}" for name, version in host["versions"].items())
    yield f"{host['processor']}, {host['cores']} cores, {host['system']}; {versions}."
    counts = " / ".join(str(run["threads"]) for run in runs)
    yield f"Figures are medians on {counts} thread(s). A speed-up under 1× is a loss."
    for run in runs:
        if run["exit_code"]:
            yield f"INCOMPLETE: pytest ended with code {run['exit_code']} on {_threads(run)}."
    if any(summary.disturbed(row) for run in runs for row in run["rows"] + run["scale"]):
        yield "† Other processes were busy, which can flatter us a great deal. Run these again."
    if "AMD" in host["processor"] and "pardiso" not in report["missing"]:
        yield "On AMD processors, MKL runs PARDISO with generic kernels."
    if report["missing"]:
        yield f"Not installed, and so not compared: {', '.join(report['missing'])}."
    if report["mode"] != "full":
        yield f"This was a rehearsal at {report['mode']} sizes, to which no target applies."
    elif not report["corpus"]:
        yield "`BLOCKSOLVE_CORPUS` names no corpus, so only generated problems were run."


def _across(runs: list[dict[str, Any]], part: str, workload: str) -> list[Across]:
    found = [{r["problem"]: r for r in run[part] if r["workload"] == workload} for run in runs]
    problems = dict.fromkeys(problem for rows in found for problem in rows)
    return [[rows.get(problem) for rows in found] for problem in problems]


def _cell(across: list[Any], show: Callable[[Any], str]) -> str:
    texts = [show(row) if row else ABSENT for row in across]
    return texts[0] if len(set(texts)) == 1 else " / ".join(texts)


def _times(ratio: float) -> str:
    return f"{number(ratio)}×" if math.isfinite(ratio) else ABSENT


def _threads(run: dict[str, Any]) -> str:
    return f"{run['threads']} thread{'s' * (run['threads'] > 1)}"


def _table(header: list[str], lines: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]
    for cells in (header, ["-" * width for width in widths], *lines):
        yield "| " + " | ".join(map(str.ljust, cells, widths)) + " |"
