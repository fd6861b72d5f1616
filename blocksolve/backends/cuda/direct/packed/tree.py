"""Sparse LDLᵀ and LU for trees and thin factors. See tree.cu and tree_pairs.cu.

One launch takes all the groups that fit in shared memory, and another all those that do not.
But a small pattern with many blocks has a kernel written for it, by `unrolled.py`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from blocksolve.analysis.indexing import Indices
from blocksolve.analysis.symbolic.groups import Groups, TreePairs, Trees
from blocksolve.analysis.symbolic.levels import Traversals, build_traversals
from blocksolve.backends.cuda.direct.packed import unrolled
from blocksolve.backends.cuda.direct.packed.part import (
    Family,
    Launch,
    PacksPart,
    Proofs,
    count_blocks,
    deal,
    largest_groups,
    storage_starts,
    upload_if_room,
    with_proofs,
)
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import WARP, in_both_types, instance
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import Part, Sizes

# Sixteen warps: about as many as a humanoid has tasks in a level.
TREE_THREADS = 512
# Two thread blocks of this size fit on one of Hopper's multiprocessors, so that one can work while
# the other waits at a barrier.
STAGED_BYTES = 100 * 1024
STATIC_BYTES = 32 * TREE_THREADS // WARP  # the kernels' own shared memory, at most
WIDTHS = 1, 2, 4, 8, 16, WARP

FILE, PAIRS_FILE = "direct/packed/tree.cu", "direct/packed/tree_pairs.cu"


class _Kernels(NamedTuple):
    file: str
    staged: str
    large: str
    profile: str
    keeps_diagonal: bool


_TREES = _Kernels(FILE, "run_staged_trees", "run_large_trees", "profile_trees", True)
_PAIRS = _Kernels(PAIRS_FILE, "run_staged_pairs", "run_large_pairs", "profile_pairs", False)
INSTANCES: dict[str, tuple[str, ...]] = {
    file: tuple(typed for name in names for typed in in_both_types(name))
    for file, *names, _ in (_TREES, _PAIRS)
}


def tree_part(device: Device, tables: Trees, sizes: Sizes, memo: Memo) -> Part:
    return _make_part(device, _TREES, tables, tables.groups, sizes, memo.within(Trees))


def tree_pairs_part(
    device: Device, tables: TreePairs, sizes: Sizes, memo: Memo, doubts: Array | None
) -> Part:
    trees, memo = tables.trees, memo.within(TreePairs)
    groups = with_proofs(trees.groups, 2 * np.diff(trees.groups.factor_start).astype(np.int64))
    return _make_part(device, _PAIRS, trees, groups, sizes, memo, Proofs(doubts))


def _make_part(
    device: Device,
    kernels: _Kernels,
    trees: Trees,
    groups: Groups,
    sizes: Sizes,
    memo: Memo,
    *proofs: Proofs,
) -> Part:
    """`groups` counts all that a block stores, but for a diagonal that it keeps."""

    def upload_tables() -> tuple[tuple[Groups, Traversals], Indices, Indices]:
        traversals = build_traversals(trees)
        uploaded = upload_if_room(device, (groups, traversals))
        return uploaded, np.diff(traversals.start), traversals.height

    uploaded, words, height = memo.get(device, upload_tables)
    alters = sizes.pivoting.floors or sizes.pivoting.has_signs

    def plan() -> list[Launch]:
        own = dict(_unroll(device, trees, sizes, alters)) if kernels is _TREES else {}
        return [
            *own.values(),
            *_plan_launches(device, kernels, groups, words, height, sizes, [*own]),
        ]

    launches = memo.get((device, sizes.worlds, sizes.dtype, alters), plan)
    family = Family(kernels.file, instance(kernels.profile, sizes.dtype), (*uploaded, *proofs))
    stored = int(storage_starts(groups, sizes.worlds, kernels.keeps_diagonal)[-1])
    return PacksPart(device, family, launches, stored, sizes)


def _unroll(
    device: Device, trees: Trees, sizes: Sizes, alters: bool
) -> Iterator[tuple[int, Launch]]:
    name = instance("run_unrolled_trees", sizes.dtype, str(alters).lower())
    room = min(STAGED_BYTES, device.max_shared_bytes - unrolled.STATIC_BYTES)
    for group in largest_groups(trees.groups, sizes.worlds):
        code = unrolled.unroll(trees, group, sizes.dtype.itemsize)
        if code is not None and code.shared_bytes <= room:
            chosen = np.array([group]), np.array([WARP])
            packs, grid = deal(device, trees.groups, sizes.worlds, *chosen, keeps_diagonal=True)
            launch = Launch(name, packs, grid, unrolled.UNROLLED_THREADS, code.shared_bytes)
            yield group, launch._replace(file=unrolled.FILE, prelude=code.text)


def _plan_launches(
    device: Device,
    kernels: _Kernels,
    groups: Groups,
    words: Indices,
    height: Indices,
    sizes: Sizes,
    left_out: list[int],
) -> list[Launch]:
    """Give each group the widest pack that fits in shared memory and is more than half full."""
    rows, stored = np.diff(groups.column_start), np.diff(groups.factor_start).astype(np.int64)
    blocks = count_blocks(groups, sizes.worlds)
    room = min(STAGED_BYTES, device.max_shared_bytes - STATIC_BYTES)
    width, shared_bytes = np.ones_like(stored), np.zeros_like(stored)
    traversal_bytes = 4 * words.astype(np.int64)
    lane_bytes = (stored + (1 + kernels.keeps_diagonal) * rows) * sizes.dtype.itemsize
    for lanes in WIDTHS:
        needed = lane_bytes * (lanes | 1) + traversal_bytes
        fits = (needed <= room) & (2 * blocks > lanes)
        width[fits], shared_bytes[fits] = lanes, needed[fits]

    # A thread for each task of a mean level in each lane, and more if they can share its sums.
    sharing = np.clip((stored - rows) // rows, 1, WARP // width)
    wanted = (stored + rows) // height * width * sharing
    launches = []
    for name, taken in (kernels.staged, shared_bytes > 0), (kernels.large, shared_bytes == 0):
        taken[left_out] = False
        if len(chosen := np.flatnonzero(taken)):
            packs, grid = deal(
                device, groups, sizes.worlds, chosen, width[chosen], kernels.keeps_diagonal
            )
            threads = 1 << int(np.clip(wanted[chosen].max(), WARP, TREE_THREADS) - 1).bit_length()
            most_bytes = int(shared_bytes[chosen].max())
            typed = instance(name, sizes.dtype)
            launches.append(Launch(typed, packs, grid, threads, most_bytes, not most_bytes))
    return launches
