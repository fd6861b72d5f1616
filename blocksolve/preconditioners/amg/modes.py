"""Checks `coordinates` and `near_null`."""

from typing import Any

import numpy as np

from blocksolve.backends import to_host
from blocksolve.backends.protocols.multigrid import LARGEST_BLOCK, Modes
from blocksolve.matrix.input.arrays import as_array

RIGID_MODES = {2: 3, 3: 6}  # by the number of dimensions


def read_modes(coordinates: Any, near_null: Any, n: int, batch: int | None) -> Modes | None:
    """`given` is the caller's array, of any real type and on any device."""
    if coordinates is not None and near_null is not None:
        raise ValueError("pass coordinates or near_null, not both")
    if coordinates is None and near_null is None:
        return None
    rigid = coordinates is not None
    given = as_array(coordinates, "coordinates") if rigid else as_array(near_null, "near_null")
    if not rigid and given.ndim == 1:
        given = given[:, None]
    worlds, (rows, width) = given.shape[:-2], (0, 0, *given.shape)[-2:]
    fits = worlds in ((), (batch,)) and given.ndim > 1
    or_batch = "" if batch is None else f", with or without a first axis of {batch} worlds"
    if rigid and not (fits and width in RIGID_MODES and rows * width == n):
        raise ValueError(
            f"coordinates must have shape (nodes, 2) or (nodes, 3){or_batch}, with a number for "
            f"each of the matrix's {n} rows, not {given.shape}. Leave out the nodes that the "
            "matrix leaves out. A scalar problem needs none; for other unknowns, pass near_null"
        )
    if not rigid and not (fits and rows == n and 0 < width <= LARGEST_BLOCK):
        raise ValueError(
            f"near_null must have shape ({n}, k){or_batch}, with k from 1 to {LARGEST_BLOCK}, "
            f"not {given.shape}"
        )
    return Modes(given, rows * width * len(worlds), RIGID_MODES[width] if rigid else width, rigid)


def check_values(modes: Modes) -> None:
    """This reads them on the host."""
    given = to_host(modes.given)
    name = "coordinates" if modes.rigid else "near_null"
    if not np.isfinite(given).all():
        row = np.argwhere(~np.isfinite(given))[0, -2]
        raise ValueError(f"{name} holds a NaN or an infinity, in row {row}")
    if modes.rigid and given.shape[-2] > 1 and not np.ptp(given, axis=-2).any(axis=-1).all():
        raise ValueError("coordinates has all the nodes at one point")
    if not modes.rigid and given.size and not given.any(axis=(-2, -1)).all():
        raise ValueError("near_null is all zeros")
