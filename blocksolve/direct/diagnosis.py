"""Says why a world failed. Kernels report only a row or a block; the rest is found on the host."""

import inspect
import os
import warnings

import numpy as np
import scipy.sparse
from scipy.linalg import LinAlgWarning

from blocksolve.backends import to_host
from blocksolve.backends.protocols.arrays import Array, DType
from blocksolve.backends.protocols.direct import GROWTH, INACCURACY, OVERFLOW
from blocksolve.direct.masks import chosen_rows
from blocksolve.direct.numeric import Numeric
from blocksolve.direct.options import Options
from blocksolve.errors import Failure, NonFiniteError, NotPositiveDefiniteError, SingularMatrixError
from blocksolve.matrix.input.arrays import FLOAT64
from blocksolve.matrix.input.faults import (
    find_non_finite,
    find_not_symmetric,
    name_world,
    read_world,
)
from blocksolve.matrix.reading import Stored

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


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
        message = (
            f"the pivot of row {row}{where} overflowed; try another ordering{_or_float64(dtype)}"
        )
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
    return (
        f"{problem}: the pivot of row {row} is negative or lost in rounding. If the matrix may be "
        f"indefinite, pass assume_a='sym'{' in place of pivot_floor' if floor else ''}. Otherwise "
        f"look for a body or a variable that nothing holds{_or_float64(A.dtype)}"
    )


def require_accuracy(numeric: Numeric, options: Options, mask: Array | None) -> None:
    """Raise if refinement has just failed in a chosen block."""
    if place := _find(numeric, INACCURACY, mask):
        world, row = place
        raise SingularMatrixError(
            f"the system has no accurate solution{name_world(options.batch, world)} within refine="
            f"{options.refine} steps, in the block of row {row}. Look for constraints that "
            "contradict each other; if the matrix is only ill-conditioned, try a larger refine"
            + _or_float64(options.dtype),
            world=None if options.batch is None else world,
        )


def check_solve(
    numeric: Numeric, options: Options, mask: Array | None, given: Array, name: str, warns: bool
) -> None:
    """Raise or warn for what a solve has just found. `given` is the caller's b, or J's values."""
    dtype, batch = options.dtype, options.batch
    if place := _find(numeric, OVERFLOW, mask):
        raise NonFiniteError(_overflow_message(to_host(given), name, *place, options))
    if warns and (place := _find(numeric, GROWTH, mask)):
        world, row = place
        warn_of_condition(
            f"the matrix is singular or ill-conditioned in {dtype}{name_world(batch, world)}, in "
            f"the block of row {row}, so this solution may have under two correct digits",
            dtype,
        )


def warn_of_condition(problem: str, dtype: DType) -> None:
    frame, levels = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, levels = frame.f_back, levels + 1
    advice = f"Look for a body or a variable that nothing holds{_or_float64(dtype)}."
    warnings.warn(f"{problem}. {advice}", LinAlgWarning, stacklevel=levels)


def _find(numeric: Numeric, finding: int, mask: Array | None) -> tuple[int, int] | None:
    """The first world in which a chosen block has this finding, and that block's first row."""
    if to_host(numeric.failure).max(initial=0) <= Failure.FLOORED:
        return None
    worlds = numeric.sizes.worlds
    found = to_host(numeric.findings).reshape(worlds, -1) & finding != 0
    if mask is not None:
        found &= to_host(mask).reshape(worlds, -1)
    if not found.any():
        return None
    world, block = divmod(int(found.argmax()), found.shape[1])
    return world, int(numeric.plan.blocks[block].rows[0])


def _overflow_message(given: np.ndarray, name: str, world: int, row: int, options: Options) -> str:
    dtype, where = options.dtype, name_world(options.batch, world)
    largest = np.fmax.reduce(abs(given), axis=None, initial=0)
    if np.isinf(largest):
        return f"{name} holds an infinity; check the code that fills it"
    remedy = f"scale {name} down{_or_float64(dtype)}"
    if largest > np.finfo(dtype).max:
        return f"{name} holds {largest:.3g}, which overflows the matrix's type, {dtype}; {remedy}"
    return f"the solution overflows {dtype}{where}, in the block of row {row}; {remedy}"


def _or_float64(dtype: DType) -> str:
    return "" if dtype == FLOAT64 else ", or use a float64 matrix"
