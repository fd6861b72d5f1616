"""The CPU's `Iterative` kernels."""

from blocksolve.backends.cpu import (
    block_rows,
    jacobi,
    krylov,
    products,
    quantize,
    quantized,
    sweeps,
)


class CpuIterative:
    chunk_rows = krylov.CHUNK_ROWS
    reads_freely = True

    sweep = staticmethod(krylov.sweep)
    compute = staticmethod(krylov.compute)
    product = staticmethod(products.product)
    find_asymmetry = staticmethod(block_rows.find_asymmetry)
    invert_blocks = staticmethod(jacobi.invert_blocks)
    multiply_blocks = staticmethod(jacobi.multiply_blocks)
    sweeper = staticmethod(sweeps.CpuSweeper)
    multiplier = staticmethod(quantized.CpuMultiplier)
    quantize = staticmethod(quantize.quantize)
