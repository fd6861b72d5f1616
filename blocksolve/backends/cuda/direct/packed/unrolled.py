"""Writes one small tree pattern's factorization and substitutions as code. See unrolled.cu.

An entry is read when it is first updated, and written when its column is eliminated. So the
registers hold only the rows between the present column and the root.
"""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.symbolic.groups import Trees
from blocksolve.backends.cuda.runtime.launch import WARP, in_both_types

UNROLLED_THREADS = 128
STATIC_BYTES = 32 * WARP  # the kernel's own shared memory
# A thread has 255 registers. Addresses, multiples and the rule need the rest.
MOST_REGISTERS = 180
# More rows would not leave a solve in registers, and a longer text compiles slowly.
MOST_ROWS, MOST_MULTIPLY_ADDS = 64, 6000

FILE = "direct/packed/unrolled.cu"
INSTANCES: dict[str, tuple[str, ...]] = {
    FILE: (
        *in_both_types("run_unrolled_trees", "false"),
        *in_both_types("run_unrolled_trees", "true"),
    )
}

_STRUCT = """#define HAS_PATTERN
struct Pattern {{
static constexpr int ROWS = {rows}, STORED = {stored}, ENTRIES = {entries};
template <class T, class Invert>
static __device__ __forceinline__ void factor(T* L, Invert invert) {{\n{factor}\n}}
template <class T>
static __device__ __forceinline__ void forward(const volatile T* L, T* x) {{\n{forward}\n}}
template <class T>
static __device__ __forceinline__ void backward(const volatile T* L, T* x) {{\n{backward}\n}}
}};
"""

Column = dict[int, int]  # each row's entry, from the diagonal down


class Unrolled(NamedTuple):
    text: str
    multiply_adds: int  # of a factorization and a solve
    shared_bytes: int


def unroll(trees: Trees, group: int, itemsize: int) -> Unrolled | None:
    """None if the pattern is too large."""
    groups = trees.groups
    own = slice(*groups.column_start[group : group + 2])
    tops, counts = trees.diagonal[own].tolist(), trees.counts[own].astype(np.int64)
    multiply_adds = int(((counts - 1) * (counts + 4) // 2).sum())
    if len(tops) > MOST_ROWS or multiply_adds > MOST_MULTIPLY_ADDS:
        return None
    rows = trees.entry_row[slice(*groups.factor_start[group : group + 2])].tolist()
    given = set(groups.place[slice(*groups.entry_start[group : group + 2])].tolist())
    columns = [
        {rows[e]: e for e in range(top, top + count)}
        for top, count in zip(tops, counts.tolist(), strict=True)
    ]
    factor, most_held = _factor(columns, given)
    if most_held * itemsize // 4 > MOST_REGISTERS:
        return None
    bodies = {"factor": factor, "forward": _forward(columns), "backward": _backward(columns)}
    sizes = {"rows": len(tops), "stored": len(rows), "entries": len(given)}
    text = _STRUCT.format(**sizes, **{name: "\n".join(body) for name, body in bodies.items()})
    return Unrolled(text, multiply_adds, WARP * (len(rows) + 3 * len(tops) | 1) * itemsize)


def _factor(columns: list[Column], given: set[int]) -> tuple[list[str], int]:
    """The lines, and the most entries that they hold at once. Entry e is the variable `a{e}`."""
    lines: list[str] = []
    held: set[int] = set()
    most_held = 0

    def original(e: int) -> str:
        return f"L[{e}]" if e in given else "T(0)"

    def hold(e: int) -> str:
        if e not in held:
            held.add(e)
            lines.append(f"T a{e} = {original(e)};")
        return f"a{e}"

    for j, column in enumerate(columns):
        (_, top), *below = column.items()
        lines.append(
            f"{f'T r{j} = ' if below else ''}invert({j}, {top}, {hold(top)}, {original(top)});"
        )
        for _, e in below:
            lines.append(f"L[{e}] = {hold(e)};")
        for k, (target, e) in enumerate(below):
            lines.append(f"T m{e} = a{e} * r{j};")
            for row, other in below[k:]:
                entry = hold(columns[target][row])
                lines.append(f"{entry} -= m{e} * a{other};")
        most_held = max(most_held, len(held))
        held.difference_update(column.values())
    return lines, most_held


def _forward(columns: list[Column]) -> list[str]:
    return [
        f"T s{j} = x[{j}] * L[{e}];" if row == j else f"x[{row}] -= L[{e}] * s{j};"
        for j, column in enumerate(columns)
        for row, e in column.items()
        if len(column) > 1
    ]


def _backward(columns: list[Column]) -> list[str]:
    return [
        f"x[{j}] *= L[{e}];" if row == j else f"x[{j}] -= L[{e}] * x[{row}];"
        for j, column in reversed(list(enumerate(columns)))
        for row, e in reversed(column.items())
    ]
