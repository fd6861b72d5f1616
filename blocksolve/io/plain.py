"""The fast path for Matrix Market entries: SciPy's reader, on lines that it is known to read right.

That reader takes the longest number it can and ignores the rest of the line, so to it `1D2`, `1,5`
and `1 7` are all 1, and the line `1 1.5` is an entry of 0.5. It crashes on a NUL, on some last
lines with no line end, and on an array with no rows. So it gets only text that a finite automaton
has accepted, under a header of our own.
"""

import functools
import inspect
import io
import itertools
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import scipy.io

from blocksolve._jit import kernel

# Checked at a time: little enough to be in the cache still when SciPy copies it.
PIECE_BYTES = 1 << 18
# Each step of an automaton waits for the one before, so several run side by side.
LANES = 8
_REJECT, _LINE_START = 0, 1
_DIGITS, _BLANKS = "0123456789", " \t"
# Newer versions of SciPy ask which sparse class is wanted, and older ones cannot be told.
_OPTIONS = dict.fromkeys({"spmatrix"} & set(inspect.signature(scipy.io.mmread).parameters), False)


def read_plain(
    stream: IO[bytes], entries: int, shape: tuple[int, int] | None, has_values: bool
) -> list[np.ndarray] | None:
    """The rows, columns and values in the rest of `stream`, or None if anything there is unusual.

    With no `shape`, the lines hold values alone, and only those are returned.
    """
    field = "real" if has_values else "pattern"
    layout, sizes = ("array", (entries, 1)) if shape is None else ("coordinate", (*shape, entries))
    header = f"%%MatrixMarket matrix {layout} {field} general\n{' '.join(map(str, sizes))}\n"
    feed = _Feed(header.encode(), stream, _automaton(0 if shape is None else 2, has_values))
    try:
        read = scipy.io.mmread(io.BufferedReader(feed, PIECE_BYTES), **_OPTIONS)
    except (ValueError, OverflowError):  # too few or too many lines, or an index outside the matrix
        read = None
    if feed.error is not None:
        raise feed.error
    if read is None or not feed.is_complete:
        return None
    return [read.ravel()] if shape is None else [read.row, read.col, read.data]


class _Feed(io.RawIOBase):
    """A header and then whole, plain lines, which are checked while SciPy's threads parse others.

    It ends early at a piece that is not plain, and keeps an error from passing through SciPy's C++.
    """

    def __init__(self, header: bytes, stream: IO[bytes], table: np.ndarray) -> None:
        self.is_complete = False
        self.error: BaseException | None = None
        self._unread, self._pieces = memoryview(header), self._plain_pieces(stream, table)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            self._unread = self._unread or memoryview(next(self._pieces, b""))
        except BaseException as error:
            self.error = error
        size = min(len(buffer), len(self._unread))
        buffer[:size], self._unread = self._unread[:size], self._unread[size:]
        return size

    def _plain_pieces(self, stream: IO[bytes], table: np.ndarray) -> Iterator[bytes]:
        while piece := stream.read(PIECE_BYTES) + stream.readline():
            piece = piece if piece.endswith(b"\n") else piece + b"\n"
            if not _is_plain(piece, table):
                return
            yield piece
        self.is_complete = True


@functools.cache
def _automaton(indices: int, has_value: bool) -> np.ndarray:
    """The next state, by state and byte, for lines of so many indices and perhaps a value."""
    moves: dict[str, dict[str, str]] = {"reject": {}}
    for i in range(indices):
        moves[f"word {i}"] = {_BLANKS: f"word {i}", _DIGITS: f"index {i}"}
        moves[f"index {i}"] = {_DIGITS: f"index {i}", _BLANKS: f"word {i + 1}"}
    last, ending = f"word {indices}", {_BLANKS: "end", "\r": "return", "\n": "word 0"}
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
    moves["end"], moves["return"] = ending, {"\n": "word 0"}
    moves["word 0"] |= {"\r": "return", "\n": "word 0"}

    states, table = list(moves), np.full((len(moves), 256), _REJECT, np.uint8)
    for state, exits in moves.items():
        for characters, target in exits.items():
            table[states.index(state), list(characters.encode())] = states.index(target)
    return table


def _is_plain(content: bytes, table: np.ndarray) -> bool:
    """Whether the automaton accepts `content`, which starts a line and ends one."""
    starts = [content.rfind(b"\n", 0, len(content) * lane // LANES) + 1 for lane in range(LANES)]
    steps = max(stop - start for start, stop in itertools.pairwise([*starts, len(content)]))
    states = np.full(LANES, _LINE_START, np.uint64)
    text = np.frombuffer(content, np.uint8)
    _run_lanes(text, table.ravel(), np.array(starts, np.uint64), steps, states)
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
