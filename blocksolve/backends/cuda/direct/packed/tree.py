"""Sparse LDLᵀ for trees and thin factors. See tree.cu.

One launch takes all the groups that fit in shared memory, and another all those that do not.
"""

import numpy as np

from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.symbolic.groups import Groups, Trees
from blocksolve.analysis.symbolic.levels import Traversals, build_traversals
from blocksolve.backends.cuda.direct.packed.part import (
    Family,
    Launch,
    PacksPart,
    count_blocks,
    deal,
    storage_starts,
    upload_if_room,
)
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import WARP, in_both_types, instance
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.direct import Part, Sizes

# Sixteen warps: about as many as a humanoid has tasks in a level.
TREE_THREADS = 512
# Two thread blocks of this size fit on one of Hopper's multiprocessors, so that one can work while
# the other waits at a barrier.
STAGED_BYTES = 100 * 1024
STATIC_BYTES = 32 * TREE_THREADS // WARP  # the kernels' own shared memory, at most
WIDTHS = 1, 2, 4, 8, 16, WARP

FILE = "direct/packed/tree.cu"
INSTANCES: dict[str, tuple[str, ...]] = {
    FILE: (
        *in_both_types("run_staged_trees"),
        *in_both_types("run_large_trees"),
        *in_both_types("profile_trees"),
    )
}


def tree_part(device: Device, tables: Trees, sizes: Sizes, memo: Memo) -> Part:
    def upload_tables() -> tuple[tuple[Groups, Traversals], Indices, Indices]:
        traversals = build_traversals(tables)
        uploaded = upload_if_room(device, (groups, traversals))
        return uploaded, np.diff(traversals.start), traversals.height

    groups = tables.groups
    uploaded, words, height = memo.get((Trees, device), upload_tables)
    launches = memo.get(
        (Trees, device, sizes.worlds, sizes.dtype),
        lambda: _plan_launches(device, groups, words, height, sizes),
    )
    family = Family(FILE, instance("profile_trees", sizes.dtype), uploaded)
    stored = int(storage_starts(groups, sizes.worlds, keeps_diagonal=True)[-1])
    return PacksPart(device, family, launches, stored, sizes)


def _plan_launches(
    device: Device, groups: Groups, words: Indices, height: Indices, sizes: Sizes
) -> list[Launch]:
    """Give each group the widest pack that fits in shared memory and is more than half full."""
    rows, stored = np.diff(groups.column_start), np.diff(groups.factor_start).astype(np.int64)
    blocks = count_blocks(groups, sizes.worlds)
    room = min(STAGED_BYTES, device.max_shared_bytes - STATIC_BYTES)
    width, shared_bytes = np.ones_like(stored), np.zeros_like(stored)
    traversal_bytes = 4 * words.astype(np.int64)
    for lanes in WIDTHS:
        needed = (stored + 2 * rows) * (lanes | 1) * sizes.dtype.itemsize + traversal_bytes
        fits = (needed <= room) & (2 * blocks > lanes)
        width[fits], shared_bytes[fits] = lanes, needed[fits]

    # A thread for each task of a mean level in each lane, and more if they can share its sums.
    sharing = np.clip((stored - rows) // rows, 1, WARP // width)
    wanted = (stored + rows) // height * width * sharing
    launches = []
    for name, taken in (
        ("run_staged_trees", shared_bytes > 0),
        ("run_large_trees", shared_bytes == 0),
    ):
        if len(chosen := np.flatnonzero(taken)):
            packs, grid = deal(
                device, groups, sizes.worlds, chosen, width[chosen], keeps_diagonal=True
            )
            threads = 1 << int(np.clip(wanted[chosen].max(), WARP, TREE_THREADS) - 1).bit_length()
            most_bytes = int(shared_bytes[chosen].max())
            launches.append(Launch(instance(name, sizes.dtype), packs, grid, threads, most_bytes))
    return launches
