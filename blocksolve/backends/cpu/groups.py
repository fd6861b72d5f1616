"""The part of a factor that holds packed triangles or trees: its packs, and their threads."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from blocksolve._jit import routine, step
from blocksolve.analysis.groups import Groups, Trees, Triangles
from blocksolve.analysis.indexing import Indices, offsets
from blocksolve.backends.cpu import threads
from blocksolve.backends.cpu.arrays import Scratch, aligned_zeros
from blocksolve.backends.cpu.family import Family
from blocksolve.backends.cpu.packs import LANE_CELLS
from blocksolve.backends.cpu.sequence import Demand, Task
from blocksolve.backends.cpu.simd import Lanes, lanes_of
from blocksolve.backends.protocol import Memo, Profile, Sizes

# Threads take packs in chunks of about this many stored numbers, which is some 50 µs of work.
CHUNK_NUMBERS = 32_768
NANOSECONDS_TO_FACTOR, NANOSECONDS_TO_SOLVE = 1.5, 0.5  # for each stored number
# One vector costs about as much as this many scalar blocks; smaller groups go one at a time.
FEWEST_IN_LANES = 3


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
        width *= family.registers
        self._launches = memo.get(
            (type(tables), sizes.worlds, width),
            lambda: _plan_launches(tables.groups, sizes.worlds, width),
        )
        self.storage = aligned_zeros(sum(launch.stored for launch in self._launches), sizes.dtype)
        self._vector_numbers = max(launch.largest * len(launch.lanes) for launch in self._launches)
        largest = max(launch.largest for launch in self._launches)
        room = self._vector_numbers * (1 + family.room)
        self._scratch = Scratch(room, sizes.dtype)
        self._masked = Scratch(room + max(launch.pack for launch in self._launches), sizes.dtype)
        self._cells = Scratch(LANE_CELLS * width + largest, np.int64)

    @property
    def nbytes(self) -> int:
        return sum(held.nbytes for held in (self.storage, self._scratch, self._masked, self._cells))

    @property
    def compares_mirrors(self) -> bool:
        """Whether its packs can, which takes the same slots in all lanes."""
        groups = self._tables.groups
        return len(groups.member_row) == len(groups.member_start) - 1

    def tasks(self, demand: Demand) -> Iterator[Task]:
        cost = NANOSECONDS_TO_FACTOR * demand.factors + NANOSECONDS_TO_SOLVE * demand.columns
        kernel, scratch = self._family.run, self._scratch
        if demand.masked:
            kernel, scratch = self._family.run_chosen, self._masked
        for lanes, chunks, stored, _, _ in self._launches:
            workers = threads.workers_for(cost * stored, len(chunks))
            memory = self.storage, scratch.rows(workers), self._cells.rows(workers)
            yield Task(kernel, (self._tables, chunks, lanes, *memory), workers)

    def profile(self, out: Profile) -> None:
        scratch = np.empty((len(out), self._vector_numbers), self._sizes.dtype)
        for lanes, chunks, _, _, _ in self._launches:
            self._family.profile(
                self._tables, chunks, lanes, self.storage, scratch, self._cells.rows(1), out
            )


def _plan_launches(groups: Groups, worlds: int, width: int) -> list[_Launch]:
    """The wide groups and then the narrow ones, stored in that order."""
    blocks = np.diff(groups.member_start).astype(np.int64) * worlds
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
    stride = np.maximum(1, CHUNK_NUMBERS // pack_numbers)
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
