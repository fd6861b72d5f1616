"""Runs a whole Krylov solve on the calling thread, where calling each kernel would be most of it.

The passes, programs and products are those of `krylov.py` and `products.py`, to the bit.
"""

import enum
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from blocksolve._runtime.jit import index, inline, kernel
from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.storage.conversion import Product
from blocksolve.backends.cpu.iterative.krylov import (
    NANOSECONDS_PER_INSTRUCTION,
    NANOSECONDS_PER_NUMBER,
    compute_share,
    pass_share,
)
from blocksolve.backends.cpu.llvm.spans import numbers
from blocksolve.backends.cpu.runtime.arrays import as_input
from blocksolve.backends.cpu.runtime.threads import workers_for
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.iterative import Space

# A product of more entries is long beside the call of a kernel that suits its blocks and threads.
MOST_ENTRIES = 2**15
# Python gets control after this many turns, so that it can take a Ctrl-C.
TURNS_PER_CALL = 64
_NONE = np.frombuffer(b"", np.int32)


class Do(enum.IntEnum):
    """A line of a script is one of these, and its operands. A range is its first row and stop."""

    PASS = 0  # out, gate, the range of its terms, the range of its dots
    PROGRAM = 1  # the range of its code
    PRODUCT = 2  # source, target, gate, and rhs or -1, as in a `Matvec` of the solver's matrix
    CALL = 3  # the same, for any other operator
    WHEN = 4  # a register, and the line to go to if it is 0 in all systems
    TURN = 5  # the same, but it also goes there when no turn is left, and otherwise takes one
    JUMP = 6  # a line


class Script(NamedTuple):
    """Traces as int32 tables. The last three join those of all `VectorPass`es and `Program`s."""

    lines: Indices
    terms: Indices
    dots: Indices
    code: Indices


def is_for_one_thread(space: Space, vectors: int, instructions: int) -> bool:
    """Whether threads would not help a pass over so many vectors, nor a program of this length."""
    passing = NANOSECONDS_PER_NUMBER * vectors * space.vectors[0].size
    computing = NANOSECONDS_PER_INSTRUCTION * instructions * space.registers.shape[1]
    return workers_for(max(passing, computing), 2) == 1


def run_script(
    script: Script, space: Space, turns: int, rows: Product | None, values: Array
) -> Iterator[int]:
    """Yield each line whose operator the caller must apply. `rows` are the solver's, if stored."""
    vectors, registers, partials, scaling = space
    if rows is None or rows.blocksize > 1 or values.size * vectors.shape[-1] > MOST_ENTRIES:
        matrix = _NONE, _NONE, _NONE, as_input(vectors[:0])
    else:
        slots = _NONE if rows.slots is None else as_input(rows.slots)
        matrix = as_input(rows.start), as_input(rows.columns), slots, as_input(values)
    arguments = *script, vectors, registers, partials, *scaling, *matrix
    line, turns, end = 0, min(turns, 2**62), len(script.lines)
    while line < end:
        line, turns, calls = _run_lines(line, turns, *arguments)
        if calls:
            yield line - 1


@kernel
def _run_lines(
    line: int,
    turns: int,
    lines: Indices,
    terms: Indices,
    dots: Indices,
    code: Indices,
    space: Array,
    registers: Array,
    partials: Array,
    weights: Array,
    extremes: Array,
    start: Indices,
    columns: Indices,
    slots: Indices,
    values: Array,
) -> tuple[int, int, bool]:
    """Run from `line` on. Return the next line, the turns left, and whether the last is to call.

    With no `start`, a product is called too. The one thread owns all of the `Space`.
    """
    pause, worker, workers = turns - TURNS_PER_CALL, index(0), index(1)
    while line < len(lines) and turns > pause:
        at = numbers(lines, line * lines.shape[1])
        do, a, b, line = at[0], at[1], at[2], line + 1
        if do == Do.PROGRAM:
            no_constants = registers[0]
            compute_share(worker, workers, code[a:b], no_constants, registers, partials, extremes)
        elif do == Do.PASS:
            sums, products = terms[at[3] : at[4]], dots[at[5] : at[6]]
            pass_share(worker, workers, a, b, sums, products, space, registers, partials, weights)
        elif do == Do.PRODUCT and len(start):
            _multiply(start, columns, slots, values, space, a, b, registers[at[3]], at[4])
        elif do <= Do.CALL:
            return line, turns, True
        elif do == Do.JUMP:
            line = a
        elif _is_shut(registers[a]) or (do == Do.TURN and turns == 0):
            line = b
        elif do == Do.TURN:
            turns -= 1
    return line, turns, False


@inline
def _is_shut(gates: Array) -> bool:
    shut = True
    for system in range(len(gates)):
        shut &= gates[system] == 0
    return shut


@inline
def _multiply(
    start: Indices,
    indices: Indices,
    slots: Indices,
    values: Array,
    space: Array,
    source: int,
    target: int,
    gates: Array,
    rhs: int,
) -> None:
    """Entry `e` is a world's `values[e]`, or if there are `slots` its `values[slots[e]]`."""
    _, worlds, n, columns = space.shape
    pointer, column, slot = numbers(start, 0), numbers(indices, 0), numbers(slots, 0)
    for system in range(len(gates)):
        world, length = system // columns, worlds * n * columns
        A = numbers(values, len(values) // worlds * world)
        own = numbers(space, world * n * columns + system % columns)
        for i in range(n if gates[system] != 0 else 0):
            narrow, wide = space.dtype.type(0), 0.0
            for e in range(pointer[i], pointer[i + 1]):
                entry = A[slot[e] if len(slots) else e]
                x = own[source * length + column[e] * columns]
                if rhs < 0:
                    narrow += entry * x
                else:
                    wide += np.float64(entry) * x
            if rhs >= 0:
                narrow = space.dtype.type(gates[system] * (own[rhs * length + i * columns] - wide))
            own[target * length + i * columns] = narrow
