"""Tables as people and spreadsheets save them: header lines, and numbers between separators."""

import re
from typing import NamedTuple

import numpy as np

from blocksolve.io.numbers import (
    SPREADSHEET_ERROR,
    is_number,
    quote,
    read_numbers,
    without_comments,
)

# What spreadsheets and `print` put around numbers.
_WRAPPING = str.maketrans("\"'[]", "    ")
_TRAILING_SEPARATORS = re.compile(r"[,;][,; \t]*$", re.M)
_EMPTY_CELL = re.compile(r"(^|[,;])[ \t]*[,;]", re.M)
_SPLIT_CELL = re.compile(r"[\d.][^\S\t\n]+[\d+-]")
# What stands for a missing value: a word, or marks with no letter, as Fortran's ***** are.
_MISSING = re.compile(
    rf"n/?a|n\.a\.?|<na>|nil|null|none|missing|undefined|#{SPREADSHEET_ERROR}|[\W\d_]+", re.I
)
_QUOTED_NOTHING = re.compile(r"""^[ \t]*(""|'')[ \t]*$""", re.M)  # pandas' missing value
_RULE = re.compile(r"[-=_~+|:\s]*[-=_~]{3}[-=_~+|:\s]*")  # under a header, or around it
# After a comma, these make the header of one column, such as `load,kN`.
_UNIT = re.compile(r"[mkMG]?(N|Nm|Pa|J|W)|[cm]?m|kg")
# A name between blanks, with its quotes or its unit.
_NAME = re.compile(r'"[^"]*"|\S+(?: +(?:\(.*?\)|(?<!\] )\[.*?\]))?')

# One number as some country writes it: 1,5 or 1.234,5 or 1,234.5.
_THOUSANDS = r"[+−-]?[1-9]\d{0,2}(,\d{3})+"
_WITH_COMMAS = rf"[+−-]?(\d+|\d{{1,3}}(\.\d{{3}})+),\d+([eEdD][+-]?\d+)?|{_THOUSANDS}(\.\d*)?"
_WITH_BLANKS = r"[+−-]?[1-9]\d{0,2}( \d{3})+(\.\d*)?"
_QUOTED_COMMA = re.compile(r'"([+−-]?[\d.]+,[\d.,eE+-]+)"')
# Thousands as Switzerland and typesetters group them, or before a word that no number starts like.
_GROUPED = re.compile(
    r"\d['’\xa0\u2009\u202f]\d{3}\b|(?<![\d.eEdD])(?<![eEdD][+−-])[1-9]\d{0,2} 0\d\d(?!\d)"
)


class Table(NamedTuple):
    values: np.ndarray
    names: list[str]  # of every column, or of none; pandas and R call their row numbers ""
    labels: list[int]  # the columns of text, whose values are NaN
    doubt: str  # why the columns may be the parts of single numbers, if they may


def read_table(text: str) -> Table:
    """The numbers under any header lines, of which the last may name the columns."""
    above, body = split_header(text)
    first_line = len(above) + 1
    _refuse_missing_values(above, body)
    _refuse_grouped_thousands(body, first_line)
    plain, labels = _without_labels(body)
    plain = _TRAILING_SEPARATORS.sub("", plain.translate(_WRAPPING))
    has_decimal_commas = ";" in plain or ("\t" in plain and bool(re.search(r"\d,\d", plain)))
    if has_decimal_commas:
        plain = _with_decimal_points(plain, first_line)
    elif quoted := _QUOTED_COMMA.search(body):
        raise ValueError(_ambiguous_comma(body, quoted[1], first_line))
    doubt = _doubt_separators(plain, first_line)
    try:
        values = read_numbers(_separate_by_blanks(plain, first_line), first_line)
    except ValueError as error:
        if doubt and "," in plain:  # such as 1, then 2,5
            raise ValueError(doubt) from error
        raise
    names = _read_names(above, body, values.shape[1])
    if "," in plain and _names_between_commas(above, names):
        doubt = ""
    return Table(values, names, labels, doubt or _doubt_header(above, plain, names))


def split_header(text: str) -> tuple[list[str], str]:
    """The lines above the first row of numbers, and the rest without its comments."""
    bare = without_comments(text)
    for is_row in _starts_with_number, _has_number:
        for count, line in enumerate(re.finditer(r"^.*$", bare, re.M)):
            if is_row(line[0]):
                return text.split("\n", count)[:count], bare[line.start() :]
    raise ValueError("it holds no line of numbers")


def cells(line: str) -> list[str]:
    separator = _separator(line)
    words = _NAME.findall(line) if separator == " " else line.split(separator)
    words = [word.strip().strip("\"'") for word in words]
    while words and not words[-1]:
        words.pop()
    return words


def _separator(line: str) -> str:
    return next((mark for mark in ";\t," if mark in line.strip()), " ")


def _starts_with_number(line: str) -> bool:
    """pandas' header `,0` does not, and a mistyped `1.O` does."""
    word = re.split(r"[,;\s]", line.translate(_WRAPPING).strip(), maxsplit=1)[0]
    return is_number(word) or re.match(r"\(?[+−–-]?\.?\d", word) is not None


def _has_number(line: str) -> bool:
    return any(map(_starts_with_number, cells(line)))


