"""Checks on an assembler's elements and fixed nodes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from blocksolve._memory import require_tables
from blocksolve.analysis.indexing import Indices
from blocksolve.backends import to_host
from blocksolve.matrix.arrays import as_array
from blocksolve.matrix.indices import MAX_ENTRIES

BYTES_PER_BLOCK = 36  # of an element matrix: the least that an assembler takes while it is made


def is_list_of_arrays(elements: Any) -> bool:
    """Whether these are several arrays of elements, rather than the rows of one."""
    if not isinstance(elements, list | tuple) or not elements:
        return False
    first = as_array(elements[0], "elements[0]")
    return first.ndim >= 2 or (first.ndim == 1 and not first.size)


def read_elements(named: dict[str, Any], nodes: int, size: int) -> list[Indices]:
    """A private int32 copy of each array, of shape `(n_elements, nodes_each)`."""
    groups, values = [], nodes * size**2
    for name, elements in named.items():
        array = to_host(as_array(elements, name))
        if array.shape == (0,):
            array = array.reshape(0, 1)
        if array.ndim != 2 or not array.shape[1]:
            raise ValueError(f"{name} must have shape (n_elements, nodes_each), not {array.shape}")
        values += max(len(array), 1) * (array.shape[1] * size) ** 2
        if values > MAX_ENTRIES:
            raise ValueError(
                f"the element matrices and the diagonal blocks have at least {values:,} values "
                f"a world; the limit is {MAX_ENTRIES:,}"
            )
        groups.append(_node_numbers(array, nodes, name))
    blocks = nodes + sum(group.size * group.shape[1] for group in groups)
    require_tables(BYTES_PER_BLOCK * blocks, "the assembler", "a smaller mesh")
    return groups


def read_fixed(fixed: Any, nodes: int, size: int) -> NDArray[np.bool_]:
    """Which rows are fixed, as `(nodes, size)`."""
    mask = np.zeros((nodes, size), np.bool_)
    if fixed is None:
        return mask
    array = to_host(as_array(fixed, "fixed"))
    if array.dtype.kind == "b" and array.shape in [(nodes, size), (nodes,)]:
        mask[array] = True
    elif array.dtype.kind == "b" and array.shape == (mask.size,):
        mask[:] = array.reshape(mask.shape)
    elif array.shape in [(nodes,), (mask.size,)] and _may_be_mask(array):
        raise ValueError(
            f"fixed has {array.size} zeros and ones of type {array.dtype}, which may be a mask or "
            "the nodes 0 and 1. For a mask, pass np.asarray(fixed, bool); for nodes, list each once"
        )
    elif array.dtype.kind != "b" and array.ndim <= 1:
        mask[_node_numbers(array.reshape(-1), nodes, "fixed")] = True
    else:
        raise ValueError(
            f"fixed must be a list of nodes or a bool array of shape {(nodes, size)}, "
            f"not {array.dtype} of shape {array.shape}"
        )
    return mask


def _may_be_mask(array: NDArray[Any]) -> bool:
    """Nothing but zeros and ones, with the repeats that a list of nodes would not have."""
    return bool(((array == 0) | (array == 1)).all()) and len(np.unique(array)) < array.size


def _node_numbers(array: NDArray[Any], nodes: int, name: str) -> Indices:
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    if array.size and (array.min() < 0 or int(array.max()) >= nodes):
        worst = array.argmin() if array.min() < 0 else array.argmax()
        at = np.unravel_index(worst, array.shape)
        raise ValueError(
            f"{name}[{', '.join(map(str, at))}] is {array[at]}, "
            f"but a node must be at least 0 and below n_nodes, {nodes}"
        )
    return array.astype(np.int32, order="C")
