"""The determinant and the condition estimate, both from the factor alone."""

import inspect
import os
import warnings

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import LinAlgWarning

from blocksolve.backends import to_host
from blocksolve.backends.protocol import Profile
from blocksolve.direct.numeric import Numeric
from blocksolve.matrix.arrays import FLOAT64

# The first step turns the probe towards the weakest direction, and the second measures it. A
# singular direction outgrows the others so fast that more steps would tell nothing new.
INVERSE_ITERATIONS = 2

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

Floats = NDArray[np.float64]


def log_determinants(numeric: Numeric) -> Floats:
    return _nan_where_failed(numeric, _summarize(numeric, numeric.profile())[0])


def reciprocal_conditions(numeric: Numeric) -> Floats:
    """Estimate 1 / (‖Â‖₂ ‖Â⁻¹‖₂) for each world, where Â is A scaled to a unit diagonal.

    Both norms are estimated from below: the first by the largest column of Â's factor, the second
    by inverse iteration.
    """
    backend, sizes = numeric.backend, numeric.sizes
    if not sizes.n or not sizes.worlds:
        return np.ones(sizes.worlds)
    profile = numeric.profile()
    norm = _summarize(numeric, profile)[1]
    x, growth = profile.weights, backend.empty((sizes.worlds,), FLOAT64)
    backend.start_probe(profile.diagonal, sizes, x)
    for _ in range(INVERSE_ITERATIONS):
        numeric.run(None, x, x, 1)
        backend.advance_probe(profile.diagonal, sizes, x, growth)
    with np.errstate(all="ignore"):
        rcond = np.minimum(1 / (norm * to_host(growth)), 1)
    return _nan_where_failed(numeric, np.fmax(rcond, 0))  # an overflow is a zero


def warn_if_singular(numeric: Numeric, batched: bool) -> None:
    rcond, dtype = reciprocal_conditions(numeric), numeric.sizes.dtype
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


def _summarize(numeric: Numeric, profile: Profile) -> tuple[Floats, Floats]:
    backend, sizes = numeric.backend, numeric.sizes
    if not sizes.n or not sizes.worlds:
        return np.zeros(sizes.worlds), np.ones(sizes.worlds)
    logdet, norm = (backend.empty((sizes.worlds,), FLOAT64) for _ in range(2))
    backend.summarize(profile, sizes, logdet, norm)
    return to_host(logdet), to_host(norm)


def _nan_where_failed(numeric: Numeric, figures: Floats) -> Floats:
    return np.where(to_host(numeric.status) == 0, figures, np.nan)


def _levels_to_caller() -> int:
    frame, levels = inspect.currentframe(), 0
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, levels = frame.f_back, levels + 1
    return levels
