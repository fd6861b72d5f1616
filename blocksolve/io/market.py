"""Matrix Market files.

SciPy's reader is not used: it takes `1D2`, `1,5` and `1 7` for 1, and crashes on some files.
"""

import re
from typing import Any, NamedTuple, TextIO

import numpy as np
import scipy.sparse

from blocksolve.io.entries import COMPLEX, check_declared, with_mirrors
from blocksolve.io.numbers import line_of_row, quote, read_numbers, without_comments

BANNER = re.compile(r"^[^\S\n]*%+ ?Matrix ?Market[^\S\n]+(?=matrix|vector)", re.I | re.M)
# Without its banner a file would pass for triplets, and lose its symmetry.
MISSPELT_BANNER = re.compile(r"%%Matrix|\b(matrix|vector)\s+(coordinate|array)\s", re.I)
# The text that is held at a time.
PIECE_CHARACTERS = 1 << 20

_WORDS = {
    "format": ("coordinate", "array"),
    "field": ("real", "double", "integer", "unsigned-integer", "pattern", "complex"),
    "symmetry": ("general", "symmetric", "skew-symmetric", "hermitian"),
}


class Header(NamedTuple):
    shape: tuple[int, int]
    entries: int  # that the file lists
    indices: int  # on each line: 2, or 1 in a vector, or 0 in an array
    has_values: bool
    mirror: int  # an entry's factor across the diagonal: 1, -1, or 0 if it has no mirror
    lines: int  # up to the sizes, with them


def read_market(stream: TextIO) -> Any:
    """A dense array or a sparse one, as the file has it, with both triangles."""
    header = _read_header(stream)
    check_declared(header.shape, header.entries * (2 if header.mirror else 1))
    *indices, values = _read_entries(stream, header)
    if not indices:
        return _unpack_array(values, header)
    matrix = scipy.sparse.coo_array((values, tuple(indices)), header.shape)
    return with_mirrors(matrix, header.mirror, "general") if header.mirror else matrix


def _read_header(stream: TextIO) -> Header:
    lines = enumerate(stream, 1)
    for number, line in lines:
        if banner := BANNER.match(line):
            break
        if without_comments(line).strip():
            raise ValueError(f"line {number}: {quote(line)} comes before the Matrix Market banner")
    assert banner
    is_vector, format, field, symmetry = _read_banner(line[banner.end() :], number)
    indices = 0 if format == "array" else 1 if is_vector else 2
    mirror = {"general": 0, "skew-symmetric": -1}.get(symmetry, 1)

    number, line = next(((n, text) for n, text in lines if without_comments(text).strip()), (0, ""))
    names = ["rows", *["columns"] * (not is_vector), *["entries"] * (indices > 0)]
    sizes = _read_sizes(line, number, names)
    height, width = sizes["rows"], sizes.get("columns", 1)
    if mirror and height != width:
        raise ValueError(f"line {number}: a {symmetry} matrix cannot be {height} × {width}")
    in_array = height * (height + mirror) // 2 if mirror else height * width
    entries = sizes.get("entries", in_array)
    return Header((height, width), entries, indices, field != "pattern", mirror, number)


def _read_banner(text: str, number: int) -> tuple[bool, str, str, str]:
    kind, *words = without_comments(text).lower().split()
    if len(words) != len(_WORDS):
        raise ValueError(
            f"line {number}: the banner must end with four words such as "
            f"'matrix coordinate real general', not {quote(text)}"
        )
    for word, (name, known) in zip(words, _WORDS.items(), strict=True):
        if word not in known:
            raise ValueError(
                f"line {number}: the {name} is {quote(word)}, and not one of {', '.join(known)}"
            )
    format, field, symmetry = words
    if field == "complex":
        raise TypeError(COMPLEX)
    if (format, field) == ("array", "pattern"):
        raise ValueError(f"line {number}: an array holds values, and cannot be a pattern")
    return kind == "vector", format, field, symmetry


def _read_sizes(line: str, number: int, names: list[str]) -> dict[str, int]:
    if not line:
        raise ValueError("the file is cut short: it ends before the line of sizes")
    words = without_comments(line).split()
    if len(words) != len(names) or not all(re.fullmatch(r"\+?[0-9]{1,99}", w) for w in words):
        raise ValueError(
            f"line {number}: expected the sizes ({', '.join(names)}), but found {quote(line)}"
        )
    return dict(zip(names, map(int, words), strict=True))


def _read_entries(stream: TextIO, header: Header) -> list[np.ndarray]:
    """The rows, the columns (both from 0) and the values; of an array, the values alone."""
    line, pieces, count = header.lines + 1, [_read_piece("", 0, header)], 0
    while count <= header.entries and (text := stream.read(PIECE_CHARACTERS) + stream.readline()):
        pieces.append(_read_piece(text, line, header))
        line, count = line + text.count("\n"), count + len(pieces[-1][0])
    if count < header.entries:
        raise ValueError(
            f"the file is cut short: it has {count:,} of the {header.entries:,} entries "
            "that its header declares"
        )
    if count > header.entries:
        remedy = "; if it lists both triangles, call it 'general'" if header.mirror else ""
        raise ValueError(
            f"the file has more than the {header.entries:,} entries "
            f"that its header declares{remedy}"
        )
    return [np.concatenate(parts) for parts in zip(*pieces, strict=True)]


def _read_piece(text: str, first_line: int, header: Header) -> list[np.ndarray]:
    table = read_numbers(text, first_line, header.indices + header.has_values)
    values = table[:, -1] if header.has_values else np.ones(len(table))
    if not header.indices:
        return [values]
    indices = np.ones((len(table), 2))
    indices[:, : header.indices] = table[:, : header.indices]
    valid = (indices >= 1) & (indices <= header.shape) & (indices == np.floor(indices))
    if not valid.all():
        row, axis = np.argwhere(~valid)[0]
        raise ValueError(
            f"line {line_of_row(text, first_line, row)}: the {('row', 'column')[axis]} is "
            f"{indices[row, axis]:.15g}, but must be a whole number from 1 to {header.shape[axis]}"
        )
    return [*(indices.T.astype(np.int32) - 1), values]


def _unpack_array(values: np.ndarray, header: Header) -> np.ndarray:
    """An array lists its columns in turn; with a symmetry, only their parts in the lower half."""
    if not header.mirror:
        return values.reshape(header.shape, order="F")
    array = np.zeros(header.shape)
    columns, rows = np.triu_indices(len(array), header.mirror < 0)
    array[columns, rows], array[rows, columns] = header.mirror * values, values
    return array
