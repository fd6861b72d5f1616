"""The `Profile` of a supernodal factor, in two loops over the squares of its entries."""

from typing import NamedTuple

from blocksolve._runtime.jit import inline, task
from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.symbolic.supernodes import Panels
from blocksolve.backends.cpu.direct.supernodal.panels import Panel, open_panel, strip_of
from blocksolve.backends.cpu.llvm.spans import Span, numbers, read_at, vectors
from blocksolve.backends.cpu.llvm.vectors import Lanes, Vector, fma, fold, keep, lane, zero_like
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import Profile


class Profiling(NamedTuple):
    panels: Panels
    panel_start: Indices
    apart: int  # see `half_of`
    lanes: Lanes
    signed: bool
    storage: Array
    room: Array


@task
def profile_panels(worker: int, workers: int, job: Profiling, out: Profile) -> None:
    """One worker fills these rows of `out`. `room` holds a diagonal, and then a panel's sums."""
    panels, panel_start, lanes, signed = job.panels, job.panel_start, job.lanes, job.signed
    count, n, row = len(panels.height), len(panels.caller_row), panels.caller_row
    diagonal, sums = job.room, vectors(job.room, n, lanes)
    for world in range(len(out.pivots)):
        factor = numbers(job.storage, world * (panel_start[count] + job.apart))
        at = world * out.pivots.shape[1]
        pivots, weights = numbers(out.pivots, at), numbers(out.weights, at)
        for j in range(n):
            diagonal[j] = 1 / (factor[j] * factor[j])
            pivots[row[j]] = -diagonal[j] if signed and factor[j] < 0 else diagonal[j]
        if signed:
            continue
        for p in range(count):
            _add_rows(open_panel(panels, panel_start, factor, p), diagonal, lanes)
        for j in range(n):
            numbers(out.diagonal, at)[row[j]] = diagonal[j]
            diagonal[j] = 1 / diagonal[j]
        for p in range(count):
            panel = open_panel(panels, panel_start, factor, p)
            _weigh_columns(panel, diagonal, sums, lanes)
            for j in range(panel.first, panel.first + panel.width):
                weights[row[j]] = fold(sums[j - panel.first]) + pivots[row[j]] * diagonal[j]


@inline
def _below_diagonal(strip: Span, k: int, top: int, lanes: Lanes) -> Vector:
    return strip[k] if k < top else keep(strip[k], k + 1 - top, len(lanes))


@inline
def _add_rows(panel: Panel, diagonal: Span, lanes: Lanes) -> None:
    for top in range(0, panel.height, len(lanes)):
        strip = strip_of(panel, top, lanes)
        squares = zero_like(strip[0])
        for k in range(min(top + len(lanes), panel.width)):
            entries = _below_diagonal(strip, k, top, lanes)
            squares = fma(squares, entries, entries)
        for i in range(top, min(top + len(lanes), panel.height)):
            diagonal[panel.rows[i]] += lane(squares, i - top)


@inline
def _weigh_columns(panel: Panel, inverse: Span, sums: Span, lanes: Lanes) -> None:
    for k in range(panel.width):
        sums[k] = zero_like(sums[0])
    for top in range(0, panel.height, len(lanes)):
        strip, live = strip_of(panel, top, lanes), min(panel.height - top, len(lanes))
        scales = read_at(inverse, numbers(panel.rows, top), live, lanes)
        for k in range(min(top + len(lanes), panel.width)):
            entries = _below_diagonal(strip, k, top, lanes)
            sums[k] = fma(sums[k], entries * scales, entries)
