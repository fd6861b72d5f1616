"""The fast path for Matrix Market entries: SciPy's reader, on lines that it is known to read right.

That reader takes the longest number it can and ignores the rest of the line, so to it `1D2`, `1,5`
and `1 7` are all 1, and the line `1 1.5` is an entry of 0.5. It crashes on a NUL, on some last
lines with no line end, and on an array with no rows. So it gets only text that a finite automaton
has accepted, under a header of our own.
"""

import functools
import inspect
import io

import numpy as np
import scipy.io

from blocksolve._jit import kernel

# Each step of an automaton waits for the one before, so several run side by side.
LANES = 8
_REJECT, _LINE_START = 0, 1
_DIGITS, _BLANKS = "0123456789", " \t"
# Newer versions of SciPy ask which sparse class is wanted, and older ones cannot be told.
_OPTIONS = dict.fromkeys({"spmatrix"} & set(inspect.signature(scipy.io.mmread).parameters), False)


def read_plain(
    text: str, shape: tuple[int, int] | None, has_values: bool
) -> list[np.ndarray] | None:
    """The rows, columns and values of the lines of `text`, or None if any line is not plain.

    With no `shape`, the lines hold values alone, and only those are returned.
    """
    if not text.isascii() or not text.endswith("\n"):
        return None
    body = text.encode()
    if not _is_plain(body, _automaton(0 if shape is None else 2, has_values)):
        return None
    lines = np.count_nonzero(np.frombuffer(body, np.uint8) == ord("\n"))
    field = "real" if has_values else "pattern"
    layout, sizes = ("array", (lines, 1)) if shape is None else ("coordinate", (*shape, lines))
    header = f"%%MatrixMarket matrix {layout} {field} general\n{' '.join(map(str, sizes))}\n"
    try:
        read = scipy.io.mmread(io.BytesIO(header.encode() + body), **_OPTIONS)
    except (ValueError, OverflowError):  # a blank line, or an index outside the matrix
        return None
    return [read.ravel()] if shape is None else [read.row, read.col, read.data]


@functools.cache
def _automaton(indices: int, has_value: bool) -> np.ndarray:
    """The next state, by state and byte, for lines of so many indices and perhaps a value."""
    moves: dict[str, dict[str, str]] = {"reject": {}}
    for i in range(indices):
        moves[f"word {i}"] = {_BLANKS: f"word {i}", _DIGITS: f"index {i}"}
        moves[f"index {i}"] = {_DIGITS: f"index {i}", _BLANKS: f"word {i + 1}"}
    last, ending = f"word {indices}", {_BLANKS: "end", "\n": "word 0"}
    if has_value:
        moves[last] = {_BLANKS: last, "-": "sign", _DIGITS: "whole", ".": "point"}
        moves["sign"] = {_DIGITS: "whole", ".": "point"}
        moves["whole"] = {_DIGITS: "whole", ".": "fraction", "eE": "e", **ending}
        moves["point"] = {_DIGITS: "fraction"}
        moves["fraction"] = {_DIGITS: "fraction", "eE": "e", **ending}
        moves["e"] = {"+-": "exponent's sign", _DIGITS: "exponent"}
        moves["exponent's sign"] = {_DIGITS: "exponent"}
        moves["exponent"] = {_DIGITS: "exponent", **ending}
    else:
        moves[f"index {indices - 1}"] |= ending
    moves["end"] = ending
    moves["word 0"]["\n"] = "word 0"

    states, table = list(moves), np.full((len(moves), 256), _REJECT, np.uint8)
    for state, exits in moves.items():
        for characters, target in exits.items():
            table[states.index(state), list(characters.encode())] = states.index(target)
    return table


def _is_plain(content: bytes, table: np.ndarray) -> bool:
    """Whether the automaton accepts `content`, which starts a line and ends one."""
    cuts = np.linspace(0, len(content), LANES, endpoint=False).astype(int)
    starts = np.array([content.rfind(b"\n", 0, cut) + 1 for cut in cuts], np.uint64)
    steps = int(np.diff(starts.astype(int), append=len(content)).max())
    states = np.full(LANES, _LINE_START, np.uint64)
    _run_lanes(np.frombuffer(content, np.uint8), table.ravel(), starts, steps, states)
    return _REJECT not in states


@kernel
def _run_lanes(
    text: np.ndarray, table: np.ndarray, starts: np.ndarray, steps: int, states: np.ndarray
) -> None:
    """Advance each lane. A short one runs on into the next one's lines, or repeats the last end."""
    last, row = np.uint64(len(text) - 1), np.uint64(256)
    for step in range(steps):
        for lane in range(LANES):
            byte = text[min(starts[lane] + np.uint64(step), last)]
            states[lane] = table[states[lane] * row + byte]
