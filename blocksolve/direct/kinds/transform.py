"""Planned pivots, as a change of variables after which the kernels need exchange nothing.

In place of A they factor T = left · A · right. For an LU these permute and scale. For a symmetric
matrix they rotate pairs of rows, which turns each 2×2 pivot into two ordinary ones and keeps the
inertia. Neither mixes two blocks, so T's blocks are A's or finer, and verdicts and masks hold.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from blocksolve.analysis.indexing import (
    Indices,
    arange,
    inverse,
    is_identity,
    lengths,
    offsets,
    owners,
    ranges,
)
from blocksolve.analysis.pattern import Pattern
from blocksolve.analysis.storage.lower import renumber
from blocksolve.analysis.storage.rows import Rows
from blocksolve.analysis.symbolic.analysis import Symbolic, analyze_lower, analyze_pattern
from blocksolve.analysis.symbolic.schedule import pivots_itself
from blocksolve.backends.protocols.refining import Combination
from blocksolve.direct.plan import PlanData


class Transform(NamedTuple):
    left: sp.csr_array
    right: sp.csr_array
    ordering: str | Indices  # of T
    logdet: float = 0.0  # log |det T| − log |det A|


class Maps(NamedTuple):
    """A transform as kernels apply it."""

    values: Combination  # from A's slots to T's
    into: tuple[Combination, Combination]  # for b: `left`, and if transposed, rightᵀ
    back: tuple[Combination, Combination]  # for x: `right`, and if transposed, leftᵀ


def analyze_transformed(
    transform: Transform, plan: PlanData, rows: Rows, filled: np.ndarray | None
) -> tuple[Symbolic, Maps | None]:
    """T's analysis. For an LU, `filled` says which of A's slots can hold anything.

    If T is A, it needs no maps, and the kernels read A's own slots.
    """
    left, right, general = transform.left, transform.right, filled is not None
    if _is_unit(left) and _is_unit(right):
        old, ordering = plan.symbolic, transform.ordering
        lower = old.lower if is_identity(old.rows) else renumber(old.lower, inverse(old.rows))
        symbolic = analyze_lower((lower, None), ordering, plan.request.method)
        if (pivots_itself(symbolic, general) >= pivots_itself(old, general)).all():
            return symbolic, None
    row, column, slot = owners(rows.start), rows.columns, rows.slots
    if filled is not None:  # a permutation would turn each mirror that is not stored into two
        row, column, slot = (table[filled[slot]] for table in (row, column, slot))
    entry, row, weight = _spread(left.T.tocsr(), row)
    again, column, more = _spread(right, column[entry])
    row, slot, weight = row[again], slot[entry][again], weight[again] * more

    # Entries with no weight keep the blocks that pivot by themselves dense.
    extra = _all_entries(plan.symbolic, general)
    row, column = (np.concatenate(pair) for pair in zip((row, column), extra, strict=True))
    read = arange(len(row))[general | (row >= column)]
    indices = row[read].tobytes(), column[read].tobytes()
    pattern = Pattern("coo", plan.pattern.shape, *indices, uplo=None if general else "L")
    symbolic = analyze_pattern(pattern, transform.ordering, plan.request.method)

    start, term = arange(len(read) + 1), read
    if symbolic.merge is not None:
        start, term = symbolic.merge.start, read[symbolic.merge.slots]
    counts = term < len(slot)
    values = Combination(offsets(counts)[start], slot[term[counts]], weight[term[counts]])
    into, back = (left, right.T), (right, left.T)
    return symbolic, Maps(values, *(_combinations(*pair) for pair in (into, back)))


def _is_unit(matrix: sp.csr_array) -> bool:
    return matrix.nnz == matrix.shape[0] and bool((matrix.diagonal() == 1).all())


def _spread(matrix: sp.csr_array, sources: Indices) -> tuple[Indices, Indices, np.ndarray]:
    """Each entry in these rows: which of the `sources` it is for, its column and its value."""
    counts = lengths(matrix.indptr)[sources]
    at = ranges(matrix.indptr[sources], counts)
    return owners(offsets(counts)), matrix.indices[at].astype(np.int32), matrix.data[at]


def _all_entries(symbolic: Symbolic, general: bool) -> tuple[Indices, Indices]:
    chosen, size = pivots_itself(symbolic, general), lengths(symbolic.block_start)
    first, size = symbolic.block_start[:-1][chosen], size[chosen]
    rows, columns = ranges(first, size), ranges(first.repeat(size), size.repeat(size))
    return symbolic.rows[rows.repeat(size.repeat(size))], symbolic.rows[columns]


def _combinations(plain: sp.sparray, transposed: sp.sparray) -> tuple[Combination, Combination]:
    first, second = (
        Combination(rows.indptr.astype(np.int32), rows.indices.astype(np.int32), rows.data)
        for rows in (plain.tocsr(), transposed.tocsr())
    )
    return first, second
