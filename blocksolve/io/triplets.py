"""Lines of `i j value`. No header says what they mean, so only what has one meaning is read."""

import io
import re
from typing import Any

import numpy as np
import scipy.sparse

from blocksolve.io.entries import check_declared
from blocksolve.io.numbers import line_of_row
from blocksolve.io.tables import cells, read_table, split_header

Shape = tuple[int, int]

# What a header may call the three columns.
_NAMES = r"i|r|rows?([ _]?ind\w*)?", r"j|c|col(umn)?s?([ _]?ind\w*)?", r"v|val(ue)?s?|data|entry"
_IF_DENSE = "save a dense matrix as .npy or in Matrix Market"
_IF_UNSURE = f"start triplets with a line of just their two sizes, such as '9 9', and {_IF_DENSE}"


def read_triplets(text: str) -> Any:
    text, sizes = _take_short_size_line(text)
    table, names, labels, _ = read_table(text)
    kept = [k for k in range(table.shape[1]) if k not in labels]
    if len(kept) == 4 and names[:1] == [""]:  # the row numbers of pandas or R
        kept = kept[1:]
    if len(kept) != 3:
        raise ValueError(
            "it has no banner such as '%%MatrixMarket matrix coordinate real general', and its "
            f"lines are not triplets 'i j value'; {_IF_DENSE}"
        )
    order = _named_order([names[k] for k in kept] if names else [])
    table = table[:, kept][:, order or [0, 1, 2]]
    _check_indices(table[:, :2], text)
    if not (sizes or order) and len(table) == 3 and (table[:, 0] != table[:, 1]).any():
        # With two equal columns a dense matrix would be singular.
        raise ValueError(f"it may be three triplets or a dense 3 × 3 matrix; {_IF_UNSURE}")
    if not sizes and _starts_with_sizes(table):
        sizes, table = [int(size) for size in table[0]], table[1:]

    base = int(table[:, :2].min() > 0)
    height, width = (int(top) + 1 - base for top in table[:, :2].max(axis=0))
    check_declared((height, width), len(table))
    rows, columns = (table[:, :2].T - base).astype(np.int32)
    if sizes:
        height, width = _declared_shape(sizes, (height, width), len(table), base)
    else:
        _check_filled(table, base, (height, width))
    return scipy.sparse.coo_array((table[:, 2], (rows, columns)), (height, width))


def _named_order(names: list[str]) -> list[int]:
    """The places of `i`, `j` and the value, if the three names show them."""
    rows, columns, values = (
        [k for k, name in enumerate(names) if re.fullmatch(spellings, name, re.I)]
        for spellings in _NAMES
    )
    if len(rows) == len(columns) == 1:
        return [*rows, *columns, 3 - rows[0] - columns[0]]
    if values and values != [2]:
        raise ValueError(f"its columns are {', '.join(names)}; call them i, j and value")
    return []


def _take_short_size_line(text: str) -> tuple[str, list[int]]:
    """A first line of one or two whole numbers, and the text with that line emptied."""
    above, body = split_header(text)
    line, _, rest = body.partition("\n")
    words = cells(line)
    following = next((line for line in io.StringIO(rest) if cells(line)), "")
    if len(words) < len(cells(following)) == 3 and all(map(str.isdecimal, words)):
        if line.rstrip().endswith((",", ";")):
            raise ValueError(
                f"line {len(above) + 1}: a value is missing; if these are the sizes, "
                "delete the separator after them"
            )
        return "\n".join([*above, "", rest]), [int(word) for word in words]
    return text, []


def _check_indices(indices: np.ndarray, text: str) -> None:
    valid = np.isfinite(indices) & (indices >= 0) & (indices == np.floor(indices))
    if not valid.all():
        row, axis = np.argwhere(~valid)[0]
        above, body = split_header(text)
        raise ValueError(
            f"line {line_of_row(body, len(above) + 1, row)}: {indices[row, axis]:.15g} is not an "
            f"index, so this is no triplet 'i j value'; {_IF_DENSE}"
        )


def _starts_with_sizes(table: np.ndarray) -> bool:
    """Whether the first line is `rows columns entries`, which looks like an entry in the corner.

    It is, if its count is right and it cannot well be an entry: another line has its place, or
    the matrix would have an empty row or column.
    """
    (*corner, count), places = table[0].tolist(), table[1:, :2]
    if not len(places) or not (count > 0 and count.is_integer()):
        return False
    is_corner, is_count = (places <= corner).all(), count == len(places)
    if is_corner and is_count:
        base = int(table[:, :2].min() > 0)
        spans = zip(table.T, corner, strict=False)
        has_gap = any(len(np.unique(indices)) < last + 1 - base for indices, last in spans)
        if has_gap or (places == corner).all(axis=1).any():
            return True
    # Sizes that are too small leave a sign: the lines after them are sorted, and they are not.
    is_out_of_order = len(places) > 1 and any(
        (np.diff(indices) >= 0).all() and first > indices[0]
        for first, indices in zip(corner, places.T, strict=True)
    )
    if not (is_corner or (is_count and is_out_of_order)):
        return False
    others = "" if is_count else f" where {len(places):,} follow"
    raise ValueError(
        f"its first line may be an entry, or declare {count:,.0f} entries{others}; "
        "move an entry to the end, or if the file is whole, keep only the first two sizes"
    )


def _declared_shape(sizes: list[int], filled: Shape, entries: int, base: int) -> Shape:
    """The shape by a line of sizes, for entries that fill `filled` if they count from `base`."""
    n = max(filled)
    if sizes in ([entries], [n, entries]) and sizes != list(filled):
        sizes = [n]
    height, width = (sizes * 2)[:2]
    is_sure = len(sizes) == 3 or sizes in ([n], list(filled), [height, height])
    if not is_sure or filled[0] > height or filled[1] > width:
        raise ValueError(
            f"its line of sizes has {' '.join(map(str, sizes))}, but its {entries:,} entries, "
            f"counted from {base}, make a {filled[0]:,} × {filled[1]:,} matrix"
        )
    if base and filled[0] < height and filled[1] < width:
        raise ValueError(
            f"its indices may count from 0 or from 1; add a last line '0 0 0' or '{height} {width} "
            "0' to say which" + ", and keep only the first two sizes" * (len(sizes) == 3)
        )
    check_declared((height, width), entries)
    return height, width


def _check_filled(table: np.ndarray, base: int, shape: Shape) -> None:
    """With no sizes, only entries in every row and column show the base and rule out a table.

    MATLAB's `spconvert` counts from 1, and takes the sizes from a zero in the last corner.
    """
    places = table[:, :2] - base
    is_marker = (places == np.subtract(shape, 1)).all(axis=1) & (table[:, 2] == 0)
    if base and is_marker.any():
        return
    for axis, name in enumerate(("row", "column")):
        used = np.unique(places[~is_marker, axis])
        if len(used) < shape[axis]:
            empty = np.count_nonzero(used == np.arange(len(used))) + base
            raise ValueError(
                f"as triplets it has no entry in {name} {empty}, so its size is in doubt; "
                + _IF_UNSURE
            )
