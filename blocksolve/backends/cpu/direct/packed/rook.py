"""Dense L D Lᵀ with rook pivoting, one block in each vector lane, or one alone.

The lower triangle of a square is stored by columns: the reciprocal of a pivot, and then L D. A lane
whose pivot is weak looks for a better one by itself. It exchanges two rows and columns, and may
rotate two more, so that all lanes go on with an ordinary pivot. Earlier columns stay as they are,
and a solve repeats these `_Moves` on its way. See `Backend.symmetric_squares`.
"""

from typing import NamedTuple

from blocksolve._runtime.jit import inline
from blocksolve.backends.cpu.direct.packed.packs import Pack, Shape, Traffic, is_padding, retire
from blocksolve.backends.cpu.direct.packed.squares import exchange_one, less_dot, subtract
from blocksolve.backends.cpu.direct.rotations import diagonalize
from blocksolve.backends.cpu.direct.work import Work, perturb_pivot
from blocksolve.backends.cpu.llvm.spans import Span, later, numbers, short_loop
from blocksolve.backends.cpu.llvm.vectors import (
    Lanes,
    absolute,
    at_least,
    exceeds,
    not_positive,
    not_zero,
    zero_like,
)
from blocksolve.backends.protocols.direct import (
    DOMINANT_SHARE,
    NULL_EPSILONS,
    NULL_EPSILONS_PER_ROW,
)

# A column's `_Moves`. Rows are given by their distance from its own, so 0 stands for no move.
EXCHANGED, ROTATED, COSINE, SINE = range(4)
SHAPE = Shape(halves=1, per_row=4)


class Symmetric(NamedTuple):
    wide: Lanes  # see squares.py


class _Rest(NamedTuple):
    """What is left to factor in one lane. Its first column has the next pivot."""

    entries: Span
    size: int
    down: int  # the strides of its numbers
    across: int


@inline
def factor(
    tables: Symmetric, pack: Pack, L: Span, room: Span, traffic: Traffic, work: Work, lanes: Lanes
) -> None:
    n = pack.size
    null = max(NULL_EPSILONS, NULL_EPSILONS_PER_ROW * n) * work.rule.epsilon
    for k in range(n):
        column, moves, largest = later(L, k * n + k), _moves_of(pack, L, k), zero_like(L[0])
        moves[EXCHANGED] = moves[ROTATED] = moves[COSINE] = moves[SINE] = largest
        for i in range(1, n - k):
            short_loop()
            largest = at_least(absolute(column[i]), largest)
        weak = exceeds(largest * DOMINANT_SHARE, absolute(column[0]))
        for lane in range(len(lanes) if weak else 0):
            short_loop()
            if weak >> lane & 1:
                rest = _Rest(numbers(column, lane), n - k, len(lanes), n * len(lanes))
                _bring_pivot(rest, numbers(moves, lane))
        size = absolute(column[0]) + (column[0] - column[0])
        small = not_positive(size - min(null, work.rule.absolute))
        _perturb(pack, k, small, numbers(column, 0), work, lanes)
        column[0] = inverse = 1 / column[0]
        for j in range(1, n - k):
            target, source = later(column, j * n + j), later(column, j)
            subtract(target, source, n - k - j, source[0] * inverse, lanes, tables.wide)
    for e in range(pack.length):
        short_loop()
        retire(L, e, traffic)


@inline
def _moves_of(pack: Pack, L: Span, k: int) -> Span:
    return later(L, pack.stored + 1 + (SINE + 1) * k)


@inline
def _perturb(pack: Pack, j: int, small: int, pivot: Span, work: Work, lanes: Lanes) -> None:
    for k in range(len(lanes) if small else 0):
        short_loop()
        if is_padding(pack, k):
            pivot[k] = pivot[k - 1]
        elif small >> k & 1:
            row = pack.rows[pack.row_start[k] + j]
            pivot[k] = perturb_pivot(work, pack.world[k], row, pivot[k], pivot[k])


