"""Right-hand sides as text: a line for each row of the matrix, or one line with all the values."""

import re
import warnings

import numpy as np

from blocksolve.io.table import is_number, quote, read_table, without_comments

# What spreadsheets and `print` put around numbers.
_WRAPPING = str.maketrans("\"'[]", "    ")
_TRAILING_SEPARATORS = re.compile(r"[,;][,; \t]*$", re.M)
_EMPTY_CELL = re.compile(r"(^|[,;])[ \t]*[,;]", re.M)
_SPLIT_CELL = re.compile(r"[\d.][^\S\t\n]+[\d+-]")
_QUOTED_COMMA = re.compile(r'"([+−-]?[\d.]+,[\d.,eE+-]+)"')
_DIGITS_AROUND_COMMA = re.compile(r"\d,\d")
# In a header. One that ends a word and precedes a blank may be prose: "Load, kN".
_SEPARATING_COMMA = re.compile(r",[^,\s]|(^|\s),\s*[^,\s]")
# One number as some country writes it: 1,5 or 1.234,5 or 1,234.5.
_WITH_COMMAS = re.compile(
    r"[+−-]?((\d+|\d{1,3}(\.\d{3})+),\d+([eEdD][+-]?\d+)?|\d{1,3}(,\d{3})+(\.\d*)?)"
)
_THOUSANDS = re.compile(r"[+−-]?[1-9]\d{0,2}(,\d{3})+")
# Thousands as Switzerland and typesetters group them, which would be read as two columns.
_GROUPED = re.compile(r"['’\xa0\u2009\u202f](?<=\d.)\d{3}\b")
# The same with plain blanks: a line that may be one number, and a word that no number starts like.
_SPACED = re.compile(r"[+−-]?[1-9]\d{0,2}( \d{3})+(\.\d*)?")
_SPACED_ZEROS = re.compile(r"(?<![\d.])(?<![eEdD])(?<![eEdD][+−-])[1-9]\d{0,2} 0\d\d(?!\d)")
_UNIT = re.compile(r"(?<=\w) *(\(.*?\)|\[.*?\])")  # after a name in a header
# The name of a column of row numbers. pandas and R give it none.
_INDEX_NAME = re.compile(r" *([,;\t]|(i|id|idx|index|row|dof|node)\b)", re.I)


def read_vectors(text: str) -> np.ndarray:
    """The table of numbers under any header lines."""
    commented, text = text, without_comments(text)
    if ";" not in text and (quoted := _QUOTED_COMMA.search(text)):
        raise _ambiguous(text, quoted[1], 1)
    lines = text.translate(_WRAPPING).split("\n")
    skipped = next((i for i, line in enumerate(lines) if _starts_data(line)), None)
    if skipped is None:
        raise ValueError("it holds no line of numbers")
    _refuse_grouped_thousands(text.split("\n", skipped)[-1], skipped + 1)
    header = _last_filled(lines[:skipped])
    # NumPy and gnuplot write the header as a comment.
    comment = _last_filled(commented.split("\n", skipped)[:skipped]).lstrip("%#! \t")
    body, first_line = "\n".join(lines[skipped:]) + "\n", skipped + 1
    if "," in body or ";" in body:
        body = _TRAILING_SEPARATORS.sub("", body)
    is_separated = "," in body or ";" in body
    table = read_table(
        _separate_by_blanks(body, first_line, header) if is_separated else body, first_line
    )
    is_numbered = _has_row_numbers(table, header or comment)
    if is_separated:
        _check_named_columns(body, header, table.shape[1], is_numbered)
    _check_spaced_thousands(lines[skipped:], first_line, comment, table.shape[1])
    return table[:, 1:] if is_numbered else table


def _last_filled(lines: list[str]) -> str:
    return next((line for line in reversed(lines) if line.strip()), "")


def _names(header: str) -> list[str]:
    return re.findall(r"[^,;\s]+", header)


def _starts_data(line: str) -> bool:
    """A line that starts with a number, well formed or not. pandas' header `,0` does not."""
    word = re.split(r"[,;\s]", line.strip(), maxsplit=1)[0]
    return is_number(word) or re.match(r"\(?[+−–-]?\.?\d", word) is not None


def _refuse_grouped_thousands(body: str, first_line: int) -> None:
    if mark := _GROUPED.search(body):
        raise ValueError(
            f"line {_line_at(body, mark.start(), first_line)}: the digits around {mark[0][0]!r} "
            "may be one number or two; write numbers without grouping their thousands"
        )


