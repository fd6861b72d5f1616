"""The tables that a numeric factorization follows. They are as large as the factor's pattern."""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.graph.costs import Kernel
from blocksolve.analysis.indexing import Indices, inverse
from blocksolve.analysis.storage.lower import Lower
from blocksolve.analysis.symbolic.analysis import Symbolic
from blocksolve.analysis.symbolic.groups import (
    Diagonals,
    Trees,
    Triangles,
    build_dense,
    build_diagonals,
    build_trees,
)
from blocksolve.analysis.symbolic.supernodes import Panels, build_panels


class Mirrors(NamedTuple):
    """The pairs of slots that must agree if both triangles are stored."""

    lower: Lower
    rows: Indices  # the caller's row of each of the triangle's


class Schedule(NamedTuple):
    """One set of tables for each family of kernels, or None if no block uses it."""

    perm: Indices
    rank: Indices  # each row's place in `perm`
    mirrors: Mirrors | None
    diagonal: Diagonals | None
    dense: Triangles | None
    tree: Trees | None
    supernodal: Panels | None


def build_schedule(symbolic: Symbolic) -> Schedule:
    mirrored = len(symbolic.lower.mirrors) > len(symbolic.rows)
    blocks = np.bincount(symbolic.kernel, minlength=len(Kernel)).tolist()
    schedule = Schedule(
        perm=symbolic.perm,
        rank=inverse(symbolic.perm),
        mirrors=Mirrors(symbolic.lower, symbolic.rows) if mirrored else None,
        diagonal=build_diagonals(symbolic) if blocks[Kernel.DIAGONAL] else None,
        dense=build_dense(symbolic) if blocks[Kernel.DENSE] else None,
        tree=build_trees(symbolic) if blocks[Kernel.TREE] else None,
        supernodal=build_panels(symbolic) if blocks[Kernel.SUPERNODAL] else None,
    )
    symbolic.triangle.drop()
    return schedule
