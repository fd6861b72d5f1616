"""One call's work as the kernels of a factor take it. See work.cuh."""

import functools
from typing import NamedTuple

import numpy as np

from blocksolve.backends.cuda.runtime.arguments import Struct
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.direct import BlockStatus, Call, Pivoting, Sizes

NO_BLOCK_STATUS = BlockStatus(*[None] * len(BlockStatus._fields))


class Rule(NamedTuple):
    """A `Pivoting` in one type, as the struct in work.cuh."""

    relative: float
    absolute: float
    largest: float
    floors: bool
    has_signs: bool
    substitute: float


class Work(NamedTuple):
    """A `Call` and its `Sizes`, as the struct in work.cuh."""

    values: Array | None
    b: Array | None
    x: Array | None
    where: Array | None
    lowest: Array
    rank: Array
    block_of_row: Array | None
    news: Array | None
    findings: Array | None
    by_block: bool
    operation: int
    rcond: float
    columns: int
    worlds: int
    n: int
    slots: int
    blocks: int
    rule: Struct


def as_work(call: Call, sizes: Sizes, takes_roots: bool = False) -> Work:
    """`takes_roots` is for kernels that keep the reciprocal of a pivot's root, not of the pivot."""
    values, (lowest, rank), b, x, columns, block_status, where, operation, rcond = call
    block_of_row, news, _, findings, _, _ = block_status or NO_BLOCK_STATUS
    by_block = where is not None and where.size > sizes.worlds
    arrays = values, b, x, where, lowest, rank, block_of_row, news, findings
    counts = columns, sizes.worlds, sizes.n, sizes.slots, sizes.blocks
    rule = _rule(sizes.dtype, sizes.pivoting, takes_roots)
    return Work(*arrays, by_block, operation, rcond, *counts, rule)


@functools.lru_cache(maxsize=64)
def _rule(dtype: DType, pivoting: Pivoting, takes_roots: bool) -> Struct:
    limits = np.finfo(dtype)
    # CuPy compiles with -ftz=true, which flushes a subnormal float32 reciprocal to 0.
    largest = float(limits.max if takes_roots or dtype == np.float64 else 1 / limits.tiny)
    return Struct(Rule(pivoting.relative, pivoting.absolute, largest, *pivoting[2:]))
