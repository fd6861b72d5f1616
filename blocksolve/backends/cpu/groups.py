"""The part of a factor that holds packed triangles or trees: its packs, and their threads."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from blocksolve._jit import routine, step
from blocksolve.analysis.groups import Groups, Trees, Triangles
from blocksolve.analysis.indexing import Indices, offsets
from blocksolve.backends.cpu.arrays import Scratch, aligned_zeros
from blocksolve.backends.cpu.family import Family, Packs
from blocksolve.backends.cpu.packs import LANE_CELLS
from blocksolve.backends.cpu.sequence import Demand, Task, task_workers
from blocksolve.backends.cpu.simd import Lanes, lanes_of
from blocksolve.backends.protocol import Memo, Profile, Sizes

# Threads take packs in chunks of about this many stored numbers, which is some 50 µs of work.
# Several groups take turns over a range of worlds while its values are in cache, in chunks that are
# up to so many times smaller.
CHUNK_NUMBERS, FINEST_CHUNK = 32_768, 16
NANOSECONDS_TO_FACTOR, NANOSECONDS_TO_SOLVE = 1.5, 0.5  # for each stored number
# One vector costs about as much as this many scalar blocks; smaller groups go one at a time.
FEWEST_IN_LANES = 3
# A factor of over this size would only push the values out of the caches. It is computed in a
# workspace and written around them, if its packs are small enough to stay in L2 meanwhile.
STREAMED_BYTES, STREAMED_PACK_BYTES = 2**20, 2**18


class _Launch(NamedTuple):
    """The groups that run at one width."""

    lanes: Lanes
    chunks: Indices  # int64; its columns are named beside `Family`
    stored: int
    largest: int  # the rows of its largest block
    pack: int  # the numbers of its largest pack


class GroupsPart:
    def __init__(
        self, family: Family, tables: Triangles | Trees, sizes: Sizes, memo: Memo, width: int
    ) -> None:
        self._family, self._tables, self._sizes = family, tables, sizes
        self._launches = memo.get(
            (type(tables), sizes.worlds, width),
            lambda: _plan_launches(tables.groups, sizes, width, family),
        )
        self.storage = aligned_zeros(sum(launch.stored for launch in self._launches), sizes.dtype)
        self._vector_numbers = max(launch.largest * len(launch.lanes) for launch in self._launches)
        largest = max(launch.largest for launch in self._launches)
        room = self._vector_numbers * (1 + family.room)
        self._scratch = Scratch(room, sizes.dtype)
        self._with_pack = Scratch(room + max(launch.pack for launch in self._launches), sizes.dtype)
        self._cells = Scratch(LANE_CELLS * len(self._launches[0].lanes) + largest, np.int64)

    @property
    def nbytes(self) -> int:
        return sum(
            held.nbytes for held in (self.storage, self._scratch, self._with_pack, self._cells)
        )

    @property
    def compares_mirrors(self) -> bool:
        """Whether its packs can, which takes the same slots in all lanes."""
        groups = self._tables.groups
        return len(groups.member_row) == len(groups.member_start) - 1

    def tasks(self, demand: Demand) -> Iterator[Task]:
        cost = NANOSECONDS_TO_FACTOR * demand.factors + NANOSECONDS_TO_SOLVE * demand.columns
        kernel = self._family.run_chosen if demand.masked else self._family.run
        for lanes, chunks, stored, _, pack in self._launches:
            large = self.storage.nbytes > STREAMED_BYTES and len(lanes) > 1
            streams = (
                demand.factors and large and pack * self.storage.itemsize <= STREAMED_PACK_BYTES
            )
            scratch = self._with_pack if streams or demand.masked else self._scratch
            workers = task_workers(cost * stored, len(chunks))
            memory = self.storage, streams, scratch.rows(workers), self._cells.rows(workers)
            yield Task(kernel, Packs(self._tables, chunks, lanes, *memory), workers)

    def profile(self) -> Iterator[Task]:
        scratch = np.empty((len(Profile._fields), self._vector_numbers), self._sizes.dtype)
        for lanes, chunks, _, _, _ in self._launches:
            memory = self.storage, False, scratch, self._cells.rows(1)
            yield Task(self._family.profile, Packs(self._tables, chunks, lanes, *memory))


def _plan_launches(groups: Groups, sizes: Sizes, width: int, family: Family) -> list[_Launch]:
    """The wide groups and then the narrow ones, stored in that order."""
    width *= 2 if np.diff(groups.column_start).max() <= family.doubled_rows else 1
    blocks = np.diff(groups.member_start).astype(np.int64) * sizes.worlds
    wide = blocks >= max(FEWEST_IN_LANES, width // 2)  # so spare lanes at most double the memory
    launches: list[_Launch] = []
    for chosen, count in (np.flatnonzero(wide), width), (np.flatnonzero(~wide), 1):
        if len(chosen):
            first = launches[0].stored if launches else 0
            launches.append(_plan_launch(groups, chosen, blocks[chosen], count, first))
    return launches


def _plan_launch(
    groups: Groups, chosen: Indices, blocks: Indices, width: int, first: int
) -> _Launch:
    packs = -(-blocks // width)
    pack_numbers = np.diff(groups.factor_start)[chosen].astype(np.int64) * width
    storage_start = offsets(packs * pack_numbers, np.int64)
    stride = np.maximum(CHUNK_NUMBERS * packs // storage_start[-1], 1)
    stride = np.maximum(stride, CHUNK_NUMBERS // (FINEST_CHUNK * pack_numbers))
    chunk_start = offsets(-(-packs // stride), np.int64)
    g = np.repeat(np.arange(len(chosen)), np.diff(chunk_start))
    begin = (np.arange(len(g)) - chunk_start[g]) * stride[g]
    stop, offset = (
        np.minimum(begin + stride[g], packs[g]),
        storage_start[g] + begin * pack_numbers[g],
    )
    chunks = np.column_stack(
        [chosen[g], _find_regular(groups)[chosen[g]], begin, stop, first + offset]
    )
    chunks = chunks[np.argsort(begin / packs[g], kind="stable")]
    largest = int(np.diff(groups.column_start)[chosen].max())
    return _Launch(
        lanes_of(width), chunks, int(storage_start[-1]), largest, int(pack_numbers.max())
    )


@routine
def _find_regular(groups: Groups) -> Indices:
    """1 for each group whose members' slots and rows differ by constants."""
    regular = np.empty(len(groups.member_start) - 1, np.int32)
    for g in range(len(regular)):
        first, stop = groups.member_start[g], groups.member_start[g + 1]
        size = groups.column_start[g + 1] - groups.column_start[g]
        entries = groups.entry_start[g + 1] - groups.entry_start[g]
        regular[g] = _are_shifts(groups.rows, groups.member_row, first, stop, size) and _are_shifts(
            groups.slots, groups.member_slot, first, stop, entries
        )
    return regular


@step
def _are_shifts(table: Indices, start: Indices, first: int, stop: int, length: int) -> bool:
    for member in range(first + 1, stop):
        shift = table[start[member]] - table[start[first]]
        for i in range(length):
            if table[start[member] + i] - table[start[first] + i] != shift:
                return False
    return True
