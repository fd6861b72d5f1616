"""Harwell-Boeing and Rutherford-Boeing files: compressed columns, in Fortran's fixed formats.

The header is a title, the counts of lines, the type with the sizes, and the formats. If a fifth
count is not zero, one more line describes right-hand sides, which follow the matrix.
"""

import itertools
import re
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from blocksolve.io.entries import COMPLEX, Contents, check_declared, expand_pointers, with_mirrors
from blocksolve.io.numbers import may_be_cut, quote

BOEING_HEADER = re.compile(
    r"^[^\S\n]*(?P<counts>\d+([^\S\n]+\d+){3,4})\s*\n"
    r"[^\S\n]*(?P<type>[rcipq][suhzr][ae])(?P<sizes>([^\S\n]+\d+){3}).*\n"
    r"\s*(?P<formats>\(.*)",
    re.I | re.M,
)
_PARENTHESES = re.compile(r"\((?:[^()]|\([^()]*\))*\)")
# Such as (16I5), (1P,4E20.12) or (3(1X,1PD24.15E3)), once the blanks and any scale are gone.
_FORMAT = re.compile(
    r"\((?P<count>\d*)\(?((?P<gap>\d+)X,)?(?P<letter>[IFDG]|E[SN]?)(?P<width>[1-9]\d*)"
    r"(\.(?P<decimals>\d+)(E\d+)?)?\)?\)"
)
_SCALE = re.compile(r"([+-]?\d+)P,?")
_RIGHT_HAND_SIDES = re.compile(r"\s*([FM])[A-Z ]{0,2}\s*(\d+)(?:\s+(\d+))?", re.I)
# The letter of an exponent may be D, or be left out.
_NUMBER = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+))(?:(?:[ed]|(?=[+-]))([+-]?\d+))?", re.I | re.ASCII)


class Format(NamedTuple):
    text: str
    per_line: int
    width: int
    implies_point: bool  # Fortran reads 125 as 1.25 under F5.2,
    implies_scale: bool  # and 1.25 as 0.125 under 1P


def read_boeing(text: str, with_b: bool) -> Contents:
    header = BOEING_HEADER.search(text)
    assert header
    field, symmetry, storage = list(header["type"].upper())
    height, width, entries = map(int, header["sizes"].split())
    _refuse_type(field, storage)
    sign = {"S": 1, "H": 1, "Z": -1}.get(symmetry, 0)
    if sign and height != width:
        raise ValueError(f"a matrix of the type {header['type']} cannot be {height} × {width}")
    check_declared((height, width), entries * (2 if sign else 1))

    formats = _PARENTHESES.findall(header["formats"])
    has_b = any(map(int, header["counts"].split()[4:]))
    if len(formats) < (needed := 2 + (field != "P") + has_b):
        raise ValueError(f"expected {needed} formats, but found {quote(header['formats'])}")
    lines = _Lines(text, header.end())
    description = lines.take(1)[0][1] if has_b else ""
    A = _read_columns(lines, (height, width), entries, formats[: 2 if field == "P" else 3])
    contents = {"A": with_mirrors(A, sign, f"{field}UA") if sign else A}
    if not has_b:
        lines.expect_end()
    elif with_b:
        contents["b"] = _read_right_hand_sides(lines, description, height, formats)
    return contents


def _refuse_type(field: str, storage: str) -> None:
    if field == "C":
        raise TypeError(COMPLEX)
    if storage == "E":
        raise ValueError(
            "it holds unassembled element matrices, which are not read; "
            "assemble them, and save the sum in Matrix Market"
        )
    if field == "Q":
        raise ValueError(
            "its values are in another file, which is not read; save the matrix in Matrix Market"
        )


