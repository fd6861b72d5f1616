"""Patterns as small images that count the entries under each pixel, for each class of block."""

from typing import Any

import numpy as np
import scipy.sparse

from blocksolve._runtime.jit import routine
from blocksolve.analysis.graph.adjacency import Graph
from blocksolve.analysis.graph.etree import eliminate
from blocksolve.analysis.indexing import Indices, arange
from blocksolve.direct.factor import Plan, symbolic_of
from blocksolve.direct.plan import BLOCK_KINDS

# A little under the picture's own resolution, so that drawing drops no line of pixels.
PIXELS = 400
# The entries of a factor that are counted in about a second. A fuller one is sampled by rows.
COUNTED_ENTRIES = 200_000_000
_DIAGONAL, _DENSE, _SPARSE = map(BLOCK_KINDS.index, ("diagonal", "dense", "sparse"))


def block_kinds(plan: Plan) -> np.ndarray:
    """Each block's place in BLOCK_KINDS, without the loop over `plan.blocks`."""
    coupled = np.where(symbolic_of(plan).dense, _DENSE, _SPARSE)
    return np.where(np.bincount(plan.block_of_row) == 1, _DIAGONAL, coupled)


def symmetric_pattern(A: Any) -> Any:
    """The pattern of `A + Aᵀ`, stored zeros included."""
    pattern = scipy.sparse.csr_array((np.ones(A.nnz, bool), A.indices, A.indptr), A.shape)
    return pattern + pattern.T


def matrix_density(A: Any, plan: Plan | None) -> np.ndarray:
    """The counts of `A`, by class, row and column. With no plan, all entries count as sparse."""
    entries = A.tocoo()
    # By column, since the plan may be for the rows in another order.
    kinds = _SPARSE if plan is None else block_kinds(plan)[plan.block_of_row][entries.col]
    height, width = (_pixels_of(n) for n in A.shape)
    shape = len(BLOCK_KINDS), _side(A.shape[0]), _side(A.shape[1])
    cells = (kinds * shape[1] + height[entries.row]) * shape[2] + width[entries.col]
    return np.bincount(cells, minlength=np.prod(shape)).reshape(shape)


def factor_density(A: Any, plan: Plan) -> np.ndarray:
    """The same for the lower factor, block after block, without ever storing it."""
    n = A.shape[0]
    order = plan.perm[np.argsort(plan.block_of_row[plan.perm], kind="stable")]
    block = plan.block_of_row[order]
    pattern = symmetric_pattern(A)[order][:, order]
    graph = Graph(
        pattern.indptr.astype(np.int32), pattern.indices.astype(np.int32), np.ones(n, np.int32)
    )
    stride = max(1, min(-(-plan.nnz // COUNTED_ENTRIES), n // PIXELS))
    counts = np.zeros((len(BLOCK_KINDS), _side(n), _side(n)), np.int64)
    kinds, first = block_kinds(plan)[block], np.searchsorted(block, block)
    parent = eliminate(graph, arange(n)).parent
    _count_rows(graph, parent, kinds, first, _pixels_of(n), stride, counts)
    return counts


def _side(n: int) -> int:
    return max(1, min(n, PIXELS))


def _pixels_of(n: int) -> np.ndarray:
    return np.arange(n) * _side(n) // max(n, 1)


@routine
def _count_rows(
    graph: Graph,
    parent: Indices,
    kinds: np.ndarray,
    first: np.ndarray,
    pixel: np.ndarray,
    stride: int,
    counts: np.ndarray,
) -> None:
    """Row i of the factor lies on the tree's paths from row i's entries up to i.

    In a dense block it is full, from the block's `first` row. Each row counts for `stride` rows.
    One thread adds to all of `counts`, which is by class, row of pixels and column of pixels.
    """
    reached_by = np.full(len(parent), -1, np.int32)
    for row in range(0, len(parent), stride):
        line = counts[kinds[row], pixel[row]]
        line[pixel[row]] += stride
        if kinds[row] == _DENSE:
            for column in range(first[row], row):
                line[pixel[column]] += stride
            continue
        for e in range(graph.start[row], graph.start[row + 1]):
            column = graph.neighbours[e]
            while column < row and reached_by[column] != row:
                reached_by[column] = row
                line[pixel[column]] += stride
                column = parent[column]
