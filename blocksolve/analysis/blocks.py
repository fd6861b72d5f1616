"""The blocks of a matrix, which of them share a pattern, and how each is to be factored."""

import enum

import numpy as np
from numpy.typing import NDArray

from blocksolve._jit import kernel, step
from blocksolve.analysis.etree import find_root
from blocksolve.analysis.indexing import Indices, arange
from blocksolve.analysis.lower import Lower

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


def find_blocks(lower: Lower) -> tuple[int, Indices]:
    """The number of connected components, and each row's, numbered by their first rows."""
    labels = arange(len(lower.start) - 1)
    return _label_components(lower.start, lower.columns, labels), labels


@kernel
def _label_components(start: Indices, columns: Indices, label: Indices) -> int:
    """Union-find, in which a set's root is its first row. Then the roots are numbered."""
    for row in range(len(label)):
        root = row
        for e in range(start[row], start[row + 1] - 1):
            other = find_root(label, columns[e])
            label[max(root, other)] = root = min(root, other)
    count = 0
    for row in range(len(label)):
        is_root = label[row] == row
        label[row] = count if is_root else label[label[row]]
        count += is_root
    return count


def dense_cost(size: Indices) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The entries and flops of full triangles. A column of c entries costs c² flops."""
    rows = size.astype(np.float64)
    return rows * (rows + 1) / 2, rows * (rows + 1) * (2 * rows + 1) / 6


def is_dense(size: Indices, sparse_flops: NDArray[np.float64], method: str) -> NDArray[np.bool_]:
    """Which blocks to factor as full triangles."""
    if method != "auto":
        return np.full(len(size), method == "dense")
    share = np.where(size <= SMALL_ROWS, SMALL_SHARE, LARGE_SHARE)
    return (size <= TINY_ROWS) | (sparse_flops >= share * dense_cost(size)[1])


def choose_kernels(
    size: Indices, dense: NDArray[np.bool_], nnz: NDArray[np.float64], flops: NDArray[np.float64]
) -> NDArray[np.int8]:
    kernels = np.full(len(size), Kernel.SUPERNODAL, np.int8)
    thin = np.where(size <= BATCHED_ROWS, BATCHED_FLOPS_PER_ENTRY, THIN_FLOPS_PER_ENTRY)
    kernels[~dense & (flops < thin * nnz)] = Kernel.TREE
    kernels[dense & (size <= PACKED_ROWS)] = Kernel.DENSE
    kernels[size == 1] = Kernel.DIAGONAL
    return kernels


def find_leaders(lower: Lower, block_start: Indices) -> Indices:
    """For each block, the first one with the same pattern. Each block's rows are adjacent."""
    leader = arange(len(block_start) - 1)
    if len(leader) > 1:
        _look_up_blocks(lower, block_start, np.full(2 * len(leader) + 1, -1, np.int32), leader)
    return leader


@kernel
def _look_up_blocks(lower: Lower, block_start: Indices, table: Indices, leader: Indices) -> None:
    """`table` is a hash table with open addressing, which is never over half full."""
    for block in range(len(leader)):
        cell = _digest(lower, block_start[block], block_start[block + 1]) % len(table)
        while table[cell] >= 0 and not _same_pattern(lower, block_start, table[cell], block):
            cell = (cell + 1) % len(table)
        if table[cell] < 0:
            table[cell] = block
        leader[block] = table[cell]


@step
def _digest(lower: Lower, first: int, stop: int) -> int:
    digest = 0
    for e in range(lower.start[first], lower.start[stop]):
        digest = (digest + lower.columns[e] - first + 1) * 0x2545F4914F6CDD1D
        digest ^= digest >> 29
    return digest


@step
def _same_pattern(lower: Lower, block_start: Indices, a: int, b: int) -> bool:
    """Compare the columns alone: a row ends at its diagonal, so they also fix the row lengths."""
    first_a, first_b = lower.start[block_start[a]], lower.start[block_start[b]]
    count = lower.start[block_start[a + 1]] - first_a
    if count != lower.start[block_start[b + 1]] - first_b:
        return False
    shift = block_start[b] - block_start[a]
    e = 0
    while e < count and lower.columns[first_a + e] + shift == lower.columns[first_b + e]:
        e += 1
    return e == count
