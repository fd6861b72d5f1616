"""One GPU's `Contacting` kernels."""

from functools import partial

from blocksolve.backends.cuda.contacts import islands, products
from blocksolve.backends.cuda.runtime.device import Device


class CudaContacting:
    def __init__(self, device: Device) -> None:
        self.multiply = partial(products.multiply, device)
        self.multiply_transposed = partial(products.multiply_transposed, device)
        self.islander = partial(islands.CudaIslander, device)
