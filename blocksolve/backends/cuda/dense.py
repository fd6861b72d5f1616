"""Packed Cholesky factors, in one launch for each class of size. See kernels/dense.cu."""

import numpy as np

from blocksolve.analysis.groups import Groups, Triangles
from blocksolve.backends.cuda.device import Device
from blocksolve.backends.cuda.packs import (
    Family,
    Launch,
    PacksPart,
    deal,
    storage_starts,
    upload_if_room,
)
from blocksolve.backends.cuda.work import in_both_types, instance
from blocksolve.backends.protocol import Memo, Part, Sizes

# An 8 × 8 team holds the largest float64 triangle in its registers. A larger team would load more
# operands for each multiply-add.
DENSE_THREADS = 64
# (side, tiles): a team of side² threads takes up to side · tiles rows. Padding costs arithmetic,
# so the classes are closest where the blocks are largest.
CLASSES = (1, 3), (1, 6), (4, 4), (4, 8), (8, 6), (8, 9), (8, 12)

FILE = "dense.cu"
INSTANCES: dict[str, tuple[str, ...]] = {
    FILE: (
        *(name for shape in CLASSES for name in in_both_types("run_dense", *shape)),
        *in_both_types("profile_dense"),
    )
}


def dense_part(device: Device, tables: Triangles, sizes: Sizes, memo: Memo) -> Part:
    groups = tables.groups
    uploaded = memo.get((Triangles, device), lambda: (upload_if_room(device, groups),))
    launches = memo.get(
        (Triangles, device, sizes.worlds, sizes.dtype),
        lambda: _plan_launches(device, groups, sizes),
    )
    family = Family(FILE, instance("profile_dense", sizes.dtype), uploaded)
    return PacksPart(device, family, launches, int(storage_starts(groups, sizes.worlds)[-1]), sizes)


def _plan_launches(device: Device, groups: Groups, sizes: Sizes) -> list[Launch]:
    capacities = [side * tiles for side, tiles in CLASSES]
    size_class = np.searchsorted(capacities, np.diff(groups.column_start))
    launches = []
    for index in np.unique(size_class):
        (side, tiles), chosen = CLASSES[index], np.flatnonzero(size_class == index)
        teams = np.full(len(chosen), DENSE_THREADS // side**2)
        packs, grid = deal(device, groups, sizes.worlds, chosen, teams)
        name = instance("run_dense", sizes.dtype, side, tiles)
        launches.append(Launch(name, packs, grid, DENSE_THREADS, 0))
    return launches
