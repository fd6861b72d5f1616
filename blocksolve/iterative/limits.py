"""The refusal of a restart that is too long, before the time that recording it would take."""

from blocksolve._memory import require_memory
from blocksolve.iterative.operators import Operator

# Each system keeps a triangle of this order in registers, which have 32-bit numbers.
LONGEST_RESTART = 60_000
TRIANGLE_BYTES = 4  # times the square of the restart: half a square of float64


def check_restart(length: int, A: Operator, systems: int) -> None:
    what, remedy = f"gmres with a restart of {length:,}", "a smaller restart"
    needed = systems * length * (A.n * A.dtype.itemsize + TRIANGLE_BYTES * length)
    require_memory(A.backend.free_bytes, needed, what, remedy)
    if length > LONGEST_RESTART:
        raise ValueError(f"restart must be at most {LONGEST_RESTART:,}, not {length:,}")
