"""The CPU's `Assembly` kernels."""

import numpy as np

from blocksolve.backends.cpu.assembly import diagonal, hessian, sums
from blocksolve.backends.cpu.assembly.projection import Projection


class CpuAssembly:
    gather_blocks = staticmethod(sums.gather_blocks)
    projection = Projection
    spread_blocks = staticmethod(sums.spread_blocks)
    add_blocks = staticmethod(sums.add_blocks)
    fill_slots = staticmethod(sums.fill_slots)
    divide = staticmethod(sums.divide)
    overwrite = staticmethod(np.copyto)
    add_products = staticmethod(hessian.add_products)
    add_cone_products = staticmethod(hessian.add_cone_products)
    add_diagonal_blocks = staticmethod(diagonal.add_diagonal_blocks)
    dense_hessian = staticmethod(hessian.dense_hessian)