class _Lines:
    """The lines after the header that are not blank, with their numbers in the file."""

    def __init__(self, text: str, start: int) -> None:
        lines = text[start:].replace("\x1a", "").split("\n")
        first = text.count("\n", 0, start) + 1
        self._lines = (pair for pair in enumerate(lines, first) if pair[1].strip())
        self._unended = first + len(lines) - 1

    def take(self, count: int) -> list[tuple[int, str]]:
        lines = list(itertools.islice(self._lines, count))
        if len(lines) < count:
            raise ValueError("the file is cut short of the numbers that its header declares")
        return lines

    def expect_end(self) -> None:
        for number, line in self._lines:
            raise ValueError(f"line {number}: {quote(line)} is more than the header declares")

    def numbers(self, count: int, format: Format) -> np.ndarray:
        """The next `count` numbers, which start on a new line."""
        lines = self.take(-(-count // format.per_line))
        values: list[float] = []
        for number, line in lines:
            fields = _split_fields(line, min(format.per_line, count - len(values)), format)
            values += [_read_field(field, format, number) for field in fields]
        if lines and number == self._unended:
            width = len(lines[0][1].rstrip()) // format.per_line if lines[1:] else format.width
            if len(line) < len(fields) * min(width, format.width):
                raise may_be_cut(number, fields[-1])
        return np.array(values, np.float64)

    def indices(self, count: int, format: Format) -> np.ndarray:
        """The same for indices, which then count from 0."""
        numbers = self.numbers(count, format)
        if not (np.abs(numbers) < 2**53).all() or (numbers % 1).any():
            raise ValueError("the file is damaged: it has an index that is not a whole number")
        return numbers.astype(np.int64) - 1


def _read_columns(lines: _Lines, shape: tuple[int, int], entries: int, formats: list[str]) -> Any:
    pointer, index, *value = map(_read_format, formats)
    pointers, rows = lines.indices(shape[1] + 1, pointer), lines.indices(entries, index)
    columns = expand_pointers(pointers, rows, shape[0])
    values = lines.numbers(entries, value[0]) if value else np.ones(entries)
    return scipy.sparse.coo_array((values, (rows, columns)), shape)


def _read_right_hand_sides(lines: _Lines, description: str, n: int, formats: list[str]) -> Any:
    """Full (F) or stored as the matrix is (M). Guesses and solutions may follow, and are left."""
    if not (match := _RIGHT_HAND_SIDES.match(description)):
        raise ValueError(f"expected the type of the right-hand sides, not {quote(description)}")
    count, entries = int(match[2]), int(match[3] or 0)
    if match[1].upper() == "M":
        return _read_columns(lines, (n, count), entries, [*formats[:2], formats[-1]])
    return lines.numbers(n * count, _read_format(formats[-1])).reshape(count, n).T


def _read_format(text: str) -> Format:
    plain = "".join(text.upper().split())
    match = _FORMAT.fullmatch(_SCALE.sub("", plain))
    if not match or not (count := int(match["count"] or 1)):
        raise ValueError(f"the format {quote(text)} is not one such as (16I5) or (1P,4E20.12)")
    is_real = match["letter"] != "I"
    return Format(
        text,
        count,
        int(match["width"]) + int(match["gap"] or 0),
        is_real and int(match["decimals"] or 0) > 0,
        is_real and any(map(int, _SCALE.findall(plain))),
    )


def _split_fields(line: str, count: int, format: Format) -> list[str]:
    """Fields may touch. But some writers, SciPy's among them, miss the width that they declare."""
    if len(words := line.split()) == count:
        return words
    fields = [line[i * format.width : (i + 1) * format.width] for i in range(count - 1)]
    fields.append(line[(count - 1) * format.width :])
    return [re.sub(r"(?<=[eEdD]) ", "+", field.strip()) for field in fields]


def _read_field(field: str, format: Format, line: int) -> float:
    if not (number := _NUMBER.fullmatch(field)):
        found = quote(field) if field else "too few numbers"
        raise ValueError(f"line {line}: expected the format {format.text}, but found {found}")
    digits, exponent = number.groups()
    value = float(f"{digits}e{exponent}" if exponent else digits)
    lacks_point = format.implies_point and "." not in digits
    if value and (lacks_point or (format.implies_scale and not exponent)):
        raise ValueError(
            f"line {line}: {quote(field)} is ambiguous, as Fortran moves its decimal point under "
            f"the format {format.text}; write it with a point and an exponent"
        )
    return value
