"""The determinant, the inertia and the condition estimate."""

import inspect
import os
import warnings

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import LinAlgWarning

from blocksolve.analysis.indexing import Indices, group_by
from blocksolve.backends import to_host
from blocksolve.backends.protocol import Array, DType, Profile, Summary
from blocksolve.direct.indefinite import Indefinite
from blocksolve.direct.numeric import Numeric
from blocksolve.matrix.arrays import FLOAT64
from blocksolve.matrix.reading import Stored

# The first step turns the probe towards the weakest direction, and the second measures it. A
# singular direction outgrows the others so fast that more steps would tell nothing new.
INVERSE_ITERATIONS = 2
BULK = 2**20  # the entries, over several worlds, that are held in extended precision at once

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

Floats = NDArray[np.float64]


def log_determinants(numeric: Numeric) -> Floats:
    profile = numeric.profile()
    logdet = _summarize(numeric, profile).logdet
    if isinstance(numeric, Indefinite):
        logdet -= 2 * _summarize(numeric, profile._replace(pivots=numeric.scales)).logdet
    return _nan_where_failed(numeric, logdet)


def inertias(numeric: Numeric) -> tuple[Indices, Indices]:
    """Each world's positive and negative pivots. One that failed has none."""
    sound = to_host(numeric.status) == 0
    negative = np.zeros(len(sound), np.int64)
    if isinstance(numeric, Indefinite):
        negative = _summarize(numeric, numeric.profile()).negatives.astype(np.int64)
    return sound * (numeric.sizes.n - negative), sound * negative


def reciprocal_conditions(numeric: Numeric, stored: Stored | None = None) -> Floats:
    """Estimate 1 / (‖Â‖₂ ‖Â⁻¹‖₂) for each world, where Â is A scaled to a unit diagonal.

    An indefinite matrix is equilibrated instead, and its norm taken as 1.
    Both norms are estimated from below: the first by the largest column of Â's factor, the second
    by inverse iteration. The matrix itself, if it is at hand, settles the doubtful worlds.
    """
    backend, sizes = numeric.backend, numeric.sizes
    if not sizes.n or not sizes.worlds:
        return np.ones(sizes.worlds)
    profile = numeric.profile()
    norm = _summarize(numeric, profile).norm
    x, growth = profile.weights, backend.empty((sizes.worlds,), FLOAT64)
    backend.start_probe(profile.diagonal, sizes, x)
    for _ in range(INVERSE_ITERATIONS):
        numeric.substitute(x, 1)
        backend.advance_probe(profile.diagonal, sizes, x, growth)
    with np.errstate(all="ignore"):
        rcond = np.minimum(1 / (norm * to_host(growth)), 1)
    rcond = _nan_where_failed(numeric, np.fmax(rcond, 0))  # an overflow is a zero

    # A pivot gathers one rounding error for each entry of its row. In a long row of equal entries
    # they add up, and make the factor of a singular matrix look as if it were not.
    epsilon = np.finfo(sizes.dtype).eps
    if stored is None or sizes.pivoting.indefinite or rcond.min() >= epsilon * sizes.n:
        return rcond
    longest, unaltered = (
        np.diff(numeric.plan._symbolic.block_start).max(),
        to_host(numeric.floored) == 0,
    )
    doubtful = np.flatnonzero((rcond >= epsilon) & (rcond < epsilon * longest) & unaltered)
    if len(doubtful):
        quotients = _rayleigh_quotients(
            stored, numeric.plan.block_of_row, doubtful, to_host(x), to_host(profile.diagonal)
        )
        rcond[doubtful] = np.minimum(rcond[doubtful], np.maximum(quotients, 0) / norm[doubtful])
    return rcond


def _rayleigh_quotients(
    stored: Stored, block_of_row: Indices, worlds: Indices, probe: Array, diagonal: Array
) -> Floats:
    """Bounds on Â's least eigenvalue, from its values, on the host in extended precision.

    Each block has its own, so that one that is merely ill-conditioned cannot hide another.
    """
    rows, columns, slots = stored.pattern.read_entries()
    blocks = int(block_of_row.max()) + 1
    entry_start, by_block = group_by(block_of_row[rows], blocks)
    rows, columns, slots = rows[by_block], columns[by_block], slots[by_block]
    row_start, grouped = group_by(block_of_row, blocks)
    copies = 1 + ((rows != columns) & (stored.pattern.uplo is not None))
    values = to_host(stored.values).reshape(stored.worlds, -1)
    quotients = []
    for chosen in np.array_split(worlds, min(len(worlds), 1 + len(worlds) * len(slots) // BULK)):
        x = probe[chosen].astype(np.longdouble) / diagonal[chosen]
        terms = x[:, rows] * x[:, columns] * values[chosen][:, slots] * copies
        energy = np.add.reduceat(np.ascontiguousarray(terms), entry_start[:-1], axis=1)
        size = np.add.reduceat((x * probe[chosen])[:, grouped], row_start[:-1], axis=1)
        quotients.append(np.divide(energy, size, np.ones_like(size), where=size > 0).min(axis=1))
    return np.concatenate(quotients).astype(np.float64)


def warn_if_singular(rcond: Floats, dtype: DType, batched: bool) -> None:
    singular = np.flatnonzero(rcond < np.finfo(dtype).eps)
    if not len(singular):
        return
    first = singular[0]
    where = f" in {len(singular)} of {len(rcond)} worlds, first in world {first}" if batched else ""
    warnings.warn(
        f"the matrix is singular to {dtype} precision{where} (rcond ≈ {rcond[first]:.1e}), so its "
        "solutions may have no correct digits. Look for a body or a variable that nothing holds"
        + (", or use float64." if dtype != FLOAT64 else "."),
        LinAlgWarning,
        stacklevel=_levels_to_caller(),
    )


def _summarize(numeric: Numeric, profile: Profile) -> Summary:
    """The totals, on the host."""
    backend, sizes = numeric.backend, numeric.sizes
    if not sizes.n or not sizes.worlds:
        return Summary(np.zeros(sizes.worlds), np.ones(sizes.worlds), np.zeros(sizes.worlds))
    summary = Summary(*(backend.empty((sizes.worlds,), FLOAT64) for _ in Summary._fields))
    backend.summarize(profile, sizes, summary)
    return Summary(*map(to_host, summary))


def _nan_where_failed(numeric: Numeric, figures: Floats) -> Floats:
    return np.where(to_host(numeric.status) == 0, figures, np.nan)


def _levels_to_caller() -> int:
    frame, levels = inspect.currentframe(), 0
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, levels = frame.f_back, levels + 1
    return levels
