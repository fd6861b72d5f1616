"""The part of a factor that holds dense blocks or trees. See packs.cuh."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from blocksolve._runtime.memory import require_memory
from blocksolve.analysis.indexing import Indices, offsets, table_bytes
from blocksolve.analysis.symbolic.groups import Groups
from blocksolve.backends.cuda.direct.work import Work, as_work
from blocksolve.backends.cuda.runtime import streams
from blocksolve.backends.cuda.runtime.arguments import Struct
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import upload
from blocksolve.backends.protocols.arrays import Array, Tables
from blocksolve.backends.protocols.direct import Call, Profile, Sizes

# With fewer packs than this for each multiprocessor, a solve spreads its columns over the grid.
PACKS_PER_MULTIPROCESSOR = 2
# A kernel that is compiled for one group takes seconds to make, and is a launch of its own. So only
# the few largest groups get one, and only if they have this many blocks.
MOST_SPECIALISED, FEWEST_SPECIALISED_BLOCKS = 4, 256


class Packs(NamedTuple):
    """The groups of one launch."""

    group: Array
    width: Array  # the blocks in each of its packs
    first_pack: Array
    storage_start: Array  # int64
    groups: int
    keeps_diagonal: bool  # whether the matrix's diagonal is stored after each factor


class Launch(NamedTuple):
    """The groups that one kernel instance takes."""

    instance: str
    packs: Packs
    grid: int
    threads: int
    shared_bytes: int
    is_in_place: bool = False  # whether it works in `storage`, and not in shared memory
    file: str | None = None  # if it is not the family's
    prelude: str = ""


class Family(NamedTuple):
    """Where a part's kernels are, and the uploaded tables that are their first arguments."""

    file: str
    profile: str
    tables: tuple[tuple[Array | None, ...], ...]


class Proofs(NamedTuple):
    """The last of an LU's tables. See proofs.cuh."""

    doubts: Array | None


def with_proofs(groups: Groups, length: Indices) -> Groups:
    """Groups whose factors have this `length`, and are followed by what proofs.cuh describes."""
    rows = np.diff(groups.column_start).astype(np.int64)
    return groups._replace(factor_start=offsets(length + 2 * rows + 1))


def count_blocks(groups: Groups, worlds: int) -> Indices:
    """By group, its members in all worlds, as int64."""
    return np.diff(groups.member_start).astype(np.int64) * worlds


def largest_groups(groups: Groups, worlds: int) -> list[int]:
    """Those that are worth a kernel of their own."""
    blocks = count_blocks(groups, worlds)
    order = np.argsort(-blocks * np.diff(groups.factor_start), kind="stable")
    return order[blocks[order] >= FEWEST_SPECIALISED_BLOCKS][:MOST_SPECIALISED].tolist()


def storage_starts(groups: Groups, worlds: int, keeps_diagonal: bool) -> Indices:
    length = np.diff(groups.factor_start) + keeps_diagonal * np.diff(groups.column_start)
    return offsets(count_blocks(groups, worlds) * length, np.int64)


def deal(
    device: Device,
    groups: Groups,
    worlds: int,
    chosen: Indices,
    width: Indices,
    keeps_diagonal: bool,
) -> tuple[Packs, int]:
    """Deal the `chosen` groups into packs of their `width`, and count the packs."""
    first_pack = offsets(-(-count_blocks(groups, worlds)[chosen] // width))
    start = storage_starts(groups, worlds, keeps_diagonal)[chosen]
    tables = chosen.astype(np.int32), width.astype(np.int32), first_pack, start
    return upload(device, Packs(*tables, len(chosen), keeps_diagonal)), int(first_pack[-1])


def upload_if_room(device: Device, tables: Tables) -> Tables:
    require_memory(device.free_bytes, table_bytes(tables))
    return upload(device, tables)


class PacksPart:
    """See `Part`. Its kernels work in shared memory or in place, so it has no workspace."""

    def __init__(
        self, device: Device, family: Family, launches: list[Launch], stored: int, sizes: Sizes
    ) -> None:
        require_memory(device.free_bytes, stored * sizes.dtype.itemsize)
        self._device, self._family, self._sizes = device, family, sizes
        self._tables = [Struct(tables) for tables in family.tables]
        self._launches = [
            (
                device.kernel(each.file or family.file, each.instance, each.prelude),
                Struct(each.packs),
                each,
            )
            for each in launches
        ]
        self.storage = device.empty(stored, sizes.dtype)

    @property
    def nbytes(self) -> int:
        return self.storage.nbytes

    def stop_keeping(self) -> None:
        if not any(launch.is_in_place for _, _, launch in self._launches):
            self.storage = self._device.empty(0, self._sizes.dtype)

    def launches(self, call: Call) -> Iterator[streams.Launch]:
        work = as_work(call, self._sizes)
        storage = self.storage if self.storage.size else None
        room = 0 if storage is None else PACKS_PER_MULTIPROCESSOR * self._device.multiprocessors
        for kernel, packs, (_, _, grid, threads, shared_bytes, *_) in self._launches:
            spread = max(1, min(work.columns, room // grid))
            for share in _split(work) if spread > 1 else (work,):
                extent = (grid, spread) if share.values is None else grid
                arguments = *self._tables, packs, storage, share
                yield kernel.prepare(extent, threads, *arguments, shared_bytes=shared_bytes)

    def profile(self, out: Profile) -> None:
        kernel = self._device.kernel(self._family.file, self._family.profile)
        for _, packs, launch in self._launches:
            arguments = *self._tables, packs, self.storage, self._sizes.worlds, self._sizes.n, out
            kernel(launch.grid, launch.threads, *arguments)


def _split(work: Work) -> tuple[Work, ...]:
    """The factorization and then the solve, since only one thread block may factor a pack."""
    if work.values is None:
        return (work,)
    return work._replace(columns=0), work._replace(values=None)
