"""One picture of a report: every problem's ratio to its peer, beside the target."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from bench.cpu import summary
from bench.cpu.summary import Report, Row
from bench.cpu.tables import number, target_title
from bench.cpu.targets import TARGETS, WORKLOADS, Target

# Blue and vermilion stay apart for every kind of colour vision.
MET, MISSED, NEUTRAL = "#0072b2", "#d55e00", "#777777"
INCHES_PER_ROW = 0.3


def draw(report: Report, path: Path) -> None:
    """A panel for each thread count. Shares are inverted, so that further right is better."""
    runs, judged = report["runs"], report["mode"] == "full"
    targets = [t for t in TARGETS if any(summary.verdict(t, run["rows"]) for run in runs)]
    if not targets:
        raise ValueError("there is nothing to draw: no workload ran beside its peer")
    size = 5 + 4 * len(runs), 1.5 + INCHES_PER_ROW * len(targets)
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, len(runs), sharex=True, sharey=True, squeeze=False)[0]
    for panel, run in zip(panels, runs, strict=True):
        panel.set_xscale("log")
        for place, target in enumerate(targets):
            _draw_target(panel, place, target, run["rows"], judged)
        panel.set_title(f"{run['threads']} thread{'s' * (run['threads'] > 1)}")
    for panel in panels:
        _draw_axes(panel)
    labels = [f"{target_title(t)}  vs {t.against}".replace("`", "") for t in targets]
    panels[0].set_yticks(range(len(targets)), labels, fontsize=9)
    panels[0].set_ylim(len(targets) - 0.5, -0.5)
    figure.suptitle(
        report["machine"]["processor"] + ("" if judged else f" ({report['mode']} sizes)")
    )
    figure.legend(handles=_legend(judged), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def _draw_target(panel: Any, place: int, target: Target, rows: list[Row], judged: bool) -> None:
    margin = {"transform": panel.get_yaxis_transform(), "va": "center", "fontsize": 9}
    if not (verdict := summary.verdict(target, rows)):
        panel.text(1.02, place, "not run", color=NEUTRAL, **margin)
        return
    power = -1 if WORKLOADS[target.workload].share else 1
    value, each = verdict["value"] ** power, list(summary.ratios_for(target, rows).values())
    colour = NEUTRAL if not judged else MET if verdict["met"] else MISSED
    panel.barh(place, value - 1, 0.6, left=1, color=colour)
    if len(each) > 1:
        panel.plot(np.power(each, power), [place] * len(each), "o", ms=3.5, mfc="white", mec="k")
    if judged:
        panel.plot(target.bound**power, place, "k|", ms=16, mew=2)
    label = f"{number(verdict['value'])}×" + (" theirs" if power < 0 else "")
    panel.text(1.02, place, label, color=colour, **margin)


def _draw_axes(panel: Any) -> None:
    low, high = panel.get_xlim()
    panel.set_xlim(min(low, 0.5), max(high, 2))
    panel.axvspan(min(low, 0.5), 1, color="#f2f2f2", zorder=0)
    panel.axvline(1, color="k", linewidth=0.8)
    panel.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    panel.xaxis.set_minor_locator(NullLocator())
    panel.xaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}×"))
    panel.set_xlabel("← we lose     peer's figure over ours     we win →", fontsize=9)
    panel.grid(axis="y", color="#e4e4e4")
    panel.set_axisbelow(True)


def _legend(judged: bool) -> list[Line2D]:
    problem = Line2D([], [], ls="", marker="o", ms=3.5, mfc="white", mec="k", label="one problem")
    verdicts = [
        Line2D([], [], color=MET, linewidth=8, label="target met"),
        Line2D([], [], color=MISSED, linewidth=8, label="target missed"),
        Line2D([], [], color="k", ls="", marker="|", ms=12, mew=2, label="target"),
    ]
    return [*verdicts, problem] if judged else [problem]
