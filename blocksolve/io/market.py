"""Matrix Market files: the header, the entries, and what a symmetry adds to them."""

import re
from typing import Any, NamedTuple, TextIO

import numpy as np
import scipy.sparse

from blocksolve.io.limits import COMPLEX, check_declared
from blocksolve.io.plain import read_plain
from blocksolve.io.table import line_of_row, quote, read_table, without_comments

BANNER = re.compile(r"^[^\S\n]*%+ ?Matrix ?Market[^\S\n]+(?=matrix|vector)", re.I | re.M)
# Fewer entries are read in milliseconds without the fast path, and without compiling that.
FAST_ENTRIES = 10_000
# The text that the careful path holds at a time.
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
    *indices, values = _read_fast(stream, header) or _read_carefully(stream, header)
    if not indices:
        return _unpack_array(values, header)
    rows, columns = indices
    if header.mirror:
        rows, columns, values = _add_mirrors(rows, columns, values, header)
    return scipy.sparse.coo_array((values, (rows, columns)), header.shape)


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


def _read_fast(stream: TextIO, header: Header) -> list[np.ndarray] | None:
    """What `_read_carefully` gives, for a large file with nothing unusual among its entries."""
    if header.entries < FAST_ENTRIES or header.indices == 1:
        return None
    stream.seek(0)
    if any(b"\r" in stream.buffer.readline().rstrip(b"\n")[:-1] for _ in range(header.lines)):
        return None  # the bytes have other line ends than the text
    shape = header.shape if header.indices else None
    return read_plain(stream.buffer, header.entries, shape, header.has_values)


def _read_carefully(stream: TextIO, header: Header) -> list[np.ndarray]:
    """The rows, the columns (both from 0) and the values; of an array, the values alone."""
    stream.seek(0)
    for _ in range(header.lines):
        stream.readline()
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
    table = read_table(text, first_line, header.indices + header.has_values)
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


def _add_mirrors(
    rows: np.ndarray, columns: np.ndarray, values: np.ndarray, header: Header
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    _refuse_stored_mirrors(rows, columns, header.shape[0])
    off = rows != columns
    if header.mirror < 0 and values[~off].any():
        row = rows[~off & (values != 0)][0] + 1
        raise ValueError(f"the entry ({row}, {row}) of a skew-symmetric matrix must be zero")
    return (
        np.concatenate([rows, columns[off]]),
        np.concatenate([columns, rows[off]]),
        np.concatenate([values, header.mirror * values[off]]),
    )


def _refuse_stored_mirrors(rows: np.ndarray, columns: np.ndarray, n: int) -> None:
    """Either triangle may hold an entry. If both do, some readers add them and others take one."""
    below, above = rows > columns, rows < columns
    if not (below.any() and above.any()):
        return
    both = np.intersect1d(
        rows[below].astype(np.int64) * n + columns[below],
        columns[above].astype(np.int64) * n + rows[above],
    )
    if len(both):
        i, j = (index + 1 for index in divmod(both[0], n))
        raise ValueError(
            f"the banner says that one triangle is stored, but both ({i}, {j}) and ({j}, {i}) are, "
            "which is ambiguous; if the file lists the whole matrix, call it 'general'"
        )
