"""Lines of numbers with blanks between them, read strictly: each word is a number or an error."""

import io
import itertools
import re
from collections.abc import Iterator

import numpy as np

from blocksolve.io.entries import COMPLEX

# A mark inside a word starts no comment, or Windows's 1.#INF would be read as 1. Nor does
# that of a spreadsheet's error, which stands for a value.
SPREADSHEET_ERROR = r"(N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE)!)"
_COMMENT = re.compile(rf"[%#!](?<!\S.)(?!{SPREADSHEET_ERROR}).*")
# Fortran's D, a typeset minus, and the end-of-file mark of DOS.
_SPELLINGS = str.maketrans({"D": "e", "d": "e", "−": "-", "\x1a": " "})
# Fortran leaves the letter out of an exponent of three digits: 0.15-102.
_BARE_EXPONENT = re.compile(r"(\.\d+)([+-]\d{3})\b")
_NUMBER = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.I | re.ASCII)
_IMAGINARY = re.compile(r"[\d.][ij]\)?$", re.I)
# Enough of a word or a line to recognise it in a one-line message.
QUOTED_CHARACTERS = 40
# Numbers that are all this long were printed by a program, as by %f or %e, and not typed.
PRINTED_CHARACTERS = 8
# The lines that the last number of a file is compared with.
COMPARED_LINES = 20


def read_numbers(text: str, first_line: int, width: int | None = None) -> np.ndarray:
    """The rows of `text`, which have `width` numbers each, or else as many as the first."""
    # Respelling takes longer than parsing, and what programs write seldom needs it.
    table = _parse(text, width)
    if table is None:
        table = _parse(_respell(without_comments(text)), width)
    if table is None:
        raise _first_fault(text, first_line, width)
    _refuse_cut_number(text, first_line)
    return table


def without_comments(text: str) -> str:
    """`text` with the same lines, less their comments."""
    return _COMMENT.sub("", text)


def is_number(word: str) -> bool:
    return _NUMBER.fullmatch(_respell(word)) is not None


def line_of_row(text: str, first_line: int, row: int) -> int:
    """The line of the file that gave a row of `read_numbers`."""
    return next(itertools.islice(_words_by_line(text, first_line), row, None))[0]


def quote(text: str) -> str:
    text = text.strip()
    return repr(text if len(text) <= QUOTED_CHARACTERS else f"{text[:QUOTED_CHARACTERS]}...")


def may_be_cut(line: int, word: str) -> ValueError:
    return ValueError(
        f"line {line}: the file seems to be cut short inside its last number, {quote(word)}; "
        "if it is whole, end that line with a line break"
    )


def _parse(text: str, width: int | None) -> np.ndarray | None:
    if not text.strip():
        return np.empty((0, width or 1))
    try:
        table = np.loadtxt(text.split("\n"), comments=None, ndmin=2)
    except ValueError:
        return None
    return table if width in (None, table.shape[1]) else None


def _respell(text: str) -> str:
    return _BARE_EXPONENT.sub(r"\1e\2", text.translate(_SPELLINGS))


def _words_by_line(text: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(io.StringIO(without_comments(text)), first_line):
        if words := line.replace("\x1a", " ").split():
            yield number, words


def _refuse_cut_number(text: str, first_line: int) -> None:
    """A last line with no end, whose last number is shorter than all the printed ones above it."""
    if not text or text[-1].isspace():
        return
    lines = [line.split() for line in text.rsplit("\n", COMPARED_LINES)[-COMPARED_LINES:]]
    words = [line[-1] for line in lines if line]
    *above, last = words if len(words) > 1 else lines[-1][-COMPARED_LINES:]
    shortest = min((len(word.lstrip("+-")) for word in above if is_number(word)), default=0)
    if is_number(last) and shortest >= max(PRINTED_CHARACTERS, len(last.lstrip("+-")) + 1):
        raise may_be_cut(first_line + text.count("\n"), last)


def _first_fault(text: str, first_line: int, width: int | None) -> Exception:
    for number, words in _words_by_line(text, first_line):
        for word in itertools.filterfalse(is_number, words):
            if _IMAGINARY.search(word):
                return TypeError(f"line {number}: {COMPLEX}")
            remedy = "; write a decimal point, and blanks between numbers" if "," in word else ""
            remedy = "; save the file as UTF-8" if "\ufffd" in word else remedy
            return ValueError(f"line {number}: {quote(word)} is not a number{remedy}")
        width = width or len(words)
        if len(words) != width:
            expected = "1 number" if width == 1 else f"{width} numbers"
            is_last = number - first_line == text.count("\n")
            cause = "; the file is cut short" if is_last and len(words) < width else ""
            return ValueError(
                f"line {number}: expected {expected}, but found {quote(' '.join(words))}{cause}"
            )
    return ValueError(f"the text from line {first_line} on is not a table of numbers")
