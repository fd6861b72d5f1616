"""Ratios to the peers, their means, and the verdict on each target."""

import math
from collections.abc import Callable, Iterator
from statistics import geometric_mean
from typing import Any, NamedTuple

from bench.cpu.race import US

Row = dict[str, Any]

# In cores. Threads that wait by spinning, as the peers' do, slow down badly if they lose a core.
DISTURBING_LOAD = 0.2

TITLES = {
    "robots": "factor_solve, robots (ms)",
    "dense": "factor_solve, dense (ms)",
    "refactor": "refactor (ms)",
    "solve1": "solve, 1 column (ms)",
    "solve32": "solve, 32 columns (ms)",
    "first": "first factor and solve (ms)",
    "memory": "peak memory (MB)",
    "product": "block product, int8 (ms)",
    "bytes": "what it reads of the matrix (MB)",
    "bicgstab": "bicgstab, int8, with set-up (ms)",
    "gmres": "gmres, int8, with set-up (ms)",
    "cg": "cg, int8, with set-up (ms)",
}
# These are sizes, not times: their ratio is our share, and their target a ceiling.
SIZES = "memory", "bytes"
COUNTS = {"iterations": "iterations", "exact_iterations": "of them on the exact matrix"}
_STATISTICS: dict[str, Callable[[list[float]], float]] = {
    "geometric mean": geometric_mean,
    "lowest": min,
    "highest": max,
}


class Target(NamedTuple):
    """A floor for a speed-up, or a ceiling for memory. A goal is for a later version."""

    kind: str
    workload: str
    peer: str
    statistic: str
    bound: float
    problem: str | None = None
    threads: int | None = None  # the only count at which it applies


TARGETS = [
    Target("target", "robots", "mujoco", "lowest", 3, "humanoid"),
    Target("target", "refactor", "cholmod", "geometric mean", 0.8),
    Target("target", "memory", "cholmod", "geometric mean", 1.3),
    Target("target", "memory", "cholmod", "highest", 1.3),
    Target("target", "product", "scipy", "lowest", 3, "euler", threads=1),
    Target("target", "bytes", "float64", "highest", 0.25, "euler"),
    Target("goal", "robots", "fastest", "geometric mean", 5),
    Target("goal", "robots", "fastest", "lowest", 2),
    Target("goal", "dense", "fastest", "geometric mean", 5),
    Target("goal", "refactor", "fastest", "geometric mean", 1.5),
    Target("goal", "refactor", "fastest", "lowest", 0.9),
    Target("goal", "solve1", "fastest", "geometric mean", 1.3),
    Target("goal", "solve32", "fastest", "geometric mean", 1.3),
    Target("goal", "first", "fastest", "geometric mean", 1),
]


def ratios(row: Row) -> dict[str, float]:
    """Our speed-up over each counted peer and over the fastest; or our memory over the peer's.

    A peer that runs in several ways, as "numpy" and "numpy-split", is judged by its best.
    """
    ours = row["figures"][US]["value"]
    peers: dict[str, float] = {}
    for name, figure in row["figures"].items():
        if name != US and figure["counted"] and figure["value"] and ours:
            peer = name.partition("-")[0]
            peers[peer] = min(figure["value"], peers.get(peer, math.inf))
    if row["workload"] in SIZES:
        return {name: ours / value for name, value in peers.items()}
    if peers:
        peers["fastest"] = min(peers.values())
    return {name: value / ours for name, value in peers.items()}


def verdicts(rows: list[Row], threads: int) -> list[dict[str, Any]]:
    """Each target that these rows bear on, with what was measured."""
    results = []
    for target in TARGETS:
        chosen = [
            row
            for row in rows
            if row["workload"] == target.workload and target.problem in (None, row["problem"])
        ]
        if target.threads in (None, threads) and (found := _ratios_to(target.peer, chosen)):
            value = _STATISTICS[target.statistic](found)
            met = value <= target.bound if target.workload in SIZES else value >= target.bound
            results.append(target._asdict() | {"value": value, "problems": len(found), "met": met})
    return results


def tables(rows: list[Row]) -> Iterator[str]:
    """The lines of one table for each workload."""
    for workload, title in TITLES.items():
        if chosen := [row for row in rows if row["workload"] == workload]:
            yield from _table(title, chosen, 1e-6 if workload in SIZES else 1e3)
            yield ""
    if any(map(_disturbed, rows)):
        yield "* Other processes were busy, which can flatter us a great deal. Run these again.\n"


def verdict_line(verdict: dict[str, Any]) -> str:
    what = verdict["problem"] or f"{verdict['statistic']} of {verdict['problems']}"
    sense = "at most" if verdict["workload"] in SIZES else "at least"
    return (
        f"{verdict['kind']:<7}{verdict['workload']:<9}vs {verdict['peer']:<9}{what:<22}"
        f"{verdict['value']:>6.2f}x  {sense:>8} {verdict['bound']:<5g}"
        f"{'met' if verdict['met'] else 'MISSED'}"
    )


def _disturbed(row: Row) -> bool:
    return row["workload"] not in SIZES and row["foreign_load"] > DISTURBING_LOAD


def _ratios_to(peer: str, rows: list[Row]) -> list[float]:
    return [found[peer] for found in map(ratios, rows) if peer in found]


def _table(title: str, rows: list[Row], scale: float) -> Iterator[str]:
    figures = rows[0]["figures"]
    peers = [peer for peer in ("fastest", "cholmod", "float64") if _ratios_to(peer, rows)]
    names = [name if figure["counted"] else f"({name})" for name, figure in figures.items()]
    yield _line(title, ["rows", *names, *(f"vs {peer}" for peer in peers)])
    for row in rows:
        sizes, found = row["sizes"], ratios(row)
        label = row["problem"] + (f", {sizes['worlds']} worlds" if "worlds" in sizes else "")
        values = [f"{row['figures'][name]['value'] * scale:.3f}" for name in figures]
        speedups = [f"{found.get(peer, math.nan):.2f}x" for peer in peers]
        yield _line(
            f"{'*' if _disturbed(row) else ' '} {label}", [str(sizes["n"]), *values, *speedups]
        )
        yield from _details(row["figures"])
    if peers and len(rows) > 1:
        means = [f"{geometric_mean(_ratios_to(peer, rows)):.2f}x" for peer in peers]
        yield _line("  geometric mean", [""] * (1 + len(names)) + means)


def _details(figures: dict[str, Any]) -> Iterator[str]:
    """The lines under a Krylov row: each contestant's speed-up over SciPy, and its iterations."""
    if "scipy" in figures:
        speedups = [figures["scipy"]["value"] / figure["value"] for figure in figures.values()]
        yield _line("    vs scipy", ["", *(f"{speedup:.2f}x" for speedup in speedups)])
    for key, label in COUNTS.items():
        if key in figures[US]:
            yield _line(
                f"    {label}", ["", *(str(each.get(key, "")) for each in figures.values())]
            )


def _line(label: str, cells: list[str]) -> str:
    return f"{label:<38}" + "".join(f" {cell:>12}" for cell in cells)
