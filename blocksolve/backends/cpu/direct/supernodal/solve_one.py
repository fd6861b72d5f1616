"""Substitutions with a supernodal factor for one right-hand side, a strip of rows to a vector.

The tree is cut into *pieces*, which threads take by ticket: whole subtrees, and the single panels
above them. Going forward, a piece sums its updates of later rows in its worker's `pending`, and
then exports them. A panel above collects exports in the order of its updates, so the bits depend on
the pieces alone. Going backward, a piece only reads the rows above it. It leaves its `Evidence`,
and one last turn adds that up and judges each block.
"""

from typing import NamedTuple

from blocksolve._runtime.jit import inline, task
from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.symbolic.supernodes import Panels
from blocksolve.backends.cpu.direct.supernodal.panels import (
    Panel,
    diagonal_of,
    halves_of,
    open_panel,
    strip_of,
)
from blocksolve.backends.cpu.direct.work import (
    Work,
    add_evidence,
    add_row,
    is_chosen,
    judge,
    no_evidence,
)
from blocksolve.backends.cpu.llvm.atomics import atomic_add
from blocksolve.backends.cpu.llvm.spans import (
    Span,
    numbers,
    prefetch,
    read_at,
    short_loop,
    vectors,
)
from blocksolve.backends.cpu.llvm.triangles import TRIANGLE_ROWS, substitute
from blocksolve.backends.cpu.llvm.vectors import Lanes, Vector, fma, fold, keep, lane, zero_like
from blocksolve.backends.cpu.runtime.arrays import own_row
from blocksolve.backends.cpu.runtime.scheduler import take_ticket, wait_for
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import LOWER_HALF, TRANSPOSED, UPPER_HALF, Evidence

FORWARD, BACKWARD = 1, 2  # a piece's progress, once it has gone that way
STRIPS_AHEAD = 24  # how far the factor is prefetched, in columns of strips
# From memory, long runs come a quarter faster if the hardware is left to prefetch them. So the
# panels of at least this width are, in a factor of at least this many numbers.
WIDE_COLUMNS, UNCACHED_NUMBERS = 32, 2**21


class Subtrees(NamedTuple):
    first: Indices  # by piece: its panels are first : root + 1
    root: Indices
    whole: int  # the pieces from this one on are single panels, with children in other pieces
    export: Indices  # by panel: where a root's rows are among the exports, or -1
    exported: int
    postorder: Indices  # of the pieces


class Solving(NamedTuple):
    panels: Panels
    panel_start: Indices
    apart: int  # see `half_of`
    pieces: Subtrees
    progress: Indices  # by system and root; empty if each worker takes whole systems
    lanes: Lanes
    storage: Array
    solutions: Array  # a row for each system, or else for each worker: x, and then the exports
    scratch: Array  # a row for each worker: `pending`, which is zero between pieces, and sums
    evidence: Array  # float64, in as many rows as `solutions`: each piece's


@task
def solve_subtrees(worker: int, workers: int, job: Solving, work: Work) -> None:
    """The owner of a piece writes its rows of x and of `work.x`, its exports and its evidence.

    A system's turns are its pieces forward, the same backward, and the judgement.
    """
    panels, pieces, shares = job.panels, job.pieces, len(job.progress) > 0
    count, n, lanes = len(pieces.root), len(panels.caller_row), job.lanes
    pending = own_row(job.scratch, worker)
    sums = vectors(pending, (n + len(lanes)) & -len(lanes), lanes)
    for j in range(n):  # a fork may have copied them in the middle of another thread's solve
        pending[j] = 0
    while True:
        system, turn = divmod(take_ticket(work.board), 2 * count + 1 if shares else 1)
        world, column = divmod(system, work.columns)
        if world >= work.worlds:
            return
        x = own_row(job.solutions, system if shares else worker)
        swaps = work.operation == TRANSPOSED
        lower, upper = halves_of(job.storage, job.panel_start, job.apart, world, swaps)
        evidence = own_row(job.evidence, system if shares else worker)
        at, done = world * work.n * work.columns + column, system * len(panels.height)
        for stage in range(turn, min(turn + 1, 2 * count) if shares else 2 * count):
            piece = min(stage, 2 * count - 1 - stage)
            first, root = pieces.first[piece], pieces.root[piece]
            if not is_chosen(work, world, panels.caller_row[panels.first[root]]):
                continue
            if stage < count:
                _read(panels, first, root, numbers(work.b, at), work.columns, x)
                if work.operation != UPPER_HALF:
                    if piece >= pieces.whole:
                        _collect(job, root, done, x, work)
                    _go_forward(job, first, root, lower, x, pending, sums)
            else:
                above = panels.parent[root]
                if shares:
                    wait_for(work.board, job.progress, done + root, FORWARD)
                if shares and above >= 0:
                    wait_for(work.board, job.progress, done + above, BACKWARD)
                _go_backward(job, first, root, upper, x, sums, work)
                diagonal = diagonal_of(lower, job.panel_start)
                found = _write(panels, first, root, x, diagonal, at, work)
                for k in range(len(found)):
                    evidence[piece * len(found) + k] = found[k]
            if shares:
                atomic_add(job.progress, done + root, 1)
        if work.rcond and (turn == 2 * count or not shares):
            _judge_blocks(job, evidence, done, world, work)


