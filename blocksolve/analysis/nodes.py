"""Nodes: runs of adjacent rows with one pattern, such as the three dofs of a point in a mesh.

A node's rows stay together in the order and in a supernode. So the analysis works on the triangle
of the nodes, which has a ninth of the entries of such a mesh, and returns to rows at its end.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksolve.analysis.indexing import Indices, arange
from blocksolve.analysis.jit import kernel
from blocksolve.analysis.lower import Lower


class Nodes(NamedTuple):
    """An entry of `lower` is a full block. Its slot says how far along each row it begins."""

    first: Indices  # node v has the rows first[v] : first[v + 1]
    lower: Lower


def find_nodes(lower: Lower) -> Nodes:
    """The longest runs, if the triangle's rows are sorted. If not, some may be cut."""
    begins = np.zeros(len(lower.start), np.bool_)
    room = _mark_beginnings(lower.start, lower.columns, begins)
    first = begins.nonzero()[0].astype(np.int32)
    start, node_of = np.empty_like(first), np.empty(len(begins), np.int32)
    columns, slots = np.empty(room, np.int32), np.empty(room, np.int32)
    _list_blocks(lower.start, lower.columns, first, node_of, start, columns, slots)
    if len(first) == len(begins):  # they are equal, and need not be kept twice
        start, columns = lower.start, lower.columns
    else:
        columns.resize(start[-1], refcheck=False)
        slots.resize(start[-1], refcheck=False)
    return Nodes(first, Lower(start, columns, slots, arange(0)))


@kernel
def _mark_beginnings(start: Indices, columns: Indices, begins: NDArray[np.bool_]) -> int:
    """Row i continues a node if it repeats row i - 1, and column i always follows column i - 1.

    Return the entries of the rows that begin nodes.
    """
    begins[0] = begins[len(start) - 1] = True
    above = total = 0
    for row in range(len(start) - 1):
        first, count = start[row], start[row + 1] - start[row]
        differs = 0 if count == first - above + 1 else 1
        for k in range(0 if differs else count - 1):
            differs |= columns[first + k] ^ columns[above + k]
        above = first
        if differs:
            column = columns[first]
            begins[row] = begins[column] = True
            for e in range(first + 1, first + count):
                after, column = column + 1, columns[e]
                gap = column != after  # if there is none, row 0 is marked again
                begins[gap * after] = begins[gap * column] = True
    for row in range(len(start) - 1):
        total += begins[row] * (start[row + 1] - start[row])
    return total


@kernel
def _list_blocks(
    row_start: Indices,
    row_columns: Indices,
    first: Indices,
    node_of: Indices,
    start: Indices,
    columns: Indices,
    slots: Indices,
) -> None:
    """Read each node's first row, and of each block in it, the first entry."""
    count = start[0] = 0
    for v in range(len(first) - 1):
        for row in range(first[v], first[v + 1]):
            node_of[row] = v
        begin, previous = row_start[first[v]], -1
        for e in range(begin, row_start[first[v] + 1]):
            node = node_of[row_columns[e]]
            columns[count], slots[count] = node, e - begin
            count += node != previous
            previous = node
        start[v + 1] = count
