"""The CPU's `Iterative` kernels."""

from blocksolve.backends.cpu.iterative import (
    checks,
    gates,
    jacobi,
    krylov,
    products,
    row_scaling,
    sweeps,
)
from blocksolve.backends.cpu.quantized import product as quantized
from blocksolve.backends.cpu.quantized import quantize, stiffness


class CpuIterative:
    chunk_rows = krylov.CHUNK_ROWS
    reads_freely = True

    run_pass = staticmethod(krylov.run_pass)
    compute = staticmethod(krylov.compute)
    product = staticmethod(products.product)
    copy_systems = staticmethod(gates.copy_systems)
    find_open_worlds = staticmethod(gates.find_open_worlds)
    scale_rows = staticmethod(row_scaling.scale_rows)
    find_difference = staticmethod(checks.find_difference)
    find_asymmetry = staticmethod(checks.find_asymmetry)
    invert_blocks = staticmethod(jacobi.invert_blocks)
    multiply_blocks = staticmethod(jacobi.multiply_blocks)
    sweeper = staticmethod(sweeps.CpuSweeper)
    multiplier = staticmethod(quantized.CpuMultiplier)
    quantize = staticmethod(quantize.quantize)
    find_stiff = staticmethod(stiffness.find_stiff)
