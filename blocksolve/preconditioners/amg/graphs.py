"""The patterns of a multigrid hierarchy, in blocks. This is set-up, on the host."""

import dataclasses
from typing import NamedTuple

import numpy as np
import scipy.sparse

from blocksolve._runtime.memory import allocate
from blocksolve.analysis.indexing import MAX_INDEX, Indices, arange
from blocksolve.analysis.jit import kernel
from blocksolve.analysis.pattern import Pattern
from blocksolve.analysis.storage.conversion import BLOCK_FILL, BLOCK_SIZES, Product, product_tables
from blocksolve.analysis.storage.lower import find_diagonals
from blocksolve.matrix.input.arrays import INT32
from blocksolve.matrix.operators import own_blocksize

# The block size of a matrix that has none is read from about this many rows in its middle.
SAMPLED_ROWS = 200


class Graph(NamedTuple):
    """Compressed rows. Both arrays are read-only, as a pattern's are, so kernels compile once."""

    start: Indices
    columns: Indices

    @property
    def rows(self) -> int:
        return len(self.start) - 1


def graph_of(start: Indices, columns: Indices) -> Graph:
    start.flags.writeable = columns.flags.writeable = False
    return Graph(start, columns)


def scalar_rows(pattern: Pattern) -> Product:
    """The rows of the matrix or of its transpose, whichever comes without sorting."""
    if pattern.format == "csc" and pattern.uplo is None:
        pattern = dataclasses.replace(pattern, format="csr")
    return product_tables(pattern, transpose=pattern.format == "bsr")


def node_size(pattern: Pattern) -> int:
    """The rows of a node: the matrix's own blocks, or nearly full ones that its pattern shows."""
    n, own = pattern.shape[0], own_blocksize(pattern)
    if own > 1 or pattern.format == "dense":
        return next((size for size in BLOCK_SIZES if own % size == 0), 1)
    start, columns = scalar_rows(pattern)[:2]
    for size in (size for size in BLOCK_SIZES if n and n % size == 0):
        first = max(n - SAMPLED_ROWS, 0) // 2 // size * size
        ends = start[first : first + SAMPLED_ROWS + size : size]
        nodes = np.repeat(np.arange(len(ends) - 1), np.diff(ends))
        blocks = len(np.unique(nodes * n + columns[ends[0] : ends[-1]] // size))
        if len(nodes) >= BLOCK_FILL * blocks * size**2 > 0:
            return size
    return 1


def node_graph(pattern: Pattern, size: int) -> tuple[Graph, Indices, Product | None]:
    """The sorted, symmetric pattern of the blocks, with every diagonal one, and its mirrors.

    Unless the values lie in that order already, the scalar rows to load them from follow.
    """
    nodes = pattern.shape[0] // size
    if pattern.format in ("csr", "csc", "bsr") and pattern.block == (size, size):
        own = Graph(pattern.major, pattern.minor)
        if pattern.uplo is None and find_diagonals(pattern, crossings=arange(0)) is not None:
            mirror = np.empty(len(own.columns), np.int32)
            if _match_mirrors(own, own.start.copy(), mirror):
                return own, mirror, None
    rows = scalar_rows(pattern)
    to_node = graph_of(arange(pattern.shape[0] + 1), arange(nodes).repeat(size))
    blocks = multiply(graph_of(rows.start[::size].copy(), rows.columns), to_node, nodes)
    ones = np.ones(len(blocks.columns), np.bool_)
    upper = scipy.sparse.csr_array((ones, blocks.columns, blocks.start), (nodes, nodes)).T.tocsr()
    whole = upper + upper.T.tocsr() + scipy.sparse.eye_array(nodes, dtype=np.bool_, format="csr")
    graph = graph_of(whole.indptr.astype(np.int32), whole.indices.astype(np.int32))
    return graph, find_mirrors(graph), rows


def find_mirrors(graph: Graph) -> Indices:
    """For each block of a sorted, symmetric graph, the one in the transposed place."""
    mirror = np.empty(len(graph.columns), np.int32)
    _match_mirrors(graph, graph.start.copy(), mirror)
    return mirror


def transpose(graph: Graph, width: int) -> tuple[Graph, Indices]:
    """The sorted transpose, and where each entry is in it."""
    start = np.zeros(width + 2, np.int32)
    columns, place = np.empty_like(graph.columns), np.empty_like(graph.columns)
    _transpose(graph, start, columns, place)
    return graph_of(start[:-1], columns), place


def multiply(left: Graph, right: Graph, width: int) -> Graph:
    """The pattern of a product, with its rows unsorted."""
    start, marks = np.zeros(left.rows + 1, np.int32), np.full(width, -1, np.int32)
    room, done = min(3 * len(left.columns) + width + 1, MAX_INDEX), 0
    columns = allocate((room,), INT32)
    while (done := _multiply(left, right, done, marks, start, columns)) < left.rows:
        if len(columns) == MAX_INDEX:
            raise ValueError(f"a multigrid level needs over {MAX_INDEX:,} blocks")
        columns.resize(min(2 * len(columns), MAX_INDEX), refcheck=False)
    columns.resize(start[-1], refcheck=False)
    return graph_of(start, columns)


@kernel
def _match_mirrors(graph: Graph, cursor: Indices, mirror: Indices) -> bool:
    """Whether the graph is symmetric. `cursor` begins at the start of each row."""
    for i in range(len(graph.start) - 1):
        for e in range(graph.start[i], graph.start[i + 1]):
            j = graph.columns[e]
            if cursor[j] == graph.start[j + 1] or graph.columns[cursor[j]] != i:
                return False
            mirror[e] = cursor[j]
            cursor[j] += 1
    return True


@kernel
def _transpose(graph: Graph, start: Indices, columns: Indices, place: Indices) -> None:
    """`start` begins as 0, and has one number to spare."""
    for j in graph.columns:
        start[j + 2] += 1
    for j in range(2, len(start)):
        start[j] += start[j - 1]
    for i in range(len(graph.start) - 1):
        for e in range(graph.start[i], graph.start[i + 1]):
            at = place[e] = start[graph.columns[e] + 1]
            columns[at], start[graph.columns[e] + 1] = i, at + 1


@kernel
def _multiply(
    left: Graph, right: Graph, first: int, marks: Indices, start: Indices, columns: Indices
) -> int:
    """Fill rows from `first` on while there is sure to be room. Return the next one."""
    for i in range(first, len(start) - 1):
        count = np.intp(start[i])
        if count + len(marks) >= len(columns):
            return i
        for e in range(left.start[i], left.start[i + 1]):
            k = left.columns[e]
            for entry in range(right.start[k], right.start[k + 1]):
                j = columns[count] = right.columns[entry]
                count += marks[j] != i  # a branch would be mispredicted
                marks[j] = i
        start[i + 1] = count
    return len(start) - 1
