"""The CPU's `Contacting` kernels."""

from blocksolve.backends.cpu.contacts import islands, products


class CpuContacting:
    multiply = staticmethod(products.multiply)
    multiply_transposed = staticmethod(products.multiply_transposed)
    islander = islands.CpuIslander