@inline
def _read(panels: Panels, first: int, root: int, b: Span, stride: int, x: Span) -> None:
    row, column = panels.caller_row, panels.first
    for j in range(column[first], column[root + 1]):
        x[j] = b[row[j] * stride]


@inline
def _write(
    panels: Panels, first: int, root: int, x: Span, diagonal: Span, at: int, work: Work
) -> Evidence:
    """The system starts `at` this place in `work.b` and `work.x`."""
    row, column, sums = panels.caller_row, panels.first, no_evidence()
    b, out = numbers(work.b, at), numbers(work.x, at)
    for j in range(column[first], column[root + 1]):
        place = row[j] * work.columns
        sums = add_row(sums, diagonal[j], x[j], b[place])
        out[place] = x[j]
    return sums


@inline
def _judge_blocks(job: Solving, evidence: Span, done: int, world: int, work: Work) -> None:
    panels, pieces, sums = job.panels, job.pieces, no_evidence()
    for place in range(len(pieces.root)):
        piece = pieces.postorder[place]
        root = pieces.root[piece]
        row, own = panels.caller_row[panels.first[root]], numbers(evidence, piece * len(sums))
        if not is_chosen(work, world, row):
            continue
        if len(job.progress):
            wait_for(work.board, job.progress, done + root, BACKWARD)
        sums = add_evidence(sums, Evidence(own[0], own[1], own[2], own[3]))
        if panels.parent[root] < 0:
            judge(work, world, row, sums)
            sums = no_evidence()


@inline
def _collect(job: Solving, p: int, done: int, x: Span, work: Work) -> None:
    updates, exports = job.panels.updates, numbers(x, len(job.panels.caller_row) + len(job.lanes))
    for u in range(updates.start[p], updates.start[p + 1]):
        source = updates.source[u]
        start = job.pieces.export[source]
        if start >= 0:
            if len(job.progress):
                wait_for(work.board, job.progress, done + source, FORWARD)
            rows = numbers(job.panels.rows, job.panels.row_start[source])
            for i in range(updates.first[u], updates.stop[u]):
                x[rows[i]] -= exports[start + i]


@inline
def _reach(job: Solving, panel: Panel) -> int:
    wide = panel.width >= WIDE_COLUMNS and len(job.storage) >= UNCACHED_NUMBERS
    return 0 if wide else STRIPS_AHEAD


@inline
def _go_forward(
    job: Solving, first: int, root: int, factor: Span, x: Span, pending: Span, sums: Span
) -> None:
    for p in range(first, root + 1):
        panel = open_panel(job.panels, job.panel_start, factor, p)
        _forward(panel, x, pending, sums, _reach(job, panel), job.lanes)
    panel = open_panel(job.panels, job.panel_start, factor, root)
    start = len(job.panels.caller_row) + len(job.lanes) + job.pieces.export[root]
    for i in range(panel.width, panel.height):
        x[start + i], pending[panel.rows[i]] = pending[panel.rows[i]], 0


