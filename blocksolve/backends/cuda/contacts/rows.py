"""`Contacts` as the kernels take them. See rows.cuh."""

from typing import NamedTuple

import numpy as np

from blocksolve.backends.protocols.arrays import Array
from blocksolve.backends.protocols.assembly import Contacts, Source


class Indices(NamedTuple):
    """A source of either width. Neither is there if the source is absent."""

    int32: Array | None
    int64: Array | None
    stride: int


class Flat(NamedTuple):
    """The struct `Contacts`."""

    J: Source
    columns: Indices
    d: Source
    live: Indices
    fixed: Array | None
    rows: int
    width: int
    n: int
    cone: int
    is_dense: bool  # an empty array's address may be null too


def flatten(contacts: Contacts) -> Flat:
    J, columns, d, live, fixed, rows, width, n, cone = contacts
    sources = J, _indices(columns), d or Source(None, 0), _indices(live)
    return Flat(*sources, fixed, rows, width, n, cone, columns is None)


def _indices(source: Source | None) -> Indices:
    values, stride = source or (None, 0)
    if values is not None and values.dtype == np.int32:
        return Indices(values, None, stride)
    return Indices(None, values, stride)