def _without_labels(body: str) -> tuple[str, list[int]]:
    """`body` with NaN in the columns that start with a word and hold no number, and those."""
    first = body.partition("\n")[0]
    labels = [i for i, cell in enumerate(cells(first)) if cell[:1].isalpha()]
    rows = [cells(line) for line in body.split("\n")] if labels else []
    labels = [i for i in labels if not any(_starts_with_number(row[i]) for row in rows if row[i:])]
    if not labels:
        return body, []
    rows = [["nan" if i in labels else cell for i, cell in enumerate(row)] for row in rows]
    return "\n".join(map(_separator(first).join, rows)), labels


def _refuse_missing_values(above: list[str], body: str) -> None:
    """Refuse a row that has only missing values, and so looks like a header or a blank line."""
    lines = [without_comments(line) for line in above]
    has_title = any(map(str.isalpha, "".join(lines)))
    for number, line in enumerate(lines, 1):
        words = [cell for cell in cells(line) if cell.strip("[]") and not is_number(cell)]
        is_missing = words and all(map(_MISSING.fullmatch, words))
        if _QUOTED_NOTHING.match(line) or (
            is_missing and not (has_title and _RULE.fullmatch(line))
        ):
            raise _neither_header_nor_row(number, line)
    if empty := _QUOTED_NOTHING.search(body):
        raise ValueError(
            f"line {_line_at(body, empty.start(), len(above) + 1)}: a value is missing"
        )


def _read_names(above: list[str], body: str, width: int) -> list[str]:
    """From the last line above the numbers that is as wide as they are, or as a comment."""
    filled = [(number, line) for number, line in enumerate(above, 1) if cells(line)]
    for number, line in reversed(filled):
        names = cells(without_comments(line))
        is_from_pandas = names == ["", *map(str, range(width - 1))]
        if len(names) == width and any(map(is_number, names)) and not is_from_pandas:
            raise _neither_header_nor_row(number, line)
        names = names or cells(line.lstrip("%#! \t"))  # as NumPy and gnuplot write a header
        # R quotes its row numbers, and pandas indents the names past them.
        if len(names) == width - 1 > 0 and (line[0] == " " or re.match(r'"\d+"[ ,;\t][^"]', body)):
            return ["", *names]
        if len(names) == width:
            return names
    return []


def _neither_header_nor_row(number: int, line: str) -> ValueError:
    return ValueError(
        f"line {number}: {quote(line)} may be a header, or a row with a value missing; "
        "write the value, or put a # before a header"
    )


def _separate_by_blanks(body: str, first_line: int) -> str:
    if "," not in body and ";" not in body:
        return body
    if empty := _EMPTY_CELL.search(body):
        raise ValueError(f"line {_line_at(body, empty.start(), first_line)}: a value is missing")
    if split := _SPLIT_CELL.search(body):
        raise ValueError(
            f"line {_line_at(body, split.start(), first_line)}: it has both blanks and commas or "
            "semicolons between digits; write decimal points, and one kind of separator"
        )
    return body.replace(",", " ").replace(";", " ")


def _with_decimal_points(body: str, first_line: int) -> str:
    """Between semicolons or tabs a comma is a decimal point, unless it may group thousands."""
    words = [word for word in re.split(r"[;\s]+", body) if "," in word]
    if words and ("." in body or all(re.fullmatch(_THOUSANDS, word) for word in words)):
        raise ValueError(_ambiguous_comma(body, words[0], first_line))
    return body.replace(",", ".")


def _refuse_grouped_thousands(body: str, first_line: int) -> None:
    if mark := _GROUPED.search(body):
        raise ValueError(
            f"line {_line_at(body, mark.start(), first_line)}: {quote(mark[0])} may be one number "
            "or two; write thousands without grouping them, and two blanks between numbers"
        )


def _doubt_separators(body: str, first_line: int) -> str:
    """Commas or single blanks surely separate only if some line cannot be read as one number."""
    words = re.findall(r"(?<!\S)[^\s,]*,\S*", body) if "," in body else []
    if words and all(re.fullmatch(_WITH_COMMAS, word) for word in words):
        return _ambiguous_comma(body, words[0], first_line)
    rows = [row for line in body.split("\n") if (row := line.strip())]
    if len(rows) > 1 and all(re.fullmatch(_WITH_BLANKS, row) for row in rows):
        return (
            f"line {first_line}: {quote(rows[0])} is ambiguous, as its blanks may group thousands "
            "or separate numbers; write thousands without grouping them"
        )
    return ""


def _names_between_commas(above: list[str], names: list[str]) -> bool:
    """Whether the header shows that commas separate: `fx,fy` does, and `Load, kN` does not."""
    header = ",".join(names)
    is_written = any(header in re.sub("[\"']", "", line) for line in above)
    return len(names) > 1 and is_written and not _UNIT.fullmatch(names[-1])


def _doubt_header(above: list[str], body: str, names: list[str]) -> str:
    """`x,y` over `1,2,5` has too few names, unless the last comma is a decimal one."""
    header = next((line for line in reversed(above) if without_comments(line).strip()), "")
    if names or "," not in body or "." in body or "\n" not in body.strip():
        return ""
    if not re.search(r",\S", header):  # one before a blank is prose
        return ""
    return (
        f"line {len(above) + 1}: the header {quote(header)} does not name as many columns as the "
        "commas make; write a decimal point for each decimal comma"
    )


def _ambiguous_comma(body: str, word: str, first_line: int) -> str:
    return (
        f"line {_line_at(body, body.index(word), first_line)}: {quote(word)} is ambiguous, as its "
        "comma may be a decimal comma, group thousands or separate two numbers; "
        "write one number with a decimal point and no comma"
    )


def _line_at(body: str, position: int, first_line: int) -> int:
    return first_line + body.count("\n", 0, position)
