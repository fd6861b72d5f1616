"""One GPU's `Iterative` kernels."""

from functools import partial

from blocksolve.backends.cuda.iterative import (
    checks,
    gates,
    jacobi,
    krylov,
    products,
    row_scaling,
    sweeps,
)
from blocksolve.backends.cuda.quantized import product, quantize, stiffness
from blocksolve.backends.cuda.runtime.device import Device


class CudaIterative:
    chunk_rows = krylov.CHUNK_ROWS
    reads_freely = False

    def __init__(self, device: Device) -> None:
        self.run_pass = partial(krylov.run_pass, device)
        self.compute = partial(krylov.compute, device)
        self.product = partial(products.product, device)
        self.copy_systems = partial(gates.copy_systems, device)
        self.find_open_worlds = partial(gates.find_open_worlds, device)
        self.scale_rows = partial(row_scaling.scale_rows, device)
        self.find_difference = partial(checks.find_difference, device)
        self.find_asymmetry = partial(checks.find_asymmetry, device)
        self.invert_blocks = partial(jacobi.invert_blocks, device)
        self.multiply_blocks = partial(jacobi.multiply_blocks, device)
        self.sweeper = partial(sweeps.CudaSweeper, device)
        self.multiplier = partial(product.multiplier, device)
        self.quantize = partial(quantize.quantize, device)
        self.find_stiff = partial(stiffness.find_stiff, device)
