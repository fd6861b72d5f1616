"""The lower triangle of a symmetric matrix, in the one form that the rest of the analysis reads."""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.indexing import (
    Gather,
    Indices,
    arange,
    group_by,
    inverse,
    offsets,
    ranges,
    run_starts,
    sort_entries,
)
from blocksolve.analysis.pattern import Pattern


class Lower(NamedTuple):
    """Compressed rows with sorted, distinct columns. Every row ends with its diagonal."""

    start: Indices
    columns: Indices
    slots: Indices  # where each entry's value is stored
    mirrors: Indices  # where its mirror's is; empty if only one triangle is read


def read_lower(pattern: Pattern) -> tuple[Lower, Gather | None]:
    """The lower triangle, and the map that its values must pass through first, if any.

    Kernels expect each entry, each mirror and each diagonal in exactly one slot. A pattern with
    duplicates or gaps is made so by the map, and the triangle's slots then refer to its output.
    """
    n = pattern.shape[0]
    rows, columns, slots = _with_diagonal(*pattern.read_entries(), n)
    above = rows < columns
    rows, columns = np.maximum(rows, columns), np.minimum(rows, columns)
    order = sort_entries(rows, columns, (n, n))[1]
    rows, columns, slots, above = rows[order], columns[order], slots[order], above[order]

    first = run_starts(rows, columns)
    start, columns = offsets(np.bincount(rows[first], minlength=n)), columns[first]
    count, diagonal = len(columns), start[1:] - 1

    # Entry e is cell e, and its mirror is cell count + e.
    mirrored = pattern.uplo is None
    cells = np.cumsum(first, dtype=np.int32) - 1
    if mirrored:
        cells[above] += count
    slot_of_cell = np.full(count * (1 + mirrored), -1, np.int32)
    slot_of_cell[cells] = slots

    merge = None
    needed = 2 * count - n if mirrored else count
    if not len(slots) == needed == np.count_nonzero(slot_of_cell >= 0):
        stored = slots >= 0
        cell_start, order = group_by(cells[stored], len(slot_of_cell))
        merge, slot_of_cell = Gather(cell_start, slots[stored][order]), arange(len(slot_of_cell))
    if mirrored:
        slot_of_cell[count + diagonal] = slot_of_cell[diagonal]
    return Lower(start, columns, slot_of_cell[:count], slot_of_cell[count:]), merge


def renumber(lower: Lower, order: Indices) -> tuple[Lower, Indices]:
    """The triangle of `A[order][:, order]`, and the entry that each of its entries was.

    `order` may leave out whole blocks.
    """
    position = inverse(order, len(lower.start) - 1)
    lengths = np.diff(lower.start)[order]
    origin = ranges(lower.start[order], lengths)
    rows, columns = np.repeat(arange(len(order)), lengths), position[lower.columns[origin]]
    rows, columns = np.maximum(rows, columns), np.minimum(rows, columns)
    start, entries = sort_entries(rows, columns, (len(order), len(order)))
    origin = origin[entries]
    mirrors = lower.mirrors[origin] if len(lower.mirrors) else lower.mirrors
    return Lower(start, columns[entries], lower.slots[origin], mirrors), origin


def _with_diagonal(
    rows: Indices, columns: Indices, slots: Indices, n: int
) -> tuple[Indices, Indices, Indices]:
    """Add the diagonal entries that are not stored, with a slot of -1."""
    absent = np.ones(n, np.bool_)
    absent[rows[rows == columns]] = False
    missing = arange(n)[absent]
    if not len(missing):
        return rows, columns, slots
    return (
        np.concatenate([rows, missing]),
        np.concatenate([columns, missing]),
        np.concatenate([slots, np.full_like(missing, -1)]),
    )
