"""Finds the entry that is at fault, on the host, once a kernel has said that a world is bad."""

import numpy as np
import scipy.sparse

from blocksolve.backends import to_host
from blocksolve.backends.protocols.arrays import DType
from blocksolve.backends.protocols.direct import MIRROR_EPSILONS
from blocksolve.errors import NonFiniteError, NotSymmetricError, SingularMatrixError
from blocksolve.matrix.input.triangles import NAMES, OTHER, lacks_only
from blocksolve.matrix.reading import Stored


def read_world(
    stored: Stored, dtype: DType, world: int, chosen: np.ndarray | None = None
) -> scipy.sparse.csr_array:
    """The entries that are read in the `chosen` rows, with duplicates added as kernels add them."""
    rows, columns, slots = stored.pattern.read_entries()
    if chosen is not None:
        rows, columns, slots = (index[chosen[rows]] for index in (rows, columns, slots))
    values = to_host(stored.values if stored.batch is None else stored.values[world])
    with np.errstate(all="ignore"):
        values = values.reshape(-1)[slots].astype(dtype).astype(np.float64)
        entries = scipy.sparse.coo_array((values, (rows, columns)), stored.pattern.shape)
        return entries.tocsr().astype(dtype)  # in SciPy 1.13.0 `csr_array` would keep duplicates


def name_world(batch: int | None, world: int) -> str:
    return "" if batch is None else f" in world {world}"


def find_non_finite(
    stored: Stored, dtype: DType, world: int, chosen: np.ndarray | None = None
) -> Exception | None:
    A = read_world(stored, dtype, world, chosen).tocoo()
    bad = np.flatnonzero(~np.isfinite(A.data))
    if not len(bad):
        return None
    entry = f"A[{A.row[bad[0]]}, {A.col[bad[0]]}] is {A.data[bad[0]]}"
    return NonFiniteError(
        f"{entry}{name_world(stored.batch, world)}; check the code that fills the matrix"
    )


@np.errstate(all="ignore")
def allowed_gaps(
    entry: np.ndarray, mirror: np.ndarray, own: np.ndarray, far: np.ndarray, dtype: DType
) -> np.ndarray:
    """How far each pair may differ, given its rows' diagonals. See `MIRROR_EPSILONS`."""
    epsilon = float(np.finfo(dtype).eps)
    entry, mirror, own, far = (np.abs(a, dtype=np.float64) for a in (entry, mirror, own, far))
    rounding = MIRROR_EPSILONS * epsilon * np.sqrt(own) * np.sqrt(far)
    by_diagonals = np.minimum(rounding, epsilon**0.5 * np.minimum(own, far))
    return np.maximum(by_diagonals, MIRROR_EPSILONS * epsilon * np.minimum(entry, mirror))


@np.errstate(all="ignore")
def find_mismatch(
    A: scipy.sparse.csr_array, sign: int = 1, share: float = 1.0
) -> tuple[int, int] | None:
    """The first entry that is not `sign` times its mirror, to this `share` of the tolerance."""
    gaps = scipy.sparse.tril(A - sign * A.T, format="coo")
    if not gaps.nnz:
        return None
    diagonal, pair = A.diagonal(), (A[gaps.row, gaps.col], A[gaps.col, gaps.row])
    allowed = allowed_gaps(*pair, diagonal[gaps.row], diagonal[gaps.col], A.dtype)
    bad = np.flatnonzero(abs(gaps.data) > share * allowed)
    return (int(gaps.row[bad[0]]), int(gaps.col[bad[0]])) if len(bad) else None


def only_triangle(A: scipy.sparse.csr_array) -> str | None:
    """Which of "lower" and "upper" holds all that is not zero, if either does."""
    sides = (A.indices - np.arange(A.shape[0]).repeat(np.diff(A.indptr)))[A.data != 0]
    if not (sides > 0).any():
        return "lower"
    return None if (sides < 0).any() else "upper"


def lone_triangle(
    stored: Stored, dtype: DType, world: int, chosen: np.ndarray | None = None
) -> str | None:
    """The same by the pattern, whose diagonal blocks may reach into both, or else by the values."""
    by_pattern = (NAMES[OTHER[side]] for side in NAMES if lacks_only(stored.pattern, side))
    return next(by_pattern, None) or only_triangle(read_world(stored, dtype, world, chosen))


def find_not_symmetric(
    stored: Stored, dtype: DType, world: int, chosen: np.ndarray | None = None
) -> Exception | None:
    if stored.pattern.uplo is not None:
        return None
    A, where = read_world(stored, dtype, world, chosen), name_world(stored.batch, world)
    # A little under the kernels' tolerance, so that whatever they rejected is found again.
    if not (pair := find_mismatch(A, share=0.99)):
        return None
    i, j = pair
    entries = f"A[{i}, {j}] is {A[i, j]!s} but A[{j}, {i}] is {A[j, i]!s}{where}"
    remedy = "factor it with assume_a='gen', or use gmres with an ilu0 preconditioner"
    if name := lone_triangle(stored, dtype, world, chosen):
        return NotSymmetricError(
            f"the matrix is not symmetric: {entries}. Only its {name} triangle is stored; if that "
            f"stands for a symmetric matrix, pass uplo={name[0].upper()!r}. If the matrix is "
            f"triangular, {remedy}"
        )
    return NotSymmetricError(f"the matrix is not symmetric: {entries}. To solve it, {remedy}")


def find_unmatched(stored: Stored, world: int) -> Exception | None:
    """The error for a matrix whose zeros alone make it singular."""
    from scipy.sparse.csgraph import maximum_bipartite_matching

    A = read_world(stored, stored.dtype, world) != 0
    A = A if stored.pattern.uplo is None else A + A.T
    if not len(rows := np.flatnonzero(maximum_bipartite_matching(A, "column") < 0)):
        return None
    row = int(rows[0])
    cause = "all zero" if not A[[row]].nnz else "among rows that outnumber the columns they touch"
    advice = "Look for an equation or a variable that is missing"
    is_symmetric = stored.pattern.uplo or not find_mismatch(read_world(stored, stored.dtype, world))
    if is_symmetric and A[[row]].nnz:
        advice += ". If it is a constraint that repeats others, pass assume_a='sym'"
    return SingularMatrixError(
        f"the matrix is structurally singular{name_world(stored.batch, world)}: row {row} is "
        f"{cause}. {advice}",
        row,
        None if stored.batch is None else world,
    )
