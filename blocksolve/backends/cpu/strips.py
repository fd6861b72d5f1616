"""How a panel is stored, and the register-blocked product that all its arithmetic runs on.

A panel is cut into *strips* of one vector's rows. A strip holds its columns one after another, so
it is already packed as the product reads it: nothing is copied before an update. The last strip is
padded with zeros. What lies above the diagonal is never used.
"""

import math
from typing import NamedTuple

from blocksolve._jit import step
from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.supernodes import Panels
from blocksolve.backends.cpu.simd import Lanes, Vector, fma, zero_like
from blocksolve.backends.cpu.spans import Span, numbers, vectors

# Six sums of two registers each hide the multiply-add's latency within AVX2's sixteen registers.
TILE_COLUMNS = 6

Flag = tuple[int, ...]  # a truth that is known when compiling: its length
Tile = tuple[Vector, Vector, Vector, Vector, Vector, Vector]


class Panel(NamedTuple):
    values: Span
    rows: Span
    inverse: Span  # by column: see `Tiles`
    first: int  # column
    width: int
    height: int


@step
def open_panel(panels: Panels, panel_start: Indices, factor: Span, p: int) -> Panel:
    first = numbers(panels.first, p)
    rows = numbers(panels.rows, panels.row_start[p])
    values = numbers(factor, panel_start[p])
    inverse, height = numbers(factor, first[0]), panels.height[p]
    return Panel(values, rows, inverse, first[0], first[1] - first[0], height)


@step
def strip_of(panel: Panel, top: int, lanes: Lanes) -> Span:
    """The columns of the strip whose first row is `top`."""
    return vectors(panel.values, top * panel.width, lanes)


@step
def row_of(panel: Panel, row: int, lanes: Lanes) -> Span:
    """One row. Its entry in column k is at `k * len(lanes)`."""
    lane = row & (len(lanes) - 1)
    return numbers(panel.values, (row - lane) * panel.width + lane)


@step
def multiply(
    panel: Panel, top: int, first: int, last: int, depth: int, signed: Flag, lanes: Lanes
) -> Tile:
    """A strip times the transposes of the rows from `first`, over the first `depth` columns.

    Rows past `last` repeat it. If `signed`, each column counts with the sign of its pivot.
    """
    strip = strip_of(panel, top, lanes)
    r0, r1 = row_of(panel, first, lanes), row_of(panel, min(first + 1, last), lanes)
    r2, r3 = row_of(panel, min(first + 2, last), lanes), row_of(panel, min(first + 3, last), lanes)
    r4, r5 = row_of(panel, min(first + 4, last), lanes), row_of(panel, min(first + 5, last), lanes)
    s0 = s1 = s2 = s3 = s4 = s5 = zero_like(strip[0])
    for k in range(depth):
        a, at = strip[k], k * len(lanes)
        if len(signed):
            a = a * math.copysign(1.0, panel.inverse[k])
        s0, s1, s2 = fma(s0, a, r0[at]), fma(s1, a, r1[at]), fma(s2, a, r2[at])
        s3, s4, s5 = fma(s3, a, r3[at]), fma(s4, a, r4[at]), fma(s5, a, r5[at])
    return s0, s1, s2, s3, s4, s5
