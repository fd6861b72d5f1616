"""Lines of numbers with blanks between them, read strictly: each word is a number or an error."""

import io
import itertools
import re
from collections.abc import Iterator

import numpy as np

from blocksolve.io.limits import COMPLEX

# A mark inside a word starts no comment, or Windows's 1.#INF would be read as 1.
_COMMENT = re.compile(r"[%#!](?<!\S.).*")
# Fortran's D, a typeset minus, and the end-of-file mark of DOS.
_SPELLINGS = str.maketrans({"D": "e", "d": "e", "−": "-", "\x1a": " "})
# Fortran leaves the letter out of an exponent of three digits: 0.15-102.
_BARE_EXPONENT = re.compile(r"(\.\d+)([+-]\d{3})\b")
_NUMBER = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.I | re.ASCII)
_IMAGINARY = re.compile(r"[\d.][ij]\)?$", re.I)
# Enough of a word or a line to recognise it in a one-line message.
QUOTED_CHARACTERS = 40


def read_table(text: str, first_line: int, width: int | None = None) -> np.ndarray:
    """The rows of `text`, which have `width` numbers each, or else as many as the first."""
    plain = _respell(without_comments(text))
    if not plain.strip():
        return np.empty((0, width or 1))
    try:
        table = np.loadtxt(io.StringIO(plain), comments=None, ndmin=2)
    except ValueError:
        _raise_first_fault(text, first_line, width)
        raise
    if width not in (None, table.shape[1]):
        _raise_first_fault(text, first_line, width)
    return table


def without_comments(text: str) -> str:
    """`text` with the same lines, less their comments."""
    return _COMMENT.sub("", text)


def is_number(word: str) -> bool:
    return _NUMBER.fullmatch(_respell(word)) is not None


def line_of_row(text: str, first_line: int, row: int) -> int:
    """The line of the file that gave a row of `read_table`."""
    return next(itertools.islice(_words_by_line(text, first_line), row, None))[0]


def quote(text: str) -> str:
    text = text.strip()
    return repr(text if len(text) <= QUOTED_CHARACTERS else f"{text[:QUOTED_CHARACTERS]}...")


def _respell(text: str) -> str:
    return _BARE_EXPONENT.sub(r"\1e\2", text.translate(_SPELLINGS))


def _words_by_line(text: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(io.StringIO(without_comments(text)), first_line):
        if words := line.replace("\x1a", " ").split():
            yield number, words


def _raise_first_fault(text: str, first_line: int, width: int | None) -> None:
    for number, words in _words_by_line(text, first_line):
        for word in itertools.filterfalse(is_number, words):
            if _IMAGINARY.search(word):
                raise TypeError(f"line {number}: {COMPLEX}")
            remedy = "; write a decimal point, and blanks between numbers" if "," in word else ""
            raise ValueError(f"line {number}: {quote(word)} is not a number{remedy}")
        width = width or len(words)
        if len(words) != width:
            expected = "1 number" if width == 1 else f"{width} numbers"
            is_last = number - first_line == text.count("\n")
            cause = "; the file is cut short" if is_last and len(words) < width else ""
            raise ValueError(
                f"line {number}: expected {expected}, but found {quote(' '.join(words))}{cause}"
            )
