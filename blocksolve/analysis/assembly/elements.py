"""The tables of an assembler: which blocks of which elements add up to each block of the matrix."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksolve.analysis.assembly.tiles import BlockGather, BlockPattern
from blocksolve.analysis.indexing import Indices, arange, group_by, merge_entries, offsets


class Sums(NamedTuple):
    """How to assemble one kind of result, the matrix or the vector."""

    gathers: tuple[BlockGather, ...]  # one for each array of elements
    targets: tuple[Indices | None, ...]  # the blocks that each adds to; the first stores them all
    diagonal: Indices  # the slot of each row's diagonal entry; empty for the vector
    zeros: Indices  # the slots of fixed rows and columns
    ones: Indices  # and those of them that are on the diagonal


def matrix_sums(groups: list[Indices], fixed: NDArray[np.bool_]) -> tuple[BlockPattern, Sums]:
    """The sorted pattern, with every diagonal block, and its sums. `fixed` is `(nodes, size)`."""
    nodes, size = fixed.shape
    terms = [_terms(elements, size) for elements in groups]
    rows = np.concatenate([arange(nodes), *(term[0] for term in terms)])
    columns = np.concatenate([arange(nodes), *(term[1] for term in terms)])
    rows, columns, block = merge_entries(rows, columns, (nodes, nodes))

    ends = np.cumsum([nodes, *(len(term[0]) for term in terms)])
    on_diagonal, *reached, _ = np.split(block, ends)
    starts, orders, targets = _by_block(reached, len(rows))
    gathers = tuple(
        BlockGather(start, corners[order], size, size, elements.shape[1] * size)
        for elements, (_, _, corners), start, order in zip(
            groups, terms, starts, orders, strict=True
        )
    )
    diagonal = (on_diagonal[:, None] * size**2 + arange(size) * (size + 1)).ravel()
    sums = Sums(
        gathers, targets, diagonal, _fixed_slots(rows, columns, fixed), diagonal[fixed.ravel()]
    )
    return BlockPattern(offsets(np.bincount(rows, minlength=nodes)), columns), sums


def vector_sums(groups: list[Indices], fixed: NDArray[np.bool_]) -> Sums:
    nodes, size = fixed.shape
    starts, orders, targets = _by_block([elements.ravel() for elements in groups], nodes)
    gathers = tuple(
        BlockGather(start, order * size, 1, size, size)
        for start, order in zip(starts, orders, strict=True)
    )
    return Sums(gathers, targets, arange(0), np.flatnonzero(fixed).astype(np.int32), arange(0))


def _by_block(reached: list[Indices], blocks: int) -> tuple[tuple[Any, ...], ...]:
    """Group each array's terms by the block that they reach: the starts, orders and targets.

    An array after the first lists only its own blocks, so a long list takes linear memory.
    """
    grouped: list[tuple[Indices, Indices, Indices | None]] = [(*group_by(reached[0], blocks), None)]
    for keys in reached[1:]:
        targets, places = np.unique(keys, return_inverse=True)
        grouped.append((*group_by(places, len(targets)), targets))
    return tuple(zip(*grouped, strict=True))


def _terms(elements: Indices, size: int) -> tuple[Indices, Indices, Indices]:
    """The block row, block column and corner of each block of each element matrix.

    An element's block (a, b) comes right before its (b, a). So a block of the matrix and its mirror
    take their terms in one order, even from an element that repeats a node. Where both fall on one
    diagonal block they are paired, since only their sum is symmetric.
    """
    count, each = elements.shape
    a, b = np.divmod(arange(each**2), each)
    order = np.lexsort((a, np.maximum(a, b), np.minimum(a, b)))
    a, b = a[order], b[order]
    rows, columns, width = elements[:, a], elements[:, b], each * size
    corners = arange(count)[:, None] * width**2 + (a * width + b) * size
    corners = np.where((rows == columns) & (a < b), ~corners, corners)
    return rows.ravel(), columns.ravel(), corners.ravel()


def _fixed_slots(rows: Indices, columns: Indices, fixed: NDArray[np.bool_]) -> Indices:
    held, area = np.count_nonzero(fixed, axis=1), fixed.shape[1] ** 2
    blocks = np.flatnonzero(held[rows] | held[columns])
    cleared = fixed[rows[blocks], :, None] | fixed[columns[blocks], None, :]
    block, cell = np.nonzero(cleared.reshape(-1, area))
    return (blocks[block] * area + cell).astype(np.int32)
