"""How a panel is stored, and the register-blocked product that all its arithmetic runs on.

A panel is cut into *strips* of a cache line's rows. A strip holds its columns one after another, so
it is already packed as the product reads it: nothing is copied before an update. The last strip is
padded with zeros. What lies above the diagonal is never used.

An LU factor is L S Mᵀ. Its two *halves*, L and M, are each stored as a symmetric factor is. Each
is the other's *twin*. A symmetric factor has one half, which is its own twin.
"""

import math
from typing import NamedTuple

import numpy as np

from blocksolve._runtime.jit import inline
from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.symbolic.supernodes import Panels
from blocksolve.backends.cpu.llvm.spans import (
    Span,
    numbers,
    prefetch_far,
    read_stacked,
    short_loop,
    vectors,
)
from blocksolve.backends.cpu.llvm.vectors import Lanes, Vector, fma, zero_like

# Six sums of two registers each hide the multiply-add's latency within AVX2's sixteen registers.
TILE_COLUMNS = 6
# A processor whose register holds a whole strip has 32 registers, so it multiplies a *stack* of
# this many strips at once. With fewer, the loads cannot keep up with the multiply-adds.
STACKED_STRIPS = 4

Flag = tuple[int, ...]  # a truth that is known when compiling: its length
Tile = tuple[Vector, Vector, Vector, Vector, Vector, Vector]
Halves = tuple[Span, Span]


class Blocking(NamedTuple):
    """What the product is specialised on."""

    lanes: Lanes  # a strip's rows
    stack: Lanes  # the most strips that are multiplied at once
    stacked: Lanes  # their rows
    signed: Flag  # whether each column counts with the sign of its pivot
    general: Flag  # whether there are two halves


class Product(NamedTuple):
    """Some strips of a panel, times the transposes of up to six of its twin's rows."""

    top: int
    strips: int
    first: int
    stop: int
    depth: int  # the columns that are summed over


class Panel(NamedTuple):
    values: Span
    twin: Span
    rows: Span
    inverse: Span  # by column: see `Tiles`
    first: int  # column
    width: int
    height: int


@inline
def open_panel(panels: Panels, panel_start: Indices, factor: Span, p: int) -> Panel:
    first = numbers(panels.first, p)
    rows = numbers(panels.rows, panels.row_start[p])
    values = numbers(factor, panel_start[p])
    inverse, height = numbers(factor, first[0]), panels.height[p]
    return Panel(values, values, rows, inverse, first[0], first[1] - first[0], height)


@inline
def half_of(panel: Panel, half: int, apart: int) -> Panel:
    """L's panel or M's, which is stored `apart` from it. Both go by L's reciprocals."""
    values, twin = numbers(panel.values, half * apart), numbers(panel.values, (1 - half) * apart)
    return Panel(values, twin, panel.rows, panel.inverse, panel.first, panel.width, panel.height)


@inline
def halves_of(storage: Span, panel_start: Indices, apart: int, world: int, swaps: bool) -> Halves:
    """Where a world's L is, and its M; or if the solve is transposed, its M and its L."""
    factor = numbers(storage, world * (panel_start[len(panel_start) - 1] + apart))
    return numbers(factor, apart * swaps), numbers(factor, apart * (1 - swaps))


@inline
def diagonal_of(factor: Span, panel_start: Indices) -> Span:
    """The matrix's diagonal, by column. It is the second half of what comes before the panels."""
    return numbers(factor, panel_start[0] // 2)


@inline
def strip_of(panel: Panel, top: int, lanes: Lanes) -> Span:
    """The columns of the strip whose first row is `top`."""
    return vectors(panel.values, top * panel.width, lanes)


@inline
def row_of(panel: Panel, row: int, lanes: Lanes) -> Span:
    """One row of the twin. Its entry in column k is at `k * len(lanes)`."""
    lane = row & (len(lanes) - 1)
    return numbers(panel.twin, (row - lane) * panel.width + lane)


@inline
def count_strips(top: int, bottom: int, blocking: Blocking) -> int:
    """How many of the strips in these rows are next multiplied at once."""
    return min((bottom - top - 1) // len(blocking.lanes) + 1, len(blocking.stack))


@inline
def with_signs(panel: Panel, product: Product, room: Span, blocking: Blocking) -> Panel:
    """The panel for products with these strips. If pivots have signs, a copy in `room` takes them.

    A sign inside the product would cost a fifth of its speed, and the copy serves many.
    """
    if not len(blocking.signed):
        return panel
    lanes = blocking.lanes
    for m in range(product.strips):
        strip = strip_of(panel, product.top + m * len(lanes), lanes)
        copy = vectors(room, m * len(lanes) * panel.width, lanes)
        for k in range(product.depth):
            short_loop()
            copy[k] = strip[k] * math.copysign(np.float32(1), panel.inverse[k])
    values = numbers(room, -product.top * panel.width)
    return Panel(values, panel.twin, panel.rows, panel.inverse, panel.first, panel.width, 0)


@inline
def multiply(panel: Panel, product: Product, ahead: Span, out: Span, blocking: Blocking) -> None:
    """Column c of strip m goes to `out[c * len(stack) + m]`.

    A stack is so fast that it would wait for memory, so it prefetches the strip `ahead` meanwhile.
    """
    lanes, stack = blocking.lanes, blocking.stack
    if len(stack) > 1 and product.strips > 1:
        tile = _sum(panel, product, ahead, lanes, stack)
        stacks = vectors(out, 0, blocking.stacked)
        for c in range(TILE_COLUMNS):
            stacks[c] = tile[c]
    else:
        single = _sum(panel, product, ahead, lanes, (0,))
        for c in range(TILE_COLUMNS):
            out[c * len(stack)] = single[c]


@inline
def _sum(panel: Panel, product: Product, ahead: Span, lanes: Lanes, stack: Lanes) -> Tile:
    """Rows past the product's last repeat it."""
    strip, first, last = strip_of(panel, product.top, lanes), product.first, product.stop - 1
    r0, r1 = row_of(panel, first, lanes), row_of(panel, min(first + 1, last), lanes)
    r2, r3 = row_of(panel, min(first + 2, last), lanes), row_of(panel, min(first + 3, last), lanes)
    r4, r5 = row_of(panel, min(first + 4, last), lanes), row_of(panel, min(first + 5, last), lanes)
    s0 = s1 = s2 = s3 = s4 = s5 = zero_like(read_stacked(strip, 0, 0, 1, stack))
    for k in range(product.depth):
        a, at = read_stacked(strip, k, panel.width, product.strips, stack), k * len(lanes)
        if len(stack) > 1:
            prefetch_far(ahead, k)
        s0, s1, s2 = fma(s0, a, r0[at]), fma(s1, a, r1[at]), fma(s2, a, r2[at])
        s3, s4, s5 = fma(s3, a, r3[at]), fma(s4, a, r4[at]), fma(s5, a, r5[at])
    return s0, s1, s2, s3, s4, s5
