"""Says why a world failed. Kernels report only a row; the cause is found here, on the host."""

import numpy as np
import scipy.sparse

from blocksolve.backends.protocol import DType
from blocksolve.errors import NotPositiveDefiniteError
from blocksolve.matrix.faults import find_non_finite, find_not_symmetric, name_world, read_world
from blocksolve.matrix.reading import Stored


def diagnose(stored: Stored, dtype: DType, status: np.ndarray) -> Exception:
    """The error for the first world whose `status` is not 0."""
    world = int(np.flatnonzero(status)[0])
    if error := find_non_finite(stored, dtype, world) or find_not_symmetric(stored, dtype, world):
        return error
    row, where = int(status[world]) - 1, name_world(stored.batch, world)
    message = _pivot_message(read_world(stored, dtype, world), row, where)
    return NotPositiveDefiniteError(message, row, None if stored.batch is None else world)


def _pivot_message(A: scipy.sparse.csr_array, row: int, where: str) -> str:
    problem = f"the matrix is not positive definite{where}"
    diagonal = A[row, row]
    if diagonal <= 0:
        return (
            f"{problem}: the diagonal of row {row} is {diagonal!s}; it must be stored and positive"
        )
    if diagonal <= 2 * np.finfo(A.dtype).tiny:
        return f"{problem}: the diagonal of row {row} is {diagonal!s}, which underflows; rescale it"
    return (
        f"{problem}: the pivot of row {row} is negative or lost in rounding. Look for a body or a "
        "variable that nothing holds, or add to the diagonal"
    )
