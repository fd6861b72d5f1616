"""Whether an array still equals a copy of it."""

from blocksolve._jit import kernel
from blocksolve.analysis.indexing import Indices
from blocksolve.backends.cpu.arrays import as_input
from blocksolve.backends.cpu.spans import numbers
from blocksolve.backends.protocol import Array


def find_difference(array: Array, copy: Array, found: Array) -> None:
    _find_difference(as_input(array), as_input(copy), found)


@kernel
def _find_difference(array: Array, copy: Array, found: Indices) -> None:
    ours, theirs, differs = numbers(copy, 0), numbers(array, 0), False
    for i in range(len(array)):
        differs |= ours[i] != theirs[i]
    found[0] |= differs
