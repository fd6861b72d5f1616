"""Nodes: runs of adjacent rows with one pattern, such as the three dofs of a point in a mesh.

A node's rows stay together in the order and in a supernode. So the analysis works on the triangle
of the nodes, which has a ninth of the entries of such a mesh, and returns to rows at its end.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksolve._jit import kernel
from blocksolve.analysis.indexing import Indices, arange, lengths, owners, ranges
from blocksolve.analysis.lower import Lower


class Nodes(NamedTuple):
    """An entry of `lower` is a full block. Its slot says how far along each row it begins."""

    first: Indices  # node v has the rows first[v] : first[v + 1]
    lower: Lower

    @property
    def are_rows(self) -> bool:
        return len(self.first) == self.first[-1] + 1

    def rows(self, nodes: Indices) -> Indices:
        """The rows of these nodes, one node after another."""
        return nodes if self.are_rows else ranges(self.first[nodes], lengths(self.first)[nodes])


def find_nodes(lower: Lower) -> Nodes:
    """The longest runs, if the triangle's rows are sorted. If not, some may be cut."""
    begins = np.zeros(len(lower.start), np.bool_)
    _mark_beginnings(lower.start, lower.columns, begins)
    first = begins.nonzero()[0].astype(np.int32)
    room = lengths(lower.start)[first[:-1]].sum()
    start, columns, slots = np.zeros_like(first), np.empty(room, np.int32), np.empty(room, np.int32)
    _list_blocks(lower.start, lower.columns, first, owners(first), start, columns, slots)
    if len(first) == len(lower.start):
        start, columns = lower.start, lower.columns  # they are equal, and need not be kept twice
    return Nodes(first, Lower(start, columns[: start[-1]], slots[: start[-1]], arange(0)))


@kernel
def _mark_beginnings(start: Indices, columns: Indices, begins: NDArray[np.bool_]) -> None:
    """Row i continues a node if it repeats row i - 1, and column i always follows column i - 1."""
    begins[0] = begins[len(start) - 1] = True
    above = 0
    for row in range(len(start) - 1):
        first, count = start[row], start[row + 1] - start[row]
        differs = 0 if count == first - above + 1 else 1
        for k in range(0 if differs else count - 1):
            differs |= columns[first + k] ^ columns[above + k]
        above = first
        if differs:
            begins[row] = begins[columns[first]] = True
            for e in range(first, first + count - 1):
                column, following = columns[e], columns[e + 1]
                begins[column + 1] |= following != column + 1
                begins[following] |= following != column + 1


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
    count = 0
    for v in range(len(first) - 1):
        begin, previous = row_start[first[v]], -1
        for e in range(begin, row_start[first[v] + 1]):
            node = node_of[row_columns[e]]
            columns[count], slots[count] = node, e - begin
            count += node != previous
            previous = node
        start[v + 1] = count
