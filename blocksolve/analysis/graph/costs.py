"""What each block's factor costs, and so which family of kernels is to factor it."""

import enum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksolve.analysis.graph.adjacency import Graph
from blocksolve.analysis.graph.etree import Elimination
from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.jit import kernel

# So few rows leave a sparse schedule nothing to save.
TINY_ROWS = 6
# Up to this size, the sparse factor must halve the dense flops to pay for its index tables.
SMALL_ROWS, SMALL_SHARE = 64, 0.5
# A larger block is dense when its sparse factor would cost this share of the dense flops.
LARGE_SHARE = 0.8
# A packed float64 triangle of this size fits in a GPU's 48 KB of shared memory, and a vector of
# them in a CPU's L2 cache. Larger dense blocks are factored in panels.
PACKED_ROWS = 96
# With fewer flops than this for each entry of the factor, supernodes are too thin to help.
THIN_FLOPS_PER_ENTRY = 16
# Blocks up to this size tend to come in batches, where vector lanes keep the lead for longer.
BATCHED_ROWS, BATCHED_FLOPS_PER_ENTRY = 256, 40


class Kernel(enum.IntEnum):
    """The family of kernels that factors a block."""

    DIAGONAL = 0
    DENSE = 1
    TREE = 2
    SUPERNODAL = 3


class Cost(NamedTuple):
    """By block. A column of c entries costs c² flops."""

    rows: NDArray[np.float64]
    nnz: NDArray[np.float64]
    flops: NDArray[np.float64]


def factor_cost(graph: Graph, block_start: Indices, found: Elimination) -> Cost:
    count = len(block_start) - 1
    cost = Cost(np.empty(count), np.empty(count), np.empty(count))
    _add_columns(block_start, graph.weights, found.counts, *cost)
    return cost


def is_dense(cost: Cost, method: str) -> NDArray[np.bool_]:
    """Which blocks to factor as full triangles."""
    rows = cost.rows
    if method != "auto":
        return np.full(len(rows), method == "dense")
    share = np.where(rows <= SMALL_ROWS, SMALL_SHARE, LARGE_SHARE)
    return (rows <= TINY_ROWS) | (cost.flops >= share * (rows * (rows + 1) * (2 * rows + 1) / 6))


def choose_kernels(cost: Cost, dense: NDArray[np.bool_]) -> NDArray[np.int8]:
    """The `Kernel` of each block."""
    rows, nnz, flops = cost
    kernels = np.full(len(rows), Kernel.SUPERNODAL.value, np.int8)
    thin = np.where(rows <= BATCHED_ROWS, BATCHED_FLOPS_PER_ENTRY, THIN_FLOPS_PER_ENTRY)
    kernels[~dense & (flops < thin * nnz)] = Kernel.TREE.value
    kernels[dense & (rows <= PACKED_ROWS)] = Kernel.DENSE.value
    kernels[rows == 1] = Kernel.DIAGONAL.value
    return kernels


@kernel
def _add_columns(
    block_start: Indices,
    weights: Indices,
    counts: Indices,
    rows: NDArray[np.float64],
    nnz: NDArray[np.float64],
    flops: NDArray[np.float64],
) -> None:
    """Fill each block's `Cost`. A vertex's columns each have one entry less than the one before."""
    for block in range(len(rows)):
        columns = entries = squares = 0.0
        for v in range(block_start[block], block_start[block + 1]):
            for r in range(weights[v]):
                count = float(counts[v] - r)
                columns, entries, squares = columns + 1, entries + count, squares + count * count
        rows[block], nnz[block], flops[block] = columns, entries, squares
