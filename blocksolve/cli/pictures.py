"""The pictures of `--plot`. This is the only module that imports matplotlib."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator

from blocksolve.cli.output import replacing, suffix
from blocksolve.cli.report import Report
from blocksolve.direct.plan import BLOCK_KINDS

# Of Okabe and Ito's palette, which stays distinct under colour blindness.
COLOURS = {"diagonal": "#009e73", "dense": "#d55e00", "sparse": "#0072b2"}
# A pixel with a single entry is still this dark.
FAINTEST = 0.35
# More right-hand sides than this would only hide one another.
MOST_CURVES = 8
DOTS_PER_INCH = 110


def draw_patterns(path: str, report: Report, matrix: np.ndarray, factor: np.ndarray | None) -> None:
    """The matrix beside its factor, from the counts of `density`."""
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    panels = figure.subplots(1, 1 if factor is None else 2, squeeze=False)[0]
    name = Path(report["matrix"]).name
    _draw_density(panels[0], matrix, report["shape"], f"{name}: {report['nnz']:,} stored entries")
    if factor is not None:
        ordering, cost = next(iter(report["orderings"].items()))
        title = f"factor, ordering {ordering}: {cost['factor_nnz']:,} entries"
        _draw_density(panels[1], factor, report["shape"], title)
        keys = [
            Patch(color=COLOURS[kind], label=f"{kind} blocks: {of['count']:,}")
            for kind, of in report["blocks"].items()
        ]
        figure.legend(
            handles=keys, loc="outside lower center", ncols=len(BLOCK_KINDS), frameon=False
        )
    _save(figure, path)


def _draw_density(axes: Any, counts: np.ndarray, shape: tuple[int, int], title: str) -> None:
    """A pixel has the colour of its commonest class, and darkens with its entries."""
    total = counts.sum(axis=0)
    depth = FAINTEST + (1 - FAINTEST) * np.log1p(total) / np.log1p(max(total.max(), 1))
    colours = np.array([to_rgb(COLOURS[kind]) for kind in BLOCK_KINDS])[counts.argmax(axis=0)]
    image = np.dstack([colours, np.where(total > 0, depth, 0)])
    height, width = (max(n, 1) - 0.5 for n in shape)
    aspect = "equal" if shape[0] == shape[1] else "auto"
    axes.imshow(image, extent=(-0.5, width, height, -0.5), interpolation="nearest", aspect=aspect)
    axes.set_title(title, parse_math=False)
    axes.spines[:].set(color="gray", zorder=-1)  # under the image, whose last rows they would hide
    _count_along(axes.xaxis)
    _count_along(axes.yaxis)


def draw_solution(
    path: str, report: Report, x: np.ndarray, residual: np.ndarray, history: np.ndarray | None
) -> None:
    """`x` beside the convergence of an iterative solve, or the residual of a direct one."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    title = f"{Path(report['matrix']).name}, {report['method']}: residual {report['residual']:.1e}"
    figure.suptitle(title, parse_math=False)
    _draw_curves(left, x, "row", "x")
    A = "Aᵀ" if report["transpose"] else "A"
    if history is None:
        _draw_curves(right, residual, "row", f"b − {A} x")
    else:
        _draw_curves(right, history.T, "iteration", f"‖b − {A} x‖ / ‖b‖")
        if report["rtol"] > 0:
            right.axhline(report["rtol"], color="gray", linestyle="--", label="rtol")
            right.legend(frameon=False)
        right.set_yscale("log", nonpositive="clip")
    _save(figure, path)


def _draw_curves(axes: Any, columns: np.ndarray, along: str, name: str) -> None:
    axes.plot(columns if columns.ndim == 1 else columns[:, :MOST_CURVES], linewidth=1)
    axes.set(xlabel=along, ylabel=name)
    axes.grid(alpha=0.3)
    _count_along(axes.xaxis)


def _count_along(axis: Any) -> None:
    axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(EngFormatter(sep=""))


def _save(figure: Figure, path: str) -> None:
    with replacing(path) as file:
        figure.savefig(file, format=suffix(path)[1:], dpi=DOTS_PER_INCH)