@inline
def _forward(panel: Panel, x: Span, pending: Span, sums: Span, ahead: int, lanes: Lanes) -> None:
    own = numbers(x, panel.first)
    for top in range(0, panel.height, len(lanes)):
        strip, stop = strip_of(panel, top, lanes), min(top + len(lanes), panel.width)
        update = _times(strip, own, min(top, panel.width), ahead)
        for first in range(top, stop, TRIANGLE_ROWS):
            short_loop()
            count, k = min(stop - first, TRIANGLE_ROWS), first - top
            sums[0] = (
                vectors(own, top, lanes)[0] - vectors(pending, panel.first + top, lanes)[0] - update
            )
            L, inverse = numbers(strip, first * len(lanes) + k), numbers(panel.inverse, first)
            substitute(numbers(sums, k), numbers(own, first), L, inverse, count, 1, 1, len(lanes))
            for j in range(first, first + count):
                short_loop()
                prefetch(strip, j + STRIPS_AHEAD)
                pending[panel.first + j] = 0
                update = fma(update, strip[j], own[j])  # spoils only the lanes that are done with
        if panel.width <= top and top + len(lanes) <= panel.height:
            for k in range(len(lanes)):
                pending[panel.rows[top + k]] += lane(update, k)
        else:
            sums[0] = update
            for i in range(max(top, panel.width), min(top + len(lanes), panel.height)):
                short_loop()
                pending[panel.rows[i]] += numbers(sums, 0)[i - top]


@inline
def _times(strip: Span, x: Span, count: int, ahead: int) -> Vector:
    """The first columns of a strip times x, in two sums so that neither waits for the other."""
    even = odd = zero_like(strip[0])
    for k in range(0, count - 1, 2):
        short_loop()
        prefetch(strip, k + ahead)
        prefetch(strip, k + ahead + 1)
        even, odd = fma(even, strip[k], x[k]), fma(odd, strip[k + 1], x[k + 1])
    if count & 1:
        prefetch(strip, count - 1 + ahead)
        even = fma(even, strip[count - 1], x[count - 1])
    return even + odd


@inline
def _go_backward(
    job: Solving, first: int, root: int, factor: Span, x: Span, sums: Span, work: Work
) -> None:
    for p in range(-1 if work.operation == LOWER_HALF else root, first - 1, -1):
        panel = open_panel(job.panels, job.panel_start, factor, p)
        _backward(panel, x, sums, work.rule.has_signs, _reach(job, panel), job.lanes)


@inline
def _backward(panel: Panel, x: Span, sums: Span, signed: bool, ahead: int, lanes: Lanes) -> None:
    """It reads the panel from its end, as it does the factor. `sums` has a vector a column."""
    own = numbers(x, panel.first)
    for k in range(panel.width):
        sums[k] = zero_like(sums[0])
    for top in range((panel.height - 1) & -len(lanes), -1, -len(lanes)):
        strip, live = strip_of(panel, top, lanes), min(panel.height - top, len(lanes))
        rows = numbers(panel.rows, top)
        if top >= panel.width and live == len(lanes):
            known = read_at(x, rows, len(lanes), lanes)
        elif top + live > panel.width:
            known = keep(read_at(x, rows, live, lanes), panel.width - top, live)
        else:
            known = zero_like(sums[0])
        if top < panel.width:
            known = _finish_strip(panel, top, own, known, sums, signed, lanes)
        for k in range(min(top, panel.width) - 1, -1, -1):
            short_loop()
            prefetch(strip, k - ahead)
            sums[k] = fma(sums[k], strip[k], known)


@inline
def _finish_strip(
    panel: Panel, top: int, own: Span, known: Vector, sums: Span, signed: bool, lanes: Lanes
) -> Vector:
    """Solve for the columns whose diagonal is in this strip. Return `known` with them in it."""
    strip, stop = strip_of(panel, top, lanes), min(top + len(lanes), panel.width)
    while stop > top:
        first, last = (stop - 1) & -TRIANGLE_ROWS, stop - 1
        for j in range(last, first - 1, -1):
            short_loop()
            prefetch(strip, j - STRIPS_AHEAD)
            y = -own[j] if signed and panel.inverse[j] < 0 else own[j]
            own[j] = y - fold(fma(sums[j], keep(strip[j], stop - top, len(lanes)), known))
        x, L = numbers(own, last), numbers(strip, last * len(lanes) + last - top)
        substitute(x, x, L, numbers(panel.inverse, last), stop - first, -1, -len(lanes), -1)
        if first:
            known = known + keep(vectors(own, top, lanes)[0], first - top, stop - top)
        stop = first
    return known