def _check_spaced_thousands(lines: list[str], first_line: int, header: str, width: int) -> None:
    """`1 500` is surely two numbers if the header names two columns, or if it is the only line."""
    rows = {number: line.strip() for number, line in enumerate(lines, first_line) if line.strip()}
    padded = next((number for number, row in rows.items() if _SPACED_ZEROS.search(row)), 0)
    is_named = len(_names(_UNIT.sub(" ", header))) == width
    may_be_one_column = not is_named and all(map(_SPACED.fullmatch, rows.values()))
    doubt = (
        "may group thousands; write numbers without grouping, and a tab or two blanks between them"
    )
    if padded and may_be_one_column:
        raise ValueError(f"line {padded}: the blanks in {quote(rows[padded])} {doubt}")
    if padded or (may_be_one_column and len(rows) > 1):
        _warn_of_columns(rows[padded or first_line], width, f"its blanks {doubt}")


def _has_decimal_commas(body: str) -> bool:
    return ";" in body or ("\t" in body and _DIGITS_AROUND_COMMA.search(body) is not None)


def _separate_by_blanks(body: str, first_line: int, header: str) -> str:
    if _has_decimal_commas(body):
        body = _with_decimal_points(body, first_line)
    elif not _SEPARATING_COMMA.search(header) and (word := _ambiguous_word(body)):
        raise _ambiguous(body, word, first_line)
    if empty := _EMPTY_CELL.search(body):
        raise ValueError(f"line {_line_at(body, empty.start(), first_line)}: a value is missing")
    if split := _SPLIT_CELL.search(body):
        line = _line_at(body, split.start(), first_line)
        raise ValueError(f"line {line}: a value has a blank inside it; use one kind of separator")
    return body.replace(",", " ").replace(";", " ")


def _with_decimal_points(body: str, first_line: int) -> str:
    """Between semicolons or tabs a comma is a decimal point, unless it may group thousands."""
    words = [word for word in re.split(r"[;\s]+", body) if "," in word]
    if words and ("." in body or all(map(_THOUSANDS.fullmatch, words))):
        raise _ambiguous(body, words[0], first_line)
    return body.replace(",", ".")


def _ambiguous_word(body: str) -> str | None:
    """Commas are surely separators only if some word cannot be read as one number."""
    words = [word for word in body.split() if "," in word]
    return words[0] if words and all(map(_WITH_COMMAS.fullmatch, words)) else None


def _check_named_columns(body: str, header: str, width: int, is_numbered: bool) -> None:
    """A header with commas made them separators, but it may be one name, such as `load,kN`."""
    if _has_decimal_commas(body) or not _SEPARATING_COMMA.search(header):
        return
    named = header.count(",") + 1
    unnamed_numbers = is_numbered and not _INDEX_NAME.match(header)
    if width > named + unnamed_numbers and "." not in body and "\n" in body.strip():
        doubt = f"its header names {named}; if some commas are decimal commas, write points"
        _warn_of_columns(body.partition("\n")[0], width, doubt)
    elif not is_numbered and (word := _ambiguous_word(body)):
        doubt = (
            f"its header {quote(header)} may be one name; "
            "write a decimal point if it is one number, or else a blank after the comma"
        )
        _warn_of_columns(word, width, doubt)


def _warn_of_columns(line: str, width: int, doubt: str) -> None:
    warnings.warn(f"b's {quote(line)} is read as {width} numbers, but {doubt}", stacklevel=1)


def _ambiguous(body: str, word: str, first_line: int) -> ValueError:
    return ValueError(
        f"line {_line_at(body, body.index(word), first_line)}: {quote(word)} is ambiguous, as its "
        "comma may be a decimal comma, group thousands or separate two numbers; "
        "write a decimal point, and a blank after a separating comma"
    )


def _line_at(body: str, position: int, first_line: int) -> int:
    return first_line + body.count("\n", 0, position)


def _has_row_numbers(table: np.ndarray, header: str) -> bool:
    """Whether the first column counts the rows, and the header says that it is no data."""
    counts = table[0, 0] in (0, 1) and np.all(np.diff(table[:, 0]) == 1)
    # The tables of R and pandas start with a quote or a blank, and name only the other columns.
    is_unnamed = header.startswith(" ") and len(_names(header)) == table.shape[1] - 1
    return bool(counts and min(table.shape) > 1 and (is_unnamed or _INDEX_NAME.match(header)))
