"""Dense factors that pivot, in one launch for each class of size. See lu.cu and rook.cu."""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.indexing import offsets
from blocksolve.analysis.symbolic.groups import Groups, Squares
from blocksolve.backends.cuda.direct.packed.part import (
    Family,
    Launch,
    PacksPart,
    Proofs,
    deal,
    storage_starts,
    upload_if_room,
    with_proofs,
)
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import WARP, in_both_types, instance
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import Part, Sizes

# Sixteen warps hide the latency of memory for a square that has a multiprocessor to itself.
SQUARE_THREADS = 512
# Small teams share a thread block of this size, of which a multiprocessor holds its fill of warps.
PACK_THREADS = 2 * WARP
# A class takes squares of up to so many rows, and the last all others. Up to a warp, a team has a
# lane for each row and needs no barrier. A larger square's shared memory would leave too few warps.
CLASS_ROWS = 4, 8, 16, WARP, 64
TEAM_THREADS = 4, 8, 16, WARP, 4 * WARP, SQUARE_THREADS


class _Kernels(NamedTuple):
    file: str
    run: str
    profile: str
    moves: int  # the columns that record them


_LU = _Kernels("direct/packed/lu.cu", "run_lu", "profile_lu", 1)
_ROOK = _Kernels("direct/packed/rook.cu", "run_rook", "profile_rook", 4)
INSTANCES: dict[str, tuple[str, ...]] = {
    file: (*in_both_types(run, "true"), *in_both_types(run, "false"), *in_both_types(profile))
    for file, run, profile, _ in (_LU, _ROOK)
}


def squares_part(
    device: Device, tables: Squares, sizes: Sizes, memo: Memo, doubts: Array | None
) -> Part:
    return _make_part(device, _LU, tables, sizes, memo, Proofs(doubts))


def symmetric_squares_part(device: Device, tables: Squares, sizes: Sizes, memo: Memo) -> Part:
    return _make_part(device, _ROOK, tables, sizes, memo)


def _make_part(
    device: Device, kernels: _Kernels, tables: Squares, sizes: Sizes, memo: Memo, *proofs: Proofs
) -> Part:
    groups, memo = tables.groups, memo.within(kernels)
    rows = np.diff(groups.column_start).astype(np.int64)
    length = (rows + kernels.moves) * (rows | 1)
    groups = (
        with_proofs(groups, length) if proofs else groups._replace(factor_start=offsets(length))
    )
    uploaded = memo.get(device, lambda: upload_if_room(device, _with_odd_pitch(groups)))
    launches = memo.get(
        (device, sizes.worlds, sizes.dtype),
        lambda: _plan_launches(device, kernels.run, groups, sizes),
    )
    family = Family(kernels.file, instance(kernels.profile, sizes.dtype), (uploaded, *proofs))
    stored = int(storage_starts(groups, sizes.worlds, keeps_diagonal=False)[-1])
    return PacksPart(device, family, launches, stored, sizes)


def _with_odd_pitch(groups: Groups) -> Groups:
    rows = np.diff(groups.column_start).repeat(np.diff(groups.entry_start))
    return groups._replace(place=groups.place + groups.place // rows * (1 - rows % 2))


def _plan_launches(device: Device, name: str, groups: Groups, sizes: Sizes) -> list[Launch]:
    """A launch for each size of team, and another for its squares that outgrow shared memory."""
    rows, length = np.diff(groups.column_start), np.diff(groups.factor_start).astype(np.int64)
    team = np.take(TEAM_THREADS, np.searchsorted(CLASS_ROWS, rows))
    width = np.maximum(PACK_THREADS // team, 1)
    needed = width * (length + rows) * sizes.dtype.itemsize
    fits = needed <= device.max_shared_bytes
    launches = []
    for threads, staged in sorted({*zip(team.tolist(), fits.tolist(), strict=True)}):
        chosen = np.flatnonzero((team == threads) & (fits == staged))
        packs, grid = deal(
            device, groups, sizes.worlds, chosen, width[chosen], keeps_diagonal=False
        )
        typed, shared_bytes = instance(name, sizes.dtype, str(staged).lower()), needed[chosen].max()
        launches.append(
            Launch(typed, packs, grid, max(threads, PACK_THREADS), int(shared_bytes) * staged)
        )
    return launches
