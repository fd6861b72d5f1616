"""Which columns of a table are right-hand sides."""

import re
from collections.abc import Sequence

import numpy as np

from blocksolve.io.numbers import quote
from blocksolve.io.tables import Table

# What a column of row numbers is called. pandas and R give it no name.
_INDEX_NAME = re.compile(r"|(id|idx|index|row|dof|node)([ _]?(id|index|no\.?|number))?", re.I)
_UNIT = re.compile(r" *(\(.*\)|\[.*\])$")


def right_hand_sides(table: Table, columns: Sequence[str] | None) -> np.ndarray:
    """The `columns` of a text file, or else all but those that its header calls row numbers."""
    values, names, doubt = table
    height, width = values.shape
    # To ask for a second column, or for one that a header names, is to say that there are several.
    if columns is not None and (not doubt or names or set(columns) != {"1"}):
        return values[:, find_columns(columns, names, width)]
    if doubt and (columns is not None or 1 in values.shape):
        raise ValueError(f"{doubt}, or two numbers with a comma and a blank between them")
    if 1 in values.shape:
        return values

    first = values[:, 0]
    counting = first.min() + np.arange(height) if first.min() in (0, 1) else None
    is_in_order = np.array_equal(first, counting)
    is_shuffled = not is_in_order and height > 2 and np.array_equal(np.sort(first), counting)
    is_named = bool(names and _INDEX_NAME.fullmatch(names[0]))
    every, others = _flag(range(1, width + 1)), _flag(range(2, width + 1))
    if doubt:
        remedy = f"{others} if the first holds row numbers, or else " * is_in_order
        raise ValueError(f"{doubt}, or for columns pass {remedy}{every}")
    if is_in_order and is_named:
        return values[:, 1:]
    if is_in_order or is_shuffled or is_named:
        remedy = "" if is_in_order else "sort the lines as the matrix's rows are, and "
        raise ValueError(
            f"its first column may hold row numbers; if it does, {remedy}pass {others}, "
            f"and if it is a right-hand side, pass {every}"
        )
    return values


def find_columns(columns: Sequence[str], names: list[str], width: int) -> list[int]:
    """The places, from 0, of columns that are given by their number, from 1, or their name."""
    return [_find_column(column, names, width) for column in columns]


def _find_column(column: str, names: list[str], width: int) -> int:
    if column.isdecimal():
        if not 1 <= int(column) <= width:
            raise ValueError(f"it has no column {column}; --columns counts from 1 to {width}")
        if column in names and not names[int(column) - 1]:  # as under pandas' header `,0,1`
            raise ValueError(
                f"its column {column} holds row numbers; for the one that is called {column}, "
                f"pass --columns {names.index(column) + 1}"
            )
        return int(column) - 1
    places = [i for i, name in enumerate(names) if column in (name, _UNIT.sub("", name))]
    if len(places) != 1:
        known = f"names {', '.join(map(quote, names))}" if names else "does not name its columns"
        raise ValueError(
            f"it {known}, so {quote(column)} is not one column; "
            f"give --columns a number from 1 to {width}"
        )
    return places[0]


def _flag(numbers: range) -> str:
    return f"--columns {','.join(map(str, numbers))}"
