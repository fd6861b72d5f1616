"""Run the CUDA back end with no GPU: the real launchers, and the unmodified kernels.

`stand_in()` replaces CuPy by a strict imitation (standin/), whose kernels g++ builds against
native/shim.h and the executor runs under race and bounds checks, counting their `Traffic` on
request. `nvrtc` compiles for real GPUs.

This says nothing about NVIDIA's generated code or about speed. Multiplies and adds are not fused
and subnormals are not flushed, so compare with a GPU by tolerance. A spin-wait hangs, and an
overrun from one argument into another is missed when both are slices of one allocation.
"""

from tests.cuda_host.executor import ORDERS, KernelError
from tests.cuda_host.standin import real_gpu_present, stand_in
from tests.cuda_host.standin.foreign import ForeignTensor, JaxArray, Temporary, WarpArray
from tests.cuda_host.traffic import Traffic

__all__ = [
    "ORDERS",
    "ForeignTensor",
    "JaxArray",
    "KernelError",
    "Temporary",
    "Traffic",
    "WarpArray",
    "real_gpu_present",
    "stand_in",
]
