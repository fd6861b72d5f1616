"""The patterns of A + B and of Jᵀ D J, from sorted rows of blocks and with no sort of their own."""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.assembly.tiles import BlockPattern, check_room, frozen, side_of
from blocksolve.analysis.indexing import Indices, group_by, offsets, owners, unset
from blocksolve.analysis.jit import kernel
from blocksolve.analysis.pattern import Uplo


class Union(NamedTuple):
    """Where the blocks of A + B come from."""

    origins: Indices  # for each block of the sum: A's block, or -1
    targets: Indices  # for each block of B: the sum's block


class Terms(NamedTuple):
    """Block `k` of Jᵀ D J sums the terms `start[k] : start[k + 1]`, in the order of J's rows.

    J is cut into *pieces* of 1 × size. A term is the outer product of two pieces of one row. With
    cones, a piece has all the rows of one, and they count as one row.
    """

    start: Indices
    left: Indices
    right: Indices
    rows: Indices  # of each piece


def merge(a: BlockPattern, b: BlockPattern) -> tuple[BlockPattern, Union]:
    """The pattern of A + B, and where its blocks come from."""
    room = len(a.columns) + len(b.columns)
    check_room(room)
    both = BlockPattern(np.zeros_like(a.start), np.empty(room, np.int32))
    union = Union(np.empty(room, np.int32), np.empty_like(b.columns))
    _merge_rows(a, b, both, union)
    count = both.start[-1]
    return both._replace(columns=both.columns[:count]), Union(union.origins[:count], union.targets)


def count_terms(pieces: BlockPattern) -> int:
    """The terms of Jᵀ D J, in both triangles."""
    return int(np.square(np.diff(pieces.start), dtype=np.int64).sum())


def product_terms(pieces: BlockPattern, nodes: int, uplo: Uplo) -> tuple[BlockPattern, Terms]:
    """The pattern of Jᵀ D J or of its triangle, in `nodes` block rows, and each block's terms."""
    rows, by_column = owners(pieces.start), group_by(pieces.columns, nodes)[1]
    walk = pieces, rows, by_column, side_of(uplo)
    blocks, terms = np.zeros(nodes, np.int32), np.zeros(nodes, np.int32)
    _count_terms(*walk, unset(nodes), blocks, terms)
    blocks, terms = offsets(blocks), offsets(terms)
    columns, start = np.empty(blocks[-1], np.int32), np.full(blocks[-1] + 1, terms[-1], np.int32)
    table = Terms(start, np.empty(terms[-1], np.int32), np.empty(terms[-1], np.int32), rows)
    _emit_terms(*walk, unset(nodes), blocks.copy(), terms, columns, table)
    return BlockPattern(frozen(blocks), frozen(columns)), table


@kernel
def _merge_rows(a: BlockPattern, b: BlockPattern, both: BlockPattern, union: Union) -> None:
    """Fill `both` and `union` by merging each pair of sorted rows."""
    p = count = 0
    for i in range(len(a.start) - 1):
        end = a.start[i + 1]
        for q in range(b.start[i], b.start[i + 1]):
            j = b.columns[q]
            while p < end and a.columns[p] < j:
                both.columns[count], union.origins[count] = a.columns[p], p
                p, count = p + 1, count + 1
            both.columns[count], union.origins[count], union.targets[q] = j, -1, count
            if p < end and a.columns[p] == j:
                union.origins[count] = p
                p += 1
            count += 1
        while p < end:
            both.columns[count], union.origins[count] = a.columns[p], p
            p, count = p + 1, count + 1
        both.start[i + 1] = count


@kernel
def _count_terms(
    pieces: BlockPattern,
    rows: Indices,
    by_column: Indices,
    side: int,
    latest: Indices,
    blocks: Indices,
    terms: Indices,
) -> None:
    """Count the `blocks` and `terms` of each block row of the product.

    J is walked by columns, so each block row meets its columns in order.
    """
    for right in by_column:
        j, row = pieces.columns[right], rows[right]
        for left in range(pieces.start[row], pieces.start[row + 1]):
            i = pieces.columns[left]
            if side * (j - i) >= 0:
                blocks[i] += latest[i] != j
                terms[i] += 1
                latest[i] = j


@kernel
def _emit_terms(
    pieces: BlockPattern,
    rows: Indices,
    by_column: Indices,
    side: int,
    latest: Indices,
    next_block: Indices,
    next_term: Indices,
    columns: Indices,
    table: Terms,
) -> None:
    """Fill `columns` and `table` in the same walk as `_count_terms`, with a cursor for each row."""
    for right in by_column:
        j, row = pieces.columns[right], rows[right]
        for left in range(pieces.start[row], pieces.start[row + 1]):
            i = pieces.columns[left]
            if side * (j - i) >= 0:
                block, term = next_block[i], next_term[i]
                if latest[i] != j:
                    columns[block], table.start[block] = j, term
                    next_block[i], latest[i] = block + 1, j
                table.left[term], table.right[term], next_term[i] = left, right, term + 1
