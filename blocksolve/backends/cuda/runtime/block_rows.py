"""Rows of square blocks, as block_rows.cuh takes them."""

from typing import NamedTuple

import numpy as np

from blocksolve.analysis.storage.block_rows import BlockRows
from blocksolve.backends.protocols.arrays import Array, DType

INT8 = np.dtype(np.int8)
C_INTEGERS: dict[DType, str] = {INT8: "signed char", np.dtype(np.int16): "short"}


class Rows(NamedTuple):
    start: Array
    columns: Array
    diagonal: Array
    size: int
    height: int
    blocks: int


def as_rows(rows: BlockRows) -> Rows:
    return Rows(*rows, rows.diagonal.size, rows.columns.size)
