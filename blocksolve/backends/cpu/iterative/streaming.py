"""Prefetching for kernels that stream through a matrix. It changes no bit."""

from blocksolve._runtime.jit import inline
from blocksolve.backends.cpu.host import vector_bytes
from blocksolve.backends.cpu.llvm.spans import Span, prefetch

LINE_NUMBERS = 8  # the float64s of a cache line
# On a Xeon with AVX-512, a core reads memory at its full speed only if it asks this far ahead. On
# an EPYC with AVX2, asking gets in the way of the hardware's own prefetching.
NUMBERS_AHEAD = 384 if vector_bytes() == 64 else 0


@inline
def prefetch_ahead(stream: Span, count: int) -> None:
    """Ask for what will be read later, in return for reading `count` numbers now."""
    if NUMBERS_AHEAD:
        for line in range(0, count, LINE_NUMBERS):
            prefetch(stream, NUMBERS_AHEAD + line)
