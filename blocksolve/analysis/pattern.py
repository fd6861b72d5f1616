"""The pattern of a matrix: where each of its stored values belongs."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from blocksolve._runtime.memory import require_tables
from blocksolve.analysis.indexing import Indices, arange, owners

Format = Literal["csr", "csc", "bsr", "coo", "dense"]
Uplo = Literal["L", "U"] | None

BYTES_TO_SORT = 24  # for each slot: its coordinates, and the least that is then made of them
SHORTEST_RUN, LONGEST_RUN = 2**8, 2**20  # of slots: a search mostly ends in the first


@dataclass(frozen=True, repr=False)
class Pattern:
    """A checked pattern, in the caller's own order. A *slot* is a position in its values array.

    The int32 index arrays are held as bytes. So nobody can change them, and comparing two patterns
    reads the indices themselves. A hash reads only the first array, which is mostly far shorter.
    """

    format: Format
    shape: tuple[int, int]
    major_bytes: bytes = b""  # the index pointers, or a COO matrix's rows
    minor_bytes: bytes = field(default=b"", hash=False)  # the indices, or a COO matrix's columns
    block: tuple[int, int] = (1, 1)
    uplo: Uplo = None
    takes_values: bool = True  # false if the caller's format has no stored order to follow

    @property
    def major(self) -> Indices:
        return np.frombuffer(self.major_bytes, np.int32)

    @property
    def minor(self) -> Indices:
        return np.frombuffer(self.minor_bytes, np.int32)

    @property
    def values_shape(self) -> tuple[int, ...]:
        """The shape of one world's values."""
        if self.format == "dense":
            return self.shape
        count = len(self.minor_bytes) // 4
        return (count, *self.block) if self.format == "bsr" else (count,)

    @property
    def nnz(self) -> int:
        """The number of slots."""
        if self.format == "dense":
            return self.shape[0] * self.shape[1]
        return len(self.minor_bytes) // 4 * self.block[0] * self.block[1]

    @property
    def nbytes(self) -> int:
        return len(self.major_bytes) + len(self.minor_bytes)

    def coordinates(self) -> tuple[Indices, Indices]:
        """The row and the column of every slot, whether or not `uplo` reads it."""
        require_tables(BYTES_TO_SORT * self.nnz, "sorting the pattern")
        match self.format:
            case "csr":
                return owners(self.major), self.minor.copy()
            case "csc":
                return self.minor.copy(), owners(self.major)
            case "coo":
                return self.major.copy(), self.minor.copy()
            case "dense":
                return block_coordinates(arange(1), arange(1), self.shape)
            case "bsr":
                return block_coordinates(owners(self.major), self.minor, self.block)

    def read_entries(self) -> tuple[Indices, Indices, Indices]:
        """The row, column and slot of every stored entry that `uplo` reads."""
        rows, columns = self.coordinates()
        slots = arange(len(rows))
        if self.uplo is None:
            return rows, columns, slots
        read = rows >= columns if self.uplo == "L" else rows <= columns
        return rows[read], columns[read], slots[read]

    def whole_entries(self) -> tuple[Indices, Indices, Indices]:
        """The same for the whole matrix: under `uplo`, a slot serves its mirror too."""
        rows, columns, slots = self.read_entries()
        if self.uplo is None:
            return rows, columns, slots
        off = rows != columns
        return (
            np.concatenate([rows, columns[off]]),
            np.concatenate([columns, rows[off]]),
            np.concatenate([slots, slots[off]]),
        )

    @functools.cached_property
    def rises(self) -> bool:
        """Whether compressed indices are sorted in each row, with no duplicates."""
        return self._first_pair(np.less_equal) is None

    @functools.cached_property
    def descent(self) -> int | None:
        """A place in compressed indices whose successor in its row is lower, if there is one."""
        return None if self.rises else self._first_pair(np.less)

    def _first_pair(self, compare: np.ufunc) -> int | None:
        """The first place in compressed indices whose successor in its row compares so with it."""
        indices = self.minor
        falls = np.empty(len(indices) + 1, np.bool_)
        compare(indices[1:], indices[:-1], out=falls[1:-1])
        falls.put(self.major, False)  # this includes both ends
        at = int(falls.argmax())
        return at - 1 if at else None

    @functools.cached_property
    def of_blocks(self) -> "Pattern":
        """A BSR's pattern with an entry for each block."""
        shape = self.shape[0] // self.block[0], self.shape[1] // self.block[1]
        return Pattern("csr", shape, self.major_bytes, self.minor_bytes)

    def diagonals(self, first: int, stop: int) -> Indices:
        """The column less the row, for each slot of a range."""
        if self.format == "coo":
            return self.minor[first:stop] - self.major[first:stop]
        if self.format == "dense":
            rows, columns = np.divmod(np.arange(first, stop, dtype=np.int32), self.shape[1])
            return columns - rows
        area = self.block[0] * self.block[1]
        ends = np.array([first // area, -(-stop // area)], np.int32)
        top, bottom = self.major.searchsorted(ends, "right") - 1
        major = top + owners(self.major[top : bottom + 2].clip(*ends))
        minor = self.minor[slice(*ends)]
        if area > 1:
            major, minor = block_coordinates(major, minor, self.block)
        diagonals = major - minor if self.format == "csc" else minor - major
        return diagonals[first % area :][: stop - first]

    def scan(self, triangle: str) -> Iterator[tuple[slice, np.ndarray]]:
        """Ever longer runs of slots, and which of them are strictly in the triangle "L" or "U"."""
        first = 0
        while first < self.nnz:
            stop = min(first + SHORTEST_RUN + min(3 * first, LONGEST_RUN), self.nnz)
            diagonals = self.diagonals(first, stop)
            yield slice(first, stop), diagonals < 0 if triangle == "L" else diagonals > 0
            first = stop

    def _is_diagonal(self) -> bool:
        """Whether it is just the diagonal, in order, for which a scan would read every slot."""
        if self.format not in ("csr", "csc") or self.nnz != len(self.major) - 1:
            return False
        places = arange(self.nnz + 1)
        return np.array_equal(self.major, places) and np.array_equal(self.minor, places[:-1])

    def first_slot(self, triangle: str) -> int | None:
        """The first that is strictly in this triangle, if any is."""
        if self.format == "dense" and min(self.shape) > 1:
            return self.shape[1] if triangle == "L" else 1
        known = self._first_slots
        if triangle not in known and self._is_diagonal():
            known.update(L=None, U=None)
        if triangle not in known:
            found = (run.start + int(at.argmax()) for run, at in self.scan(triangle) if at.any())
            known[triangle] = next(found, None)
        return known[triangle]

    @functools.cached_property
    def _first_slots(self) -> dict[str, int | None]:
        return {}


def block_coordinates(
    block_rows: Indices, block_columns: Indices, block: tuple[int, int]
) -> tuple[Indices, Indices]:
    """The row and the column of every value of these blocks, each stored by rows."""
    height, width = block
    rows = block_rows[:, None] * np.int32(height) + np.repeat(arange(height), width)
    columns = block_columns[:, None] * np.int32(width) + np.tile(arange(width), height)
    return rows.ravel(), columns.ravel()
