"""Linear solvers for physics engines: one pattern, new values at every step.

The names in `__all__` are the public interface. Submodules are private, the adapters aside.
"""

from blocksolve import mujoco as mujoco  # not in __all__, where it would hide MuJoCo itself
from blocksolve._version import __version__ as __version__
from blocksolve.backends import stream
from blocksolve.backends.cpu.runtime.threads import get_num_threads, set_num_threads
from blocksolve.direct.api import analyze, factor, solve
from blocksolve.direct.cache import cache_clear, cache_info
from blocksolve.direct.native import get_include
from blocksolve.errors import (
    DeviceError,
    Failure,
    NonFiniteError,
    NotPositiveDefiniteError,
    NotSymmetricError,
    SingularMatrixError,
)
from blocksolve.io import load
from blocksolve.iterative.api import bicgstab, cg, gmres, minres
from blocksolve.iterative.result import Reason
from blocksolve.iterative.solver import KrylovSolver
from blocksolve.matrix.assembly.assembler import Assembler
from blocksolve.matrix.assembly.hessian import hessian
from blocksolve.matrix.contacts import ContactMatrix, Jacobian
from blocksolve.matrix.formats import BSR, CSR
from blocksolve.matrix.quantized import quantize
from blocksolve.preconditioners.api import amg, identity, ilu0, jacobi, sgs

__all__ = [
    "BSR",
    "CSR",
    "Assembler",
    "ContactMatrix",
    "DeviceError",
    "Failure",
    "Jacobian",
    "KrylovSolver",
    "NonFiniteError",
    "NotPositiveDefiniteError",
    "NotSymmetricError",
    "Reason",
    "SingularMatrixError",
    "amg",
    "analyze",
    "bicgstab",
    "cache_clear",
    "cache_info",
    "cg",
    "factor",
    "get_include",
    "get_num_threads",
    "gmres",
    "hessian",
    "identity",
    "ilu0",
    "jacobi",
    "load",
    "minres",
    "quantize",
    "set_num_threads",
    "sgs",
    "solve",
    "stream",
]


def __dir__() -> list[str]:
    adapters = [name for name in ("mujoco", "petsc") if name in globals()]
    return [*__all__, *adapters, "__version__"]
