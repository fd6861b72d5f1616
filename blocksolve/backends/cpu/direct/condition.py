"""The vector kernels of the condition estimate. See `Backend` for what each computes.

They run on the calling thread. Sums run over a world's rows in order, in float64.
"""

import math

from blocksolve._runtime.jit import inline, kernel
from blocksolve.backends.protocols.arrays import Array


@kernel
def summarize(pivots: Array, weights: Array, logdet: Array, norm: Array, negatives: Array) -> None:
    """From the `(worlds, n)` arrays of a `Profile` to a `Summary`."""
    worlds, n = pivots.shape
    for world in range(worlds):
        total, largest, count = 0.0, 1.0, 0
        for i in range(n):
            total += math.log(1.0 * abs(pivots[world, i]))
            count += pivots[world, i] < 0
            largest = max(largest, weights[world, i])
        logdet[world], norm[world], negatives[world] = total, largest, count


@kernel
def start_probe(diagonal: Array, x: Array) -> None:
    """Both are `(worlds, n)`."""
    worlds, n = diagonal.shape
    for world in range(worlds):
        for i in range(n):
            x[world, i] = _irregular(i) * math.sqrt(diagonal[world, i] / n)


@kernel
def advance_probe(diagonal: Array, x: Array, growth: Array) -> None:
    """`growth` is by world."""
    worlds, n = diagonal.shape
    for world in range(worlds):
        total = 0.0
        for i in range(n):
            total += 1.0 * diagonal[world, i] * x[world, i] * x[world, i]
        growth[world] = math.sqrt(total)
        for i in range(n):
            x[world, i] = x[world, i] / growth[world] * diagonal[world, i]


@inline
def _irregular(i: int) -> float:
    """A number in (−0.75, 1.25). The mean is not 0, since null vectors are often near constant."""
    bits = (i + 1) * 0x9E3779B1 & 0xFFFFFFFF
    bits = (bits ^ bits >> 15) * 0x2C1B3C6D & 0xFFFFFFFF
    return (bits ^ bits >> 12) / 2**31 - 0.75
