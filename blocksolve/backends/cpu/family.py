"""The kernels that take a family of factors, packed triangles or trees, through their packs.

A pack's factor is an array of vectors. One thread gathers, factors, solves and scatters it while it
is in cache.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from blocksolve._jit import index, kernel
from blocksolve.analysis.indexing import Indices
from blocksolve.backends.cpu.arrays import Work
from blocksolve.backends.cpu.atomics import atomic_add
from blocksolve.backends.cpu.packs import (
    check_pivots,
    deal,
    gather_rows,
    gather_values,
    open_pack,
    scatter_rows,
)
from blocksolve.backends.cpu.simd import Lanes
from blocksolve.backends.cpu.spans import numbers, vectors
from blocksolve.backends.protocol import Array, Profile

# The columns of a table of chunks. A chunk is a range of one group's packs, stored from OFFSET on.
GROUP, REGULAR, FIRST, STOP, OFFSET = range(5)


class Family(NamedTuple):
    run: Callable[..., None]
    profile: Callable[..., None]
    registers: int  # that one of its vectors takes


def make_family(factor: Any, solve: Any, profile: Any, registers: int) -> Family:
    """Build kernels around three steps.

    `factor` works in place, and leaves by how much each pivot exceeded its threshold.
    """
    return Family(_make_run(factor, solve), _make_profile(profile), registers)


def _make_run(factor: Any, solve: Any) -> Callable[..., None]:
    @kernel
    def run_packs(
        worker: int,
        workers: int,
        tables: Any,
        chunks: Indices,
        ticket: Indices,
        lanes: Lanes,
        storage: Array,
        scratch: Array,
        cells: Indices,
        work: Work,
    ) -> None:
        groups, rows = tables.groups, numbers(tables.groups.rows, 0)
        x = vectors(scratch, worker * scratch.shape[1], lanes)
        own_cells = numbers(cells, worker * cells.shape[1])
        while True:
            taken = atomic_add(ticket, 0, 1)
            if taken >= len(chunks):
                return
            chunk = numbers(chunks, taken * chunks.shape[1])
            pack = open_pack(groups, chunk[GROUP], chunk[REGULAR] != 0, own_cells, lanes)
            L = vectors(storage, chunk[OFFSET], lanes)
            for number in range(chunk[FIRST], chunk[STOP]):
                deal(groups, chunk[GROUP], number, work.worlds, pack, lanes)
                if work.factors:
                    gather_values(groups, chunk[GROUP], pack, L, work, lanes)
                    factor(tables, pack, L, x, work)
                    check_pivots(rows, pack, x, work)
                for column in range(work.columns):
                    b, out = numbers(work.b, column), numbers(work.x, column)
                    gather_rows(rows, pack, b, work.n, work.columns, x, lanes)
                    solve(tables, pack, L, x)
                    scatter_rows(rows, pack, x, out, work.n, work.columns, lanes)
                L = vectors(L, pack.stored * len(lanes), lanes)

    return run_packs


def _make_profile(profile: Any) -> Callable[..., None]:
    @kernel
    def profile_packs(
        tables: Any,
        chunks: Indices,
        lanes: Lanes,
        storage: Array,
        scratch: Array,
        cells: Indices,
        out: Profile,
    ) -> None:
        groups, rows, (worlds, n) = (
            tables.groups,
            numbers(tables.groups.rows, 0),
            out.diagonal.shape,
        )
        parts = (
            vectors(scratch, 0, lanes),
            vectors(scratch, scratch.shape[1], lanes),
            vectors(scratch, 2 * scratch.shape[1], lanes),
        )
        for taken in range(len(chunks)):
            chunk = numbers(chunks, taken * chunks.shape[1])
            pack = open_pack(groups, chunk[GROUP], chunk[REGULAR] != 0, numbers(cells, 0), lanes)
            L = vectors(storage, chunk[OFFSET], lanes)
            for number in range(chunk[FIRST], chunk[STOP]):
                deal(groups, chunk[GROUP], number, worlds, pack, lanes)
                profile(tables, pack, L, parts[0], parts[1], parts[2])
                for k in range(3):
                    scatter_rows(rows, pack, parts[k], numbers(out[k], 0), n, index(1), lanes)
                L = vectors(L, pack.stored * len(lanes), lanes)

    return profile_packs