@inline
def _at(rest: _Rest, i: int, j: int) -> int:
    return max(i, j) * rest.down + min(i, j) * rest.across


@inline
def _bring_pivot(rest: _Rest, moves: Span) -> None:
    """Walk from each column to that of its largest entry, until the entry stops growing."""
    A, first, size = rest.entries, -1, -1.0
    second = first + 1
    while True:
        largest, row = _largest_beside(rest, second)
        if not abs(A[_at(rest, second, second)]) < DOMINANT_SHARE * largest:
            first = second
            break
        if not largest > size:
            break
        first, second, size = second, row, largest
    moves[EXCHANGED * rest.down] = first
    for i in range(1, rest.size if first else 0):
        short_loop()
        own, other = i * (i != first) * rest.down, _at(rest, i, first)
        A[own], A[other] = A[other], A[own]
    if second != first:
        _rotate(rest, second or first, moves)


@inline
def _largest_beside(rest: _Rest, j: int) -> tuple[float, int]:
    """The largest entry of a column off its diagonal, and the first row that has it."""
    largest, row = 0.0, j
    for i in range(rest.size):
        short_loop()
        size = 1.0 * abs(rest.entries[_at(rest, i, j)])
        if size > largest and i != j:
            largest, row = size, i
    return largest, row


@inline
def _rotate(rest: _Rest, j: int, moves: Span) -> None:
    """Rotate the first row and column with row and column j."""
    A, beside, diagonal = rest.entries, j * rest.down, _at(rest, j, j)
    c, s, A[0], A[diagonal] = diagonalize(1.0 * A[0], 1.0 * A[beside], 1.0 * A[diagonal])
    A[beside] = 0
    moves[ROTATED * rest.down], moves[COSINE * rest.down], moves[SINE * rest.down] = j, c, s
    for i in range(1, rest.size):
        short_loop()
        if i != j:
            u, v = i * rest.down, _at(rest, i, j)
            A[u], A[v] = c * A[u] - s * A[v], s * A[u] + c * A[v]


@inline
def solve(
    tables: Symmetric, pack: Pack, L: Span, x: Span, column: int, work: Work, lanes: Lanes
) -> None:
    """In place on x, which holds this column of b."""
    n = pack.size
    for k in range(n):
        pivot, moves = later(L, k * n + k), _moves_of(pack, L, k)
        if not_zero(moves[EXCHANGED]):
            exchange_one(later(x, k), later(moves, EXCHANGED), lanes)
        _turn(later(x, k), moves, 1.0, lanes)
        subtract(later(x, k + 1), later(pivot, 1), n - k - 1, x[k] * pivot[0], lanes, tables.wide)
    for k in range(n - 1, -1, -1):
        moves = _moves_of(pack, L, k)
        x[k] = less_dot(x[k], later(L, k * n), x, k + 1, n) * L[k * n + k]
        _turn(later(x, k), moves, -1.0, lanes)
        if not_zero(moves[EXCHANGED]):
            exchange_one(later(x, k), later(moves, EXCHANGED), lanes)


@inline
def _turn(x: Span, moves: Span, way: float, lanes: Lanes) -> None:
    """Rotate x[0] with its partner, in each lane that has one."""
    for k in range(len(lanes) if not_zero(moves[ROTATED]) else 0):
        short_loop()
        own, move = numbers(x, k), numbers(moves, k)
        other = int(move[ROTATED * len(lanes)]) * len(lanes)
        if other:
            c, s = 1.0 * move[COSINE * len(lanes)], way * move[SINE * len(lanes)]
            own[0], own[other] = c * own[0] - s * own[other], s * own[0] + c * own[other]


@inline
def profile(
    tables: Symmetric, pack: Pack, L: Span, diagonal: Span, pivots: Span, weights: Span
) -> None:
    for j in range(pack.size):
        short_loop()
        diagonal[j] = pivots[j] = weights[j] = 1 / L[j * pack.size + j]
