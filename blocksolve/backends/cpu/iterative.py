"""The CPU's `Iterative` kernels."""

from blocksolve.backends.cpu import (
    differences,
    jacobi,
    krylov,
    products,
    quantize,
    quantized,
    row_scaling,
    sweeps,
    symmetry,
)


class CpuIterative:
    chunk_rows = krylov.CHUNK_ROWS
    reads_freely = True

    sweep = staticmethod(krylov.sweep)
    compute = staticmethod(krylov.compute)
    product = staticmethod(products.product)
    scale_rows = staticmethod(row_scaling.scale_rows)
    find_difference = staticmethod(differences.find_difference)
    find_asymmetry = staticmethod(symmetry.find_asymmetry)
    invert_blocks = staticmethod(jacobi.invert_blocks)
    multiply_blocks = staticmethod(jacobi.multiply_blocks)
    sweeper = staticmethod(sweeps.CpuSweeper)
    multiplier = staticmethod(quantized.CpuMultiplier)
    quantize = staticmethod(quantize.quantize)
