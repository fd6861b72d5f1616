"""Masks: which worlds, or which blocks of each world, a call works on."""

from typing import Any

import numpy as np

from blocksolve.backends import backend_of, to_host
from blocksolve.backends.protocols.arrays import Array
from blocksolve.direct.options import Options
from blocksolve.direct.plan import Plan
from blocksolve.matrix.input.arrays import BOOL, as_array


def check_mask(mask: Any, name: str, plan: Plan, options: Options) -> Array:
    array, batch, blocks = as_array(mask, name), options.batch, len(plan._symbolic.kernel)
    if array.dtype != BOOL and array.size:
        raise TypeError(f"{name} must be an array of bool, not of {array.dtype}")
    if batch is None and array.shape != (blocks,):
        raise ValueError(
            f"{name} must have shape ({blocks},), one for each of plan.blocks, not {array.shape}"
        )
    if batch is not None and array.shape not in ((batch,), (batch, blocks)):
        raise ValueError(
            f"{name} must have shape ({batch},) for worlds, or ({batch}, {blocks}) for each "
            f"world's plan.blocks, not {array.shape}"
        )
    home = backend_of(array).name
    if home != options.backend.name:
        raise ValueError(f"{name} is on {home}, but the factor is on {options.backend.name}")
    return array


def chosen_rows(mask: Array | None, plan: Plan, worlds: int, world: int) -> np.ndarray:
    """A bool for each row of one world, on the host."""
    block_of_row = plan.block_of_row
    if mask is None:
        return np.ones(len(block_of_row), BOOL)
    own = to_host(mask).reshape(worlds, -1)[world]
    return own[block_of_row % len(own)]
