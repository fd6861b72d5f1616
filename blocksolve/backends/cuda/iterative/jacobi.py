"""Inverses of diagonal blocks, and products with them. See jacobi.cu."""

from typing import NamedTuple

from blocksolve.analysis.storage.block_rows import BlockDiagonal
from blocksolve.backends.cuda.runtime.device import Device
from blocksolve.backends.cuda.runtime.launch import (
    cover,
    cover_matvec,
    in_both_types,
    instance,
    team_bits,
)
from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.direct import Failures
from blocksolve.backends.protocols.iterative import Matvec

FILE = "iterative/jacobi.cu"
INSTANCES: dict[str, tuple[str, ...]] = {
    FILE: (*in_both_types("invert_blocks"), *in_both_types("multiply_blocks"))
}


class Diagonal(NamedTuple):
    first: Array
    start: Array
    source: Array
    blocks: int
    n: int
    stored: int


def as_diagonal(tables: BlockDiagonal, blocks: Array, worlds: int, n: int) -> Diagonal:
    return Diagonal(*tables, tables.first.size - 1, n, blocks.size // worlds)


def invert_blocks(
    device: Device,
    tables: BlockDiagonal,
    blocks: Array,
    inverse: Array,
    pivots: Array,
    failures: Failures,
) -> None:
    if pivots.size:
        worlds, n = pivots.shape
        diagonal = as_diagonal(tables, inverse, worlds, n)
        bits = team_bits(diagonal.stored // n)  # the size of the average row's block
        kernel = device.kernel(FILE, instance("invert_blocks", inverse.dtype))
        arrays = blocks, inverse, pivots, failures.lowest
        slots = blocks.size // worlds
        kernel(*cover(worlds * diagonal.blocks << bits), diagonal, *arrays, slots, worlds, bits)


def multiply_blocks(
    device: Device, tables: BlockDiagonal, blocks: Array, matvec: Matvec, transpose: bool = False
) -> None:
    if matvec.y.size:
        n = matvec.y.size // (matvec.worlds * matvec.columns)
        diagonal = as_diagonal(tables, blocks, matvec.worlds, n)
        kernel = device.kernel(FILE, instance("multiply_blocks", blocks.dtype))
        kernel(*cover_matvec(device, matvec, matvec.y.size), diagonal, blocks, matvec, transpose)
