"""Says why a world failed. Kernels report only a row; the cause is found here, on the host."""

import numpy as np
import scipy.sparse

from blocksolve.backends import to_host
from blocksolve.backends.protocol import MIRROR_EPSILONS, DType
from blocksolve.errors import NonFiniteError, NotPositiveDefiniteError, NotSymmetricError
from blocksolve.matrix.reading import Stored


def diagnose(stored: Stored, dtype: DType, status: np.ndarray) -> Exception:
    """The error for the first world whose `status` is not 0."""
    first = int(np.flatnonzero(status)[0])
    world, row = None if stored.batch is None else first, int(status[first]) - 1
    where = "" if world is None else f" in world {world}"
    rows, columns, slots = stored.pattern.read_entries()
    with np.errstate(all="ignore"):
        values = to_host(stored.values if world is None else stored.values[world])
        values = values.reshape(-1)[slots].astype(dtype).astype(np.float64)
        A = scipy.sparse.csr_array((values, (rows, columns)), stored.pattern.shape).astype(dtype)
        error = _non_finite(A.tocoo(), where)
        if error is None and stored.pattern.uplo is None:
            error = _not_symmetric(A, where)
    return error or NotPositiveDefiniteError(_pivot_message(A, row, where), row, world)


def _non_finite(A: scipy.sparse.coo_array, where: str) -> Exception | None:
    bad = np.flatnonzero(~np.isfinite(A.data))
    if not len(bad):
        return None
    entry = f"A[{A.row[bad[0]]}, {A.col[bad[0]]}] is {A.data[bad[0]]}{where}"
    return NonFiniteError(f"{entry}; check the code that fills the matrix")


def _not_symmetric(A: scipy.sparse.csr_array, where: str) -> Exception | None:
    # A little under the kernels' tolerance, so that whatever they rejected is found again.
    tolerance = 0.99 * MIRROR_EPSILONS * float(np.finfo(A.dtype).eps)
    gaps = scipy.sparse.tril(A - A.T, format="coo")
    if not gaps.nnz:
        return None
    diagonal = A.diagonal().astype(np.float64)
    scale = np.sqrt(abs(diagonal[gaps.row])) * np.sqrt(abs(diagonal[gaps.col]))
    # Beside a zero diagonal, the fault is the pivot unless the entries themselves disagree.
    scale = np.where(scale > 0, scale, abs(A[gaps.row, gaps.col]))
    bad = np.flatnonzero(abs(gaps.data) > tolerance * scale)
    if not len(bad):
        return None
    i, j = int(gaps.row[bad[0]]), int(gaps.col[bad[0]])
    entries = f"A[{i}, {j}] is {A[i, j]!s} but A[{j}, {i}] is {A[j, i]!s}{where}"
    for uplo, name, other in (
        ("L", "lower", scipy.sparse.triu(A, 1)),
        ("U", "upper", scipy.sparse.tril(A, -1)),
    ):
        if not other.count_nonzero():
            return NotSymmetricError(
                f"the matrix is not symmetric: {entries}. Only its {name} triangle is stored; "
                f"if that stands for a symmetric matrix, pass uplo={uplo!r}"
            )
    return NotSymmetricError(
        f"the matrix is not symmetric: {entries}. There is no direct solver for nonsymmetric "
        "matrices; use gmres with an ilu0 preconditioner"
    )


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
