"""Says why a world failed. Kernels report only a row; the cause is found here, on the host."""

import numpy as np
import scipy.sparse

from blocksolve.backends import to_host
from blocksolve.backends.protocol import Array
from blocksolve.direct.masks import chosen_rows
from blocksolve.direct.numeric import Numeric
from blocksolve.errors import NotPositiveDefiniteError, SingularMatrixError
from blocksolve.matrix.faults import find_non_finite, find_not_symmetric, name_world, read_world
from blocksolve.matrix.reading import Stored


def diagnose(stored: Stored, numeric: Numeric, mask: Array | None) -> Exception | None:
    """The error for the first world whose `status` is not 0."""
    status, sizes = to_host(numeric.status), numeric.sizes
    if not np.count_nonzero(status):
        return None
    world, dtype = int(np.flatnonzero(status)[0]), sizes.dtype
    row, where = int(status[world]) - 1, name_world(stored.batch, world)
    rows = chosen_rows(mask, numeric.plan, sizes.worlds, world)
    if not rows[row]:
        message = f"row {row}{where} failed in an earlier call, and the mask leaves it out"
    elif error := find_non_finite(stored, dtype, world, rows) or find_not_symmetric(
        stored, dtype, world, rows
    ):
        return error
    elif sizes.pivoting.indefinite:
        message = f"the pivot of row {row}{where} overflowed; try float64 or another ordering"
    else:
        message = _pivot_message(read_world(stored, dtype, world), row, where, sizes.pivoting.floor)
    kind = SingularMatrixError if sizes.pivoting.indefinite else NotPositiveDefiniteError
    return kind(message, row, None if stored.batch is None else world)


def _pivot_message(A: scipy.sparse.csr_array, row: int, where: str, floor: float) -> str:
    problem = f"the matrix is not positive definite{where}"
    diagonal = A[row, row]
    if diagonal <= 0:
        return (
            f"{problem}: the diagonal of row {row} is {diagonal!s}; it must be stored and "
            "positive. For a constraint system, pass assume_a='sym'"
        )
    if diagonal * (floor or 1) <= 2 * np.finfo(A.dtype).tiny:
        return f"{problem}: the diagonal of row {row} is {diagonal!s}, which underflows; rescale it"
    if floor:
        return f"{problem}: the pivot of row {row} overflowed; try a larger pivot_floor"
    return (
        f"{problem}: the pivot of row {row} is negative or lost in rounding. Look for a body or a "
        "variable that nothing holds; or add to the diagonal, or pass pivot_floor or assume_a='sym'"
    )
