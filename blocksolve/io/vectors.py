"""Which columns of a table hold its vectors."""

import re
from collections.abc import Sequence

import numpy as np

from blocksolve.io.numbers import quote
from blocksolve.io.tables import Table

# What a column of row numbers is called. pandas and R give it no name.
_INDEX_NAME = re.compile(r"|(id|idx|index|row|dof|node)([ _]?(id|index|no\.?|number))?", re.I)
_COUNTER_NAME = re.compile(r"[ijkn#]|n[or]\.?|num(ber)?", re.I)  # which it may be called
_UNIT = re.compile(r" *(\(.*\)|\[.*\])$")


def right_hand_sides(table: Table, columns: Sequence[str] | None) -> np.ndarray:
    """The `columns` of a text file, or else all but those that its header calls row numbers."""
    values, names, labels, doubt = table
    width = values.shape[1]
    # To ask for a second column, or for one that a header names, is to say that there are several.
    if columns is not None and (not doubt or names or set(columns) != {"1"}):
        chosen = find_columns(columns, names, width)
        if text := set(chosen) & set(labels):
            raise ValueError(f"its column {min(text) + 1} holds text, and not numbers")
        return values[:, chosen]
    if doubt and (columns is not None or 1 in values.shape):
        raise ValueError(f"{doubt}, or two numbers with a comma and a blank between them")
    if 1 in values.shape and not labels:
        return values

    numeric = [i for i in range(width) if i not in labels]
    counting = [i for i in numeric if _counts_rows(values[:, i])]
    named = [i for i in numeric if names and _INDEX_NAME.fullmatch(names[i])]
    suspects = (
        (named or counting or _may_number_nodes(table, numeric))[:1] if len(numeric) > 1 else []
    )
    others = [i for i in numeric if i not in suspects]
    if named and named[0] in counting and not (doubt or labels):
        return values[:, others]
    causes = [doubt] * bool(doubt) + [f"its column {i + 1} holds text" for i in labels[:1]]
    remedy = f"to solve for each column of numbers, pass {_flag(numeric)}"
    for i in suspects:
        causes.append(f"its column {i + 1} may hold row numbers")
        order = "" if i in counting else "sort the lines as the matrix's rows are, and "
        remedy = f"if it does, {order}pass {_flag(others)}; {remedy}"
    if causes:
        raise ValueError("; ".join([*causes, remedy]))
    return values


def plain_columns(table: Table) -> np.ndarray:
    """All but one that is named for numbering the rows. Axes are put in the order x, y, z."""
    values, names, labels, doubt = table
    if labels or (doubt and 1 in values.shape):
        raise ValueError(f"its column {labels[0] + 1} holds text" if labels else doubt)
    if names and _INDEX_NAME.fullmatch(names[0]) and values.shape[1] > 1:
        if not may_number_rows(values[:, 0]):
            raise ValueError("its first column numbers the rows, but does not rise; sort the lines")
        values, names = values[:, 1:], names[1:]
    axes = [_UNIT.sub("", name).lower() for name in names]
    return values[:, np.argsort(axes)] if axes and set(axes) <= set("xyz") else values


def may_number_rows(column: np.ndarray) -> bool:
    return bool((column == np.floor(column)).all() and (np.diff(column) > 0).all())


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


def _may_number_nodes(table: Table, numeric: list[int]) -> list[int]:
    """The columns of whole numbers that follow one another from any start, in any order.

    A first column may also rise with gaps, if the rest is not whole or it starts far from 0.
    """
    values, found = table.values, []
    for i in numeric:
        column, is_first = values[:, i], i == numeric[0]
        if not ((column >= 0) & (column == np.floor(column)) & np.isfinite(column)).all():
            continue
        is_run = (np.diff(np.sort(column)) == 1).all() and (is_first or column.min() <= 1)
        rises = (np.diff(column) > 0).all()
        stands_out = 2 * column[0] > column[-1] or (np.floor(values) < values).any()
        is_unnamed = not table.names or _COUNTER_NAME.fullmatch(table.names[i])
        if (is_run and (rises or len(column) > 2)) or (
            is_first and rises and stands_out and is_unnamed
        ):
            found.append(i)
    return found


def _counts_rows(column: np.ndarray) -> bool:
    return column[0] in (0, 1) and np.array_equal(column, column[0] + np.arange(len(column)))


def _flag(places: list[int]) -> str:
    return f"--columns {','.join(str(i + 1) for i in places)}"
