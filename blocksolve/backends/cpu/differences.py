"""Whether an array still equals a copy of it."""

from blocksolve._jit import kernel
from blocksolve.analysis.indexing import Indices
from blocksolve.backends.cpu.arrays import as_input
from blocksolve.backends.protocol import Array


def find_difference(array: Array, copy: Array, found: Array) -> None:
    _find_difference(as_input(array), as_input(copy), found)


@kernel
def _find_difference(array: Array, copy: Array, found: Indices) -> None:
    differs = False
    for i in range(len(array)):
        differs |= array[i] != copy[i]
    found[0] |= differs
