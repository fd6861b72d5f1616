"""Packed Cholesky factors, in one launch for each class of size. See dense.cu."""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.indexing import Indices, arange, offsets, owners, ranges
from blocksolve.analysis.symbolic.groups import Groups, Triangles
from blocksolve.backends.cuda.direct.packed.part import (
    Family,
    Launch,
    PacksPart,
    deal,
    largest_groups,
    storage_starts,
    upload_if_room,
)
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import WARP, in_both_types, instance
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.direct import Part, Sizes

# An 8 × 8 team holds the largest float64 triangle in its registers. A larger team would load more
# operands for each multiply-add.
DENSE_THREADS = 64
# (side, tiles): a team of side² threads takes up to side · tiles rows. Padding costs arithmetic,
# so the classes are closest where the blocks are largest.
CLASSES = (1, 3), (1, 6), (4, 4), (4, 8), (8, 6), (8, 9), (8, 12)
# Over 32 rows, many blocks get a warp each and a kernel for their size, if its registers hold one.
MOST_ROWS_IN_WARP = {4: 88, 8: 56}  # by the bytes of a number

FILE = "direct/packed/dense.cu"
INSTANCES: dict[str, tuple[str, ...]] = {
    FILE: (
        *(name for shape in CLASSES for name in in_both_types("run_dense", *shape)),
        *in_both_types("profile_dense"),
        *in_both_types("run_dense_warps", 35, "true"),  # and so for any size
    )
}


class Spacing(NamedTuple):
    """By member, how the values of a whole triangle lie, as the struct in dense.cu."""

    first: Indices  # its first slot, or -1 if it needs the tables
    pitch: Indices  # from each row to the next, or 0 if they are packed


def dense_part(device: Device, tables: Triangles, sizes: Sizes, memo: Memo) -> Part:
    groups = tables.groups
    spacing, floors = memo.get(Spacing, lambda: find_spacing(groups)), sizes.pivoting.floors
    uploaded = memo.get((Triangles, device), lambda: upload_if_room(device, (groups, spacing)))
    launches = memo.get(
        (Triangles, device, sizes.worlds, sizes.dtype, floors),
        lambda: _plan_launches(device, groups, spacing, sizes),
    )
    family = Family(FILE, instance("profile_dense", sizes.dtype), uploaded)
    stored = int(storage_starts(groups, sizes.worlds, keeps_diagonal=False)[-1])
    return PacksPart(device, family, launches, stored, sizes)


def find_spacing(groups: Groups) -> Spacing:
    """Find the members whose rows are runs of slots, packed or evenly spaced."""
    group = owners(groups.member_start)
    count = np.diff(groups.entry_start)[group]
    start = offsets(count)
    member, slots = owners(start), groups.slots[ranges(groups.member_slot, count)]
    place = groups.place[ranges(groups.entry_start[group], count)]
    # Rows 0 and 1 start at entries 0 and 1, and every block has both.
    first, pitch = slots[start[:-1]], slots[start[:-1] + 1] - slots[start[:-1]]
    pitch[pitch == 1] = 0
    row_start = offsets(1 + arange(int(np.diff(groups.column_start).max())))
    row = np.where(pitch[member] != 0, owners(row_start)[place], 0)
    expected = place - row_start[row] + row * pitch[member].astype(np.int64) + first[member]
    simple = np.logical_and.reduceat(slots == expected, start[:-1])
    return Spacing(
        np.where(simple & (count == np.diff(groups.factor_start)[group]), first, -1), pitch
    )


def _plan_launches(device: Device, groups: Groups, spacing: Spacing, sizes: Sizes) -> list[Launch]:
    capacities, rows = [side * tiles for side, tiles in CLASSES], np.diff(groups.column_start)
    size_class, launches = np.searchsorted(capacities, rows), []
    for group in largest_groups(groups, sizes.worlds):
        is_simple = (spacing.first[slice(*groups.member_start[group : group + 2])] >= 0).all()
        if is_simple and WARP < rows[group] <= MOST_ROWS_IN_WARP[sizes.dtype.itemsize]:
            packs, grid = deal(
                device, groups, sizes.worlds, np.array([group]), np.ones(1, int), False
            )
            constants = int(rows[group]), str(sizes.pivoting.floors).lower()
            launches.append(
                Launch(instance("run_dense_warps", sizes.dtype, *constants), packs, grid, WARP, 0)
            )
            size_class[group] = -1
    for index in np.unique(size_class[size_class >= 0]):
        (side, tiles), chosen = CLASSES[index], np.flatnonzero(size_class == index)
        teams = np.full(len(chosen), DENSE_THREADS // side**2)
        packs, grid = deal(device, groups, sizes.worlds, chosen, teams, keeps_diagonal=False)
        name = instance("run_dense", sizes.dtype, side, tiles)
        launches.append(Launch(name, packs, grid, DENSE_THREADS, 0))
    return launches
