"""The part of a factor that holds dense blocks or trees: its packs, and their threads."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from blocksolve.analysis.indexing import Indices, lengths, offsets
from blocksolve.analysis.symbolic.groups import Groups, Squares, TreePairs, Trees, Triangles
from blocksolve.backends.cpu.direct.packed import rook, squares, tree_pairs
from blocksolve.backends.cpu.direct.packed.columns import Columns, as_columns
from blocksolve.backends.cpu.direct.packed.moves import (
    NO_MOVES,
    Moves,
    find_regular,
    mirror_moves,
    row_moves,
    value_moves,
)
from blocksolve.backends.cpu.direct.packed.packs import LANE_CELLS, Shape
from blocksolve.backends.cpu.direct.packed.tasks import (
    Method,
    Packs,
    profile_packs,
    run_chosen,
    run_packs,
)
from blocksolve.backends.cpu.direct.sequence import Demand
from blocksolve.backends.cpu.llvm.vectors import Lanes, lanes_of
from blocksolve.backends.cpu.runtime.arrays import CACHE_LINE, Scratch, aligned_zeros
from blocksolve.backends.cpu.runtime.scheduler import Task, task_workers
from blocksolve.backends.memo import Memo
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import Profile, Sizes

# Threads take packs in chunks of about this many stored numbers, which is some 50 µs of work.
# Several groups take turns over a range of worlds while its values are in cache, in chunks that are
# up to so many times smaller.
CHUNK_NUMBERS, FINEST_CHUNK = 32_768, 16
NANOSECONDS_TO_FACTOR, NANOSECONDS_TO_SOLVE = 1.5, 0.5  # for each stored number
# One vector costs about as much as this many scalar blocks; smaller groups go one at a time.
FEWEST_IN_LANES = 3
# So do all the blocks of one world, if they hold so few numbers that set-up is what counts.
FEWEST_NUMBERS = 4096
# A factor of over this size would only push the values out of the caches. It is computed in a
# workspace and written around them, if its packs are small enough to stay in L2 meanwhile.
STREAMED_BYTES, STREAMED_PACK_BYTES = 2**20, 5 * 2**16
# A vector takes this many registers, so that they share the index work. But it never outgrows a
# cache line, or a robot's pack would not stay in L1.
REGISTERS = 2


class _Launch(NamedTuple):
    """The groups that run at one width."""

    lanes: Lanes
    chunks: Indices  # int64; its columns are named beside `Packs`
    stored: int
    largest: int  # the rows of its largest block
    pack: int  # the numbers of its largest pack


def definite_part(tables: Triangles | Trees, sizes: Sizes, memo: Memo, width: int) -> "GroupsPart":
    memo = memo.within(type(tables))
    columns = memo.get(Columns, lambda: as_columns(tables))
    return GroupsPart(columns, columns.groups, Shape(1, 0), sizes, memo, REGISTERS * width)


def tree_pairs_part(
    tables: TreePairs, sizes: Sizes, memo: Memo, width: int, doubts: Array | None
) -> "GroupsPart":
    memo = memo.within(TreePairs)
    columns = memo.get(Columns, lambda: as_columns(tables.trees))
    method = tree_pairs.ColumnPairs(columns, _as_bytes(doubts))
    return GroupsPart(method, columns.groups, tree_pairs.SHAPE, sizes, memo, REGISTERS * width)


def squares_part(
    tables: Squares, sizes: Sizes, memo: Memo, width: int, doubts: Array | None
) -> "GroupsPart":
    """Its products need all the registers, so a vector is only one."""
    method = squares.General(lanes_of(width), _as_bytes(doubts))
    return GroupsPart(method, tables.groups, squares.SHAPE, sizes, memo.within(Squares), width)


def symmetric_squares_part(tables: Squares, sizes: Sizes, memo: Memo, width: int) -> "GroupsPart":
    method = rook.Symmetric(lanes_of(width))
    return GroupsPart(method, tables.groups, rook.SHAPE, sizes, memo.within(Squares), width)


def _as_bytes(doubts: Array | None) -> Array:
    return np.empty(0, np.uint8) if doubts is None else doubts.view(np.uint8).reshape(-1)


class GroupsPart:
    def __init__(
        self, method: Method, groups: Groups, shape: Shape, sizes: Sizes, memo: Memo, width: int
    ) -> None:
        self._method, self._groups, self._shape = method, groups, shape
        self._sizes, self._memo = sizes, memo
        packing = sizes.worlds, min(width, CACHE_LINE // sizes.dtype.itemsize)
        self._launches = memo.get(packing, lambda: _plan_launches(groups, shape, *packing))
        self._values = self._mirrors = self._rows = NO_MOVES
        if len(self._launches[0].lanes) > 1:
            self._values, self._rows = memo.get(
                Moves, lambda: (value_moves(groups), row_moves(groups))
            )
        self.storage = aligned_zeros(sum(launch.stored for launch in self._launches), sizes.dtype)
        self._room = max(launch.largest * len(launch.lanes) for launch in self._launches)
        largest = max(launch.largest for launch in self._launches)
        pack = max(launch.pack for launch in self._launches)
        self._scratch = Scratch(2 * self._room, sizes.dtype)  # x, and the diagonal that judges it
        self._with_pack = Scratch(2 * self._room + pack, sizes.dtype)
        self._cells = Scratch((LANE_CELLS + 1) * len(self._launches[0].lanes) + largest, np.int64)

    @property
    def nbytes(self) -> int:
        return sum(
            held.nbytes for held in (self.storage, self._scratch, self._with_pack, self._cells)
        )

    def adopt_mirrors(self, mirrors: Indices) -> bool:
        """Get ready to compare each value with its mirror, if all lanes have the same slots."""
        groups = self._groups
        one_member_each = len(groups.member_row) == len(groups.member_start) - 1
        if not one_member_each or len(self._launches[-1].lanes) == 1:
            return False
        self._mirrors = self._memo.get("mirrors", lambda: mirror_moves(groups, mirrors))
        return True

    def tasks(self, demand: Demand) -> Iterator[Task]:
        cost = NANOSECONDS_TO_FACTOR * demand.factors + NANOSECONDS_TO_SOLVE * demand.columns
        kernel = run_chosen if demand.masked else run_packs
        for lanes, chunks, stored, _, pack in self._launches:
            large = self.storage.nbytes > STREAMED_BYTES and len(lanes) > 1
            streams = (
                demand.factors and large and pack * self.storage.itemsize <= STREAMED_PACK_BYTES
            )
            scratch = (
                self._with_pack
                if streams or demand.masked or not self.storage.size
                else self._scratch
            )
            workers = task_workers(cost * stored, len(chunks))
            yield Task(
                kernel, self._job(chunks, lanes, streams, scratch.rows(workers), workers), workers
            )

    def profile(self) -> Iterator[Task]:
        scratch = np.empty((len(Profile._fields), self._room), self._sizes.dtype)
        for lanes, chunks, _, _, _ in self._launches:
            yield Task(profile_packs, self._job(chunks, lanes, False, scratch, 1))

    def _job(
        self, chunks: Indices, lanes: Lanes, streams: bool, scratch: Array, workers: int
    ) -> Packs:
        tables = self._method, self._groups, self._shape, self._values, self._mirrors, self._rows
        return Packs(
            *tables, chunks, lanes, self.storage, streams, scratch, self._cells.rows(workers)
        )


def _plan_launches(groups: Groups, shape: Shape, worlds: int, width: int) -> list[_Launch]:
    """The wide groups and then the narrow ones, stored in that order."""
    blocks = lengths(groups.member_start).astype(np.int64) * worlds
    wide = blocks >= max(FEWEST_IN_LANES, width // 2)  # so padding lanes at most double the memory
    wide &= worlds > 1 or (blocks * lengths(groups.factor_start))[wide].sum() >= FEWEST_NUMBERS
    launches: list[_Launch] = []
    for chosen, count in (np.flatnonzero(wide), width), (np.flatnonzero(~wide), 1):
        if len(chosen):
            first = launches[0].stored if launches else 0
            launches.append(_plan_launch(groups, shape, chosen, blocks[chosen], count, first))
    return launches


def _plan_launch(
    groups: Groups, shape: Shape, chosen: Indices, blocks: Indices, width: int, first: int
) -> _Launch:
    packs = -(-blocks // width)
    size, entries = lengths(groups.column_start)[chosen], lengths(groups.factor_start)[chosen]
    pack_numbers = (shape.halves * entries.astype(np.int64) + 1 + shape.per_row * size) * width
    storage_start = offsets(packs * pack_numbers, np.int64)
    stride = np.maximum(CHUNK_NUMBERS * packs // storage_start[-1], 1)
    stride = np.maximum(stride, CHUNK_NUMBERS // (FINEST_CHUNK * pack_numbers))
    chunk_start = offsets(-(-packs // stride), np.int64)
    g = np.repeat(np.arange(len(chosen)), lengths(chunk_start))
    begin = (np.arange(len(g)) - chunk_start[g]) * stride[g]
    stop = np.minimum(begin + stride[g], packs[g])
    offset = storage_start[g] + begin * pack_numbers[g]
    regular = find_regular(groups)[chosen[g]] if width > 1 else np.zeros_like(g)
    chunks = np.column_stack([chosen[g], regular, begin, stop, first + offset])
    chunks = chunks[np.argsort(begin / packs[g], kind="stable")]
    largest = int(size.max())
    return _Launch(
        lanes_of(width), chunks, int(storage_start[-1]), largest, int(pack_numbers.max())
    )
