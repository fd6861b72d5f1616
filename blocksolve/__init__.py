"""Linear solvers for physics engines: one pattern, new values at every step.

The names in `__all__` are the public interface. Every submodule is private.
"""

from blocksolve.backends import stream
from blocksolve.backends.cpu.threads import get_num_threads, set_num_threads
from blocksolve.direct.api import analyze, factor, solve
from blocksolve.direct.cache import cache_clear, cache_info
from blocksolve.errors import (
    DeviceError,
    NonFiniteError,
    NotPositiveDefiniteError,
    NotSymmetricError,
    SingularMatrixError,
)
from blocksolve.matrix.formats import BSR, CSR

__version__ = "0.1.0"

__all__ = [
    "BSR",
    "CSR",
    "DeviceError",
    "NonFiniteError",
    "NotPositiveDefiniteError",
    "NotSymmetricError",
    "SingularMatrixError",
    "analyze",
    "cache_clear",
    "cache_info",
    "factor",
    "get_num_threads",
    "set_num_threads",
    "solve",
    "stream",
]
