"""The CPU's `Iterative` kernels."""

from blocksolve.backends.cpu import (
    jacobi,
    krylov,
    products,
    quantize,
    quantized,
    sweeps,
    symmetry,
)


class CpuIterative:
    chunk_rows = krylov.CHUNK_ROWS
    reads_freely = True

    sweep = staticmethod(krylov.sweep)
    compute = staticmethod(krylov.compute)
    product = staticmethod(products.product)
    find_asymmetry = staticmethod(symmetry.find_asymmetry)
    invert_blocks = staticmethod(jacobi.invert_blocks)
    multiply_blocks = staticmethod(jacobi.multiply_blocks)
    sweeper = staticmethod(sweeps.CpuSweeper)
    multiplier = staticmethod(quantized.CpuMultiplier)
    quantize = staticmethod(quantize.quantize)
