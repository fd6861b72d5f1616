"""The tables that a numeric factorization follows. They are as large as the factor's pattern."""

from functools import partial
from typing import NamedTuple

import numpy as np

from blocksolve.analysis.graph.costs import Kernel
from blocksolve.analysis.indexing import Indices, lengths
from blocksolve.analysis.storage.lower import Lower
from blocksolve.analysis.symbolic.analysis import Symbolic
from blocksolve.analysis.symbolic.groups import (
    Diagonals,
    Squares,
    TreePairs,
    Trees,
    Triangles,
    build_dense,
    build_diagonals,
    build_squares,
    build_tree_pairs,
    build_trees,
)
from blocksolve.analysis.symbolic.supernodes import Panels, build_panels

# Up to this size a dense symmetric block pivots in each world. Its updates are not blocked, so a
# larger one gains too much from the supernodal kernels.
PIVOTED_SYMMETRIC_ROWS = 256
SAMPLES, GOLDEN = 128, 0.6180339887498949  # irrational, so that it falls in step with no block


class Mirrors(NamedTuple):
    """The pairs of slots that must agree if both triangles are stored."""

    lower: Lower
    rows: Indices  # the caller's row of each of the triangle's


class Schedule(NamedTuple):
    """One set of tables for each family of kernels, or None if no block uses it."""

    diagonal: Diagonals | None
    dense: Triangles | Squares | None
    tree: Trees | TreePairs | None
    supernodal: Panels | None


def find_mirrors(symbolic: Symbolic) -> Mirrors | None:
    if not symbolic.triangle.has_mirrors or len(symbolic.lower.mirrors) == len(symbolic.rows):
        return None
    return Mirrors(symbolic.lower, symbolic.rows)


def pivots_itself(symbolic: Symbolic, general: bool) -> np.ndarray:
    """Which blocks choose their own pivots in each world, if the factor is not definite."""
    size = lengths(symbolic.block_start)
    return symbolic.dense & (general | (size <= PIVOTED_SYMMETRIC_ROWS)) | (size == 1)


def build_schedule(symbolic: Symbolic, pivots: bool = False, general: bool = False) -> Schedule:
    """If the factor `pivots`, dense blocks are squares. If it is also `general`, it is an LU."""
    if pivots:
        is_square = pivots_itself(symbolic, general) & ~symbolic.uses(Kernel.DIAGONAL)
        kernel = np.where(is_square, np.int8(Kernel.DENSE), symbolic.kernel)
        symbolic = symbolic._replace(kernel=kernel)
    diagonal, dense, tree, supernodal = np.bincount(symbolic.kernel, minlength=len(Kernel)).tolist()
    build_whole = partial(build_squares, general=general) if pivots else build_dense
    schedule = Schedule(
        build_diagonals(symbolic) if diagonal else None,
        build_whole(symbolic) if dense else None,
        (build_tree_pairs if general else build_trees)(symbolic) if tree else None,
        build_panels(symbolic, general) if supernodal else None,
    )
    symbolic.triangle.drop()
    return schedule


def sample_slots(symbolic: Symbolic) -> Indices:
    """The caller's slots of a few entries, of their mirrors, and of both their diagonals.

    One that is not stored has -1. An entry with duplicates is left out.
    """
    start, columns, slots, mirrors = symbolic.lower
    at = (np.arange(1, SAMPLES + 1) * GOLDEN % 1 * len(columns)).astype(np.int32)
    diagonal = start[start.searchsorted(at, "right")] - 1
    cells = np.array([slots[at], mirrors[at], slots[diagonal], slots[start[columns[at] + 1] - 1]])
    if (merge := symbolic.merge) is None:
        return cells
    first, counts = merge.start[cells], merge.start[cells + 1] - merge.start[cells]
    return np.where(counts, merge.slots.take(first, mode="clip"), -1)[:, (counts < 2).all(axis=0)]
